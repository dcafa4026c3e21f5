"""A tour of the ways to look inside a run, on the bundled digits.

    python examples/debugging.py [torch|tensorflow] [FOLDER_FOR_PICTURES]

The last step alone is `fepipe train examples/debugging.py --backend tensorflow --eager True`.
"""

import importlib
import sys
import tempfile
from pathlib import Path

import numpy as np

import fepipe as fe
from fepipe.backends import to_number
from fepipe.datasets import digits
from fepipe.display import BatchDisplay, GridDisplay
from fepipe.ops.numpyop import Minmax, NumpyOp, Resize, Rotate
from fepipe.ops.tensorop import CrossEntropy, ModelOp, TensorOp, UpdateOp
from fepipe.traces import MonitorResult


class AddNoise(NumpyOp):
    """fepipe seeds np.random for each sample, so this op's draws can be replayed."""

    def forward(self, data, state):
        return (data + np.random.normal(scale=0.1, size=data.shape)).astype("float32")


class PrintPrediction(TensorOp):
    """An op with no outputs only looks. In a TensorFlow graph there are no values to print, so it needs eager=True."""

    def forward(self, data, state):
        if state["eager"] and not state["warmup"] and state["step"] == 1:
            print("First prediction:", to_number(data)[0].round(3))


def get_estimator(backend="torch", epochs=3, train_steps_per_epoch=15, batch_size=4):
    fe.enable_deterministic(0)
    train, evaluation = digits.load_data()
    # Each op writes a key of its own, so that every stage can be looked at.
    pipeline = fe.Pipeline(
        train,
        evaluation,
        batch_size=batch_size,
        ops=[
            Minmax("x", "x"),
            Resize(28, 28, image_in="x"),
            Rotate(limit=45, image_in="x", image_out="x_rotated"),
            AddNoise("x_rotated", "x_noisy"),
        ],
        num_process=0,  # The ops run in this thread, so print and breakpoint() work in them.
    )

    model = fe.build(importlib.import_module(f"fepipe.architectures.{backend}").LeNet, "adam")
    network = fe.Network(
        [
            ModelOp(model, inputs="x_noisy", outputs="y_pred"),
            PrintPrediction(inputs="y_pred", mode="train"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="ce"),
            UpdateOp(model, loss_name="ce"),
        ]
    )
    monitor = MonitorResult(("y", "y_pred", "ce"), when=lambda data, system: system.batch_idx == 2)
    return fe.Estimator(pipeline, network, epochs, train_steps_per_epoch, eval_steps_per_epoch=5, traces=[monitor])


def tour(backend="torch", folder=None):
    folder = Path(folder or tempfile.mkdtemp(prefix="fepipe-"))
    estimator = get_estimator(backend)
    pipeline, network = estimator.pipeline, estimator.network
    sample = digits.load_data()[0][0]

    print("1. One sample through the Pipeline, as a batch of one")
    for key, value in pipeline.transform(sample, mode="train").items():
        print(f"  {key}: {value.shape} {value.dtype}")

    print("\n2. The same sample after every op")
    pipeline.inspect(sample).show(folder / "stages.png")

    print("\n3. A batch, drawn as a grid")
    batch = pipeline.get_results()
    columns = [BatchDisplay(image=batch[key], title=key) for key in ("x", "x_rotated", "x_noisy")]
    GridDisplay([*columns, BatchDisplay(text=batch["y"], title="y")]).show(folder / "batch.png")

    print("\n4. That batch through the Network, which changes no weight")
    result = network.transform(batch, mode="eval")
    print(f"  predicted {to_number(result['y_pred']).argmax(-1)} for {batch['y']}, loss {to_number(result['ce']):.3f}")

    print("\n5. Training, with a printing TensorOp, and MonitorResult on each epoch's second batch")
    estimator.fit(eager=True)
    print("MonitorResult fired at steps", [hit.step for hit in estimator.traces[0].hits])


if __name__ == "__main__":
    tour(*sys.argv[1:])
