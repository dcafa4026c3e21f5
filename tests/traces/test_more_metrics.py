"""Top-k accuracy, mean IoU, the regression metrics, perplexity, and ignored labels."""

import numpy as np
import pytest
from kit import blobs, mlp
from sklearn import metrics as sk
from trace_kit import scoring

import fepipe as fe
from fepipe.datasets import NumpyDataset
from fepipe.errors import ConfigError, FepipeWarning, LabelError, ShapeError
from fepipe.ops.tensorop import CrossEntropy, ModelOp
from fepipe.traces import MAE, RMSE, Accuracy, AUCScore, Dice, MeanIoU, Perplexity, R2Score, TopKAccuracy

SIZES = pytest.mark.parametrize("batch_size", [1, 5, 64])


@SIZES
def test_top_k_with_ties_and_padding(batch_size):
    rng = np.random.default_rng(0)
    y, p = rng.integers(-1, 6, (17, 4)), rng.integers(0, 4, (17, 4, 6)).astype("float32")
    found = scoring([TopKAccuracy("y", "p", n, ignore_label=-1) for n in (1, 3)], {"y": y, "p": p}, batch_size)
    for n in (1, 3):
        assert found[f"top{n}_accuracy"] == sk.top_k_accuracy_score(y[y >= 0], p[y >= 0], k=n)


def test_top_k_refusals():
    data = {"y": np.array([0, 1]), "p": np.float32([[3, 2, 1], [np.nan, 2, 1]])}
    with pytest.warns(FepipeWarning, match="1 of 2 predictions"):
        assert scoring([TopKAccuracy("y", "p", 2)], data)["top2_accuracy"] == 0.5
    with pytest.raises(ShapeError, match="Lower k"):
        scoring([TopKAccuracy("y", "p", 3)], data)
    with pytest.raises(LabelError, match="label 3"):
        scoring([TopKAccuracy("y", "p", 2)], data | {"y": np.array([0, 3])})


def masks(void):
    """Class 3 of 4 is neither labelled nor predicted."""
    rng = np.random.default_rng(1)
    y, p = rng.integers(0, 3, (7, 5, 6)), rng.dirichlet([1, 1, 1, 1e-4], (7, 5, 6)).astype("float32")
    p[..., 3] = 0
    y[rng.random(y.shape) < 0.3] = void
    y[2] = void
    return y, p


@pytest.mark.parametrize(("batch_size", "void"), [(1, 255), (3, 255), (3, 0)])
def test_mean_iou(backend, batch_size, void):
    y, p = masks(void)
    data = {"y": y, "p": np.moveaxis(p, -1, 1) if backend == "torch" else p}
    found = scoring([MeanIoU("y", "p", num_classes=4, ignore_label=void, output_name="iou")], data, batch_size, backend)
    classes = sorted({0, 1, 2} - {void})
    wanted = sk.jaccard_score(y[y != void], p.argmax(-1)[y != void], labels=classes, average="macro")
    assert found["iou"] == pytest.approx(wanted)
    with pytest.raises(LabelError, match="num_classes is 2"):
        scoring([MeanIoU("y", "p", 2, ignore_label=void)], data, batch_size, backend)


@pytest.mark.parametrize(("void", "form"), [(255, "numbers"), (0, "numbers"), (0, "one-hot"), (255, "binary")])
def test_dice_leaves_ignored_pixels_out(void, form):
    y, p = masks(void)
    channels = [1] if form == "binary" else sorted({0, 1, 2} - {void})
    by_channel = []
    for channel in channels:
        pairs = [(t[t != void] == channel, s[t != void][:, channel] > 0.5) for t, s in zip(y, p, strict=True)]
        by_channel.append(np.mean([sk.f1_score(*pair) for pair in pairs if pair[0].any() or pair[1].any()]))
    if form == "binary":
        y, p = np.where(y == void, void, y == 1)[..., None], p[..., 1:2]
    truth = np.eye(4)[y] if form == "one-hot" else y
    assert scoring([Dice("y", "p", ignore_label=void)], {"y": truth, "p": p})["Dice"] == pytest.approx(
        np.mean(by_channel)
    )


def test_a_one_hot_row_that_is_filled_with_the_ignored_label():
    y, p = masks(255)
    filled = np.where(y[..., None] == 255, 255, np.eye(4)[y % 255])
    traces = [kind("y", "p", ignore_label=255) for kind in (Accuracy, MeanIoU, Dice)]
    assert scoring(traces, {"y": filled, "p": p}, 1) == scoring(traces, {"y": y, "p": p}, 1)


def ignoring(inputs, output, label):
    return CrossEntropy(inputs, output, ignore_label=label)


