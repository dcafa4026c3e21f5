"""Sums over the ranks of a job, on MultiWorkerMirroredStrategy: a ring on the CPU, and NCCL on GPUs.

Models are not built in the strategy's scope. Plain variables can be saved, put back and updated inside a branch, as
on one process, and the strategy only carries the sums.
"""

import functools
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from fepipe._core.cluster import Rank
from fepipe._core.draws import stream_of
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._tensorflow import _internals as internals
from fepipe.errors import ConfigError

FAILURES = tf.errors.OpError
_strategies: list[Any] = []


def join(rank: Rank) -> None:
    if _strategies:
        return
    if "TF_CONFIG" not in os.environ:
        raise ConfigError(
            "This process is a rank of a torch job, but the model is a Keras one. Use `fepipe train FILE --nproc N`, "
            "or set TF_CONFIG on each machine."
        )
    gpus = [] if os.environ.get("FEPIPE_DEVICE") == "cpu" else tf.config.list_physical_devices("GPU")
    kinds = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(implementation=kinds.NCCL if gpus else kinds.RING)
    try:
        tf.config.set_visible_devices([gpus[rank.own_gpu(len(gpus))]] if gpus else [], "GPU")
        _strategies.append(tf.distribute.MultiWorkerMirroredStrategy(communication_options=options))
    except RuntimeError as error:
        raise ConfigError(
            f"TensorFlow can join a cluster only before its first op. Import fepipe before running any. ({error})"
        ) from None
    # The cluster takes SIGTERM for a notice of preemption, and would run on.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


def abandon() -> None:
    """TensorFlow waits for no one at exit."""


def reason_for(error: Exception) -> str:
    """The engine's own words come after a stack of Python frames."""
    lines = [line for line in str(error).splitlines() if line[:1].strip()]
    return next((line for line in lines if not line.startswith(("Graph execution", "Detected at"))), repr(error))


@functools.cache
def _adder(dtype: Any) -> Callable[[Tensor], Tensor]:
    def add_up(flat: Tensor) -> Tensor:
        return _strategies[0].reduce("SUM", flat, axis=None)

    return tf.function(add_up, autograph=False).get_concrete_function(tf.TensorSpec([None], dtype))


def sum_on_device(flat: Tensor) -> Tensor:
    return _adder(flat.dtype)(flat)


def sum_on_host(array: np.ndarray) -> np.ndarray:
    return sum_on_device(tf.constant(array)).numpy()


def outside_graph(function: Callable[[Any], Any], value: Any, like: Any) -> Any:
    """Ranks trace their graphs at different times, and TensorFlow pairs the sums in a graph by how it was traced."""
    if tf.executing_eagerly():
        return function(value)
    like = tf.convert_to_tensor(like)
    return tf.ensure_shape(tf.py_function(function, [value], like.dtype), like.shape)


def flattened(weights: Sequence[Any], gradients: Sequence[Tensor | None], notes: list[int], samples: Any) -> Tensor:
    dtype = "float64" if any(weight.dtype == "float64" for weight in weights) else "float32"
    dense = (tf.zeros(w.shape) if g is None else g for w, g in zip(weights, gradients, strict=True))
    parts = [*dense, np.array(notes, dtype), *([] if samples is None else [samples])]
    return tf.concat([tf.reshape(tf.cast(tf.convert_to_tensor(part), dtype), [-1]) for part in parts], 0)


def prepared(flat: Tensor, share: float, riders: np.ndarray | None, first_rider: int) -> Tensor:
    """Weigh this rank's values, and put the riders in. A share of 0 also clears what is not finite."""
    flat = flat * share if share else tf.zeros_like(flat)
    if riders is None:
        return flat
    places = np.arange(riders.size)[:, None] + len(flat) + first_rider
    return tf.tensor_scatter_nd_update(flat, places, riders.ravel().astype(flat.dtype.as_numpy_dtype))


def split(flat: Tensor, weights: Sequence[Any]) -> Sequence[Tensor]:
    return tf.split(flat, [*(math.prod(weight.shape) for weight in weights), -1])


def shaped_like(flat: Tensor, weight: Any, own_gradient: Tensor | None) -> Tensor:
    return tf.cast(tf.reshape(flat, weight.shape), weight.dtype)


def _global_seed() -> int | None:
    return internals.of_tensorflow("tensorflow.python.eager.context", "global_seed")()


@contextmanager
def seed_kept() -> Iterator[None]:
    """The global seed also goes into a dataset's seeded shuffle, so the ranks must share it again after a run."""
    seed = _global_seed()
    try:
        yield
    finally:
        if _global_seed() != seed:
            tf.random.set_seed(seed)


def draw_apart(models: Sequence[Model], seed: int) -> None:
    """Give this rank its own dropout masks and noise."""
    if _global_seed() is not None:
        tf.random.set_seed(seed)
    layers = (layer for model in models for layer in internals.layers_by_place(model).values())
    states = [internals.global_seed_state(), *(state for layer in layers for state in internals.seed_states(layer))]
    for number, state in enumerate(states):
        state.assign(np.array([stream_of(seed, number) % 2**31, 0], state.dtype))
