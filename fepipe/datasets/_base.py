"""What a Pipeline may ask of a built-in dataset, beyond `len` and indexing."""

import hashlib
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, Self

import numpy as np

from fepipe._core.generators import RandomGenerators, private_generators, seed_generators
from fepipe._core.stateful import Stateful, preserved
from fepipe.datasets._summary import DatasetSummary, summarize_sample
from fepipe.errors import ConfigError

SplitSize = float | int | Iterable[int]


class Indexable(Protocol):
    """Any dataset, and also what a column is stored in."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def digest_of(*parts: object) -> str:
    """Make a fingerprint from text, bytes, numbers and lists of them."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


class Dataset:
    """The base of the built-in datasets. Any other object with `__len__` and `__getitem__` works as well."""

    # Each item is a list of samples that makes one batch.
    items_are_batches = False
    # Items come in turn from one source: they are loaded in the calling thread, in order, and cannot be replayed.
    items_come_in_turn = False
    # Training draws its samples by weight, which only a Pipeline can do for it.
    is_drawn_by_weight = False
    # It has no length, and its samples have no index.
    is_stream = False
    # It is too large to keep, and to read one sample is to read all its neighbours.
    is_read_in_blocks = False
    # Replaced by every split of any dataset, so that wrappers know when to measure their members again.
    _last_split = object()

    def __len__(self) -> int:
        raise TypeError(f"This {type(self).__name__} has no length, and its samples have no index.")

    def __bool__(self) -> bool:
        return self.is_stream or len(self) > 0

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return self._item_at(self._position(index), 0)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {'no known length' if self.is_stream else f'length {len(self)}'}>"

    def __str__(self) -> str:
        return repr(self) if self.is_stream else str(self.summary())

    def split(self, *fractions: SplitSize, seed: int | None = None, stratify: str | None = None) -> Any:
        """Move samples out of this dataset into new ones. Return the one new dataset, or a list of several.

        This dataset keeps the rest, in order. Batch and Interleave datasets split each member. Combined, Extend,
        Weighted, Mixed, Stream and Generator datasets cannot be split: split the data that goes into them.

        Args:
            fractions: for each new dataset a fraction (rounded up) or a count, or else for each a list of indices.
            seed: the random seed. The default is 0, or follows `enable_deterministic`, so `fepipe test` holds out the
                same samples as `fepipe train` did.
            stratify: a key whose proportions every part keeps. Sizes stay exact, and each part gets every class where
                that is possible.
        """
        parts = self._split(fractions, seed, stratify)
        Dataset._last_split = object()
        return parts[0] if len(parts) == 1 else parts

    def summary(self) -> DatasetSummary:
        """Return the length, and each key's dtype and shape. It prints as JSON."""
        if not len(self):
            return DatasetSummary(0, {})
        with self._undoing_loads():
            item = self[0]
        return DatasetSummary(len(self), summarize_sample(item[0] if self.items_are_batches else item))

    def _split(self, fractions: tuple[SplitSize, ...], seed: int | None, stratify: str | None) -> list[Self]:
        raise ConfigError(f"A {type(self).__name__} cannot be split. Split the data that goes into it first.")

    def _position(self, index: Any) -> int:
        """Return an index as a plain number from 0."""
        try:
            position = operator.index(index)
        except TypeError:
            raise TypeError(f"A {type(self).__name__} cannot be indexed by {index!r}. Use a whole number.") from None
        length = self.last_known_length()
        if not -length <= position < length:
            raise IndexError(f"Index {position} is outside this {type(self).__name__} of length {length}.")
        return position % length

    def last_known_length(self) -> int:
        """Return the length at a cost that each sample can bear."""
        return len(self)

    def _item_at(self, index: int, rng_key: int) -> object:
        raise NotImplementedError

    def item_for_pass(self, index: int, rng_key: int) -> object:
        """Load an item for a Pipeline. `rng_key` is the same for a whole round through the data."""
        overridden = type(self).__getitem__ is not Dataset.__getitem__
        return self[index] if overridden else self._item_at(self._position(index), rng_key)

    def stored_values(self, key: str) -> np.ndarray | list[object] | None:
        """Return each sample's value of a key, or None if the samples would have to be loaded for that."""
        return None

    def consumed_parts(self) -> list[Stateful]:
        """List what loading uses up. While these are preserved, items can be loaded and will come again."""
        return []

    def stream_place(self, ahead: int = 0) -> object:
        """For items that come in turn: name the place so many items back, or return None if it cannot be gone to."""
        return None

    def go_to(self, place: Any) -> None:
        raise NotImplementedError

    @contextmanager
    def _undoing_loads(self) -> Iterator[None]:
        """Load items outside a Pipeline, leaving the source and the random generators as they were."""
        with preserved(*self.consumed_parts(), RandomGenerators(private_generators(self))):
            # A sample that is put back must not share its draws with the next one.
            seed_generators(int(np.random.randint(2**31)), [])
            yield

    def content_fingerprint(self) -> str | None:
        """Return a digest of the content that is the same in every process, or None if that cannot be told."""
        return None


def item_of(dataset: Indexable, index: int, rng_key: int) -> Any:
    return dataset.item_for_pass(index, rng_key) if isinstance(dataset, Dataset) else dataset[index]


def consumed_parts_of(dataset: object) -> list[Stateful]:
    return dataset.consumed_parts() if isinstance(dataset, Dataset) else []


def gives_batches(dataset: object) -> bool:
    return getattr(dataset, "items_are_batches", False)


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, Dataset) and dataset.is_stream


def comes_in_turn(dataset: object) -> bool:
    return getattr(dataset, "items_come_in_turn", False)
