"""What any healthy step on a tape does, and what any healthy evaluation does, whether eager or traced."""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fepipe._core.blame import counted
from fepipe._core.users_code import users_line
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._tapes import Applied, Gradient, TapePass
from fepipe.debug._check._findings import found
from fepipe.debug._watch._inputs import Inputs, differences
from fepipe.debug._watch._tape_tools import TapeLoop, TapeTool

_STEPS_LOOKED_AT, _RUNNING, _MOST_SOURCES = 64, 3, 8
_OF_A_STEP = ("eval-mode-in-training", "term-ignored", "not-updated", "weights-remade")
_OF_EVALUATION = ("train-mode-in-eval", "preprocessing-mismatch")


def named(weights: list[Tensor]) -> str:
    first = repr(getattr(weights[0], "path", weights[0].name))
    return first if len(weights) == 1 else f"{first} and {len(weights) - 1} more"


class TapeSteps(TapeTool):
    TITLE = "the watch on the step"

    def __init__(self, loop: TapeLoop) -> None:
        super().__init__(loop)
        self._models: weakref.WeakKeyDictionary[Model, str | None] = weakref.WeakKeyDictionary()
        self._moved: set[int] = set()
        self._remade: dict[str | None, tuple[int, int]] = {}
        self._updates: Counter[int] = Counter()
        self._told: set[str] = set()

    def _tell(self, code: str, evidence: str, **details: Any) -> None:
        if code not in self._told:
            self._told.add(code)
            self.run.add(found(code, evidence, **details))

    def on_pass(self, event: TapePass, first_input: Tensor | None, is_for_training: bool) -> None:
        if event.is_new and first_input is not None and is_for_training and event.model not in self._models:
            steps = self.run.result.steps
            last, count = self._remade.get(event.source, (-2, 0))
            self._remade[event.source] = steps, count + steps - last if steps - last <= 1 else 1
            if self._remade[event.source][1] > _RUNNING and event.model.trainable_variables:
                evidence = f"A new {type(event.model).__name__} is made in each step, so it never learns."
                self._tell("weights-remade", evidence, source=event.source, fix="Make it once, before the loop.")
        if is_for_training:
            self._models.setdefault(event.model, event.source)

    def on_assignment(self, variable: Tensor) -> None:
        self._moved.add(id(variable))

    def before_update(self, event: Applied) -> None:
        self._moved.update(map(id, event.weights))
        self._updates[id(event.optimizer)] += 1
        if self._updates[id(event.optimizer)] <= _RUNNING or not event.is_eager:
            for origin in event.origins:
                self._judge(event, origin)

    def _judge(self, update: Applied, origin: Gradient) -> None:
        held = set(map(id, update.weights))
        trained = [each for each in origin.passes if not held.isdisjoint(map(id, each.model.variables))]
        taped = [each for each in trained if each.is_taped]
        lacking = [weight for weight, own in zip(update.weights, update.gradients, strict=False) if own is None]
        fix = "Compute everything from the model's call to the loss inside the `with` block, and from tensors."
        if (
            outside := [each for each in trained if all(each.model is not own.model for own in taped)]
            if lacking
            else []
        ):
            evidence = (
                f"{outside[0].model.name!r} is called outside the tape, so the gradient of {named(lacking)} is None."
            )
            self._tell("no-gradient", evidence, source=outside[0].source, fix=fix, is_root=True)
        elif len(lacking) == len(update.weights):
            evidence = "Every gradient is None: the loss is computed outside the tape, or is cut off from the model."
            self._tell("no-gradient", evidence, source=origin.backward.source, fix=fix, is_root=True)
        for each in taped:
            is_ever_active = any(any(own.modes.values()) for own in taped if own.model is each.model)
            if each.modes and each.training is None and not is_ever_active:
                evidence = f"{each.model.name!r} is trained without training=True, so this layer acts as in evaluation."
                fix = "Call the model with training=True in the step. Give its `call` a `training` argument."
                self._tell("eval-mode-in-training", evidence, layer=next(iter(each.modes)), source=each.source, fix=fix)
            if each in origin.penalties_unread:
                evidence = (
                    f"{each.model.name!r} has a regularizer or an add_loss, but the step never reads its `losses`."
                )
                self._tell("term-ignored", evidence, source=each.source, fix="Add sum(model.losses) to the loss.")

    def after_steps(self, optimizers: object, count: int) -> None:
        if self.run.result.steps == _STEPS_LOOKED_AT:
            self._judge_strays()

    def _judge_strays(self) -> None:
        """Weights may be left out on purpose, but hardly untrained ones, whose biases are still 0."""
        for model, source in list(self._models.items()):
            strays = [weight for weight in model.trainable_variables if id(weight) not in self._moved]
            biases = [weight for weight in strays if weight.name == "bias"]
            if biases and not any(np.any(bias.numpy()) for bias in biases):
                evidence = f"No optimizer is ever given {named(strays)}, which keep their first values."
                fix = "Give apply_gradients every trainable variable. If these are to stay, set `trainable` to False."
                level = "error" if len(strays) < len(model.trainable_variables) else "warning"
                self._tell("not-updated", evidence, source=source, fix=fix, level=level)

    def finish(self) -> None:
        if self._updates and self.run.result.steps > 1:
            if self.run.result.steps < _STEPS_LOOKED_AT and "weights-remade" not in self._told:
                self._judge_strays()
            self.run.passed(_OF_A_STEP)


