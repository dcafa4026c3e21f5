"""TestReport and Traceability, as sections of the report."""

import hashlib
import json
import runpy
import subprocess

import numpy as np
import pytest
from kit import blobs, classifier, mlp
from network_kit import sgd

import fepipe as fe
from fepipe.backends import to_number, to_tensor
from fepipe.errors import ConfigError, DataError
from fepipe.ops.numpyop import Normalize
from fepipe.traces import Accuracy, TestCase, TestReport, Trace, Traceability


def estimator_of(backend, traces, seed=0):
    test_data = blobs(25, seed=1)
    test_data["name"] = [f"<b>{number}" for number in range(25)]
    pipeline = fe.Pipeline(blobs(seed=seed), test_data=test_data, batch_size=10, num_process=0, seed=0)
    network = classifier(fe.build(lambda: mlp(backend), sgd(backend, 0.01), model_name="net"))
    return fe.Estimator(pipeline, network, 1, traces=[*traces, Accuracy("y", "p")], log_steps=None)


@pytest.mark.slow
def test_cases_are_judged_on_every_sample(backend, tmp_path):
    data = blobs(25, seed=1)
    scores = to_number(mlp(backend)(to_tensor(np.asarray(data["x"]), backend)))
    wrong = np.flatnonzero(scores.argmax(-1) != data["y"]).tolist()
    assert 0 < len(wrong) < 25
    cases = [
        TestCase("exact", lambda accuracy, ce: np.isclose(accuracy, 1 - len(wrong) / 25) and ce > 0),
        TestCase("perfect", lambda accuracy, least=1: accuracy >= least),
        *(TestCase(f"at most {n}", lambda y, p: y == p.argmax(-1), False, n) for n in (len(wrong), len(wrong) - 1)),
    ]
    by_index, by_name = TestReport(cases, tmp_path), TestReport(cases[2], tmp_path / "named", "Title", "name")
    estimator = estimator_of(backend, [by_index, by_name])
    for _ in range(2):
        estimator.test()
    saved = json.loads((tmp_path / "test_report.json").read_text())
    assert [case["passed"] for case in saved["tests"]] == [True, False, True, False]
    assert (saved["passed"], by_index.passed, by_name.passed) == (False, False, True)
    assert (saved["tests"][2]["fail_id"], saved["tests"][2]["samples"]) == (wrong, 25)
    assert by_name.results[0]["fail_id"] == [f"<b>{number}" for number in wrong]
    page = (tmp_path / "test_report.html").read_text()
    assert "2 of 4 failed" in page and f"&lt;b&gt;{wrong[0]}" in page and not by_index.report.failures


@pytest.mark.slow
def test_a_test_that_breaks_off_has_not_passed(tmp_path):
    report = TestReport(TestCase("scores", lambda p: p > 0, aggregate=False), tmp_path)
    with pytest.raises(DataError, match="a bool for each of the batch's 10 samples"):
        estimator_of("torch", [report]).test()
    assert json.loads((tmp_path / "test_report.json").read_text())["passed"] is False
    assert "no case was judged" in report.report.html
    with pytest.raises(ConfigError, match="aggregate=False"):
        TestCase("x", lambda accuracy: True, fail_threshold=1)
    with pytest.raises(ConfigError, match="must be a TestCase"):
        TestReport([], tmp_path)


@pytest.mark.slow
def test_traceability_records_code_settings_and_data_but_no_secret(tmp_path):
    class Upload(Trace):
        def __init__(self, token, retries):
            super().__init__()

    (script := tmp_path / "train.py").write_text("pass")
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Begin"], ["rev-parse", "HEAD"]):
        commit = subprocess.run([*git, *words], check=True, capture_output=True, text=True).stdout.strip()
    script.write_text("def make(*arguments): return Traceability(*arguments)")
    make = runpy.run_path(str(script), {"Traceability": Traceability})["make"]
    traces = [make(tmp_path / str(seed), Normalize("x", "x", mean=0.125, std=1)) for seed in (0, 1)]
    for seed, trace in enumerate(traces):
        estimator_of("torch", [trace, Upload("hunter2", 77)], seed).fit()
    page = (tmp_path / "0" / "traceability.html").read_text()
    expected = [
        f"{commit} with uncommitted",
        hashlib.sha256(script.read_bytes()).hexdigest(),
        "retries=77",
        "mean=0.125",
    ]
    assert all(text in page for text in [*expected, np.__version__, "40 samples"])
    assert "hunter2" not in page and not traces[0].report.failures
    first, second = (trace.facts["Data"] for trace in traces)
    assert first["train_data"] != second["train_data"] and first["test_data"] == second["test_data"]
