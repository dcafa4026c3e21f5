"""Peak memory and time of training steps, with and without gradient checkpointing.

python benchmarks/checkpointing.py [torch] [tensorflow]

Each run has a process of its own. The figure is how far the peak resident memory rises over that before training.
"""

import os
import resource
import subprocess
import sys
import time

import numpy as np

import fepipe as fe
from fepipe.datasets import NumpyDataset
from fepipe.ops.tensorop import MeanSquaredError, ModelOp, UpdateOp
from fepipe.traces import Trace

BLOCKS, DEPTH, WIDTH, ROWS, STEPS = 8, 6, 64, 65536, 4


def torch_model():
    from torch import nn

    def block():
        return nn.Sequential(*(layer for _ in range(DEPTH) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))

    return nn.Sequential(*(block() for _ in range(BLOCKS)))


def keras_model():
    import keras

    blocks = [keras.Sequential([keras.layers.Dense(WIDTH, "tanh") for _ in range(DEPTH)]) for _ in range(BLOCKS)]
    return keras.Sequential([keras.Input((WIDTH,)), *blocks])


class Clock(Trace):
    def on_begin(self, data):
        self.times = []

    def on_batch_end(self, data):
        self.times.append(time.perf_counter())


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(backend, checkpointing):
    model = fe.build(torch_model if backend == "torch" else keras_model, "sgd", device="cpu")
    forward = ModelOp(model, "x", "p", gradient_checkpointing=checkpointing)
    network = fe.Network([forward, MeanSquaredError(("p", "x"), "mse"), UpdateOp(model, "mse")])
    data = NumpyDataset({"x": np.random.default_rng(0).random((ROWS, WIDTH), "float32")})
    pipeline, clock = fe.Pipeline(data, batch_size=ROWS, num_process=0), Clock()
    before = peak_megabytes()
    fe.Estimator(pipeline, network, STEPS, traces=clock, log_steps=None).fit(warmup=False)
    rise, seconds = peak_megabytes() - before, np.median(np.diff(clock.times))
    print(f"{backend:<11} checkpointing={checkpointing!s:<6} {rise:6.0f} MB {seconds:6.2f} s/step")


if __name__ == "__main__":
    if sys.argv[-1] in ("True", "False"):
        measure(sys.argv[1], sys.argv[2] == "True")
    else:
        # With this, glibc returns each freed activation at once, so that resident memory is memory in use.
        settings = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "1048576", "TF_CPP_MIN_LOG_LEVEL": "3"}
        for name in sys.argv[1:] or ("torch", "tensorflow"):
            for choice in ("False", "True"):
                subprocess.run([sys.executable, __file__, name, choice], check=True, env=settings)
