"""Ops that show a scene under other conditions: in other weather, or with the look of reference images."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, Any

import cv2
import numpy as np

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe._images.levels import full_scale, to_unit
from fepipe.errors import ConfigError, DataError
from fepipe.ops.numpyop._imaging import Drawn, PerImageOp
from fepipe.ops.numpyop._ranges import bounds


def _numbers(count: int, most: int, name: str, value: Any) -> tuple[float, ...]:
    if np.shape(value) != (count,) or (count == 4 and (value[0] > value[2] or value[1] > value[3])):
        raise ConfigError(f"{name} must be {'(r, g, b)' if count == 3 else '(x0, y0, x1, y1)'}, but is {value!r}.")
    return tuple(checks.number(f"Each of {name}", number, 0, most) for number in value)


# Each kind of argument carries its check.
Share = Annotated[float, partial(checks.number, minimum=0, maximum=1)]
Shares = Annotated[Any, partial(bounds, low=0, minimum=0, maximum=1)]
Count = Annotated[int, partial(checks.whole_number, minimum=0)]
Size = Annotated[int, checks.whole_number]
Slant = Annotated[int, partial(checks.whole_number, minimum=-20, maximum=20)]
Colour = Annotated[tuple[float, ...], partial(_numbers, 3, 255)]
Region = Annotated[tuple[float, ...], partial(_numbers, 4, 1)]
# For each type of rain, the pixels to a drop, and its length if the type sets that.
_RAINS = {None: (600, None), "drizzle": (770, 10), "heavy": (300, 30), "torrential": (150, 60)}


@dataclass(eq=False, repr=False)
class _Repainting(PerImageOp):
    """Its fields are its arguments. `_paint` changes a float32 copy of the image, in 0..1."""

    inputs: Any
    outputs: Any
    _is_drawn = True

    def __post_init__(self) -> None:
        super().__init__(self.inputs, self.outputs, self.mode, self.ds_id)
        for field in fields(self):
            for check in getattr(field.type, "__metadata__", ()):
                setattr(self, field.name, check(field.name, getattr(self, field.name)))
            if field.name.endswith("_upper"):
                checks.number(field.name, getattr(self, field.name), getattr(self, f"{field.name[:-5]}lower"))

    def _draw(self, draws: Draws) -> Drawn:
        return (draws.generators(),)

    def _change(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return np.asarray(self._paint(to_unit(image), random) * full_scale(image.dtype))

    def _paint(self, image: np.ndarray, random: np.random.Generator) -> Any:
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class _Weather(_Repainting):
    mode: Any = None
    ds_id: Any = None
    _channels = (3,)


@dataclass(eq=False, repr=False)
class RandomFog(_Weather):
    """Veil an RGB image in uneven white. Where thickest, `(1 - alpha_coef) ** (12 * fog_coef)` of it shows."""

    fog_coef_lower: Share = 0.3
    fog_coef_upper: Share = 1.0
    alpha_coef: Share = 0.08

    def _paint(self, image: np.ndarray, random: np.random.Generator) -> Any:
        depth = cv2.resize(random.uniform(4, 12, (4, 4)), image.shape[1::-1])[..., None]
        depth *= random.uniform(self.fog_coef_lower, self.fog_coef_upper)
        return 1 - (1 - image) * (1 - self.alpha_coef) ** depth


@dataclass(eq=False, repr=False)
class RandomRain(_Weather):
    """Streak, blur and darken an RGB image. A `rain_type` of "drizzle", "heavy" or "torrential" sets the length."""

    slant_lower: Slant = -10
    slant_upper: Slant = 10
    drop_length: Count = 20
    drop_width: Size = 1
    drop_color: Colour = (200, 200, 200)
    blur_value: Size = 7
    brightness_coefficient: Share = 0.7
    rain_type: Annotated[str | None, partial(checks.one_of, choices=_RAINS)] = None

    def _paint(self, image: np.ndarray, random: np.random.Generator) -> Any:
        area, length = _RAINS[self.rain_type]
        fall = np.array([random.integers(self.slant_lower, self.slant_upper + 1), length or self.drop_length])
        for top in random.integers(0, image.shape[1::-1], (image[..., 0].size // area + 1, 2)) - fall // 2:
            cv2.line(image, top.tolist(), (top + fall).tolist(), [c / 255 for c in self.drop_color], self.drop_width)
        return cv2.blur(image, (self.blur_value, self.blur_value)) * self.brightness_coefficient


@dataclass(eq=False, repr=False)
class RandomShadow(_Weather):
    """Halve an RGB image's light in polygons of `shadow_dimension` corners. `shadow_roi` is in shares of its size."""

    shadow_roi: Region = (0.0, 0.5, 1.0, 1.0)
    num_shadows_lower: Count = 1
    num_shadows_upper: Count = 2
    shadow_dimension: Annotated[int, partial(checks.whole_number, minimum=3)] = 5

    def _paint(self, image: np.ndarray, random: np.random.Generator) -> Any:
        light = np.ones(image.shape[:2], np.float32)
        for _ in range(random.integers(self.num_shadows_lower, self.num_shadows_upper + 1)):
            corners = random.uniform(self.shadow_roi[:2], self.shadow_roi[2:], (self.shadow_dimension, 2))
            cv2.fillPoly(light, [(corners * image.shape[1::-1]).astype(np.int32)], (0.5,))
        return image * light[..., None]


