"""Functions that take torch, TensorFlow or NumPy values and return the same kind, for ops that are written once."""

from fepipe.backends._conversion import to_number, to_tensor
from fepipe.backends._cross_entropy import (
    binary_crossentropy,
    categorical_crossentropy,
    sparse_categorical_crossentropy,
)
from fepipe.backends._losses import mean_squared_error
from fepipe.backends._math import argmax, cast, clip_by_value, exp, log, reduce_mean, reduce_sum, reshape
from fepipe.backends._models import get_lr, set_lr

__all__ = [
    "argmax",
    "binary_crossentropy",
    "cast",
    "categorical_crossentropy",
    "clip_by_value",
    "exp",
    "get_lr",
    "log",
    "mean_squared_error",
    "reduce_mean",
    "reduce_sum",
    "reshape",
    "set_lr",
    "sparse_categorical_crossentropy",
    "to_number",
    "to_tensor",
]
