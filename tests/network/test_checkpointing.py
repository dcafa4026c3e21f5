"""Gradient checkpointing changes what is kept, and nothing else."""

import numpy as np
import pytest
from kit import classifier, mlp, state_of
from network_kit import assert_close, batches, fit, framework, sgd

import fepipe as fe
from fepipe.backends import reduce_mean
from fepipe.errors import ConfigError
from fepipe.ops.tensorop import LambdaOp, ModelOp, UpdateOp


def blocks(backend, calls):
    """Blocks with in-place ReLU, batch norm, dropout and state or losses of their own. `calls` counts their runs."""
    if backend == "torch":
        nn = framework("torch").nn

        class Block(nn.Sequential):
            def forward(self, x):
                calls.append(1)
                return super().forward(x) + x

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.stem, self.head = nn.Linear(4, 8), nn.Linear(8, 3)
                dense = [nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.Linear(8, 8)]
                self.blocks = nn.ModuleList(
                    Block(nn.LeakyReLU(0.5, True), d, nn.BatchNorm1d(8), nn.Dropout(0.3)) for d in dense
                )

            def forward(self, x):
                return self.head(self.blocks[1](self.blocks[0](self.stem(x))))

        return Model()
    keras = framework("keras")
    layers = keras.layers

    class Block(layers.Layer):
        def __init__(self, name):
            super().__init__(name=name)
            self.dense = layers.Dense(8, "tanh", activity_regularizer="l2", name=f"{name}_dense")
            self.norm, self.dropout = layers.BatchNormalization(), layers.Dropout(0.3)

        def build(self, shape):
            self.dense.build(shape), self.norm.build(shape)

        def call(self, x):  # The inner layers inherit `training`.
            calls.append(1)
            return self.dropout(self.norm(self.dense(x))) + x

    return keras.Sequential([keras.Input((4,)), layers.Dense(8), Block("a"), Block("b"), layers.Dense(3)])


def plain(model, choice):
    return [ModelOp(model, "x", "p", gradient_checkpointing=choice), *classifier(model).ops[1:]]


def updated_in_the_middle(model, choice):
    """The last gradient flows through a forward pass whose weights and mode have changed since."""
    later = [ModelOp(model, "x", "q", trainable=False), LambdaOp(lambda p: reduce_mean(p**2), "p", "size")]
    return [*plain(model, choice), *later, UpdateOp(model, "size")]


def with_an_inner_output(model, choice):
    name = "blocks.0.2" if hasattr(model, "blocks") else "b_dense"
    forward = ModelOp(model, "x", ("p", "inner"), intermediate_layers=name, gradient_checkpointing=choice)
    return [
        forward,
        LambdaOp(lambda p, inner: reduce_mean(p**2) + reduce_mean(inner**2), ("p", "inner"), "ce"),
        UpdateOp(model, "ce"),
    ]


CASES = [("torch", False, ops, False) for ops in (plain, updated_in_the_middle, with_an_inner_output)]
CASES += [("tensorflow", eager, ops, False) for eager in (False, True) for ops in (plain, updated_in_the_middle)]
CASES += [("tensorflow", True, with_an_inner_output, False)]
CASES += [(name, False, plain, "bfloat16") for name in ("torch", "tensorflow")]


@pytest.mark.parametrize(("name", "eager", "ops", "precision"), CASES)
@pytest.mark.slow_on_tensorflow
def test_weights_masks_and_statistics_are_the_same(name, eager, ops, precision):
    ends, runs = [], []
    for choice in (False, True):
        fe.enable_deterministic(1)
        calls = []
        model = fe.build(lambda calls=calls: blocks(name, calls), sgd(name), mixed_precision=precision)
        calls.clear()
        ends.append(fit(fe.Network(ops(model, choice)), batches(8, 8, 5), eager=eager)("ce") + state_of(model))
        runs.append(len(calls))
        assert (
            not any("forward" in vars(x) for x in model.modules())
            if name == "torch"
            else "call" not in vars(model.layers[1])
        )
    assert runs[1] > runs[0]
    assert_close(*ends, 1e-2 if precision else 2e-6)


@pytest.mark.filterwarnings("ignore:Layer .pool. .* was passed an input with a mask")
def test_keras_padding_masks_pass_through_wrapped_layers():
    keras, ends = framework("keras"), []
    layers = keras.layers

    def make():
        embed = keras.Sequential([layers.Embedding(5, 4, mask_zero=True), layers.Dense(4)], name="embed")
        pool = keras.Sequential([layers.GlobalAveragePooling1D(), layers.Dense(3)], name="pool")
        return keras.Model(ids := keras.Input((None,), dtype="int64"), pool(embed(ids)))

    data = [{"x": np.array([[1, 2, 0, 0], [3, 4, 1, 0]]), "y": np.array([0, 2])}] * 2
    for keys, options in (
        ("p", {}),
        ("p", {"gradient_checkpointing": True}),
        (("p", "e"), {"intermediate_layers": "embed"}),
    ):
        fe.enable_deterministic(1)
        model = fe.build(make, "sgd")
        ends.append(
            fit(fe.Network([ModelOp(model, "x", keys, **options), *classifier(model).ops[1:]]), data)("p")
            + state_of(model)
        )
    assert_close(ends[1], ends[0], 1e-6)
    assert_close(ends[2], ends[0], 1e-6)


def test_draws_that_cannot_be_repeated_are_refused():
    keras, tf = framework("keras"), framework("tensorflow")
    noise = keras.layers.Lambda(lambda x: tf.nn.dropout(x, 0.5), name="noise")
    model = fe.build(lambda: keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), noise]), "sgd")
    with pytest.raises(ConfigError, match=r"'noise' uses tf.random"):
        fit(fe.Network(plain(model, "noise")), batches(4))


def test_choices_that_cannot_work_fail_at_once(backend):
    with pytest.raises(ConfigError, match="finds no blocks"):
        plain(fe.build(lambda: mlp(backend), "sgd"), True)
    model = fe.build(lambda: blocks(backend, []), "sgd")
    with pytest.raises(ConfigError, match="no layers called 'block'"):
        plain(model, "block")
    with pytest.raises(ConfigError, match="is inside a layer that gradient_checkpointing names"):
        with_an_inner_output(model, "blocks.0" if backend == "torch" else "b")
