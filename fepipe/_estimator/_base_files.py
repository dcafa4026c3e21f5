"""Store each weight once: those that do not change in files of their own, and tied ones under one key."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fepipe._core import store
from fepipe._core.stateful import StateDict
from fepipe._core.store import Bits, Reference, Values
from fepipe._core.values import leaves, map_leaves
from fepipe.backends._built import built
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._registry import framework_tensors
from fepipe.backends._stored import uncompiled, values_of
from fepipe.errors import CheckpointError

# Less than this is not worth a file. A file ends at the larger size, which bounds what is copied from a GPU at once.
SMALLEST_FILE = 2**14
LARGEST_FILE = 2**27
_KIND = "base"
_FILE_NAME = re.compile(r"(base|shard)-[0-9a-f]{16}\.safetensors")
# A tensor's place: the number of its model, and its name.
Place = tuple[int, str]


def checksum_of(values: Values) -> str:
    array = values.integers if isinstance(values, Bits) else values
    hasher = hashlib.sha256(f"{values.dtype}{values.shape}".encode())
    hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()[:32]


class Checksums:
    """Those of live tensors at one moment. Each tensor is read once, and alone."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, str]] = {}

    def of(self, tensor: Tensor) -> str:
        if id(tensor) not in self._known:
            self._known[id(tensor)] = tensor, checksum_of(values_of(tensor))
        return self._known[id(tensor)][1]


def weights_in(state: StateDict) -> list[StateDict]:
    """Return each model's weights and buffers, from a checkpoint or from the result of a `fit`."""
    return [entry["weights"] for entry in state["network"]["models"]] if "network" in state else list(state["weights"])


def with_weights(state: StateDict, weights: Iterable[StateDict]) -> StateDict:
    if "network" not in state:
        return state | {"weights": list(weights)}
    models = [entry | {"weights": own} for entry, own in zip(state["network"]["models"], weights, strict=True)]
    return state | {"network": state["network"] | {"models": models}}


def tensors_by_place(weights: Iterable[StateDict]) -> dict[Place, Tensor]:
    return {
        (number, uncompiled(name)): value
        for number, entries in enumerate(weights)
        for name, value in entries.items()
        if framework_tensors(value)
    }


def read_base(folder: Path, file: str, keys: Iterable[str]) -> dict[str, Values]:
    try:
        if not _FILE_NAME.fullmatch(file):
            raise CheckpointError(f"{file!r} is not the name of a base file.")
        content = store.load(folder / file, _KIND)
        if not content.keys() >= set(keys):
            raise CheckpointError(f"{folder / file} is from another run.")
    except CheckpointError as error:
        raise CheckpointError(
            f"{error} The run's frozen weights were in it. Put that file back, or have the script make the very "
            "weights that the run had. To move a run, copy its whole folder."
        ) from error
    return {key: content[key] for key in keys}


def keys_by_file(references: Iterable[Reference]) -> dict[str, list[str]]:
    found: dict[str, set[str]] = {}
    for reference in references:
        found.setdefault(str(reference.file), set()).add(reference.key)
    return {file: sorted(found[file]) for file in sorted(found)}


def resolved(value: object, found: Mapping[str, object]) -> Any:
    return map_leaves(lambda leaf: found.get(leaf.key, leaf) if isinstance(leaf, Reference) else leaf, value)


def with_base(value: object, folder: Path) -> Any:
    """Replace every reference by what the folder's files hold."""
    found: dict[str, Values] = {}
    for file, keys in keys_by_file(store.references(value)).items():
        found |= read_base(folder, file, keys)
    return resolved(value, found)


def _with_ties_once(state: StateDict) -> StateDict:
    arrays = [leaf for leaf in leaves([weights_in(state), state.get("traces")]) if isinstance(leaf, Values)]
    counts = Counter(map(id, arrays))
    tied = {id(array): array for array in arrays if counts[id(array)] > 1}
    keys = {identity: str(number) for number, identity in enumerate(tied)}

    def once(leaf: object) -> object:
        return Reference(None, keys[id(leaf)]) if id(leaf) in keys else leaf

    state = with_weights(state, map_leaves(once, weights_in(state)))
    traces = {"traces": map_leaves(once, state["traces"])} if "traces" in state else {}
    return state | traces | {"tied": {keys[identity]: array for identity, array in tied.items()}}


def with_ties_restored(state: StateDict) -> StateDict:
    tied = state.pop("tied", None)
    return dict(resolved(state, tied)) if tied else state


