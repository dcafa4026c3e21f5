"""Gradient taps on TensorFlow: an identity whose gradient function calls back, under whichever tape is recording."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from fepipe.backends._protocol import Tensor
from fepipe.backends._tensorflow._internals import is_working_out_shapes, with_logits_of, with_mask_of


def tapped(tensor: Tensor, on_gradient: Callable[[Tensor], None]) -> Tensor:
    if not isinstance(tensor, tf.Tensor):
        return tensor

    def backward(gradient: Tensor) -> Tensor:
        if tf.executing_eagerly():  # A Jacobian traces the backward pass.
            on_gradient(tf.stop_gradient(tf.convert_to_tensor(gradient)))
        return gradient

    def forward(value: Tensor) -> Any:
        return tf.identity(value), backward

    return with_logits_of(tensor, with_mask_of(tensor, tf.custom_gradient(forward)(tensor)))


@contextmanager
def eagerly() -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def only_shapes() -> bool:
    return is_working_out_shapes()
