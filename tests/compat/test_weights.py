"""Files of weights that FastEstimator wrote.

weights.json has the entries of FastEstimator 1.7's torch models, and what those models answer when they are filled
by `filled` and given `images`.
"""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import fepipe as fe
from fepipe.backends import load_model
from fepipe.errors import CheckpointError, FepipeWarning

RECORDED = json.loads((Path(__file__).parent / "weights.json").read_text())


def filled(shapes):
    import torch

    random = np.random.default_rng(0)
    return {
        name: torch.from_numpy((random.random(shape, np.float32) - 0.5) * (20 / math.prod(shape[1:] or [900])) ** 0.5)
        for name, shape in shapes.items()
    }


def images(side):
    import torch

    return torch.from_numpy(np.random.default_rng(1).random((1, 1, side, side), np.float32))


@pytest.mark.parametrize(("name", "side"), [("LeNet", 28), ("UNet", 16)])
def test_torch_weights_give_fastestimators_answers(name, side, tmp_path):
    import torch

    from fepipe.architectures import torch as architectures

    def answers(model):
        return model(images(side)).flatten()[::5].tolist() == pytest.approx(RECORDED[name]["answers"], abs=1e-5)

    state = filled(RECORDED[name]["shapes"])
    # On several GPUs, FastEstimator wraps its models in DataParallel.
    torch.save({f"module.{key}": value for key, value in state.items()}, tmp_path / "old.pt")
    model = fe.build(getattr(architectures, name), "sgd", tmp_path / "old.pt", device="cpu")
    assert answers(model)

    for weight in model.parameters():
        weight.data.zero_()
    nested = {f"0.{key}": value for key, value in state.items()}
    torch.nn.Sequential(model).load_state_dict(nested)
    assert answers(model)
    assert list(nested) == [f"0.{key}" for key in state]

    if name == "UNet":
        torch.save(model.optimizer.state_dict(), tmp_path / "old_opt.pt")
        with pytest.raises(CheckpointError, match="Load without load_optimizer"):
            load_model(model, tmp_path / "old.pt", load_optimizer=True)


def test_resnet9_says_why_its_weights_do_not_fit(tmp_path):
    import torch

    from fepipe.architectures.torch import ResNet9

    torch.save({name: torch.zeros(1) for name in RECORDED["ResNet9"]["shapes"]}, tmp_path / "old.pt")
    with pytest.raises(CheckpointError, match="third residual branch"):
        fe.build(ResNet9, None, tmp_path / "old.pt")


def test_a_keras_2_file_loads_and_a_newer_one_beside_it_is_pointed_out(tmp_path):
    import h5py
    import keras

    fe.compat.install()
    import fastestimator

    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.attrs.update(layer_names=[b"dense"], backend="tensorflow", keras_version="2.15.0")
        layer = file.create_group("dense")
        layer.attrs["weight_names"] = [b"dense/kernel:0", b"dense/bias:0"]
        layer["dense/kernel:0"], layer["dense/bias:0"] = np.float32([[2], [3]]), np.float32([4])
    model = fastestimator.build(
        lambda: keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), None, tmp_path / "old.h5"
    )
    assert model(np.float32([[1, 10]])).numpy().item() == 36
    fastestimator.backend.save_model(model, tmp_path, "old")
    with pytest.warns(FepipeWarning, match="old.weights.h5, which is also there"):
        fastestimator.backend.load_model(model, tmp_path / "old.h5")
