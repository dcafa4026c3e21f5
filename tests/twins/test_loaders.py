"""A user's DataLoader gives under fepipe the batches and the weights that it gives in a plain torch loop."""

import random

import numpy as np
import pytest
import torch
from kit import mlp
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
)

import fepipe as fe
from fepipe.datasets import CombinedDataset
from fepipe.ops.numpyop import Batch
from fepipe.ops.tensorop import LambdaOp, MeanSquaredError, ModelOp, UpdateOp
from fepipe.traces import RestoreWizard, Trace

EPOCHS, LENGTH = 3, 12
ROWS = [{"id": id, "x": np.float32([id / 6, 1]), "y": np.float32([id % 3])} for id in range(LENGTH)]


def seeded():
    return torch.Generator().manual_seed(7)


class Sampler:
    def __len__(self):
        return LENGTH


class Buckets:
    """Batches whose size, and so whose number, depends on the epoch."""

    def set_epoch(self, epoch):
        order = np.random.default_rng(epoch).permutation(LENGTH).tolist()
        self.batches = [order[start : start + 2 + epoch] for start in range(0, LENGTH, 2 + epoch)]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


class ReseedsItsGenerator(Sampler):
    def __init__(self):
        self.generator = torch.Generator()

    def set_epoch(self, epoch):
        self.generator.manual_seed(epoch)

    def __iter__(self):
        return (int(torch.randint(LENGTH, (), generator=self.generator)) for _ in range(LENGTH))


class SeedsNumpy(Sampler):
    def set_epoch(self, epoch):
        np.random.seed(epoch)

    def __iter__(self):
        return (np.random.randint(LENGTH) for _ in range(LENGTH))


class ShufflesInPlace(Sampler):
    def __init__(self):
        self.order, self.rounds = list(range(LENGTH)), 0

    def __iter__(self):
        self.rounds += 1
        random.Random(self.rounds).shuffle(self.order)
        return iter(self.order)


class Curriculum:
    """Its samples change with the epoch."""

    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return ROWS[(index + 5 * self.epoch) % LENGTH] | {"epoch": self.epoch}


class Stream(Curriculum, IterableDataset):
    def __iter__(self):
        return (self[index] for index in range(LENGTH))


def distributed():
    return DistributedSampler(ROWS, num_replicas=1, rank=0)


def sampled_by(sampler):
    return DataLoader(ROWS, 4, sampler=sampler), sampler


# Each gives a loader, and what a plain loop calls `set_epoch` on.
LOADERS = {
    "DistributedSampler": lambda: sampled_by(distributed()),
    "inside a BatchSampler": lambda: (DataLoader(ROWS, batch_sampler=BatchSampler(s := distributed(), 5, False)), s),
    "batch sampler": lambda: (DataLoader(ROWS, batch_sampler=(s := Buckets())), s),
    "reseeded generator": lambda: sampled_by(ReseedsItsGenerator()),
    "seeded NumPy": lambda: sampled_by(SeedsNumpy()),
    "nested dataset": lambda: (DataLoader(ConcatDataset([Subset(d := Curriculum(), range(10))]), 4), d),
    "stream": lambda: (DataLoader(d := Stream(), 4), d),
    "own generator": lambda: (DataLoader(ROWS, 4, shuffle=True, generator=seeded()), None),
    "weighted": lambda: (sampled_by(WeightedRandomSampler(range(1, LENGTH + 1), LENGTH, generator=seeded()))[0], None),
    "persistent workers": lambda: (
        DataLoader(ROWS, 4, shuffle=True, generator=seeded(), num_workers=1, persistent_workers=True),
        None,
    ),
}
COUNTS_ITS_ROUNDS = {"counts its rounds": lambda: (sampled_by(ShufflesInPlace())[0], None)}


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(2, 1)


def plain_loop(loader, told, rounds=EPOCHS):
    model, batches = new_model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for epoch in range(rounds):
        if told is not None:
            told.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
            optimizer.step()
            batches.append(batch["id"].tolist())
    return batches, model.weight.detach().numpy()


class KilledError(Exception):
    pass


class Seen(Trace):
    def __init__(self, batches, dies_at=None):
        super().__init__(inputs="id", mode="train")
        self.batches, self.dies_at = batches, dies_at

    def on_batch_end(self, data):
        if self.system.global_step == self.dies_at:
            raise KilledError
        self.batches[self.system.global_step - 1 :] = [data["id"].tolist()]


def fit(loader, traces, steps=None):
    model = fe.build(new_model, lambda parameters: torch.optim.SGD(parameters, 0.05), device="cpu")
    network = fe.Network([ModelOp(model, "x", "p"), MeanSquaredError(("p", "y"), "mse"), UpdateOp(model, "mse")])
    fe.Estimator(fe.Pipeline(loader, seed=1), network, EPOCHS, steps, traces=traces, log_steps=None).fit()
    return model.weight.detach().numpy()


