"""PyTorch's own profiler, read out by kernel."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def kernel_times(rows: list[tuple[str, int, float]]) -> Iterator[None]:
    """Fill `rows` with each kernel's name, calls and own seconds, when the block ends."""
    with torch.profiler.profile(acc_events=True) as profiler:
        yield
    for entry in profiler.key_averages():
        rows.append((entry.key, entry.count, (entry.self_device_time_total or entry.self_cpu_time_total) / 1e6))
