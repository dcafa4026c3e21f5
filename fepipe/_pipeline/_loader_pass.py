"""A pass over another library's loader, which gives the batches that it gives in a plain loop."""

import copy
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from fepipe._core.blame import counted, warn
from fepipe._core.generators import DrawsApart, Generators, RandomGenerators, private_generators
from fepipe._core.stateful import preserved
from fepipe._core.values import Keys, collated_length, is_a, map_leaves
from fepipe._pipeline._epochs import DATASETS, SAMPLERS, parts, set_epoch, takes_epochs
from fepipe._pipeline._passes import Batches, SourcePass
from fepipe._pipeline._request import Request
from fepipe._pipeline._sources import as_sample, is_loader
from fepipe._pipeline._stream_supply import require_same_split
from fepipe._pipeline._visits import LoadedBatch, Order
from fepipe.datasets._tape import END, START, Tape, checksum, keeps_state
from fepipe.errors import DataError
from fepipe.ops.numpyop._base import snapshot
from fepipe.ops.numpyop._collate import as_array

T = TypeVar("T")
_BATCHES_A_MARK = 16


def _to_numpy(may_share: bool, value: object) -> object:
    if type(value).__name__ == "RaggedTensor":
        raise DataError("A RaggedTensor cannot go into a batch. Use padded_batch, or call .to_tensor() on it.")
    if isinstance(value, str | int | float) or (array := as_array(value)) is None:
        if not hasattr(value, "numpy"):
            return value.tolist() if isinstance(value, np.ndarray) else value
        return map_leaves(lambda text: text.decode(errors="surrogateescape"), np.asarray(value.numpy()).tolist())
    return array if may_share and array.flags.writeable else array.copy()


def _gives_batches_away(loader: Any) -> bool:
    """Any other loader may fill the same arrays again, while a Trace or the user still holds them."""
    if not _iterates_as(loader, "DataLoader"):
        return False
    return loader.num_workers > 0 or getattr(loader.collate_fn, "__name__", "") == "default_collate"


def _generators_of(loader: object) -> Generators:
    """Find the generators of a loader, its samplers and its datasets. An iterator cannot go back, so it has none."""
    if isinstance(loader, Iterator):
        return []
    found = (entry for part in parts(loader) for entry in private_generators(part, depth=2))
    return list({id(entry[0]): entry for entry in found}.values())


def holds_stream(loader: object) -> bool:
    return is_a(getattr(loader, "dataset", None), "", "IterableDataset") and is_loader(loader)


def runs_on(loader: object) -> bool:
    """Tell whether epochs of a number of steps follow on in a loader. One with a sampler starts afresh in each."""
    has_sampler = any(hasattr(loader, name) for name in SAMPLERS)
    return holds_stream(loader) or not (has_sampler or isinstance(loader, Iterator))


def is_shared_out(source: object) -> bool:
    """Tell whether a loader gives each rank its own samples."""
    return is_loader(source) and any(hasattr(sampler, "num_replicas") for sampler in parts(source, SAMPLERS)[1:])


def _changed(original: T, **attributes: object) -> T:
    changed = copy.copy(original)
    vars(changed).update(attributes)  # A DataLoader refuses to have them set.
    return changed


class _Unpadded:
    """A DistributedSampler without the repeats with which it gives all ranks as many samples. They come last."""

    def __init__(self, padded: Any) -> None:
        self._padded = padded

    def __len__(self) -> int:
        padded = self._padded
        return min(len(padded), len(range(padded.rank, len(padded.dataset), padded.num_replicas)))

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._padded, len(self))


def _iterates_as(part: object, name: str) -> bool:
    """Tell whether something goes round as one of torch's classes does. A subclass may do anything else."""
    method = getattr(part, "__iter__", None)
    return getattr(method, "__qualname__", "") == f"{name}.__iter__" and method.__module__.startswith("torch.")


def _samples_by_batch(loader: object) -> Iterator[int]:
    """Yield how many samples go into each batch of a DataLoader, round after round, as far as that is known."""
    batches: Any = getattr(loader, "batch_sampler", None)
    is_plain = _iterates_as(loader, "DataLoader") and _iterates_as(batches, "BatchSampler")
    while is_plain and isinstance(batches.sampler, Sized) and (length := len(batches.sampler)):
        whole, left = divmod(length, batches.batch_size)
        yield from itertools.repeat(batches.batch_size, whole)
        if left and not (batches.drop_last and whole):
            yield left


