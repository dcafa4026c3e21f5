"""On TensorFlow the short fits of `check` run as a graph, wherever that gives what eager steps give."""

import sys

import numpy as np
import pytest

import fepipe as fe
from fepipe.debug._check._fitting import fit
from fepipe.debug._check._probe import FullProbe
from fepipe.ops.tensorop import LambdaOp, MeanSquaredError, ModelOp, UpdateOp

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.gettrace() is not None, reason="a tracer keeps them eager")]


def counting():
    calls = 0

    def scaled(x):
        nonlocal calls
        calls += 1
        return x * calls

    return scaled


def noting():
    notes = []
    return lambda x: notes.append(x) or x * len(notes)


BETWEEN = {
    "pure": lambda: lambda x: x * 2,
    "counts": counting,
    "keeps a list": noting,
    "draws with NumPy": lambda: lambda x: x * np.random.rand(),
    "draws with tf.random": lambda: lambda x: tf.nn.dropout(x, 0.5),
    "reads values": lambda: lambda x: x / float(np.abs(x.numpy()).max()),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_a_short_fit_has_the_bits_of_eager_steps(name, monkeypatch):
    apply, applied = keras.optimizers.SGD.apply, []
    spy = eval("lambda *args: applied.append(1) or apply(*args)", {"__file__": keras.__file__} | locals())
    monkeypatch.setattr(keras.optimizers.SGD, "apply", spy)  # It counts as Keras's code, since it keeps a note.

    def losses(eagerly):
        keras.utils.set_random_seed(0)
        layers = [keras.Input((4,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
        model = fe.build(lambda: keras.Sequential(layers), "sgd")
        ops = [ModelOp(model, "x", "p"), LambdaOp(BETWEEN[name](), "p", "p"), MeanSquaredError(("p", "y"), "loss")]
        x = np.random.rand(8, 4).astype("float32") / 20
        pipeline = fe.Pipeline(fe.datasets.NumpyDataset({"x": x, "y": x[:, :1]}), batch_size=8, seed=0)
        estimator = fe.Estimator(pipeline, fe.Network([*ops, UpdateOp(model, "loss")]), 1)
        applied.clear()
        tf.config.run_functions_eagerly(eagerly)
        try:
            return fit(FullProbe(estimator.system, 1, ""), "loss").losses
        finally:
            tf.config.run_functions_eagerly(False)

    expected = losses(eagerly=True)
    assert len(applied) == len(expected) == 20
    assert losses(eagerly=False) == expected
    assert (len(applied) == 2) == (name == "pure")
    assert not tf.config.optimizer.get_experimental_options()["disable_meta_optimizer"]
