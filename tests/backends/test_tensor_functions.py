"""Every tensor function against NumPy or SciPy: on arrays, on torch, on TensorFlow, and in a graph with open sizes."""

import math

import numpy as np
import pytest
from scipy import special, stats
from tensorop_kit import KINDS, laid_out, tensor

from fepipe import backends as k
from fepipe.errors import ConfigError, DataError, ShapeError

X = np.random.default_rng(0).normal(size=(4, 3, 5)).astype("float32")
BYTES = np.array([[200, 100, 3], [255, 0, 8]], "uint8")
HOLED = np.array([[1, np.nan, -2], [3, 4, 5]], "float32")
ROWS = np.array([2, 0, 1, 2])


@pytest.fixture(params=[*KINDS, "graph"])
def call(request):
    """Apply a function to arrays, made into one library's tensors."""

    def in_graph(function, *arrays):
        import tensorflow as tf

        specs = [tf.TensorSpec([None, *array.shape[1:]], array.dtype) for array in arrays]
        return tf.function(function, input_signature=specs, autograph=False)(*arrays).numpy()

    def eagerly(function, *arrays):
        given = [tensor(request.param, array) for array in arrays]
        result = function(*given)
        assert isinstance(result, np.ndarray | np.generic if request.param == "numpy" else type(given[0]))
        return k.to_number(result)

    chosen = in_graph if request.param == "graph" else eagerly
    chosen.kind = request.param
    return chosen


def lower(x, shares, axis=None, keepdims=True):
    return np.percentile(x, shares, axis, keepdims=keepdims, method="lower")


CASES = {
    "abs": (k.abs, np.abs, X),
    "abs of bytes": (k.abs, np.abs, BYTES),
    "exp": (k.exp, np.exp, X),
    "exp of integers": (k.exp, np.exp, ROWS),
    "sign": (k.sign, np.sign, HOLED),
    "pow": (lambda x: k.pow(x, 3), lambda x: x**3, X),
    "root of integers": (lambda x: k.tensor_pow(x, 0.5), np.sqrt, ROWS),
    "negative power of integers": (lambda x: k.pow(x + 1, -1), lambda x: 1 / (x + 1), ROWS),
    "sqrt": (k.tensor_sqrt, lambda x: np.sqrt(x / 1), BYTES),
    "round": (k.tensor_round, np.round, np.array([0.5, 1.5, -2.5, 2.6], "float32")),
    "maximum": (lambda x: k.maximum(x, 0), lambda x: np.maximum(x, 0), HOLED),
    "maximum of mixed dtypes": (k.maximum, np.maximum, HOLED, BYTES),
    "matmul": (k.matmul, np.matmul, X, X[0].T.astype("float64")),
    "clip": (lambda x: k.clip_by_value(x, 0, 3.5), lambda x: x.clip(0, 3.5), HOLED),
    "clip integers by a float": (lambda x: k.clip_by_value(x, None, 1.5), lambda x: np.minimum(x, 1.5), ROWS),
    "where": (lambda x: k.where(x > 0, x, -1), lambda x: np.where(x > 0, x, -1), X),
    "where of numbers": (lambda x: k.where(x > 0, 1, 0.5), lambda x: np.where(x > 0, 1, 0.5), X),
    "sum": (lambda x: k.reduce_sum(x, [0, 2], True), lambda x: x.sum((0, 2), keepdims=True), X),
    "sum of bytes": (k.reduce_sum, lambda _: 566, BYTES),
    "mean of bytes": (k.reduce_mean, np.mean, BYTES),
    "max": (lambda x: k.reduce_max(x, 1), lambda x: x.max(1), HOLED),
    "min": (lambda x: k.reduce_min(x, -1), lambda x: x.min(-1), HOLED),
    "std": (lambda x: k.reduce_std(x, 0), lambda x: x.std(0), X),
    "argmax": (k.argmax, lambda x: x.argmax(0), X),
    "percentile": (lambda x: k.percentile(x, 66), lambda x: lower(x, 66), X),
    "percentiles": (lambda x: k.percentile(x, [0, 50, 100], (0, 2)), lambda x: lower(x, [0, 50, 100], (0, 2)), X),
    "percentile with NaN": (lambda x: k.percentile(x, 10, 1, False), lambda x: lower(x, 10, 1, False), HOLED),
    "zscore": (k.zscore, lambda x: stats.zscore(x, None), X),
    "zscore of a constant": (k.zscore, np.zeros_like, np.ones(3, "float32")),
    "reshape": (lambda x: k.reshape(x, [k.get_shape(x)[0], -1]), lambda x: x.reshape(4, 15), X),
    "squeeze": (k.squeeze, np.squeeze, X[:, :1]),
    "expand": (lambda x: k.expand_dims(k.expand_dims(x), -1), lambda x: x[:, None, ..., None], X),
    "concat": (lambda *x: k.concat(x, 1), lambda *x: np.concatenate(x, 1), HOLED, BYTES),
    "permute": (lambda x: k.permute(x, (1, -1, 0)), lambda x: x.transpose(1, 2, 0), X),
    "transpose": (k.transpose, np.transpose, X),
    "flip": (lambda x: k.flip(x, [0, -1]), lambda x: x[::-1, :, ::-1], X),
    "roll": (lambda x: k.roll(x, [1, -2], [0, 2]), lambda x: np.roll(x, (1, -2), (0, 2)), X),
    "gather": (k.gather, lambda x, i: x[i], X, ROWS.astype("uint8")),
    "gather by a list": (lambda x: k.gather(x, [[3], [1]]), lambda x: x[[3, 1]], X),
    "gather from batch": (k.gather_from_batch, lambda x, i: x[range(4), i[:, 0]], X, ROWS[:, None]),
    "zeros": (k.zeros_like, np.zeros_like, X),
    "ones": (lambda x: k.ones_like(x, "int32"), np.ones_like, X),
    "cast": (lambda x, y: k.cast(x, y), lambda x, y: x.astype(y.dtype), X * 3, ROWS),
    "normalize": (k.normalize, lambda x: (x / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], BYTES),
    "normalize first": (lambda x: k.normalize(x, [1, 2, 3], 2, 1), lambda x: (x - [[1], [2], [3]]) / 2, X),
    "iwd": (k.iwd, lambda _: [[0.2] * 5, [0.95] + [0.0125] * 4], np.array([[0.5] * 5, [0] + [1] * 4], "float32")),
}


