"""Choose the Supply for a source."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from fepipe._core.blame import warn
from fepipe._core.draws import derive_key
from fepipe._pipeline._plan import Plan
from fepipe._pipeline._request import Request
from fepipe._pipeline._shard_supply import ShardSupply
from fepipe._pipeline._stream_supply import StreamSupply
from fepipe._pipeline._supply import IndexedSupply, MixedSupply, Supply
from fepipe.datasets import MixedDataset, StreamDataset
from fepipe.datasets._base import is_stream
from fepipe.datasets._shards._dataset import ShardedDataset

_FEWEST_BLOCKS_TO_MIX = 4


def needs_supply(dataset: object) -> bool:
    """A subclass that has its own `__getitem__` is read through that, as any dataset is."""
    if not isinstance(dataset, ShardedDataset | MixedDataset | StreamDataset):
        return False
    return dataset.__getitem__.__module__.startswith("fepipe.")


def supply_for(dataset: Any, request: Request, plan: Plan, shuffle: bool, seed: int, label: str) -> Supply:
    name = f"The {request.mode} stream{f' {label!r}' if label else ''}"
    # The same on all ranks, since a stream may shuffle its files and then take its rank's part of them.
    rng_key = derive_key(seed, request.mode, label, request.fit)
    if isinstance(dataset, MixedDataset):
        return _mixed(dataset, request, plan, shuffle, rng_key, name)
    if isinstance(dataset, ShardedDataset):
        rng_key = derive_key(rng_key, request.epoch)
    return _single(dataset, request, shuffle, rng_key, name)


def _single(dataset: Any, request: Request, shuffle: bool, rng_key: int, name: str) -> Supply:
    if isinstance(dataset, StreamDataset):
        is_training = request.mode == "train"
        first_round = request.epoch - 1 if is_training and not request.is_endless else 0
        return StreamSupply(
            dataset, name, rng_key, first_round, shuffle, is_training, request.is_endless, request.parts
        )
    rng_keys = partial(derive_key, rng_key) if shuffle else None
    if not needs_supply(dataset):
        return IndexedSupply(dataset, rng_keys)
    if shuffle and not request.peek:
        _warn_of_poor_mixing(dataset)
    return ShardSupply(dataset, rng_keys)


def _mixed(dataset: MixedDataset, request: Request, plan: Plan, shuffle: bool, rng_key: int, name: str) -> Supply:
    by_weight = shuffle and not request.once
    if dataset.is_stream and not by_weight:
        in_turn = StreamDataset(lambda: itertools.chain.from_iterable(map(_samples, dataset.datasets)))
        return _single(in_turn, request, shuffle, rng_key, name)
    own = replace(request, is_endless=True)
    supplies = [
        _single(member, own, shuffle, derive_key(rng_key, number), f"{name}, in member {number},")
        for number, member in enumerate(dataset.datasets)
    ]
    starts = None if dataset.is_stream else dataset.starts()
    skipped = (request.epoch - 1) * _turns_an_epoch(starts[-1], request.steps, plan) if starts else 0
    return MixedSupply(supplies, dataset.weights if by_weight else None, starts, skipped, rng_key)


def _turns_an_epoch(length: int, steps: int | None, plan: Plan) -> int:
    """Where a batch has no set number of samples, each epoch begins far beyond the last."""
    if steps and (plan.pack or plan.batch.max_tokens):
        return 2**32
    size = plan.batch_size or 1
    is_one_round = not steps or (steps == math.ceil(length / size) and not plan.drops_last)
    return length if is_one_round else (steps or 0) * size


def _samples(dataset: Any) -> Iterator[object]:
    samples: Iterable[object] = dataset if is_stream(dataset) else map(dataset.__getitem__, range(len(dataset)))
    return iter(samples)


def _warn_of_poor_mixing(dataset: ShardedDataset) -> None:
    if (
        dataset.is_read_in_blocks
        and not dataset.is_window_chosen
        and len(dataset.block_edges()) <= _FEWEST_BLOCKS_TO_MIX
    ):
        warn(
            f"{dataset.shards[0]} can only be read in large blocks, so its rows are shuffled within "
            f"{dataset.window_bytes >> 20} MiB of about {len(dataset) * dataset.row_bytes / 2**20:,.0f}. Write smaller "
            "row groups or more shards, or pass window_bytes: all that memory allows, or any size if the rows are in "
            "random order already."
        )
