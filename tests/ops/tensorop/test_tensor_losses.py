"""The losses: reference figures, the frameworks' own losses, and bad input."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy import optimize, special
from tensorop_kit import KINDS, alone, estimator, laid_out, linear, stepped, tensor

from fepipe import backends as k
from fepipe.errors import ConfigError, LabelError, ShapeError
from fepipe.ops import tensorop
from fepipe.ops.tensorop import (
    CrossEntropy,
    DiceLoss,
    FocalLoss,
    GradientOp,
    Hinge,
    L1_Loss,
    L2Regularizaton,
    MeanSquaredError,
    ModelOp,
    SuperLoss,
    Watch,
)

GOLDEN = json.loads((Path(__file__).parents[2] / "golden" / "tensorops.json").read_text())
KEYS = (("p", "y"), "l")
RNG = np.random.default_rng(0)
SCORES = (2 * RNG.normal(size=(6, 4))).astype("float32")
TARGETS = RNG.normal(size=(6, 4)).astype("float32")
BITS = (TARGETS > 0).astype("float32")
LABELS = np.array([0, 3, 1, 2, 2, 0])
every_kind = pytest.mark.parametrize("kind", KINDS)


def golden(kind, case, suffix=""):
    kwargs = {
        name: {int(key): weight for key, weight in value.items()} if isinstance(value, dict) else value
        for name, value in case["kwargs"].items()
    }
    keys = (f"p{suffix}", f"y{suffix}")
    op = getattr(tensorop, case["id"].split("-")[0])(keys, f"l{suffix}", **kwargs)
    arrays = [laid_out(kind, np.array(given["data"], given["dtype"])) for given in case["inputs"]]
    return op, dict(zip(keys, arrays, strict=True)), np.array(case["outputs"][0]["data"], "float32")


@every_kind
@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["id"])
def test_reference_figures(kind, case):
    op, batch, expected = golden(kind, case)
    np.testing.assert_allclose(alone(kind, op, **batch)["l"], expected, 1e-4, 1e-5, strict=True)


@pytest.mark.slow_on_tensorflow
def test_reference_figures_in_a_step(backend):
    for size in {len(case["inputs"][0]["data"]) for case in GOLDEN}:
        cases = [golden(backend, case, case["id"]) for case in GOLDEN if len(case["inputs"][0]["data"]) == size]
        data = {key: array for _, batch, _ in cases for key, array in batch.items()}
        seen = stepped(backend, [op for op, *_ in cases], data, [op.outputs[0] for op, *_ in cases])
        for op, _, expected in cases:
            np.testing.assert_allclose(seen[op.outputs[0]][0], expected, 1e-4, 1e-5, strict=True)


def torch_oracles():
    from torch.nn import functional as f

    return [
        (MeanSquaredError, {}, TARGETS, f.mse_loss),
        (L1_Loss, {}, TARGETS, f.l1_loss),
        (L1_Loss, {"loss_type": "Smooth", "beta": 0.7}, TARGETS, lambda p, y: f.smooth_l1_loss(p, y, beta=0.7)),
        (L1_Loss, {"loss_type": "Huber", "beta": 0.7}, TARGETS, lambda p, y: f.huber_loss(p, y, delta=0.7)),
        (Hinge, {}, 2 * BITS - 1, lambda p, y: f.margin_ranking_loss(p, 0 * p, y, 1)),
        (CrossEntropy, {"from_logits": True}, LABELS, f.cross_entropy),
        (CrossEntropy, {"from_logits": True}, special.softmax(TARGETS, 1), f.cross_entropy),
        (CrossEntropy, {"from_logits": True, "form": "binary"}, BITS, f.binary_cross_entropy_with_logits),
    ]


@pytest.mark.slow_on_tensorflow
def test_values_and_gradients_agree_with_torch_own_losses(backend):
    import torch

    ops, data, expected = [Watch("p")], {"p": SCORES}, {}
    for n, (loss, kwargs, truth, oracle) in enumerate(torch_oracles()):
        ops += [loss(("p", f"y{n}"), f"l{n}", **kwargs), GradientOp(f"l{n}", f"g{n}", "p")]
        data[f"y{n}"], scores = truth, torch.tensor(SCORES, requires_grad=True)
        value = oracle(scores, torch.tensor(truth))
        expected |= {f"l{n}": value.item(), f"g{n}": torch.autograd.grad(value, scores)[0].numpy()}
    seen = stepped(backend, ops, data, list(expected))
    for key, value in expected.items():
        np.testing.assert_allclose(seen[key][0], value, 1e-5, 1e-6, err_msg=key)


@every_kind
def test_focal_loss_agrees_with_keras(kind):
    import keras

    expected = keras.losses.binary_focal_crossentropy(BITS, SCORES, True, 0.3, 1.5, from_logits=True)
    op = FocalLoss(*KEYS, 1.5, 0.3, "none", "mean", from_logits=True, normalize=False)
    np.testing.assert_allclose(alone(kind, op, p=SCORES, y=BITS)["l"], expected, 1e-5)
    smoothed = k.focal_loss(tensor(kind, BITS), tensor(kind, SCORES), 0, None, True, False, "mean", "none", 0.2)
    np.testing.assert_allclose(smoothed, keras.losses.binary_crossentropy(BITS, SCORES, True, 0.2), 1e-5)


def test_focal_loss_has_a_finite_gradient_where_it_is_sure(backend):
    ops = [Watch("p"), FocalLoss(*KEYS, gamma=0.5, from_logits=True), GradientOp("l", "g", "p")]
    assert np.isfinite(stepped(backend, ops, {"p": 200 * (2 * BITS - 1), "y": BITS}, ["g"])["g"]).all()


@every_kind
def test_segmentation_labels_are_taken_as_sparse(kind):
    chances, labels = special.softmax(RNG.normal(size=(2, 3, 4, 5)), 1), RNG.integers(3, size=(2, 4, 5), dtype="uint8")
    expected = -np.log(np.take_along_axis(chances, labels[:, None], 1)).mean()
    np.testing.assert_allclose(alone(kind, CrossEntropy(*KEYS), p=laid_out(kind, chances), y=labels)["l"], expected)


@every_kind
def test_dice_score_options(kind):
    truth = np.array([[[[1, 1, 0, 0]], [[0, 0, 0, 0]]]], "float32")
    guess = np.array([[[[0.9, 0.6, 0.6, 0.1]], [[0.1, 0.2, 0.3, 0.4]]]], "float32")

    def score(**options):
        return k.to_number(k.dice_score(*(tensor(kind, laid_out(kind, x)) for x in (guess, truth)), **options))

    np.testing.assert_allclose(score(threshold=0.5), [[0.8, 0]], 1e-5)
    np.testing.assert_allclose(score(threshold=0.5, empty_nan=True), [[0.8, np.nan]], 1e-5)
    np.testing.assert_allclose(score(threshold=0.5, empty_nan=True, channel_average=True), [0.8], 1e-5)
    np.testing.assert_allclose(score(threshold=0.5, channel_weights={0: 3}, channel_average=True), [1.2], 1e-5)
    np.testing.assert_allclose(score(mask_overlap=False), [[3 / 4.1, 0]], 1e-5)
    with pytest.raises(ConfigError, match="only 2"):
        score(channel_weights={2: 1})


@every_kind
@pytest.mark.parametrize("loss", [DiceLoss, FocalLoss, MeanSquaredError, CrossEntropy])
def test_a_mask_is_taken_as_it_comes_from_its_file(kind, loss):
    chances, mask = laid_out(kind, special.expit(SCORES).reshape(2, 1, 3, 4)), BITS.reshape(2, 1, 3, 4)
    expected = alone(kind, loss(*KEYS), p=chances, y=laid_out(kind, mask))["l"]
    assert alone(kind, loss(*KEYS), p=chances, y=np.moveaxis(mask, 1, -1))["l"] == expected


def test_a_truth_with_several_channels_last_is_refused_on_torch():
    with pytest.raises(ShapeError, match="ChannelTranspose"):
        alone("torch", DiceLoss(*KEYS), p=np.ones((2, 3, 4, 5)), y=np.ones((2, 4, 5, 3)))


@every_kind
@pytest.mark.parametrize(("p", "y"), [([[0, 1]], [0]), ([[0, 1]], [[0]]), ([[0, 1]], [[1, 0]]), ([[0]], [1])])
def test_a_probability_of_zero_is_clipped_where_the_framework_clips_it(kind, p, y):
    expected = 100 if kind == "torch" else -math.log(1e-7)
    assert alone(kind, CrossEntropy(*KEYS), p=np.float32(p), y=y)["l"] == pytest.approx(expected)


def test_nan_in_a_prediction_reaches_its_own_loss_and_no_other(backend):
    chances = special.softmax(SCORES, 1)
    chances[2] = np.nan
    data = {"p": chances, "bits": BITS, "signs": 2 * BITS - 1, "labels": LABELS, "hot": np.eye(4)[LABELS]}
    data |= {"image": chances.reshape(6, 2, 2), "mask": BITS.reshape(6, 2, 2)}
    makers = [
        *[(CrossEntropy, y, {"from_logits": logits}) for y in ("labels", "hot") for logits in (False, True)],
        *[(CrossEntropy, "bits", {"from_logits": logits, "form": "binary"}) for logits in (False, True)],
        *[(L1_Loss, "bits", {"loss_type": name}) for name in ("L1", "Smooth", "Huber")],
        (MeanSquaredError, "bits", {}),
        (Hinge, "signs", {}),
    ]
    ops = [loss(("p", y), f"l{n}", average_loss=False, **more) for n, (loss, y, more) in enumerate(makers)]
    ops += [
        FocalLoss(("p", "bits"), "focal", sample_reduction="none"),
        DiceLoss(("image", "mask"), "dice", average_loss=False),
        SuperLoss(MeanSquaredError(("p", "bits"), "super"), threshold=1.0, average_loss=False),
    ]
    seen = stepped(backend, ops, data, [op.outputs[0] for op in ops])
    for op in ops:
        for losses in (seen[op.outputs[0]][0], alone(backend, op, **data)[op.outputs[0]]):
            assert np.isnan(losses).tolist() == [False, False, True, False, False, False], op


BAD_LABELS = {
    "too high": (CrossEntropy, {}, LABELS, 4),
    "too high for logits": (CrossEntropy, {"from_logits": True}, LABELS, 4),
    "negative": (CrossEntropy, {}, LABELS, -1),
    "the one that torch ignores": (CrossEntropy, {"from_logits": True}, LABELS, -100),
    "a fraction": (CrossEntropy, {"from_logits": True}, LABELS / 1, 1.5),
    "NaN": (CrossEntropy, {"from_logits": True}, LABELS / 1, np.nan),
    "binary": (CrossEntropy, {"form": "binary"}, BITS, 2),
    "categorical": (CrossEntropy, {"form": "categorical"}, BITS, 3),
    "hinge": (Hinge, {}, 2 * BITS - 1, 0),
    "focal": (FocalLoss, {}, BITS, 255),
}


@pytest.mark.parametrize("name", BAD_LABELS)
def test_a_bad_label_that_first_appears_in_a_later_batch_is_named(backend, name):
    loss, kwargs, truth, bad = BAD_LABELS[name]
    truth = truth.copy()
    truth[5] = bad
    run, seen = estimator(backend, [loss(*KEYS, **kwargs)], {"p": special.softmax(SCORES, 1), "y": truth}, ["l"], 2)
    with pytest.raises(LabelError, match=rf"(?s)label {bad} is out of range.*{loss.__name__}.*{Path(__file__).name}"):
        run.test()
    assert len(seen["l"]) == 2


@every_kind
def test_a_mask_of_255_is_refused(kind):
    with pytest.raises(LabelError, match="Divide a mask"):
        alone(kind, DiceLoss(*KEYS), p=np.ones((1, 2, 2)), y=np.full((1, 2, 2), 255))


@every_kind
@pytest.mark.parametrize("loss", [MeanSquaredError, L1_Loss, Hinge, FocalLoss, DiceLoss])
def test_shapes_that_would_broadcast_are_refused(kind, loss):
    with pytest.raises(ShapeError, match=r"\(4, 1\) and the target \(4,\).*broadcast"):
        alone(kind, loss(*KEYS), p=np.ones((4, 1)), y=np.ones(4))


@every_kind
@pytest.mark.parametrize("columns", [1, 3])
def test_too_few_labels_are_refused(kind, columns):
    with pytest.raises(ShapeError):
        alone(kind, CrossEntropy(*KEYS), p=np.full((4, columns), 0.3), y=[0, 1])


def test_an_open_size_cannot_broadcast_in_a_graph():
    import tensorflow as tf

    loss = tf.function(k.mean_squared_error, input_signature=[tf.TensorSpec([None, None])] * 2, autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError):
        loss(TARGETS[:, :1], SCORES)


def test_l2_regularization_adds_half_the_squares_and_decays_the_weights(backend):
    model = linear(backend, [[1, 2], [3, 4]])
    ops = [L2Regularizaton("base", "l", model, beta=0.1), GradientOp("l", "g", model=model)]
    seen = stepped(backend, ops, {"base": np.array([7.0])}, ["l", "g"])
    np.testing.assert_allclose(seen["l"], [[7 + 0.1 * 30 / 2]], 1e-6)
    np.testing.assert_allclose(np.sort(seen["g"][0][0].ravel()), [0.1, 0.2, 0.3, 0.4], 1e-6)


def best_confidence(loss, threshold, regularization):
    """SuperLoss is defined as this minimum, over confidences up to e."""
    found = optimize.minimize_scalar(
        lambda log: (loss - threshold) * math.exp(log) + regularization * log**2,
        bounds=(-9, 1),
        options={"xatol": 1e-9},
    )
    return found.fun, math.exp(found.x)


def test_super_loss_follows_its_definition_with_a_running_mean(backend):
    inner = MeanSquaredError(*KEYS)
    op = SuperLoss(inner, regularization=2, average_loss=False, output_confidence="c")
    ops = [Watch("p"), op, GradientOp("l", "g", "p")]
    seen, threshold = stepped(backend, ops, {"p": SCORES, "y": TARGETS}, list("lcgpy"), True, batch_size=2), None
    for step, errors in enumerate(np.subtract(seen["p"], seen["y"]).reshape(3, 2, 4)):
        losses = (errors**2).mean(1)
        threshold = losses.mean() if step == 0 else 0.9 * threshold + 0.1 * losses.mean()
        values, confidences = np.array([best_confidence(loss, threshold, 2) for loss in losses]).T
        np.testing.assert_allclose(seen["l"][step], values, 1e-3, 1e-5)
        np.testing.assert_allclose(seen["c"][step], confidences, 1e-3)
        np.testing.assert_allclose(seen["g"][step], confidences[:, None] * errors / 2, 1e-3)
    assert op.state_dict()["train"] == pytest.approx(threshold)
    assert inner.average_loss


@every_kind
def test_super_loss_state_is_restored_and_is_not_changed_by_looking(kind):
    op = SuperLoss(FocalLoss(*KEYS, from_logits=True))
    fresh = alone(kind, op, p=SCORES, y=BITS)["l"]
    assert np.isnan(op.state_dict()["train"])
    op.load_state_dict({"train": np.float32(50)})
    assert alone(kind, op, p=SCORES, y=BITS)["l"] < fresh - 50
    assert op.state_dict()["train"] == 50


def test_a_nan_batch_does_not_spoil_the_running_mean(backend):
    data = {"p": np.float32([[2], [np.nan], [2]]), "y": np.zeros((3, 1))}
    seen = stepped(backend, [SuperLoss(MeanSquaredError(*KEYS))], data, ["l", "p"], True, batch_size=1, epochs=2)
    np.testing.assert_allclose(seen["l"], 0 * np.ravel(seen["p"]), atol=1e-6)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Hinge("p", "l"), "prediction, target"),
        (lambda: L1_Loss(*KEYS, loss_type="huber"), "Did you mean 'Huber'"),
        (lambda: L1_Loss(*KEYS, beta=0), "beta"),
        (lambda: FocalLoss(*KEYS, alpha=2), "alpha"),
        (lambda: FocalLoss(*KEYS, shape_reduction="max"), "shape_reduction"),
        (lambda: DiceLoss(*KEYS, channel_weights=[1, 2]), "must be a dict"),
        (lambda: CrossEntropy(*KEYS, from_logits="False"), "from_logits must be True or False"),
        (lambda: CrossEntropy(*KEYS, class_weights={"a": 1}), "key of class_weights"),
        (lambda: SuperLoss(ModelOp), "wraps a LossOp"),
        (lambda: SuperLoss(Hinge(*KEYS), threshold="mean"), "threshold"),
        (lambda: L2Regularizaton("l", "l", object()), "fepipe.build"),
    ],
)
def test_wrong_arguments_fail_at_once(make, words):
    with pytest.raises(ConfigError, match=words):
        make()


@every_kind
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 4, 4, 4), (2, 3, 4, 5, 6)])
def test_a_mask_may_keep_the_channel_axis_of_its_file(kind, shape):
    chances, labels = special.softmax(RNG.normal(size=shape), 1), RNG.integers(3, size=(2, *shape[2:]), dtype="uint8")
    expected = -np.log(np.take_along_axis(chances, labels[:, None], 1)).mean()
    found = alone(kind, CrossEntropy(*KEYS), p=laid_out(kind, chances), y=labels[..., None])["l"]
    np.testing.assert_allclose(found, expected)


def test_as_many_tokens_as_classes_are_settled_by_the_shape_of_the_labels():
    chances, labels = RNG.uniform(0.1, 0.9, (2, 3, 3)), RNG.integers(3, size=(2, 3))
    with pytest.raises(ConfigError, match="may hold the classes"):
        alone("torch", CrossEntropy(*KEYS), p=chances, y=labels)
    for axis in (1, 2):
        shaped = np.expand_dims(labels, axis)
        expected = -np.log(np.take_along_axis(chances, shaped, axis)).mean()
        np.testing.assert_allclose(alone("torch", CrossEntropy(*KEYS), p=chances, y=shaped)["l"], expected)


@every_kind
def test_class_names_are_no_labels(kind):
    with pytest.raises(LabelError, match=r"labels are text.*LambdaOp"):
        k.sparse_categorical_crossentropy(tensor(kind, [[0.5, 0.5]]), ["cat"])


def test_with_no_warm_up_the_first_real_step_settles_the_form():
    truths = iter([[[1.0, 0.0]], [[1.0, 1.0]]])
    ops = [
        tensorop.ModelOp(linear("torch", [[1, 2]]), "x", "logits"),
        tensorop.LambdaOp(lambda: tensor("torch", np.float32(next(truths, [[1.0, 1.0]]))), outputs="y"),
        CrossEntropy(("logits", "y"), "ce", from_logits=True),
    ]
    run, _ = estimator("torch", ops, {"x": np.ones((2, 1), "float32")}, ["ce"], batch_size=1, train=True)
    with pytest.raises(LabelError, match="one adds up to 2"):
        run.fit(warmup=False)


def test_l2_regularization_has_both_spellings_and_keeps_the_name_that_checkpoints_hold():
    assert tensorop.L2Regularization is L2Regularizaton
    assert L2Regularizaton.__name__ == "L2Regularizaton"
