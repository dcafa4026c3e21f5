"""Rotation and other affine warps."""

from typing import Any

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe.ops.numpyop._base import Kind
from fepipe.ops.numpyop._geometric import GeometricOp
from fepipe.ops.numpyop._maps import CoordinateMap, Size, Warp, about_centre, rotations
from fepipe.ops.numpyop._sampling import NEAREST, FillValue, Sampling


class Rotate(GeometricOp):
    """Turn about the centre by a random angle, within ±`limit` degrees or a pair (low, high). The size is kept."""

    _kind = Kind.WARP

    def __init__(
        self,
        limit: float | tuple[float, float] = 90,
        interpolation: int = 1,
        border_mode: int = 4,
        value: FillValue = None,
        mask_value: FillValue = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.limit = checks.number_range("limit", limit)
        self._image_sampling = Sampling(interpolation, border_mode, value)
        self._mask_sampling = Sampling(NEAREST, border_mode, mask_value)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        return Warp(size, about_centre(rotations(draws.uniform(*self.limit)), size))
