"""Tensor functions on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fepipe.backends._protocol import Axes, Tensor, Tensors

_FUNCTIONS: dict[str, Any] = {
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "softplus": lambda x: np.logaddexp(0, x),
}


class NumpyTensors:
    name = "np"
    channel_axis = -1

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    def from_numpy(self, array: np.ndarray) -> Tensor:
        return array

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        return np.asarray(tensor)

    def constant(self, value: Any, like: Tensor) -> Tensor:
        return np.asarray(value, np.asarray(like).dtype)

    def has_value(self, tensor: Tensor) -> bool:
        return True

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor

    def dtype(self, tensor: Tensor) -> str:
        return np.asarray(tensor).dtype.name

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return np.asarray(tensor, dtype)

    def shape(self, tensor: Tensor) -> list[Any]:
        return list(np.shape(tensor))

    def call(self, function: str, *tensors: Tensor) -> Tensor:
        return (_FUNCTIONS.get(function) or getattr(np, function))(*tensors)

    def reduce(self, how: str, tensor: Tensor, axis: Axes, keepdims: bool) -> Tensor:
        return getattr(np, how)(tensor, axis=tuple(axis) if isinstance(axis, Sequence) else axis, keepdims=keepdims)

    def argmax(self, tensor: Tensor, axis: int) -> Tensor:
        return np.argmax(tensor, axis)

    def clip(self, tensor: Tensor, low: Any, high: Any) -> Tensor:
        return np.clip(tensor, low, high)

    def where(self, condition: Tensor, yes: Any, no: Any) -> Tensor:
        return np.where(condition, yes, no)

    def reshape(self, tensor: Tensor, shape: Sequence[Any]) -> Tensor:
        return np.reshape(tensor, shape)

    def permute(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return np.transpose(tensor, axes)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return np.concatenate(tensors, axis)

    def gather(self, tensor: Tensor, indices: Tensor) -> Tensor:
        return np.take(tensor, indices, 0)

    def pick(self, rows: Tensor, labels: Tensor) -> Tensor:
        if np.any(labels < 0):
            raise IndexError("A label is negative.")
        return rows[np.arange(len(rows)), labels]

    def log_softmax(self, tensor: Tensor) -> Tensor:
        return tensor - np.logaddexp.reduce(tensor, -1, keepdims=True)

    def label_cross_entropy(self, logits: Tensor, labels: Tensor, average: bool) -> Tensor:
        losses = -self.pick(self.log_softmax(logits), labels)
        return losses.mean() if average else losses


TENSORS: Tensors = NumpyTensors()
