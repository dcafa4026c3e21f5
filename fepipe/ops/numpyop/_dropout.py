"""Ops that hide parts of an image."""

from numbers import Integral

import numpy as np

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe._core.keys import Names
from fepipe.errors import ConfigError
from fepipe.ops.numpyop._base import Kind
from fepipe.ops.numpyop._imaging import ImageOp, whole_bounds
from fepipe.ops.numpyop._rows import Column
from fepipe.ops.numpyop._sampling import FillValue, Sampling, channel_values
from fepipe.ops.numpyop._stack import Stack
from fepipe.ops.numpyop._steps import Fill, channels_of


class CoarseDropout(ImageOp):
    """Paint random rectangles, each wholly inside the image.

    A height or width is a whole number of pixels, or a float up to 1 that is a share of the image's. Each `min_*`
    defaults to its `max_*`.

    Args:
        fill_value: a value in the image's own units, or one for each channel.
    """

    _kind = Kind.FILL
    _dtypes = ()

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        max_holes: int = 8,
        max_height: float = 8,
        max_width: float = 8,
        min_holes: int | None = None,
        min_height: float | None = None,
        min_width: float | None = None,
        fill_value: FillValue = 0,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        holes = (max_holes if min_holes is None else min_holes, checks.whole_number("max_holes", max_holes))
        self.holes = whole_bounds("(min_holes, max_holes)", holes, None, 0)
        self.heights = _sides("height", min_height, max_height)
        self.widths = _sides("width", min_width, max_width)
        self.fill_value = Sampling(value=fill_value).value

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        size = np.array(stack.shape[:2])
        least, most = np.transpose([_in_pixels(self.heights, size[0]), _in_pixels(self.widths, size[1])])
        count = self.holes[1]
        sides = least if (least == most).all() else draws.integers(least, most, count, 2)
        corners = draws.integers(0, size - sides, count, 2)
        boxes = np.concatenate([corners, corners + sides], axis=2)
        if self.holes[0] < count:
            boxes[np.arange(count) >= draws.integers(*self.holes, 1)] = 0
        return stack.then(Fill(boxes, channel_values(self.fill_value, channels_of(stack.shape), stack.dtype)))


def _sides(name: str, least: float | None, most: float) -> tuple[float, float]:
    pair, names = (most if least is None else least, most), f"(min_{name}, max_{name})"
    if all(isinstance(side, Integral) for side in pair):
        return whole_bounds(names, pair, None, 1)
    if not all(isinstance(side, float | np.floating) and 0 < side <= 1 for side in pair):
        raise ConfigError(f"{names} must both be whole pixels, or both shares above 0 and up to 1.0, but are {pair}.")
    return checks.number_range(names, pair)


def _in_pixels(sides: tuple[float, float], length: int) -> list[int]:
    return [min(side, length) if isinstance(side, int) else max(round(side * length), 1) for side in sides]
