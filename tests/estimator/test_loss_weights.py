"""A mean over tokens counts by their number, however the batch is cut."""

import numpy as np
import pytest
from kit import mlp, state_of

import fepipe as fe
from fepipe import backends
from fepipe.datasets import NumpyDataset
from fepipe.ops.tensorop import LambdaOp, ModelOp, TensorOp, UpdateOp

RNG = np.random.default_rng(0)
# Two neighbours have nothing to score.
LENGTHS = np.array([9, 2, 1, 1, 7, 3, 9, 5])
MASK = (np.arange(9) < LENGTHS[:, None]).astype("int64")
IDS = RNG.integers(3, 20, (8, 9))
TEXT = {"input_ids": IDS, "attention_mask": MASK, "labels": np.where(MASK * (LENGTHS[:, None] > 1), IDS, -100)}


def tiny(kind):
    import torch
    import transformers as hf

    torch.manual_seed(0)
    if kind == "causal":
        return hf.GPT2LMHeadModel(
            hf.GPT2Config(
                vocab_size=20,
                n_embd=8,
                n_layer=1,
                n_head=1,
                resid_pdrop=0,
                embd_pdrop=0,
                attn_pdrop=0,
                bos_token_id=0,
                eos_token_id=0,
            )
        )
    if kind == "masked":
        return hf.DistilBertForMaskedLM(
            hf.DistilBertConfig(
                vocab_size=20, dim=8, hidden_dim=8, n_layers=1, n_heads=1, dropout=0, attention_dropout=0
            )
        )
    return hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=20,
            d_model=8,
            d_kv=4,
            d_ff=8,
            num_layers=1,
            num_heads=1,
            dropout_rate=0,
            decoder_start_token_id=0,
        )
    )


def one_update(model, data, ops, size):
    pipeline = fe.Pipeline(NumpyDataset(data), NumpyDataset(data), batch_size=size, seed=0)
    network = fe.Network([*ops, UpdateOp(model, "loss", merge_grad=8 // size)])
    history = fe.Estimator(pipeline, network, max_steps=1, log_steps=1).fit("run").history
    return state_of(model), history["train"]["loss"][1], history["eval"]["loss"][1]


def assert_same_update(found, weights, before, after):
    for ours, theirs in zip(found[0], weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    np.testing.assert_allclose(found[1:], [before, after], rtol=1e-5)


@pytest.mark.parametrize("kind", ["causal", "masked", "seq2seq"])
@pytest.mark.parametrize("size", [1, 4])
def test_a_hugging_face_models_own_loss(kind, size):
    import torch

    plain, batch = tiny(kind), {key: torch.tensor(value) for key, value in TEXT.items()}
    before = plain(**batch).loss
    before.backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    model = fe.build(lambda: tiny(kind), lambda weights: torch.optim.SGD(weights, 0.1))
    found = one_update(model, TEXT, [ModelOp(model, tuple(TEXT), "loss")], size)
    assert_same_update(found, state_of(plain), before.item(), plain(**batch).loss.item())


class MaskedError(TensorOp):
    def forward(self, data, state):
        prediction, mask = data
        count = backends.reduce_sum(mask)
        state["loss_weights"]["error"] = count
        return backends.reduce_sum(prediction**2 * mask) / backends.maximum(count, count * 0 + 1)


@pytest.mark.parametrize("size", [1, 2])
def test_a_users_op_and_a_loss_that_is_computed_from_it(backend, size):
    data = {"x": RNG.normal(size=(8, 4)).astype("float32"), "mask": (MASK[:, 1:4]).astype("float32")}

    def run(size):
        model = fe.build(lambda: mlp(backend), "sgd")
        ops = [
            ModelOp(model, "x", "p"),
            MaskedError(("p", "mask"), "error"),
            LambdaOp(lambda e: 3 * e, "error", "loss"),
        ]
        return one_update(model, data, ops, size)

    assert_same_update(run(size), *run(8))


def test_an_evaluation_with_nothing_to_score_is_named(backend):
    data = {"x": np.ones((8, 4), "float32"), "mask": np.zeros((8, 3), "float32")}
    model = fe.build(lambda: mlp(backend), "sgd")
    ops = [ModelOp(model, "x", "p"), MaskedError(("p", "mask"), "error"), LambdaOp(lambda e: 3 * e, "error", "loss")]
    with pytest.warns(fe.errors.FepipeWarning, match="'loss' is NaN, because nothing in the eval data was scored"):
        assert np.isnan(one_update(model, data, ops, 4)[2])


def test_generate_runs_in_eval_mode_with_its_arguments():
    import torch

    model = fe.build(lambda: tiny("causal"), None)
    prompt = {"input_ids": IDS[:, :3], "attention_mask": np.ones((8, 3), "int64")}
    settings = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    op = ModelOp(model, tuple(prompt), "text", method="generate", arguments=settings)
    expected = tiny("causal").eval().generate(**{key: torch.tensor(x) for key, x in prompt.items()}, **settings)
    assert torch.equal(fe.Network([op]).transform(prompt, "eval")["text"], expected)


@pytest.mark.parametrize(("mode", "drops"), [("train", True), ("eval", False)])
def test_another_method_of_a_keras_model_is_told_the_mode(mode, drops):
    import keras

    class Coder(keras.Model):
        def __init__(self):
            super().__init__()
            self.drop = keras.layers.Dropout(0.5)

        def encode(self, x, training=False):
            return self.drop(x, training=training)

    op = ModelOp(fe.build(Coder, None), "x", "z", method="encode")
    assert (np.min(op.transform({"x": np.ones((4, 50), "float32")}, mode)["z"]) == 0) == drops
