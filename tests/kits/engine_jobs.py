"""Definitions that the tests run alone, under DDP and under FSDP2. `fepipe run` takes many in one job."""

import os
import pickle
import signal
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

import fepipe as fe
from fepipe import backends
from fepipe._core.cluster import this_rank
from fepipe.datasets import NumpyDataset
from fepipe.errors import FepipeError
from fepipe.ops.tensorop import CrossEntropy, L2Regularization, LambdaOp, ModelOp, UpdateOp
from fepipe.traces import (
    Accuracy,
    BestModelSaver,
    EarlyStopping,
    EMATrace,
    FreezeTrace,
    ModelSaver,
    MonitorResult,
    NaNTrace,
    ReportTrace,
    RestoreWizard,
    SpikeTrace,
    TensorBoard,
    Trace,
)


class Kill(Trace):
    def __init__(self, step):
        super().__init__(mode="train")
        self.step = step

    def on_batch_begin(self, data):
        if self.system.global_step == self.step and self.system.rank == self.system.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)


def tiny_gpt2():
    import transformers

    drops = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=51, n_positions=12, n_embd=16, n_layer=2, n_head=2, **drops)
    return transformers.GPT2LMHeadModel(config)


def texts(count, seed):
    """Most of the labels are in every third sample, so that the ranks' counts of tokens differ."""
    ids = np.random.default_rng(seed).integers(1, 51, (count, 12))
    lengths = np.where(np.arange(count) % 3, 3, 12)
    return {"input_ids": ids, "labels": np.where(np.arange(12) < lengths[:, None], ids, -100)}


def gpt2(folder, kill_at=None):
    model = fe.build(tiny_gpt2, lambda p: torch.optim.AdamW(p, 1e-2, eps=1e-4), model_name="gpt")
    pipeline = fe.Pipeline(NumpyDataset(texts(25, 0)), NumpyDataset(texts(7, 1)), batch_size=4, seed=1, num_process=0)
    ops = [ModelOp(model, ["input_ids", "labels"], "loss"), UpdateOp(model, "loss", merge_grad=3, clip_norm=0.5)]
    traces = [EMATrace(model, 0.5), ModelSaver(model, folder), RestoreWizard(f"{folder}/run", every_steps=1)]
    return fe.Estimator(pipeline, fe.Network(ops), 2, traces=[*traces, Kill(kill_at)])


def columns(count, seed):
    x = np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)
    return {"x": x, "y": x[:, :3].argmax(1)}


def perceptron():
    """One layer has fewer rows than there are ranks."""
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1), nn.Linear(1, 3))


def with_batch_norm():
    layers = nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Flatten(), nn.Linear(6, 3)
    return nn.Sequential(*layers)


def classifier(model_fn=perceptron, traces=lambda model: [], data=None, update=None, optimizer=None, **settings):
    """The last batch has one sample, so that a rank has none."""
    model = fe.build(model_fn, optimizer or (lambda p: torch.optim.SGD(p, 0.1, 0.9)), model_name="net", **settings)
    data = NumpyDataset(data or columns(29, 0))
    pipeline = fe.Pipeline(data, NumpyDataset(columns(11, 1)), batch_size=7, seed=1, num_process=0)
    loss = CrossEntropy(("scores", "y"), "ce", from_logits=True)
    ops = [ModelOp(model, "x", "scores"), loss, UpdateOp(model, "ce", **(update or {}))]
    return fe.Estimator(pipeline, fe.Network(ops), 2, traces=[Accuracy("y", "scores"), *traces(model)], log_steps=None)


class Routed(nn.Module):
    """Which weights a batch reaches depends on its samples, and one weight is never reached."""

    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.unused = nn.Linear(4, 3), nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x):
        is_rare = x[:, :1] > 1.2
        return self.usual(x) + self.rare(x) * is_rare if is_rare.any() else self.usual(x)


class Large(nn.Module):
    """It has weights for several buckets, some of them in the channels-last layout."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 8, (2, 1)).to(memory_format=torch.channels_last)
        self.layers = nn.Sequential(nn.Linear(8, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 3))

    def forward(self, x):
        return self.layers(self.convolution(x.view(-1, 2, 2, 1)).flatten(1))


class Root(nn.Module):
    """Its gradient is not finite for a sample of zeros."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 5, bias=False), nn.Linear(5, 3)

    def forward(self, x):
        return self.last(self.first(x).square().sqrt())


def pruned():
    model = perceptron()
    model[0].weight.register_hook(lambda gradient: gradient * torch.eye(7, 4))
    return model


def with_a_bad_sample(model_fn, value):
    data = columns(29, 0)
    data["x"][17] = value
    return classifier(model_fn, lambda _: [NaNTrace("skip")], data)


