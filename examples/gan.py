"""A GAN that learns to draw the bundled 8 x 8 digits: two models and two updates in one Network.

fepipe train examples/gan.py --backend tensorflow

Run as a script, it also saves some of its digits to gan.png.
"""

import itertools

import numpy as np

import fepipe as fe
from fepipe.backends import ones_like, random_normal_like, to_number, zeros_like
from fepipe.datasets import digits
from fepipe.display import BatchDisplay
from fepipe.ops.tensorop import Average, CrossEntropy, LambdaOp, ModelOp, Normalize, Reshape, UpdateOp

NOISE = 16


def torch_model(name, sizes, squashed):
    import torch

    layers = [
        layer for pair in itertools.pairwise(sizes) for layer in (torch.nn.Linear(*pair), torch.nn.LeakyReLU(0.2))
    ]
    model = torch.nn.Sequential(*layers[:-1], torch.nn.Tanh() if squashed else torch.nn.Identity())
    return fe.build(lambda: model, lambda weights: torch.optim.Adam(weights, 1e-3, (0.5, 0.999)), model_name=name)


def keras_model(name, sizes, squashed):
    import keras

    hidden = [keras.layers.Dense(size, "leaky_relu") for size in sizes[1:-1]]
    last = keras.layers.Dense(sizes[-1], "tanh" if squashed else None)
    model = keras.Sequential([keras.Input(sizes[:1]), *hidden, last])
    return fe.build(lambda: model, lambda: keras.optimizers.Adam(1e-3, 0.5), model_name=name)


def get_estimator(backend="torch", epochs=150, batch_size=64, seed=0):
    fe.enable_deterministic(seed)
    pipeline = fe.Pipeline(digits.load_data()[0], batch_size=batch_size)

    make = {"torch": torch_model, "tensorflow": keras_model}[backend]
    generator = make("generator", (NOISE, 128, 128, 64), squashed=True)
    discriminator = make("discriminator", (64, 128, 128, 1), squashed=False)
    network = fe.Network(
        [
            Normalize("x", "real", mean=0.5, std=0.5, max_pixel_value=16, mode="train"),
            Reshape("real", "real", (-1, 64), mode="train"),
            LambdaOp(lambda real: random_normal_like(real[:, :NOISE]), "real", "noise", mode="train"),
            ModelOp(generator, "noise", "fake"),
            ModelOp(discriminator, "real", "real_score", mode="train"),
            ModelOp(discriminator, "fake", "fake_score", mode="train"),
            LambdaOp(lambda score: (ones_like(score), zeros_like(score)), "fake_score", ("yes", "no"), mode="train"),
            CrossEntropy(("fake_score", "yes"), "generator_loss", from_logits=True),
            CrossEntropy(("real_score", "yes"), "real_loss", from_logits=True),
            CrossEntropy(("fake_score", "no"), "fake_loss", from_logits=True),
            Average(("real_loss", "fake_loss"), "discriminator_loss", mode="train"),
            UpdateOp(generator, "generator_loss"),
            UpdateOp(discriminator, "discriminator_loss"),
        ]
    )
    return fe.Estimator(pipeline, network, epochs, log_steps=500)


def draw_digits(network, count):
    """Return images of 8 x 8, with values from 0 to 16 like the real ones."""
    noise = np.random.default_rng(0).normal(size=(count, NOISE))
    return 8 * (to_number(network.transform({"noise": noise}, "infer")["fake"]).reshape(-1, 8, 8) + 1)


if __name__ == "__main__":
    estimator = get_estimator()
    estimator.fit()
    BatchDisplay(image=draw_digits(estimator.network, 8) / 16, title="Generated").show(save_path="gan.png")
