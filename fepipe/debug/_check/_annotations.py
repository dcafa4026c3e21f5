"""Checks that boxes and masks go wherever their image goes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fepipe._core.values import batch_length, leaves
from fepipe.debug._check._findings import Findings, found
from fepipe.debug._check._heads import every_head
from fepipe.debug._check._labels import read_keys
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._recording import is_numbers, same
from fepipe.debug._check._registry import NotRunError, register_check
from fepipe.debug._check._samples import Change, changes_by_op, feeding, origins, random_keys, sample_pass
from fepipe.ops._runner import Node, walk
from fepipe.ops.numpyop._geometric import GeometricOp

_FEWEST_SAMPLES, _MOST_SAMPLES, _GRID = 32, 256, 32
_MOVES = {
    "mirrored left to right": lambda masks: masks[:, :, ::-1],
    "mirrored top to bottom": lambda masks: masks[:, ::-1],
    "rotated by 90 degrees": lambda masks: np.rot90(masks, 1, (1, 2)),
    "rotated by 180 degrees": lambda masks: masks[:, ::-1, ::-1],
    "rotated by 270 degrees": lambda masks: np.rot90(masks, 3, (1, 2)),
}


def as_image(value: object) -> np.ndarray | None:
    """Return it as (height, width, channel), if it can be one."""
    if not is_numbers(value) or value.ndim not in (2, 3):
        return None
    image = np.moveaxis(value, 0, -1) if value.ndim == 3 and value.shape[0] < value.shape[2] else np.atleast_3d(value)
    return image if min(image.shape[:2]) >= 8 else None


def is_mask(value: object, image: np.ndarray) -> bool:
    mask = as_image(value)
    return mask is not None and mask.shape[:2] == image.shape[:2] and len(np.unique(mask)) < len(np.unique(image)) / 4


def _box_readings(values: Sequence[object], images: Sequence[np.ndarray]) -> Iterator[tuple[list[np.ndarray], bool]]:
    """Yield each sample's corners, as shares of its image, in every format that fits all; and if they are pixels."""
    arrays = [np.asarray(value) for value in values]
    if not all(
        is_numbers(each) and each.ndim in (1, 2) and (each.shape[-1] in (4, 5) or not each.size) for each in arrays
    ):
        return
    boxes = [each.reshape(-1, each.shape[-1] or 4)[:, :4].astype(np.float64) for each in arrays]
    boxes = [each[(each > 0).any(1)] for each in boxes]  # The rest is padding.
    if len(np.unique(every := np.vstack(boxes), axis=0)) < 8 or np.ptp(every.sum(1)) < 1e-3:
        return
    in_pixels = bool(every.max() > 1.5)
    for order in ([0, 1, 2, 3], [1, 0, 3, 2]):
        scales = (np.tile(image.shape[1::-1], 2) if in_pixels else 1 for image in images)
        halves = [np.hsplit(each[:, order] / scale, 2) for each, scale in zip(boxes, scales, strict=True)]
        for to_corners in (lambda a, b: (a, b), lambda a, b: (a, a + b), lambda a, b: (a - b / 2, a + b / 2)):
            corners = [np.hstack(to_corners(*pair)) for pair in halves]
            every = np.vstack(corners)
            if (every[:, 2:] > every[:, :2]).all() and every.min() > -0.02 and 0.6 < every.max() < 1.02:
                yield corners, in_pixels


def _is_geometric(node: Node) -> bool:
    return any(isinstance(each.op, GeometricOp) for each in walk([node]))


def _moves_at_random(change: Change, key: str) -> bool:
    """Tell whether the op's draws decide where the values go."""
    first, second = change.after[key], change.redrawn[key]
    return _is_geometric(change.node) or (
        not same(first, second) and same(np.sort(first, axis=None), np.sort(second, axis=None))
    )


def _resizes(change: Change, key: str) -> bool:
    """Padding or cropping at the far edges leaves every pixel where it was."""
    before, after = change.before.get(key), change.after[key]
    if not _is_geometric(change.node) or not is_numbers(before) or before.shape[:2] == after.shape[:2]:
        return False
    common = tuple(map(slice, np.minimum(before.shape[:2], after.shape[:2])))
    return not same(before[common], after[common])


def _left_behind(changes: list[Change], key: str, other: str, dense: bool) -> tuple[str, str] | None:
    """Return what an op does to an image and not to another key, and the level of that."""
    is_random = key in random_keys(changes) and any(_moves_at_random(change, key) for change in changes)
    if dense:
        is_there = np.ndim(changes[0].before[other]) >= 2
        return ("moves its pixels at random", "error") if is_random and is_there else None
    images = [image for change in changes if (image := as_image(change.before.get(key))) is not None]
    values = [change.before[other] for change in changes]
    if len(images) < len(changes):
        return None
    if all(map(is_mask, values, images)) and not all(same(value, values[0]) for value in values):
        return ("moves its pixels at random", "error") if is_random else None
    for _, in_pixels in _box_readings(values, images):
        draws_the_size = any(np.shape(change.after[key]) != np.shape(change.redrawn[key]) for change in changes)
        if is_random and (in_pixels or not draws_the_size):
            return "moves its pixels at random", "error"
        if in_pixels and any(_resizes(change, key) for change in changes):
            return "changes its size", "warning"  # The Network may scale the boxes by the old size.
    return None


