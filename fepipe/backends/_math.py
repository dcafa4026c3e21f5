"""Arithmetic that works on torch, TensorFlow and NumPy values, and returns the same kind."""

from typing import Any

from fepipe.backends._protocol import Axes, Tensor
from fepipe.backends._registry import tensors_of


def exp(tensor: Tensor) -> Tensor:
    return tensors_of(tensor).call("exp", tensor)


def log(tensor: Tensor) -> Tensor:
    return tensors_of(tensor).call("log", tensor)


def clip_by_value(tensor: Tensor, min_value: Any = None, max_value: Any = None) -> Tensor:
    if min_value is None and max_value is None:
        return tensor
    return tensors_of(tensor).clip(tensor, min_value, max_value)


def reduce_sum(tensor: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return tensors_of(tensor).reduce("sum", tensor, axis, keepdims)


def reduce_mean(tensor: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return tensors_of(tensor).reduce("mean", tensor, axis, keepdims)


def argmax(tensor: Tensor, axis: int = 0) -> Tensor:
    return tensors_of(tensor).argmax(tensor, axis)


def cast(data: Tensor, dtype: str) -> Tensor:
    return tensors_of(data).cast(data, dtype)


def reshape(tensor: Tensor, shape: Any) -> Tensor:
    return tensors_of(tensor).reshape(tensor, shape)
