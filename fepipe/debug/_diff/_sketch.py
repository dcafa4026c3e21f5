"""A value of any size in a few kilobytes, from which its distance to another can be told.

It is kept as 512 numbers in sorted order, and 512 that keep their places.
"""

from dataclasses import dataclass

import numpy as np

from fepipe._core.digest import digest
from fepipe._core.values import leaves
from fepipe.backends._conversion import to_numpy

_BINS = 512
_SHOWN = 4


@dataclass
class Sketch:
    """Numbers are kept twice: sorted, which is the same in any layout, and folded, which keeps their places.

    Attributes:
        text: stands for a value that holds no numbers.
        flaws: how many are NaN or infinite. Those count as 0.
    """

    shape: tuple[int, ...]
    ordered: np.ndarray
    folded: np.ndarray
    rms: float
    flaws: int
    preview: str
    text: str = ""

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def distance(self, other: "Sketch", by_place: bool, floor: float = 0.0) -> float:
        """Return the RMS of the difference, as a share of the values' own, or of `floor` if that is more."""
        if (self.size, self.flaws, self.text) != (other.size, other.flaws, other.text):
            return np.inf
        if not self.size or self.text:
            return 0.0
        gap = np.sqrt(np.mean(np.square(self.ordered - other.ordered)))
        if by_place and tuple(self.shape) == tuple(other.shape):
            gap = max(gap, np.sqrt(np.sum(np.square(self.folded - other.folded)) / self.size))
        return float(gap / max(self.rms, other.rms, floor, 1e-30))


def _folded(flat: np.ndarray) -> np.ndarray:
    """Add the values up in bins, with fixed random signs. That keeps distances, on average."""
    if flat.size <= _BINS:
        return flat
    # Not a generator's draws, which may change between releases of NumPy.
    places = np.arange(flat.size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (places ^ (places >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.bincount(np.arange(flat.size) % _BINS, np.where(mixed >> np.uint64(63), flat, -flat), _BINS)


def sketch(value: object) -> Sketch:
    """Several arrays, as in a list or dict, count as one."""
    parts = [np.asarray(to_numpy(leaf)) for leaf in leaves(value) if leaf is not None]
    numbers = [part for part in parts if part.dtype.kind in "biuf" or part.dtype.name == "bfloat16"]
    if not numbers:
        words = [part.tolist() for part in parts if part.dtype.kind in "US"]
        return Sketch((), np.zeros(0), np.zeros(0), 0.0, 0, f"{words!r:.80}", digest(repr(words)))
    flat = np.concatenate([part.ravel() for part in numbers]).astype(np.float64)
    shape = numbers[0].shape if len(numbers) == 1 else flat.shape
    shown = ", ".join(f"{number:.6g}" for number in flat[:_SHOWN]) + (", ..." if flat.size > _SHOWN else "")
    flaws = int(np.count_nonzero(~np.isfinite(flat)))
    flat = np.nan_to_num(flat, nan=0, posinf=0, neginf=0)
    rms = float(np.sqrt(np.mean(np.square(flat)))) if flat.size else 0.0
    ordered = np.sort(flat)
    if flat.size > _BINS:
        edges = np.linspace(0, flat.size, _BINS + 1).astype(np.int64)
        ordered = np.add.reduceat(ordered, edges[:-1]) / np.diff(edges)
    spread = f" {shape}, mean {flat.mean():.6g}, RMS {rms:.6g}" if flat.size > 1 else ""
    flawed = f", {flaws} not finite" if flaws else ""
    return Sketch(shape, ordered, _folded(flat), rms, flaws, f"[{shown}]{spread}{flawed}" if shape else shown)