@dataclass
class _Watched:
    trained: Inputs = field(default_factory=Inputs)
    evaluated: dict[object, Inputs] = field(default_factory=dict)
    waiting: list[tuple[Inputs, str | None]] = field(default_factory=list)
    random_passes: int = 0


class TapeEvaluation(TapeTool):
    TITLE = "the watch on evaluation"

    def __init__(self, loop: TapeLoop) -> None:
        super().__init__(loop)
        self._models: weakref.WeakKeyDictionary[Model, _Watched] = weakref.WeakKeyDictionary()
        self._has_evaluated = False

    def on_pass(self, event: TapePass, first_input: Tensor | None, is_for_training: bool) -> None:
        own = self._models.setdefault(event.model, _Watched()) if is_for_training else self._models.get(event.model)
        if own is None:
            return
        if is_for_training:
            if first_input is not None and not own.trained.is_closed:
                (batch := Inputs()).add(_as_numbers(first_input))
                own.trained.join(batch)
            self._compare(own)
            return
        self._has_evaluated = True
        own.trained.are_all |= self.loop.fit is not None and not own.trained.is_closed  # An epoch has ended.
        own.random_passes += event.training is True and any(event.modes.values())
        if own.random_passes == _RUNNING and event.training is True:
            evidence = (
                f"The model has training=True in {counted(_RUNNING, 'call')} in a row that nothing is trained on."
            )
            layer, fix = next(iter(event.modes)), "Call it with training=False to evaluate."
            self.run.add(found("train-mode-in-eval", evidence, layer=layer, source=event.source, fix=fix))
        line = users_line()  # `evaluate` runs the graph that `fit` has traced.
        if line not in own.evaluated and len(own.evaluated) < _MOST_SOURCES:
            own.waiting.append((own.evaluated.setdefault(line, Inputs()), line))
        for inputs, source in own.waiting:
            if source == line and first_input is not None and not inputs.is_closed:
                inputs.add(_as_numbers(first_input))

    def after_steps(self, optimizers: object, count: int) -> None:
        for own in self._models.values():
            own.random_passes = 0

    def _compare(self, own: _Watched) -> None:
        while own.waiting:
            inputs, source = own.waiting.pop()
            self.run.add(*(found(code, evidence, source=source) for code, evidence in differences(own.trained, inputs)))

    def finish(self) -> None:
        for own in list(self._models.values()):
            self._compare(own)
        if self._models:
            self.run.passed(_OF_EVALUATION if self._has_evaluated else ())
            self.run.abstained(() if self._has_evaluated else _OF_EVALUATION, "no evaluation was seen")


def _as_numbers(tensor: Tensor) -> np.ndarray:
    values = np.asarray(tensor)
    return values if values.dtype.kind in "fiub" else np.zeros(0)
