"""COCO's mean average precision. Each batch's objects are kept, and pycocotools scores them at the end."""

import io
import math
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from itertools import permutations
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.extras import require_extra
from fepipe._core.keys import Names, parse_keys, title
from fepipe._core.values import Keys, facts_of
from fepipe._estimator._system import System
from fepipe.backends import to_number
from fepipe.errors import ConfigError, DataError, LabelError, ShapeError
from fepipe.traces._metric import Tally, Tallying

_LAYOUTS = {
    "true": ((5, 7), "(x, y, width, height, label), or with (crowd, area) after that"),
    "pred": ((6, 7), "(x, y, width, height, label, score), or with 0 or 1 after that to select it"),
}
_SIZES = ("small", "medium", "large")
_LABEL, _SCORE, _SELECT, _CROWD, _AREA = 4, 5, 6, 5, 6


class MeanAveragePrecision(Tallying):
    """Score a detector as COCO does: log its average precision over the IoUs 0.5 to 0.95, at 0.5, and at 0.75.

    It needs the extra `detection`. The figures equal pycocotools', for 100 objects a class and image, at any batch size
    and on any number of processes. Where that gives -1, for lack of true objects, this gives NaN. Equal scores rank in
    the order of the data. Every box is kept until the end of the epoch. Keypoints are not scored.

    Rows that Batch has padded with 0, a negative number or NaN are left out, and so are a detector's rows like them.
    Either key may also hold a list with one table for each image. A figure of 0 gets a warning if only one key's boxes
    are in pixels, or if the two share no label.

    Args:
        num_classes: the highest label that there may be.
        true_key: rows of (x, y, width, height, label). With (crowd, area) after that, as `COCODataset(crowds="mark")`
            gives them, what is found in a crowd counts neither way, and the area decides an object's size.
        pred_key: rows of (x, y, width, height, label, score). A seventh column is 1 for the rows that count.
        output_name: three names.
        bbox_format: "pascal_voc" if both keys hold corners in place of a width and a height.
        mask_keys: score masks and not boxes. These two keys hold one for each true and predicted row, as (height,
            width) with values above 0.5 inside.
        by_size: also log the first figure for COCO's sizes, as "mAP_small", "mAP_medium" and "mAP_large".
        by_class: also log it for each label, as an array under "mAP_by_class".
    """

    def __init__(
        self,
        num_classes: int,
        true_key: str = "bbox",
        pred_key: str = "pred",
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        output_name: Sequence[str] = ("mAP", "AP50", "AP75"),
        per_ds: bool = True,
        *,
        bbox_format: str = "coco",
        mask_keys: tuple[str, str] | None = None,
        by_size: bool = False,
        by_class: bool = False,
    ) -> None:
        require_extra("pycocotools", "detection", "MeanAveragePrecision")
        names = list(parse_keys(output_name))
        if len(set(names)) != 3:
            raise ConfigError(f"output_name must be three names, for mAP, AP50 and AP75, but is {output_name!r}.")
        self.mask_keys = () if mask_keys is None else checks.pair("mask_keys", mask_keys, "(true key, predicted key)")
        super().__init__((true_key, pred_key, *self.mask_keys), mode, ds_id, names[0], per_ds, "max")
        self.num_classes = checks.whole_number("num_classes", num_classes)
        self.true_key, self.pred_key = true_key, pred_key
        self.bbox_format = checks.one_of("bbox_format", bbox_format, ("coco", "pascal_voc"))
        self.by_size, self.by_class = checks.flag("by_size", by_size), checks.flag("by_class", by_class)
        names += [f"{names[0]}_{ending}" for ending in (*_SIZES * self.by_size, *["by_class"] * self.by_class)]
        self.outputs, self.output_directions = names, dict.fromkeys(names, "max")

    def _settle(self, system: System) -> None:
        self._run = system

    def _objects(self, side: str, key: str, value: object) -> tuple[np.ndarray, np.ndarray]:
        """Return one image's real rows in seven columns, and where they stood."""
        widths, layout = _LAYOUTS[side]
        rows = to_number(value)
        if not rows.size:
            return np.zeros((0, 7)), np.zeros(0, int)
        if rows.ndim != 2 or rows.shape[1] not in widths or rows.dtype.kind in "OUS":
            raise ShapeError(f"For each image, {key!r} must hold rows of {layout}, but it has {facts_of(value)}.")
        rows = rows.astype(np.float64)
        is_real = ~(np.isnan(rows).all(1) | ((rows[:, :4] == rows[:, :1]).all(1) & (rows[:, 0] <= 0)))
        if side == "pred" and rows.shape[1] == 7:
            is_real = ~(rows[:, _SELECT] <= 0) & ~np.isnan(rows).all(1)
        rows = rows[is_real]
        if self.bbox_format == "pascal_voc":
            rows[:, 2:4] -= rows[:, :2]
        rows = np.pad(rows, [(0, 0), (0, 7 - rows.shape[1])], constant_values=0 if side == "true" else 1)
        labels = rows[np.isfinite(rows).all(1), _LABEL]
        if (wrong := labels[(labels % 1 != 0) | (labels < 0) | (labels > self.num_classes)]).size:
            raise LabelError(
                f"{key!r} has the label {wrong[0]:g}, but labels are whole numbers from 0 to num_classes, which is "
                f"{self.num_classes}. Its rows must be {layout}."
            )
        if side == "true":
            is_sound = np.isfinite(rows).all(1) & (rows[:, 2:4] >= 0).all(1) & np.isin(rows[:, _CROWD], (0, 1))
            if not is_sound.all():
                raise DataError(f"{key!r} has the row {to_number(value)[is_real][~is_sound][0]}, not {layout}.")
        return rows, np.flatnonzero(is_real)

    def _tally_of(self, values: Mapping[str, Any]) -> Tally:
        sizes = {key: len(values[key]) if np.iterable(values[key]) else None for key in self.inputs}
        if (count := sizes[self.true_key]) is None or len(set(sizes.values())) > 1:
            raise ShapeError(f"Each key needs one entry for each image of the batch, but the counts are {sizes}.")
        for pair in zip(*(values[key] for key in self.mask_keys), strict=True):
            if len(frames := {tuple(np.shape(masks[0])) for masks in pair if len(masks)}) > 1:
                raise ShapeError(f"True and predicted masks must be of one size, but they are {sorted(frames)}.")
        tally: Tally = {"places": [self._places(count)]}
        for number, (side, key) in enumerate(zip(_LAYOUTS, self.inputs, strict=False)):
            found = [self._objects(side, key, value) for value in values[key]]
            tally[side] = [np.concatenate([np.zeros((0, 7)), *(rows for rows, _ in found)])]
            tally[f"{side}_counts"] = [np.array([len(rows) for rows, _ in found], int)]
            if self.mask_keys:
                pairs = zip(values[self.mask_keys[number]], found, strict=True)
                codes = b"".join(_encoded(self.mask_keys[number], masks, kept) for masks, (_, kept) in pairs)
                tally[f"{side}_masks"] = [np.frombuffer(codes, np.uint8)]
        return tally

    def _places(self, count: int) -> np.ndarray:
        """Equal scores rank by their images' order, which must not depend on batches or ranks."""
        run = self._run
        names = run.pipeline.get_ds_ids(run.latest_epoch, run.mode)
        positions = [sample.position for sample in run.samples]
        positions = positions if len(positions) == count else [run.batch_idx or 0] * count
        return np.column_stack([np.full(count, names.index(run.ds_id) if run.ds_id in names else 0), positions])

    def _results(self, tally: Tally) -> Keys:
        whole = {name: np.concatenate(pieces) for name, pieces in tally.items()}
        # By IoU, label and size. A class with no true object has no figure.
        table = np.full((10, self.num_classes + 1, 1 + len(_SIZES)), np.nan)
        if count := int((~np.isfinite(whole["pred"])).any(1).sum()):
            warn(f"{title(self)} is NaN: {count} rows of {self.pred_key!r} are not finite. NaNTrace finds out why.")
        elif whole["true"][:, _CROWD].all():
            warn(f"{title(self)} is NaN, since {self.true_key!r} holds no object to find.")
        else:
            labels, precision = _precision(whole, self.by_size)
            table[:, labels, : precision.shape[2]] = np.where(precision < 0, np.nan, precision)
            if len(whole["pred"]) and not (precision > 0).any() and (mismatch := self._mismatch(whole)):
                warn(f"{title(self)} is 0: {mismatch}")
        figures: list[object] = [_mean(table[ious, :, 0]) for ious in (slice(None), 0, 5)]
        figures += [_mean(table[..., size]) for size in (1, 2, 3) if self.by_size]
        return dict(zip(self.outputs, [*figures, table[..., 0].mean(0)], strict=False))

    def _mismatch(self, whole: Tally) -> str | None:
        """Say why no prediction could match. It is no error, since an untrained detector may predict anything."""
        keys = {"true": self.true_key, "pred": self.pred_key}
        true, pred = (np.unique(whole[side][:, _LABEL]).astype(int).tolist() for side in keys)
        if set(true).isdisjoint(pred):
            return (
                f"{self.pred_key!r} has the labels {pred[:10]}, and none of them occurs in {self.true_key!r}, "
                f"which has {true[:10]}. Check that both number the classes alike."
            )
        for small, large in () if self.mask_keys else permutations(keys):
            # A detector's fractions may overshoot the image.
            if np.abs(whole[small][:, :4]).max() <= 2 < np.median(whole[large][:, 2:4]):
                return (
                    f"the boxes of {keys[small]!r} look like fractions of the image, from 0 to 1, and those of "
                    f"{keys[large]!r} like pixels. Give both in pixels."
                )
        return None


