"""Work with a device that runs behind Python, and make the host wait for it as seldom as can be."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from fepipe.backends._tensors import Tensor
from fepipe.backends._torch._internals import is_in_dispatch_mode

CPU = torch.device("cpu")
WITHOUT_FLOAT64 = {"mps"}
# A smaller copy is over sooner than a second stream can be set up for it.
_BYTES_WORTH_A_STREAM = 2**18
_NO_CONTEXT = nullcontext()


def is_cuda(device: Any) -> bool:
    return device is not None and device.type == "cuda"


def current(device: Any) -> AbstractContextManager[Any]:
    """Make a bare "cuda" mean this device."""
    return torch.cuda.device(device) if is_cuda(device) and device.index != torch.cuda.current_device() else _NO_CONTEXT


def gpus_in_use() -> list[int]:
    """To ask anything more of another GPU would take memory on it."""
    if not torch.cuda.is_initialized():
        return []
    present = torch.cuda.current_device()
    return [n for n in range(torch.cuda.device_count()) if n == present or torch.cuda.memory_reserved(n)]


def synchronize() -> None:
    for number in gpus_in_use():
        torch.cuda.synchronize(number)
    if torch.backends.mps.is_available():
        torch.mps.synchronize()


@functools.cache
def _copying_stream(device: Any) -> Any:
    return torch.cuda.Stream(device)


def moved(tensor: Tensor, device: Any) -> Tensor:
    if tensor.device == device:
        return tensor
    if device.type in WITHOUT_FLOAT64 and tensor.dtype is torch.float64:
        return tensor.float().to(device)
    if not (is_cuda(device) and tensor.is_cpu) or tensor.requires_grad or tensor.layout is not torch.strided:
        return tensor.to(device)
    # Pinning copies, so the batch's buffer may be reused while the transfer is still under way.
    pinned = tensor.contiguous().pin_memory()
    # A stream is not known to pass through a dispatch mode, such as the debugging tools use.
    if pinned.nbytes < _BYTES_WORTH_A_STREAM or is_in_dispatch_mode():
        return pinned.to(device, non_blocking=True)
    # The host is ahead of the device, so on a stream of its own this copy runs beside the step before.
    copying, computing = _copying_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        arrived = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    arrived.record_stream(computing)
    return arrived


def _generators() -> list[tuple[Callable[[], Tensor], Callable[[Tensor], None]]]:
    """The reader and the writer of each default generator's state, the CPU's first."""
    found: list[Any] = [(torch.get_rng_state, torch.set_rng_state)]
    if torch.cuda.is_initialized():
        found += [(generator.get_state, generator.set_state) for generator in torch.cuda.default_generators]
    if torch.backends.mps.is_available():
        found.append((torch.mps.get_rng_state, torch.mps.set_rng_state))
    return found


def random_state() -> list[np.ndarray]:
    return [read().numpy() for read, _ in _generators()]


def set_random_state(states: Any) -> None:
    """A state may come from a machine with other devices. Generators that it has nothing for go on as they are."""
    for number, ((read, write), state) in enumerate(zip(_generators(), states, strict=False)):
        if number == 0 or len(state) == len(read()):
            write(torch.from_numpy(np.array(state)))


class PostponedChecks:
    """Conditions that a device is still computing. To read each at once would leave the device idle after it."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, Callable[[], None]]] = []
        self._marks: dict[Any, Any] = {}

    def add(self, wrong: Tensor, fail: Callable[[], None]) -> None:
        flag = wrong.any()
        if flag.is_cuda:
            flag = flag.to(CPU, non_blocking=True)
            # Waiting for this mark does not wait for the backward pass, which is queued after it.
            self._marks[wrong.device] = torch.cuda.current_stream(wrong.device).record_event()
        self._waiting.append((flag, fail))

    def settle(self) -> None:
        waiting, marks, self._waiting, self._marks = self._waiting, self._marks, [], {}
        for mark in marks.values():
            mark.synchronize()
        if waiting and not marks and not torch.stack([flag for flag, _ in waiting]).any():
            return
        for flag, fail in waiting:
            if flag:
                fail()
