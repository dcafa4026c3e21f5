"""Keras models where `keras.Model.fit` is no oracle: other losses, devices, files and names of optimizers."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from kit import classifier, mlp
from network_kit import assert_close, batches, fit, values_of

import fepipe as fe
from fepipe.backends import load_model, save_model, sparse_categorical_crossentropy, to_number, update_model
from fepipe.debug import checked
from fepipe.errors import CheckpointError, ConfigError, LabelError
from fepipe.ops.tensorop import (
    CrossEntropy,
    DiceLoss,
    FocalLoss,
    LambdaOp,
    MeanSquaredError,
    ModelOp,
    SuperLoss,
    TensorOp,
)


def tagger():
    embedding = keras.layers.Embedding(9, 4, mask_zero=True)
    return keras.Sequential([keras.Input((None,), dtype="int64"), embedding, keras.layers.Dense(2, "sigmoid")])


@pytest.mark.parametrize(
    "loss",
    [
        lambda: FocalLoss(("p", "y"), "loss"),
        lambda: FocalLoss(("p", "y"), "loss", shape_reduction="mean", normalize=False),
        lambda: DiceLoss(("p", "y"), "loss"),
        lambda: CrossEntropy(("p", "y"), "loss", form="binary", average_loss=False, class_weights={1: 3.0}),
        lambda: SuperLoss(MeanSquaredError(("p", "y"), "loss")),
    ],
)
def test_padding_changes_no_loss(loss):
    rng, model = np.random.default_rng(0), fe.build(tagger, None, mixed_precision="bfloat16")
    x, y = rng.integers(1, 9, (3, 4)), rng.integers(2, size=(3, 4, 2)).astype("float32")
    padded = {"x": np.pad(x, [(0, 0), (0, 3)]), "y": np.pad(y, [(0, 0), (0, 3), (0, 0)], constant_values=-1)}
    network = fe.Network([ModelOp(model, "x", "p", trainable=False, gradients=False), loss()])
    found, expected = (to_number(network.transform(batch, "eval")["loss"]) for batch in (padded, {"x": x, "y": y}))
    assert_close([found], [expected])


def test_deterministic_cross_entropy_avoids_the_kernel_that_a_gpu_refuses():
    fe.enable_deterministic(0)
    specs = tf.TensorSpec([None, 3]), tf.TensorSpec([None], "int64")
    traced = tf.function(lambda p, y: sparse_categorical_crossentropy(p, y, True), autograph=False)
    kinds = {op.type for op in traced.get_concrete_function(*specs).graph.get_operations()}
    assert "LogSoftmax" in kinds and "SparseSoftmaxCrossEntropyWithLogits" not in kinds
    with checked():  # No step of it makes a NaN.
        sparse_categorical_crossentropy(tf.ones((2, 3)), tf.constant([0, 2]), True)
    data = batches(4, 4)
    data[1]["y"][2] = 3
    with pytest.raises(LabelError, match="3 classes"):
        fit(classifier(fe.build(lambda: mlp("tensorflow"), "sgd")), data)


def test_an_op_that_scales_its_own_loss_has_it_unscaled():
    class OwnStep(TensorOp):
        def fe_retain_graph(self, retain=None):
            return True

        def forward(self, data, state):
            update_model(model, state["tape"].gradient(data, model.trainable_variables))

    def scaler():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01))

    model, twin = (fe.build(lambda: mlp("tensorflow"), optimizer) for optimizer in (scaler, "sgd"))
    scaled = LambdaOp(model.optimizer.scale_loss, "ce", "scaled")
    fit(fe.Network([*classifier(model).ops[:2], scaled, OwnStep("scaled")]), batches(8, 8), eager=True)
    fit(classifier(twin), batches(8, 8), eager=True)
    assert_close(values_of(model), values_of(twin))


@pytest.mark.parametrize("name", ["adadelta", "adagrad", "adam", "adamax", "adamw", "rmsprop", "sgd"])
def test_the_name_of_an_optimizer_means_the_same_on_both_frameworks(name):
    moves = []
    for backend in ("torch", "tensorflow"):
        model = fe.build(lambda backend=backend: mlp(backend, (4, 3)), name)
        start = values_of(model)[0]
        fit(classifier(model), batches(8, 8, 8), eager=True)
        moves.append(values_of(model)[0] - start)
    assert np.abs(moves[0].T - moves[1]).max() < 1e-3 * np.abs(moves[0]).max()


def test_a_weight_that_is_newer_than_the_optimizer_is_named_with_the_way_out():
    model = fe.build(lambda: mlp("tensorflow"), "sgd")
    fit(classifier(model), batches(4), eager=True)
    model.layers[0].enable_lora(2)
    with pytest.raises(ConfigError, match=r"lora_kernel_a' is newer .* fepipe.build\(lambda: model"):
        fit(classifier(model), batches(4))
    fit(classifier(fe.build(lambda: model, "sgd")), batches(4), eager=True)
    assert model.layers[0].lora_kernel_b.numpy().any()


def test_the_warm_up_leaves_a_layers_own_metric_alone():
    class Counting(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.rows = keras.metrics.Sum()

        def call(self, x):
            self.rows.update_state(keras.ops.shape(x)[0])
            return x

    model = fe.build(lambda: keras.Sequential([mlp("tensorflow"), Counting()]), "sgd")
    model.layers[1].rows.reset_state()
    fit(classifier(model), batches(4, 3))
    assert int(model.layers[1].rows.result()) == 7


ON_ANOTHER_DEVICE = """
import keras, numpy as np, tensorflow as tf
import fepipe as fe
from fepipe.ops.tensorop import LambdaOp, MeanSquaredError, ModelOp, UpdateOp

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
with tf.device("/CPU:1"):  # As a GPU would be, it is where variables go unless they are told otherwise.
    fe.enable_deterministic(0)
    make = lambda: keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model = fe.build(make, "adamw", mixed_precision="float16", device="cpu")
    noise = LambdaOp(lambda x: x + keras.random.normal((2,)), "x", "noisy")
    ops = [noise, ModelOp(model, "noisy", "p"), MeanSquaredError(("p", "x"), "l"), UpdateOp(model, "l", merge_grad=2)]
    data = fe.datasets.NumpyDataset({"x": np.zeros((16, 2), "float32")})
    fe.Estimator(fe.Pipeline(data, batch_size=2), fe.Network(ops, compile=True), 1, log_steps=None).fit()
print({variable.value.device[-5:] for variable in (*model.variables, *model.optimizer.variables)})
print(int(model.optimizer.iterations) > 0)
"""


@pytest.mark.slow
def test_every_variable_is_on_the_device_that_was_asked_for():
    done = subprocess.run([sys.executable, "-c", ON_ANOTHER_DEVICE], capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["{'CPU:0'}", "True"], done.stderr


@pytest.mark.parametrize("whole", [False, True])
def test_a_changed_byte_in_a_file_of_weights_is_refused(tmp_path, whole):
    saved, other = (fe.build(lambda seed=seed: mlp("tensorflow", seed=seed), None) for seed in (0, 1))
    path, before = Path(save_model(saved, tmp_path, save_architecture=whole)), other.get_weights()
    (by_keras := mlp("tensorflow", seed=2)).load_weights(path)
    np.testing.assert_equal(by_keras.get_weights(), saved.get_weights())
    content = bytearray(path.read_bytes())
    content[content.index(saved.get_weights()[0].tobytes()) + 9] ^= 1
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match="is damaged"):
        load_model(other, path)
    np.testing.assert_equal(other.get_weights(), before)
