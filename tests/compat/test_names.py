"""FastEstimator's names and signatures. signatures.json lists those of version 1.7."""

import importlib
import inspect
import json
import pickle
import re
import subprocess
import sys
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import fepipe
from fepipe._cli import main
from fepipe.errors import ConfigError, FepipeWarning

HERE = Path(__file__).parent
SIGNATURES = json.loads((HERE / "signatures.json").read_text())
PAGE = (HERE.parents[1] / "docs" / "migrating.md").read_text()
# Python's own signature for a class that has no __init__, and a method that the page lists as absent.
NOT_COMPARED = {"schedule.Scheduler", "types.Array", "types.Model", "types.Tensor", "Network.__call__"}


@pytest.fixture
def fe():
    fepipe.compat.install()
    return importlib.import_module("fastestimator")


def rows(area):
    return re.findall(rf"^\| {area} \| (.*) \|$", PAGE, re.MULTILINE)


def find(fe, path):
    return reduce(getattr, path.split("."), fe)


def written(function, reference):
    """Write a signature as the list does, less the keyword-only parameters that fepipe adds."""
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return ", ".join(
        stars.get(p.kind, "") + p.name + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and (p.kind is not p.KEYWORD_ONLY or re.search(rf"\b{p.name}(=|,|$)", reference))
    )


def test_signatures_differ_only_where_the_page_says(fe):
    compared, different = 0, set()
    for path, reference in SIGNATURES.items():
        try:
            found = find(fe, path)
        except AttributeError:
            continue
        compared += 1
        if path not in NOT_COMPARED and written(found, reference) != reference:
            different.add(path)
    names = "".join(row.partition(": ")[0] for row in rows("signature"))
    assert sorted(different) == sorted(re.findall("`(.*?)`", names))
    assert compared >= 294


def test_every_name_that_is_lacking_says_so_and_gives_the_nearest_thing(fe):
    from fepipe.compat._advice import add_advice

    for path in SIGNATURES:
        try:
            find(fe, path)
        except AttributeError as error:
            holder = find(fe, path.rpartition(".")[0]) if "fepipe has no" not in str(error) else None
            if holder is not None:
                with pytest.raises(AttributeError) as caught:
                    getattr(object.__new__(holder), error.name)
                assert re.match(r"fepipe has no \S+\. \w", add_advice(caught.value) or ""), path
                continue
            name, advice = re.fullmatch(r"fepipe has no (\S+)\. (.+) See docs/migrating.md.", str(error)).groups()
            assert "Did you mean" not in advice
            parent, _, last = name.rpartition(".")
            with pytest.raises(ImportError, match=re.escape(advice)):
                exec(f"from {parent} import {last}")
            if re.match(r"fastestimator(\.(op|architecture|schedule|trace\.\w+)\b.*)?$", parent):
                assert f"`{last}`" in "".join(rows("lacking"))


def test_whatever_fepipe_has_under_a_name_of_fastestimators_is_reached(fe):
    spaces = ("backends", "datasets", "display", "ops.numpyop", "ops.tensorop", "schedule", "traces")
    modules = [importlib.import_module(f"fepipe.{space}") for space in spaces]
    own = [(name, getattr(module, name)) for module in modules for name in module.__all__]
    for path in SIGNATURES:
        namesakes = [value for name, value in own if name == path.rpartition(".")[2]]
        if namesakes and path != "util.get_shape":
            found = find(fe, path)
            assert found in namesakes or found.__module__.startswith("fepipe.compat."), path


