import copy

import numpy as np
import pytest
import torch
from device_kit import (
    DEVICE,
    ON_CUDA,
    assert_device_works,
    classifying,
    convnet,
    estimator,
    gpt2,
    modelling_language,
    pictures,
    tokens,
)
from kit import state_of
from network_kit import assert_close, fit
from torch import nn
from torch.nn import functional

import fepipe as fe
from fepipe.datasets import NumpyDataset
from fepipe.errors import DataError, LabelError
from fepipe.ops.tensorop import CrossEntropy, Gather, GradientOp, LambdaOp, MeanSquaredError, ModelOp, UpdateOp, Watch
from fepipe.traces import Accuracy, ModelSaver


def in_batches(data, size=8):
    keys = list(data[0])
    return [{key: np.array(data[key][start : start + size]) for key in keys} for start in range(0, len(data), size)]


def on_device(batch):
    return {key: torch.tensor(value, device=DEVICE) for key, value in batch.items()}


@pytest.mark.parametrize("precision", [False, "bfloat16", "float16"])
def test_training_equals_a_plain_loop(precision):
    data, twin = in_batches(pictures()), convnet().to(DEVICE)
    optimizer = torch.optim.SGD(twin.parameters(), 0.02, momentum=0.9)
    scaler = torch.amp.GradScaler(DEVICE.type, 2.0**15, enabled=precision == "float16")
    for batch in map(on_device, data):
        with torch.autocast(DEVICE.type, getattr(torch, precision or "bfloat16"), enabled=bool(precision)):
            logits = twin(batch["x"])
        optimizer.zero_grad()
        scaler.scale(functional.cross_entropy(logits.float(), batch["y"])).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    model = fe.build(convnet, lambda weights: torch.optim.SGD(weights, 0.02, momentum=0.9), mixed_precision=precision)
    ops = [ModelOp(model, "x", "p", channels_last=False), *classifying(model, clip_norm=1.0)[1:]]
    fit(fe.Network(ops), data)
    assert {weight.device for weight in model.parameters()} == {DEVICE}
    assert_close(state_of(model), state_of(twin), 2e-3 if precision else 1e-4)


@pytest.mark.parametrize("precision", [False, True])
def test_a_model_learns_and_its_file_opens_on_the_cpu(precision, tmp_path):
    model = fe.build(convnet, lambda weights: torch.optim.Adam(weights, 0.01), None, "net", precision)
    traces = [Accuracy("y", "p"), ModelSaver(model, tmp_path, frequency=4)]
    history = estimator(classifying(model), pictures(), pictures(seed=1), 4, traces).fit("run").history
    assert list(history["eval"]["accuracy"].values())[-1] > 0.9
    (path,) = tmp_path.glob("*.pt")
    assert {tensor.device.type for tensor in torch.load(path).values()} == {"cpu"}
    np.testing.assert_equal(state_of(fe.build(convnet, None, path, device="cpu")), state_of(model))


def test_a_language_model_with_accumulation_equals_a_plain_loop():
    data, twin = in_batches(tokens()), gpt2().to(DEVICE)
    optimizer = torch.optim.SGD(twin.parameters(), 0.5)
    for number, batch in enumerate(map(on_device, data), 1):
        (twin(**batch).loss / 2).backward()
        if number % 2 == 0:
            nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()

    model = fe.build(gpt2, lambda weights: torch.optim.SGD(weights, 0.5))
    fit(fe.Network(modelling_language(model, merge_grad=2, clip_norm=0.5)), data)
    assert_close(state_of(model), state_of(twin))


def test_large_batches_arrive_whole_while_the_device_is_busy():
    """Their buffers are reused, and they travel on a stream of their own."""
    x = np.random.default_rng(0).integers(100, size=(96, 2**15)).astype("float32")
    model, sums = fe.build(lambda: nn.Linear(1, 1), None), []
    load = torch.ones((2048 if ON_CUDA else 2,) * 2, device=DEVICE)

    def late_sum(x, index):
        for _ in range(20):
            load @ load
        sums.append((index, x.sum(1)))
        return x[:, :1]

    ops = [LambdaOp(late_sum, ("x", "index"), "one"), ModelOp(model, "one", "one")]
    run = estimator(ops, NumpyDataset({"x": x, "index": np.arange(96)}), epochs=2)
    run.monitor_names.add("one")
    run.fit(warmup=False)
    assert len(sums) == 24
    for index, total in sums:
        np.testing.assert_array_equal(total.cpu(), x[index.cpu()].sum(1))