@dataclass(eq=False, repr=False)
class RandomSnow(_Weather):
    """Bleach an RGB image: a lightness below `1 / 3 + snow_point / 2` is multiplied by `brightness_coeff`."""

    snow_point_lower: Share = 0.1
    snow_point_upper: Share = 0.3
    brightness_coeff: Annotated[float, partial(checks.number, minimum=0)] = 2.5

    def _paint(self, image: np.ndarray, random: np.random.Generator) -> Any:
        hls = cv2.cvtColor(image, cv2.COLOR_RGB2HLS)
        is_covered = hls[..., 1] < 1 / 3 + random.uniform(self.snow_point_lower, self.snow_point_upper) / 2
        hls[is_covered, 1] = np.minimum(hls[is_covered, 1] * self.brightness_coeff, 1)
        return cv2.cvtColor(hls, cv2.COLOR_HLS2RGB)


@dataclass(eq=False, repr=False)
class RandomSunFlare(_Weather):
    """Add a glow and a line of faint discs to an RGB image. `flare_roi` is in shares of its size, angles in turns."""

    flare_roi: Region = (0, 0, 1, 0.5)
    angle_lower: Share = 0.0
    angle_upper: Share = 1.0
    num_flare_circles_lower: Count = 6
    num_flare_circles_upper: Count = 10
    src_radius: Size = 400
    src_color: Colour = (255, 255, 255)

    def _paint(self, image: np.ndarray, random: np.random.Generator) -> Any:
        (height, width), (rows, columns) = image.shape[:2], np.indices(image.shape[:2])
        x, y = random.uniform(self.flare_roi[:2], self.flare_roi[2:]) * (width, height)
        offsets = columns - x + 1j * (rows - y)
        line = np.exp(2j * np.pi * random.uniform(self.angle_lower, self.angle_upper)) * max(height, width)
        shown = 1 - (1 - np.abs(offsets) / self.src_radius).clip(0) ** 3
        for _ in range(random.integers(self.num_flare_circles_lower, self.num_flare_circles_upper + 1)):
            shown[np.abs(offsets - random.uniform(-0.5, 0.5) * line) < random.uniform(0.01, 0.06) * abs(line)] *= 0.85
        return image + (1 - shown[..., None]) * (np.divide(self.src_color, 255) - image)


def _as_it_is(image: Any) -> Any:
    """The default `read_fn`, for reference images that are arrays already."""
    return image