def _mean(values: np.ndarray) -> float:
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))


def _encoded(key: str, value: object, kept: np.ndarray) -> bytes:
    """Return a line for each of these masks, with its height, width and run lengths."""
    from pycocotools.mask import encode

    masks = to_number(value)
    if len(kept) and (masks.ndim != 3 or len(masks) <= kept[-1]):
        raise ShapeError(f"For each image, {key!r} must be (rows, height, width), but it has {facts_of(value)}.")
    codes = (encode(np.asfortranarray(masks[row] > 0.5, np.uint8)) for row in kept)
    return b"".join(b"%d %d %s\n" % (*code["size"], code["counts"]) for code in codes)


def _annotations(whole: Tally, side: str, image_ids: np.ndarray) -> list[Keys]:
    from pycocotools.mask import area

    owners = np.repeat(image_ids, whole[f"{side}_counts"]).tolist()
    lines = whole[f"{side}_masks"].tobytes().splitlines() if f"{side}_masks" in whole else None
    found = []
    for number, (row, image_id) in enumerate(zip(whole[side].tolist(), owners, strict=True)):
        # pycocotools takes the id 0 for "no match".
        entry = {"id": number + 1, "image_id": image_id, "category_id": int(row[_LABEL]), "bbox": row[:4]}
        entry["area"] = row[2] * row[3]
        if lines is not None:
            height, width, counts = lines[number].split()
            entry["segmentation"] = {"size": [int(height), int(width)], "counts": counts}
            entry["area"] = area(entry["segmentation"])
        truth = {"iscrowd": int(row[_CROWD]), "area": row[_AREA] or entry["area"]}
        found.append(entry | (truth if side == "true" else {"score": row[_SCORE]}))
    return found


def _precision(whole: Tally, by_size: bool) -> tuple[list[int], np.ndarray]:
    """Return the true labels, and the average precision by IoU, label and size."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    image_ids = np.lexsort(whole["places"].T[::-1]).argsort()
    labels = np.unique(whole["true"][:, _LABEL]).astype(int).tolist()
    frame = {"images": [{"id": number, "height": 0, "width": 0} for number in image_ids.tolist()]}
    frame["categories"] = [{"id": label} for label in labels]
    with redirect_stdout(io.StringIO()):
        sides = [COCO(), COCO()]
        for side, name in zip(sides, _LAYOUTS, strict=True):
            side.dataset = frame | {"annotations": _annotations(whole, name, image_ids)}
            side.createIndex()
        scorer = COCOeval(*sides, "segm" if "true_masks" in whole else "bbox")
        scorer.params.maxDets = [100]
        scorer.params.areaRng = scorer.params.areaRng[: None if by_size else 1]
        scorer.evaluate()
        scorer.accumulate()
    return labels, scorer.eval["precision"].mean(1)[..., 0]
