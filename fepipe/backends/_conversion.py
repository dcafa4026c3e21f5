"""Between NumPy and the frameworks."""

from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.values import NUMERIC_KINDS, map_leaves
from fepipe.backends._numpy import TENSORS as NUMPY
from fepipe.backends._registry import framework_tensors, get_backend


def to_numpy(value: Any) -> Any:
    """Return a framework's tensor as an array, and any other value as it is."""
    tensors = framework_tensors(value)
    return value if tensors is None else tensors.to_numpy(value)


def to_number(data: Any) -> np.ndarray:
    """Return a tensor, array, number or list of them as a NumPy array."""
    return np.asarray(map_leaves(to_numpy, data))


def to_tensor(data: Any, target_type: str, shared_memory: bool = False) -> Any:
    """Convert numbers and arrays, also inside dicts, lists and tuples, to "torch", "tf" or "np". Text stays as it is.

    Args:
        shared_memory: move torch tensors to shared memory.
    """
    checks.one_of("target_type", target_type, ("np", "torch", "tf"))
    target = NUMPY if target_type == "np" else get_backend(target_type).tensors

    def convert(value: Any) -> Any:
        if not target.is_tensor(value):
            array = to_numpy(value)
            if (
                not isinstance(array, np.ndarray | np.generic | int | float)
                or np.asarray(array).dtype.kind not in NUMERIC_KINDS
            ):
                return value
            value = target.from_numpy(np.asarray(array))
        return value.share_memory_() if shared_memory and hasattr(value, "share_memory_") else value

    return map_leaves(convert, data)
