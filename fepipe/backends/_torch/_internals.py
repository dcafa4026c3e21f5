"""The private parts of PyTorch. Only `_primitives`, through `of_torch`, and `_shortcuts` use others."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import torch

from fepipe._core.values import leaves
from fepipe.backends._protocol import Tensor
from fepipe.backends._shared import private_part

of_torch = partial(private_part, f"PyTorch {torch.__version__}")


def after_backward(callback: Callable[[], None]) -> None:
    of_torch(torch.autograd, "Variable._execution_engine.queue_callback")(callback)


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, if it is one."""
    return of_torch(tensor, "_base")


def softmax_axis(node: Any) -> int:
    """A node gives a negative axis as an unsigned number."""
    return (of_torch(node, "_saved_dim") + 2**63) % 2**64 - 2**63


def writes_to(tensor: Tensor) -> int:
    """Count the in-place changes to a tensor and its views."""
    return of_torch(tensor, "_version")


def saved_by(node: Any) -> list[Tensor]:
    """List what a node keeps for the backward pass. Unpacking a checkpointed entry would run its layers again."""
    saved = []
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            with suppress(RuntimeError):  # A backward pass has freed them.
                saved += [getattr(entry, "data", None) for entry in leaves(getattr(node, name))]
    return [tensor for tensor in saved if isinstance(tensor, torch.Tensor)]


def is_in_dispatch_mode() -> bool:
    return of_torch(torch, "_C._len_torch_dispatch_stack")() > 0


def is_differentiating() -> bool:
    return of_torch(torch, "_C._current_autograd_node")() is not None


def running_function() -> tuple[Any, list[Any]] | None:
    """Return the class and the arguments of the autograd.Function whose forward pass is running, if one is."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not torch.autograd.Function.apply.__func__.__code__:
        frame = frame.f_back
    return None if frame is None else (frame.f_locals["cls"], list(frame.f_locals["args"]))