class InPlace(nn.Module):
    """It writes to a block's output that is a view, and to a block's input. Its `view` refuses channels-last."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Linear(2, 2), nn.ReLU(True))
        self.head = nn.Sequential(nn.Linear(8, 5), nn.Sequential(nn.ReLU(True), nn.Linear(5, 3)))
        self.mixer = nn.Conv2d(2, 2, 1)

    def forward(self, x):
        return self.head(self.mixer(self.features(x)).view(len(x), -1))


def in_place():
    estimator = classifier(InPlace, sync_batch_norm=True)
    estimator.network.ops.insert(0, LambdaOp(lambda x: x.view(-1, 1, 2, 2), "x", "x"))
    return estimator


class Experts(nn.Module):
    """Its blocks are of one size, so the engine would not notice ranks that gather different ones."""

    def __init__(self, skips_in_training=False):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))
        self.head = nn.Linear(4, 3)
        self.skips_in_training = skips_in_training

    def forward(self, x):
        choices = (x[:, :1] * 100).long() % 6
        needed = range(6) if self.training and not self.skips_in_training else choices.unique().tolist()
        return self.head(sum(self.experts[number](x) * (choices == number) for number in needed))

    def generate(self, x):
        lengths = (x[:, :1].abs() * 4).ceil()
        return sum(self(x * 0.9**step) * (step < lengths) for step in range(int(lengths.max())))


def generating():
    estimator = classifier(Experts)
    (model,) = estimator.network.models
    estimator.network.ops.insert(1, ModelOp(model, "x", "scores", "eval", method="generate"))
    return estimator


def loaded():
    estimator = classifier()
    torch.manual_seed(7)
    estimator.network.models[0].load_state_dict(perceptron().state_dict())
    return estimator


def with_op(make):
    estimator = classifier()
    estimator.network.ops.insert(2, make(estimator.network.models[0]))
    return estimator


def penalty(model):
    return LambdaOp(lambda loss: loss + sum(weight.square().sum() for weight in model.parameters()), "ce", "ce")


class Borrowing(nn.Sequential):
    def forward(self, x):
        return x @ self[0].weight.T


class Drawing(nn.Linear):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1)


class Peek(Trace):
    rank_zero_only = True

    def on_epoch_end(self, data):
        self.system.network.models[0](torch.zeros(1, 4))


JOBS = {
    "gpt2": gpt2,
    "clipped": lambda _: classifier(update={"clip_value": 0.05, "clip_norm": 0.1}),
    "routed": lambda _: classifier(Routed, update={"merge_grad": 2}),
    "large": lambda _: classifier(Large, update={"merge_grad": 2}),
    "float16": lambda _: classifier(mixed_precision="float16", update={"merge_grad": 2}),
    "bfloat16": lambda _: classifier(mixed_precision="bfloat16"),
    "batch_norm": lambda _: classifier(with_batch_norm, sync_batch_norm=True),
    "thawed": lambda _: classifier(traces=lambda model: [FreezeTrace(model, "0", unfreeze_at=2)]),
    "best": lambda folder: classifier(traces=lambda model: [BestModelSaver(model, folder, "ce", "max", "best", True)]),
    "kept_best": lambda _: classifier(traces=lambda _: [EarlyStopping("ce", 0.5, 9, restore_best=True)]),
    "nan": lambda _: with_a_bad_sample(perceptron, np.nan),
    "nan_gradient": lambda _: with_a_bad_sample(Root, 0),
    "in_place": lambda _: in_place(),
    "generating": lambda _: generating(),
    "loaded": lambda _: loaded(),
    "reported": lambda folder: classifier(traces=lambda _: [ReportTrace(f"{folder}/report.html")]),
    "skipping": lambda _: classifier(lambda: Experts(skips_in_training=True)),
    "borrowing": lambda _: classifier(lambda: Borrowing(nn.Linear(4, 3))),
    "opaque": lambda _: classifier(lambda: Drawing(4, 3)),
    "two_dtypes": lambda _: classifier(lambda: nn.ParameterList([torch.ones(2), torch.ones(2).bfloat16()])),
    "built_twice": lambda _: classifier(lambda: nn.Sequential(fe.build(perceptron, None))),
    "adafactor": lambda _: classifier(optimizer=torch.optim.Adafactor),
    "l2": lambda _: with_op(lambda model: L2Regularization("ce", "ce", model)),
    "penalty": lambda _: with_op(penalty),
    "inner_layer": lambda _: with_op(lambda model: ModelOp(model, "x", ["again", "inner"], intermediate_layers="0")),
    "histograms": lambda folder: classifier(traces=lambda _: [TensorBoard(folder, weight_histogram_freq=1)]),
    "monitored": lambda _: classifier(traces=lambda _: [MonitorResult("0:weights")]),
    "pruned": lambda _: classifier(pruned),
    "spikes": lambda _: classifier(traces=lambda _: [SpikeTrace()]),
    "scalar": lambda _: classifier(lambda: nn.ParameterList([nn.Parameter(torch.ones(()))])),
    "peek": lambda _: classifier(traces=lambda _: [Peek()]),
}


def outcome(name, tag, **arguments):
    folder = f"{tag}-{name}"
    torch.manual_seed(this_rank().number)
    ddp = nn.parallel.DistributedDataParallel
    counting = mock.patch.object(ddp, "forward", autospec=True, side_effect=ddp.forward)
    with warnings.catch_warnings(action="ignore"), counting as ddp_forward:
        estimator = JOBS[name](folder, **arguments)
        history = estimator.fit("job").history
    (model,) = estimator.network.models
    path = backends.save_model(model, f"{folder}/{'' if 'fsdp' in tag else this_rank().number}", "last", True)
    backends.load_model(model, path, load_optimizer=True)
    reports = [report for trace in estimator.traces if isinstance(trace, NaNTrace) for report in trace.reports]
    return {
        "weights": {key: value.float().numpy() for key, value in torch.load(path).items()},
        "eval": {key: dict(values) for key, values in history["eval"].items()},
        "held": sum(getattr(weight, "to_local", weight.detach)().numel() for weight in model.parameters()),
        "reports": [(each.stage, each.layer, [ref.index for ref in each.samples], each.rank) for each in reports],
        "causes": [each.cause for each in reports],
        "ddp_passes": ddp_forward.call_count,
    }


def fepipe_run(names, tag, **arguments):
    for name in names.split("+"):
        try:
            result = outcome(name, tag, **arguments)
        except (FepipeError, RuntimeError) as error:
            if name == "peek":
                raise
            result = {"error": "\n".join([str(error), *getattr(error, "__notes__", ())])}
        Path(f"{tag}-{name}.{this_rank().number}.result").write_bytes(pickle.dumps(result))
