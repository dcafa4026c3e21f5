"""Time and peak memory of reading a CSV file and a class folder, at two sizes ten times apart.

Each reading has a process of its own, and each figure is the least of three readings. Memory is the peak resident
size of the process, and how much of that came after the imports.
"""

import argparse
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLASSES = 100


def write_csv(folder: Path, rows: int) -> Path:
    path = folder / "table.csv"
    with path.open("w", encoding="utf-8") as file:
        file.write("image,label,weight,id,note\n")
        for row in range(rows):
            note = '"blurred, dark"' if row % 10 == 0 else "fine"
            file.write(f"images/{row % CLASSES}/photo_{row:07}.jpg,{row % CLASSES},{row / 7:.4f},{row:08},{note}\n")
    return path


def write_folder(folder: Path, rows: int) -> Path:
    for label in range(CLASSES):
        inside = folder / f"class_{label:03}"
        inside.mkdir()
        first = inside / "first.jpg"
        first.touch()
        # Hard links list like files, and do not use up the disk's inodes.
        for row in range(1, rows // CLASSES):
            os.link(first, inside / f"photo_{row:07}.jpg")
    return folder


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(path: Path) -> None:
    from fepipe.datasets import CSVDataset, LabeledDirDataset

    memory, wall, before = peak_bytes(), time.perf_counter(), os.times()
    dataset = LabeledDirDataset(path) if path.is_dir() else CSVDataset(path)
    after = os.times()
    seconds = [time.perf_counter() - wall, after.user - before.user, after.system - before.system]
    print(json.dumps([len(dataset), *seconds, peak_bytes() / 1e6, (peak_bytes() - memory) / 1e6]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="the smaller size")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure)
        return
    print(
        f"{'':8}" + "".join(f"{title:>12}" for title in ("rows", "wall s", "user s", "system s", "peak MB", "added MB"))
    )
    for name, write in (("CSV", write_csv), ("folder", write_folder)):
        results = []
        for rows in (arguments.rows, 10 * arguments.rows):
            with tempfile.TemporaryDirectory(prefix="fepipe-reading-") as folder:
                command = [sys.executable, __file__, "--measure", str(write(Path(folder), rows))]
                readings = [json.loads(subprocess.check_output(command)) for _ in range(3)]
            results.append([min(figures) for figures in zip(*readings, strict=True)])
            length, *figures = results[-1]
            print(f"{name:8}{length:>12,}" + "".join(f"{figure:>12.2f}" for figure in figures), flush=True)
        ratios = (large / small if small else math.nan for small, large in zip(*results, strict=True))
        print(f"{'ratio':8}" + "".join(f"{ratio:>12.1f}" for ratio in ratios))


if __name__ == "__main__":
    main()
