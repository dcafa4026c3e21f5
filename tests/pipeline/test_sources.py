from collections import deque

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from PIL import Image
from pipeline_kit import Logged, bits, column, epoch, numbers

import fepipe as fe
from fepipe import datasets
from fepipe.backends import to_tensor
from fepipe.errors import ConfigError, DataError
from fepipe.ops import numpyop as ops
from fepipe.schedule import EpochScheduler, RepeatScheduler


def class_folders(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        for number in range(3):
            Image.new("RGB", (2, 2)).save(root / name / f"{number}.png")
    return root


def table():
    return pd.DataFrame({"id": range(6), "name": list("abcdef")})


def written(path, write):
    write(path)
    return path


SOURCES = {
    "Numpy": lambda _: datasets.NumpyDataset({"id": np.arange(6), "name": list("abcdef")}),
    "CSV": lambda root: datasets.CSVDataset(written(root / "t.csv", lambda path: table().to_csv(path, index=False))),
    "Pickle": lambda root: datasets.PickleDataset(written(root / "t.pkl", table().to_pickle)),
    "Dir": lambda root: datasets.DirDataset(class_folders(root, "a", "b")),
    "LabeledDir": lambda root: datasets.LabeledDirDataset(class_folders(root, "a", "b")),
    "Combined": lambda _: datasets.CombinedDataset([numbers(2), numbers(4, 2)]),
    "list": lambda _: [{"id": number, "box": [number, 1.5]} for number in range(6)],
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_an_epoch_holds_each_item_once_and_only_training_is_shuffled(make, tmp_path):
    data = make(tmp_path)
    pipeline = fe.Pipeline(data, data, batch_size=4, seed=0)
    for key in data[0]:
        expected = [np.asarray(data[index][key]).tolist() for index in range(6)]
        assert column(epoch(pipeline, "eval"), key) == expected
        shuffled = column(epoch(pipeline), key)
        assert sorted(shuffled) == sorted(expected) and shuffled != expected
    assert len(pipeline("train")) == 2


def test_a_data_frame_is_a_dataset():
    batch = fe.Pipeline(table(), batch_size=2).get_results()
    assert bits(batch) == bits({"id": np.arange(2), "name": ["a", "b"]})


def test_siamese_pairs_repeat_with_the_seed(tmp_path):
    data = datasets.SiameseDirDataset(class_folders(tmp_path, "a", "b"))
    first, second = (epoch(fe.Pipeline(data, batch_size=6, seed=0))[0] for _ in range(2))
    assert bits(first) == bits(second)
    assert first["y"].tolist() == [a[:-5] == b[:-5] for a, b in zip(first["x_a"], first["x_b"], strict=True)]


@pytest.mark.parametrize("count", [0, None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_generator_runs_on_across_epochs_with_no_sample_lost_or_doubled(count):
    data = datasets.GeneratorDataset(({"id": np.array(number)} for number in range(100)), 10)
    pipeline = fe.Pipeline(data, batch_size=3, ops=ops.ToArray("id", "id"), num_process=count)
    assert column(epoch(pipeline) + epoch(pipeline, epoch=2, steps_per_epoch=2) + epoch(pipeline)) == list(range(26))
    pipeline.close()


def test_an_extended_dataset_and_steps_per_epoch_go_round_the_data():
    extended = fe.Pipeline(datasets.ExtendDataset(numbers(4), 9), batch_size=4)
    assert column(epoch(extended, shuffle=False)) == [0, 1, 2, 3, 0, 1, 2, 3, 0]
    pipeline = fe.Pipeline(numbers(5), batch_size=2)
    assert column(epoch(pipeline, shuffle=False, steps_per_epoch=4)) == [0, 1, 2, 3, 4, 0, 1, 2]
    assert column(epoch(pipeline, shuffle=False, steps_per_epoch=1)) == [0, 1]


def test_items_that_are_batches_are_kept_together():
    mixed = datasets.BatchDataset([numbers(6), numbers(2, 100)], [2, 1])
    assert [sorted(batch["id"] >= 100) for batch in epoch(fe.Pipeline(mixed, batch_size=50))] == [[0, 0, 1]] * 3
    for size in (None, 50):
        pipeline = fe.Pipeline([[{"id": 0}, {"id": 1}], [{"id": 2}], [{"id": 3}]], batch_size=size)
        assert [batch["id"].tolist() for batch in epoch(pipeline, shuffle=False)] == [[0, 1], [2], [3]]


def test_without_a_batch_size_items_come_as_copies_of_themselves():
    data = datasets.NumpyDataset({"x": [np.zeros(size) for size in (3, 2, 4, 1, 5)]})
    batches = epoch(fe.Pipeline(data), shuffle=False)
    assert [len(batch["x"]) for batch in batches] == [3, 2, 4, 1, 5]
    for batch in batches:
        batch["x"] += 1
    assert not any(data[index]["x"].any() for index in range(5))


def test_interleaved_datasets_take_turns_with_their_own_ops():
    data = datasets.InterleaveDataset({"a": numbers(9), "b": numbers(9, 100)}, ["a", "a", "b"])
    chain = [ops.LambdaOp(np.negative, "id", "id", ds_id="b"), ops.Batch(1, ds_id="b")]
    pipeline = fe.Pipeline(data, batch_size=2, ops=chain)
    batches = [batch["id"].tolist() for batch in epoch(pipeline, shuffle=False)]
    assert batches == [[0, 1], [2, 3], [-100], [4, 5], [6, 7], [-101]] and len(pipeline("train")) == 6
    assert pipeline.inspect(1).stages[-1].values == {"id": 1}
    assert pipeline.inspect(1, ds_id="b").stages[-1].values == {"id": -101}


def test_named_and_scheduled_data_batch_sizes_and_ops():
    pipeline = fe.Pipeline(
        {"a": numbers(2), "b": EpochScheduler({1: None, 2: numbers(2, 10)})},
        batch_size=RepeatScheduler([1, 2]),
        ops=EpochScheduler({1: None, 2: ops.LambdaOp(np.negative, "id", "id", ds_id="!a")}),
    )
    assert [pipeline.get_ds_ids(number, "train") for number in (1, 2)] == [["a"], ["a", "b"]]
    assert [batch["id"].tolist() for batch in epoch(pipeline, shuffle=False)] == [[0], [1]]
    assert [batch["id"].tolist() for batch in pipeline.get_results(epoch=2, num_steps=9)] == [[0, 1], [-10, -11]]


def test_tuples_need_keys():
    data = [(np.zeros(2), 1), (np.ones(2), 0)]
    assert fe.Pipeline(data, batch_size=2, keys=("x", "y")).get_results()["y"].tolist() == [1, 0]
    with pytest.raises(ConfigError, match=r"tuple of 2 values.*keys=\('x', 'y'\)"):
        fe.Pipeline(data, batch_size=2).get_results()


def test_variable_lengths_are_padded_or_collated():
    data = [{"x": [1] * size} for size in (1, 3, 0)]
    padded = fe.Pipeline(data, ops=ops.Batch(3, pad_value=-1)).get_results()
    assert padded["x"].tolist() == [[1, -1, -1], [1, 1, 1], [-1, -1, -1]]
    joined = ops.Batch(3, collate_fn=lambda samples: {"sizes": np.array([len(sample["x"]) for sample in samples])})
    assert fe.Pipeline(data, ops=joined).get_results()["sizes"].tolist() == [1, 3, 0]


def test_sparse_data_is_refused_by_name_until_an_op_makes_it_dense():
    matrix = scipy.sparse.csr_matrix(np.eye(3))
    with pytest.raises(ConfigError, match=r"sparse \(csr_matrix\).*toarray"):
        fe.Pipeline(matrix)
    rows = [{"x": matrix[row]} for row in range(3)]
    with pytest.raises(DataError, match=r"(?s)Sparse data \(csr_matrix\).*'x'"):
        fe.Pipeline(rows, batch_size=3).get_results()
    dense = fe.Pipeline(rows, batch_size=3, ops=ops.LambdaOp(lambda x: x.toarray()[0], "x", "x")).get_results()
    assert np.array_equal(dense["x"], np.eye(3))


def test_labels_must_mean_the_same_in_every_split(tmp_path):
    train = datasets.LabeledDirDataset(class_folders(tmp_path / "train", "ant", "bee", "cat"))
    folder = class_folders(tmp_path / "eval", "ant", "cat")
    with pytest.raises(DataError, match=r"'cat' is 2 and 1.*Only in train_data: 'bee'.*label_mapping"):
        fe.Pipeline(train, datasets.LabeledDirDataset(folder))
    pipeline = fe.Pipeline(train, datasets.LabeledDirDataset(folder, label_mapping=train.mapping), batch_size=6)
    assert pipeline.get_results("eval")["y"].tolist() == [0, 0, 0, 2, 2, 2]


def test_a_one_shot_loader_gets_back_untouched_what_was_looked_at():
    pipeline = fe.Pipeline({"id": np.array([number]), "name": np.array(["a"])} for number in range(4))
    for _ in range(2):
        pipeline.get_results()["id"] += 50
    assert pipeline.scan(verbose=False).ok
    assert column(epoch(pipeline, steps_per_epoch=3) + epoch(pipeline)) == [0, 1, 2, 3]
    with pytest.raises(DataError, match="can be read only once"):
        epoch(pipeline)


def test_torch_datasets_and_loaders():
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    tensors = TensorDataset(torch.arange(10.0).reshape(5, 2), torch.arange(5))
    expected = bits({"x": np.arange(4, dtype="float32").reshape(2, 2), "id": np.arange(2)})
    assert bits(fe.Pipeline(tensors, batch_size=2, keys=("x", "id")).get_results()) == expected
    plain = fe.Pipeline(DataLoader(tensors, 2), keys=("x", "id"))
    assert bits(plain.get_results()) == expected
    assert column(epoch(plain, steps_per_epoch=5)) == [0, 1, 2, 3, 4, 0, 1, 2, 3]
    assert [len(plain("train", steps_per_epoch=steps)) for steps in (None, 2, 5)] == [3, 2, 5]
    pipeline, before = fe.Pipeline(DataLoader(Logged(), 4, shuffle=True), seed=0), torch.get_rng_state()
    assert bits(epoch(pipeline)) == bits(epoch(pipeline)) != bits(epoch(pipeline, epoch=2))
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(ConfigError, match="DataLoader gives ready batches"):
        fe.Pipeline(DataLoader(tensors), batch_size=2)


def test_tf_data():
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices({"id": np.arange(5), "name": list("abcdé")}).batch(3)
    expected = [{"id": np.arange(3), "name": ["a", "b", "c"]}, {"id": np.arange(3, 5), "name": ["d", "é"]}]
    assert bits(epoch(fe.Pipeline(data))) == bits(expected)
    assert len(epoch(fe.Pipeline(data.repeat()), steps_per_epoch=7)) == 7


def test_transform_takes_a_backend_by_its_full_name(backend):
    found = fe.Pipeline().transform({"x": np.ones(2)}, "infer", target_type=backend)["x"]
    assert type(found).__module__.startswith(backend)
    assert type(to_tensor(np.ones(2), backend)) is type(found)


@pytest.mark.parametrize("size", [None, 2, 50])
def test_the_length_of_a_loader_counts_items_that_are_batches(size):
    items = [[{"id": 0}, {"id": 1}], [{"id": 2}], [{"id": 3}]]
    for data, count in ((items, 3), ({"a": items, "b": items}, 6), (datasets.InterleaveDataset([items, items]), 6)):
        with fe.Pipeline(data, batch_size=size)("train") as loader:
            assert len(loader) == count == sum(1 for _ in loader) == len(loader)


def test_asking_for_the_length_loads_no_sample_twice_and_leaves_errors_to_the_loop():
    data = Logged(5)
    with fe.Pipeline(data, batch_size=2, num_process=0)("train", shuffle=False) as loader:
        assert len(loader) == len(loader) == 3
        assert column(loader) == data.loads == [0, 1, 2, 3, 4]
    with fe.Pipeline(data, batch_size=2, ops=ops.LambdaOp(len, "id", "n"))("train") as loader:
        assert len(loader) == 3
        with pytest.raises(TypeError, match="has no len"):
            next(iter(loader))


def test_a_dataset_may_hold_an_open_hdf5_file(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["id"] = np.arange(4)
        assert column(epoch(fe.Pipeline(file["id"], batch_size=3, keys="id", num_process=0), shuffle=False)) == [
            0,
            1,
            2,
            3,
        ]


def test_data_frames_are_read_by_place_inside_other_datasets():
    frame = pd.DataFrame({"id": [5, 6]}, index=[1, 0])
    for data in (datasets.CombinedDataset([frame, frame]), datasets.ExtendDataset(frame, 4)):
        assert column(epoch(fe.Pipeline(data, batch_size=3), shuffle=False)) == [5, 6, 5, 6]


def test_a_table_of_bools_and_floats_is_one_array():
    table = pd.get_dummies(pd.DataFrame({"size": [0.5, 2.0], "kind": ["a", "b"]}))
    for values in (table, table.to_numpy()):
        batch = fe.Pipeline(datasets.NumpyDataset({"x": values}), batch_size=2).get_results()
        assert bits(batch["x"]) == bits(np.array([[0.5, 1, 0], [2, 0, 1]]))


def test_a_column_may_be_a_tensor_with_gradients_but_not_a_sparse_one():
    import torch

    assert datasets.NumpyDataset({"x": torch.ones(2, requires_grad=True)})["x"].tolist() == [1, 1]
    with pytest.raises(ConfigError, match="'x' is a sparse tensor"):
        datasets.NumpyDataset({"x": torch.eye(2).to_sparse()})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train_data": pd.Series([1, 2], index=[1, 0])}, "Series is not a dataset"),
        ({"train_data": {"x": pd.Series([1, 2])}}, "For columns, use NumpyDataset"),
        ({"train_data": (numbers(), numbers())}, "tuple of datasets"),
        ({"train_data": [(1, 2)], "keys": ("x", "x")}, "a name of its own"),
    ],
)
def test_what_only_resembles_a_dataset_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        fe.Pipeline(**arguments)


def test_asking_for_the_length_takes_nothing_from_a_generator():
    pipeline = fe.Pipeline(datasets.GeneratorDataset(({"id": n} for n in range(9)), 4), batch_size=2)
    assert len(pipeline("train")) == 2
    assert column(epoch(pipeline)) == [0, 1, 2, 3]


def test_all_the_splits_of_a_dataset_dict_are_not_trained_on_unasked():
    splits = type("DatasetDict", (dict,), {})(train=numbers(), test=numbers())
    with pytest.raises(ConfigError, match="'test', 'train' would be trained on"):
        fe.Pipeline(splits)
    assert fe.Pipeline(dict(splits)).get_ds_ids(1, "train") == ["train", "test"]


def test_a_column_may_be_any_sequence():
    assert datasets.NumpyDataset({"id": deque([3, 4])})["id"].tolist() == [3, 4]


@pytest.mark.parametrize("from_loader", [True, False])
def test_bfloat16_tensors_arrive_as_float32(backend, from_loader):
    values = np.array([[0.5, -2], [3, 256]], np.float32)
    tensor = fe.backends.cast(to_tensor(values, backend), "bfloat16")
    source = iter([{"x": tensor}]) if from_loader else [{"x": row} for row in tensor]
    batch = fe.Pipeline(source, batch_size=None if from_loader else 2, num_process=0).get_results()
    np.testing.assert_array_equal(batch["x"], values, strict=True)
