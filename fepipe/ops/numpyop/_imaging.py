"""What the ops that change an image's values share: checks of the image, value ranges and the per-image loop."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe.errors import ConfigError, DataError, ShapeError
from fepipe.ops.numpyop._base import UnivariateOp
from fepipe.ops.numpyop._rows import Column
from fepipe.ops.numpyop._sampling import Sampling, to_dtype
from fepipe.ops.numpyop._scaling import full_scale
from fepipe.ops.numpyop._stack import Stack
from fepipe.ops.numpyop._steps import Linear, Pointwise, as_pixels, channels_of

IMAGE_DTYPES = ("uint8", "uint16", "float16", "float32", "float64")
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# Rounding and interpolation overshoot a little. Values past this are on another scale.
_FLOAT_SLACK = 0.5


class ImageOp(UnivariateOp):
    """An op on (H, W) or (H, W, C) images. It states the dtypes and channel counts that it takes; none means all."""

    _dtypes: Sequence[str] = IMAGE_DTYPES
    _channels: Sequence[int] = ()

    def _apply(self, columns: list[Stack], draws: Draws) -> Sequence[Column]:
        for key, stack in zip(self.inputs, columns, strict=True):
            self._require_image(key, stack)
        return super()._apply(columns, draws)

    def _require_image(self, key: str, stack: Stack) -> None:
        name = type(self).__name__
        if len(stack.shape) not in (2, 3) or 0 in stack.shape:
            raise ShapeError(f"{name} needs an image of shape (H, W) or (H, W, C), but {key!r} is {stack.shape}.")
        if self._channels and channels_of(stack.shape) not in self._channels:
            raise ShapeError(
                f"{name} needs an image with {' or '.join(map(str, self._channels))} channels on its last axis, but "
                f"{key!r} is {stack.shape}. Read the image in colour, and put this op before ChannelTranspose."
            )
        if self._dtypes and stack.dtype.name not in self._dtypes:
            raise DataError(
                f"{name} needs an image of dtype {' or '.join(self._dtypes)}, but {key!r} is {stack.dtype}. "
                "Convert it with ToArray(dtype=...), ToFloat or FromFloat."
            )


class PerImageOp(ImageOp):
    """An op that draws its parameters for all samples at once, and then changes one image at a time."""

    # Ops that clip take floats to be in 0..1, and would destroy an image on any other scale.
    _clips = True

    def _draw(self, draws: Draws) -> Sequence[Any]:
        """Return the parameters of `_change`, each with one entry a sample."""
        return ()

    def _change(self, image: np.ndarray, *parameters: Any) -> np.ndarray:
        """Change an (H, W, C) image without writing to it. A float result is rounded and cast to the image's dtype."""
        raise NotImplementedError

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        images = as_pixels(stack.array())
        if self._clips:
            require_unit_range(self, images)
        parameters = [
            each.tolist() if np.ndim(each) == 1 and isinstance(each, np.ndarray) else each for each in self._draw(draws)
        ]
        result = np.empty(images.shape, images.dtype)
        for out, image, *chosen in zip(result, images, *parameters, strict=True):
            image = np.ascontiguousarray(image, np.float32 if image.dtype == np.float16 else None)
            changed = self._change(image, *chosen).reshape(out.shape)
            out[...] = changed.clip(0, 1) if self._clips and out.dtype.kind == "f" else to_dtype(changed, out.dtype)
        return result.reshape(len(stack), *stack.shape)


def require_unit_range(op: UnivariateOp, images: np.ndarray) -> None:
    if images.dtype.kind == "f" and (images.min() < -_FLOAT_SLACK or images.max() > 1 + _FLOAT_SLACK):
        raise DataError(
            f"{type(op).__name__} needs float images to be in 0..1, but found values from {images.min():.4g} to "
            f"{images.max():.4g}. Put it before Normalize, or scale the image with ToFloat(max_value=...)."
        )


def per_sample(values: np.ndarray) -> np.ndarray:
    """Shape one value a sample, or one a sample and channel, to broadcast against (sample, row, column, channel)."""
    return values.reshape(len(values), 1, 1, -1)


def levels(dtype: np.dtype) -> float:
    """Return the size of one 8-bit level in this dtype. Parameters are given in such levels for every dtype."""
    return full_scale(dtype) / 255


def mapped(stack: Stack, function: Callable[[np.ndarray], np.ndarray]) -> Stack:
    """Map each value by itself and keep the dtype, rounding and saturating where it is an integer one."""
    dtype = stack.dtype
    return stack.then(Pointwise(function if dtype.kind == "f" else lambda x: to_dtype(function(x), dtype), dtype))


def rescaled(stack: Stack, scale: np.ndarray | float = 1.0, shift: np.ndarray | float = 0.0) -> Stack:
    """Compute `x * scale + shift`, clipped to the range from black to white."""
    return mapped(stack, Linear(scale=scale, shift=shift, low=0, high=full_scale(stack.dtype)))


def luminance(image: np.ndarray) -> np.ndarray:
    """Return (H, W, 1) by the weights of ITU-R BT.601. A grey image is its own luminance."""
    if image.shape[2] == 1:
        return image
    if image.dtype in (np.uint8, np.uint16, np.float32):
        return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
    return to_dtype((image * LUMA).sum(2, keepdims=True), image.dtype)


def filtered(image: np.ndarray, kernel: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Run an OpenCV filter, whatever the image's dtype and number of channels."""
    return Sampling().run(lambda part, _: kernel(part), image)


def bounds(name: str, value: Any, low: float, minimum: float, maximum: float = 1e30) -> tuple[float, float]:
    """Read a pair (low, high), or a number that is the high end of a range from `low`."""
    if not isinstance(value, tuple | list):
        value = (min(low, checks.number(name, value, minimum, maximum)), value)
    return checks.number_range(name, value, minimum, maximum)


def whole_bounds(name: str, value: Any, low: int | None, minimum: int, maximum: float = np.inf) -> tuple[int, int]:
    """Read a pair of whole numbers, or one that is the high end of a range from `low`, or by itself for None."""
    pair = value if isinstance(value, tuple | list) else (value, value)
    ends = [checks.whole_number(name, end, minimum, maximum) for end in pair]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ConfigError(f"{name} must be a whole number or a pair (low, high) with low <= high, but is {value!r}.")
    return (ends[0] if pair is value or low is None else min(low, ends[1])), ends[1]
