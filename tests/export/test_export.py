"""`export` and `load`, against `Estimator.predict` and the frameworks' own calls."""

import collections
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx.reference import ReferenceEvaluator
from PIL import Image

import fepipe as fe
from fepipe import architectures
from fepipe._core import store
from fepipe.backends import set_lr
from fepipe.datasets import GeneratorDataset, LabeledDirDataset, NumpyDataset
from fepipe.errors import CheckpointError, ConfigError, DataError, ExportError, MissingFrameworkError, ShapeError
from fepipe.ops import numpyop as n
from fepipe.ops import tensorop as t
from fepipe.schedule import EpochScheduler
from fepipe.traces import EMATrace, RestoreWizard

RNG = np.random.default_rng(0)
X = RNG.normal(size=(9, 4)).astype("float32")
Y = RNG.integers(0, 3, 9)


def joined(batches, key="y_pred"):
    return np.concatenate([batch[key] for batch in batches])


def assert_same(predictor, estimator, data, batch_size=None):
    for key in predictor.outputs:
        expected = joined(estimator.predict(data, batch_size=batch_size, eager=True), key)
        found = joined(predictor.predict(data, batch_size=batch_size), key)
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, atol=1e-5)


def dense(backend):
    if backend == "torch":
        from torch import nn

        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.GELU(), nn.Linear(8, 3))
    from keras import Input, Sequential, layers

    hidden = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5), layers.Activation("gelu")]
    return Sequential([Input((4,)), *hidden, layers.Dense(3)])


def small(backend="torch", *, ops=(), after=(), pops=(), pipeline=None, model_fn=None, **building):
    model = fe.build(model_fn or (lambda: dense(backend)), "adam", **building)
    pipeline = pipeline or fe.Pipeline(NumpyDataset({"x": X, "y": Y}), batch_size=3, ops=list(ops), seed=0)
    loss = t.CrossEntropy(("y_pred", "y"), "ce", from_logits=True)
    network = fe.Network([t.ModelOp(model, "x", "y_pred"), *after, loss, t.UpdateOp(model, "ce")], list(pops))
    return fe.Estimator(pipeline, network, epochs=1, log_steps=None)


def lenet(backend, folder):
    for number, name in enumerate(["dog", "cat", "emu"] * 3):
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(RNG.integers(0, 256, (30 + number, 40, 3), "uint8")).save(folder / name / f"{number}.png")
    ops = [
        n.ReadImage("x", "x"),
        n.Cache(),
        n.Sometimes(n.HorizontalFlip(image_in="x")),
        n.LambdaOp(lambda x: x[::-1], "x", "x", mode="train"),
        n.Resize(20, 20, image_in="x"),
        n.Normalize("x", "x", mean=np.array([0.4, 0.5, 0.6]), std=(0.2, 0.3, 0.25)),
        n.ChannelTranspose("x", "x") if backend == "torch" else None,
    ]
    __import__(f"fepipe.architectures.{backend}")
    shape = (3, 20, 20) if backend == "torch" else (20, 20, 3)
    model = fe.build(lambda: getattr(architectures, backend).LeNet(shape, 3), "adam")
    step = [t.ModelOp(model, "x", "y_pred"), t.Argmax("y_pred", "label", mode="infer")]
    network = fe.Network([*step, t.CrossEntropy(("y_pred", "y"), "ce"), t.UpdateOp(model, "ce")])
    return fe.Estimator(fe.Pipeline(LabeledDirDataset(folder), batch_size=4, ops=ops), network, 1, log_steps=None)


SERVE = """
import json, sys
import fepipe
predictor = fepipe.load(sys.argv[1])
rows = [row for batch in predictor.predict({"x": sys.argv[2:]}, batch_size=7) for row in batch["y_pred"].tolist()]
one = predictor.predict_one({"x": sys.argv[2]})
frameworks = [name for name in ("torch", "tensorflow", "keras") if name in sys.modules]
print(json.dumps([rows, one["y_pred"].tolist(), int(one["label"]), predictor.class_names, frameworks]))
"""


