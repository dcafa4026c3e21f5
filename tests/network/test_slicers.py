"""Slicers, against loops that are written out in NumPy."""

import itertools

import numpy as np
import pytest
from kit import blobs, mlp
from network_kit import Batches, Keep, assert_close, everything, fit, sgd, train_by_hand, values_of

import fepipe as fe
from fepipe.backends import to_number, to_tensor
from fepipe.datasets import NumpyDataset
from fepipe.errors import CheckpointError, ConfigError, DataError, MissingKeyError, NonFiniteError, ShapeError
from fepipe.ops import numpyop
from fepipe.ops.tensorop import CrossEntropy, LambdaOp, ModelOp, UpdateOp
from fepipe.schedule import EpochScheduler
from fepipe.slicers import AxisSlicer, FlipSlicer, MeanUnslicer, Slicer, SlidingSlicer
from fepipe.traces import Accuracy, NaNTrace, ReportTrace, RestoreWizard, SpikeTrace

RNG = np.random.default_rng(0)
IMAGES = RNG.random((2, 7, 9, 4), np.float32)
LABELS = RNG.integers(3, size=(2, 7, 9))


def by_place(x):
    """It depends on where in its window a pixel is, and changes the number of channels."""
    return x[..., :2] * (1 + x[:, :1, :1, 2:])


def through(slicers, batch, function=by_place, backend="np"):
    network = fe.Network([LambdaOp(function, "x", "out")], slicers=slicers)
    return to_number(network.transform(to_tensor(batch, backend), "eval")["out"])


def windows_by_hand(image, size, stride, pad_mode, blend, function=by_place):
    def starts(length, size, stride):
        found = [0]
        while found[-1] + size < length and found[-1] + stride < length:
            found.append(found[-1] + stride)
        if found[-1] + size > length and pad_mode in ("drop", "nopad"):
            found[-1:] = [length - size] * (pad_mode == "nopad")
        return found

    height, width = image.shape[1:3]
    padding = [(0, 0), (0, size[0]), (0, size[1]), (0, 0)]
    padded = {"constant": np.pad(image, padding, constant_values=-1), "mirror": np.pad(image, padding, "reflect")}
    votes = {pixel: [] for pixel in np.ndindex(height, width)}
    for top, left in itertools.product(starts(height, size[0], stride[0]), starts(width, size[1], stride[1])):
        out = function(padded.get(pad_mode, image)[:, top : top + size[0], left : left + size[1]])
        for place in np.ndindex(out.shape[1:3]):
            distance = sum(((at - (side - 1) / 2) / (side / 8)) ** 2 for at, side in zip(place, size, strict=True))
            vote = out[:, place[0], place[1]], np.exp(-distance / 2) if blend == "gaussian" else 1
            votes.get((top + place[0], left + place[1]), []).append(vote)
    result = np.full((len(image), height, width, 2), -1.0)
    for (row, column), found in votes.items():
        if found:
            total = sum(value * weight for value, weight in found)
            result[:, row, column] = total if blend == "sum" else total / sum(weight for _, weight in found)
    return result


@pytest.mark.parametrize("pad_mode", ["nopad", "partial", "constant", "mirror", "drop"])
def test_windows_are_blended_as_by_hand(backend, pad_mode):
    rng = np.random.default_rng(1)
    for blend in ("avg", "sum", "gaussian") * 4:
        size, stride = rng.integers(2, 7, 2).tolist(), rng.integers(2, 6, 2).tolist()
        slicer = SlidingSlicer((-1, *size, -1), (0, *stride, 0), pad_mode, -1, "x", "out", blend)
        expected = windows_by_hand(IMAGES, size, stride, pad_mode, blend)
        np.testing.assert_allclose(through(slicer, {"x": IMAGES}, backend=backend), expected, atol=1e-5)


def test_by_default_every_pixel_is_covered_and_an_op_may_write_in_place():
    def doubled(x):
        x *= 2
        return x

    for strides in ((), 2):
        slicer = SlidingSlicer((-1, 4, -1), strides, slice="x", unslice="out")
        x = IMAGES[:1, :, 0]
        np.testing.assert_allclose(through(slicer, {"x": x}, doubled, "torch"), 2 * x, rtol=1e-6)


def test_flips_are_undone_and_averaged_also_around_windows(backend):
    def flipped(function):
        views = [(), (1,), (2,), (1, 2)]
        return np.mean([np.flip(function(np.flip(IMAGES, view)), view) for view in views], 0)

    flips = FlipSlicer((1, 2), "x", "out")
    assert_close([through(flips, {"x": IMAGES}, backend=backend)], [flipped(by_place)])
    windows = SlidingSlicer((-1, 4, 4, -1), 3, slice="x", unslice="out", unslice_mode="gaussian")
    expected = flipped(lambda x: windows_by_hand(x, (4, 4), (3, 3), "nopad", "gaussian"))
    assert_close([through([flips, windows], {"x": IMAGES}, backend=backend)], [expected])
    scores = through([FlipSlicer(2, "x"), MeanUnslicer("out")], {"x": IMAGES}, lambda x: x[:, 0, 0], backend)
    assert_close([scores], [(IMAGES[:, 0, 0] + IMAGES[:, 0, -1]) / 2])


