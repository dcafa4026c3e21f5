"""Slicers cut a batch into parts that go through the Network one by one, and join what comes out."""

from fepipe.slicers._base import AxisSlicer, FlipSlicer, MeanUnslicer, Slicer
from fepipe.slicers._sliding import SlidingSlicer

__all__ = ["AxisSlicer", "FlipSlicer", "MeanUnslicer", "Slicer", "SlidingSlicer"]
