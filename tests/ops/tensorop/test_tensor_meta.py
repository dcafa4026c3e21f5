"""Sometimes, OneOf, Repeat and Fuse, and where random TensorOps get their numbers."""

import numpy as np
import pytest
from kit import state_of
from tensorop_kit import KINDS, Keep, alone, estimator, linear, stepped

import fepipe as fe
from fepipe import backends as k
from fepipe.datasets import NumpyDataset
from fepipe.errors import ConfigError, MissingKeyError
from fepipe.ops import numpyop
from fepipe.ops.tensorop import (
    CrossEntropy,
    CutMixBatch,
    Delete,
    Fuse,
    LambdaOp,
    MeanSquaredError,
    MixUpBatch,
    ModelOp,
    OneOf,
    Repeat,
    Sometimes,
    SuperLoss,
    UpdateOp,
)
from fepipe.traces import RestoreWizard

ZEROS = np.zeros((600, 1), "float32")
XY = ("x", "y")


def add(amount, key="x"):
    return LambdaOp(lambda x: x + amount, key, key)


def noise(key="x"):
    return LambdaOp(lambda x: x + k.random_normal_like(x), key, key)


def test_every_step_draws_anew_with_the_given_chances(backend):
    fe.enable_deterministic(0)
    ops = [
        Sometimes(add(1, "a"), 0.25),
        OneOf(*(add(amount, "b") for amount in range(4)), probs=[0.5, 0, 0.2, 0.3]),
        Sometimes(Sometimes(add(1, "c"), 0), 1),
        Repeat(Sometimes(add(1, "d")), 2),
        Repeat(Sometimes(add(1, "e")), lambda e: k.reduce_max(e) < 9, max_iter=2),
    ]
    seen = stepped(backend, ops, dict.fromkeys("abcde", ZEROS), list("abcde"), train=True, batch_size=2)
    chances = [[0.75, 0.25], [0.5, 0, 0.2, 0.3], [1], [0.25, 0.5, 0.25], [0.25, 0.5, 0.25]]
    for key, expected in zip("abcde", chances, strict=True):
        first, second = np.array(seen[key], int)[..., 0].T
        np.testing.assert_array_equal(first, second)
        np.testing.assert_allclose(np.bincount(first) / 300, expected, atol=0.09)
    assert not (np.array(seen["b"]) == 1).any()


def test_a_condition_is_asked_after_each_turn(backend):
    ops = [
        Repeat(add(1), lambda x, goal: x < goal),
        Repeat(add(1, "y"), lambda y, goal: k.reduce_sum(y - goal) < 0, max_iter=4),
    ]
    data = {"x": ZEROS[:3], "y": ZEROS[:3], "goal": np.float32([[-5], [3], [7]])}
    seen = stepped(backend, ops, data, list(XY), batch_size=1)
    assert (np.ravel(seen["x"]).tolist(), np.ravel(seen["y"]).tolist()) == ([1, 3, 7], [1, 3, 4])


@pytest.mark.parametrize("kind", KINDS)
def test_a_fuse_keeps_its_temporary_keys_to_itself(kind):
    chain = Fuse([LambdaOp(lambda x: x + 1, "x", "t"), LambdaOp(lambda t: 2 * t, "t", "x"), Delete("t")])
    assert alone(kind, Repeat(Sometimes(chain, 1), 2), x=[1.0]) == {"x": [10]}
    assert alone(kind, chain, x=[1.0], t=[7.0]) == {"x": [4], "t": [7]}
    assert chain.forward([np.array(1)], {"mode": "train"}) == [4]


@pytest.mark.parametrize("outside", [0, 2, 3])
@pytest.mark.slow_on_tensorflow
def test_ops_after_an_update_in_a_fuse_behave_as_in_a_plain_list(backend, outside):
    def run(wrap):
        first, second = linear(backend, [[1], [2]], name="first"), linear(backend, [[3]], name="second")
        ops = [
            ModelOp(first, "x", "h", mode="train"),
            ModelOp(second, "h", "p", mode="train"),
            MeanSquaredError(("p", "y"), "l", mode="train"),
            UpdateOp(second, "l"),
            ModelOp(second, "h", "later", mode="train"),
            UpdateOp(first, "l"),
        ]
        seen = stepped(backend, wrap(ops), {"x": np.float32([[1, 2]]), "y": ZEROS[:1]}, ["later"], train=True)
        return np.concatenate([np.ravel(x) for x in (seen["later"], *state_of(first), *state_of(second))])

    np.testing.assert_allclose(run(lambda ops: [*ops[:outside], Fuse(ops[outside:])]), run(list), 1e-6)


