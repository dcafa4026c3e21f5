"""A dataset that takes its samples from a generator."""

import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from fepipe._core import checks
from fepipe._core.stateful import Restore, Stateful
from fepipe._core.values import map_leaves
from fepipe.datasets._base import Dataset, SplitSize
from fepipe.datasets._columns import own_copy
from fepipe.datasets._tape import END, Place, Tape, keeps_state
from fepipe.errors import ConfigError, DataError

_MARK_EVERY = 256
# Who reads each stream's generator, by the generator's id.
_reading: "weakref.WeakValueDictionary[int, _RewindableIterator]" = weakref.WeakValueDictionary()


def _stream_behind(generator: Iterator[object]) -> object:
    """Return the object with a `state_dict` whose `__iter__` has just made this generator, or None."""
    if not inspect.isgenerator(generator) or inspect.getgeneratorstate(generator) != inspect.GEN_CREATED:
        return None
    owner = inspect.getgeneratorlocals(generator).get("self")
    is_its_own = getattr(getattr(owner, "__iter__", None), "__code__", None) is generator.gi_code
    return owner if is_its_own and keeps_state(owner) else None


class _RewindableIterator:
    """A generator with room to put samples back."""

    def __init__(self, generator: Iterator[object]) -> None:
        self._generator = generator
        self._count = 0
        self._put_back: deque[object] = deque()
        self._peeks: list[list[object]] = []
        self._tape: Tape | None = None
        if (stream := _stream_behind(generator)) is not None:
            self._tape = Tape("The stream of a GeneratorDataset", partial(self._open, stream), stream, _MARK_EVERY)
            if (other := _reading.setdefault(id(generator), self)) is not self:
                # Neither could go back alone without giving the other's samples.
                self._tape = None
                other.forget_place()

    def _open(self, stream: Any, round: int, first: int, load_state: Callable[[], None]) -> Iterator[object]:
        load_state()
        is_new = inspect.getgeneratorstate(self._generator) == inspect.GEN_CREATED  # type: ignore[arg-type]
        return self._generator if is_new and not first else iter(stream)

    def forget_place(self) -> None:
        self._tape = None

    def place(self, ahead: int) -> Place | None:
        return None if self._tape is None else self._tape.place(self._tape.count - len(self._put_back) - ahead)

    def go_to(self, place: Place) -> None:
        if self._tape is not None and place[1] != self._tape.count - len(self._put_back):
            self._put_back.clear()
            self._tape.go_to(place)

    def take(self, index: int) -> object:
        sample = self._put_back.popleft() if self._put_back else self._produce(index)
        if self._peeks:
            self._peeks[-1].append(map_leaves(own_copy, sample))
        return sample

    def snapshot(self) -> Restore:
        self._peeks.append([])
        return lambda: self._put_back.extendleft(reversed(self._peeks.pop()))

    def _produce(self, index: int) -> object:
        try:
            if self._tape is not None:
                if (sample := self._tape.read()) is END:
                    raise StopIteration
            elif self._count or (sample := next(self._generator)) is None:
                sample = self._send(index)
        except StopIteration:
            raise DataError(
                f"The generator of a GeneratorDataset ended after {self._count} samples. It is not restarted for each "
                "epoch, so let it loop, as with `while True:`."
            ) from None
        self._count += 1
        # A generator may fill the same dict or array again for its next sample.
        return map_leaves(own_copy, sample)

    def _send(self, index: int) -> object:
        generator: Any = self._generator
        innermost = generator
        while getattr(innermost, "gi_yieldfrom", None) is not None:
            innermost = innermost.gi_yieldfrom
        # `yield from a_list` hands what is sent to an iterator that cannot take it.
        return generator.send(index) if hasattr(innermost, "send") else next(generator)


class GeneratorDataset(Dataset):
    """Epochs of `samples_per_epoch` samples from a generator, or another iterator of dicts.

    The generator runs on across epochs and is never restarted, so it should loop. No sample is discarded: those that
    warm-up or `summary` read are put back. Each index is sent into the generator. One that wants its first index too
    starts with `index = yield`.

    The samples are loaded in the calling thread and cannot be replayed. A resumed run starts the generator again,
    unless it is a fresh `iter(stream)` of a stream with `state_dict` and `load_state_dict`.
    """

    items_come_in_turn = True

    def __init__(self, generator: Iterator[object], samples_per_epoch: int) -> None:
        if not isinstance(generator, Iterator):
            remedy = "Call it, and pass the result." if callable(generator) else "Pass iter(...) of it."
            raise ConfigError(f"GeneratorDataset needs a generator, but got a {type(generator).__name__}. {remedy}")
        self.samples_per_epoch = checks.whole_number("samples_per_epoch", samples_per_epoch)
        self._feed = _RewindableIterator(generator)

    def __len__(self) -> int:
        return self.samples_per_epoch

    def _item_at(self, index: int, rng_key: int) -> object:
        return self._feed.take(index)

    def stream_place(self, ahead: int = 0) -> Place | None:
        return self._feed.place(ahead)

    def go_to(self, place: Place) -> None:
        self._feed.go_to(place)

    def consumed_parts(self) -> list[Stateful]:
        return [self._feed]

    def _split(self, fractions: tuple[SplitSize, ...], seed: int | None, stratify: str | None) -> NoReturn:
        raise ConfigError(
            "A GeneratorDataset cannot be split: the parts would share a generator, which gives each the other's "
            "samples when it loops. Make a GeneratorDataset for each part. They may share one that never repeats."
        )