@pytest.mark.parametrize(
    ("line", "own"),
    [
        ("op.numpyop.numpyop import Delete", "ops.numpyop"),
        ("op.tensorop.tensorop import Delete", "ops.tensorop"),
        ("op.numpyop.multivariate.random_rotate_90 import RandomRotate90", "ops.numpyop"),
        ("op.numpyop.univariate.iso_noise import ISONoise", "ops.numpyop"),
        ("op.tensorop.meta.one_of import OneOf", "ops.tensorop"),
        ("trace.metric.f1_score import F1Score", "traces"),
        ("trace.io.batch_display import BatchDisplay", "traces"),
        ("util.img_data import BatchDisplay", "display"),
        ("util.data import Data", "traces"),
        ("backend._reduce_mean import reduce_mean", "backends"),
    ],
)
def test_modules_of_one_class_give_fepipes_own(fe, line, own):
    exec(f"from fastestimator.{line}", names := {})
    name = line.split()[-1]
    assert names[name] is getattr(importlib.import_module(f"fepipe.{own}"), name)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("from fastestimator.architecture.pytorch.attention_unet import AttentionUNet", "nearest is UNet"),
        ("from fastestimator.trace.metric import Acuracy", "Did you mean 'Accuracy'"),
        ("from fastestimator.op.numpyop.univariate import Resize", "from fastestimator.op.numpyop.multivariate.$"),
        ("from fastestimator.search.visualize import plot_heatmap", "Call its visualize_"),
    ],
)
def test_wrong_imports(fe, line, message):
    with pytest.raises(ImportError, match=message):
        exec(line)


def test_pad_sequence_truncates_as_fastestimators_does(fe):
    op = pickle.loads(pickle.dumps(fe.op.numpyop.univariate.PadSequence("x", "x", 2)))
    assert op.transform({"x": [1, 2, 3]})["x"].tolist() == [1, 2]


def test_modules_behave_like_any_other(fe):
    exec("from fastestimator.op.tensorop.model import *", names := {})
    assert set(names) == {"__builtins__", "ModelOp", "UpdateOp"}
    assert not hasattr(fe.util, "Timer")
    assert {"backend", "Pipeline"} <= set(dir(fe))
    for name in ("build", "Pipeline", "Estimator"):
        assert pickle.loads(pickle.dumps(getattr(fe, name))) is getattr(fe, name)


def test_batches_are_torch_tensors_under_the_old_name_only(fe):
    import torch

    data = fe.dataset.NumpyDataset({"x": np.arange(4), "name": list("abcd")})
    pipeline = fe.Pipeline(eval_data=data, batch_size=2, num_process=0)
    with pipeline("eval") as loader:
        assert len(loader) == 2
        looped = list(loader)
    for batches in (looped, pipeline.get_results("eval", num_steps=2)):
        assert torch.equal(batches[1]["x"], torch.tensor([2, 3]))
        assert list(batches[1]["name"]) == ["c", "d"]
    assert type(fepipe.Pipeline(data, batch_size=2).get_results()["x"]) is np.ndarray
    assert isinstance(looped[0]["x"], fe.types.Tensor)
    assert [isinstance(np.ones(1), kind) for kind in (fe.types.Tensor, fe.types.Array, fe.types.Model)] == [0, 1, 0]
    assert isinstance(torch.nn.ReLU(), fe.types.Model)


