import numpy as np
import pytest
from PIL import Image
from pipeline_kit import Logged, PrivateNoise, bits, column, epoch, images, numbers, output_of, script

import fepipe as fe
from fepipe.datasets import BatchDataset, DirDataset, NumpyDataset
from fepipe.errors import CheckpointError, ConfigError, FepipeWarning
from fepipe.ops import numpyop as ops


class Scale(ops.NumpyOp):
    def __init__(self, factor=2):
        super().__init__("id", "x")
        self.factor, self.calls = factor, 0

    def forward(self, data, state):
        self.calls += 1
        return np.full(100, data * self.factor)


def make(chain, data=None, **options):
    options = {"batch_size": 5, "num_process": 0, "seed": 0} | options
    return fe.Pipeline(numbers() if data is None else data, ops=chain, **options)


@pytest.fixture(params=["memory", "disk"])
def where(request, tmp_path):
    return {"directory": tmp_path / "cache"} if request.param == "disk" else {}


@pytest.mark.parametrize(
    "data",
    [numbers, Logged, lambda: BatchDataset([numbers(8), numbers(4, 8)], [2, 1])],
    ids=["columns", "own", "batches"],
)
def test_the_ops_before_a_cache_run_once_and_the_batches_are_as_without_it(where, data):
    def scribble(x):
        x += np.random.randint(100)
        return x

    scale, later = Scale(), ops.LambdaOp(scribble, "x", "x")
    cached, plain = make([scale, ops.Cache(**where), later], data()), make([Scale(), later], data())
    cached.get_results()
    for number in (1, 2, 3):
        assert bits(epoch(cached, epoch=number)) == bits(epoch(plain, epoch=number))
    assert scale.calls == 12


def test_a_full_cache_warns_once_and_goes_on_serving_what_it_has(where):
    scale = Scale()
    pipeline = make([scale, ops.Cache(max_bytes=6000, **where)])
    with pytest.warns(FepipeWarning, match="Cache .* is full .* Raise max_bytes") as warned:
        epoch(pipeline)
    assert len(warned) == 1
    for number in (2, 3):
        scale.calls = 0
        assert bits(epoch(pipeline, epoch=number)) == bits(epoch(make(Scale()), epoch=number))
        assert 5 <= scale.calls <= 9
    if where:
        assert sum(path.stat().st_size for path in where["directory"].iterdir()) <= 6000
    scale.factor = 3
    assert bits(epoch(pipeline)) == bits(epoch(make(Scale(3))))


@pytest.mark.parametrize(
    "op",
    [
        ops.RandomCrop(4, 4, image_in="x"),
        ops.Sometimes(ops.HorizontalFlip(image_in="x")),
        ops.LambdaOp(lambda x: x + np.random.rand(), "x", "x"),
        ops.Fuse([PrivateNoise("noise"), ops.ToFloat("x", "x")]),
    ],
)
def test_a_random_op_is_not_frozen(op):
    with pytest.raises(ConfigError, match=r"test_cache.py:\d+\) is random.*Move the Cache before"):
        epoch(make([op, ops.Cache()], images(), on_error="skip"))


def test_ops_that_choose_nothing_may_be_cached():
    chain = [ops.Resize(6, 6, image_in="x"), ops.CenterCrop(4, 4, image_in="x"), ops.HorizontalFlip(image_in="x")]
    chain += [ops.PadIfNeeded(7, 7, image_in="x"), ops.Normalize("x", "x"), ops.Delete("id")]
    pipeline = make([*chain, ops.Cache()], images())
    assert bits(epoch(pipeline)) == bits(epoch(pipeline)) == bits(epoch(make(chain, images())))


def test_nothing_stale_is_served_after_an_op_or_a_value_changes(where):
    data, offsets, scale = numbers(), {"by": 0}, Scale()
    pipeline = make([scale, ops.LambdaOp(lambda x: x[0] + offsets["by"], "x", "x"), ops.Cache(**where)], data)

    def first():
        return column(epoch(pipeline, shuffle=False), "x")[:2]

    assert first() == [0, 2]
    scale.factor = 3
    assert first() == [0, 3]
    offsets["by"] = 10
    assert first() == [10, 13]
    pipeline.ops[1].fn = lambda x: x[0] - offsets["by"]
    assert first() == [-10, -7]
    data[0] = {"id": 100}
    assert first() == [290, -7]


@pytest.mark.parametrize("count", [0, None, pytest.param(2, marks=pytest.mark.slow)])
def test_nothing_stale_is_served_after_a_file_changes(where, tmp_path, count):
    (folder := tmp_path / "pictures").mkdir()
    for number in range(7):
        Image.new("L", (2, 2), number).save(folder / f"{number}.bmp")
    data = NumpyDataset({"x": [f"{number}.bmp" for number in range(7)]})
    pipeline = make([ops.ReadImage("x", "x", parent_path=folder), ops.Cache(**where)], data, num_process=count)
    for value in (3, 99):
        assert [image[0][0][0] for image in column(epoch(pipeline, shuffle=False), "x")] == [0, 1, 2, value, 4, 5, 6]
        Image.new("L", (2, 2), 99).save(folder / "3.bmp")
    pipeline.close()


@pytest.mark.slow
def test_what_workers_made_is_served_to_a_later_process_from_disk(tmp_path):
    body = """
        def square(number):
            os.write(1, b"made ")
            return number ** POWER
        POWER = int(sys.argv[1])
        chain = [LambdaOp(square, "id", "x"), Cache(directory="kept")]
        pipeline = fe.Pipeline(numbers, batch_size=4, ops=chain, num_process=int(sys.argv[2]))
        print(sum(int(batch["x"].sum()) for _ in range(2) for batch in pipeline("train")))
    """
    command = script(tmp_path, body)
    assert output_of([*command, "2", "2"], cwd=tmp_path) == "made " * 12 + "1012"
    damaged = next((tmp_path / "kept").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:40])
    assert output_of([*command, "2", "0"], cwd=tmp_path) == "made 1012"
    assert output_of([*command, "1", "0"], cwd=tmp_path) == "made " * 12 + "132"


def test_a_damaged_file_before_a_cache_is_skipped_in_every_epoch(tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    (tmp_path / "b.png").write_bytes(b"no picture")
    pipeline = make([ops.ReadImage("x", "x"), ops.Cache()], DirDataset(tmp_path), on_error="skip")
    for number in (1, 2):
        with pytest.warns(FepipeWarning, match="b.png"):
            assert [len(batch["x"]) for batch in epoch(pipeline, epoch=number)] == [1]


def test_a_cache_in_the_wrong_place_or_with_the_wrong_values_says_so(tmp_path):
    with pytest.raises(ConfigError, match="must come before Batch"):
        epoch(make([ops.Batch(), ops.Cache()]))
    with pytest.raises(ConfigError, match="both active"):
        epoch(make([ops.Cache(), ops.Cache()]))
    with pytest.raises(ConfigError, match="cannot stand inside Sometimes"):
        ops.Sometimes(ops.Cache())
    with pytest.raises(CheckpointError, match=r"(?s)x is a range.*Cache \(declared.*Without a directory"):
        epoch(make([ops.LambdaOp(range, "id", "x"), ops.Cache(directory=tmp_path)]))