@pytest.mark.parametrize("wrap", [Sometimes, OneOf, Repeat])
def test_an_update_cannot_be_conditional(backend, wrap):
    with pytest.raises(ConfigError, match=f"UpdateOp .* cannot stand inside {wrap.__name__}"):
        wrap(Fuse(UpdateOp(linear(backend, [[1]]), "l")))


def test_warm_up_finds_the_fault_in_a_rare_branch_and_names_the_inner_op(backend):
    rare = Sometimes(LambdaOp(lambda x: x.nonsense, "x", "x"), 1e-9)
    with pytest.raises(AttributeError, match="Raised in LambdaOp .network op 1.1"):
        stepped(backend, [rare], {"x": ZEROS[:1]}, ["x"], train=True)


def test_a_skipped_output_must_exist(backend):
    with pytest.raises(MissingKeyError, match="'new'"):
        alone(backend, Sometimes(LambdaOp(lambda x: x, "x", "new")), x=[1.0])


@pytest.mark.parametrize(
    ("op", "words"),
    [
        (Sometimes(LambdaOp(lambda x: k.cast(x, "int32"), "x", "x", mode="test")), "'x' as .*a graph needs one form"),
        (Repeat(add(1), lambda: True), "true for ever"),
    ],
)
def test_what_a_graph_cannot_hold_is_explained(op, words):
    with pytest.raises(ConfigError, match=words):
        stepped("tensorflow", [op], {"x": ZEROS[:1]}, ["x"])


def test_the_shared_rules_hold():
    for make, words in [
        (lambda: Sometimes(numpyop.Minmax("x", "x")), "each have their own Sometimes"),
        (lambda: Sometimes(Delete("x")), "Put the Delete after"),
        (lambda: Sometimes(add(1), 2), "prob"),
        (lambda: OneOf(add(1), add(1, "y")), "agree on inputs"),
        (lambda: OneOf(add(1), add(2), probs=[1, 1]), "sum to 1"),
        (lambda: Repeat(add(1), 0), "repeat"),
        (lambda: Fuse([add(1), MixUpBatch(XY, XY)]), "agree on mode"),
    ]:
        with pytest.raises(ConfigError, match=words):
            make()


def random_run(backend, epochs):
    ops = [
        Sometimes(noise(), 0.7),
        OneOf(MixUpBatch(XY, XY), CutMixBatch(XY, XY)),
        SuperLoss(MeanSquaredError(("x", "z"), "l")),
    ]
    rng = np.random.default_rng(0)
    data = {"x": rng.random((8, 4, 4), "float32"), "y": np.eye(8, dtype="float32"), "z": np.zeros((8, 4, 4))}
    return *estimator(backend, ops, data, ["l", "y"], 2, epochs, train=True), data


@pytest.mark.slow_on_tensorflow
def test_looking_and_running_eagerly_leave_the_draws_as_they_are(backend):
    fe.enable_deterministic(1)
    run, expected, _ = random_run(backend, 2)
    run.fit(warmup=False)
    fe.enable_deterministic(1)
    run, seen, data = random_run(backend, 2)
    run.network.transform({**data, "one": ZEROS[:8]}, "train")
    run.fit(eager=True)
    np.testing.assert_allclose(seen["l"], expected["l"], 1e-4, 1e-6)


@pytest.mark.slow_on_tensorflow
def test_a_resumed_run_goes_on_with_the_same_draws_and_running_mean(backend, tmp_path):
    def losses(seed, epochs, folder):
        fe.enable_deterministic(seed)
        run, seen, _ = random_run(backend, epochs)
        for model in run.network.models:
            model.model_name = "model"
        run.traces = [*run.traces, RestoreWizard(tmp_path / folder)]
        run.fit()
        return seen["l"]

    assert losses(1, 1, "broken") + losses(1, 2, "broken") == losses(1, 2, "whole")


def test_under_xla_branches_draw_anew_and_a_bad_label_gives_nan():
    fe.enable_deterministic(0)
    sometimes = Sometimes(LambdaOp(lambda x: x + 1, "x", "x", mode="test"))
    ops = [sometimes, CrossEntropy(("p", "y"), "l"), ModelOp(linear("tensorflow", [[1]]), "x", "out")]
    data = NumpyDataset({"x": ZEROS[:20], "p": np.full((20, 2), 0.5), "y": np.array([0] * 19 + [2])})
    pipeline, keep = fe.Pipeline(test_data=data, batch_size=1, num_process=0), Keep(["out", "l"])
    fe.Estimator(pipeline, fe.Network(ops, compile=True), 1, traces=keep, log_steps=None).test()
    assert set(np.ravel(keep.seen["out"])) == {0, 1}
    np.testing.assert_allclose(keep.seen["l"], [np.log(2)] * 19 + [np.nan])
