"""Datasets in the IDX format of MNIST."""

import gzip
import math
from pathlib import Path

import numpy as np

from fepipe._core.files import PathLike
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._source import MOST_BYTES, REMEDY, Source, reading
from fepipe.errors import DataError

_UNSIGNED_BYTES = 8


def load_idx(
    source: Source, root_dir: PathLike | None, image_key: str, label_key: str, mirror: str | None
) -> tuple[NumpyDataset, NumpyDataset]:
    folder = source.folder(root_dir)
    source.fetch([name for name in source.checksums if not _find(folder, name)], folder, mirror)

    def load(part: str) -> NumpyDataset:
        image_file = _find(folder, f"{part}-images-idx3-ubyte.gz")[0]
        label_file = _find(folder, f"{part}-labels-idx1-ubyte.gz")[0]
        images, labels = _read(image_file, axes=3), _read(label_file, axes=1)
        if len(images) != len(labels):
            raise DataError(
                f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} labels. "
                "Delete both to download them again."
            )
        return NumpyDataset({image_key: images, label_key: labels})

    return load("train"), load("t10k")


def _find(folder: Path, name: str) -> list[Path]:
    """List the copies of a file: as published, unpacked, or with the dot that some archivers restore."""
    plain = name.removesuffix(".gz")
    spellings = (name, plain, plain.replace("-idx", ".idx"))
    return [folder / spelling for spelling in spellings if (folder / spelling).is_file()]


def _read(path: Path, axes: int) -> np.ndarray:
    with reading(path), path.open("rb") as raw:
        file = gzip.open(raw) if raw.peek().startswith(b"\x1f\x8b") else raw  # noqa: SIM115
        header = file.read(4 + 4 * axes)
        shape = [int.from_bytes(header[place : place + 4]) for place in range(4, 4 + 4 * axes, 4)]
        is_idx = header[:4] == bytes([0, 0, _UNSIGNED_BYTES, axes]) and len(header) == 4 + 4 * axes
        size = math.prod(shape) if is_idx else 0
        if size > MOST_BYTES:
            raise DataError(f"{path} claims {size:,} bytes, and the limit is {MOST_BYTES:,}. {REMEDY}")
        content = file.read(size + 1)
    if not is_idx or len(content) != size:
        raise DataError(f"{path} is not a whole IDX file of {axes}-dimensional bytes. {REMEDY}")
    return np.frombuffer(content, np.uint8).reshape(shape).copy()
