"""Losses other than the cross-entropies."""

from fepipe.backends._pairing import paired
from fepipe.backends._protocol import Tensor
from fepipe.backends._registry import tensors_of


def _mean_of_last_axis(errors: Tensor) -> Tensor:
    """Average over the last axis, unless that is the batch axis."""
    return tensors_of(errors).reduce("mean", errors, -1, False) if len(errors.shape) > 1 else errors


def mean_squared_error(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """Return the mean of the squared error over the last axis. The truth comes first."""
    y_pred, y_true = paired(y_pred, y_true)
    return _mean_of_last_axis((y_pred - y_true) ** 2)
