"""COCO's JSON format."""

import json
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from fepipe._core import checks
from fepipe._core.blame import did_you_mean, quoted, warn
from fepipe._core.files import PathLike
from fepipe.datasets._detection._objects import DetectionDataset, Instance, Picture, size_of, stores_for_ops
from fepipe.datasets._paths import existing_path
from fepipe.errors import DataError, LabelError

CROWDS = ("drop", "mark", "keep")
_SIZES_CHECKED = 100


def _id(value: Any) -> int | str:
    """Tools write one id as 7, 7.0 or "7"."""
    if value is None or isinstance(value, list | dict):
        raise ValueError(f"{value!r:.40} is not an id")
    return int(value) if (value.isdecimal() if isinstance(value, str) else value % 1 == 0) else str(value)


def _numbers(name: str, values: Any, multiple: int) -> list[float]:
    numbers = list(map(float, values)) if isinstance(values, list) else [math.nan]
    if len(numbers) % multiple or not math.isfinite(sum(numbers)):
        raise ValueError(f"its {name} must be a list of numbers in groups of {multiple}, but is {values!r:.60}")
    return numbers


class CocoFile:
    """A file's images, by id, and the names of its categories. A faulty entry is refused by its place."""

    def __init__(self, reader: str, path: PathLike) -> None:
        self.path = existing_path(reader, path, "file")
        try:
            with open(self.path, "rb") as file:
                self._content = json.load(file)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{self.path} is not JSON in UTF-8 or UTF-16: {error}. Export it again.") from error
        if not isinstance(self._content, dict):
            raise DataError(f"{self.path} has no images, as a file of results has none. Pass the file of annotations.")
        if not self._content.get("images"):
            raise DataError(f"{self.path} has no images under 'images'. Its keys are {quoted(self._content):.200}.")
        self.pictures: dict[int | str, Picture] = {}
        self.names: dict[int, str] = {}
        self.read("images", self._add_picture)
        self.read("categories", self._add_category)

    def read(self, section: str, take: Callable[[Any], object]) -> None:
        for number, entry in enumerate(self._content.get(section) or ()):
            try:
                take(entry)
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
                fault = f"it has no {error}" if isinstance(error, KeyError) else error
                raise DataError(
                    f"Entry {number} of {section!r} in {self.path}: {fault}. It is {entry!r:.200}"
                ) from None

    def _add_picture(self, entry: Any) -> None:
        if (image_id := _id(entry["id"])) in self.pictures:
            raise ValueError("an earlier image has the same id, so their objects cannot be told apart")
        name = entry.get("file_name") or entry.get("coco_url") or entry["file_name"]
        height, width = (int(float(entry.get(side) or 0)) for side in ("height", "width"))
        self.pictures[image_id] = Picture(name.replace("\\", "/"), image_id, (height, width))

    def _add_category(self, entry: Any) -> None:
        name = str(entry.get("name") or entry["id"]).strip()
        if self.names.setdefault(int(entry["id"]), name) != name:
            raise ValueError("an earlier category has the same id")

    def picture_of(self, entry: Any) -> Picture:
        if (picture := self.pictures.get(_id(entry["image_id"]))) is None:
            raise ValueError("no image has its image_id")
        return picture

    def read_objects(self, masks: bool, keypoints: bool, crowds: str) -> None:
        def add(entry: Any) -> None:
            picture, box, label = self.picture_of(entry), _numbers("bbox", entry["bbox"], 4), int(entry["category_id"])
            if len(box) != 4 or min(box[2:]) < 0:
                raise ValueError("its bbox must be [x, y, width, height], with no negative size")
            if label != float(entry["category_id"]) or (self.names and label not in self.names):
                raise ValueError("no category has its category_id")
            crowd, area = int(int(entry.get("iscrowd") or 0) > 0), float(entry.get("area") or 0)
            if not crowd or crowds != "drop":
                outline = _outline(entry.get("segmentation"), picture.size) if masks else None
                points = _numbers("keypoints", entry.get("keypoints") or [], 3) if keypoints else ()
                picture.objects.append(Instance(box, label, outline, points, crowd, area))

        self.read("annotations", add)


def _outline(given: Any, size: tuple[int, int]) -> Any:
    if not given:
        raise ValueError("it has no segmentation to draw a mask from, so only boxes can be read")
    if isinstance(given, dict):
        runs = given["counts"] if isinstance(given["counts"], str) else list(map(int, given["counts"]))
        is_whole = isinstance(runs, str) or (sum(runs) == math.prod(size) and min(runs) >= 0)
        if tuple(map(int, given["size"])) != size or not is_whole:
            raise ValueError(f"its run lengths are not for an image of height and width {list(size)}")
        return {"size": size, "counts": runs}
    polygons = [_numbers("polygon", each, 2) for each in (given if isinstance(given[0], list) else [given])]
    if max(max(map(abs, polygon), default=0) for polygon in polygons) > 10 * max(size):
        raise ValueError(f"its polygon lies far outside the image, whose height and width are {list(size)}")
    return polygons


