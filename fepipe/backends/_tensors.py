"""The half of the seam that needs no model: what fepipe asks of one kind of array."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

Tensor = Any
Axes = int | Sequence[int] | None


class Tensors(Protocol):
    """Arithmetic on one kind of array. NumPy has this part too.

    Attributes:
        name: "np", "torch" or "tf".
        channel_axis: where a batch of images has its channels, by that library's custom.
    """

    name: str
    channel_axis: int

    def is_tensor(self, value: Any) -> bool: ...
    def from_numpy(self, array: np.ndarray) -> Tensor: ...
    def to_numpy(self, tensor: Tensor) -> np.ndarray: ...
    def constant(self, value: Any, like: Tensor) -> Tensor:
        """Make a tensor with the dtype and device of another."""

    def has_value(self, tensor: Tensor) -> bool:
        """Tell whether it can be read, which it cannot while a graph is being traced."""

    def detach(self, tensor: Tensor) -> Tensor: ...
    def dtype(self, tensor: Tensor) -> str: ...
    def cast(self, tensor: Tensor, dtype: str) -> Tensor: ...
    def shape(self, tensor: Tensor) -> list[Any]:
        """Return each axis's length: a number, or a tensor where a graph leaves it open."""

    def call(self, function: str, *tensors: Tensor) -> Tensor:
        """Apply an element-wise function, named as in NumPy, or "sigmoid" or "softplus"."""

    def reduce(self, how: str, tensor: Tensor, axis: Axes, keepdims: bool) -> Tensor:
        """`how` is "sum", "mean", "max" or "min"."""

    def argmax(self, tensor: Tensor, axis: int) -> Tensor: ...
    def clip(self, tensor: Tensor, low: Any, high: Any) -> Tensor: ...
    def where(self, condition: Tensor, yes: Any, no: Any) -> Tensor: ...
    def reshape(self, tensor: Tensor, shape: Sequence[Any]) -> Tensor: ...
    def permute(self, tensor: Tensor, axes: Sequence[int]) -> Tensor: ...
    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor: ...
    def gather(self, tensor: Tensor, indices: Tensor) -> Tensor:
        """Index the first axis."""

    def pick(self, rows: Tensor, labels: Tensor) -> Tensor:
        """Take one entry of each row of a matrix. A label that is out of range raises."""

    def log_softmax(self, tensor: Tensor) -> Tensor:
        """Normalise the last axis."""

    def label_cross_entropy(self, logits: Tensor, labels: Tensor, average: bool) -> Tensor:
        """Take (N, classes) and (N,). A label that is out of range raises."""
