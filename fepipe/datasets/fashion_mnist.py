"""Fashion-MNIST, ten kinds of clothing (Xiao, Rasul and Vollgraf, 2017)."""

from fepipe._core.files import PathLike
from fepipe.datasets._download import Source
from fepipe.datasets._idx import load_idx
from fepipe.datasets._memory import NumpyDataset

__all__ = ["load_data"]

_SOURCE = Source(
    "fashion_mnist",
    "https://storage.googleapis.com/tensorflow/tf-keras-datasets",
    {
        "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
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
