"""Sums over the ranks of a job: with TF_CONFIG, TensorFlow's collectives, which are NCCL's on GPUs.

TensorFlow's server listens on every interface, whatever address it is given, so the ranks of `--nproc` use a `Ring`.

Models are not built in a strategy's scope. Plain variables can be saved, put back and updated inside a branch, as on
one process, and MultiWorkerMirroredStrategy only connects the ranks.
"""

import functools
import itertools
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import tensorflow as tf

from fepipe._core.cluster import JOB_FOLDER, Rank, this_rank
from fepipe._core.draws import derive_key
from fepipe._core.ring import Ring
from fepipe.backends._cluster import Cluster
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._tensorflow import _internals as internals
from fepipe.errors import ConfigError

# Clear of the keys that the strategy counts up for its own collectives.
_FIRST_KEY = 2**30
_keys = itertools.count(_FIRST_KEY)
_strategies: list[tf.distribute.Strategy] = []
_rings: list[Ring] = []
_gpus: list[str] = []


def prepare(rank: Rank) -> None:
    """Do what must come before TensorFlow's first op. Whether the models will be on a GPU is not known yet."""
    gpus = [] if os.environ.get("FEPIPE_DEVICE") == "cpu" else tf.config.list_physical_devices("GPU")
    own = [gpus[rank.local % len(gpus)]] if gpus else []
    if JOB_FOLDER in os.environ:
        with suppress(RuntimeError):  # Too late. The rank then sees every GPU, and its models still go on its own.
            tf.config.set_visible_devices(own, "GPU")
    elif "TF_CONFIG" in os.environ and not _strategies:
        try:
            tf.config.set_visible_devices(own, "GPU")
            _strategies.append(tf.distribute.MultiWorkerMirroredStrategy())
        except RuntimeError as error:
            raise ConfigError(
                f"TensorFlow can join a cluster only before its first op. Import fepipe before running any. ({error})"
            ) from None
        # The cluster takes SIGTERM for a notice of preemption, and would run on.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


def note_gpu(device: str) -> None:
    _gpus[:] = [device]


@functools.cache
def _adder(dtype: tf.DType, size: int, device: str) -> Callable[[Tensor], Tensor]:
    """TensorFlow keeps a record for each instance key, and the strategy's own `reduce` takes a new one every time."""
    on_gpus = "GPU" in device
    settings = {"group_size": this_rank().count, "group_key": _FIRST_KEY + on_gpus, "instance_key": next(_keys)}
    how = {"merge_op": "Add", "final_op": "Id", "communication_hint": "nccl" if on_gpus else "ring"}

    def add_up(flat: Tensor) -> Tensor:
        with tf.device(device):
            return tf.raw_ops.CollectiveReduceV2(input=flat, ordering_token=[], **settings, **how)

    function = tf.function(add_up, autograph=False)
    adder: Callable[[Tensor], Tensor] = function.get_concrete_function(tf.TensorSpec([size], dtype))
    return adder


class TensorflowCluster(Cluster):
    failures = (tf.errors.OpError, ConnectionError)
    can_compile = False

    def join(self, rank: Rank) -> None:
        if _gpus:
            rank.own_gpu(len(tf.config.list_physical_devices("GPU")))  # It refuses ranks that would share one.
        if JOB_FOLDER in os.environ:
            _rings[:] = _rings or [Ring(rank)]
        elif "TF_CONFIG" in os.environ:
            prepare(rank)
        else:
            raise ConfigError(
                "This process is a rank of a torch job, but the model is a Keras one. Use "
                "`fepipe train FILE --nproc N`, or set TF_CONFIG on each machine."
            )

    def reason_for(self, error: Exception) -> str:
        """The engine's own words come after a stack of Python frames."""
        lines = [line for line in str(error).splitlines() if line[:1].strip()]
        return next((line for line in lines if not line.startswith(("Graph execution", "Detected at"))), repr(error))

    def sum_on_device(self, flat: Tensor) -> Tensor:
        if _rings:
            return tf.constant(_rings[0].sum(flat.numpy()))
        return _adder(flat.dtype, len(flat), _gpus[0] if _gpus else "/CPU:0")(flat)

    def sum_on_host(self, array: np.ndarray) -> np.ndarray:
        if _rings:
            return _rings[0].sum(array)
        # Messages come in many lengths, and each length needs an adder of its own.
        padded = tf.constant(np.pad(array, (0, 2 ** len(array).bit_length() - len(array))))
        return np.asarray(_adder(padded.dtype, len(padded), "/CPU:0")(padded).numpy())[: len(array)]

    def outside_graph(self, function: Callable[[Tensor], Tensor], value: Tensor, like: Tensor) -> Tensor:
        """Ranks trace at different times, and TensorFlow pairs the sums in a graph by how it was traced."""
        if tf.executing_eagerly():
            return function(value)
        like = tf.convert_to_tensor(like)
        return tf.ensure_shape(tf.py_function(function, [value], like.dtype), like.shape)

    def flattened(
        self, weights: Sequence[Tensor], gradients: Sequence[Tensor | None], notes: list[int], samples: Tensor | None
    ) -> Tensor:
        dtype = "float64" if any(weight.dtype == "float64" for weight in weights) else "float32"
        dense = (tf.zeros(w.shape) if g is None else g for w, g in zip(weights, gradients, strict=True))
        parts = [*dense, np.array(notes, dtype), *([] if samples is None else [samples])]
        return tf.concat([tf.reshape(tf.cast(tf.convert_to_tensor(part), dtype), [-1]) for part in parts], 0)

    def prepared(self, flat: Tensor, weight: float, flags: np.ndarray | None, first_flag: int) -> Tensor:
        flat = flat * weight if weight else tf.zeros_like(flat)
        if flags is None:
            return flat
        places = np.arange(flags.size)[:, None] + len(flat) + first_flag
        return tf.tensor_scatter_nd_update(flat, places, flags.ravel().astype(flat.dtype.as_numpy_dtype))

    def split(self, flat: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        return list(tf.split(flat, [*(math.prod(weight.shape) for weight in weights), -1]))

    def shaped_like(self, flat: Tensor, weight: Tensor, own_gradient: Tensor | None) -> Tensor:
        return tf.cast(tf.reshape(flat, weight.shape), weight.dtype)

    def draw_apart(self, models: Sequence[Model], seed: int) -> None:
        if internals.global_seed() is not None:
            tf.random.set_seed(seed)
        layers = (layer for model in models for layer in internals.layers_by_place(model).values())
        states = [internals.global_seed_state(), *(state for layer in layers for state in internals.seed_states(layer))]
        for number, state in enumerate(states):
            state.assign(np.array([derive_key(seed, number) % 2**31, 0], state.dtype))

    @contextmanager
    def seed_kept(self) -> Iterator[None]:
        """The global seed also goes into a dataset's seeded shuffle, so the ranks must share it again after a run."""
        seed = internals.global_seed()
        try:
            yield
        finally:
            if internals.global_seed() != seed:
                tf.random.set_seed(seed)


PART: Cluster = TensorflowCluster()
