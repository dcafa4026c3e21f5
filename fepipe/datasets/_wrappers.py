"""Datasets made of other datasets."""

import bisect
import copy
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

from fepipe._core import checks
from fepipe._core.blame import add_context, did_you_mean, quoted
from fepipe._core.draws import derive_key
from fepipe._core.keys import check_ds_id
from fepipe._core.stateful import Stateful
from fepipe.datasets._base import (
    Dataset,
    Indexable,
    SplitSize,
    comes_in_turn,
    consumed_parts_of,
    digest_of,
    gives_batches,
    is_stream,
    item_of,
)
from fepipe.datasets._memory import as_dataset
from fepipe.datasets._streams import as_stream
from fepipe.datasets._summary import DatasetSummary
from fepipe.errors import ConfigError, DataError, FepipeError


def known_length(member: Indexable) -> int:
    return member.last_known_length() if isinstance(member, Dataset) else len(member)


def samples_in(item: Any) -> list[Any]:
    """A list of dicts is several samples, and any other item is one."""
    return item if isinstance(item, list) and item and all(isinstance(one, Mapping) for one in item) else [item]


class Wrapper(Dataset):
    """A dataset that draws on its members, and passes a Pipeline's questions on to them."""

    def __init__(self, datasets: Sequence[Indexable], at_least: int, may_be_empty: bool = False) -> None:
        name = type(self).__name__
        if not isinstance(datasets, list | tuple) or len(datasets) < at_least:
            found = len(datasets) if isinstance(datasets, list | tuple) else f"a {type(datasets).__name__}"
            raise ConfigError(f"{name} needs a list of {at_least} or more datasets, but got {found}.")
        for number, member in enumerate(datasets):
            if is_stream(as_stream(member)) or getattr(member, "is_mix", False):
                raise ConfigError(
                    f"Member {number} of the {name} is a stream or a MixedDataset, which cannot be nested. To train "
                    "on several sources, use one MixedDataset."
                )
            if getattr(member, "is_read_in_blocks", False) and not isinstance(self, InterleaveDataset | ExtendDataset):
                raise ConfigError(
                    f"A {name} reads in random order, so each sample would cost a whole block of member {number}, "
                    "which is larger than its window_bytes. Give one dataset all the paths, or use MixedDataset. If "
                    "the data fits in memory, raise window_bytes."
                )
            if isinstance(member, str | Mapping) or not (hasattr(member, "__len__") and hasattr(member, "__getitem__")):
                raise ConfigError(
                    f"Member {number} of the {name} is of type {type(member).__name__}, which is not a dataset. "
                    "A dataset has __len__ and __getitem__; wrap a dict of arrays in NumpyDataset."
                )
            if isinstance(member, InterleaveDataset):
                raise ConfigError(
                    f"An InterleaveDataset goes straight into a Pipeline, and cannot be part of a {name}."
                )
            if isinstance(member, ExtendDataset) and not isinstance(self, InterleaveDataset):
                raise ConfigError(
                    f"A {name} would ignore the spoof_length of member {number}. Put the ExtendDataset outside it."
                )
            is_weighted = isinstance(member, Dataset) and member.is_drawn_by_weight
            if is_weighted and not isinstance(self, InterleaveDataset | ExtendDataset):
                raise ConfigError(
                    f"A {name} would ignore the weights of member {number}. Put the WeightedDataset outside it."
                )
        self.datasets: list[Any] = list(map(as_dataset, datasets))
        self.items_come_in_turn = any(comes_in_turn(member) for member in datasets)
        self._measured: tuple[object, list[int]] = (None, [])
        for number, member in enumerate(self.datasets):
            if not (may_be_empty or len(member)):
                raise DataError(f"Member {number} of the {name} has no samples. Leave it out.")

    def __len__(self) -> int:
        return self._bounds(anew=True)[-1]

    def last_known_length(self) -> int:
        return self._bounds()[-1]

    def _measure(self) -> list[int]:
        """Return the indices that loading needs to know, of which the last is the length."""
        raise NotImplementedError

    def _bounds(self, anew: bool = False) -> list[int]:
        """Ask the members only for `len`, which starts every pass, and after a split, rather than for each sample."""
        if anew or self._measured[0] is not self._last_split:
            self._measured = self._last_split, self._measure()
        return self._measured[1]

    def _settings(self) -> object:
        """Return what, besides the members, decides the items."""
        return None

    def consumed_parts(self) -> list[Stateful]:
        return [part for member in self.datasets for part in consumed_parts_of(member)]

    def content_fingerprint(self) -> str | None:
        members = [member.content_fingerprint() if isinstance(member, Dataset) else None for member in self.datasets]
        return None if None in members else digest_of(type(self).__name__, members, self._settings())

    def _member_keys(self) -> dict[int, frozenset[object]]:
        """Return the keys of each member that has samples. Those of a tuple are its places."""
        keys = {}
        with self._undoing_loads():
            for number, member in enumerate(self.datasets):
                if len(member):
                    item = member[0][0] if gives_batches(member) else samples_in(member[0])[0]
                    places = range(len(item)) if isinstance(item, tuple | list) else ()
                    keys[number] = frozenset(item if isinstance(item, Mapping) else places)
        return keys

    def _split_members(self, fractions: tuple[SplitSize, ...], seed: int | None, stratify: str | None) -> list[Self]:
        fractions = tuple(list(part) if isinstance(part, Iterator) else part for part in fractions)
        # Copies are split first, so that a refusal by any member leaves all of them whole.
        rests, pieces = {}, {}
        for number, member in enumerate(self.datasets):
            if not hasattr(member, "split"):
                raise ConfigError(f"Member {number} ({type(member).__name__}) has no split. Split the data first.")
            rests[id(member)] = rest = copy.copy(member)
            try:
                made = rest.split(*fractions, seed=seed, stratify=stratify)
            except FepipeError as error:
                add_context(error, f"This is about member {number} of the {type(self).__name__}.")
                raise
            pieces[id(member)] = made if len(fractions) > 1 else [made]
        parts = [copy.copy(self) for _ in fractions]
        for number, part in enumerate(parts):
            part.datasets = [pieces[id(member)][number] for member in self.datasets]
        for member in self.datasets:
            vars(member).update(vars(rests[id(member)]))
        return parts


