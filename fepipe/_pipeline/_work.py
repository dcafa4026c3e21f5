"""Run a recipe on a range of samples. Every executor calls this, which is why all of them give the same bits."""

import bdb
import itertools
import time
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fepipe._core.blame import add_context
from fepipe._core.draws import derive_key, derive_keys, tally
from fepipe._core.generators import (
    Generators,
    RandomGenerators,
    drawn_since_seeding,
    private_generators,
    seed_generators,
)
from fepipe._core.no_context import NO_CONTEXT
from fepipe._core.stateful import preserved
from fepipe._core.values import Keys
from fepipe._instrument._events import Activity, OpEvent, Subscriber
from fepipe._instrument._stopwatch import Stopwatch
from fepipe._pipeline import _sources as sources
from fepipe._pipeline._file_watch import Stamps, files_named_by, files_read, stamp
from fepipe._pipeline._plan import Recipe, RecipeStage, is_hidden
from fepipe._pipeline._sources import FILE, OPENED, POSITION, ROW
from fepipe.errors import ConfigError, FepipeWarning, MissingKeyError
from fepipe.ops._op import Op
from fepipe.ops._runner import run_ops, walk
from fepipe.ops.numpyop._base import is_pure
from fepipe.ops.numpyop._collate import MISSING
from fepipe.ops.numpyop._reading import ROWS_READ
from fepipe.ops.numpyop._rows import Allocator, Rows, join
from fepipe.ops.numpyop._stack import Column, Fuser, Stack

# Samples go on to the next stage once they fill this much, so that a batch of large photos is never held whole.
_PIECE_BYTES = 8 * 2**20
_DATASET_RNG_KEY = derive_key("dataset")
LOADING = Activity("numpyop", "dataset")
JOINING = Activity("numpyop", "fused pass and batching")
# These mean that the definition or the machine is at fault, not one sample.
_NEVER_SKIPPED = (ConfigError, MissingKeyError, MemoryError, FepipeWarning, bdb.BdbQuit)


@dataclass
class Job:
    """What stays the same for a whole pass. `dataset` is None when tasks bring their samples with them."""

    recipe: Recipe
    dataset: Any
    keys: Sequence[str] | None
    skip_errors: bool
    fuser: Fuser | None

    @cached_property
    def is_pure(self) -> bool:
        return self.dataset is None and all(is_pure(node.op) for node in self.recipe.nodes)

    @cached_property
    def generators(self) -> Generators:
        return [] if self.dataset is None else private_generators(self.dataset)

    @cached_property
    def users_cached_ops(self) -> list[Op]:
        """They may open files, or work out the names of those that a built-in op opens."""
        return [node.op for stage in self.recipe.cached for node in walk(stage.nodes) if not is_pure(node.op)]

    @cached_property
    def named_files(self) -> list[str]:
        return files_named_by(self.users_cached_ops)

    def __reduce__(self) -> tuple[object, ...]:
        return Job, (self.recipe, self.dataset, self.keys, self.skip_errors, self.fuser)


@dataclass
class Task:
    """Some visits. `rows` holds their positions and rng keys, and the samples too unless the job has the dataset.

    Attributes:
        items: for each position, the dataset's index, or a Supply's item, and the rng key of the round through it.
        ready: samples that a Cache had, which join the others after the cached stages.
        keeps: return the samples as they reach the Cache, which has room for them.
        careful: take every stage one sample at a time, to find the sample that kills a worker.
    """

    rows: Rows
    items: dict[int, tuple[Any, int]] = field(default_factory=dict)
    ready: Rows | None = None
    keeps: bool = False
    timed: bool = False
    careful: bool = False

    def only(self, wanted: Callable[[np.ndarray], np.ndarray]) -> "Task":
        """Return the task for the positions that `wanted` marks."""

        def narrowed(rows: Rows) -> Rows:
            return rows.take(np.flatnonzero(wanted(positions_of(rows))))

        return replace(self, rows=narrowed(self.rows), ready=self.ready and narrowed(self.ready))


