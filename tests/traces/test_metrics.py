import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import blobs, classifier, mlp
from sklearn import metrics as oracle
from trace_kit import scoring

import fepipe as fe
from fepipe import traces
from fepipe.errors import ConfigError, DataError, FepipeWarning, LabelError, ShapeError
from fepipe.traces import (
    MCC,
    Accuracy,
    AUCScore,
    ClassificationReport,
    ConfusionMatrix,
    Dice,
    F1Score,
    Precision,
    Recall,
)

GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "metrics.json").read_text())
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")


def score(metric, y, p, **run):
    return scoring([metric], {"y": np.asarray(y), "p": np.asarray(p)}, **run)[metric.output_name]


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def channels_last(array, backend):
    return np.moveaxis(array, 1, -1) if backend != "torch" and array.ndim == 4 else array


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["id"])
def test_golden(case, backend):
    y, p = (channels_last(np.array(given["data"], given["dtype"]), backend) for given in case["inputs"])
    metric = getattr(traces, case["name"].rpartition(".")[2])("y", "p", **case["kwargs"])
    found = scoring([metric], {"y": y, "p": p}, 3, backend)[case["output_key"]]
    assert np.shape(found) == np.shape(case["outputs"][0]["data"])
    np.testing.assert_allclose(found, case["outputs"][0]["data"], rtol=1e-4, atol=1e-5)


@seeded
@given(st.integers(0, 999), st.integers(2, 6), st.integers(2, 30), st.integers(1, 16))
def test_class_metrics_agree_with_scikit_learn_overall_and_per_dataset(seed, classes, count, batch_size):
    rng = np.random.default_rng(seed)
    y, p, cut = rng.integers(classes, size=count), rng.normal(size=(count, classes)), rng.integers(1, count)
    parts = {"": slice(None), "|a": slice(cut), "|b": slice(cut, None)}
    metrics = [kind("y", "p") for kind in (Accuracy, Precision, Recall, F1Score, MCC, ClassificationReport)]
    metrics += [
        ConfusionMatrix("y", "p", classes),
        ConfusionMatrix("y", "p", classes, output_name="shares", normalize="true"),
        Precision("y", "p", output_name="chosen", labels=[7, 1], zero_division=1),
    ]
    found = scoring(metrics, {name[1:]: {"y": y[s], "p": p[s]} for name, s in parts.items() if name}, batch_size)
    for suffix, part in parts.items():
        pair = y[part], p[part].argmax(1)
        by_class = oracle.precision_recall_fscore_support(*pair, labels=range(classes))
        expected = {
            "accuracy": oracle.accuracy_score(*pair),
            **dict(zip(("precision", "recall", "f1_score"), by_class, strict=False)),
            "mcc": oracle.matthews_corrcoef(*pair),
            "confusion_matrix": oracle.confusion_matrix(*pair, labels=range(classes)),
            "shares": oracle.confusion_matrix(*pair, labels=range(classes), normalize="true"),
            "chosen": oracle.precision_score(*pair, labels=[7, 1], average=None, zero_division=1),
            "report_macro_f1_score": oracle.f1_score(*pair, average="macro"),
            "report_weighted_precision": oracle.precision_score(*pair, average="weighted"),
        }
        for key, value in expected.items():
            np.testing.assert_allclose(found[key + suffix], value, atol=1e-12, err_msg=key + suffix)


@seeded
@given(st.integers(0, 999), st.integers(1, 16))
def test_binary_and_ranking_metrics_agree_with_scikit_learn(seed, batch_size):
    rng = np.random.default_rng(seed)
    y, z = rng.permutation(24) % 2, rng.permutation(24) % 3
    logit, logits = rng.normal(size=(24, 1)).round(1), rng.normal(size=(24, 3))
    data = {"y": y, "z": z, "logit": logit, "two": np.hstack([-logit, logit]), "logits": logits, "p": softmax(logits)}
    data["tags"] = np.column_stack([y, z > 0, z > 1])
    cases = [
        (F1Score("y", "logit", output_name="a", from_logits=True), oracle.f1_score(y, logit > 0)),
        (Recall("y", "logit", output_name="b", from_logits=True, pos_label=0), oracle.recall_score(1 - y, logit <= 0)),
        (AUCScore("y", "logit", output_name="c", max_fpr=0.5), oracle.roc_auc_score(y, logit, max_fpr=0.5)),
        (AUCScore("y", "two", output_name="d"), oracle.roc_auc_score(y, logit)),
        (AUCScore("z", "p", output_name="e", multi_class="ovo"), oracle.roc_auc_score(z, data["p"], multi_class="ovo")),
        (
            AUCScore("z", "logits", output_name="f", multi_class="ovr", from_logits=True),
            oracle.roc_auc_score(z, data["p"], multi_class="ovr"),
        ),
        (AUCScore("tags", "logits", output_name="g"), oracle.roc_auc_score(data["tags"], logits)),
    ]
    found = scoring([metric for metric, _ in cases], data, batch_size)
    assert [found[metric.output_name] for metric, _ in cases] == pytest.approx([value for _, value in cases])


