"""One epoch's pass over one dataset of samples: which positions it needs, and where its batches are cut."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from typing import Any, Protocol

import numpy as np

from fepipe._core.blame import add_context
from fepipe._core.seeds import SampleRef
from fepipe._core.values import Keys, batch_length, collated_length
from fepipe._instrument._stopwatch import Stopwatch
from fepipe._pipeline._batching import finish_batch, make_batch
from fepipe._pipeline._executors import Dispatcher
from fepipe._pipeline._failures import SkipList, blamed, listing
from fepipe._pipeline._feed import Reader, TaskQueue
from fepipe._pipeline._plan import Plan
from fepipe._pipeline._request import Request
from fepipe._pipeline._sources import FILE, POSITION
from fepipe._pipeline._visits import UNBOUNDED, LoadedBatch, Order, SampleOrder, Spread, even_part
from fepipe._pipeline._work import Chunk, Drop
from fepipe.datasets._base import comes_in_turn, gives_batches
from fepipe.errors import ConfigError, DataError
from fepipe.ops.numpyop._collate import MISSING, mixed_scales, scale_of
from fepipe.ops.numpyop._rows import FilteredData, join

Batches = Generator[LoadedBatch, None, None]
# A stream of which so many samples on end are filtered out is taken to have no others.
_MOST_DROPS_OF_A_STREAM = 1_000_000


class Pass(Protocol):
    """The batches of one source in one epoch. Read them through a BatchIterator.

    Attributes:
        keys: what the latest batch could have held.
        stopwatch: set it to have the ops timed.
    """

    keys: Sequence[str] = ()
    stopwatch: Stopwatch | None = None

    def steps(self) -> int | None:
        """Return how many batches there will be if nothing is filtered out, or None if that is unknown."""

    def knows_steps(self) -> bool:
        """Tell whether `steps` holds already, or only once the first batch has shown what the dataset's items are."""
        return True

    def ignores_ranks(self) -> bool:
        """Tell whether its cursor is the same on any number of ranks, or else refuses another number by itself."""
        return False

    def source_passes(self) -> Sequence["SourcePass"]:
        """List the passes that make the batches: one for each dataset or loader."""

    def batches(self, cursor: Any = None) -> Batches:
        """Yield the batches from the start, or from after the one that had this cursor.

        A cursor is plain numbers and lists, in a shape of the pass's own. Unless it ignores ranks, a pass also takes
        {"steps": n}, and then starts where n batches would have left it had no sample been dropped.
        """


class SourcePass(Pass):
    """A pass over a single dataset or loader. `is_unbatched` says that a dataset's items are not stacked."""

    order: Order
    is_unbatched = False

    def source_passes(self) -> Sequence["SourcePass"]:
        return [self]


@dataclass
class Cursor:
    """How far the batches have come, without the samples made ahead. It is stored as a list, in this order.

    Attributes:
        bookmark: what the Reader needs beside the position.
        used: how much of the pool that begins at the position has gone into batches.
    """

    position: int
    end: int
    batches: int = 0
    steps: int = 0
    failures: int = 0
    bookmark: object = None
    used: int = 0


class Buffer:
    """Samples that have been made and not yet put into a batch."""

    def __init__(self) -> None:
        self._parts: deque[Keys] = deque()
        self._used = 0
        self.count = 0

    def add(self, columns: Keys) -> None:
        if columns and len(columns[POSITION]):
            self._parts.append(columns)
            self.count += len(columns[POSITION])

    def first_group(self) -> int:
        """Count the samples at the first position."""
        positions = self._parts[0][POSITION][self._used :]
        return int(np.count_nonzero(positions == positions[0]))

    def pop(self, count: int) -> Keys:
        self.count -= count
        stop = self._used + count
        if stop < len(self._parts[0][POSITION]):
            rows = slice(self._used, stop)
            self._used = stop
            return {key: column[rows] for key, column in self._parts[0].items()}
        cuts = []
        while count:
            part, start = self._parts[0], self._used
            stop = min(start + count, len(part[POSITION]))
            cuts.append({key: column[start:stop] for key, column in part.items()})
            count -= stop - start
            self._used = stop
            if stop == len(part[POSITION]):
                self._parts.popleft()
                self._used = 0
        if len(cuts) == 1:
            return cuts[0]
        keys = dict.fromkeys(key for cut in cuts for key in cut)
        return {key: join([cut.get(key, [MISSING] * len(cut[POSITION])) for cut in cuts]) for key in keys}


