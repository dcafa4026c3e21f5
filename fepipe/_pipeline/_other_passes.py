"""Passes that do not cut batches themselves: over another library's loader, and over several datasets in turn."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fepipe._core.generators import generators_kept, private_generators, seed_generators
from fepipe._core.values import batch_length, map_leaves
from fepipe._pipeline._passes import Deliveries, Pass
from fepipe._pipeline._request import Request
from fepipe._pipeline._sources import as_sample
from fepipe._pipeline._visits import Delivery, Order
from fepipe.errors import DataError
from fepipe.ops._observing import Stopwatch
from fepipe.ops.numpyop._base import snapshot
from fepipe.ops.numpyop._collate import as_array

_END = object()


def _to_numpy(value: Any) -> Any:
    if type(value).__name__ == "RaggedTensor":
        raise DataError("A RaggedTensor cannot go into a batch. Use padded_batch, or call .to_tensor() on it.")
    if isinstance(value, str | int | float) or (array := as_array(value)) is None:
        if not hasattr(value, "numpy"):
            return value.tolist() if isinstance(value, np.ndarray) else value
        return map_leaves(lambda text: text.decode(errors="surrogateescape"), np.asarray(value.numpy()).tolist())
    return array if array.flags.writeable else array.copy()


class LoaderPass:
    """Ready batches from a DataLoader, a tf.data.Dataset or any iterable. They bypass the ops.

    Args:
        peeked: batches that were taken from a one-shot iterator to be looked at, and are still owed.
    """

    def __init__(
        self,
        loader: Any,
        order: Order,
        names: Sequence[str] | None,
        request: Request,
        peeked: deque[Any],
    ) -> None:
        self._loader, self.order, self._names, self._request, self._peeked = loader, order, names, request, peeked
        self._most_steps = min(filter(None, (request.steps, request.limit)), default=None)
        self.keys: list[str] = []
        self.stopwatch: Stopwatch | None = None

    def steps(self) -> int | None:
        with suppress(TypeError):
            if not self._request.steps:
                return int(min(len(self._loader), self._most_steps or math.inf))
        return self._most_steps

    def knows_steps(self) -> bool:
        return True

    def _items(self) -> Iterator[Any]:
        if not isinstance(self._loader, Iterator):
            # With a number of steps, go round again for as long as a round gives anything.
            while (first := next(items := iter(self._loader), _END)) is not _END:
                yield first
                yield from items
                if not self._request.steps:
                    return
        elif self._request.peek:
            yield from map_leaves(snapshot, list(self._peeked))
            for item in self._loader:
                self._peeked.append(map_leaves(snapshot, item))
                yield item
        else:
            while self._peeked:
                yield self._peeked.popleft()
            # `yield from` would close the user's generator at the end of a shortened epoch.
            for item in self._loader:
                yield item

    def deliveries(self, cursor: Any = None) -> Deliveries:
        cursor = cursor["steps"] if isinstance(cursor, Mapping) else cursor
        items, position, keep = self._items(), 0, self._request.keep
        private = private_generators(self._loader, depth=2)
        for number in itertools.islice(itertools.count(), self._most_steps):
            # A DataLoader shuffles and seeds its workers from the global generators, so this makes it repeat.
            with generators_kept(private):
                seed_generators(self.order.stream("batch", number), private)
                item = next(items, _END)
            if item is _END:
                break
            batch = as_sample(item, self._names, self._loader)
            self.keys = list(batch)
            self._request.check_keys(batch)
            data = {k: map_leaves(_to_numpy, v) for k, v in batch.items() if keep is None or k in keep}
            size = batch_length(data)
            position += size
            if number >= (cursor or 0):
                yield Delivery(data, size, number + 1, self, number, range(position - size, position))
        if not position:
            spent = " It can be read only once; pass something that can be iterated again, or set steps per epoch."
            raise DataError(
                f"The {self.order.mode} data is empty: this {type(self._loader).__name__} gave no batch in epoch "
                f"{self.order.epoch}.{spent if isinstance(self._loader, Iterator) else ''}"
            )


class InterleavedPass:
    """Whole batches from several passes, by a pattern. Without `steps`, it ends with the last complete cycle."""

    def __init__(self, passes: Sequence[Pass], pattern: Sequence[int], steps: int | None, limit: int | None) -> None:
        self.passes, self._pattern, self._whole_cycles = passes, pattern, steps is None
        self._most_steps = min(steps or math.inf, limit or math.inf)
        self.keys: list[str] = []
        self.stopwatch: Stopwatch | None = None

    def steps(self) -> int:
        cycles = min((self.passes[member].steps() or 0) // turns for member, turns in Counter(self._pattern).items())
        return int(min(cycles * len(self._pattern) if self._whole_cycles else math.inf, self._most_steps))

    def knows_steps(self) -> bool:
        return all(member.knows_steps() for member in self.passes)

    def deliveries(self, cursor: Any = None) -> Deliveries:
        if isinstance(cursor, Mapping):
            turns = Counter(itertools.islice(itertools.cycle(self._pattern), cursor["steps"]))
            cursor = cursor["steps"], [{"steps": turns[member]} for member in range(len(self.passes))]
        step, cursors = cursor or (0, [None] * len(self.passes))
        cursors = list(cursors)
        with ExitStack() as stack:
            members = [stack.enter_context(closing(p.deliveries(c))) for p, c in zip(self.passes, cursors, strict=True)]
            while step < self._most_steps:
                order = self._pattern[step % len(self._pattern) :][: None if self._whole_cycles else 1]
                for member in self.passes:
                    member.stopwatch = self.stopwatch
                cycle = [delivery for turn in order if (delivery := next(members[turn], None)) is not None]
                if len(cycle) < len(order):
                    break
                for turn, delivery in zip(order, cycle, strict=True):
                    if step < self._most_steps:
                        step, cursors[turn], self.keys = step + 1, delivery.cursor, self.passes[turn].keys
                        yield replace(delivery, cursor=[step, list(cursors)])
        if not step:
            raise DataError("An InterleaveDataset has too few batches for one cycle of its pattern. Lower batch_size.")
