"""What all NumpyOps have in common, the meta ops, and the ways of looking at them."""

import numpy as np
import pytest
from PIL import Image
from pipeline_kit import Logged, bits, column, epoch, images, numbers

import fepipe as fe
from fepipe.errors import ConfigError, DataError
from fepipe.ops import numpyop as ops


def add(amount, **options):
    return ops.LambdaOp(lambda value: value + amount, "id", "id", **options)


def changes(chain, count=2000):
    return np.array(
        column(epoch(fe.Pipeline(numbers(count), batch_size=64, ops=chain, seed=0), shuffle=False))
    ) - range(count)


def test_forward_gets_its_inputs_in_the_form_that_they_were_declared_in():
    seen = []

    class Spy(ops.NumpyOp):
        def forward(self, data, state):
            seen.append((data, state["mode"]))
            return 1, 2

    sample = {"a": 5}
    assert Spy("a", "b").transform(sample) == {"a": 5, "b": (1, 2)}
    assert Spy(["a"], ["b", "c"]).transform(sample, "eval") == {"a": 5, "b": 1, "c": 2}
    assert Spy().transform(sample) == sample == {"a": 5}
    assert seen == [(5, "train"), ([5], "eval"), (None, "train")]


def test_an_op_can_neither_alter_the_dataset_nor_an_earlier_result():
    data, buffer = images(4), np.zeros(1)
    before = data["x"].copy()

    def reuse(id):
        buffer[:] = id
        return buffer

    chain = [ops.LambdaOp(lambda x: x.fill(0), "x"), ops.LambdaOp(reuse, "id", "own")]
    batch = fe.Pipeline(data, batch_size=4, ops=chain).get_results()
    assert np.array_equal(batch["x"], before) and batch["own"].ravel().tolist() == [0, 1, 2, 3]
    batch["x"][:] = 0
    assert np.array_equal(data["x"], before)


def test_transform_gives_a_batch_of_one_for_the_mode():
    pipeline = fe.Pipeline(ops=[add(1, mode="!train"), ops.RemoveIf(lambda id: id > 5, inputs="id"), ops.Delete("z")])
    sample = {"id": 5, "x": np.ones((2, 3)), "name": "a", "z": 0}
    assert bits(pipeline.transform(sample, "train")) == bits(
        {"id": np.array([5]), "x": np.ones((1, 2, 3)), "name": ["a"]}
    )
    assert pipeline.transform(sample, "infer") == ops.FilteredData()


@pytest.mark.parametrize("wrap", [add, lambda amount: ops.Fuse([add(amount), ops.ToArray("id", "id")])])
def test_sometimes_and_one_of_keep_to_their_probabilities(wrap):
    assert changes(ops.Sometimes(wrap(1), 0.2)).mean() == pytest.approx(0.2, abs=0.03)
    shares = np.bincount(changes(ops.OneOf(wrap(0), wrap(1), wrap(2), probs=[0.7, 0, 0.3]))) / 2000
    assert shares[1] == 0 and shares[0] == pytest.approx(0.7, abs=0.03)


def test_repeat_counts_or_asks_and_draws_anew_each_turn():
    assert ops.Repeat(add(1), 3).transform({"id": 0}) == {"id": 3}
    assert ops.Repeat(add(1), lambda id: id < 7).transform({"id": 0}) == {"id": 7}
    assert ops.Repeat(add(1), lambda id: id < 7, max_iter=4).transform({"id": 0}) == {"id": 4}
    assert set(changes(ops.Repeat(ops.Sometimes(add(1)), 3), 100)) == {0, 1, 2, 3}


