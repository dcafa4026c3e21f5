"""Coordinate maps: where a geometric op sends each point, for each sample of a batch.

Points are continuous (x, y): an image covers (0, 0) to (width, height), and a pixel's centre is its index plus 0.5.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fepipe.ops.numpyop._rows import Column
from fepipe.ops.numpyop._sampling import CONSTANT, REFLECT, REPLICATE, WRAP, Sampling, channel_values
from fepipe.ops.numpyop._stack import Stack
from fepipe.ops.numpyop._steps import OUTSIDE, IndexMap, channels_of, for_each

Size = tuple[int, int]


class CoordinateMap:
    """Attributes: size: the output's (height, width)."""

    size: Size

    def move(self, images: Stack, sampling: Sampling) -> Column:
        raise NotImplementedError

    def matrices(self) -> np.ndarray:
        """Return (sample, 3, 3) matrices, or one for all, that take input points (x, y, 1) to output points."""
        raise NotImplementedError


def matrices_of(
    xx: ArrayLike = 1, xy: ArrayLike = 0, x: ArrayLike = 0, yx: ArrayLike = 0, yy: ArrayLike = 1, y: ArrayLike = 0
) -> np.ndarray:
    """Build (sample, 3, 3) affine matrices from their entries, each a number or one number a sample."""
    return np.stack(np.broadcast_arrays(xx, xy, x, yx, yy, y, 0, 0, [1.0]), axis=-1).reshape(-1, 3, 3)


def about_centre(matrices: np.ndarray, size: Size) -> np.ndarray:
    height, width = size
    return matrices_of(x=width / 2, y=height / 2) @ matrices @ matrices_of(x=-width / 2, y=-height / 2)


def rotations(degrees: np.ndarray) -> np.ndarray:
    """Turn anticlockwise, as the picture is seen."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return matrices_of(xx=cos, xy=sin, yx=-sin, yy=cos)


@dataclass(frozen=True)
class Window(CoordinateMap):
    """Whole pixels: swap the axes if `transposed`, cut out `size` at (`top`, `left`), and then flip.

    The window may reach past the image, which pads it. Each field but `size` is one value, or one a sample.
    """

    size: Size
    top: ArrayLike = 0
    left: ArrayLike = 0
    flip_rows: ArrayLike = False
    flip_columns: ArrayLike = False
    transposed: ArrayLike = False

    def move(self, images: Stack, sampling: Sampling) -> Column:
        transposed = np.atleast_1d(self.transposed) if np.any(self.transposed) else None
        height, width = images.shape[:2] if transposed is None else images.shape[1::-1]
        rows = _indices(self.top, self.size[0], self.flip_rows, height, sampling.border)
        columns = _indices(self.left, self.size[1], self.flip_columns, width, sampling.border)
        padded = sampling.border == CONSTANT and OUTSIDE in (rows.min(), columns.min())
        fill = channel_values(sampling.value, channels_of(images.shape), images.dtype) if padded else None
        return images.then(IndexMap(rows, columns, transposed, fill))

    def matrices(self) -> np.ndarray:
        swap, across, down = (np.asarray(flag, float) for flag in (self.transposed, self.flip_columns, self.flip_rows))
        return (
            matrices_of(xx=1 - 2 * across, x=across * self.size[1], yy=1 - 2 * down, y=down * self.size[0])
            @ matrices_of(x=np.negative(self.left), y=np.negative(self.top))
            @ matrices_of(xx=1 - swap, xy=swap, yx=swap, yy=1 - swap)
        )


def _indices(start: ArrayLike, count: int, flipped: ArrayLike, length: int, border: int) -> np.ndarray:
    starts, offsets = np.reshape(start, (-1, 1)), np.arange(count)
    indices = starts + (offsets if flipped is False else np.where(np.reshape(flipped, (-1, 1)), offsets[::-1], offsets))
    if starts.min() >= 0 and starts.max() + count <= length:
        return indices
    if border == CONSTANT:
        return np.where((indices >= 0) & (indices < length), indices, OUTSIDE)
    if border == REPLICATE or length == 1:
        return indices.clip(0, length - 1)
    if border == WRAP:
        return indices % length
    repeats_edge = int(border == REFLECT)
    period = 2 * (length - 1 + repeats_edge)
    indices = indices % period
    return np.where(indices < length, indices, period - repeats_edge - indices)


@dataclass(frozen=True)
class Resample(CoordinateMap):
    """Cut out `height` by `width` pixels at (`top`, `left`), inside the image, and resize them to `size`."""

    size: Size
    top: ArrayLike
    left: ArrayLike
    height: ArrayLike
    width: ArrayLike

    def move(self, images: Stack, sampling: Sampling) -> Column:
        regions = np.broadcast_arrays(self.top, self.left, self.height, self.width, np.arange(len(images)))
        return [
            sampling.resize(images[number][top : top + height, left : left + width], self.size)
            for top, left, height, width, number in np.transpose(regions).tolist()
        ]

    def matrices(self) -> np.ndarray:
        scaling = matrices_of(xx=np.divide(self.size[1], self.width), yy=np.divide(self.size[0], self.height))
        return scaling @ matrices_of(x=np.negative(self.left), y=np.negative(self.top))


@dataclass(frozen=True)
class Warp(CoordinateMap):
    """Any affine map, given as (sample, 3, 3) matrices."""

    size: Size
    forward: np.ndarray

    def move(self, images: Stack, sampling: Sampling) -> Column:
        on_indices = (matrices_of(x=-0.5, y=-0.5) @ self.forward @ matrices_of(x=0.5, y=0.5))[:, :2]
        return [
            sampling.warp(image, matrix, self.size)
            for image, matrix in zip(images, for_each(on_indices, len(images)), strict=True)
        ]

    def matrices(self) -> np.ndarray:
        return self.forward
