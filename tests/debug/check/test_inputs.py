"""Faults of the optimizer and of the inputs, each beside a healthy run that looks like it."""

import warnings

import numpy as np
import pytest
import torch
from check_corpus._cases import _seeded_parts, build, classify, cross_entropy, regress, run
from check_corpus._data import changed, curve, digits, discs, split, two_classes
from torch import nn
from torch.nn import functional as F

import fepipe as fe
from fepipe.debug import check
from fepipe.errors import FepipeWarning
from fepipe.ops import numpyop
from fepipe.ops.tensorop import ModelOp, UpdateOp

pytestmark = pytest.mark.slow
CASES = {}


def case(code, name=None, both=False):
    """`code` must come first, and None means no finding. A check costs several times as much on TensorFlow."""

    def register(define):
        for backend in ("torch", "tensorflow")[: 1 + both]:
            CASES[f"{name or define.__name__}-{backend}"] = backend, code, define
        return define

    return register


def findings(*arguments, **settings):
    result = check(*arguments, **settings)
    assert not [reason for reason in result.skipped.values() if "it raised" in reason]
    return result.findings


def codes(*arguments, **settings):
    return [finding.code for finding in findings(*arguments, **settings)]


def on_digits(optimizer, **settings):
    def define(fw):
        model = fw.stack((64,), 32, "relu", 32, "relu", 10)
        return classify(fw, model, digits(), optimizer=optimizer(fw), **settings)

    return define


def of_torch(name, *arguments, **settings):
    return lambda fw: lambda weights: getattr(torch.optim, name)(weights, *arguments, **settings)


case("rate-too-low", "slow Adam in a short run")(on_digits(lambda fw: fw.adam(1e-5)))
case(None, "slow Adam in a long run")(on_digits(lambda fw: fw.adam(1e-5), epochs=400))
case("rate-too-low", "slow SGD in a short run")(on_digits(lambda fw: fw.sgd(1e-3)))
case(None, "slow SGD in a long run")(on_digits(lambda fw: fw.sgd(1e-2), epochs=100))
case(None, "slow SGD in a run that is only tried out")(on_digits(lambda fw: fw.sgd(1e-3), epochs=1))
case("rate-too-low", "huge epsilon")(on_digits(lambda fw: fw.adam(1e-3, epsilon=1.0)))
case("rate-too-low", "maximize")(on_digits(of_torch("Adam", maximize=True)))
case("rate-too-high", "momentum of one", both=True)(on_digits(lambda fw: fw.sgd(0.01, 1.0)))
case("penalty-dominates", "decay that wins")(on_digits(of_torch("SGD", 0.1, weight_decay=0.5)))
case("rate-too-high", "units that die")(on_digits(lambda fw: fw.adam(0.2)))
case(None, "an ordinary low rate")(on_digits(lambda fw: fw.adam(1e-4), epochs=10))
case(None, "a brisk rate")(on_digits(lambda fw: fw.adam(0.03)))


@case("rate-too-low")
def clipped_to_nothing(fw):
    model = build(fw, fw.stack((64,), 32, "relu", 10), fw.sgd(0.1))
    return run(digits(), [ModelOp(model, "x", "y_pred"), cross_entropy(), UpdateOp(model, "loss", clip_norm=1e-5)])


def on_table(change):
    return lambda fw: regress(fw, fw.stack((8,), 32, "relu", 1), tuple(map(change, curve())))


def with_feature(make):
    return on_table(lambda part: part | {"x": np.float32(np.c_[part["x"][:, :7], make(part["x"], part["y"][:, 0])])})


def with_marker(key, every):
    def change(part):
        part[key][3::every, 0] = -9999
        return part

    return on_table(change)


case("inputs-unscaled", "one feature is a year")(with_feature(lambda x, y: 2000 + 10 * x[:, 7]))
case("inputs-unscaled", "offset")(on_table(lambda part: part | {"x": part["x"] + 15}))
case("target-leak", "a copy of the target")(with_feature(lambda x, y: y))
case("target-leak", "a function of the target")(with_feature(lambda x, y: np.tanh(-y / 3)))
case(None, "a strong feature")(with_feature(lambda x, y: y + 0.2 * x[:, 7]))
case(None, "a target that one feature decides")(on_table(lambda part: part | {"y": 2 * part["x"][:, :1] + 1}))
case("extreme-values", "a marker among the targets")(with_marker("y", 1000))
case("extreme-values", "many markers in a feature")(with_marker("x", 15))


@case(None, both=True)
def one_hot_count_and_heavy_tailed_columns(fw):
    rng = np.random.default_rng(0)
    kinds, counts, tails = rng.integers(5, size=1000), rng.poisson(6, 1000), rng.lognormal(0, 1.2, 1000)
    x = np.c_[np.eye(5)[kinds], counts, tails, rng.pareto(2, 1000), (rng.random(1000) < 0.01) * 8]
    y = 0.3 * kinds + 0.2 * counts + np.log(tails) + 0.3 * rng.standard_t(3, 1000)
    return regress(fw, fw.stack((9,), 32, "relu", 1), split(x=np.float32(x), y=np.float32(y[:, None])))


