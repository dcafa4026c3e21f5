"""What the ranks of a job send each other. All of it is sums, which each framework's own engine carries out."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np

from fepipe._core import store
from fepipe._core.cluster import Rank, this_rank
from fepipe._core.values import map_leaves
from fepipe.backends._conversion import to_numpy
from fepipe.backends._on_import import when_imported
from fepipe.backends._protocol import Backend, Tensor
from fepipe.backends._registry import get_backend
from fepipe.backends._strategy import safe_divisor
from fepipe.errors import RankError

T = TypeVar("T")
_POSTED_NUMBERS = 4
TORCH_DEVICES: list[object] = []


def join_with_tensorflow() -> None:
    """TensorFlow can join a cluster only before its first op. Loading its Backend joins, so that is done at once."""
    if this_rank().count > 1 and "TF_CONFIG" in os.environ:
        # Ray sets this, and it would hide Keras 3.
        os.environ.pop("TF_USE_LEGACY_KERAS", None)
        when_imported("tensorflow", lambda: get_backend("tensorflow"))


def note_torch_model(device: object) -> None:
    if device not in TORCH_DEVICES:
        TORCH_DEVICES.append(device)


def is_torch_job() -> bool:
    """One rank of a torch job may import TensorFlow alone, as TensorBoard does, and must not wait for the others."""
    return bool(TORCH_DEVICES)


class Collectives:
    """Every rank must make the same calls in the same order.

    Attributes:
        own_samples: how many samples of the present batch this rank has. All together have `total_samples`.
        around_wait: surrounds each wait for the others, for a profiler.
        gradient_factor: what this rank's gradients of the running backward pass will be multiplied by, if not `share`.
    """

    def __init__(self, backend: Backend, rank: Rank) -> None:
        self.backend = backend
        self.rank = rank
        self._engine = backend.cluster
        self._engine.join(rank)
        self.own_samples = 1
        self.total_samples = 1
        self.gradient_factor: Tensor | None = None
        self._posted: np.ndarray | None = None
        self._arrived: np.ndarray | None = None
        self.around_wait: Callable[[], AbstractContextManager[object]] = nullcontext

    def abandon(self) -> None:
        """Call this on a rank that has failed, so that it waits for no other as it exits."""
        self._engine.abandon()

    @property
    def share(self) -> float:
        return self.own_samples / self.total_samples

    def waiting_for(self, exchange: Callable[..., T], *arguments: object) -> T:
        """Make a call that needs the other ranks, and explain its failure."""
        try:
            with self.around_wait():
                return exchange(*arguments)
        except self._engine.failures as error:
            raise self._lost_touch(error) from None

    def explain_if_lost(self, error: Exception) -> None:
        if self._engine.is_lost_touch(error):
            raise self._lost_touch(error) from None

    def _lost_touch(self, error: Exception) -> RankError:
        return RankError(
            f"Rank {self.rank.number} has lost touch with the others, most likely because one has failed or been "
            f"killed: its own output says why. The engine says: {self._engine.reason_for(error)[:300]}"
        )

    def sum(self, array: np.ndarray) -> np.ndarray:
        """Add up int64 or float64 arrays of one shape."""
        return self.waiting_for(self._engine.sum_on_host, array.ravel()).reshape(array.shape)

    def table(self, *numbers: int) -> np.ndarray:
        """Return a row with these numbers from each rank."""
        return self.sum(self._own_row(numbers))

    def _own_row(self, numbers: Sequence[int]) -> np.ndarray:
        rows = np.zeros((self.rank.count, len(numbers)), np.int64)
        rows[self.rank.number] = numbers
        return rows

    def post(self, *numbers: int) -> None:
        """Begin a `table` of four flags below 2**24. It goes with the next gradients, to save a round trip."""
        self._posted = self._own_row(numbers)
        self._arrived = None

    def take_posted(self) -> np.ndarray | None:
        """Return the table that waits to be sent. Whoever takes it adds it up, and calls `deliver`."""
        posted, self._posted = self._posted, None
        return posted

    def deliver(self, sums: np.ndarray) -> None:
        self._arrived = sums.reshape(self.rank.count, _POSTED_NUMBERS).astype(np.int64)

    def collect(self) -> np.ndarray:
        """End the table that was posted."""
        posted = self.take_posted()
        return self._arrived if posted is None else self.sum(posted)  # type: ignore[return-value]

    def gather(self, value: object) -> list[Any]:
        """Return each rank's value. They travel in the stored format, so nothing that arrives is run as code."""
        message = store.to_bytes(map_leaves(to_numpy, value), "message")
        sizes = self.table(len(message))[:, 0]
        starts = np.cumsum([0, *sizes])
        buffer = np.zeros(-(-starts[-1] // 8) * 8, np.uint8)
        buffer[starts[self.rank.number] :][: len(message)] = np.frombuffer(message, np.uint8)
        # Each byte is zero on all ranks but one, so no sum carries over.
        everyone = self.sum(buffer.view(np.int64)).view(np.uint8)
        return [store.from_bytes(everyone[start:][:size].tobytes()) for start, size in zip(starts, sizes, strict=False)]

    def from_rank_zero(self, make: Callable[[], T]) -> T:
        """Call the function on rank 0 alone, and return its result on all."""
        result: T = self.gather(None if self.rank.number else make())[0]
        return result

    def all(self, condition: Tensor) -> Tensor:
        """Tell whether a condition holds on every rank that has samples. It works inside a graph."""

        def on_host(own: Tensor) -> bool:
            return not self.table(bool(self.share) and not own).any()

        return self._engine.outside_graph(on_host, condition, like=True)

    def mean(
        self, weights: Sequence[Tensor], gradients: Sequence[Tensor | None], samples: Tensor | None = None
    ) -> list[Tensor]:
        """Return the whole batch's gradient from each rank's, in one sum. It works inside a graph.

        Args:
            gradients: None where this rank has none. It stays None where no rank has one.
            samples: the gradients are sums over so many samples, rather than means over this rank's `share`.
        """
        engine = self._engine
        present = [gradient is not None for gradient in gradients]
        # After the gradients come whether each is there, room for the control flags, and the samples.
        flags = self.rank.count * _POSTED_NUMBERS
        flat = engine.flattened(weights, gradients, [*present, *[0] * flags], samples)
        first_flag = -flags - (samples is not None)

        def on_host(flat: Tensor) -> Tensor:
            posted = self.take_posted()
            flat = engine.prepared(flat, self.share if samples is None else 1.0, posted, first_flag)
            total = self.waiting_for(engine.sum_on_device, flat)
            if posted is not None:
                self.deliver(self.backend.tensors.to_numpy(total[first_flag:])[:flags])
            return total

        total = engine.outside_graph(on_host, flat, like=flat)
        *means, notes = engine.split(total if samples is None else total / safe_divisor(total[-1]), weights)
        if self.backend.tensors.has_value(notes):
            present = (self.backend.tensors.to_numpy(notes)[: len(present)] > 0).tolist()
        return [
            engine.shaped_like(mean, weight, gradient) if is_there else None
            for mean, weight, gradient, is_there in zip(means, weights, gradients, present, strict=True)
        ]