def _without_padding(loader: Any) -> Any:
    """Leave the repeats of other samplers than torch's own, since they may be anywhere, or be meant."""
    batches: Any = getattr(loader, "batch_sampler", None)
    if batches is None and _iterates_as(getattr(loader, "sampler", None), "DistributedSampler"):
        return _changed(loader, sampler=_Unpadded(loader.sampler))
    if _iterates_as(batches, "BatchSampler") and _iterates_as(batches.sampler, "DistributedSampler"):
        return _changed(loader, batch_sampler=_changed(batches, sampler=_Unpadded(batches.sampler)))
    return loader


@dataclass
class LoaderMemory:
    """What lasts from one pass over a loader to the next.

    Attributes:
        peeked: batches that were taken from a one-shot iterator to be looked at, and are still owed.
        has_workers: its persistent workers have been started.
        generators: those whose states go into checkpoints.
        unpadded: the loader as one of several ranks evaluates it.
        tape: the open stream, if it runs on from epoch to epoch, and `fit` the call that opened it.
    """

    peeked: deque[object] = field(default_factory=deque)
    has_workers: bool = False
    generators: Generators | None = None
    unpadded: object = None
    tape: Tape | None = None
    fit: int = 0

    def generators_of(self, loader: object) -> Generators:
        if self.generators is None:
            self.generators = _generators_of(loader)
        return self.generators


class LoaderPass(SourcePass):
    """Ready batches from a DataLoader, a tf.data.Dataset or any iterable.

    The global generators, from which a DataLoader shuffles and seeds its workers, follow the Pipeline's seed. Those
    that the loader holds run on as in any loop.
    """

    def __init__(
        self, loader: Any, order: Order, names: Sequence[str] | None, request: Request, memory: LoaderMemory
    ) -> None:
        self.order = order
        self._names = names
        self._request = request
        self._memory = memory
        self._most_steps = min(filter(None, (request.steps, request.limit)), default=None)
        self._is_own_share = request.once and request.share is not None and not request.peek
        self._loader = self._as_it_is_read(loader)
        self._convert = partial(_to_numpy, _gives_batches_away(loader))
        self._first_round = (request.epoch - 1) * self._rounds_an_epoch()
        # The length may depend on the epoch, and is asked for before the first batch.
        self._begun: DrawsApart | None = self._begin()

    def _as_it_is_read(self, loader: Any) -> Any:
        request, memory = self._request, self._memory
        if request.once and not request.peek:
            self._report_dropped_samples(loader)
        if self._is_own_share:
            loader = memory.unpadded = _without_padding(loader) if memory.unpadded is None else memory.unpadded
        if not getattr(loader, "persistent_workers", False):
            return loader
        # A peek must not move such workers on, and their copies of a dataset would never hear of a new epoch.
        if request.peek or (not request.once and any(map(takes_epochs, parts(loader, DATASETS)[1:]))):
            return _changed(loader, persistent_workers=False)
        if not memory.has_workers and (request.fit or request.epoch > 1) and request.mode in ("train", "eval"):
            # Starting them takes a draw, which an unbroken run made in its first epoch.
            with preserved(RandomGenerators(_generators_of(loader))):
                iter(loader)
        memory.has_workers = True
        return loader

    def _report_dropped_samples(self, loader: Any) -> None:
        if is_a(loader, "torch", "DataLoader") and loader.drop_last and not self._most_steps:
            with suppress(TypeError):  # An IterableDataset has no length.
                if left := len(loader.sampler) % loader.batch_size:
                    samples = counted(left, "sample")
                    warn(f"The {self.order.mode} DataLoader has drop_last=True, and leaves {samples} out.")

    def _length(self) -> int | None:
        try:
            return len(self._loader)
        except TypeError:
            return None

    def _rounds_an_epoch(self) -> int:
        steps = self._request.steps
        return math.ceil(steps / (self._length() or steps)) if steps else 1

    def steps(self) -> int | None:
        length = None if self._request.steps else self._length()
        return self._most_steps if length is None else min(length, self._most_steps or length)

    def _begin(self) -> DrawsApart | None:
        draws = DrawsApart(self.order.rng_key("batch", 0), _generators_of(self._loader) if self._request.peek else [])
        if self._request.mode == "train":
            with draws.drawing():
                set_epoch(self._loader, self._first_round)
        return draws

    def _items(self) -> Iterator[object]:
        peeked = self._memory.peeked
        if not isinstance(self._loader, Iterator):
            # With a number of steps, go round again for as long as a round gives anything.
            rounds = itertools.count(self._first_round + 1)
            while (first := next(items := iter(self._loader), END)) is not END:
                yield first
                yield from items
                if not self._request.steps:
                    return
                set_epoch(self._loader, next(rounds))
        elif self._request.peek:
            yield from map_leaves(snapshot, list(peeked))
            for item in self._loader:
                peeked.append(map_leaves(snapshot, item))
                yield item
        else:
            while peeked:
                yield peeked.popleft()
            # `yield from` would close the user's generator at the end of a shortened epoch.
            for item in self._loader:
                yield item

    def batches(self, cursor: Any = None) -> Batches:
        cursor = cursor["steps"] if isinstance(cursor, Mapping) else cursor
        draws: Any = self._begun or self._begin()
        self._begun = None
        items = self._items()
        position = 0
        counts = _samples_by_batch(self._loader)
        for number in itertools.islice(itertools.count(), self._most_steps):
            with draws.drawing():
                item = next(items, END)
            if item is END:
                break
            data = self._data_of(item)
            size = collated_length(data, next(counts, None))
            position += size
            if number >= (cursor or 0):
                yield LoadedBatch(data, size, self, number, range(position - size, position), cursor=number + 1)
        if not position:
            self._refuse_empty()

    def _data_of(self, item: object) -> Keys:
        batch = as_sample(item, self._names, self._loader)
        self.keys = list(batch)
        self._request.check_keys(batch)
        keep = self._request.keep
        return {key: map_leaves(self._convert, value) for key, value in batch.items() if keep is None or key in keep}

    def _refuse_empty(self) -> None:
        if not self._is_own_share:
            spent = " It can be read only once; pass something that can be iterated again, or set steps per epoch."
            raise DataError(
                f"The {self.order.mode} data is empty: this {type(self._loader).__name__} gave no batch in epoch "
                f"{self.order.epoch}.{spent if isinstance(self._loader, Iterator) else ''}"
            )


