"""A script loads only the parts that it uses, and what it gets does not depend on which it asks for first."""

import subprocess
import sys

import pytest

from fepipe import datasets, debug, traces
from fepipe.ops import numpyop


@pytest.mark.parametrize("namespace", [datasets, debug, numpyop, traces])
def test_a_namespace_lists_its_names_and_refuses_others(namespace):
    assert set(namespace.__all__) <= set(dir(namespace))
    with pytest.raises(AttributeError, match=f"'{namespace.__name__}' has no attribute 'Nothing'"):
        namespace.Nothing  # noqa: B018


@pytest.mark.slow
def test_a_plain_run_loads_no_debugging_tool_and_a_users_check_can_replace_a_built_in_one():
    script = """
import sys
import numpy as np
import torch
import fepipe as fe
from fepipe.ops.tensorop import ModelOp
from fepipe.traces import Accuracy

pipeline = fe.Pipeline(fe.datasets.NumpyDataset({"x": np.eye(4, dtype="float32"), "y": np.arange(4)}), batch_size=2)
network = fe.Network([ModelOp(fe.build(lambda: torch.nn.Linear(4, 4), None), "x", "p")])
estimator = fe.Estimator(pipeline, network, 1, traces=Accuracy("y", "p", mode="train"))
estimator.fit()
assert not [name for name in sys.modules if name.startswith("fepipe.debug")]

from fepipe.debug import check_gradients, register_check

@register_check
def can_overfit(probe):
    print("the user's own")

fe.debug.check(estimator)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "the user's own" in done.stdout
