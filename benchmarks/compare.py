"""Time fepipe beside other loaders and hand-written loops, on data that this script makes. It needs Linux.

    python benchmarks/compare.py [WORKLOAD ...] [--starts 3] [--rounds 5] [--chart FILE.png]

Each contender lives in a process of its own. After a warm-up they take turns of one short epoch, so that a change in
the machine's speed meets them alike and nobody can work ahead. A ratio is of samples per second within one round, and
the median over the rounds is printed with its quartiles. One process can be a tenth faster than the next for as long
as it lives, so all of this is started several times. Memory is the peak during one more epoch, of the process and its
workers together, without the files of libraries. A contender whose library is not installed is left out.
"""

import argparse
import importlib.util
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import loading
import numpy as np
import psutil
import training

from fepipe._core.machine import keep_freed_memory

WORKLOADS = {**loading.WORKLOADS, **training.WORKLOADS}
USUAL_WORKLOADS = [name for name in WORKLOADS if name not in loading.RECIPES[5:]]
WARM_UP_EPOCHS, WARM_UP_SECONDS = 2, 3


class Result(NamedTuple):
    workload: str
    contender: str
    against: str
    rate: float
    quartiles: np.ndarray
    mebibytes: float

    def __str__(self) -> str:
        ratio = "{1:.2f} ({0:.2f} to {2:.2f})".format(*self.quartiles) if self.against else ""
        cells = self.workload, self.contender, f"{self.rate:,.0f}", ratio, self.against, f"{self.mebibytes:,.0f}"
        return f"| {' | '.join(cells)} |"


def contend(workload: str, name: str, folder: Path, pipe: Connection) -> None:
    """Run epochs for ever. After the warm-up, report each one's speed and wait to be asked for the next."""
    with open(folder / f"{workload} {name}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    multiprocessing.set_start_method("fork", force=True)  # As in a script, for a DataLoader's workers.
    keep_freed_memory()  # fepipe does this for itself, and any program can.
    ends: list[float] = []
    start = time.perf_counter()

    def tick(samples: int) -> None:
        nonlocal start
        ends.append(time.perf_counter())
        if len(ends) >= WARM_UP_EPOCHS and ends[-1] - ends[0] > WARM_UP_SECONDS:
            pipe.send(samples / (ends[-1] - start))
            if not pipe.recv():
                sys.exit()
        start = time.perf_counter()

    WORKLOADS[workload][name].run(folder, tick)


def turn(pipe: Connection) -> float:
    time.sleep(0.05)  # The threads of the one before spin for a while.
    pipe.send(True)
    return pipe.recv()


def peak_memory(pid: int, pipe: Connection) -> float:
    """Watch one epoch, and return MiB. A page that several of the processes share counts once."""
    processes, peak = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)], 0
    pipe.send(True)
    while not (peak and pipe.poll(0.01)):
        lines = []
        for process in processes:
            with suppress(FileNotFoundError, ProcessLookupError):
                lines += Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
        peak = max(peak, 1, sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem"))))
    pipe.recv()
    return peak / 1024


def take_turns(workload: str, rounds: int, folder: Path) -> dict[str, tuple[list[float], float]]:
    """Start the contenders, and return each one's rates and memory."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, {}
    for name, contender in WORKLOADS[workload].items():
        if not importlib.util.find_spec(contender.library):
            print(f"{workload}: {name} is left out, since {contender.library} is not installed.", file=sys.stderr)
            continue
        pipes[name], theirs = context.Pipe()
        processes[name] = context.Process(target=contend, args=(workload, name, folder, theirs))
        processes[name].start()
        theirs.close()
    names = list(pipes)
    rates: dict[str, list[float]] = {name: [] for name in names}
    memory = {}
    try:
        for name in names:
            pipes[name].recv()
        for number in range(rounds):
            for name in reversed(names) if number % 2 else names:
                rates[name].append(turn(pipes[name]))
        for name in names:
            memory[name] = peak_memory(processes[name].pid, pipes[name])
    except (EOFError, ConnectionError):
        sys.exit(f"{workload}: {name} failed.\n{(folder / f'{workload} {name}.log').read_text()[-4000:]}")
    finally:
        for pipe in pipes.values():
            with suppress(ConnectionError):
                pipe.send(False)
        for process in processes.values():
            process.join(10)
            process.kill()
    return {name: (rates[name], memory[name]) for name in names}


def measure(workload: str, starts: int, rounds: int, folder: Path) -> list[Result]:
    runs = [take_turns(workload, rounds, folder) for _ in range(starts)]
    names = list(runs[0])
    rates = {name: [rate for run in runs for rate in run[name][0]] for name in names}
    memory = {name: max(run[name][1] for run in runs) for name in names}
    results = []
    for name in names:
        against = WORKLOADS[workload][name].against or names[0]
        quartiles = np.quantile(np.divide(rates[name], rates[against]), (0.25, 0.5, 0.75))
        rate = float(np.median(rates[name]))
        results.append(Result(workload, name, "" if name == against else against, rate, quartiles, memory[name]))
    return results


def draw(results: list[Result], path: str) -> None:
    from matplotlib.figure import Figure

    shown = [result for result in results if result.against]
    figure = Figure((9, 1 + 0.26 * len(shown)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=0.8)
    for row, result in enumerate(shown):
        low, middle, high = result.quartiles
        colour = "#2a6fb0" if result.contender.startswith("fepipe") else "#999999"
        axes.barh(row, middle - 1, left=1, color=colour, xerr=[[middle - low], [high - middle]])
        axes.annotate(f"{middle:.2f}", (max(high, 1), row), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(shown)), [f"{each.workload}: {each.contender} / {each.against}" for each in shown])
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.1)
    axes.set(xlabel="ratio of samples per second: median and quartiles", ylim=(len(shown) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choices = f"{', '.join(USUAL_WORKLOADS)}, or a further recipe up to {loading.RECIPES[-1]}"
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=choices)
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart")
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"{min(unknown)} is none of {choices}")
    workloads = args.workloads or USUAL_WORKLOADS
    print("| Workload | Contender | Samples/s | Ratio (quartiles) | Against | Peak MiB |\n|---|---|---|---|---|---|")
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for workload in workloads:
            loading.write_files(workload, Path(folder))
            results += (found := measure(workload, args.starts, args.rounds, Path(folder)))
            print(*found, sep="\n", flush=True)
    for workload in filter(loading.RECIPES.__contains__, workloads):
        print(f"\n{workload}: {', '.join(map(loading.described, loading.drawn_recipe(workload)))}")
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
