"""The order and the end of a backward pass."""

from collections.abc import Callable

from fepipe.backends._protocol import Backend
from fepipe.backends._registry import adapter


def mixes_branches(backend: Backend) -> bool:
    """Tell whether the backward passes of parallel layers take turns. Otherwise it retraces the forward pass."""
    return backend.name != "torch"


def after_backward(backend: Backend, callback: Callable[[], None]) -> None:
    """Call this from a gradient's listener. The callback runs once, when that backward pass has ended."""
    adapter(backend, "internals").after_backward(callback)
