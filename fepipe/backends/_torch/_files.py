"""PyTorch's files."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fepipe._core.cluster import this_rank
from fepipe._core.values import leaves, map_leaves
from fepipe.backends._protocol import Files, Model, Tensor
from fepipe.backends._stored import uncompiled
from fepipe.backends._torch import _fsdp as fsdp
from fepipe.backends._torch import _shards as shards
from fepipe.backends._torch._state import named_like, require_fitting
from fepipe.backends._torch._tensors import TENSORS
from fepipe.errors import CheckpointError

# torch does not compress, and an archiver shrinks weights far less than this.
_LARGEST_EXPANSION = 100


def _portable(value: object) -> object:
    if torch.nn.parameter.is_lazy(value):
        raise CheckpointError("The model has lazy layers with no weights yet. Call it on one batch first.")
    if isinstance(value, torch.Tensor):
        return value.cpu()
    return value.item() if isinstance(value, np.generic) else value


def _write(state: object, path: Path) -> None:
    with path.open("wb") as file:  # Given a path, torch would write its temporary name into the file.
        torch.save(state, file)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise CheckpointError(f"The state holds {', '.join(unsafe)}, which only a pickle can. Keep it in tensors.")


def _require_intact(path: Path) -> None:
    """torch does not look at the checksums."""
    with zipfile.ZipFile(path) as archive:
        size = sum(each.file_size for each in archive.infolist())
        if size > _LARGEST_EXPANSION * path.stat().st_size:
            raise ValueError(f"it would unpack to {size:,} bytes")
        if (entry := archive.testzip()) is not None and archive.getinfo(entry).CRC:
            raise ValueError(f"the checksum of {entry} does not match")


def read_state(path: Path, mapped: bool = False) -> Any:
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        if is_zip := zipfile.is_zipfile(path):
            _require_intact(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped and is_zip)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path.name} is damaged, or holds Python objects, whose loading would run code. "
            "Write it with torch.save(model.state_dict(), path)."
        ) from None
    except Exception as error:
        raise CheckpointError(f"{path.name} is damaged, or is not a file of weights ({error!r}).") from error


def _fill_in_ties(live: Mapping[str, Tensor], state: dict[str, Tensor]) -> None:
    """Fill in the other names of a tied weight, which a safetensors file stores once."""
    names_of: dict[int, list[str]] = {}
    for name, value in live.items():
        if torch.is_tensor(value):
            names_of.setdefault(id(value), []).append(name)
    for names in names_of.values():
        stored = [name for name in names if torch.is_tensor(state.get(name))]
        for other in stored[1:]:
            if not _same_values(state[stored[0]], state[other]):
                raise CheckpointError(f"The model ties {stored[0]} to {other}, and the file has other values for each.")
        state.update({name: state[stored[0]] for name in names if stored and name not in state})


def _same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = first.to_dense(), second.to_dense()
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())


class TorchFiles(Files):
    ending = optimizer_ending = ".pt"
    foreign_endings = (".h5", ".keras")
    read_optimizer = staticmethod(read_state)

    def __init__(self) -> None:
        # For a sharded model that is being written: on rank 0, the whole of each tensor, by the id of its shard.
        self._gathered: dict[Model, dict[int, Tensor]] = {}

    @contextmanager
    def gathered(self, model: Model, optimizer: bool = False) -> Iterator[bool]:
        if not fsdp.is_sharded(model) or model in self._gathered:
            yield True
            return
        is_writer = this_rank().number == 0
        slots = leaves(list(model.current_optimizer.state.values())) if optimizer else []
        wholes = self._gathered[model] = {}
        try:
            for tensor in filter(shards.is_sharded, (*model.parameters(), *slots)):
                values = shards.whole(tensor)
                wholes[id(tensor)] = fsdp.on_disk(values.cpu()) if is_writer else None
            yield is_writer
            torch.distributed.barrier()  # The others may go on to read the file.
        finally:
            del self._gathered[model]

    def _portable(self, model: Model, state: object) -> Any:
        wholes = self._gathered.get(model, {})
        return map_leaves(lambda leaf: _portable(wholes.get(id(leaf), leaf)), state)

    def write_weights(self, model: Model, path: Path) -> None:
        state = model.state_dict(keep_vars=model in self._gathered)
        state.update(self._portable(model, state))
        _write(state, path)

    def read_weights(self, model: Model, path: Path) -> bool:
        stored = read_state(path, mapped=fsdp.is_sharded(model))
        live = model.state_dict(keep_vars=True)
        if not isinstance(stored, Mapping):
            raise CheckpointError(f"It holds a {type(stored).__name__}, not a state dict.")
        state: Any = OrderedDict(named_like(live, stored))
        if state.keys().isdisjoint(live):  # DataParallel puts a prefix on every name.
            bare = {uncompiled(name).removeprefix("module."): stored[name] for name in stored}
            state = OrderedDict(named_like(live, bare))
        # The layers' version numbers go by their names.
        state._metadata = getattr(stored if state.keys() == stored.keys() else live, "_metadata", None)  # noqa: SLF001
        rearranged = [
            layer.convert_fastestimator_state(state, f"{name}." if name else "")
            for name, layer in model.named_modules()
            if hasattr(layer, "convert_fastestimator_state")
        ]
        _fill_in_ties(live, state)
        sized = {
            name for name, value in live.items() if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)
        }
        require_fitting(live, state, sized)
        model.load_state_dict(state)
        return any(rearranged)

    def read_arrays(self, path: Path) -> dict[str, np.ndarray]:
        state = read_state(path)
        if not isinstance(state, Mapping):
            raise CheckpointError(f"{path} holds a {type(state).__name__}, not a state dict.")
        inner = (state.get(key) for key in ("model", "state_dict", "model_state_dict"))
        state = next((entry for entry in inner if isinstance(entry, Mapping)), state)
        return {str(name): TENSORS.to_numpy(value.detach()) for name, value in state.items() if torch.is_tensor(value)}

    def write_optimizer(self, model: Model, path: Path, origin: Mapping[str, object]) -> None:
        _write(self._portable(model, model.current_optimizer.state_dict()) | {"origin": origin}, path)


PART: Files = TorchFiles()
