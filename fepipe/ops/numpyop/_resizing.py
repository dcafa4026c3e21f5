"""Ops that resize the image, or a random part of it."""

import math
from collections.abc import Sequence
from typing import Any

from fepipe._core import checks
from fepipe._core.draws import Draws, Middle
from fepipe._core.keys import to_list
from fepipe.errors import ConfigError
from fepipe.ops.numpyop._crops import SizedOp, pick, require_room
from fepipe.ops.numpyop._geometric import GeometricOp
from fepipe.ops.numpyop._maps import CoordinateMap, Region, Resample, Size
from fepipe.ops.numpyop._ranges import Range, positive_range, varies

_ATTEMPTS = 10


def _scaled(size: Size, factor: float) -> Resample:
    return Resample((max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)), [(0, 0, *size)])


class Resize(SizedOp):
    """Resize to `height` by `width` pixels. To shrink by much without aliasing, use `interpolation=3`."""

    def __init__(self, height: int, width: int, interpolation: int = 1, **keys: Any) -> None:
        super().__init__(height, width, **keys)
        self._sample_with(interpolation)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        return Resample((self.height, self.width), [(0, 0, *size)])


class _MaxSize(GeometricOp):
    # Which of the sides, sorted by length, gets the given size.
    _side: int
    _sets_form = True

    def __init__(self, max_size: int | Sequence[int] = 1024, interpolation: int = 1, **keys: Any) -> None:
        super().__init__(**keys)
        self.max_size = max_size
        self._choices = [checks.whole_number("max_size", entry) for entry in to_list(max_size) or [max_size]]
        self._is_drawn = self._one_at_a_time = len(self._choices) > 1
        self._sample_with(interpolation)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        choice = draws.integers(0, len(self._choices) - 1)[0] if self._one_at_a_time else 0
        return _scaled(size, self._choices[choice] / sorted(size)[self._side])


class LongestMaxSize(_MaxSize):
    """Shrink or enlarge until the longer side is `max_size`, or a random one of a list of sizes."""

    _side = 1


class SmallestMaxSize(_MaxSize):
    """Shrink or enlarge until the shorter side is `max_size`, or a random one of a list of sizes."""

    _side = 0


class RandomScale(GeometricOp):
    """Resize by a random factor within 1 ± `scale_limit`. The size changes."""

    _one_at_a_time = True

    def __init__(self, scale_limit: Range = 0.1, interpolation: int = 1, **keys: Any) -> None:
        super().__init__(**keys)
        self.scale_limit = scale_limit
        self._factors = positive_range("scale_limit", scale_limit, 1)
        self._is_drawn = varies(self._factors)
        self._sets_form = not self._factors[0] <= 1 <= self._factors[1]
        self._sample_with(interpolation)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        return _scaled(size, draws.uniform(*self._factors).item())


class RandomResizedCrop(SizedOp):
    """Cut out a random part and resize it to `height` by `width` pixels.

    If ten tries all fail to fit, the largest central part with an allowed ratio is taken. Outside training, it is the
    largest allowed part in the middle, and as near to the output's shape as `ratio` lets it be.

    Args:
        scale: the range of the part's share of the image's area.
        ratio: the range of its width divided by its height.
    """

    _is_drawn = True
    _crops = True

    def __init__(
        self,
        height: int,
        width: int,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (0.75, 4 / 3),
        interpolation: int = 1,
        **keys: Any,
    ) -> None:
        super().__init__(height, width, **keys)
        self.scale = checks.number_range("scale", checks.pair("scale", scale), 0)
        if self.scale[1] == 0 or self.scale[0] > 1:
            raise ConfigError(f"scale is the crop's share of the image's area, between 0 and 1, but is {scale!r}.")
        self.ratio = positive_range("ratio", checks.pair("ratio", ratio))
        self._sample_with(interpolation)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        if isinstance(draws, Middle):
            return Resample((self.height, self.width), [self._central_region(*size)])
        # Plain floats, because photos come one at a time and the first attempt usually fits.
        regions = [self._region(size, *row) for row in draws.random(2 + 2 * _ATTEMPTS).tolist()]
        return Resample((self.height, self.width), regions)

    def _central_region(self, rows: int, columns: int) -> Region:
        ratio = min(max(self.width / self.height, self.ratio[0]), self.ratio[1])
        exact_height = min(rows, columns / ratio, math.sqrt(rows * columns * self.scale[1] / ratio))
        height, width = max(round(exact_height), 1), max(round(exact_height * ratio), 1)
        return (rows - height) // 2, (columns - width) // 2, height, width

    def _region(self, size: Size, down: float, across: float, *attempts: float) -> Region:
        least, most = self.scale
        narrowest, widest = self.ratio
        rows, columns = size
        for for_area, for_ratio in zip(attempts[::2], attempts[1::2], strict=True):
            area = rows * columns * (least + (most - least) * for_area)
            ratio = narrowest * (widest / narrowest) ** for_ratio
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= rows and 0 < width <= columns:
                return pick(down, 0, rows - height), pick(across, 0, columns - width), height, width
        height, width = min(rows, max(round(columns / narrowest), 1)), min(columns, max(round(rows * widest), 1))
        return (rows - height) // 2, (columns - width) // 2, height, width


class RandomSizedCrop(SizedOp):
    """Cut out a random part and resize it to `height` by `width` pixels.

    Args:
        min_max_height: the range of the part's height in pixels. The largest part must fit the image.
        w2h_ratio: the part's width divided by its height.
    """

    _is_drawn = True
    _crops = True

    def __init__(
        self,
        min_max_height: tuple[int, int],
        height: int,
        width: int,
        w2h_ratio: float = 1.0,
        interpolation: int = 1,
        **keys: Any,
    ) -> None:
        super().__init__(height, width, **keys)
        low, high = checks.pair("min_max_height", min_max_height)
        low = checks.whole_number("The first of min_max_height", low)
        self.min_max_height = low, checks.whole_number("The second of min_max_height", high, low)
        self.w2h_ratio = positive_range("w2h_ratio", (w2h_ratio, w2h_ratio))[0]
        self._sample_with(interpolation)

    def _part(self, height: int) -> Size:
        return height, max(int(height * self.w2h_ratio), 1)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        require_room(self._part(self.min_max_height[1]), size)
        regions = []
        for for_height, down, across in draws.random(3).tolist():
            height, width = self._part(pick(for_height, *self.min_max_height))
            regions.append((pick(down, 0, size[0] - height), pick(across, 0, size[1] - width), height, width))
        return Resample((self.height, self.width), regions)
