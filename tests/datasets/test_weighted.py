"""Weighted and class-balanced sampling."""

import itertools

import numpy as np
import pandas as pd
import pytest
from kit import blobs, classifier, mlp, state_of
from pipeline_kit import Logged, bits, column, epoch, numbers
from resume_kit import At
from scipy.stats import chisquare

import fepipe as fe
from fepipe.datasets import (
    BatchDataset,
    CombinedDataset,
    ExtendDataset,
    GeneratorDataset,
    InterleaveDataset,
    LabeledDirDataset,
    NumpyDataset,
    WeightedDataset,
)
from fepipe.errors import CheckpointError, ConfigError, DataError, MissingKeyError
from fepipe.ops.numpyop import Cache, LambdaOp
from fepipe.traces import RestoreWizard, Trace

WEIGHTS = np.array([0, 1, 2, 0, 4, 8, 1, 0])


def drawn(dataset, count=8000):
    return np.array(column(epoch(fe.Pipeline(ExtendDataset(dataset, count), batch_size=1000, seed=0))))


@pytest.mark.parametrize("scale", [1, 1e-320, 2e307])
def test_samples_come_as_often_as_their_weights_say(scale):
    counts = np.bincount(drawn(WeightedDataset(numbers(8), WEIGHTS * scale)), minlength=8)
    assert not counts[WEIGHTS == 0].any()
    assert chisquare(counts[WEIGHTS > 0], WEIGHTS[WEIGHTS > 0] * 500).pvalue > 0.01


@pytest.mark.parametrize("labels", [np.array([7, 2, 5]), np.array(["a", "b", "c"]), np.eye(3)], ids=str)
def test_balanced_classes_are_equally_likely_and_so_are_the_samples_of_one(labels):
    classes = np.array([0] * 10 + [1] * 4 + [2])
    data = WeightedDataset(NumpyDataset({"id": np.arange(15), "y": labels[classes]}), balance="y")
    assert chisquare(np.bincount(drawn(data, 6000)), [200] * 10 + [500] * 4 + [2000]).pvalue > 0.01


