"""A framework's tensor as plain values that can be stored, and back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fepipe._core.store import Bits, Shard
from fepipe.backends._conversion import to_tensor
from fepipe.backends._protocol import Backend, Tensor
from fepipe.backends._registry import framework_tensors, get_backend, tensors_of
from fepipe.errors import ConfigError

_TENSOR = "fepipe tensor"


@dataclass(frozen=True)
class DeviceMap:
    """Where tensors that were on a GPU go.

    Attributes:
        moved: for the name of each device that a model was on, the device that it is on now.
        of_the_run: for tensors whose own device is gone. None is the CPU.
    """

    moved: Mapping[str, object] = field(default_factory=dict)
    of_the_run: object = None

    def now(self, backend: Backend, name: str) -> object:
        if name in self.moved:
            return self.moved[name]
        try:
            return backend.devices.device(name)
        except ConfigError:
            return self.of_the_run


def values_of(tensor: Tensor) -> Any:
    """Return a dense tensor's values in its own dtype, or a sharded one's Shard. They may share its memory."""
    tensors = tensors_of(tensor)
    if (rows := tensors.own_rows(tensor)) is not None:
        return Shard(values_of(rows), tuple(tensor.shape))
    dtype = tensors.dtype(tensor)
    is_foreign = dtype.startswith(("bfloat", "float8"))
    return Bits(dtype, tensors.to_bits(tensor)) if is_foreign else tensors.to_numpy(tensor)


def copied(entries: Mapping[str, object]) -> dict[str, Any]:
    """Replace each tensor by a copy of its values. Tied ones get the same copy."""
    tensors = {id(value): value for value in entries.values() if framework_tensors(value)}
    copies = {identity: values_of(tensor).copy() for identity, tensor in tensors.items()}
    copies |= {id(value): value.copy() for value in entries.values() if isinstance(value, Shard)}
    return {name: copies.get(id(value), value) for name, value in entries.items()}


def packed(value: object) -> object:
    """Return a tensor as a dict, and any other value as it is."""
    if (tensors := framework_tensors(value)) is None:
        return value
    value, notes = tensors.taken_apart(value)
    return {_TENSOR: tensors.name, "dtype": tensors.dtype(value), "values": values_of(value), **notes}


def _tensor(entry: Mapping[str, Any], devices: DeviceMap) -> Tensor:
    backend = get_backend(entry[_TENSOR])
    device = entry.get("device", "cpu")
    if isinstance(values := entry["values"], Shard):
        return backend.tensors.from_own_rows(_tensor({**entry, "values": values.rows}, devices), values.shape)
    if isinstance(values, Bits):
        tensor = backend.tensors.from_bits(values.integers.copy(), values.dtype)
    else:
        tensor = backend.tensors.cast(to_tensor(np.array(values), backend.name), entry["dtype"])
    if device != "cpu":
        tensor = backend.devices.to_device(tensor, devices.now(backend, device))
    return backend.tensors.put_together(tensor, entry["sparse"]) if "sparse" in entry else tensor


def unpacked(value: object, devices: DeviceMap) -> Any:
    """Give each load its own containers and arrays, since an owner may keep what it is given and change it."""
    if isinstance(value, Mapping) and _TENSOR in value:
        return _tensor(value, devices)
    if isinstance(value, Mapping):
        return {key: unpacked(item, devices) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(unpacked(item, devices) for item in value)
    return value.copy() if isinstance(value, np.ndarray | Bits | Shard | set) else value


def uncompiled(name: str) -> str:
    """Return a weight's name without what `torch.compile` adds to it."""
    return name.replace("_orig_mod.", "")
