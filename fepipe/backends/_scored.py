"""Find the places of a target that a loss scores, and what each weighs.

A class number that equals `ignore_label` is left out. So is each such entry of a target with the prediction's shape,
which is how Onehot and padding mark a whole row. The masks here are true at the scored places, as Keras's are.
"""

import math

import numpy as np

from fepipe._core.labels import require_mark
from fepipe._core.values import NUMERIC_KINDS
from fepipe.backends._pairing import as_float, blanked, fits, padding_mask, shape_text
from fepipe.backends._registry import tensors_of
from fepipe.backends._tensors import Tensor
from fepipe.errors import DataError, LabelError, ShapeError

_TEXT_LABELS = (
    "The labels are text or other objects, and must be class numbers from 0. Number them in the Pipeline, as with "
    "LambdaOp(['cat', 'dog'].index, 'y', 'y')."
)


def as_labels(labels: Tensor, like: Tensor) -> Tensor:
    """Return a tensor like another, in a dtype that has room for any `ignore_label`."""
    tensors = tensors_of(like)
    if not tensors.is_tensor(labels):
        if (labels := np.asarray(labels)).dtype.kind not in NUMERIC_KINDS:
            raise LabelError(_TEXT_LABELS)
        labels = tensors.beside(labels, like)
    if (dtype := tensors.dtype(labels)) == "string":
        raise LabelError(_TEXT_LABELS)
    return as_float(labels) if "float" in dtype else tensors.cast(labels, "int64")


def scored_places(y_pred: Tensor, y_true: Tensor, ignore_label: int | None) -> Tensor | None:
    """Return a mask of the target's shape, or with no `ignore_label` the prediction's padding mask, if it has one."""
    padding = padding_mask(y_pred)
    if ignore_label is None:
        return padding
    labels = as_labels(y_true, y_pred)
    return blanked(labels, padding, ignore_label) != ignore_label


def scored_shares(y_pred: Tensor, y_true: Tensor, ignore_label: int | None) -> Tensor | None:
    """The same, for a target that holds a share from 0 to 1 for each prediction."""
    require_mark(ignore_label)
    return scored_places(y_pred, y_true, ignore_label)


def any_scored(mask: Tensor, axis: int | tuple[int, ...], keepdims: bool = False) -> Tensor:
    tensors = tensors_of(mask)
    return tensors.reduce("max", tensors.cast(mask, "int32"), axis, keepdims) > 0


def scored_samples(mask: Tensor | None) -> Tensor | None:
    """Mark the samples that have anything to score."""
    return None if mask is None else any_scored(mask, tuple(range(1, len(mask.shape))))


def count_scored(values: Tensor, mask: Tensor | None) -> Tensor:
    """Count what `masked_mean` averages over. With no mask that is a plain number, unless a graph leaves it open."""
    tensors = tensors_of(values, mask)
    sizes = tensors.shape(values)
    if mask is None:
        return math.prod(sizes)
    mask = any_scored(mask, tuple(range(len(sizes), len(mask.shape))))
    count = tensors.reduce("sum", tensors.cast(mask, "int64"), None, False)
    return count * tensors.constant(math.prod(sizes[len(mask.shape) :]), count)


def _without_ones(tensor: Tensor) -> list[int | None]:
    return [*tensor.shape[:1], *(size for size in tensor.shape[1:] if size != 1)]


def same_places(first: Tensor, second: Tensor) -> bool:
    """Tell whether the shapes agree but for axes of length 1."""
    return fits(_without_ones(first), _without_ones(second))


def weighted(losses: Tensor, mask: Tensor | None, weights: Tensor | None, shared_axis: int | None = None) -> Tensor:
    """Multiply by a weight for each sample, for each loss, or for each row of losses along `shared_axis`."""
    if weights is None:
        return losses
    tensors = tensors_of(losses)
    weights = tensors.constant(weights, losses)
    sizes = tensors.shape(losses)
    if fits(_without_ones(weights), losses.shape[:1]):
        sizes[1:] = [1] * len(sizes[1:])
    elif shared_axis is not None:
        sizes[shared_axis] = 1
    elif not same_places(weights, losses):
        raise ShapeError(
            f"sample_weight has shape {shape_text(weights)}, and the losses {shape_text(losses)}. Give one weight for "
            "each sample, or one for each token or pixel."
        )
    weights = blanked(tensors.reshape(weights, sizes), mask)

    def fail() -> None:
        raise DataError(f"sample_weight must not be below 0, but holds {np.nanmin(tensors.to_numpy(weights)):g}.")

    return losses * tensors.checked(weights, weights < 0, fail)
