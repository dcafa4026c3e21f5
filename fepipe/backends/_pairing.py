"""Bring a prediction and its truth together, without letting one broadcast against the other."""

from collections.abc import Sequence
from typing import Any

from fepipe.backends._protocol import Tensor
from fepipe.backends._registry import tensors_of
from fepipe.errors import ShapeError


def fits(first: Sequence[Any], second: Sequence[Any]) -> bool:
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


def paired(y_pred: Tensor, y_true: Tensor) -> tuple[Tensor, Tensor]:
    """Return both in the prediction's float type, for a loss that compares them element by element."""
    if not fits(y_pred.shape, y_true.shape):
        raise ShapeError(
            f"The prediction has shape {shape_text(y_pred)} and the truth {shape_text(y_true)}. An element-wise loss "
            "needs equal shapes, or it would broadcast and compare each prediction with other samples' truths. "
            "Give the truth the missing axis in the Pipeline, as with ExpandDims, or reshape the model's output."
        )
    tensors, y_pred = tensors_of(y_pred, y_true), as_float(y_pred)
    return y_pred, tensors.cast(y_true, tensors.dtype(y_pred))
