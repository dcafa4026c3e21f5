"""Tensor functions on PyTorch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from fepipe.backends._protocol import Axes, Tensor

_FUNCTIONS = {"softplus": functional.softplus, "power": torch.pow}
_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}
# By default torch passes over the label -100 in silence.
_NO_IGNORED_LABEL = -(2**63)


class TorchTensors:
    name = "torch"
    channel_axis = 1

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def from_numpy(self, array: np.ndarray) -> Tensor:
        flags = array.flags
        if not (flags.c_contiguous and flags.writeable and array.dtype.isnative) or min(array.strides, default=0) < 0:
            array = np.array(array, array.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(array)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)

    def constant(self, value: Any, like: Tensor) -> Tensor:
        return torch.as_tensor(value, dtype=like.dtype, device=like.device)

    def has_value(self, tensor: Tensor) -> bool:
        return True

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def dtype(self, tensor: Tensor) -> str:
        return _DTYPE_NAMES[tensor.dtype]

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor if _DTYPE_NAMES[tensor.dtype] == dtype else tensor.to(getattr(torch, dtype))

    def shape(self, tensor: Tensor) -> list[Any]:
        return list(tensor.shape)

    def call(self, function: str, *tensors: Tensor) -> Tensor:
        return (_FUNCTIONS.get(function) or getattr(torch, function))(*tensors)

    def reduce(self, how: str, tensor: Tensor, axis: Axes, keepdims: bool) -> Tensor:
        if isinstance(axis, Sequence) and not axis:  # To torch, no axes would mean all of them.
            return tensor
        return _REDUCTIONS[how](tensor, tuple(range(tensor.ndim)) if axis is None else axis, keepdims)

    def argmax(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.argmax(axis)

    def clip(self, tensor: Tensor, low: Any, high: Any) -> Tensor:
        if isinstance(low, torch.Tensor) != isinstance(high, torch.Tensor) and low is not None and high is not None:
            return tensor.clamp(min=low).clamp(max=high)
        return tensor.clamp(low, high)

    def where(self, condition: Tensor, yes: Any, no: Any) -> Tensor:
        return torch.where(condition, yes, no)

    def reshape(self, tensor: Tensor, shape: Sequence[Any]) -> Tensor:
        return tensor.reshape(tuple(shape))

    def permute(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return tensor.permute(tuple(axes))

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(tensors), axis)

    def gather(self, tensor: Tensor, indices: Tensor) -> Tensor:
        return tensor[indices]

    def pick(self, rows: Tensor, labels: Tensor) -> Tensor:
        return rows.gather(1, labels[:, None])[:, 0]

    def log_softmax(self, tensor: Tensor) -> Tensor:
        return tensor.log_softmax(-1)

    def label_cross_entropy(self, logits: Tensor, labels: Tensor, average: bool) -> Tensor:
        return functional.cross_entropy(
            logits, labels, ignore_index=_NO_IGNORED_LABEL, reduction="mean" if average else "none"
        )
