"""Keep padding out of a loss. Keras marks it by a mask on the prediction, which spans its first axes."""

from fepipe.backends._pairing import fits, shape_text
from fepipe.backends._registry import tensors_of
from fepipe.backends._tensors import Axes, Tensor
from fepipe.errors import ShapeError


def padding_mask(y_pred: Tensor) -> Tensor | None:
    """Return what is true at the prediction's real places, or None if it has no mask."""
    mask = tensors_of(y_pred).mask_of(y_pred)
    if mask is not None and not fits(mask.shape, y_pred.shape[: len(mask.shape)]):
        raise ShapeError(
            f"The prediction has shape {shape_text(y_pred)}, and its Keras mask {shape_text(mask)}. A layer that "
            "removes the masked axis must return None from compute_mask."
        )
    return mask


def _ones_where_real(mask: Tensor, like: Tensor) -> Tensor:
    """A value that stands for several places is real if any of them is."""
    tensors, rank, own = tensors_of(mask), len(like.shape), len(mask.shape)
    ones = tensors.reduce("max", tensors.cast(mask, "int32"), tuple(range(rank, own)), False)
    return ones[(..., *[None] * (rank - own))]


def blanked(values: Tensor, mask: Tensor | None, filler: float = 0) -> Tensor:
    """Replace whatever stands at the padded places, be it NaN or a label such as -1."""
    if mask is None:
        return values
    tensors = tensors_of(mask)
    values = values if tensors.is_tensor(values) else tensors.from_numpy(values)
    return tensors.where(_ones_where_real(mask, values) > 0, values, tensors.constant(filler, values))


def masked_mean(values: Tensor, mask: Tensor | None, axis: Axes = None) -> Tensor:
    """Average over the real places. Where there is none, the mean is 0."""
    tensors = tensors_of(values)
    if mask is None:
        return tensors.reduce("mean", values, axis, False)
    real = tensors.constant(_ones_where_real(mask, values), values) * tensors.call("ones_like", values)
    count = tensors.clip(tensors.reduce("sum", real, axis, False), 1, None)
    return tensors.reduce("sum", blanked(values, mask), axis, False) / count
