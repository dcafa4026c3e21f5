"""The fixed figures are those of uncertainty-calibration 0.1.4, the library of the method's authors."""

import pickle

import numpy as np
import pytest
from kit import blobs, mlp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from trace_kit import scoring

import fepipe as fe
from fepipe.errors import CheckpointError, DataError, FepipeWarning, ShapeError
from fepipe.ops.numpyop import Calibrate
from fepipe.ops.tensorop import CrossEntropy, ModelOp, UpdateOp
from fepipe.traces import BestModelSaver, CalibrationError, PBMCalibrator, Trace


def drawn(count=600, sharpness=2.5, seed=0):
    """Labels drawn from known probabilities, and a prediction that is too sure of itself by `sharpness`."""
    rng = np.random.RandomState(seed)
    logits = rng.normal(size=(count, 3)) * 1.5
    labels = (softmax(logits, 1).cumsum(1) > rng.rand(count, 1)).argmax(1)
    return {"y": labels, "p": softmax(logits * sharpness, 1)}


DATA = drawn()


def error(data=DATA, batch_size=600, backend=None, **options):
    return scoring([CalibrationError("y", "p", **options)], data, batch_size, backend)["calibration_error"]


def fit(path, data=DATA, **options):
    scoring([PBMCalibrator("y", "p", save_path=path, mode="test", **options)], data, 100)
    return lambda scores: Calibrate("p", "p", path).forward_batch([scores], {})[0]


def test_the_error_equals_the_authors(backend):
    assert error(DATA, 77, backend) == pytest.approx(0.139197267986935, 1e-5)
    assert error(method="top-label") == pytest.approx(0.1882686865050819)


def test_other_forms_of_the_same_data():
    expected = pytest.approx(error())
    assert error({"y": np.eye(3)[DATA["y"]], "p": np.log(DATA["p"])}, from_logits=True) == expected
    marked = {"y": np.append(DATA["y"], [-100] * 9), "p": np.vstack([DATA["p"], DATA["p"][:9]])}
    assert error(marked, ignore_label=-100) == expected
    one = {"y": DATA["y"] == 0, "p": DATA["p"][:, 0]}
    two = {"y": one["y"].astype(int), "p": np.column_stack([1 - one["p"], one["p"]])}
    for method in ("marginal", "top-label"):
        assert error(one, method=method) == pytest.approx(error(two, method=method))
    with pytest.raises(DataError, match="from_logits=True"):
        error(DATA | {"p": np.log(DATA["p"])})
    with pytest.warns(FepipeWarning, match="NaN"):
        assert np.isnan(error(DATA | {"p": DATA["p"] * np.nan}))


def test_the_interval_holds_the_true_error_whatever_the_order():
    def bounds(data, percent):
        logged = scoring([CalibrationError("y", "p", output_name="e", confidence_interval=percent)], data, 200)
        return logged["e_low"], logged["e"], logged["e_high"]

    low, middle, high = bounds(DATA, 95)
    assert low < bounds(DATA, 50)[0] < middle < high < low + 0.08
    assert low < error(drawn(20_000, seed=1), 20_000) < high
    assert bounds({key: values[::-1] for key, values in DATA.items()}, 95) == (low, middle, high)


def test_a_calibrator_equals_the_authors_and_helps_on_new_samples(tmp_path):
    calibrate = fit(tmp_path / "calibrator.pkl")
    assert_allclose(calibrate(np.array([[0.7, 0.2, 0.1]])), [[0.55226591, 0.29131436, 0.28476612]], 1e-4)
    assert error(DATA | {"p": calibrate(DATA["p"])}) == pytest.approx(0.003934664, abs=1e-4)
    new = drawn(3000, seed=2)
    assert error(new | {"p": calibrate(new["p"])}) < error(new) / 3
    assert np.isnan(calibrate(np.full((1, 3), np.nan))).all()
    with pytest.raises(ShapeError, match="for 3 classes"):
        calibrate(np.ones((1, 4)))