def test_a_dataset_and_a_meta_op_of_ones_own(fe):
    ops = fe.op.numpyop

    class Counting(fe.dataset.dataset.FEDataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return {"x": np.full(2, index)}

    class Chain(ops.NumpyOp):
        def forward(self, data, state):
            inner = [
                ops.RemoveIf(lambda x: x[0] == 1, replacement=False, inputs="x"),
                ops.univariate.ExpandDims("x", "column"),
                ops.Delete("x"),
            ]
            sample = {"x": data}
            dropped = ops.forward_numpyop(inner, sample, state)
            assert dropped is not None or list(sample) == ["column"]
            return sample["column"] if dropped is None else dropped

    pipeline = fe.Pipeline(Counting(), batch_size=4, ops=Chain("x", "x"), num_process=0)
    assert pipeline.get_results()["x"].tolist() == [[[0], [0]], [[2], [2]], [[3], [3]]]


def test_small_functions(fe):
    util = fe.util
    assert [util.to_list(x) for x in (None, "ab", (1, 2), {"a": 1})] == [[], ["ab"], [1, 2], [{"a": 1}]]
    assert [util.to_set(x) for x in (None, "ab", [1, 1], {"a": 1}.keys())] == [set(), {"ab"}, {1}, {"a"}]
    assert util.get_batch_size({"x": np.zeros((3, 2))}) == 3
    assert util.cpu_count(1) == 1
    first, later, other = fe.op.Op(mode="train"), fe.op.Op(ds_id="!a"), fe.op.Op(mode="eval")
    items = [fe.schedule.EpochScheduler({1: first, 2: later}), other]
    assert fe.schedule.get_current_items(items, "train") == [first, later]
    assert fe.schedule.get_current_items(items, epoch=2, ds_id="a") == [other]
    with pytest.warns(FepipeWarning, match="no database"):
        fe.record_history("runs.db")


def test_stock_data_has_fastestimators_arguments(fe, monkeypatch):
    def stock(root_dir, image_key, label_key):
        return tuple(fe.dataset.NumpyDataset({image_key: np.zeros((2, 4, 5, 3)), label_key: [0, 1]}) for _ in "ab")

    monkeypatch.setattr("fepipe.datasets.mnist.load_data", stock)
    monkeypatch.setattr("fepipe.datasets.cifar10.load_data", stock)
    assert list(fe.dataset.data.mnist.load_data("image", "label")[0][0]) == ["image", "label"]
    assert fe.dataset.data.cifar10.load_data(channels_last=False)[1]["x"].shape == (2, 3, 4, 5)
    assert [len(part) for part in fe.dataset.data.breast_cancer.load_data()] == [455, 114]


def test_traceable_keeps_what_it_is_told_to(fe):
    @fe.util.traceable(blacklist="scratch")
    class Parent(fe.trace.Trace):
        def __init__(self):
            super().__init__("x")
            self.count, self.scratch, self.function, self.seen = 1, 2, print, {"a": [np.ones(1)]}

    @fe.util.traceable(blacklist=("count",))
    class Child(Parent):
        pass

    @fe.util.traceable(whitelist="scratch")
    class Picky(Parent):
        pass

    assert [set(kind().state_dict()) for kind in (Parent, Child, Picky)] == [{"count", "seen"}, {"seen"}, {"scratch"}]
    with pytest.raises(ConfigError, match="with the brackets"):
        fe.util.traceable(Parent)


def test_decorated_traces_and_ops_go_through_warm_up_and_a_checkpoint(fe, tmp_path):
    import tensorflow as tf

    values = {"set": {1, "a"}, "keys": {(1, 2): [float("inf")], 3: None}, "text": np.array(["é"]), "one": np.int8(1)}

    @fe.util.traceable()
    class Lazy(fe.op.tensorop.TensorOp):
        def __init__(self):
            super().__init__("x", "x")
            self.shift = None

        def forward(self, data, state):
            if self.shift is None:
                self.shift = tf.Variable(0.0)
            return data + self.shift

    @fe.trace.meta.per_ds
    class Accuracy(fe.trace.metric.Accuracy):
        pass

    keeper = fe.util.traceable()(type("Keeper", (fe.trace.Trace,), {}))()
    vars(keeper).update(values)
    data = {name: fe.dataset.NumpyDataset({"x": np.float32([[1]]), "y": [y]}) for y, name in enumerate("ab")}
    model = fe.build(lambda: tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Identity()]), None)
    network = fe.Network([Lazy(), fe.op.tensorop.model.ModelOp(model, "x", "p")])
    estimator = fe.Estimator(fe.Pipeline(None, data, batch_size=1), network, 1, traces=[keeper, Accuracy("y", "p")])
    history = estimator.fit("run").history["eval"]
    logged = {key: history[key][0] for key in history if "accuracy" in key}
    assert logged == {"accuracy": 0.5, "accuracy|a": 0, "accuracy|b": 1}
    estimator.system.save_state(tmp_path)
    vars(keeper).update(dict.fromkeys(values))
    estimator.system.load_state(tmp_path)
    assert {name: getattr(keeper, name) for name in values} == values


