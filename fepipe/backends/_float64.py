"""Lend models float64 weights for a while, so that finite differences mean something."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from fepipe.backends._protocol import Backend, Model
from fepipe.backends._registry import adapter


def in_float64(backend: Backend, models: Sequence[Model]) -> AbstractContextManager[None]:
    """Compute in float64 within the block, on copies of the weights and buffers. The originals come back after it."""
    return adapter(backend, "float64").in_float64(backend, models)
