"""What only the arguments of Keras's `compile` and `fit` show."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from fepipe._core.values import leaves
from fepipe.backends._programs import IncompleteError, calls_behind
from fepipe.backends._protocol import Model
from fepipe.backends._tapes import Applied, Fit
from fepipe.debug._check._findings import Finding, found
from fepipe.debug._check._registry import CHECKS
from fepipe.debug._watch._tape_steps import named
from fepipe.debug._watch._tape_tools import TapeLoop, TapeTool

_FEWEST_OF_A_CLASS = 5


def _classes(truths: Any) -> np.ndarray | None:
    values = np.asarray(truths)
    if values.dtype.kind not in "fiub" or values.ndim not in (1, 2) or (values != values.astype(int)).any():
        return None
    if values.size == len(values):
        return values.ravel().astype(int)
    return values.argmax(1) if (values.sum(1) == 1).all() and values.min() == 0 else None


def _uneven_split(event: Fit) -> Iterator[Finding]:
    for truths in leaves(event.y):
        with np.errstate(all="ignore"):
            classes = _classes(truths)
        if classes is None or len(kinds := np.unique(classes)) * _FEWEST_OF_A_CLASS > len(classes) * event.held_out:
            continue
        head, tail = np.split(np.searchsorted(kinds, classes), [int(len(classes) * (1 - event.held_out))])
        trained, held = (np.bincount(each, minlength=len(kinds)) / len(each) for each in (head, tail))
        if np.abs(trained - held).sum() / 2 > 0.3 + np.sqrt(len(kinds) / len(tail)) / 2:
            most = np.argmax(held - trained)
            evidence = (
                "validation_split takes the end of the arrays, before any shuffling. Class "
                f"{kinds[most]} is {held[most]:.0%} of the validation data, and {trained[most]:.0%} of the rest."
            )
            fix = "Shuffle the arrays together before fit, or give it validation_data."
            level = "error" if held[trained == 0].sum() > 0.2 else "warning"
            yield found("sorted-by-label", evidence, source=event.source, fix=fix, level=level)


def _score(metric: Any, truth: np.ndarray, prediction: np.ndarray) -> float:
    metric.reset_state()
    metric.update_state(truth, prediction.astype(np.float32))
    return float(metric.result())


def _unsuited(metric: Any, truth: np.ndarray, shape: tuple[int, ...]) -> tuple[str, str] | None:
    """Try an accuracy on predictions that are all right and all wrong. Return the evidence and its level."""
    is_dense = truth.size == np.prod(shape)
    if is_dense and (truth.min() < -1 or truth.max() > 1):
        return "counts right classes, but the model predicts quantities", "warning"
    if not (is_dense or truth.size * shape[-1] == np.prod(shape)) or (truth != truth.round()).any() or truth.min() < 0:
        return None
    hits = truth.reshape(shape) if is_dense else truth.reshape(*shape[:-1], 1) == np.arange(shape[-1])
    right = 0.02 + 0.96 * hits
    has_one_class = shape[-1] > 1 and (hits.sum(-1) == 1).all()
    wrong = np.roll(right, 1, -1) if has_one_class else 1 - right
    scores = [_score(metric, truth, each) for each in (right, wrong)]
    if scores[0] < 0.5 or (
        scores[1] > 0.3 and "TopK" not in type(metric).__name__ + metric.name.title().replace("_", "")
    ):
        level = "error" if scores[0] <= scores[1] else "warning"
        return (
            f"is {scores[0]:.2f} where every prediction is right, and {scores[1]:.2f} where every one is wrong",
            level,
        )
    return None


class Fits(TapeTool):
    TITLE = "the watch on fit"

    def __init__(self, loop: TapeLoop) -> None:
        super().__init__(loop)
        self._trained: weakref.WeakKeyDictionary[Model, set[int]] = weakref.WeakKeyDictionary()
        self._steps_before = 0

    def before_fit(self, event: Fit) -> None:
        model = event.model
        self._steps_before = self.run.result.steps
        if event.held_out and event.y is not None:
            self.run.add(*_uneven_split(event))
        if model.built and model.weights and not model.trainable_weights:
            self.run.add(found("frozen-head", f"No weight of {model.name!r} is trainable.", source=event.source))
        if model.train_function is None or model.run_eagerly or model not in self._trained:
            return
        for code, is_trainable, fate in (
            ("not-updated", True, "stay as they are"),
            ("frozen-changed", False, "keep learning"),
        ):
            if own := [w for w in model.weights if w.trainable == is_trainable != (id(w) in self._trained[model])]:
                evidence = (
                    f"`trainable` has changed since the last fit, whose graph is used again: {named(own)} {fate}."
                )
                self.run.add(found(code, evidence, source=event.source, fix="Call compile again after the change."))

    def after_fit(self, event: Fit) -> None:
        self._trained[event.model] = set(map(id, event.model.trainable_weights))
        if self.run.result.steps == self._steps_before:
            self.run.abstained(CHECKS, "no step of fit was seen, as under a tf.distribute strategy")

    def on_trial(self, first: Applied) -> None:
        fit, losses = self.loop.fit, []
        with suppress(IncompleteError):
            losses = [c for c in calls_behind(each.backward.value for each in first.origins) if c.kind == "loss"]
        inputs = losses[0].inputs or [] if len(losses) == 1 else []
        if fit is None or len(inputs) < 2 or inputs[0].call is not None or len(inputs[1].shape) < 2:
            return
        compiled = (own for metric in fit.model.metrics for own in getattr(metric, "metrics", ()))
        for metric in (
            each
            for each in compiled
            if type(each).__module__.endswith("accuracy_metrics") or each.name in ("accuracy", "acc")
        ):
            before = self.loop.following.snapshot()
            before.add(metric.variables)
            with self.loop.following.rewound(before):
                verdict = _unsuited(metric, np.asarray(inputs[0].tensor), inputs[1].shape)
            if verdict is not None:
                evidence = f"The metric {metric.name!r} ({type(metric).__name__}) {verdict[0]}."
                fix = "For classes, give compile the name 'accuracy', and Keras chooses. For quantities, use 'mae'."
                self.run.add(found("wrong-metric", evidence, source=fit.source, fix=fix, level=verdict[1]))
