"""MonitorResult on layers and single samples, against each framework's own autograd on a second model."""

import warnings
from collections import OrderedDict

import numpy as np
import pytest
from kit import blobs, state_of

import fepipe as fe
from fepipe.backends import to_number
from fepipe.datasets import NumpyDataset
from fepipe.errors import ConfigError, MissingKeyError
from fepipe.ops import tensorop as ops
from fepipe.traces import MonitorResult, NaNTrace

pytestmark = pytest.mark.slow_on_tensorflow
RNG = np.random.default_rng(0)
KERNELS = {name: RNG.normal(size=shape).astype("float32") / 2 for name, shape in [("a", (4, 6)), ("b", (6, 6))]}
KERNELS["head"] = RNG.normal(size=(6, 3)).astype("float32") / 2
KEYS = ["x", "y", "a:output", "a:gradient", "b:output", "b:gradient", "b:weights", "b:weight_gradients", "ce:samples"]


def net(backend):
    """a, an in-place ReLU, a block that calls b twice, and head."""
    if backend == "torch":
        import torch
        from torch import nn

        dense = {name: nn.Linear(*kernel.shape, bias=False) for name, kernel in KERNELS.items()}
        for name, layer in dense.items():
            layer.weight.data = torch.tensor(KERNELS[name].T.copy())
        block = nn.Sequential(OrderedDict(b=dense["b"], tanh=nn.Tanh(), again=dense["b"]))
        return nn.Sequential(OrderedDict(a=dense["a"], relu=nn.ReLU(inplace=True), block=block, head=dense["head"]))
    import keras

    dense = {name: keras.layers.Dense(kernel.shape[1], use_bias=False, name=name) for name, kernel in KERNELS.items()}
    inner = keras.Input((6,))
    block = keras.Model(inner, dense["b"](keras.layers.Activation("tanh")(dense["b"](inner))), name="block")
    model = keras.Sequential([keras.Input((4,)), dense["a"], keras.layers.ReLU(name="relu"), block, dense["head"]])
    for name, layer in dense.items():
        layer.kernel.assign(KERNELS[name])
    return model


def by_autograd(backend, x, y):
    """The first step's values, with no fepipe. A weight's gradient has the shape of the kernel."""
    if backend == "torch":
        import torch

        kernels = {name: torch.tensor(kernel, requires_grad=True) for name, kernel in KERNELS.items()}
        a = torch.tensor(x) @ kernels["a"]
        first = a.relu() @ kernels["b"]
        second = first.tanh() @ kernels["b"]
        each = torch.nn.functional.cross_entropy(second @ kernels["head"], torch.tensor(y), reduction="none")
        gradients = torch.autograd.grad(each.mean(), [a, first, second, kernels["b"]])
    else:
        import tensorflow as tf

        kernels = {name: tf.Variable(kernel) for name, kernel in KERNELS.items()}
        with tf.GradientTape() as tape:
            a = x @ kernels["a"]
            first = tf.nn.relu(a) @ kernels["b"]
            second = tf.tanh(first) @ kernels["b"]
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(y, second @ kernels["head"])
            loss = tf.reduce_mean(each)
        gradients = tape.gradient(loss, [a, first, second, kernels["b"]])
    a, first, second, each, *gradients = map(to_number, (a, first, second, each, *gradients))
    return {
        "a:output": a,
        "a:gradient": gradients[0],
        "b:output": [first, second],
        "b:gradient": gradients[1:3],
        "b:weights": KERNELS["b"],
        "b:weight_gradients": gradients[3],
        "ce:samples": each,
    }


