import numpy as np
import pytest
import torch
from check_corpus._data import digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from fepipe.debug import ModelProfiler, NaNDetector, check, check_gradients, summarize
from fepipe.errors import ConfigError

SPARSE = "sparse_categorical_crossentropy"


@pytest.fixture
def data():
    torch.manual_seed(0)
    train, _ = digits()
    return train["x"][:320], train["y"][:320]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def net(*ending, classes=10):
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, classes), *ending)


def loader(x, y, size=32):
    return DataLoader(TensorDataset(torch.as_tensor(x), torch.as_tensor(y)), size)


def checked(model, batches, loss=F.cross_entropy, **settings):
    return check(model, loss, torch.optim.Adam(model.parameters()), batches, **settings)


def codes(result):
    return [finding.code for finding in result.findings]


@pytest.mark.parametrize("form", [loader, lambda x, y: iter(loader(x, y)), lambda x, y: (x, y)])
def test_batches_come_in_several_forms_and_the_finding_names_this_file(data, form):
    (finding,) = checked(net(nn.Softmax(1)), form(*data)).findings
    assert (finding.code, finding.layer) == ("double-activation", "3")
    assert finding.source.startswith(__file__)


HEALTHY = {
    "log-softmax": lambda x, y: (net(nn.LogSoftmax(1)), loader(x, y), F.nll_loss),
    "smoothing": lambda x, y: (net(), loader(x, np.where(y == 3, -100, y)), nn.CrossEntropyLoss(label_smoothing=0.1)),
    "bfloat16": lambda x, y: (net().bfloat16(), loader(torch.tensor(x).bfloat16(), y), F.cross_entropy),
    "batches of one": lambda x, y: (net(classes=1), loader(x, np.float32(y[:, None] / 9), 1), F.mse_loss),
    "cosine": lambda x, y: (net(), loader(x, np.eye(10, dtype="f")[y]), lambda p, t: -F.cosine_similarity(p, t).mean()),
    "poisson": lambda x, y: (
        net(nn.Softplus(), classes=1),
        loader(x, np.float32(y[:, None])),
        nn.PoissonNLLLoss(log_input=False),
    ),
    "dict output": lambda x, y: (
        net(Apply(lambda scores: {"logits": scores})),
        loader(x, y),
        lambda output, truth: F.cross_entropy(output["logits"], truth),
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_awkward_healthy_loops_get_no_finding(data, name):
    result = checked(*HEALTHY[name](*data))
    assert result.findings == []
    assert not [reason for reason in result.skipped.values() if "it raised" in reason]


class Named(nn.Module):
    """It takes its inputs by name, and returns an object with entries, as Hugging Face's models do."""

    def __init__(self, *ending):
        super().__init__()
        self.net = net(*ending)

    def forward(self, pixels=None, labels=None):
        from transformers.modeling_outputs import SequenceClassifierOutput

        logits = self.net(pixels)
        return SequenceClassifierOutput(None if labels is None else F.cross_entropy(logits, labels), logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("truth", "loss"),
    [
        ("labels", None),
        ("labels", lambda output, _: output.loss),
        ("labels", lambda output, truth: F.cross_entropy(output.logits, truth)),
        ("digit", lambda output, truth: F.cross_entropy(output["logits"], truth)),
    ],
)
def test_dict_batches_and_results_with_entries_are_seen_through(data, truth, loss):
    batches = [{"pixels": x, truth: y} for x, y in loader(*data)]
    assert codes(checked(Named(), batches, loss)) == []
    assert codes(checked(Named(nn.Softmax(1)), batches, loss)) == ["double-activation"]


@pytest.mark.slow
def test_the_other_tools_take_a_dict_batch_by_name(data):
    model, batch = Named(), {"pixels": data[0][:4].copy(), "labels": data[1][:4], "index": np.arange(4)}
    assert summarize(model, batch).layers[-1].outputs[0].shape == (4, 10)
    assert check_gradients(model, batch, max_elements=2)
    assert NaNDetector(model).diagnose(batch) is None
    batch["pixels"][2, 5] = np.nan
    assert NaNDetector(model).diagnose(batch).layer == "net.0"


def test_a_profile_counts_the_passes_of_a_model_that_is_never_called_itself(data):
    model = nn.ModuleDict({"body": nn.Linear(64, 8), "head": nn.Linear(8, 1)})
    with ModelProfiler(model) as profiler:
        for _ in range(5):
            model.head(model.body(torch.tensor(data[0]))).sum().backward()
    assert profiler.passes == 4  # The first is left out.
    assert profiler.total.activation_bytes == 320 * (8 + 1) * 4


def test_a_loss_of_no_known_kind_does_not_pass_the_checks_that_need_its_kind(data):
    result = checked(*HEALTHY["cosine"](*data))
    assert result.skipped["last-activation"] == "the loss on 'y_pred' is not of a kind that fepipe recognises"
    assert "last-activation" not in result.passed


def test_a_broadcast_inside_a_fused_loss(data):
    assert codes(checked(net(classes=1), loader(data[0], np.float32(data[1] / 9)), nn.MSELoss())) == ["broadcast"]


@pytest.mark.parametrize(("carry", "expected"), [(torch.detach, []), (torch.clone, ["kept-graph"])])
def test_a_state_that_is_carried_from_batch_to_batch(data, carry, expected):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.state = nn.GRUCell(64, 64), None

        def forward(self, x):
            result = self.cell(x, self.state if self.state is not None and len(self.state) == len(x) else None)
            self.state = carry(result)
            return result

    model = nn.Sequential(Stateful(), net())
    assert codes(checked(model, loader(*data))) == expected
    assert model[0].state is None


def test_an_optimizer_of_another_model(data):
    assert codes(check(net(), F.cross_entropy, torch.optim.Adam(net().parameters()), data)) == ["not-updated"]


def test_evaluation_batches_are_searched_for_leaks(data):
    assert codes(checked(net(), loader(*data), eval_batches=loader(data[0][:64], data[1][:64]))) == ["data-leak"]


@pytest.mark.parametrize(
    ("start", "other"),
    [
        (lambda: [nn.Linear(64, 64), Apply(torch.detach)], "no-gradient"),
        (lambda: [Apply(lambda x: x + x.roll(1, 0))], "samples-mixed"),
    ],
)
def test_an_independent_error_is_not_folded_away(data, start, other):
    assert codes(checked(nn.Sequential(*start(), net(nn.Softmax(1))), data)) == ["double-activation", other]


@pytest.mark.parametrize("row", [5, 300])
def test_a_gap_in_the_data_is_its_own_cause_even_where_the_loss_raises(data, row):
    x, y = data[0].copy(), data[1]
    x[row, 3] = np.nan
    assert "non-finite" in codes(checked(net(nn.Softmax(1)), loader(x, y)))
    assert codes(checked(net(nn.Sigmoid(), classes=1), loader(x, np.float32(y[:, None] > 4)), nn.BCELoss())) == [
        "non-finite"
    ]


def test_a_bad_label_in_a_later_batch(data):
    y = data[1].copy()
    y[200] = 10
    (finding,) = checked(net(), loader(data[0], y)).findings
    assert finding.code == "loss-mismatch"
    assert "train batch 7" in finding.evidence


@pytest.mark.parametrize("copies", [1, 8], ids=["read", "beyond what is read"])
def test_a_last_batch_of_one_sample_under_batch_norm(data, copies):
    x, y = (np.concatenate([*[each] * copies, each[:1]]) for each in data)
    (finding,) = checked(nn.Sequential(nn.BatchNorm1d(64), net()), loader(x, y)).findings
    assert finding.code == "batch-norm"
    assert "(size 1)" in finding.evidence


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"subject": "model"}, "takes an Estimator, or a torch or Keras model"),
        ({"optimizer": None}, "check needs optimizer"),
        ({"loss": None}, "check needs loss"),
        ({"optimizer": "adam"}, "must be the torch optimizer"),
        ({"optimizer": torch.optim.LBFGS(net().parameters())}, "steps with a closure"),
        ({"loss": nn.CrossEntropyLoss}, r"Call it: CrossEntropyLoss\(\)"),
        ({"batches": []}, "batches is empty"),
        ({"batches": [{"x": 1}]}, "holds a dict"),
        ({"batches": TensorDataset(torch.ones(4, 64), torch.ones(4))}, "single samples"),
        ({"eval_batches": 3}, "eval_batches must be"),
        ({"ignore": "data-leek"}, "'data-leak'"),
    ],
)
def test_wrong_arguments_are_refused(data, changes, message):
    model = net()
    names = set(vars(model))
    given = {"subject": model, "loss": F.cross_entropy, "optimizer": torch.optim.Adam(model.parameters())}
    with pytest.raises(ConfigError, match=message):
        check(**given | {"batches": data} | changes)
    assert set(vars(model)) == names


