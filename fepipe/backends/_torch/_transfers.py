"""Work with a device that runs behind Python, and make the host wait for it as seldom as can be.

A step waits at most once, just before the update, when the backward pass is already queued. It then learns whether the
labels were in range, and reads the token count that accumulation needs. The tests count waits on the `meta` device.
"""

import functools
from collections.abc import Callable

import torch

from fepipe.backends._protocol import (
    Tensor,
)
from fepipe.backends._torch import _internals as internals

CPU = torch.device("cpu")
WITHOUT_FLOAT64 = {"mps"}
# A smaller copy is over sooner than a second stream can be set up for it.
_BYTES_WORTH_A_STREAM = 2**18


@functools.cache  # `device.type` builds a string, and each step asks.
def is_cuda(device: torch.device) -> bool:
    return device is not None and device.type == "cuda"


def gpus_in_use() -> list[int]:
    """To ask anything more of another GPU would take memory on it."""
    if not torch.cuda.is_initialized():
        return []
    present = torch.cuda.current_device()
    return [n for n in range(torch.cuda.device_count()) if n == present or torch.cuda.memory_reserved(n)]


@functools.cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device == device:
        return tensor
    if device.type in WITHOUT_FLOAT64 and tensor.dtype is torch.float64:
        return tensor.float().to(device)
    if not (is_cuda(device) and tensor.is_cpu) or tensor.requires_grad or tensor.layout is not torch.strided:
        return tensor.to(device)
    # Pinning copies, so the batch's buffer may be reused while the transfer is still under way.
    pinned = tensor.contiguous().pin_memory()
    # A stream is not known to pass through a dispatch mode, such as the debugging tools use.
    if pinned.nbytes < _BYTES_WORTH_A_STREAM or internals.is_in_dispatch_mode():
        return pinned.to(device, non_blocking=True)
    # The host is ahead of the device, so on a stream of its own this copy runs beside the step before.
    copying, computing = _copying_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        arrived = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    arrived.record_stream(computing)
    return arrived


class PostponedChecks:
    """Conditions that a device is still computing. To read each at once would leave the device idle after it."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, Callable[[], None]]] = []
        self._marks: dict[torch.device, torch.cuda.Event] = {}
        # The scalars of a device that cannot copy on its own time, each with its place on the host.
        self._unread: list[tuple[Tensor, Tensor]] = []

    def fetch(self, scalar: Tensor) -> Tensor:
        """Return a tensor on the host, which holds the value once `settle` has run."""
        if not scalar.is_cuda:
            self._unread.append((scalar, torch.zeros((), dtype=scalar.dtype, device=CPU)))
            return self._unread[-1][1]
        fetched = scalar.to(CPU, non_blocking=True)
        # Waiting for this mark does not wait for the backward pass, which is queued after it.
        self._marks[scalar.device] = torch.cuda.current_stream(scalar.device).record_event()
        return fetched

    def add(self, wrong: Tensor, fail: Callable[[], None]) -> None:
        self._waiting.append((self.fetch(wrong.any()), fail))

    def settle(self) -> None:
        waiting, self._waiting = self._waiting, []
        marks, self._marks = self._marks, {}
        unread, self._unread = self._unread, []
        for mark in marks.values():
            mark.synchronize()
        if unread:
            values = torch.stack([scalar.float() for scalar, _ in unread]).to(CPU)
            for value, (_, place) in zip(values, unread, strict=True):
                place.copy_(value)
        for flag, fail in waiting:
            if flag:
                fail()
