"""The test that masks and boxes go where the image goes.

A rectangle is marked in the mask and the boxes. One image is bright in its left half and another in its right half, so
the two have the same statistics, and after the same draws they differ just where the rectangle has gone.
"""

from dataclasses import dataclass
from typing import Any, cast

import cv2
import numpy as np

from fepipe._core.blame import quoted
from fepipe._core.values import Keys
from fepipe.debug._check._annotations import as_image, is_mask
from fepipe.debug._check._recording import is_numbers
from fepipe.debug._op_check._trial import Outcome, Trial, described, failed, not_applicable, passed
from fepipe.errors import ConfigError
from fepipe.ops.numpyop._base import NumpyOp
from fepipe.ops.numpyop._boxes import FORMATS

# Left, top, right and bottom, as shares of the image. No flip or turn leaves it in place. The later ones are for
# crops that leave out the first.
_MARKS = np.array([[0.55, 0.12, 0.9, 0.42], [0.36, 0.47, 0.54, 0.59], [0.06, 0.04, 0.2, 0.14], [0.1, 0.7, 0.4, 0.9]])
_FEWEST_PIXELS = 8
_MOST_OUTSIDE = 0.1


@dataclass
class Roles:
    image: str | None
    masks: list[str]
    boxes: list[str]
    box_format: str | None


class _Patch:
    """Where the rectangle is in an image.

    Attributes:
        slack: how many pixels it may be off, through rounding and by the width of its blurred edge.
    """

    def __init__(self, gap: np.ndarray, threshold: float) -> None:
        self.pixels = gap > threshold
        self.shape = gap.shape
        edge = np.count_nonzero(gap > threshold / 3) ** 0.5 - np.count_nonzero(self.pixels) ** 0.5
        self.slack = max(2, round(max(gap.shape) / 50)) + int(edge / 2)

    def pieces_at(self, covered: np.ndarray) -> np.ndarray:
        """Leave out the copies that a mirrored border adds, which get no box."""
        _, pieces = cv2.connectedComponents(self.pixels.astype(np.uint8))
        own = np.isin(pieces, pieces[self.pixels & covered])
        return own if own.any() else self.pixels


def _plane(value: object) -> np.ndarray | None:
    """Return a view as (height, width, channel). Axes of length 1 do not count."""
    return as_image(value.squeeze() if is_numbers(value) else value)


def _rows(value: object) -> np.ndarray | None:
    try:
        return np.array([list(row)[:4] for row in np.atleast_2d(np.asarray(value, object))], float).reshape(-1, 4)
    except (TypeError, ValueError):
        return None


def _corners(value: object, name: str, size: tuple[int, ...]) -> np.ndarray | None:
    """Return them in pixels, if the boxes lie within the image when they are read in that format."""
    if (rows := _rows(value)) is None:
        return None
    corners = FORMATS[name].to_corners(rows, (size[0], size[1]))
    is_within = (corners > -2).all() and (corners[:, 2:] < 1.02 * np.array(size[1::-1]) + 1).all()
    is_in_unit = not len(rows) or FORMATS[name].in_pixels == (rows.max() > 1.5)
    return corners if is_within and is_in_unit and (corners[:, 2:] >= corners[:, :2]).all() else None


def roles_in(trial: Trial, given: Roles) -> Roles:
    """Fill in what the user has not named."""
    sample = trial.sample
    planes = {key: plane for key, value in sample.items() if (plane := _plane(value)) is not None}
    if wrong := [key for key in (*filter(None, [given.image]), *given.masks) if key not in planes]:
        raise ConfigError(f"image and masks must name arrays of at least 8 by 8 pixels, which {quoted(wrong)} is not.")
    if wrong := [key for key in given.boxes if _rows(sample.get(key)) is None]:
        raise ConfigError(f"boxes must name rows that start with four numbers, which {quoted(wrong)} is not.")
    by_detail = sorted(planes.keys() - set(given.masks), key=lambda key: (-len(np.unique(planes[key])), key))
    if not by_detail:
        return given
    first = planes[given.image or by_detail[0]]

    def is_of_labels(key: str) -> bool:
        is_grey = planes[key].shape == (*first.shape[:2], 1) and first.shape[2] > 1 and sample[key].dtype.kind != "f"
        return planes[key] is not first and (is_mask(planes[key], first) or is_grey)

    masks = given.masks or list(filter(is_of_labels, by_detail))
    images = [key for key in by_detail if key not in masks]
    image = given.image or next((key for key in images if key in trial.op.inputs), images[0])
    tables = (key for key, value in sample.items() if key not in planes and _is_table(value))
    boxes = [key for key in tables if any(_corners(sample[key], name, first.shape) is not None for name in FORMATS)]
    stated = (params.format for op in trial.every_op if (params := getattr(op, "bbox_params", None)))
    return Roles(image, masks, given.boxes or boxes, given.box_format or next(stated, None))


