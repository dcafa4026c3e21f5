"""Ops for a Pipeline. They work on NumPy arrays, one sample at a time as far as their users can tell."""

from fepipe.ops.numpyop._affine import Rotate
from fepipe.ops.numpyop._base import NumpyOp
from fepipe.ops.numpyop._basic import Batch, Delete, LambdaOp, RemoveIf
from fepipe.ops.numpyop._crops import PadIfNeeded, RandomCrop
from fepipe.ops.numpyop._dropout import CoarseDropout
from fepipe.ops.numpyop._flips import HorizontalFlip
from fepipe.ops.numpyop._labels import Onehot
from fepipe.ops.numpyop._meta import Fuse, OneOf, Repeat, Sometimes
from fepipe.ops.numpyop._reading import ReadImage
from fepipe.ops.numpyop._rows import FilteredData
from fepipe.ops.numpyop._scaling import Minmax, Normalize, ToFloat
from fepipe.ops.numpyop._shaping import ChannelTranspose, ExpandDims

__all__ = [
    "Batch",
    "ChannelTranspose",
    "CoarseDropout",
    "Delete",
    "ExpandDims",
    "FilteredData",
    "Fuse",
    "HorizontalFlip",
    "LambdaOp",
    "Minmax",
    "Normalize",
    "NumpyOp",
    "OneOf",
    "Onehot",
    "PadIfNeeded",
    "RandomCrop",
    "ReadImage",
    "RemoveIf",
    "Repeat",
    "Rotate",
    "Sometimes",
    "ToFloat",
]
