"""Float64 for a while, on Keras. A variable's dtype is fixed, so this swaps its private `_value` and `_dtype`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from fepipe.backends import _keras_internals as internals
from fepipe.backends._protocol import Backend, Model
from fepipe.errors import ConfigError


@contextmanager
def in_float64(backend: Backend, models: Sequence[Model]) -> Iterator[None]:
    with ExitStack() as stack:

        def lend(owner: Any, name: str, value: Any) -> None:
            stack.callback(object.__setattr__, owner, name, internals._private(owner, name))
            object.__setattr__(owner, name, value)

        keras.config.dtype_policy()  # Its first use settles the default for good, from floatx.
        stack.callback(keras.config.set_floatx, keras.config.floatx())
        keras.config.set_floatx("float64")
        for model in models:
            if not model.built:
                raise ConfigError(f"{type(model).__name__} has not made its weights yet. Call it once first.")
            for layer in backend.layers(model).values():
                lend(layer, "_dtype_policy", keras.DTypePolicy("float64"))
                # A model casts to the dtype of its symbolic inputs, and a Sequential to that of its InputLayer too.
                inner = internals._private(layer, "_layers")
                input_layers = [each for each in inner if isinstance(each, keras.layers.InputLayer)]
                for declared in (*internals.declared_inputs(layer), *input_layers):
                    if "float" in declared.dtype:
                        lend(declared, "_dtype", "float64")
            for variable in model.variables:
                if "float" in variable.dtype:
                    wide = tf.Variable(tf.cast(internals.stored(variable), tf.float64), trainable=variable.trainable)
                    lend(variable, "_value", wide)
                    lend(variable, "_dtype", "float64")
        yield
