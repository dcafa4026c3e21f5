"""CIFAR-100, small colour photographs in 100 classes (Krizhevsky, 2009)."""

import numpy as np

from fepipe._core import checks
from fepipe._core.files import PathLike
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._pickles import load_cifar
from fepipe.datasets._stock._table import SOURCES

__all__ = ["load_data"]


def load_data(
    root_dir: PathLike | None = None,
    image_key: str = "x",
    label_key: str = "y",
    label_mode: str = "fine",
    channels_last: bool = True,
    *,
    mirror: str | None = None,
) -> tuple[NumpyDataset, NumpyDataset]:
    """Return 50,000 training and 10,000 evaluation samples: uint8 RGB images (32, 32, 3) and int64 labels.

    Args:
        label_mode: "fine" for 100 classes, or "coarse" for 20.
    """
    checks.one_of("label_mode", label_mode, ("fine", "coarse"))
    parts = load_cifar(SOURCES["cifar100"], root_dir, image_key, label_key, label_mode, mirror)
    for part in parts:
        part[label_key] = np.asarray(part[label_key], np.int64)
        if not channels_last:
            part[image_key] = np.moveaxis(part[image_key], -1, 1)
    return parts