def classifier(backend, slicers, pops=None):
    model = fe.build(lambda: mlp(backend), sgd(backend))
    loss = CrossEntropy(("scores", "y"), "ce", mode="!infer", from_logits=True)
    ops = [ModelOp(model, "x", "scores"), loss, UpdateOp(model, "ce")]
    return model, fe.Network(ops, pops, slicers)


@pytest.mark.slow_on_tensorflow
@pytest.mark.parametrize(
    "slicer",
    [
        AxisSlicer(1, ["x", "y"], "scores"),
        SlidingSlicer((-1, 1, -1), slice=["x", "y"], unslice="scores", squeeze_window=True),
    ],
    ids=["axis", "window"],
)
def test_each_slice_trains_and_the_run_sees_whole_batches(backend, slicer):
    batch = {"x": IMAGES[:, 0], "y": LABELS[:, 0]}
    model, network = classifier(backend, slicer, numpyop.LambdaOp(lambda s: s.argmax(-1), "scores", "class"))
    before = everything(backend, model)
    assert tuple(network.transform(batch, "train")["scores"].shape) == (2, 9, 3)
    np.testing.assert_equal(everything(backend, model), before)
    kept = fit(network, [batch], evaluation=[batch])
    twin = mlp(backend)
    train_by_hand(backend, twin, [{"x": batch["x"][:, n], "y": batch["y"][:, n]} for n in range(9)])
    assert_close(values_of(model), values_of(twin))
    scores = to_number(twin(to_tensor(batch["x"].reshape(-1, 4), backend))).reshape(2, 9, 3)
    losses = np.log(np.exp(scores).sum(-1)) - np.take_along_axis(scores, batch["y"][..., None], -1)[..., 0]
    assert_close([*kept("scores", "eval"), *kept("ce", "eval")], [scores, losses.mean()])
    np.testing.assert_array_equal(kept("class", "eval")[0], scores.argmax(-1))
    estimator = fe.Estimator(fe.Pipeline(NumpyDataset(batch), batch_size=2), network, 1)
    [predicted] = estimator.predict(NumpyDataset({"x": batch["x"]}), outputs="scores")
    assert_close([predicted["scores"]], [scores])


@pytest.mark.parametrize("ignored", [None, 2])
def test_the_loss_of_unequal_slices_is_that_of_the_whole(backend, ignored):
    batch = to_tensor({"x": IMAGES.reshape(-1, 4), "y": LABELS.ravel()}, backend)
    ops = [CrossEntropy(("x", "y"), "ce", from_logits=True, ignore_label=ignored)]
    windows = SlidingSlicer((50, -1), pad_mode="partial", slice=["x", "y"])
    whole = fe.Network(ops).transform(batch, "eval")["ce"]
    for slicers in (windows, [windows, MeanUnslicer("ce")]):
        assert float(fe.Network(ops, slicers=slicers).transform(batch, "eval")["ce"]) == pytest.approx(float(whole))


def test_a_slicer_of_ones_own_can_be_scheduled():
    class Twice(Slicer):
        def _slice_batch(self, batch):
            return [batch, batch * 3]

        def _unslice_batch(self, slices, key):
            return slices[1] - slices[0]

    network = fe.Network([LambdaOp(lambda x: x + 1, "x", "x")], slicers=EpochScheduler({2: Twice("x")}))
    kept = fit(network, [{"x": np.array([5.0])}], epochs=2)
    assert [values.item() for values in kept("x")] == [6, 10]


def estimator_of(slicers, traces, x=IMAGES[:, 0]):
    model, network = classifier("torch", slicers)
    data = Batches([{"x": x, "y": LABELS[:, 0]}])
    return model, fe.Estimator(fe.Pipeline(data, data, num_process=0), network, 1, traces=traces, log_steps=None)


@pytest.mark.parametrize("warmup", [True, False])
def test_an_output_that_is_read_must_be_joined(warmup):
    _, estimator = estimator_of(AxisSlicer(1, ["x", "y"]), [Accuracy("y", "scores")])
    with pytest.raises(ConfigError, match="Each slice has its own 'scores'"):
        estimator.fit(warmup=warmup)


@pytest.mark.slow
def test_the_tools_work_with_slicers_or_say_why_not(tmp_path):
    slicer = AxisSlicer(1, ["x", "y"], "scores")
    x = IMAGES[:, 0].copy()
    x[1, 4, 0] = np.nan
    model, estimator = estimator_of(slicer, [NaNTrace()], x)
    with pytest.raises(NonFiniteError, match="(?s)'x'.*1 of 2 in the batch: position 1"):
        estimator.fit()
    twin = mlp("torch")
    train_by_hand("torch", twin, [{"x": x[:, n], "y": LABELS[:, 0, n]} for n in range(4)])
    assert_close(values_of(model), values_of(twin))
    _, estimator = estimator_of(slicer, [page := ReportTrace(tmp_path / "run.html"), Keep()])
    estimator.fit()
    assert not page.report.failures
    assert "has slicers" in str(fe.debug.check(estimator))
    with pytest.raises(ConfigError, match="cannot hold slicers"):
        fe.export(estimator, tmp_path / "model")
    with pytest.raises(ConfigError, match="each slice makes one"):
        fe.debug.diff(estimator, estimator)
    with pytest.raises(ConfigError, match="each slice makes one"):
        estimator_of(slicer, [SpikeTrace()])[1].fit()