@dataclass(eq=False, repr=False)
class _Adaptation(_Repainting):
    reference_images: Any
    mode: Any = None
    ds_id: Any = None
    _pure = False  # It calls `read_fn`.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.reference_images, list | tuple) or not self.reference_images:
            raise ConfigError("reference_images must be a list of one or more images, or of what read_fn reads.")

    def _reference(self, read: Callable[..., Any], image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        found = np.atleast_3d(read(self.reference_images[number := random.integers(len(self.reference_images))]))
        if found.dtype.name not in self._dtypes or found.shape[2:] != image.shape[2:]:
            raise DataError(
                f"{type(self).__name__} needs references of uint8, uint16 or float with {image.shape[2]} channels, but "
                f"number {number} is {found.dtype} of shape {found.shape}. For paths, pass a read_fn."
            )
        self._require_unit_range(f"reference image {number}", found := to_unit(found))
        return found


@dataclass(eq=False, repr=False)
class HistogramMatching(_Adaptation):
    """Move each channel towards the histogram of one of the `reference_images`, which `read_fn` turns into an array."""

    blend_ratio: Shares = (0.5, 1.0)
    read_fn: Annotated[Any, checks.function] = _as_it_is

    def _paint(self, image: np.ndarray, random: np.random.Generator) -> Any:
        reference, blend = self._reference(self.read_fn, image, random), random.uniform(*self.blend_ratio)
        for plane, target in zip(np.moveaxis(image, 2, 0), np.moveaxis(reference, 2, 0), strict=True):
            ranks = np.searchsorted(np.sort(plane, None), plane, "right") / plane.size * target.size - 1
            plane += blend * (np.interp(ranks, np.arange(target.size), np.sort(target, None)) - plane)
        return image


@dataclass(eq=False, repr=False)
class FDA(_Adaptation):
    """Take a reference image's Fourier amplitudes, up to beta times the shorter side (Yang and Soatto, 2020)."""

    beta_limit: Shares = 0.1
    read_fn: Annotated[Any, checks.function] = _as_it_is

    def _paint(self, image: np.ndarray, random: np.random.Generator) -> Any:
        reference = cv2.resize(self._reference(self.read_fn, image, random), image.shape[1::-1]).reshape(image.shape)
        reach = random.uniform(*self.beta_limit) * min(image.shape[:2])
        low = np.ix_(*(np.abs(np.fft.fftfreq(size, 1 / size)).round() <= reach for size in image.shape[:2]))
        own, other = (np.fft.fft2(each.astype(float), axes=(0, 1)) for each in (image, reference))
        own[low] = np.abs(other[low]) * np.exp(1j * np.angle(own[low]))
        return np.fft.ifft2(own, axes=(0, 1)).real


@dataclass(eq=False, repr=False)
class PixelDistributionAdaptation(_Adaptation):
    """Move the colours towards a reference image's mean and covariance ("pca"), deviations ("standard") or "minmax"."""

    blend_ratio: Shares = (0.25, 1.0)
    read_fn: Annotated[Any, checks.function] = _as_it_is
    transform_type: Annotated[str, partial(checks.one_of, choices=("pca", "standard", "minmax"))] = "pca"

    def _frame(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pixels = image.reshape(-1, image.shape[2]).astype(float)
        if self.transform_type == "minmax":
            return pixels.min(0), np.diag(np.ptp(pixels, 0))
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(pixels.T, bias=True)))
        root = axes * np.sqrt(np.where(variances > 1e-12, variances, 0)) @ axes.T
        return pixels.mean(0), root if self.transform_type == "pca" else np.diag(pixels.std(0))

    def _paint(self, image: np.ndarray, random: np.random.Generator) -> Any:
        (origin, scale), (goal, spread) = map(self._frame, (image, self._reference(self.read_fn, image, random)))
        moved = (image - origin) @ np.linalg.pinv(scale, 1e-9) @ spread + goal
        return image + random.uniform(*self.blend_ratio) * (moved - image)