def _ops_that_forget(probe: FullProbe) -> Findings:
    nodes = sample_pass(probe, "train").plan.on_samples
    heads = [head for head in every_head(probe) if head.losses and head.prediction.ndim > 2]
    dense = {key for head in heads if head.prediction.shape[-1] != 4 for key in head.call.batch_keys(head.true_key)}
    for place, (node, changes) in enumerate(changes_by_op(probe, "train").items()):
        later = nodes[place + 1 :]
        images = [
            key
            for key in node.op.outputs
            if key in feeding(probe, "train") and np.ndim(changes[0].after.get(key, 0)) >= 2
        ]
        for name in read_keys(probe):
            # A target that is made later from the moved image moves with it, and a user's op may make up for a move.
            sources = origins(later, [name])
            is_adjusted = any(name in each.op.outputs and not _is_geometric(each) for each in later)
            if sources & set(node.op.outputs) or (is_adjusted and name not in dense):
                continue
            for key in images:
                pairs = (_left_behind(changes, key, s, name in dense) for s in sources & changes[0].before.keys())
                if fault := next(filter(None, pairs), None):
                    evidence = f"It takes {key!r} and {fault[0]}, and leaves {name!r} as it is."
                    fix = "Move both in one op, as with mask_in or bbox_in."
                    yield found("labels-misaligned", evidence, node, key=name, fix=fix, level=fault[1])


def _on_grid(image: np.ndarray) -> np.ndarray:
    rows, columns = (((np.arange(_GRID) + 0.5) * size / _GRID).astype(int) for size in image.shape[:2])
    return np.asarray(image[rows[:, None], columns], np.float32)


def _drawn(corners: np.ndarray) -> np.ndarray:
    centres = (np.arange(_GRID) + 0.5) / _GRID
    across, down = ((corners[:, [n]] <= centres) & (centres < corners[:, [n + 2]]) for n in (0, 1))
    return np.asarray((down[:, :, None] & across[:, None]).any(0))


def _outlines(values: list[object], images: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield, for each way to read them as masks or boxes, where each sample's objects are."""
    if all(map(is_mask, values[:4], images)):
        masks = [_on_grid(mask) for value in values if (mask := as_image(value)) is not None]
        if len(masks) == len(images):
            yield np.array([mask[..., -1] > mask[..., -1].min() for mask in masks])
    for corners, _ in _box_readings(values, images):
        yield np.array([_drawn(each) for each in corners])


def _contrast(images: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """The correlation of each image with its mask, in the channel where it is highest."""
    pixels, inside = images.reshape(len(images), _GRID**2, -1), masks.reshape(len(masks), -1, 1).astype(np.float32)
    pixels, inside = ((x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 1e-12) for x in (pixels, inside))
    return np.asarray(np.abs((pixels * inside).mean(1)).max(1))


def _better_moved(images: np.ndarray, masks: np.ndarray, moved: np.ndarray) -> int:
    """Count the samples that fit clearly better with their masks moved, if other samples' masks seldom do."""
    wins = [
        np.sum(_contrast(images, np.roll(moved, shift, 0)) > _contrast(images, np.roll(masks, shift, 0)) + 0.3)
        for shift in range(5)
    ]
    by_chance = np.mean(wins[1:])
    return int(wins[0]) if wins[0] > max(0.1 * len(images), 2 * by_chance + 4 * np.sqrt(by_chance + 1)) else 0


def _per_sample(probe: FullProbe, key: str) -> list[list[object]]:
    """List each part of a key, such as the boxes in a dict of targets, with its value in every sample."""
    rows: list[list[object]] = []
    for batch in probe.batches():
        value: Any = batch.get(key)
        has_rows = isinstance(value, list | tuple) or np.ndim(value) > 1
        if has_rows and len(rows) < _MOST_SAMPLES and len(value) == batch_length(batch):
            rows += map(leaves, value)
    return [list(part) for part in zip(*rows[:_MOST_SAMPLES], strict=False)]


def _batches_that_disagree(probe: FullProbe) -> Findings:
    parts = [(key, part) for key in read_keys(probe) for part in _per_sample(probe, key)]
    for key, part in parts:
        images = [image for value in part if (image := as_image(value)) is not None]
        if len(images) < len(part) or len({each.shape[2] for each in images}) != 1:
            continue
        others = [(name, values) for name, values in parts if values is not part and len(values) == len(part)]
        for name, values in others if images[0].shape[2] <= 4 else ():
            if not (readings := list(_outlines(values, images))):
                continue
            if len(images) < _FEWEST_SAMPLES:
                raise NotRunError(f"it needs {_FEWEST_SAMPLES} samples")
            grids = np.array([_on_grid(image) for image in images])
            masks = max(readings, key=lambda reading: _contrast(grids, reading).mean())
            count, move = max((_better_moved(grids, masks, moved(masks)), move) for move, moved in _MOVES.items())
            if count:
                evidence = f"In {count} of {len(images)} samples, {name!r} fits {key!r} far better once it is {move}."
                fix = "Flip and rotate boxes and masks together with their image."
                yield found("labels-misaligned", evidence, key=name, fix=fix, level="warning")
                return


@register_check
def annotations_follow_images(probe: FullProbe) -> Findings:
    try:
        by_ops = list(_ops_that_forget(probe))
    except NotRunError:  # The samples cannot be read again, and the batches are all there is.
        by_ops = []
    yield from by_ops or _batches_that_disagree(probe)
