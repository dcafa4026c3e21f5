"""What FastEstimator's scripts rely on, and what would hide a mistake in new code."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from fepipe import backends, datasets, traces
from fepipe._core.blame import warn
from fepipe._core.keys import title
from fepipe._core.values import map_leaves
from fepipe.backends._cross_entropy import binary_losses
from fepipe.backends._pairing import fits, masked_mean, padding_mask, paired
from fepipe.datasets._wrappers import samples_in
from fepipe.traces._best import BestWatcher, _declared_directions


def _taking_tables(loss: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(loss, assigned=("__name__", "__qualname__", "__doc__"))
    def call(*args: Any, **kwargs: Any) -> Any:
        (given := inspect.signature(loss).bind(*args, **kwargs)).apply_defaults()
        y_pred, y_true, from_logits, average_loss, weights = given.args
        if hasattr(weights, "lookup"):
            with sys.modules["tensorflow"].init_scope():
                listed = dict(zip(*backends.to_number(list(weights.export())).tolist(), strict=True))
                classes = range(2 if loss is backends.binary_crossentropy else y_pred.shape[-1])
                weights = {label: listed.get(label, float(weights.default_value)) for label in classes}
        has_more = weights or kwargs.keys() & given.kwargs.keys()
        if loss is not backends.binary_crossentropy or has_more or not fits(y_pred.shape, np.shape(y_true)):
            return loss(y_pred, y_true, from_logits, average_loss, weights, **given.kwargs)
        losses = binary_losses(*paired(y_pred, y_true), from_logits)  # Its truths may lie outside 0 to 1.
        return masked_mean(losses, padding_mask(y_pred), None if average_loss else tuple(range(1, len(losses.shape))))

    return call


binary_crossentropy = _taking_tables(backends.binary_crossentropy)
categorical_crossentropy = _taking_tables(backends.categorical_crossentropy)
sparse_categorical_crossentropy = _taking_tables(backends.sparse_categorical_crossentropy)


def to_type(data: object) -> Any:
    """Replace each tensor in the data by its framework's own dtype."""
    return map_leaves(lambda value: (value if hasattr(value, "dtype") else np.asarray(value)).dtype, data)


def LeNet(input_shape: Sequence[int] = (28, 28, 1), classes: int = 10) -> Any:
    """The softmax is a part of the last dense layer, since scripts count layers from the end."""
    from fepipe.architectures import tensorflow

    model = tensorflow.LeNet(input_shape, classes)
    dense, softmax = model.layers[-2:]
    dense.activation, dense.dtype_policy = softmax.activation, softmax.dtype_policy
    return type(model)(model.input, dense(dense.input))


class BatchDataset(datasets.BatchDataset):
    """A sample that is filtered out with replacement takes its batch along, and a full one is drawn."""

    batches_stay_whole = True


class InterleaveDataset(datasets.InterleaveDataset):
    """Each item is a list of samples."""

    def _item_at(self, index: int, rng_key: int) -> object:
        return samples_in(super()._item_at(index, rng_key))


class Accuracy(traces.Accuracy):
    """A one-hot truth may have more columns than the scores."""

    def _tally(self, y_true: np.ndarray, y_pred: np.ndarray) -> Any:
        is_wider = y_true.ndim == y_pred.ndim == 2 and y_true.shape[1] > y_pred.shape[1] > 1
        return super()._tally(y_true.argmax(1) if is_wider else y_true, y_pred)


class _Lenient(BestWatcher):
    """It does nothing where its mode has no data, and takes lower for better where the metric does not say."""

    def on_prepare(self, cleanup: ExitStack) -> None:
        if not self.mode & self.system.pipeline.get_modes():
            return warn(f"{title(self)} will do nothing, since the Pipeline has no {min(self.mode)}_data.")
        if not (self._asked or _declared_directions(self.system, self._key)):
            warn(f"{title(self)} assumes a lower {self._key!r} is better. Pass {self._ARGUMENT}='min' or 'max'.")
            self._asked = "min"
        return super().on_prepare(cleanup)


class BestModelSaver(_Lenient, traces.BestModelSaver): ...


class EarlyStopping(_Lenient, traces.EarlyStopping): ...


class ReduceLROnPlateau(_Lenient, traces.ReduceLROnPlateau): ...
