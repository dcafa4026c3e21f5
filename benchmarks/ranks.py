"""Time two ranks of fepipe beside a hand-written DistributedDataParallel loop, and measure what an exchange costs.

    python benchmarks/ranks.py [--runs 5] [--backend torch]

Each rank has one thread and 32 samples of every batch. The hand-written loop has its batches ready in memory, while
fepipe also shuffles and augments. Within one job the two take turns, and each figure is from its fastest epoch.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np
import training

RANKS, BATCH = 2, 2 * training.BATCH


def fastest(ticks: list[float]) -> float:
    return min(later - earlier for earlier, later in itertools.pairwise(ticks))


def with_fepipe(size: str, backend: str) -> tuple[float, Any]:
    from fepipe.traces import Trace

    ticks: list[float] = []

    class Clock(Trace):
        def on_epoch_end(self, data: Any) -> None:
            ticks.append(time.perf_counter())

    estimator = training.make_estimator(size, backend, [Clock()], batch=BATCH)
    estimator.system.log_steps = None
    estimator.fit()
    return fastest(ticks), estimator.system


def by_hand(size: str, rank: int) -> float:
    from torch.nn.parallel import DistributedDataParallel

    step, convert = training.torch_step(size, DistributedDataParallel)
    x, y = training.columns(size)
    x, y = (x if size == "loop" else x / np.float32(255))[rank::RANKS], y[rank::RANKS]
    starts = range(0, len(y), training.BATCH)
    batches, ticks = [(convert(x[n : n + training.BATCH]), convert(y[n : n + training.BATCH])) for n in starts], []
    for _ in range(training.EPOCHS):
        for batch in batches:
            step(*batch)
        ticks.append(time.perf_counter())
    return fastest(ticks)


def exchange_seconds(system: Any, megabytes: float) -> float:
    """The time of one flat sum of gradients."""
    backend, times = system.network.backend, []
    gradient = backend.tensors.from_numpy(np.ones(max(1, int(megabytes * 250_000)), np.float32))
    for _ in range(30):
        start = time.perf_counter()
        system.strategy.collectives.mean([gradient], [gradient])
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def fepipe_run(backend: str, runs: int) -> None:
    figures: dict[str, list[float]] = {}
    for _, size in itertools.product(range(runs), ("lenet", "loop")):
        seconds, system = with_fepipe(size, backend)
        steps = len(training.columns(size)[1]) / BATCH
        figures.setdefault(f"{size}: fepipe, ms a step", []).append(1000 * seconds / steps)
        if backend == "torch" and system.world_size > 1:
            figures.setdefault(f"{size}: speed against DDP", []).append(by_hand(size, system.rank) / seconds)
    for megabytes in (0, 1, 40) if system.world_size > 1 else ():
        figures[f"exchange of {megabytes} MB, ms"] = [1000 * exchange_seconds(system, megabytes)]
    if system.rank == 0:
        print(json.dumps(figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--backend", nargs="+", default=["torch", "tensorflow"])
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", TF_NUM_INTRAOP_THREADS="1")
    for backend, ranks in itertools.product(args.backend, (RANKS, 1)):
        command = ["run", __file__, "--nproc", str(ranks), "--backend", backend, "--runs", str(args.runs)]
        output = subprocess.run([sys.executable, "-m", "fepipe", *command], stdout=subprocess.PIPE, check=True).stdout
        for name, values in json.loads(output.splitlines()[-1]).items():
            every = " ".join(f"{value:.2f}" for value in values)
            print(f"{backend:11}{ranks} rank(s)  {name:28}{statistics.median(values):8.2f}   ({every})", flush=True)


if __name__ == "__main__":
    main()
