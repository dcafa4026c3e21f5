"""MNIST, the handwritten digits of LeCun, Cortes and Burges."""

from fepipe._core.files import PathLike
from fepipe.datasets._download import Source
from fepipe.datasets._idx import load_idx
from fepipe.datasets._memory import NumpyDataset

__all__ = ["load_data"]

_SOURCE = Source(
    "mnist",
    "https://storage.googleapis.com/cvdf-datasets/mnist",
    {
        "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    },
)


def load_data(
    root_dir: PathLike | None = None, image_key: str = "x", label_key: str = "y", *, mirror: str | None = None
) -> tuple[NumpyDataset, NumpyDataset]:
    """Return 60,000 training and 10,000 evaluation samples: uint8 images (28, 28) and uint8 labels.

    Args:
        root_dir: a folder with the four IDX files, gzipped or plain. Missing ones are downloaded into it.
            The default is a folder in fepipe's cache.
        mirror: the URL of another server's folder to download from.
    """
    return load_idx(_SOURCE, root_dir, image_key, label_key, mirror)