@pytest.mark.parametrize("name", CASES)
def test_a_function_agrees_with_numpy(call, name):
    function, oracle, *arrays = CASES[name]
    result, expected = call(function, *arrays), np.asarray(oracle(*arrays))
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-10)])
def test_lambertw_agrees_with_scipy(call, dtype, tolerance):
    x = np.concatenate([np.geomspace(1e-4, 1, 60) - 1 / math.e, np.geomspace(1e-9, 1e30, 60), [0]]).astype(dtype)
    np.testing.assert_allclose(call(k.lambertw, x), special.lambertw(x.astype(float)).real, tolerance, 1e-12)
    np.testing.assert_allclose(call(k.lambertw, np.array([-1 / math.e, -1, np.nan], dtype)), [-1, np.nan, np.nan], 1e-3)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "area"])
def test_resize_3d_agrees_with_torch(call, mode):
    import torch

    volumes = np.random.default_rng(0).random((2, 3, 4, 6, 5), "float32")
    size = (2, 2, 10) if mode == "area" else (7, 5, 3)  # torch's areas are exact only for whole ratios.
    name = {"nearest": "nearest-exact", "bilinear": "trilinear", "area": "area"}[mode]
    expected = torch.nn.functional.interpolate(torch.tensor(volumes), size, mode=name).numpy()
    result = call(lambda x: k.resize_3d(x, size, mode), laid_out(call.kind, volumes))
    np.testing.assert_allclose(result, laid_out(call.kind, expected), atol=1e-6)


def test_random_numbers_have_their_distribution(call):
    like = np.zeros((5000, 2), "uint8")
    normal = call(lambda x: k.random_normal_like(x, 3, 2), like)
    assert (normal.shape, normal.dtype) == (like.shape, np.float32)
    assert stats.kstest(normal.ravel(), stats.norm(3, 2).cdf).statistic < 0.04
    uniform = call(lambda x: k.random_uniform_like(x, -1, 3), like)
    assert stats.kstest(uniform.ravel(), stats.uniform(-1, 4).cdf).statistic < 0.04
    assert set(call(lambda x: k.random_uniform_like(x, -2, 2, "int32"), like).ravel()) == {-2, -1, 0, 1}


def test_check_nan_finds_infinities_too(call):
    for values, expected in ((X, False), (HOLED, True), (np.array([np.inf], "float32"), True), (ROWS, False)):
        assert call(lambda x: k.where(k.check_nan(x), k.ones_like(x), 0), values).all() == expected


@pytest.mark.parametrize("kind", KINDS)
def test_nested_data_is_described_and_cast(kind):
    data = {"x": tensor(kind, X), "more": [tensor(kind, BYTES)]}
    assert k.to_shape(data) == {"x": (4, 3, 5), "more": [(2, 3)]}
    assert k.to_shape(data["more"], add_batch=True, exact_shape=False) == [(None, None, None)]
    assert k.to_type(data) == {"x": "float32", "more": ["uint8"]}
    assert k.to_type(k.cast(data, "float16")) == {"x": "float16", "more": ["float16"]}
    assert k.to_type(k.convert_tensor_precision(data["more"])) == ["float32"]
    assert k.get_image_dims(tensor(kind, laid_out(kind, np.zeros((1, 3, 4, 5))))) == (3, 4, 5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: k.gather(x, [0, 4]), DataError, "index 4 is out of range.*0 to 3"),
        (lambda x: k.gather_from_batch(x, [0, -1, 0, 0]), DataError, "index -1 is out of range"),
        (lambda x: k.gather_from_batch(x, [0, 1.5, 0, 0]), DataError, "index 1.5"),
        (lambda x: k.gather_from_batch(x, [0]), ShapeError, "one index a sample"),
        (lambda x: k.squeeze(x, 1), ShapeError, "length is not 1"),
        (lambda x: k.flip(x, 3), ShapeError, "no axis 3"),
        (lambda x: k.permute(x, (1, 0)), ShapeError, "List every axis"),
        (lambda x: k.cast(x, "float"), ConfigError, "dtype must be one of"),
        (lambda x: k.normalize(x, [0, 0], 1), ShapeError, "for 2 channels"),
        (lambda x: k.resize_3d(x, (1, 1, 1)), ShapeError, "5 axes"),
        (lambda x: k.percentile(x, 101), ConfigError, "from 0 to 100"),
    ],
)
def test_bad_input_is_refused_alike(kind, function, error, words):
    with pytest.raises(error, match=words):
        function(tensor(kind, X))
