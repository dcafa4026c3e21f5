"""How long a user waits, in CPU seconds: for the first step of a LeNet script, and for `check` on a tiny Keras model.

    python benchmarks/waiting.py [runs]

Each run is a fresh interpreter. fepipe's own share of the first step is what it takes beyond a bare script with the
same model. Importing the framework is timed apart, and is in neither.
"""

import contextlib
import importlib
import io
import statistics
import subprocess
import sys
import time
from typing import Any


def images(count: int = 2000) -> tuple[Any, Any]:
    import numpy as np

    rng = np.random.default_rng(0)
    return rng.integers(0, 256, (count, 32, 32, 3), np.uint8), rng.integers(0, 10, count)


def bare(backend: str) -> float:
    x, y = (column[:32] for column in images())
    x, model = x.astype("float32") / 255, lenet(backend)
    if backend == "torch":
        import torch

        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        torch.nn.functional.nll_loss(model(torch.tensor(x).permute(0, 3, 1, 2)).log(), torch.tensor(y)).backward()
        optimizer.step()
        return time.process_time()
    import keras
    import tensorflow as tf

    adam = keras.optimizers.Adam()

    @tf.function
    def step(x: Any, y: Any) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(keras.ops.sparse_categorical_crossentropy(y, model(x, training=True)))
        adam.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    step(x, y)
    return time.process_time()


def lenet(backend: str) -> Any:
    shape = (3, 32, 32) if backend == "torch" else (32, 32, 3)
    return importlib.import_module(f"fepipe.architectures.{backend}").LeNet(shape)


def first_step(backend: str) -> float:
    import fepipe as fe
    from fepipe.datasets import NumpyDataset
    from fepipe.ops import numpyop as op
    from fepipe.ops.tensorop import CrossEntropy, ModelOp, UpdateOp
    from fepipe.traces import Accuracy, EarlyStopping, LRScheduler, Trace

    class Stop(Trace):
        def on_batch_end(self, data: Any) -> None:
            self.at, self.system.stop_training = time.process_time(), True

    ops = [
        op.PadIfNeeded(40, 40, image_in="x", mode="train"),
        op.RandomCrop(32, 32, image_in="x", mode="train"),
        op.Sometimes(op.HorizontalFlip(image_in="x", mode="train")),
        op.ToFloat("x", "x"),
        op.ChannelTranspose("x", "x") if backend == "torch" else None,
    ]
    x, y = images()
    train, held = (NumpyDataset({"x": x[part], "y": y[part]}) for part in (slice(200, None), slice(200)))
    model, stop = fe.build(lambda: lenet(backend), "adam"), Stop(mode="train")
    network = fe.Network([ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce"), UpdateOp(model, "ce")])
    traces = [Accuracy("y", "p"), LRScheduler(model, lambda step: 1e-3), EarlyStopping("accuracy", compare="max"), stop]
    fe.Estimator(fe.Pipeline(train, held, batch_size=32, ops=ops), network, 2, traces=traces).fit()
    return stop.at


def checking(backend: str) -> float:
    import keras
    import numpy as np

    import fepipe as fe
    from fepipe.datasets import NumpyDataset
    from fepipe.ops.tensorop import CrossEntropy, ModelOp, UpdateOp

    fe.enable_deterministic(0)
    x = np.random.default_rng(0).normal(size=(600, 16)).astype("float32")
    train, held = (NumpyDataset({"x": part, "y": part[:, :4].argmax(1)}) for part in (x[:500], x[500:]))
    layers = [keras.Input((16,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(4, "softmax")]
    model = fe.build(lambda: keras.Sequential(layers), "adam")
    network = fe.Network([ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce"), UpdateOp(model, "ce")])
    fe.debug.check(fe.Estimator(fe.Pipeline(train, held, batch_size=32), network, 10))
    return time.process_time()


def seconds(job: str, backend: str) -> float:
    """Runs a job in a fresh interpreter."""
    return float(subprocess.check_output([sys.executable, __file__, job, backend], text=True))


def run(job: str, backend: str) -> float:
    # Every torch optimizer imports the compiler.
    for module in ("torch", "torch._dynamo") if backend == "torch" else ("tensorflow", "keras"):
        importlib.import_module(module)
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        return start if job == "importing" else globals()[job](backend) - start


def main(runs: int = 3) -> None:
    jobs = [(job, backend) for backend in ("torch", "tensorflow") for job in ("importing", "bare", "first_step")]
    jobs.append(("checking", "tensorflow"))
    rounds = [[seconds(*job) for job in jobs] for _ in range(runs)]
    for (job, backend), times in zip(jobs, zip(*rounds, strict=True), strict=True):
        print(f"{backend:11}{job:11}{statistics.median(times):6.2f} s  ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(run(*sys.argv[1:]))
    else:
        main(*map(int, sys.argv[1:]))
