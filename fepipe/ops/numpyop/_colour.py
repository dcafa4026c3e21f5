"""Ops that change colours."""

import cv2
import numpy as np

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe._core.keys import Names
from fepipe._images.levels import converted, full_scale, level, luminance, mean_brightness, to_unit
from fepipe.ops.numpyop._base import Kind
from fepipe.ops.numpyop._imaging import Drawn, Enhancement, ImageOp, PerImageOp, per_sample, rescaled
from fepipe.ops.numpyop._ranges import Range, varies
from fepipe.ops.numpyop._stack import Column, Stack

_SEPIA = np.array([[0.393, 0.769, 0.189], [0.349, 0.686, 0.168], [0.272, 0.534, 0.131]], np.float32)


class ToGray(PerImageOp):
    """Replace each channel of an RGB image by the luminance. A grey image is left alone."""

    _channels = (1, 3)
    _clips = False

    def _change(self, image: np.ndarray) -> np.ndarray:
        return _greyed(image)


class ToSepia(PerImageOp):
    """Give an RGB image the brown tones of an old photograph."""

    _channels = (3,)

    def _change(self, image: np.ndarray) -> np.ndarray:
        return np.asarray(cv2.transform(image, _SEPIA))


class Color(Enhancement, PerImageOp):
    """Scale the saturation by a random factor within 1 ± `limit`. A grey image is left alone."""

    _channels = (1, 3)

    def _change(self, image: np.ndarray, factor: float) -> np.ndarray:
        return _blend(image, _greyed(image), factor)


class ColorJitter(PerImageOp):
    """Change the brightness, contrast, saturation and hue, in a random order.

    Args:
        brightness: the range of the factor, or a number L for (1 - L, 1 + L). So are the next two.
        hue: the range of the turn, as a share of the colour circle up to ±0.5, or a number L for ±L.
    """

    _is_drawn = True
    _channels = (1, 3)

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        brightness: Range = 0.2,
        contrast: Range = 0.2,
        saturation: Range = 0.2,
        hue: Range = 0.2,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.brightness = checks.number_range("brightness", brightness, 0, around=1)
        self.contrast = checks.number_range("contrast", contrast, 0, around=1)
        self.saturation = checks.number_range("saturation", saturation, 0, around=1)
        self.hue = checks.number_range("hue", checks.number_range("hue", hue), -0.5, 0.5)

    def _draw(self, draws: Draws) -> Drawn:
        low, high = np.transpose([self.brightness, self.contrast, self.saturation, self.hue])
        return draws.uniform(low, high, 4), draws.permutation(4)

    def _change(self, image: np.ndarray, amounts: list[float], order: list[int]) -> np.ndarray:
        for number in order:
            amount = amounts[number]
            if number < 2:
                shift = (1 - amount) * mean_brightness(image) if number else 0
                image = cv2.addWeighted(image, amount, image, 0, shift).reshape(image.shape)
            elif number == 2:
                image = _blend(image, _greyed(image), amount)
            elif amount:
                image = _shifted_in_hsv(image, amount * 360)
            image = image.clip(0, 1) if image.dtype.kind == "f" else image
        return image


class HueSaturationValue(PerImageOp):
    """Shift the hue, saturation and value, each by a random amount within ± its limit. Grey pixels stay grey.

    The hue is in OpenCV's steps of 2 degrees, and the other two are in levels of 255.
    """

    _channels = (1, 3)

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        hue_shift_limit: Range = 20,
        sat_shift_limit: Range = 30,
        val_shift_limit: Range = 20,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.hue_shift_limit = checks.number_range("hue_shift_limit", hue_shift_limit, -180, 180)
        self.sat_shift_limit = checks.number_range("sat_shift_limit", sat_shift_limit, -255, 255)
        self.val_shift_limit = checks.number_range("val_shift_limit", val_shift_limit, -255, 255)
        self._is_drawn = varies(self.hue_shift_limit, self.sat_shift_limit, self.val_shift_limit)

    def _draw(self, draws: Draws) -> Drawn:
        return [draws.uniform(*limit) for limit in (self.hue_shift_limit, self.sat_shift_limit, self.val_shift_limit)]

    def _change(self, image: np.ndarray, hue: float, saturation: float, value: float) -> np.ndarray:
        unit = level(image.dtype) / full_scale(image.dtype)
        return _shifted_in_hsv(image, hue * 2, saturation * unit, value * unit)


class RGBShift(ImageOp):
    """Add to each channel a random amount within ± its limit, in levels of 255."""

    _kind = Kind.POINTWISE
    _channels = (3,)

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        r_shift_limit: Range = 20,
        g_shift_limit: Range = 20,
        b_shift_limit: Range = 20,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        limits = {"r_shift_limit": r_shift_limit, "g_shift_limit": g_shift_limit, "b_shift_limit": b_shift_limit}
        self.limits = [checks.number_range(name, limit, -255, 255) for name, limit in limits.items()]
        self._is_drawn = varies(*self.limits)

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        low, high = np.transpose(self.limits) * level(stack.dtype)
        return rescaled(stack, shift=per_sample(draws.uniform(low, high, 3)))


class ChannelShuffle(ImageOp):
    """Put the channels in a random order."""

    _is_drawn = True
    _dtypes = ()
    _clips = False
    _fewest_channels = 2

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        result = np.empty((len(stack), *stack.shape), stack.dtype)
        for out, image, order in zip(result, stack, draws.permutation(stack.shape[2]).tolist(), strict=True):
            for channel, source in enumerate(order):
                out[..., channel] = image[..., source]
        return result


def _blend(image: np.ndarray, plain: np.ndarray, factor: float) -> np.ndarray:
    """Move from `plain`, at a factor of 0, to the image at 1, and on beyond it."""
    return np.asarray(cv2.addWeighted(image, factor, plain, 1 - factor, 0)).reshape(image.shape)


def _greyed(image: np.ndarray) -> np.ndarray:
    return image if image.shape[2] == 1 else cv2.merge([luminance(image)] * 3)


def _shifted_in_hsv(image: np.ndarray, degrees: float, saturation: float = 0, value: float = 0) -> np.ndarray:
    if image.shape[2] == 1:
        return converted(to_unit(image) + value, image.dtype) if value else image
    # In floats, since 8-bit HSV alters colours even where nothing is shifted.
    hues, saturations, values = cv2.split(cv2.cvtColor(to_unit(image), cv2.COLOR_RGB2HSV))
    hues += degrees % 360
    hues -= (hues >= 360) * np.float32(360)
    if saturation:
        saturations = (saturations + (saturations > 0) * np.float32(saturation)).clip(0, 1)
    if value:
        values = (values + value).clip(0, 1)
    return converted(cv2.cvtColor(cv2.merge([hues, saturations, values]), cv2.COLOR_HSV2RGB), image.dtype)
