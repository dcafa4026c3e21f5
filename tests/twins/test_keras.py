"""The same Keras model, from the same weights, under fepipe and under `keras.Model.fit`."""

import inspect

import keras
import numpy as np
import pytest
from keras import layers, losses, optimizers
from network_kit import Batches, On, assert_close

import fepipe as fe
from fepipe.backends import get_lr, set_lr
from fepipe.errors import ConfigError
from fepipe.ops.tensorop import CrossEntropy, Hinge, L1_Loss, LambdaOp, MeanSquaredError, ModelOp, UpdateOp
from fepipe.traces import Accuracy, Dice, NaNTrace, RestoreWizard

BATCH, EPOCHS = 8, 2
_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(22, 4)).astype("float32"), _rng.integers(3, size=22)
TOKENS = _rng.integers(1, 9, (22, 5)) * (np.arange(5) < _rng.integers(0, 6, (22, 1)))


def perceptron(*middle, **options):
    hidden = layers.Dense(5, "tanh", name="hidden", **options)
    return keras.Sequential([keras.Input((4,)), hidden, *middle, layers.Dense(3, name="head")], name="net")


def tagger(activation=None):
    embedding = layers.Embedding(9, 4, mask_zero=True)
    return keras.Sequential([keras.Input((5,), dtype="int64"), embedding, layers.Dense(3, activation)])


def sparse(model, **update):
    return [
        ModelOp(model, "x", "p"),
        CrossEntropy(("p", "y"), "loss", from_logits=True),
        UpdateOp(model, "loss", **update),
    ]


def in_batches(columns):
    starts = range(0, len(next(iter(columns.values()))), BATCH)
    return [{key: column[start : start + BATCH] for key, column in columns.items()} for start in starts]


def seeded(make):
    keras.utils.set_random_seed(0)
    return make()


def under_keras(make, optimizer, loss=None, x=X, y=Y, **options):
    model = seeded(make)
    # As a graph, Keras loses the first state of ScheduleFreeAdamW, which is made while it traces.
    model.compile(optimizer(), loss or losses.SparseCategoricalCrossentropy(True), run_eagerly=True, **options)
    # Keras weighs a mean over tokens by the batch's samples, so only one batch of all gives the mean over all tokens.
    is_masked = any(getattr(layer, "mask_zero", False) for layer in model.layers)
    validation = {"validation_data": (x, y), "validation_batch_size": len(x) if is_masked else BATCH}
    history = model.fit(x, y, BATCH, EPOCHS, verbose=0, shuffle=False, **validation).history
    return model, history


def under_fepipe(make, optimizer, ops=sparse, columns=None, traces=(), eager=False, **options):
    model, data = fe.build(lambda: seeded(make), optimizer, **options), Batches(in_batches(columns or {"x": X, "y": Y}))
    estimator = fe.Estimator(fe.Pipeline(data, data), fe.Network(ops(model)), EPOCHS, traces=traces, log_steps=1)
    return model, estimator.fit("twin", eager=eager).history


def assert_twins(ours, theirs, tolerance=1e-5):
    (model, logs), (twin, history) = ours, theirs
    assert_close(model.get_weights(), twin.get_weights(), tolerance)
    steps = np.reshape(list(logs["train"]["loss"].values()), (EPOCHS, -1))
    assert_close(np.average(steps, 1, weights=[8, 8, 6]), history["loss"], tolerance)
    assert_close(list(logs["eval"]["loss"].values()), history["val_loss"], tolerance)
    assert history["val_loss"][0] != history["val_loss"][1]


def compare(optimizer, make=perceptron, tolerance=1e-5, **options):
    ours, theirs = under_fepipe(make, optimizer, **options), under_keras(make, optimizer)
    assert_twins(ours, theirs, tolerance)
    return ours[0], theirs[0]


def sgd(**options):
    return lambda: optimizers.SGD(0.3, **options)


def two_rates(**options):
    return optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.SGD(0.3), {".*head.*": optimizers.Adam(**options)})
    )


WRAPPERS = {
    "LossScaleOptimizer": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.01)),
    "MultiOptimizer": two_rates,
}
EVERY_OPTIMIZER = [
    name
    for name, kind in inspect.getmembers(optimizers, inspect.isclass)
    if issubclass(kind, optimizers.Optimizer) and kind is not optimizers.Optimizer
]


@pytest.mark.parametrize("name", EVERY_OPTIMIZER)
@pytest.mark.slow
def test_every_optimizer(name):
    compare(WRAPPERS.get(name) or (lambda: getattr(optimizers, name)(0.01)))


@pytest.mark.parametrize(
    "options",
    [
        {"clipnorm": 0.1, "weight_decay": 0.1},
        {"clipvalue": 0.02, "loss_scale_factor": 128.0},
        {"global_clipnorm": 0.1, "gradient_accumulation_steps": 2},
        {"use_ema": True, "ema_momentum": 0.8},
    ],
    ids=" ".join,
)
@pytest.mark.slow
def test_an_optimizers_own_settings(options):
    compare(sgd(**options))


