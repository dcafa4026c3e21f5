"""CIFAR-10, small colour photographs in ten classes (Krizhevsky, 2009)."""

import numpy as np

from fepipe._core.files import PathLike
from fepipe.datasets._folders import LabeledDirDataset
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._table import SOURCES
from fepipe.errors import DataError, printable

__all__ = ["load_data"]

_BATCHES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
_SHAPE = (32, 32, 3)
_RECORD_SIZE = 1 + 32 * 32 * 3

_Arrays = tuple[np.ndarray, np.ndarray]


def load_data(
    root_dir: PathLike | None = None, image_key: str = "x", label_key: str = "y", *, mirror: str | None = None
) -> tuple[NumpyDataset, NumpyDataset]:
    """Return 50,000 training and 10,000 evaluation samples: uint8 RGB images (32, 32, 3) and uint8 labels.

    Args:
        root_dir: a folder with `cifar-10-binary.tar.gz`, with its unpacked files, or with `train/` and `test/` class
            folders. If it has none of these, the archive is downloaded into it. The default is in fepipe's cache.
        mirror: the URL of another server's folder to download from.
    """
    folder = SOURCES["cifar10"].folder(root_dir)
    if (folder / "train").is_dir() and (folder / "test").is_dir():
        training = LabeledDirDataset(folder / "train")
        parts = [_decode(training), _decode(LabeledDirDataset(folder / "test", label_mapping=training.mapping))]
    else:
        files = SOURCES["cifar10"].read([f"cifar-10-batches-bin/{name}" for name in _BATCHES], folder, mirror)
        records = [_parse(content, origin) for origin, content in files.items()]
        parts = [_unpack(np.concatenate(records[:-1])), _unpack(records[-1])]
    train, evaluation = (NumpyDataset({image_key: images, label_key: labels}) for images, labels in parts)
    return train, evaluation


def _parse(content: bytes, origin: str) -> np.ndarray:
    if not content or len(content) % _RECORD_SIZE or max(content[::_RECORD_SIZE]) > 9:
        raise DataError(f"{origin} is not a whole CIFAR-10 batch. Delete it to download it again.")
    return np.frombuffer(content, np.uint8).reshape(-1, _RECORD_SIZE)


def _unpack(records: np.ndarray) -> _Arrays:
    return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy(), records[:, 0].copy()


def _decode(files: LabeledDirDataset) -> _Arrays:
    from PIL import Image

    images = np.empty((len(files), *_SHAPE), np.uint8)
    for index, path in enumerate(files["x"]):
        name = printable(path)
        try:
            with Image.open(path) as image:
                if image.size != _SHAPE[:2]:
                    raise DataError(f"{name} is {image.width} x {image.height}, but CIFAR-10's images are 32 x 32.")
                images[index] = np.asarray(image.convert("RGB"))
        except OSError as error:
            raise DataError(f"{name} cannot be read as an image ({error}). Replace or remove it.") from error
    return images, files["y"].astype(np.uint8)
