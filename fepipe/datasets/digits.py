"""The 1,797 handwritten digits that come with scikit-learn (Alpaydin and Kaynak, 1998). Nothing is downloaded."""

import numpy as np

from fepipe.datasets._memory import NumpyDataset

__all__ = ["load_data"]


def load_data(image_key: str = "x", label_key: str = "y") -> tuple[NumpyDataset, NumpyDataset]:
    """Return 1,437 training and 360 evaluation samples: uint8 images (8, 8) with values 0 to 16, and int64 labels."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    train = NumpyDataset({image_key: digits.images.astype(np.uint8), label_key: digits.target.astype(np.int64)})
    return train, train.split(0.2, seed=0, stratify=label_key)
