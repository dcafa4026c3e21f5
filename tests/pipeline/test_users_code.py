"""A user's code is replayed however it holds its generators, and wherever it and the frameworks are installed."""

import importlib
import os
import sys
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
from pipeline_kit import Logged, bits, column, epoch, numbers

import fepipe as fe
from fepipe._core import machine
from fepipe._core.files import is_library_file
from fepipe._pipeline import _transport as transport
from fepipe.errors import DataError, FepipeWarning
from fepipe.ops import numpyop as ops


class Slotted:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = np.random.default_rng()


HOLDERS = {
    "long list": (lambda: [np.random.default_rng() for _ in range(65)], lambda held: held[-1]),
    "long dict": (lambda: {n: Slotted() for n in range(200)}, lambda held: held[77].generator),
    "one among many": (lambda: [*range(501), np.random.default_rng(), *range(500)], lambda held: held[501]),
    "deque": (lambda: deque([np.random.default_rng()]), lambda held: held[0]),
}


def draws(op, **options):
    return column(epoch(fe.Pipeline(numbers(4), batch_size=2, ops=op, num_process=0, seed=0, **options)), "x")


@pytest.mark.parametrize(("make", "pick"), HOLDERS.values(), ids=HOLDERS)
def test_a_generator_is_seeded_in_any_container(make, pick):
    def run():
        held = make()
        return draws(ops.LambdaOp(lambda: pick(held).random(), outputs="x"))

    assert (first := run()) == run()
    assert len(set(first)) == 4


def test_more_generators_than_can_be_seeded_are_reported():
    held = [np.random.default_rng(n) for n in range(1001)]
    with pytest.warns(FepipeWarning, match="holds 1,001 random generators"):
        draws(ops.LambdaOp(lambda: held[0].random(), outputs="x"))


INSTALLED = """
import numpy as np
from fepipe.ops.numpyop import NumpyOp
from team_ops import shared

class Mixin:
    def noise(self):
        return shared.generator.random()

class Jitter(Mixin, NumpyOp):
    generator = np.random.default_rng()
    def forward(self, data, state):
        return self.generator.random() + self.noise()

class Noise:
    generator = np.random.default_rng()
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return {"x": self.generator.random()}
"""


def test_an_installed_op_or_dataset_is_replayed(tmp_path, monkeypatch):
    (package := tmp_path / "site-packages" / "team_ops").mkdir(parents=True)
    (package / "__init__.py").write_text(INSTALLED)
    (package / "shared.py").write_text("import numpy as np\ngenerator = np.random.default_rng()\n")
    monkeypatch.syspath_prepend(package.parent)

    def run():
        try:
            module = importlib.import_module("team_ops")
            assert is_library_file(module.__file__)
            return draws(module.Jitter(outputs="x")), bits(epoch(fe.Pipeline(module.Noise(), batch_size=2, seed=0)))
        finally:
            del sys.modules["team_ops"], sys.modules["team_ops.shared"]

    assert run() == run()


def test_a_framework_is_no_users_code_wherever_it_lies(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", SimpleNamespace(__file__="/layer/keras/__init__.py"))
    assert is_library_file("/layer/keras/src/models.py")
    assert is_library_file("/nix/store/abc/lib/python3.11/site-packages/peft/model.py")
    assert not is_library_file("/layer/keras_job.py")


def test_torchs_generators_are_put_back_under_another_default_device():
    import torch

    pipeline = fe.Pipeline(Logged(), batch_size=4, num_process=0, seed=0)
    with torch.device("meta"):
        found = bits(epoch(pipeline))
    assert found == bits(epoch(pipeline))


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize(("other", "name"), [("float32", "float"), ("uint16", "16-bit")])
def test_pixels_on_two_scales_are_refused_at_any_batch_size(other, name, batch_size):
    data = [{"x": np.ones((2, 2), dtype)} for dtype in ("uint8", other)]
    with pytest.raises(DataError, match=f"'x' is 8-bit in sample 0 .* but {name} in sample 1 .*ToFloat"):
        epoch(fe.Pipeline(data, batch_size=batch_size), shuffle=False)


def test_numbers_of_several_dtypes_keep_their_values():
    data = [{"x": np.array([1, 300])}, {"x": np.float32([0.5, 2])}, {"x": np.float64([0.1, 3])}]
    assert fe.Pipeline(data, batch_size=3).get_results()["x"].tolist() == [[1, 300], [0.5, 2], [0.1, 3]]


def test_an_array_goes_to_a_worker_in_pieces(monkeypatch):
    def limited(call, size):
        def checked(descriptor, data, offset):
            assert size(data) <= 1000
            return call(descriptor, data, offset)

        return checked

    monkeypatch.setattr(transport, "_LARGEST_CALL_BYTES", 1000)
    monkeypatch.setattr(os, "pwrite", limited(os.pwrite, len))
    monkeypatch.setattr(os, "preadv", limited(os.preadv, lambda views: len(views[0])))
    with transport.nameless_file() as file:
        transport.write(file.fileno(), transport.encode(array := np.arange(1234), returning=True))
        np.testing.assert_array_equal(transport.read(file.fileno()), array)


def test_free_memory_is_measured_off_linux_too(monkeypatch):
    import psutil

    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5 * 2**30))
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="darwin"))
    assert machine.free_memory() == 5 * 2**30


@pytest.mark.slow
def test_workers_see_changed_settings_in_a_module_that_also_holds_a_lock(tmp_path, monkeypatch):
    (tmp_path / "locked_ops.py").write_text(
        "import threading\nLOCK, FACTOR = threading.Lock(), 1\n"
        "def scale(id):\n    with LOCK:\n        return FACTOR * id\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("locked_ops")
    module.FACTOR = 10
    pipeline = fe.Pipeline(numbers(3), batch_size=3, ops=ops.LambdaOp(module.scale, "id", "x"), num_process=1)
    try:
        assert column(epoch(pipeline, shuffle=False), "x") == [0, 10, 20]
    finally:
        pipeline.close()
        del sys.modules["locked_ops"]
