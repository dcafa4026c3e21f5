"""Crops and padding."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe._images.levels import FillValue
from fepipe.errors import ConfigError, ShapeError
from fepipe.ops.numpyop._base import Kind
from fepipe.ops.numpyop._geometric import BOXES_AND_KEYPOINTS, GeometricOp
from fepipe.ops.numpyop._maps import CoordinateMap, Resized, Size, Window, described
from fepipe.ops.numpyop._sampling import NEAREST, Sampling, border_code, interpolation_code

Amount = float | Sequence[float]


def require_room(crop: Size, size: Size) -> None:
    if crop[0] > size[0] or crop[1] > size[1]:
        raise ShapeError(
            f"The crop needs an image at least {described(crop)}, but this one is {described(size)}. "
            "Put PadIfNeeded or SmallestMaxSize before the crop."
        )


def pick(fraction: float, low: int, high: int) -> int:
    """Turn a draw from [0, 1) into a whole number from `low` to `high`, both included."""
    return low + int(fraction * (high - low + 1))


class SizedOp(GeometricOp):
    """An op whose output is `height` by `width` pixels."""

    _sets_form = True

    def __init__(self, height: int, width: int, **keys: Any) -> None:
        super().__init__(**keys)
        self.height = checks.whole_number("height", height)
        self.width = checks.whole_number("width", width)

    def _spare(self, size: Size) -> Size:
        """Return the rows and columns that a crop to this op's size leaves out."""
        require_room((self.height, self.width), size)
        return size[0] - self.height, size[1] - self.width


