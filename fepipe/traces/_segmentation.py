"""Metrics for masks."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.keys import Names, parse_keys, title
from fepipe._core.labels import require_labels
from fepipe._core.values import Keys
from fepipe._estimator._data import Data
from fepipe.errors import ConfigError, DataError, ShapeError
from fepipe.traces._metric import Metric, Tally


def _mean(sums: np.ndarray, counts: np.ndarray | np.intp) -> np.ndarray:
    return np.asarray(np.divide(sums, counts, out=np.full(np.shape(sums), math.nan), where=counts > 0))


class Dice(Metric):
    """The overlap of true and predicted masks: the mean over samples for each channel, and then over channels.

    The target has the prediction's shape, or is a map of class numbers. A sample's channel in which both masks are
    empty is passed over. A mask with NaN scores 0, with a warning.

    Args:
        threshold: values above it belong to the mask.
        mask_overlap: without it, a pixel is predicted only for its highest channel.
        exclude_channels: channels to leave out, such as the background.
        channel_mapping: names for channels, each of which is then logged as "Dice_name".
        include_std: also log the standard deviation over samples, as "Dice_std" and "Dice_name_std".
        ignore_label: pixels with this true value are left out of both masks. By default, that of the loss on the same
            prediction and target. If it is a class's number, that channel is left out too.
        class_axis: where the channels are, 1 or -1. By default axis 1 on torch, and otherwise the last. A single mask
            may keep its channel last on both.
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        threshold: float = 0.5,
        mask_overlap: bool = True,
        exclude_channels: int | Iterable[int] | None = None,
        channel_mapping: Mapping[int, str] | None = None,
        include_std: bool = False,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: str = "Dice",
        per_ds: bool = True,
        *,
        ignore_label: int | None = None,
        class_axis: int | None = None,
    ) -> None:
        super().__init__(
            true_key, pred_key, mode, ds_id, output_name, per_ds, ignore_label=ignore_label, class_axis=class_axis
        )
        self.threshold = checks.number("threshold", threshold, 0, 1)
        self.mask_overlap = checks.flag("mask_overlap", mask_overlap)
        self.include_std = checks.flag("include_std", include_std)
        excluded = exclude_channels if isinstance(exclude_channels, Iterable) else [exclude_channels]
        self.exclude_channels = [checks.whole_number("exclude_channels", n, 0) for n in excluded if n is not None]
        self._keys = {
            checks.whole_number("Each key of channel_mapping", channel, 0): f"{output_name}_{name}"
            for channel, name in (channel_mapping or {}).items()
            if channel not in self.exclude_channels
        }
        self.outputs += parse_keys(self._keys.values())
        self.output_directions = dict.fromkeys(self.outputs, "max")
        self.outputs += [f"{key}_std" for key in self.outputs if include_std]
        self._by_sample = np.empty(0)

    def _axis_of(self, y_true: np.ndarray, y_pred: np.ndarray) -> int:
        if self._stated_axis:
            return self._stated_axis
        if y_pred.ndim > 3 and y_pred.shape[-1] == 1:
            return -1
        names_channels = self.exclude_channels or self._keys or not self.mask_overlap
        has_several = y_pred.ndim == 3 and y_pred.shape[self._channel_axis] > 1
        if has_several and y_true.shape == y_pred.shape and not names_channels:
            raise ShapeError(
                f"Masks of shape {y_pred.shape} could be images with no channel axis, or signals with channels. Give "
                f"images that axis, as with ExpandDims. For signals, pass class_axis={self._channel_axis}."
            )
        return self._channel_axis

    def _by_channel(self, y_true: np.ndarray, y_pred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return both as (samples, channels, pixels), with 0 where the truth is ignored."""
        axis = self._axis_of(y_true, y_pred)
        if y_pred.ndim > 2:
            pred = np.moveaxis(y_pred, axis, 1)
            if y_true.shape == (len(pred), *pred.shape[2:], 1):
                y_true = y_true[..., 0]
            truth = np.moveaxis(y_true, axis, 1) if y_true.ndim == pred.ndim else y_true[:, None]
            samples, channels = pred.shape[:2]
            if channels > 1 and truth.shape == (samples, 1, *pred.shape[2:]):
                labels = truth.reshape(samples, 1, -1)
                scored = self._scored(labels)
                because = f"the prediction has {channels} channels"
                require_labels(np.where(scored, labels, 0), channels, because, may_ignore=True)
                return self._within(scored, labels == np.arange(channels)[:, None], pred.reshape(samples, channels, -1))
            if truth.shape == pred.shape:
                truth, pred = truth.reshape(samples, channels, -1), pred.reshape(samples, channels, -1)
                if self._ignored is not None and channels > 1 and 0 <= self._ignored < channels:
                    return self._within(truth[:, self._ignored, None] <= self.threshold, truth, pred)
                return self._within(self._scored(truth), truth, pred)
        raise ShapeError(
            f"A target of shape {y_true.shape} does not match a prediction of shape {y_pred.shape}. Dice needs masks "
            f"with channels on axis {axis}, and a target of that shape or with a class for each pixel."
        )

    def _within(self, scored: np.ndarray, truth: np.ndarray, pred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._ignored is None:
            return truth, pred
        if (channels := pred.shape[1]) > 1:
            scored = scored & (np.arange(channels) != self._ignored)[:, None]
        return np.where(scored, truth, 0), np.where(scored, pred, 0)

    def _tally_without_padding(self, y_true: np.ndarray, y_pred: np.ndarray, real: np.ndarray) -> Tally:
        """What is 0 in both masks adds to no score."""
        return self._tally(*(np.where(real.T, array.T, 0).T for array in (y_true, y_pred)))

    def _tally(self, y_true: np.ndarray, y_pred: np.ndarray) -> Tally:
        truth, pred = self._by_channel(y_true, y_pred)
        channels = pred.shape[1]
        if (largest := max([0, *self.exclude_channels, *self._keys])) >= channels:
            raise ConfigError(
                f"The channel {largest} is named, but {self.pred_key!r} has channels 0 to {channels - 1}."
            )
        for key, values, advice in (
            (self.true_key, truth, "Scale the mask, as with Binarize."),
            (self.pred_key, pred, "Apply a sigmoid or softmax to logits."),
        ):
            if (outside := (values < 0) | (values > 1) | (np.isnan(values) & (values is truth))).any():
                raise DataError(f"Dice needs values from 0 to 1, but {key!r} has {values[outside][0]}. {advice}")
        broken = np.isnan(pred).any(2)
        truth, chosen = truth > self.threshold, pred > self.threshold
        if not self.mask_overlap:
            chosen &= pred.argmax(1)[:, None] == np.arange(channels)[:, None]
        sizes = truth.sum(2) + chosen.sum(2)
        counted = (sizes > 0) | broken
        counted[:, self.exclude_channels] = False
        scores = np.where(counted & ~broken, 2 * (truth & chosen).sum(2) / sizes.clip(1), 0)
        self._by_sample = _mean(scores.sum(1), counted.sum(1))
        # One more column, for each sample's mean over its channels.
        scores = np.column_stack([scores, np.nan_to_num(self._by_sample)])
        counts = np.column_stack([counted, counted.any(1)]).sum(0)
        return {"sum": scores.sum(0), "squares": (scores**2).sum(0), "count": counts, "nan": int(broken.any(1).sum())}

    def on_batch_end(self, data: Data) -> None:
        self._by_sample = np.full(self.system.batch_size, math.nan)  # It stays so for a step that was dropped.
        super().on_batch_end(data)
        data.write_per_instance_log(self.output_name, self._by_sample)

    def _review(self, tally: Tally) -> None:
        if tally["nan"]:
            warn(f"{title(self)} scores {tally['nan']} samples as 0: {self.pred_key!r} has NaN. NaNTrace finds why.")
        if not tally["count"].any():
            warn(f"{title(self)} is NaN: every true and predicted mask is empty.")

    def _results(self, tally: Tally) -> Keys:
        means = _mean(tally["sum"], tally["count"])
        results = {self.output_name: _mean(np.nansum(means[:-1]), np.count_nonzero(tally["count"][:-1])).item()}
        results |= {key: means[channel].item() for channel, key in self._keys.items()}
        if self.include_std:
            spreads = np.sqrt((_mean(tally["squares"], tally["count"]) - means**2).clip(0))
            results |= {f"{key}_std": spreads[n].item() for n, key in {-1: self.output_name, **self._keys}.items()}
        return results
