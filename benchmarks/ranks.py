"""Time two ranks of fepipe beside a hand-written DistributedDataParallel loop, and measure what an exchange costs.

    python benchmarks/ranks.py [--rounds 11] [--backend torch]

Each rank has one thread, and 32 images or 8 texts of every batch.
The hand-written loop has its batches ready in memory, while fepipe also shuffles and makes its batches.
Neither augments. Within one job the two take turns of an epoch.
The median of the rounds is printed, with its quartiles.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import training

RANKS, BATCH = 2, 2 * training.BATCH
# Each epoch ends with a dozen small exchanges, which would weigh too much in shorter ones.
SAMPLES = {"lenet": 6400, "loop": 48_000, "gpt2": 400}
TEXTS, TOKENS = 16, 64


def token_ids() -> np.ndarray:
    return np.random.default_rng(0).integers(1, training.WORDS, (SAMPLES["gpt2"], TOKENS))


def gpt2_by_hand(rank: int) -> Callable[[], None]:
    import torch

    model = torch.nn.parallel.DistributedDataParallel(training.small_gpt2())
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    batches = torch.from_numpy(token_ids()[rank::RANKS].copy()).split(TEXTS // RANKS)

    def epoch() -> None:
        for ids in batches:
            optimizer.zero_grad()
            model(input_ids=ids, labels=ids).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return epoch


def gpt2_estimator(traces: list[Any], epochs: int) -> Any:
    import fepipe as fe
    from fepipe.datasets import NumpyDataset
    from fepipe.ops.tensorop import ModelOp, UpdateOp

    model = fe.build(training.small_gpt2, "adam")
    pipeline = fe.Pipeline(NumpyDataset({"input_ids": token_ids(), "labels": token_ids()}), batch_size=TEXTS)
    network = fe.Network([ModelOp(model, ("input_ids", "labels"), "loss"), UpdateOp(model, "loss", clip_norm=1.0)])
    return fe.Estimator(pipeline, network, epochs, traces=traces)


def by_hand(size: str, rank: int) -> Callable[[], None]:
    from torch.nn.parallel import DistributedDataParallel

    if size == "gpt2":
        return gpt2_by_hand(rank)
    step, convert = training.torch_step(size, DistributedDataParallel)
    x, y = training.columns(size, SAMPLES[size])
    x, y = (x if size == "loop" else x / np.float32(255))[rank::RANKS], y[rank::RANKS]
    starts = range(0, len(y), training.BATCH)
    batches = [(convert(x[n : n + training.BATCH]), convert(y[n : n + training.BATCH])) for n in starts]

    def epoch() -> None:
        for batch in batches:
            step(*batch)

    return epoch


def in_turns(size: str, backend: str, rounds: int) -> tuple[np.ndarray, Any]:
    """Return the seconds of each round's two epochs, fepipe's first. One round before them is for warming up."""
    from fepipe.traces import Trace

    times: list[tuple[float, float]] = []

    class Turns(Trace):
        def on_begin(self, data: Any) -> None:
            has_rival = backend == "torch" and self.system.world_size > 1
            self.rival = by_hand(size, self.system.rank) if has_rival else lambda: None
            self.start = time.perf_counter()

        def on_epoch_end(self, data: Any) -> None:
            middle = time.perf_counter()
            self.rival()
            times.append((middle - self.start, time.perf_counter() - middle))
            self.start = time.perf_counter()

    if size == "gpt2":
        estimator = gpt2_estimator([Turns()], rounds + 1)
    else:
        estimator = training.make_estimator(size, backend, [Turns()], rounds + 1, BATCH, SAMPLES[size], augment=False)
    estimator.system.log_steps = None
    estimator.fit()
    return np.array(times[1:]).T, estimator.system


def exchange_seconds(system: Any, megabytes: float) -> float:
    """The time of one flat sum of gradients."""
    backend, times = system.network.backend, []
    gradient = backend.tensors.from_numpy(np.ones(max(1, int(megabytes * 250_000)), np.float32))
    for _ in range(30):
        start = time.perf_counter()
        system.strategy.collectives.mean([gradient], [gradient])
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def fepipe_run(backend: str, rounds: int) -> None:
    figures: dict[str, list[float]] = {}
    for size, samples in SAMPLES.items():
        if size == "gpt2" and backend != "torch":
            continue
        (own, rival), system = in_turns(size, backend, rounds)
        figures[f"{size}: fepipe, ms a step"] = list(1000 * own * (TEXTS if size == "gpt2" else BATCH) / samples)
        if backend == "torch" and system.world_size > 1:
            figures[f"{size}: speed against DDP"] = list(rival / own)
    for megabytes in (0, 1, 40) if system.world_size > 1 else ():
        figures[f"exchange of {megabytes} MB, ms"] = [1000 * exchange_seconds(system, megabytes)]
    if system.rank == 0:
        print(json.dumps(figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--backend", nargs="+", default=["torch", "tensorflow"])
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", TF_NUM_INTRAOP_THREADS="1")
    for backend, ranks in itertools.product(args.backend, (RANKS, 1)):
        command = ["run", __file__, "--nproc", str(ranks), "--backend", backend, "--rounds", str(args.rounds)]
        output = subprocess.run([sys.executable, "-m", "fepipe", *command], stdout=subprocess.PIPE, check=True).stdout
        for name, values in json.loads(output.splitlines()[-1]).items():
            low, middle, high = np.quantile(values, (0.25, 0.5, 0.75))
            print(f"{backend:11}{ranks} rank(s)  {name:28}{middle:8.2f} ({low:.2f} to {high:.2f})", flush=True)


if __name__ == "__main__":
    main()
