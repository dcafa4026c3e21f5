"""Find objects with a small one-stage detector, from a COCO file, and score it by COCO's mean average precision.

fepipe train examples/detection.py --backend tensorflow [--annotations FILE.json --images FOLDER] [--pictures FOLDER]

Each cell of a grid names the object whose centre is near, and its distances to that object's four sides. Without a
file, the script draws discs, squares and triangles to learn from. It needs the extra `detection`.
"""

import atexit
import json
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

import fepipe as fe
from fepipe import backends
from fepipe.datasets import COCODataset
from fepipe.ops.numpyop import Batch, ChannelTranspose, HorizontalFlip, NumpyOp, ReadImage, Resize, Sometimes, ToFloat
from fepipe.ops.tensorop import CrossEntropy, LambdaOp, ModelOp, UpdateOp
from fepipe.schedule import cosine_decay
from fepipe.traces import BatchDisplay, GridDisplay, LRScheduler, MeanAveragePrecision

SIZE, STRIDE = 64, 8
LAYERS = ((16, 2), (32, 2), (48, 2), (48, 1), (48, 1))
SHAPES = ("disc", "square", "triangle")
MOST_FOUND = 20
RATE = 5e-3
# The middle of each cell, as (x, y).
CELLS = np.dstack(np.meshgrid(*[np.arange(STRIDE / 2, SIZE, STRIDE)] * 2)).reshape(-1, 2)


def draw_shapes(folder, count):
    """Write noisy images with up to three shapes each, and return the COCO file that describes them."""
    rng, images, objects = np.random.default_rng(0), [], []
    for number in range(count):
        image, corners = Image.new("RGB", (SIZE, SIZE), (50, 50, 50)), []
        pen = ImageDraw.Draw(image)
        for label in rng.integers(0, len(SHAPES), 3).tolist():
            side = int(rng.integers(12, 26))
            x, y = rng.integers(0, SIZE - side, 2).tolist()
            if any(max(abs(x - left), abs(y - top)) < 20 for left, top in corners):
                continue
            corners.append((x, y))
            right, bottom, colour = x + side - 1, y + side - 1, tuple(rng.integers(90, 250, 3).tolist())
            if SHAPES[label] == "triangle":
                pen.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], colour)
            else:
                (pen.ellipse if SHAPES[label] == "disc" else pen.rectangle)((x, y, right, bottom), colour)
            objects.append({"id": len(objects), "image_id": number, "category_id": label, "bbox": [x, y, side, side]})
        noisy = np.asarray(image) + rng.normal(scale=8, size=(SIZE, SIZE, 3))
        Image.fromarray(noisy.clip(0, 255).astype("uint8")).save(Path(folder, f"{number}.png"))
        images.append({"id": number, "file_name": f"{number}.png", "height": SIZE, "width": SIZE})
    categories = [{"id": label, "name": name} for label, name in enumerate(SHAPES)]
    path = Path(folder, "shapes.json")
    path.write_text(json.dumps({"images": images, "annotations": objects, "categories": categories}))
    return path


