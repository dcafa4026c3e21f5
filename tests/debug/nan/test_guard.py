"""What NaNTrace does to a run: nothing while it is healthy, and no harm when it is not."""

import os
import subprocess
import sys

import numpy as np
import pytest
from kit import blobs, mlp, state_of
from nan_kit import data_with, estimator, framework, report_of, with_layer

import fepipe as fe
from fepipe.backends import to_number
from fepipe.errors import CheckpointError, FepipeWarning, NonFiniteError
from fepipe.ops.tensorop import LambdaOp, ModelOp, UpdateOp
from fepipe.traces import Accuracy, NaNTrace, Trace


def everything(model):
    optimizer = model.optimizer
    if hasattr(optimizer, "param_groups"):
        return [state_of(model), [to_number(v).copy() for state in optimizer.state.values() for v in state.values()]]
    return [state_of(model), [variable.numpy() for variable in optimizer.variables]]


class Before(Trace):
    def on_batch_begin(self, data):
        self.state = [everything(model) for model in self.system.network.models]


def test_weights_optimizer_and_statistics_stay_as_they_were(backend):
    model = fe.build(lambda: mlp(backend, norm=True, dropout=0.3), "adam")
    run = estimator(model, data_with("x", [17], np.nan))
    run.traces.append(before := Before())
    assert report_of(run).step > 1
    np.testing.assert_equal([everything(model)], before.state)


@pytest.mark.slow_on_tensorflow
def test_an_update_from_earlier_in_the_step_is_taken_back(backend):
    first, second = fe.build(lambda: [mlp(backend, (4, 2)), mlp(backend, (4, 2))], ["adam", "adam"])
    ops = [ModelOp(first, "x", "a"), LambdaOp(lambda a: a**2, "a", "la"), UpdateOp(first, "la")]
    ops += [ModelOp(second, "x", "b"), LambdaOp(lambda b, k: b**2 / k, ("b", "k"), "lb"), UpdateOp(second, "lb")]
    pipeline = fe.Pipeline(data_with("k", [17], 0), batch_size=8, seed=0)
    before = Before()
    assert report_of(fe.Estimator(pipeline, fe.Network(ops), 1, traces=[NaNTrace(), before])).step > 1
    np.testing.assert_equal([everything(first), everything(second)], before.state)


@pytest.mark.parametrize("precision", [False, "float16"])
@pytest.mark.slow_on_tensorflow
def test_a_healthy_run_with_a_mask_and_loss_scaling_ends_with_the_same_bits(backend, precision):
    ops = framework(backend)

    def attend(hidden, k):
        return 30 * hidden * ops.softmax(ops.where(hidden > hidden[:, :1], -np.inf, hidden), -1)

    def train(trace):
        model = fe.build(lambda: with_layer(backend, attend), "adam", mixed_precision=precision)
        data = data_with("k", [], 0)
        estimator(model, data, evaluation=data, inputs=("x", "k"), trace=trace, epochs=3).fit()
        return model

    guarded, bare = train(trace := NaNTrace()), train(Trace())
    assert trace.reports == []
    np.testing.assert_equal(everything(guarded), everything(bare))
    if precision:
        steps = everything(guarded)[1][0]
        assert 0 < steps < 15, "the first loss scale should overflow, and later ones should not"


@pytest.mark.slow_on_tensorflow
def test_skipping_equals_a_run_without_that_batch(backend):
    batches = list(fe.Pipeline(blobs(), batch_size=8)("train", shuffle=False))
    bad = {**batches[0], "x": batches[0]["x"] * np.nan}

    def train(data, trace):
        model = fe.build(lambda: mlp(backend, norm=True), "adam")
        network = estimator(model, blobs(), update={"merge_grad": 2}).network
        run = fe.Estimator(fe.Pipeline(iter(data), iter(data)), network, 1, traces=[trace, Accuracy("y", "p")])
        history = run.fit("run").history["eval"]
        return everything(model), [list(history[key].values()) for key in ("ce", "accuracy")]

    with pytest.warns(FepipeWarning, match="Skipped a step. NaN first appears in the dataset"):
        skipped = train([*batches[:3], bad, *batches[3:]], trace := NaNTrace("skip"))
    np.testing.assert_equal(skipped, train(batches, Trace()))
    assert [report.mode for report in trace.reports] == ["train", "eval"]


def test_too_many_skips_in_a_row_stop_the_run_and_capsules_are_bounded(tmp_path):
    trace = NaNTrace("skip", 3, tmp_path, max_capsules=2)
    run = estimator(fe.build(lambda: mlp("torch"), "sgd"), data_with("x", slice(None), np.nan), trace=trace)
    with pytest.warns(FepipeWarning), pytest.raises(NonFiniteError, match="4 steps in a row, and max_skips is 3"):
        run.fit()
    assert sorted(map(str, tmp_path.iterdir())) == [report.capsule for report in trace.reports[2:]]


