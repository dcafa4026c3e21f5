"""Keep a little of each input of a model, and compare those of training with those of an evaluation."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

_MOST_ROWS, _MOST_BYTES, _FEWEST_ROWS = 8192, 2**26, 32
_ROWS_FOR_THE_SCALE, _VALUES_KEPT_OF_A_ROW = 512, 1024
_STRIDES = (1, 11, 101)
# Short rows of whole numbers are alike by chance.
_FEWEST_VALUES_OF_A_ROW = 16


@dataclass
class Inputs:
    """The first inputs of one kind.

    Attributes:
        rows: a hash of each sample.
        moments: the mean and the mean square of each of the first samples, if they are floats.
        are_all: the samples have begun to come again, so `rows` has all of them.
        are_telling: two samples would hardly be equal by chance.
    """

    rows: list[int] = field(default_factory=list)
    moments: list[tuple[float, float]] = field(default_factory=list)
    shape: tuple[int, ...] = ()
    size: int = 0
    are_all: bool = False
    are_telling: bool = False
    _known: set[int] = field(default_factory=set)

    @property
    def is_closed(self) -> bool:
        return self.are_all or len(self.rows) >= _MOST_ROWS or self.size >= _MOST_BYTES

    def add(self, values: np.ndarray) -> None:
        if values.ndim < 2 or not values.size:
            return
        flat = values.reshape(len(values), -1)[:_MOST_ROWS]
        self.size += flat.nbytes
        self.shape = values.shape[1:]
        # A spread of each sample's values tells it from the others. A prime stride meets every channel.
        stride = next(
            each for each in _STRIDES if flat.shape[1] <= each * _VALUES_KEPT_OF_A_ROW or each == _STRIDES[-1]
        )
        flat = np.ascontiguousarray(flat[:, ::stride])
        self.rows += [hash(row.tobytes()) for row in flat]
        self.are_telling = self.are_telling or flat.shape[1] >= 4 * _FEWEST_VALUES_OF_A_ROW
        self.are_telling = self.are_telling or len(np.unique(flat[:8])) > 2 * _FEWEST_VALUES_OF_A_ROW
        if values.dtype.kind in "fu" and len(self.moments) < _ROWS_FOR_THE_SCALE:
            floats = flat[:_ROWS_FOR_THE_SCALE].astype(np.float64)
            self.moments += zip(floats.mean(1).tolist(), np.square(floats).mean(1).tolist(), strict=True)

    def join(self, other: "Inputs") -> None:
        if self.is_closed or not other.rows:
            return
        self.are_all = len(other.rows) > 3 and self._known.issuperset(other.rows)
        if self.are_all:
            return
        self._known.update(other.rows)
        self.rows += other.rows
        self.moments += other.moments[: max(_ROWS_FOR_THE_SCALE - len(self.moments), 0)]
        self.size += other.size
        self.shape, self.are_telling = other.shape, other.are_telling

    def mean_and_spread(self) -> tuple[float, float]:
        """Medians of the samples' own, which a few odd samples do not move."""
        means, squares = np.array(self.moments).T
        mean = float(np.median(means))
        return mean, float(np.sqrt(np.median(squares - 2 * mean * means + mean**2).clip(0)))


def differences(trained: Inputs, evaluated: Inputs) -> Iterator[tuple[str, str]]:
    """Yield the code and the evidence of each finding."""
    if len(trained.shape) != len(evaluated.shape):
        return
    known, own = set(trained.rows), set(evaluated.rows)
    shared = len(own & known)
    # An evaluation may be meant to run on training samples, but not on a mixture of those and others.
    # Some data repeats by nature, as the training samples then show among themselves.
    by_nature = 0.05 + 4 * (1 - len(known) / max(len(trained.rows), 1))
    is_mixture = by_nature * len(own) < shared < 0.95 * len(own) and len(own) >= _FEWEST_ROWS
    if is_mixture and evaluated.are_telling and trained.are_all:
        yield "data-leak", f"{shared} of the {len(own)} samples of this evaluation are also trained on."
    if not shared and (scales := scales_if_unlike(trained, evaluated)):
        yield (
            "preprocessing-mismatch",
            f"The model's input has {scales[0]} in training, but {scales[1]} in this evaluation.",
        )


def part_of_training(trained: Inputs, evaluated: Inputs) -> str | None:
    """Return the evidence if an evaluation ran on some of the training samples, and on no others."""
    known, own = set(trained.rows), set(evaluated.rows)
    repeats_by_nature = len(known) < 0.9 * len(trained.rows)
    if evaluated.are_telling and not repeats_by_nature and own <= known and _FEWEST_ROWS <= len(own) < len(known) / 2:
        return f"All {len(own)} samples of this evaluation are also trained on, and no evaluation has new samples."
    return None


def scales_if_unlike(first: Inputs, second: Inputs) -> tuple[str, str] | None:
    if min(len(first.moments), len(second.moments)) < _FEWEST_ROWS or np.prod(second.shape) <= 3:
        return None
    (mean, spread), (other_mean, other_spread) = first.mean_and_spread(), second.mean_and_spread()
    low, high = sorted((spread, other_spread))
    if low > 0 and (high > 1.8 * low or abs(mean - other_mean) > high):
        return f"a mean of {mean:.3g} and a spread of {spread:.3g}", f"{other_mean:.3g} and {other_spread:.3g}"
    return None
