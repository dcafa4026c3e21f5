"""Look at values of any kind: arrays, either framework's tensors, numbers, text and containers of them."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

# The keys of a batch or a sample, whose values may be anything that a user's op writes.
Keys = dict[str, Any]

NUMERIC_KINDS = "biufc"
MEDIA_FAMILIES = {
    "image": ".jpg .jpeg .jpe .jfif .png .tif .tiff .webp .bmp .gif .ppm .pgm .pbm .pnm .jp2 .tga .avif",
    "sound": ".wav .flac .mp3 .ogg .opus .m4a .aif .aiff",
    "video": ".mp4 .avi .mov .mkv .webm .mpg .mpeg",
}
_DATA_ENDINGS = ".txt .csv .json .xml .pdf .npy .npz .mat .h5 .hdf5 .pt .pkl .bin .dat .gz .dcm .nii .heic .parquet"
_FILE_ENDINGS = {ending[1:] for endings in (*MEDIA_FAMILIES.values(), _DATA_ENDINGS) for ending in endings.split()}
_ADDRESS = re.compile(r"@|^www\.|\.(?:com|org|net|edu|gov)$", re.IGNORECASE)


def map_leaves(function: Callable[[Any], object], value: object) -> Any:
    """Apply a function to every value inside nested dicts, lists and tuples."""
    if isinstance(value, Mapping):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, tuple):
        items = [map_leaves(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return function(value)


def leaves(value: object) -> list[Any]:
    found: list[object] = []
    map_leaves(found.append, value)
    return found


def is_from(library: str, value: object) -> bool:
    """Tell whether a value's class, or a base of it, belongs to a library, without importing that."""
    return any(str(kind.__module__).partition(".")[0] == library for kind in type(value).__mro__)


def is_a(value: object, package: str, name: str) -> bool:
    """Test a type by name, so that its package need not be imported."""
    return any(base.__name__ == name and str(base.__module__).startswith(package) for base in type(value).__mro__)


def _shapes(batch: Mapping[str, object]) -> list[Sequence[int]]:
    """List the shapes of the arrays and lists in a batch, also inside its dicts."""
    shapes = []
    for value in batch.values():
        if isinstance(value, Mapping):
            shapes += _shapes(value)
        elif len(shape := (len(value),) if isinstance(value, list) else getattr(value, "shape", ())):
            shapes.append(shape)
    return shapes


def batch_length(batch: Mapping[str, object]) -> int:
    """Return the number of samples in a batch: the leading size that most of its values have."""
    lengths = [shape[0] for shape in _shapes(batch)]
    return max(dict.fromkeys(lengths), key=lengths.count, default=1)


def collated_length(batch: Mapping[str, object], samples: int | None) -> int:
    """Return the length of a batch that was made from so many samples, unless its rows show that some came or went."""
    shapes = _shapes(batch)
    tuples = [(len(value),) for value in batch.values() if isinstance(value, tuple)]
    is_time_first = all(tuple(shape[1:2]) == (samples,) for shape in shapes)
    if samples is not None and (is_time_first or any(shape[0] == samples for shape in (*shapes, *tuples))):
        return samples
    return batch_length(batch)


def take_rows(batch: Mapping[str, object], rows: slice | np.ndarray) -> Keys:
    """Take these rows of every value that has one for each sample."""
    size = batch_length(batch)

    def take(value: Any) -> object:
        if isinstance(value, Mapping):
            return {key: take(item) for key, item in value.items()}
        if isinstance(value, list) and len(value) == size:
            return [value[row] for row in np.arange(size)[rows]]
        return value[rows] if tuple(getattr(value, "shape", ()))[:1] == (size,) else value

    return {key: take(value) for key, value in batch.items()}


def may_be_path(value: object) -> bool:
    """Tell whether a value could name a file. It errs towards yes."""
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    suffix = os.path.splitext(value)[1][1:]
    return len(value) < 4096 and (os.path.isabs(value) or (suffix.isalnum() and not suffix.isdigit()))


def looks_like_path(value: object) -> bool:
    """Tell the name of a file from a sentence, or a web or mail address, that happens to end like one."""
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    if len(value) >= 4096 or "\n" in value or "://" in value:
        return False
    _, dot, ending = value.rpartition(".")
    if dot and ending.lower() in _FILE_ENDINGS:
        return True
    return " " not in value and may_be_path(value) and not _ADDRESS.search(value)


@dataclass(frozen=True)
class Facts:
    """The shape, dtype and finite range of a value, with its counts of NaN and infinity."""

    shape: tuple[int, ...] | None
    dtype: str
    low: float | None = None
    high: float | None = None
    nan: int = 0
    inf: int = 0
    preview: str = ""

    @property
    def range(self) -> str:
        """The finite range and the counts as text, such as "0 .. 1, 2 NaN"."""
        if self.low is None:
            parts = [self.preview] if self.preview else []
        else:
            parts = [f"{self.low:.6g}" if self.low == self.high else f"{self.low:.4g} .. {self.high:.4g}"]
        return ", ".join(parts + [f"{count} {name}" for name, count in (("NaN", self.nan), ("inf", self.inf)) if count])

    def __str__(self) -> str:
        shape = "" if self.shape is None else str(self.shape)
        return " ".join(filter(None, (shape, self.dtype, self.range)))


def facts_of(value: object) -> Facts:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        text = repr(value)
        return Facts(None, type(value).__name__, preview=text if len(text) <= 60 else f"{text[:28]} ... {text[-27:]}")
    is_finite = np.isfinite(array)
    finite = array if is_finite.all() else array[is_finite]
    nan = int(np.count_nonzero(np.isnan(array)))
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (None, None)
    return Facts(array.shape, array.dtype.name, low, high, nan, array.size - finite.size - nan)


def is_floats(value: object) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"