class BaseFiles:
    """The files of a folder that hold the weights which do not change.

    A tensor goes into one when no optimizer moves it, and its values are those that it had some steps before. Every
    save compares the values again, so nothing rests on a flag.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, str] = {}
        # The checksums that the run began with, and each tensor's latest with the batch since which it is known.
        self._first: dict[Place, str] = {}
        self._latest: dict[Place, tuple[str, int]] = {}

    def note_first_weights(self, models: Sequence[Model]) -> None:
        checksums = Checksums()
        tensors = tensors_by_place(built(model).backend.state.live_state(model) for model in models)
        weights = {id(weight) for model in models for weight in built(model).backend.models.weights(model).values()}
        self._latest = {place: (checksums.of(tensor), -1) for place, tensor in tensors.items()}
        self._first = {place: checksums.of(tensor) for place, tensor in tensors.items() if id(tensor) in weights}

    def go_on_from(self, state: StateDict) -> None:
        self._files |= {each.key: each.file for each in store.references(weights_in(state)) if each.file}
        base = enumerate(state.get("base") or ())
        self._first = {(number, name): checksum for number, entries in base for name, checksum in entries.items()}
        self._latest = {place: (checksum, -1) for place, checksum in self._first.items()}

    def shortened(self, state: StateDict, trained: Collection[int]) -> StateDict:
        """Write the files that are due, and return a state of live tensors as it is to be stored.

        Args:
            trained: the ids of the tensors that an optimizer moves.
        """
        weights, checksums = weights_in(state), Checksums()
        idle = {place: tensor for place, tensor in tensors_by_place(weights).items() if id(tensor) not in trained}
        now = {place: checksums.of(tensor) for place, tensor in idle.items()}
        self._file_away({now[place]: idle[place] for place in self._settled(now, state["batches"])})
        stored: dict[int, object] = {
            id(idle[place]): Reference(self._files[key], key) for place, key in now.items() if key in self._files
        }
        for tensor in tensors_by_place(weights).values():
            if id(tensor) not in stored:
                stored[id(tensor)] = values_of(tensor)
        base: list[dict[str, str]] = [{} for _ in weights]
        for (number, name), checksum in now.items():
            if self._first.get((number, name)) == checksum:
                base[number][name] = checksum
        state = with_weights(state, map_leaves(lambda leaf: stored.get(id(leaf), leaf), weights)) | {"base": base}
        if "traces" in state and self._files:
            state["traces"] = map_leaves(self._referring, state["traces"])
        return _with_ties_once(state)

    def _referring(self, leaf: object) -> object:
        """A Trace may keep a copy of the weights, as EarlyStopping does."""
        is_plain = isinstance(leaf, Bits) or (type(leaf) is np.ndarray and leaf.dtype.kind in "biufc")
        if isinstance(leaf, Values) and is_plain and (key := checksum_of(leaf)) in self._files:
            return Reference(self._files[key], key)
        return leaf

    def _settled(self, checksums: Mapping[Place, str], batches: int) -> list[Place]:
        before, self._latest = self._latest, {}
        for place, checksum in checksums.items():
            is_same = place in before and before[place][0] == checksum
            self._latest[place] = before[place] if is_same else (checksum, batches)
        return [place for place, (_, since) in self._latest.items() if since < batches]

    def _file_away(self, tensors: Mapping[str, Tensor]) -> None:
        present = {file for file in set(self._files.values()) if (self._folder / file).is_file()}
        self._files = {key: file for key, file in self._files.items() if file in present}
        part: dict[str, Values] = {}
        size, least = 0, SMALLEST_FILE
        for key in [key for key in tensors if key not in self._files]:
            part[key] = values_of(tensors[key])
            size += part[key].nbytes
            if size >= LARGEST_FILE:
                self._write(part)
                part, size, least = {}, 0, 1
        if size >= least:
            self._write(part)

    def _write(self, part: Mapping[str, Values]) -> None:
        file = f"base-{hashlib.sha256(''.join(part).encode()).hexdigest()[:16]}.safetensors"
        store.save(self._folder / file, part, _KIND)
        self._files |= dict.fromkeys(part, file)

    def remove_unneeded(self, kinds: Mapping[Path, str]) -> None:
        """Keep what these files of the given kinds refer to. If one cannot be read, it may need any."""
        present = [path for path in self._folder.iterdir() if _FILE_NAME.fullmatch(path.name)]
        if not present:
            return
        with suppress(CheckpointError):
            needed = {file for path, kind in kinds.items() for file in store.needed_files(path, kind)}
            for path in present:
                if path.name not in needed:
                    path.unlink(missing_ok=True)
