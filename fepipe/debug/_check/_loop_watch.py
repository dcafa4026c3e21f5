"""Watch a hand-written torch loop for the faults that live in loops."""

import gc
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fepipe._core import checks
from fepipe._core.blame import counted
from fepipe._core.keys import Names, to_list
from fepipe._core.users_code import users_line
from fepipe._core.values import leaves
from fepipe._instrument._events import LayerEvent, OptimizerEvent, Subscriber
from fepipe._instrument._instrumentation import Instrumentation
from fepipe._instrument._layers import layer_names
from fepipe.backends._protocol import Backend, Layer, Model, Optimizer, Tensor
from fepipe.backends._registry import backend_of_model
from fepipe.debug._check._findings import CheckResult, Finding, folded, found
from fepipe.debug._check._running import ignored_codes
from fepipe.errors import ConfigError

_OF_EVALUATION = ("train-mode-in-eval", "eval-with-gradients")
# A training step may run the model once or twice with no backward pass, as for pseudo-labels.
_PASSES_THAT_MAKE_AN_EVALUATION = 3


@dataclass
class _ModelCall:
    """One outermost call of the model, or of a part of it.

    Attributes:
        mode_layer: a layer in it that acts differently in training, if there is one.
        graph: gives None once its graph is freed, and is None if it made none.
    """

    layer: str
    source: str | None
    training: bool
    mode_layer: str | None
    graph: Callable[[], object] | None = None
    differentiated: bool = False


def _repeats(passes: list[_ModelCall]) -> int:
    """Count the calls of one layer, since a step may call the model's parts one by one."""
    return max(Counter(each.layer for each in passes).values(), default=0)


