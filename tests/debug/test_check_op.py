"""Each test of check_op, with an op that breaks that one alone. tests/ops tries the built-in NumpyOps."""

import os
import pickle
import random
import threading

import numpy as np
import pytest
from kit import mlp, state_of
from tensorop_kit import laid_out

import fepipe as fe
from fepipe import backends
from fepipe.debug import check_op
from fepipe.debug._op_check import _repeating
from fepipe.errors import ConfigError, MissingKeyError
from fepipe.ops import numpyop
from fepipe.ops import tensorop as ops

pytestmark = pytest.mark.slow_on_tensorflow
RNG = np.random.default_rng(0)
MASK = np.zeros((40, 50), np.uint8)
MASK[5:20, 10:30] = 3
SAMPLE = {"x": RNG.integers(0, 256, (40, 50, 3), np.uint8), "mask": MASK, "boxes": [(10, 5, 30, 20, "cat")]}
KEYS = ("x", "mask", "boxes")


def mirror(x, mask, boxes, image=True, masks=True, corners=(2, 0)):
    if np.random.rand() < 0.5:
        return x, mask, boxes
    width = x.shape[1]
    moved = (
        [(width - box[corners[0]], box[1], width - box[corners[1]], *box[3:]) for box in boxes] if corners else boxes
    )
    return x[:, ::-1] if image else x, mask[:, ::-1] if masks else mask, moved


def cut_out(x):
    x[:4, :4] = 0
    return x


def stretch(x):
    return ((x - x.min()) / (x.max() - x.min()) * 255).astype(np.uint8)


def crop_to_mask(mask):
    return np.nonzero(mask)[0].min()


def refusing(x):
    if x.min() == x.max():
        raise ValueError("The image is blank.")
    return stretch(x)


class Counting(numpyop.NumpyOp):
    def __init__(self):
        super().__init__("x", "x")
        self.calls = 0
        self.rng = np.random.default_rng(1)

    def forward(self, data, state):
        self.calls += 1
        return data // self.rng.integers(1, 3) + self.calls % 2


class Locked(numpyop.NumpyOp):
    def __init__(self):
        super().__init__("x", "x")
        self.lock = threading.Lock()


def on_all(function):
    return numpyop.LambdaOp(function, KEYS, KEYS)


def on_x(function):
    return numpyop.LambdaOp(function, "x", "x")


