"""Fashion-MNIST, ten kinds of clothing (Xiao, Rasul and Vollgraf, 2017)."""

from fepipe._core.files import PathLike
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._idx import load_idx
from fepipe.datasets._stock._table import SOURCES

__all__ = ["load_data"]


def load_data(
    root_dir: PathLike | None = None, image_key: str = "x", label_key: str = "y", *, mirror: str | None = None
) -> tuple[NumpyDataset, NumpyDataset]:
    """Return 60,000 training and 10,000 evaluation samples: uint8 images (28, 28) and uint8 labels.

    Args:
        root_dir: a folder with the four IDX files, gzipped or plain. Missing ones are downloaded into it.
            The default is a folder in fepipe's cache.
        mirror: the URL of another server's folder to download from.
    """
    return load_idx(SOURCES["fashion_mnist"], root_dir, image_key, label_key, mirror)
