"""Read a target and a prediction as one label, and a logit for every class, for each sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fepipe._core.labels import require_labels
from fepipe.errors import DataError, LabelError, ShapeError
from fepipe.traces._decisions import ClassAxis

_ROUNDING = 0.02


@dataclass
class ClassScores:
    """Where `from_logits` is None, the first predictions settle it."""

    true_key: str
    pred_key: str
    from_logits: bool | None
    ignored: int | None
    names: Sequence[str] | None

    def read(self, y_true: np.ndarray, y_pred: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return which samples are not ignored, and the labels and logits of those."""
        for key, value, kinds in ((self.true_key, y_true, "biuf"), (self.pred_key, y_pred, "f")):
            if value.dtype.kind not in kinds or not value.ndim:
                wanted = "a score for each class" if kinds == "f" else "a class number or a one-hot row"
                raise DataError(f"{key!r} needs {wanted} for each sample, but is {value.dtype} of shape {value.shape}.")
            if math.prod(value.shape[1:]) != max(value.shape[1:], default=1):
                raise self._several_labels(key, value)
        y_true, y_pred = y_true.reshape(len(y_true), -1), y_pred.reshape(len(y_pred), -1)
        if y_true.shape[1] > 1 or (y_pred.shape[1] == 1 and y_true.dtype.kind == "f"):
            y_true = self._unsmoothed(y_true, y_pred.shape[1])
        labels, scores = ClassAxis(-1, -1, self.ignored).align(y_true, y_pred)
        scored = labels != self.ignored
        classes = max(scores.shape[1], 2)
        require_labels(np.where(scored, labels, 0), classes, f"the prediction has {classes} classes", may_ignore=True)
        if self.names is not None and len(self.names) != classes:
            raise ShapeError(f"class_names has {len(self.names)} names, but {self.pred_key!r} has {classes} classes.")
        return scored, labels[scored].astype(np.int64), self._logits(scores)[scored]

    def _several_labels(self, key: str, value: np.ndarray) -> ShapeError:
        return ShapeError(
            f"Only one label for each sample can be ranked, and not one for each token, pixel or tag, but {key!r} has "
            f"the shape {value.shape}."
        )

    def _unsmoothed(self, y_true: np.ndarray, columns: int) -> np.ndarray:
        """Smoothing leaves two shares, one for yes and one for no. A blend of samples has more."""
        scored = y_true != self.ignored
        shares = np.unique(y_true[scored & (y_true >= 0) & (y_true <= 1)])
        if len(np.unique(shares.astype(np.float64).round(4))) > 2 or (columns <= 2 and 0.5 in shares):
            raise LabelError(
                f"{self.true_key!r} holds blended or soft labels, so a sample has no one label to judge. Name a key "
                "that has class numbers, in a run that does not mix samples."
            )
        if y_true.shape[1] == 1:
            return np.where(scored & (y_true > 0) & (y_true < 1), y_true.round(), y_true)
        if len(shares) == 2 and (np.count_nonzero(y_true == shares[1], axis=1) > 1).any():
            raise self._several_labels(self.true_key, y_true)
        return y_true

    def _logits(self, scores: np.ndarray) -> np.ndarray:
        scores, is_binary = scores.astype(np.float64), scores.shape[1] == 1
        finite = scores[np.isfinite(scores).all(1)]
        is_within = finite.min(initial=0) >= -_ROUNDING and finite.max(initial=0) <= 1 + _ROUNDING
        if self.from_logits is None and len(finite):
            self.from_logits = not (is_within and (is_binary or np.allclose(finite.sum(1), 1, atol=_ROUNDING)))
        if self.from_logits:
            return np.column_stack([np.zeros_like(scores), scores]) if is_binary else scores
        if not is_within:
            raise DataError(
                f"{self.pred_key!r} is read as probabilities, but runs from {finite.min():.3g} to {finite.max():.3g}. "
                "If it holds logits, pass from_logits=True."
            )
        if is_binary:  # A float32 near 1 leaves nothing finer for the other class, and both must be treated alike.
            scores = np.column_stack([1 - scores, scores]).clip(2.0**-24)
        return np.asarray(np.log(scores.clip(np.finfo(np.float32).tiny)))
