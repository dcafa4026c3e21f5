"""What holds under FastEstimator's names alone, each beside what fepipe's own name does."""

import http.server
import importlib
import threading

import numpy as np
import pytest
import tensorflow as tf
import torch

import fepipe
from fepipe.datasets import NumpyDataset
from fepipe.errors import ConfigError, DownloadError, FepipeWarning, LabelError, ShapeError
from fepipe.ops.numpyop import RemoveIf
from fepipe.ops.tensorop import MeanSquaredError, ModelOp, TensorOp, UpdateOp


@pytest.fixture
def fe():
    fepipe.compat.install()
    return importlib.import_module("fastestimator")


def estimator(package, traces, epochs=1, ops=(), modes=1):
    model = package.build(lambda: torch.nn.Linear(1, 1), "sgd", model_name="m")
    steps = [*ops, ModelOp(model, "x", "p"), MeanSquaredError(("p", "x"), "mse"), UpdateOp(model, "mse")]
    pipeline = package.Pipeline(*[NumpyDataset({"x": np.ones((4, 1), "float32")})] * modes, batch_size=4)
    return package.Estimator(pipeline, package.Network(steps), epochs, traces=traces(model))


@pytest.mark.parametrize("tensor", [torch.tensor, tf.constant])
def test_binary_truths_may_be_signed(fe, tensor):
    logits, truth = [[0.2, -0.4], [1.0, 3.0]], [[-0.5, 0.5], [1.0, -1.0]]
    each = torch.nn.BCEWithLogitsLoss(reduction="none")(torch.tensor(logits), torch.tensor(truth)).numpy()
    loss = fe.backend.binary_crossentropy
    assert float(loss(y_true=tensor(truth), y_pred=tensor(logits), from_logits=True)) == pytest.approx(each.mean())
    np.testing.assert_allclose(loss(tensor(logits), tensor(truth), True, False), each.mean(1), rtol=1e-6)
    with pytest.raises(LabelError):
        fepipe.backends.binary_crossentropy(tensor(logits), tensor(truth), True)


@pytest.mark.parametrize(
    ("name", "chances", "truth"),
    [
        ("binary_crossentropy", [[0.5], [0.25]], [[0.0], [1.0]]),
        ("categorical_crossentropy", [[0.5, 0.5], [0.75, 0.25]], [[1.0, 0.0], [0.0, 1.0]]),
        ("sparse_categorical_crossentropy", [[0.5, 0.5], [0.75, 0.25]], [0, 1]),
    ],
)
def test_class_weights_may_be_a_lookup_table(fe, name, chances, truth):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0], [3.0]), 2.0)

    def loss():
        return getattr(fe.backend, name)(tf.constant(chances), tf.constant(truth), False, False, class_weights=table)

    for call in (loss, tf.function(loss, autograph=False)):
        np.testing.assert_allclose(call(), [3 * np.log(2), 2 * np.log(4)], rtol=1e-5)


def test_to_type_gives_the_frameworks_dtypes(fe):
    found = fe.backend.to_type({"a": torch.ones(1), "b": [tf.ones(1, tf.int8), np.ones(1)]})
    assert found == {"a": torch.float32, "b": [tf.int8, np.float64]}


def test_lenet_has_fastestimators_last_layers_and_fepipes_answers(fe, tmp_path):
    old, new = (fe.build(package.tensorflow.LeNet, None) for package in (fe.architecture, fepipe.architectures))
    assert [type(layer).__name__ for layer in old.layers[-3:]] == ["Flatten", "Dense", "Dense"]
    assert tuple(old.layers[-1].output.shape) == (None, 10)
    fe.backend.load_model(old, fe.backend.save_model(new, tmp_path))
    images = np.random.default_rng(0).random((2, 28, 28, 1), np.float32)
    np.testing.assert_allclose(old(images), new(images), atol=1e-6)
    mixed = fe.build(fe.architecture.tensorflow.LeNet, "adam", mixed_precision=True)
    assert mixed(images).dtype == tf.float32


