"""The part of a backend that connects the ranks of a job."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Protocol

import numpy as np

from fepipe._core.cluster import Rank
from fepipe._core.weighted import Weighted
from fepipe.backends._tensors import Model, Tensor
from fepipe.errors import ConfigError

if TYPE_CHECKING:
    from fepipe.backends._collectives import Collectives
    from fepipe.backends._strategy import BackwardPass


class Exchange(Protocol):
    """A backward pass that exchanges one model's gradients as they are made."""

    def backward(
        self, asked: "BackwardPass", earlier: Weighted[dict[int, Tensor]] | None
    ) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """Return this batch's gradients, and the whole update's over all ranks, which include the `earlier` totals."""

    def close(self) -> None: ...


class Cluster(Protocol):
    """The engine behind `Collectives`.

    Attributes:
        failures: what a sum raises when another rank has gone.
        can_compile: whether a step that exchanges gradients can be compiled.
    """

    failures: tuple[type[Exception], ...]
    can_compile: bool

    def join(self, rank: Rank) -> None: ...
    def reason_for(self, error: Exception) -> str: ...
    def sum_on_device(self, flat: Tensor) -> Tensor: ...
    def sum_on_host(self, array: np.ndarray) -> np.ndarray: ...
    def is_lost_touch(self, error: Exception) -> bool:
        """Tell whether an error from anywhere is the engine's, for a rank that has gone."""
        return False

    def abandon(self) -> None:
        """Wait for no other rank at exit."""
        return

    def outside_graph(self, function: Callable[[Tensor], Tensor], value: Tensor, like: Tensor) -> Tensor:
        return function(value)

    def flattened(
        self, weights: Sequence[Tensor], gradients: Sequence[Tensor | None], notes: list[int], samples: Tensor | None
    ) -> Tensor:
        """Join the gradients, with zeros for None, the notes and the samples in one vector."""

    def prepared(self, flat: Tensor, weight: float, flags: np.ndarray | None, first_flag: int) -> Tensor:
        """Weigh this rank's values, and put the control flags in. A weight of 0 also clears what is not finite."""

    def split(self, flat: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return a piece for each weight, and then the rest."""

    def shaped_like(self, flat: Tensor, weight: Tensor, own_gradient: Tensor | None) -> Tensor: ...
    def draw_apart(self, models: Sequence[Model], seed: int) -> None:
        """Give this rank its own dropout masks and noise."""

    def seed_kept(self) -> AbstractContextManager[None]:
        """After the block, take back what `draw_apart` did to a seed that the ranks must share."""
        return nullcontext()

    def exchange(self, asked: "BackwardPass", collectives: "Collectives") -> Exchange | None:
        """Return the framework's own engine for these weights, if it has one that can run them on every rank."""
        return None

    def batch_norms_joined(self, models: Sequence[Model], collectives: "Collectives") -> AbstractContextManager[object]:
        """Within the block, these models' batch norms see the samples of all ranks."""
        raise ConfigError("sync_batch_norm is for torch models. On Keras, each rank's batch norm sees its own samples.")
