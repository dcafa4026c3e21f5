"""Tensor functions on TensorFlow."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fepipe.backends._protocol import Axes, Tensor

_FUNCTIONS = {"power": tf.pow, "isfinite": tf.math.is_finite, "matmul": tf.matmul}


def _in_range(labels: Tensor, rows: Tensor) -> Tensor:
    """On a GPU, TensorFlow gives 0 or NaN for a label that is out of range, where on a CPU it raises."""
    if tf.config.list_logical_devices("GPU"):
        fits = (labels >= 0) & (labels < tf.shape(rows, labels.dtype)[1])
        tf.debugging.Assert(tf.reduce_all(fits), ["A label is out of range:", labels])
    return labels


class TensorflowTensors:
    name = "tf"
    channel_axis = -1

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor | tf.Variable | tf.IndexedSlices | keras.Variable)

    def from_numpy(self, array: np.ndarray) -> Tensor:
        return tf.constant(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")))

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        tensor = tf.convert_to_tensor(tensor)
        return np.asarray((tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor).numpy())

    def constant(self, value: Any, like: Tensor) -> Tensor:
        return tf.cast(value if self.is_tensor(value) else np.asarray(value), like.dtype)

    def has_value(self, tensor: Tensor) -> bool:
        return tf.executing_eagerly()

    def detach(self, tensor: Tensor) -> Tensor:
        return tf.stop_gradient(tensor)

    def dtype(self, tensor: Tensor) -> str:
        return getattr(tensor.dtype, "name", tensor.dtype)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tf.cast(tensor, dtype)

    def shape(self, tensor: Tensor) -> list[Any]:
        return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)]

    def call(self, function: str, *tensors: Tensor) -> Tensor:
        return (_FUNCTIONS.get(function) or getattr(tf.math, function))(*tensors)

    def reduce(self, how: str, tensor: Tensor, axis: Axes, keepdims: bool) -> Tensor:
        return getattr(tf, f"reduce_{how}")(tensor, axis, keepdims)

    def argmax(self, tensor: Tensor, axis: int) -> Tensor:
        return tf.argmax(tensor, axis)

    def clip(self, tensor: Tensor, low: Any, high: Any) -> Tensor:
        tensor = tensor if low is None else tf.maximum(tensor, self.constant(low, tensor))
        return tensor if high is None else tf.minimum(tensor, self.constant(high, tensor))

    def where(self, condition: Tensor, yes: Any, no: Any) -> Tensor:
        return tf.where(condition, yes, no)

    def reshape(self, tensor: Tensor, shape: Sequence[Any]) -> Tensor:
        return tf.reshape(tensor, list(shape))

    def permute(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return tf.transpose(tensor, list(axes))

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return tf.concat(list(tensors), axis)

    def gather(self, tensor: Tensor, indices: Tensor) -> Tensor:
        return tf.gather(tensor, indices)

    def pick(self, rows: Tensor, labels: Tensor) -> Tensor:
        # Unlike a batched gather, this checks each label against its own row.
        return tf.gather_nd(rows, tf.stack([tf.range(tf.shape(labels, labels.dtype)[0]), _in_range(labels, rows)], 1))

    def log_softmax(self, tensor: Tensor) -> Tensor:
        return tf.nn.log_softmax(tensor)

    def label_cross_entropy(self, logits: Tensor, labels: Tensor, average: bool) -> Tensor:
        losses, _ = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=_in_range(labels, logits))
        return tf.reduce_mean(losses) if average else losses