class CombinedDataset(Wrapper):
    """Datasets with the same keys, one after another."""

    def __init__(self, datasets: Sequence[Indexable]) -> None:
        super().__init__(datasets, at_least=1, may_be_empty=True)
        kinds = {gives_batches(member) for member in datasets}
        if len(kinds) > 1:
            raise ConfigError("CombinedDataset cannot join a BatchDataset to datasets of single samples.")
        self.items_are_batches = kinds.pop()
        keys = self._member_keys()
        if len(set(keys.values())) > 1:
            found = "; ".join(f"member {number} has {quoted(names)}" for number, names in keys.items())
            raise DataError(f"The members of a CombinedDataset need the same keys, but {found}.")

    def _measure(self) -> list[int]:
        """Return where each member starts, and where the last one ends."""
        return list(itertools.accumulate(map(len, self.datasets), initial=0))

    def _item_at(self, index: int, rng_key: int) -> object:
        starts = self._bounds()
        number = bisect.bisect_right(starts, index) - 1
        return item_of(self.datasets[number], index - starts[number], derive_key(rng_key, number))


class Revisited(Wrapper):
    """One dataset's own samples, which a Pipeline is to visit in another way."""

    def __init__(self, dataset: Indexable) -> None:
        super().__init__([dataset], at_least=1)
        self.items_are_batches = gives_batches(dataset)

    @property
    def dataset(self) -> Any:
        """The dataset inside."""
        return self.datasets[0]

    def __len__(self) -> int:
        return len(self.dataset)

    def last_known_length(self) -> int:
        return known_length(self.dataset)

    def summary(self) -> DatasetSummary:
        return self.dataset.summary() if isinstance(self.dataset, Dataset) else super().summary()

    def _item_at(self, index: int, rng_key: int) -> object:
        return item_of(self.dataset, index, rng_key)