def test_the_report_names_its_classes():
    report = ClassificationReport("y", "p", class_names={"cat": 0, "dog": 1})
    table = score(report, [0, 0, 1, 2], np.eye(3)[[0, 1, 1, 1]])
    assert report.rows["cat"] == pytest.approx({"precision": 1, "recall": 0.5, "f1_score": 2 / 3, "support": 2})
    assert table.splitlines()[3].split() == ["dog", "0.3333", "1.0000", "0.5000", "1"]


def test_pixels_and_tokens_are_read_on_the_class_axis(backend):
    rng = np.random.default_rng(0)
    y, p = rng.integers(3, size=(5, 3, 3)), rng.normal(size=(5, 3, 3, 3)).astype("f")
    tokens, words = rng.integers(4, size=(5, 6)), rng.normal(size=(5, 6, 4)).astype("f")
    data = {"y": y, "p": channels_last(p, backend), "unit": channels_last(y[:, None], backend), "words": words}
    data |= {"hot": channels_last(np.moveaxis(np.eye(3)[y], -1, 1), backend), "tokens": tokens, "ids": words.argmax(2)}
    data |= {"padded": np.where(np.arange(6) < 4, tokens, -100), "short": tokens[:, :4], "square": words[:, :4]}
    pixels, right = (p.argmax(1) == y).mean(), words.argmax(2) == tokens
    cases = [(Accuracy(key, "p", output_name=f"of_{key}"), pixels) for key in ("y", "unit", "hot")]
    cases += [(Accuracy("tokens", key, output_name=f"of_{key}"), right.mean()) for key in ("words", "ids")]
    cases += [(Accuracy("padded", "words", ignore_label=-100), right[:, :4].mean())]
    cases += [(Accuracy("short", "square", output_name="last", class_axis=-1), right[:, :4].mean())]
    found = scoring([metric for metric, _ in cases], data, 2, backend)
    assert [found[metric.output_name] for metric, _ in cases] == pytest.approx([value for _, value in cases])


@pytest.mark.parametrize("batch_size", [1, 3, 4])
@pytest.mark.parametrize("shapes", [((4,), (4, 1)), ((4, 1), (4,)), ((4, 1), (4, 1)), ((4,), (4,))])
def test_a_column_is_not_broadcast_against_a_row(shapes, batch_size):
    y, p = np.reshape([0, 1, 1, 0], shapes[0]), np.reshape([0.1, 0.9, 0.8, 0.7], shapes[1])
    assert score(Accuracy("y", "p"), y, p, batch_size=batch_size) == 0.75


@pytest.mark.parametrize(
    ("metric", "p", "expected"),
    [
        (Accuracy("y", "p"), [[np.nan, np.nan], [0.0, 1.0]], 0.5),
        (Accuracy("y", "p"), [[np.nan], [1.0]], 0.5),
        (Accuracy("y", "p", from_logits=True), [[np.nan], [1.0]], 0.5),
        (Accuracy("y", "p", from_logits=False), [[-3.0], [1.0]], 0.5),
        (Recall("y", "p"), [[np.nan, 0.0], [0.0, 1.0]], [0, 1]),
        (MCC("y", "p"), [[np.nan, 0.0], [0.0, 1.0]], oracle.matthews_corrcoef([0, 1], [9, 1])),
        (ConfusionMatrix("y", "p", 2), [[np.inf, np.inf], [-np.inf, 1.0]], [[0, 0], [0, 1]]),
    ],
)
def test_a_prediction_that_names_no_class_is_wrong_and_reported(metric, p, expected):
    with pytest.warns(FepipeWarning, match="1 of 2 predictions in 'p' as wrong"):
        np.testing.assert_allclose(score(metric, [0, 1], p), expected)


@pytest.mark.parametrize(("y", "p", "words"), [([0, 1], [0.2, np.nan], "not finite"), ([1, 1], [0.2, 0.3], "every")])
def test_an_undefined_auc_is_nan_and_reported(y, p, words):
    with pytest.warns(FepipeWarning, match=words):
        assert np.isnan(score(AUCScore("y", "p"), y, p))


def test_labels_that_one_probability_cannot_reach_are_reported():
    with pytest.warns(FepipeWarning, match="found the label 2"):
        assert score(Accuracy("y", "p"), [1, 2], [[0.9], [0.9]]) == 0.5


