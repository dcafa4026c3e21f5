"""A torch model and optimizer give under fepipe what they give in a plain loop."""

import copy

import numpy as np
import pytest
import torch
from kit import blobs, classifier, mlp, state_of
from network_kit import On, assert_close, batches, fit
from resume_kit import At
from torch import nn
from torch.nn import functional

import fepipe as fe
from fepipe.errors import ConfigError
from fepipe.ops.tensorop import CrossEntropy, Gather, GradientOp, LambdaOp, ModelOp, TensorOp, UpdateOp, Watch
from fepipe.traces import NaNTrace, RestoreWizard

OPTIMIZERS = [
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
    if name not in ("Optimizer", "LBFGS", "SparseAdam")
]
UPDATES = [{}, {"merge_grad": 2}, {"clip_norm": 0.05}, {"clip_value": 0.01}, {"merge_grad": 2, "clip_norm": 0.05}]


def clip(model, clip_norm, clip_value):
    """torch's own clipping takes no sparse gradient, so those are clipped through their values."""
    values = []
    for weight in model.parameters():
        if weight.grad is not None:
            weight.grad = weight.grad.coalesce() if weight.grad.is_sparse else weight.grad
            values.append(weight.grad.values() if weight.grad.is_sparse else weight.grad)
    norm = torch.nn.utils.get_total_norm(values)
    for each in values:
        each.clamp_(-(clip_value or np.inf), clip_value or np.inf).mul_(min(1, (clip_norm or np.inf) / norm))


def by_hand(model, optimizer, data, merge_grad=1, clip_norm=None, clip_value=None, before=lambda step: None):
    for step, batch in enumerate(data, 1):
        before(step)
        (functional.cross_entropy(model(torch.tensor(batch["x"])), torch.tensor(batch["y"])) / merge_grad).backward()
        if step % merge_grad == 0:
            clip(model, clip_norm, clip_value)
            optimizer.step()
            model.zero_grad()


def assert_twins(make, optimizer_fn, data, **update):
    torch.manual_seed(0)
    twin = make()
    by_hand(twin, optimizer_fn(twin.parameters()), data, **update)
    torch.manual_seed(0)
    model = fe.build(make, optimizer_fn)
    fit(classifier(model, **update), data)
    dense = [[value.to_dense().numpy() for value in each.state_dict().values()] for each in (model, twin)]
    assert_close(*dense)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer(name):
    def make():
        return nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 3, bias=False))

    assert_twins(make, lambda weights: getattr(torch.optim, name)(weights, lr=0.02), batches(8, 8, 8, 5))


def test_an_optimizer_that_needs_a_closure_is_refused_before_training():
    with pytest.raises(ConfigError, match="LBFGS.*runs the model again"):
        fit(classifier(fe.build(lambda: mlp("torch"), torch.optim.LBFGS)), batches(8))


def test_an_optimizer_with_weights_that_nothing_would_train_is_refused():
    temperature = nn.Parameter(torch.ones(1))
    model = fe.build(lambda: mlp("torch"), lambda weights: torch.optim.Adam([*weights, temperature]))
    with pytest.raises(ConfigError, match=r"1 weight of no model.*\(1,\)"):
        fit(classifier(model), batches(8))


@pytest.mark.parametrize("update", UPDATES, ids=str)
@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "SGD"])
def test_sparse_gradients(name, update):
    rng = np.random.default_rng(0)
    data = [{"x": rng.integers(30, size=(4, 2)), "y": rng.integers(3, size=4)} for _ in range(6)]
    optimizer_fn = lambda weights: getattr(torch.optim, name)(list(weights), lr=0.1)  # noqa: E731
    assert_twins(lambda: nn.EmbeddingBag(30, 3, sparse=True), optimizer_fn, data, **update)


class Branching(nn.Module):
    """One head gets no gradient from batches of 5, and Adam then leaves it alone."""

    def __init__(self):
        super().__init__()
        self.usual, self.rare = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x):
        return self.usual(x) if len(x) == 5 else self.rare(x)


class Graph(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("edges", torch.eye(4).roll(1, 0).to_sparse())

    def forward(self, x):
        return super().forward(torch.sparse.mm(self.edges, x.T).T)


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))
    model[2].weight = model[0].weight
    return model


def compiled():
    return torch.compile(mlp("torch", norm=True), backend="eager")


@pytest.mark.parametrize("update", UPDATES[:3], ids=str)
@pytest.mark.parametrize("make", [Branching, Graph, tied, compiled])
def test_unusual_modules(make, update):
    assert_twins(make, lambda weights: torch.optim.SGD(weights, 0.1, 0.9), batches(8, 8, 5, 5, 5, 5), **update)


