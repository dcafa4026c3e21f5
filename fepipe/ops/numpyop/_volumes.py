"""A geometric op moves a volume as one image, whose channels are all the axes outside the plane."""

import numpy as np

from fepipe._core import checks
from fepipe.errors import ShapeError
from fepipe.ops.numpyop._stack import Column, Stack
from fepipe.ops.numpyop._steps import Shape

Plane = tuple[int, int]


def checked_plane(plane: Plane) -> Plane:
    rows, columns = (checks.whole_number("plane", axis, -8, 7) for axis in checks.pair("plane", plane, "of axes"))
    return rows, columns


class Volumes:
    """The samples of one key. `images` has them as (rows, columns, all else)."""

    def __init__(self, key: str, stack: Stack, plane: Plane) -> None:
        rank = len(stack.shape)
        self._axes = [axis % rank + 1 for axis in plane if -rank <= axis < rank]
        if len(set(self._axes)) < 2 or 0 in stack.shape:
            raise ShapeError(f"plane={plane} must name two axes of {key!r}, whose shape is {stack.shape}.")
        turned = np.moveaxis(stack.array(), self._axes, (1, 2))
        self._rest: Shape = turned.shape[3:]
        self.images = Stack(np.ascontiguousarray(turned).reshape(*turned.shape[:3], -1))

    def restored(self, moved: Column) -> Column:
        axes = [axis - 1 for axis in self._axes]
        return [np.moveaxis(image.reshape(*image.shape[:2], *self._rest), (0, 1), axes) for image in moved]


def volumes_in(arrays: dict[str, Stack], keys: dict[str, str], plane: Plane | None) -> dict[str, Volumes]:
    """Return those of the image and the mask, by role, that are to be moved as volumes."""
    if plane is not None:
        return {role: Volumes(keys[role], stack, plane) for role, stack in arrays.items()}
    found = {}
    for role, stack in arrays.items():
        if len(stack.shape) > 3:
            # Three axes are read as (height, width, channels), and that settles it for the same with one more.
            if not any(other.shape == stack.shape[:3] for other in arrays.values()):
                raise ShapeError(
                    f"{keys[role]!r} must be an image of two or three axes, but has shape {stack.shape}. For a volume, "
                    "name the axes of its rows and columns: plane=(0, 1) for (height, width, depth, channels), or "
                    "plane=(1, 2) for (depth, height, width, channels)."
                )
            found[role] = Volumes(keys[role], stack, (0, 1))
    return found
