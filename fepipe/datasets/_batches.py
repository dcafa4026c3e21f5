"""A dataset whose items are whole batches, mixed from several datasets."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import quoted
from fepipe._core.draws import Draws, derive_key, derive_keys, permutation
from fepipe._core.values import Keys
from fepipe.datasets._base import Indexable, SplitSize, comes_in_turn, gives_batches, item_of
from fepipe.datasets._wrappers import CombinedDataset, Wrapper, known_length, samples_in
from fepipe.errors import ConfigError, DataError


class BatchDataset(Wrapper):
    """Batches with a set share from each dataset. Each item is a shuffled list of samples.

    Datasets with the same keys are mixed; those with no key in common are merged sample by sample. An epoch lasts
    until the slowest dataset has been gone through, and the others cycle, shuffled anew each time.

    Outside training, mixed datasets give each sample once, so the shares hold only while all of them last. Merged ones
    go once through the longest.

    Args:
        num_samples: how many items each dataset gives to a batch, or with `probability` all of them together. An
            item is a sample or a list of samples.
        probability: each dataset's chance to fill a place in the batch.
    """

    items_are_batches = True
    _once = False

    def __init__(
        self,
        datasets: Sequence[Indexable],
        num_samples: int | Sequence[int],
        probability: Sequence[float] | None = None,
    ) -> None:
        super().__init__(datasets, at_least=2)
        if any(gives_batches(member) for member in datasets):
            raise ConfigError("A BatchDataset takes datasets of single samples, but one member gives whole batches.")
        counts: Any = num_samples if np.ndim(num_samples) else [num_samples]
        self.num_samples = [checks.whole_number("num_samples", count) for count in counts]
        self.probability = None if probability is None else self._checked_chances(probability)
        if self.probability is None:
            if len(self.num_samples) == 1:
                self.num_samples *= len(datasets)
            if len(self.num_samples) != len(datasets):
                raise ConfigError(f"num_samples needs a count for each of {len(datasets)} datasets, but is {counts!r}.")
        self._merges = self._keys_are_disjoint()
        if self._merges and (probability is not None or len(set(self.num_samples)) > 1):
            raise ConfigError(
                "These datasets have no key in common, so their samples are merged one to one. "
                "Give them equal num_samples and no probability."
            )
        self._cache: dict[int | str, tuple[tuple[int, int], np.ndarray]] = {}

    def _checked_chances(self, probability: Sequence[float]) -> list[float]:
        chances = checks.shares("probability", probability, len(self.datasets), "datasets")
        if len(self.num_samples) != 1:
            raise ConfigError(
                f"With probability, num_samples is one number, the batch size, but is {self.num_samples}."
            )
        return chances

    def _keys_are_disjoint(self) -> bool:
        keys = list(self._member_keys().values())
        if len(set(keys)) == 1:
            return False
        if len(frozenset().union(*keys)) < sum(map(len, keys)):
            found = "; ".join(f"member {place} has {quoted(names)}" for place, names in enumerate(keys))
            raise DataError(f"The members of a BatchDataset need the same keys or none in common, but {found}.")
        return True

    def _shares(self) -> Sequence[float]:
        """Return how many samples each member gives to a batch, on average."""
        return [chance * self.num_samples[0] for chance in self.probability] if self.probability else self.num_samples

    def __len__(self) -> int:
        return self._batches(list(map(len, self.datasets)))

    def last_known_length(self) -> int:
        return self._batches(list(map(known_length, self.datasets)))

    def _batches(self, sizes: list[int]) -> int:
        if self._once and not self._merges:
            return math.ceil(sum(sizes) / sum(self.num_samples))
        pairs = zip(sizes, self._shares(), strict=True)
        return max(math.ceil(round(size / share, 6)) for size, share in pairs if share)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_cache": {}}

    def _item_at(self, index: int, rng_key: int) -> list[Keys]:
        if self._once or self.probability is not None:
            usage = self._usage_once if self._once else self._draw_usage
            starts, ends = self._cached("used", usage, rng_key, self.last_known_length())[index : index + 2].tolist()
        else:
            starts, ends = np.outer([index, index + 1], self.num_samples).tolist()
        groups = [
            [sample for turn in range(start, end) for sample in samples_in(self._sample(place, turn, rng_key))]
            for place, (start, end) in enumerate(zip(starts, ends, strict=True))
        ]
        if self._merges:
            if len(set(sizes := list(map(len, groups)))) > 1:
                raise DataError(f"Members with no key in common are merged one to one, but give {sizes} samples.")
            return [
                {key: value for part in parts for key, value in part.items()} for parts in zip(*groups, strict=True)
            ]
        samples = [sample for group in groups for sample in group]
        return [samples[place] for place in permutation(derive_key(rng_key, "batch", index), len(samples))]

    def _draw_usage(self, rng_key: int, length: int) -> np.ndarray:
        """Return how many samples each member has given before each batch."""
        chances = Draws(derive_keys(derive_key(rng_key, "sources"), np.arange(length))).random(self.num_samples[0])
        bounds = np.cumsum(self.probability or ())
        sources = np.searchsorted(bounds / bounds[-1], chances, side="right")
        counts = np.stack([(sources == place).sum(axis=1) for place in range(len(self.datasets))], axis=1)
        return np.pad(counts.cumsum(axis=0), [(1, 0), (0, 0)])

    def _usage_once(self, _: int, length: int) -> np.ndarray:
        """Return the same for a pass in which no member starts again."""
        sizes = list(map(len, self.datasets))
        ends = np.arange(length + 1)
        if self._merges:
            return np.asarray(np.minimum(np.outer(ends, self.num_samples), max(sizes)))
        # Each member's samples fall due at the pace of its share, and batches take them in that order.
        due = [(np.arange(size) + 0.5) / (share or 1e-9) for size, share in zip(sizes, self._shares(), strict=True)]
        members = np.repeat(np.arange(len(sizes)), sizes)[np.argsort(np.concatenate(due), kind="stable")]
        places = (np.flatnonzero(members == place) for place in range(len(sizes)))
        return np.stack([np.searchsorted(own, ends * sum(self.num_samples)) for own in places], axis=1)

    def _sample(self, place: int, turn: int, rng_key: int) -> Any:
        member = self.datasets[place]
        round_number, index = divmod(turn, known_length(member))
        own_key = derive_key(rng_key, place, round_number)
        if not comes_in_turn(member):
            index = int(self._cached(place, permutation, own_key, known_length(member))[index])
        return item_of(member, index, own_key)

    def _cached(self, slot: int | str, make: Callable[[int, int], np.ndarray], rng_key: int, length: int) -> np.ndarray:
        entry = self._cache.get(slot)
        if entry is None or entry[0] != (rng_key, length):
            entry = self._cache[slot] = (rng_key, length), make(rng_key, length)
        return entry[1]

    def _split(self, fractions: tuple[SplitSize, ...], seed: int | None, stratify: str | None) -> list[Self]:
        return self._split_members(fractions, seed, stratify)

    def _settings(self) -> object:
        return self.num_samples, self.probability

    def with_each_sample_once(self) -> Self:
        """Return this dataset as it is read outside training."""
        twin: Self = copy.copy(self)  # `__getstate__` gives it an empty cache.
        twin._once = True
        return twin


def each_sample_once(dataset: Indexable) -> Indexable:
    if type(dataset) is CombinedDataset:
        return CombinedDataset(list(map(each_sample_once, dataset.datasets)))
    return dataset.with_each_sample_once() if isinstance(dataset, BatchDataset) else dataset
