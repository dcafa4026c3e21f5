"""Ops that choose a tone curve from the image's own values."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe._core.keys import Names
from fepipe._images.levels import converted, full_scale, mean_brightness, to_dtype, to_unit
from fepipe.errors import ConfigError, ShapeError
from fepipe.ops.numpyop._imaging import Drawn, Enhancement, ImageOp, PerImageOp, mapped, per_sample, rescaled
from fepipe.ops.numpyop._ranges import Range, bounds, varies
from fepipe.ops.numpyop._stack import Column, Stack
from fepipe.ops.numpyop._steps import Linear, as_pixels


class Contrast(Enhancement):
    """Scale each value's distance from the mean luminance by a random factor within 1 ± `limit`."""

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        (factor,) = self._draw(draws)
        means = [mean_brightness(image) for image in as_pixels(stack.array())]
        return rescaled(stack, per_sample(factor), per_sample((1 - factor) * means))


class AutoContrast(ImageOp):
    """Stretch each channel so that its darkest value is black and its lightest white. A flat one is left alone."""

    def set_rua_level(self, magnitude_coef: float) -> None:
        """Do nothing: this op has no strength."""

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        pixels = as_pixels(stack.array())
        white = full_scale(stack.dtype)
        low, high = (extreme(extreme(pixels, 1), 1).astype(np.float64) for extreme in (np.min, np.max))
        scale = white / np.where(high > low, high - low, white)
        return mapped(stack, Linear(per_sample(low * (high > low)), per_sample(scale), low=0, high=white))


class Equalize(PerImageOp):
    """Spread the values so that their histogram is flat.

    Args:
        eq_mode: "cv" or "pil", to give the 8-bit result of OpenCV or of Pillow.
        by_channels: treat each channel by itself. False changes the luminance of an RGB image alone.
        mask: an array of the image's size, or a function from the image to one. Only pixels where it is not 0 are
            counted, and all are changed.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        eq_mode: str = "cv",
        by_channels: bool = True,
        mask: np.ndarray | Callable[[np.ndarray], np.ndarray] | None = None,
        mask_params: Sequence[str] = (),
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        if mask_params:
            raise ConfigError("mask_params is not supported. Bind further arguments to mask with functools.partial.")
        if not (mask is None or callable(mask) or np.ndim(mask) in (2, 3)):
            raise ConfigError(f"mask must be an (H, W) or (H, W, C) array, or a function, but is {mask!r}.")
        self.eq_mode = checks.one_of("eq_mode", eq_mode, ("cv", "pil"))
        self.by_channels = checks.flag("by_channels", by_channels)
        self.mask = mask
        self._channels = () if by_channels else (1, 3)
        self._pure = not callable(mask)

    def set_rua_level(self, magnitude_coef: float) -> None:
        """Do nothing: this op has no strength."""

    def _change(self, image: np.ndarray) -> np.ndarray:
        by_luminance = image.shape[2] == 3 and not self.by_channels
        counted = self._counted(image, 1 if by_luminance else image.shape[2])
        whole = converted(image, np.uint16) if image.dtype.kind == "f" else image
        result = cv2.cvtColor(whole, cv2.COLOR_RGB2YCrCb) if by_luminance else whole.copy()
        for channel, mask in enumerate(counted):
            values = result[..., channel]
            result[..., channel] = self._curve(values.ravel() if mask is None else values[mask]).take(values)
        return converted(cv2.cvtColor(result, cv2.COLOR_YCrCb2RGB) if by_luminance else result, image.dtype)

    def _counted(self, image: np.ndarray, channels: int) -> Sequence[np.ndarray | None]:
        if self.mask is None:
            return [None] * channels
        mask = np.atleast_3d(self.mask(image.copy()) if callable(self.mask) else self.mask) != 0
        if mask.shape[:2] != image.shape[:2] or mask.shape[2:] not in ((1,), (channels,)):
            raise ShapeError(f"Equalize's mask must be {(*image.shape[:2], channels)}, but is {mask.shape}.")
        return [mask[..., channel % mask.shape[2]] for channel in range(channels)]

    def _curve(self, values: np.ndarray) -> np.ndarray:
        white = np.iinfo(values.dtype).max
        counts = np.bincount(values, minlength=white + 1)
        used = counts[counts > 0]
        running = counts.cumsum()
        if len(used) > 1 and (self.eq_mode == "cv" or white > 255):
            curve = (running - used[0]).astype(np.float32) * (np.float32(white) / np.float32(len(values) - used[0]))
            return to_dtype(curve, values.dtype)
        if step := used[:-1].sum() // white:
            return np.asarray(np.minimum((running - counts + step // 2) // step, white).astype(values.dtype))
        return np.arange(white + 1, dtype=values.dtype)


class CLAHE(PerImageOp):
    """Equalise the lightness tile by tile, with a limit on the gain in contrast.

    Args:
        clip_limit: the range of the limit, or a number L for (1, L). Outside training, its middle is used.
        tile_grid_size: the number of tiles (across, down).
    """

    _channels = (1, 3)
    # It is often preprocessing, and a model that has only seen equalised images needs them.
    _sets_form = True

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        clip_limit: Range = 4.0,
        tile_grid_size: tuple[int, int] = (8, 8),
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.clip_limit = bounds("clip_limit", clip_limit, 1, 0)
        self._is_drawn = varies(self.clip_limit)
        checks.pair("tile_grid_size", tile_grid_size, "(across, down)")
        self.tile_grid_size = tuple(checks.whole_number("tile_grid_size", count) for count in tile_grid_size)

    def _draw(self, draws: Draws) -> Drawn:
        return (draws.uniform(*self.clip_limit),)

    def _change(self, image: np.ndarray, limit: float) -> np.ndarray:
        equalise = cv2.createCLAHE(limit, self.tile_grid_size).apply
        is_grey = image.shape[2] == 1
        if is_grey and image.dtype.kind == "u":
            return np.asarray(equalise(image))
        coarse = converted(image, np.uint8)
        coarse = coarse if is_grey else cv2.cvtColor(coarse, cv2.COLOR_RGB2Lab)
        lightness = equalise(coarse[..., 0])
        if image.dtype == np.uint8:
            coarse[..., 0] = lightness
            return np.asarray(cv2.cvtColor(coarse, cv2.COLOR_Lab2RGB))
        # The change is found in 8 bits and added to the exact values, which keeps their fine detail.
        change = to_unit(lightness) - to_unit(coarse[..., 0])
        if is_grey:
            return np.asarray(image[..., 0] + change)
        lab = cv2.cvtColor(to_unit(image), cv2.COLOR_RGB2Lab)
        lab[..., 0] += change * 100
        return converted(cv2.cvtColor(lab, cv2.COLOR_Lab2RGB), image.dtype)
