"""Adversarial training on the bundled digits: each step also learns from an attack on its own batch.

fepipe train examples/fgsm.py --backend tensorflow

With `--adversarial False` the model is attacked only in evaluation, which shows what the training is worth.
"""

import fepipe as fe
from fepipe.datasets import digits
from fepipe.ops.tensorop import FGSM, Average, CrossEntropy, ModelOp, Normalize, Reshape, UpdateOp, Watch
from fepipe.traces import Accuracy


def perceptron(backend):
    if backend == "torch":
        from torch import nn

        return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    import keras

    return keras.Sequential([keras.Input([64]), keras.layers.Dense(256, "relu"), keras.layers.Dense(10)])


def get_estimator(backend="torch", epochs=40, batch_size=32, epsilon=0.1, adversarial=True, seed=0):
    fe.enable_deterministic(seed)
    pipeline = fe.Pipeline(*digits.load_data(), batch_size=batch_size)

    model = fe.build(lambda: perceptron(backend), optimizer_fn="adam")
    network = fe.Network(
        [
            Normalize("x", "x", mean=0, std=1, max_pixel_value=16),
            Reshape("x", "x", (-1, 64)),
            Watch("x"),
            ModelOp(model, "x", "y_pred"),
            CrossEntropy(("y_pred", "y"), "clean_ce", from_logits=True),
            FGSM("x", "clean_ce", "x_attacked", epsilon, clip_low=0, clip_high=1, mode="!infer"),
            ModelOp(model, "x_attacked", "y_attacked", mode="!infer"),
            CrossEntropy(("y_attacked", "y"), "attacked_ce", from_logits=True),
            Average(("clean_ce", "attacked_ce") if adversarial else "clean_ce", "ce", mode="!infer"),
            UpdateOp(model, "ce"),
        ]
    )
    traces = [Accuracy("y", "y_pred"), Accuracy("y", "y_attacked", output_name="attacked_accuracy")]
    return fe.Estimator(pipeline, network, epochs, traces=traces, log_steps=500, monitor_names="attacked_ce")


if __name__ == "__main__":
    get_estimator().fit()
