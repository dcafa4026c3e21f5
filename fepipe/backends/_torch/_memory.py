"""PyTorch's memory, as a `MemoryAdapter`."""

import re
from typing import Any

import torch

from fepipe.backends._memory import Block, DeviceMemory
from fepipe.backends._protocol import Tensor
from fepipe.backends._torch._devices import gpus_in_use
from fepipe.backends._torch._internals import saved_by


def devices() -> list[DeviceMemory]:
    cuda = torch.cuda
    if cuda.is_initialized():
        return [
            DeviceMemory(f"cuda:{n}", cuda.memory_allocated(n), cuda.memory_reserved(n), cuda.max_memory_allocated(n))
            for n in gpus_in_use()
        ]
    if torch.backends.mps.is_available():
        return [DeviceMemory("mps", torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory(), None)]
    return []


def block(tensor: Tensor) -> Block | None:
    if tensor.layout is not torch.strided or torch.nn.parameter.is_lazy(tensor):
        return None
    try:
        storage = tensor.untyped_storage()
        return Block((tensor.device, storage.data_ptr()), storage.nbytes(), storage)
    except RuntimeError:  # Under vmap or torch.compile there is no storage.
        return None


def graph_behind(value: Any, seen: set[Any]) -> tuple[int, list[Tensor]]:
    waiting, count, saved = [value.grad_fn if isinstance(value, torch.Tensor) else None], 0, []
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        count += 1
        waiting += [earlier for earlier, _ in node.next_functions]
        saved += saved_by(node)
    return count, saved


def is_out_of_memory(error: BaseException) -> bool:
    said = re.search(r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED", str(error))
    return isinstance(error, torch.OutOfMemoryError) or (isinstance(error, RuntimeError) and said is not None)


def bytes_refused(error: BaseException) -> int | None:
    found = re.search(r"you tried to allocate (\d+) bytes", str(error))
    return int(found[1]) if found else None