def window(*size, **options):
    return SlidingSlicer(size, **{"slice": "x", "unslice": "out", **options})


@pytest.mark.parametrize(
    ("slicers", "function", "error", "message"),
    [
        (lambda: window(-1, 8, 8, -1), by_place, ShapeError, "window of 8 on axis 1, where the data has 7"),
        (lambda: window(4, 4), by_place, ShapeError, "window_size .* does not fit"),
        (lambda: window(-1, 4, 4, -1), lambda x: x[:, ::2], ShapeError, r"size \[2, 4\]"),
        (lambda: window(-1, 4, 4, -1), lambda x: x.argmax(-1), DataError, "mean of class numbers"),
        (lambda: window(-1, 0), None, ConfigError, "window_size needs"),
        (lambda: window(-1, 2, -1, -1, strides=0), by_place, ShapeError, "stride of 0 on axis 1"),
        (lambda: window(-1, 2, slice=None), None, ConfigError, "unslice_shape"),
        (lambda: window(-1, 2, -1, -1, slice=["x", "z"]), by_place, ShapeError, "differ on the cut axes"),
        (lambda: AxisSlicer(4, "x"), by_place, ShapeError, r"needs the axes \[4\]"),
        (lambda: AxisSlicer(1, ["x", "zz"]), by_place, MissingKeyError, "'zz'.*Did you mean 'z'"),
        (lambda: [AxisSlicer(1, "x"), AxisSlicer(1, "z")], by_place, ShapeError, "equally many"),
        (lambda: [AxisSlicer(1, "x", "out"), MeanUnslicer("out")], by_place, ConfigError, "both join"),
        (lambda: MeanUnslicer("out"), by_place, ConfigError, "nothing to join"),
        (lambda: FlipSlicer(-1, "x", "out"), lambda x: x[:, 0, 0], ShapeError, "MeanUnslicer"),
        (lambda: FlipSlicer(0, "x"), None, ConfigError, "other than the batch's"),
        (lambda: Slicer("x"), None, ConfigError, "needs the method _slice_batch"),
        (lambda: LambdaOp(abs, "x", "x"), abs, ConfigError, "takes Slicers"),
    ],
)
def test_mistakes_are_explained(slicers, function, error, message):
    with pytest.raises(error, match=message):
        through(slicers(), {"x": IMAGES, "z": IMAGES[:, :5]}, function)


def test_under_fastestimators_name_the_last_window_is_dropped():
    fe.compat.install()
    from fastestimator import slicer

    slicers, batch = [slicer.SlidingSlicer((2,), 2, slice="x", pad_val=-1)], {"x": np.arange(5), "y": 1}
    pieces = slicer.forward_slicers(slicers, batch)
    assert [(piece["x"].tolist(), piece["y"]) for piece in pieces] == [([0, 1], 1), ([2, 3], 1)]
    assert slicer.reverse_slicers(slicers, pieces, batch)["x"].tolist() == [0, 1, 2, 3, -1]


def test_a_resumed_run_notices_other_slicers(tmp_path):
    def run(slicer):
        estimator_of(slicer, [RestoreWizard(tmp_path)])[1].fit()

    run(AxisSlicer(1, ["x", "y"]))
    with pytest.raises(CheckpointError, match="slicers went from AxisSlicer"):
        run(SlidingSlicer((-1, 1, -1), slice=["x", "y"], squeeze_window=True))


def test_a_classifier_with_test_time_flips_trains_as_one_without(backend):
    def trained(*slicers):
        model = fe.build(lambda: mlp(backend), sgd(backend))
        ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
        pipeline = fe.Pipeline(blobs(8), blobs(4), batch_size=4, num_process=0, seed=0)
        return fe.Estimator(pipeline, fe.Network(ops, slicers=slicers), 1, log_steps=1).fit("run").history

    plain, flipped = trained(), trained(FlipSlicer(1, "x"), MeanUnslicer("p"))
    assert flipped["train"]["ce"] == plain["train"]["ce"]
    assert flipped["eval"]["ce"] != plain["eval"]["ce"]


def test_slicers_that_could_never_join_their_key_are_refused():
    ops = [LambdaOp(by_place, "x", "out")]
    with pytest.raises(ConfigError, match="joins 'outs', which no op writes. Did you mean 'out'"):
        fe.Network(ops, slicers=AxisSlicer(1, "x", "outs"))
    with pytest.raises(ConfigError, match="nothing to join"):
        fe.Network(ops, slicers=MeanUnslicer("out"))
