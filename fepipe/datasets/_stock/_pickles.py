"""Read the datasets that are published as pickles, without running anything that a file names."""

import io
import pickle
from typing import IO, Any

import numpy as np

from fepipe._core.files import PathLike
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._source import Source, reading


class _Recipe:
    """Stands for NumPy's types and functions, and only keeps what the file passes to them."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # So Python 3 writes bytes for Python 2.
            return lambda text, _: str.encode(text, "latin1")
        if module.partition(".")[0] == "numpy" and name == "scalar":
            return lambda dtype, content: _numbers(content, dtype).item()
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Recipe
        raise pickle.UnpicklingError(f"it names {module}.{name}, but only plain data is read")


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _numbers(content: bytes, dtype: _Recipe) -> np.ndarray:
    return np.frombuffer(content, _text(dtype.state[1]) + _text(dtype.arguments[0]))


def _built(value: Any) -> Any:
    if not isinstance(value, _Recipe):
        return {_text(key): _built(item) for key, item in value.items()} if isinstance(value, dict) else value
    _, shape, dtype, by_column, content = value.state
    if isinstance(content, list):
        return content
    return _numbers(content, dtype).reshape(shape, order="F" if by_column else "C")


def unpickle(file: IO[bytes]) -> Any:
    """Return an array or a dict of plain values and arrays. An array of objects comes as a list."""
    return _built(_Unpickler(file, encoding="bytes").load())


def load_cifar(
    source: Source, root_dir: PathLike | None, image_key: str, label_key: str, kind: str | None, mirror: str | None
) -> tuple[NumpyDataset, NumpyDataset]:
    """Read the layout of CIFAR-10, or that of CIFAR-100 with its "fine" or "coarse" labels."""
    names = ["train", "test"] if kind else [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    files = source.read([f"{source.unpacked[0]}/{name}" for name in names], source.folder(root_dir), mirror)
    images, labels = [], []
    for origin, content in files.items():
        with reading(origin):
            batch = unpickle(io.BytesIO(content))
            labels.append(np.array(batch[f"{kind}_labels" if kind else "labels"], np.uint8))
            images.append(batch["data"].reshape(len(labels[-1]), 3, 32, 32).transpose(0, 2, 3, 1))
    train, test = (
        NumpyDataset({image_key: np.concatenate(images[rows]).copy(), label_key: np.concatenate(labels[rows])})
        for rows in (slice(-1), slice(-1, None))
    )
    return train, test
