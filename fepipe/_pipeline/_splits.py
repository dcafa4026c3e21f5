"""Find out whether a stream gives each rank its own samples, or all of them the same."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from fepipe._core.generators import RandomGenerators, seed_generators
from fepipe._core.stateful import preserved
from fepipe._pipeline._epochs import DATASETS, SourceAttributes, parts
from fepipe._pipeline._loader_pass import holds_stream
from fepipe.datasets import MixedDataset, StreamDataset
from fepipe.datasets._tape import checksum
from fepipe.errors import ConfigError

Gather = Callable[[object], list[Any]]
_SAMPLES_COMPARED = 64
_SPLITTING_STAGES = ("split_by_node", "ResampledShards")


def is_split(source: object, name: str, gather: Gather) -> bool:
    """Every rank must call it."""
    if isinstance(source, MixedDataset):
        found = {is_split(member, name, gather) for member in source.datasets}
        if len(found) > 1:
            raise ConfigError(f"Some members of {name} are split by rank and others are not. Split all, or none.")
        return found.pop()
    if isinstance(source, StreamDataset):
        return source.split_by_rank is not False and _compare(source, source, name, gather, bool(source.split_by_rank))
    return holds_stream(source) and _compare(source, source.dataset, name, gather)  # type: ignore[attr-defined]


def _first_samples(source: object, stream: Iterable[object]) -> list[int]:
    with preserved(SourceAttributes(source), RandomGenerators()):
        seed_generators(0, [])
        return list(map(checksum, itertools.islice(stream, _SAMPLES_COMPARED)))


def _declares_split(part: object) -> bool:
    """Hugging Face notes a split. WebDataset has a stage for it, or lets each rank draw its own shards."""
    stage = getattr(part, "__name__", type(part).__name__)
    is_webdatasets = str(getattr(part, "__module__", "")).startswith("webdataset")
    return (is_webdatasets and stage in _SPLITTING_STAGES) or bool(getattr(part, "_distributed", None))


def _compare(source: object, stream: Iterable[object], name: str, gather: Gather, is_declared: bool = False) -> bool:
    own = _first_samples(source, stream)
    everyone = gather(own)
    if all(samples == everyone[0] for samples in everyone):
        if is_declared and len(set(own)) > 1:
            raise ConfigError(
                f"{name} has split_by_rank=True, but gives every rank the same samples. Split it, or leave that out."
            )
        return is_declared
    if is_declared or any(map(_declares_split, parts(source, (*DATASETS, "pipeline")))):
        return True
    repeats_itself = all(gather(own == _first_samples(source, stream)))
    distinct = [set(samples) for samples in everyone]
    are_unique = all(len(each) == len(samples) for each, samples in zip(distinct, everyone, strict=True))
    overlap = are_unique and len(set().union(*distinct)) < 0.9 * sum(map(len, distinct))
    if repeats_itself and not overlap:
        return True
    finding = "some of the same samples, in another order" if overlap else "other samples each time that it is read"
    raise ConfigError(
        f"{name} gives the ranks {finding}, so they can neither divide it nor be sure that each has its own part. "
        "Give its shuffling one seed on all ranks. If each rank is meant to use what it gets, pass "
        "StreamDataset(stream, split_by_rank=True) to the Pipeline."
    )
