"""Metrics for classifiers."""

from typing import Any

import numpy as np

from fepipe._core.keys import Names
from fepipe.errors import ShapeError
from fepipe.traces._metric import Metric


class Accuracy(Metric):
    """The share of samples whose predicted class is right. Several columns are arg-maxed, and one is rounded.

    Args:
        from_logits: a one-column prediction is a logit, not a probability.
        per_ds: also log each named dataset's figure, as "accuracy|name".
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        from_logits: bool = False,
        output_name: str = "accuracy",
        per_ds: bool = True,
    ) -> None:
        super().__init__(true_key, pred_key, mode, ds_id, output_name, per_ds)
        self.from_logits = from_logits

    def _tally(self, y_true: np.ndarray, y_pred: np.ndarray) -> dict[str, Any]:
        truth = y_true.argmax(-1) if y_true.ndim > 1 and y_true.shape[-1] > 1 else y_true
        if y_pred.ndim > 1 and y_pred.shape[-1] > 1:
            predicted = y_pred.argmax(-1)
        else:
            predicted = y_pred > 0 if self.from_logits else np.round(y_pred)
        if truth.size != predicted.size:
            raise ShapeError(f"A truth of shape {y_true.shape} does not match a prediction of shape {y_pred.shape}.")
        return {"right": int((truth.ravel() == predicted.ravel()).sum()), "all": truth.size}

    def _results(self, tally: dict[str, Any]) -> dict[str, Any]:
        return {self.output_name: tally["right"] / tally["all"]}
