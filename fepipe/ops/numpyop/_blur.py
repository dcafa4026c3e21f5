"""Ops that blur or sharpen."""

from collections.abc import Callable

import cv2
import numpy as np

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe._core.keys import Names
from fepipe.errors import ConfigError
from fepipe.ops.numpyop._imaging import Drawn, Enhancement, PerImageOp
from fepipe.ops.numpyop._ranges import Range, WholeRange, bounds, varies, whole_bounds
from fepipe.ops.numpyop._sampling import Sampling

_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


class _Averaging(PerImageOp):
    _dtypes = ()
    _clips = False


class _Sized(_Averaging):
    """A blur whose kernel has an odd size, drawn from `blur_limit`."""

    def __init__(
        self, inputs: Names, outputs: Names, mode: Names = None, ds_id: Names = None, blur_limit: WholeRange = 7
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        low, high = self.blur_limit = whole_bounds("blur_limit", blur_limit, 3, 1)
        if low | 1 > high or (high < 3 and not isinstance(blur_limit, list | tuple)):
            raise ConfigError(
                f"blur_limit must allow an odd size, and as one number be at least 3, but is {blur_limit!r}."
            )
        self._is_drawn |= low // 2 < (high - 1) // 2

    def _draw(self, draws: Draws) -> Drawn:
        return (2 * draws.integers(self.blur_limit[0] // 2, (self.blur_limit[1] - 1) // 2) + 1,)


class Blur(_Sized):
    """Average over a square of a random odd size. `blur_limit` is its range, or a number L for (3, L).

    Args:
        advanced: weigh the square by a generalised Gaussian. The arguments after it are the ranges of its two widths,
            its angle in degrees, its exponent (1 is a plain Gaussian) and a random factor for each weight.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        blur_limit: WholeRange = 7,
        advanced: bool = False,
        sigmaX_limit: Range = (0.2, 1.0),
        sigmaY_limit: Range = (0.2, 1.0),
        rotate_limit: Range = 90,
        beta_limit: Range = (0.5, 8.0),
        noise_limit: Range = (0.9, 1.1),
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, blur_limit)
        self.advanced = checks.flag("advanced", advanced)
        self.sigmaX_limit = bounds("sigmaX_limit", sigmaX_limit, 0, 0)
        self.sigmaY_limit = bounds("sigmaY_limit", sigmaY_limit, 0, 0)
        self.rotate_limit = checks.number_range("rotate_limit", rotate_limit)
        self.beta_limit = bounds("beta_limit", beta_limit, None, 0.01)
        self.noise_limit = bounds("noise_limit", noise_limit, 0, 0)
        checks.number("The high end of noise_limit", self.noise_limit[1], 0.01)
        self._is_drawn |= self.advanced

    def _draw(self, draws: Draws) -> Drawn:
        sizes = super()._draw(draws)
        return (*sizes, draws.generators()) if self.advanced else sizes

    def _change(self, image: np.ndarray, size: int, generator: np.random.Generator | None = None) -> np.ndarray:
        if generator is None:
            return _filtered(image, lambda part: cv2.blur(part, (size, size)))
        widths = [max(generator.uniform(*limit), 1e-3) for limit in (self.sigmaX_limit, self.sigmaY_limit)]
        along, across = _turned_grid(size, generator.uniform(*self.rotate_limit))
        low, high = self.beta_limit
        if low < 1 < high:  # Pointed and flat-topped kernels are to be equally likely.
            low, high = (low, 1) if generator.random() < 0.5 else (1, high)
        with np.errstate(over="ignore"):
            weights = np.exp(
                -0.5 * ((along / widths[0]) ** 2 + (across / widths[1]) ** 2) ** generator.uniform(low, high)
            )
        return _averaged(image, weights * generator.uniform(*self.noise_limit, weights.shape))


class GaussianBlur(_Sized):
    """Blur with a Gaussian.

    Args:
        blur_limit: the range of the kernel's odd size, or a number L for (3, L). With 0 it follows from sigma.
        sigma_limit: the range of sigma, or a number L for (0, L). With 0 it follows from the size.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        blur_limit: WholeRange = 3,
        sigma_limit: Range = 0.0,
    ) -> None:
        low, high = whole_bounds("blur_limit", blur_limit, 3, 0)
        super().__init__(inputs, outputs, mode, ds_id, blur_limit if low else (1, max(high, 1)))
        self.sigma_limit = bounds("sigma_limit", sigma_limit, 0, 0)
        self._sized_by_sigma = not high
        self._is_drawn |= varies(self.sigma_limit)
        if not (high or self.sigma_limit[1]):
            raise ConfigError("blur_limit and sigma_limit cannot both be 0, since each follows from the other.")

    def _draw(self, draws: Draws) -> Drawn:
        return *super()._draw(draws), draws.uniform(*self.sigma_limit)

    def _change(self, image: np.ndarray, size: int, sigma: float) -> np.ndarray:
        size = 2 * int(np.ceil(3 * sigma)) + 1 if self._sized_by_sigma else size
        return _filtered(image, lambda part: cv2.GaussianBlur(part, (size, size), sigma))


class MedianBlur(_Sized):
    """Take the median over a square of a random odd size. `blur_limit` is its range, or a number L for (3, L)."""

    def __init__(
        self, inputs: Names, outputs: Names, mode: Names = None, ds_id: Names = None, blur_limit: WholeRange = 5
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, blur_limit)

    def _change(self, image: np.ndarray, size: int) -> np.ndarray:
        if image.dtype == np.uint8 or (size <= 5 and image.dtype in (np.uint16, np.int16, np.float32)):
            parts = [image] if image.shape[2] in (1, 3, 4) else np.dsplit(image, image.shape[2])
            return np.dstack([cv2.medianBlur(np.ascontiguousarray(part), size) for part in parts])
        padded = np.pad(image, [(size // 2,) * 2] * 2 + [(0, 0)], "edge")
        windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (0, 1))
        return np.stack([np.sort(row.reshape(*row.shape[:2], -1))[..., size * size // 2].copy() for row in windows])


class MotionBlur(_Sized):
    """Average along a line at a random angle. `blur_limit` is the range of its odd length, or L for (3, L).

    The line is centred, so the image stays in step with its masks and boxes.
    """

    _is_drawn = True

    def _draw(self, draws: Draws) -> Drawn:
        return *super()._draw(draws), draws.uniform(0, 180)

    def _change(self, image: np.ndarray, size: int, degrees: float) -> np.ndarray:
        along, across = np.abs(_turned_grid(size, degrees))
        return _averaged(image, (1 - across).clip(0, 1) * (size // 2 + 1 - along).clip(0, 1))


class Defocus(_Averaging):
    """Average over a disc, as a lens does that is out of focus.

    Args:
        radius: the range of the disc's radius, or a number L for (1, L).
        alias_blur: the range of the sigma that softens the disc's rim, or a number L for (0, L).
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        radius: WholeRange = (3, 10),
        alias_blur: Range = (0.1, 0.5),
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.radius = whole_bounds("radius", radius, 1, 1)
        self.alias_blur = bounds("alias_blur", alias_blur, 0, 0)
        self._is_drawn = varies(self.radius, self.alias_blur)

    def _draw(self, draws: Draws) -> Drawn:
        return draws.integers(*self.radius), draws.uniform(*self.alias_blur)

    def _change(self, image: np.ndarray, radius: int, sigma: float) -> np.ndarray:
        rim = int(np.ceil(2 * sigma))
        x, y = _turned_grid(2 * (radius + rim) + 1, 0)
        disc = (x**2 + y**2 <= radius**2).astype(np.float32)
        return _averaged(image, cv2.GaussianBlur(disc, (2 * rim + 1,) * 2, sigma, borderType=cv2.BORDER_CONSTANT))


class ZoomBlur(_Averaging):
    """Average ever larger copies of the image, as when a lens zooms during the exposure.

    Args:
        max_factor: the range of the largest zoom, or a number L for (1, L).
        step_factor: the step from one zoom to the next, or its range.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        max_factor: Range = (1, 1.31),
        step_factor: Range = (0.01, 0.03),
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.max_factor = bounds("max_factor", max_factor, 1, 1)
        self.step_factor = bounds("step_factor", step_factor, None, 1e-4)
        self._is_drawn = varies(self.max_factor, self.step_factor)

    def _draw(self, draws: Draws) -> Drawn:
        return draws.uniform(*self.max_factor), draws.uniform(*self.step_factor)

    def _change(self, image: np.ndarray, largest: float, step: float) -> np.ndarray:
        height, width = image.shape[:2]
        total: np.ndarray = image.astype(np.result_type(image.dtype, np.float32))
        zooms = np.arange(1 + step, largest + 1e-9, step)
        for zoom in zooms:
            matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), 0, zoom)
            total += Sampling().warp(image, matrix, (height, width))
        return np.asarray(total / (len(zooms) + 1))


class Sharpness(Enhancement, PerImageOp):
    """Scale the fine detail by a random factor within 1 ± `limit`. The outermost pixels are left alone."""

    def _change(self, image: np.ndarray, factor: float) -> np.ndarray:
        weights = _SMOOTHING * (1 - factor)
        weights[1, 1] += factor
        result = _averaged(image, weights)
        result[[0, -1]] = image[[0, -1]]
        result[:, [0, -1]] = image[:, [0, -1]]
        return result


def _turned_grid(size: int, degrees: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's offset from the centre of a square, along a direction and across it."""
    x = np.arange(size) - size // 2
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return x * cos + x[:, None] * sin, x[:, None] * cos - x * sin


def _filtered(image: np.ndarray, kernel: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Run an OpenCV filter, whatever the image's dtype and number of channels."""
    return Sampling().run(lambda part, _: kernel(part), image)


def _averaged(image: np.ndarray, weights: np.ndarray) -> np.ndarray:
    kernel = weights / weights.sum()
    return _filtered(image, lambda part: cv2.filter2D(part, -1, kernel))
