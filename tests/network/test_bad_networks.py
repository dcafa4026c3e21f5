"""Mistakes in a Network get an error that names the culprit and the way out."""

from functools import partial

import pytest
from kit import classifier, mlp
from network_kit import batches, fit, framework

import fepipe as fe
from fepipe.backends import argmax, cast, reduce_mean
from fepipe.errors import ConfigError, DisconnectedLossError, MissingKeyError, OutputError
from fepipe.ops import numpyop
from fepipe.ops.tensorop import LambdaOp, ModelOp, UpdateOp

MISTAKES = {
    "needs a model that comes from fepipe.build": lambda m, b: ModelOp(mlp(b), "x", "p"),
    "UpdateOp needs a model that comes from": lambda m, b: UpdateOp(mlp(b), "ce"),
    "has none. Give build an optimizer_fn": lambda m, b: UpdateOp(fe.build(lambda: mlp(b), None), "ce"),
    "merge_grad must be a whole number": lambda m, b: UpdateOp(m, "ce", merge_grad=0),
    "clip_norm must be a number": lambda m, b: UpdateOp(m, "ce", clip_norm=-1),
    "loss_name must be one key": lambda m, b: UpdateOp(m, ["a", "b"]),
    "also needs trainable=False": lambda m, b: ModelOp(m, "x", "p", gradients=False),
    "no layers called 'fc'.* Its layers: ": lambda m, b: ModelOp(m, "x", ("p", "h"), intermediate_layers="fc"),
    "outputs needs a key for": lambda m, b: ModelOp(m, "x", "p", intermediate_layers=1),
    "is a NumpyOp.*Move it to the Pipeline": lambda m, b: fe.Network([numpyop.Minmax("x", "x")]),
    "is a TensorOp.*Move it to ops": lambda m, b: fe.Network([], [ModelOp(m, "x", "p")]),
    "cannot stand in pops": lambda m, b: fe.Network([], [numpyop.Batch()]),
    "mode must be one of.*Did you mean 'train'": lambda m, b: classifier(m).transform(batches(2)[0], "trian"),
    "both called 'A'": lambda m, b: fe.Network([ModelOp(fe.build(lambda: mlp(b), None, model_name=n)) for n in "Aa"]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_argument_fails_where_it_is_given(backend, message):
    with pytest.raises(ConfigError, match=message):
        MISTAKES[message](fe.build(lambda: mlp(backend), "sgd"), backend)


def test_an_optimizer_for_a_model_without_parameters():
    with pytest.raises(ConfigError, match="ReLU has no parameters to optimise. Pass optimizer_fn=None"):
        fe.build(framework("torch").nn.ReLU, "adam")


def test_mixed_backends():
    models = [fe.build(lambda name=name: mlp(name), None, model_name=name) for name in ("torch", "tensorflow")]
    with pytest.raises(ConfigError, match="'torch' is a PyTorch model and 'tensorflow' is a TensorFlow model"):
        fe.Network([ModelOp(model, "x", "p") for model in models])


@pytest.mark.parametrize("warmup", [True, False])
@pytest.mark.parametrize("cut", ["other model", "no gradients", "argmax", "integer", "number"])
def test_a_disconnected_loss(backend, cut, warmup):
    model, other = (fe.build(lambda: mlp(backend), "sgd", model_name=name) for name in ("mine", "other"))
    losses = {
        "argmax": lambda p: cast(argmax(p, 1), "float32"),
        "integer": lambda p: argmax(p, 1),
        "number": lambda p: 1.0,
    }
    forward = ModelOp(
        other if cut == "other model" else model, "x", "p", trainable=False, gradients=cut != "no gradients"
    )
    network = fe.Network([forward, LambdaOp(losses.get(cut, reduce_mean), "p", "loss"), UpdateOp(model, "loss")])
    with pytest.raises(DisconnectedLossError, match=r"(?s)'loss' is not connected to 'mine'.*UpdateOp \(network op 3"):
        fit(network, batches(4), warmup=warmup)


@pytest.mark.parametrize("warmup", [True, False])
def test_wrong_keys_and_outputs(backend, warmup):
    model = fe.build(lambda: mlp(backend), "sgd")
    for op, error, message in (
        (ModelOp(model, "xx", "q"), MissingKeyError, "reads 'xx'.*Did you mean 'x'"),
        (ModelOp(model, "x", ("q", "r")), OutputError, "has 2 outputs .* but returned 1 value"),
        (LambdaOp(lambda x: (x, x, x), "x", ("q", "r")), OutputError, "has 2 outputs .* but returned 3 values"),
        (LambdaOp(lambda x: None, "x", "q"), OutputError, "returned None for its output 'q'"),
    ):
        with pytest.raises(error, match=rf"network op 4, declared at .*test_bad_networks.py:\d+\) {message}"):
            fit(fe.Network([*classifier(model).ops, op]), batches(2), warmup=warmup)


def test_a_model_that_rejects_its_input_is_told_what_it_got(backend):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        fit(classifier(fe.build(lambda: mlp(backend), "sgd", model_name="mine")), batches(2, features=5))
    assert "'mine' was given 'x' (2, 5) float32." in caught.value.__notes__


def test_a_failure_names_its_layer_and_explains_an_id_beyond_an_embedding():
    torch = pytest.importorskip("torch")
    model = fe.build(lambda: torch.nn.Sequential(torch.nn.Embedding(4, 2), torch.nn.Linear(3, 1)), None)
    network = fe.Network([ModelOp(model, "ids", "y")])
    with pytest.raises(IndexError, match=r"layer '0', Embedding\. An id is beyond .* truncate your texts"):
        network.transform({"ids": torch.tensor([[4]])}, "infer")
    with pytest.raises(RuntimeError) as caught:
        network.transform({"ids": torch.tensor([[3]])}, "infer")
    assert "It failed in its layer '1', Linear." in caught.value.__notes__


def test_a_switch_that_is_not_true_or_false_is_refused(backend, tmp_path):
    model, pipeline = fe.build(lambda: mlp(backend), "sgd"), fe.Pipeline([{"x": 1}])
    calls = {
        "compile": partial(fe.Network, []),
        "reuse_buffers": fe.Pipeline,
        "verbose": pipeline.explain,
        "detailed": pipeline.benchmark,
        "allow_inf": partial(fe.debug.NaNDetector, model),
        "save_optimizer": partial(fe.backends.save_model, model, tmp_path),
        "save_architecture": partial(fe.backends.save_model, model, tmp_path),
    }
    for name, call in calls.items():
        with pytest.raises(ConfigError, match=f"{name} must be True or False, but is 'no'"):
            call(**{name: "no"})
