"""What the ranks of a job send each other. All of it is sums, which each framework's own engine carries out."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from fepipe._core import store
from fepipe._core.cluster import Rank, this_rank
from fepipe._core.values import map_leaves
from fepipe.backends._conversion import to_numpy
from fepipe.backends._on_import import when_imported
from fepipe.backends._protocol import Backend, Tensor
from fepipe.backends._registry import adapter, get_backend
from fepipe.errors import RankError

_torch_models: list[bool] = []


def join_with_tensorflow() -> None:
    """TensorFlow can join a cluster only before its first op. Loading its Backend joins, so that is done at once."""
    if this_rank().count > 1 and "TF_CONFIG" in os.environ:
        # Ray sets this, and it would hide Keras 3.
        os.environ.pop("TF_USE_LEGACY_KERAS", None)
        when_imported("tensorflow", lambda: get_backend("tensorflow"))


def note_torch_model() -> None:
    _torch_models[:] = [True]


def is_torch_job() -> bool:
    """One rank of a torch job may import TensorFlow alone, as TensorBoard does, and must not wait for the others."""
    return bool(_torch_models)


class Exchange:
    """Every rank must make the same calls in the same order.

    Attributes:
        sizes: how many samples of the present batch this rank has, and how many all have.
        watch: surrounds each wait for the others, for a profiler.
    """

    def __init__(self, backend: Backend, rank: Rank) -> None:
        self.backend, self.rank = backend, rank
        self._engine = adapter(backend, "cluster")
        self._engine.join(rank)
        self.sizes = 1, 1
        self.watch: Callable[[], Any] = nullcontext

    @property
    def share(self) -> float:
        return self.sizes[0] / self.sizes[1]

    def _summed(self, add_up: Callable[[Any], Any], values: Any) -> Any:
        try:
            with self.watch():
                return add_up(values)
        except self._engine.FAILURES as error:
            reason = str(error).strip().splitlines()[0][:300]
            raise RankError(
                f"Rank {self.rank.number} has lost touch with the others, most likely because one has failed or been "
                f"killed: its own output says why. The engine says: {reason}"
            ) from None

    def sum(self, array: np.ndarray) -> np.ndarray:
        """Add up int64 or float64 arrays of one shape."""
        return self._summed(self._engine.sum_on_host, array.ravel()).reshape(array.shape)

    def table(self, *numbers: int) -> np.ndarray:
        """Return a row with these numbers from each rank."""
        rows = np.zeros((self.rank.count, len(numbers)), np.int64)
        rows[self.rank.number] = numbers
        return self.sum(rows)

    def gather(self, value: Any) -> list[Any]:
        """Return each rank's value. They travel in the stored format, so nothing that arrives is run as code."""
        message = store.to_bytes(map_leaves(to_numpy, value), "message")
        sizes = self.table(len(message))[:, 0]
        starts = np.cumsum([0, *sizes])
        buffer = np.zeros(-(-starts[-1] // 8) * 8, np.uint8)
        buffer[starts[self.rank.number] :][: len(message)] = np.frombuffer(message, np.uint8)
        # Each byte is zero on all ranks but one, so no sum carries over.
        everyone = self.sum(buffer.view(np.int64)).view(np.uint8)
        return [store.from_bytes(everyone[start:][:size].tobytes()) for start, size in zip(starts, sizes, strict=False)]

    def from_lead(self, make: Callable[[], Any]) -> Any:
        """Call the function on rank 0 alone, and return its result on all."""
        return self.gather(None if self.rank.number else make())[0]

    def all(self, condition: Any) -> Any:
        """Tell whether a condition holds on every rank that has samples. It works inside a graph."""

        def on_host(own: Any) -> bool:
            return not self.table(bool(self.share) and not own).any()

        return self._engine.outside_graph(on_host, condition, like=True)

    def mean(self, weights: Sequence[Any], gradients: Sequence[Tensor | None], samples: Any = None) -> list[Any]:
        """Return the whole batch's gradient from each rank's, in one sum. It works inside a graph.

        Args:
            gradients: None where this rank has none. It stays None where no rank has one.
            samples: the gradients are sums over so many samples, rather than means over this rank's `share`.
        """
        backend, tensors = self.backend, self.backend.tensors
        dtype = "float64" if any(tensors.dtype(weight) == "float64" for weight in weights) else "float32"
        dense = [
            tensors.call("zeros_like", weight) if gradient is None else backend.dense(gradient)
            for weight, gradient in zip(weights, gradients, strict=True)
        ]
        parts = [tensors.reshape(tensors.cast(gradient, dtype), [-1]) for gradient in dense]
        present = [gradient is not None for gradient in gradients]
        parts.append(tensors.constant(np.array(present, dtype), parts[0]))
        parts += [] if samples is None else [tensors.reshape(tensors.cast(samples, dtype), [1])]

        def on_host(flat: Tensor) -> Tensor:
            if samples is None:  # A rank with no samples has run on a stand-in, which need not even be finite.
                flat = flat * self.share if self.share else tensors.call("zeros_like", flat)
            return self._summed(self._engine.sum_on_device, flat)

        total = self._engine.outside_graph(on_host, flat := tensors.concat(parts, 0), like=flat)
        *summed, anywhere = self._engine.split(total if samples is None else total[:-1] / total[-1], weights)
        if tensors.has_value(total):
            present = (tensors.to_numpy(anywhere) > 0).tolist()
        return [
            self._engine.shaped_like(mean, weight, gradient) if is_there else None
            for mean, weight, gradient, is_there in zip(summed, weights, gradients, present, strict=True)
        ]
