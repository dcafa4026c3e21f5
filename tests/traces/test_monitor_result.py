import sys

import numpy as np
import pytest
from kit import blobs, classifier, mlp, state_of

import fepipe as fe
from fepipe.errors import ConfigError, MissingKeyError
from fepipe.traces import MonitorResult, Trace


def second_batch(data, system):
    return system.batch_idx == 2


def run(*traces, backend="torch", epochs=1, model=None):
    model = model or fe.build(lambda: mlp(backend), "sgd")
    pipeline = fe.Pipeline(blobs(60), blobs(12), blobs(12), batch_size=4, num_process=0, seed=0)
    estimator = fe.Estimator(pipeline, classifier(model), epochs, traces=traces, log_steps=None)
    estimator.fit()
    return estimator


def test_it_fires_on_the_second_training_batch_of_each_epoch(backend, capsys):
    run(monitor := MonitorResult(("id", "p", "ce"), when=second_batch), backend=backend, epochs=3)
    assert [(hit.step, hit.epoch, hit.mode) for hit in monitor.hits] == [
        (2, 1, "train"),
        (17, 2, "train"),
        (32, 3, "train"),
    ]
    printed = capsys.readouterr().out
    for hit in monitor.hits:
        assert [sample.index for sample in hit.samples] == hit.values["id"].tolist()
        assert f"MonitorResult at step {hit.step} (train batch 2, epoch {hit.epoch})" in printed
        assert str(hit.values["id"]) in printed
        assert f"ce: {hit.values['ce']!s}" in printed
    assert printed.count("p: (4, 3) float32") == 3


def test_a_condition_may_be_a_tensor(backend):
    every, high = MonitorResult("ce"), MonitorResult("ce", lambda data, system: data["ce"] > 1.2)
    run(every, high, backend=backend)
    assert 0 < len(high.hits) < 15
    assert [hit.step for hit in high.hits] == [hit.step for hit in every.hits if hit.values["ce"] > 1.2]


def test_only_the_latest_hits_are_kept_and_fit_starts_afresh():
    estimator = run(monitor := MonitorResult("y", mode=("train", "test"), max_hits=4))
    estimator.fit()
    estimator.test()
    assert [(hit.mode, hit.batch_idx) for hit in monitor.hits] == [("train", 15), ("test", 1), ("test", 2), ("test", 3)]
    assert monitor.hit_count == 18


def test_watching_changes_no_weight():
    plain, watched = (fe.build(lambda: mlp("torch"), "sgd") for _ in range(2))
    run(model=plain)
    run(MonitorResult("*"), model=watched)
    np.testing.assert_equal(state_of(watched), state_of(plain))


class Oddities(Trace):
    def __init__(self):
        super().__init__(outputs=("file", "ragged", "other", "large"))

    def on_batch_end(self, data):
        data.write_without_log("file", ["a.png", "größe.png"])
        data.write_without_log("ragged", [np.arange(2), np.array([1, np.nan, 3])])
        data.write_without_log("other", {"nothing": None})
        data.write_without_log("large", np.ones(2**18))


def test_a_saved_batch_loads_without_pickles(tmp_path):
    run(Oddities(), monitor := MonitorResult("*", second_batch, save_dir=tmp_path))
    (hit,) = monitor.hits
    with np.load(hit.path, allow_pickle=False) as file:
        saved = dict(file)
    np.testing.assert_array_equal(saved["x"], [blobs(60)[sample.index]["x"] for sample in hit.samples])
    np.testing.assert_array_equal(saved["ragged/1"], [1, np.nan, 3])
    assert saved["file"].tolist() == ["a.png", "größe.png"]
    assert saved["other/nothing"] == "None"
    assert "large" not in hit.values
    assert saved["large"].shape == hit.facts["large"].shape == (2**18,)


def test_the_debugger_opens_with_the_batch_in_scope(monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(dict(sys._getframe(1).f_locals)))
    run(MonitorResult("ce", second_batch, debug=True))
    assert [(sorted(scope), scope["hit"].step) for scope in seen] == [(["data", "hit", "system"], 2)]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: MonitorResult(None), ConfigError, "needs inputs"),
        (lambda: MonitorResult("ce", lambda data: True), ConfigError, "two arguments"),
        (lambda: MonitorResult("ce", True), ConfigError, "two arguments"),
        (lambda: MonitorResult("ce", max_hits=0), ConfigError, "max_hits"),
        (lambda: run(MonitorResult("cee")), MissingKeyError, "Did you mean 'ce'"),
        (lambda: run(MonitorResult("p", lambda data, system: data["p"] > 0)), ConfigError, r"one bool.*\(4, 3\)"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
