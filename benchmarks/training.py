"""Training workloads. A contender runs epochs for ever, and calls `tick` with the number of samples after each.

loop-*    a 64-32-10 perceptron with SGD and batches of 32, where the loop's own cost shows
lenet-*   LeNet with Adam and batches of 32, which fepipe also pads, crops and flips
finetune  a 2-layer GPT-2 on sequences of 8 to 128 tokens, with two batches of 8 to an update, and clipping
"""

import importlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from loading import Contender, Tick, thumbnails

EPOCHS, BATCH = 4, 32
FOR_EVER = 10_000
# The samples of one turn.
TURN = {"loop": 32_000, "lenet": 1600, "finetune": 256}
WORDS = 4000


def columns(size: str, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    x, y = thumbnails(count or (32_000 if size == "loop" else 3_200))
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


def make_estimator(
    size: str,
    backend: str,
    traces: list[Any],
    epochs: int = EPOCHS,
    batch: int = BATCH,
    count: int | None = None,
    augment: bool = True,
) -> Any:
    import fepipe as fe
    from fepipe.datasets import NumpyDataset
    from fepipe.ops import numpyop as op
    from fepipe.ops.tensorop import CrossEntropy, ModelOp, UpdateOp

    augmentation = [
        op.PadIfNeeded(40, 40, image_in="x"),
        op.RandomCrop(32, 32, image_in="x"),
        op.Sometimes(op.HorizontalFlip(image_in="x")),
    ]
    ops = [
        *(augmentation if augment else []),
        op.ToFloat("x", "x"),
        op.ChannelTranspose("x", "x") if backend == "torch" else None,
    ]
    x, y = columns(size, count)
    pipeline = fe.Pipeline(NumpyDataset({"x": x, "y": y}), batch_size=batch, ops=ops if size == "lenet" else None)
    model = fe.build(partial(make_model, size, backend), "sgd" if size == "loop" else "adam")
    loss = CrossEntropy(("p", "y"), "ce", from_logits=size == "loop")
    return fe.Estimator(
        pipeline, fe.Network([ModelOp(model, "x", "p"), loss, UpdateOp(model, "ce")]), epochs, traces=traces
    )


def clock(samples: int, tick: Tick) -> Any:
    from fepipe.traces import Trace

    class Clock(Trace):
        def on_epoch_end(self, data: Any) -> None:
            tick(samples)

    return Clock()


def with_fepipe(size: str, backend: str, folder: Path, tick: Tick, guard: bool = False) -> None:
    from fepipe.traces import NaNTrace

    traces = [clock(TURN[size], tick), NaNTrace() if guard else None]
    make_estimator(size, backend, traces, FOR_EVER, count=TURN[size]).fit()


def torch_step(
    size: str, wrap: Callable[[Any], Any] = lambda model: model
) -> tuple[Callable[..., None], Callable[..., Any]]:
    import torch

    model, functional = wrap(make_model(size, "torch").to(memory_format=torch.channels_last)), torch.nn.functional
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


def by_hand(size: str, backend: str, folder: Path, tick: Tick) -> None:
    """A bare loop over batches that are ready in memory, with no shuffling or augmentation."""
    step, convert = (torch_step if backend == "torch" else tensorflow_step)(size)
    x, y = columns(size, TURN[size])
    x = x if size == "loop" else x / np.float32(255)
    batches = [(convert(x[n : n + BATCH]), convert(y[n : n + BATCH])) for n in range(0, len(y), BATCH)]
    while True:
        for batch in batches:
            step(*batch)
        tick(len(y))


def texts() -> list[dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3.5, 0.7, TURN["finetune"]).clip(8, 128).astype(int)
    return [{"input_ids": rng.integers(1, WORDS, length)} for length in lengths]


def padded(samples: list[dict[str, np.ndarray]], convert: Callable[[np.ndarray], Any] = np.asarray) -> dict[str, Any]:
    rows = [sample["input_ids"] for sample in samples]
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for line, row in zip(ids, rows, strict=True):
        line[: len(row)] = row
    batch = {"input_ids": ids, "attention_mask": np.sign(ids), "labels": np.where(ids, ids, -100)}
    return {key: convert(value) for key, value in batch.items()}


def small_gpt2() -> Any:
    import transformers

    config = transformers.GPT2Config(vocab_size=WORDS, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def tune_with_fepipe(folder: Path, tick: Tick, buckets: bool = False) -> None:
    import fepipe as fe
    from fepipe.ops.numpyop import Batch
    from fepipe.ops.tensorop import ModelOp, UpdateOp

    model = fe.build(small_gpt2, "adam")
    pipeline = fe.Pipeline(texts(), ops=[Batch(8, collate_fn=padded, bucket_by="input_ids" if buckets else None)])
    forward = ModelOp(model, ("input_ids", "attention_mask", "labels"), "loss")
    network = fe.Network([forward, UpdateOp(model, "loss", merge_grad=2, clip_norm=1.0)])
    fe.Estimator(pipeline, network, FOR_EVER, traces=[clock(TURN["finetune"], tick)]).fit()


def tune_with_trainer(folder: Path, tick: Tick, buckets: bool = False) -> None:
    import torch
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_epoch_end(self, *_: object, **__: object) -> None:
            tick(TURN["finetune"])

    options = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        num_train_epochs=FOR_EVER,
        learning_rate=1e-3,
        train_sampling_strategy="group_by_length" if buckets else "random",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    collate = partial(padded, convert=torch.from_numpy)
    transformers.Trainer(small_gpt2(), options, collate, texts(), callbacks=[Clock()]).train()


def loops(size: str, backend: str) -> dict[str, Contender]:
    guarded = Contender(partial(with_fepipe, size, backend, guard=True), backend, against="fepipe")
    return {
        "bare loop": Contender(partial(by_hand, size, backend), backend),
        "fepipe": Contender(partial(with_fepipe, size, backend), backend),
    } | ({"fepipe, NaNTrace": guarded} if size == "lenet" else {})


WORKLOADS = {
    f"{size}-{short}": loops(size, backend)
    for size in ("loop", "lenet")
    for short, backend in (("torch", "torch"), ("tf", "tensorflow"))
}
WORKLOADS["finetune"] = {
    "Trainer": Contender(tune_with_trainer, "transformers"),
    "Trainer, by length": Contender(partial(tune_with_trainer, buckets=True), "transformers"),
    "fepipe": Contender(tune_with_fepipe, "transformers"),
    "fepipe, buckets": Contender(partial(tune_with_fepipe, buckets=True), "transformers"),
}
