"""Ops that add noise, or the losses of compression and low resolution."""

import cv2
import numpy as np

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe._core.keys import Names
from fepipe._images.levels import converted, level, to_unit
from fepipe.errors import DataError
from fepipe.ops.numpyop._base import Kind
from fepipe.ops.numpyop._imaging import Drawn, PerImageOp, per_sample, rescaled
from fepipe.ops.numpyop._ranges import Range, bounds, varies, whole_bounds
from fepipe.ops.numpyop._sampling import Sampling
from fepipe.ops.numpyop._stack import Column, Stack

_CODECS: dict[int | str, tuple[str, int]] = {
    **dict.fromkeys((0, "jpeg"), (".jpg", cv2.IMWRITE_JPEG_QUALITY)),
    **dict.fromkeys((1, "webp"), (".webp", cv2.IMWRITE_WEBP_QUALITY)),
}


class GaussianNoise(PerImageOp):
    """Add normal noise to each value.

    Args:
        var_limit: the range of the variance, or a number L for (0, L). It and `mean` are in levels of 255.
    """

    _any_layout = True
    _is_drawn = True

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        var_limit: Range = (10.0, 50.0),
        mean: float = 0.0,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.var_limit = bounds("var_limit", var_limit, 0, 0)
        self.mean = checks.number("mean", mean, -255, 255)

    def _draw(self, draws: Draws) -> Drawn:
        return np.sqrt(draws.uniform(*self.var_limit)), draws.generators()

    def _change(self, image: np.ndarray, sigma: float, generator: np.random.Generator) -> np.ndarray:
        unit = level(image.dtype)
        return np.asarray(
            image + (generator.standard_normal(image.shape, np.float32) * (sigma * unit) + self.mean * unit)
        )


class ISONoise(PerImageOp):
    """Add the noise of a camera's sensor: grain in the lightness, and scatter in the hue.

    Args:
        color_shift: the range of the hue's scatter, as a share of the colour circle.
        intensity: the range of a factor on both kinds of noise.
    """

    _is_drawn = True
    _channels = (1, 3)

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        color_shift: Range = (0.01, 0.05),
        intensity: Range = (0.1, 0.5),
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.color_shift = bounds("color_shift", color_shift, 0, 0, 1)
        self.intensity = bounds("intensity", intensity, 0, 0)

    def _draw(self, draws: Draws) -> Drawn:
        return draws.uniform(*self.color_shift), draws.uniform(*self.intensity), draws.generators()

    def _change(self, image: np.ndarray, shift: float, intensity: float, generator: np.random.Generator) -> np.ndarray:
        def grainy(lightness: np.ndarray) -> np.ndarray:
            photons = generator.poisson(np.nan_to_num(lightness.std()) * intensity * 255, lightness.shape)
            return np.asarray(lightness + np.minimum(photons / 255, 1) * (1 - lightness))

        if image.shape[2] == 1:
            return converted(grainy(to_unit(image)), image.dtype)
        hls = cv2.cvtColor(to_unit(image), cv2.COLOR_RGB2HLS)
        hls[..., 1] = grainy(hls[..., 1])
        hls[..., 0] = (hls[..., 0] + generator.normal(0, shift * intensity * 360, image.shape[:2])) % 360
        return converted(cv2.cvtColor(hls, cv2.COLOR_HLS2RGB), image.dtype)


class MultiplicativeNoise(PerImageOp):
    """Multiply by a number, or by a random factor from a range (low, high).

    Args:
        per_channel: use another factor for each channel.
        elementwise: use another factor for each pixel.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        multiplier: Range = (0.9, 1.1),
        per_channel: bool = False,
        elementwise: bool = False,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.multiplier = bounds("multiplier", multiplier, None, 0)
        self.per_channel = checks.flag("per_channel", per_channel)
        self.elementwise = checks.flag("elementwise", elementwise)
        self._any_layout = per_channel == elementwise
        self._kind = Kind.OPAQUE if elementwise else Kind.POINTWISE
        self._is_drawn = varies(self.multiplier)

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        if self.elementwise:
            return super()._apply_to(stack, draws)
        factors = draws.uniform(*self.multiplier, stack.channels if self.per_channel else 1)
        return rescaled(stack, per_sample(factors))

    def _draw(self, draws: Draws) -> Drawn:
        return (draws.generators(),)

    def _change(self, image: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        low, high = self.multiplier
        shape = image.shape if self.per_channel else (*image.shape[:2], 1)
        return np.asarray(image * (generator.random(shape, np.float32) * (high - low) + low))


class ImageCompression(PerImageOp):
    """Encode and decode the image, in 8 bits, at a random quality from `quality_lower` to `quality_upper`.

    Args:
        compression_type: "jpeg" or 0, "webp" or 1.
    """

    _channels = (1, 3)

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        quality_lower: int = 99,
        quality_upper: int = 100,
        compression_type: int | str = 0,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.quality = whole_bounds("(quality_lower, quality_upper)", (quality_lower, quality_upper), None, 0, 100)
        self.compression_type = checks.one_of("compression_type", compression_type, _CODECS)
        self._is_drawn = varies(self.quality)

    def _draw(self, draws: Draws) -> Drawn:
        return (draws.integers(*self.quality),)

    def _change(self, image: np.ndarray, quality: int) -> np.ndarray:
        suffix, setting = _CODECS[self.compression_type]
        is_grey = image.shape[2] == 1
        pixels = converted(image, np.uint8)
        pixels = pixels if is_grey else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
        done, encoded = cv2.imencode(suffix, pixels, (setting, max(quality, 1)))
        if not done:
            raise DataError(f"An image of shape {image.shape} is too large for a {suffix} file. Resize it first.")
        return converted(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE if is_grey else cv2.IMREAD_COLOR_RGB), image.dtype)


class Downscale(PerImageOp):
    """Shrink the image by a random factor from `scale_min` to `scale_max`, and enlarge it again.

    Args:
        interpolation: 0 nearest, 1 linear, 2 cubic, 3 area or 4 Lanczos.
    """

    _dtypes = ()
    _clips = False

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        scale_min: float = 0.25,
        scale_max: float = 0.25,
        interpolation: int = 0,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.scale = checks.number_range("(scale_min, scale_max)", (scale_min, scale_max), 1e-4, 1)
        self._sampling = Sampling(interpolation)
        self._is_drawn = varies(self.scale)

    def _draw(self, draws: Draws) -> Drawn:
        return (draws.uniform(*self.scale),)

    def _change(self, image: np.ndarray, scale: float) -> np.ndarray:
        height, width = image.shape[:2]
        small = self._sampling.resize(image, (max(round(height * scale), 1), max(round(width * scale), 1)))
        return self._sampling.resize(small, (height, width))