def test_per_ds_leaves_the_noted_arguments_as_they_are(fe):
    @fe.trace.meta.per_ds
    class Uploader(fe.trace.Trace):
        def __init__(self, password):
            super().__init__()

    assert Uploader("secret").given_arguments() == {"password": "..."}


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("tf.optimizers.legacy.Adam(1e-3)", "Drop .legacy"),
        ("tf.keras.optimizers.experimental.AdamW()", "Drop .legacy or .experimental"),
        ("tf.optimizers.Adam(lr=1e-3)", "learning_rate= in place"),
        ("tf.optimizers.Adam().lr", "get_lr"),
        ("tf.keras.backend.set_value(tf.optimizers.Adam().learning_rate, 1.0)", "set_lr"),
        ("from tensorflow.python.keras.layers import BatchNormalization", "stale copy"),
        ("from tensorflow.python.keras.layers import Dense; Dense(2)(x)", "stale copy"),
        ("from tensorflow.python.keras import Sequential; fe.build(Sequential, None)", "stale copy"),
        ("tf.concat([x, x], 1)", "keras.ops.concatenate"),
        ("model.save_weights('a.h5')", "NAME.weights.h5"),
        ("model.save('folder')", "NAME.keras"),
        ("model.load_weights('checkpoint')", "NAME.keras"),
        ("import tensorflow_addons", "GroupNormalization"),
        ("import tensorflow_probability", "keras.random"),
        ("import keras.engine", "public modules"),
        ("from tensorflow.keras.layers.experimental import preprocessing", "Rescaling"),
        ("tf.keras.layers.experimental", "Rescaling"),
        ("keras.backend.mean", "keras.ops"),
        ("tf.keras.losses.mean_squared_error", "MeanSquaredError"),
        ("keras.losses.MeanSquaredError(reduction='auto')", "Leave reduction out"),
        ("keras.Input(3)", "must be a tuple"),
        ("x.shape.as_list()", "list(x.shape)"),
        ("model.layers[-1].output_shape", "output.shape"),
        ("keras.metrics.Mean().reset_states()", "reset_state."),
        ("model(tf.ones((1, 3)), True)", "by keyword"),
        ("with tf.GradientTape() as tape: tape.watch(model.weights)", ".value"),
        ("from albumentations import BboxParams", "fepipe.ops.numpyop"),
        ("fe.Network([])('train', 1, '')", "transform"),
        ("model.weights[0].get_shape()", "list(x.shape)"),
        ("keras.layers.Embedding(2, 2, batch_input_shape=[1, 2])", "batch_shape="),
        ("type('Own', (keras.Layer,), {'call': lambda self, x, training: x})()(x)", "training=None"),
        ("keras.Sequential([keras.Input((3,)), keras.layers.ReLU()]).build((2, 4))", "at one shape"),
        ("(s := keras.Sequential([keras.layers.Dense(1)]))(keras.Input((2, 3))); s(keras.Input((4, 3)))", "sizes None"),
        ("from transformers import TFBertModel", "no TensorFlow models"),
        ("import wget", "Install it"),
        ("from skimage import measure", "scikit-image"),
        ("model.no_such_thing", None),
    ],
)
def test_the_command_says_what_to_change_for_keras_3(line, advice, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("old script.py").write_text(
        "import fastestimator as fe, keras, tensorflow as tf\n"
        f"model = keras.Model(x := keras.Input((3,)), keras.layers.Dense(2)(x))\n{line}"
    )
    assert main(["train", "old script.py"]) == 1
    notes = [note for note in capsys.readouterr().err.splitlines() if note.startswith("fepipe: ")]
    assert [advice in note for note in notes] == [True] * bool(advice)


UNCAUGHT = """
import sys, fepipe.compat
fepipe.compat.install()
import fastestimator as fe
pipeline = fe.Pipeline(fe.dataset.NumpyDataset({"x": [1]}))
assert not {"torch", "tensorflow"} & set(sys.modules)
pipeline.get_epochs_with_data
"""


@pytest.mark.slow
@pytest.mark.parametrize("interpreter", [[], ["-m", "IPython", "--quick", "--HistoryManager.enabled=False"]])
def test_advice_under_plain_python_and_ipython(interpreter, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    done = subprocess.run([sys.executable, *interpreter, "-c", UNCAUGHT], capture_output=True, text=True)
    assert done.stderr.count("fepipe has no Pipeline.get_epochs_with_data. Call get_modes") == 1


def test_install_refuses_to_mix_with_the_real_package(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if "compat" not in repr(finder)])
    monkeypatch.setitem(sys.modules, "fastestimator", type(sys)("fastestimator"))
    with pytest.raises(ConfigError, match="already been imported"):
        fepipe.compat.install()
