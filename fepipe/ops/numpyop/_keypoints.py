"""Keypoints: their formats, and how they follow a coordinate map. (x, y) is the centre of the pixel [y, x]."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from fepipe._core import checks
from fepipe._core.keys import parse_keys, to_list
from fepipe.errors import ConfigError, DataError, ShapeError
from fepipe.ops.numpyop._annotations import Annotations, Kept
from fepipe.ops.numpyop._maps import Size, described

FORMATS = ("xy", "yx", "xya", "xys", "xyas", "xysa")
_NAMES = {"x": "x", "y": "y", "a": "angle", "s": "scale"}


@dataclass(frozen=True)
class KeypointParams:
    """How a geometric op reads keypoints.

    `keypoint_params` takes one of these, any object with its attributes, or just a format, which defaults to "xy".

    The point (x, y) is the centre of `image[y, x]`, so a flip sends x to W - 1 - x and the frame runs from -0.5 to
    W - 0.5. NaN may mark a missing point. The scale grows with the larger stretch of the two axes.

    Args:
        format: the order of x, y, angle and scale: "xy", "yx", "xya", "xys", "xyas" or "xysa".
        label_fields: keys with one entry for each keypoint, which follow their keypoints.
        remove_invisible: remove keypoints that leave the frame. One that is given outside the image is then an error.
            By default every row keeps its place, as a skeleton needs.
        angle_in_degrees: False for radians. Angles run anticlockwise from the x axis, as the picture is seen.
        flip_pairs: the rows that change places in a mirror image, such as [(1, 2)] for the left and the right eye.
            Their labels go with them. The flips and Transpose need it, unless `remove_invisible` is set. Give () if
            there are none.
        skeleton_size: how many rows make one skeleton, where a sample may hold several, one after another.
    """

    format: str
    label_fields: Sequence[str] | None = None
    remove_invisible: bool = False
    angle_in_degrees: bool = True
    _: KW_ONLY
    flip_pairs: Sequence[tuple[int, int]] | None = None
    skeleton_size: int | None = None

    def __post_init__(self) -> None:
        checks.one_of("The keypoint format", self.format, FORMATS)
        parse_keys(self.label_fields)
        for name in ("remove_invisible", "angle_in_degrees"):
            checks.flag(name, getattr(self, name))
        size = math.inf if self.skeleton_size is None else checks.whole_number("skeleton_size", self.skeleton_size)
        pairs = [checks.pair("Each of flip_pairs", pair, "(left row, right row)") for pair in _pairs(self)]
        rows = [checks.whole_number("Each row in flip_pairs", row, 0, size - 1) for pair in pairs for row in set(pair)]
        if len(set(rows)) < len(rows):
            raise ConfigError(f"flip_pairs may name a row only once, but is {self.flip_pairs!r}.")
        if rows and self.remove_invisible:
            raise ConfigError("flip_pairs uses row numbers, which remove_invisible=True would shift. Leave that out.")


def _pairs(params: KeypointParams) -> list[Sequence[int]]:
    pairs = params.flip_pairs
    return pairs.tolist() if isinstance(pairs, np.ndarray) else to_list(pairs)


def require_pairs(owner: str, params: KeypointParams) -> None:
    if params.flip_pairs is None and not params.remove_invisible:
        raise ConfigError(
            f"{owner} turns a left joint into a right one. Name the rows that change places, as in "
            f"keypoint_params=KeypointParams({params.format!r}, flip_pairs=[(1, 2), (3, 4)]), or pass flip_pairs=()."
        )


class Keypoints:
    """One sample's keypoints, checked against its image."""

    def __init__(self, key: str, value: object, params: KeypointParams, size: Size) -> None:
        self._key = key
        self._params = params
        self._table = Annotations.read(key, value, [_NAMES[letter] for letter in params.format])
        self._xy = [params.format.index("x"), params.format.index("y")]
        self._points = self._table.coordinates[:, self._xy]
        if params.remove_invisible:
            self._pull_inside(key, size)

    def _pull_inside(self, key: str, size: Size) -> None:
        """Move points on the image's outer edge to the nearest pixel, so that a mere flip does not remove them."""
        points = self._points
        sides = np.array(size[::-1])
        near = ((points > -1) & (points <= sides)).all(1)
        if not near.all():
            number = int(near.argmin())
            raise DataError(
                f"Keypoint {number} of {key!r}, at x={points[number, 0]:g} and y={points[number, 1]:g}, is outside "
                f"the image. The image is {described(size)}, and the format is taken to be {self._params.format!r}. "
                "Check the format, or keep such points by leaving out remove_invisible=True."
            )
        self._points = np.where(_inside(points, size), points, points.clip(0, sides - 1))

    def moved(self, matrix: np.ndarray, size: Size, whole: bool) -> tuple[np.ndarray, Kept]:
        """Return the rows that stay in a frame of `size`, and where they come from."""
        linear = matrix[:2, :2]
        letters = self._params.format
        values = self._table.coordinates.copy()
        values[:, self._xy] = points = self._points @ linear.T + (matrix[:2, 2] + (linear.sum(1) - 1) / 2)
        if "s" in letters:
            values[:, letters.index("s")] *= np.hypot(*linear).max()
        if "a" in letters:
            turn = 360.0 if self._params.angle_in_degrees else 2 * np.pi
            radians = values[:, letters.index("a")] * (2 * np.pi / turn)
            right, down = linear @ np.array([np.cos(radians), -np.sin(radians)])
            # Rounded first, or an angle a hair below zero would become a full turn.
            values[:, letters.index("a")] = np.round(np.arctan2(-down, right) * (turn / (2 * np.pi)), 12) % turn
        if self._params.remove_invisible:
            kept = Kept.where(np.asarray(_inside(points, size).all(axis=1)))
        else:
            kept = Kept(self._mirrored_rows() if np.linalg.det(linear) < 0 else np.arange(len(points)), len(points))
        return self._table.written(values, kept, whole and "a" not in letters), kept

    def _mirrored_rows(self) -> np.ndarray:
        count = len(self._points)
        size = self._params.skeleton_size
        pairs = np.array(_pairs(self._params), np.intp).reshape(-1, 2)
        if not (count and pairs.size):
            return np.arange(count)
        named = int(pairs.max()) + 1
        if count < named or (count % size if size else count >= 2 * named):
            raise ShapeError(
                f"{self._key!r} has {count} rows, flip_pairs goes up to row {named - 1}, and skeleton_size is {size}. "
                "Pass the number of rows in one skeleton as KeypointParams(..., skeleton_size=...)."
            )
        rows = np.arange(count).reshape(-1, size or count)
        rows[:, pairs] = rows[:, pairs[:, ::-1]]
        return rows.ravel()


def _inside(points: np.ndarray, size: Size) -> np.ndarray:
    return (points >= -0.5) & (points <= np.subtract(size[::-1], 0.5))