@case("target-leak")
def the_class_is_a_feature(fw):
    data = [part | {"x": np.float32(np.c_[part["x"], part["y"]])} for part in two_classes()]
    return classify(fw, fw.stack((9,), 16, "relu", 2), data)


def windows(ahead):
    def define(fw):
        series = np.sin(np.arange(900) / 9) + np.sin(np.arange(900) / 31)
        x = np.lib.stride_tricks.sliding_window_view(np.float32(series), 13)
        return regress(fw, fw.stack((12,), 16, "relu", 1), split(x=x[:, :12], y=x[:, 11 + ahead, None]))

    return define


case(None, "the next value of a smooth series")(windows(1))
case("target-leak", "a window that holds its target")(windows(0))


def pictures(count=320, size=16):
    """Colour images of one bright square on noise, with its corners, and the half that it lies in."""
    rng = np.random.default_rng(0)
    x, corners = rng.integers(0, 60, (count, size, size, 3), dtype="uint8"), rng.integers(0, size - 5, (count, 2))
    for image, (left, top) in zip(x, corners, strict=True):
        image[top : top + 6, left : left + 6] = rng.integers(150, 256, 3)
    return x, np.float32(np.c_[corners, corners + 6]), np.int64(corners[:, 1] > (size - 6) / 2)


def on_pictures(change):
    def define(fw):
        x, _, y = pictures()
        model = fw.stack((16, 16, 3), (4, 3), "relu", "pool", "flatten", 2)
        x = change(np.float32(x / 255), fw)
        return classify(fw, model, split(x=np.ascontiguousarray(np.moveaxis(x, -1, fw.CHANNELS)), y=y))

    return define


NOISE = np.random.default_rng(1).normal(0, 0.02, (320, 16, 16, 3)).astype("float32")


def scrambled(x, fw):
    if fw.CHANNELS == 1:
        return np.moveaxis(x.reshape(-1, 3, 16, 16), 1, -1)
    return np.moveaxis(x, -1, 1).reshape(x.shape)


case("wrong-layout", "reshape for transpose", both=True)(on_pictures(scrambled))
case(None, "transposed", both=True)(on_pictures(lambda x, fw: x))
case(None, "noise on a colour")(on_pictures(lambda x, fw: NOISE + x[:, 3:4, 8:9]))
case(None, "grey in three channels")(on_pictures(lambda x, fw: x[..., :1].repeat(3, -1)))
case("inputs-unscaled", "divided twice")(on_pictures(lambda x, fw: x / 255))
case("inputs-unscaled", "divided, then normalised as bytes")(
    on_pictures(lambda x, fw: (x - np.float32([124, 116, 104])) / 58)
)


@pytest.mark.parametrize("name", CASES)
def test_the_cause_comes_first_and_its_twin_gets_no_finding(name):
    backend, code, define = CASES[name]
    found = findings(define(_seeded_parts(backend)))
    assert next((finding.code for finding in found), None) == code, found


def test_extreme_samples_are_named_by_index_or_else_by_their_place_in_a_batch():
    fw = _seeded_parts("torch")
    (finding,) = findings(with_marker("y", 400)(fw))
    assert "-9999 in sample 3" in finding.evidence
    assert "-9999 in sample 403" in finding.evidence
    train, _ = curve()
    train["y"][70] = -9999
    batches = list(zip(*(torch.tensor(train[key]).split(32) for key in "xy"), strict=True))
    model = fw.stack((8,), 32, "relu", 1)
    (finding,) = findings(model, F.mse_loss, torch.optim.Adam(model.parameters()), batches)
    assert "row 6 of batch 3" in finding.evidence

    def masked(prediction, truth):
        return ((prediction - truth) ** 2 * (truth != -9999)).mean()

    assert "extreme-values" not in codes(model, masked, torch.optim.Adam(model.parameters()), batches)


def test_trial_steps_keep_the_clipping_of_a_loop():
    model, (train, _) = _seeded_parts("torch").stack((8,), 32, "relu", 1), curve()
    arguments = model, F.mse_loss, torch.optim.SGD(model.parameters(), 1.0), (train["x"], train["y"])
    assert codes(*arguments) == ["rate-too-high"]
    assert codes(*arguments, clip_norm=0.1) == []