@dataclass
class Drop:
    """A sample that was filtered out, or that failed."""

    position: int
    replacement: bool = False
    error: Exception | None = None
    file: str = ""

    def is_fatal(self, skip_errors: bool) -> bool:
        return self.error is not None and (not skip_errors or isinstance(self.error, _NEVER_SKIPPED))


@dataclass
class Chunk:
    """A task's result: the surviving samples in order, key by key.

    Attributes:
        keys: every key that the samples had at the end, whether kept or not.
        grouped: the dataset's items are whole batches, so equal positions belong together.
        fresh: samples as they reached a Cache.
    """

    columns: Keys = field(default_factory=dict)
    drops: list[Drop] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    grouped: bool = False
    fresh: list[Rows] = field(default_factory=list)
    seconds: float = 0.0
    stopwatch: Stopwatch | None = None


def positions_of(rows: Rows, key: str = POSITION) -> np.ndarray:
    column = rows.columns[key]
    return column.array() if isinstance(column, Stack) else np.asarray(column, np.int64)


def _size(value: object) -> int:
    return value.nbytes if isinstance(value, np.ndarray) else 64


class _NoDraws(Subscriber):
    """For the ops before a Cache: it refuses any that draws a random number."""

    def __init__(self, inner: Subscriber | None) -> None:
        self._inner = inner

    @contextmanager
    def around_op(self, event: OpEvent) -> Iterator[None]:
        node = event.node
        before = tally.draws
        with nullcontext() if self._inner is None else self._inner.around_op(event):
            yield
        if node and (tally.draws > before or (not is_pure(node.op) and drawn_since_seeding())):
            raise ConfigError(
                f"{node} is random, and a Cache comes after it, so every epoch would get the same random choices. "
                "Move the Cache before that op."
            )


