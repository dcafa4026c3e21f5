"""The built-in losses give one update and one logged loss, however the batch is cut."""

import numpy as np
import pytest
from kit import mlp, state_of

import fepipe as fe
from fepipe import backends
from fepipe.datasets import NumpyDataset
from fepipe.ops.numpyop import Batch
from fepipe.ops.tensorop import (
    CrossEntropy,
    DiceLoss,
    FocalLoss,
    Hinge,
    L1_Loss,
    LambdaOp,
    MeanSquaredError,
    ModelOp,
    SuperLoss,
    UpdateOp,
)
from fepipe.traces import NaNTrace, Trace

RNG = np.random.default_rng(0)
LENGTHS = np.array([9, 2, 0, 0, 7, 4, 9, 5])
REAL = np.arange(9) < LENGTHS[:, None]
X = RNG.normal(size=(8, 9, 4)).astype("float32")
CLASSES = RNG.integers(3, size=(8, 9))
ONE_HOT = np.eye(3, dtype="float32")[CLASSES]
TRUTHS = {"y": CLASSES, "hot": ONE_HOT, "signs": 2 * ONE_HOT - 1}


def tagger(backend, masked=False):
    if backend == "torch":
        return mlp(backend, (4, 3))
    import keras

    dense = keras.layers.Dense(3, kernel_initializer=keras.initializers.GlorotUniform(0))
    return keras.Sequential([keras.Input((None, 4)), *[keras.layers.Masking()] * masked, dense])


