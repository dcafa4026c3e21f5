"""Label every pixel with a small net, from images and masks that are read from files.

fepipe train examples/segmentation.py --backend tensorflow [--data_dir FOLDER --classes 3] [--picture masks.png]

The folder holds pairs.csv, whose columns `image` and `mask` name files relative to it. A mask's pixels are class
numbers, with 0 for the background. Without a folder, the script draws discs and squares to learn from.
"""

import atexit
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import fepipe as fe
from fepipe.backends import to_number
from fepipe.datasets import CSVDataset
from fepipe.display import BatchDisplay, GridDisplay
from fepipe.ops.numpyop import ChannelTranspose, HorizontalFlip, ReadImage, Resize, Sometimes, ToFloat
from fepipe.ops.tensorop import CrossEntropy, ModelOp, UpdateOp
from fepipe.traces import Trace

WIDTH = 24
DILATIONS = (1, 2, 4, 8, 1)


def draw_shapes(folder, count, size=48):
    """Write noisy images that each hold a disc (class 1) and a square (class 2) of any colour, and their masks."""
    rng, rows = np.random.default_rng(0), ["image,mask"]
    for number in range(count):
        image, mask = Image.new("RGB", (size, size), (50, 50, 50)), Image.new("L", (size, size))
        for label in rng.permutation([1, 2]).tolist():
            side = int(rng.integers(size // 4, size // 2))
            x, y = rng.integers(0, size - side, 2).tolist()
            for picture, fill in ((image, tuple(rng.integers(90, 230, 3).tolist())), (mask, label)):
                pen = ImageDraw.Draw(picture)
                (pen.ellipse if label == 1 else pen.rectangle)((x, y, x + side, y + side), fill)
        noisy = np.asarray(image) + rng.normal(scale=8, size=(size, size, 3))
        Image.fromarray(noisy.clip(0, 255).astype("uint8")).save(Path(folder, f"{number}.png"))
        mask.save(Path(folder, f"{number}_mask.png"))
        rows.append(f"{number}.png,{number}_mask.png")
    Path(folder, "pairs.csv").write_text("\n".join(rows))


def torch_net(classes):
    from torch import nn

    layers, channels = [], 3
    for dilation in DILATIONS:
        layers += [nn.Conv2d(channels, WIDTH, 3, padding="same", dilation=dilation), nn.BatchNorm2d(WIDTH), nn.ReLU()]
        channels = WIDTH
    return nn.Sequential(*layers, nn.Conv2d(WIDTH, classes, 1))


def tensorflow_net(classes):
    from keras import Input, Sequential, layers

    model = Sequential([Input((None, None, 3))])
    for dilation in DILATIONS:
        model.add(layers.Conv2D(WIDTH, 3, padding="same", dilation_rate=dilation))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
    model.add(layers.Conv2D(classes, 1))
    return model


class MeanIoU(Trace):
    """Each class's intersection over union, counted over the whole epoch and then averaged. It can draw a batch too."""

    def __init__(self, classes, channel_axis, picture=None):
        super().__init__(inputs=("image", "mask", "logits"), outputs="mean_iou", mode="eval")
        self.classes, self.channel_axis, self.picture = classes, channel_axis, picture

    def on_epoch_begin(self, data):
        self.both, self.either = np.zeros(self.classes), np.zeros(self.classes)

    def on_batch_end(self, data):
        truth, predicted = to_number(data["mask"])[..., 0], to_number(data["logits"]).argmax(self.channel_axis)
        for label in range(self.classes):
            self.both[label] += np.sum((truth == label) & (predicted == label))
            self.either[label] += np.sum((truth == label) | (predicted == label))
        system = self.system
        if self.picture and system.rank == 0 and system.batch_idx == 1 and system.epoch_idx == system.total_epochs:
            columns = {"image": None, "truth": truth[:4], "prediction": predicted[:4]}
            displays = [BatchDisplay(data["image"][:4], masks=masks, title=name) for name, masks in columns.items()]
            GridDisplay(displays).show(self.picture)

    def on_epoch_end(self, data):
        # With --nproc, each rank has counted only its own samples.
        both, either = np.sum(self.system.gather([self.both, self.either]), axis=0)
        data.write_with_log("mean_iou", np.mean(both[either > 0] / either[either > 0]))


def get_estimator(backend="torch", data_dir=None, classes=3, size=32, epochs=8, batch_size=8, shapes=400, picture=None):
    fe.enable_deterministic(0)
    if data_dir is None:
        data_dir = tempfile.mkdtemp(prefix="fepipe-shapes-")
        atexit.register(shutil.rmtree, data_dir, ignore_errors=True)
        draw_shapes(data_dir, shapes)
    train = CSVDataset(Path(data_dir, "pairs.csv"))
    evaluation = train.split(0.2, seed=0)
    pair = ("image", "mask")
    ops = [
        ReadImage(pair, pair, parent_path=train.parent_path, color_flag=("color", "mask")),
        Resize(size, size, image_in="image", mask_in="mask"),
        Sometimes(HorizontalFlip(image_in="image", mask_in="mask", mode="train")),
        ToFloat("image", "image"),
    ]
    if backend == "torch":
        ops += [ChannelTranspose("image", "image")]
    pipeline = fe.Pipeline(train, evaluation, batch_size=batch_size, ops=ops)

    net = {"torch": torch_net, "tensorflow": tensorflow_net}[backend]
    model = fe.build(lambda: net(classes), "adam")
    network = fe.Network(
        [
            ModelOp(model, inputs="image", outputs="logits"),
            CrossEntropy(inputs=("logits", "mask"), outputs="ce", from_logits=True, form="sparse"),
            UpdateOp(model, loss_name="ce"),
        ]
    )
    return fe.Estimator(pipeline, network, epochs, traces=[MeanIoU(classes, 1 if backend == "torch" else -1, picture)])


if __name__ == "__main__":
    get_estimator().fit()
