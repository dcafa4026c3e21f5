"""The adapters' ways past the frameworks' Python layers give the bits of the public ways, and hide from no hook."""

from unittest.mock import Mock

import numpy as np
import pytest
from kit import classifier, mlp, state_of
from network_kit import On, batches, fit, framework

import fepipe as fe

DATA = batches(8, 8, 5, 8)


def sgd(**settings):
    return lambda weights: framework("torch").optim.SGD(weights, 0.1, **settings)


def plain():
    return mlp("torch", norm=True)


def partly_frozen():
    model = plain()
    model[0].requires_grad_(False)
    return model


def sparse():
    torch = framework("torch")

    class Lookup(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(4, 3, sparse=True, _weight=torch.arange(12.0).reshape(4, 3) / 7)

        def forward(self, x):
            return self.table(x.argmax(1))

    return Lookup()


def in_plain_torch(model_fn, optimizer_fn, schedule=None):
    torch, model = framework("torch"), model_fn()
    optimizer = optimizer_fn(model.parameters())
    scheduler = schedule and schedule(optimizer)
    for batch in DATA:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(torch.tensor(batch["x"])), torch.tensor(batch["y"])).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return state_of(model)


@pytest.fixture
def public_steps(monkeypatch):
    """Counts the steps that go through torch's own SGD."""
    module, calls = framework("torch.optim.sgd"), []
    original = module.sgd
    monkeypatch.setattr(module, "sgd", lambda *args, **kwargs: calls.append(original(*args, **kwargs)))
    return calls


@pytest.mark.parametrize(
    ("model_fn", "settings", "is_public"),
    [
        (plain, {}, False),
        (plain, {"momentum": 0.9}, True),
        (plain, {"weight_decay": 0.1}, True),
        (plain, {"maximize": True}, True),
        (plain, {"fused": True}, True),
        (partly_frozen, {}, True),
        (sparse, {}, True),
    ],
)
def test_sgd_gives_the_bits_of_a_plain_torch_loop(public_steps, model_fn, settings, is_public):
    model = fe.build(model_fn, sgd(**settings))
    fit(classifier(model), DATA)
    assert len(public_steps) == len(DATA) * is_public
    np.testing.assert_equal(state_of(model), in_plain_torch(model_fn, sgd(**settings)))


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("for_all", [False, True])
def test_an_optimizers_hooks_see_every_step(when, for_all):
    model, calls = fe.build(plain, sgd()), []
    owner = framework("torch.optim.optimizer") if for_all else model.optimizer
    with getattr(owner, f"register_{'optimizer_' * for_all}step_{when}_hook")(lambda *_: calls.append(when)):
        fit(classifier(model), DATA)
    assert len(calls) == len(DATA)


@pytest.mark.filterwarnings("error:Detected call of `lr_scheduler.step")
def test_torchs_own_rate_schedulers_see_every_step():
    def schedule(optimizer):
        return framework("torch").optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    model = fe.build(plain, sgd())
    scheduler = schedule(model.optimizer)
    fit(classifier(model), DATA, traces=[On("on_batch_end", lambda _: scheduler.step())])
    np.testing.assert_equal(state_of(model), in_plain_torch(plain, sgd(), schedule))


def test_a_weights_hooks_see_every_gradient():
    model, calls = fe.build(plain, sgd()), []
    model[0].weight.register_hook(lambda _: calls.append("before"))
    model[0].weight.register_post_accumulate_grad_hook(lambda _: calls.append("after"))
    fit(classifier(model), DATA, warmup=False)
    assert calls == ["before", "after"] * len(DATA)


def test_a_torch_without_the_private_parts_gives_the_same_bits(monkeypatch, public_steps):
    def train():
        model = fe.build(plain, sgd())
        fit(classifier(model, clip_norm=0.1), DATA)
        return state_of(model)

    quick = train()
    for name in ("_run_backward", "_add_to_each", "_norm_of_each"):
        monkeypatch.setattr(f"fepipe.backends._torch._shortcuts.{name}", None)
    np.testing.assert_equal(train(), quick)
    assert len(public_steps) == len(DATA)


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.slow
def test_a_tensorflow_without_the_private_parts_gives_the_same_bits(monkeypatch, xla):
    def train():
        fe.enable_deterministic(0)
        model = fe.build(lambda: mlp("tensorflow", norm=True, dropout=0.3), "adam")
        seen = fit(fe.Network(classifier(model, merge_grad=2).ops, compile=xla), DATA, warmup=False)
        return state_of(model), seen("ce"), seen("p")

    from fepipe.backends._tensorflow import _shortcuts

    for name in ("_call_function", "_eager_tensor"):
        monkeypatch.setattr(_shortcuts, name, Mock(wraps=getattr(_shortcuts, name)))
    quick = train()
    assert _shortcuts._call_function.call_count == len(DATA) <= _shortcuts._eager_tensor.call_count
    for name in ("_call_function", "_eager_tensor"):
        monkeypatch.setattr(_shortcuts, name, None)
    np.testing.assert_equal(train(), quick)


@pytest.mark.parametrize("layout", [np.asfortranarray, lambda x: x[::-1, ::2], lambda x: x.astype(">f4"), np.array])
def test_a_batch_reaches_the_ops_with_its_values_whatever_its_layout(backend, layout):
    x = layout(np.arange(48, dtype=np.float32).reshape(6, 8))
    x.flags.writeable = False
    model = fe.build(lambda: mlp(backend), "adam")
    network = fe.Network([fe.ops.tensorop.LambdaOp(lambda x: x + 1, "wide", "more"), *classifier(model).ops])
    seen = fit(network, [{**batch, "wide": x} for batch in batches(6, 6)])
    np.testing.assert_array_equal(seen("more"), [x + 1] * 2)


@pytest.mark.parametrize("eager", [False, True])
def test_tensorflow_keeps_a_batchs_values_when_a_trace_refills_its_array(eager):
    tf = framework("tensorflow")
    memory = np.empty(64, np.float32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :][:32].reshape(4, 8)
    bank = tf.Variable(np.zeros_like(aligned))

    def swap(x):
        previous = bank + 1
        bank.assign(x)
        return previous

    model, seen = fe.build(lambda: mlp("tensorflow"), None), []
    ops = [fe.ops.tensorop.LambdaOp(swap, "x", "previous"), fe.ops.tensorop.ModelOp(model, "x", "p", mode="infer")]

    class Refilling(fe.traces.Trace):
        def on_batch_begin(self, data):
            aligned[:] = self.system.batch_idx
            data.write_without_log("x", aligned)

        def on_batch_end(self, data):
            seen.append(float(data["previous"][0, 0]))

    pipeline = fe.Pipeline(test_data=fe.datasets.NumpyDataset({"x": np.zeros((16, 8), "float32")}), batch_size=4)
    fe.Estimator(pipeline, fe.Network(ops), 1, traces=Refilling("previous", "x")).test(eager=eager)
    assert seen == [1, 2, 3, 4]