@pytest.mark.parametrize(
    ("scale", "expected"), [(1, []), (0.22, ["wrong-normalization"]), (58, ["wrong-normalization"])]
)
def test_a_pretrained_batch_norm_tells_what_it_was_trained_on(backend, scale, expected):
    fw = _seeded_parts(backend)
    x, _, y = pictures()
    x = np.ascontiguousarray(np.moveaxis(np.float32(x), -1, fw.CHANNELS))
    standard = (x - x.mean()) / x.std()
    model = fw.stack((16, 16, 3), (8, 3), "norm", "relu", "pool", "flatten", 2)
    gains = np.linspace(0.5, 1.5, 8, dtype="float32")
    if backend == "torch":
        for _ in range(80):
            model(torch.tensor(standard[:64]))
        model[1].weight.data = torch.tensor(gains)
    else:
        convolution, norm = (layer for layer in model.layers[:3] if layer.weights)
        seen = np.asarray(convolution(standard[:64])).reshape(-1, 8)
        norm.set_weights([gains, 0 * gains, seen.mean(0), seen.var(0)])
    given = {1: standard, 0.22: x / 255, 58: x}[scale]
    assert codes(classify(fw, model, split(x=given, y=y))) == expected


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(64, 4))

    def forward(self, image, boxes):
        return {"loss": F.l1_loss(self.net(image), boxes[:, 0] / 16)}


class DetectorOfLists(Detector):
    def forward(self, images, targets):
        return super().forward(torch.stack(images), torch.stack([each["boxes"] for each in targets]))


BOXES = {"bbox_in": "boxes", "bbox_params": "pascal_voc"}


@pytest.mark.parametrize(
    ("op", "levels"),
    [
        (lambda: numpyop.Sometimes(numpyop.HorizontalFlip(image_in="image", mode="train", **BOXES)), []),
        (lambda: numpyop.Sometimes(numpyop.HorizontalFlip(image_in="image", mode="train")), ["error"]),
        (lambda: numpyop.Resize(24, 24, image_in="image"), ["warning"]),
    ],
)
def test_an_op_that_leaves_the_boxes_behind(op, levels):
    torch.manual_seed(0)
    x, boxes, _ = pictures()
    model = fe.build(Detector, "adam")
    network = [ModelOp(model, ("image", "boxes"), {"loss": "loss"}), UpdateOp(model, "loss")]
    ops = [op(), numpyop.ToFloat("image", "image"), numpyop.ChannelTranspose("image", "image")]
    found = findings(run(split(image=x, boxes=boxes[:, None]), network, ops))
    assert [(each.code, each.key, each.level) for each in found] == [("labels-misaligned", "boxes", x) for x in levels]


@pytest.mark.parametrize("flipped", [False, True])
def test_ready_batches_show_boxes_and_masks_that_a_flip_left_behind(flipped):
    def spoiled(images):
        images = torch.tensor(np.moveaxis(np.float32(images), -1, 1))
        images[::2] = images[::2].flip(-1) if flipped else images[::2]
        return images.split(32)

    def keys(model, loss, batches):
        found = findings(model, loss, torch.optim.Adam(model.parameters()), list(batches))
        return [each.key for each in found if each.code == "labels-misaligned"]

    torch.manual_seed(0)
    x, boxes, _ = pictures()
    pairs = zip(spoiled(x / 255), torch.tensor(boxes[:, None]).split(32), strict=True)
    assert keys(Detector(), None, ({"image": a, "boxes": b} for a, b in pairs)) == ["x_boxes"] * flipped
    pairs = zip(spoiled(x / 255), torch.tensor(boxes[:, None]).split(32), strict=True)
    lists = ({"images": list(a), "targets": [{"boxes": each} for each in b]} for a, b in pairs)
    assert keys(DetectorOfLists(), None, lists) == ["x_targets"] * flipped
    train, _ = discs()
    pairs = zip(spoiled(train["x"]), torch.tensor(np.moveaxis(train["y"], -1, 1)).split(32), strict=True)
    assert keys(nn.Conv2d(1, 1, 3, padding=1), F.binary_cross_entropy_with_logits, pairs) == ["y"] * flipped


def test_what_an_op_warns_of_is_not_hidden():
    def define(*ops):
        fw = _seeded_parts("torch")
        return classify(fw, fw.stack((64,), "norm", 10), changed(digits(), "x", np.float32), ops=ops)

    (finding,) = findings(define(numpyop.Normalize("x", "x", mean=0.0, std=0.01, max_pixel_value=255)))
    assert (finding.code, finding.level, "Normalize" in finding.evidence) == ("inputs-unscaled", "warning", True)
    # With no max_pixel_value the op raises, and a step that cannot run is an error whatever its code.
    (finding,) = findings(define(numpyop.Normalize("x", "x", mean=0.0, std=0.01)))
    assert (finding.code, finding.level) == ("inputs-unscaled", "error")

    def complain(x):
        warnings.warn("This is odd.", FepipeWarning, stacklevel=1)
        return x

    with pytest.warns(FepipeWarning, match="This is odd") as caught:
        assert findings(define(numpyop.LambdaOp(complain, "x", "x"))) == []
    assert len(caught) == 1
