"""Keypoints: their formats, and how they follow a coordinate map. (x, y) is the centre of the pixel [y, x]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.keys import parse_keys
from fepipe.errors import DataError
from fepipe.ops.numpyop._annotations import Annotations
from fepipe.ops.numpyop._maps import Size, described

FORMATS = ("xy", "yx", "xya", "xys", "xyas", "xysa")
_NAMES = {"x": "x", "y": "y", "a": "angle", "s": "scale"}


@dataclass(frozen=True)
class KeypointParams:
    """How a geometric op reads keypoints.

    Args:
        format: the order of x, y, angle and scale: "xy", "yx", "xya", "xys", "xyas" or "xysa".
        label_fields: keys with one entry for each keypoint, which lose an entry when its keypoint goes.
        remove_invisible: remove keypoints that leave the frame. If False, every row keeps its place.
        angle_in_degrees: False for radians. Angles run anticlockwise from the x axis, as the picture is seen.
    """

    format: str
    label_fields: Sequence[str] | None = None
    remove_invisible: bool = True
    angle_in_degrees: bool = True

    def __post_init__(self) -> None:
        checks.one_of("The keypoint format", self.format, FORMATS)
        parse_keys(self.label_fields)
        for name in ("remove_invisible", "angle_in_degrees"):
            checks.flag(name, getattr(self, name))


class Keypoints:
    """One sample's keypoints, checked against its image."""

    def __init__(self, key: str, value: Any, params: KeypointParams, size: Size) -> None:
        self._params = params
        self._table = Annotations.read(key, value, [_NAMES[letter] for letter in params.format])
        self._xy = [params.format.index("x"), params.format.index("y")]
        self._points = self._table.coordinates[:, self._xy]
        if params.remove_invisible:
            self._pull_inside(key, size)

    def _pull_inside(self, key: str, size: Size) -> None:
        """Move points on the image's outer edge to the nearest pixel, so that a mere flip does not remove them."""
        points, sides = self._points, np.array(size[::-1])
        near = ((points > -1) & (points <= sides)).all(1)
        if not near.all():
            number = int(near.argmin())
            raise DataError(
                f"Keypoint {number} of {key!r}, at x={points[number, 0]:g} and y={points[number, 1]:g}, is outside "
                f"the image. The image is {described(size)}, and the format is taken to be {self._params.format!r}. "
                "Check the format, or keep such points with KeypointParams(..., remove_invisible=False)."
            )
        self._points = np.where(_inside(points, size), points, points.clip(0, sides - 1))

    def moved(self, matrix: np.ndarray, size: Size, whole: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that stay in a frame of `size`, and for each given row whether it did."""
        linear, letters, values = matrix[:2, :2], self._params.format, self._table.coordinates.copy()
        values[:, self._xy] = points = self._points @ linear.T + (matrix[:2, 2] + (linear.sum(1) - 1) / 2)
        if "s" in letters:
            values[:, letters.index("s")] *= np.hypot(*linear).max()
        if "a" in letters:
            turn = 360.0 if self._params.angle_in_degrees else 2 * np.pi
            radians = values[:, letters.index("a")] * (2 * np.pi / turn)
            right, down = linear @ np.array([np.cos(radians), -np.sin(radians)])
            # Rounded first, or an angle a hair below zero would become a full turn.
            values[:, letters.index("a")] = np.round(np.arctan2(-down, right) * (turn / (2 * np.pi)), 12) % turn
        kept: Any = (_inside(points, size) | (not self._params.remove_invisible)).all(axis=1)
        return self._table.written(values, kept, whole and "a" not in letters), kept


def _inside(points: np.ndarray, size: Size) -> np.ndarray:
    return (points >= -0.5) & (points <= np.subtract(size[::-1], 0.5))
