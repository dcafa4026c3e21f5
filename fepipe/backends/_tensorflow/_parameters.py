"""TensorFlow's `ParameterAdapter`.

A variable has no gradient hook. Its whole gradient, with every use and penalty added up, exists only as the result of
`GradientTape.gradient`, so that method is wrapped while anything listens.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from fepipe.backends._parameters import Listener
from fepipe.backends._protocol import Model
from fepipe.backends._tensorflow import _internals as internals
from fepipe.backends._tensorflow._backend import BACKEND
from fepipe.backends._tensorflow._models import read_entries, require_intact

_listeners: dict[object, tuple[Model, Listener]] = {}
_plain_gradient = tf.GradientTape.gradient
_thread = threading.local()


def _names(model: Model) -> dict[int, str]:
    names: dict[int, str] = {}
    for path, layer in BACKEND.layers(model).items():
        for place, weight in enumerate(internals.own_weights(layer)):
            name = f"{path}.{weight.name}".removeprefix(".")
            names.setdefault(id(internals.stored(weight)), f"{name}_{place}" if name in names.values() else name)
    return names


@functools.wraps(_plain_gradient)
def _reporting_gradient(self: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
    # A custom gradient may use a tape of its own, whose result is only a part of the outer one's.
    nested, _thread.busy = getattr(_thread, "busy", False), True
    try:
        gradients = _plain_gradient(self, target, sources, *args, **kwargs)
    finally:
        _thread.busy = nested
    if not nested and tf.executing_eagerly():
        pairs = list(zip(map(internals.stored, tf.nest.flatten(sources)), tf.nest.flatten(gradients), strict=True))
        for model, listener in list(_listeners.values()):
            names = _names(model)
            for weight, gradient in reversed(pairs):
                if gradient is not None and id(weight) in names:
                    listener(names[id(weight)], *map(BACKEND.tensors.to_numpy, (weight, BACKEND.dense(gradient))))
    return gradients


@contextmanager
def listening(model: Model, listener: Listener) -> Iterator[None]:
    _listeners[key := object()] = model, listener
    tf.GradientTape.gradient = _reporting_gradient
    try:
        yield
    finally:
        del _listeners[key]
        if not _listeners:
            tf.GradientTape.gradient = _plain_gradient


def _array(entry: h5py.Dataset) -> np.ndarray:
    array = np.asarray(entry)
    return (
        array.view(tf.bfloat16.as_numpy_dtype).astype(np.float32) if entry.attrs.get("dtype") == "bfloat16" else array
    )


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    arrays = read_entries(path, _array)
    require_intact(path)
    return {
        ".".join(word for word in name.split("/") if word not in ("layers", "vars")): array
        for name, array in arrays.items()
    }
