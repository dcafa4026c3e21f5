"""Hand out a dataset's positions as tasks, a bounded way ahead, and take the chunks back in order."""

from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.seeds import SampleRef
from fepipe._core.values import looks_like_path
from fepipe._instrument._stopwatch import Stopwatch
from fepipe._pipeline import _sources as sources
from fepipe._pipeline._caching import CacheView
from fepipe._pipeline._executors import Dispatcher, Pending
from fepipe._pipeline._failures import blamed
from fepipe._pipeline._sources import BETWEEN_FILES, FILE, POSITION
from fepipe._pipeline._visits import SampleOrder
from fepipe._pipeline._work import Chunk, Job, Task, Work, merged
from fepipe.datasets._base import comes_in_turn
from fepipe.ops.numpyop._rows import Rows
from fepipe.ops.numpyop._stack import Column, Stack


@dataclass
class PreparedTask:
    """A task, with what was found while it was made. `cache_names` names, by row, the samples that a Cache may keep."""

    task: Task
    visits: int
    early: Chunk
    cache_names: dict[int, tuple[str, str]]


class Reader:
    """Makes the task for any positions of a dataset. Columns and generators are read here, in the calling thread."""

    def __init__(self, dataset: Any, order: SampleOrder, job: Job, cache: CacheView | None) -> None:
        self.dataset, self.order, self.cache = dataset, order, cache
        self.is_columnar = sources.is_columnar(dataset)
        stored = list(dataset.stored_columns) if self.is_columnar else []
        self._file_keys = list(filter(self._holds_paths, stored))
        self._keys = job.recipe.keys_after(stored) if self.is_columnar else []
        self._loaded_keys = job.recipe.keys_to_load(stored)
        # A Cache must see each sample's own values to know that they have not changed.
        reads_here = self.is_columnar or comes_in_turn(dataset) or cache is not None
        self._loading_job = job if reads_here and not self.is_columnar else None
        self.job = replace(job, dataset=None) if reads_here else job
        self._taken = 0

    def _holds_paths(self, key: str) -> bool:
        first = self.dataset.stored_columns[key].gather(np.zeros(1, np.intp))
        return isinstance(first, list) and looks_like_path(first[0])

    def _gather(self, key: str, indices: np.ndarray) -> Column:
        column = self.dataset.stored_columns[key].gather(indices)
        return column if isinstance(column, list) else Stack(np.asarray(column[0]), column[1])

    def _files(self, indices: np.ndarray) -> Column:
        columns = [self._gather(key, indices) for key in self._file_keys]
        if len(columns) == 1:
            return columns[0]
        return [BETWEEN_FILES.join(map(str, row)) for row in zip(*columns, strict=True)]

    def ref(self, position: int, file: str = "") -> SampleRef:
        if self._file_keys and not file:
            file = self._files(self.order.indices(np.array([position])))[0]
        return self.order.refs([position], [file])[0]

    def refs(self, positions: np.ndarray) -> list[SampleRef]:
        """Name samples without loading them, so with a file only where a stored column has it."""
        files: Any = self._files(self.order.indices(positions)) if self._file_keys else None
        return self.order.refs(positions, files)

    def visit(self, ref: SampleRef) -> Rows:
        """Load one visit's sample as it comes from the dataset."""
        checks.whole_number("The sample's index", ref.index, 0, self.order.length - 1)
        return self.loaded(np.array([ref.position]), ref).take(np.zeros(1, np.intp))

    def loaded(self, positions: np.ndarray, ref: SampleRef | None = None) -> Rows:
        prepared = self.task(positions, indices=None if ref is None else np.array([ref.index]))
        rows, chunk = prepared.task.rows, prepared.early
        if self.job.dataset is not None:
            pieces, chunk = Work(self.job, prepared.task).load_only()
            rows = merged(pieces)
        for drop in chunk.drops:
            raise blamed(drop.error, ref or self.ref(drop.position))  # type: ignore[arg-type]
        return rows

    def task(self, positions: np.ndarray, timed: bool = False, indices: np.ndarray | None = None) -> PreparedTask:
        indices = self.order.indices(positions) if indices is None else indices
        task = Task(Rows({POSITION: positions}, self.order.rng_keys(positions)), timed=timed)
        early = Chunk(keys=self._keys)
        if self.is_columnar:
            task.rows.columns |= {key: self._gather(key, indices) for key in self._loaded_keys}
            if self._file_keys:
                task.rows.columns[FILE] = self._files(indices)
        else:
            rounds = (self.order.spread(positions) // self.order.length).tolist()
            rng_keys = {number: self.order.round_key(number) for number in set(rounds)}
            visits = zip(positions.tolist(), indices.tolist(), rounds, strict=True)
            task.items = {position: (index, rng_keys[number]) for position, index, number in visits}
        if self._loading_job is not None:
            pieces, early = Work(self._loading_job, task).load_only()
            task = Task(merged(pieces), timed=timed)
            self._taken = int(positions[-1]) + 1
        return PreparedTask(task, len(positions), early, {} if self.cache is None else self.cache.look_up(task))

    def reaches(self, stop: int) -> int:
        """Return `stop`, or for a stream that ends before it the number of positions."""
        return stop

    def bookmark(self, position: int) -> object:
        """Return what a source whose items come in turn needs to go on from a position."""
        return self.dataset.stream_place(self._taken - position) if comes_in_turn(self.dataset) else None

    def go_to(self, bookmark: object, position: int) -> None:
        self._taken = position
        if bookmark is not None:
            self.dataset.go_to(bookmark)

    def close(self) -> None:
        if self.cache is not None:
            self.cache.close()

    def complete(self, prepared: PreparedTask, chunk: Chunk) -> Chunk:
        """Add to a chunk what was found while its task was made."""
        early = prepared.early
        chunk.keys = early.keys or chunk.keys
        chunk.grouped |= early.grouped
        if early.drops:
            chunk.drops = sorted(early.drops + chunk.drops, key=lambda drop: drop.position)
        if chunk.stopwatch is not None and early.stopwatch is not None:
            chunk.stopwatch.add(early.stopwatch)
        if self.cache is not None:
            self.cache.keep(prepared.task, chunk.fresh, prepared.cache_names)
        chunk.fresh = []
        return chunk


class TaskQueue:
    """One pass's tasks. `issued` is the first position not yet handed out, and `received` the first not taken back."""

    def __init__(self, reader: Reader, dispatcher: Dispatcher, start: int, batch_size: int) -> None:
        self._reader, self._dispatcher, self._batch_size = reader, dispatcher, batch_size
        self._under_way: deque[tuple[PreparedTask, Pending]] = deque()
        self.issued = self.received = start

    def has_more(self, end: int) -> bool:
        return bool(self._under_way) or self._reader.reaches(min(end, self.issued + 1)) > self.issued

    def next_chunk(self, end: int, wanted: int, stopwatch: Stopwatch | None) -> Chunk:
        """Return the next chunk before position `end`. `wanted` more samples would fill the present batch."""
        self._issue(end, wanted, stopwatch)
        prepared, pending = self._under_way.popleft()
        chunk = pending.result()
        self.received += prepared.visits
        self._dispatcher.learn(prepared.task, chunk, prepared.visits, self._batch_size, end - self.received)
        if self._dispatcher.depth > 1:
            self._issue(end, self._batch_size, stopwatch)
        chunk = self._reader.complete(prepared, chunk)
        if stopwatch is not None and chunk.stopwatch is not None:
            stopwatch.add(chunk.stopwatch)
        return chunk

    def _issue(self, end: int, wanted: int, stopwatch: Stopwatch | None) -> None:
        depth = self._dispatcher.depth
        while len(self._under_way) < depth and self.issued < end:
            batches = self._dispatcher.batches_a_task(self._batch_size)
            # Near the end tasks shrink, so that all helpers finish together. Down to half, they fit the same buffers.
            batches = min(batches, max(-(-batches // 2), (end - self.issued) // (self._batch_size * depth)))
            count = wanted if depth == 1 and batches == 1 else batches * self._batch_size
            if (stop := self._reader.reaches(min(self.issued + count, end))) <= self.issued:
                return
            prepared = self._reader.task(np.arange(self.issued, stop), stopwatch is not None)
            self._under_way.append((prepared, self._dispatcher.submit(prepared.task)))
            self.issued += prepared.visits

    def close(self) -> None:
        while self._under_way:
            self._under_way.pop()[1].cancel()
        self._dispatcher.close()
        self._reader.close()
