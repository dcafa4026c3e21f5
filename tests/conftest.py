import ctypes
import gc
import os
import platform
import runpy
import sys
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Test processes run side by side, and thread pools that spin would only take each other's cores.
for _name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
    os.environ.setdefault(_name, "1")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# `make test-gpu` chooses another, for tests/device.
os.environ.setdefault("FEPIPE_DEVICE", "cpu")

# The tests start hundreds of interpreters. Without cached byte-code, each would compile fepipe again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
_STARTUP = Path(__file__).parent / "kits" / "startup"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_STARTUP)]))
runpy.run_path(str(_STARTUP / "sitecustomize.py"))

_LONGEST = ("/test_corpus.py", "/test_pretrained.py", "/replicated/", "/test_samples.py", "/test_resume.py")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def pytest_itemcollected(item):
    if item.get_closest_marker("slow_on_tensorflow") and "tensorflow" in item.name.partition("[")[2]:
        item.add_marker("slow")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Hand out the longest files first, so that no core is left to finish one alone."""
    items.sort(key=lambda item: not any(part in item.nodeid for part in _LONGEST))


@pytest.fixture(scope="module", autouse=True)
def garbage_is_collected():
    """Free each file's models and graphs, and spare later collections the walk over what stays."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def tensorflow_is_unseeded():
    """Leave TensorFlow as a new process has it. Its global seed changes even the shuffles that have their own."""
    yield
    if tf := sys.modules.get("tensorflow"):
        from tensorflow.python.framework.config import disable_op_determinism

        disable_op_determinism()
        tf.random.set_seed(None)


@pytest.fixture(scope="module")
def reused_memory():
    """Have malloc keep what is freed. A large model would spend a quarter of its time on getting fresh pages."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    yield
    libc.mallopt(_M_MMAP_MAX, 65536)
    libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
    libc.malloc_trim(0)


@pytest.fixture(params=["torch", "tensorflow"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def seed_is_put_back(monkeypatch):
    """Keep one test's `enable_deterministic` from seeding the Pipelines of the next, or choosing its kernels."""
    monkeypatch.setattr("fepipe._core.seeds._deterministic_seed", None)
    yield
    if (torch := sys.modules.get("torch")) and torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)
