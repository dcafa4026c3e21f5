"""Two named datasets with an op for one of them, a metric for each, and a run that can be taken up again."""

import os

import fastestimator as fe
import numpy as np
import torch
from fastestimator.dataset import NumpyDataset
from fastestimator.op.numpyop import LambdaOp
from fastestimator.op.tensorop.loss import CrossEntropy
from fastestimator.op.tensorop.model import ModelOp, UpdateOp
from fastestimator.trace import Trace
from fastestimator.trace.io import CSVLogger, RestoreWizard
from fastestimator.trace.meta import per_ds
from fastestimator.trace.metric import Accuracy
from fastestimator.util import to_number, traceable


def domain(count, scale, seed):
    x = np.random.default_rng(seed).normal(size=(count, 2)).astype("float32")
    return NumpyDataset({"x": x * scale, "y": (x[:, 0] > x[:, 1]).astype("int64")})


@per_ds
@traceable()
class Errors(Trace):
    def __init__(self, true_key, pred_key):
        super(Errors, self).__init__(inputs=(true_key, pred_key), outputs=("errors", "seen"), mode="eval")  # noqa: UP008
        self.seen = 0

    def on_epoch_begin(self, data):
        self.errors = 0

    def on_batch_end(self, data):
        y_true, y_pred = (to_number(data[key]) for key in self.inputs)
        self.errors += int((y_pred.argmax(-1) != y_true).sum())
        self.seen += len(y_true)

    def on_epoch_end(self, data):
        data.write_with_log("errors", self.errors)
        data.write_with_log("seen", self.seen)


def get_estimator(epochs=2, save_dir="."):
    fe.record_history(False)
    fe.enable_deterministic(0)
    pipeline = fe.Pipeline(
        train_data={"metres": domain(200, 1, 0), "millimetres": domain(200, -1000, 1)},
        eval_data={"metres": domain(60, 1, 2), "millimetres": domain(40, -1000, 3)},
        batch_size=16,
        ops=LambdaOp(lambda x: x / -1000, inputs="x", outputs="x", ds_id="millimetres"),
    )
    model = fe.build(lambda: torch.nn.Linear(2, 2), lambda x: torch.optim.SGD(x, lr=0.3), model_name="line")
    network = fe.Network(
        ops=[
            ModelOp(model=model, inputs="x", outputs="logits"),
            CrossEntropy(inputs=("logits", "y"), outputs="ce", from_logits=True),
            UpdateOp(model=model, loss_name="ce"),
        ]
    )
    traces = [
        Accuracy("y", "logits"),
        Errors("y", "logits"),
        RestoreWizard(os.path.join(save_dir, "restore")),
        CSVLogger(os.path.join(save_dir, "log.csv")),
    ]
    return fe.Estimator(pipeline, network, epochs, traces=traces)
