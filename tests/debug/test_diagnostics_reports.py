"""The dump and the `fepipe diagnostics` command, against what nndiagnostics printed."""

import io
import logging
import re
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from kit import blobs, classifier, mlp, state_of
from torch import nn

import fepipe as fe
from fepipe._cli import main
from fepipe.backends import save_model
from fepipe.debug import attach_diagnostics, register_inf_check_hooks
from fepipe.traces import RestoreWizard

GOLDEN = Path(__file__).parents[1] / "golden" / "nndiagnostics"
DUMP_A, DUMP_B = GOLDEN / "dump_a.txt", GOLDEN / "dump_b.txt"


def golden(name):
    return (GOLDEN / f"{name}.txt").read_text()


def sample_model(which):
    encoder = nn.Sequential(OrderedDict(fc=nn.Linear(6, 12), act=nn.Tanh(), norm=nn.LayerNorm(12)))
    model = nn.Sequential(OrderedDict(enc=encoder, head=nn.Sequential(OrderedDict(fc=nn.Linear(12, 1)))))
    model.load_state_dict({key: torch.tensor(value) for key, value in np.load(GOLDEN / f"ckpt_{which}.npz").items()})
    return model


def sample_batches():
    return [torch.tensor(np.load(GOLDEN / "inputs.npz")[key]) for key in "xy"]


@pytest.fixture
def run(capsys):
    def command(*words, status=0):
        capsys.readouterr()
        assert main(["diagnostics", *map(str, words)]) == status
        return capsys.readouterr()[status]

    return command


@pytest.mark.parametrize("which", "ab")
def test_the_dump_is_the_originals_but_for_rounding_noise(which):
    model, text = sample_model(which), io.StringIO()
    with attach_diagnostics(model) as diagnostics:
        for x, y in zip(*sample_batches(), strict=True):
            nn.functional.mse_loss(model(x), y).backward()
    diagnostics.print(text)
    number = r"(?<=[\[ =])-?\d[\d.e+-]*"
    for ours, theirs in zip(text.getvalue().splitlines(), golden(f"dump_{which}").splitlines(), strict=True):
        if "nan" in theirs:  # The original's stddev cancelled to below zero.
            assert " stddev " in ours
            assert "nan" not in ours
            continue
        assert re.sub(number, "#", ours) == re.sub(number, "#", theirs)
        figures = [list(map(float, re.findall(number, line))) for line in (ours, theirs)]
        # The original finds eigenvalues in float32, so their roots are good to the root of its precision.
        of_eigs = {"rtol": 0.01, "atol": np.finfo("float32").eps ** 0.5 * figures[1][-3]}
        noise = of_eigs if " eigs " in ours else {"rtol": 0, "atol": 1e-6}
        np.testing.assert_allclose(*figures, **noise, err_msg=theirs)


def test_the_inf_check_names_what_the_original_did(caplog, run, tmp_path):
    model, (x, y) = sample_model("b"), sample_batches()
    x[1, 5, 2], y[2, 7, 0] = np.nan, np.inf
    with caplog.at_level(logging.WARNING), register_inf_check_hooks(model):
        for step in range(3):
            nn.functional.mse_loss(model(x[step]), y[step]).backward()
    ours = [f"WARNING: {message}" for message in caplog.messages]
    theirs = [line for line in golden("inf_check_log").splitlines() if "finite" in line]
    assert sorted(ours) == sorted(theirs)
    assert ours[:8] == theirs[:8]
    forward = [line.replace(".output", ".grad[0]") for line in theirs[:7]]
    assert [line for line in ours if ".grad" in line] == forward[::-1] * 2
    (tmp_path / "log").write_text("\n".join(ours))  # Nothing stands between the two bad steps here.
    assert run("show_infinite", tmp_path / "log") == golden("show_infinite")