def test_without_it_the_run_fails_once_the_weights_are_ruined(backend):
    run = estimator(fe.build(lambda: mlp(backend), "sgd"), data_with("x", [17], np.nan), trace=Trace(), epochs=3)
    step = 2
    if backend == "tensorflow":
        import tensorflow as tf

        # With oneDNN, which TensorFlow uses on some CPUs, a ReLU keeps the NaN from the loss until the epoch ends.
        step = 2 if np.isnan(tf.function(mlp(backend))(np.full((8, 4), np.nan, "f"))).any() else 5
    with pytest.raises(NonFiniteError, match=rf"non-finite by step {step} of epoch 1.*NaNTrace"):
        run.fit()


def test_a_step_that_draws_in_python_and_writes_to_its_batch_is_replayed_as_it_ran():
    fe.enable_deterministic(0)
    unlucky = next(step for step, draw in enumerate(np.random.RandomState(0).rand(99), 1) if draw < 0.1)
    op = LambdaOp(lambda p, k: p / (k.add_(1) - 2 + float(np.random.rand() >= 0.1)), ("p", "k"), "p")
    run = estimator(fe.build(lambda: mlp("torch"), "sgd"), data_with("k", [], 0), between=[op], epochs=9)
    report = report_of(run)
    assert (report.repeated, report.primitive, report.step) == (True, "div", unlucky)
    assert (unlucky - 1) % 5 >= 2, "the fault should come after the epoch's probed steps"


def test_tf_random_is_named_when_the_fault_does_not_repeat():
    import tensorflow as tf

    def function(hidden, k):
        noise = tf.random.uniform([])
        return hidden * noise * (1.0 if tf.executing_eagerly() else np.nan)

    model = fe.build(lambda: with_layer("tensorflow", function), "sgd")
    report = report_of(estimator(model, data_with("k", [], 0), inputs=("x", "k")))
    assert not report.repeated
    assert "tf.random" in report.cause


def test_replay_leaves_the_estimator_alone_and_sees_a_fix_to_the_data(backend, tmp_path):
    def make(data, trace=None):
        return estimator(fe.build(lambda: mlp(backend, dropout=0.2), "adam"), data, trace=trace, seed=None)

    first = report_of(make(data_with("x", [17], np.nan), NaNTrace(save_dir=tmp_path)))
    fresh = make(data_with("x", [17], np.nan))
    before = state_of(fresh.network.models[0])
    assert fe.debug.replay(first.capsule, fresh).report.samples == first.samples
    np.testing.assert_equal(state_of(fresh.network.models[0]), before)
    fixed = fe.debug.replay(first.capsule, make(data_with("x", [], 0)))
    assert fixed.clean
    assert "other values than the capsule holds for 'x'" in str(fixed)
    assert "On the capsule's own batch the step still fails" in str(fixed)
    with pytest.raises(CheckpointError, match="The model has changed"):
        fe.debug.replay(first.capsule, estimator(fe.build(lambda: mlp(backend, (4, 3)), "adam"), blobs()))


SCRIPT = """
import fepipe as fe
from fepipe.ops.tensorop import LambdaOp
from kit import mlp
from nan_kit import data_with, estimator

def get_estimator(backend, epsilon=0.0):
    def divide(p, k):
        return p / (k + epsilon)

    model = fe.build(lambda: mlp(backend, dropout=0.2), "adam")
    return estimator(model, data_with("k", [17], 0), between=[LambdaOp(divide, ("p", "k"), "p")])
"""


@pytest.mark.slow
def test_the_command_repeats_the_failure_opens_the_debugger_and_confirms_a_fix(backend, tmp_path, monkeypatch, request):
    (tmp_path / "job.py").write_text(SCRIPT)
    exec(SCRIPT, script := {})
    run = script["get_estimator"](backend)
    run.traces = [NaNTrace(save_dir=tmp_path)]
    capsule = report_of(run).capsule
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath / "tests" / "kits"), prepend=os.pathsep)
    command = [sys.executable, "-m", "fepipe", "replay", capsule, str(tmp_path / "job.py"), "--backend", backend]
    again = subprocess.run(
        [*command, "--pdb"], input="p 'smallest', float(min(k)[0])\nc\n", capture_output=True, text=True
    )
    assert again.returncode == 1, again.stderr
    assert "Infinity first appears in the forward pass: div in LambdaOp" in again.stdout
    assert "1 of 8 in the batch: index 17" in again.stdout
    assert "('smallest', 0.0)" in again.stdout
    fixed = subprocess.run([*command, "--epsilon", "0.1"], capture_output=True, text=True)
    assert (fixed.returncode, "is now clean" in fixed.stdout) == (0, True), fixed.stderr