@pytest.mark.parametrize(
    ("metric", "y", "p", "error", "words"),
    [
        (Accuracy("y", "p"), [0, 3], np.eye(3)[:2], LabelError, r"(?s)label 3 .* 3 classes.*on sample 1 "),
        (Accuracy("y", "p"), [0, -1], np.eye(3)[:2], LabelError, "label -1"),
        (Accuracy("y", "p"), [0, np.nan], np.eye(3)[:2], LabelError, "label nan"),
        (Accuracy("y", "p"), [[1, 1, 0]], np.eye(3)[:1], LabelError, "yes-or-no"),
        (Accuracy("y", "p"), np.eye(2), np.eye(3)[:2], ShapeError, r"\(2, 2\).*\(2, 3\)"),
        (Accuracy("y", "p"), ["cat", "dog"], np.eye(2), DataError, "'y' must hold numbers"),
        (ConfusionMatrix("y", "p", 2), [0, 1], np.eye(3)[1:], LabelError, "was predicted"),
        (Precision("y", "p"), [0, 1], [[0.0], [4.0]], LabelError, "from_logits"),
        (AUCScore("y", "p"), [0, 1, 2], np.eye(3), ConfigError, "multi_class"),
        (AUCScore("y", "p", multi_class="ovr"), [0, 1, 2], 2 * np.eye(3), DataError, "from_logits"),
        (Dice("y", "p"), np.full((1, 2, 2, 1), 255), np.ones((1, 2, 2, 1)), DataError, "'y' has 255"),
        (Dice("y", "p"), np.ones((1, 2, 2, 1)), -np.ones((1, 2, 2, 1)), DataError, "sigmoid"),
        (Dice("y", "p"), np.ones((1, 2, 3, 1)), np.ones((1, 2, 2, 1)), ShapeError, "does not match"),
        (Dice("y", "p", exclude_channels=1), np.ones((1, 2, 1)), np.ones((1, 2, 1)), ConfigError, "channel 1"),
    ],
)
def test_bad_input_is_named(metric, y, p, error, words):
    with pytest.raises(error, match=words):
        score(metric, y, p)


def test_unsupported_arguments_fail_at_construction():
    with pytest.raises(ConfigError, match="'average'.*ClassificationReport"):
        F1Score("y", "p", average="macro")


@pytest.mark.parametrize("batch_size", [1, 4])
def test_dice_is_each_masks_f1_score_and_passes_over_empty_pairs(backend, batch_size):
    rng = np.random.default_rng(0)
    labels, p = rng.integers(3, size=(6, 4, 5)), rng.random((6, 3, 4, 5)).astype("f")
    labels[0], p[0, 2] = labels[0] % 2, 0
    chosen = (p > 0.5) & (p == p.max(1, keepdims=True))
    f1 = {c: [oracle.f1_score(labels[n].ravel() == c, chosen[n, c].ravel()) for n in range(c - 1, 6)] for c in (1, 2)}
    dice = Dice("y", "p", 0.5, False, exclude_channels=0, channel_mapping={2: "cat"}, include_std=True)
    found = scoring([dice], {"y": labels, "p": channels_last(p, backend)}, batch_size, backend)
    assert found["Dice"] == pytest.approx((np.mean(f1[1]) + np.mean(f1[2])) / 2)
    assert (found["Dice_cat"], found["Dice_cat_std"]) == pytest.approx((np.mean(f1[2]), np.std(f1[2])))


@pytest.mark.parametrize("channels", [1, 3])
def test_dice_takes_a_mask_with_a_last_axis_of_one(backend, channels):
    rng = np.random.default_rng(0)
    labels, p = rng.integers(max(channels, 2), size=(4, 5, 6)), rng.random((4, channels, 5, 6)).astype("f")
    masks = labels[:, None] == (np.arange(channels)[:, None, None] if channels > 1 else 1)
    f1 = [oracle.f1_score(*pair) for pair in zip(masks.reshape(-1, 30), p.reshape(-1, 30) > 0.5, strict=True)]
    found = score(Dice("y", "p"), labels[..., None], channels_last(p, backend), backend=backend)
    assert found == pytest.approx(np.mean(f1))


def test_a_nan_mask_is_not_taken_for_an_empty_one():
    y, p = np.reshape([1.0, 0.0], (2, 1, 1, 1)), np.reshape([1.0, np.nan], (2, 1, 1, 1))
    with pytest.warns(FepipeWarning, match="scores 1 samples as 0"):
        assert score(Dice("y", "p"), y, p) == 0.5


def test_two_metrics_of_one_name_are_refused_before_training():
    def fit(**second):
        both = [Accuracy("y", "p"), Accuracy("id", "p", **second)]
        network = classifier(fe.build(lambda: mlp("torch", (4, 8)), "sgd"))
        return fe.Estimator(fe.Pipeline(blobs(8), blobs(8), batch_size=8), network, 1, traces=both).fit("run")

    with pytest.raises(ConfigError, match="(?s)both log 'accuracy'.*output_name.*warm-up"):
        fit()
    assert {"accuracy", "other"} <= fit(output_name="other").history["eval"].keys()


def test_class_numbers_meet_a_mask_as_it_comes_from_its_file(backend):
    rng = np.random.default_rng(0)
    y, classes = rng.integers(3, size=(4, 5, 5, 1)), rng.integers(3, size=(4, 5, 5))
    data = fe.datasets.NumpyDataset({"x": np.ones((4, 4), "float32"), "y": y, "classes": classes})
    network = fe.Network([fe.ops.tensorop.ModelOp(fe.build(lambda: mlp(backend), None), "x", "x")])
    run = fe.Estimator(fe.Pipeline(test_data=data, batch_size=2), network, 1, traces=Accuracy("y", "classes"))
    (found,) = run.test("run").history["test"]["accuracy"].values()
    assert found == pytest.approx(oracle.accuracy_score(y.ravel(), classes.ravel()))
