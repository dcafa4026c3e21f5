"""Measure and correct how far predicted probabilities are from observed frequencies (Kumar, Liang and Ma, 2019)."""

import math
from typing import Any

import numpy as np

from fepipe._core import calibration, checks, store
from fepipe._core.blame import warn
from fepipe._core.files import PathLike, path_argument
from fepipe._core.keys import Names, title
from fepipe._core.labels import require_labels
from fepipe._core.values import Keys
from fepipe._estimator._data import Data
from fepipe.errors import ConfigError
from fepipe.traces._metric import Metric, Tally
from fepipe.traces._own_files import OwnFiles

_BINS, _RESAMPLES = 15, 200


class _KeepsScores(Metric):
    _class_axis = -1

    def _tally(self, y_true: np.ndarray, y_pred: np.ndarray) -> Tally:
        labels, scores = self._axis.align(y_true, y_pred)
        if y_pred.ndim > 2:
            self._class_axis = -1 if (scores.shape, scores.strides) == (y_pred.shape, y_pred.strides) else 1
        scored, classes = self._scored(labels), max(scores.shape[-1], 2)
        require_labels(np.where(scored, labels, 0), classes, f"the prediction has {classes} classes", True)
        calibration.probabilities(scores[scored], bool(self._logits))
        return {"truth": [labels[scored]], "scores": [scores[scored]]}

    def _shares_and_hits(self, tally: Tally) -> tuple[np.ndarray, np.ndarray] | None:
        """Return a row for each class. Samples are sorted, so that their order among ranks changes nothing."""
        truth = np.concatenate(tally["truth"])
        shares = calibration.probabilities(np.concatenate(tally["scores"]), bool(self._logits)).T
        if not len(truth) or np.isnan(shares).any():
            warn(f"{title(self)} has no result: {self.pred_key!r} is NaN, or no sample is scored.")
            return None
        order = np.lexsort([truth, *shares])
        return shares[:, order], truth[order] == (np.arange(len(shares))[:, None] if len(shares) > 1 else [[1]])


