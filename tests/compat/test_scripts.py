"""Scripts in FastEstimator's style, run unchanged by the command."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fepipe._cli import main

SCRIPTS = Path(__file__).parent / "scripts"
pytestmark = pytest.mark.slow


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Run a script in an empty folder. Give what it printed, and its log's rows at the ends of epochs, by mode."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(verb, name, *options):
        status = main([verb, str(SCRIPTS / f"{name}.py"), *options])
        printed = capfd.readouterr()
        assert status == 0, printed.err
        if not Path("log.csv").exists():
            return printed.out, None
        ends = pd.read_csv("log.csv").groupby(["mode", "epoch"]).last()
        return printed.out, {mode: rows.droplevel("mode") for mode, rows in ends.groupby("mode")}

    return run


def test_digits_with_workers_and_schedulers(command):
    _, log = command("run", "digits_torch")
    accuracy = log["test"]["accuracy"].item()
    assert accuracy > 0.9
    assert log["train"]["largest_batch"].tolist() == [16, 16, 32, 32]
    assert log["train"]["workers"].tolist() == [2] * 4
    Path("log.csv").unlink()
    _, log = command("test", "digits_torch", "--weights_path", "lenet_best_accuracy.pt")
    assert log["test"]["accuracy"].item() == accuracy


def test_segmentation_from_files(command, tmp_path):
    random, (rows, columns) = np.random.default_rng(0), np.indices((24, 24))
    for number, (row, column) in enumerate(random.integers(6, 18, (16, 2))):
        mask = np.hypot(rows - row, columns - column) < 5
        Image.fromarray((100 * mask + random.integers(0, 130, mask.shape)).astype(np.uint8)).save(f"x{number}.png")
        Image.fromarray(mask.astype(np.uint8) * 255).save(f"y{number}.png")
    Path("list.csv").write_text("image,mask\n" + "".join(f"x{n}.png,y{n}.png\n" for n in range(16)))
    printed, log = command("train", "segmentation_torch", "--data_dir", str(tmp_path))
    assert f"foreground: {mask.mean():.4f}"[:-1] in printed
    assert log["eval"]["Dice"][3] > 0.9
    assert np.array(Image.open("preview_eval_epoch_3.png")).std() > 10


def test_named_datasets_with_a_metric_for_each_and_a_resume(command):
    command("train", "domains_torch")
    printed, log = command("train", "domains_torch", "--epochs", "3")
    assert "resuming after step 52 of epoch 2" in printed
    for suffix, count in {"": 100, "|metres": 60, "|millimetres": 40}.items():
        accuracy = log["eval"][f"accuracy{suffix}"]
        assert accuracy[3] > 0.9
        assert log["eval"][f"errors{suffix}"].tolist() == pytest.approx(((1 - accuracy) * count).tolist(), abs=1e-3)
        assert log["eval"][f"seen{suffix}"].tolist() == [count, 2 * count, 3 * count]


def test_a_gan_finds_its_cloud(command):
    command("run", "gan_tf")
    samples = np.load("samples.npy")
    assert samples.mean(0) == pytest.approx([2, -1], abs=0.3)
    assert 0.2 < samples.std(0).max() < 1


def test_an_attack_through_the_tape(command):
    printed, log = command("run", "adversarial_tf")
    test = log["test"].iloc[0]
    assert test["accuracy"] > 0.93
    assert test["auc"] > 0.98
    assert test["adv_ce"] > 1.3 * test["base_ce"]
    assert "dnn_lr: 0.05" in printed


def test_balanced_batches_and_state_that_is_saved_by_hand(command):
    command("train", "mixture_tf")
    _, log = command("train", "mixture_tf", "--epochs", "4")
    train = log["train"]
    assert train.index.tolist() == [3, 4]
    assert train["step"].tolist() == train["labels"].tolist() == [90, 120]
    assert train["noisy_batches"].tolist() == [60, 60]
    assert train["rare_share"].tolist() == [0.5, 0.5]
    assert log["eval"]["mcc"][4] > 0.9
