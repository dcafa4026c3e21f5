"""Findings as users meet them: in Python, from the command, during a run, in the report and in the docs."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
from browser_kit import browser
from check_corpus import BUGGY
from kit import blobs, classifier, mlp

import fepipe as fe
from fepipe._cli import main
from fepipe.backends import load_model, save_model
from fepipe.debug import Finding, check, register_check, report
from fepipe.debug._check._codes import CODES
from fepipe.debug._check._registry import CHECKS
from fepipe.errors import ConfigError, FepipeWarning
from fepipe.ops.numpyop import Batch
from fepipe.ops.tensorop import LambdaOp
from fepipe.schedule import EpochScheduler
from fepipe.traces import CheckTrace, Trace

JOB = """
import fepipe as fe
from fepipe.ops.tensorop import CrossEntropy, LambdaOp, ModelOp, UpdateOp
from kit import blobs, mlp
print("loaded")

def get_estimator(twice=False):
    model = fe.build(lambda: mlp("torch"), "adam")
    last = LambdaOp(lambda p: p.softmax(1) if twice and 1 < 2 else p, "p", "p")
    ops = [ModelOp(model, "x", "p"), last, CrossEntropy(("p", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
    return fe.Estimator(fe.Pipeline(blobs(64), batch_size=16), fe.Network(ops), 1)
"""


def estimator(backend="torch", before=(), epochs=1, traces=(), model=None):
    model = model or fe.build(lambda: mlp(backend), "adam")
    pipeline = fe.Pipeline(blobs(64), blobs(16, seed=1), batch_size=16, num_process=0, seed=0)
    return fe.Estimator(pipeline, fe.Network([*before, *classifier(model).ops]), epochs, traces=list(traces))


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("job.py").write_text(JOB)

    def run(*words):
        status = main(["check", *words])
        sys.modules.pop("job", None)
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def registry():
    before = dict(CHECKS)
    yield
    CHECKS.clear()
    CHECKS.update(before)


def test_the_command_fails_on_an_error_unless_it_is_ignored(command):
    status, printed, _ = command("job.py")
    assert (status, "0 errors, 0 warnings." in printed) == (0, True)
    status, printed, _ = command("job.py", "--twice", "True")
    assert status == 1
    assert "error double-activation: LambdaOp, key 'p'\n  line    job.py:9\n" in printed
    assert command("job.py", "--twice", "True", "--ignore", "data-leak,double-activation")[0] == 0
    status, _, said = command("job.py", "--ignore", "double")
    assert status != 0
    assert "There is no code 'double'" in said


def test_json_is_alone_on_stdout_and_the_report_is_written(command):
    status, printed, said = command("--json", "job.py", "--twice", "True", "--report", "page.html")
    result = json.loads(printed)
    assert (status, result["ok"], "loaded" in said) == (1, False, True)
    assert set(result["findings"][0]) == {
        "code",
        "evidence",
        "fix",
        "level",
        "op",
        "layer",
        "key",
        "source",
        "symptoms",
    }
    assert result["skipped"]["no-overlap"] == "there is no evaluation data"
    assert not result["skipped"].keys() & set(result["passed"])
    assert "error double-activation" in Path("page.html").read_text()


@pytest.mark.slow
def test_the_report_shows_the_finding_and_its_line_as_text(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    subject = runpy.run_path(str(tmp_path / "job.py"))["get_estimator"](True)
    check(subject)
    report(subject, tmp_path / "page.html")
    with browser(tmp_path / "profile") as tab:
        tab.open(tmp_path / "page.html")
        text = tab.value("document.body.innerText")
    for expected in ("Findings", "error double-activation", "twice and 1 < 2", ": there is no evalu"):
        assert expected in text


@pytest.mark.usefixtures("registry")
def test_a_users_checks_find_pass_or_are_listed_as_not_run():
    @register_check
    def big_gradients(probe):
        assert probe.values()["p"].shape == (16, 3)
        yield Finding("own-code", f"{sorted(probe.gradients())} {len(probe.batches('eval'))}", level="warning")

    @register_check(cheap=True)
    def quiet(probe):
        return None

    @register_check
    def broken(probe):
        return 1 / 0

    @register_check
    def wordy(probe):
        yield "wrong"

    result = check(estimator())
    assert result.ok
    assert result.findings == [Finding("own-code", "['0.bias', '0.weight', '2.bias', '2.weight'] 1", level="warning")]
    assert {"quiet", "broken", "wordy", "big-gradients"} & set(result.passed) == {"quiet"}
    assert result.skipped["broken"] == "it raised ZeroDivisionError (division by zero)"
    assert "must yield Findings" in result.skipped["wordy"]
    assert check(estimator(), ignore="own-code").findings == []


def test_symptoms_fold_under_their_cause():
    (case,) = (case for case in BUGGY if case.name == "softmax_over_one_unit")
    (finding,) = check(case.make("torch", True)).findings
    assert finding.code == "softmax-axis"
    assert "input-ignored" in [symptom.code for symptom in finding.symptoms]


def fails(x):
    raise ValueError("mine")


@pytest.mark.parametrize(
    "op",
    [
        lambda: LambdaOp(fails, "x", "x", mode="train"),
        lambda: LambdaOp(fails, "x", "x", mode="eval"),
        lambda: EpochScheduler({1: None, 3: LambdaOp(fails, "x", "x")}),
    ],
    ids=["training", "evaluation", "a later epoch"],
)
def test_a_users_crash_is_reported_once_at_its_line(op):
    (finding,) = check(estimator(before=[op()], epochs=3)).findings
    assert finding.code == "step-failed"
    assert 'raise ValueError("mine")' in str(finding)


def test_a_missing_key_is_named_and_one_that_a_trace_adds_is_no_fault():
    class Adds(Trace):
        def on_batch_begin(self, data):
            data.write_without_log("factor", 2.0)

    scale = LambdaOp(lambda x, factor: x * factor, ("x", "factor"), "x")
    (finding,) = check(estimator(before=[scale])).findings
    assert (finding.code, "MissingKeyError" in finding.evidence) == ("step-failed", True)
    result = check(estimator(before=[scale], traces=[Adds(outputs="factor")]))
    assert result.findings == []
    assert result.skipped["gradient-flow"] == "a Trace adds 'factor' to the batch, and Traces are not run"


def test_a_network_with_no_model_is_refused():
    subject = fe.Estimator(estimator().pipeline, fe.Network([LambdaOp(abs, "x", "x")]), epochs=1)
    with pytest.raises(ConfigError, match="check needs a model"):
        check(subject)


def dying_run(backend, trace, folder):
    model, dead = fe.build(lambda: mlp(backend), "sgd"), fe.build(lambda: mlp(backend), None)
    if backend == "torch":
        dead[0].bias.data.fill_(-100)
    else:
        dead.layers[0].bias.assign([-100.0] * 8)
    path = save_model(dead, folder)

    class Kills(Trace):
        def on_epoch_begin(self, data):
            if self.system.epoch_idx == 3:
                load_model(model, path)

    return estimator(epochs=5, traces=[Kills(mode="train"), trace], model=model)


@pytest.mark.slow_on_tensorflow
def test_check_trace_warns_once_of_units_that_die_and_the_report_has_it(backend, tmp_path):
    run = dying_run(backend, trace := CheckTrace(4), tmp_path)
    with pytest.warns(FepipeWarning, match="At step 12, CheckTrace found the error dead-units") as caught:
        run.fit()
    assert len([each for each in caught if each.category is FepipeWarning]) == 1
    assert list(trace.findings) == [12]
    assert "each of 64 samples" in trace.findings[12][0].evidence
    assert not [reason for reason in trace.result.skipped.values() if "it raised" in reason]
    if backend == "torch":
        report(run, tmp_path / "page.html")
        assert "(step 12)" in (tmp_path / "page.html").read_text()


@pytest.mark.usefixtures("registry")
def test_check_trace_gets_batches_as_they_were_before_an_op_wrote_to_them():
    largest = []
    register_check(lambda probe: largest.append(abs(probe.batches()[0]["x"]).max()), cheap=True)
    estimator(before=[LambdaOp(lambda x: x.div_(8), "x", "x")], traces=[CheckTrace()]).fit()
    assert 2 < largest[0] < 8


def test_check_trace_can_stop_the_run(tmp_path):
    run = dying_run("torch", CheckTrace(4, "stop"), tmp_path)
    with pytest.raises(ConfigError, match="dead-units"):
        run.fit()
    assert run.system.epoch_idx == 3


def test_the_docs_list_each_code_once_with_its_level():
    page = (Path(__file__).parents[3] / "docs" / "api" / "checks.md").read_text()
    rows = re.findall(r"^\| `([a-z-]+)` \| (\w+) \| \S.* \| \S.* \|$", page, re.MULTILINE)
    assert rows == [(name, code.level) for name, code in CODES.items()]
    assert all(symptom in CODES for code in CODES.values() for symptom in code.symptoms)


def test_a_gap_in_a_later_padded_batch_is_traced_to_its_sample():
    data = blobs(64)
    x = data["x"].copy()
    x[40, 0] = float("nan")
    data["x"] = x
    pipeline = fe.Pipeline(blobs(64), data, ops=Batch(16, pad_value=0), num_process=0, seed=0)
    model = fe.build(lambda: mlp("torch"), "adam")
    findings = check(fe.Estimator(pipeline, classifier(model), 1)).findings
    assert any(finding.code == "non-finite" and "index 40" in finding.evidence for finding in findings)
