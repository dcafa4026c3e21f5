"""Where tasks run: in the calling thread, on threads, or in worker processes. The choice never changes a result."""

import os
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cv2
import numpy as np

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.machine import keep_freed_memory, usable_cores
from fepipe._core.values import leaves
from fepipe._pipeline._buffers import BufferPool
from fepipe._pipeline._work import Chunk, Job, Task, Work
from fepipe._pipeline._workers import NameVisit, SharedJob, WorkerPool, encode_job
from fepipe.errors import FepipeError
from fepipe.ops.numpyop._rows import Allocator

_MOST_HELPERS = 16
# A task should be long enough to hide its own Python, for which threads take turns, and small enough to bound memory.
_TASK_SECONDS = 0.05
_TASK_BYTES = 24 * 2**20
_TASK_BATCHES = 256
# Starting workers takes about a second, and handing a batch over a fraction of a millisecond.
_SECONDS_WORTH_WORKERS = 1.0
_BATCH_SECONDS_WORTH_WORKERS = 1e-3


def _bytes_of(column: object) -> float:
    """A list's size is judged from a few of its samples."""
    if not isinstance(column, list) or not column:
        return int(getattr(column, "nbytes", 0))
    few = column[:: -(-len(column) // 8)]
    sizes = (len(leaf) if isinstance(leaf, str | bytes) else getattr(leaf, "nbytes", 8) for leaf in leaves(few))
    return sum(sizes) * len(column) / len(few)


@dataclass
class Pending:
    result: Callable[[], Chunk]
    cancel: Callable[[], object] = lambda: None


@dataclass
class Record:
    """What earlier tasks of one mode and dataset have shown. `subject` is the dataset and the ops that they ran."""

    subject: tuple[int, ...] = ()
    seconds: float = 0.0
    seconds_a_visit: float = 0.0
    bytes_a_visit: float = 0.0
    workers_proved: bool = False
    workers_refused: str = ""


class Executors:
    """A Pipeline's threads, processes and buffers, which last from one pass to the next."""

    def __init__(self, worker_timeout: float | None, reuse_buffers: bool) -> None:
        self._arguments = worker_timeout, reuse_buffers
        self._buffers = BufferPool()
        self.allocate: Allocator = self._buffers.allocate if checks.flag("reuse_buffers", reuse_buffers) else np.empty
        self._records: dict[Hashable, Record] = {}
        self._threads: ThreadPoolExecutor | None = None
        self._pool: WorkerPool | None = None

    @property
    def helpers(self) -> int:
        return min(usable_cores(), _MOST_HELPERS)

    def __reduce__(self) -> tuple[object, ...]:
        return Executors, self._arguments

    def record(self, name: Hashable, job: Job) -> Record:
        """Return what is known of a job. What held for one op says nothing of the next that a Scheduler brings."""
        subject = (id(job.dataset), *(id(node.op) for node in job.recipe.nodes))
        if name not in self._records or self._records[name].subject != subject:
            self._records[name] = Record(subject)
        return self._records[name]

    def threads(self) -> ThreadPoolExecutor:
        self._threads = self._threads or ThreadPoolExecutor(self.helpers, "fepipe")
        return self._threads

    def pool(self, count: int) -> WorkerPool:
        if self._pool is not None and self._pool.count != count:
            self._pool.close()
            self._pool = None
        self._pool = self._pool or WorkerPool(count, self._arguments[0], self.allocate)
        return self._pool

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        if self._threads is not None:
            self._threads.shutdown(wait=False)  # A pass that is still open needs the tasks that it has under way.
        self._threads = None
        self._buffers.clear()


class Dispatcher:
    """Runs one pass's tasks. With `num_process=None` it starts in the calling thread and moves on what it measures."""

    def __init__(
        self, executors: Executors, num_process: int | None, name: Hashable, job: Job, name_visit: NameVisit
    ) -> None:
        self._executors = executors
        self._job = job
        self._name, self._name_visit = name, name_visit
        self._record = executors.record(name, job)
        keep_freed_memory()
        self._chooses = num_process is None
        self._pool = executors.pool(num_process or executors.helpers) if num_process else None
        self._shared: SharedJob | None = None
        self._in_workers = bool(num_process)
        self._on_threads = self._chooses and job.is_pure and bool(job.recipe.nodes)
        self._opencv_threads: int | None = None
        self._pickled_before: list[bytes] | None = None
        if self._chooses and not job.is_pure and self._record.workers_proved:
            self._try(self._move_to_workers)

    @property
    def depth(self) -> int:
        """How many tasks may be under way."""
        if self._in_workers and self._pool is not None:
            return 2 * self._pool.count
        return self._executors.helpers + 2 if self._on_threads and self._record.seconds else 1

    def batches_a_task(self, batch_size: int) -> int:
        record = self._record
        if not record.seconds_a_visit or not (self._in_workers or (self._chooses and self._job.is_pure)):
            return 1
        visits = min(_TASK_SECONDS / record.seconds_a_visit, _TASK_BYTES / max(record.bytes_a_visit, 1))
        return int(min(max(visits // batch_size, 1), _TASK_BATCHES))

    def submit(self, task: Task) -> Pending:
        if self._in_workers and (pool := self._pool) is not None:
            self._shared = self._shared or pool.share(self._name, self._job, self._name_visit)
            ticket = pool.submit(self._shared, task)
            return Pending(lambda: self._with_real_errors(task, pool.result(ticket)), lambda: pool.abandon(ticket))
        work = Work(self._job, task, self._executors.allocate)
        if self.depth == 1:
            return Pending(work.run)
        if self._opencv_threads is None:
            self._opencv_threads = cv2.getNumThreads()
            cv2.setNumThreads(1)
        future = self._executors.threads().submit(work.run)
        return Pending(future.result, future.cancel)

    def close(self) -> None:
        if self._opencv_threads is not None and self._opencv_threads != 1:
            cv2.setNumThreads(self._opencv_threads)

    def _with_real_errors(self, task: Task, chunk: Chunk) -> Chunk:
        """Make a worker's fatal error again here, so that it has a live traceback, as with `num_process=0`."""
        for drop in chunk.drops:
            if drop.is_fatal(self._job.skip_errors) and (stack := getattr(drop.error, "fepipe_stack", "")):
                again = Work(self._job, task.only(lambda positions: positions == drop.position)).run()  # noqa: B023
                if repeated := next((other.error for other in again.drops if other.error), None):
                    drop.error = repeated
                elif drop.error is not None:
                    drop.error.add_note(f"It happened in a worker, and does not repeat outside one:\n{stack}".rstrip())
                break
        return chunk

    def learn(self, task: Task, chunk: Chunk, visits: int, batch_size: int, visits_left: int) -> None:
        record = self._record
        record.seconds += chunk.seconds
        record.seconds_a_visit = chunk.seconds / visits
        record.bytes_a_visit = sum(map(_bytes_of, chunk.columns.values())) / visits
        settled = self._in_workers or record.workers_refused or self._job.is_pure
        if not self._chooses or settled or self._executors.helpers < 2 or os.name == "nt":
            return
        # One slow start, such as a first import, should not be taken for the pace.
        measured = record.seconds > 2 * chunk.seconds or chunk.seconds > _SECONDS_WORTH_WORKERS
        expected = record.seconds + record.seconds_a_visit * visits_left
        is_slow = record.seconds_a_visit * batch_size > _BATCH_SECONDS_WORTH_WORKERS
        if (measured and is_slow and expected > _SECONDS_WORTH_WORKERS) or self._shared is not None:
            self._try(lambda: self._approach_workers(task, chunk))

    def _try(self, attempt: Callable[[], None]) -> None:
        try:
            attempt()
        except Exception as error:
            self._record.workers_refused = str(error)
            self._in_workers = self._record.workers_proved = False
            self._executors.close()
            warn(f"Workers would make this Pipeline faster, but it stays in the calling thread. {error}")

    def _move_to_workers(self) -> None:
        self._pool = self._executors.pool(self._executors.helpers)
        self._shared = self._pool.share(self._name, self._job, self._name_visit)
        self._in_workers = self._record.workers_proved

    def _approach_workers(self, task: Task, chunk: Chunk) -> None:
        """Take one step a task: see that the ops keep no state, start workers, and see that they agree."""
        if self._pool is None or self._shared is None:
            pickled = [bytes(part[: 2**24]) for part in encode_job(self._job)]
            if self._pickled_before is None:
                self._pickled_before = pickled
            elif pickled != self._pickled_before:
                raise FepipeError(
                    "An op or the dataset changes its own state as it runs, and each worker would change a copy. "
                    "If that does no harm, pass num_process=N; to silence this, pass num_process=0."
                )
            else:
                self._move_to_workers()
        elif self._pool.is_ready(self._shared):
            if _values(self._pool.result(self._pool.submit(self._shared, task))) != _values(chunk):
                raise FepipeError(
                    "A worker's results differ from this process's, so an op or the dataset depends on more than "
                    "its inputs and the seeded generators. To use workers anyway, pass num_process=N."
                )
            self._in_workers = self._record.workers_proved = True


def _values(chunk: Chunk) -> list[bytes]:
    plain = (leaf for leaf in leaves(chunk.columns) if isinstance(leaf, np.ndarray | np.generic | str | int | float))
    return [np.asarray(leaf).tobytes() for leaf in plain]
