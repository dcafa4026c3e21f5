"""The cropped digits of Street View House Numbers (Netzer and others, 2011)."""

import numpy as np

from fepipe._core.files import PathLike
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._source import reading
from fepipe.datasets._stock._table import SOURCES

__all__ = ["load_data"]


def load_data(root_dir: PathLike | None = None, *, mirror: str | None = None) -> tuple[NumpyDataset, NumpyDataset]:
    """Return 73,257 training and 26,032 test samples: uint8 RGB images `x` (32, 32, 3) and digits `y` of shape (1,)."""
    from scipy.io import loadmat

    source, parts = SOURCES["svhn_cropped"], []
    for path in source.fetch(source.checksums, source.folder(root_dir), mirror):
        with reading(path):
            variables = loadmat(path)
            # The files label the digit 0 as 10.
            parts.append(NumpyDataset({"x": np.moveaxis(variables["X"], -1, 0).copy(), "y": variables["y"] % 10}))
    return parts[0], parts[1]
