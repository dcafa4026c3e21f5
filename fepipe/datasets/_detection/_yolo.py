"""YOLO's text format: a file for each image, and a line for each object."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fepipe._core import checks
from fepipe._core.blame import quoted, warn
from fepipe._core.files import PathLike
from fepipe._core.values import MEDIA_FAMILIES
from fepipe.datasets._detection._objects import DetectionDataset, Instance, Picture, size_of, stores_for_ops
from fepipe.datasets._folders import DirDataset
from fepipe.datasets._paths import SPLIT_NAME, existing_path
from fepipe.errors import DataError

_NOT_LABELS = {"classes", "labels", "readme", "train", "val", "valid", "test"}
_READINGS = (
    "A box has 5: the class, the centre's x and y, the width and the height. Pass polygons=True for outlines, or "
    "keypoint_shape=(count, 2 or 3) for keypoints. A sixth is a detector's confidence, and must be removed"
)


def _text(path: Path) -> str:
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise DataError(f"{path} is not text in UTF-8 or UTF-16: {error}. Save it as UTF-8.") from None


def _names(given: PathLike | Sequence[str] | Mapping[int, str]) -> dict[int, str]:
    if isinstance(given, str | os.PathLike):
        path = Path(existing_path("class_names", given, "file"))
        if not _text(path).strip():
            raise DataError(f"{path} is empty, but should hold the names of the classes.")
        if path.suffix.lower() not in (".yaml", ".yml"):
            return dict(enumerate(line.strip() for line in _text(path).rstrip().splitlines()))
        import yaml

        try:  # This loader leaves a class called "no" or "1.10" as text.
            names = yaml.load(_text(path), yaml.BaseLoader)["names"]
            return dict(enumerate(names)) if isinstance(names, list) else {int(n): name for n, name in names.items()}
        except (yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise DataError(f"{path} must be YAML with a list or a dict under 'names' ({error!r:.200}).") from None
    return dict(given if isinstance(given, Mapping) else enumerate(given))


def _numbers(line: str) -> list[float]:
    """Where spaces part the numbers, a comma inside one is a decimal comma."""
    cells = [cell.strip(",") for cell in re.split(r"[\s;]+", line.strip("; "))]
    cells = line.rstrip(",").split(",") if len(cells) < 5 and "," in line else cells
    return [float(cell.replace(",", ".")) for cell in cells if cell]


def _instance(line: str, size: tuple[int, int], polygons: bool, shape: Sequence[int]) -> Instance:
    label, *values = _numbers(line)
    count, width = shape or (0, 2)
    is_polygon = polygons and not count and len(values) >= 6 and len(values) % 2 == 0
    if not is_polygon and len(values) != 4 + count * width:
        raise ValueError(f"it has {len(values) + 1} numbers, not {5 + count * width}. {_READINGS}")
    if not math.isfinite(sum(values)) or not (label >= 0 and label % 1 == 0):
        raise ValueError("it must have a whole number from 0 for the class, and then finite numbers")
    places = values if is_polygon else values[:4]
    points = [[*values[start : start + width], 2.0][:3] for start in range(4, 4 + count * width, width)]
    if min(places) < -0.5 or max(places + [place for x, y, seen in points if seen for place in (x, y)]) > 1.5:
        raise ValueError("its numbers must be fractions of the image's width and height, and not pixels")
    pixels = [value * size[1 - number % 2] for number, value in enumerate(places)]
    if is_polygon:
        left, top = min(pixels[::2]), min(pixels[1::2])
        return Instance((left, top, max(pixels[::2]) - left, max(pixels[1::2]) - top), int(label), [pixels])
    if min(pixels[2:]) < 0:
        raise ValueError("its width or height is negative")
    box = (pixels[0] - pixels[2] / 2, pixels[1] - pixels[3] / 2, *pixels[2:])
    # With no visibility, a point that is not labelled is written at 0, 0 or below.
    placed = [(x * size[1], y * size[0], seen * (width == 3 or max(x, y) > 0)) for x, y, seen in points]
    return Instance(box, int(label), None, [value for point in placed for value in point])


def _label_path(image: Path, root: Path, label_root: Path | None) -> Path:
    if label_root is not None:
        return (label_root / image.relative_to(root)).with_suffix(".txt")
    for folder in image.parents:
        if folder.name.lower() == "images":
            twin = folder.with_name("labels" if folder.name.islower() else "Labels")
            mirrored = (twin / image.relative_to(folder)).with_suffix(".txt")
            return mirrored if mirrored.parent.is_dir() else image.with_suffix(".txt")
    return image.with_suffix(".txt")


class YOLODataset(DetectionDataset):
    """Images and their objects, from YOLO's text files. Samples are as COCODataset gives them, in pixels too.

    An image with an empty file of labels, or with none, has no object. "image_id" is its place among the sorted files.

    Args:
        image_dir: the images of one split.
        label_dir: by default, the same path with "labels" for its last "images", or else the images' own folder.
        class_names: a list, a dict by label, a text file with one on each line, or a data.yaml. With them, a label
            that has no name raises an error.
        polygons: lines of more than 5 numbers are outlines, as for segmentation or rotated boxes.
        masks: draw these outlines as "mask". It implies `polygons`.
        keypoint_shape: (count, 2) or (count, 3), as `kpt_shape` in data.yaml. It adds "keypoint" and "skeleton".

    Attributes:
        class_names: {label: name}, or empty.
    """

    def __init__(
        self,
        image_dir: PathLike,
        label_dir: PathLike | None = None,
        *,
        class_names: PathLike | Sequence[str] | Mapping[int, str] = (),
        polygons: bool = False,
        masks: bool = False,
        keypoint_shape: tuple[int, int] | None = None,
    ) -> None:
        root = Path(existing_path("YOLODataset", image_dir, "folder"))
        label_root = None if label_dir is None else Path(existing_path("YOLODataset", label_dir, "folder"))
        polygons = checks.flag("polygons", polygons) | checks.flag("masks", masks)
        shape = () if keypoint_shape is None else checks.pair("keypoint_shape", keypoint_shape, "(count, 2 or 3)")
        for name, number, *bounds in zip(("count", "width"), shape, (1, 2), (math.inf, 3), strict=False):
            checks.whole_number(f"The {name} in keypoint_shape", number, *bounds)
        self.class_names = _names(class_names)
        images = [Path(path) for path in DirDataset(root, file_extension=MEDIA_FAMILIES["image"].split())["x"]]
        folders = {part.lower() for image in images for part in image.relative_to(root).parts[:-1]}
        if len(splits := {name for name in folders if SPLIT_NAME.match(name)}) > 1:
            raise DataError(f"{root} holds the splits {quoted(splits)}. Give each a dataset of its own.")
        files = [_label_path(image, root, label_root) for image in images]
        there = {path for folder in {file.parent for file in files} for path in folder.glob("[!.]*.[tT][xX][tT]")}
        found = {path.with_suffix(".txt"): path for path in there}
        if found.keys().isdisjoint(files):
            raise DataError(f"No image in {root} has labels, such as {files[0]}. Pass their folder as label_dir.")
        if stray := sorted(path for path in found.keys() - files if path.stem.split(".")[0].lower() not in _NOT_LABELS):
            warn(f"{len(stray)} file(s) of labels, such as {stray[0]}, have no image of that name in {root}.")
        pictures = [Picture(str(image), number, size_of(str(image))) for number, image in enumerate(images)]
        for picture, file in zip(pictures, files, strict=True):
            for number, line in enumerate(_text(found[file]).splitlines() if file in found else (), 1):
                if not (line := line.partition("#")[0].strip()):
                    continue
                try:
                    picture.objects.append(thing := _instance(line, picture.size, polygons, shape))
                    if masks and thing.outline is None:
                        raise ValueError("it is a box, with no outline to draw a mask from")
                    if self.class_names and thing.label not in self.class_names:
                        raise ValueError(f"class_names has only the labels up to {max(self.class_names)}")
                except ValueError as error:
                    raise DataError(f"Line {number} of {found[file]}, {line!r:.60}: {error}.") from None
        if not any(each.objects for each in pictures):
            warn(f"All files of labels for {root} are empty, so every image counts as background.")
        super().__init__(pictures, stores_for_ops(pictures, masks, bool(shape), False))
