"""Passes that take many samples at a time, and sort or pack them into batches. A resume makes one pool again.

A pool is no larger than the data, or an epoch of several rounds would sort the copies of a sample together.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fepipe._core.draws import permutation
from fepipe._core.keys import title
from fepipe._core.values import Keys, facts_of
from fepipe._pipeline._executors import Dispatcher
from fepipe._pipeline._failures import SkipList
from fepipe._pipeline._feed import Reader, TaskQueue
from fepipe._pipeline._passes import Batches, Buffer, Cursor, SamplePass
from fepipe._pipeline._plan import Plan
from fepipe._pipeline._request import Request
from fepipe._pipeline._sources import FILE, POSITION
from fepipe._pipeline._visits import UNBOUNDED
from fepipe._pipeline._work import Drop
from fepipe.datasets._shards._rows import taken
from fepipe.errors import ConfigError, DataError
from fepipe.ops.numpyop._packing import Segment
from fepipe.ops.numpyop._rows import FilteredData

_BATCHES_A_POOL, _FEWEST_BATCHES_A_POOL, _LARGEST_POOL = 64, 4, 4096
_SAMPLES_A_TASK = 32
# A batch's columns, the positions in each of its packed rows, and the cursor that follows it.
_Cut = tuple[Keys, list[list[int]] | None, Cursor]


class PooledPass(SamplePass):
    def __init__(
        self,
        plan: Plan,
        reader: Reader,
        dispatch: Callable[[], Dispatcher],
        skips: SkipList,
        visits: int,
        request: Request,
    ) -> None:
        super().__init__(plan, reader, dispatch, skips, visits, request)
        self._max_tokens = plan.batch.max_tokens and max(plan.batch.max_tokens // request.parts, 1)
        if not (plan.batch_size or self._max_tokens):
            raise ConfigError(f"{title(plan.pack or plan.batch)} needs a batch_size, from the Pipeline or from Batch.")
        self.is_unbatched = False
        self._most_rows = self._size if plan.batch_size else math.inf
        self._counts_samples = not (plan.pack or self._max_tokens)
        if not self._counts_samples:
            self.visits = UNBOUNDED if request.steps else visits
            self._size = max(self._size, _SAMPLES_A_TASK)

    def steps(self) -> int | None:
        if self._counts_samples:
            return super().steps()
        return None if self._most_steps == math.inf else int(self._most_steps)

    def knows_steps(self) -> bool:
        return True

    def ignores_ranks(self) -> bool:
        return True

    def _cuts(self, tasks: TaskQueue, cursor: Cursor) -> Iterator[_Cut]:
        raise NotImplementedError

    def _own_batches(self, tasks: TaskQueue, cursor: Cursor) -> Batches:
        cuts = self._cuts(tasks, cursor)
        last_given = cursor.position
        while cursor.steps < self._most_steps and (cut := next(cuts, None)) is not None:
            columns, packed, pool = cut
            batch = self._batch(columns, cursor.batches)
            cursor.batches += 1
            if isinstance(batch, FilteredData):
                self._require_survivors(pool.position - last_given)
                continue
            self._request.check_keys(self.keys)
            self._require_one_scale(batch)
            cursor.steps += 1
            last_given = pool.position
            batch.packed = packed
            batch.cursor = [
                pool.position,
                pool.end,
                cursor.batches,
                cursor.steps,
                pool.failures,
                pool.bookmark,
                pool.used,
            ]
            yield batch

    def _pools(self, tasks: TaskQueue, cursor: Cursor, size: int) -> Iterator[tuple[Keys, Cursor]]:
        """Yield each pool's samples, and the cursor from which to make it again."""
        buffer = Buffer()
        drops: deque[Drop] = deque()
        while True:
            start = replace(cursor, bookmark=self.reader.bookmark(cursor.position))
            cursor.used = 0
            self._fill(buffer, drops, tasks, cursor, size)
            if self._grouped:
                op = title(self.plan.pack or self.plan.batch)
                raise ConfigError(
                    f"{op} makes batches of single samples, but this dataset's items are batches already."
                )
            count = min(buffer.count, size)
            columns = buffer.pop(count) if count else {}
            if count:
                cursor.position = max(cursor.position, int(columns[POSITION][-1]) + 1)
            self._settle(drops, cursor, cursor.position if count == size else math.inf)
            if not count:
                return
            yield columns, start

    def _shuffled(self, items: list[Any], pool: Cursor) -> list[Any]:
        if not self.order.shuffle:
            return items
        return [items[place] for place in permutation(self.order.rng_key("pool", pool.position), len(items)).tolist()]

    def _namer(self, columns: Keys) -> Callable[[int], str]:
        return lambda row: str(self.order.refs(columns[POSITION], columns.get(FILE))[row])


