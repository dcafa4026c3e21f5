"""What the formats have in common: pictures with objects, stored as columns that the geometric ops take."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fepipe._core.extras import require_extra
from fepipe.datasets._base import Dataset, Indexable
from fepipe.datasets._columns import Column, Ragged, Texts, pack
from fepipe.datasets._memory import StoredDataset
from fepipe.datasets._summary import DatasetSummary
from fepipe.errors import DataError


class Instance(NamedTuple):
    """One object, in pixels. `outline` is a list of polygons or COCO's run lengths, and `points` are x, y, visible."""

    box: Sequence[float]
    label: int
    outline: Any = None
    points: Sequence[float] = ()
    crowd: int = 0
    area: float = 0


@dataclass
class Picture:
    path: str
    id: int | str
    size: tuple[int, int] = (0, 0)
    objects: list[Instance] = field(default_factory=list)


@dataclass
class Converted:
    """A compact store, whose rows take their form when they are read."""

    store: Indexable
    convert: Callable[[Any], object]

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, row: int) -> object:
        return self.convert(self.store[row])


def size_of(path: str) -> tuple[int, int]:
    from fepipe._images.decoding import upright_size

    try:
        return upright_size(path)
    except (OSError, DataError) as error:
        raise DataError(f"The image {path} cannot be read: {error}") from error


def outlines_of(pictures: Sequence[Picture]) -> Texts:
    require_extra("pycocotools", "detection", "Drawing masks")
    return Texts(json.dumps([each.path, each.size, [thing.outline for thing in each.objects]]) for each in pictures)


def draw_masks(text: str) -> np.ndarray:
    from pycocotools import mask as codes

    path, size, outlines = json.loads(text)
    masks = np.zeros((len(outlines), *size), np.uint8)
    for number, outline in enumerate(outlines):
        try:
            if isinstance(outline, dict):
                code = outline if isinstance(outline["counts"], str) else codes.frPyObjects(outline, *size)
            # pycocotools would take two points for a box.
            elif polygons := [polygon for polygon in outline if len(polygon) > 4]:
                code = codes.merge(codes.frPyObjects(polygons, *size))
            else:
                continue
            masks[number] = codes.decode(code)
            if codes.encode(np.asfortranarray(masks[number]))["counts"] != codes.merge([code, code])["counts"]:
                raise ValueError("its run lengths do not cover the image")
        except ValueError as error:
            raise DataError(f"The mask of object {number} in {path} is damaged: {error}") from error
    return masks


def rows_of(tables: Sequence[Sequence[Sequence[float]]], width: int, dtype: type = np.float32) -> Ragged:
    return Ragged([np.array(table, dtype).reshape(-1, width) for table in tables])


class DetectionDataset(StoredDataset):
    """Image files with their objects. It can be split and given new columns, as a NumpyDataset can."""

    def __init__(self, pictures: Sequence[Picture], stores: dict[str, Indexable]) -> None:
        known = {"image": Texts(each.path for each in pictures), "image_id": pack([each.id for each in pictures])}
        super().__init__({key: Column(store) for key, store in (known | stores).items()})

    def summary(self) -> DatasetSummary:
        """Describe the first sample alone, so as not to draw every mask."""
        return Dataset.summary(self)


def stores_for_ops(pictures: Sequence[Picture], masks: bool, keypoints: bool, marks: bool) -> dict[str, Indexable]:
    width = 7 if marks else 5
    boxes = [
        [(*thing.box, thing.label, thing.crowd, thing.area)[:width] for thing in each.objects] for each in pictures
    ]
    stores: dict[str, Indexable] = {"bbox": rows_of(boxes, width)}
    if masks:
        stores["mask"] = Converted(outlines_of(pictures), draw_masks)
    if keypoints:
        longest = max((len(thing.points) for each in pictures for thing in each.objects), default=0)
        points = [
            [[*thing.points, *[0] * (longest - len(thing.points))] for thing in each.objects] for each in pictures
        ]
        stores["keypoint"] = rows_of(points, 3)
        stores["skeleton"] = Ragged([np.arange(len(each.objects)) for each in pictures])
    return stores
