"""Compare the passes that are trained on with those that are not: their modes, their inputs and their samples."""

import weakref
from dataclasses import dataclass, field

import numpy as np

from fepipe._core.blame import counted
from fepipe.backends._loops import Backward, Fetch, Pass
from fepipe.backends._protocol import Model, Optimizer
from fepipe.debug._check._findings import Finding, found
from fepipe.debug._watch._inputs import Inputs, differences, part_of_training
from fepipe.debug._watch._tools import Loop, Tool

# A training step may run the model once or twice with no backward pass, as for pseudo-labels.
_PASSES_OF_AN_EVALUATION = 3
_MOST_SOURCES = 8
_OF_EVALUATION = ("train-mode-in-eval", "eval-with-gradients", "preprocessing-mismatch")


@dataclass(slots=True)
class _Passes:
    """Passes of one model in a row, from one line and loader and in one mode."""

    source: str | None
    loader: int | None
    training: bool
    records: bool
    mode_layer: str | None
    count: int = 0
    inputs: Inputs = field(default_factory=Inputs)


@dataclass
class _Watched:
    """One model.

    Attributes:
        mode_layers: the names of those that act differently in training.
        waiting: its passes since the last backward pass.
        evaluated: the lines and loaders whose inputs have been compared with those of training.
        lone: for each line with one or two idle passes, the last step that had them and the mark of their input.
    """

    mode_layers: list[str]
    waiting: list[_Passes] = field(default_factory=list)
    trained: Inputs = field(default_factory=Inputs)
    latest: list[_Passes] = field(default_factory=list)
    evaluated: set[object] = field(default_factory=set)
    lone: dict[object, tuple[int, object]] = field(default_factory=dict)
    optimizers: set[int] = field(default_factory=set)


