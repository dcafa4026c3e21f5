"""A Cache notices a change in a file that an op finds for itself."""

import cv2
import numpy as np
import pytest
from PIL import Image
from pipeline_kit import column, epoch, numbers

import fepipe as fe
from fepipe.ops import numpyop as ops


def write(folder, number, value):
    Image.new("L", (1, 1), value).save(folder / f"{number}.bmp")


def or_zero(path):
    try:
        return np.asarray(Image.open(path))
    except FileNotFoundError:
        return np.zeros((1, 1), "uint8")


READERS = {
    "open": lambda folder: [ops.LambdaOp(lambda id: or_zero(folder / f"{id}.bmp"), "id", "x")],
    "OpenCV": lambda folder: [ops.LambdaOp(lambda id: cv2.imread(f"{folder}/{id}.bmp", 0), "id", "x")],
    "ReadImage": lambda folder: [ops.LambdaOp(lambda id: f"{folder}/{id}.bmp", "id", "x"), ops.ReadImage("x", "x")],
}


def values(chain, cache, **options):
    pipeline = fe.Pipeline(numbers(4), batch_size=3, ops=[*chain, cache], **{"num_process": 0} | options)
    found = [np.ravel(value)[0] for value in column(epoch(pipeline, shuffle=False), "x")]
    pipeline.close()
    return found


@pytest.mark.parametrize(
    ("reader", "workers"), [*((name, 0) for name in READERS), pytest.param("open", 1, marks=pytest.mark.slow)]
)
def test_only_the_sample_whose_file_has_changed_is_made_again(reader, workers, tmp_path):
    log, imread = tmp_path / "log.txt", cv2.imread

    def note(id):
        with log.open("a") as file:
            file.write(str(id))

    def run():
        log.write_text("")
        chain = [ops.LambdaOp(note, "id"), *READERS[reader](tmp_path)]
        return values(chain, ops.Cache(directory=tmp_path / "cache"), num_process=workers), log.read_text()

    for number in range(4):
        write(tmp_path, number, number)
    assert run() == ([0, 1, 2, 3], "0123")
    write(tmp_path, 2, 99)
    assert run() == ([0, 1, 99, 3], "2")
    assert cv2.imread is imread


def test_a_file_that_appears_is_read_also_by_a_cache_in_memory(tmp_path):
    pipeline = fe.Pipeline(numbers(2), batch_size=2, ops=[*READERS["open"](tmp_path), ops.Cache()], num_process=0)
    assert pipeline.get_results()["x"].ravel().tolist() == [0, 0]
    write(tmp_path, 1, 7)
    assert pipeline.get_results()["x"].ravel().tolist() == [0, 7]


def test_a_file_that_an_op_names_and_reads_once_counts_for_every_sample(tmp_path):
    class LookUp(ops.NumpyOp):
        def __init__(self):
            super().__init__("id", "x")
            self.path, self.table = tmp_path / "table.npy", None

        def forward(self, data, state):
            self.table = np.load(self.path) if self.table is None else self.table
            return self.table[data]

    for table in ([1, 2, 3, 4], [5, 6, 7, 8]):
        np.save(tmp_path / "table.npy", table)
        assert values([LookUp()], ops.Cache(directory=tmp_path / "cache")) == table