@pytest.mark.parametrize("label", [3, -1, -100])
@pytest.mark.parametrize("from_logits", [True, False])
def test_a_label_out_of_range_is_named_before_its_update(label, from_logits):
    data = in_batches(pictures(24))
    data[2]["y"][5] = label

    def network():
        model = fe.build(lambda: convnet() if from_logits else convnet().append(nn.Softmax(-1)), "sgd")
        loss = CrossEntropy(("p", "y"), "ce", from_logits=from_logits, class_weights={1: 2.0})
        return fe.Network([ModelOp(model, "x", "p"), loss, UpdateOp(model, "ce")])

    fit(good := network(), data[:2])
    with pytest.raises(LabelError, match=f"(?s)label {label} is out of range.*CrossEntropy.*batch 3") as raised:
        fit(bad := network(), data)
    assert raised.value.rows == [5]
    assert_close(*([weight.numpy(force=True) for weight in each.models[0].parameters()] for each in (bad, good)))
    assert_device_works()


def test_a_bad_label_or_index_in_evaluation_is_named():
    data = in_batches(pictures(16))
    data[1]["y"][2] = 7
    model = fe.build(convnet, "sgd")
    with pytest.raises(LabelError, match="(?s)label 7 is out of range.*eval batch 2"):
        fit(fe.Network(classifying(model)), data[:1], evaluation=data)
    with pytest.raises(DataError, match="(?s)index 7 is out of range.*Gather"):
        fit(fe.Network([ModelOp(model, "x", "p"), Gather("p", "own", "y")]), data)
    assert_device_works()


def test_arrays_meet_tensors_on_their_device():
    scores, labels = torch.tensor([[0.2, 0.8], [0.6, 0.4]], device=DEVICE), np.array([1, 0])
    loss = fe.backends.sparse_categorical_crossentropy(scores, labels)
    assert loss.item() == pytest.approx(-np.log([0.8, 0.6]).mean())
    assert fe.backends.where(np.eye(2, dtype=bool), scores, 0.0).sum().item() == pytest.approx(0.6)
    assert fe.backends.gather_from_batch(scores, labels).tolist() == pytest.approx([0.8, 0.6])


def test_a_default_device_does_not_stop_a_run():
    model = fe.build(convnet, "adam")
    before = state_of(model)
    with torch.device(DEVICE if ON_CUDA else "meta"):
        estimator(classifying(model), pictures(16)).fit()
    assert not np.array_equal(before[0], state_of(model)[0])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 8, 2, batch_first=True, dropout=0.3)

    def forward(self, x):
        return self.lstm(x)[0].sum((1, 2))


def test_gradients_flow_through_a_recurrent_layer_in_eval_mode():
    model, x = fe.build(Recurrent, None), np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
    twin, given = copy.deepcopy(model).cpu().eval(), torch.tensor(x, requires_grad=True)
    twin(given).sum().backward()
    network = fe.Network([Watch("x"), ModelOp(model, "x", "p", trainable=False), GradientOp("p", "g", "x")])
    np.testing.assert_allclose(network.transform({"x": x}, "eval")["g"], given.grad, atol=1e-4)
    assert fe.debug.NaNDetector(model).diagnose(x, training=False) is None
    assert torch.backends.cudnn.enabled


class Unsteady(nn.Module):
    """By default, the gradient of each of its parts is added up in whatever order a GPU's threads finish."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Parameter(torch.randn(5, 64)), nn.Linear(64, 192)

    def forward(self, x):
        rows = self.table.index_select(0, x.flatten()).view(len(x), 1, -1, 64)
        attended = functional.scaled_dot_product_attention(*self.mix(rows).chunk(3, -1))
        return functional.interpolate(attended, scale_factor=1.5, mode="bilinear").square().mean((1, 2, 3))


@pytest.mark.filterwarnings("error:.*determinis")
@pytest.mark.parametrize("precision", [False, "bfloat16"])
def test_enable_deterministic_gives_identical_weights(precision):
    def trained():
        fe.enable_deterministic(3)
        model = fe.build(Unsteady, "adam", mixed_precision=precision)
        x = np.random.randint(5, size=(8, 1024 if ON_CUDA else 64))
        ops = [ModelOp(model, "x", "p"), MeanSquaredError(("p", "y"), "mse"), UpdateOp(model, "mse")]
        estimator(ops, NumpyDataset({"x": x, "y": np.ones(8, "float32")}), epochs=3, batch_size=4).fit()
        return state_of(model)

    np.testing.assert_equal(trained(), trained())
    assert torch.are_deterministic_algorithms_enabled()
    assert torch.is_deterministic_algorithms_warn_only_enabled()
