"""Tensor statistics, on single tensors, on models and in a run."""

import importlib
import io
import pickle

import numpy as np
import pytest
import torch
from kit import blobs, classifier, mlp, state_of
from torch import nn

import fepipe as fe
from fepipe import debug
from fepipe._cli import main
from fepipe.datasets import NumpyDataset
from fepipe.errors import ConfigError, FepipeWarning, NonFiniteError
from fepipe.traces import DiagnosticsTrace, NaNTrace

X = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")


def backward(model, x=X):
    if isinstance(model, nn.Module):
        return model(torch.tensor(x)).square().mean().backward()
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x) ** 2)
    return tape.gradient(loss, model.trainable_variables)


def collect(*arrays):
    tensor = debug.TensorDiagnostic(debug.TensorDiagnosticOptions(64), "t")
    for array in arrays:
        tensor.accumulate(array)
    return tensor


def fit(model, traces=(), data=None, **options):
    pipeline = fe.Pipeline(data or blobs(), batch_size=10, num_process=0, seed=0)
    estimator = fe.Estimator(pipeline, classifier(model), options.pop("epochs", 2), traces=traces, log_steps=None)
    estimator.fit(**options)
    return estimator


@pytest.mark.parametrize("shape", [(3, 5), (2, 1, 4, 3), (70, 60, 70)])
def test_statistics_agree_with_numpy(shape):
    calls = np.random.default_rng(1).normal(2, 3, (3, *shape))
    for axis, found in collect(*calls).statistics().items():
        rows = np.moveaxis(calls, axis + 1, -1).reshape(-1, shape[axis])
        along = np.sort(np.sqrt((calls**2).mean(axis + 1)).reshape(3, -1))
        count = along.shape[1]
        expected = {
            "abs": abs(rows).mean(0),
            "max": rows.max(0),
            "min": rows.min(0),
            "positive": (rows > 0).mean(0),
            "value": rows.mean(0),
            "rms": np.sqrt((rows**2).mean(0)),
            "rms-sort": along[:, [min(k * count // 10, count - 1) for k in range(11)]].mean(0),
            "stddev": rows.std(0),
        }
        if shape[axis] <= 64:
            expected["eigs"] = np.linalg.svd(rows / len(rows) ** 0.5, compute_uv=False)[::-1]
        assert found.keys() == expected.keys()
        for name, vector in expected.items():
            np.testing.assert_allclose(found[name], vector, rtol=1e-8, err_msg=name)


def test_awkward_tensors():
    assert collect(np.full((4, 2), 300, "float16")).statistics()[1]["rms"].tolist() == [300, 300]
    assert collect(*[np.full((50, 2), 0.3, "float32")] * 3).statistics()[1]["stddev"].max() < 1e-12
    assert np.isnan(collect(np.array([[1, np.nan]])).statistics()[1]["eigs"]).all()
    assert collect(np.array([[np.inf]]), np.ones((1, 1))).statistics()[1]["value"] == np.inf
    collect(np.ones(2), np.full((3, 2), 2.0), np.ones((0, 2))).print_diagnostics(text := io.StringIO())
    assert "module=t, dim=0, size=2..3, abs percentiles: [1 1 1 1 1 2 2 2 2 2 2], mean=1.6, rms=1.67" in text.getvalue()
    assert text.getvalue().count("eigs") == 1


def test_memory_does_not_grow_with_the_steps(backend):
    model, sizes = mlp(backend), []
    with debug.attach_diagnostics(model) as diagnostics:
        for _ in range(8):
            backward(model)
            sizes.append(len(pickle.dumps(diagnostics.diagnostics)))
    assert sizes[0] <= sizes[-1] < sizes[0] * 1.01


def test_torch_and_keras_agree_on_equal_weights():
    found = []
    for model in mlp("torch"), mlp("tensorflow"):
        with debug.attach_diagnostics(model) as diagnostics:
            backward(model)
        found.append(diagnostics.statistics())
    assert len(found[0]) == len(found[1]) == 16
    for name, axes in found[0].items():
        first, rest = name.split(".", 1)
        other = f"{model.layers[int(first)].name if first.isdigit() else first}.{rest.replace('weight', 'kernel')}"
        for axis, vectors in axes.items():
            for statistic, vector in vectors.items():
                theirs = found[1][other][1 - axis if "weight" in name else axis][statistic]
                np.testing.assert_allclose(vector, theirs, atol=1e-5, err_msg=f"{name} {statistic}")


def test_recurrent_states_sparse_gradients_and_bfloat16(tmp_path, capsys):
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.LSTM(4, 5)).bfloat16()
    with debug.attach_diagnostics(model) as diagnostics:
        model(torch.tensor([[1, 2], [2, 3]]))[0].sum().backward()
    assert np.flatnonzero(diagnostics.print(tmp_path / "d")["0.weight.param_grad"][0]["abs"]).tolist() == [1, 2, 3]
    main(["diagnostics", "show_rms", str(tmp_path / "d")])
    assert capsys.readouterr().out.split()[:8:2] == ["0", "1[0]", "1[1][0]", "1[1][1]"]


def test_the_handle(monkeypatch, tmp_path):
    model = nn.DataParallel(mlp("torch"))
    assert debug.maybe_attach_diagnostics(model) is debug.maybe_register_inf_check_hooks(model) is None
    monkeypatch.setenv("DUMP_DIAGNOSTICS", "1")
    with debug.maybe_attach_diagnostics(model) as handle:
        backward(model.module)
    assert [handle.should_stop(step, 3) for step in (7, 8, 9)] == [False, False, True]
    stored = debug.load_diagnostics(handle.save(tmp_path / "s", tmp_path / "dump"))
    np.testing.assert_equal(stored, handle.statistics())
    assert "0.weight.param_value" in stored
    assert not handle.should_stop(10, 3)


def test_hooks_come_off_in_any_order(backend, caplog):
    model = mlp(backend)
    check, diagnostics = debug.register_inf_check_hooks(model), debug.attach_diagnostics(model)
    model(torch.full((9, 4), 3e37) if backend == "torch" else np.full((9, 4), 3e37, "float32"))
    check.remove()
    backward(model, X * np.nan)
    diagnostics.remove()
    assert not caplog.messages
    assert diagnostics.summary().findings[0].evidence == "its output holds NaN or infinity"
    assert not {"forward", "call"} & vars(model).keys()


@pytest.mark.parametrize(
    ("activation", "gain", "bias", "layer", "problem"),
    [
        ("relu", 1, 0, None, None),
        ("tanh", 1, 0, None, None),
        ("relu", 1, -50, 0, "dead"),
        ("tanh", 40, 0, 1, "saturated"),
        ("relu", 1e7, 0, None, "exploding"),
        ("relu", 1e-7, 1, 0, "starved"),
    ],
)
def test_a_planted_sickness_ranks_first(backend, activation, gain, bias, layer, problem):
    model = mlp(backend)
    scaled = 2 if problem == "starved" else 0
    if backend == "torch":
        model[1] = nn.Tanh() if activation == "tanh" else nn.ReLU(inplace=True)
        model[scaled].weight.data *= gain
        model[scaled].bias.data += bias
    else:
        import keras

        model = keras.Sequential([model.layers[0], keras.layers.Activation(activation), model.layers[2]])
        model.layers[scaled].kernel.assign(model.layers[scaled].kernel * gain)
        model.layers[scaled].bias.assign(model.layers[scaled].bias + bias)
    with debug.attach_diagnostics(model) as diagnostics:
        backward(model)
    summary = diagnostics.summary()
    assert [finding.problem for finding in summary.findings[:1]] == [problem] * bool(problem)
    if layer is not None:
        assert summary.findings[0].layer == summary.layers[layer].layer
        assert summary.findings[0].evidence in str(summary)


def test_the_trace_and_the_inf_check_leave_training_unchanged(backend, monkeypatch, tmp_path):
    states, trace = [], DiagnosticsTrace(start=2, steps=3, output_file=tmp_path / "dump")
    for traces, switch in ([], ""), ([trace], ""), ([trace], "1"):
        monkeypatch.setenv("INF_CHECK", switch)
        fe.enable_deterministic(0)
        fit(model := fe.build(lambda: mlp(backend, norm=True, dropout=0.3), "sgd"), traces)
        states.append(state_of(model))
    for plain, *watched in zip(*states, strict=True):
        # A TensorFlow graph may round differently from the same step run eagerly.
        np.testing.assert_allclose(watched, [plain, plain], rtol=0, atol=0 if backend == "torch" else 1e-6)
    assert len(trace.summary.layers) == 6
    assert (tmp_path / "dump").read_text().count(".param_grad, dim=0, size=8, abs") >= 3


@pytest.mark.slow
def test_vgg16_trains_to_the_same_bits(backend):
    shape = (3, 32, 32) if backend == "torch" else (32, 32, 3)
    data = NumpyDataset({"x": np.random.default_rng(0).normal(size=(4, *shape)).astype("float32"), "y": np.arange(4)})
    states, trace = [], DiagnosticsTrace(max_eig_dim=0)
    for traces in [], [trace]:
        fe.enable_deterministic(0)
        model = fe.build(importlib.import_module(f"fepipe.architectures.{backend}").VGG16, "sgd")
        fit(model, traces, data, epochs=1, warmup=False, eager=True)
        states.append(state_of(model))
    np.testing.assert_equal(*states)
    lowest = [each.statistics()[0]["min"].min() for name, each in trace.diagnostics.diagnostics.items() if
              name.endswith(".output") and each.class_name.startswith("BatchNorm")]  # fmt: skip
    assert len(lowest) == 13
    assert max(lowest) < 0  # Seen before the ReLU overwrote it.


def test_the_switch_dumps_and_stops(backend, monkeypatch, capsys):
    monkeypatch.setenv("DUMP_DIAGNOSTICS", "1")
    assert fit(fe.build(lambda: mlp(backend), "sgd"), epochs=9).system.global_step == 5
    printed = capsys.readouterr()
    assert "module=<top-level>.grad, type=Sequential, dim=1, size=3, abs [" in printed.out
    assert "Diagnostics of train steps 1 to 5" in printed.err


def test_the_switch_logs_non_finite_values(backend, monkeypatch, caplog, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INF_CHECK", "1")
    model = fe.build(lambda: mlp(backend), "sgd")
    with pytest.raises(NonFiniteError):
        fit(model, [NaNTrace()], NumpyDataset({"x": X * np.nan, "y": np.arange(32) % 3}))
    first = "0" if backend == "torch" else model.layers[0].name
    assert caplog.messages[:2] == ["INF_CHECK: train batch 1 of epoch 1", f"The sum of {first}.output is not finite"]
    assert caplog.messages.count(f"The sum of {first}.bias.param_grad is not finite") == 1


def test_wrong_settings_are_named():
    with pytest.raises(ConfigError, match="steps must be a whole number"):
        DiagnosticsTrace(steps=0)
    with pytest.raises(ConfigError, match="Expected a torch.nn.Module or a keras.Model"):
        debug.attach_diagnostics("model")
    with pytest.warns(FepipeWarning, match="start is 50, and it saw 8 steps"):
        fit(fe.build(lambda: mlp("torch"), "sgd"), [DiagnosticsTrace(start=50)])
