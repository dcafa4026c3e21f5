"""Where a run's seed comes from, and the name of a visit, which with the seed fixes its draws."""

import os
import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fepipe._core.draws import derive_key
from fepipe._core.generators import is_within_visit
from fepipe.errors import printable

_deterministic_seed: int | None = None
_loose_keys = random.Random()


@dataclass(frozen=True)
class SampleRef:
    """Names one reading of one sample. With the Pipeline's seed, it fixes every random number of that reading.

    Attributes:
        fit: how many calls of `fit` came before.
        position: its place within the epoch, from 0, counted before any filter.
        index: the sample's place in its dataset.
        path: the file that the sample names, if it names one.
        other_paths: any further files that it names, such as a mask.
        shard: the file of a sharded dataset that holds the sample, and `row` its number there, from 0.
        packed_with: the other samples of its row, after `Pack`.
    """

    mode: str
    ds_id: str
    fit: int
    epoch: int
    position: int
    index: int
    path: str | None = field(default=None, compare=False)
    other_paths: tuple[str, ...] = field(default=(), compare=False)
    shard: str | None = field(default=None, compare=False)
    row: int | None = field(default=None, compare=False)
    packed_with: tuple["SampleRef", ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        dataset = f"{self.mode} data" + (f" {self.ds_id!r}" if self.ds_id else "")
        noun = "files" if self.other_paths else "file"
        file = f", {noun} {', '.join([self.path, *self.other_paths])}" if self.path else ""
        place = f"epoch {self.epoch}, position {self.position}{printable(_in_shard(self) + file)}"
        others = "; ".join(f"sample {other.index}{printable(_in_shard(other))}" for other in self.packed_with)
        return f"sample {self.index} of the {dataset} ({place})" + (f", packed with {others}" if others else "")


def _in_shard(ref: SampleRef) -> str:
    return f", shard {ref.shard}, row {ref.row}" if ref.shard else ""


def stored_ref(fields: Mapping[str, Any]) -> SampleRef:
    """Undo `dataclasses.asdict`."""
    ref = SampleRef(**fields)
    return replace(ref, packed_with=tuple(map(stored_ref, fields.get("packed_with", ()))))


def set_deterministic_seed(seed: int) -> None:
    global _deterministic_seed
    _deterministic_seed = seed
    seed_globally(seed)


def seed_globally(seed: int) -> None:
    _loose_keys.seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def deterministic_seed() -> int | None:
    return _deterministic_seed


def fresh_seed() -> int:
    return int.from_bytes(os.urandom(4)) >> 1


def loose_key(seed: int | None = None) -> int:
    """Return an rng key for an op that is run by hand. Within a user's op it follows from that op's visit."""
    if seed is not None:
        return derive_key("seed", int(seed))
    return (random if is_within_visit() else _loose_keys).getrandbits(64)
