"""A framework's tensor as plain values that can be stored, and back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fepipe.backends._conversion import cast, to_tensor
from fepipe.backends._protocol import Backend, Tensor
from fepipe.backends._registry import framework_tensors, get_backend
from fepipe.errors import ConfigError

_TENSOR = "fepipe tensor"


@dataclass(frozen=True)
class Devices:
    """Where tensors that were on a GPU go.

    Attributes:
        moved: for the name of each device that a model was on, the device that it is on now.
        of_the_run: for tensors whose own device is gone. None is the CPU.
    """

    moved: Mapping[str, Any] = field(default_factory=dict)
    of_the_run: Any = None

    def now(self, backend: Backend, name: str) -> Any:
        if name in self.moved:
            return self.moved[name]
        try:
            return backend.device(name)
        except ConfigError:
            return self.of_the_run


def packed(value: Any) -> Any:
    """Return a tensor as a dict, and any other value as it is."""
    if (tensors := framework_tensors(value)) is None:
        return value
    # TensorFlow moves a tensor to wherever it is needed.
    place = {"device": str(value.device)} if tensors.name == "torch" else {}
    return {_TENSOR: tensors.name, "dtype": tensors.dtype(value), "values": tensors.to_numpy(value), **place}


def _tensor(entry: Mapping[str, Any], devices: Devices) -> Tensor:
    backend, device = get_backend(entry[_TENSOR]), entry.get("device", "cpu")
    tensor = cast(to_tensor(np.array(entry["values"]), backend.name), entry["dtype"])
    return tensor if device == "cpu" else backend.to_device(tensor, devices.now(backend, device))


def unpacked(value: Any, devices: Devices) -> Any:
    """Give each load its own containers and arrays, since an owner may keep what it is given and change it."""
    if isinstance(value, Mapping) and _TENSOR in value:
        return _tensor(value, devices)
    if isinstance(value, Mapping):
        return {key: unpacked(item, devices) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(unpacked(item, devices) for item in value)
    return value.copy() if isinstance(value, np.ndarray | set) else value