def _own_batch_size(batch_size: int, request: Request) -> int:
    if batch_size < request.parts:
        raise ConfigError(
            f"batch_size counts the samples of all ranks, and each of the {request.parts} must take some from its own "
            f"part of the {request.mode} stream. It is {batch_size}; raise it."
        )
    return len(even_part(batch_size, request.parts, request.rank))


class SamplePass(SourcePass):
    """Batches from a dataset of samples. `visits` make one pass, which for an ExtendDataset is not its length."""

    def __init__(
        self,
        plan: Plan,
        reader: Reader,
        dispatch: Callable[[], Dispatcher],
        skips: SkipList,
        visits: int,
        request: Request,
    ) -> None:
        self.plan, self.reader = plan, reader
        self._dispatch = dispatch
        self._skips = skips
        self._request = request
        self.order: SampleOrder = reader.order
        self._batch_keys: list[str] = []
        self._first_dtypes: dict[str, tuple[np.dtype, SampleRef]] = {}
        self._grouped = gives_batches(reader.dataset)
        self._size = 1 if self._grouped else plan.batch_size or 1
        if request.parts > 1 and plan.batch_size and not self._grouped:
            self._size = _own_batch_size(plan.batch_size, request)
        self.is_unbatched = not self._grouped and plan.batch_size is None
        self._replaces = not request.once
        # Such a dataset loses the whole batch of a sample that is to be replaced. `_spoiled` is the latest one's place.
        self._stays_whole, self._spoiled = getattr(reader.dataset, "batches_stay_whole", False), -1
        self._takes_bookmarks = comes_in_turn(reader.dataset)
        is_one_round = request.steps == math.ceil(visits / self._size) and not plan.drops_last
        self.visits = visits if request.steps is None or is_one_round else request.steps * self._size
        self._most_steps = request.most_steps
        self._runs_code = bool(plan.on_batches or plan.batch.collate_fn)
        self._only_stacks = not (self._runs_code or plan.batch.padding_mask or plan.batch.as_list)
        self._whole_steps: int | None = None
        if request.share is not None and request.parts == 1:
            self._whole_steps = self.steps() or 0
            used = min(self.visits, self._whole_steps * self._size) if plan.drops_last else self.visits
            spread = Spread(request.share, self._size, used)
            self.order.share_out(spread)
            self._size = max(len(spread.rows), 1)
            self.visits = spread.own_visits

    def steps(self) -> int | None:
        if self._whole_steps is not None:
            return self._whole_steps
        if self.visits == UNBOUNDED:
            return None if self._most_steps == math.inf else int(self._most_steps)
        batches = self.visits / self._size
        return int(min(batches // 1 if self.plan.drops_last else math.ceil(batches), self._most_steps))

    def knows_steps(self) -> bool:
        # A generator's first batch would be lost if it were made for a loop that never comes.
        is_plain = self.reader.is_columnar or comes_in_turn(self.reader.dataset)
        return is_plain or self._size == 1 or bool(self.keys)

    def ignores_ranks(self) -> bool:
        return comes_in_turn(self.reader.dataset)

    def sample_of(self, drop: Drop) -> SampleRef:
        return self.reader.ref(drop.position, drop.file)

    def chunks(self) -> Iterator[Chunk]:
        """Make every sample once, without batching or replacing any."""
        size = 1 if self._grouped else self.plan.batch_size or 16
        with closing(TaskQueue(self.reader, self._dispatch(), 0, size)) as tasks:
            while tasks.has_more(self.order.length):
                chunk = tasks.next_chunk(self.order.length, size, None)
                self.reader.bookmark(tasks.received)  # A stream then lets go of what lies behind.
                for drop in chunk.drops:
                    if drop.error is not None and drop.is_fatal(skip_errors=True):
                        raise blamed(drop.error, self.sample_of(drop))
                yield chunk

    def batches(self, cursor: Any = None) -> Batches:
        if isinstance(cursor, Mapping):
            cursor = [min(cursor["steps"] * self._size, self.visits), self.visits, cursor["steps"], cursor["steps"]]
        cursor = Cursor(0, self.visits) if cursor is None else Cursor(*cursor)
        if not self._replaces:
            cursor.end = self.visits
        self.reader.go_to(cursor.bookmark, cursor.position)
        tasks = TaskQueue(self.reader, self._dispatch(), cursor.position, self._size)
        try:
            yield from self._own_batches(tasks, cursor)
            while cursor.steps < (self._whole_steps or 0):  # This rank has no sample of these batches.
                cursor.steps += 1
                yield LoadedBatch({}, 0, self, cursor.batches, [], cursor=list(astuple(cursor)))
            if not cursor.steps:
                raise self._nothing_left(cursor)
        except GeneratorExit:
            self._skips.report()
            raise
        finally:
            tasks.close()
        self._skips.report()

    def _own_batches(self, tasks: TaskQueue, cursor: Cursor) -> Batches:
        buffer = Buffer()
        drops: deque[Drop] = deque()
        last_given, self._spoiled = cursor.position, -1
        while cursor.steps < self._most_steps:
            if buffer.count < self._size:
                self._fill(buffer, drops, tasks, cursor, self._size)
            count = buffer.first_group() if self._grouped and buffer.count else min(buffer.count, self._size)
            if not count or (count < self._size and self.plan.drops_last and not self._grouped):
                self._settle(drops, cursor, math.inf)
                return
            columns = buffer.pop(count)
            cursor.position = max(cursor.position, int(columns[POSITION][-1]) + 1)
            if drops:
                self._settle(drops, cursor, cursor.position if count >= self._size else math.inf)
            is_spoiled = self._spoiled == cursor.position - 1
            batch = FilteredData(False) if is_spoiled else self._batch(columns, cursor.batches)
            cursor.batches += 1
            if isinstance(batch, FilteredData):
                if batch.replacement and self._replaces:
                    cursor.end += 1 if self._grouped else count
                self._require_survivors(cursor.position - last_given)
                continue
            self._request.check_keys(self.keys)
            self._require_one_scale(batch)
            cursor.steps += 1
            last_given = cursor.position
            batch.cursor = [cursor.position, cursor.end, cursor.batches, cursor.steps, cursor.failures]
            if self._takes_bookmarks:
                batch.cursor = [*batch.cursor, self.reader.bookmark(cursor.position)]
            yield batch

    def _fill(self, buffer: Buffer, drops: deque[Drop], tasks: TaskQueue, cursor: Cursor, size: int) -> None:
        """Take chunks until there are so many samples or the data ends."""
        barren = 0
        while buffer.count < (1 if self._grouped else size):
            self._settle(drops, cursor, math.inf)  # Every drop so far lies before the end of the next batch.
            size = 1 if self._grouped else size
            wanted = size - buffer.count
            end = int(min(cursor.end, tasks.received + wanted + (self._most_steps - cursor.steps - 1) * size))
            if not tasks.has_more(end):
                return
            before = tasks.received
            chunk = tasks.next_chunk(end, min(wanted, self._size), self.stopwatch)
            self._take(chunk, buffer, drops)
            barren = 0 if chunk.columns else barren + tasks.received - before
            self._require_survivors(barren)

    def _take(self, chunk: Chunk, buffer: Buffer, drops: deque[Drop]) -> None:
        if chunk.grouped and not self._grouped:
            self._grouped = True
            self._size = 1
            self.is_unbatched = False
        self._batch_keys = chunk.keys and self.plan.keys_of_batch(chunk.keys)
        if not self._runs_code or not self.keys:
            self.keys = self._batch_keys or self.keys
        drops.extend(chunk.drops if self._replaces else (replace(drop, replacement=False) for drop in chunk.drops))
        fatal = [drop.position for drop in chunk.drops if drop.is_fatal(self.reader.job.skip_errors)]
        stop = int(np.searchsorted(chunk.columns.get(POSITION, []), fatal[0])) if fatal else None
        buffer.add(chunk.columns if stop is None else {key: column[:stop] for key, column in chunk.columns.items()})

    def _settle(self, drops: deque[Drop], cursor: Cursor, before: float) -> None:
        """Account for the drops that the batches have passed, so that every executor meets them at the same batch."""
        while drops and drops[0].position < before:
            drop = drops.popleft()
            cursor.position = max(cursor.position, drop.position + 1)
            cursor.end += drop.replacement and not self._grouped
            if drop.replacement and self._stays_whole and drop.position != self._spoiled:
                self._spoiled, cursor.end = drop.position, cursor.end + 1
            if drop.error is not None:
                sample = self.sample_of(drop)
                if drop.is_fatal(self.reader.job.skip_errors):
                    raise blamed(drop.error, sample)
                cursor.failures += 1
                self._skips.add(sample, drop.error, cursor.failures)

    def _require_one_scale(self, batch: LoadedBatch) -> None:
        """What one batch may not mix, two batches may not either, or the batch size would decide."""
        for key, value in batch.data.items():
            if type(value) is np.ndarray:
                if value.ndim > 1:
                    self._note_scale(key, value, batch, 0)
            elif key in self.plan.batch.as_list and isinstance(value, list) and len(value) == len(batch.positions):
                for row, entry in enumerate(value):
                    if type(entry) is np.ndarray and entry.ndim:
                        self._note_scale(key, entry, batch, row)

    def _note_scale(self, key: str, value: np.ndarray, batch: LoadedBatch, row: int) -> None:
        dtype, sample = self._first_dtypes.get(key, (None, None))
        if value.dtype is dtype or not value.size:
            return
        if dtype is None:
            self._first_dtypes[key] = value.dtype, batch.refs()[row]
        elif (first := scale_of(dtype)) and (second := scale_of(value.dtype)) and first != second:
            raise mixed_scales(key, first, str(sample), second, str(batch.refs()[row]))

    def _require_survivors(self, visits_in_vain: int) -> None:
        length = _MOST_DROPS_OF_A_STREAM if self.order.length == UNBOUNDED else 2 * self.order.length
        if visits_in_vain > length + 100 * self._size:
            raise self._nothing_left(None)

    def _nothing_left(self, cursor: Cursor | None) -> DataError:
        data = f"The {self.order.mode} data{f' {self.order.ds_id!r}' if self.order.ds_id else ''} gives no batch"
        if self._skips.failures:
            return DataError(f"{data}: its samples fail.{listing(self._skips.failures)}")
        if cursor and not cursor.batches and self.plan.drops_last:
            return DataError(f"{data}: drop_last=True, and fewer than {self._size} samples are left. Lower batch_size.")
        return DataError(f"{data}: the ops filter out every sample. Look at each RemoveIf and FilteredData.")

    def _batch(self, columns: Keys, number: int) -> LoadedBatch | FilteredData:
        positions, files = columns.pop(POSITION), columns.pop(FILE, None)
        stacked = not self.is_unbatched
        if stacked and self._only_stacks and list not in map(type, columns.values()):
            return LoadedBatch(columns, len(positions), self, number, positions, files)

        def name_sample(row: int) -> str:
            return str(self.order.refs(positions, files)[row])

        if not self._runs_code:
            data = make_batch(self.plan, columns, len(positions), stacked, name_sample)
            return LoadedBatch(data, len(positions) if stacked else batch_length(data), self, number, positions, files)
        rng_key = self.order.rng_key("batch", number, *(self._request.share or ()))
        try:
            batch, self.keys = finish_batch(
                self.plan, columns, len(positions), stacked, rng_key, name_sample, self.stopwatch, self._batch_keys
            )
        except Exception as error:
            add_context(error, f"It happened on batch {number + 1}, which starts with {name_sample(0)}.")
            raise
        if isinstance(batch, FilteredData):
            return batch
        size = collated_length(batch, len(positions) if stacked else None)
        return LoadedBatch(batch, size, self, number, positions, files)