def one_update(make, samples, losses, size, traces=()):
    """Train on the first of the losses. Return the weights, and each loss in training and in evaluation."""
    model, keys = fe.build(make, "sgd"), [op.outputs[0] for op in losses if not isinstance(op, LambdaOp)]
    pipeline = fe.Pipeline(samples, samples, ops=[Batch(size)], seed=0, num_process=0)
    network = fe.Network([ModelOp(model, "x", "p"), *losses, UpdateOp(model, keys[0], merge_grad=len(samples) // size)])
    run = fe.Estimator(pipeline, network, max_steps=1, log_steps=1, monitor_names=keys, traces=traces)
    history = run.fit("run").history
    return state_of(model), {(mode, key): history[mode][key][1] for mode in ("train", "eval") for key in keys}


def assert_same(found, expected):
    for ours, theirs in zip(found[0], expected[0], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6, equal_nan=False)
    assert found[1] == pytest.approx(expected[1], 1e-5)


def ignoring(backend):
    settings = {"from_logits": True, "ignore_label": -100}

    def chances(logits):
        return 1 / (1 + backends.exp(-(backends.permute(logits, (0, 2, 1)) if backend == "torch" else logits)))

    return [
        CrossEntropy(("p", "y"), "ce", class_weights={1: 2.0}, label_smoothing=0.1, sample_weight="w", **settings),
        CrossEntropy(("p", "hot"), "categorical", form="categorical", class_axis=-1, **settings),
        CrossEntropy(("p", "hot"), "binary", form="binary", **settings),
        FocalLoss(("p", "y"), "focal", **settings),
        SuperLoss(CrossEntropy(("p", "y"), "super", **settings), threshold=1.0),
        LambdaOp(chances, "p", "chances"),
        DiceLoss(("chances", "y"), "dice", ignore_label=-100),
    ]


@pytest.mark.slow_on_tensorflow
def test_with_ignored_labels(backend):
    truths = {"y": np.where(REAL, CLASSES, -100), "hot": np.where(REAL[..., None], ONE_HOT, -100)}
    data = NumpyDataset({"x": X, "w": RNG.uniform(0, 2, 8), **truths})
    runs = (one_update(lambda: tagger(backend), data, ignoring(backend), size, [NaNTrace()]) for size in (1, 8))
    assert_same(*runs)


def over_tokens():
    return [
        CrossEntropy(("p", "y"), "ce", from_logits=True),
        CrossEntropy(("p", "hot"), "categorical", from_logits=True, form="categorical", class_axis=-1),
        CrossEntropy(("p", "hot"), "binary", from_logits=True, form="binary"),
        MeanSquaredError(("p", "hot"), "squared"),
        L1_Loss(("p", "hot"), "absolute"),
        Hinge(("p", "signs"), "hinge"),
        SuperLoss(MeanSquaredError(("p", "hot"), "super"), threshold=1.0),
    ]


def test_with_lengths_that_vary_between_batches(backend):
    columns = {"x": X, **TRUTHS}
    samples = [{key: column[n, :length] for key, column in columns.items()} for n, length in enumerate([9, 2, 5, 2])]
    joined = [{key: np.concatenate([sample[key] for sample in samples]) for key in columns}]
    assert_same(*(one_update(lambda: tagger(backend), data, over_tokens(), 1) for data in (samples, joined)))


def test_with_a_keras_mask():
    data = NumpyDataset({"x": X * REAL[..., None], **TRUTHS})
    assert_same(*(one_update(lambda: tagger("tensorflow", True), data, over_tokens(), size) for size in (1, 8)))


def test_a_run_with_nothing_to_score_keeps_its_weights_and_has_no_evaluation_loss():
    data = NumpyDataset({"x": X, "y": np.full_like(CLASSES, -100)})
    loss = CrossEntropy(("p", "y"), "ce", from_logits=True, ignore_label=-100)
    with pytest.warns(fe.errors.FepipeWarning, match="nothing in the eval data was scored"):
        weights, logged = one_update(lambda: tagger("torch"), data, [loss], 4, [NaNTrace()])
    np.testing.assert_equal(
        (weights, logged), (state_of(tagger("torch")), {("train", "ce"): 0, ("eval", "ce"): np.nan})
    )


def test_an_evaluation_with_nothing_to_score_is_never_the_best(backend, tmp_path):
    scored, blank = (NumpyDataset({"x": X, "y": y}) for y in (CLASSES, np.full_like(CLASSES, -100)))
    model = fe.build(lambda: tagger(backend), "sgd")
    loss = CrossEntropy(("p", "y"), "ce", from_logits=True, ignore_label=-100)
    network = fe.Network([ModelOp(model, "x", "p"), loss, UpdateOp(model, "ce")])
    pipeline = fe.Pipeline(scored, fe.schedule.EpochScheduler({1: scored, 2: blank}), batch_size=4)
    saver = fe.traces.BestModelSaver(model, tmp_path, "ce")
    with pytest.warns(fe.errors.FepipeWarning, match="nothing in the eval data was scored"):
        first, second = fe.Estimator(pipeline, network, 2, traces=saver).fit("run").history["eval"]["ce"].values()
    assert (saver.best, np.isnan(second)) == (first, True)


def test_one_dataset_with_nothing_to_score_is_named_and_weighs_nothing(backend):
    scored, blank = (NumpyDataset({"x": X, "y": y}) for y in (CLASSES, np.full_like(CLASSES, -100)))
    loss = CrossEntropy(("p", "y"), "ce", from_logits=True, ignore_label=-100)
    network = fe.Network([ModelOp(fe.build(lambda: tagger(backend), None), "x", "p"), loss])
    pipeline = fe.Pipeline(test_data={"a": scored, "b": blank}, batch_size=4)
    with pytest.warns(fe.errors.FepipeWarning, match=r"'ce\|b' is NaN"):
        logged = fe.Estimator(pipeline, network, 1, monitor_names="ce").test("run").history["test"]
    overall, first, second = (next(iter(logged[key].values())) for key in ("ce", "ce|a", "ce|b"))
    assert overall == first and np.isnan(second)


class Counts(Trace):
    def on_batch_end(self, data):
        self.seen = {key: float(count) for key, count in self.system.phase.result.loss_weights.items()}


@pytest.mark.parametrize(("index", "expected"), [(0, {}), (slice(None), {"ce": 72, "categorical": 72, "error": 216})])
def test_only_a_mean_over_more_than_samples_has_a_count(index, expected):
    data, counts = NumpyDataset({key: value[:, index] for key, value in {"x": X, **TRUTHS}.items()}), Counts()
    one_update(lambda: tagger("torch"), data, [*over_tokens()[:2], L1_Loss(("p", "hot"), "error")], 8, [counts])
    assert counts.seen == expected
