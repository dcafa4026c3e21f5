"""Searches: what they find, how they resume, and what they refuse."""

import itertools
import json
import math
import signal
import subprocess
import sys

import numpy as np
import optuna
import pytest
from kit import blobs, classifier, mlp
from network_kit import sgd
from optuna.distributions import FloatDistribution, IntDistribution

import fepipe as fe
from fepipe.errors import CheckpointError, ConfigError, DataError
from fepipe.search import (
    GoldenSection,
    GridSearch,
    OptunaSearch,
    PruningTrace,
    visualize_cartesian,
    visualize_heatmap,
    visualize_search,
)
from fepipe.traces import Accuracy, RestoreWizard, Trace


def bowl(x, y=0):
    return (x - 3) ** 2 + y


def tried(search, name="x"):
    return [trial["param"][name] for trial in search.get_search_summary()]


def test_a_grid_tries_every_combination_once_and_nan_is_never_best():
    def evaluate(search_idx, x, y):
        return {"loss": np.float32(math.nan if search_idx == 1 else bowl(x, y)), "curve": np.arange(2)}

    search = GridSearch(evaluate, {"x": np.array([1, 3, 3, 4]), "y": range(2)}, "min", "loss")
    search.fit()
    assert list(zip(tried(search), tried(search, "y"), strict=True)) == list(itertools.product([1, 3, 4], [0, 1]))
    assert search.get_best_results() == {
        "param": {"x": 3, "y": 0, "search_idx": 3},
        "result": {"loss": 0, "curve": [0, 1]},
    }
    assert search.get_best_results("max")["result"]["loss"] == 5


def test_golden_section_finds_every_whole_peak_and_narrows_as_it_should():
    for width in range(1, 22):
        for peak in range(-3, width - 2):
            search = GoldenSection(lambda n, peak=peak: -abs(n - peak), -3, width - 3, 5, "max")
            search.fit()
            assert search.get_best_results()["param"]["n"] == peak
            assert len(tried(search, "n")) <= 7
            assert set(tried(search, "n")) <= set(range(-3, width - 2))
    search = GoldenSection(lambda x: bowl(x) if x < 3.5 else math.nan, 0, 10, 20, "min", integer=False)
    search.fit()
    assert len(tried(search)) == 22
    assert abs(search.get_best_results()["param"]["x"] - 3) < 10 * 0.6181**21


SPACE = {"x": FloatDistribution(0, 9), "y": IntDistribution(0, 3), "shape": [(1, 2), math.sin]}
PRUNERS = {"median": optuna.pruners.MedianPruner, "halving": optuna.pruners.SuccessiveHalvingPruner}


def search_of(kind, calls, stop_at=None):
    def note(search_idx):
        if search_idx == stop_at:
            raise KeyboardInterrupt
        calls.append(search_idx)

    def plain(search_idx, x, shape=None):
        note(search_idx)
        return bowl(x)

    def reporting(search_idx, trial, x, y, shape):
        note(search_idx)
        assert shape in SPACE["shape"]
        for step in range(1, 5):
            trial.report(bowl(x, y) + 1 / step, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return bowl(x, y)

    if kind == "grid":
        return GridSearch(plain, {"x": range(8), "shape": SPACE["shape"]})
    if kind == "golden":
        return GoldenSection(plain, 0, 9, 14, "min", integer=False)
    return OptunaSearch(reporting, SPACE, 16, "min", pruner=PRUNERS[kind]())


@pytest.mark.parametrize("kind", ["grid", "golden", *PRUNERS])
def test_a_resumed_search_is_the_unbroken_one(kind, tmp_path):
    (whole := search_of(kind, [])).fit()
    calls = []
    for stop_at in (3, 13):
        with pytest.raises(KeyboardInterrupt):
            search_of(kind, calls, stop_at).fit(tmp_path / "new")
    (resumed := search_of(kind, calls)).fit(tmp_path / "new")
    assert calls == list(range(1, 17))
    assert json.dumps(resumed.get_search_summary(), default=repr) == json.dumps(
        whole.get_search_summary(), default=repr
    )
    assert resumed.get_best_results("min")["param"] == whole.get_best_results("min")["param"]
    if kind in PRUNERS:
        assert {trial["pruned"] for trial in whole.get_search_summary()} == {True, False}
        assert resumed.study.best_value == resumed.get_best_results()["result"]["value"]


KILLED = """
import os, sys
from fepipe.search import GridSearch

def bowl(x):
    if x == 4:
        os.kill(os.getpid(), 9)
    return -x

GridSearch(bowl, {"x": [2, 3, 4]}).fit(sys.argv[1])
"""


@pytest.mark.slow
def test_a_killed_search_goes_on_with_a_wider_grid(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path], check=False).returncode == -signal.SIGKILL
    (search := GridSearch(bowl, {"x": [2, 3, 4, 5]})).fit(tmp_path)
    assert [trial["result"]["value"] for trial in search.get_search_summary()] == [-2, -3, 1, 4]


