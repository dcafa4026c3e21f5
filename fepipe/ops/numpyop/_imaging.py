"""The bases of ops that change an image's values: checks of the image, the per-image loop and pointwise steps."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe._core.keys import Names
from fepipe._images.levels import full_scale, to_dtype
from fepipe.errors import DataError, ShapeError
from fepipe.ops.numpyop._batched import UnivariateOp
from fepipe.ops.numpyop._maps import require_channels_last
from fepipe.ops.numpyop._ranges import Range, narrowed, varies
from fepipe.ops.numpyop._stack import Column, Stack
from fepipe.ops.numpyop._steps import Fill, IndexMap, Linear, Pointwise, as_pixels

IMAGE_DTYPES = ("uint8", "uint16", "float16", "float32", "float64")
# Rounding and interpolation overshoot a little. Values past this are on another scale.
_FLOAT_SLACK = 0.5
# Parameters that each have one entry a sample.
Drawn = Sequence[np.ndarray | list[np.random.Generator]]


class ImageOp(UnivariateOp):
    """An op on (H, W) or (H, W, C) images. It states the dtypes and channel counts that it takes; none means all."""

    _sets_form = False
    _dtypes: Sequence[str] = IMAGE_DTYPES
    _channels: Sequence[int] = ()
    _fewest_channels = 1
    # False for ops that only average or move values, and so take any range.
    _clips = True
    # True for ops that treat every value alike, wherever the channels are.
    _any_layout = False

    def _channels_last_inputs(self) -> Sequence[str]:
        return () if self._any_layout else self.inputs

    def _apply(self, columns: list[Stack], draws: Draws) -> Sequence[Column]:
        for key, stack in zip(self.inputs, columns, strict=True):
            self._require_image(key, stack)
        return super()._apply(columns, draws)

    def _require_image(self, key: str, stack: Stack) -> None:
        name = type(self).__name__
        if len(stack.shape) not in (2, 3) or 0 in stack.shape:
            raise ShapeError(f"{name} needs an image of shape (H, W) or (H, W, C), but {key!r} is {stack.shape}.")
        channels = stack.channels
        if channels < self._fewest_channels or (self._channels and channels not in self._channels):
            needed = " or ".join(map(str, self._channels)) or f"at least {self._fewest_channels}"
            raise ShapeError(
                f"{name} needs an image with {needed} channels on its last axis, but {key!r} is {stack.shape}. "
                "Read the image as RGB, and put this op before ChannelTranspose."
            )
        if self._dtypes and stack.dtype.name not in self._dtypes:
            raise DataError(
                f"{name} needs an image of dtype {' or '.join(self._dtypes)}, but {key!r} is {stack.dtype}. "
                "Convert it with ToArray(dtype=...), ToFloat or FromFloat."
            )
        if not self._any_layout:
            require_channels_last(key, stack.shape)
        if self._clips and stack.dtype.kind == "f" and not is_unit(stack):
            self._require_unit_range(key, stack.array())

    def _require_unit_range(self, key: str, images: np.ndarray) -> None:
        low, high = np.fmin.reduce(images, None), np.fmax.reduce(images, None)
        if low < -_FLOAT_SLACK or high > 1 + _FLOAT_SLACK:
            raise DataError(
                f"{type(self).__name__} needs a float image in 0..1, but {key!r} runs from {low:.3g} to {high:.3g}. "
                "Put it before Normalize, or scale the image first with ToFloat(max_value=...)."
            )


class PerImageOp(ImageOp):
    """An op that draws its parameters for all samples at once, and then changes one image at a time."""

    def _draw(self, draws: Draws) -> Drawn:
        """Return the parameters of `_change`."""
        return ()

    def _change(self, image: np.ndarray, *parameters: Any) -> np.ndarray:
        """Change an (H, W, C) image without writing to it. A float result is rounded and cast to the image's dtype."""
        raise NotImplementedError

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        images = as_pixels(stack.array())
        clips = self._clips and images.dtype.kind == "f"
        parameters = [each.tolist() if isinstance(each, np.ndarray) else each for each in self._draw(draws)]
        result = np.empty(images.shape, images.dtype)
        for out, image, *chosen in zip(result, images, *parameters, strict=True):
            image = np.ascontiguousarray(image, np.float32 if image.dtype == np.float16 else None)
            changed = self._change(image, *chosen).reshape(out.shape)
            out[...] = changed.clip(0, 1) if clips else to_dtype(changed, out.dtype)
        return result.reshape(len(stack), *stack.shape)


class Enhancement(ImageOp):
    """An op whose factor is 1 plus a draw from ±`limit`, or from a pair. A factor of 1 changes nothing."""

    def __init__(
        self, inputs: Names, outputs: Names, mode: Names = None, ds_id: Names = None, limit: Range = 0.54
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.limit = checks.number_range("limit", limit, -1)
        self._is_drawn = varies(self.limit)

    def set_rua_level(self, magnitude_coef: float) -> None:
        """Narrow the range about its middle, to this share of its width."""
        self.limit = narrowed(self.limit, magnitude_coef)

    def _draw(self, draws: Draws) -> tuple[np.ndarray]:
        return (1 + draws.uniform(*self.limit),)


def per_sample(values: np.ndarray) -> np.ndarray:
    """Shape one value a sample, or one a sample and channel, to broadcast against (sample, row, column, channel)."""
    return values.reshape(len(values), 1, 1, -1)


def is_unit(stack: Stack, *fills: np.ndarray | None) -> bool:
    """Tell from its steps that a float image, with any fills, is in 0..1. Reading the values would end a fused run."""
    for step in reversed(stack.steps):
        if isinstance(step, IndexMap | Fill):
            fills += (step.value if isinstance(step, Fill) else step.fill,)
        elif not (isinstance(step, Pointwise) and step.is_unit):
            break
        elif step.chosen is None:  # Otherwise some samples are as the earlier steps left them.
            return all(fill is None or 0 <= fill.min() <= fill.max() <= 1 for fill in fills)
    return False


def mapped(
    stack: Stack, function: Callable[..., np.ndarray], parameter: np.ndarray | None = None, *, is_unit: bool = False
) -> Stack:
    """Map each value by itself and keep the dtype, rounding and saturating where it is an integer one."""
    if parameter is not None and (parameter == parameter[0]).all():
        parameter = parameter[:1]
    return stack.then(Pointwise(function, stack.dtype, None, parameter, stack.dtype.kind != "f", is_unit))


def rescaled(stack: Stack, scale: np.ndarray | float = 1.0, shift: np.ndarray | float = 0.0) -> Stack:
    """Compute `x * scale + shift`, clipped to the range from black to white."""
    return mapped(stack, Linear(0.0, scale, shift, 0.0, full_scale(stack.dtype)), is_unit=True)