class CalibrationError(_KeepsScores):
    """Measure overconfidence. A model is calibrated if, of the samples to which it gives 80%, 80% are right.

    The error is the root mean square gap between predicted probabilities and observed frequencies, less the part due
    to chance. It uses 15 bins of equal counts, fewer for under 30 samples, or one for each value of binned predictions.

    Args:
        method: "marginal" averages over all classes, and "top-label" scores each sample's most likely class.
        confidence_interval: a percentage. Bounds from 200 resamples are logged as `<output_name>_low` and `_high`.
        from_logits: as in AUCScore, like `ignore_label` and `class_axis`.
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: str = "calibration_error",
        method: str = "marginal",
        confidence_interval: float | None = None,
        per_ds: bool = True,
        *,
        from_logits: bool | None = None,
        ignore_label: int | None = None,
        class_axis: int | None = None,
    ) -> None:
        reading: dict[str, Any] = {"from_logits": from_logits, "ignore_label": ignore_label, "class_axis": class_axis}
        super().__init__(true_key, pred_key, mode, ds_id, output_name, per_ds, direction="min", **reading)
        self.method = checks.one_of("method", method, ("marginal", "top-label"))
        self.confidence_interval = confidence_interval
        if confidence_interval is not None:
            checks.number("confidence_interval, a percentage,", confidence_interval, 1, 99.9)

    def _results(self, tally: Tally) -> Keys:
        if (found := self._shares_and_hits(tally)) is None or (count := found[0].shape[1]) < 2:
            return {self.output_name: math.nan}
        shares, hits = found
        is_binned = all(len(np.unique(row)) < count / 4 for row in shares)
        if self.method == "top-label":
            if len(shares) == 1:
                shares, hits = np.vstack([1 - shares, shares]), np.vstack([~hits, hits])
            shares, hits = (np.take_along_axis(rows, shares.argmax(0)[None], 0) for rows in (shares, hits))
        most = min(_BINS, count // 2)  # A bin of one sample would count as no error.
        edges = [np.unique(row) if is_binned else calibration.equal_edges(row, most) for row in shares]
        bins: list[Any] = list(map(np.searchsorted, edges, shares))

        def square(weights: np.ndarray) -> float:
            return float(np.mean([_squared_error(*rows, weights) for rows in zip(bins, shares, hits, strict=True)]))

        squares = {"": square(np.ones(count))}
        if self.confidence_interval is not None:
            draws, half = np.random.default_rng(0), self.confidence_interval / 2
            resampled = [square(np.bincount(draws.integers(0, count, count), None, count)) for _ in range(_RESAMPLES)]
            # Resampling adds chance a second time, so only the spread is taken from it.
            low, middle, high = np.percentile(resampled, [50 - half, 50, 50 + half])
            squares |= {"_low": squares[""] + low - middle, "_high": squares[""] + high - middle}
        return {self.output_name + ending: math.sqrt(max(value, 0)) for ending, value in squares.items()}


def _squared_error(bins: np.ndarray, shares: np.ndarray, hits: np.ndarray, weights: np.ndarray) -> float:
    sums = np.array([np.bincount(bins, weights * values) for values in (1, shares, hits)])
    counts, predicted, observed = sums[:, sums[0] > 1]
    chance = observed * (counts - observed) / (counts - 1)
    return max(float((((predicted - observed) ** 2 - chance) / counts).sum()) / len(bins), 0)


class PBMCalibrator(_KeepsScores):
    """Fit a correction for overconfidence to each epoch's predictions. The op Calibrate applies it.

    Each class gets Platt scaling and then ten bins, by itself. So a sample's probabilities need not add up to 1, and
    its most likely class can change. Judge the result on test data, since the correction has seen the evaluation data.

    ```python
    import fepipe as fe
    from fepipe.datasets import NumpyDataset
    from fepipe.ops.numpyop import Calibrate
    from fepipe.traces import CalibrationError, PBMCalibrator

    # A model that is 99% sure, and right 3 times in 4.
    rows = {"p": [[0.99, 0.01], [0.01, 0.99]] * 400, "y": [0, 1, 0, 1, 0, 1, 1, 0] * 100}
    pipeline = fe.Pipeline(eval_data=NumpyDataset(rows), test_data=NumpyDataset(rows), batch_size=100)
    network = fe.Network([], pops=Calibrate("p", "calibrated", "calibrator.safetensors"))
    traces = [
        PBMCalibrator("y", "p", save_path="calibrator.safetensors"),
        CalibrationError("y", "p", mode="test", output_name="before"),
        CalibrationError("y", "calibrated", mode="test", output_name="after"),
    ]
    estimator = fe.Estimator(pipeline, network, epochs=1, traces=traces)
    estimator.fit()
    estimator.test()
    ```

    Args:
        output_name: under it, later Traces find the epoch's calibrated predictions. By default `<pred_key>_calibrated`.
        save_path: a file for the op Calibrate. It holds only numbers, and an exported model includes them.
        save_if_key: save only where this key is 0. With a BestModelSaver, pass "since_best_<metric>", so that the saved
            calibrator belongs to the saved weights.
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        output_name: str | None = None,
        save_path: PathLike | None = None,
        save_if_key: str | None = None,
        mode: Names = "eval",
        ds_id: Names = None,
        *,
        from_logits: bool | None = None,
        ignore_label: int | None = None,
        class_axis: int | None = None,
    ) -> None:
        reading: dict[str, Any] = {"from_logits": from_logits, "ignore_label": ignore_label, "class_axis": class_axis}
        super().__init__(true_key, pred_key, mode, ds_id, output_name or f"{pred_key}_calibrated", False, **reading)
        if save_if_key is not None and save_path is None:
            raise ConfigError("save_if_key says when to save, so it needs a save_path.")
        self.save_path = None if save_path is None else path_argument("save_path", save_path)
        self.save_if_key = save_if_key
        self.inputs += [save_if_key] if save_if_key else []
        self._files = OwnFiles()

    def on_begin(self, data: Data) -> None:
        super().on_begin(data)
        self._files.begin(self.system)

    def on_epoch_end(self, data: Data) -> None:
        tallies = self._tallies.values()
        tally = {name: [piece for one in tallies for piece in one[name]] for name in ("truth", "scores")}
        if not tallies or (found := self._shares_and_hits(tally)) is None:
            return
        if constant := np.flatnonzero(found[1].all(1) | ~found[1].any(1)).tolist():
            warn(f"{title(self)} cannot scale the columns {constant}: their class has no samples, or all of them.")
        self._settle(self.system)
        table = {"classes": list(map(calibration.fitted, *found)), "from_logits": bool(self._logits)}
        table["class_axis"] = self._class_axis
        data.write_without_log(self.output_name, calibration.calibrated(table, np.concatenate(tally["scores"])))
        if self.save_path and self.system.rank == 0 and (not self.save_if_key or data[self.save_if_key] == 0):
            with self._files.writing(self.save_path):
                store.save(self.save_path, table, calibration.KIND)