def with_losses(traces, *losses, void=255):
    y, p = masks(void)
    model = fe.build(lambda: mlp("torch"), None)
    columns = {"y": y, "other": y % 255, "p": np.moveaxis(p, -1, 1), "x": np.zeros((7, 4), "f")}
    pipeline = fe.Pipeline(test_data=NumpyDataset(columns), batch_size=3, num_process=0)
    network = fe.Network([ModelOp(model, "x", "unused"), *losses])
    return fe.Estimator(pipeline, network, 1, traces=traces, log_steps=None).test("run").history["test"]


def test_ignore_label_is_that_of_the_loss():
    def traces(**label):
        ranking = AUCScore("y", "p", multi_class="ovo", **label)
        return [
            ranking,
            TopKAccuracy("y", "p", 2, **label),
            *(kind("y", "p", **label) for kind in (Accuracy, MeanIoU, Dice)),
        ]

    found = with_losses(traces(), ignoring(("p", "y"), "a", 255), ignoring(("p", "other"), "b", 7))
    assert with_losses(traces(ignore_label=255)).items() <= found.items()
    y, p = masks(255)
    assert found["auc"][0] == pytest.approx(
        sk.roc_auc_score(y[y < 255], p[y < 255], multi_class="ovo", labels=range(4))
    )
    with pytest.raises(LabelError, match="255"):
        with_losses(traces(), ignoring(("p", "other"), "a", 255))
    with pytest.raises(ConfigError, match=r"ignore the labels \[7, 255\]"):
        with_losses(traces(), ignoring(("p", "y"), "a", 255), ignoring(("p", "y"), "b", 7), void=0)


@SIZES
@pytest.mark.parametrize("columns", [1, 3])
def test_regression(batch_size, columns):
    rng = np.random.default_rng(2)
    y = 1e8 + rng.normal(size=(19, columns))
    y[:, 2:] = 0.125
    p = y + 0.3 * rng.normal(size=y.shape)
    data = {"y": y.squeeze(), "p": p}
    halves = {
        "a": {key: value[:7] for key, value in data.items()},
        "b": {key: value[7:] for key, value in data.items()},
    }
    found = scoring([kind("y", "p") for kind in (MAE, RMSE, R2Score)], halves, batch_size)
    for suffix, part in (("", slice(None)), ("|a", slice(7))):
        assert found[f"mae{suffix}"] == pytest.approx(sk.mean_absolute_error(y[part], p[part]))
        assert found[f"rmse{suffix}"] == pytest.approx(sk.mean_squared_error(y[part], p[part]) ** 0.5)
        assert found[f"r2{suffix}"] == pytest.approx(sk.r2_score(y[part], p[part]))


def test_regression_refusals():
    with pytest.raises(ShapeError, match="one predicted value for each"):
        scoring([MAE("y", "p")], {"y": np.zeros(4), "p": np.zeros((4, 4))})
    with pytest.raises(ShapeError, match="which axis"):
        scoring([R2Score("y", "p")], {"y": np.zeros((4, 2, 3)), "p": np.zeros((4, 2, 3))})
    with pytest.warns(FepipeWarning, match="not finite"):
        assert np.isnan(scoring([R2Score("y", "p")], {"y": np.zeros(4), "p": np.full(4, np.nan)})["r2"])


@pytest.mark.parametrize("batch_size", [1, 4])
def test_perplexity_weighs_by_tokens(backend, batch_size):
    import torch
    from torchmetrics.functional.text import perplexity

    rng = np.random.default_rng(3)
    logits = rng.normal(size=(9, 5, 7)).astype("float32")
    real = np.arange(5) < np.array([5, 1, 0, 3, 2, 5, 1, 1, 4])[:, None]
    y = np.where(real, rng.integers(0, 7, (9, 5)), -100)
    columns = {"p": logits, "y": y, "x": np.zeros((9, 4), "f")}
    pipeline = fe.Pipeline(test_data=NumpyDataset(columns), batch_size=batch_size, num_process=0)
    loss = CrossEntropy(("p", "y"), "ce", from_logits=True, ignore_label=-100)
    network = fe.Network([ModelOp(fe.build(lambda: mlp(backend), None), "x", "unused"), loss])
    history = fe.Estimator(pipeline, network, 1, traces=Perplexity("ce"), log_steps=None).test("run").history
    wanted = perplexity(torch.tensor(logits), torch.tensor(y), ignore_index=-100)
    assert history["test"]["perplexity"][0] == pytest.approx(float(wanted), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"average_loss": False}, "mean loss"),
        ({"class_weights": {0: 2}}, "not a perplexity"),
        ({"label_smoothing": 0.1}, "not a perplexity"),
    ],
)
def test_perplexity_refuses_other_losses(settings, message):
    ops = [ModelOp(fe.build(lambda: mlp("torch"), None), "x", "p")]
    ops.append(CrossEntropy(("p", "y"), "ce", from_logits=True, **settings))
    pipeline = fe.Pipeline(eval_data=blobs(8), batch_size=4, num_process=0)
    with pytest.raises(ValueError, match=message):
        fe.Estimator(pipeline, fe.Network(ops), 1, traces=Perplexity("ce")).fit()
