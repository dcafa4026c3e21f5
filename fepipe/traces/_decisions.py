"""Read a target and a prediction as one class number each for every sample, pixel or token."""

import numpy as np

from fepipe._core.labels import require_labels
from fepipe.errors import LabelError, ShapeError

# Stands for a prediction that names no class, such as a NaN.
NO_CLASS = -1
_MOST_CLASSES = 2**20


def _is_one_hot(y_true: np.ndarray, axis: int, ignored: int | None) -> bool:
    """A row that is not scored is filled with the ignored label."""
    rows = np.moveaxis(y_true, axis, -1)
    rows = rows if ignored is None else rows[(rows != ignored).any(-1)]
    return rows.min(initial=0) >= 0 and np.allclose(rows.sum(-1, dtype=np.float64), 1, atol=0.02)


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return tuple(np.delete(shape, axis).tolist())


def _holds_labels(truth: tuple[int, ...], prediction: tuple[int, ...], axis: int) -> bool:
    rest = _without(prediction, axis)
    # A mask comes from its file as (H, W, 1), wherever the framework has its channels.
    masks = [(*rest, 1)] if len(prediction) > 3 else []
    return truth in (rest, (rest[0], 1, *rest[1:]) if axis == 1 else (*rest, 1), *masks)


def _holds_columns(truth: tuple[int, ...], prediction: tuple[int, ...], axis: int) -> bool:
    same_rest = len(truth) == len(prediction) and _without(truth, axis) == _without(prediction, axis)
    return same_rest and prediction[axis] in (1, truth[axis])


class ClassAxis:
    """Where a prediction has its classes. The first batch settles it for the run, and the axis settles the rest."""

    def __init__(self, given: int | None, usual: int, ignored: int | None) -> None:
        self._ignored = ignored
        self._choices = [given] if given else list(dict.fromkeys([usual, -1]))
        # By the prediction's number of axes.
        self._settled: dict[int, int] = {}

    def align(self, y_true: np.ndarray, y_pred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return labels, and scores with a row for each label and the classes on the last axis."""
        shapes = f"A target of shape {y_true.shape} does not match a prediction of shape {y_pred.shape}."
        if y_pred.ndim == 1 or (y_pred.dtype.kind != "f" and y_true.shape in (y_pred.shape, (*y_pred.shape, 1))):
            y_pred = y_pred[..., None]
            axes = [-1]
        elif y_pred.ndim in self._settled:
            axes = [self._settled[y_pred.ndim]]
            shapes += f" Earlier batches had the classes on axis {axes[0]}."
        else:
            axes = self._choices if y_pred.ndim > 2 else [-1]
        if fitting := [axis for axis in axes if _holds_labels(y_true.shape, y_pred.shape, axis)]:
            axis = self._choose(fitting, y_pred.shape, len(axes) > 1)
            return y_true.reshape(_without(y_pred.shape, axis)), np.moveaxis(y_pred, axis, -1)
        if not (fitting := [axis for axis in axes if _holds_columns(y_true.shape, y_pred.shape, axis)]):
            raise ShapeError(
                f"{shapes} The target needs the prediction's shape without its class axis, or the same shape if it is "
                "one-hot. Check that the target's key comes first."
            )
        if not (one_hot := [axis for axis in fitting if _is_one_hot(y_true, axis, self._ignored)]):
            for mark in (y_true.min(), y_true.max()):
                if mark not in (0, 1) and any(_is_one_hot(y_true, axis, mark) for axis in fitting):
                    raise LabelError(
                        f"The target is one-hot, but has rows that are filled with {mark:g}. If that marks what is not "
                        f"to be scored, pass ignore_label={mark:g}."
                    )
            raise LabelError(
                f"The target has shape {y_true.shape}, so it is read as one-hot, but its entries do not add up to 1 "
                "over the classes. For several independent yes-or-no labels, give the prediction an extra last axis "
                "of length 1."
            )
        axis = self._choose(one_hot, y_pred.shape, len(axes) > 1)
        labels = y_true.argmax(axis)
        if self._ignored is not None:
            labels[(y_true == self._ignored).all(axis)] = self._ignored
        return labels, np.moveaxis(y_pred, axis, -1)

    def _choose(self, fitting: list[int], shape: tuple[int, ...], is_open: bool) -> int:
        if len(fitting) > 1 and shape[1] == shape[-1] == 1:
            return -1  # Both read alike, so this batch settles nothing.
        # An image has its channels where the framework says. Sequences come in both layouts.
        if len(fitting) > 1 and len(shape) == 3:
            raise ShapeError(
                f"The classes of a prediction of shape {shape} could be on either axis. Pass class_axis=-1 for "
                "(batch, length, classes), or class_axis=1 for (batch, classes, length)."
            )
        if is_open:
            self._settled[len(shape)] = fitting[0]
        return fitting[0]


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
        require_labels(labels, columns, f"the prediction has {columns} classes", may_ignore=True)
    elif from_logits:
        require_labels(labels, 2, "the prediction is one logit")
    else:
        require_labels(labels, _MOST_CLASSES, "a metric counts by class")
