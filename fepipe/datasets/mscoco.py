"""MS COCO 2017 (Lin and others, 2014): photographs with boxes, masks, captions and people's keypoints."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.files import PathLike
from fepipe.datasets._base import Indexable
from fepipe.datasets._columns import Texts
from fepipe.datasets._detection._coco import CocoFile
from fepipe.datasets._detection._objects import Converted, DetectionDataset, Picture, draw_masks, outlines_of, rows_of
from fepipe.datasets._folders import DirDataset
from fepipe.datasets._stock._table import SOURCES
from fepipe.errors import DataError

__all__ = ["load_data"]
_JOINTS = 17


def _tuples(rows: np.ndarray) -> list[tuple[float, ...]]:
    return [(*row[:4], *map(int, row[4:])) for row in rows.tolist()]


def _masks(text: str) -> list[np.ndarray]:
    return list(draw_masks(text))


def _skeletons(rows: np.ndarray) -> list[np.ndarray]:
    return list(rows.reshape(-1, _JOINTS, 3))


class _Split(DetectionDataset):
    def __init__(self, images: Path, files: dict[str, Path], keys: list[str], replacement: bool, crowds: str) -> None:
        self.root_dir = str(images)
        paths = DirDataset(images, file_extension=".jpg", recursive_search=False)["x"]
        if odd := [path for path in paths if not Path(path).stem.isdecimal()]:
            raise DataError(f"COCO's images are named by their ids, but there is also {odd[0]}. Move it away.")
        pictures = [Picture(path, int(Path(path).stem)) for path in paths]
        stores: dict[str, Indexable] = {}
        is_whole = np.ones(len(pictures), bool)
        for kind, path in files.items():
            file = CocoFile("mscoco.load_data", path)
            if absent := file.pictures.keys() - {each.id for each in pictures}:
                warn(f"{images} lacks {len(absent)} of the {len(file.pictures)} images of {path}. They are left out.")
            if kind == "captions":
                captions = _captions(file)
                stores["caption"] = Converted(Texts(json.dumps(captions[each.id]) for each in pictures), json.loads)
                is_whole &= [bool(captions[each.id]) for each in pictures]
                continue
            is_people = kind == "person_keypoints"
            file.read_objects("mask" in keys and not is_people, is_people, crowds)
            found = [file.pictures.get(each.id, each) for each in pictures]
            for each in found:
                each.objects = [x for x in each.objects if (any(x.points) if is_people else x.box[2] * x.box[3] > 1)]
            is_whole &= [bool(each.objects) for each in found]
            width = 4 if is_people else 5
            boxes = rows_of([[(*x.box, x.label)[:width] for x in each.objects] for each in found], width, np.float64)
            if is_people:
                points = rows_of([[x.points for x in each.objects] for each in found], 3, np.int32)
                stores |= {"keypoint": Converted(points, _skeletons), "keypoint_bbox": Converted(boxes, _tuples)}
                continue
            self.class_names = file.names
            stores |= {"bbox": Converted(boxes, _tuples)} if "bbox" in keys else {}
            stores |= {"mask": Converted(outlines_of(found), _masks)} if "mask" in keys else {}
        super().__init__(pictures, stores)
        if replacement:
            self.restrict_to_rows(np.flatnonzero(is_whole))


def _captions(file: CocoFile) -> dict[int | str, list[str]]:
    captions = defaultdict(list)
    file.read("annotations", lambda entry: captions[file.picture_of(entry).id].append(entry["caption"]))
    return captions


def load_data(
    root_dir: PathLike | None = None,
    load_bboxes: bool = True,
    load_masks: bool = False,
    load_captions: bool = False,
    load_keypoints: bool = False,
    replacement: bool = True,
    *,
    crowds: str = "drop",
    mirror: str | None = None,
) -> tuple[DetectionDataset, DetectionDataset]:
    """Return training and validation data, from train2017/, val2017/ and annotations/, or from their ZIP files.

    A sample has "image", a path, and "image_id". Each dataset has `root_dir`, and with objects `class_names`. For
    COCO's own mAP, read the validation files with `COCODataset(crowds="mark")`.

    Args:
        load_bboxes: add "bbox", a list of (x, y, width, height, category id), less those of at most one square pixel.
        load_masks: add "mask", a list with an array for each box.
        load_captions: add "caption", a list of texts.
        load_keypoints: add "keypoint", a list with 17 rows of (x, y, visibility) for each person, and "keypoint_bbox".
        replacement: leave out the images that lack any of these.
        crowds: "keep" takes regions marked `iscrowd` for objects.
    """
    checks.one_of("crowds", crowds, ("drop", "keep"))
    source = SOURCES["mscoco"]
    folder = source.folder(root_dir)
    keys = [key for key, wanted in (("bbox", load_bboxes), ("mask", load_masks)) if wanted]
    kinds = {"instances": keys, "captions": load_captions, "person_keypoints": load_keypoints}
    if any(kinds.values()):
        source.unpack("annotations", ["annotations_trainval2017.zip"], folder, mirror)

    def load(part: str) -> DetectionDataset:
        files = {kind: folder / "annotations" / f"{kind}_{part}.json" for kind, wanted in kinds.items() if wanted}
        # YOLO's tools keep the same folders one level down.
        nested = folder / "images" / part
        images = nested if nested.is_dir() else source.unpack(part, [f"{part}.zip"], folder, mirror)
        return _Split(images, files, keys, replacement, crowds)

    return load("train2017"), load("val2017")