def torch_net(outputs):
    from torch import nn

    layers, channels = [], 3
    for width, stride in LAYERS:
        layers += [nn.Conv2d(channels, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU()]
        channels = width
    return nn.Sequential(*layers, nn.Conv2d(channels, outputs, 1))


def tensorflow_net(outputs):
    from keras import Input, Sequential, layers

    model = Sequential([Input((SIZE, SIZE, 3))])
    for width, stride in LAYERS:
        model.add(layers.Conv2D(width, 3, stride, "same"))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
    model.add(layers.Conv2D(outputs, 1))
    return model


class Targets(NumpyOp):
    """Give each cell a class, with 0 for the background, and its distances to the sides, in cells."""

    def forward(self, boxes, state):
        classes, sides = np.zeros(len(CELLS), "int64"), np.zeros((len(CELLS), 4), "float32")
        for x, y, width, height, label in boxes:
            near = (np.abs(CELLS - (x + width / 2, y + height / 2)) < STRIDE).all(1)
            classes[near] = label + 1
            sides[near] = np.hstack([CELLS - (x, y), (x + width, y + height) - CELLS])[near] / STRIDE
        return classes, sides


def side_loss(predicted, sides, classes):
    is_object = backends.cast(classes > 0, "float32")
    errors = backends.reduce_mean(backends.abs(predicted - sides), axis=-1) * is_object
    return backends.reduce_mean(backends.reduce_sum(errors, axis=1) / (backends.reduce_sum(is_object, axis=1) + 1))


class Detections(NumpyOp):
    """Turn an image's cells into rows of (x, y, width, height, label, score), with one for each object."""

    def forward(self, data, state):
        logits, sides = data[0], data[1].clip(0) * STRIDE
        odds = np.exp(logits - logits.max(1, keepdims=True))
        scores, labels = odds[:, 1:].max(1) / odds.sum(1), odds[:, 1:].argmax(1)
        boxes = np.hstack([CELLS - sides[:, :2], sides[:, :2] + sides[:, 2:]])
        kept = list(cv2.dnn.NMSBoxes(boxes.tolist(), scores.tolist(), 0.05, 0.4))[:MOST_FOUND]
        found = np.zeros((MOST_FOUND, 6), "float32")
        found[: len(kept)] = np.column_stack([boxes, labels, scores])[kept]
        return found


def get_estimator(backend="torch", annotations=None, images=None, epochs=10, batch_size=16, shapes=1500, pictures=None):
    fe.enable_deterministic(0)
    if annotations is None:
        folder = tempfile.mkdtemp(prefix="fepipe-shapes-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        annotations = draw_shapes(folder, shapes)
    train = COCODataset(annotations, images)
    evaluation = train.split(0.2, seed=0)
    classes = max(train.class_names) + 1
    moved = {"image_in": "image", "bbox_in": "bbox", "bbox_params": "coco"}
    ops = [
        ReadImage("image", "image"),
        Resize(SIZE, SIZE, **moved),
        Sometimes(HorizontalFlip(**moved, mode="train")),
        Targets("bbox", ("classes", "sides")),
        ToFloat("image", "image"),
    ]
    if backend == "torch":
        ops += [ChannelTranspose("image", "image")]
    pipeline = fe.Pipeline(train, evaluation, ops=[*ops, Batch(batch_size, pad_value=0)])

    def by_cell(grid):
        grid = backends.permute(grid, [0, 2, 3, 1]) if backend == "torch" else grid
        cells = backends.reshape(grid, [-1, len(CELLS), classes + 5])
        return cells[..., :-4], cells[..., -4:]

    net = {"torch": torch_net, "tensorflow": tensorflow_net}[backend]
    model = fe.build(lambda: net(classes + 5), "adam")
    network = fe.Network(
        [
            ModelOp(model, "image", "grid"),
            LambdaOp(by_cell, "grid", ("logits", "predicted_sides")),
            CrossEntropy(("logits", "classes"), "ce", from_logits=True, form="sparse", class_axis=-1),
            LambdaOp(side_loss, ("predicted_sides", "sides", "classes"), "side_loss"),
            LambdaOp(lambda ce, side_loss: ce + side_loss, ("ce", "side_loss"), "loss"),
            UpdateOp(model, "loss"),
        ],
        pops=Detections(("logits", "predicted_sides"), "pred", mode="!train"),
    )
    steps = epochs * -(-len(train) // batch_size)
    traces = [MeanAveragePrecision(classes), LRScheduler(model, lambda step: cosine_decay(step, steps, RATE))]
    if pictures:
        shown = {"class_names": train.class_names, "min_score": 0.5}
        columns = [BatchDisplay("image", bboxes=key, title=key, **shown) for key in ("bbox", "pred")]
        traces += [GridDisplay(columns, 4, "epoch", pictures, mode="eval", file_format="png")]
    return fe.Estimator(pipeline, network, epochs, traces=traces)


if __name__ == "__main__":
    get_estimator().fit()
