"""A GAN that learns a cloud of points around (2, -1), and then samples from its saved generator."""

import os

import fastestimator as fe
import numpy as np
import tensorflow as tf
from fastestimator.backend import binary_crossentropy, feed_forward
from fastestimator.op.numpyop import LambdaOp
from fastestimator.op.tensorop import TensorOp
from fastestimator.op.tensorop.model import ModelOp, UpdateOp
from fastestimator.trace.adapt import LRScheduler
from fastestimator.trace.io import ModelSaver
from tensorflow.keras import layers


def generator():
    return tf.keras.Sequential([layers.Input((2,)), layers.Dense(2)])


def discriminator():
    return tf.keras.Sequential([layers.Input((2,)), layers.Dense(32), layers.LeakyReLU(), layers.Dense(1)])


class GLoss(TensorOp):
    def forward(self, data, state):
        return binary_crossentropy(y_pred=data, y_true=tf.ones_like(data), from_logits=True)


class DLoss(TensorOp):
    def forward(self, data, state):
        real, fake = data
        real_loss = binary_crossentropy(real, tf.ones_like(real), from_logits=True)
        return real_loss + binary_crossentropy(fake, tf.zeros_like(fake), from_logits=True)


def get_estimator(epochs, save_dir):
    points = np.random.normal((2, -1), 0.5, (3200, 2)).astype("float32")
    pipeline = fe.Pipeline(
        train_data=fe.dataset.NumpyDataset({"x": points}),
        batch_size=32,
        ops=[LambdaOp(fn=lambda: np.random.normal(size=[2]).astype("float32"), outputs="z")],
        num_process=0,
    )
    g, d = fe.build(
        model_fn=lambda: [generator(), discriminator()],
        optimizer_fn=[lambda: tf.optimizers.Adam(1e-2, beta_1=0.5)] * 2,
        model_name=["generator", "discriminator"],
    )
    network = fe.Network(
        ops=[
            ModelOp(model=g, inputs="z", outputs="x_fake"),
            ModelOp(model=d, inputs="x_fake", outputs="fake_score"),
            GLoss(inputs="fake_score", outputs="gloss"),
            UpdateOp(model=g, loss_name="gloss"),
            ModelOp(model=d, inputs="x", outputs="true_score"),
            DLoss(inputs=("true_score", "fake_score"), outputs="dloss"),
            UpdateOp(model=d, loss_name="dloss"),
        ]
    )
    traces = [
        LRScheduler(g, lambda step: fe.schedule.cosine_decay(step, 100 * epochs, 1e-2)),
        ModelSaver(model=g, save_dir=save_dir, frequency=epochs),
    ]
    return fe.Estimator(pipeline=pipeline, network=network, epochs=epochs, traces=traces)


def fastestimator_run(epochs=8, save_dir="."):
    fe.enable_deterministic(0)
    get_estimator(epochs, save_dir).fit()
    g = fe.build(generator, None, weights_path=os.path.join(save_dir, f"generator_epoch_{epochs}.h5"))
    samples = feed_forward(g, tf.random.normal((2000, 2)), training=False)
    np.save(os.path.join(save_dir, "samples.npy"), samples.numpy())
