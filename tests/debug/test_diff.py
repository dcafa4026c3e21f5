"""`diff` on pairs of runs that differ in one planted way."""

import subprocess
import sys

import numpy as np
import pytest
from kit import blobs, classifier, mlp, state_of

import fepipe as fe
from fepipe.debug import diff, record, report
from fepipe.errors import ConfigError
from fepipe.ops.numpyop import LambdaOp as NumpyLambda
from fepipe.ops.numpyop import NumpyOp
from fepipe.ops.tensorop import CrossEntropy, LambdaOp, ModelOp, UpdateOp

pytestmark = pytest.mark.slow_on_tensorflow


class Noise(NumpyOp):
    def __init__(self, spread):
        super().__init__("x", "x")
        self.spread = spread

    def forward(self, data, state):
        return data + np.random.normal(0, self.spread, data.shape).astype("f")


def network(backend, activation="relu", epsilon=1e-5, scale=1.0, momentum=0.9):
    """The same weights on both backends. The names of Keras's layers are those of torch's."""
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(4, 32)).astype("f") / 2, rng.normal(size=(32, 3)).astype("f") * scale / 6
    if backend == "torch":
        import torch
        from torch import nn

        act = {"relu": nn.ReLU, "gelu": nn.GELU}[activation]()
        model = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32, epsilon, 1 - momentum), act, nn.Linear(32, 3))
        for layer, kernel in ((model[0], first), (model[3], second)):
            layer.weight.data, layer.bias.data = torch.tensor(kernel.T.copy()), torch.zeros(kernel.shape[1])
        return model
    import keras
    from keras import layers

    parts = [layers.Dense(32, name="0"), layers.BatchNormalization(-1, momentum, epsilon, name="1")]
    model = keras.Sequential(
        [keras.Input((4,)), *parts, layers.Activation(activation, name="2"), layers.Dense(3, name="3")]
    )
    model.layers[0].kernel.assign(first)
    model.layers[3].kernel.assign(second)
    return model


def run(backend, spread=0.1, decay=0.0, more=(), seed=0, precision=False, adam=True, **layers):
    def optimizer(weights=None):
        if backend == "torch":
            import torch

            return (
                torch.optim.AdamW(weights, 0.01, eps=1e-12, weight_decay=decay)
                if adam
                else torch.optim.SGD(weights, 0.1)
            )
        import keras

        return keras.optimizers.AdamW(0.01, decay, epsilon=1e-14) if adam else keras.optimizers.SGD(0.1)

    takes_weights = optimizer if backend == "torch" else lambda: optimizer()
    model = fe.build(lambda: network(backend, **layers), takes_weights, mixed_precision=precision)
    ops = [NumpyLambda(lambda x: x * 2, "x", "x"), *more, Noise(spread), NumpyLambda(lambda x: x / 2, "x", "x")]
    return fe.Estimator(
        fe.Pipeline(blobs(160), batch_size=32, ops=ops, seed=seed), classifier(model), 1, log_steps=None
    )