def test_a_sparse_buffer_passes_the_guard():
    model = fe.build(Graph, "adam")
    before = model.weight.detach().clone()
    fit(classifier(model), batches(8, 8), traces=[NaNTrace()])
    assert not torch.equal(before, model.weight)


def test_lazy_modules():
    model, data = fe.build(lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), "sgd"), batches(8, 8, 8)
    (network := classifier(model)).transform(data[0], "train")
    twin = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    twin.load_state_dict(model.state_dict())
    by_hand(twin, torch.optim.SGD(twin.parameters(), 0.01), data)
    fit(network, data)
    assert_close(state_of(model), state_of(twin))


@pytest.mark.parametrize("event", ["on_batch_begin", "on_batch_end"])
def test_a_group_that_is_added_in_mid_run(event):
    def make():
        model = mlp("torch")
        model[0].requires_grad_(False)
        return model

    def thaw(model, optimizer):
        optimizer.add_param_group({"params": list(model[0].requires_grad_(True).parameters()), "lr": 0.05})

    def adam(weights):
        return torch.optim.Adam([weight for weight in weights if weight.requires_grad], 0.01)

    data, twin, first = batches(8, 8, 8, 8), make(), 2 + (event == "on_batch_end")
    optimizer = adam(twin.parameters())
    by_hand(twin, optimizer, data, before=lambda step: step == first and thaw(twin, optimizer))
    model = fe.build(make, adam)
    fit(classifier(model), data, traces=[On(event, lambda s: s.global_step == 2 and thaw(model, model.optimizer))])
    assert_close(state_of(model), state_of(twin))


@pytest.mark.parametrize("where", ["model_fn", "on_begin", "on_epoch_begin", "on_batch_begin"])
@pytest.mark.parametrize("part", ["layer", "frozen block"])
def test_what_is_put_in_eval_mode_stays_so_across_evaluations(where, part):
    def make():
        model = nn.Sequential(mlp("torch", (4, 8, 4), norm=True), mlp("torch", norm=True))
        model[0].requires_grad_(part == "layer")
        return model

    def freeze(model):
        (model[0][1] if part == "layer" else model[0]).eval()
        return model

    data, twin, calls = batches(8, 8), freeze(make()), []
    by_hand(twin, torch.optim.SGD(twin.parameters(), 0.01), data * 3)
    model = fe.build(lambda: freeze(make()) if where == "model_fn" else make(), "sgd")
    once = On(where, lambda system: calls or calls.append(freeze(model)))
    network = classifier(model)
    fit(network, data, 2, [once], evaluation=data)
    fit(network, data, 1, evaluation=data)
    assert_close(state_of(model), state_of(twin))
    assert model[0][1].num_batches_tracked == 0


@pytest.mark.parametrize("stop_after", [2, 3, 6])
def test_a_layer_that_a_trace_has_put_in_eval_mode_is_so_after_a_resume(stop_after, tmp_path):
    def trained(*traces):
        model = fe.build(lambda: mlp("torch", norm=True), "sgd", model_name="m")
        freeze = On("on_batch_end", lambda system: system.global_step == 1 and model[1].eval())
        pipeline = fe.Pipeline(blobs(16), blobs(16), batch_size=8, seed=0)
        fe.Estimator(pipeline, classifier(model), 3, traces=[freeze, *traces], log_steps=None).fit()
        return model

    stop = At(stop_after, lambda trace: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trained(stop, RestoreWizard(tmp_path, every_steps=1))
    resumed = trained(RestoreWizard(tmp_path, every_steps=1))
    np.testing.assert_equal(state_of(resumed), state_of(trained()))
    assert resumed[1].num_batches_tracked == 1


@pytest.mark.parametrize("whole", [True, False])
def test_a_pretrained_network_that_comes_in_eval_mode_is_trained(whole):
    def make():
        model = nn.Sequential(mlp("torch", (4, 8, 4), norm=True).eval(), mlp("torch", norm=True))
        return model.eval() if whole else model

    data, twin = batches(8, 8), make().train()
    by_hand(twin, torch.optim.SGD(twin.parameters(), 0.01), data * 2)
    fit(classifier(model := fe.build(make, "sgd")), data, 2, evaluation=data)
    assert_close(state_of(model), state_of(twin))


class Calling(TensorOp):
    def __init__(self, model):
        super().__init__("x", "p", mode="eval")
        self.model = model

    def get_fe_models(self):
        return {self.model}

    def forward(self, data, state):
        return self.model(data)


@pytest.mark.parametrize("own_op", [Calling, lambda model: LambdaOp(lambda x: model(x), "x", "p", mode="eval")])
def test_an_op_that_calls_the_model_itself_evaluates_in_eval_mode(own_op):
    model, data = fe.build(lambda: mlp("torch", norm=True, dropout=0.5), "sgd"), batches(8, 8)
    ops = [ModelOp(model, "x", "p", mode="train"), own_op(model), *classifier(model).ops[1:]]
    found = fit(fe.Network(ops), data, traces=[NaNTrace()], evaluation=data[:1])
    assert_close(found("p", "eval"), [model.eval()(torch.tensor(data[0]["x"])).detach()])
    assert model[1].num_batches_tracked == 2


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("precision", [False, "bfloat16"])
def test_the_gradient_by_a_layers_output(watched, frozen, precision):
    def make():
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(144, 3)]
        return nn.Sequential(*layers).requires_grad_(not frozen)

    model, x = fe.build(make, None, mixed_precision=precision), torch.rand(4, 3, 8, 8)
    ops = [ModelOp(model, "x", ("p", "features"), intermediate_layers="0"), Watch("features") if watched else None]
    ops += [Gather("p", "score"), GradientOp("score", "g", "features")]
    found = fe.Network(ops).transform({"x": x}, "infer")
    twin, features = copy.deepcopy(model), found["features"].clone().requires_grad_()
    twin[1:](features.clone()).gather(1, found["p"].argmax(1, keepdim=True)).sum().backward()
    np.testing.assert_allclose(found["g"], features.grad, atol=1e-3 if precision else 1e-6)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.calls = nn.Embedding(10, 4), 0

    def forward(self, x):
        self.calls += 1
        return x if x.is_floating_point() else self.table(x)


