"""How much memory the process and its devices hold, and how much of it a tensor adds."""

import ctypes
import gc
import sys
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fepipe.backends._memory import Block, DeviceMemory
from fepipe.backends._registry import framework_tensors, get_backend, loaded_backends
from fepipe.debug._listing import Tabular, TextTable, in_units


@dataclass(frozen=True, repr=False)
class MemoryUsage(Tabular):
    """Figures in bytes, for this process without its workers.

    Attributes:
        resident: all that it has in RAM.
        allocated: the part of that which is its own, without libraries, mapped files and shared memory.
        peak: the most that it has had in RAM.
        devices: the figures of each GPU that a loaded framework uses.
    """

    resident: int
    allocated: int
    peak: int
    devices: list[DeviceMemory]

    def tables(self) -> list[TextTable]:
        rows = [["process", *map(in_units, (self.allocated, self.resident, self.peak))]]
        rows += [[each.name, *map(in_units, (each.allocated, each.reserved, each.peak))] for each in self.devices]
        return [TextTable("Memory", ["", "allocated", "resident or reserved", "peak"], rows, [1, 2, 3])]


def memory_usage() -> MemoryUsage:
    """Return the memory that the process and each GPU hold now, and their peaks. It loads no framework.

    TensorFlow does not tell what it has reserved. Systems other than Linux are read through psutil, which is untested.
    """
    devices = [device for backend in loaded_backends() for device in backend.memory.devices()]
    return MemoryUsage(*_process_figures(), devices)


def _process_figures() -> tuple[int, int, int]:
    try:
        fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        resident, own, peak = (int(fields[name].split()[0]) * 1024 for name in ("VmRSS", "RssAnon", "VmHWM"))
        return resident, own, peak
    except (OSError, KeyError, ValueError):
        import psutil

    info = psutil.Process().memory_info()
    if sys.platform == "win32":
        return info.rss, info.private, info.peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return info.rss, info.rss, max(peak, info.rss)


def release_unused_memory() -> None:
    """Hand back garbage, and the free blocks that glibc keeps. A leak would fill those first, and not show."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def block_of(value: object) -> Block | None:
    """Return the memory that an array or tensor keeps alive, which for a view is all of its base's."""
    if isinstance(value, np.ndarray):
        while isinstance(value.base, np.ndarray):
            value = value.base
        return Block(value.ctypes.data, value.nbytes, value)
    tensors = framework_tensors(value)
    return None if tensors is None else get_backend(tensors.name).memory.block(value)


class Ledger:
    """Counts each block of memory once, however many views and in-place results show it. It keeps none alive."""

    def __init__(self) -> None:
        self._owners: dict[Hashable, list[weakref.ref[object]]] = {}

    def claim(self, values: Iterable[object]) -> int:
        """Return the bytes behind these arrays and tensors that are not behind a live one from before."""
        total = 0
        for block in filter(None, map(block_of, values)):
            alive = [owner for owner in self._owners.get(block.address, ()) if owner() is not None]
            total += 0 if alive else block.size
            known = any(owner() is block.owner for owner in alive)
            self._owners[block.address] = alive if known else [*alive, weakref.ref(block.owner)]
        return total
