"""LeNet on digits, with a custom op in worker processes, a custom Trace and schedulers."""

import os

import fastestimator as fe
import numpy as np
from fastestimator.architecture.pytorch import LeNet
from fastestimator.dataset.data import skl_digits
from fastestimator.op.numpyop.meta.sometimes import Sometimes
from fastestimator.op.numpyop.multivariate import Resize, Rotate
from fastestimator.op.numpyop.numpyop import NumpyOp
from fastestimator.op.numpyop.univariate import ExpandDims, Minmax
from fastestimator.op.tensorop.loss import CrossEntropy
from fastestimator.op.tensorop.model import ModelOp, UpdateOp
from fastestimator.schedule import EpochScheduler, cosine_decay
from fastestimator.trace.adapt import LRScheduler
from fastestimator.trace.io import BestModelSaver, CSVLogger
from fastestimator.trace.metric import Accuracy
from fastestimator.trace.trace import Trace
from fastestimator.util import to_number, to_set
from fastestimator.util.traceability_util import traceable


@traceable()
class Speckle(NumpyOp):
    def forward(self, data, state):
        from fastestimator.util import to_list

        (image,) = to_list(data)
        return fe.backend.clip_by_value(image + np.random.normal(0, 0.02, image.shape), 0, 1), os.getpid()


@traceable()
class Census(Trace):
    def __init__(self):
        super().__init__(inputs=("y", "pid"), outputs=("largest_batch", "workers"), mode="train")

    def on_epoch_begin(self, data):
        self.sizes, self.pids = [], set()

    def on_batch_end(self, data):
        self.sizes.append(len(data["y"]))
        self.pids |= to_set(to_number(data["pid"]).tolist())

    def on_epoch_end(self, data):
        data.write_with_log("largest_batch", max(self.sizes))
        data.write_with_log("workers", len(self.pids - {os.getpid()}))


def get_estimator(epochs=4, batch_size=16, weights_path=None, save_dir="."):
    fe.enable_deterministic(0)
    train_data = skl_digits.load_data()
    eval_data, test_data = train_data.split(0.1, 0.1, seed=0)
    pipeline = fe.Pipeline(
        train_data=train_data,
        eval_data=eval_data,
        test_data=test_data,
        batch_size=EpochScheduler({1: batch_size, 3: 2 * batch_size * fe.util.get_num_devices()}),
        ops=[
            Minmax(inputs="x", outputs="x"),
            Resize(20, 20, image_in="x"),
            Sometimes(Rotate(image_in="x", limit=10, mode="train")),
            Speckle(inputs="x", outputs=("x", "pid"), mode="train"),
            ExpandDims(inputs="x", outputs="x", axis=0),
        ],
        num_process=2,
    )
    model = fe.build(lambda: LeNet((1, 20, 20)), "adam", weights_path, "lenet")
    network = fe.Network(
        ops=[
            ModelOp(model=model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="ce"),
            UpdateOp(model=model, loss_name="ce"),
        ]
    )
    traces = [
        Accuracy(true_key="y", pred_key="y_pred"),
        Census(),
        LRScheduler(model=model, lr_fn=lambda epoch: cosine_decay(epoch, cycle_length=epochs + 1, init_lr=3e-3)),
        BestModelSaver(model, save_dir, metric="accuracy", save_best_mode="max", load_best_final=True),
        CSVLogger(os.path.join(save_dir, "log.csv")),
    ]
    return fe.Estimator(pipeline=pipeline, network=network, epochs=epochs, traces=traces)