@pytest.mark.parametrize("make", (LOADERS | COUNTS_ITS_ROUNDS).values(), ids=LOADERS | COUNTS_ITS_ROUNDS)
def test_fit_equals_a_plain_loop(make):
    expected, expected_weights = plain_loop(*make())
    weights = fit(make()[0], [Seen(batches := [])])
    assert batches == expected
    np.testing.assert_allclose(weights, expected_weights, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*has persistent_workers")
@pytest.mark.parametrize("saved_at", ["an epoch's end", "a step"])
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
@pytest.mark.slow
def test_a_resumed_fit_equals_a_plain_loop(make, saved_at, tmp_path):
    expected, expected_weights = plain_loop(*make())
    batches, options = [], {"every_steps": 1} if saved_at == "a step" else {}
    with pytest.raises(KilledError):
        fit(make()[0], [Seen(batches, len(expected) - 1), RestoreWizard(tmp_path, **options)])
    weights = fit(make()[0], [Seen(batches), RestoreWizard(tmp_path, **options)])
    assert batches == expected
    np.testing.assert_allclose(weights, expected_weights, rtol=1e-5)


def test_each_round_of_a_lengthened_epoch_is_a_new_one_to_the_sampler():
    fit(sampled_by(distributed())[0], [Seen(batches := [])], steps=6)
    assert batches == plain_loop(*sampled_by(distributed()), rounds=2 * EPOCHS)[0]


def test_a_datasets_epoch_reaches_persistent_workers():
    fit(DataLoader(Stream(), 4, num_workers=1, persistent_workers=True), [Seen(batches := [])])
    assert batches == plain_loop(*LOADERS["stream"]())[0]


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_dataset_without_a_loader_is_told_the_epoch_and_a_look_puts_it_back(workers):
    (data := Curriculum()).set_epoch(0)
    pipeline = fe.Pipeline(CombinedDataset([data]), batch_size=LENGTH, num_process=workers)
    for epoch in (1, 3):
        with pipeline("train", epoch) as loader:
            assert pipeline.inspect(0, epoch=9, verbose=False).stages[0].values["epoch"] == 8
            pipeline.explain(epoch=9, verbose=False)
            assert set(next(iter(loader))["epoch"]) == {epoch - 1}
    pipeline.close()


def targets(samples):
    return torch.tensor([[float(sample["id"])] * 7 for sample in samples])


def objects(samples):
    return torch.zeros(sum(1 + int(sample["id"]) for sample in samples))


# Each gives a way to collate, and the mean over such a batch.
COLLATED = {
    "nested": (lambda rows: {"y": {"a": targets(rows), "b": targets(rows)}}, lambda y: y["a"].mean()),
    "time first": (lambda rows: {"y": targets(rows).T}, torch.mean),
    "concatenated": (lambda rows: {"boxes": objects(rows), "classes": objects(rows), "y": targets(rows)}, torch.mean),
    "tuple": (lambda rows: {"y": tuple(targets(rows))}, lambda y: torch.stack(list(y)).mean()),
    "rejects a sample": (lambda rows: {"y": targets([row for row in rows if row["id"] != 5.5])}, torch.mean),
}


@pytest.mark.parametrize("in_loader", [True, False], ids=["DataLoader", "Batch"])
@pytest.mark.parametrize("form", COLLATED)
def test_a_short_last_batch_weighs_as_its_samples_in_any_form(form, in_loader):
    collate, mean = COLLATED[form]
    rows = [*ROWS, {"id": 5.5}] if form == "rejects a sample" else ROWS
    rows = [{"id": row["id"]} for row in rows]
    if in_loader:
        pipeline = fe.Pipeline(test_data=DataLoader(rows, 5, collate_fn=collate))
    else:
        pipeline = fe.Pipeline(test_data=rows, ops=Batch(5, collate_fn=collate), num_process=0)
    model = fe.build(new_model, None, device="cpu")
    ops = [LambdaOp(mean, "y", "mean"), LambdaOp(lambda mean: mean.float().expand(1, 2), "mean", "x")]
    network = fe.Network([*ops, ModelOp(model, "x", "p")])
    estimator = fe.Estimator(pipeline, network, 1, traces=[Trace(inputs="*")], log_steps=None, monitor_names="mean")
    assert estimator.test("run").history["test"]["mean"][0] == pytest.approx(np.mean(range(LENGTH)))


def test_a_keras_dataset_shuffles_in_its_hooks_once_an_epoch_also_when_resumed():
    import keras

    class Shuffled(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.order, self.ended, self.orders = np.arange(8.0), 0, []

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return (self.order[4 * index : 4 * index + 4, None],) * 2

        def on_epoch_begin(self):
            self.orders.append(self.order.tolist())

        def on_epoch_end(self):
            self.ended += 1
            np.random.default_rng(self.ended).shuffle(self.order)

    twin = Shuffled()
    for _ in range(3):
        twin.on_epoch_begin()
        twin.on_epoch_end()

    def orders(epochs):
        pipeline = fe.Pipeline(Shuffled(), keys=("x", "y"), num_process=0)
        pipeline.get_results(epoch=3)
        return [[x for batch in pipeline("train", n, shuffle=False) for x in batch["x"][:, 0]] for n in epochs]

    assert orders([1, 2, 3]) == twin.orders
    assert orders([3]) == twin.orders[2:]


class Refilling:
    def __iter__(self):
        x, y = np.zeros((2, 4), "float32"), np.zeros(2, "int64")
        for first in (0, 2, 4):
            x[:], y[:] = first, (first, first + 1)
            yield {"x": x, "y": y}


class RefillingDataset(Refilling, IterableDataset):
    pass


@pytest.mark.parametrize("make", [Refilling, lambda: DataLoader(RefillingDataset(), None)])
def test_batches_that_are_kept_outlast_a_loader_that_refills_its_arrays(make, backend):
    seen = []

    class Keeping(Trace):
        def on_batch_end(self, data):
            seen.append({"y": data["y"]})

    pipeline = fe.Pipeline(test_data=make())
    network = fe.Network([ModelOp(fe.build(lambda: mlp(backend), None), "x", "p")])
    estimator = fe.Estimator(pipeline, network, 1, traces=Keeping("y"))
    estimator.test()
    for kept in (seen, pipeline.get_results("test", num_steps=3), pipeline("test"), estimator.predict(make())):
        assert [np.asarray(batch["y"]).tolist() for batch in list(kept)] == [[0, 1], [2, 3], [4, 5]]
