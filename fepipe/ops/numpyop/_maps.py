"""Coordinate maps: where a geometric op sends each point, for each sample of a batch.

Points are continuous (x, y): an image covers (0, 0) to (width, height), and a pixel's centre is its index plus 0.5.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fepipe._images.levels import channel_values
from fepipe.errors import ShapeError
from fepipe.ops.numpyop._sampling import CONSTANT, REFLECT, REPLICATE, WRAP, Sampling
from fepipe.ops.numpyop._stack import Column, Stack
from fepipe.ops.numpyop._steps import OUTSIDE, IndexMap, Shape, for_each

Size = tuple[int, int]
_FEWEST_TELLING_PIXELS = 16
# Top, left, height and width.
Region = tuple[int, int, int, int]


def image_size(key: str, shape: Shape) -> Size:
    if len(shape) not in (2, 3) or 0 in shape:
        raise ShapeError(
            f"{key!r} must be an image of shape (height, width) or (height, width, channels), but has shape {shape}."
        )
    require_channels_last(key, shape)
    return shape[0], shape[1]


def require_channels_last(key: str, shape: Shape) -> None:
    if len(shape) == 3 and shape[0] in (1, 3) and min(shape[1:]) >= _FEWEST_TELLING_PIXELS:
        raise ShapeError(
            f"{key!r} has the shape {shape}, which image ops read as {described(shape)} with {shape[2]} channels. "
            "Move the channels last with ChannelTranspose(axes=(1, 2, 0)). If the image really is that flat, swap its "
            "rows and columns with axes=(1, 0, 2)."
        )


def described(size: Shape) -> str:
    return f"{size[0]} high and {size[1]} wide"


class CoordinateMap:
    """A map onto an output whose (height, width) is `size`."""

    size: Size

    def move(self, images: Stack, sampling: Sampling) -> Column:
        raise NotImplementedError

    def matrices(self) -> np.ndarray:
        """Return (sample, 3, 3) matrices, or one for all, that take input points (x, y, 1) to output points."""
        raise NotImplementedError

    def rows_read(self) -> int | None:
        """Return how many of the input's rows are needed, from the top, or None if that is not known."""
        return None


def matrices_of(
    xx: ArrayLike = 1, xy: ArrayLike = 0, x: ArrayLike = 0, yx: ArrayLike = 0, yy: ArrayLike = 1, y: ArrayLike = 0
) -> np.ndarray:
    """Build (sample, 3, 3) affine matrices from their entries, each a number or one number a sample."""
    entries = (xx, xy, x, yx, yy, y, 0, 0, 1)
    matrices = np.empty((np.broadcast(*entries).size, 9))
    for place, entry in enumerate(entries):
        matrices[:, place] = entry
    return matrices.reshape(-1, 3, 3)


@functools.lru_cache(256)
def _shift(x: float, y: float) -> np.ndarray:
    return matrices_of(x=x, y=y)


def about_centre(matrices: np.ndarray, size: Size) -> np.ndarray:
    height, width = size
    return np.asarray(_shift(width / 2, height / 2) @ matrices @ _shift(-width / 2, -height / 2))


def rotations(degrees: np.ndarray) -> np.ndarray:
    """Turn anticlockwise, as the picture is seen."""
    radians = np.radians(degrees)
    cos, sin = np.cos(radians), np.sin(radians)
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
        swaps = self.transposed is not False and np.any(self.transposed)
        transposed = np.atleast_1d(self.transposed) if swaps else None
        height, width = images.shape[:2] if transposed is None else images.shape[1::-1]
        rows = _indices(self.top, self.size[0], self.flip_rows, height, sampling.border)
        columns = _indices(self.left, self.size[1], self.flip_columns, width, sampling.border)
        padded = sampling.border == CONSTANT and OUTSIDE in (rows.min(), columns.min())
        fill = channel_values(sampling.value, images.channels, images.dtype) if padded else None
        return images.then(IndexMap(rows, columns, transposed, fill))

    def rows_read(self) -> int | None:
        return int(np.max(self.top)) + self.size[0] if self.transposed is False and np.min(self.top) >= 0 else None

    def matrices(self) -> np.ndarray:
        swap, across, down = (np.asarray(flag, float) for flag in (self.transposed, self.flip_columns, self.flip_rows))
        return np.asarray(
            matrices_of(xx=1 - 2 * across, x=across * self.size[1], yy=1 - 2 * down, y=down * self.size[0])
            @ matrices_of(x=np.negative(self.left), y=np.negative(self.top))
            @ matrices_of(xx=1 - swap, xy=swap, yx=swap, yy=1 - swap)
        )


