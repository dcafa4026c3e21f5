"""What the models have in common."""

from typing import Any

import keras
from keras import layers

from fepipe._core import checks


def final_activation(logits: Any, name: str) -> Any:
    """Under mixed precision too it is in full precision: probabilities in 16 bits are too coarse for a loss."""
    return layers.Activation(name, dtype=keras.config.floatx(), name=name)(logits)


def classifier(features: Any, classes: int, name: str) -> Any:
    return final_activation(layers.Dense(checks.whole_number("classes", classes), name=name)(features), "softmax")


def convolution(width: int, **options: Any) -> layers.Conv2D:
    return layers.Conv2D(width, 3, padding="same", **options)


def batch_norm(momentum: float) -> layers.BatchNormalization:
    return layers.BatchNormalization(momentum=momentum, epsilon=1e-5)  # The epsilon of the torch models.
