"""Data sources."""

from fepipe.datasets._memory import NumpyDataset

__all__ = ["NumpyDataset"]
