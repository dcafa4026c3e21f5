import detection_kit
import numpy as np
import pytest
from cluster_kit import FEPIPE, new_host, results
from detection_kit import CLASSES, by_pycocotools, random_images, scored

from fepipe.errors import ConfigError, DataError, FepipeWarning, LabelError, ShapeError
from fepipe.traces import MeanAveragePrecision

TRUTH, FOUND = [(0, 0, 10, 10, 1)], [(0, 0, 10, 10, 1, 0.9)]


def metric(**settings):
    return [MeanAveragePrecision(CLASSES, by_size=True, by_class=True, **settings)]


def assert_same(found, expected, ending=""):
    for name, value in expected.items():
        np.testing.assert_allclose(found[name + ending], value, rtol=0, atol=1e-12, err_msg=name)


def one_image(truth, pred, **settings):
    return scored({"bbox": np.array([truth]), "pred": np.array([pred])}, metric(**settings))


@pytest.mark.parametrize("seed", range(8))
def test_it_equals_pycocotools_at_any_batch_size_and_padding(seed):
    truths, preds = random_images(seed)
    expected = by_pycocotools(truths, preds)
    assert 0.02 < expected["mAP"] < expected["AP50"] < 1
    paddings = [{"pad_value": 0}, {"pad_value": -1}, {"pad_value": np.nan}, {"as_list": ("bbox", "pred")}]
    for batch_size in (1, 2 + seed, 13):
        assert_same(scored({"bbox": truths, "pred": preds}, metric(), batch_size, **paddings[seed % 4]), expected)


@pytest.mark.slow
def test_a_seventh_column_selects_rows_and_a_plain_truth_has_its_boxes_area(backend):
    truths, preds = random_images(8)
    rng = np.random.default_rng(0)
    flagged = [np.c_[rows, rng.random(len(rows)) < 0.7] for rows in preds]
    plain = [np.c_[rows[:, :5], np.zeros(len(rows)), rows[:, 2] * rows[:, 3]] for rows in truths]
    expected = by_pycocotools(plain, [rows[rows[:, 6] > 0] for rows in flagged])
    assert_same(scored({"bbox": [rows[:, :5] for rows in truths], "pred": flagged}, metric(), 5, backend), expected)


def test_each_dataset_has_its_own_figure_and_all_have_one_together():
    (a, found_a), (b, found_b) = random_images(1), random_images(2)
    found = scored({"a": {"bbox": a, "pred": found_a}, "b": {"bbox": b, "pred": found_b}}, metric())
    assert_same(found, by_pycocotools(b, found_b), "|b")
    assert_same(found, by_pycocotools(a + b, found_a + found_b))


def test_masks_are_scored_as_pycocotools_scores_them():
    def ellipses(rows):
        y, x = np.mgrid[:240:2, :240:2]
        inside = [np.hypot((x - left) / w - 0.5, (y - top) / h - 0.5) < 0.5 for left, top, w, h in rows[:, :4]]
        return np.array(inside, "f").reshape(-1, 120, 120) * 0.9

    truths, preds = (tables[3:] for tables in random_images(3))
    masks = [list(map(ellipses, tables)) for tables in (truths, preds)]
    data = {"bbox": truths, "pred": preds, "mask": masks[0], "drawn": masks[1]}
    expected = by_pycocotools(truths, preds, masks)
    assert abs(expected["mAP"] - by_pycocotools(truths, preds)["mAP"]) > 1e-3
    assert_same(scored(data, metric(mask_keys=("mask", "drawn"))), expected)
    with pytest.raises(ShapeError, match="of one size"):
        scored(data | {"drawn": [each[:, ::2] for each in masks[1]]}, metric(mask_keys=("mask", "drawn")))