def compiled(loss, units, activation):
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(units, activation)])
    model.compile("adam", loss)
    return model


@pytest.mark.parametrize(("activation", "expected"), [("sigmoid", []), ("softmax", ["softmax-axis"])])
@pytest.mark.slow
def test_a_compiled_keras_model_takes_a_flat_truth_as_its_own_fit_does(data, activation, expected):
    assert codes(check(compiled("binary_crossentropy", 1, activation), batches=(data[0], data[1] > 4))) == expected


@pytest.mark.slow
def test_a_keras_model_takes_its_named_inputs_from_a_dict_batch(data):
    import keras

    pixels = keras.Input((64,), name="pixels")
    model = keras.Model({"pixels": pixels}, keras.layers.Dense(10)(pixels))
    model.compile("adam", SPARSE)
    batches = [{"pixels": data[0][:32], "digit": data[1][:32]}]
    assert codes(check(model, batches)) == ["not-probabilities"]
    assert NaNDetector(model).diagnose(batches[0]) is None
    assert summarize(model, batches[0]).layers[-1].outputs[0].shape == (32, 10)


def test_the_third_value_of_a_keras_batch_is_its_weights(data):
    import tensorflow as tf

    batches = tf.data.Dataset.from_tensor_slices((*data, np.linspace(0.5, 1, 320))).batch(32).repeat()
    result = check(compiled(SPARSE, 10, "softmax"), batches)
    assert result.findings == []
    assert "last-activation" in result.passed


@pytest.mark.parametrize("by_name", [True, False])
@pytest.mark.slow
def test_each_output_of_a_keras_model_is_judged_with_its_own_loss(data, by_name):
    import keras

    keras.utils.set_random_seed(0)
    halves = [keras.Input((32,), name=name) for name in ("top", "bottom")]
    shared = keras.layers.Dense(32, "relu")(keras.layers.Concatenate()(halves))
    digit, size = keras.layers.Dense(10, name="digit")(shared), keras.layers.Dense(1, "sigmoid", name="size")(shared)
    model = keras.Model(halves, [digit, size])
    losses, truths = {"digit": SPARSE, "size": "mse"}, {"digit": data[1], "size": data[0].sum(1)}
    model.compile("adam", losses if by_name else list(losses.values()))
    result = check(model, batches=(np.hsplit(data[0], 2), truths if by_name else list(truths.values())))
    assert [(each.code, each.layer) for each in result.findings] == [
        ("not-probabilities", "digit"),
        ("output-range", "size"),
    ]