class StreamLoaderPass(LoaderPass):
    """A loader over a stream. A cursor holds the Tape's place, the batches and samples so far, and the parts."""

    def ignores_ranks(self) -> bool:
        return True

    def steps(self) -> int | None:
        return None if self._request.is_endless else super().steps()

    def _round(self, number: int, first: int, load_state: Callable[[], None]) -> Iterator[object]:
        rng_key = replace(self.order, epoch=number + 1).rng_key("batch", 0)
        draws = DrawsApart(rng_key, _generators_of(self._loader) if self._request.peek else [])
        with draws.drawing():
            if self._request.mode == "train":
                set_epoch(self._loader, number)
            load_state()
            items = iter(self._loader)
        while True:
            with draws.drawing():
                item = next(items, END)
            if item is END:
                return
            yield item

    def _begin(self) -> DrawsApart | None:
        return None if self._request.is_endless else super()._begin()

    def _tape(self) -> Tape:
        request, memory, loader = self._request, self._memory, self._loader
        is_kept = request.is_endless and not request.peek
        if is_kept and memory.tape is not None and memory.fit == request.fit:
            return memory.tape
        # Workers read copies of the stream, whose states are out of reach.
        is_read_here = holds_stream(loader) and getattr(loader, "num_workers", None) == 0
        keeper = loader.dataset if is_read_here and not keeps_state(loader) else loader
        repeats_itself = holds_stream(loader) or keeps_state(loader)
        name = f"The {request.mode} data"
        tape = Tape(name, self._round, keeper, _BATCHES_A_MARK, checksum if repeats_itself else None)
        if is_kept:
            memory.tape, memory.fit = tape, request.fit
        return tape

    def batches(self, cursor: Any = None) -> Batches:
        request, tape = self._request, self._tape()
        first_round = 0 if request.is_endless else request.epoch - 1
        if cursor is None or isinstance(cursor, int):
            cursor = [[first_round, cursor or 0, START], cursor or 0, 0, request.parts]
        place, number, position, parts = cursor
        require_same_split(f"The {request.mode} data", parts, request.parts)
        tape.go_to(place)
        while number < (self._most_steps or math.inf):
            if (item := tape.read()) is END:
                if not tape.count:
                    self._refuse_empty()
                if not (request.is_endless and tape.count):
                    return
                tape.begin(tape.round + 1)
                continue
            data = self._data_of(item)
            size = collated_length(data, None)
            position += size
            number += 1
            cursor = [tape.place(tape.count), number, position, parts]
            yield LoadedBatch(data, size, self, number - 1, range(position - size, position), cursor=cursor)
