"""Data sources."""

from fepipe.datasets import digits
from fepipe.datasets._memory import NumpyDataset, PickleDataset
from fepipe.datasets._wrappers import CombinedDataset, ExtendDataset, InterleaveDataset

__all__ = ["CombinedDataset", "ExtendDataset", "InterleaveDataset", "NumpyDataset", "PickleDataset", "digits"]