def test_another_searchs_file_is_refused_and_kept(tmp_path):
    GridSearch(bowl, {"x": [1, 2]}, name="s").fit(tmp_path)
    before = (tmp_path / "s.json").read_bytes()
    for other, reason in [
        (GridSearch(bowl, {"x": [1]}, name="s"), "has tried {'x': 2}"),
        (GridSearch(bowl, {"x": [1, 2], "y": [0]}, name="s"), "has tried"),
        (GridSearch(lambda x: x, {"x": [1, 2]}, name="s"), "its eval_fn is 'bowl'"),
        (GoldenSection(bowl, 0, 5, 3, "min", name="s"), "its kind is 'GridSearch'"),
    ]:
        for action in (other.fit, other.load, other.save):
            with pytest.raises(CheckpointError, match=reason):
                action(tmp_path)
    with pytest.raises(CheckpointError, match="has trials that this search lacks"):
        GridSearch(bowl, {"x": [1, 2]}, name="s").save(tmp_path)
    assert (tmp_path / "s.json").read_bytes() == before
    for damaged in (before[:40], b"[]", b'{"search_summary": [1]}'):
        (tmp_path / "s.json").write_bytes(damaged)
        with pytest.raises(CheckpointError, match="Cannot read a search"):
            GridSearch(bowl, {"x": [1, 2]}, name="s").fit(tmp_path)
    with pytest.raises(ConfigError, match="Another process"):
        GridSearch(lambda x: GridSearch(bowl, {"x": [1]}).fit(tmp_path), {"x": [1]}).fit(tmp_path)


def test_objects_are_told_apart_but_not_saved(tmp_path):
    functions = [lambda: 1, lambda: 2]
    for search in (
        GridSearch(lambda f: f(), {"f": functions}, "max"),
        OptunaSearch(lambda f: f(), {"f": functions}, 6, "max"),
    ):
        search.fit()
        assert search.get_best_results()["param"]["f"] is functions[1]
        with pytest.raises(ConfigError, match="Search over names"):
            search.fit(tmp_path)
        assert not search.get_search_summary()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: GridSearch(bowl, {"x": [1], "z": [1]}), ConfigError, "unexpected keyword argument 'z'"),
        (lambda: GridSearch(bowl, {"y": [1]}), ConfigError, "missing a required argument: 'x'"),
        (lambda: GridSearch(bowl, {"x": "abc"}), ConfigError, "must be a list"),
        (lambda: GridSearch(bowl, {"x": []}), ConfigError, "must be a list"),
        (lambda: GridSearch(bowl, {"x": [1]}), ConfigError, "best_mode must be"),
        (lambda: GridSearch(lambda x: None, {"x": [1]}), DataError, "(?s)returned None.*trial 1"),
        (lambda: GridSearch(lambda x: math.nan, {"x": [1]}, "min"), DataError, "none has a finite"),
        (lambda: GridSearch(lambda x: {"a": 1, "b": 2}, {"x": [1]}, "min"), ConfigError, "optimize_field="),
        (lambda: GoldenSection(bowl, 0.5, 3, 4, "min"), ConfigError, "With integer=True"),
        (lambda: GoldenSection(bowl, 3, 3, 4, "min"), ConfigError, "must be below"),
        (lambda: GoldenSection(lambda a, b: 0, 0, 3, 4, "min"), ConfigError, "one parameter"),
        (lambda: OptunaSearch(bowl, {"x": (0, 1)}, 2, "min"), ConfigError, "range or choices"),
        (lambda: OptunaSearch(bowl, {"x": [1]}, 2, "min", sampler=optuna.samplers.TPESampler()), ConfigError, "class"),
        (lambda: OptunaSearch(lambda x, trial: trial.suggest_int("n", 0, 3), {"x": [1]}, 2, "min"), ConfigError, "'n'"),
    ],
)
def test_mistakes_are_explained(make, error, message):
    def run():
        (search := make()).fit()
        search.get_best_results()

    with pytest.raises(error, match=message):
        run()


def test_without_optuna_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ImportError, match=r"\[optuna\]"):
        OptunaSearch(bowl, {"x": [1]}, 2, "min")


def estimator_of(backend, rate, traces):
    network = classifier(fe.build(lambda: mlp(backend), sgd(backend, rate)))
    pipeline = fe.Pipeline(blobs(), blobs(), batch_size=20, num_process=0, seed=0)
    return fe.Estimator(pipeline, network, 4, traces=[Accuracy("y", "p"), *traces], log_steps=None)


