"""Gradients on TensorFlow. A tensor holds no graph of its own: the tape does."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import keras
import numpy as np
import tensorflow as tf

from fepipe.backends._protocol import Autodiff, Model, Tensor
from fepipe.backends._tensorflow import _internals as internals
from fepipe.backends._tensorflow._devices import DEVICES


def _values(tensor: Tensor) -> Tensor:
    return tensor.values if isinstance(tensor, tf.IndexedSlices) else tf.convert_to_tensor(tensor)


class TensorflowAutodiff(Autodiff):
    def recording(self, enabled: bool, changing: Sequence[Model] = ()) -> AbstractContextManager[object]:
        return tf.GradientTape(persistent=True) if enabled else nullcontext()

    def not_recording(self, tape: tf.GradientTape) -> AbstractContextManager[object]:
        return nullcontext() if tape is None else tape.stop_recording()

    def weight_gradients(
        self, loss: Tensor, weights: Sequence[Tensor], tape: tf.GradientTape, retain: bool
    ) -> list[Tensor | None]:
        with tape.stop_recording():
            return list(tape.gradient(loss, list(weights)))

    def copy(self, tensor: Tensor) -> Tensor:
        return internals.with_mask_of(tensor, tf.identity(tensor))

    def dense(self, gradient: Tensor) -> Tensor:
        return tf.convert_to_tensor(gradient)

    def divided(self, gradient: Tensor, divisor: Tensor) -> Tensor:
        return keras.ops.divide(gradient, tf.cast(divisor, gradient.dtype))

    def on_values(self, function: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
        return function(self.dense(gradient))

    def scaled(self, gradients: Sequence[Tensor], factor: Tensor, may_overwrite: bool = False) -> list[Tensor]:
        return [gradient * tf.cast(factor, gradient.dtype) for gradient in gradients]

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        squares = [tf.nn.l2_loss(tf.cast(_values(tensor), tf.float32)) for tensor in tensors]
        return tf.sqrt(2 * tf.add_n(squares)) if squares else tf.constant(0.0)

    def norms(self, tensors: Sequence[Tensor]) -> Tensor:
        return tf.sqrt(2 * tf.stack([tf.nn.l2_loss(tf.cast(_values(tensor), tf.float32)) for tensor in tensors]))

    def all_finite(self, tensors: Sequence[Tensor]) -> Tensor:
        if tf.executing_eagerly() and not DEVICES.has_several:  # Each eager op costs more than NumPy takes for all.
            return tf.constant(all(np.isfinite(_values(tensor).numpy()).all() for tensor in tensors))
        flags = [tf.reduce_all(tf.math.is_finite(_values(tensor))) for tensor in tensors]
        return tf.reduce_all(flags) if flags else tf.constant(True)