@pytest.mark.parametrize(
    ("change", "step", "stage", "op", "layer"),
    [
        ({"activation": "gelu"}, 1, "forward", "ModelOp", "2"),
        ({"epsilon": 1e-3}, 1, "forward", "ModelOp", "1"),
        ({"scale": 1.1}, 0, "weights", "ModelOp", "3"),
        ({"spread": 0.2}, 1, "batch", "Noise", None),
        ({"more": [NumpyLambda(np.abs, "x", "x")]}, 1, "batch", "LambdaOp", None),
        ({"decay": 0.01}, 1, "update", "UpdateOp", "0"),
        ({"momentum": 0.99}, 1, "statistics", "ModelOp", "1"),
        ({"seed": 1}, 1, "order", None, None),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
@pytest.mark.parametrize("other", ["torch", "the same"])
def test_a_change_is_found_at_its_first_place(backend, other, change, step, stage, op, layer):
    if backend == other:
        pytest.skip("That is the same framework.")
    result = diff(run(backend), run(backend if other == "the same" else other, **change), steps=2)
    assert (result.same, result.step, result.stage, result.op, result.layer) == (False, step, stage, op, layer), result
    assert stage == "order" or "test_diff.py" in str(result) or "kit.py" in str(result)


def test_the_optimizers_setting_that_differs_is_shown():
    text = str(diff(run("torch"), run("torch", decay=0.01)))
    assert "weight_decay=0.01" in text
    assert "betas" not in text


@pytest.mark.slow
@pytest.mark.parametrize("adam", [False, True])
def test_a_faithful_port_is_the_same(adam):
    result = diff(run("torch", adam=adam), run("tensorflow", adam=adam))
    assert (result.same, result.steps, result.step) == (True, 5, None), result
    assert 0 < result.distance < 1e-3


def test_mixed_precision_is_rounding(backend):
    result = diff(run(backend), run(backend, precision="bfloat16"), steps=3)
    assert result.same, result
    assert result.distance > 1e-4


def test_looking_changes_nothing_and_a_recording_serves_later(backend, tmp_path):
    def make():
        fe.enable_deterministic(0)
        model = fe.build(lambda: mlp(backend, norm=True, dropout=0.3), "adam")
        return fe.Estimator(fe.Pipeline(blobs(), batch_size=8), classifier(model, merge_grad=2), 1, log_steps=None)

    (alone := make()).fit()
    record(looked_at := make(), tmp_path / "run.recording")
    result = diff(tmp_path / "run.recording", looked_at)
    assert (result.same, result.distance) == (True, 0)
    assert "Difference" in report(looked_at).sections
    looked_at.fit()
    for one, two in zip(state_of(alone.network.models[0]), state_of(looked_at.network.models[0]), strict=True):
        np.testing.assert_array_equal(one, two)


def torch_run(module, *ops):
    model = fe.build(module, "sgd")
    loss = ops or [CrossEntropy(("p", "y"), "ce", from_logits=True)]
    return fe.Estimator(
        fe.Pipeline(blobs(), batch_size=8, seed=0),
        fe.Network([ModelOp(model, "x", "p"), *loss, UpdateOp(model, "ce")]),
        1,
    )


def test_a_refactor_is_the_same_until_a_function_between_its_layers_changes():
    import torch

    class Refactored(torch.nn.Module):
        def __init__(self, between):
            super().__init__()
            first, _, last = mlp("torch")
            self.last, self.first, self.between = last, first, between

        def forward(self, x):
            return self.last(self.between(self.first(x)))  # between

    def against(between):
        return diff(torch_run(lambda: mlp("torch")), torch_run(lambda: Refactored(between)))

    assert against(lambda x: x.clamp(0)).same
    assert "# between" in str(against(torch.tanh))
    cut = against(lambda x: x.relu().detach() + 0 * x)
    assert (cut.stage, cut.layer) == ("gradient", "0")


def test_one_definition_twice_shows_what_draws_without_a_seed():
    import torch

    def make():
        jitter = LambdaOp(
            lambda p: p + torch.tensor(np.random.default_rng().normal(0, 0.01, p.shape)).float(), "p", "p"
        )
        return torch_run(lambda: mlp("torch", dropout=0.2), jitter, CrossEntropy(("p", "y"), "ce", from_logits=True))

    result = diff(make(), make())
    assert (result.step, result.op, result.layer) == (1, "LambdaOp", None)
    assert "is random with no seed" in " ".join(str(result).split())


def test_what_is_no_run_is_refused():
    with pytest.raises(ConfigError, match="b must be an Estimator, or a file"):
        diff(run("torch"), mlp("torch"))


@pytest.mark.slow
def test_the_command_runs_each_script_apart(tmp_path):
    script = """
import torch, fepipe as fe
from fepipe.ops.tensorop import CrossEntropy, ModelOp, UpdateOp
def get_estimator(width=2):
    fe.enable_deterministic(0)
    data = fe.datasets.NumpyDataset({"x": torch.randn(16, 4).numpy(), "y": [0, 1] * 8})
    model = fe.build(lambda: torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.ReLU()), "sgd")
    ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
    return fe.Estimator(fe.Pipeline(data, batch_size=4), fe.Network(ops), 1)
"""
    (tmp_path / "a.py").write_text(script)
    (tmp_path / "b.py").write_text(script.replace("ReLU", "Tanh"))
    command = [sys.executable, "-m", "fepipe", "diff", "a.py", "b.py", "--width", "3"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith("The runs first differ in step 1: the output of layer '1', in ModelOp.")
    assert all(part in done.stdout for part in ("(4, 3)", "ReLU()", "Tanh()", "a.py:8", "b.py:8"))


def test_a_layer_that_only_one_side_has_is_set_against_nothing():
    from torch import nn

    def with_layers(*more):
        fe.enable_deterministic(0)
        model = fe.build(lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), *more, nn.Linear(8, 3)), "sgd")
        return fe.Estimator(fe.Pipeline(blobs(), batch_size=8, seed=0), classifier(model), 1)

    text = str(diff(with_layers(), with_layers(nn.Tanh())))
    assert "Tanh()" in text
    assert "a     has no such value" in text


def test_rounding_that_grows_through_a_deep_model_is_told_from_a_changed_layer():
    from torch import nn

    def deep(precision=False, third=nn.ReLU):
        fe.enable_deterministic(0)
        blocks = [(nn.Linear(32, 32), nn.BatchNorm1d(32), third() if n == 2 else nn.ReLU()) for n in range(16)]
        layers = nn.Linear(4, 32), *(layer for block in blocks for layer in block), nn.Linear(32, 3)
        model = fe.build(lambda: nn.Sequential(*layers), "adam", mixed_precision=precision)
        return fe.Estimator(fe.Pipeline(blobs(), batch_size=32, seed=0), classifier(model), 1)

    result = diff(deep(), deep("bfloat16"), steps=2)
    assert result.same, result
    assert "could hide" in str(result)
    assert diff(deep(), deep("bfloat16", nn.Tanh), steps=1).layer == "9"
