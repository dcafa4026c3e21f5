"""Ops that hide parts of an image."""

import math
from numbers import Integral

import cv2
import numpy as np

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe._core.keys import Names
from fepipe._images.levels import FLOAT32, FillValue, channel_values, checked_fill, full_scale
from fepipe.errors import ConfigError
from fepipe.ops.numpyop._base import Kind
from fepipe.ops.numpyop._imaging import Drawn, ImageOp, PerImageOp, is_unit, mapped, per_sample
from fepipe.ops.numpyop._ranges import Range, WholeRange, bounds, whole_bounds
from fepipe.ops.numpyop._stack import Column, Stack
from fepipe.ops.numpyop._steps import MOST_RECTANGLES, Fill, Linear


class CoarseDropout(ImageOp):
    """Paint random rectangles, each wholly inside the image.

    A height or width is a whole number of pixels, or a float up to 1 that is a share of the image's. Each `min_*`
    defaults to its `max_*`.

    Args:
        fill_value: a value in the image's own units, or one for each channel.
    """

    _is_drawn = True
    _kind = Kind.FILL
    _dtypes = ()
    _clips = False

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
        self.fill_value = checked_fill("fill_value", fill_value)

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        size = np.array(stack.shape[:2])
        least, most = np.transpose([_in_pixels(self.heights, size[0]), _in_pixels(self.widths, size[1])])
        count = self.holes[1]
        sides = least if (least == most).all() else draws.integers(least, most, count, 2)
        corners = draws.integers(0, size - sides, count, 2)
        boxes = np.concatenate([corners, corners + sides], axis=2)
        if self.holes[0] < count:
            boxes[np.arange(count) >= draws.integers(*self.holes, 1)] = 0
        value = channel_values(self.fill_value, stack.channels, stack.dtype)
        for start in range(0, count, MOST_RECTANGLES):
            stack = stack.then(Fill(boxes[:, start : start + MOST_RECTANGLES], value))
        return stack


def _sides(name: str, least: float | None, most: float) -> tuple[float, float]:
    pair = (most if least is None else least, most)
    names = f"(min_{name}, max_{name})"
    if all(isinstance(side, Integral) for side in pair):
        return whole_bounds(names, pair, None, 1)
    if not all(isinstance(side, float | np.floating) and 0 < side <= 1 for side in pair):
        raise ConfigError(f"{names} must both be whole pixels, or both shares above 0 and up to 1.0, but are {pair}.")
    return checks.number_range(names, pair)


def _in_pixels(sides: tuple[float, float], length: int) -> list[int]:
    return [min(side, length) if isinstance(side, int) else max(round(side * length), 1) for side in sides]


class ChannelDropout(ImageOp):
    """Set random channels to `fill_value`. `channel_drop_range` bounds their number, and one must be left."""

    _is_drawn = True
    _kind = Kind.POINTWISE
    _dtypes = ()
    _clips = False

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        channel_drop_range: WholeRange = (1, 1),
        fill_value: FillValue = 0,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.channel_drop_range = whole_bounds("channel_drop_range", channel_drop_range, None, 0)
        self.fill_value = checked_fill("fill_value", fill_value)
        self._fewest_channels = self.channel_drop_range[1] + 1

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        channels = stack.channels
        dropped = per_sample(draws.permutation(channels) < draws.integers(*self.channel_drop_range, 1))
        fill = channel_values(self.fill_value, channels, stack.dtype)
        if stack.dtype in (FLOAT32, np.uint8):
            dropping = Linear(scale=~dropped, shift=np.where(dropped, fill, 0))
            return mapped(stack, dropping, is_unit=is_unit(stack, fill))
        return mapped(stack, lambda x: np.where(dropped, fill, x))


class RandomShapes(PerImageOp):
    """Lay from 1 to `max_shapes` rectangles, circles, ellipses and triangles over the image.

    Args:
        max_size: the most pixels that a shape spans each way. By default, the image's longer side.
        intensity_range: the levels, from 0 to 255, that each channel of a shape's random colour may have.
        transparency_range: the share of the shapes' colour in the blend: 0 hides them and 1 makes them solid.
    """

    _is_drawn = True

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        max_shapes: int = 3,
        max_size: int | None = None,
        intensity_range: Range = (0, 254),
        transparency_range: Range = (0.1, 0.9),
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.max_shapes = checks.whole_number("max_shapes", max_shapes)
        self.max_size = None if max_size is None else checks.whole_number("max_size", max_size, 2)
        self.intensity_range = bounds("intensity_range", intensity_range, None, 0, 255)
        self.transparency_range = bounds("transparency_range", transparency_range, None, 0, 1)

    def set_rua_level(self, magnitude_coef: float) -> None:
        """Make the shapes fewer and fainter."""
        low, high = self.transparency_range
        self.max_shapes = math.ceil(self.max_shapes * magnitude_coef)
        self.transparency_range = (low, low + (high - low) * magnitude_coef)

    def _draw(self, draws: Draws) -> Drawn:
        counts = draws.integers(min(1, self.max_shapes), self.max_shapes)
        return counts, draws.uniform(*self.transparency_range), draws.generators()

    def _change(self, image: np.ndarray, count: int, share: float, generator: np.random.Generator) -> np.ndarray:
        size = np.array(image.shape[1::-1])
        numbers = np.zeros(image.shape[:2], np.uint16)
        for number in range(1, count + 1):
            sides = generator.integers(np.minimum(size, 2), np.minimum(size, self.max_size or size), endpoint=True)
            corner = generator.integers(0, size - sides, endpoint=True)
            outline = corner + _outline(int(generator.integers(4)), sides - 1)
            cv2.fillConvexPoly(numbers, np.rint(outline).astype(np.int32), number)
        colours = generator.uniform(*self.intensity_range, (count + 1, image.shape[2])) * full_scale(image.dtype) / 255
        return np.where(numbers[..., None] > 0, image + (colours.astype(FLOAT32)[numbers] - image) * share, image)


def _outline(kind: int, reach: np.ndarray) -> np.ndarray:
    """Return the corners (x, y) of a rectangle, triangle, ellipse or circle that lies between (0, 0) and `reach`."""
    if kind < 2:
        corners = np.array([(0, 1), (1, 1), (1, 0), (0, 0)] if kind == 0 else [(0, 1), (1, 1), (0.5, 0)])
    else:
        angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
        corners = (np.stack([np.cos(angles), np.sin(angles)], axis=1) + 1) / 2
    return np.asarray(corners * (reach.min() if kind == 3 else reach))
