"""Every tool at once, on VGG16, whose ReLUs work in place on torch."""

import importlib
import io
from contextlib import ExitStack

import numpy as np
import pytest
from kit import state_of

import fepipe as fe
from fepipe import debug
from fepipe.datasets import NumpyDataset
from fepipe.errors import FepipeWarning
from fepipe.ops.tensorop import CrossEntropy, ModelOp, UpdateOp
from fepipe.traces import MemoryTrace, NaNTrace, ProfileTrace


def vgg_run(backend, bad, traces, steps=1):
    fe.enable_deterministic(0)
    x = np.random.default_rng(0).normal(size=(4, *((3, 32, 32) if backend == "torch" else (32, 32, 3)))).astype("f")
    x[bad, 1, 1, 1] = np.nan
    model = fe.build(importlib.import_module(f"fepipe.architectures.{backend}").VGG16, "sgd")
    network = fe.Network([ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce"), UpdateOp(model, "ce")])
    pipeline = fe.Pipeline(NumpyDataset({"x": x, "y": np.arange(4)}), batch_size=2, num_process=0)
    return fe.Estimator(pipeline, network, 1, steps, traces=traces, log_steps=None), model, x


@pytest.mark.slow
def test_all_tools_see_vgg16_and_change_no_bit(backend, monkeypatch, capsys):
    plain, expected, _ = vgg_run(backend, [], [])
    plain.fit(warmup=False, eager=True)
    profile, memory, file = ProfileTrace(start=1), MemoryTrace(every=1), io.StringIO()
    run, model, x = vgg_run(backend, [], [NaNTrace(), profile, memory])
    assert debug.allocations(run).ops[0].allocated > 2 * 64 * 32 * 32 * 4
    assert "14,728,266" in str(debug.summarize(run))
    assert debug.NaNDetector(model).diagnose(x[:2]) is None
    monkeypatch.setattr("sys.stdin", io.StringIO("if backward\nc\n"))
    with ExitStack() as stack:
        profiler = stack.enter_context(debug.ModelProfiler(model))
        for tool in debug.NaNDetector(model), debug.checked(), debug.trace_level(1, model, file=file):
            stack.enter_context(tool)
        stack.enter_context(debug.synchronous_kernels())
        stack.enter_context(debug.debug_model(model))
        run.fit(warmup=False, eager=True)
    np.testing.assert_equal(state_of(model), state_of(expected))
    assert file.getvalue().count("(ReLU)") == 13 * 2
    assert "backward " in capsys.readouterr().out
    assert (profiler.passes, profile.profile.steps > 0, list(memory.history)) == (1, True, [1])


@pytest.mark.slow
def test_nan_trace_finds_a_pixel_through_vgg16(backend):
    run, model, _ = vgg_run(backend, [2], [trace := NaNTrace("skip")], steps=2)
    with pytest.warns(FepipeWarning, match="NaN first appears in the dataset"):
        run.fit(warmup=False, eager=True)
    assert [sample.index for report in trace.reports for sample in report.samples] == [2]
    assert all(np.isfinite(value).all() for value in state_of(model))
