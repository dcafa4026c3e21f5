"""Metrics that rank scores, and so must keep them."""

import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.keys import Names, runs_in, title
from fepipe._core.labels import require_labels
from fepipe._core.values import Keys
from fepipe.errors import ConfigError, DataError
from fepipe.traces._metric import Metric, Tally


class AUCScore(Metric):
    """The area under the ROC curve, as scikit-learn's `roc_auc_score` gives it. The arguments are that function's.

    Where it is not defined, as with only one class or a NaN among the scores, it is NaN, with a warning.

    It reads the shapes that Accuracy does, and also a target of the prediction's shape with a yes or no in each column.
    It keeps every score of the epoch in memory.

    Args:
        from_logits: with more than two classes, apply a softmax first. By default, as the loss of the same
            prediction says.
        ignore_label: as in Accuracy, like `class_axis`.
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: str = "auc",
        average: str | None = "macro",
        sample_weight: ArrayLike | None = None,
        max_fpr: float | None = None,
        multi_class: str = "raise",
        labels: Sequence[int] | None = None,
        per_ds: bool = True,
        *,
        from_logits: bool | None = None,
        ignore_label: int | None = None,
        class_axis: int | None = None,
    ) -> None:
        reading: dict[str, Any] = {"from_logits": from_logits, "ignore_label": ignore_label, "class_axis": class_axis}
        super().__init__(true_key, pred_key, mode, ds_id, output_name, per_ds, **reading)
        self.average = checks.one_of("average", average, ("macro", "micro", "weighted", "samples", None))
        self.max_fpr = None if max_fpr is None else checks.number("max_fpr", max_fpr, 1e-30, 1)
        self.multi_class = checks.one_of("multi_class", multi_class, ("raise", "ovr", "ovo"))
        self.sample_weight = sample_weight
        self.labels = labels

    def on_prepare(self, cleanup: ExitStack) -> None:
        if self.sample_weight is not None and (runs_in(self, "train") or self.system.strategy.share is not None):
            raise ConfigError(
                f"The sample_weight of {title(self)} follows the data's order, which is lost in train mode and among "
                "several ranks. Use it in eval or test mode, on one process."
            )

    def _tally(self, y_true: np.ndarray, y_pred: np.ndarray) -> Tally:
        if y_true.shape == y_pred.shape and y_true.ndim == 2 and y_true.shape[1] > 1 and self.multi_class == "raise":
            # 0 and 1 mean no and yes here, and so mark nothing.
            rows = np.asarray(self._scored(y_true).any(1) | (self._ignored in (0, 1)))
            require_labels(np.where(rows[:, None], y_true, 0), 2, "each column of the target says yes or no")
            return {"truth": [y_true[rows].astype(bool)], "scores": [y_pred[rows]]}
        labels, scores = self._axis.align(y_true, y_pred)
        columns = scores.shape[-1]
        if columns > 2 and self.multi_class == "raise":
            raise ConfigError(f"{self.pred_key!r} has {columns} classes, so choose multi_class='ovr' or 'ovo'.")
        scored = self._scored(labels)
        if self.labels is None:
            classes = max(columns, 2)
            require_labels(np.where(scored, labels, 0), classes, f"the prediction has {classes} classes", True)
        scores = scores[scored]
        if columns == 2:  # The difference ranks logits and probabilities alike.
            scores = np.diff(scores.astype(np.float64))
        return {"truth": [labels[scored]], "scores": [scores if columns > 2 else scores.flatten()]}

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        scores = scores.astype(np.float64)
        if self._logits:
            scores = np.exp(scores - scores.max(1, keepdims=True))
        elif scores.min(initial=0) < 0 or not np.allclose(scores.sum(1), 1, atol=0.02):
            raise DataError(f"The rows of {self.pred_key!r} are not probabilities. For logits, pass from_logits=True.")
        # Half-precision probabilities do not add up closely enough for scikit-learn.
        return scores if np.allclose(scores.sum(1), 1) else scores / scores.sum(1, keepdims=True)

    def _refuse(self, tally: Tally) -> None:
        truth, scores = tally["truth"][0], tally["scores"][0]
        if scores.ndim > truth.ndim and np.isfinite(scores).all():
            self._probabilities(scores)

    def _results(self, tally: Tally) -> Keys:
        from sklearn.metrics import roc_auc_score

        truth, scores = np.concatenate(tally["truth"]), np.concatenate(tally["scores"])
        if count := int((~np.isfinite(scores)).sum()):
            warn(f"{title(self)} is NaN: {count} scores in {self.pred_key!r} are not finite. NaNTrace finds out why.")
            return {self.output_name: math.nan}
        labels = self.labels
        if scores.ndim > truth.ndim:
            scores = self._probabilities(scores)
            labels = range(scores.shape[1]) if labels is None else labels
        settings = {name: getattr(self, name) for name in ("average", "sample_weight", "max_fpr", "multi_class")}
        area = math.nan
        try:
            with warnings.catch_warnings(action="ignore"):
                if truth.size and truth.min() != truth.max():
                    area = roc_auc_score(truth, scores, labels=None if labels is None else list(labels), **settings)
        except ValueError as error:
            raise DataError(f"The ROC AUC of {self.pred_key!r} cannot be computed: {error}") from error
        if np.isnan(area).any():
            warn(f"{title(self)} is NaN: it needs samples of every class, and {self.true_key!r} lacks some.")
        return {self.output_name: area if np.ndim(area) else float(area)}
