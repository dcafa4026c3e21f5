"""Training workloads: a tiny perceptron, where the loop's own cost shows, and LeNet with augmentation."""

import importlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from loading import Timing, thumbnails

EPOCHS, BATCH = 4, 32


def columns(size: str) -> tuple[np.ndarray, np.ndarray]:
    x, y = thumbnails(32_000 if size == "loop" else 3_200)
    return (x.reshape(len(x), -1)[:, :64] / np.float32(255) if size == "loop" else x), y


def make_model(size: str, backend: str) -> Any:
    if size == "lenet":
        shape = (3, 32, 32) if backend == "torch" else (32, 32, 3)
        return importlib.import_module(f"fepipe.architectures.{backend}").LeNet(shape)
    if backend == "torch":
        from torch import nn

        return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    import keras

    return keras.Sequential([keras.Input((64,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(10)])


def make_estimator(size: str, backend: str, traces: list[Any], epochs: int = EPOCHS, batch: int = BATCH) -> Any:
    import fepipe as fe
    from fepipe.datasets import NumpyDataset
    from fepipe.ops import numpyop as op
    from fepipe.ops.tensorop import CrossEntropy, ModelOp, UpdateOp

    ops = [
        op.PadIfNeeded(40, 40, image_in="x"),
        op.RandomCrop(32, 32, image_in="x"),
        op.Sometimes(op.HorizontalFlip(image_in="x")),
        op.ToFloat("x", "x"),
        op.ChannelTranspose("x", "x") if backend == "torch" else None,
    ]
    x, y = columns(size)
    pipeline = fe.Pipeline(NumpyDataset({"x": x, "y": y}), batch_size=batch, ops=ops if size == "lenet" else None)
    model = fe.build(partial(make_model, size, backend), "sgd" if size == "loop" else "adam")
    loss = CrossEntropy(("p", "y"), "ce", from_logits=size == "loop")
    return fe.Estimator(
        pipeline, fe.Network([ModelOp(model, "x", "p"), loss, UpdateOp(model, "ce")]), epochs, traces=traces
    )


def with_fepipe(size: str, backend: str, folder: Path, guard: bool = False) -> Timing:
    from fepipe.traces import NaNTrace, Trace

    ticks: list[float] = []

    class Clock(Trace):
        def on_epoch_end(self, data: Any) -> None:
            ticks.append(time.perf_counter())

    make_estimator(size, backend, [Clock(), NaNTrace() if guard else None]).fit()
    return len(columns(size)[1]), ticks


def torch_step(
    size: str, wrap: Callable[[Any], Any] = lambda model: model
) -> tuple[Callable[..., None], Callable[..., Any]]:
    import torch

    model, functional = wrap(make_model(size, "torch")), torch.nn.functional
    weights = model.parameters()
    optimizer = torch.optim.SGD(weights, 0.01) if size == "loop" else torch.optim.Adam(weights, fused=True)

    def step(x: Any, y: Any) -> None:
        optimizer.zero_grad()
        (functional.cross_entropy(model(x), y) if size == "loop" else functional.nll_loss(model(x).log(), y)).backward()
        optimizer.step()

    # Images stay channels-last in memory, as fepipe lays them out.
    return step, lambda array: torch.from_numpy(array.transpose(0, 3, 1, 2) if array.ndim == 4 else array)


def tensorflow_step(size: str) -> tuple[Callable[..., None], Callable[..., Any]]:
    import keras
    import tensorflow as tf

    model, optimizer = make_model(size, "tensorflow"), keras.optimizers.get("sgd" if size == "loop" else "adam")

    @tf.function
    def step(x: Any, y: Any) -> None:
        with tf.GradientTape() as tape:
            losses = keras.ops.sparse_categorical_crossentropy(y, model(x, training=True), from_logits=size == "loop")
            loss = tf.reduce_mean(losses)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    return step, tf.constant


def by_hand(size: str, backend: str, folder: Path) -> Timing:
    """A bare loop over batches that are ready in memory, with no shuffling or augmentation."""
    step, convert = (torch_step if backend == "torch" else tensorflow_step)(size)
    x, y = columns(size)
    x = x if size == "loop" else x / np.float32(255)
    batches = [(convert(x[n : n + BATCH]), convert(y[n : n + BATCH])) for n in range(0, len(y), BATCH)]
    ticks = []
    for _ in range(EPOCHS):
        for batch in batches:
            step(*batch)
        ticks.append(time.perf_counter())
    return len(y), ticks


WORKLOADS = {
    f"{size}-{short}": {
        "bare loop": partial(by_hand, size, backend),
        "fepipe": partial(with_fepipe, size, backend),
        **({"fepipe, NaNTrace": partial(with_fepipe, size, backend, guard=True)} if size == "lenet" else {}),
    }
    for size in ("loop", "lenet")
    for short, backend in (("torch", "torch"), ("tf", "tensorflow"))
}
