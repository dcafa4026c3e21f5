"""Datasets in the IDX format of MNIST."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from fepipe._core.files import PathLike
from fepipe.datasets._download import Source
from fepipe.datasets._memory import NumpyDataset
from fepipe.errors import DataError

_UNSIGNED_BYTES = 8


def load_idx(
    source: Source, root_dir: PathLike | None, image_key: str, label_key: str, mirror: str | None
) -> tuple[NumpyDataset, NumpyDataset]:
    folder = source.folder(root_dir)
    if missing := [name for name in source.checksums if not _find(folder, name)]:
        source.fetch(missing, folder, mirror)

    def load(part: str) -> NumpyDataset:
        (image_file, *_), (label_file, *_) = (
            _find(folder, f"{part}-{kind}-ubyte.gz") for kind in ("images-idx3", "labels-idx1")
        )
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
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read ({error}). Delete it to download it again.") from error
    start = 4 + 4 * axes
    shape = [int.from_bytes(content[place : place + 4]) for place in range(4, start, 4)]
    if content[:4] != bytes([0, 0, _UNSIGNED_BYTES, axes]) or len(content) != start + math.prod(shape):
        raise DataError(f"{path} is not a whole IDX file of {axes}-dimensional bytes. Delete it to download it again.")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape).copy()