def test_a_key_is_read_without_loading_a_sample(tmp_path):
    frame = pd.DataFrame({"id": range(8), "w": WEIGHTS})
    halves = CombinedDataset([frame[:3], frame[3:]])
    for data in (frame, frame.to_dict("records"), halves):
        assert WeightedDataset(data, "w").weights.tolist() == WEIGHTS.tolist()
    for name in ("cat/1.png", "dog/1.png", "dog/2.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("no image")
    assert WeightedDataset(LabeledDirDataset(tmp_path), balance="y").weights.tolist() == [1, 0.5, 0.5]
    with pytest.raises(ConfigError, match="would have to load every sample"):
        WeightedDataset(own := Logged(8), "id")
    WeightedDataset(own, balance=pd.Series(list("aabbbbcc")))
    assert not own.loads


def visits(dataset, size=4, seed=0, number=1, **options):
    noise = LambdaOp(lambda: np.random.rand(), outputs="drawn")
    batches = epoch(fe.Pipeline(dataset, batch_size=size, ops=noise, seed=seed, **options), epoch=number)
    return column(batches), column(batches, "drawn")


def test_the_draw_depends_on_the_seed_the_epoch_and_the_position_alone():
    data = WeightedDataset(numbers(40), np.tile(WEIGHTS, 5))
    ids, noise = visits(data)
    assert len(set(ids)) < len(set(noise)) == 40
    assert visits(data, 7) == visits(WeightedDataset(Logged(40), data.weights), 1) == (ids, noise)
    assert visits(ExtendDataset(data, 9))[0] == ids[:9]
    assert visits(data, seed=1)[0] != ids != visits(data, number=2)[0]


@pytest.mark.slow
def test_workers_make_the_same_draws():
    data = WeightedDataset(Logged(40), np.tile(WEIGHTS, 5))
    assert visits(data, num_process=2) == visits(data, num_process=0)


def test_a_cache_gives_each_repeat_its_own_sample():
    ops = [LambdaOp(lambda number: 2 * number, "id", "twice"), Cache()]
    pipeline = fe.Pipeline(WeightedDataset(numbers(8), WEIGHTS), batch_size=8, ops=ops, seed=0)
    for number in (1, 2):
        (batch,) = epoch(pipeline, epoch=number)
        assert len(set(batch["id"])) < 8
        assert np.array_equal(batch["twice"], 2 * batch["id"])


def test_only_shuffled_training_is_weighted():
    data = WeightedDataset(numbers(8), WEIGHTS)
    pipeline = fe.Pipeline(data, data, ExtendDataset(data, 20), batch_size=3)
    for batches in (epoch(pipeline, "eval"), epoch(pipeline, "test"), epoch(pipeline, shuffle=False)):
        assert column(batches) == list(range(8))
    assert sorted(column(epoch(pipeline, "eval", shuffle=True))) == list(range(8))
    assert pipeline.scan("train", verbose=False).datasets[0].keys["id"].classes == dict.fromkeys(range(8), 1)


def test_a_member_of_an_interleave_keeps_its_weights():
    data = InterleaveDataset([WeightedDataset(numbers(4), [0, 0, 1, 0]), numbers(4, start=10)])
    assert sorted(column(epoch(fe.Pipeline(data, batch_size=2)))) == [2, 2, 2, 2, 10, 11, 12, 13]


class Witness(Trace):
    def __init__(self):
        super().__init__("id", mode="train")
        self.ids, self.refs = [], []

    def on_batch_end(self, data):
        self.ids += fe.backends.to_number(data["id"]).tolist()
        self.refs += self.system.samples


def run(backend, weights, traces, make=blobs, **length):
    pipeline = fe.Pipeline(WeightedDataset(make(16), weights), batch_size=4, seed=0, num_process=0)
    model = fe.build(lambda: mlp(backend), "adam", model_name="m")
    fe.Estimator(pipeline, classifier(model), traces=traces, **length or {"epochs": 2}).fit()
    return state_of(model)


def crash(trace):
    raise InterruptedError


@pytest.mark.slow_on_tensorflow
@pytest.mark.parametrize("length", [{"epochs": 2}, {"max_steps": 8}], ids=str)
def test_a_run_resumes_in_mid_epoch_and_its_refs_name_the_real_index(backend, length, tmp_path):
    weights = np.tile(WEIGHTS, 2)
    expected = run(backend, weights, [whole := Witness()], **length)
    assert [ref.index for ref in whole.refs] == whole.ids
    with pytest.raises(InterruptedError):
        run(backend, weights, [RestoreWizard(tmp_path, every_steps=1), At(7, crash)], **length)
    resumed = run(backend, weights, [RestoreWizard(tmp_path, every_steps=1), rest := Witness()], **length)
    assert rest.ids == whole.ids[24:]
    assert bits(resumed) == bits(expected)


@pytest.mark.parametrize("make", [blobs, lambda count: blobs(count)[:]], ids=["columns", "a list"])
def test_changed_weights_are_noticed_on_resume(make, tmp_path):
    run("torch", np.ones(16), [RestoreWizard(tmp_path)], make, epochs=1)
    with pytest.raises(CheckpointError, match="train_data is sampled with other weights"):
        run("torch", [*[1] * 15, 2], [RestoreWizard(tmp_path)], make)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weights": [1, -1, 1]}, DataError, "sample 1 has -1"),
        ({"weights": np.array([1, 1, np.nan])}, DataError, "nan for sample 2"),
        ({"weights": [1, None, 1]}, DataError, "None for sample 1"),
        ({"weights": [np.inf, 1, 1]}, DataError, "sample 0 has inf"),
        ({"weights": [0, 0, 0]}, DataError, "all 0"),
        ({"weights": [1, 1]}, DataError, r"each of 3 samples, but has shape \(2,\)"),
        ({"weights": {0: 1, 1: 2, 2: 3}}, DataError, "each of 3 samples"),
        ({"weights": np.ones((3, 2))}, DataError, "one number for each"),
        ({"weights": list("abc")}, DataError, "pass balance="),
        ({"weights": "ids"}, MissingKeyError, "Did you mean 'id'"),
        ({"balance": [0.5, 1, 2]}, DataError, "needs classes"),
        ({"balance": pd.Series(["a", None, "b"])}, DataError, "for sample 1"),
        ({"balance": [[1], [1, 2], []]}, DataError, "shapes differ"),
        ({}, ConfigError, "either weights or balance"),
        ({"weights": "id", "balance": "id"}, ConfigError, "either weights or balance"),
    ],
)
def test_bad_weights_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        WeightedDataset(numbers(3), **arguments)


def test_weights_never_go_unused_or_stale():
    weighted = WeightedDataset(data := numbers(8), given := WEIGHTS.astype(float))
    given[:] = 1
    assert weighted.weights.tolist() == WEIGHTS.tolist()
    for wrap in (CombinedDataset, lambda both: BatchDataset(both, 1), lambda both: WeightedDataset(both[0], WEIGHTS)):
        with pytest.raises(ConfigError, match="would ignore the weights"):
            wrap([weighted, data])
    for inner in (BatchDataset([data, data], 1), GeneratorDataset(itertools.repeat({"id": 0}), 8)):
        with pytest.raises(ConfigError, match="needs single samples"):
            WeightedDataset(inner, WEIGHTS)
    data.split(2)
    with pytest.raises(DataError, match="8 weights, but its dataset now has 6"):
        epoch(fe.Pipeline(weighted, batch_size=2))
