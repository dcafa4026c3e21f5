"""ciFAIR-10: CIFAR-10 without the test images that repeat training ones (Barz and Denzler, 2020)."""

from fepipe._core.files import PathLike
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._pickles import load_cifar
from fepipe.datasets._stock._table import SOURCES

__all__ = ["load_data"]


def load_data(
    root_dir: PathLike | None = None, image_key: str = "x", label_key: str = "y", *, mirror: str | None = None
) -> tuple[NumpyDataset, NumpyDataset]:
    """Return 50,000 training and 10,000 test samples: uint8 RGB images (32, 32, 3) and uint8 labels."""
    return load_cifar(SOURCES["cifair10"], root_dir, image_key, label_key, None, mirror)
