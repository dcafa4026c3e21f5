"""Small differences from FastEstimator that stay, as the table of docs/migrating.md gives them."""

import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import fepipe
from fepipe.datasets import NumpyDataset
from fepipe.errors import ConfigError, DataError
from fepipe.ops import numpyop, tensorop


@pytest.fixture
def fe():
    fepipe.compat.install()
    return importlib.import_module("fastestimator")


def test_data(fe):
    assert type(fe.dataset.NumpyDataset({"y": [1, 2]})["y"]) is np.ndarray
    assert fe.dataset.NumpyDataset({"y": ["a", "b"]})["y"] == ["a", "b"]
    assert isinstance(fe.Pipeline(tf.data.Dataset.from_tensors({"x": [1]})).get_results()["x"], torch.Tensor)
    loader = torch.utils.data.DataLoader([{"x": 1}])
    with fe.Pipeline(loader)("train") as opened:
        assert opened is not loader
    both = fe.dataset.InterleaveDataset([NumpyDataset({"y": [1, 2]})] * 2)
    assert both.summary().keys["y"].num_unique_values is None


def test_numpy_ops(fe):
    image = np.zeros((8, 8, 3), np.int64)
    with pytest.raises(DataError, match="dtype"):
        fe.op.numpyop.univariate.RandomShapes("x", "x").transform({"x": image})
    with pytest.raises(ConfigError, match="masks_in"):
        fe.op.numpyop.multivariate.HorizontalFlip(image_in="x", masks_in=["a", "b"])
    with pytest.raises(ValueError, match="longer"):
        fe.op.numpyop.univariate.Minmax(["x"], ["x"]).forward([image, image], {})
    clashing = fe.Pipeline(NumpyDataset({"x": [1]}), ops=[numpyop.Batch(1), numpyop.Batch(2)])
    with pytest.raises(ConfigError, match="Batch"):
        clashing.get_results()


def test_tensor_ops(fe):
    ones, state = torch.ones(2, 1), {"mode": "train"}
    wrapping = fe.op.tensorop.loss.SuperLoss(tensorop.MeanSquaredError(("p", "y"), "mse"))
    wrapping.build("torch", torch.device("cpu"))
    choice = fe.op.tensorop.meta.OneOf(*(tensorop.LambdaOp(abs, "x", "x") for _ in "ab"))
    choice.build("torch", torch.device("cpu"))
    for result in (wrapping.forward([ones, ones], state), choice.forward([ones], state)):
        assert [type(value) for value in result] == [torch.Tensor]
    assert list(fe.Network([tensorop.Delete("x")]).transform({"x": ones, "y": ones}, "infer")) == ["y"]
    with pytest.raises(ConfigError, match="optimizer"):
        fe.op.tensorop.model.UpdateOp(fe.build(lambda: torch.nn.Linear(1, 1), None), "mse")
    with pytest.raises(ConfigError, match="build"):
        fe.op.tensorop.gradient.GradientOp("mse", "g", model=torch.nn.Linear(1, 1))


def test_functions(fe):
    assert fe.backend.check_nan(torch.ones(1)) is False
    with pytest.raises(fepipe.errors.FepipeError):
        fe.backend.get_gradient(torch.ones(1, requires_grad=True) * 2, torch.ones(1, requires_grad=True))
    op = fe.op.Op()
    assert fe.schedule.get_current_items([op, op]) == [op]
    assert fe.op.tensorop.loss.focal_loss.focal_loss is fe.backend.focal_loss
    model = fe.build(
        lambda: keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]),
        lambda: keras.optimizers.AdamW(0.1, weight_decay=0.5),
    )
    fe.backend.set_lr(model, 0.01)
    assert model.current_optimizer.weight_decay == 0.5


def test_a_run(fe, tmp_path):
    class Painter(fe.trace.Trace):
        def on_epoch_end(self, data):
            data.write_without_log("art", np.zeros((3, 8, 8, 3), np.uint8))

    model = fe.build(lambda: torch.nn.Linear(1, 1), "sgd")
    ops = [
        tensorop.ModelOp(model, "x", "p"),
        tensorop.MeanSquaredError(("p", "x"), "mse"),
        tensorop.UpdateOp(model, "mse"),
    ]
    pipeline = fe.Pipeline({"only": NumpyDataset({"x": np.ones((2, 1), "float32")})}, batch_size=2)
    traces = [Painter(outputs="art"), fe.trace.io.ImageSaver("art", tmp_path, "train")]
    estimator = fe.Estimator(pipeline, fe.Network(ops), 1, traces=traces)
    assert [key for key in estimator.fit("run").history["train"] if "mse" in key] == ["mse"]
    assert [file.name for file in tmp_path.glob("*.png")] == ["art_train_epoch_1.png"]
    assert "mse" not in estimator.monitor_names
    assert fe.trace.adapt.EarlyStopping().best is None
