"""Time and peak memory of reading a CSV file and a class folder, at two sizes ten times apart.

Each reading has a process of its own. Memory is the rise in peak resident size over that after the imports.
"""

import argparse
import json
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

    memory, wall, cpu = peak_bytes(), time.perf_counter(), time.process_time()
    dataset = LabeledDirDataset(path) if path.is_dir() else CSVDataset(path)
    print(json.dumps([len(dataset), time.perf_counter() - wall, time.process_time() - cpu, peak_bytes() - memory]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="the smaller size")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure)
        return
    print(f"{'source':8}{'rows':>11}{'wall s':>9}{'CPU s':>9}{'peak MB':>9}")
    for name, write in (("CSV", write_csv), ("folder", write_folder)):
        figures = []
        for rows in (arguments.rows, 10 * arguments.rows):
            with tempfile.TemporaryDirectory(prefix="fepipe-reading-") as folder:
                command = [sys.executable, __file__, "--measure", str(write(Path(folder), rows))]
                length, wall, cpu, memory = json.loads(subprocess.check_output(command))
            print(f"{name:8}{length:>11,}{wall:>9.2f}{cpu:>9.2f}{memory / 1e6:>9.1f}", flush=True)
            figures.append((wall, cpu, max(memory, 1)))
        print(
            f"{name:8}{'ratio':>11}" + "".join(f"{large / small:>9.1f}" for small, large in zip(*figures, strict=True))
        )


if __name__ == "__main__":
    main()