class Fussy(nn.Conv2d):
    def __init__(self, error):
        super().__init__(3, 3, 1)
        self.error, self.calls = error, 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 1:
            raise self.error
        return x


@pytest.mark.parametrize(
    ("make", "x", "error"),
    [
        (Table, np.array([[1, 99]]), IndexError),
        (lambda: Fussy(KeyError("once")), np.ones((2, 3, 4, 4), "float32"), KeyError),
        (lambda: Fussy(TypeError("wrong dtype")), np.ones((2, 3, 4, 4), "uint8"), TypeError),
    ],
)
def test_a_model_that_raises_is_not_called_again(make, x, error):
    model = fe.build(make, None)
    with pytest.raises(error):
        fe.Network([ModelOp(model, "x", "p")]).transform({"x": x}, "eval")
    assert model.calls == 1


def test_evaluation_logs_the_loss_over_all_samples():
    model, data = fe.build(lambda: mlp("torch"), "sgd"), batches(8, 3)
    ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
    history = fe.Estimator(fe.Pipeline(data, data), fe.Network(ops), 1, log_steps=None).fit("run").history
    x, y = (torch.tensor(np.concatenate([batch[key] for batch in data])) for key in "xy")
    assert list(history["eval"]["ce"].values()) == pytest.approx([functional.cross_entropy(model(x), y).item()])


def test_the_frozen_batch_norms_of_a_model_that_comes_in_eval_mode_stay_as_they_are():
    def make():
        model = nn.Sequential(mlp("torch", (4, 8, 4), norm=True), mlp("torch", norm=True)).eval()
        model[0].requires_grad_(False)
        return model

    fit(classifier(model := fe.build(make, "sgd")), batches(8, 8), 2, evaluation=batches(8))
    assert [int(part[1].num_batches_tracked) for part in model] == [0, 4]


def test_a_layer_that_is_put_back_in_training_mode_between_two_runs_trains():
    model = fe.build(lambda: mlp("torch", norm=True), "sgd")
    model[1].eval()
    fit(network := classifier(model), batches(8, 8), evaluation=batches(8))
    model[1].train()
    fit(network, batches(8, 8, 8), evaluation=batches(8))
    assert model[1].num_batches_tracked == 3


class Summing(nn.Linear):
    def forward(self, *columns):
        return sum(super(Summing, self).forward(functional.normalize(column)) for column in columns)


@pytest.mark.parametrize("count", [1, 4, 8])
def test_integer_features_become_floats(count):
    model, batch = fe.build(lambda: Summing(4, 3), None), {f"x{n}": np.arange(8).reshape(2, 4) for n in range(count)}
    found = fe.Network([ModelOp(model, list(batch), "p")]).transform(batch, "eval")["p"]
    assert_close([found], [model(*[torch.tensor(x).float() for x in batch.values()]).detach()])
