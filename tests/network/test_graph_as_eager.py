"""A TensorFlow step gives what it gives eagerly, also where a graph would freeze what Python computes."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from network_kit import On, assert_close, batches, fit

import fepipe as fe
from fepipe.errors import FepipeWarning
from fepipe.ops.tensorop import LambdaOp, MeanSquaredError, ModelOp, Sometimes, TensorOp


def network_with(op):
    model = fe.build(lambda: keras.Sequential([keras.Input((4,)), keras.layers.Identity()]), None)
    return fe.Network([ModelOp(model, "x", "p"), op])


def results(function, data, **options):
    return fit(network_with(LambdaOp(function, "p", "out")), data, **options)("out")


@pytest.mark.parametrize("make", [lambda: np.random, lambda: random, lambda: np.random.default_rng(0)])
def test_draws_in_python_are_made_anew_for_each_step(make):
    def draws(**options):
        fe.enable_deterministic(0)
        generator = make()
        return results(lambda x: tf.constant(generator.random()), batches(2, 2, 2), **options)

    with pytest.warns(FepipeWarning, match="runs eagerly.* random numbers from NumPy or Python"):
        found = draws()
    assert found == draws(eager=True) and len(set(map(float, found))) == 3


def test_a_generator_that_is_made_within_the_step_counts_too():
    with pytest.warns(FepipeWarning, match="runs eagerly"):
        found = results(lambda x: tf.constant(np.random.default_rng().random(4)), batches(2, 2))
    assert not np.array_equal(*found)


def test_a_draw_that_is_made_only_once_keeps_the_graph():
    drawn, modes = [], []

    def shifted(x):
        drawn[:] = drawn or [np.random.random()]
        modes.append(tf.executing_eagerly())
        return x + drawn[0]

    results(shifted, batches(2, 2, 2), warmup=False)
    assert not any(modes)


@pytest.mark.parametrize(
    "is_full", [lambda x: x.shape[0] == 8, lambda x: x.shape == (8, 4), lambda x: 8 in tuple(x.shape)]
)
def test_the_batch_size_can_be_compared(is_full):
    assert results(lambda x: tf.constant(is_full(x)), batches(8, 3, 8)) == [True, False, True]


def test_a_size_that_depends_on_values_can_be_compared():
    data = [{"x": np.array([[n, 0, 0, 0]], "float32")} for n in (1, 0)]
    with pytest.warns(FepipeWarning, match="reads a size that depends on values"):
        assert results(lambda x: tf.constant(x[x > 0].shape[0] == 0), data) == [False, True]


def test_code_that_is_written_for_open_sizes_is_traced_once():
    traces = []

    def rows(x):
        traces.append(size := x.shape[0])
        return tf.shape(x)[0] if size is None else size

    assert results(rows, batches(8, 3, 5), warmup=False) == [8, 3, 5]
    assert traces == [None]


class Scaled(TensorOp):
    factor = 1.0

    def __init__(self, growth):
        super().__init__("p", "out")
        self.growth = growth

    def forward(self, data, state):
        self.factor += self.growth
        return tf.constant(self.factor)


def test_an_op_may_count_its_steps():
    with pytest.warns(FepipeWarning, match="it changes 'factor' of Scaled"):
        assert fit(network_with(Scaled(1.0)), batches(2, 2, 2), warmup=False)("out") == [2, 3, 4]


def test_a_trace_may_change_an_ops_setting():
    op = Scaled(0.0)
    each_epoch = On("on_epoch_begin", lambda system: setattr(op, "factor", float(system.epoch_idx)))
    assert fit(network_with(op), batches(2, 2), 2, [each_epoch])("out") == [1, 1, 2, 2]
    each_step = On("on_batch_begin", lambda system: setattr(op, "factor", float(system.global_step)))
    with pytest.warns(FepipeWarning, match="'factor' of Scaled.* keeps changing"):
        assert fit(network_with(op), batches(2) * 8, traces=[each_step])("out") == list(range(1, 9))


def test_a_mask_outlasts_a_branch():
    def tagger():
        return keras.Sequential([keras.Input((3,), dtype="int64"), keras.layers.Embedding(3, 2, mask_zero=True)])

    model, batch = fe.build(tagger, None), {"x": np.array([[1, 2, 0]]), "y": np.zeros((1, 3, 2), "float32")}
    ops = [ModelOp(model, "x", "p"), Sometimes(ModelOp(model, "x", "p")), MeanSquaredError(("p", "y"), "loss")]
    with pytest.warns(FepipeWarning, match="would lose the Keras mask"):
        found = fit(fe.Network(ops), [batch])("loss")
    assert_close(found, [np.mean(model.get_weights()[0][1:] ** 2)])