class _LoopWatcher(Subscriber):
    def __init__(self, backend: Backend, model: Model, optimizers: list[Optimizer], steps: int) -> None:
        self._backend = backend
        self._model = model
        self._optimizers = optimizers
        self._most_steps = steps
        layers = (layer for _, layer in layer_names(backend, [model]))
        self._mode_dependent = {id(layer) for layer in layers if backend.loops.depends_on_mode(layer)}
        self._mode_layer: str | None = None
        self._passes: deque[_ModelCall] = deque(maxlen=256)
        self._earlier: list[_ModelCall] = []
        # For each optimizer, the weights whose gradients it has used, until they are seen cleared.
        self._spent: dict[Optimizer, list[Tensor]] = {}
        self._empty_steps: list[str | None] = []
        self._depth = self._steps = self._examined = self._backward_passes = self._evaluations = 0
        self._findings: dict[str, Finding] = {}

    def _find(self, code: str, evidence: str, **details: str | None) -> None:
        self._findings.setdefault(code, found(code, evidence, None, **details))

    @contextmanager
    def around_layer(self, event: LayerEvent) -> Iterator[None]:
        layer = event.call.layer
        if not self._depth:
            self._mode_layer = None
            self._compare_devices(event.name, layer, leaves(event.call.args))
        if self._mode_layer is None and id(layer) in self._mode_dependent:
            self._mode_layer = event.name
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if self._depth or event.call.output is None or self._backend.checks.is_differentiating():
            return
        own = _ModelCall(event.name, users_line(), layer.training, self._mode_layer)
        self._passes.append(own)
        for output in leaves(event.call.output):
            if graph := self._backend.checks.graph_behind(output):
                own.graph = graph
                self._backend.hooks.tapped(output, lambda _: self._on_backward(own))

    def _compare_devices(self, name: str, layer: Layer, inputs: list[Tensor]) -> None:
        own = self._backend.devices.device_of(layer)
        given = {value.device for value in inputs if self._backend.tensors.is_tensor(value) and value.ndim}
        if own is not None and given and own not in given:
            evidence = f"The model is on {own}, and its input on {given.pop()}."
            self._find("device-mismatch", evidence, layer=name, source=users_line())

    def _on_backward(self, own: _ModelCall) -> None:
        self._backward_passes += not own.differentiated
        own.differentiated = True
        # A weight that the loss uses itself has its new gradient by now, so one that has none shows a clearing.
        has_gradient = self._backend.checks.has_gradient
        self._spent = {key: used for key, used in self._spent.items() if all(map(has_gradient, used))}

    def before_optimizer_step(self, event: OptimizerEvent) -> None:
        optimizer = event.optimizer
        self._judge_passes(_PASSES_THAT_MAKE_AN_EVALUATION)
        if optimizer not in self._optimizers:  # Idle passes that came before fed another model, as in a GAN.
            self._passes = deque((each for each in self._passes if each.differentiated), self._passes.maxlen)
            return
        trained = [each for each in self._passes if each.differentiated]
        wrong = [each for each in trained if each.mode_layer]
        if wrong and not any(each.training for each in trained):
            evidence = "The model is in eval mode in a pass that is then trained on."
            self._find("eval-mode-in-training", evidence, layer=wrong[0].mode_layer, source=wrong[0].source)
        if self._steps < self._most_steps and not event.has_closure:
            self._examined += 1
            self._look_at_gradients(optimizer)

    def _look_at_gradients(self, optimizer: Optimizer) -> None:
        source = users_line()
        if self._spent.get(optimizer) and any(each.differentiated for each in self._passes):
            evidence = (
                "The gradients of the last step are still there as the next backward pass begins, so they add up."
            )
            self._find("gradients-not-cleared", evidence, source=source)
        having = {name: w for name, w in self._model.named_parameters() if self._backend.checks.has_gradient(w)}
        own = set(map(id, self._backend.optimizers.held_by(optimizer) or ()))
        held = {id(weight) for each in self._optimizers for weight in self._backend.optimizers.held_by(each) or ()}
        self._spent[optimizer] = [weight for weight in having.values() if id(weight) in own]
        if not having:
            self._empty_steps.append(source)
        for name, weight in having.items():
            place = {"layer": name.rpartition(".")[0], "source": source}
            if id(weight) not in held and weight.requires_grad:
                self._find("not-updated", f"{name} gets a gradient, but is not among the optimizer's weights.", **place)
            elif id(weight) in own and not weight.requires_grad:
                evidence = f"{name} is frozen, but an old gradient of it is applied again in each step."
                self._find("frozen-changed", evidence, **place)

    def after_optimizer_step(self, event: OptimizerEvent) -> None:
        if event.optimizer in self._optimizers:
            self._steps += 1
            if self._steps <= self._most_steps:
                self._earlier += [each for each in self._passes if each.differentiated][:1]
            else:
                self._spent = {}
            self._passes.clear()

    def _judge_passes(self, fewest_at_the_end: int) -> None:
        """An evaluation is a row of passes with no backward pass among them."""
        rows = [list(row) for _, row in itertools.groupby(self._passes, lambda each: each.differentiated)]
        for row in (row for row in rows if not row[0].differentiated):
            fewest = fewest_at_the_end if row is rows[-1] else _PASSES_THAT_MAKE_AN_EVALUATION
            self._evaluations += _repeats(row) >= fewest
            wrong = [each for each in row if each.training and each.mode_layer]
            recorded = [each for each in row if each.graph]
            if _repeats(wrong) >= fewest:
                evidence = f"The model is in training mode in {counted(len(wrong), 'call')} that nothing is trained on."
                self._find("train-mode-in-eval", evidence, layer=wrong[0].mode_layer, source=wrong[0].source)
            if _repeats(recorded) >= fewest:
                evidence = (
                    f"Gradients are tracked but never used in {counted(len(recorded), 'call')}. That costs memory."
                )
                self._find("eval-with-gradients", evidence, source=recorded[0].source)

    def _finish(self) -> None:
        # A block may end between a step's forward and backward pass.
        idle = [each for each in self._passes if not each.differentiated]
        cut_short = _repeats(idle) == 1 and idle[-1].training and idle[-1].graph is not None
        self._judge_passes(2 if cut_short else 1)
        if self._examined and len(self._empty_steps) == self._examined:
            fix = "Call loss.backward() before optimizer.step(), with no zero_grad() between them."
            self._find("not-updated", "No weight has a gradient at any step.", source=self._empty_steps[0], fix=fix)
        if self._backward_passes >= self._most_steps and not self._steps:
            evidence = f"{self._backward_passes} backward passes went by with no step of the optimizer."
            self._find("not-updated", evidence, level="warning", fix="Call optimizer.step().")
        old = self._earlier[:-2]
        if any(each.graph() for each in old if each.graph):
            gc.collect()
        if kept := [each for each in old if each.graph and each.graph()]:
            evidence = f"The graphs of {len(kept)} of {len(old)} earlier steps are still in memory."
            self._find("kept-graph", evidence, source=kept[0].source)

    def fill(self, result: CheckResult, ignore: list[str]) -> None:
        self._finish()
        result.findings = folded(self._findings.values(), ignore)
        steps = dict.fromkeys(("device-mismatch", "not-updated", "frozen-changed", "eval-mode-in-training"), 1)
        steps |= {"gradients-not-cleared": 2, "kept-graph": 3}
        lacking = {code: counted(count, "step") for code, count in steps.items() if self._examined < count}
        reasons = {code: f"it needs {needed} with no closure" for code, needed in lacking.items()}
        if not self._evaluations:
            reasons |= dict.fromkeys(_OF_EVALUATION, "the block had no evaluation")
        result.skipped = {code: why for code, why in reasons.items() if code not in self._findings}
        result.passed = [code for code in (*steps, *_OF_EVALUATION) if code not in reasons | self._findings]


@contextmanager
def watch_loop(
    model: Model, optimizer: Optimizer | list[Optimizer], *, steps: int = 8, ignore: Names = None
) -> Iterator[CheckResult]:
    """Check the order of calls and the modes in one torch model's loop: `with watch_loop(model, optimizer) as result:`.

    It prints nothing and changes no value. The result is filled in as the block ends. Most users want `watch`, which
    runs all the checks too, and needs no arguments.

    Gradient accumulation, a `GradScaler` and a GAN's other model pass. Three calls in a row with no backward pass count
    as an evaluation, as does one at the end of the block.

    Args:
        optimizer: one optimizer, or a list of all that train the model.
        steps: for how many steps to examine gradients and graphs. Modes are watched throughout.
        ignore: the codes of findings to leave out.
    """
    backend = backend_of_model(model)
    optimizers = to_list(optimizer)
    codes = ignored_codes(ignore)
    if backend.name != "torch":
        raise ConfigError("watch_loop is for torch. For a Keras model, use check(model, batches=...).")
    if not optimizers or not all(hasattr(each, "register_step_pre_hook") for each in optimizers):
        raise ConfigError(f"optimizer must be a torch optimizer, or a list of them, but is {optimizer!r:.60}.")
    watcher = _LoopWatcher(backend, model, optimizers, checks.whole_number("steps", steps))
    result = CheckResult()
    try:
        with Instrumentation(backend, [model]).subscribe(watcher):
            yield result
    finally:
        watcher.fill(result, codes)