@pytest.mark.parametrize(
    ("expected", "files"),
    [
        ("show_infinite", [GOLDEN / "inf_check_log.txt"]),
        ("show_rms_a", [DUMP_A]),
        ("param_importance_a", [DUMP_A]),
        ("param_magnitude_a", [DUMP_A]),
        ("param_importance_b_a", [DUMP_B, DUMP_A]),
        ("param_magnitude_b_a", [DUMP_B, DUMP_A]),
    ],
)
def test_reports_are_equal_byte_for_byte(run, tmp_path, expected, files):
    assert run(re.sub("(_[ab])+$", "", expected), *files, "-o", tmp_path / "new" / "out") == ""
    assert (tmp_path / "new" / "out").read_bytes() == golden(expected).encode()


def test_show_eigs_adds_the_short_axes(run):
    rows = run("show_eigs", DUMP_A).splitlines(keepends=True)
    assert len(rows) == 36
    assert "".join(row for row in rows if " size=1," not in row) == golden("show_eigs_a")


def test_a_zero_in_the_first_dump_ends_nothing(run):
    text = run("param_importance", DUMP_A, DUMP_B)
    assert text.startswith(golden("param_importance_a_b") + "*.norm.bias 0.0 0.00948750901169169 inf\n")
    assert len(text.splitlines()) == 19


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_dump_inside_a_windows_log_is_read_from_standard_input(run, monkeypatch, encoding):
    lines = ["starting", *DUMP_A.read_text().splitlines(), "", "done"]
    log = "".join(f"2024-01-02 10:00:00,123 \x1b[32mINFO\x1b[0m [rank0]: {line}\r\n" for line in lines)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(log.encode(encoding))))
    assert run("show_rms") == golden("show_rms_a")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a diagnostics dump"),
        (b"epoch,loss\n1,0.5\n", "is not a diagnostics dump"),
        (b"PK\x03\x04\0\0", "is not text"),
        (DUMP_A.read_bytes()[:220], "line 2, is cut short"),
    ],
    ids=["empty", "table", "binary", "cut"],
)
def test_a_file_that_is_no_dump_is_refused(run, tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    assert message in run("show_rms", tmp_path / "file", "-o", tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists()
    assert "checkpoint" in run("compare_epochs", tmp_path / "file", tmp_path / "file", status=1) or b"PK" in content


def test_compare_epochs_summarises_the_differences(run, tmp_path):
    a, b = tmp_path / "a.pt", tmp_path / "b.pt"
    torch.save(sample_model("a").state_dict(), a)
    torch.save({"model": (state := sample_model("b").state_dict()), "epoch": 3}, b)
    rows, _, groups = run("compare_epochs", a, b, "--summarize").partition("\n# Aggregated diffs by module group\n")
    assert rows == golden("compare_epochs").replace("0 nan", "0 1")
    assert float(dict(map(str.split, groups.splitlines()))["enc.fc"]) == pytest.approx((0.5404 + 0.2469) / 2, abs=2e-4)
    del state["enc.fc.bias"]
    torch.save(state, b)
    assert f"For enc.fc.bias, missing from {b}\n" in run("compare_epochs", a, b)


def test_compare_epochs_refuses_a_pickled_model(run, tmp_path):
    torch.save(sample_model("a"), tmp_path / "a.pt")
    assert "would run code" in run("compare_epochs", tmp_path / "a.pt", tmp_path / "a.pt", status=1)


def test_compare_epochs_reads_each_format(run, tmp_path, backend):
    model = fe.build(lambda: mlp(backend), "adam")
    files, kernels = [], []
    for name in "ab":
        pipeline = fe.Pipeline(blobs(), batch_size=20, num_process=0, seed=0)
        fe.Estimator(pipeline, classifier(model), 1, traces=RestoreWizard(tmp_path / name), log_steps=None).fit(
            eager=True
        )
        files.append([max((tmp_path / name).glob("*.safetensors")), save_model(model, tmp_path, name)])
        if backend == "tensorflow":
            files[-1].append(save_model(model, tmp_path, name, save_architecture=True))
        kernels.append(state_of(model)[0].astype(float))
    old, new = (kernel / np.sqrt(np.mean(kernel**2)) for kernel in kernels)
    for pair in zip(*files, strict=True):
        rows = run("compare_epochs", *pair).splitlines()
        assert len(rows) == 4
        assert rows[0].endswith(f"{np.sqrt(np.mean(kernels[0] ** 2)):.4g} {np.sqrt(np.mean((new - old) ** 2)):.4g}")
