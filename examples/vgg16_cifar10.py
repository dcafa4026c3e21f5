"""VGG16 on CIFAR-10, with augmentation, mixed precision and a cosine schedule. It is meant for a GPU.

fepipe train examples/vgg16_cifar10.py --backend torch --data_dir FOLDER

The folder holds train/CLASS/ and test/CLASS/ with images of 32 x 32 pixels. Without one, the data is downloaded.
"""

import math
from pathlib import Path

import fepipe as fe
from fepipe.datasets import LabeledDirDataset, cifar10
from fepipe.ops import numpyop as op
from fepipe.ops.tensorop import CrossEntropy, ModelOp, UpdateOp
from fepipe.traces import Accuracy, LRScheduler, NaNTrace

PEAK_RATE = 1e-3


def get_estimator(backend="torch", data_dir=None, epochs=15, batch_size=256, mixed_precision="bfloat16", seed=0):
    fe.enable_deterministic(seed)
    if data_dir is None:
        train, evaluation = cifar10.load_data()
        ops = []
    else:
        train = LabeledDirDataset(Path(data_dir, "train"))
        evaluation = LabeledDirDataset(Path(data_dir, "test"), label_mapping=train.mapping)
        ops = [op.ReadImage("x", "x"), op.Cache()]
    ops += [
        op.PadIfNeeded(40, 40, image_in="x", mode="train"),
        op.RandomCrop(32, 32, image_in="x", mode="train"),
        op.Sometimes(op.HorizontalFlip(image_in="x", mode="train")),
        op.Normalize("x", "x", mean=(0.491, 0.482, 0.447), std=(0.247, 0.243, 0.262)),
    ]
    if backend == "torch":
        from fepipe.architectures.torch import VGG16

        ops += [op.ChannelTranspose("x", "x")]
    else:
        from fepipe.architectures.tensorflow import VGG16
    pipeline = fe.Pipeline(train, evaluation, batch_size=batch_size, ops=ops)

    model = fe.build(VGG16, "adam", mixed_precision=mixed_precision)
    network = fe.Network(
        [
            ModelOp(model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="ce"),
            UpdateOp(model, loss_name="ce"),
        ]
    )
    steps_per_epoch = math.ceil(len(train) / batch_size)

    def rate(step):
        warm_up = min(step / steps_per_epoch, 1)
        return PEAK_RATE * warm_up * (1 + math.cos(math.pi * step / (epochs * steps_per_epoch + 1))) / 2

    traces = [Accuracy("y", "y_pred"), LRScheduler(model, rate), NaNTrace()]
    return fe.Estimator(pipeline, network, epochs, traces=traces, log_steps=500)


if __name__ == "__main__":
    get_estimator().fit()
