"""Time fepipe beside hand-written PyTorch and TensorFlow code, on data that this script makes.

    python benchmarks/compare.py [WORKLOAD ...] [--runs 3] [--chart FILE.png]

Each contender runs in a process of its own, and they take turns. Its figure is samples per second in the fastest
epoch after the first. The ratio is to the workload's first contender within one run; the median over runs is printed.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import loading
import training

WORKLOADS = {**loading.WORKLOADS, **training.WORKLOADS}


def measure(workload: str, contender: str, folder: str) -> float:
    command = [sys.executable, __file__, workload, "--one", contender, folder]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{workload}, {contender}:\n{done.stderr}")
    return float(done.stdout.splitlines()[-1])


def draw(ratios: dict[str, dict[str, float]], path: str) -> None:
    from matplotlib.figure import Figure

    bars = [(f"{workload}: {name}", ratio) for workload, row in ratios.items() for name, ratio in row.items()]
    figure = Figure((8, 0.8 + 0.27 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6fb0" if "fepipe" in label else "#aaaaaa" for label, _ in bars]
    axes.bar_label(axes.barh(*zip(*bars, strict=True), color=colours), fmt="%.2f", padding=3)
    axes.set(xlabel="samples per second, against the workload's grey baseline", ylim=(len(bars) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--chart")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        samples, ticks = WORKLOADS[args.workloads[0]][args.one[0]](Path(args.one[1]))
        print(samples / min(later - earlier for earlier, later in itertools.pairwise(ticks)))
        return
    ratios: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for workload in args.workloads or WORKLOADS:
            names = list(WORKLOADS[workload])
            runs = [{name: measure(workload, name, folder) for name in names} for _ in range(args.runs)]
            ratios[workload] = {name: statistics.median(run[name] / run[names[0]] for run in runs) for name in names}
            for name, ratio in ratios[workload].items():
                rate = statistics.median(run[name] for run in runs)
                print(f"{workload:12} {name:24} {rate:10,.0f} samples/s {ratio:6.2f}", flush=True)
    if args.chart:
        draw(ratios, args.chart)


if __name__ == "__main__":
    main()
