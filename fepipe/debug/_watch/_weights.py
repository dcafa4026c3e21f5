"""Compare the weights that a loss reaches with those that the optimizers hold."""

import gc
import weakref
from collections.abc import Callable

from fepipe._core.blame import counted
from fepipe.backends._loops import Backward, Pass
from fepipe.backends._protocol import Model, Optimizer, Tensor
from fepipe.debug._check._findings import found
from fepipe.debug._watch._tools import Loop, Tool

# By then every optimizer of a loop has taken its turn.
_STEPS_LOOKED_AT = 8
_MOST_BACKWARD_PASSES = 256
_STEPS_ON_NEW_OPTIMIZERS = 3
_CODES = ("not-updated", "frozen-changed", "weights-remade", "optimizer-remade", "kept-graph")


class Weights(Tool):
    TITLE = "the watch on the weights"

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._is_done = False
        # By their ids, in the order in which they first came: the models with their lines, and the weights that
        # backward passes reached, with the number of passes that did.
        self._models: dict[int, tuple[Model, str | None]] = {}
        self._reached: dict[int, tuple[Tensor, int]] = {}
        self._graphs: list[tuple[Callable[[], object], int]] = []
        self._backward_source: str | None = None
        self._backward_passes = self._steps_with_gradients = self._remade = 0
        self._step_source: str | None = None
        self._owners: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def on_pass(self, event: Pass) -> None:
        if event.records and len(self._models) < _MOST_BACKWARD_PASSES:
            self._models.setdefault(id(event.model), (event.model, event.source))

    def before_backward(self, event: Backward) -> None:
        self._backward_passes += 1
        self._backward_source = event.source
        for weight in self.backend.loops.weights_behind(event.loss):
            self._reached[id(weight)] = weight, self._reached.get(id(weight), (None, 0))[1] + 1
        if graph := self.backend.checks.graph_behind(event.loss):
            self._graphs.append((graph, self.run.result.steps))
        if self._backward_passes > _MOST_BACKWARD_PASSES:
            self._judge()

    def before_step(self, optimizer: Optimizer, source: str | None) -> None:
        steps = self.loop.steps.get(optimizer, 0)
        if not steps:
            self._notice_remaking(optimizer, source)
        if self._is_done and steps % 64:
            return
        self._step_source = source
        held = self.backend.optimizers.held_by(optimizer) or ()
        self._steps_with_gradients += any(self.backend.loops.gradient_of(weight) is not None for weight in held)
        if stale := [w for w in held if not w.requires_grad and self.backend.checks.has_gradient(w)]:
            evidence = f"{self._named(stale)} is frozen, but an old gradient of it is applied again in each step."
            self.run.add(found("frozen-changed", evidence, source=source))

    def _notice_remaking(self, optimizer: Optimizer, source: str | None) -> None:
        held = self.backend.optimizers.held_by(optimizer) or ()
        has_state = any(group.get("momentum") or "betas" in group or "eps" in group for group in optimizer.param_groups)
        if not held or not has_state:
            return
        earlier, count = self._owners.get(id(held[0]), (None, 0))
        count = count + 1 if earlier is not None and earlier() is held[0] else 1
        self._owners[id(held[0])] = weakref.ref(held[0]), count
        if count == _STEPS_ON_NEW_OPTIMIZERS + 1:
            name = type(optimizer).__name__
            evidence = f"{count} {name}s in turn have stepped the same weights, and each began without any momentum."
            self.run.add(found("optimizer-remade", evidence, source=source))

    def after_step(self, optimizer: Optimizer) -> None:
        if self.run.result.steps >= _STEPS_LOOKED_AT:
            self._judge()

    def finish(self) -> None:
        if not self._is_done and (self._backward_passes or self.loop.rounds):
            self._judge()
        if self.loop.has_optimizer and self._is_done and self.loop.rounds:
            self.run.passed(_CODES)

    def _owner_of(self, weight: Tensor) -> tuple[str, str | None] | None:
        """Return a weight's dotted name, and the line that calls its model."""
        for key, (model, source) in self._models.items():
            for name, own in self.backend.models.weights(model).items():
                if own is weight:
                    return f"{self.loop.following.names.get(key) or type(model).__name__}.{name}", source
        return None

    def _named(self, weights: list[Tensor]) -> str:
        owner = self._owner_of(weights[0])
        name = owner[0] if owner else self.loop.following.names.get(id(weights[0]))
        first = name or f"A weight of shape {tuple(weights[0].shape)}"
        return first if len(weights) == 1 else f"{first} and {len(weights) - 1} more"

    def _judge(self) -> None:
        self._is_done = True
        self.loop.audience.excuse(self, "on_pass", "before_backward", "after_step")
        steps = self.run.result.steps
        if steps and not self._backward_passes and not self._steps_with_gradients:
            fix = "Call loss.backward() before optimizer.step(). Under Lightning, return the loss from training_step."
            self.run.add(
                found("not-updated", "No weight has a gradient at any step.", source=self._step_source, fix=fix)
            )
        elif self._backward_passes and not self._reached and not self._steps_with_gradients and self._models:
            evidence = "The backward pass reaches no weight: the loss is cut off from the model."
            self.run.add(found("no-gradient", evidence, source=self._backward_source, is_root=True))
        elif not steps and self.loop.steps and self._backward_passes >= _STEPS_LOOKED_AT:
            if self._backward_passes > _MOST_BACKWARD_PASSES or self.run.is_complete:
                evidence = f"{self._backward_passes} backward passes went by with no step of the optimizer."
                level = "error" if self.run.is_complete else "warning"
                fix = "Call optimizer.step()."
                self.run.add(found("not-updated", evidence, fix=fix, source=self._backward_source, level=level))
        elif steps > 1 and self.loop.has_optimizer:
            self._judge_strays()
            self._judge_graphs()
        self._models, self._graphs = {}, []
        self._reached = {}

    def _judge_strays(self) -> None:
        """Leaving a first part of a model out of the optimizer is one way to freeze it."""
        backend = self.backend
        stepped = [optimizer for optimizer, steps in self.loop.steps.items() if steps or self._may_step_later()]
        held = {id(weight): weight for each in stepped for weight in backend.optimizers.held_by(each) or ()}
        strays = [weight for key, (weight, _) in self._reached.items() if key not in held]
        if not strays:
            return
        owner = self._owner_of(strays[0])
        source = owner[1] if owner else next((line for _, line in self._models.values()), None)
        if len(once := [weight for weight in strays if self._reached[id(weight)][1] == 1]) >= self._backward_passes > 2:
            evidence = f"Each step uses new weights, such as {self._named(once[:1])}, which no optimizer holds."
            self.run.add(found("weights-remade", evidence.replace("A weight", "one"), source=source))
            return
        evidence = f"{self._named(strays)} get gradients, but no optimizer that steps holds them."
        unused = [key for key, weight in held.items() if key not in self._reached and weight.requires_grad]
        shapes = {tuple(held[key].shape)[1:] for key in unused if self._owner_of(held[key]) is None}
        if any(self._owner_of(weight) is None and id(weight) not in self.loop.following.names for weight in strays):
            fix = "Keep layers in nn.ModuleList or nn.ModuleDict, not in a plain list, and make them in __init__."
            self.run.add(found("not-updated", evidence, source=source, fix=fix))
        elif any(tuple(weight.shape)[1:] in shapes for weight in strays):
            others = f"{counted(len(unused), 'weight')} that the loss does not reach"
            self.run.add(found("not-updated", f"{evidence} The optimizer holds {others}.", source=source))
        elif meant_to_learn := self._after_the_trained(strays, held):
            evidence = f"{self._named(meant_to_learn)} get gradients, but no optimizer that steps holds them."
            fix = "Give them to the optimizer. If they are to stay as they are, set requires_grad to False."
            self.run.add(found("not-updated", evidence, source=source, fix=fix, level="warning"))

    def _may_step_later(self) -> bool:
        """An optimizer that has not stepped may be that of a later stage, or of a slower rival."""
        return not self.run.is_complete

    def _after_the_trained(self, strays: list[Tensor], held: dict[int, Tensor]) -> list[Tensor]:
        """List the strays of models in training mode, but for those that only come before a model's trained weights."""
        left = set(map(id, strays))
        for model, _ in self._models.values():
            keys = list(map(id, self.backend.models.weights(model).values()))
            trained = [place for place, key in enumerate(keys) if key in held]
            left -= set(keys[: trained[-1]] if trained else () if model.training else keys)
        return [weight for weight in strays if id(weight) in left]

    def _judge_graphs(self) -> None:
        old = [graph for graph, step in self._graphs if step < self.run.result.steps - 2]
        if len(old) > 2 and all(graph() for graph in old[-3:]):
            gc.collect()
            if all(graph() for graph in old[-3:]):
                evidence = "The graphs of the earlier steps' losses are still in memory, which grows with each step."
                self.run.add(found("kept-graph", evidence, source=self._backward_source, level="warning"))
