"""What `watch` costs after its first steps: the time of a watched step against that of a plain one.

python benchmarks/watching.py [--same-malloc] [WORKLOAD ...]

lenet-torch is a tuned plain loop whose DataLoader pads, crops, flips and scales each image, as in compare.py's lenet.
lenet-ready is the same on images that are ready in memory, and lenet-tf is Keras's `fit` on those.
finetune is a 2-layer GPT-2 under Hugging Face's Trainer, with two batches of 8 to an update. A plain and a watched
process take turns of a few steps. Several such pairs run. The median of all turns' ratios is printed, with
the range of the pairs' own medians.

`watch` has glibc keep freed memory, which wins back some of its cost. --same-malloc does that in the plain process too.
"""

import contextlib
import io
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

import cv2
import numpy as np

from fepipe._core.machine import keep_freed_memory
from fepipe.debug import watch

Tick = Callable[..., None]


def pictures(steps: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((32 * steps, 32, 32, 3), np.float32), rng.integers(10, size=32 * steps)


class Augmented:
    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.images, self.labels = (images * 50 + 128).clip(0, 255).astype(np.uint8), labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        top, left = random.randint(0, 8), random.randint(0, 8)
        image = cv2.copyMakeBorder(self.images[index], 4, 4, 4, 4, cv2.BORDER_REFLECT_101)
        image = image[top : top + 32, left : left + 32]
        return ((image[:, ::-1] if random.random() < 0.5 else image).astype(np.float32) - 128) / 50, self.labels[index]


def lenet_torch(steps: int, tick: Tick, augment: bool = True) -> None:
    import torch

    from fepipe.architectures.torch import LeNet

    model = LeNet((3, 32, 32)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    data = pictures(steps)
    dataset = Augmented(*data) if augment else torch.utils.data.TensorDataset(*map(torch.from_numpy, data))
    for x, y in torch.utils.data.DataLoader(dataset, 32, shuffle=True):
        optimizer.zero_grad()
        torch.nn.functional.nll_loss(model(x.permute(0, 3, 1, 2)).log(), y).backward()
        optimizer.step()
        tick()


def lenet_tf(steps: int, tick: Tick) -> None:
    import keras

    from fepipe.architectures.tensorflow import LeNet

    model = LeNet((32, 32, 3))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(*pictures(steps), 32, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=tick)])


def finetune(steps: int, tick: Tick) -> None:
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            tick()

    ids = np.random.default_rng(0).integers(1, 4000, (16 * steps, 64))
    config = transformers.GPT2Config(vocab_size=4000, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
        options = transformers.TrainingArguments(
            folder, per_device_train_batch_size=8, gradient_accumulation_steps=2, num_train_epochs=1, **quiet
        )
        rows = [{"input_ids": row, "labels": row} for row in ids]
        transformers.Trainer(transformers.GPT2LMHeadModel(config), options, None, rows, callbacks=[Clock()]).train()


# The function, its first steps, and the steps that are timed.
WORKLOADS = {
    "lenet-torch": (lenet_torch, 200, 300),
    "lenet-ready": (partial(lenet_torch, augment=False), 200, 300),
    "lenet-tf": (lenet_tf, 200, 300),
    "finetune": (finetune, 36, 50),
}
TURN = 5
# One process can be a few percent faster than its twin for as long as it lives.
PAIRS = 6


def run(workload: str, is_watched: bool, pipe: Connection) -> None:
    """After the first steps, take a few whenever asked, and send back how long they took."""
    train, first, timed = WORKLOADS[workload]
    steps, start = 0, 0.0
    if "--same-malloc" in sys.argv:
        keep_freed_memory()

    def tick(*_: object) -> None:
        nonlocal steps, start
        steps += 1
        if steps >= first and not (steps - first) % TURN:
            pipe.send(time.perf_counter() - start)
            pipe.recv()
        elif (steps - first) % TURN == 1:  # The first step of a turn finds the caches cold.
            start = time.perf_counter()

    block = watch(seconds=0) if is_watched else contextlib.nullcontext()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()), block as result:
        train(first + timed, tick)
    if result is not None and (result.dropped or result.steps != first + timed):
        raise RuntimeError(f"The run was not watched to its end:\n{result}")


def turn(pipe: Connection) -> float:
    time.sleep(0.02)  # The other process's threads spin for a while.
    pipe.send(None)
    return pipe.recv() / (TURN - 1)


def pair(workload: str) -> np.ndarray:
    """Return the seconds of a plain and of a watched step, for each turn."""
    context = multiprocessing.get_context("spawn")
    pipes, theirs = zip(context.Pipe(), context.Pipe(), strict=True)
    processes = [context.Process(target=run, args=(workload, bool(n), pipe)) for n, pipe in enumerate(theirs)]
    for process, pipe, their_end in zip(processes, pipes, theirs, strict=True):
        process.start()
        their_end.close()
        pipe.recv()  # Side by side, their threads would crowd each other out.
    times = np.array([[turn(pipe) for pipe in pipes] for _ in range(WORKLOADS[workload][2] // TURN)])
    for process, pipe in zip(processes, pipes, strict=True):
        pipe.send(None)
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)
    return times


def main(workload: str) -> None:
    plain, watched = np.array([pair(workload) for _ in range(PAIRS)]).T
    middle, each = np.median(watched / plain), np.median(watched / plain, axis=0)
    low, high = each.min(), each.max()
    print(f"{workload:12} {1e3 * np.median(plain):6.1f} ms a step, watched {middle:.3f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    for name in [word for word in sys.argv[1:] if word != "--same-malloc"] or WORKLOADS:
        main(name)