@pytest.mark.slow
def test_a_fresh_interpreter_predicts_from_image_files_with_no_framework(backend, tmp_path):
    estimator = lenet(backend, tmp_path / "images")
    estimator.fit(warmup=False, eager=True)
    path = fe.export(estimator, tmp_path / "model.fepipe")
    files = sorted(map(str, tmp_path.rglob("*.png")))
    expected = joined(estimator.predict({"x": files}, eager=True))
    (elsewhere := tmp_path / "elsewhere").mkdir()
    done = subprocess.run([sys.executable, "-c", SERVE, path, *files], cwd=elsewhere, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    rows, one, label, names, frameworks = json.loads(done.stdout)
    np.testing.assert_allclose(rows, expected, atol=1e-6)
    np.testing.assert_allclose(one, expected[0], atol=1e-6)
    assert (label, names, frameworks) == (expected[0].argmax(), ["cat", "dog", "emu"], [])
    assert __file__.encode() not in path.read_bytes()


@pytest.mark.slow_on_tensorflow
def test_it_predicts_as_the_estimator_does_and_leaves_the_model_alone(backend, tmp_path):
    ops = [EpochScheduler({1: n.Minmax("x", "x"), 2: None}), n.ToArray("x", "x", dtype=np.float32)]
    after = [t.Fuse([t.Argmax("y_pred", "top"), t.Gather("y_pred", "best", indices="top"), t.Delete("top")])]
    estimator = small(backend, ops=ops, after=after, pops=[n.Binarize(0.1, "y_pred", "above")])
    twin = small(backend, ops=ops)
    (model,), (twin_model,) = estimator.network.models, twin.network.models
    fe.backends.load_model(twin_model, fe.backends.save_model(model, tmp_path))
    if backend == "torch":
        import torch

        before = torch.get_rng_state()
    predictor = fe.load(fe.export(estimator, tmp_path / "model.fepipe", class_names=["a", "b", "c"]))
    if backend == "torch":
        assert all(layer.training for layer in model.modules())
        assert torch.equal(torch.get_rng_state(), before)
    assert (predictor.inputs, predictor.outputs) == (["x"], ["y_pred", "best", "above"])
    assert predictor.class_names == ["a", "b", "c"]
    assert np.array_equal(*(joined(each.predict({"x": X}, eager=True)) for each in (estimator, twin)))
    for size in (None, 1, 4, 100):
        assert_same(predictor, estimator, {"x": X}, size)
    assert_same(predictor, estimator, pd.DataFrame({"x": list(X.astype("float64"))}))
    assert joined(predictor.predict({"x": X}), "sample_index").tolist() == list(range(9))
    one = predictor.predict_one({"x": X[2]})
    np.testing.assert_allclose(one["y_pred"], joined(predictor.predict({"x": X}))[2], atol=1e-6)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Ops that the outputs do not need may be anything."""
    ops = [n.LambdaOp(lambda y: y, "y", "y"), n.LambdaOp(lambda x: None, "x"), n.ToArray("x", "x")]
    estimator = small(ops=ops, after=[t.LambdaOp(lambda y: y + 1, "y_pred", "more")])
    return fe.export(estimator, tmp_path_factory.mktemp("export") / "model.fepipe", outputs="y_pred")


def test_wrong_data_is_named(exported):
    predictor = fe.load(exported)
    assert (predictor.inputs, predictor.class_names) == (["x"], None)
    with pytest.raises(ShapeError, match=r"takes 'x' in the shape \(any, 4\), but it has \(1, 5\)"):
        predictor.predict_one({"x": np.zeros(5)})
    with pytest.raises(KeyError, match="reads 'x'"):
        predictor.predict_one({"image": X[0]})
    with pytest.raises(ConfigError, match="'more' was not exported"):
        predictor.predict({"x": X}, outputs="more")


class Own(n.Minmax):
    pass


def patched():
    op = n.Minmax("x", "x")
    op.forward = lambda data, state: data
    return op


@pytest.mark.parametrize(
    ("place", "make", "name", "reason"),
    [
        ("ops", lambda: n.LambdaOp(abs, "x", "x"), "LambdaOp", "code of your own"),
        ("ops", lambda: Own("x", "x"), "Own", "code of your own"),
        ("ops", patched, "Minmax", "code of your own"),
        ("ops", lambda: n.Fuse([n.Minmax("x", "x"), n.LambdaOp(abs, "x", "x")]), "LambdaOp", "code of your own"),
        ("ops", lambda: n.RemoveIf(any, inputs="x"), "RemoveIf", "code of your own"),
        ("ops", lambda: n.Batch(collate_fn=sorted), "Batch", "the function sorted"),
        ("ops", lambda: n.WordtoId(collections.defaultdict(int), "x", "x"), "WordtoId", "a defaultdict"),
        ("ops", lambda: pickle.loads(pickle.dumps(n.Minmax("x", "x"))), "Minmax", "unpickled"),
        ("after", lambda: t.LambdaOp(abs, "y_pred", "z"), "LambdaOp", "inside the model"),
        ("after", lambda: t.GradientOp("y_pred", "z", inputs="x"), "GradientOp", "no gradients"),
        ("pops", lambda: n.LambdaOp(abs, "y_pred", "z"), "LambdaOp", "code of your own"),
    ],
)
def test_an_op_that_cannot_be_stored_is_refused_by_name_and_line(place, make, name, reason, tmp_path):
    with pytest.raises(ConfigError, match=rf"{name} \(declared at .*test_export.py:\d+\) cannot be exported") as caught:
        fe.export(small(**{place: [make()]}), tmp_path / "model.fepipe")
    assert reason in str(caught.value)
    assert "mode='!infer'" in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_a_list_with_one_entry_a_sample_cannot_enter_a_graph(tmp_path):
    with pytest.raises(ConfigError, match="keeps 'x' as a list"):
        fe.export(small(ops=[n.Batch(as_list="x")]), tmp_path / "model.fepipe")


def test_an_export_that_differs_leaves_the_earlier_file(tmp_path):
    (path := tmp_path / "model.fepipe").write_text("earlier")
    pad = n.PadSequence("x", "x", 4)
    pad.value = 7
    pipeline = fe.Pipeline(NumpyDataset({"x": X[:, :3], "y": Y}), batch_size=3, ops=[pad])
    with pytest.raises(ExportError, match="on a batch of 1, 'y_pred' is off by"):
        fe.export(small(pipeline=pipeline), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_script_that_has_not_trained_exports_the_checkpoints_weights(tmp_path):
    first, second = small(), small()
    for each in (first, second):
        each.traces = [EMATrace(each.network.models[0], 0.9), RestoreWizard(tmp_path / "run")]
    first.fit()
    assert_same(fe.load(fe.export(second, tmp_path / "model.fepipe")), first, {"x": X})
    with pytest.raises(CheckpointError, match="restore=True needs"):
        fe.export(small(), tmp_path / "other.fepipe", restore=True)


def test_a_loader_with_tuples_and_mixed_precision(tmp_path):
    from torch import from_numpy
    from torch.utils.data import DataLoader, TensorDataset

    loader = DataLoader(TensorDataset(from_numpy(X), from_numpy(Y)), batch_size=3)
    estimator = small(pipeline=fe.Pipeline(loader, keys=("x", "y")), mixed_precision="bfloat16")
    predictor = fe.load(fe.export(estimator, tmp_path / "model.fepipe"))
    expected = estimator.network.models[0].eval()(from_numpy(X)).detach()
    for data in (loader, {"x": X}):
        np.testing.assert_allclose(joined(predictor.predict(data)), expected, atol=1e-6)


def test_a_named_dataset_brings_its_ops_and_a_generator_keeps_its_samples(tmp_path):
    stream = GeneratorDataset(({"x": x, "y": y} for x, y in zip(X, Y, strict=True)), 9)
    data = {"a": NumpyDataset({"x": X, "y": Y}), "b": stream}
    estimator = small(
        pipeline=fe.Pipeline(data, batch_size=9, ops=[n.Minmax("x", "scaled"), n.Minmax("x", "x", ds_id="b")])
    )
    predictor = fe.load(fe.export(estimator, tmp_path / "model.fepipe", ds_id="b"))
    expected = joined(estimator.predict({"x": X}, ds_id="b"))
    np.testing.assert_allclose(joined(predictor.predict({"x": X})), expected, atol=1e-6)
    with estimator.pipeline("train", ds_id="b", shuffle=False) as loader:
        assert joined(loader, "y").tolist() == Y.tolist()


@pytest.mark.slow_on_tensorflow
def test_text_goes_through_a_large_vocabulary_at_any_length(backend, tmp_path):
    def model_fn():
        if backend == "torch":
            from torch import nn

            class Mean(nn.Embedding):
                def forward(self, ids):
                    return super().forward(ids).mean(1)

            return Mean(500, 3)
        from keras import Sequential, layers

        return Sequential([layers.Embedding(500, 3), layers.GlobalAveragePooling1D()])

    vocabulary = {f"w{number}": number for number in range(500)}
    batch = n.Batch(pad_value=0, padding_mask={"x": "mask", "tags": "tagged"})
    tags = n.LambdaOp(np.copy, "x", "tags")
    ops = [n.Tokenize("text", "x"), n.WordtoId(vocabulary, "x", "x", unknown_id=1), tags, batch]
    pipeline = fe.Pipeline(NumpyDataset({"text": ["w3 w4 w5"] * 3, "y": Y[:3]}), batch_size=2, ops=ops)
    estimator = small(pipeline=pipeline, model_fn=model_fn)
    predictor = fe.load(fe.export(estimator, tmp_path / "model.fepipe", outputs=("y_pred", "text", "mask")))
    texts = {"text": ["w499", "w7 what w300 w2 w2 w41 w9", "w5"]}
    np.testing.assert_allclose(joined(predictor.predict(texts)), joined(estimator.predict(texts)), atol=1e-6)
    assert predictor.predict_one({"text": "w5"})["text"] == "w5"
    assert predictor.predict_one({"text": "w5 w6"})["mask"].tolist() == [1, 1]


@pytest.mark.slow
def test_a_hugging_face_model_under_lora_takes_and_gives_dicts(tmp_path):
    import peft
    import torch
    import transformers

    config = transformers.BertConfig(
        vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"], init_lora_weights=False)
    model = fe.build(lambda: peft.get_peft_model(transformers.BertForSequenceClassification(config), lora), "adam")
    data = {"ids": RNG.integers(1, 50, (6, 6)), "mask": np.ones((6, 6), "int64"), "y": Y[:6] % 2}
    step = [t.ModelOp(model, {"input_ids": "ids", "attention_mask": "mask"}, {"logits": "y_pred"})]
    network = fe.Network([*step, t.CrossEntropy(("y_pred", "y"), "ce", from_logits=True), t.UpdateOp(model, "ce")])
    estimator = fe.Estimator(fe.Pipeline(NumpyDataset(data), batch_size=3), network, 1, log_steps=None)
    estimator.fit()
    predictor = fe.load(fe.export(estimator, tmp_path / "model.fepipe"))
    ids, mask = RNG.integers(1, 50, (3, 11)), (np.arange(11) < np.array([[11], [4], [1]])).astype("int64")
    expected = model.eval()(input_ids=torch.from_numpy(ids), attention_mask=torch.from_numpy(mask)).logits.detach()
    np.testing.assert_allclose(joined(predictor.predict({"ids": ids, "mask": mask})), expected, atol=1e-6)
    with pytest.raises(DataError, match="takes 'ids' as int64, which cannot hold"):
        predictor.predict_one({"ids": ids[0] + 0.5, "mask": mask[0]})


def test_nested_ops_boxes_and_the_seed_of_draws_come_along(tmp_path):
    boxes = {
        "image_in": "x",
        "bbox_in": "box",
        "bbox_params": n.BboxParams("pascal_voc", min_area=0.5),
        "mode": "infer",
    }
    ops = [n.OneOf(n.HorizontalFlip(**boxes), n.VerticalFlip(**boxes), probs=[0.4, 0.6]), n.Reshape((4,), "x", "x")]
    data = {"x": X.reshape(9, 2, 2), "box": np.tile([[[0.0, 0, 1, 1]]], (9, 1, 1)), "y": Y}
    estimator = small(pipeline=fe.Pipeline(NumpyDataset(data), batch_size=3, ops=ops))
    predictor = fe.load(fe.export(estimator, tmp_path / "model.fepipe", outputs=("y_pred", "box")))
    assert_same(predictor, estimator, data)


def edit_graph(change):
    def edit(content):
        proto = onnx.load_from_string(content["network"]["onnx"].tobytes())
        change(proto.graph)
        content["network"]["onnx"] = np.frombuffer(proto.SerializeToString(), np.uint8)

    return edit


def weights_elsewhere(graph):
    onnx.external_data_helper.set_external_data(graph.initializer[0], "weights.bin")


def constant_elsewhere_in_a_branch(graph):
    tensor = onnx.numpy_helper.from_array(np.zeros(4, "float32"))
    onnx.external_data_helper.set_external_data(tensor, "weights.bin")
    branch = onnx.helper.make_graph([onnx.helper.make_node("Constant", [], ["c"], value=tensor)], "branch", [], [])
    graph.node.append(onnx.helper.make_node("If", ["b"], ["d"], then_branch=branch, else_branch=branch))


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda content: content["pipeline"]["ops"][0].update({"class": "own.Op"}), "names the op 'own.Op'"),
        (lambda content: content["pipeline"]["ops"][0].update({"class": "Cache"}), "names the op 'Cache'"),
        (lambda content: content.update(version=2), "has version 2.*Upgrade"),
        (edit_graph(weights_elsewhere), "kept in another file"),
        (edit_graph(constant_elsewhere_in_a_branch), "kept in another file"),
        (edit_graph(lambda graph: setattr(graph.node[0], "domain", "com.microsoft")), "not a standard ONNX operator"),
    ],
)
def test_a_file_that_names_anything_outside_itself_is_refused(edit, complaint, exported, tmp_path):
    edit(content := store.load(exported, "model export"))
    store.save(tmp_path / "edited", content, "model export")
    with pytest.raises(CheckpointError, match=complaint):
        fe.load(tmp_path / "edited")


def test_bad_files_and_arguments(exported, tmp_path, monkeypatch):
    (tmp_path / "cut").write_bytes(exported.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match="is damaged"):
        fe.load(tmp_path / "cut")
    with pytest.raises(CheckpointError, match="There is no model export"):
        fe.load(tmp_path / "absent")
    for arguments, complaint in [({"outputs": "y_prd"}, "writes 'y_pred'"), ({"class_names": "abc"}, "must list")]:
        with pytest.raises(ConfigError, match=complaint):
            fe.export(small(), tmp_path / "model.fepipe", **arguments)
    with pytest.raises(ConfigError, match="use export_model"):
        fe.export(small(), tmp_path / "model.onnx")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(MissingFrameworkError, match="pip install onnxruntime"):
        fe.load(exported)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@pytest.mark.slow
def test_the_average_of_a_model_in_bfloat16_is_exported_in_float32(tmp_path):
    import torch

    def run():
        torch.manual_seed(0)
        plain = small(model_fn=lambda: dense("torch").bfloat16(), model_name="m")
        set_lr(plain.network.models[0], 0.1)  # The average is then far from the weights of training.
        traces = [EMATrace(plain.network.models[0], 0.9), RestoreWizard(tmp_path / "run")]
        return fe.Estimator(plain.pipeline, plain.network, 1, traces=traces, log_steps=None)

    (trained := run()).fit()
    model = trained.network.models[0]
    whole = fe.load(fe.export(run(), tmp_path / "model.fepipe"))
    bare = fe.export_model(model, tmp_path / "model.onnx", torch.tensor(X).bfloat16())
    assert model[0].weight.dtype is torch.bfloat16
    expected = model.float().eval()(torch.tensor(X)).detach()
    np.testing.assert_allclose(joined(whole.predict({"x": X})), expected, atol=0.01)
    np.testing.assert_allclose(ReferenceEvaluator(str(bare)).run(None, {"input": X})[0], expected, atol=0.01)


@pytest.mark.slow
def test_a_keras_model_that_computes_in_bfloat16_is_exported_in_float32(tmp_path):
    estimator = small("tensorflow", mixed_precision="bfloat16")
    (twin := dense("tensorflow")).set_weights(estimator.network.models[0].get_weights())
    predictor = fe.load(fe.export(estimator, tmp_path / "model.fepipe"))
    np.testing.assert_allclose(joined(predictor.predict({"x": X})), twin(X), atol=0.03)


@pytest.mark.parametrize("names", [["a", "b"], ["a", "b", "c", "d"]])
def test_class_names_must_be_as_many_as_the_scores(names, tmp_path):
    with pytest.raises(ConfigError, match=f"class_names has {len(names)} names, but 'y_pred' has 3 scores"):
        fe.export(small(), tmp_path / "model.fepipe", class_names=names)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_upload_is_read_as_content_and_never_as_a_path(tmp_path):
    predictor = fe.load(fe.export(lenet("torch", tmp_path / "images"), tmp_path / "model.fepipe"))
    file = next(tmp_path.rglob("*.png"))
    uploaded = predictor.predict_one({"x": file.read_bytes()})
    np.testing.assert_array_equal(uploaded["y_pred"], predictor.predict_one({"x": file})["y_pred"])
    for content in (bytes(file), b""):
        for value in (content, {"bytes": content}):
            with pytest.raises(DataError):
                predictor.predict_one({"x": value})
        for column in ([content, content], np.array([content])):
            with pytest.raises(DataError):
                list(predictor.predict({"x": column}))


def test_predict_says_how_to_give_files(tmp_path):
    with pytest.raises(ConfigError, match="DirDataset, LabeledDirDataset"):
        small().predict(str(tmp_path))
    with pytest.raises(ConfigError, match=r"predict\({'x': paths}\)"):
        small().predict(["a.jpg", "b.jpg"])
