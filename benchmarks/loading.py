"""Loading workloads. A contender takes a scratch folder, and returns its samples an epoch and the time after each."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

Timing = tuple[int, list[float]]
MEAN, STD = np.float32([125, 123, 114]), np.float32([63, 62, 67])


def thumbnails(count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.integers(0, 256, (count, 32, 32, 3), np.uint8), rng.integers(0, 10, count)


def photographs(folder: Path, count: int = 1024) -> list[str]:
    """Write 500 x 375 crops of scikit-learn's two sample photographs as JPEG files."""
    paths = [folder / f"{number}.jpg" for number in range(count)]
    if not paths[-1].exists():
        from sklearn.datasets import load_sample_images

        originals = load_sample_images().images
        for number, path in enumerate(paths):
            top, left = number % 50, number % 140
            cv2.imwrite(str(path), originals[number % 2][top : top + 375, left : left + 500, ::-1])
    return [str(path) for path in paths]


def add_noise(image: np.ndarray) -> np.ndarray:
    return (image + np.random.normal(size=image.shape)).astype(np.float32)


def time_epochs(samples: int, epoch: Callable[[int], Iterable[Any]]) -> Timing:
    ticks = []
    for number in range(1, 5):
        if (delivered := sum(len(images) for images in epoch(number))) != samples:
            raise RuntimeError(f"{delivered} of {samples} samples came")
        ticks.append(time.perf_counter())
    return samples, ticks


def columns(workload: str, folder: Path) -> tuple[Any, np.ndarray, int]:
    if workload == "photos":
        return (paths := photographs(folder)), np.arange(len(paths)), 32
    return *thumbnails(40_000 if workload == "small" else 12_000), 128


def with_fepipe(workload: str, folder: Path, cache: bool = False, **settings: Any) -> Timing:
    import fepipe as fe
    from fepipe.datasets import NumpyDataset
    from fepipe.ops import numpyop as op

    normalize = op.Normalize("x", "x", mean=MEAN.tolist(), std=STD.tolist(), max_pixel_value=1)
    flip, planar = op.Sometimes(op.HorizontalFlip(image_in="x")), op.ChannelTranspose("x", "x")
    shift = [op.PadIfNeeded(40, 40, image_in="x"), op.RandomCrop(32, 32, image_in="x")]
    read = [op.ReadImage("x", "x"), op.Cache() if cache else None]
    ops = {
        "small": [normalize, *shift, flip, op.CoarseDropout("x", "x", max_holes=1), planar],
        "photos": [*read, op.RandomResizedCrop(224, 224, image_in="x"), flip, normalize, planar],
        "custom": [op.LambdaOp(add_noise, "x", "x"), op.Rotate(60, image_in="x")],
    }[workload]
    x, y, batch_size = columns(workload, folder)
    pipeline = fe.Pipeline(NumpyDataset({"x": x, "y": y}), batch_size=batch_size, ops=ops, **settings)
    return time_epochs(len(y), lambda epoch: (batch["x"] for batch in pipeline("train", epoch)))


class ByHand:
    """The same work in plain NumPy and OpenCV, one sample at a time."""

    def __init__(self, workload: str, x: Any, y: np.ndarray) -> None:
        self.make, self.x, self.y = getattr(self, workload), x, y

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple[np.ndarray, Any]:
        return self.make(self.x[index]), self.y[index]

    @staticmethod
    def finish(image: np.ndarray) -> np.ndarray:
        planes = np.ascontiguousarray((cv2.flip(image, 1) if np.random.rand() < 0.5 else image).transpose(2, 0, 1))
        return (planes - MEAN[:, None, None]) / STD[:, None, None]

    def small(self, image: np.ndarray) -> np.ndarray:
        top, left, row, column = np.random.randint(0, (9, 9, 25, 25))
        padded = cv2.copyMakeBorder(image, 4, 4, 4, 4, cv2.BORDER_REFLECT_101)
        result = self.finish(padded[top : top + 32, left : left + 32])
        result[:, row : row + 8, column : column + 8] = 0
        return result

    def photos(self, path: str) -> np.ndarray:
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        height, width = (np.array(image.shape[:2]) * np.random.uniform(0.08, 1) ** 0.5).astype(int)
        top, left = np.random.randint(0, (image.shape[0] - height + 1, image.shape[1] - width + 1))
        return self.finish(cv2.resize(image[top : top + height, left : left + width], (224, 224)))

    def custom(self, image: np.ndarray) -> np.ndarray:
        matrix = cv2.getRotationMatrix2D((15.5, 15.5), np.random.uniform(-60, 60), 1)
        return cv2.warpAffine(add_noise(image), matrix, (32, 32), borderMode=cv2.BORDER_REFLECT_101)


def with_dataloader(workload: str, folder: Path) -> Timing:
    from torch.utils.data import DataLoader

    cv2.setNumThreads(0)
    x, y, batch_size = columns(workload, folder)
    loader = DataLoader(ByHand(workload, x, y), batch_size, shuffle=True, num_workers=2, persistent_workers=True)
    return time_epochs(len(y), lambda _: (images for images, _ in loader))


def contenders(workload: str, **variants: dict[str, Any]) -> dict[str, Callable[[Path], Timing]]:
    others = {f"fepipe, {name}": partial(with_fepipe, workload, **settings) for name, settings in variants.items()}
    return {
        "DataLoader, 2 workers": partial(with_dataloader, workload),
        "fepipe": partial(with_fepipe, workload),
    } | others


WORKLOADS = {
    "small": contenders("small", unfused={"fuse": False}),
    "photos": contenders("photos", Cache={"cache": True}),
    "custom": contenders("custom"),
}