def _locate(file: CocoFile, folder: str) -> None:
    """A path from the machine that made the file is shortened from the front until it names a file here."""
    taken: dict[str, str] = {}
    for number, picture in enumerate(file.pictures.values()):
        name, parts = picture.path, picture.path.split("/")
        endings = (os.path.join(folder, *parts[start:]) for start in range(len(parts)))
        if (path := next(filter(os.path.isfile, endings), name if os.path.isabs(name) else "")) in taken:
            if taken[path] != name:
                raise DataError(f"{taken[path]!r} and {name!r} of {file.path} both lead to {path}. Check image_dir.")
        elif not os.path.isfile(path):
            raise DataError(
                f"{file.path} lists {name!r}, which is not in {folder}. Pass the images' folder as image_dir."
            )
        taken[path], picture.path = name, os.path.normpath(path)
        if not all(picture.size):
            picture.size = size_of(path)
        elif number % (len(file.pictures) // _SIZES_CHECKED + 1) == 0 and (size := size_of(path)) != picture.size:
            raise DataError(
                f"{file.path} gives {name!r} the height and width {picture.size}, but it has {size}, so its objects "
                "would be misplaced. Was it resized, or labelled without regard to its EXIF orientation?"
            )


def _review_boxes(file: CocoFile) -> None:
    boxes = [(thing.box, picture) for picture in file.pictures.values() for thing in picture.objects]
    outside = [(b, each) for b, each in boxes if b[0] + b[2] > 1.1 * each.size[1] or b[1] + b[3] > 1.1 * each.size[0]]
    if not boxes:
        warn(f"{file.path} has no object under 'annotations', so every image counts as background.")
    elif all(max(box) <= 1 for box, _ in boxes):
        raise DataError(f"The boxes of {file.path} are all within 0..1, but COCO counts in pixels. Scale them.")
    elif outside:
        warn(
            f"{len(outside)} of the {len(boxes)} boxes in {file.path} reach far outside their image, such as "
            f"{outside[0][0]} in {outside[0][1].path}. They are read as x, y, width and height, and not as corners."
        )


class COCODataset(DetectionDataset):
    """Images and their objects, from a file in COCO's JSON format.

    A sample has "image", a path, "image_id", and "bbox": float32 rows of (x, y, width, height, label) in pixels, for
    `bbox_params="coco"`. An image with no object has no rows. Images are sorted by id, and the sizes of up to 100 of
    them are compared with what the file says. A faulty entry raises an error that names its place.

    Args:
        image_dir: by default, the folder of the file.
        masks: add "mask", as (objects, height, width) of 0 and 1, for `masks_in`. pycocotools, from the extra
            `detection`, makes it from the polygons or run lengths when a sample is read.
        keypoints: add "keypoint", for `keypoints_in`: rows of (x, y, visibility), one equally long skeleton after
            another, where a visibility of 0 means not labelled. "skeleton" has the number of each box's skeleton. Name
            it in `BboxParams(label_fields=)`, since a crop removes boxes but no keypoints.
        crowds: "drop" leaves out regions marked `iscrowd`. "mark" keeps them and adds (crowd, area) to every row,
            which MeanAveragePrecision needs for COCO's own figure. "keep" takes them for objects.
        label_mapping: the label for each category's name. By default a label is the category's id.

    Attributes:
        class_names: {label: name}.
    """

    def __init__(
        self,
        annotation_file: PathLike,
        image_dir: PathLike | None = None,
        *,
        masks: bool = False,
        keypoints: bool = False,
        crowds: str = "drop",
        label_mapping: Mapping[str, int] | None = None,
    ) -> None:
        checks.one_of("crowds", crowds, CROWDS)
        file = CocoFile("COCODataset", annotation_file)
        _locate(file, existing_path("COCODataset", image_dir or os.path.dirname(file.path), "folder"))
        file.read_objects(checks.flag("masks", masks), checks.flag("keypoints", keypoints), crowds)
        _review_boxes(file)
        pictures = sorted(file.pictures.values(), key=lambda each: (isinstance(each.id, str), each.id))
        if keypoints and not any(thing.points for each in pictures for thing in each.objects):
            raise DataError(f"keypoints=True, but no object in {file.path} has any.")
        self.class_names = file.names if label_mapping is None else {n: name for name, n in label_mapping.items()}
        for picture in pictures:
            picture.id = str(picture.id) if isinstance(pictures[-1].id, str) else picture.id
            if label_mapping is not None:
                picture.objects = [_relabelled(thing, file, label_mapping) for thing in picture.objects]
        super().__init__(pictures, stores_for_ops(pictures, masks, keypoints, crowds == "mark"))


def _relabelled(thing: Instance, file: CocoFile, mapping: Mapping[str, int]) -> Instance:
    if (name := file.names.get(thing.label, str(thing.label))) not in mapping:
        raise LabelError(f"label_mapping has no label for {name!r} of {file.path}.{did_you_mean(name, mapping)}")
    return thing._replace(label=checks.whole_number("Each label in label_mapping", mapping[name], 0))
