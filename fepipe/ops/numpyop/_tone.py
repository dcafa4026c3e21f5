"""Ops that send each value of an image through a tone curve."""

from collections.abc import Sequence

import numpy as np

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe._core.keys import Names, to_list
from fepipe._images.levels import converted, full_scale, level
from fepipe.ops.numpyop._base import Kind
from fepipe.ops.numpyop._imaging import Enhancement, ImageOp, mapped, per_sample, rescaled
from fepipe.ops.numpyop._ranges import Range, WholeRange, bounds, varies, whole_bounds
from fepipe.ops.numpyop._stack import Column, Stack
from fepipe.ops.numpyop._steps import Linear


class _Curve(ImageOp):
    _kind = Kind.POINTWISE
    _any_layout = True


class InvertImg(_Curve):
    """Take each value from white: 255 for uint8, 65535 for uint16 and 1 for floats."""

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        return mapped(stack, Linear(scale=-1.0, shift=1.0) if stack.dtype.kind == "f" else np.invert, is_unit=True)


class Solarize(_Curve):
    """Invert the values at or above `threshold`, which is a level from 0 to 256 or a range of them."""

    def __init__(
        self, inputs: Names, outputs: Names, mode: Names = None, ds_id: Names = None, threshold: Range = 128
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.threshold = bounds("threshold", threshold, None, 0, 256)
        self._is_drawn = varies(self.threshold)

    def set_rua_level(self, magnitude_coef: float) -> None:
        """Move the threshold toward the one that inverts nothing."""
        low, high = (256 - (256 - end) * magnitude_coef for end in self.threshold)
        self.threshold = low, high

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        white = np.array(full_scale(stack.dtype), stack.dtype)
        threshold = per_sample(draws.uniform(*self.threshold) * level(stack.dtype))
        return mapped(stack, lambda x, least: np.where(x < least, x, white - x), threshold, is_unit=True)


class Posterize(_Curve):
    """Keep the top bits of each value.

    Args:
        num_bits: from 0 to 8: a number, a range (low, high), or one of those for each of three channels.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        num_bits: WholeRange | Sequence[WholeRange] = 4,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        by_channel = isinstance(num_bits, list | tuple) and len(num_bits) == 3
        entries = to_list(num_bits) if by_channel else [num_bits]
        self.num_bits = [whole_bounds("num_bits", entry, None, 0, 8) for entry in entries]
        self._channels = (3,) if by_channel else ()
        self._any_layout = not by_channel
        self._is_drawn = varies(*self.num_bits)

    def set_rua_level(self, magnitude_coef: float) -> None:
        """Scale the number of bits that are dropped."""
        self.num_bits = [
            (round(8 - (8 - low) * magnitude_coef), round(8 - (8 - high) * magnitude_coef))
            for low, high in self.num_bits
        ]

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        low, high = np.transpose(self.num_bits)
        whole = np.dtype(np.uint8) if stack.dtype.kind == "f" else stack.dtype
        kept = per_sample(-1 << 8 * whole.itemsize - draws.integers(low, high, len(low))).astype(whole)
        return mapped(stack, lambda x, bits: converted(converted(x, whole) & bits, x.dtype), kept, is_unit=True)


class RandomGamma(_Curve):
    """Raise the values, as shares of white, to a random power. `gamma_limit` is its range, in hundredths."""

    def __init__(
        self, inputs: Names, outputs: Names, mode: Names = None, ds_id: Names = None, gamma_limit: Range = (80, 120)
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.gamma_limit = bounds("gamma_limit, in hundredths,", gamma_limit, None, 1)
        self._is_drawn = varies(self.gamma_limit)

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        gamma = per_sample(draws.uniform(*self.gamma_limit) / 100)
        white = full_scale(stack.dtype)

        def bend(x: np.ndarray, gamma: np.ndarray) -> np.ndarray:
            with np.errstate(divide="ignore"):  # On a table, all samples share the logarithms.
                powers = np.log(np.clip(x / np.float64(white), 0, 1)) * gamma
            # The last bit of a power depends on the array's layout. Narrowing the result hides that.
            return np.asarray(np.multiply(np.exp(powers, out=powers), white, out=powers).astype(np.float32))

        return mapped(stack, bend, gamma, is_unit=True)


class Brightness(Enhancement, _Curve):
    """Multiply the values by a random factor within 1 ± `limit`."""

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        return rescaled(stack, per_sample(*self._draw(draws)))


class RandomBrightnessContrast(_Curve):
    """Compute `x * (1 + contrast) + brightness * white`, where each is random within ± its limit.

    Args:
        brightness_by_max: False takes the mean of the scaled image in place of white.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        brightness_limit: Range = 0.2,
        contrast_limit: Range = 0.2,
        brightness_by_max: bool = True,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.brightness_limit = checks.number_range("brightness_limit", brightness_limit)
        self.contrast_limit = checks.number_range("contrast_limit", contrast_limit, -1)
        self.brightness_by_max = checks.flag("brightness_by_max", brightness_by_max)
        self._kind = Kind.POINTWISE if brightness_by_max else Kind.OPAQUE
        self._is_drawn = varies(self.brightness_limit, self.contrast_limit)

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        scale = 1 + draws.uniform(*self.contrast_limit)
        shift = draws.uniform(*self.brightness_limit)
        if self.brightness_by_max:
            shift *= full_scale(stack.dtype)
        else:
            shift *= scale * [np.ascontiguousarray(image).mean(dtype=np.float64) for image in stack.array()]
        return rescaled(stack, per_sample(scale), per_sample(shift))
