"""Read what users hand to a display: images, masks, boxes, keypoints and text, in any layout and dtype."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from fepipe._core.values import is_from, map_leaves
from fepipe.backends._conversion import to_numpy
from fepipe.errors import DataError, ShapeError

_CHANNELS = (1, 3, 4)
# Each mark has coordinates, a label, and the number of its colour.
Labelled = list[tuple[np.ndarray, str, int]]
ClassNames = Sequence[str] | Mapping[int, str]


@dataclass
class Masks:
    """Regions that each get a colour, or one map of continuous values."""

    shape: tuple[int, ...]
    regions: dict[int, tuple[np.ndarray, str]] = field(default_factory=dict)
    heat: np.ndarray | None = None


def numbers(name: str, value: object) -> np.ndarray:
    try:
        array = np.array(map_leaves(to_numpy, value))
    except ValueError:
        raise ShapeError(f"The parts of {name} differ in shape. Give one display for each.") from None
    if array.dtype.kind == "V" and array.dtype.names is None:  # bfloat16
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        advice = " Read a file with ReadImage first." if array.dtype.kind == "U" else ""
        raise DataError(f"{name} must hold real numbers, but is {value!r:.60} ({array.dtype}).{advice}")
    return array


def read_text(value: object) -> str:
    value = map_leaves(to_numpy, value)
    if isinstance(value, np.ndarray | np.generic):
        if value.size != 1:
            return np.array2string(np.asarray(value), precision=3, threshold=30, suppress_small=True)
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def read_image(value: object) -> np.ndarray:
    """Return (H, W) or (H, W, 3 or 4). Where both ends could be the channels, only torch's come first."""
    image = numbers("image", value)
    if image.ndim == 3 and len(image) in _CHANNELS and (is_from("torch", value) or image.shape[2] not in _CHANNELS):
        image = image.transpose(1, 2, 0)
    if not image.size or not (image.ndim == 2 or (image.ndim == 3 and image.shape[2] in _CHANNELS)):
        raise ShapeError(
            f"An image must be (height, width), or have 1, 3 or 4 channels, but has the shape {image.shape}. "
            "ImageDisplay takes one sample, and BatchDisplay a batch."
        )
    return image[..., 0] if image.shape[2:] == (1,) else image


def to_unit_range(image: np.ndarray) -> np.ndarray:
    """Keep the brightness of an image in 0..1 or of bytes, and stretch any other. NaN and infinity stay."""
    values = image.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    # Grey bytes that are all small are class ids or counts, which would be black.
    if image.dtype == np.uint8 and (image.ndim == 3 or high >= 32):
        return values / 255
    if low >= 0 and high <= 1:
        return values
    return (values / 2 - low / 2) / (high / 2 - low / 2) if high > low else values * (0.5 / high)


def split_labels(value: object) -> tuple[Any, list[str] | None]:
    """Take `(values, labels)` apart."""
    if isinstance(value, tuple) and len(value) == 2:
        labels = np.array(map_leaves(to_numpy, value[1]), dtype=object).reshape(-1)
        if all(isinstance(label, str | bytes) for label in labels):
            return value[0], [read_text(label) for label in labels]
    return value, None


def _one_label_each(name: str, labels: list[str] | None, count: int) -> list[str]:
    if labels is not None and len(labels) != count:
        raise ShapeError(f"There are {count} {name}, but {len(labels)} labels for them.")
    return labels or [""] * count


def read_masks(value: object, size: tuple[int, ...] | None, threshold: float | None) -> Masks | None:
    value, labels = split_labels(value)
    given = masks = numbers("masks", value)
    if not masks.size:
        return None
    if masks.ndim == 4 and 1 in (masks.shape[1], masks.shape[3]):
        masks = masks.squeeze(3 if masks.shape[3] == 1 else 1)
    elif masks.ndim == 2:
        masks = masks[None]
    elif masks.ndim == 3 and masks.shape[1:] != size and (size is not None or masks.shape[2] < len(masks)):
        masks = masks.transpose(2, 0, 1)
    if masks.ndim != 3 or size not in (None, masks.shape[1:]):
        image = f", and the image's size is {size}" if size else ""
        raise ShapeError(f"masks must be (height, width) or a stack of them, but have the shape {given.shape}{image}.")
    first = masks[0]
    if len(masks) > 1 or threshold is not None:
        chosen = masks > (0.5 if threshold is None else threshold)
        names = _one_label_each("masks", labels, len(masks))
        return Masks(first.shape, dict(enumerate(zip(chosen, names, strict=True))))
    ids = np.unique(first)
    if len(ids) > 256 or not np.isfinite(ids).all() or (ids != ids.astype(np.int64)).any():
        return Masks(first.shape, heat=to_unit_range(first))
    # One label names the foreground; several are indexed by class id.
    by_id = dict.fromkeys(ids.tolist(), labels[0]) if labels and len(labels) == 1 else dict(enumerate(labels or ()))
    unnamed = "{}" if ids[-1] > 1 else ""
    regions = {int(n) - 1: (first == n, by_id.get(n, unnamed.format(int(n)))) for n in ids.tolist() if n}
    return Masks(first.shape, regions)


def _describe_box(rest: Sequence[Any], names: Mapping[int, str], min_score: float) -> tuple[str | None, int | None]:
    """Return the label, or None for a box that is not to be drawn, and the class. `rest` follows the coordinates."""
    if not (0 < len(rest) <= 3 and all(isinstance(cell, Real) for cell in rest) and float(rest[0]).is_integer()):
        return " ".join(map(read_text, rest)), None
    label, *more = map(float, rest)
    name = str(names.get(int(label), int(label)))
    if len(more) == 2 and more[0] in (0, 1) and more[1] > 1:  # An area, and not the 0 or 1 that selects a detection.
        return f"{name} crowd" if more[0] else name, int(label)
    if more and (more[0] < min_score or more[1:] == [0]):
        return None, None
    return " ".join([name, *(f"{score:.2f}" for score in more[:1])]), int(label)


def read_marks(
    name: str, value: object, fields: tuple[str, ...], class_names: ClassNames = (), min_score: float | None = None
) -> Labelled:
    """Read rows of coordinates. Each may end in a label, or all may come as `(rows, labels)`."""
    value, labels = split_labels(value)
    rows = map_leaves(to_numpy, value)
    try:
        rows = [rows] if len(rows) and np.isscalar(rows[0]) else rows
        coordinates = np.array([list(row[: len(fields)]) for row in rows], float).reshape(len(rows), len(fields))
    except (ValueError, TypeError, IndexError):
        raise ShapeError(
            f"Each of {name} must be ({', '.join(fields)}) with an optional label, but they are {value!r:.80}."
        ) from None
    names = class_names if isinstance(class_names, Mapping) else dict(enumerate(class_names))
    has_visibility = all(len(row) == 3 and isinstance(row[2], Real) and row[2] in (0, 1, 2) for row in rows)
    marks = []
    for number, (row, given) in enumerate(zip(rows, _one_label_each(name, labels, len(rows)), strict=True)):
        if len(fields) == 4:
            label, kind = _describe_box(row[4:], names, -np.inf if min_score is None else min_score)
            is_padding = bool((coordinates[number, 2:] <= 0).all())
        elif has_visibility:
            label, kind, is_padding = "", None, not row[2]
        else:
            label, kind, is_padding = " ".join(map(read_text, row[2:])), None, False
        if label is not None and not is_padding and np.isfinite(coordinates[number]).all():
            marks.append((coordinates[number], given or label, number if kind is None else kind))
    return marks
