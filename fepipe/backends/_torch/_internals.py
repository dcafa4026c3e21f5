"""The private parts of PyTorch. Only `_primitives`, through `of_torch`, and `_shortcuts` use others."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
from torch.autograd.graph import Node

from fepipe._core.values import leaves
from fepipe.backends._protocol import Tensor
from fepipe.backends._shared import frame_running, private_part

of_torch = partial(private_part, f"PyTorch {torch.__version__}")
# It counts the in-place changes to a tensor and its views.
writes_to: Callable[[Tensor], int] = of_torch(torch.Tensor, "_version").__get__


def after_backward(callback: Callable[[], None]) -> None:
    of_torch(torch.autograd, "Variable._execution_engine.queue_callback")(callback)


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, if it is one."""
    return of_torch(tensor, "_base")


def softmax_axis(node: Node) -> int:
    """A node gives a negative axis as an unsigned number."""
    return (int(of_torch(node, "_saved_dim")) + 2**63) % 2**64 - 2**63


def nodes_behind(tensor: Tensor, seen: set[object]) -> Iterator[Node]:
    """Yield the nodes of the graph that made a tensor, less those `seen`, and add them to those."""
    waiting = [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def makes_sparse_gradients(tensor: Tensor) -> bool:
    flags = ("_saved_sparse", "_saved_sparse_grad")
    return any(getattr(node, flag, False) is True for node in nodes_behind(tensor, set()) for flag in flags)


def has_hooks(weight: Tensor) -> bool:
    return bool(of_torch(weight, "_backward_hooks") or of_torch(weight, "_post_accumulate_grad_hooks"))


def saved_by(node: Node) -> list[Tensor]:
    """List what a node keeps for the backward pass. Unpacking a checkpointed entry would run its layers again."""
    saved = []
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            with suppress(RuntimeError):  # A backward pass has freed them.
                saved += [getattr(entry, "data", None) for entry in leaves(getattr(node, name))]
    return [tensor for tensor in saved if isinstance(tensor, torch.Tensor)]


def is_in_dispatch_mode() -> bool:
    return bool(of_torch(torch, "_C._len_torch_dispatch_stack")())


def is_differentiating() -> bool:
    return of_torch(torch, "_C._current_autograd_node")() is not None


def running_function() -> tuple[torch.autograd.Function, list[Tensor]] | None:
    """Return the class and the arguments of the autograd.Function whose forward pass is running, if one is."""
    frame = frame_running(torch.autograd.Function.apply.__func__.__code__)
    return None if frame is None else (frame.f_locals["cls"], list(frame.f_locals["args"]))
