"""Ops that bend or rearrange the image. They move images and masks only."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any

import cv2
import numpy as np

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe._images.levels import FillValue
from fepipe.errors import ShapeError
from fepipe.ops.numpyop._geometric import BOXES_AND_KEYPOINTS, GeometricOp
from fepipe.ops.numpyop._maps import CoordinateMap, Remap, Size, described
from fepipe.ops.numpyop._ranges import Range, positive_range, varies
from fepipe.ops.numpyop._sampling import NEAREST

Source = tuple[np.ndarray, np.ndarray]
_APPROXIMATE_KERNEL = (17, 17)


def _pixel_indices(size: Size) -> Source:
    """Return each pixel's x and y, as a row and a column."""
    return np.arange(size[1], dtype=np.float32)[None], np.arange(size[0], dtype=np.float32)[:, None]


class ElasticTransform(GeometricOp):
    """Push pixels about by smooth noise, on top of a random affine map.

    Args:
        alpha: the strength of the noise, in pixels before smoothing.
        sigma: the width of the Gaussian that smooths it, in pixels.
        alpha_affine: how many pixels the affine map may move each of three points around the centre. The default
            suits photos; use a tenth of the image's side or less.
        approximate: cut the Gaussian off at 17 pixels, which is quicker for a large `sigma`.
        same_dxdy: use one noise field for both axes.
    """

    _is_drawn = True
    _refused = BOXES_AND_KEYPOINTS

    def __init__(
        self,
        alpha: float = 34.0,
        sigma: float = 4.0,
        alpha_affine: float = 50.0,
        interpolation: int = 1,
        border_mode: int = 4,
        value: FillValue = None,
        mask_value: FillValue = None,
        approximate: bool = False,
        same_dxdy: bool = False,
        **keys: Any,
    ) -> None:
        super().__init__(**keys)
        self.alpha = checks.number("alpha", alpha, 0, 1e9)
        self.sigma = checks.number("sigma", sigma, 1e-3, 1e4)
        self.alpha_affine = checks.number("alpha_affine", alpha_affine, 0, 1e9)
        self.approximate = checks.flag("approximate", approximate)
        self.same_dxdy = checks.flag("same_dxdy", same_dxdy)
        self._sample_with(interpolation, border_mode, value, mask_value)

    def _noise(self, size: Size, generator: np.random.Generator) -> np.ndarray:
        noise = generator.random(size, np.float32) * 2 - 1
        kernel = _APPROXIMATE_KERNEL if self.approximate else (0, 0)
        return np.asarray(self.alpha * cv2.GaussianBlur(noise, kernel, self.sigma))

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        anchors = np.divide(size[::-1], 2) + np.array([(1, 1), (1, -1), (-1, -1)]) * (min(size) / 3)
        targets = anchors + draws.uniform(-self.alpha_affine, self.alpha_affine, 3, 2)
        columns, rows = _pixel_indices(size)
        sources = []
        for target, generator in zip(targets, draws.generators(), strict=True):
            back = cv2.getAffineTransform(target.astype(np.float32), anchors.astype(np.float32))
            (xx, xy, x0), (yx, yy, y0) = back.tolist()
            noise = self._noise(size, generator)
            x, y = columns + noise, rows + (noise if self.same_dxdy else self._noise(size, generator))
            sources.append((xx * x + xy * y + x0, yx * x + yy * y + y0))
        return Remap(size, sources)


class GridDistortion(GeometricOp):
    """Cut each axis into `num_steps` bands, and scale each by a random factor within 1 ± `distort_limit`."""

    _refused = BOXES_AND_KEYPOINTS

    def __init__(
        self,
        num_steps: int = 5,
        distort_limit: Range = 0.3,
        interpolation: int = 1,
        border_mode: int = 4,
        value: FillValue = None,
        mask_value: FillValue = None,
        **keys: Any,
    ) -> None:
        super().__init__(**keys)
        self.num_steps = checks.whole_number("num_steps", num_steps)
        self.distort_limit = checks.number_range("distort_limit", distort_limit)
        positive_range("distort_limit", distort_limit, 1 + 1e-9)
        self._is_drawn = varies(self.distort_limit)
        self._sample_with(interpolation, border_mode, value, mask_value)

    def _along(self, length: int, stretches: np.ndarray) -> np.ndarray:
        edges = np.linspace(0, length, self.num_steps + 1)
        reached = np.cumsum([0, *stretches]) * (length / self.num_steps)
        return np.asarray(np.interp(np.arange(length) + 0.5, edges, reached) - 0.5)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        stretches = 1 + draws.uniform(*self.distort_limit, 2, self.num_steps)
        return Remap(size, [(self._along(size[1], x), self._along(size[0], y)[:, None]) for x, y in stretches])


class OpticalDistortion(GeometricOp):
    """Bend the image as a lens does: like a barrel for a positive value, and like a pincushion for a negative one.

    Args:
        distort_limit: the range of both radial coefficients, with the radius counted in image sides.
        shift_limit: the range of the lens's offset from the centre, in pixels.
    """

    _refused = BOXES_AND_KEYPOINTS

    def __init__(
        self,
        distort_limit: Range = 0.05,
        shift_limit: Range = 0.05,
        interpolation: int = 1,
        border_mode: int = 4,
        value: FillValue = None,
        mask_value: FillValue = None,
        **keys: Any,
    ) -> None:
        super().__init__(**keys)
        self.distort_limit = checks.number_range("distort_limit", distort_limit)
        self.shift_limit = checks.number_range("shift_limit", shift_limit)
        self._is_drawn = varies(self.distort_limit, self.shift_limit)
        self._sample_with(interpolation, border_mode, value, mask_value)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        height, width = size
        columns, rows = _pixel_indices(size)
        strengths = draws.uniform(*self.distort_limit)
        shifts = draws.uniform(*self.shift_limit, 2)
        sources = []
        for strength, (across, down) in zip(strengths.tolist(), shifts.tolist(), strict=True):
            x, y = columns - ((width - 1) / 2 + across), rows - ((height - 1) / 2 + down)
            squared = (x / width) ** 2 + (y / height) ** 2
            growth = strength * squared * (1 + squared)
            sources.append((columns + x * growth, rows + y * growth))
        return Remap(size, sources)


class RandomGridShuffle(GeometricOp):
    """Cut the image into `grid` (rows, columns) tiles, and shuffle those of equal size among themselves."""

    _is_drawn = True
    _refused = BOXES_AND_KEYPOINTS

    def __init__(self, grid: Sequence[int] = (3, 3), **keys: Any) -> None:
        super().__init__(**keys)
        checks.pair("grid", grid, "(rows, columns)")
        self.grid = tuple(checks.whole_number("Each of grid", count) for count in grid)
        self._sample_with(NEAREST)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        if self.grid[0] > size[0] or self.grid[1] > size[1]:
            raise ShapeError(f"grid={self.grid} is too fine for an image {described(size)}.")
        bands = [pairwise(np.arange(count + 1) * side // count) for count, side in zip(self.grid, size, strict=True)]
        alike = defaultdict(list)
        for (top, bottom), (left, right) in product(*bands):
            alike[bottom - top, right - left].append(np.s_[:, top:bottom, left:right])
        indices = np.array(np.broadcast_arrays(*_pixel_indices(size)))
        sources = np.empty((len(draws), *indices.shape), np.float32)
        for tiles in alike.values():
            for source, order in zip(sources, draws.permutation(len(tiles)), strict=True):
                for tile, number in zip(tiles, order, strict=True):
                    source[tile] = indices[tiles[number]]
        return Remap(size, [(x, y) for x, y in sources])