class ExtendDataset(Revisited):
    """Give a dataset's epochs another length: `spoof_length` samples.

    A shorter epoch stops early. A longer one cycles through the data, in training only. `len` stays the real length.
    """

    def __init__(self, dataset: Indexable, spoof_length: int) -> None:
        super().__init__(dataset)
        self.spoof_length = checks.whole_number("spoof_length", spoof_length)

    def _settings(self) -> object:
        return self.spoof_length


class InterleaveDataset(Wrapper):
    """Datasets that take turns to give a whole batch.

    A training epoch ends with the last complete cycle of the pattern. Any other gives each sample once.
    Its length and its items are those of a run with one sample a batch.

    Args:
        datasets: a list, or a dict whose names serve as `ds_id` for the Pipeline's ops.
        pattern: whose turn it is, by index or by name. The default is each in turn.
    """

    def __init__(
        self, datasets: Sequence[Indexable] | Mapping[str, Indexable], pattern: Sequence[int | str] | None = None
    ) -> None:
        super().__init__(list(datasets.values()) if isinstance(datasets, Mapping) else datasets, at_least=2)
        self.names = list(map(check_ds_id, datasets)) if isinstance(datasets, Mapping) else [""] * len(datasets)
        labels: list[int | str] = list(datasets if isinstance(datasets, Mapping) else range(len(datasets)))
        if pattern is not None and not isinstance(pattern, list | tuple):
            raise ConfigError(f"pattern must be a list such as {labels!r}, but is {pattern!r}.")
        turns = labels if pattern is None else pattern
        numbers = {label: number for number, label in enumerate(labels)}
        for turn in turns:
            if not isinstance(turn, Hashable) or turn not in numbers:
                raise ConfigError(
                    f"The pattern names {turn!r}, but the datasets are {quoted(labels)}.{did_you_mean(turn, labels)}"
                )
        if unused := set(labels) - set(turns):
            raise ConfigError(f"The pattern never uses dataset {quoted(unused)}. Add it there, or leave it out.")
        self.pattern = [numbers[turn] for turn in turns]
        self._turns_a_cycle = [0] * len(labels)
        # For each place in the pattern, how many turns its dataset has had before it.
        self._turns_before = []
        for number in self.pattern:
            self._turns_before.append(self._turns_a_cycle[number])
            self._turns_a_cycle[number] += 1

    def _measure(self) -> list[int]:
        sizes = [member.spoof_length if isinstance(member, ExtendDataset) else len(member) for member in self.datasets]
        cycles = min(size // turns for size, turns in zip(sizes, self._turns_a_cycle, strict=True))
        return [*map(len, self.datasets), cycles * len(self.pattern)]

    def summary(self) -> DatasetSummary:
        members = [(m if isinstance(m, Dataset) else CombinedDataset([m])).summary() for m in self.datasets]
        keys = {key: facts for member in reversed(members) for key, facts in member.keys.items()}
        for facts in keys.values():
            facts.num_unique_values = None
        return DatasetSummary(len(self), keys)

    def _item_at(self, index: int, rng_key: int) -> object:
        cycle, turn = divmod(index, len(self.pattern))
        number = self.pattern[turn]
        place = (cycle * self._turns_a_cycle[number] + self._turns_before[turn]) % self._bounds()[number]
        return item_of(self.datasets[number], place, derive_key(rng_key, number))

    def _split(self, fractions: tuple[SplitSize, ...], seed: int | None, stratify: str | None) -> list[Self]:
        return self._split_members(fractions, seed, stratify)

    def _settings(self) -> object:
        return self.names, self.pattern