def test_a_schedule_and_weights_that_do_not_decay():
    def optimizer():
        made = optimizers.AdamW(optimizers.schedules.CosineDecay(0.0, 5, warmup_target=0.1, warmup_steps=2), 0.5)
        made.exclude_from_weight_decay(var_names=["bias"])
        return made

    model, twin = compare(optimizer)
    assert get_lr(model) == pytest.approx(float(twin.optimizer.learning_rate))
    with pytest.raises(ConfigError, match="learning_rate is a schedule"):
        set_lr(model, 0.1)


def frozen_base():
    model = perceptron(layers.BatchNormalization(), layers.Dense(4), layers.BatchNormalization())
    model.layers[0].trainable = model.layers[1].trainable = False
    return model


@pytest.mark.parametrize(
    "optimizer",
    [sgd(use_ema=True, ema_momentum=0.7, ema_overwrite_frequency=4, weight_decay=0.1), lambda: two_rates(use_ema=True)],
    ids=["averaged", "several"],
)
@pytest.mark.slow
def test_frozen_layers_and_batch_norm_stay_as_they_are(optimizer):
    model, _ = compare(optimizer, frozen_base, 1e-4)
    np.testing.assert_equal(model.get_weights()[:6], seeded(frozen_base).get_weights()[:6])


def test_the_rates_of_several_optimizers_keep_their_ratio():
    model = fe.build(perceptron, two_rates)
    for rate in (0.0, 0.002):
        set_lr(model, rate)
    assert [float(part.learning_rate) for part in model.optimizer.optimizers] == pytest.approx([0.002, 0.6])
    assert get_lr(model) == 0.002


def pause_after_an_epoch():
    return On("on_epoch_end", lambda system: setattr(system, "stop_training", not system.resumed))


@pytest.mark.filterwarnings("ignore:.*has its own order and random numbers")
@pytest.mark.slow
def test_a_paused_run_goes_on_from_the_weights_and_not_from_their_averages(tmp_path):
    optimizer = sgd(use_ema=True, ema_momentum=0.8)
    pause = pause_after_an_epoch()
    twin = under_keras(perceptron, optimizer)[0]
    weights = [
        under_fepipe(perceptron, optimizer, traces=[pause, RestoreWizard(tmp_path)])[0].get_weights() for _ in range(3)
    ]
    assert not np.allclose(weights[0][0], weights[1][0])
    assert_close(weights[1], twin.get_weights())
    assert_close(weights[2], twin.get_weights())


class Penalised(layers.Layer):
    def call(self, x):
        self.add_loss(0.01 * keras.ops.sum(x**2, axis=1))
        return x


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.slow
def test_regularizers_and_constraints(eager):
    options = {
        "kernel_regularizer": "l2",
        "activity_regularizer": "l1",
        "kernel_constraint": keras.constraints.MaxNorm(0.5),
    }
    compare(sgd(), lambda: perceptron(Penalised(), **options), eager=eager)


def in_float16():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        return perceptron()
    finally:
        keras.config.set_dtype_policy("float32")


@pytest.mark.slow
def test_a_float16_policy_keeps_small_gradients_alive():
    def ops(model):
        return [*sparse(model)[:2], LambdaOp(lambda loss: loss * 1e-7, "loss", "loss"), sparse(model)[2]]

    def optimizer():
        return optimizers.SGD(3e6)

    ours, theirs = under_fepipe(in_float16, optimizer, ops), under_keras(in_float16, optimizer, loss_weights=1e-7)
    assert_twins(ours, theirs, 2e-3)
    assert np.abs(ours[0].get_weights()[0] - seeded(in_float16).get_weights()[0]).max() > 0.05


@pytest.mark.parametrize(("make", "options"), [(in_float16, {}), (perceptron, {"mixed_precision": "float16"})])
@pytest.mark.slow
def test_a_loss_scaler_skips_and_grows_by_its_own_settings(make, options):
    def optimizer():
        return optimizers.LossScaleOptimizer(optimizers.SGD(0.3), initial_scale=2.0**19, dynamic_growth_steps=2)

    ours, theirs = under_fepipe(make, optimizer, traces=[NaNTrace()], **options), under_keras(in_float16, optimizer)
    assert_twins(ours, theirs, 2e-3)
    own, twin = ours[0].optimizer, theirs[0].optimizer
    assert 0 < int(own.iterations) == int(twin.iterations) < 6
    assert float(own.dynamic_scale) == float(twin.dynamic_scale)


