"""Gradient taps on TensorFlow: an identity whose gradient function calls back, under whichever tape is recording."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from fepipe.backends._protocol import Tensor
from fepipe.backends._tensorflow._internals import with_mask_of


def tapped(tensor: Tensor, on_gradient: Callable[[Tensor], None]) -> Tensor:
    if not isinstance(tensor, tf.Tensor):
        return tensor

    def backward(gradient: Tensor) -> Tensor:
        if tf.executing_eagerly():  # A Jacobian traces the backward pass.
            on_gradient(tf.stop_gradient(tf.convert_to_tensor(gradient)))
        return gradient

    def forward(value: Tensor) -> Any:
        return tf.identity(value), backward

    result = with_mask_of(tensor, tf.custom_gradient(forward)(tensor))
    # Keras's cross-entropies read the logits that a softmax or sigmoid hangs on its result.
    if (logits := getattr(tensor, "_keras_logits", None)) is not None:
        result._keras_logits = logits
    return result


@contextmanager
def eagerly() -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def only_shapes() -> bool:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and not getattr(graph, "name", "").startswith("scratch_graph"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None
