"""The stock datasets, with FastEstimator's arguments and results."""

from functools import partial

import numpy as np

import fepipe.datasets.cifar10
import fepipe.datasets.mnist
from fepipe.datasets import NumpyDataset

mscoco = partial(fepipe.datasets.mscoco.load_data, crowds="keep")


def mnist(image_key: str = "x", label_key: str = "y") -> tuple[NumpyDataset, NumpyDataset]:
    """Return MNIST's training and evaluation data, from fepipe's cache."""
    return fepipe.datasets.mnist.load_data(None, image_key, label_key)


def cifar10(
    root_dir: str | None = None, image_key: str = "x", label_key: str = "y", channels_last: bool = True
) -> tuple[NumpyDataset, NumpyDataset]:
    """Return CIFAR-10's training and evaluation data."""
    parts = fepipe.datasets.cifar10.load_data(root_dir, image_key, label_key)
    if not channels_last:
        for part in parts:
            part[image_key] = np.moveaxis(part[image_key], -1, 1)
    return parts


def skl_digits(image_key: str = "x", label_key: str = "y") -> NumpyDataset:
    """Return all 1,797 of scikit-learn's digits as one dataset, with float64 images."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    return NumpyDataset({image_key: digits.images, label_key: digits.target})


def breast_cancer() -> tuple[NumpyDataset, NumpyDataset]:
    """Return scikit-learn's Wisconsin breast cancer data, split as FastEstimator does: 455 and 114 samples."""
    from sklearn.datasets import load_breast_cancer
    from sklearn.model_selection import train_test_split

    table = load_breast_cancer()
    train, evaluation = (
        NumpyDataset({"x": table.data[rows].astype(np.float32), "y": table.target[rows]})
        for rows in train_test_split(np.arange(len(table.target)), test_size=0.2, random_state=42)
    )
    return train, evaluation
