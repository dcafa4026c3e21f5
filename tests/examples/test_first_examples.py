import re
import runpy
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.slow


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def last(summary, key):
    return list(summary.history["eval"][key].values())[-1]


def bars(count, size):
    """Noise, with a bright bar whose place gives the class."""
    labels = np.arange(count, dtype="uint8") % 2
    images = np.random.default_rng(count).integers(0, 60, (count, size, size), "uint8")
    images[labels == 0, 6:14], images[labels == 1, :, 6:14] = 255, 255
    return images, labels


def test_the_debugging_tour(backend, tmp_path, capsys):
    example("debugging")["tour"](backend, tmp_path)
    printed = capsys.readouterr().out
    assert re.findall(r"MonitorResult at step (\d+)", printed) == ["2", "17", "32"]
    assert "x_noisy: (1, 28, 28) float32" in printed
    (prediction,) = re.findall(r"First prediction: \[(.*?)\]", printed, re.DOTALL)
    assert sum(map(float, prediction.split())) == pytest.approx(1, abs=0.01)
    for name in ("stages.png", "batch.png"):
        assert np.asarray(Image.open(tmp_path / name).convert("L")).std() > 50


def test_fashion_mnist(backend, tmp_path):
    for prefix, count in (("train", 96), ("t10k", 16)):
        for name, array in zip(("images-idx3", "labels-idx1"), bars(count, 28), strict=True):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            (tmp_path / f"{prefix}-{name}-ubyte").write_bytes(header + array.tobytes())
    estimator = example("fashion_mnist")["get_estimator"](backend, tmp_path, batch_size=8)
    assert last(estimator.fit("run"), "accuracy") == 1


def test_cifar10(backend, tmp_path):
    for split, count in (("train", 64), ("test", 16)):
        for number, (image, label) in enumerate(zip(*bars(count, 32), strict=True)):
            (folder := tmp_path / split / ("cat", "dog")[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).convert("RGB").save(folder / f"{number}.jpg")
    estimator = example("cifar10")["get_estimator"](backend, tmp_path, epochs=6, batch_size=4)
    assert last(estimator.fit("run"), "accuracy") == 1


def test_detection(backend, tmp_path):
    estimator = example("detection")["get_estimator"](backend, epochs=3, batch_size=8, shapes=800, pictures=tmp_path)
    assert last(estimator.fit("run"), "AP50") > 0.3
    assert (tmp_path / "grid_eval_epoch_3_batch_1.png").exists()


def test_segmentation(backend, tmp_path):
    estimator = example("segmentation")["get_estimator"](
        backend, size=16, epochs=4, batch_size=4, shapes=60, picture=tmp_path / "masks.png"
    )
    # Calling every pixel background scores at most a third.
    assert last(estimator.fit("run"), "mean_iou") > 0.4
    assert (tmp_path / "masks.png").exists()