def _indices(start: ArrayLike, count: int, flipped: ArrayLike, length: int, border: int) -> np.ndarray:
    if isinstance(start, int) and isinstance(flipped, bool):
        return _remembered_indices(start, count, flipped, length, border)
    if isinstance(start, int):
        both = [_remembered_indices(start, count, way, length, border)[0] for way in (False, True)]
        return np.take(both, np.ravel(flipped).astype(np.intp), 0)
    return _computed_indices(start, count, flipped, length, border)


def _computed_indices(start: ArrayLike, count: int, flipped: ArrayLike, length: int, border: int) -> np.ndarray:
    starts = np.reshape(start, (-1, 1))
    offsets = np.arange(count)
    if flipped is not False:
        offsets = np.where(np.reshape(flipped, (-1, 1)), offsets[::-1], offsets)
    indices: np.ndarray = starts + offsets
    if starts.min() >= 0 and starts.max() + count <= length:
        return indices
    if border == CONSTANT:
        return np.where((indices >= 0) & (indices < length), indices, OUTSIDE)
    if border == REPLICATE or length == 1:
        return indices.clip(0, length - 1)
    if border == WRAP:
        return np.asarray(indices % length)
    repeats_edge = int(border == REFLECT)
    period = 2 * (length - 1 + repeats_edge)
    indices = indices % period
    return np.asarray(np.where(indices < length, indices, period - repeats_edge - indices))


_remembered_indices = functools.lru_cache(256)(_computed_indices)


@dataclass(frozen=True)
class Resample(CoordinateMap):
    """Cut out a region inside the image and resize it to `size`. There is one region, or one a sample."""

    size: Size
    regions: Sequence[Region]

    def move(self, images: Stack, sampling: Sampling) -> Column:
        regions = self.regions if len(self.regions) > 1 else [self.regions[0]] * len(images)
        return [
            sampling.resize(images[number][top : top + height, left : left + width], self.size)
            for number, (top, left, height, width) in enumerate(regions)
        ]

    def rows_read(self) -> int | None:
        return max(top + height for top, _, height, _ in self.regions)

    def matrices(self) -> np.ndarray:
        top, left, height, width = np.transpose(self.regions)
        across, down = self.size[1] / width, self.size[0] / height
        return matrices_of(xx=across, x=-left * across, yy=down, y=-top * down)


@dataclass(frozen=True)
class Resized(CoordinateMap):
    """A Window, which may pad, resized to `size`."""

    size: Size
    window: Window

    def move(self, images: Stack, sampling: Sampling) -> Column:
        return [sampling.resize(image, self.size) for image in self.window.move(images, sampling)]

    def matrices(self) -> np.ndarray:
        return np.asarray(Resample(self.size, [(0, 0, *self.window.size)]).matrices() @ self.window.matrices())


@dataclass(frozen=True)
class Warp(CoordinateMap):
    """Any affine map, given as (sample, 3, 3) matrices."""

    size: Size
    forward: np.ndarray

    def move(self, images: Stack, sampling: Sampling) -> Column:
        on_indices = (_shift(-0.5, -0.5) @ self.forward @ _shift(0.5, 0.5))[:, :2]
        return sampling.warp_batch(images.array(), for_each(on_indices, len(images)), self.size)

    def matrices(self) -> np.ndarray:
        return self.forward


@dataclass(frozen=True)
class Remap(CoordinateMap):
    """Any map at all, for pixels only. For each sample, `sources` holds the x and y index that each output reads."""

    size: Size
    sources: Sequence[tuple[np.ndarray, np.ndarray]]

    def move(self, images: Stack, sampling: Sampling) -> Column:
        return [
            sampling.remap(image, *(np.broadcast_to(axis, self.size) for axis in source))
            for image, source in zip(images, self.sources, strict=True)
        ]