@pytest.mark.parametrize("size", [1, 4])
def test_a_replaced_sample_takes_its_batch_along(fe, size):
    def batches(package, mode="train", replacement=True):
        pairs = package.BatchDataset([NumpyDataset({key: np.arange(20)}) for key in "ab"], size)
        pipeline = fepipe.Pipeline(pairs, pairs, ops=RemoveIf(lambda a: a % 10 == 3, replacement, "a"), num_process=0)
        with pipeline(mode) as loader:
            return [batch["a"].tolist() for batch in loader]

    whole = batches(fe.dataset)
    assert list(map(len, whole)) == [size] * (20 // size)
    assert not {3, 13} & set(np.ravel(whole))
    for others in (batches(fepipe.datasets), batches(fe.dataset, "eval"), batches(fe.dataset, replacement=False)):
        assert sum(map(len, others)) == 18


def test_an_interleaved_item_is_a_list(fe):
    data = fe.dataset.InterleaveDataset([NumpyDataset({"x": [1, 2]}), NumpyDataset({"x": [3, 4]})])
    assert [data[index] for index in range(4)] == [[{"x": x}] for x in (1, 3, 2, 4)]
    batches = fe.Pipeline(eval_data=data, batch_size=2).get_results("eval", num_steps=2)
    assert [batch["x"].tolist() for batch in batches] == [[1, 2], [3, 4]]


def test_accuracy_takes_a_wider_truth(fe):
    data = NumpyDataset({"y": np.eye(4, 8), "p": np.eye(4)[[0, 1, 2, 0]]})

    def score(kind):
        run = fe.Estimator(fe.Pipeline(data, batch_size=4), fe.Network([]), 1, traces=kind("y", "p", "train"))
        return list(run.fit("run").history["train"]["accuracy"].values())

    assert score(fe.trace.metric.Accuracy) == [0.75]
    with pytest.raises(ShapeError):
        score(fepipe.traces.Accuracy)


def test_a_saver_with_no_eval_data_only_warns(fe, tmp_path):
    with pytest.warns(FepipeWarning, match="will do nothing.*no eval_data"):
        estimator(fe, lambda model: fe.trace.io.BestModelSaver(model, tmp_path, load_best_final=True)).fit()
    assert not list(tmp_path.glob("*.pt"))
    with pytest.raises(ConfigError, match="no eval_data"):
        estimator(fepipe, lambda model: fepipe.traces.BestModelSaver(model, tmp_path)).fit()


def test_lower_is_better_where_nothing_says(fe):
    class Rising(fe.trace.Trace):
        def on_epoch_end(self, data):
            data.write_with_log("score", self.system.epoch_idx)

    stopper = fe.trace.adapt.EarlyStopping("score", patience=2)
    run = estimator(fe, lambda _: [Rising(outputs="score", mode="eval"), stopper], epochs=6, modes=2)
    with pytest.warns(FepipeWarning, match="assumes a lower 'score' is better"):
        run.fit()
    assert (stopper.best, run.system.epoch_idx) == (1, 3)


def test_undecorated_traces_and_ops_resume(fe, tmp_path):
    class Epochs(fe.trace.Trace):
        seen = 0

        def on_epoch_end(self, data):
            self.seen += 1

    class Calls(TensorOp):
        def __init__(self):
            super().__init__("x", "x")
            self.seen = 0

        def forward(self, data, state):
            self.seen += 1
            return data

    for epochs in (2, 5):
        trace, op = Epochs(), Calls()
        estimator(fe, lambda _, trace=trace: [trace, fe.trace.io.RestoreWizard(tmp_path)], epochs, [op]).fit()
    assert (trace.seen, op.seen) == (5, 5)


def test_suppressor(fe, capsys):
    def fail(**options):
        with fe.util.Suppressor(**options):
            print(options)
            raise KeyError

    for options in ({}, {"allow_pyprint": True}, {"show_if_exception": True}):
        with pytest.raises(KeyError):
            fail(**options)
        assert capsys.readouterr().out == (f"{options}\n" if options else "")


def test_progress_and_gpus(fe, capsys):
    for total in (2_500_000, -1):
        fe.util.wget_util.callback_progress(3, 1_000_000, total, fe.util.bar_custom)
    assert capsys.readouterr().out == "\r2.50 / 2.50 MB\r3.00 MB"
    assert fe.util.util.get_num_gpus() == torch.cuda.device_count()


def test_a_download_keeps_what_is_there_and_refuses_a_web_page(fe, tmp_path, monkeypatch):
    class Files(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path != "/absent" else 404)
            self.end_headers()
            self.wfile.write(b"weights" if self.path == "/file" else b"<!DOCTYPE html>Too many downloads")

    download = fe.util.google_download_util.download_file_from_google_drive
    with http.server.HTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("fepipe.compat._utilities._DRIVE", f"http://127.0.0.1:{server.server_port}/")
        try:
            download("file", tmp_path / "new" / "a.pt")
            download("page", tmp_path / "new" / "a.pt")
            with pytest.raises(DownloadError, match="gave a web page"):
                download("page", tmp_path / "new" / "b.pt")
            with pytest.raises(OSError, match="404"):
                download("absent", tmp_path / "new" / "c.pt", 0)
        finally:
            server.shutdown()
    assert {file.name: file.read_bytes() for file in (tmp_path / "new").iterdir()} == {"a.pt": b"weights"}