class PadIfNeeded(GeometricOp):
    """Pad evenly up to a least size. An odd pixel goes to the bottom or the right."""

    _sets_form = True
    _kind = Kind.INDEX_MAP

    def __init__(
        self,
        min_height: int = 1024,
        min_width: int = 1024,
        border_mode: int = 4,
        value: FillValue = None,
        mask_value: FillValue = None,
        **keys: Any,
    ) -> None:
        super().__init__(**keys)
        self.min_height = checks.whole_number("min_height", min_height)
        self.min_width = checks.whole_number("min_width", min_width)
        self._sample_with(NEAREST, border_mode, value, mask_value)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        height, width = max(size[0], self.min_height), max(size[1], self.min_width)
        return Window((height, width), -((height - size[0]) // 2), -((width - size[1]) // 2))


class RandomCrop(SizedOp):
    """Cut out `height` by `width` pixels at a random place, and outside training in the middle."""

    _is_drawn = True
    _crops = True
    _kind = Kind.INDEX_MAP

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        rows, columns = self._spare(size)
        return Window((self.height, self.width), draws.integers(0, rows), draws.integers(0, columns))


class CenterCrop(SizedOp):
    """Cut out the middle `height` by `width` pixels. An odd pixel is cut from the bottom or the right."""

    _crops = True
    _kind = Kind.INDEX_MAP

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        rows, columns = self._spare(size)
        return Window((self.height, self.width), rows // 2, columns // 2)


class Crop(GeometricOp):
    """Cut out `image[y_min:y_max, x_min:x_max]`, which must lie inside the image."""

    _sets_form = True
    _crops = True
    _kind = Kind.INDEX_MAP

    def __init__(self, x_min: int = 0, y_min: int = 0, x_max: int = 1024, y_max: int = 1024, **keys: Any) -> None:
        super().__init__(**keys)
        self.x_min = checks.whole_number("x_min", x_min, 0)
        self.y_min = checks.whole_number("y_min", y_min, 0)
        self.x_max = checks.whole_number("x_max", x_max, x_min + 1)
        self.y_max = checks.whole_number("y_max", y_max, y_min + 1)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        require_room((self.y_max, self.x_max), size)
        return Window((self.y_max - self.y_min, self.x_max - self.x_min), self.y_min, self.x_min)


class RandomCropFromBorders(GeometricOp):
    """Cut a random strip from each side, of up to the given share of the image. The size changes."""

    _is_drawn = True
    _kind = Kind.INDEX_MAP
    _one_at_a_time = True

    def __init__(
        self,
        crop_left: float = 0.1,
        crop_right: float = 0.1,
        crop_top: float = 0.1,
        crop_bottom: float = 0.1,
        **keys: Any,
    ) -> None:
        super().__init__(**keys)
        self.crop_left = checks.number("crop_left", crop_left, 0, 1)
        self.crop_right = checks.number("crop_right", crop_right, 0, 1)
        self.crop_top = checks.number("crop_top", crop_top, 0, 1)
        self.crop_bottom = checks.number("crop_bottom", crop_bottom, 0, 1)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        top, height = _trimmed(size[0], self.crop_top, self.crop_bottom, draws)
        left, width = _trimmed(size[1], self.crop_left, self.crop_right, draws)
        return Window((height, width), top, left)


def _trimmed(length: int, first_share: float, last_share: float, draws: Draws) -> tuple[int, int]:
    first, last = draws.random(2)[0].tolist()
    start = pick(first, 0, min(int(first_share * length), length - 1))
    return start, length - start - pick(last, 0, min(int(last_share * length), length - start - 1))


class _Amount:
    """A number, a tuple (low, high) to draw from, or a list to choose from. Whole bounds give whole draws."""

    def __init__(self, name: str, value: Amount, whole: bool | None = None) -> None:
        self._is_choice = isinstance(value, list)
        entries: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
        self._whole = all(isinstance(entry, Integral) for entry in entries) if whole is None else whole
        check = checks.whole_number if self._whole else checks.number
        self._entries: list[float] = [check(name, entry, -math.inf) for entry in entries]
        span = (min(entries), max(entries)) if entries and not isinstance(value, tuple) else value
        self.low, self.high = checks.number_range(name, span)

    def draw(self, draws: Draws) -> float:
        fraction: float = draws.random().item(0)
        if self._is_choice:
            return self._entries[pick(fraction, 0, len(self._entries) - 1)]
        if self._whole:
            return pick(fraction, int(self.low), int(self.high))
        return self.low + fraction * (self.high - self.low)


class CropAndPad(GeometricOp):
    """Crop (negative amounts) or pad (positive ones) each side.

    Args:
        px: pixels, as a number, a range (low, high) for each side, or four entries for top, right,
            bottom and left. Each of the four is a number, a tuple (low, high), or a list to choose from.
        percent: the same in shares of the image's side, so that 0.1 is a tenth. Give this or `px`.
        pad_mode: "constant", "edge", "symmetric", "reflect", "wrap" or an OpenCV code.
        pad_cval: the constant, as a number, a tuple (low, high) or a list to choose from.
        pad_cval_mask: the same for masks. None means 0.
        keep_size: resize the result to the input's size.
    """

    _keyword_only = BOXES_AND_KEYPOINTS

    def __init__(
        self,
        px: Amount | Sequence[Amount] | None = None,
        percent: Amount | Sequence[Amount] | None = None,
        pad_mode: str | int = "constant",
        pad_cval: Amount = 0,
        pad_cval_mask: Amount | None = None,
        keep_size: bool = True,
        interpolation: str | int = "bilinear",
        **keys: Any,
    ) -> None:
        super().__init__(**keys)
        if (px is None) == (percent is None):
            raise ConfigError(f"CropAndPad takes either px or percent, but has px={px!r} and percent={percent!r}.")
        self.px = px
        self.percent = percent
        name = "px" if percent is None else "percent"
        amounts: Any = px if percent is None else percent
        if not isinstance(amounts, list | tuple):
            amounts = [amounts] * 4
        elif len(amounts) == 2:
            amounts = [tuple(amounts)] * 4
        elif len(amounts) != 4:
            raise ConfigError(f"{name} must be a number, (low, high) or (top, right, bottom, left), not {amounts!r}.")
        self._sides = [_Amount(name, amount, percent is None) for amount in amounts]
        if percent is not None and min(self._sides[side].low + self._sides[side + 2].low for side in (0, 1)) <= -1:
            raise ConfigError(f"percent={percent!r} can crop away the whole image. It counts in shares: -0.1 is 10%.")
        self._fills = [_Amount("pad_cval", pad_cval), _Amount("pad_cval_mask", pad_cval_mask or 0)]
        self.keep_size = checks.flag("keep_size", keep_size)
        self._kind = Kind.WARP if keep_size else Kind.INDEX_MAP
        self._sets_form = not keep_size
        self._is_drawn = self._one_at_a_time = any(amount.low != amount.high for amount in self._sides + self._fills)
        self._sample_with(interpolation_code("interpolation", interpolation), border_code("pad_mode", pad_mode))

    def _samplings(self, draws: Draws) -> tuple[Sampling, Sampling]:
        for_image, for_mask = (fill.draw(draws) for fill in self._fills)
        return replace(self._image_sampling, value=for_image), replace(self._mask_sampling, value=for_mask)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        units = size * 2 if self.px is None else (1,) * 4
        top, right, bottom, left = (round(s.draw(draws) * unit) for s, unit in zip(self._sides, units, strict=True))
        window = Window((size[0] + top + bottom, size[1] + left + right), -top, -left)
        if min(size[0] + min(top, 0) + min(bottom, 0), size[1] + min(left, 0) + min(right, 0)) < 1:
            raise ShapeError(
                f"Nothing is left of an image {described(size)} after the amounts {(top, right, bottom, left)} for "
                "top, right, bottom and left. Crop less."
            )
        return Resized(size, window) if self.keep_size else window
