"""Each rank stores its own rows of the sharded tensors, and reads back the rows that it holds now."""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fepipe._core import store
from fepipe._core.cluster import Rank
from fepipe._core.stateful import StateDict
from fepipe._core.store import Bits, Pieces, Shard
from fepipe._core.values import leaves, map_leaves
from fepipe.errors import CheckpointError

KIND = "shard"
# The rest of a state has no tensors, and may be long.
_WITH_TENSORS = ("network", "traces", "weights")


def _mapped(function: Callable[[Any], object], state: StateDict) -> StateDict:
    return state | {name: map_leaves(function, state[name]) for name in _WITH_TENSORS if name in state}


def _found(kind: type, state: StateDict) -> list[Any]:
    return [leaf for leaf in leaves([state.get(name) for name in _WITH_TENSORS]) if isinstance(leaf, kind)]


def with_shards_stored(state: StateDict, folder: Path, gather: Callable[[object], list[Any]]) -> StateDict:
    """Every rank must call it. No checkpoint names the files until all are whole."""
    shards = {id(shard): shard for shard in _found(Shard, state)}
    keys = {identity: str(number) for number, identity in enumerate(shards)}
    name = f"{KIND}-{uuid.uuid4().hex[:16]}.safetensors"
    store.save(folder / name, {keys[identity]: shard.rows for identity, shard in shards.items()}, KIND)
    files = tuple(gather(name))
    if not all(gather(all((folder / file).is_file() for file in files))):
        raise CheckpointError(f"With --fsdp each rank writes to {folder}, so it must be on a disk that all share.")

    def stored(leaf: object) -> object:
        return Pieces(files, keys[id(leaf)], leaf.shape) if isinstance(leaf, Shard) else leaf

    return _mapped(stored, state) | {"sharded": True}


def with_shards_read(state: StateDict, folder: Path, rank: Rank | None = None) -> StateDict:
    """Put in a rank's Shard of each stored tensor, or with None all of its values."""
    wanted = set(_found(Pieces, state))
    found: dict[Pieces, object] = {}
    for files in {each.files for each in wanted}:
        rows = _read([each for each in wanted if each.files == files], folder, rank or Rank())
        found |= {each: own if rank is None else Shard(own, each.shape) for each, own in rows.items()}
    return _mapped(lambda leaf: found[leaf] if isinstance(leaf, Pieces) else leaf, state)


def _read(wanted: list[Pieces], folder: Path, rank: Rank) -> dict[Pieces, store.Values]:
    """One file is in memory at a time. At least one is read, since it tells the dtypes."""
    files = wanted[0].files
    parts: dict[Pieces, list[store.Values]] = {each: [] for each in wanted}
    for number, file in enumerate(files):
        overlaps = {each: _overlap(each.shape[0], Rank(number, len(files)), rank) for each in wanted}
        if number == min(rank.number, len(files) - 1) or any(rows.start < rows.stop for rows in overlaps.values()):
            content = store.load(folder / Path(file).name, KIND)
            for each, rows in overlaps.items():
                parts[each].append(content.pop(each.key)[rows].copy())
    return {each: _joined(parts.pop(each)) for each in wanted}


def _overlap(count: int, then: Rank, now: Rank) -> slice:
    """Return those of one rank's rows that another holds, counted from its own first."""
    held, wanted = then.own_rows(count), now.own_rows(count)
    start = max(held.start, wanted.start)
    return slice(start - held.start, max(start, min(held.stop, wanted.stop)) - held.start)


def _joined(parts: list[Any]) -> store.Values:
    if isinstance(parts[0], Bits):
        return Bits(parts[0].dtype, np.concatenate([part.integers for part in parts]))
    return np.concatenate(parts)
