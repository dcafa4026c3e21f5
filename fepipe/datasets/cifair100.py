"""ciFAIR-100: CIFAR-100 without the test images that repeat training ones (Barz and Denzler, 2020)."""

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
    *,
    mirror: str | None = None,
) -> tuple[NumpyDataset, NumpyDataset]:
    """Return 50,000 training and 10,000 test samples: uint8 RGB images (32, 32, 3) and uint8 labels.

    Args:
        label_mode: "fine" for 100 classes, or "coarse" for 20.
    """
    checks.one_of("label_mode", label_mode, ("fine", "coarse"))
    return load_cifar(SOURCES["cifair100"], root_dir, image_key, label_key, label_mode, mirror)
