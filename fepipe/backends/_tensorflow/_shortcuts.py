"""Ways past TensorFlow's Python layers, which take half of a small model's step. They are bit-identical.

They use private parts, and take the public way whenever one is missing.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from fepipe.backends._protocol import Tensor
from fepipe.backends._tensorflow._internals import of_tensorflow
from fepipe.errors import ConfigError


def _if_there(owner: object, path: str) -> Any:
    try:
        return of_tensorflow(owner, path)
    except ConfigError:
        return None


_context = of_tensorflow("tensorflow.python.eager.context", "context")
_call_function = _if_there("tensorflow.python.eager.context", "Context.call_function")
_explaining = _if_there("tensorflow.python.eager.polymorphic_function.atomic_function", "InterpolateRuntimeError")
_eager_tensor = _if_there("tensorflow.python.framework.ops", "EagerTensor")


def shape_key(tensor: Tensor) -> Hashable:
    """Return what tells shapes apart, without making a TensorShape."""
    sizes: Hashable = tensor._shape_tuple() if hasattr(tensor, "_shape_tuple") else tensor.shape  # noqa: SLF001
    return sizes


def constant(array: np.ndarray) -> Tensor:
    """Do as `tf.constant` does. It must copy: a variable or a kept output would else change with a refilled array."""
    context = _context()
    if _eager_tensor is None or not context.executing_eagerly():
        return tf.constant(array)
    context.ensure_initialized()
    return _eager_tensor(array.copy(), context.device_name, None)


def flat_caller(concrete: tf.types.experimental.ConcreteFunction) -> Any:
    """Call a traced function on tensors that are known to fit it, and under no tape, without checking either."""
    function = _if_there(concrete, "inference_fn")
    pack = _if_there(function, "function_type.pack_output")
    if not (_call_function and _explaining and pack):
        return concrete
    name, count = function.name, len(function.function_type.flat_outputs)

    def call(*tensors: Tensor) -> Any:
        try:
            return pack(_call_function(_context(), name, [*tensors, *concrete.captured_inputs], count))
        except tf.errors.OpError:
            with _explaining(function):  # It adds the line that made the failing node.
                raise

    return call
