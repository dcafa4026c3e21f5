"""How a Pipeline runs, and how fast."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from fepipe._core.table import format_table
from fepipe._pipeline._executors import Record
from fepipe._pipeline._passes import Pass, SamplePass
from fepipe._pipeline._plan import Plan, Stage
from fepipe._pipeline._work import JOINING, Job
from fepipe.ops._observing import Stopwatch
from fepipe.ops._runner import Node, walk
from fepipe.ops.numpyop._base import is_overridden, is_pure, kind_of


@dataclass(frozen=True)
class OpTime:
    """One op's own time, without that of the ops inside it. A visit is one sample, or after `Batch` one batch."""

    op: str
    inputs: list[str]
    outputs: list[str]
    ms_per_visit: float
    visits: int
    share: float


@dataclass(frozen=True)
class BenchmarkResult:
    """What `Pipeline.benchmark` measured. `ops` comes from a second run, op by op, and is empty unless `detailed`."""

    steps: int
    samples: int
    seconds: float
    ops: list[OpTime]

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.seconds

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds

    def __str__(self) -> str:
        rate = f"{self.steps} steps: {self.steps_per_second:,.1f} steps/sec, {self.samples_per_second:,.0f} samples/sec"
        rows = [
            [op.op, ", ".join(op.inputs), ", ".join(op.outputs), f"{op.ms_per_visit:.4f}", op.visits, f"{op.share:.1%}"]
            for op in self.ops
        ]
        table = format_table(["op (unfused)", "inputs", "outputs", "ms/visit", "visits", "time"], rows, (3, 4, 5))
        return f"{rate}\n{table}" if rows else rate

    def __repr__(self) -> str:
        return f"<BenchmarkResult: {self.samples_per_second:,.0f} samples/sec>"


def time_pass(source: Pass, label: str, log_interval: int | None) -> tuple[int, int, float]:
    steps = samples = 0
    start = lap = time.perf_counter()
    with closing(source.deliveries()) as deliveries:
        for steps, delivery in enumerate(deliveries, 1):
            samples += delivery.size
            if log_interval and steps % log_interval == 0:
                lap, earlier = time.perf_counter(), lap
                print(f"fepipe-Benchmark: {label}; step: {steps}; steps/sec: {log_interval / (lap - earlier):.1f};")
    return steps, samples, time.perf_counter() - start


def op_times(passes: Sequence[Pass]) -> list[OpTime]:
    stopwatch = Stopwatch()
    for source in passes:
        source.stopwatch = stopwatch
        time_pass(source, "", None)
    plans = [
        inner.plan
        for source in passes
        for inner in getattr(source, "passes", [source])
        if isinstance(inner, SamplePass)
    ]
    ops = {node.part: node.op for plan in plans for node in walk([*plan.on_samples, *plan.on_batches])}
    seconds, visits = stopwatch.totals()
    total = sum(seconds.values())
    return [
        OpTime(
            "batching" if part == JOINING else part.name.partition("(")[0],
            ops[part].inputs if part in ops else [],
            ops[part].outputs if part in ops else [],
            1000 * seconds[part] / visits[part],
            visits[part],
            seconds[part] / total,
        )
        for part in dict.fromkeys([*(part for part in seconds if part not in (*ops, JOINING)), *ops, JOINING])
        if visits[part]
    ]


def _where(job: Job, num_process: int | None, helpers: int, record: Record) -> str:
    if num_process is not None:
        place = f"in {num_process} worker process{'es' * (num_process > 1)}" if num_process else "in the calling thread"
        return f"{place}, because num_process={num_process}"
    if job.is_pure:
        if not job.recipe.nodes:
            return "in the calling thread, because there is no op to run"
        return (
            f"on {helpers} thread{'s' * (helpers > 1)}, "
            f"because every op is built in and its native work releases the GIL"
        )
    if record.workers_refused:
        return f"in the calling thread. {record.workers_refused.rstrip('.')}"
    if record.workers_proved:
        return f"in {helpers} worker processes, because your own Python code proved slow enough to pay for them"
    return f"in the calling thread at first; your own Python code moves to {helpers} workers if it proves slow enough"


def _describe(stage: Stage, fuses: bool) -> Iterator[tuple[Node, str, str]]:
    """Group ops as their steps will pile up: along a key, until an op that needs the values reads it."""
    groups: list[list[Node]] = []
    open_groups: dict[str, list[Node]] = {}
    for node in stage.nodes:
        joined = next((open_groups[key] for key in node.op.inputs if key in open_groups), [])
        for key in (*node.op.inputs, *node.op.outputs):
            open_groups.pop(key, None)
        if stage.batched and fuses and kind_of(node.op).fuses:
            groups += [] if joined else [joined]
            joined.append(node)
            open_groups |= dict.fromkeys(node.op.outputs, joined)
    numbers = {node: number for number, group in enumerate((g for g in groups if len(g) > 1), 1) for node in group}
    for node in stage.nodes:
        if node in numbers:
            yield node, f"fused pass {numbers[node]}", f"kind: {kind_of(node.op).value}"
        elif stage.batched:
            yield node, "whole batch", f"kind: {kind_of(node.op).value}"
        elif is_pure(node.op):
            yield node, "by sample", "built in, and works on one sample at a time"
        else:
            yield node, "by sample", "its forward is your own" if is_overridden(node.op) else "it calls your code"


def explain(plan: Plan, job: Job, num_process: int | None, helpers: int, record: Record) -> str:
    def rows(stages: Sequence[Stage]) -> list[list[str]]:
        return [[node.part.name, *rest] for stage in stages for node, *rest in _describe(stage, job.fuser is not None)]

    table = rows(plan.recipe.cached)
    if plan.cache is not None:
        table.append(["Cache", "calling thread", "the ops above run once for each sample"])
    table += rows(plan.recipe.stages)
    table.append(["batching", "", f"batch size {plan.batch_size}" if plan.batch_size else "items are not stacked"])
    table += [[node.part.name, "calling thread", "it comes after Batch"] for node in plan.on_batches]
    reading = "" if job.dataset is None else f"{type(job.dataset).__name__} is read sample by sample. "
    where = _where(job, num_process, helpers, record)
    return f"{format_table(['op', 'runs as', 'why'], table)}\n{reading}Samples are made {where}."
