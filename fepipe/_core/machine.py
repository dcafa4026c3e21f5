"""The cores and memory that this process may really use, which in a container are less than the machine's."""

import ctypes
import functools
import math
import os
import platform
import sys
from pathlib import Path

import numpy as np

_CGROUP = Path("/sys/fs/cgroup")
_MMAP_THRESHOLD = -3


def _numbers(*paths: Path) -> list[int]:
    """Read the whole numbers in these files; a missing file, or "max", gives none at all."""
    try:
        return [int(word) for path in paths for word in path.read_text().split()]
    except (OSError, ValueError):
        return []


def _control_groups() -> list[Path]:
    """List this process's group and those above it, since a limit on any of them binds."""
    try:
        own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    except OSError:
        own = ""
    return [_CGROUP / folder for folder in (Path(own), *Path(own).parents)]


@functools.cache
def usable_cores() -> int:
    """The ranks of one machine share its cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_numbers(group / "cpu.max") for group in _control_groups()]
    quotas.append(_numbers(_CGROUP / "cpu/cpu.cfs_quota_us", _CGROUP / "cpu/cpu.cfs_period_us"))
    cores = min([cores, *(math.ceil(each[0] / each[1]) for each in quotas if len(each) == 2 and min(each) > 0)])
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def free_memory() -> int:
    """Return how many more bytes can be taken."""
    if sys.platform != "linux":
        import psutil

        return int(psutil.virtual_memory().available)
    try:
        free = int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) * 1024
    except (OSError, IndexError):  # A sandbox may hide the file.
        free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [_numbers(group / "memory.max", group / "memory.current") for group in _control_groups()]
    limits.append(_numbers(_CGROUP / "memory/memory.limit_in_bytes", _CGROUP / "memory/memory.usage_in_bytes"))
    # Usage counts the page cache, which gives way, so at least a quarter of a limit is taken to be free.
    return min([free, *(max(limit[0] - limit[1], limit[0] // 4) for limit in limits if len(limit) == 2)])


def keep_freed_memory() -> None:
    """Have glibc's allocator keep the memory of one step or batch for the next, instead of paying page faults for them.

    It hands a large block straight back to the system, unless it has already seen a larger one freed, up to 32 MiB.
    The block here is never touched, so it costs nothing, and other allocators ignore it.
    """
    np.empty(31 * 2**20, np.uint8)


def give_back_freed_memory() -> None:
    """The opposite, for good: blocks of a layer's size would otherwise leave holes several times the model's."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**20)
