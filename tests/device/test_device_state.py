"""An op or Trace that keeps what `load_state_dict` gives it has its tensors where it can use them."""

import pytest
from device_kit import DEVICE
from kit import blobs, classifier, mlp
from network_kit import framework

import fepipe as fe
from fepipe._core import store
from fepipe.ops.tensorop import TensorOp
from fepipe.traces import RestoreWizard, Trace


class Keeps:
    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Centre(Keeps, TensorOp):
    def build(self, framework_name, device=None):
        torch = framework("torch")
        self.state = {"mean": torch.zeros(4, device=device), "steps": torch.zeros(())}

    def forward(self, x, state):
        self.state = {"mean": 0.5 * (self.state["mean"] + x.mean(0)), "steps": self.state["steps"] + 1}
        return x - self.state["mean"]


class Average(Keeps, Trace):
    def on_begin(self, data):
        self.weight = self.system.network.models[0][0].weight
        self.state = {"mean": self.weight.detach().clone()}

    def on_batch_end(self, data):
        self.state["mean"].lerp_(self.weight.detach(), 0.5)


def run(folder, epochs, device):
    model, op, trace = fe.build(lambda: mlp("torch"), "sgd", device=device), Centre("x", "x"), Average()
    network, pipeline = fe.Network([op, *classifier(model).ops]), fe.Pipeline(blobs(8), batch_size=4, seed=0)
    fe.Estimator(pipeline, network, epochs, traces=[trace, RestoreWizard(folder)], log_steps=None).fit()
    return [op.state["mean"], trace.state["mean"], op.state["steps"]]


def assert_as_unbroken(tmp_path, device):
    resumed = run(tmp_path / "broken", 2, device)
    assert [tensor.device.type for tensor in resumed] == [device, device, "cpu"]
    framework("torch").testing.assert_close(resumed, run(tmp_path / "whole", 2, device))


@pytest.mark.parametrize("second", dict.fromkeys([DEVICE.type, "cpu"]))
def test_tensors_follow_the_models(tmp_path, second):
    run(tmp_path / "broken", 1, DEVICE.type)
    assert_as_unbroken(tmp_path, second)


def test_a_tensor_whose_device_is_gone_comes_to_that_of_the_run(tmp_path):
    run(tmp_path / "broken", 1, "cpu")
    (path,) = (tmp_path / "broken").glob("checkpoint-*")
    state = store.load(path, "checkpoint")
    entry = state["network"]["ops"]["Centre(x;x)#1"]["mean"]
    assert entry["device"] == "cpu"
    entry["device"] = "cuda:99"
    store.save(path, state, "checkpoint")
    assert_as_unbroken(tmp_path, "cpu")