def test_logits_pixels_and_one_column(tmp_path):
    expected = fit(tmp_path / "a")(DATA["p"])
    assert_allclose(
        fit(tmp_path / "b", DATA | {"p": np.log(DATA["p"])}, from_logits=True)(np.log(DATA["p"])), expected, 1e-4
    )
    assert_allclose(
        fit(tmp_path / "c", {"y": DATA["y"] == 1, "p": DATA["p"][:, 1]})(DATA["p"][:, 1]), expected[:, 1], 1e-4
    )
    pixels = {"y": DATA["y"].reshape(-1, 3, 2), "p": np.moveaxis(DATA["p"].reshape(-1, 3, 2, 3), -1, 1)}
    found = fit(tmp_path / "d", pixels, class_axis=1)(pixels["p"])
    assert_array_equal(np.moveaxis(found, 1, -1).reshape(-1, 3), expected)


def test_the_file_is_read_anew_kept_from_other_runs_and_never_a_pickle(tmp_path):
    op, sample = Calibrate("p", "p", path := tmp_path / "calibrator"), {"p": np.array([0.9, 0.05, 0.05])}
    with pytest.raises(CheckpointError, match="no calibrator.*PBMCalibrator"):
        op.transform(sample)
    fit(path)
    first = op.transform(sample)["p"]
    with pytest.warns(FepipeWarning, match=r"columns \[2\]"):
        fit(path, DATA | {"y": DATA["y"] % 2})
    assert not np.allclose(op.transform(sample)["p"], first)
    assert len(list((tmp_path / "earlier").iterdir())) == 1
    path.write_bytes(pickle.dumps(np.sqrt))
    with pytest.raises(CheckpointError, match="not a fepipe calibrator"):
        op.transform(sample)


@pytest.mark.slow
def test_the_best_epochs_calibrator_is_saved_applied_and_exported(backend, tmp_path):
    class Score(Trace):
        def on_epoch_end(self, data):
            data["score"] = [2, 1, 3][self.system.epoch_idx - 1]

    class Keep(Trace):
        def on_epoch_end(self, data):
            by_epoch.append(data["p_calibrated"])

    by_epoch, path = [], tmp_path / "calibrator"
    model = fe.build(lambda: mlp(backend), "adam")
    ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
    traces = [
        Keep("p_calibrated", mode="eval"),
        PBMCalibrator("y", "p", save_path=path, save_if_key="since_best_score"),
        Score(outputs="score", mode="eval", direction="min"),
        BestModelSaver(model, tmp_path, "score", load_best_final=True),
        CalibrationError("y", "p_calibrated", mode="test"),
    ]
    pipeline = fe.Pipeline(blobs(), blobs(60), blobs(60), batch_size=20, num_process=0)
    network = fe.Network(ops, Calibrate("p", "p_calibrated", path))
    estimator = fe.Estimator(pipeline, network, 3, traces=traces, log_steps=None)
    estimator.fit("run")
    assert estimator.test().history["test"]["calibration_error"][6] < 0.2
    assert not np.allclose(by_epoch[1], by_epoch[2])
    assert_allclose(network.transform({"x": blobs(60)["x"]}, "infer")["p_calibrated"], by_epoch[1], 1e-5)
    if backend == "torch":
        fe.export(estimator, tmp_path / "model.fepipe")
        path.unlink()
        (batch,) = fe.load(tmp_path / "model.fepipe").predict(blobs(60), batch_size=60)
        assert_allclose(batch["p_calibrated"], by_epoch[1], 1e-5)


@pytest.mark.parametrize("count", [2, 7, 15])
def test_a_few_samples_that_are_sure_and_wrong_are_not_called_calibrated(count):
    sure = np.linspace(0.99, 0.999, count)
    data = {"y": np.zeros(count, int), "p": np.column_stack([1 - sure, sure])}
    assert error(data) == pytest.approx(0.995, abs=0.005)
    assert np.isnan(error({key: values[:1] for key, values in data.items()}))