class BucketedPass(PooledPass):
    """The cursor counts a pool's batches."""

    def _cuts(self, tasks: TaskQueue, cursor: Cursor) -> Iterator[_Cut]:
        usual = min(_BATCHES_A_POOL * self._size, max(_LARGEST_POOL, _FEWEST_BATCHES_A_POOL * self._size))
        if self.order.shuffle:  # Data that fits in one pool would give the same batches in every epoch.
            usual = min(usual, math.ceil(self.order.length / (2 * self._size)) * self._size)
        size = min(self.plan.batch.pool_size or usual, self.order.length)
        if self._counts_samples:  # Only the last pool then leaves a short batch.
            size = max(size // self._size, 1) * self._size
        for columns, pool in self._pools(tasks, cursor, size):
            groups = self._groups(columns, pool)
            for number in range(pool.used, len(groups)):
                yield taken(columns, groups[number]), None, replace(pool, used=number + 1)

    def _groups(self, columns: Keys, pool: Cursor) -> list[np.ndarray]:
        lengths = self._lengths(columns)
        if not self._counts_samples:
            order = np.arange(len(lengths)) if self.order.mode == "infer" else np.argsort(-lengths, kind="stable")
            return self._shuffled(np.split(order, self._ends_by_tokens(lengths[order].tolist())), pool)
        # What is left over is set aside before sorting, or drop_last would always lose the shortest samples.
        whole = len(lengths) - len(lengths) % self._size
        groups = self._shuffled(list(np.argsort(-lengths[:whole], kind="stable").reshape(-1, self._size)), pool)
        return groups if whole == len(lengths) or self.plan.drops_last else [*groups, np.arange(whole, len(lengths))]

    def _ends_by_tokens(self, lengths: Sequence[int]) -> list[int]:
        ends = []
        start = longest = 0
        for place, length in enumerate(lengths):
            longest = max(longest, length)
            if place - start == self._most_rows or (place - start + 1) * longest > (self._max_tokens or 0):
                ends.append(place)
                start, longest = place, length
        return ends

    def _lengths(self, columns: Keys) -> np.ndarray:
        key, name_sample = str(self.plan.bucket_by), self._namer(columns)
        lengths = []
        for row, value in enumerate(columns[key]):
            if isinstance(value, dict) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
                raise DataError(f"bucket_by needs a sequence, but {key!r} is {facts_of(value)} in {name_sample(row)}.")
            if getattr(value, "ndim", 1) > 1 and len(value) == 1 and value.shape[1] > 1 and value.dtype.kind in "iu":
                raise DataError(
                    f"bucket_by uses the first axis, but {key!r} has the shape {value.shape} in {name_sample(row)}. "
                    "Give each sample flat tokens, as a tokenizer does without return_tensors."
                )
            if self._max_tokens and len(value) > self._max_tokens:
                raise DataError(
                    f"{key!r} has {len(value):,} tokens in {name_sample(row)}, and a batch may hold "
                    f"{self._max_tokens:,}. Raise max_tokens, truncate the sequences, or leave long ones out with "
                    "RemoveIf."
                )
            lengths.append(len(value))
        return np.array(lengths)


class PackedPass(PooledPass):
    """The cursor counts a pool's rows. A batch may begin in one pool and end in the next."""

    def _cuts(self, tasks: TaskQueue, cursor: Cursor) -> Iterator[_Cut]:
        pack = self.plan.pack
        waiting: list[list[Segment]] = []
        for columns, pool in self._pools(tasks, cursor, min(pack.pool_size, self.order.length)):
            positions = columns[POSITION]
            rows = pack.pack_rows(
                columns, positions.tolist(), self.order.indices(positions).tolist(), self._namer(columns)
            )
            for used, row in enumerate(self._shuffled(rows, pool)[pool.used :], pool.used + 1):
                waiting.append(row)
                if len(waiting) == self._most_rows:
                    yield self._cut(waiting, replace(pool, used=used))
                    waiting = []
        if waiting and not self.plan.drops_last:
            yield self._cut(waiting, replace(pool, used=len(rows)))

    def _cut(self, rows: Sequence[Sequence[Segment]], after: Cursor) -> _Cut:
        packed = [list(dict.fromkeys(segment.position for segment in row)) for row in rows]
        return self.plan.pack.filled(rows) | {POSITION: np.array([row[0] for row in packed])}, packed, after
