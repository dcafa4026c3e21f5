"""Bring a prediction and its target together: without letting one broadcast against the other, and without padding.

Keras marks padding by a mask on the prediction, which spans its first axes.
"""

from collections.abc import Sequence

from fepipe._core.labels import label_error
from fepipe.backends._registry import tensors_of
from fepipe.backends._tensors import Axes, Tensor
from fepipe.errors import ShapeError

_ROUNDING = 1e-4


def fits(first: Sequence[int | None], second: Sequence[int | None]) -> bool:
    """Compare shapes, in which a graph may have left a size open."""
    return len(first) == len(second) and all(
        a == b or a is None or b is None for a, b in zip(first, second, strict=True)
    )


def shape_text(tensor: Tensor) -> str:
    return str(tuple(tensor.shape)).replace("None", "B", 1)


def as_float(tensor: Tensor) -> Tensor:
    """Return a tensor in which a loss can be computed: float32, unless it is float64."""
    tensors = tensors_of(tensor)
    return tensor if tensors.dtype(tensor) in ("float32", "float64") else tensors.cast(tensor, "float32")


def _with_channel_first(y_pred: Tensor, y_true: Tensor) -> Tensor:
    """Take a mask as it comes from its file, (H, W, 1), for a prediction of (1, H, W). Refuse any other misfit."""
    shape = tuple(y_pred.shape)
    tensors = tensors_of(y_pred)
    is_channels_last = len(shape) > 3 and fits((shape[0], *shape[2:], shape[1]), y_true.shape)
    if is_channels_last and shape[1] == 1 and tensors.channel_axis == 1:
        return tensors_of(y_true).reshape(y_true, shape)
    if is_channels_last:
        advice = "Move the target's channels first in the Pipeline, with ChannelTranspose."
    else:
        advice = "Give the target the missing axis in the Pipeline, as with ExpandDims, or reshape the model's output."
    raise ShapeError(
        f"The prediction has shape {shape_text(y_pred)} and the target {shape_text(y_true)}. An element-wise loss "
        f"needs equal shapes, or it would broadcast and compare each prediction with other samples' targets. {advice}"
    )


def paired(y_pred: Tensor, y_true: Tensor) -> tuple[Tensor, Tensor]:
    """Return both in the prediction's float type, for a loss that compares them element by element."""
    if not fits(y_pred.shape, y_true.shape):
        y_true = _with_channel_first(y_pred, y_true)
    tensors = tensors_of(y_pred, y_true)
    y_pred = as_float(y_pred)
    y_true = tensors.constant(y_true, y_pred)
    if any(size is None for size in (*y_pred.shape[1:], *y_true.shape[1:])):
        # An open size may turn out to be 1, which would broadcast. A reshape fails instead.
        y_true = tensors.reshape(y_true, tensors.shape(y_pred))
    return y_pred, y_true


def checked_labels(labels: Tensor, wrong: Tensor, rule: str, may_ignore: bool = False) -> Tensor:
    """Return the labels, or raise where `wrong` marks any, at every step and in a graph too."""
    tensors = tensors_of(labels)

    def fail() -> None:
        raise label_error(tensors.to_numpy(labels), tensors.to_numpy(wrong), rule, may_ignore)

    return tensors.checked(labels, wrong, fail)


def checked_shares(y_true: Tensor, loss: str, advice: str) -> Tensor:
    """Require targets from 0 to 1. NaN passes, to show in the loss."""
    wrong = (y_true < -_ROUNDING) | (y_true > 1 + _ROUNDING)
    return checked_labels(y_true, wrong, f"{loss} needs targets from 0 to 1. {advice}", may_ignore=True)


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
    tensors = tensors_of(mask)
    rank = len(like.shape)
    own = len(mask.shape)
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
