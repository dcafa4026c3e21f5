import os
import sys

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Test processes run side by side, and thread pools that spin would only take each other's cores.
for _name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
    os.environ.setdefault(_name, "1")
os.environ.setdefault("MPLBACKEND", "Agg")
# `make test-gpu` chooses another, for tests/device.
os.environ.setdefault("FEPIPE_DEVICE", "cpu")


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
