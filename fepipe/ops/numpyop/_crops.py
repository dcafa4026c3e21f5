"""Crops and padding."""

from typing import Any

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe.errors import ShapeError
from fepipe.ops.numpyop._base import Kind
from fepipe.ops.numpyop._geometric import GeometricOp
from fepipe.ops.numpyop._maps import CoordinateMap, Size, Window
from fepipe.ops.numpyop._sampling import NEAREST, FillValue, Sampling


class PadIfNeeded(GeometricOp):
    """Pad evenly up to a least size. An odd pixel goes to the bottom or the right."""

    _kind = Kind.INDEX_MAP

    def __init__(
        self,
        min_height: int = 1024,
        min_width: int = 1024,
        border_mode: int = 4,
        value: FillValue = None,
        mask_value: FillValue = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.min_height = checks.whole_number("min_height", min_height)
        self.min_width = checks.whole_number("min_width", min_width)
        self._image_sampling = Sampling(NEAREST, border_mode, value)
        self._mask_sampling = Sampling(NEAREST, border_mode, mask_value)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        height, width = max(size[0], self.min_height), max(size[1], self.min_width)
        return Window((height, width), -((height - size[0]) // 2), -((width - size[1]) // 2))


class RandomCrop(GeometricOp):
    """Cut out `height` by `width` pixels at a random place."""

    _kind = Kind.INDEX_MAP

    def __init__(self, height: int, width: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.height = checks.whole_number("height", height)
        self.width = checks.whole_number("width", width)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        if size[0] < self.height or size[1] < self.width:
            raise ShapeError(f"Cannot crop {self.height} x {self.width} from {size}. Put PadIfNeeded before the crop.")
        top, left = draws.integers(0, size[0] - self.height), draws.integers(0, size[1] - self.width)
        return Window((self.height, self.width), top, left)
