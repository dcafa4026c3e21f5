"""Adversarial training on a table, through the step's tape, with a schedule of optimizers."""

import os

import fastestimator as fe
import tensorflow as tf
from fastestimator.dataset.data import breast_cancer
from fastestimator.op.tensorop import Average, TensorOp
from fastestimator.op.tensorop.gradient import Watch
from fastestimator.op.tensorop.loss import CrossEntropy
from fastestimator.op.tensorop.model import ModelOp, UpdateOp
from fastestimator.schedule.schedule import EpochScheduler
from fastestimator.trace.io import CSVLogger
from fastestimator.trace.metric import Accuracy
from fastestimator.trace.metric.auc import AUCScore
from sklearn.preprocessing import StandardScaler
from tensorflow.keras import layers


def create_dnn():
    inputs = layers.Input((30,))
    hidden = layers.Dropout(0.2)(layers.Dense(16, activation="relu")(inputs))
    return tf.keras.Model(inputs, layers.Dense(1, activation="sigmoid")(hidden))


class Attack(TensorOp):
    def __init__(self, inputs, outputs, epsilon, mode=None):
        super().__init__(inputs=inputs, outputs=outputs, mode=mode)
        self.epsilon = epsilon

    def fe_retain_graph(self, retain=None):
        return True

    def forward(self, data, state):
        x, loss = data
        with state["tape"].stop_recording():
            return x + self.epsilon * tf.sign(state["tape"].gradient(loss, x))


def get_estimator(epochs=4, epsilon=0.1, save_dir="."):
    fe.enable_deterministic(0)
    train_data, eval_data = breast_cancer.load_data()
    scaler = StandardScaler()
    train_data["x"] = scaler.fit_transform(train_data["x"])
    eval_data["x"] = scaler.transform(eval_data["x"])
    pipeline = fe.Pipeline(train_data=train_data, test_data=eval_data, batch_size=16)
    optimizers = EpochScheduler({1: lambda: tf.optimizers.Adam(1e-2), epochs: lambda: tf.optimizers.SGD(0.05)})
    model = fe.build(model_fn=create_dnn, optimizer_fn=optimizers, model_name="dnn")
    assert model.fe_compiled
    network = fe.Network(
        ops=[
            Watch(inputs="x"),
            ModelOp(inputs="x", model=model, outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="base_ce"),
            Attack(inputs=("x", "base_ce"), outputs="x_adverse", epsilon=epsilon),
            ModelOp(inputs="x_adverse", model=model, outputs="y_pred_adv"),
            CrossEntropy(inputs=("y_pred_adv", "y"), outputs="adv_ce"),
            Average(inputs=("base_ce", "adv_ce"), outputs="avg_ce"),
            UpdateOp(model=model, loss_name="avg_ce"),
        ]
    )
    traces = [Accuracy("y", "y_pred"), AUCScore("y", "y_pred"), CSVLogger(os.path.join(save_dir, "log.csv"))]
    return fe.Estimator(pipeline, network, epochs, traces=traces, monitor_names=["base_ce", "adv_ce"])