def _is_table(value: Any) -> bool:
    rows = value if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 2 else ()
    return len(rows) > 0 and all(isinstance(row, list | tuple | np.ndarray) and len(row) in (4, 5, 6) for row in rows)


def _painted(like: np.ndarray, background: object, mark: object, corners: np.ndarray) -> np.ndarray:
    array = np.full(like.shape, background, like.dtype)
    plane = cast(np.ndarray, _plane(array))
    left, top, right, bottom = np.round(corners * np.tile(plane.shape[1::-1], 2)).astype(int)
    plane[top:bottom, left:right] = mark
    return array


def _boxes_like(boxes: Any, name: str, size: tuple[int, ...], place: np.ndarray) -> object:
    corners = np.round(place * np.tile(size[1::-1], 2))
    row = FORMATS[name].from_corners(corners[None], (size[0], size[1]))[0]
    if isinstance(boxes, np.ndarray):
        marked = boxes.copy()
        marked[..., :4] = row
        return marked
    if np.iterable(boxes[0]):
        return [_boxes_like(each, name, size, place) for each in boxes]
    return type(boxes)([*row.tolist(), *boxes[4:]])


def _output_of(trial: Trial, key: str) -> str:
    paired = dict(zip(trial.op.inputs, trial.op.outputs, strict=False))
    return key if key in trial.op.outputs else paired.get(key, key)


def _sightings(trial: Trial, roles: Roles, box_format: str | None, place: np.ndarray) -> list[tuple[int, _Patch, Keys]]:
    """Return each draw in which the rectangle can be seen: its seed, where it is, and the sample."""
    key = str(roles.image)
    image = trial.sample[key]
    size = cast(np.ndarray, _plane(image)).shape
    marked = dict(trial.sample)
    for mask in roles.masks:
        labels = np.unique(marked[mask])
        marked[mask] = _painted(marked[mask], 0, next(iter(labels[labels > 0]), 1), place)
    marked |= {name: _boxes_like(marked[name], box_format, size, place) for name in roles.boxes if box_format}
    low, high = float(np.nanmin(image)), float(np.nanmax(image))
    low, high = (low, high) if low < high else (0, 1 if image.dtype.kind == "f" else 127)
    levels = (
        (low + 0.2 * (high - low), low + 0.7 * (high - low))
        if high - low > 4 or image.dtype.kind == "f"
        else (low, high)
    )
    middle = place[::2].mean()
    halves = np.where([[0, 0, 1, 0], [1, 0, 0, 0]], middle, place)
    pairs = zip(*(trial.runs(marked | {key: _painted(image, *levels, half)}) for half in halves), strict=True)
    gaps = []
    for seed, (one, two) in enumerate(pairs):
        planes = [_plane((each or {}).get(_output_of(trial, key))) for each in (one, two)]
        if one and planes[0] is not None and planes[1] is not None and planes[0].shape == planes[1].shape:
            gaps.append((seed, np.nan_to_num(np.abs(planes[0].astype(float) - planes[1])).max(2), one))
    # A faint trace is the edge of a rectangle that has left the frame.
    faint = max((gap.max() for _, gap, _ in gaps), default=0) / 3
    seen = [(seed, _Patch(gap, max(faint, 0.6 * gap.max())), after) for seed, gap, after in gaps]
    return [entry for entry in seen if entry[1].pixels.sum() >= _FEWEST_PIXELS]


def _astray(seen: np.ndarray, covered: np.ndarray, slack: int) -> str | None:
    near = cv2.dilate(covered.astype(np.uint8), np.ones((2 * slack + 1, 2 * slack + 1), np.uint8)).astype(bool)
    if np.mean(~near[seen]) <= _MOST_OUTSIDE:
        return None

    def extent(pixels: np.ndarray) -> str:
        rows, columns = np.nonzero(pixels)
        return f"at x {columns.min()}-{columns.max()}, y {rows.min()}-{rows.max()}" if len(rows) else "nowhere"

    return f"a marked patch is {extent(seen)} in the image, and {extent(covered)} in"


