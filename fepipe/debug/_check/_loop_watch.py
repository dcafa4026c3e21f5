"""Watch a hand-written torch loop for the faults that live in loops."""

import gc
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from fepipe._core import checks
from fepipe._core.keys import Names, to_list
from fepipe._core.seeds import users_classes
from fepipe._core.values import leaves
from fepipe.backends._protocol import Backend, LayerWrapper, Model
from fepipe.backends._registry import adapter, backend_of_model
from fepipe.debug._check._findings import CheckResult, Finding, folded, found
from fepipe.debug._check._running import ignored_codes
from fepipe.debug._sites import around_layers, users_line
from fepipe.errors import ConfigError

_FOLLOWS_MODE = re.compile(r"Dropout|BatchNorm|DropPath|StochasticDepth")
# A training step may run the model once or twice with no backward pass, as for pseudo-labels.
_PASSES_THAT_MAKE_AN_EVALUATION = 3


@dataclass
class _Pass:
    """One outermost call of the model. `graph` gives None once its graph is freed, and is None if it made none."""

    source: str | None
    training: bool
    graph: Callable[[], Any] | None
    differentiated: bool = False


def _follows_mode(layer: Any) -> bool:
    if users_classes(type(layer)):
        return "training" in getattr(getattr(type(layer).forward, "__code__", None), "co_names", ())
    return bool(_FOLLOWS_MODE.search(type(layer).__name__) and getattr(layer, "p", 1))