class Work:
    """One run of one task.

    Args:
        heartbeat: gets the position, the op's place in the recipe and a running count, before each call.
    """

    def __init__(
        self,
        job: Job,
        task: Task,
        allocate: Allocator = np.empty,
        heartbeat: MutableSequence[int] | None = None,
        subscriber: Subscriber | None = None,
    ) -> None:
        self._job, self._task = job, task
        self._allocate = allocate
        self._heartbeat = [0, 0, 0] if heartbeat is None else heartbeat
        self._chunk = Chunk(stopwatch=Stopwatch() if task.timed else None)
        self._subscriber = subscriber or self._chunk.stopwatch
        self._state = {"mode": job.recipe.mode}
        self._places = {node: place for place, node in enumerate(job.recipe.nodes)}
        self._stop_at = np.inf
        self._watches_files = task.keeps and bool(job.users_cached_ops)
        self._stamps: Stamps = {file: stamp(file) for file in job.named_files} if self._watches_files else {}

    def run(self) -> Chunk:
        start = time.perf_counter()
        job = self._job
        with nullcontext() if job.is_pure else preserved(RandomGenerators(self._private_generators())):
            pieces = iter([self._task.rows]) if job.dataset is None else self._load()
            if job.recipe.cached:
                pieces = self._meet_cache(self._through(job.recipe.cached, pieces))
            finished = [self._finish(piece) for piece in self._through(job.recipe.stages, pieces)]
        with self._watching(JOINING, range(sum(map(len, finished)))):
            self._chunk.columns = _joined(finished, lambda columns: join(columns, self._allocate))
        self._chunk.drops.sort(key=lambda drop: drop.position)
        self._chunk.seconds = time.perf_counter() - start
        return self._chunk

    def load_only(self) -> tuple[list[Rows], Chunk]:
        with preserved(RandomGenerators(self._job.generators)):
            return list(self._load()), self._chunk

    def _private_generators(self) -> Generators:
        impure = [node for node in walk(self._job.recipe.nodes) if not is_pure(node.op)]
        return [*self._job.generators, *(generator for node in impure for generator in node.generators)]

    def _watching(self, part: Activity, store: object) -> AbstractContextManager[object]:
        return nullcontext() if self._subscriber is None else self._subscriber.around_op(OpEvent(part, None, store))

    def _subscriber_of(self, stage: RecipeStage) -> Subscriber | None:
        return _NoDraws(self._subscriber) if stage.cached else self._subscriber

    def _beat(self, position: int, place: int) -> None:
        self._heartbeat[0], self._heartbeat[1] = position, place
        self._heartbeat[2] += 1

    def _drop(self, drop: Drop) -> None:
        self._chunk.drops.append(drop)
        if drop.is_fatal(self._job.skip_errors):
            self._stop_at = min(self._stop_at, drop.position)

    def _through(self, stages: Iterable[RecipeStage], pieces: Iterator[Rows]) -> Iterator[Rows]:
        for stage in stages:
            together = stage.batched and not self._task.careful and not (stage.cached and self._watches_files)
            run = partial(self._together if together else self._one_by_one, stage)
            pieces = itertools.chain.from_iterable(map(run, filter(len, pieces)))
        return filter(len, pieces)

    def _load(self) -> Iterator[Rows]:
        job, rows = self._job, self._task.rows
        samples: list[Keys] = []
        rng_keys: list[int] = []
        size = 0
        checked_keys = None
        for position, rng_key in zip(positions_of(rows).tolist(), rows.rng_keys.tolist(), strict=True):
            if position >= self._stop_at:
                break
            self._beat(position, -1)
            seed_generators(rng_key ^ _DATASET_RNG_KEY, job.generators)
            try:
                with self._watching(LOADING, None):
                    loaded, grouped = sources.load(job.dataset, *self._task.items[position], job.keys)
                for sample in loaded:
                    if sample.keys() != checked_keys:
                        self._chunk.keys = job.recipe.keys_after(sample)
                        checked_keys = set(sample)
            except Exception as error:
                if not isinstance(error, MissingKeyError):
                    add_context(error, f"Raised while {type(job.dataset).__name__} loaded the sample.")
                self._drop(Drop(position, error=error))
                continue
            self._chunk.grouped |= grouped
            keys = job.recipe.keys_to_load(ChainMap(*loaded[::-1]) if grouped else loaded[0])
            if samples and (size > _PIECE_BYTES or samples[0].keys() != {*keys, POSITION}):
                yield _rows_of(samples, rng_keys)
                samples, rng_keys, size = [], [], 0
            samples += [{POSITION: position} | {key: sample.get(key, MISSING) for key in keys} for sample in loaded]
            rng_keys += derive_keys(rng_key, np.arange(len(loaded))).tolist() if grouped else [rng_key]
            size += sum(_size(value) for sample in loaded for value in sample.values())
        if samples:
            yield _rows_of(samples, rng_keys)

    def _together(self, stage: RecipeStage, piece: Rows) -> Iterator[Rows]:
        rows = replace(piece, columns=dict(piece.columns), fuser=self._job.fuser)
        self._beat(int(piece.columns[POSITION][0]), self._places[stage.nodes[0]])
        try:
            run_ops(stage.nodes, rows, self._state, self._subscriber_of(stage))
        except Exception:  # Built-in ops have no side effects, so they can run again to find the guilty samples.
            rows = None  # type: ignore[assignment]
        yield from self._one_by_one(stage, piece) if rows is None else [rows]

    def _one_by_one(self, stage: RecipeStage, piece: Rows) -> Iterator[Rows]:
        touched = {key for node in stage.nodes for key in (*node.op.inputs, *node.op.outputs)}
        given = {key: list(column) for key, column in piece.columns.items() if key in touched}
        untouched = [key for key in piece.columns if key not in touched]
        subscriber = self._subscriber_of(stage)
        # Whoever looks at each op's result needs the whole image.
        crop: Any = stage.crop if self._job.fuser and subscriber is None else None
        rows_read = crop and crop.op.rows_read(piece.rng_keys ^ np.uint64(crop.rng_key), self._job.recipe.mode)
        last_state: dict[str, Any] = dict(self._state) if crop else self._state
        states = [self._state] * (len(stage.nodes) - 1) + [last_state]
        steps = [((node,), self._places[node], state) for node, state in zip(stage.nodes, states, strict=True)]
        watches_files = stage.cached and self._watches_files
        numbers: list[int] = []
        results: list[dict[str, Column]] = []
        size = 0

        def made() -> Rows:
            rows = piece.take(np.array(numbers), untouched)
            new = {key: [result[key][0] for result in results] for key in results[0]}
            found = rows.columns | new
            rows.columns = {key: found[key] for key in piece.columns if key in found} | found
            return rows

        for number, position in enumerate(positions_of(piece).tolist()):
            if position >= self._stop_at:
                break
            one = Rows({key: [column[number]] for key, column in given.items()}, piece.rng_keys[number : number + 1])
            if crop:
                last_state[ROWS_READ] = partial(rows_read, number)
            if watches_files:
                one.columns[OPENED] = [dict(piece.columns[OPENED][number] if OPENED in piece.columns else self._stamps)]
            try:
                with files_read(one.columns[OPENED][0]) if watches_files else NO_CONTEXT:
                    for node, place, state in steps:
                        self._beat(position, place)
                        run_ops(node, one, state, subscriber)
                        if one.dropped:
                            break
            except Exception as error:
                file = str(piece.columns[FILE][number]) if FILE in piece.columns else ""
                self._drop(Drop(position, error=error, file=file))
                continue
            if one.dropped:
                self._drop(Drop(position, one.dropped.replacement))
                continue
            numbers.append(number)
            results.append(one.columns)
            for column in one.columns.values():
                size += _size(column[0])
            if size > _PIECE_BYTES:
                yield made()
                numbers, results, size = [], [], 0
        if numbers:
            yield made()

    def _meet_cache(self, pieces: Iterator[Rows]) -> Iterator[Rows]:
        """Hand the new samples to the Cache, and put those that it had among them."""
        if self._task.keeps:
            self._chunk.fresh = list(pieces)
            pieces = iter(self._chunk.fresh)
        for piece in [merged([*pieces, self._task.ready], ROW)] if self._task.ready else pieces:
            columns = {key: column for key, column in piece.columns.items() if key not in (ROW, OPENED)}
            yield Rows(columns, piece.rng_keys)

    def _finish(self, piece: Rows) -> Rows:
        """Let go of what the batch will not need, large images behind small crops included."""
        kept = self._job.recipe.collated
        columns = {key: each for key, each in piece.columns.items() if kept is None or key in kept or is_hidden(key)}
        for column in columns.values():
            held = column.source if isinstance(column, Stack) and isinstance(column.source, list) else ()
            if sum(map(_size, held)) > 2 * getattr(column, "nbytes", 0) and isinstance(column, Stack):
                with self._watching(JOINING, ()):
                    column.array()
        return Rows(columns | {POSITION: positions_of(piece)}, piece.rng_keys)


def _rows_of(samples: Sequence[Keys], rng_keys: Sequence[int]) -> Rows:
    return Rows({key: [sample[key] for sample in samples] for key in samples[0]}, np.array(rng_keys, np.uint64))


def _joined(pieces: Sequence[Rows], joiner: Callable[[list[Column]], Column]) -> Keys:
    """Join pieces key by key. A key that some pieces lack is MISSING there."""
    keys = dict.fromkeys(key for piece in pieces for key in piece.columns)
    return {key: joiner([piece.columns.get(key, [MISSING] * len(piece)) for piece in pieces]) for key in keys}


def merged(pieces: Sequence[Rows], by: str = POSITION) -> Rows:
    """Put pieces together in the order of their positions, without copying any array."""
    if not pieces:
        return Rows({POSITION: []}, np.empty(0, np.uint64))
    if len(pieces) == 1:
        return replace(pieces[0], columns=dict(pieces[0].columns))
    columns = _joined(pieces, lambda columns: [item for column in columns for item in column])
    rows = Rows(columns, np.concatenate([piece.rng_keys for piece in pieces]))
    return rows.take(np.argsort(positions_of(rows, by), kind="stable"))
