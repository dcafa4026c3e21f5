"""Rotation and other affine warps."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe._core.keys import Names
from fepipe._images.levels import FillValue
from fepipe.errors import ConfigError
from fepipe.ops.numpyop._base import Kind
from fepipe.ops.numpyop._batched import UnivariateOp
from fepipe.ops.numpyop._geometric import GeometricOp
from fepipe.ops.numpyop._maps import CoordinateMap, Size, Warp, about_centre, image_size, matrices_of, rotations
from fepipe.ops.numpyop._ranges import Range, narrowed, positive_range, varies
from fepipe.ops.numpyop._sampling import CONSTANT, LINEAR, Sampling, border_code, interpolation_code
from fepipe.ops.numpyop._stack import Column, Stack

PerAxis = Range | Mapping[str, Range] | None
_STEEPEST_SHEAR = 89


class Rotate(GeometricOp):
    """Turn anticlockwise about the centre, by a random angle within ±`limit` degrees. The size is kept."""

    def __init__(
        self,
        limit: Range = 90,
        interpolation: int = 1,
        border_mode: int = 4,
        value: FillValue = None,
        mask_value: FillValue = None,
        **keys: Any,
    ) -> None:
        super().__init__(**keys)
        self.limit = checks.number_range("limit", limit)
        self._is_drawn = varies(self.limit)
        self._sample_with(interpolation, border_mode, value, mask_value)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        return Warp(size, about_centre(rotations(draws.uniform(*self.limit)), size))


class ShiftScaleRotate(GeometricOp):
    """Turn and zoom about the centre, then shift. The size is kept. Each limit L is ±L, or a pair (low, high).

    Args:
        shift_limit: as a share of the image's side.
        scale_limit: the zoom is 1 plus a random value within it.
        rotate_limit: in degrees, anticlockwise.
    """

    def __init__(
        self,
        shift_limit: Range = 0.0625,
        scale_limit: Range = 0.1,
        rotate_limit: Range = 45,
        interpolation: int = 1,
        border_mode: int = 4,
        value: FillValue = 0,
        mask_value: FillValue = 0,
        **keys: Any,
    ) -> None:
        super().__init__(**keys)
        self.shift_limit = checks.number_range("shift_limit", shift_limit)
        self.scale_limit = scale_limit
        self._zooms = positive_range("scale_limit", scale_limit, 1)
        self.rotate_limit = checks.number_range("rotate_limit", rotate_limit)
        self._is_drawn = varies(self.shift_limit, self._zooms, self.rotate_limit)
        self._sample_with(interpolation, border_mode, value, mask_value)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        down, across = (draws.uniform(*self.shift_limit) * side for side in size)
        zoom = draws.uniform(*self._zooms)
        turns = rotations(draws.uniform(*self.rotate_limit))
        return Warp(size, about_centre(matrices_of(xx=zoom, yy=zoom, x=across, y=down) @ turns, size))


class Affine(GeometricOp):
    """Scale, shear and turn about the centre, then shift.

    Each of the first four arguments is a fixed number or a range (low, high). All but `rotate` get a random value for
    each axis, and also take a dict such as {"x": (0.8, 1.2), "y": 1}. With none of the four, a mild mix is used.

    Args:
        rotate: in degrees, anticlockwise.
        scale: a factor, where 1 keeps the size.
        shear: in degrees.
        translate: in pixels if given as ints, and as a share of the image's side if as floats.
        border_handling: "constant", "edge", "symmetric", "reflect", "wrap" or an OpenCV code.
        fill_value_mask: the constant for masks. None means 0.
        interpolation: "nearest_neighbor", "bilinear", "bicubic" or an OpenCV code.
        fit_output: make the output just large enough for the whole image. Shifts then have no effect.
        keep_ratio: scale both axes by the same factor.
        rotate_method: a new box encloses the old one ("largest_box"), or the ellipse inside it ("ellipse").
    """

    def __init__(
        self,
        rotate: Range | None = None,
        scale: PerAxis = None,
        shear: PerAxis = None,
        translate: PerAxis = None,
        border_handling: str | int = "constant",
        fill_value: FillValue = 0,
        fill_value_mask: FillValue = None,
        interpolation: str | int = "bilinear",
        mask_interpolation: str | int = "nearest_neighbor",
        fit_output: bool = False,
        keep_ratio: bool = False,
        rotate_method: str = "largest_box",
        **keys: Any,
    ) -> None:
        super().__init__(**keys)
        if all(value is None for value in (rotate, scale, shear, translate)):
            rotate, scale, shear, translate = (-15, 15), (0.9, 1.1), (-10, 10), (-0.1, 0.1)
        self.rotate = checks.number_range("rotate", _as_range(rotate, 0))
        self.scale = [positive_range("scale", axis) for axis in _per_axis("scale", scale, 1)]
        self.shear = [
            checks.number_range("shear", axis, -_STEEPEST_SHEAR, _STEEPEST_SHEAR)
            for axis in _per_axis("shear", shear, 0)
        ]
        shifts = _per_axis("translate", translate, 0)
        self.translate = [checks.number_range("translate", axis) for axis in shifts]
        self._in_pixels = [all(isinstance(bound, Integral) for bound in axis) for axis in shifts]
        self._is_drawn = varies(self.rotate, *self.scale, *self.shear, *self.translate)
        self.fit_output = self._one_at_a_time = checks.flag("fit_output", fit_output)
        self.keep_ratio = checks.flag("keep_ratio", keep_ratio)
        if keep_ratio and self.scale[0] != self.scale[1]:
            raise ConfigError(f"keep_ratio needs one scale for both axes, but scale is {scale!r}.")
        self._boxes_as_ellipses = checks.one_of("rotate_method", rotate_method, ("largest_box", "ellipse")) == "ellipse"
        border = border_code("border_handling", border_handling)
        self._image_sampling = Sampling(interpolation_code("interpolation", interpolation), border, fill_value)
        self._mask_sampling = Sampling(
            interpolation_code("mask_interpolation", mask_interpolation), border, fill_value_mask
        )

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        wider, taller = (draws.uniform(*axis) for axis in self.scale)
        lean, slope = (np.tan(np.radians(draws.uniform(*axis))) for axis in self.shear)
        across, down = (
            draws.integers(int(low), int(high)) if in_pixels else draws.uniform(low, high) * side
            for (low, high), in_pixels, side in zip(self.translate, self._in_pixels, size[::-1], strict=True)
        )
        linear = (
            rotations(draws.uniform(*self.rotate))
            @ matrices_of(xy=lean)
            @ matrices_of(yx=slope)
            @ matrices_of(xx=wider, yy=wider if self.keep_ratio else taller)
        )
        if not self.fit_output:
            return Warp(size, about_centre(matrices_of(x=across, y=down) @ linear, size))
        extent = np.abs(linear[0, :2, :2]) @ size[::-1]
        width, height = (max(int(np.ceil(round(side, 6))), 1) for side in extent)
        recentring = matrices_of(x=(width - size[1]) / 2, y=(height - size[0]) / 2)
        return Warp((height, width), recentring @ about_centre(linear, size))


def _as_range(value: Range | None, neutral: int) -> Sequence[float]:
    if value is None:
        return neutral, neutral
    return value if isinstance(value, list | tuple) else (value, value)


def _per_axis(name: str, value: PerAxis, neutral: int) -> list[Sequence[float]]:
    """Return a range for x and one for y."""
    if not isinstance(value, Mapping):
        return [_as_range(value, neutral)] * 2
    for axis in value:
        checks.one_of(f"Each key of {name}", axis, ("x", "y"))
    return [_as_range(value.get(axis), neutral) for axis in "xy"]


class AlongOneAxis(UnivariateOp):
    """A warp by one drawn amount. The size is kept, and what comes into view is black."""

    _sets_form = False
    _kind = Kind.WARP
    _sampling = Sampling(LINEAR, CONSTANT)
    # The attribute that holds the amount's range.
    _limit_name: str

    def set_rua_level(self, magnitude_coef: float) -> None:
        """Narrow the range about its middle, to this share of its width."""
        setattr(self, self._limit_name, narrowed(getattr(self, self._limit_name), magnitude_coef))

    def _channels_last_inputs(self) -> Sequence[str]:
        return self.inputs

    def _matrices(self, amounts: np.ndarray, height: int, width: int) -> np.ndarray:
        raise NotImplementedError

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        size = image_size(" or ".join(self.inputs), stack.shape)
        matrices = self._matrices(draws.uniform(*getattr(self, self._limit_name)), *size)
        return Warp(size, about_centre(matrices, size)).move(stack, self._sampling)


class _Shear(AlongOneAxis):
    _limit_name = "shear_coef"

    def __init__(
        self, inputs: Names, outputs: Names, mode: Names = None, ds_id: Names = None, shear_coef: Range = 0.3
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.shear_coef = checks.number_range("shear_coef", shear_coef)
        self._is_drawn = varies(self.shear_coef)


class ShearX(_Shear):
    """Slide rows sideways at random, by up to ±`shear_coef` pixels a row, and squeeze the result into the frame."""

    def _matrices(self, amounts: np.ndarray, height: int, width: int) -> np.ndarray:
        squeeze = width / (width + np.abs(amounts) * height)
        return matrices_of(xx=squeeze, xy=-amounts * squeeze)


class ShearY(_Shear):
    """Slide columns up or down at random, by up to ±`shear_coef` pixels a column, and squeeze them into the frame."""

    def _matrices(self, amounts: np.ndarray, height: int, width: int) -> np.ndarray:
        squeeze = height / (height + np.abs(amounts) * width)
        return matrices_of(yy=squeeze, yx=-amounts * squeeze)


class _Translate(AlongOneAxis):
    _limit_name = "shift_limit"

    def __init__(
        self, inputs: Names, outputs: Names, mode: Names = None, ds_id: Names = None, shift_limit: Range = 0.2
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.shift_limit = checks.number_range("shift_limit", shift_limit)
        self._is_drawn = varies(self.shift_limit)


class TranslateX(_Translate):
    """Shift at random by up to ±`shift_limit` times the width. A positive shift moves the picture left."""

    def _matrices(self, amounts: np.ndarray, height: int, width: int) -> np.ndarray:
        return matrices_of(x=-amounts * width)


class TranslateY(_Translate):
    """Shift at random by up to ±`shift_limit` times the height. A positive shift moves the picture up."""

    def _matrices(self, amounts: np.ndarray, height: int, width: int) -> np.ndarray:
        return matrices_of(y=-amounts * height)
