"""See that time and memory stay level: with ten times the data in workers, and over a long run on each backend.

python benchmarks/scaling.py
"""

import subprocess
import sys
import time
from typing import Any

import psutil
from loading import add_noise, thumbnails
from training import make_estimator

import fepipe as fe
from fepipe.datasets import NumpyDataset
from fepipe.ops.numpyop import LambdaOp, Rotate
from fepipe.traces import Trace


def megabytes() -> str:
    """Return the proportional memory of this process and its workers, in which shared pages count once."""
    this = psutil.Process()
    return f"{sum(each.memory_full_info().pss for each in (this, *this.children(recursive=True))) / 2**20:.0f}"


def data(count: str) -> None:
    x, y = thumbnails(int(count))
    ops = [LambdaOp(add_noise, "x", "x"), Rotate(60, image_in="x")]
    pipeline, times, sizes = fe.Pipeline(NumpyDataset({"x": x, "y": y}), None, None, 128, ops, 2), [], []
    for epoch in range(1, 5):
        start = time.perf_counter()
        samples = sum(len(batch["x"]) for batch in pipeline("train", epoch))
        times.append(f"{1e6 * (time.perf_counter() - start) / samples:.0f}")
        sizes.append(megabytes())
    print(f"{count} samples, by epoch: {', '.join(times)} microseconds a sample; {', '.join(sizes)} MiB")


def steps(backend: str) -> None:
    sizes = []

    class Gauge(Trace):
        def on_epoch_end(self, data: Any) -> None:
            sizes.append(megabytes())

    estimator = make_estimator("loop", backend, [Gauge()], epochs=10)
    estimator.system.log_steps = None
    estimator.fit()
    print(f"{backend}, after each 1,000 steps: {', '.join(sizes)} MiB")


if __name__ == "__main__":
    if sys.argv[1:]:
        {"data": data, "steps": steps}[sys.argv[1]](sys.argv[2])
    else:
        for case in (["data", "10000"], ["data", "100000"], ["steps", "torch"], ["steps", "tensorflow"]):
            subprocess.run([sys.executable, __file__, *case], check=True)
