"""What a Trace changes in the middle of a run takes effect in a TensorFlow graph, as it does eagerly."""

import dataclasses
import functools
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from network_kit import On, assert_close, batches, fit

import fepipe as fe
from fepipe.errors import FepipeWarning
from fepipe.ops.tensorop import CrossEntropy, LambdaOp, ModelOp, TensorOp, UpdateOp

DATA = batches(*[6] * 8)
SHARPNESS = 1.0
TABLE = {"loss": {"weight": 1.0}, "step": 0}
activations = []


@dataclasses.dataclass(slots=True)
class Config:
    gain: float = 1.0
    step: int = 0

    @property
    def doubled(self):
        return 2 * self.gain


class Gating(keras.layers.Layer):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.gate = 1.0

    def call(self, x):
        return self.gated(x) + self.shift

    def gated(self, x):
        return x * self.gate * getattr(self, "boost", 1.0)


class Gated(Gating):
    def call(self, x):
        self.latest = x
        return super().call(self.latest)


class Weighed(TensorOp):
    def __init__(self, config):
        super().__init__("p", "p")
        self.config = config
        self.by_class = np.ones(3, "float32")
        self.terms = {"first": [1.0]}
        self.tensor = tf.constant(1.0)

    def forward(self, data, state):
        data = keras.activations.linear(data) * TABLE["loss"].get("weight")
        return data * self.by_class * self.terms["first"][0] * self.tensor * self.config.doubled * SHARPNESS


def identity():
    return fe.build(lambda: keras.Sequential([keras.Input((4,)), keras.layers.Identity()]), None)


def run_with(change, eager, at=lambda step: step == 3):
    keras.utils.set_random_seed(0)
    temperature, run = 1.0, SimpleNamespace(config=Config(), gated=Gated(), options={"scale": 1.0}, traced=[])
    run.dense = keras.layers.Dense(5, "tanh", kernel_regularizer=keras.regularizers.L2(0.01))
    run.dropout = keras.layers.Dropout(0.1, seed=1)
    layers = [keras.Input((4,)), run.dense, run.gated, run.dropout, keras.layers.Dense(3)]
    run.model = fe.build(lambda: keras.Sequential(layers), lambda: keras.optimizers.SGD(0.1, 0.9, weight_decay=0.01))
    traced = run.traced

    def cooled(options, p):
        traced.append(not tf.executing_eagerly())
        return p * options["scale"] / temperature

    def set_temperature(value):
        nonlocal temperature
        temperature = value

    run.set_temperature = set_temperature
    run.weighed, run.cooled = Weighed(run.config), LambdaOp(functools.partial(cooled, run.options), "p", "p")
    run.loss, run.update = CrossEntropy(("p", "y"), "ce", from_logits=True), UpdateOp(run.model, "ce")
    network = fe.Network([ModelOp(run.model, "x", "p"), run.weighed, run.cooled, run.loss, run.update])
    changing = On("on_batch_begin", lambda system: at(system.global_step) and change(run))
    try:
        fit(network, DATA, 1, [changing], eager=eager)
    finally:
        globals()["SHARPNESS"], Gating.shift, TABLE["loss"]["weight"] = 1.0, 0.0, 1.0
    return run.model.get_weights(), sum(traced)