def test_figures_that_can_be_worked_out_by_hand():
    # An IoU of 0.72 passes five of the ten thresholds.
    found = one_image([(10, 10, 20, 20, 1)], [(10, 10, 20, 17.2, 1, 0.9)], bbox_format="pascal_voc")
    assert [found[name] for name in ("mAP", "AP50", "AP75")] == pytest.approx([0.5, 1, 0])
    assert one_image(TRUTH, [(50, 50, 9, 9, 1, 0.95), *FOUND])["mAP"] == pytest.approx(0.5)
    assert one_image(TRUTH, np.zeros((4, 7)))["mAP"] == one_image(TRUTH, [])["mAP"] == 0


def test_it_is_nan_with_a_warning_where_it_is_not_defined():
    for truth, pred, words in (([], FOUND, "no object"), (TRUTH, [(0, 0, np.inf, 9, 1, 0.5)], "not finite")):
        with pytest.warns(FepipeWarning, match=words):
            assert np.isnan(one_image(truth, pred)["mAP"])


@pytest.mark.parametrize(
    ("truth", "pred", "words"),
    [
        (TRUTH, [(-0.02, 0, 1.1, 0.5, 1, 0.9)], "is 0: the boxes of 'pred' look like fractions.*'bbox' like pixels"),
        ([(0, 0, 0.5, 0.5, 1)], FOUND, "is 0: the boxes of 'bbox' look like fractions.*'pred' like pixels"),
        (TRUTH, [(0, 0, 10, 10, 0, 0.9)], r"is 0: 'pred' has the labels \[0\].*'bbox', which has \[1\]"),
    ],
)
def test_a_zero_from_other_units_or_other_labels_is_explained(truth, pred, words):
    with pytest.warns(FepipeWarning, match=words):
        assert one_image(truth, pred)["mAP"] == 0


@pytest.mark.filterwarnings("error")
def test_boxes_that_only_miss_get_no_warning():
    assert one_image(TRUTH, [(50, 50, 1, 1, 1, 0.9), (0, 0, 10, 10, 2, 0.9)])["mAP"] == 0
    assert one_image([(0, 0, 0.2, 0.2, 1)], [(0.5, 0.5, 0.2, 0.2, 1, 0.9)])["mAP"] == 0


@pytest.mark.parametrize(
    ("truth", "pred", "error", "words"),
    [
        (TRUTH, [(0, 0, 10, 10, 0.9, 1)], LabelError, "label 0.9.*label, score"),
        ([(0, 0, 10, 10, 4)], FOUND, LabelError, "label 4"),
        ([(0, 0, 10, 10)], FOUND, ShapeError, "'bbox' must hold rows"),
        (TRUTH, FOUND[0], ShapeError, "'pred' must hold rows"),
        ([(9, 0, -5, 10, 1)], FOUND, DataError, "has the row"),
        ([(0, 0, 5, 10, 1, 0.7, 1)], FOUND, DataError, "crowd"),
    ],
)
def test_rows_of_another_layout_are_refused(truth, pred, error, words):
    with pytest.raises(error, match=words):
        one_image(truth, pred)


def test_wrong_arguments_and_a_missing_extra_are_refused(monkeypatch):
    with pytest.raises(ConfigError, match="three names"):
        metric(output_name="mAP")
    monkeypatch.setattr("fepipe._core.extras.find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match="pip install pycocotools"):
        metric()


@pytest.mark.slow
def test_two_ranks_give_the_figures_and_curves_of_one_process(tmp_path):
    with new_host(tmp_path) as host:
        host.run(*FEPIPE, "run", detection_kit.__file__, "--nproc", 2)
    _, alone = detection_kit.job()
    assert set(alone["value_by_id"]) == {"0", "11", "12"}
    for figures, curves in results(tmp_path, "detection", 2):
        assert_same(figures, by_pycocotools(*random_images(0)))
        for key, runs in alone.items():
            assert curves[key].keys() == runs.keys()
            for name, lines in runs.items():
                for line, points in lines.items():
                    np.testing.assert_allclose(curves[key][name][line][0], points[0])