def _mask_fault(trial: Trial, key: str, seen: _Patch, after: Keys) -> str | None:
    name = _output_of(trial, key)
    if (mask := _plane(after.get(name))) is None:
        return None
    if mask.shape[:2] != seen.shape and name not in trial.op.outputs:
        others = (_plane(value) for other, value in trial.sample.items() if other != key)
        if any(plane is not None and plane.shape[:2] == mask.shape[:2] for plane in others):
            return f"the image becomes {seen.shape[0]} by {seen.shape[1]}, and {key!r} keeps its size"
    labels = np.unique(trial.sample[key])
    mark = next(iter(labels[labels > 0]), 1)
    covered = (mask == mark).any(2) if (mask == mark).any() else mask[..., -1] > min(mask.min(), 0)
    covered = cv2.resize(covered.astype(np.uint8), seen.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return (fault := _astray(seen.pixels, covered, seen.slack)) and f"{fault} {name!r}"


def _box_fault(trial: Trial, name: str, box_format: str, seen: _Patch, after: Keys) -> str | None:
    if name not in after:
        return None
    if (rows := _rows(after[name])) is None:
        return f"{name!r} no longer holds boxes"
    corners = FORMATS[box_format].to_corners(rows, (seen.shape[0], seen.shape[1]))
    down, across = np.indices(seen.shape) + 0.5
    inside = [(left <= across) & (across <= right) & (top <= down) & (down <= low) for left, top, right, low in corners]
    covered = np.any([np.zeros(seen.shape, bool), *inside], 0)
    is_cut = covered[1:-1, 1:-1].sum() < covered.sum() < seen.pixels.sum() / 2
    if not inside or (is_cut and name in trial.op.outputs):  # Little or nothing of the rectangle is in the frame.
        return None
    fault = _astray(seen.pieces_at(covered), covered, seen.slack)
    around = int(seen.pixels.any(0).sum() + 2) * int(seen.pixels.any(1).sum() + 2)
    is_whole = seen.pixels[1:-1, 1:-1].sum() == seen.pixels.sum() > 0
    if not fault and is_whole and len(inside) == 1 and name in trial.op.outputs and covered.sum() > 2 * around:
        return f"the box in {name!r}, read as {box_format}, has grown to over twice the patch that it marked"
    return fault and f"{fault} {name!r}, read as {box_format}"


def _with_format(trial: Trial, roles: Roles, box_format: str | None) -> Outcome:
    try:
        sightings = next(filter(None, (_sightings(trial, roles, box_format, place) for place in _MARKS)), [])
    except Exception as error:
        return not_applicable(f"on an image with a marked patch it raises {described(error)}")
    if not sightings:
        return not_applicable(f"a patch that is marked in {roles.image!r} cannot be found in an image afterwards")
    faults = [(seed, _mask_fault(trial, key, seen, after)) for seed, seen, after in sightings for key in roles.masks]
    for name in (_output_of(trial, key) for key in roles.boxes if box_format):
        # The op may change their format.
        others = [
            each
            for each in (FORMATS if name in trial.op.outputs and not roles.box_format else ())
            if all(_corners(after.get(name), each, seen.shape) is not None for _, seen, after in sightings)
        ]
        readings = [
            [(seed, _box_fault(trial, name, str(each), seen, after)) for seed, seen, after in sightings]
            for each in (box_format, *others)
        ]
        faults += next((each for each in readings if not any(fault for _, fault in each)), readings[0])
    for seed, fault in faults:
        if fault:
            return failed(f"with seed={seed}, {fault}. Move them together, by the same random choices.")
    read_as = f", with boxes read as {box_format}" if box_format else ""
    return passed(f"{quoted([*roles.masks, *roles.boxes])} stayed on {roles.image!r} in {len(sightings)} runs{read_as}")


def keeps_annotations(trial: Trial, roles: Roles) -> Outcome:
    if not isinstance(trial.op, NumpyOp):
        return not_applicable("it is tested for NumpyOps alone")
    if roles.image is None or not (roles.masks or roles.boxes):
        return not_applicable("no image with a mask or boxes was found in the sample; name them in masks= or boxes=")
    if _output_of(trial, roles.image) != roles.image and set(trial.op.inputs).isdisjoint(roles.masks + roles.boxes):
        return not_applicable(f"it writes a new key, and leaves {roles.image!r} with its masks and boxes")
    if not trial.repeats:
        return not_applicable("it needs an op that can be replayed")
    size = cast(np.ndarray, _plane(trial.sample[roles.image])).shape
    fitting = [name for name in FORMATS if all(_corners(trial.sample[x], name, size) is not None for x in roles.boxes)]
    formats = [None] if not roles.boxes else [roles.box_format] if roles.box_format else fitting
    outcomes = [_with_format(trial, roles, name) for name in formats]
    unread = not_applicable(f"{quoted(roles.boxes)} fit the image in no known format; name it in box_format=")
    return min(outcomes, key=lambda each: ["passed", "failed", "not applicable"].index(each.status), default=unread)