CHANGES = {
    "an op's None": lambda run: setattr(run.update, "clip_norm", 0.1),
    "an op's dict": lambda run: setattr(run.loss, "class_weights", {1: 9.0}),
    "an op's function": lambda run: setattr(run.cooled, "fn", lambda p: p / 3),
    "an op's tensor": lambda run: setattr(run.weighed, "tensor", tf.constant(3.0)),
    "inside an array": lambda run: run.weighed.by_class.put(1, 3),
    "inside a list in a dict": lambda run: run.weighed.terms["first"].insert(0, 3.0),
    "a partial's dict": lambda run: run.options.update(scale=3.0),
    "behind a property": lambda run: setattr(run.config, "gain", 3.0),
    "a closure": lambda run: run.set_temperature(3.0),
    "a global": lambda run: globals().update(SHARPNESS=3.0),
    "a layer's attribute": lambda run: setattr(run.gated, "gate", 3.0),
    "a layer's class": lambda run: setattr(Gating, "shift", 1.0),
    "a new attribute": lambda run: setattr(run.gated, "boost", 3.0),
    "inside a global": lambda run: TABLE["loss"].update(weight=3.0),
    "an activation": lambda run: setattr(run.dense, "activation", keras.activations.relu),
    "dropout": lambda run: setattr(run.dropout, "rate", 0.5),
    "a regularizer": lambda run: setattr(run.dense.kernel_regularizer, "l2", 0.5),
    "trainable": lambda run: setattr(run.dense, "trainable", False),
    "momentum": lambda run: setattr(run.model.optimizer, "momentum", 0.3),
    "weight decay": lambda run: setattr(run.model.optimizer, "weight_decay", 0.5),
    "an optimizer's None": lambda run: setattr(run.model.optimizer, "clipnorm", 0.1),
}


@pytest.fixture(scope="module")
def unchanged():
    return run_with(lambda run: None, eager=True)[0]


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_its_step(name, unchanged):
    (found, traces), (expected, _) = (run_with(CHANGES[name], eager) for eager in (False, True))
    assert_close(found, expected)
    assert not np.allclose(found[0], unchanged[0], atol=1e-3) and traces <= 2


def test_what_the_step_does_not_read_or_stays_equal_costs_no_trace():
    def busy(run):
        run.config.step += 1
        TABLE["step"] += 1
        activations.append(run.model(DATA[0]["x"]))
        run.config.gain = float(str(run.config.gain))
        run.model.optimizer.learning_rate = 0.1 / run.config.step
        run.model.note = run.config.step
        run.model.predict_on_batch(DATA[0]["x"])

    assert run_with(busy, eager=False, at=lambda step: True)[1] == 1


def test_a_setting_that_keeps_changing_is_named():
    def fade(run):
        run.model.optimizer.momentum *= 0.9

    with pytest.warns(FepipeWarning, match="'momentum' of SGD keeps changing"):
        found, _ = run_with(fade, eager=False, at=lambda step: True)
    assert_close(found, run_with(fade, eager=True, at=lambda step: True)[0])


@pytest.mark.parametrize(("event", "expected"), [("on_batch_end", [0, 1, 2, 3]), ("on_epoch_end", [0, 0, 1, 1])])
def test_renew_step_takes_in_any_other_change(event, expected):
    large = np.zeros(2000, "float32")

    def change(system):
        large[:] += 1
        system.renew_step()

    network = fe.Network([ModelOp(identity(), "x", "p"), LambdaOp(lambda p: tf.constant(large.mean()), "p", "out")])
    assert fit(network, DATA[:2], 2, [On(event, change)])("out") == expected


def test_a_new_trace_does_not_repeat_the_noise():
    def noise():
        fe.enable_deterministic(0)
        config = Config()
        noisy = LambdaOp(lambda p: (tf.random.normal(()), tf.constant(config.gain)), "p", ("noise", "gain"))
        anneal = On("on_epoch_begin", lambda system: setattr(config, "gain", float(system.epoch_idx)))
        return fit(fe.Network([ModelOp(identity(), "x", "p"), noisy]), DATA[:2], 3, [anneal])("noise")

    assert len(set(map(float, first := noise()))) == 6 and first == noise()


def test_a_check_allows_a_layer_to_keep_a_graphs_tensor():
    def weights(*traces):
        keras.utils.set_random_seed(0)
        model = fe.build(lambda: keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), Gated()]), "sgd")
        ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
        fit(fe.Network(ops), DATA, traces=traces)
        return model.get_weights()

    assert_close(weights(fe.traces.CheckTrace(every_steps=4)), weights())
