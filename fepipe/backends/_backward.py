"""The order and the end of a backward pass. This rests on a private part of each framework: its gradient engine."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType

from fepipe.backends._protocol import Backend


def mixes_branches(backend: Backend) -> bool:
    """Tell whether the backward passes of parallel layers take turns. Otherwise it retraces the forward pass."""
    return backend.name != "torch"


def after_backward(backend: Backend, callback: Callable[[], None]) -> None:
    """Call this from a gradient's listener. The callback runs once, when that backward pass has ended."""
    if backend.name == "torch":
        from torch.autograd import Variable

        Variable._execution_engine.queue_callback(callback)
        return
    from tensorflow.python.eager.imperative_grad import imperative_grad

    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not imperative_grad.__code__:
        frame = frame.f_back
    if frame is not None:
        # A tape has no such hook, but what is left in the engine's frame is freed as that returns.
        frame.f_locals[f"fepipe {id(callback)}"] = marker = type("Marker", (), {})()
        weakref.finalize(marker, callback).atexit = False