def fit(model, *traces, losses=None, key="ce", data=None, before=(), model_op=None, update=None, **options):
    losses = losses or [ops.CrossEntropy(("p", "y"), "ce", from_logits=True)]
    steps = [*before, ops.ModelOp(model, "x", "p", **model_op or {}), *losses, ops.UpdateOp(model, key, **update or {})]
    pipeline = fe.Pipeline(data or blobs(22), batch_size=8, num_process=0, seed=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This step runs eagerly")
        fe.Estimator(pipeline, fe.Network(steps), 1, traces=traces, log_steps=None).fit(**options)
    return state_of(model)


SETTINGS = {
    "plain": {},
    "accumulating and clipping": {"update": {"merge_grad": 2, "clip_norm": 1e-3}},
    "float16": {"precision": "float16"},
    "bfloat16": {"precision": "bfloat16"},
    "recomputed": {"model_op": {"gradient_checkpointing": ["a", "head"]}},
    "guarded and eager": {"eager": True, "guard": True},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_values_are_those_of_autograd_and_no_weight_changes(backend, name):
    settings = dict(SETTINGS[name])
    precision, guard = settings.pop("precision", False), settings.pop("guard", False)
    plain, watched = (fe.build(lambda: net(backend), "sgd", mixed_precision=precision) for _ in range(2))
    monitor = MonitorResult(KEYS)
    np.testing.assert_equal(
        fit(watched, monitor, *[NaNTrace()] * guard, **settings), fit(plain, *[NaNTrace()] * guard, **settings)
    )
    assert not np.array_equal(state_of(watched)[0], state_of(fe.build(lambda: net(backend), None))[0])
    assert [len(hit.values["a:gradient"]) for hit in monitor.hits] == [8, 8, 6]
    found = monitor.hits[0].values
    for key, expected in by_autograd(backend, found["x"], found["y"]).items():
        value = found[key]
        if isinstance(value, dict):
            value = value["weight"].T if backend == "torch" else value["kernel"]
        tolerance = (0.03 if precision else 1e-5) * np.abs(expected).max()
        np.testing.assert_allclose(value, expected, atol=tolerance, err_msg=key)


def test_a_gradient_is_that_of_the_own_models_loss(backend):
    model, other = fe.build(lambda: net(backend), "sgd", model_name="m"), fe.build(lambda: net(backend), "sgd")
    losses = [
        ops.CrossEntropy(("p", "y"), "ce", from_logits=True),
        ops.GradientOp("ce", "slope", inputs="x"),
        ops.LambdaOp(lambda p, x, slope: x + fe.backends.reduce_mean(p) + 0 * slope, ("p", "x", "slope"), "x2"),
        ops.ModelOp(other, "x2", "p2"),
        ops.CrossEntropy(("p2", "y"), "ce2", from_logits=True),
        ops.UpdateOp(other, "ce2", defer=True),
    ]
    fit(model, monitor := MonitorResult(["x", "y", "m.a:gradient"]), losses=losses, before=[ops.Watch("x")])
    found = monitor.hits[0].values
    np.testing.assert_allclose(
        found["m.a:gradient"], by_autograd(backend, found["x"], found["y"])["a:gradient"], 1e-4, 1e-7
    )


def test_a_hit_names_the_samples_that_meet_the_condition(backend, capsys, tmp_path):
    data = blobs(22)
    data[13] = {**data[13], "x": data[13]["x"] * 1000}
    monitor = MonitorResult(
        ("id", "a:output", "head:weights"),
        lambda data, system: abs(to_number(data["a:output"])).max(axis=1) > 100,
        save_dir=tmp_path,
    )
    fit(fe.build(lambda: net(backend), "sgd"), monitor, everything := MonitorResult("*"), data=data)
    (hit,) = monitor.hits
    assert [sample.index for sample in hit.matches] == hit.values["id"][hit.rows].tolist() == [13]
    assert len(hit.samples) == len(hit.values["id"]) > 1
    printed = capsys.readouterr().out
    assert f"  row {hit.rows[0]}: {hit.matches[0]}\n    id: 13\n    a:output: [" in printed
    assert ("head:weights['weight']: (3, 6)" if backend == "torch" else "head:weights['kernel']: (6, 3)") in printed
    with np.load(hit.path) as saved:
        np.testing.assert_array_equal(saved["a:output"], hit.values["a:output"])
    assert set(everything.hits[0].values) == {"x", "y", "id", "p", "ce"}


class Squares(ops.TensorOp):
    """A user's loss, which notes its calls."""

    def __init__(self, reduce, key):
        super().__init__(("p", "t"), key)
        self.reduce = reduce
        self.calls = []

    def forward(self, data, state):
        self.calls.append(1)
        return self.reduce(fe.backends.reduce_sum((data[0] - data[1]) ** 2, axis=1))


def with_targets():
    samples = {key: np.array([sample[key] for sample in blobs(22)[:]]) for key in ("x", "y", "id")}
    return NumpyDataset({"x": samples["x"], "y": samples["y"], "t": samples["x"][:, :3], "w": samples["id"] / 10})


def test_each_samples_loss_for_any_mean_or_sum(backend):
    def losses():
        return [
            ops.CrossEntropy(("p", "y"), "ce", from_logits=True, sample_weight="w"),
            Squares(fe.backends.reduce_mean, "mean"),
            Squares(fe.backends.reduce_sum, "sum"),
            Squares(lambda each: each, "each"),
            ops.Fuse([ops.MeanSquaredError(("p", "t"), "mse"), ops.L1_Loss(("p", "t"), "l1")]),
            ops.SuperLoss(ops.MeanSquaredError(("p", "t"), "super")),
            ops.Reshape(("p", "t"), ("flat_p", "flat_t"), (-1, 1)),
            ops.MeanSquaredError(("flat_p", "flat_t"), "flat"),
            ops.LambdaOp(lambda ce, mean, extra: ce + 0.1 * mean + 0 * extra, ("ce", "mean", "super"), "ce"),
            ops.LambdaOp(lambda ce, extra: ce + extra, ("ce", "super"), "total"),
        ]

    names = ["ce", "mean", "sum", "each", "mse", "l1", "flat", "super"]
    monitor = MonitorResult(["p", "y", "t", "w", "super", *(f"{name}:samples" for name in names)])
    reader = MonitorResult(names)
    own, plain = losses(), losses()
    np.testing.assert_equal(
        fit(fe.build(lambda: net(backend), "sgd"), monitor, losses=own, key="total", data=with_targets()),
        fit(fe.build(lambda: net(backend), "sgd"), reader, losses=plain, key="total", data=with_targets()),
    )
    assert own[1].calls == plain[1].calls
    for found in (hit.values for hit in monitor.hits):
        p, errors = found["p"], found["p"] - found["t"]
        squares = (errors**2).sum(1)
        ce = (np.log(np.exp(p).sum(1)) - p[np.arange(len(p)), found["y"]]) * found["w"]
        expected = [ce + 0.1 * squares, squares, squares, squares, squares / 3, abs(errors).mean(1), squares / 3]
        for name, values in zip(names, expected, strict=False):
            np.testing.assert_allclose(found[f"{name}:samples"], values, 1e-4, 1e-6, err_msg=name)
        np.testing.assert_allclose(found["super:samples"].mean(), found["super"], 1e-4, 1e-6)


def test_a_users_keras_loss_keeps_its_mask_and_a_lazy_model_needs_no_warm_up_on_tensorflow():
    import keras

    def make():
        embedding = keras.layers.Embedding(5, 4, mask_zero=True, name="embedding")
        return keras.Sequential([embedding, keras.layers.Dense(5, "softmax")])

    ids = RNG.integers(1, 5, (16, 6)) * (np.arange(6) < RNG.integers(1, 7, (16, 1)))
    loss = keras.losses.SparseCategoricalCrossentropy()
    losses = [ops.LambdaOp(loss, ("y", "p"), "own"), ops.CrossEntropy(("p", "y"), "ce", class_axis=-1)]
    keys = [
        "p",
        "y",
        "own:samples",
        "ce:samples",
        *(f"embedding:{x}" for x in ("output", "weights", "weight_gradients")),
    ]
    data = NumpyDataset({"x": ids, "y": ids})
    fit(fe.build(make, "sgd"), monitor := MonitorResult(keys), losses=losses, data=data, warmup=False)
    for found in (hit.values for hit in monitor.hits):
        y = found["y"]
        tokens = -np.log(np.take_along_axis(found["p"], y[..., None], -1)[..., 0])
        for key in ("own:samples", "ce:samples"):
            np.testing.assert_allclose(found[key], (tokens * (y > 0)).sum(1) / (y > 0).sum(1), 1e-5)
        np.testing.assert_array_equal(found["embedding:output"], found["embedding:weights"]["embeddings"][y])
        assert found["embedding:weight_gradients"]["embeddings"].any(1).tolist() == [False, True, True, True, True]


def test_a_layer_in_a_branch_of_a_graph_is_refused_on_tensorflow():
    model = fe.build(lambda: net("tensorflow"), "sgd")
    losses = [ops.Sometimes(ops.ModelOp(model, "x", "p")), ops.CrossEntropy(("p", "y"), "ce", from_logits=True)]
    with pytest.raises(ConfigError, match="inside a branch or a loop"):
        fit(model, MonitorResult("a:output"), losses=losses)


def test_a_value_that_a_step_lacks_says_why(capsys):
    model = fe.build(lambda: net("torch"), "sgd")
    model.a.weight.requires_grad_(False)
    fit(model, MonitorResult(("a:gradient", "head:gradient"), lambda data, system: "a:gradient" not in data))
    assert capsys.readouterr().out.count("a:gradient: none, since no UpdateOp's backward pass") == 3
    with pytest.raises(MissingKeyError, match="nothing trainable comes before"):
        fit(model, MonitorResult("a:gradient", lambda data, system: data["a:gradient"].max() > 1))


@pytest.mark.parametrize(
    ("key", "when", "error", "message"),
    [
        ("haed:output", None, ConfigError, "names no layer.*Did you mean 'head'"),
        ("head:outputs", None, ConfigError, "Did you mean 'output'"),
        ("relu:weights", None, ConfigError, "ReLU has no weights"),
        ("cee:samples", None, MissingKeyError, "Did you mean 'ce'"),
        ("y:samples", None, ConfigError, "a TensorOp that writes it"),
        ("p:samples", None, ConfigError, "'p' is not a loss"),
        ("spread:samples", None, ConfigError, "not a mean or sum over the samples"),
        ("l2:samples", None, ConfigError, "L2Regularizaton.*uses a model"),
        ("ce", lambda data, system: data["a:output"], MissingKeyError, "Add it to MonitorResult's inputs"),
        ("ce:samples", lambda data, system: data["ce:samples"], ConfigError, r"float32 of the shape \(8,\)"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*which nothing reads")
def test_bad_input(key, when, error, message):
    model = fe.build(lambda: net("torch"), "sgd")
    losses = [
        ops.CrossEntropy(("p", "y"), "ce", from_logits=True),
        ops.LambdaOp(lambda p: (p - p.mean(0)).abs().mean(), "p", "spread"),
        ops.L2Regularization("ce", "l2", model),
    ]
    with pytest.raises(error, match=message):
        fit(model, MonitorResult(key, when), losses=losses)


def test_a_gradient_in_evaluation_is_refused_before_training():
    model = fe.build(lambda: net("torch"), "sgd")
    before = state_of(model)
    network = fe.Network(
        [ops.ModelOp(model, "x", "p"), ops.CrossEntropy(("p", "y"), "ce", from_logits=True), ops.UpdateOp(model, "ce")]
    )
    pipeline = fe.Pipeline(blobs(8), blobs(8), batch_size=8, num_process=0)
    with pytest.raises(ConfigError, match="in eval mode, where no UpdateOp runs"):
        fe.Estimator(pipeline, network, 1, traces=MonitorResult("a:gradient", mode=None)).fit()
    np.testing.assert_equal(state_of(model), before)