@pytest.mark.parametrize("size", [1, 12])
def test_a_temporary_key_stays_inside_its_fuse(size):
    detour = ops.Fuse([ops.InvertImg("x", "id"), ops.InvertImg("id", "x"), ops.Delete("id")])
    batches = epoch(fe.Pipeline(images(), batch_size=size, ops=ops.Sometimes(detour), seed=0), shuffle=False)
    assert column(batches) == list(range(12)) and column(batches, "x") == images()["x"].tolist()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.Sometimes(add(1), 1.5), "prob must be a number from 0 to 1"),
        (lambda: ops.Sometimes(ops.Delete("id")), "Put the Delete after it"),
        (lambda: ops.Sometimes([add(1), add(2)]), "use Fuse"),
        (lambda: ops.Cache(directory=__file__), "is a file"),
        (lambda: ops.OneOf(), "at least one op"),
        (lambda: ops.OneOf(add(1), ops.Minmax("x", "x")), "must agree on inputs"),
        (lambda: ops.OneOf(add(1), add(2), probs=[0.5, 0.6]), "sum to 1"),
        (lambda: ops.OneOf(add(1), add(2), probs=0.5), "one share for each of the 2 ops"),
        (lambda: ops.Fuse([add(1, mode="train"), add(2)]), "must agree on mode"),
        (lambda: ops.Repeat(add(1), 0), "repeat must be"),
        (lambda: ops.Batch(pad_value=0, collate_fn=dict), "not both"),
        (lambda: ops.Batch(drop_last="no"), "drop_last must be"),
    ],
)
def test_wrong_arguments_fail_when_the_op_is_made(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_filters_shorten_the_epoch_or_draw_replacements():
    def odd_ones(replacement):
        remove = ops.RemoveIf(lambda id: id % 2 == 0, replacement, "id")
        return [
            batch["id"].tolist() for batch in fe.Pipeline(numbers(6), batch_size=2, ops=remove)("train", shuffle=False)
        ]

    assert odd_ones(False) == [[1, 3], [5]]
    assert odd_ones(True) == [[1, 3], [5, 1], [3, 5]]


def test_ops_after_batch_see_whole_batches():
    class Double(ops.NumpyOp):
        def forward(self, data, state):
            return 2 * int(data)

    chain = [ops.Batch(5, drop_last=True), Double("id", "id"), ops.LambdaOp(np.sum, "id", "total")]
    assert [batch["total"] for batch in epoch(fe.Pipeline(numbers(), ops=chain), shuffle=False)] == [20, 70]


def test_inspect_shows_every_stage_also_up_to_a_failure(capsys):
    chain = [ops.CenterCrop(4, 4, image_in="x"), ops.Sometimes(ops.InvertImg("x", "x"), 0), ops.Minmax("x", "x")]
    stages = fe.Pipeline(images(), ops=chain).inspect(3).stages
    assert np.array_equal(stages[0].values["x"], images()["x"][3])
    assert [(stage.facts["x"].shape[0], stage.facts["x"].dtype, stage.note) for stage in stages] == [
        (8, "uint8", ""),
        (4, "uint8", ""),
        (4, "uint8", "skipped"),
        (4, "float32", ""),
    ]
    assert "0 .. 1" in capsys.readouterr().out
    with pytest.raises(ZeroDivisionError):
        fe.Pipeline(images(), ops=[*chain, ops.LambdaOp(lambda: 1 / 0)]).inspect()
    assert "3 Minmax" in capsys.readouterr().out


def test_an_inspection_draws_the_image_at_each_stage(tmp_path):
    pipeline = fe.Pipeline(images(), ops=[ops.Rotate(image_in="x"), ops.ChannelTranspose("x", "x")])
    pipeline.inspect().show(tmp_path / "stages.png")
    width, height = Image.open(tmp_path / "stages.png").size
    assert width > 2 * height
    with pytest.raises(DataError, match="no image to draw under 'id'"):
        pipeline.inspect().show(key="id")


def test_benchmark_counts_steps_samples_and_each_ops_visits(capsys):
    result = fe.Pipeline(Logged(20), batch_size=4, ops=[add(1), ops.Batch(), add(2)]).benchmark(log_interval=2)
    assert (result.steps, result.samples) == (5, 20)
    assert {op.op: op.visits for op in result.ops} == {"dataset": 20, "1 LambdaOp": 20, "3 LambdaOp": 5, "batching": 20}
    assert sum(op.share for op in result.ops) == pytest.approx(1)
    assert capsys.readouterr().out.count("fepipe-Benchmark") == 2


def test_explain_tells_what_is_fused_and_where_it_runs():
    chain = [
        ops.RandomCrop(4, 4, image_in="x"),
        ops.Sometimes(ops.InvertImg("x", "x")),
        ops.Rotate(image_in="x"),
        add(1),
    ]
    lines = fe.Pipeline(images(), batch_size=4, ops=chain, num_process=2).explain().splitlines()
    assert ["fused pass 1" in line for line in lines[3:7]] == [True, True, False, False]
    assert "your code" in lines[6] and "2 worker processes" in lines[-1]
    assert "fused" not in fe.Pipeline(images(), ops=chain, fuse=False).explain()


@pytest.mark.parametrize("op", [ops.HorizontalFlip(image_in="x"), ops.Resize(8, 8, image_in="x"), ops.Blur("x", "x")])
def test_an_image_with_its_channels_first_is_refused(op):
    with pytest.raises(fe.errors.ShapeError, match=r"\(3, 32, 32\).* 32 channels.*ChannelTranspose"):
        op.transform({"x": np.zeros((3, 32, 32), "uint8")})
    op.transform({"x": np.zeros((3, 3, 200), "uint8")})
