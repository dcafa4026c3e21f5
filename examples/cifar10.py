"""A small convolutional net on CIFAR-10, read from class folders.

fepipe train examples/cifar10.py --backend torch --data_dir FOLDER

The folder holds train/CLASS/ and test/CLASS/ with images of 32 x 32 pixels. Without one, the data is downloaded.
"""

from pathlib import Path

import fepipe as fe
from fepipe.datasets import LabeledDirDataset, cifar10
from fepipe.ops.numpyop import Cache, ChannelTranspose, ReadImage, ToFloat
from fepipe.ops.tensorop import CrossEntropy, ModelOp, UpdateOp
from fepipe.traces import Accuracy


def torch_model():
    from torch import nn, optim

    def net():
        features = [nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
        dense = [nn.Linear(16 * 5 * 5, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
        return nn.Sequential(*features, nn.Flatten(), *dense)

    return fe.build(net, lambda parameters: optim.SGD(parameters, lr=0.01, momentum=0.9))


def tensorflow_model():
    from keras import Input, Sequential, layers, optimizers

    def net():
        features = [layers.Conv2D(6, 5, activation="relu"), layers.MaxPool2D()]
        features += [layers.Conv2D(16, 5, activation="relu"), layers.MaxPool2D()]
        dense = [layers.Dense(120, "relu"), layers.Dense(84, "relu"), layers.Dense(10)]
        return Sequential([Input((32, 32, 3)), *features, layers.Flatten(), *dense])

    return fe.build(net, lambda: optimizers.SGD(0.01, momentum=0.9))


def get_estimator(backend="torch", data_dir=None, epochs=10, batch_size=100, seed=0):
    fe.enable_deterministic(seed)
    if data_dir is None:
        train, evaluation = cifar10.load_data()
        ops = []
    else:
        train = LabeledDirDataset(Path(data_dir, "train"))
        evaluation = LabeledDirDataset(Path(data_dir, "test"), label_mapping=train.mapping)
        # Each file is decoded in the first epoch only.
        ops = [ReadImage("x", "x"), Cache()]
    ops += [ToFloat("x", "x")]
    if backend == "torch":
        ops += [ChannelTranspose("x", "x")]
    pipeline = fe.Pipeline(train, evaluation, batch_size=batch_size, ops=ops)

    model = {"torch": torch_model, "tensorflow": tensorflow_model}[backend]()
    network = fe.Network(
        [
            ModelOp(model, inputs="x", outputs="logits"),
            CrossEntropy(inputs=("logits", "y"), outputs="ce", from_logits=True),
            UpdateOp(model, loss_name="ce"),
        ]
    )
    return fe.Estimator(pipeline, network, epochs, traces=[Accuracy("y", "logits")], log_steps=250)


if __name__ == "__main__":
    get_estimator().fit()
