"""Forms that FastEstimator takes and that are right for new code too, so fepipe's own names take them."""

import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import fepipe as fe
from fepipe.backends import dice_score, feed_forward
from fepipe.datasets import BatchDataset, ExtendDataset, InterleaveDataset, NumpyDataset, SiameseDirDataset
from fepipe.errors import ConfigError, DataError
from fepipe.ops import numpyop as ops


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, tf.constant])
def test_channel_weights_in_a_row(form):
    masks = np.ones((2, 4, 4, 2), "float32")
    np.testing.assert_allclose(dice_score(masks, masks, channel_weights=form([[1.0, 3.0]])), [[1, 3]] * 2, rtol=1e-5)


def test_feed_forward_takes_a_model_that_was_not_built():
    ones = np.ones((1, 50))
    for model in (torch.nn.Dropout(), keras.Sequential([keras.Input((50,)), keras.layers.Dropout(0.5)])):
        assert np.unique(feed_forward(model, ones, training=False)).tolist() == [1]
        assert np.unique(feed_forward(model, ones)).tolist() == [0, 2]
    with pytest.raises(ConfigError, match=r"Expected a torch\.nn\.Module"):
        feed_forward(print, ones)


def test_a_member_whose_items_are_lists():
    triples = [[{"x": number}] * 3 for number in range(1, 5)]
    mixed = BatchDataset([NumpyDataset({"x": np.zeros(8, int)}), triples], [2, 1])
    batches = fe.Pipeline(mixed).get_results(num_steps=4)
    assert sorted(sorted(batch["x"]) for batch in batches) == [[0, 0, n, n, n] for n in range(1, 5)]
    with pytest.raises(DataError, match=r"one to one, but give \[1, 3\] samples"):
        BatchDataset([NumpyDataset({"y": [0]}), triples], 1)[0]


def test_an_interleaved_length_counts_an_extension():
    short, long = NumpyDataset({"x": np.arange(3)}), NumpyDataset({"x": np.arange(10, 20)})
    data = InterleaveDataset([ExtendDataset(short, 8), long])
    with fe.Pipeline(data, batch_size=1)("train") as loader:
        assert len(data) == len(list(loader)) == 16
    assert [sample["x"] for sample in data[::2]] == [0, 1, 2, 0, 1, 2, 0, 1]


def test_one_shot_trials(tmp_path):
    for name in ("a/1", "a/2", "b/1", "b/2", "b/3", "c/1", "d/1"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.png").touch()
    data = SiameseDirDataset(tmp_path)
    np.random.seed(0)
    seen = set()
    for _ in range(40):
        anchors, candidates = data.one_shot_trial(3)
        classes = [Path(path).parent.name for path in (anchors[0], *candidates)]
        assert anchors == anchors[:1] * 3
        assert anchors[0] != candidates[0]
        assert classes[0] == classes[1]
        assert len(set(classes)) == 3
        seen |= set(enumerate(classes))
    assert seen == {(place, name) for place in range(4) for name in ("ab" if place < 2 else "abcd")}
    with pytest.raises(ConfigError, match="from 2 to 4"):
        data.one_shot_trial(5)


def test_an_op_dataset_serves_a_loader_with_its_own_sampler():
    data = NumpyDataset({"x": np.arange(12, dtype="uint8").reshape(3, 2, 2), "y": [0, 1, 2]})
    steps = [ops.ExpandDims("x", "x"), ops.HorizontalFlip(image_in="x"), ops.Delete("x", mode="eval")]
    made = pickle.loads(pickle.dumps(fe.OpDataset(data, steps, "train", {"x"})))
    loader = torch.utils.data.DataLoader(made, batch_sampler=[[2], [0, 1]])
    first, second = fe.Pipeline(loader).get_results(num_steps=2)
    assert (list(first), first["x"].tolist(), len(second["x"])) == (["x"], [[[[9], [8]], [[11], [10]]]], 2)
    assert fe.OpDataset(data, steps, "eval")[1] == {"y": 1}
    assert isinstance(fe.OpDataset(data, [ops.RemoveIf(bool, inputs="y")], "train")[1], ops.FilteredData)
    assert fe.OpDataset(BatchDataset([data, data], 3), steps, "eval")[0].count({"y": 2}) == 2
    with pytest.raises(ConfigError, match="only in a Pipeline"):
        fe.OpDataset(data, [ops.Batch(2)], "train")


def test_an_op_datasets_draws_replay_in_a_pipeline():
    data = fe.OpDataset(NumpyDataset({"x": np.full((2, 4, 4), 0.5)}), [ops.GaussianNoise("x", "x")], "train")
    first, again, other = (fe.Pipeline(data, batch_size=2, seed=seed).get_results()["x"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert not np.array_equal(*first)
