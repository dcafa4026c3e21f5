"""No run destroys what another has written."""

from pathlib import Path

import numpy as np
import pytest
from kit import state_of
from trace_kit import At, Script, crash, same, small_model, small_run

from fepipe import traces as tr
from fepipe.errors import CheckpointError, ConfigError


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Draws(tr.Trace):
    def on_epoch_end(self, data):
        data.write_without_log("picture", np.eye(4))


WRITERS = {
    "ModelSaver": lambda model, folder: [tr.ModelSaver(model, folder, max_to_keep=1)],
    "BestModelSaver": lambda model, folder: [tr.BestModelSaver(model, folder, "score")],
    "CSVLogger": lambda model, folder: [tr.CSVLogger(folder / "log.csv")],
    "ImageSaver": lambda model, folder: [Draws(outputs="picture"), tr.ImageSaver("picture", folder)],
    "BatchDisplay": lambda model, folder: [tr.BatchDisplay(text="y", batch_limit=1, save_dir=folder, mode="eval")],
    "ReportTrace": lambda model, folder: [tr.ReportTrace(folder / "report.html")],
    "DiagnosticsTrace": lambda model, folder: [tr.DiagnosticsTrace(steps=1, output_file=folder / "dump.txt")],
    "MonitorResult": lambda model, folder: [tr.MonitorResult("ce", save_dir=folder)],
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.slow
def test_a_second_run_writes_under_the_same_names_and_keeps_the_first_runs_files(tmp_path, writer):
    def run(epochs):
        model = small_model("torch")
        estimator = small_run(model, [Script([2, 1]), *WRITERS[writer](model, tmp_path)], epochs)
        estimator.fit()
        estimator.test()
        return contents(tmp_path)

    first, second = run(1), run(2)
    assert first and all(len(path.parts) == 1 for path in first)
    kept = {Path(path.name.partition("_")[2]): content for path, content in second.items() if len(path.parts) > 1}
    assert kept and kept.items() <= first.items()
    assert all((second | kept)[path] == content for path, content in first.items())


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.slow
def test_a_resumed_run_replaces_what_it_wrote_after_its_checkpoint(tmp_path, writer):
    def run(*more):
        model = small_model("torch")
        writers = WRITERS[writer](model, tmp_path / "out")
        small_run(model, [Script([4, 3, 2, 1]), *writers, tr.RestoreWizard(tmp_path / "state", 2), *more], 4).fit()

    with pytest.raises(ZeroDivisionError):
        run(At(11, crash))
    run()
    assert contents(tmp_path / "out") and not (tmp_path / "out" / "earlier").exists()


@pytest.mark.slow_on_tensorflow
def test_many_runs_in_one_second_all_keep_their_weights(backend, tmp_path):
    model = small_model(backend)
    estimator, written = small_run(model, [saver := tr.BestModelSaver(model, tmp_path, "score"), Script([1])], 1), []
    for _ in range(3):
        estimator.fit(eager=True, warmup=False)
        written.append(Path(saver.model_path).read_bytes())
    assert sorted(contents(tmp_path).values()) == sorted(written)


@pytest.mark.parametrize(
    "content", [b"image,label\na.png,cat\n", b"no line end", b'"mode,step\n', b"mode,step,epochs\n"]
)
def test_a_file_that_is_no_log_is_refused_and_left_alone(tmp_path, content):
    (path := tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(ConfigError, match="not a CSVLogger's file"):
        small_run(small_model("torch"), [tr.CSVLogger(path)]).fit()
    assert contents(tmp_path) == {Path("labels.csv"): content}


def saving(folder, *more, scores=(3, 1, 2, 4), seed=0):
    model = small_model("torch", seed=seed)
    script, best = Script(scores, model), tr.BestModelSaver(model, folder, "score", load_best_final=True)
    savers = [best, tr.ModelSaver(model, folder, max_to_keep=1), tr.CSVLogger(folder / "log.csv", "ce")]
    estimator = small_run(model, [script, *savers, *more], len(scores))
    estimator.fit()
    return estimator, script


def crashed(folder, state):
    with pytest.raises(ZeroDivisionError):
        saving(folder, tr.RestoreWizard(state), At(11, crash))


def test_a_run_is_resumed_in_its_own_files_after_another_has_used_the_folder(tmp_path):
    _, script = saving(tmp_path / "unbroken")
    crashed(folder := tmp_path / "shared", tmp_path / "state")
    saving(folder, scores=(3, 2, 1), seed=1)
    others = [content for path, content in contents(folder).items() if len(path.parts) == 1]
    estimator, _ = saving(folder, tr.RestoreWizard(tmp_path / "state"))
    assert same(state_of(estimator.network.models[0]), script.states[2])
    assert (folder / "log.csv").read_bytes() == (tmp_path / "unbroken" / "log.csv").read_bytes()
    assert len(others) == 3 and set(others) <= set(contents(folder).values())


@pytest.mark.filterwarnings("ignore:.*rows at the checkpoint")
@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.slow
def test_a_run_that_is_resumed_with_another_folder_finds_its_best_weights(tmp_path, moved):
    _, script = saving(tmp_path / "unbroken")
    crashed(old := tmp_path / "old", tmp_path / "state")
    before = contents(old)
    if moved:
        old.rename(tmp_path / "new")
    estimator, _ = saving(tmp_path / "new", tr.RestoreWizard(tmp_path / "state"))
    assert same(state_of(estimator.network.models[0]), script.states[2])
    assert contents(tmp_path / "new") == contents(tmp_path / "unbroken") if moved else contents(old) == before


def test_other_weights_are_never_loaded_as_the_best(tmp_path):
    with pytest.raises(CheckpointError, match="has been overwritten"):
        saving(tmp_path, At(11, lambda _: (tmp_path / "net_best_score.pt").write_bytes(b"other")))


def test_the_rows_of_a_test_outlive_a_longer_run(tmp_path):
    estimator, _ = saving(tmp_path, tr.RestoreWizard(tmp_path / "state"), scores=(2, 1))
    estimator.test()
    log = (tmp_path / "log.csv").read_bytes()
    saving(tmp_path, tr.RestoreWizard(tmp_path / "state"), scores=(2, 1, 3))
    assert b"test," in log and log in contents(tmp_path).values()


def test_a_state_without_checksums_takes_up_the_files_that_it_names(tmp_path):
    estimator, script = saving(tmp_path, scores=(1,))
    _, best, latest, log = estimator.traces
    states = [
        {"best": 1.0, "wait": 0, "sum": 0.0, "samples": 0, "file": "net_best_score.pt"},
        {"epochs": [1]},
        {"rows": 4, "columns": ["mode", "step", "epoch", "ce"]},
    ]
    script.scores, latest.frequency, estimator.system.total_epochs = (2, 2), 2, 2
    estimator.traces = [script, best, latest, At(1, lambda _: [t.load_state_dict(s) for t, s in pairs])]
    pairs = list(zip((best, latest, log), states, strict=True))
    first, rows = script.states[1], (tmp_path / "log.csv").read_bytes()
    estimator.fit()
    assert same(state_of(best.model), first) and (tmp_path / "log.csv").read_bytes() == rows
    assert sorted(map(str, contents(tmp_path))) == ["log.csv", "net_best_score.pt", "net_epoch_2.pt"]
