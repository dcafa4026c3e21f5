"""Read a truth and a prediction as one class number each for every sample, pixel or token."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fepipe._core.labels import require_labels
from fepipe.errors import LabelError, ShapeError

# Stands for a prediction that names no class, such as a NaN.
NO_CLASS = -1
_MOST_CLASSES = 2**20


@dataclass
class Aligned:
    """`labels` has one entry for each row of `scores`, whose last axis is the class axis."""

    labels: np.ndarray
    scores: np.ndarray


def _one_hot_labels(y_true: np.ndarray, axes: Sequence[int]) -> tuple[np.ndarray, int]:
    for axis in axes:
        if y_true.min(initial=0) >= 0 and np.allclose(y_true.sum(axis, dtype=np.float64), 1, atol=0.02):
            return y_true.argmax(axis), axis
    raise LabelError(
        f"The truth has shape {y_true.shape}, so it is read as one-hot, but its entries do not add up to 1 over the "
        "classes. For several independent yes-or-no labels, give the prediction an extra last axis of length 1."
    )


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return tuple(np.delete(shape, axis).tolist())


def align(y_true: np.ndarray, y_pred: np.ndarray, axes: Sequence[int]) -> Aligned:
    """Take as the class axis the first of `axes` for which the shapes fit."""
    shapes = f"A truth of shape {y_true.shape} does not match a prediction of shape {y_pred.shape}."
    if y_pred.ndim == 1 or (y_pred.dtype.kind != "f" and y_pred.shape == y_true.shape):
        y_pred, axes = y_pred[..., None], [-1]
    axes = [axis for axis in axes if -y_pred.ndim < axis < y_pred.ndim]
    for axis in axes:
        rest = _without(y_pred.shape, axis)
        has_unit_axis = y_true.ndim == y_pred.ndim and y_true.shape[axis] == 1
        if rest == (_without(y_true.shape, axis) if has_unit_axis else y_true.shape):
            return Aligned(y_true.reshape(rest), np.moveaxis(y_pred, axis, -1))
    fitting = [
        axis
        for axis in (axes if y_true.ndim == y_pred.ndim else ())
        if _without(y_true.shape, axis) == _without(y_pred.shape, axis)
        and y_pred.shape[axis] in (1, y_true.shape[axis])
    ]
    if not fitting:
        raise ShapeError(
            f"{shapes} The truth needs the prediction's shape less its class axis, or the same shape if it is one-hot. "
            "Check that the truth's key comes first."
        )
    labels, axis = _one_hot_labels(y_true, fitting)
    return Aligned(labels, np.moveaxis(y_pred, axis, -1))


def decide(scores: np.ndarray, from_logits: bool) -> np.ndarray:
    """Arg-max several columns, and round one."""
    if scores.shape[-1] > 1:
        return np.where(np.isfinite(scores.max(-1)), scores.argmax(-1), NO_CLASS)
    column = scores[..., 0].astype(np.float64)
    if from_logits:
        return np.where(np.isnan(column), NO_CLASS, column > 0)
    rounded = np.round(column)
    return np.where((rounded >= 0) & (rounded < _MOST_CLASSES), rounded, NO_CLASS).astype(np.int64)


def check_labels(labels: np.ndarray, columns: int, from_logits: bool) -> None:
    if columns > 1:
        require_labels(labels, columns, f"the prediction has {columns} classes")
    elif from_logits:
        require_labels(labels, 2, "the prediction is one logit")
    else:
        require_labels(labels, _MOST_CLASSES, "a metric counts by class")
