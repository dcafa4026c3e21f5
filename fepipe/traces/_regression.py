"""Metrics for predicted quantities."""

import math

import numpy as np

from fepipe._core.blame import warn
from fepipe._core.keys import Names, title
from fepipe._core.values import Keys
from fepipe._estimator._system import System
from fepipe.errors import ShapeError
from fepipe.traces._metric import Metric, Tally


def _long_axes(array: np.ndarray) -> list[int]:
    return [len(array), *(size for size in array.shape[1:] if size != 1)]


class _Regression(Metric):
    def _ignored_label(self, system: System) -> None:
        """A quantity has no labels."""

    def _paired(self, y_true: np.ndarray, y_pred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return both in float64, without their axes of length 1. Nothing is broadcast."""
        shape = _long_axes(y_true)
        if shape != _long_axes(y_pred):
            raise ShapeError(
                f"A target of shape {y_true.shape} does not match a prediction of shape {y_pred.shape}. "
                f"{type(self).__name__} needs one predicted value for each true one."
            )
        return y_true.reshape(shape).astype(np.float64), y_pred.reshape(shape).astype(np.float64)

    def _review(self, tally: Tally) -> None:
        if not np.isfinite(tally["error"]).all():
            warn(f"{title(self)} is not finite, since {self.pred_key!r} or {self.true_key!r} is not.")


class MAE(_Regression):
    """The mean absolute error, over every value of every sample."""

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: str = "mae",
        per_ds: bool = True,
    ) -> None:
        super().__init__(true_key, pred_key, mode, ds_id, output_name, per_ds, direction="min")

    def _tally(self, y_true: np.ndarray, y_pred: np.ndarray) -> Tally:
        truth, pred = self._paired(y_true, y_pred)
        return {"error": float(np.abs(truth - pred).sum()), "count": truth.size}

    def _results(self, tally: Tally) -> Keys:
        return {self.output_name: tally["error"] / tally["count"] if tally["count"] else math.nan}


class RMSE(_Regression):
    """The root of the mean squared error, over every value of every sample."""

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: str = "rmse",
        per_ds: bool = True,
    ) -> None:
        super().__init__(true_key, pred_key, mode, ds_id, output_name, per_ds, direction="min")

    def _tally(self, y_true: np.ndarray, y_pred: np.ndarray) -> Tally:
        truth, pred = self._paired(y_true, y_pred)
        return {"error": float(np.square(truth - pred).sum()), "count": truth.size}

    def _results(self, tally: Tally) -> Keys:
        return {self.output_name: math.sqrt(tally["error"] / tally["count"]) if tally["count"] else math.nan}


class R2Score(_Regression):
    """R², as scikit-learn's `r2_score` gives it: the mean over the columns of `(B,)` or `(B, outputs)`.

    A column whose target never varies scores 1 if it is predicted exactly, and otherwise 0. One sample alone gives NaN.
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: str = "r2",
        per_ds: bool = True,
    ) -> None:
        super().__init__(true_key, pred_key, mode, ds_id, output_name, per_ds)

    def _tally(self, y_true: np.ndarray, y_pred: np.ndarray) -> Tally:
        truth, pred = self._paired(y_true, y_pred)
        if truth.ndim > 2:
            raise ShapeError(
                f"R2Score cannot tell which axis of the shape {y_pred.shape} holds the outputs. Reshape both keys to "
                "(rows, outputs)."
            )
        mean = truth.sum(0) / max(len(truth), 1)
        return {
            "count": len(truth),
            "error": np.square(truth - pred).sum(0),
            "mean": mean,
            "spread": np.square(truth - mean).sum(0),
            "lowest": truth.min(0, initial=math.inf),
            "highest": truth.max(0, initial=-math.inf),
        }

    def _merge(self, first: Tally, second: Tally) -> Tally:
        """Chan's update, since a plain sum of squares loses the spread of values that lie far from 0."""
        if np.shape(first["mean"]) != np.shape(second["mean"]):
            raise ShapeError(
                f"R2Score needs the same outputs in every batch, but {self.true_key!r} had {np.size(first['mean'])} "
                f"columns and then {np.size(second['mean'])}."
            )
        count = first["count"] + second["count"]
        share = second["count"] / max(count, 1)
        shift = second["mean"] - first["mean"]
        return {
            "count": count,
            "error": first["error"] + second["error"],
            "mean": first["mean"] + shift * share,
            "spread": first["spread"] + second["spread"] + shift**2 * first["count"] * share,
            "lowest": np.minimum(first["lowest"], second["lowest"]),
            "highest": np.maximum(first["highest"], second["highest"]),
        }

    def _results(self, tally: Tally) -> Keys:
        if tally["count"] < 2 or np.isnan(tally["error"]).any():
            return {self.output_name: math.nan}
        varies = tally["lowest"] < tally["highest"]
        scores = np.where(varies, 1 - tally["error"] / np.where(varies, tally["spread"], 1), tally["error"] == 0)
        return {self.output_name: float(scores.mean())}
