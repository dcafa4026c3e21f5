"""See the gradient of a tensor as the backward pass goes by, in a training loop that fepipe does not run."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from fepipe.backends._protocol import Backend, Tensor
from fepipe.backends._registry import adapter


class Taps(Protocol):
    def tapped(self, tensor: Tensor, on_gradient: Callable[[Tensor], None]) -> Tensor:
        """Return what to use in the tensor's place. Its dense, detached gradient goes to the callback."""

    def eagerly(self) -> AbstractContextManager[None]:
        """Run compiled functions as plain Python within the block."""

    def only_shapes(self) -> bool:
        """Tell whether layers are running just so that the framework can work out their shapes."""


def taps_of(backend: Backend) -> Taps:
    return adapter(backend, "taps")
