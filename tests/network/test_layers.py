"""The Hadamard ops and the layers, against NumPy and SciPy."""

import importlib

import numpy as np
import pytest
from kit import blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import hadamard

import fepipe as fe
from fepipe.backends import to_number, to_tensor
from fepipe.errors import ConfigError, LabelError, ShapeError
from fepipe.ops.numpyop import Hadamard
from fepipe.ops.tensorop import CrossEntropy, ModelOp, UnHadamard, UpdateOp
from fepipe.traces import Accuracy

IMAGES = np.random.default_rng(0).normal(3, 2, (2, 6, 7, 3)).astype("f")


def layers_of(backend):
    return importlib.import_module(f"fepipe.architectures.{backend}")


def test_codes_are_rows_of_the_matrix_and_decode_to_their_class(backend):
    expected = hadamard(16).astype("f")[:10]
    expected[::2, 0] = -1
    op = Hadamard("y", "y", 10)
    assert_array_equal(op.transform({"y": np.arange(10)})["y"], expected, strict=True)
    assert_array_equal(op.transform({"y": np.uint8([3])})["y"], expected[3], strict=True)
    decode = UnHadamard("x", "p", 10)
    assert_allclose(to_number(decode.transform({"x": to_tensor(expected, backend)})["p"]), np.eye(10), atol=1e-4)
    nearness = 1 / abs(0.3 * expected[:, None] - expected).sum(-1)
    found = to_number(decode.transform({"x": to_tensor(0.3 * expected, backend)})["p"])
    assert_allclose(found, nearness / nearness.sum(1, keepdims=True), 1e-5)
    with pytest.raises(ShapeError, match="length 16"):
        decode.transform({"x": to_tensor(expected[:, :8], backend)})


def test_wrong_labels_and_lengths():
    for label in (-1, 10, 0.5):
        with pytest.raises(LabelError, match="n_classes is 10"):
            Hadamard("y", "y", 10).transform({"y": label})
    for length in (8, 12):
        with pytest.raises(ConfigError, match="code_length"):
            Hadamard("y", "y", 10, length)


@pytest.mark.parametrize("heads", [1, 3])
def test_an_exact_code_gets_max_prob(backend, heads):
    options = {"n_classes": 5, "max_prob": 0.8, "power": 2}
    x = [to_tensor(np.zeros((2, 4), "f"), backend)] * heads
    x = x if heads > 1 else x[0]
    layer = layers_of(backend).HadamardCode(*([[4] * heads] if backend == "torch" else []), **options)
    layer(x)
    for head, bias in zip(layer.heads, np.split(30 * hadamard(16)[3, 1:].astype("f"), heads), strict=True):
        (head.bias.data.copy_ if backend == "torch" else head.bias.assign)(to_tensor(bias, backend))
    assert_allclose(to_number(layer(x)), [[0.05, 0.05, 0.05, 0.8, 0.05]] * 2, 1e-5)


@pytest.mark.slow
def test_a_model_of_one_hadamard_layer_learns(backend):
    def model_fn():
        if backend == "torch":
            return layers_of(backend).HadamardCode(4, 3)
        import keras

        return keras.Sequential([keras.Input((4,)), layers_of(backend).HadamardCode(3)])

    model = fe.build(model_fn, "adam")
    fe.backends.set_lr(model, 0.05)
    ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce"), UpdateOp(model, "ce")]
    pipeline = fe.Pipeline(blobs(120), blobs(120), batch_size=12, num_process=0, seed=0)
    history = fe.Estimator(pipeline, fe.Network(ops), 4, traces=Accuracy("y", "p"), log_steps=None).fit("a").history
    assert history["eval"]["accuracy"][40] > 0.8


def test_cropping():
    crop = layers_of("torch").Cropping2D
    for cropping, expected in ((0, IMAGES), (1, IMAGES[..., 1:-1, 1:-1]), (((2, 0), 1), IMAGES[..., 2:, 1:-1])):
        assert_array_equal(crop(cropping)(to_tensor(IMAGES, "torch")), expected)
    with pytest.raises(ShapeError, match="leaves nothing"):
        crop(2)(to_tensor(IMAGES, "torch"))


@pytest.mark.slow
def test_keras_layers_and_their_saved_model(tmp_path):
    import keras

    own = layers_of("tensorflow")
    padded = np.pad(IMAGES, [(0, 0), (1, 1), (2, 2), (0, 0)], "reflect")
    assert_array_equal(own.ReflectionPadding2D((2, 1))(IMAGES), padded)
    centred = IMAGES - IMAGES.mean((1, 2), keepdims=True)
    assert_allclose(
        own.InstanceNormalization(0.5)(IMAGES), centred / (IMAGES.var((1, 2), keepdims=True) + 0.5) ** 0.5, atol=1e-5
    )
    images = keras.Input((None, None, 3))
    x = keras.layers.GlobalMaxPool2D()(own.InstanceNormalization(0.5)(own.ReflectionPadding2D((2, 1))(images)))
    model = keras.Model(images, own.HadamardCode(5, 32, 0.7, 0.5)([x, x]))
    model.save(tmp_path / "model.keras")
    assert_array_equal(keras.models.load_model(tmp_path / "model.keras")(IMAGES), model(IMAGES))
