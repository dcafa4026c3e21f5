"""Measure how fast a Pipeline runs, and each of its ops."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from fepipe._core.table import format_table
from fepipe._instrument._stopwatch import Stopwatch
from fepipe._pipeline._iterator import BatchIterator
from fepipe._pipeline._passes import Pass, SamplePass
from fepipe._pipeline._work import JOINING
from fepipe.ops._runner import walk


@dataclass(frozen=True)
class OpTime:
    """One op's own time, without that of the ops inside it. `visits` counts its samples, or after `Batch` batches."""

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
        """Batches per second."""
        return self.steps / self.seconds

    @property
    def samples_per_second(self) -> float:
        """Samples per second."""
        return self.samples / self.seconds

    def __str__(self) -> str:
        rate = f"{self.steps} steps: {self.steps_per_second:,.1f} steps/sec, {self.samples_per_second:,.0f} samples/sec"
        rows = [
            [op.op, ", ".join(op.inputs), ", ".join(op.outputs), f"{op.ms_per_visit:.4f}", op.visits, f"{op.share:.1%}"]
            for op in self.ops
        ]
        table = format_table(["op (unfused)", "inputs", "outputs", "ms/call", "calls", "time"], rows, (3, 4, 5))
        return f"{rate}\n{table}" if rows else rate

    def __repr__(self) -> str:
        return f"<BenchmarkResult: {self.samples_per_second:,.0f} samples/sec>"


def time_pass(source: Pass, label: str, log_interval: int | None) -> tuple[int, int, float]:
    steps = samples = 0
    start = logged = time.perf_counter()
    with BatchIterator(source) as batches:
        for steps, batch in enumerate(batches, 1):
            samples += batch.size
            if log_interval and steps % log_interval == 0:
                earlier, logged = logged, time.perf_counter()
                print(f"fepipe-Benchmark: {label}; step: {steps}; steps/sec: {log_interval / (logged - earlier):.1f};")
    return steps, samples, time.perf_counter() - start


def op_times(passes: Sequence[Pass]) -> list[OpTime]:
    stopwatch = Stopwatch()
    for source in passes:
        source.stopwatch = stopwatch
        time_pass(source, "", None)
    plans = [inner.plan for source in passes for inner in source.source_passes() if isinstance(inner, SamplePass)]
    ops = {node.activity: node.op for plan in plans for node in walk([*plan.on_samples, *plan.on_batches])}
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
