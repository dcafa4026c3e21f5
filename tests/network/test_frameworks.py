"""Imports, seeding, and the private parts of Keras that fepipe relies on."""

import os
import subprocess
import sys

import numpy as np
import pytest
from kit import mlp
from network_kit import framework

from fepipe.errors import ConfigError

SEEDED = """
import sys
import numpy as np
import fepipe as fe
from fepipe.backends import to_number
from fepipe.ops.tensorop import MeanSquaredError, ModelOp, UpdateOp
from fepipe.datasets import NumpyDataset

def torch_model():
    from torch import nn
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 4))

def keras_model():
    import keras
    from keras import layers
    return keras.Sequential([keras.Input((4,)), layers.Dense(8), layers.Dropout(0.5), layers.Dense(4)])

def train(model_fn):
    model, x = fe.build(model_fn, "adam"), np.random.rand(8, 4).astype("float32")
    network = fe.Network([ModelOp(model, "x", "p"), MeanSquaredError(("p", "x"), "mse"), UpdateOp(model, "mse")])
    pipeline = fe.Pipeline(NumpyDataset({"x": x}), batch_size=4, num_process=0)
    fe.Estimator(pipeline, network, 1, log_steps=None).fit()
    return to_number(network.transform({"x": x}, "eval")["p"]).tobytes().hex()

for name, other in (sys.argv[1:], sys.argv[:0:-1]):
    model_fn = torch_model if name == "torch" else keras_model
    fe.enable_deterministic(7)
    assert name not in sys.modules
    first = train(model_fn)
    assert (other in sys.modules) == (other == sys.argv[1])
    fe.enable_deterministic(7)
    assert train(model_fn) == first != train(model_fn)
    print(name, first)
"""

MISSING = """
import sys
sys.modules.update(torch=None, tensorflow=None, keras=None)
import fepipe as fe
from fepipe.errors import MissingFrameworkError

for name in ("torch", "tensorflow"):
    models = f"fepipe.architectures.{name}"
    for attempt in (lambda: __import__(models), lambda: fe.build(lambda: __import__(name), None)):
        try:
            attempt()
        except MissingFrameworkError as error:
            print(f"`pip install {name}`" in str(error))
"""


def output_of(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.slow
def test_a_seed_holds_whenever_and_in_whichever_order_the_frameworks_are_imported():
    first, second = output_of(SEEDED, "torch", "tensorflow"), output_of(SEEDED, "tensorflow", "torch")
    assert len(first) == 2 and first == second[::-1]


@pytest.mark.slow
def test_a_missing_framework_comes_with_its_install_command():
    assert output_of(MISSING) == ["True"] * 4


@pytest.fixture
def internals():
    return framework("fepipe.backends._tensorflow._internals")


def test_layers_weights_and_buffers_cover_a_keras_model_once(internals):
    keras = framework("keras")
    inner = mlp("tensorflow", (4, 8, 4), norm=True, dropout=0.1)
    model = keras.Model(x := keras.Input((4,)), inner(inner(x)))
    layers = list(internals.named_layers(model, lambda layer, place: str(place)).values())
    assert layers == [model, inner, *inner.layers]
    trainable = list(map(id, model.trainable_variables))
    model.trainable = False
    weights, buffers = (
        [id(v) for x in layers for v in own(x)] for own in (internals.own_weights, internals.own_buffers)
    )
    assert weights == trainable and sorted(weights + buffers) == sorted(map(id, model.variables))


def test_declared_inputs_of_each_kind_of_keras_model(internals):
    keras = framework("keras")
    functional = keras.Model(x := keras.Input((4,), dtype="float64"), keras.layers.Dense(1)(x))
    found = [internals.declared_inputs(model) for model in (functional, mlp("tensorflow"), keras.Sequential())]
    assert [[tensor.dtype for tensor in tensors] for tensors in found] == [["float64"], ["float32"], []]


def test_the_global_seed_state_is_behind_unseeded_draws(internals):
    state, draw = internals.global_seed_state(), framework("keras").random.uniform
    before, first = state.numpy(), draw((3,))
    assert not np.array_equal(draw((3,)), first)
    internals.stored(state).assign(before)
    assert np.array_equal(draw((3,)), first)


def test_a_keras_without_a_private_part_is_named(internals):
    with pytest.raises(ConfigError, match=r"fepipe needs _layers, which Keras 3\.\d+.* lacks"):
        internals.named_layers(object(), lambda layer, place: "")
