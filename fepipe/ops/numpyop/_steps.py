"""What an op does to a batch of images, described as data.

Each step can apply itself with NumPy. A run of steps can also be fused into one pass (see `_fusion`), which gives
the same bits. A step's arrays have a leading axis of one entry a sample, or of one entry for all.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fepipe._images.levels import to_dtype

Shape = tuple[int, ...]
OUTSIDE = -1
# A fused pass has one bit for each rectangle that it paints.
MOST_RECTANGLES = 31


def channels_of(shape: Shape) -> int:
    """Count a sample's channels: its last axis, except that a 2-D sample is a grey image."""
    return 1 if len(shape) in (0, 2) else shape[-1]


def as_pixels(batch: np.ndarray) -> np.ndarray:
    """View a batch of any rank as (sample, row, column, channel)."""
    shape = batch.shape[1:]
    if len(shape) in (2, 3):
        return batch.reshape(len(batch), shape[0], shape[1], channels_of(shape))
    return batch.reshape(len(batch), 1, int(np.prod(shape[:-1])), channels_of(shape))


def for_each(values: np.ndarray, count: int) -> np.ndarray:
    return values if len(values) == count else np.broadcast_to(values, (count, *values.shape[1:]))


class ArrayStep:
    @property
    def rectangles(self) -> int:
        return 0

    def output(self, shape: Shape, dtype: np.dtype) -> tuple[Shape, np.dtype]:
        """Return a sample's shape and dtype after the step."""
        return shape, dtype

    def apply(self, batch: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def only_for(self, chosen: np.ndarray) -> "ArrayStep | None":
        """Return this step for the chosen samples alone, given that it keeps shape and dtype, or None."""
        return None


@dataclass(frozen=True, eq=False)
class IndexMap(ArrayStep):
    """Pick pixels: output (y, x) is input (rows[y], columns[x]), or `fill` where either is OUTSIDE.

    Samples marked in `transposed` have their two axes swapped first.
    """

    rows: np.ndarray
    columns: np.ndarray
    transposed: np.ndarray | None = None
    fill: np.ndarray | None = None

    @property
    def rectangles(self) -> int:
        return 0 if self.fill is None else 2

    def output(self, shape: Shape, dtype: np.dtype) -> tuple[Shape, np.dtype]:
        return (self.rows.shape[1], self.columns.shape[1], *shape[2:]), dtype

    def apply(self, batch: np.ndarray) -> np.ndarray:
        count = len(batch)
        result = np.empty((count, *self.output(batch.shape[1:], batch.dtype)[0]), batch.dtype)
        swaps = for_each(np.zeros(1, bool) if self.transposed is None else self.transposed, count)
        for out, image, rows, columns, swap in zip(
            result, batch, for_each(self.rows, count), for_each(self.columns, count), swaps, strict=True
        ):
            (image.swapaxes(0, 1) if swap else image).take(rows, 0).take(columns, 1, out=out, mode="wrap")
            if self.fill is not None:
                out[rows == OUTSIDE] = out[:, columns == OUTSIDE] = self.fill
        return result

    def only_for(self, chosen: np.ndarray) -> ArrayStep:
        def switched(picks: np.ndarray) -> np.ndarray:
            same = np.arange(picks.shape[1])
            if len(picks) > 1:
                return np.where(chosen[:, None], picks, same)
            return picks if (picks == same).all() else np.stack([same, picks[0]]).take(chosen.astype(np.intp), 0)

        rows, columns = switched(self.rows), switched(self.columns)
        return IndexMap(rows, columns, None if self.transposed is None else self.transposed & chosen, self.fill)


@dataclass(frozen=True, eq=False)
class Pointwise(ArrayStep):
    """Map each value by itself. The result may depend on the sample and the channel, never on other values.

    `function` takes (sample, row, column, channel), where the first axis may be 1, and broadcasts its own
    parameters, shaped (sample, 1, 1, channel), against it. The pixels may have one channel for all.

    Attributes:
        parameter: a second argument for the function, which is then spared the samples that are not chosen.
        rounds: round and saturate the result, where a cast to integers would cut it off.
        is_unit: the results are known to be on the scale from 0 to 1.
    """

    function: Callable[..., np.ndarray]
    dtype: np.dtype
    chosen: np.ndarray | None = None
    parameter: np.ndarray | None = None
    rounds: bool = False
    is_unit: bool = False

    def output(self, shape: Shape, dtype: np.dtype) -> tuple[Shape, np.dtype]:
        return shape, self.dtype

    def _values(self, *arguments: np.ndarray | None) -> np.ndarray:
        values = self.function(*(argument for argument in arguments if argument is not None))
        return to_dtype(values, self.dtype) if self.rounds else values.astype(self.dtype, copy=False)

    def of_chosen(self, pixels: np.ndarray) -> np.ndarray:
        """Return the results of the chosen samples, or one for all of them."""
        chosen = self.chosen
        if chosen is None:
            return self._values(pixels, self.parameter)
        if self.parameter is None:
            values = self._values(pixels)
            return values if len(values) == 1 else values[chosen]
        return self._values(*(part if len(part) == 1 else part[chosen] for part in (pixels, self.parameter)))

    def on_pixels(self, pixels: np.ndarray) -> np.ndarray:
        values = self.of_chosen(pixels)
        if self.chosen is None:
            return values
        result = np.broadcast_to(pixels, (len(self.chosen), *values.shape[1:])).copy()
        result[self.chosen] = values
        return result

    def apply(self, batch: np.ndarray) -> np.ndarray:
        return self.on_pixels(as_pixels(batch)).reshape(batch.shape)

    def only_for(self, chosen: np.ndarray) -> ArrayStep:
        return replace(self, chosen=chosen if self.chosen is None else chosen & self.chosen)


class Linear:
    """A function for `Pointwise`: clip((x - centre) * scale + shift, low, high), all in float32.

    Any pointwise function fuses on uint8, as a table. This one also fuses on every other dtype.
    """

    def __init__(
        self,
        centre: np.ndarray | float = 0.0,
        scale: np.ndarray | float = 1.0,
        shift: np.ndarray | float = 0.0,
        low: float = -np.inf,
        high: float = np.inf,
    ) -> None:
        self.terms = [np.asarray(term, np.float32) for term in (centre, scale, shift, low, high)]
        self._clips = (low, high) != (-np.inf, np.inf)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        centre, scale, shift, low, high = self.terms
        result = (pixels.astype(np.float32, copy=False) - centre) * scale + shift
        return np.where(result < low, low, np.where(result > high, high, result)) if self._clips else result


@dataclass(frozen=True, eq=False)
class Fill(ArrayStep):
    """Paint rectangles. `boxes` is (sample, rectangle, 4): top, left, bottom and right, the last two excluded.

    `value` has the image's dtype and one entry a channel.
    """

    boxes: np.ndarray
    value: np.ndarray

    @property
    def rectangles(self) -> int:
        return int(self.boxes.shape[1])

    def apply(self, batch: np.ndarray) -> np.ndarray:
        result = batch.copy()
        for image, boxes in zip(as_pixels(result), for_each(self.boxes, len(batch)).tolist(), strict=True):
            for top, left, bottom, right in boxes:
                image[top:bottom, left:right] = self.value
        return result

    def only_for(self, chosen: np.ndarray) -> ArrayStep:
        return Fill(self.boxes * chosen[:, None, None], self.value)


@dataclass(frozen=True, eq=False)
class Reorder(ArrayStep):
    """Reorder a sample's axes."""

    axes: Shape

    def output(self, shape: Shape, dtype: np.dtype) -> tuple[Shape, np.dtype]:
        return tuple(shape[axis] for axis in self.axes), dtype

    def apply(self, batch: np.ndarray) -> np.ndarray:
        return batch.transpose(0, *(axis + 1 for axis in self.axes))


@dataclass(frozen=True, eq=False)
class Regroup(ArrayStep):
    """Give a sample another shape with its values in the same order."""

    shape: Shape

    def output(self, shape: Shape, dtype: np.dtype) -> tuple[Shape, np.dtype]:
        return self.shape, dtype

    def apply(self, batch: np.ndarray) -> np.ndarray:
        return batch.reshape(len(batch), *self.shape)