@pytest.mark.slow_on_tensorflow
def test_the_trace_prunes_in_a_study_of_ones_own(backend):
    epochs = []

    def objective(trial):
        estimator = estimator_of(backend, [0.5, 1e-6][trial.number], [PruningTrace(trial, "ce")])
        try:
            return min(estimator.fit("run").history["eval"]["ce"].values())
        finally:
            epochs.append(estimator.system.epoch_idx)

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(1, 2))
    study.optimize(objective, 2)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"]
    assert epochs == [4, 2]
    assert min(study.trials[0].intermediate_values.values()) == pytest.approx(study.best_value)
    with pytest.raises(ConfigError, match="would prune the best"):
        estimator_of(backend, 0.1, [PruningTrace(study.ask(), "accuracy")]).fit(warmup=False)


@pytest.mark.slow
def test_a_trial_that_was_cut_short_goes_on_from_its_checkpoint(tmp_path):
    class Stop(Trace):
        def on_epoch_begin(self, data):
            begun.append((self.system.epoch_idx, self.system.network.models[0].model_name))
            if len(begun) == stop_at:
                raise KeyboardInterrupt

    def evaluate(search_idx, trial, rate):
        traces = [PruningTrace(trial, "ce"), Stop(mode="train"), RestoreWizard(folder / str(search_idx))]
        return estimator_of("torch", rate, traces).fit("run").history["eval"]["ce"][8]

    def run():
        (search := OptunaSearch(evaluate, {"rate": FloatDistribution(0.01, 1)}, 2, "min")).fit(folder)
        return json.dumps(search.get_search_summary())

    begun, stop_at, folder = [], 0, tmp_path / "whole"
    whole = run()
    begun, stop_at, folder = [], 7, tmp_path / "broken"
    with pytest.raises(KeyboardInterrupt):
        run()
    assert run() == whole
    assert [epoch for epoch, _ in begun] == [1, 2, 3, 4, 1, 2, 3, 3, 4]
    assert len({name for _, name in begun}) == 1


@pytest.fixture
def axes_of(monkeypatch, tmp_path):
    from matplotlib.figure import Figure

    def draw(plot, *arguments, **options):
        figures, save = [], Figure.savefig
        monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
        plot(*arguments, save_path=tmp_path / "plot.png", **options)
        return figures[0].axes

    return draw


@pytest.mark.slow
def test_the_plots_show_the_trials(axes_of, tmp_path):
    def evaluate(x, y=0, kind="a"):
        return {"loss": bowl(x, y) if x else math.nan, "twice": 2 * x, "note": "text"}

    (curve := GridSearch(evaluate, {"x": [5, 1, 3], "y": [0]})).fit()
    loss, _ = axes_of(visualize_search, curve)
    assert loss.lines[0].get_xydata().tolist() == [[1, 4], [3, 0], [5, 4]]
    [both] = axes_of(visualize_cartesian, curve, groups=[["loss", "twice"]])
    assert len(both.lines) == 2
    GridSearch(evaluate, {"x": [4, 0, 1], "y": [10, 20]}).fit(tmp_path)
    table, _ = axes_of(visualize_search, tmp_path / "grid_search.json", ignore_keys="twice")
    np.testing.assert_array_equal(table.images[0].get_array().filled(-1), [[-1, 14, 11], [-1, 24, 21]])
    (cube := GridSearch(evaluate, {"x": [1, 3], "y": [0, 4], "kind": ["a", "$b"]})).fit()
    [lines] = axes_of(visualize_search, cube, color_by="kind")
    assert lines.lines[1].get_ydata().tolist() == [0, 0, 1, 0.5, 0]
    with pytest.raises(ConfigError, match="two parameters"):
        visualize_heatmap(cube)
    with pytest.raises(ConfigError, match="Did you mean 'kind'"):
        visualize_search(cube, ignore_keys="knid")


@pytest.mark.parametrize(
    "make",
    [
        lambda run: GridSearch(run, {"x": [9, 3, 1]}, "min", "loss"),
        lambda run: GoldenSection(run, 0, 12, 6, "min", "loss"),
        lambda run: OptunaSearch(run, {"x": [9, 3]}, 6, "min", "loss"),
    ],
)
def test_a_lone_nan_stands_for_all_figures_of_a_run_that_diverged(make, tmp_path):
    search = make(lambda x: math.nan if x > 4 else {"loss": bowl(x), "seconds": 1})
    search.fit(tmp_path)
    assert max(tried(search)) > 4 and search.get_best_results()["param"]["x"] == 3
    with pytest.raises(ConfigError, match="must be one of 'loss', 'seconds', but"):
        visualize_cartesian(search, groups=[["value"]])
    with pytest.raises(CheckpointError, match="is a folder"):
        visualize_search(tmp_path)


def test_a_misspelt_field_ends_a_grid_at_its_first_trial():
    search = GridSearch(lambda x: {"loss": x}, {"x": [1, 2]}, "min", "los")
    with pytest.raises(ConfigError, match="Did you mean 'loss'"):
        search.fit()
    assert tried(search) == [1]