ONE_HOT = np.eye(3, dtype="float32")[TOKENS % 3]
MASKED = {
    "sparse": (
        None,
        lambda *keys: CrossEntropy(*keys, from_logits=True),
        losses.SparseCategoricalCrossentropy(True),
        TOKENS % 3,
    ),
    "one-hot": ("softmax", lambda *keys: CrossEntropy(*keys, form="categorical"), "categorical_crossentropy", ONE_HOT),
    "binary": ("sigmoid", lambda *keys: CrossEntropy(*keys, form="binary"), "binary_crossentropy", ONE_HOT),
    "squared": (None, MeanSquaredError, "mse", ONE_HOT),
    "absolute": (None, L1_Loss, "mae", ONE_HOT),
    "huber": (None, lambda *keys: L1_Loss(*keys, loss_type="Huber", beta=0.5), losses.Huber(0.5), ONE_HOT),
    "hinge": (None, Hinge, "hinge", 2 * ONE_HOT - 1),
}


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.slow
def test_padding_is_left_out_of_a_loss(name):
    activation, loss_op, loss, y = MASKED[name]

    def ops(model):
        return [ModelOp(model, "x", "p"), loss_op(("p", "y"), "loss"), UpdateOp(model, "loss")]

    spoiled = y.copy()
    spoiled[TOKENS == 0] = -100
    ours = under_fepipe(lambda: tagger(activation), sgd(), ops, {"x": TOKENS, "y": spoiled})
    assert_twins(ours, under_keras(lambda: tagger(activation), sgd(), loss, TOKENS, y))


@pytest.mark.slow
def test_padding_is_left_out_of_a_metric():
    y, real = TOKENS % 3, TOKENS > 0
    columns = {"x": TOKENS, "y": np.where(real, y, -100), "hot": ONE_HOT}

    def ops(model):
        return [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "loss"), UpdateOp(model, "loss")]

    traces = [Accuracy("y", "p"), Dice("hot", "p", threshold=0.34, class_axis=-1)]
    logs = under_fepipe(lambda: tagger("softmax"), sgd(), ops, columns, traces)[1]["eval"]
    twin = under_keras(lambda: tagger("softmax"), sgd(), "sparse_categorical_crossentropy", TOKENS, y)[0]
    scores = np.array(twin(TOKENS))
    assert list(logs["accuracy"].values())[-1] == pytest.approx((scores.argmax(-1) == y)[real].mean())
    chosen, truth = (scores > 0.34) & real[..., None], ONE_HOT * real[..., None]
    sizes = (chosen.sum(1) + truth.sum(1))[real.any(1)]
    each = 2 * (chosen * truth).sum(1)[real.any(1)] / np.where(sizes, sizes, np.nan)
    assert list(logs["Dice"].values())[-1] == pytest.approx(np.nanmean(each, 0).mean())


@pytest.mark.slow
def test_a_loss_scaler_leaves_an_embeddings_gradient_sparse():
    optimizer, y = WRAPPERS["LossScaleOptimizer"], TOKENS % 3
    ours = under_fepipe(tagger, optimizer, columns={"x": TOKENS, "y": y})
    assert_twins(ours, under_keras(tagger, optimizer, None, TOKENS, y))


@pytest.mark.filterwarnings("ignore:.*has its own order and random numbers")
@pytest.mark.slow
def test_a_stateful_rnn_carries_its_state_past_the_warm_up_and_a_pause(tmp_path):
    def make():
        return keras.Sequential(
            [keras.Input((4, 1), batch_size=BATCH), layers.SimpleRNN(3, stateful=True, unroll=True)]
        )

    x, y = X[:16, :, None], Y[:16]
    traces = [pause_after_an_epoch(), RestoreWizard(tmp_path)]
    for _ in range(2):
        model, _ = under_fepipe(make, sgd(), columns={"x": x, "y": y}, traces=traces)
    assert_close(model.get_weights(), under_keras(make, sgd(), None, x, y)[0].get_weights())


def two_by_two():
    user, item = keras.Input((4,), name="user"), keras.Input((4,), name="item")
    both = layers.Concatenate()([user, item])
    return keras.Model([user, item], [layers.Dense(1, name=name)(both) for name in ("rating", "clicks")])


def test_inputs_and_outputs_go_by_the_models_own_names():
    def ops(model):
        return [
            ModelOp(model, ("item", "user"), ("clicks", "rating")),
            MeanSquaredError(("rating", "true_rating"), "first"),
            L1_Loss(("clicks", "true_clicks"), "second"),
            LambdaOp(lambda a, b: a + b, ("first", "second"), "loss"),
            UpdateOp(model, "loss"),
        ]

    x, y = {"item": X, "user": X[::-1] ** 2}, {"clicks": X[:, :1], "rating": -X[:, 1:2]}
    ours = under_fepipe(two_by_two, optimizers.SGD, ops, x | {f"true_{name}": y[name] for name in y})
    assert_twins(ours, under_keras(two_by_two, optimizers.SGD, {"clicks": "mae", "rating": "mse"}, x, y))


def test_one_of_the_models_names_in_the_place_of_another_is_refused():
    model, batch = fe.build(two_by_two, None), {"user": X, "item": -X}
    with pytest.raises(ConfigError, match=r"stands in the place of 'user'.*inputs=\{'user': ..., 'item': ...\}"):
        ModelOp(model, ("item", "person"), "p")
    with pytest.raises(ConfigError, match="stands in the place of 'rating'"):
        ModelOp(model, ("user", "item"), ("clicks", "stars")).transform(batch)
    picked = ModelOp(model, ("user", "item"), {"clicks": "p"}).transform(batch)["p"]
    assert_close([picked], [model([X, -X])[1]])
