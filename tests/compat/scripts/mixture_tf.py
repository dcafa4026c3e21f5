"""Balanced batches from a common and a rare class, with noise in every other epoch, saved and loaded by hand."""

import os

import fastestimator as fe
import numpy as np
import tensorflow as tf
from fastestimator.dataset import BatchDataset, CombinedDataset
from fastestimator.dataset.numpy_dataset import NumpyDataset
from fastestimator.op.tensorop.loss.cross_entropy import CrossEntropy
from fastestimator.op.tensorop.model.model import ModelOp
from fastestimator.op.tensorop.model.update import UpdateOp
from fastestimator.op.tensorop.tensorop import TensorOp
from fastestimator.schedule import RepeatScheduler
from fastestimator.trace.io import CSVLogger
from fastestimator.util import traceable


def cluster(label, count):
    x = np.random.normal(3 * label, 1, (count, 4)).astype("float32")
    return NumpyDataset({"x": x, "y": np.full(count, label)})


@traceable()
class Noise(TensorOp):
    def __init__(self, inputs, outputs, mode):
        super().__init__(inputs=inputs, outputs=outputs, mode=mode)
        self.batches = tf.Variable(0, trainable=False)

    def forward(self, data, state):
        self.batches.assign_add(1)
        return data + fe.backend.random_normal_like(data, std=0.1)


@traceable(blacklist="noise")
class Keeper(fe.trace.Trace):
    def __init__(self, noise, folder):
        super().__init__(inputs="y", outputs=("rare_share", "noisy_batches"), mode="train")
        self.noise, self.folder, self.labels = noise, folder, []

    def on_begin(self, data):
        if os.path.exists(self.folder):
            self.system.load_state(self.folder)

    def on_batch_end(self, data):
        self.labels.append(data["y"])

    def on_epoch_end(self, data):
        data.write_with_log("rare_share", np.concatenate(self.labels).mean())
        data.write_with_log("labels", len(self.labels))
        data.write_with_log("noisy_batches", self.noise.batches.numpy())
        self.system.add_graph("so far", self.system.summary)
        self.system.save_state(self.folder)


def get_estimator(epochs=2, save_dir="."):
    fe.enable_deterministic(0)
    pipeline = fe.Pipeline(
        train_data=BatchDataset([cluster(0, 240), cluster(1, 12)], num_samples=[8, 8]),
        eval_data=CombinedDataset([cluster(0, 50), cluster(1, 50)]),
        batch_size=25,
    )
    model = fe.build(
        model_fn=lambda: tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(2, activation="softmax")]),
        optimizer_fn=lambda: tf.keras.optimizers.Adam(0.1),
        model_name="line",
    )
    noise = Noise(inputs="x", outputs="x", mode="train")
    network = fe.Network(
        ops=[
            RepeatScheduler([noise, None]),
            ModelOp(model=model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="ce"),
            UpdateOp(model=model, loss_name="ce"),
        ]
    )
    traces = [
        fe.trace.metric.MCC("y", "y_pred"),
        Keeper(noise, os.path.join(save_dir, "state")),
        CSVLogger(os.path.join(save_dir, "log.csv")),
    ]
    return fe.Estimator(pipeline, network, epochs, traces=traces)
