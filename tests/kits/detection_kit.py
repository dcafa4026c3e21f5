"""Random detections with pycocotools' figures for them, and a job that scores them on any number of ranks."""

import contextlib
import io
import pickle
from pathlib import Path

import numpy as np
from kit import mlp
from trace_kit import AtEnd

import fepipe as fe
from fepipe.datasets import NumpyDataset
from fepipe.ops.numpyop import Batch
from fepipe.ops.tensorop import ModelOp
from fepipe.traces import InstanceTracker, LabelTracker, MeanAveragePrecision

CLASSES = 3
NAMES = ["mAP", "AP50", "AP75", "mAP_small", "mAP_medium", "mAP_large"]


def random_images(seed, count=13):
    """Crowds, areas that are not the box's, images with nothing true or found, many equal scores, and one flood."""
    rng, truths, preds = np.random.default_rng(seed), [], []
    for number in range(count):
        n = rng.integers(0, 6) * (number != 1)
        boxes = np.c_[rng.uniform(0, 100, (n, 2)), rng.choice([15, 50, 130], (n, 1)) * rng.uniform(0.7, 1.3, (n, 2))]
        area = boxes[:, 2:].prod(1) * rng.uniform(0.3, 1, n)
        truths.append(np.c_[boxes, rng.integers(0, CLASSES + 1, n), rng.random(n) < 0.2, area])
        near = truths[-1][rng.integers(0, n, 2 * n), :5]
        near[:, :4] += rng.normal(0, 0.06, (2 * n, 4)) * near[:, [2, 3, 2, 3]]
        m = 130 if number == 2 else rng.integers(0, 3)
        found = np.r_[np.c_[rng.uniform(1, 100, (m, 4)), rng.integers(0, 2, m) * (number != 2)], near]
        preds.append(np.c_[found, rng.integers(1, 5, len(found)) / 4][: 0 if number == 3 else None])
    return truths, preds


def by_pycocotools(truths, preds, masks=None):
    """Go the usual way: a file's content, a list of results, and `summarize`."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval
    from pycocotools.mask import encode

    def entries(tables, side):
        for image, table in enumerate(tables):
            for number, row in enumerate(table.tolist()):
                mask = masks and encode(np.asfortranarray(masks[side][image][number] > 0.5, np.uint8))
                shape = {"segmentation": mask} if masks else {"bbox": row[:4]}
                yield row, {"image_id": image, "category_id": int(row[4]), **shape}

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": number, "height": 0, "width": 0} for number in range(len(truths))],
        "categories": [{"id": label} for label in range(CLASSES + 1)],
        "annotations": [
            entry | {"id": number, "iscrowd": int(row[5]), "area": row[6]}
            for number, (row, entry) in enumerate(entries(truths, 0), 1)
        ],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        found = truth.loadRes([entry | {"score": row[5]} for row, entry in entries(preds, 1)])
        scorer = COCOeval(truth, found, "segm" if masks else "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    figures = dict(zip(NAMES, scorer.stats, strict=False))
    figures["mAP_by_class"] = scorer.eval["precision"][..., 0, -1].mean((0, 1))
    return {name: np.where(value < 0, np.nan, value) for name, value in figures.items()}


def scored(data, traces, batch_size=4, backend=None, **batching):
    """`data` is a dict of columns, or a dict of such by dataset."""
    named = all(isinstance(value, dict) for value in data.values())
    sets = {name: NumpyDataset(columns) for name, columns in (data if named else {"": data}).items()}
    for dataset in sets.values():
        dataset["x"] = np.zeros((len(dataset), 4), "f")
    ops = [ModelOp(fe.build(lambda: mlp(backend), None), "x", "p")] if backend else []
    batch = Batch(batch_size, **batching or {"pad_value": 0})
    pipeline = fe.Pipeline(test_data=sets if named else sets[""], ops=batch, num_process=0)
    history = fe.Estimator(pipeline, fe.Network(ops), 1, traces=traces, log_steps=None).test("run").history["test"]
    return {key: values[0] for key, values in history.items()}


def job():
    truths, preds = random_images(0)
    data = {"bbox": truths, "pred": preds, "y": np.arange(13) % 2, "id": np.arange(13), "value": np.arange(13.0) ** 2}
    trackers = [LabelTracker("y", "value", mode="test"), InstanceTracker("id", "value", 2, 1, mode="test")]
    end = AtEnd("value_by_y", "value_by_id")
    metric = MeanAveragePrecision(CLASSES, by_size=True, by_class=True)
    figures = scored(data, [metric, *trackers, end], backend="torch")
    return figures, end.curves()


def fepipe_run():
    from fepipe._core.cluster import this_rank

    Path(f"detection.{this_rank().number}.result").write_bytes(pickle.dumps(job()))