class Evaluation(Tool):
    TITLE = "the watch on evaluation"

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._models: weakref.WeakKeyDictionary[Model, _Watched] = weakref.WeakKeyDictionary()
        self._loader: int | None = None
        self._evaluations = 0
        self._leak: Finding | None = None
        self._has_new_samples = False
        self._told: set[str] = set()

    def on_fetch(self, event: Fetch) -> None:
        if event.batch is not None:
            self._loader = id(event.loader)

    def on_pass(self, event: Pass) -> None:
        if (own := self._models.get(event.model)) is None:
            layers = self.backend.models.layers(event.model).items()
            own = _Watched([name for name, layer in layers if self._depends_on_mode(layer)])
            self._models[event.model] = own
        kind = event.source, self._loader, event.training, event.records
        last = own.waiting[-1] if own.waiting else None
        if last is None or (last.source, last.loader, last.training, last.records) != kind:
            own.waiting = [*own.waiting[-32:], last := _Passes(*kind, self._mode_layer(own, event))]
        last.count += 1
        may_train = event.records and (event.training or not own.mode_layers)
        is_new = kind[:2] not in own.evaluated and len(own.evaluated) < _MOST_SOURCES
        is_wanted = not own.trained.is_closed if may_train else is_new
        call = event.value_of(event.outputs[0]).call if is_wanted and not last.inputs.is_closed else None
        if call is not None and call.inputs and call.inputs[0].call is None:
            last.inputs.add(np.asarray(self.backend.tensors.to_numpy(event.inputs[0])))

    def _depends_on_mode(self, layer: Model) -> bool:
        """With no momentum, a batch norm is gathering its statistics anew, as for averaged weights."""
        return self.backend.loops.depends_on_mode(layer) and getattr(layer, "momentum", 0) is not None

    def _mode_layer(self, own: _Watched, event: Pass) -> str | None:
        """Name a layer that depends on the mode, and is in the model's."""
        for name in own.mode_layers:
            layer = event.model.get_submodule(name)
            if layer.training == event.training and self._depends_on_mode(layer):
                return name or type(layer).__name__
        return None

    def before_backward(self, event: Backward) -> None:
        for own in list(self._models.values()):
            if own.waiting:
                self._sort(own, True)

    def _sort(self, own: _Watched, is_differentiated: bool) -> None:
        """Of passes that record, those in training mode and the last ones before a backward pass are trained on."""
        waiting, own.waiting = own.waiting, []
        trained = [each for each in waiting if each.records and each.training and is_differentiated]
        if is_differentiated and not trained and waiting[-1].records:
            trained = waiting[-1:]
        for each in trained:
            if each is waiting[-1] and (each.count == 1 or each.loader is None):
                own.trained.join(each.inputs)
        own.latest = trained or own.latest
        for each in waiting:
            if own.optimizers and not any(each is other for other in trained) and self._is_evaluation(own, each):
                self._judge(own, each)

    def _is_evaluation(self, own: _Watched, passes: _Passes) -> bool:
        """A lone pass in training mode is a part of the step if it comes in each step with other samples."""
        if passes.count >= _PASSES_OF_AN_EVALUATION or not passes.training:
            return True
        if passes.records or self.loop.has_rivals:
            return False
        step, mark = self.run.result.steps, passes.inputs.rows[:4]
        earlier = own.lone.get(passes.source)
        own.lone[passes.source] = step, mark
        if earlier is None:
            return step > 2
        return step - earlier[0] > 1 or (bool(mark) and mark == earlier[1])

    def _judge(self, own: _Watched, passes: _Passes) -> None:
        self._evaluations += 1
        calls = counted(passes.count, "call")
        if passes.training and passes.mode_layer:
            evidence = f"The model is in training mode in {calls} that nothing is trained on."
            self._tell(found("train-mode-in-eval", evidence, layer=passes.mode_layer, source=passes.source))
        if passes.records and passes.count >= _PASSES_OF_AN_EVALUATION:
            evidence = f"Gradients are tracked but never used in {calls}. That costs memory."
            self._tell(found("eval-with-gradients", evidence, source=passes.source))
        if passes.inputs.rows and (passes.source, passes.loader) not in own.evaluated:
            own.evaluated.add((passes.source, passes.loader))
            for code, evidence in differences(own.trained, passes.inputs):
                self._tell(found(code, evidence, source=passes.source))
            self._has_new_samples |= not set(passes.inputs.rows) <= set(own.trained.rows)
            is_a_split = passes.loader is not None and passes.count >= _PASSES_OF_AN_EVALUATION
            if is_a_split and (leak := part_of_training(own.trained, passes.inputs)):
                self._leak = self._leak or found("data-leak", leak, source=passes.source, level="warning")

    def before_step(self, optimizer: Optimizer, source: str | None) -> None:
        for model, own in list(self._models.items()):
            if self.loop.steps.get(optimizer, 0) < 2:
                held = set(map(id, self.backend.optimizers.held_by(optimizer) or ()))
                if any(id(weight) in held for weight in self.backend.models.trainable(model)()):
                    own.optimizers.add(id(optimizer))
            if id(optimizer) in own.optimizers and not own.latest:  # They lack only their backward pass.
                own.waiting = [each for each in own.waiting if not (each.records and each.training)]
            elif id(optimizer) in own.optimizers:
                last = own.latest[-1]
                if not last.training and last.mode_layer:
                    evidence = f"The model is in eval mode in step {self.run.result.steps + 1}, which trains it."
                    self._tell(found("eval-mode-in-training", evidence, layer=last.mode_layer, source=last.source))
                own.latest = []

    def _tell(self, finding: Finding) -> None:
        if finding.code not in self._told:
            self._told.add(finding.code)
            self.run.add(finding)

    def finish(self) -> None:
        for own in list(self._models.values()):
            if own.waiting:
                self._sort(own, False)
        # Scoring a part of the training data is usual, but only beside an evaluation on new samples.
        if self._leak is not None and self.run.is_complete and not self._has_new_samples:
            self._tell(self._leak)
        if any(own.optimizers for own in self._models.values()):
            self.run.passed(["eval-mode-in-training", *(_OF_EVALUATION if self._evaluations else ())])
            self.run.abstained(() if self._evaluations else _OF_EVALUATION, "no evaluation was seen")
