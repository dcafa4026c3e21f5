"""A Cache on disk notices a change however deep it lies in the ops before it."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
from network_kit import framework

import fepipe as fe
from fepipe.datasets import NumpyDataset
from fepipe.ops.numpyop import Cache, LambdaOp

LOG = logging.getLogger(__name__)


def through_helpers(factor):
    def helper(x):
        return x * factor

    for _ in range(40):  # Each is held twice, so a walk of every path would never end.
        helper = lambda x, first=helper, second=helper: first(x)  # noqa: E731
    return helper


def through_settings(factor):
    settings = {"factor": factor}
    for _ in range(20):
        settings = {"inner": settings}

    def scale(x, holder=SimpleNamespace(settings=settings)):  # noqa: B008
        LOG.debug("scaling")
        inner = holder.settings
        while "inner" in inner:
            inner = inner["inner"]
        return x * inner["factor"]

    return scale


def through_layers(factor):
    torch = framework("torch")
    model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    model.weight.fill_(factor)
    for _ in range(8):
        model = torch.nn.Sequential(model)
    return lambda x: model(torch.tensor(x)).numpy()


@pytest.mark.parametrize("make", [through_helpers, through_settings, through_layers])
def test_a_change_deep_inside_an_op(tmp_path, make):
    def value(factor):
        ops = [LambdaOp(make(factor), "x", "x"), Cache(directory=tmp_path)]
        pipeline = fe.Pipeline(NumpyDataset({"x": np.ones((1, 1), "float32")}), batch_size=1, ops=ops, num_process=0)
        with pipeline("train") as loader:
            (batch,) = loader
        return batch["x"].item()

    assert value(2) == 2
    written = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert value(2) == 2 and written == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert value(3) == 3
