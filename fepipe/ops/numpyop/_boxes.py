"""Bounding boxes: their formats, the checks on them, and how they follow a coordinate map."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.keys import parse_keys
from fepipe.errors import DataError
from fepipe.ops.numpyop._annotations import Annotations, Kept
from fepipe.ops.numpyop._maps import Size, described

# An overshoot of this many pixels comes from rounding or 1-based counting, however small the image is.
_ROUNDING_PIXELS = 1.0
# What is thinner than this many pixels is float error, and no part of an object.
_SLIVER = 1e-3


@dataclass(frozen=True)
class _Format:
    """`anchor` is where in the box the first two numbers lie when the last two are its size, and otherwise None."""

    names: tuple[str, ...]
    in_pixels: bool
    anchor: float | None = None

    def __str__(self) -> str:
        return f"{', '.join(self.names)} {'in pixels' if self.in_pixels else 'as fractions of the image'}"

    def to_corners(self, boxes: np.ndarray, size: Size) -> np.ndarray:
        if self.anchor is not None:
            start = boxes[:, :2] - self.anchor * boxes[:, 2:]
            boxes = np.hstack([start, start + boxes[:, 2:]])
        return boxes if self.in_pixels else boxes * far_corner(size)

    def from_corners(self, corners: np.ndarray, size: Size) -> np.ndarray:
        if self.anchor is not None:
            sides = _sides(corners)
            corners = np.hstack([corners[:, :2] + self.anchor * sides, sides])
        return corners if self.in_pixels else corners / far_corner(size)


FORMATS = {
    "pascal_voc": _Format(("x_min", "y_min", "x_max", "y_max"), True),
    "albumentations": _Format(("x_min", "y_min", "x_max", "y_max"), False),
    "coco": _Format(("x_min", "y_min", "width", "height"), True, 0.0),
    "yolo": _Format(("x_centre", "y_centre", "width", "height"), False, 0.5),
}


@dataclass(frozen=True)
class BboxParams:
    """How a geometric op reads boxes, and when it removes one. A box with nothing left in the frame always goes.

    `bbox_params` takes one of these, any object with its attributes, or just the name of a format:

    | Format | Coordinates | Unit |
    |---|---|---|
    | `pascal_voc` | x_min, y_min, x_max, y_max | pixels; the whole image is (0, 0, W, H) |
    | `coco` | x_min, y_min, width, height | pixels |
    | `albumentations` | x_min, y_min, x_max, y_max | fractions of the image |
    | `yolo` | x_centre, y_centre, width, height | fractions of the image |

    A moved box encloses the old one and is clipped to the frame. A given box with no area is removed with a warning.
    One that is not finite or has a negative side is an error, and so are fractions in a format that counts pixels.

    Args:
        label_fields: keys with one entry for each box, which lose an entry when its box goes.
        min_area: the least area, in output pixels, of a box that stays. `min_width` and `min_height` are alike.
        min_visibility: the least share of a box's area that must be left in the frame.
        max_overshoot: how far a given box may reach past the image and be clipped, as a share of the image's side.
            One pixel is always allowed. A box that reaches further is an error.
        instance_masks: the entries of `masks_in` belong to the boxes one by one, and go when they go. Set it to
            False for other masks.
    """

    format: str
    label_fields: Sequence[str] | None = None
    min_area: float = 0.0
    min_visibility: float = 0.0
    min_width: float = 0.0
    min_height: float = 0.0
    _: KW_ONLY
    max_overshoot: float = 0.05
    instance_masks: bool = True

    def __post_init__(self) -> None:
        checks.one_of("The box format", self.format, FORMATS)
        parse_keys(self.label_fields)
        for name in ("min_area", "min_width", "min_height", "max_overshoot"):
            checks.number(name, getattr(self, name), 0)
        checks.number("min_visibility", self.min_visibility, 0, 1)
        checks.flag("instance_masks", self.instance_masks)


def far_corner(size: Size) -> np.ndarray:
    """Return the largest value of each of x_min, y_min, x_max and y_max."""
    return np.array(size[::-1] * 2, np.float64)


def _sides(corners: np.ndarray) -> np.ndarray:
    return np.asarray(corners[:, 2:] - corners[:, :2])


class Boxes:
    """One sample's boxes, checked against its image.

    Attributes:
        corners: x_min, y_min, x_max and y_max in pixels, clipped to the image.
    """

    def __init__(self, key: str, value: object, params: BboxParams, size: Size) -> None:
        self._params = params
        self._format = FORMATS[params.format]
        self._table = Annotations.read(key, value, self._format.names)
        with np.errstate(invalid="ignore"):
            corners = self._format.to_corners(self._table.coordinates, size)
            self._check(key, corners, size)
        self.corners = corners.clip(0, far_corner(size))
        if not _sides(self.corners).all():
            warn(f"{key!r} holds a box with no area inside the image, which is removed with its labels.")

    def _check(self, key: str, corners: np.ndarray, size: Size) -> None:
        limits = far_corner(size)
        given = self._table.coordinates
        slack = np.maximum(self._params.max_overshoot * limits, _ROUNDING_PIXELS)
        faults = {
            "is not finite": ~np.isfinite(corners),
            "has a negative width or height": _sides(corners) < 0,
            "reaches far outside the image": (corners < -slack) | (corners > limits + slack),
        }
        for fault, found in faults.items():
            if found.any():
                number = int(found.any(1).argmax())
                advice = " BboxParams(max_overshoot=...) clips more." if "outside" in fault else ""
                raise DataError(
                    f"Box {number} of {key!r}, ({', '.join(f'{value:g}' for value in given[number])}), {fault}. The "
                    f"image is {described(size)}, and the format is taken to be {self._params.format!r}: "
                    f"{self._format}. Check the format, and that the boxes were made for this image.{advice}"
                )
        are_fractions = (given % 1).any() and given.max() <= 1 and given[:, :2].min(1).max() > 0
        if self._format.in_pixels and are_fractions:
            raise DataError(
                f"The boxes of {key!r} are all within 0..1, but the format {self._params.format!r} counts in pixels. "
                "For fractions of the image, set bbox_params to 'yolo' or 'albumentations'."
            )

    def moved(self, matrix: np.ndarray, size: Size, whole: bool, ellipse: bool) -> tuple[np.ndarray, Kept]:
        """Return the rows that stay in a frame of `size`, and where they come from.

        Each new box encloses the old one, or with `ellipse` the ellipse inside the old one.
        """
        linear = matrix[:2, :2]
        given = _sides(self.corners)
        centres = (self.corners[:, :2] + self.corners[:, 2:]) / 2 @ linear.T + matrix[:2, 2]
        reach = (np.sqrt(given**2 @ linear.T**2) if ellipse else given @ np.abs(linear.T)) / 2
        corners = np.hstack([centres - reach, centres + reach]).clip(0, far_corner(size))
        sides = _sides(corners)
        least_area = np.maximum(self._params.min_area, self._params.min_visibility * 4 * reach.prod(1))
        kept = Kept.where(
            given.all(1)
            & (sides > _SLIVER).all(1)
            & (sides + _SLIVER >= (self._params.min_width, self._params.min_height)).all(1)
            & (sides.prod(1) + _SLIVER >= least_area)
        )
        coordinates = self._format.from_corners(corners, size)
        return self._table.written(coordinates, kept, whole and self._format.in_pixels), kept