class _Watcher:
    def __init__(self, backend: Backend, model: Model, optimizers: list[Any], steps: int) -> None:
        self._backend, self._parts, self._model = backend, adapter(backend, "checks"), model
        self._held = [weight for optimizer in optimizers for weight in self._parts.held_by(optimizer)]
        self._moody = next((name for name, layer in backend.layers(model).items() if _follows_mode(layer)), None)
        self._most_steps, self._depth = steps, 0
        self._passes: deque[_Pass] = deque(maxlen=256)
        self._earlier: list[_Pass] = []
        # The optimizers whose gradients have been used, and have not been seen cleared since.
        self._spent: list[Any] = []
        self.findings: dict[str, Finding] = {}
        self.steps = self.backward_passes = self.evaluations = 0

    def _find(self, code: str, evidence: str, **details: Any) -> None:
        self.findings.setdefault(code, found(code, evidence, **details))

    def wrapper(self, name: str, layer: Any) -> LayerWrapper:
        def watched(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not self._depth:
                self._compare_devices(name, layer, leaves([args, kwargs]))
            self._depth += 1
            try:
                result = call(*args, **kwargs)
            finally:
                self._depth -= 1
            if not self._depth and not self._parts.is_differentiating():
                self._note_pass(layer, leaves(result))
            return result

        return watched

    def _compare_devices(self, name: str, layer: Any, inputs: list[Any]) -> None:
        own = self._backend.device_of(layer)
        given = {value.device for value in inputs if self._backend.tensors.is_tensor(value) and value.ndim}
        if own is not None and given and own not in given:
            evidence = f"The model is on {own}, and its input on {given.pop()}."
            self._find("device-mismatch", evidence, layer=name, source=users_line())

    def _note_pass(self, layer: Any, outputs: list[Any]) -> None:
        recorded = [output for output in outputs if self._parts.graph_behind(output)]
        self._passes.append(own := _Pass(users_line(), layer.training, None))
        for output in recorded:
            own.graph = self._parts.graph_behind(output)
            adapter(self._backend, "taps").tapped(output, lambda _: self._on_backward(own))

    def _on_backward(self, own: _Pass) -> None:
        own.differentiated, self.backward_passes = True, self.backward_passes + 1
        self._spent = [each for each in self._spent if self._with_gradients(self._parts.held_by(each))]

    def _with_gradients(self, weights: list[Any]) -> list[Any]:
        return [weight for weight in weights if self._parts.has_gradient(weight)]

    def before_step(self, optimizer: Any, *_: Any) -> None:
        trained = [each for each in self._passes if each.differentiated]
        if trained and self._moody is not None and not any(each.training for each in trained):
            evidence = "The model is in eval mode in a pass that is then trained on."
            self._find("eval-mode-in-training", evidence, layer=self._moody, source=trained[0].source)
        if trained and self.steps < self._most_steps:
            self._look_at_gradients(optimizer)
        self._judge_evaluation(_PASSES_THAT_MAKE_AN_EVALUATION)

    def _look_at_gradients(self, optimizer: Any) -> None:
        names = {id(weight): name for name, weight in self._backend.weights(self._model).items()}
        having, held = self._with_gradients(list(self._model.parameters())), set(map(id, self._held))
        if any(each is optimizer for each in self._spent):
            evidence = (
                "The gradients of the last step were still there as the next backward pass began, so they add up."
            )
            self._find("gradients-not-cleared", evidence, source=users_line())
        if not self._with_gradients(self._held) and not having and optimizer.param_groups:
            evidence, fix = (
                "No weight has a gradient at this step.",
                "Call zero_grad() before backward(), not after it.",
            )
            self._find("not-updated", evidence, source=users_line(), fix=fix)
        for weight in having:
            layer = names[id(weight)].rpartition(".")[0]
            if id(weight) not in held and weight.requires_grad:
                evidence = f"{names[id(weight)]} gets a gradient, but is not among the optimizer's weights."
                self._find("not-updated", evidence, layer=layer, source=users_line())
            elif id(weight) in held and not weight.requires_grad:
                evidence = f"{names[id(weight)]} is frozen, but an old gradient of it is applied again in each step."
                self._find("frozen-changed", evidence, layer=layer, source=users_line())

    def after_step(self, optimizer: Any, *_: Any) -> None:
        self.steps += 1
        if self.steps <= self._most_steps:
            self._spent.append(optimizer)
            self._earlier += [each for each in self._passes if each.differentiated][:1]
        self._passes.clear()

    def _judge_evaluation(self, fewest: int) -> None:
        idle = [each for each in self._passes if not each.differentiated]
        if len(idle) < fewest:
            return
        self.evaluations += 1
        if self._moody is not None and (wrong := [each for each in idle if each.training])[fewest - 1 :]:
            evidence = f"The model is in training mode in {len(wrong)} passes that nothing is trained on."
            self._find("train-mode-in-eval", evidence, layer=self._moody, source=wrong[0].source)
        if (recorded := [each for each in idle if each.graph])[fewest - 1 :]:
            evidence = f"{len(recorded)} passes record a graph that is never used, which costs time and memory."
            self._find("eval-with-gradients", evidence, source=recorded[0].source)

    def finish(self) -> None:
        # A block may end between a step's forward and backward pass.
        cut_short = len(self._passes) == 1 and self._passes[0].training and self._passes[0].graph is not None
        self._judge_evaluation(1 + cut_short)
        if self.backward_passes >= self._most_steps and not self.steps:
            evidence = f"{self.backward_passes} backward passes went by with no step of the optimizer."
            self._find("not-updated", evidence, level="warning", fix="Call optimizer.step().")
        old = self._earlier[:-2]
        if any(each.graph() for each in old if each.graph):
            gc.collect()
        if kept := [each for each in old if each.graph and each.graph()]:
            evidence = f"The graphs of {len(kept)} of {len(old)} earlier steps are still in memory."
            self._find("kept-graph", evidence, source=kept[0].source)


def _outcome(watcher: _Watcher) -> dict[str, str | None]:
    """Say for each code why it could not be judged, or None if it could."""
    stepped, evaluated = "the block had fewer than {} steps", "the block had no evaluation"
    needs = {"device-mismatch": 1, "not-updated": 1, "frozen-changed": 1, "eval-mode-in-training": 1}
    needs |= {"gradients-not-cleared": 2, "kept-graph": 3}
    reasons = {code: stepped.format(count) if watcher.steps < count else None for code, count in needs.items()}
    return reasons | dict.fromkeys(
        ("train-mode-in-eval", "eval-with-gradients"), None if watcher.evaluations else evaluated
    )


@contextmanager
def watch_loop(model: Model, optimizer: Any, *, steps: int = 8, ignore: Names = None) -> Iterator[CheckResult]:
    """Watch a torch loop within the block. The result is filled in as the block ends. No value changes.

    Args:
        optimizer: one optimizer, or a list of all that train the model.
        steps: how many steps get the closer look, at gradients and graphs. Modes are watched throughout.
        ignore: codes to leave out.
    """
    backend, optimizers, codes = backend_of_model(model), to_list(optimizer), ignored_codes(ignore)
    if backend.name != "torch":
        raise ConfigError("watch_loop is for torch. For a Keras model, use check(model, batches=...).")
    if not optimizers or not all(hasattr(each, "register_step_pre_hook") for each in optimizers):
        raise ConfigError(f"optimizer must be a torch optimizer, or a list of them, but is {optimizer!r:.60}.")
    watcher, result = _Watcher(backend, model, optimizers, checks.whole_number("steps", steps)), CheckResult()
    with ExitStack() as stack:
        stack.enter_context(around_layers(backend, [model], watcher.wrapper))
        for each in optimizers:
            stack.callback(each.register_step_pre_hook(watcher.before_step).remove)
            stack.callback(each.register_step_post_hook(watcher.after_step).remove)
        try:
            yield result
        finally:
            watcher.finish()
            result.findings = folded(watcher.findings.values(), codes)
            reasons = {code: why for code, why in _outcome(watcher).items() if code not in watcher.findings}
            result.passed = [code for code, why in reasons.items() if why is None]
            result.skipped = {code: why for code, why in reasons.items() if why is not None}