NUMPY_FAULTS = {
    "writes": (numpyop.Sometimes(on_x(cut_out)), "input", "writes into 'x' (48 of 6,000 values)"),
    "own seed": (on_x(lambda x: x // np.random.default_rng().integers(1, 99)), "replay", "differ in 'x'"),
    "counts": (Counting(), "replay", "differ in 'x'"),
    "mask left": (on_all(lambda *x: mirror(*x, masks=False)), "alignment", "in 'mask'"),
    "image left": (on_all(lambda *x: mirror(*x, image=False)), "alignment", "in 'mask'"),
    "boxes left": (on_all(lambda *x: mirror(*x, corners=None)), "alignment", "in 'boxes'"),
    "corners not swapped": (on_all(lambda *x: mirror(*x, corners=(0, 2))), "alignment", "nowhere in 'boxes'"),
    "mask shifted": (numpyop.LambdaOp(lambda m: np.roll(m, 5, 1), "mask", "mask"), "alignment", "in 'mask'"),
    "boxes not scaled": (
        on_all(lambda x, mask, boxes: (x[::2, ::2], mask[::2, ::2], boxes)),
        "alignment",
        "in 'boxes'",
    ),
    "mask not given": (numpyop.HorizontalFlip(image_in="x"), "alignment", "in 'mask'"),
    "mask not resized": (numpyop.Resize(80, 100, image_in="x"), "alignment", "'mask' keeps its size"),
    "boxes not resized": (numpyop.Resize(80, 100, image_in="x", mask_in="mask"), "alignment", "in 'boxes'"),
    "hidden NaN": (on_x(stretch), "finite", "with 'x' all 0, a NaN or an infinity is cast to integers"),
    "NaN": (on_x(lambda x: (x - x.mean()) / x.std()), "finite", "6000 NaN"),
    "crash": (numpyop.LambdaOp(crop_to_mask, "mask", "top"), "finite", "with 'mask' all 0, it raises ValueError"),
}


@pytest.fixture
def no_worker(monkeypatch):
    """Starting one takes a second, and has tests of its own below."""
    monkeypatch.setattr(_repeating, "_from_a_worker", lambda trial: _repeating.digest(trial.runs()))


@pytest.mark.parametrize("name", NUMPY_FAULTS)
def test_a_faulty_numpy_op_fails_that_test_alone(name, no_worker, capsys):
    op, test, evidence = NUMPY_FAULTS[name]
    result = check_op(op, SAMPLE)
    assert not result
    assert list(result.failures) == [test]
    assert evidence in result.failures[test]
    assert f"fails {test}: {result.failures[test]}" in repr(result)
    assert capsys.readouterr().out == f"{result}\n"


@pytest.mark.parametrize(
    "op",
    [
        on_x(refusing),
        on_x(lambda x: (x - x.mean()) / (x.std() + 1e-6)),
        on_x(lambda x: 255 - x.transpose(2, 0, 1)),
        on_all(
            lambda x, mask, boxes: (
                x,
                mask[::2, ::2] > 0,
                np.reshape([box[:4] for box in boxes], (-1, 4)) / (50, 40, 50, 40),
            )
        ),
    ],
)
def test_a_sound_numpy_op_passes(op, no_worker):
    result = check_op(op, SAMPLE)
    assert [outcome.status for outcome in result.tests.values()] == ["passed"] * 5 + ["not applicable"] * 2


@pytest.mark.slow
def test_a_real_worker_tries_a_users_op():
    assert check_op(on_all(mirror), SAMPLE).tests["workers"].detail == "a worker process gives the same values"
    parent = os.getpid()
    for op, evidence in [
        (Locked(), "cannot pickle"),
        (on_x(lambda x: x // (1 + (os.getpid() == parent))), "other values"),
    ]:
        failures = check_op(op, SAMPLE).failures
        assert list(failures) == ["workers"]
        assert evidence in failures["workers"]


def test_nothing_changes_in_a_numpy_op_its_sample_or_the_generators(no_worker):
    seen = []
    counting = Counting()
    op = numpyop.Fuse([counting, on_x(lambda x: seen.append(random.random() + np.random.rand()) or cut_out(x))])

    def everything():
        return pickle.dumps([vars(counting), seen, SAMPLE, random.getstate(), np.random.get_state()])

    before = everything()
    check_op(op, SAMPLE)
    assert everything() == before


BATCH = {
    "x": RNG.normal(size=(5, 4)).astype("float32"),
    "t": RNG.normal(size=(5, 4)).astype("float32"),
    "y": np.array([0, 2, 1, -100, 3]),
}


def of_x(function, inputs="x"):
    return ops.LambdaOp(function, inputs, "out")


def noise_that_cannot_be_replayed(x):
    return x + np.random.default_rng().random()


def test_a_faulty_tensor_op_fails_that_test_alone(backend):
    mean = backends.reduce_mean
    detach = (lambda x: x.detach()) if backend == "torch" else pytest.importorskip("tensorflow").stop_gradient
    faults = [
        (of_x(noise_that_cannot_be_replayed), "replay", "differ in 'out'"),
        (of_x(lambda x: backends.exp(x)), "finite", "with 'x' times 1000"),
        (of_x(lambda x: backends.reduce_sum(x * x, axis=1) ** 0.5), "finite", "the gradient of 'out' by 'x'"),
        (of_x(lambda x: x * detach(x)), "gradient", "finite differences give"),
        (of_x(lambda x: x - mean(x, axis=0)), "independence", "row 0 of 'out' changes"),
        (of_x(lambda x, t: mean((x[:, :1] - t[:, 0]) ** 2), ("x", "t")), "independence", "not a mean or sum"),
    ]
    if backend == "torch":  # TensorFlow's tensors cannot be written to.
        faults.append((of_x(lambda x: x.mul_(2)), "input", "writes into 'x' (20 of 20 values)"))
    for op, test, evidence in faults:
        failures = check_op(op, BATCH, backend=backend).failures
        assert list(failures) == [test]
        assert evidence in failures[test]


def test_a_tensor_op_that_computes_in_numpy_fails_the_gradient_test(backend):
    op = of_x(lambda x: backends.to_tensor(np.tanh(x.numpy()), backend))
    failures = check_op(op, BATCH, backend=backend).failures
    assert list(failures) == ["gradient"]
    assert ("raises RuntimeError" if backend == "torch" else "finite differences give") in failures["gradient"]
    op.stops_gradients = True
    assert check_op(op, BATCH, backend=backend)


def built_in_cases(backend):
    """By name, an op of each kind and a batch for it."""
    model = fe.build(lambda: mlp(backend, (4, 2, 1), norm=True, dropout=0.2), "sgd")
    linear = fe.build(lambda: mlp(backend, (4, 4)), "sgd")
    images, volumes = RNG.random((4, 3, 5, 5), "float32"), RNG.random((3, 1, 2, 3, 3), "float32")
    labels = BATCH | {"y": BATCH["y"] % 4}
    shares = {"x": laid_out(backend, images), "t": laid_out(backend, (images[::-1] * 0.8 + 0.1))}
    pair = ("x", "t"), "out"
    double, square = ops.LambdaOp(lambda x: 2 * x, "x", "x"), ops.LambdaOp(lambda x: x * x, "x", "x")

    def after_a_loss(op):
        loss = ops.MeanSquaredError(("p", "t"), "mse", "train")
        return ops.Fuse([ops.Watch("x", "train"), ops.ModelOp(linear, "x", "p", "train"), loss, op])

    return [model, linear], {
        "Argmax": (ops.Argmax("x", "out"), BATCH),
        "Average": (ops.Average(*pair), BATCH),
        "CrossEntropy": (ops.CrossEntropy(("x", "y"), "out", from_logits=True, ignore_label=-100), BATCH),
        "CutMixBatch": (ops.CutMixBatch(("x", "t"), ("x", "t")), shares),
        "Delete": (ops.Delete("x"), BATCH),
        "DiceLoss": (ops.DiceLoss(*pair), shares),
        "FGSM": (after_a_loss(ops.FGSM("x", "mse", "out", mode="train")), BATCH),
        "FocalLoss": (ops.FocalLoss(*pair), shares),
        "Fuse": (ops.Fuse([double, square]), BATCH),
        "Gather": (ops.Gather("x", "out", "y"), labels),
        "GradientOp": (after_a_loss(ops.GradientOp("mse", "out", "x", mode="train")), BATCH),
        "Hinge": (ops.Hinge(*pair), BATCH | {"t": np.where(BATCH["t"] > 0, 1, -1)}),
        "L1_Loss": (ops.L1_Loss(*pair, loss_type="Huber"), BATCH),
        "L2Regularizaton": (ops.L2Regularization("x", "out", linear), {"x": BATCH["x"][:, 0]}),
        "LambdaOp": (double, BATCH),
        "MeanSquaredError": (ops.MeanSquaredError(*pair), BATCH),
        "MixUpBatch": (ops.MixUpBatch(("x", "t"), ("x", "t")), BATCH),
        "ModelOp": (ops.ModelOp(model, "x", "out"), BATCH),
        "Normalize": (ops.Normalize("x", "out", max_pixel_value=1), shares),
        "OneOf": (ops.OneOf(double, square), BATCH),
        "Permute": (ops.Permute("x", "out"), shares),
        "Repeat": (ops.Repeat(double, 2), BATCH),
        "Reshape": (ops.Reshape("x", "out", (-1, 2, 2)), BATCH),
        "Resize3D": (ops.Resize3D("x", "out", (3, 2, 4), "bilinear"), {"x": laid_out(backend, volumes)}),
        "Sometimes": (ops.Sometimes(square), BATCH),
        "SuperLoss": (ops.SuperLoss(ops.MeanSquaredError(*pair), threshold=1.0), BATCH),
        "UnHadamard": (ops.UnHadamard("x", "out", 3), BATCH),
        "UpdateOp": (after_a_loss(ops.UpdateOp(linear, "mse")), BATCH),
        "Watch": (ops.Watch("x"), BATCH),
    }


@pytest.mark.slow
def test_every_built_in_tensor_op_passes_and_nothing_changes(backend):
    models, cases = built_in_cases(backend)
    assert {getattr(ops, name).__name__ for name in ops.__all__} - {"TensorOp", "LossOp"} == cases.keys()
    running = ops.SuperLoss(ops.MeanSquaredError(("x", "t"), "out"))
    cases["running"] = running, BATCH
    draw = ops.MixUpBatch(("x", "t"), ("x", "t"))

    def everything():
        drawn = draw.transform({key: backends.to_tensor(BATCH[key], backend) for key in "xt"})["x"]
        return [*map(state_of, models), running.state_dict(), backends.to_number(drawn)]

    before = everything()
    results = {name: check_op(op, batch, backend=backend) for name, (op, batch) in cases.items()}
    np.testing.assert_equal(everything(), before)
    assert {name: result.failures for name, result in results.items() if not result} == {}
    untested = {
        test: {name for name, result in results.items() if result.tests[test].status != "passed"}
        for test in ("gradient", "independence")
    }
    assert untested["gradient"] == {"Argmax", "Delete", "FGSM", "UpdateOp", "running"}
    assert untested["independence"] == {"CutMixBatch", "Delete", "FGSM", "MixUpBatch", "running"}
    assert "MixUpBatch mixes them on purpose" in str(results["MixUpBatch"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: check_op(np.flip, SAMPLE), ConfigError, "Wrap a function in LambdaOp"),
        (lambda: check_op(Locked(), MASK), ConfigError, "dict of keys"),
        (lambda: check_op(Locked(), {"X": MASK}), MissingKeyError, "Did you mean 'X'"),
        (lambda: check_op(Locked(), SAMPLE, masks="boxes"), ConfigError, "which 'boxes' is not"),
        (lambda: check_op(Locked(), SAMPLE, box_format="voc"), ConfigError, "box_format"),
        (lambda: check_op(ops.FGSM("x", "t", "out"), BATCH), ConfigError, "cannot run alone"),
        (lambda: check_op(of_x(lambda x: x.relu()), BATCH), AttributeError, "It ran on NumPy arrays"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_box_that_is_flipped_in_another_format_is_noticed():
    from fepipe.ops.numpyop import NumpyOp

    class Flip(NumpyOp):
        def forward(self, data, state):
            image, boxes = data[0], data[1].copy()
            boxes[:, 0] = 64 - boxes[:, 0] - boxes[:, 2]
            return [image[:, ::-1], boxes]

    image = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    sample = {"x": image, "boxes": np.array([[8, 5, 30, 20]], "float32")}
    flip = Flip(("x", "boxes"), ("x", "boxes"))
    assert "over twice the patch" in " ".join(str(check_op(flip, sample, box_format="pascal_voc")).split())
