"""IMDB's film reviews, with words numbered by frequency (Maas and others, 2011)."""

import zipfile

import numpy as np

from fepipe._core import checks
from fepipe._core.files import PathLike
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._pickles import unpickle
from fepipe.datasets._stock._source import reading
from fepipe.datasets._stock._table import SOURCES
from fepipe.errors import DataError

__all__ = ["load_data"]

_START, _UNKNOWN, _SHIFT = 1, 2, 3
_SEED = 113  # It gives the samples in Keras's order.


def load_data(
    max_len: int, vocab_size: int, *, root_dir: PathLike | None = None, mirror: str | None = None
) -> tuple[NumpyDataset, NumpyDataset]:
    """Return training and evaluation reviews: int64 words `x` (max_len,), and `y`, which is 1 for a positive one.

    As in Keras, 0 pads, 1 starts a review, and 2 is a word whose number is `vocab_size` or more. Of 25,000 reviews
    each, only those shorter than `max_len` are kept.
    """
    max_len, vocab_size = checks.whole_number("max_len", max_len), checks.whole_number("vocab_size", vocab_size, 3)
    source, order, parts = SOURCES["imdb_review"], np.random.RandomState(_SEED), []
    (path,) = source.fetch(source.checksums, source.folder(root_dir), mirror)
    for part in ("train", "test"):
        with reading(path), zipfile.ZipFile(path) as arrays, arrays.open(f"x_{part}.npy") as file:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
            reviews, labels = unpickle(file), np.load(arrays.open(f"y_{part}.npy"))
        kept = [row for row in order.permutation(len(reviews)) if len(reviews[row]) + 1 < max_len]
        if not kept:
            raise DataError(f"No review is shorter than max_len={max_len}. Raise it.")
        words = np.zeros((len(kept), max_len), np.int64)
        for padded, row in zip(words, kept, strict=True):
            padded[: len(reviews[row]) + 1] = [_START, *(word + _SHIFT for word in reviews[row])]
        parts.append(NumpyDataset({"x": np.where(words < vocab_size, words, _UNKNOWN), "y": labels[kept]}))
    return parts[0], parts[1]
