import base64
import contextlib
import io
import random
import sys
import warnings
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
from browser_kit import browser
from kit import blobs, classifier, mlp, state_of
from markupsafe import Markup
from PIL import Image

import fepipe as fe
from fepipe.datasets import GeneratorDataset, NumpyDataset
from fepipe.debug import report
from fepipe.errors import ConfigError, FepipeWarning, LabelError, NonFiniteError
from fepipe.ops.numpyop import LambdaOp
from fepipe.ops.tensorop import CrossEntropy, ModelOp, UpdateOp
from fepipe.traces import (
    Accuracy,
    ConfusionMatrix,
    DiagnosticsTrace,
    MemoryTrace,
    NaNTrace,
    ProfileTrace,
    ReportTrace,
    Trace,
)

EVERYTHING = ["NaN incidents", "Curves", "Profile", "Layers", "Memory", "Samples", "Graph"]
HOSTILE = "</title></pre>\"'><script>window.ran=1</script><img src=x onerror=window.ran=1>{{7*7}}$\\x$"


class Page(HTMLParser):
    """By section: its text, the rows of its tables, and its pictures' contents by name."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.rows, self.pictures, self.in_cell = [], {}, {}, {}, False
        self.begin("header")
        self.feed(text if isinstance(text, str) else text.read_text(encoding="utf-8"))

    def begin(self, section):
        self.section, self.text[section], self.rows[section], self.pictures[section] = section, "", [], {}

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes := dict(attributes)))
        if tag == "section":
            self.begin(attributes["id"])
        elif tag == "tr":
            self.rows[self.section].append([])
        elif tag == "td":
            self.in_cell = True
            self.rows[self.section][-1].append("")
        elif tag == "img":
            content = base64.b64decode(attributes["src"].partition(";base64,")[2])
            self.pictures[self.section].setdefault(attributes["alt"], []).append(content)

    def handle_endtag(self, tag):
        self.in_cell &= tag != "td"

    def handle_data(self, data):
        self.text[self.section] += data
        if self.in_cell:
            self.rows[self.section][-1][-1] += data


class Raiser(Trace):
    def __init__(self, event, error):
        super().__init__()
        self.error = error
        setattr(self, event, self.fail)

    def fail(self, data):
        raise self.error


def pictures(bad=(), count=16):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 256, (count, 8, 8)).astype("float32") / 255
    x[list(bad), 2, 3] = np.nan
    return NumpyDataset({"image": x, "y": np.arange(count) % 3})


def on_pictures(backend, traces, bad=()):
    model = fe.build(lambda: mlp(backend, (64, 8, 3)), "sgd", model_name="net")
    ops = [LambdaOp(np.ravel, "image", "x")]
    pipeline = fe.Pipeline(pictures(bad), pictures(), batch_size=4, ops=ops, num_process=0, seed=3)
    return fe.Estimator(pipeline, classifier(model), 2, traces=[*traces, Trace(inputs="image")], log_steps=1)


def small(traces=(), ops=(), data=None, backend="torch", **shape):
    model = fe.build(lambda: mlp(backend, **shape), "adam", model_name="net")
    pipeline = fe.Pipeline(data or blobs(16), None, blobs(8), batch_size=8, ops=list(ops), num_process=0, seed=1)
    return fe.Estimator(pipeline, classifier(model), 1, traces=list(traces), log_steps=None)


def test_every_section_holds_the_figures_of_the_run(backend, tmp_path):
    nan, profile, layers, memory = NaNTrace("skip"), ProfileTrace(), DiagnosticsTrace(steps=1), MemoryTrace()
    traces = [nan, profile, layers, memory, Accuracy("y", "p"), ConfusionMatrix("y", "p", 3)]
    estimator = on_pictures(backend, traces, bad=[5])
    with pytest.warns(FepipeWarning, match="Skipped a step"):
        history = estimator.fit("first try", warmup=False, eager=True).history
    made = report(estimator, tmp_path / "deep" / "run.html", samples=True)
    assert (made.sections, list(made.missing), made.failures) == (EVERYTHING, ["Findings"], {})
    assert [path.name for path in made.path.parent.iterdir()] == ["run.html"]
    page = Page(made.path)
    assert "first try" in page.text["header"] and "failed" not in page.text["header"]

    assert len(nan.reports) == 2 and all(each.headline in page.text["nan-incidents"] for each in nan.reports)
    guilty = np.array(Image.open(io.BytesIO(page.pictures["nan-incidents"]["image"][0])))
    expected = np.repeat((np.nan_to_num(pictures([5])[5]["image"]) * 255).round()[..., None], 3, 2)
    expected[2, 3] = (255, 0, 255)
    np.testing.assert_array_equal(guilty, expected)

    assert list(page.pictures["curves"])[:2] == ["ce", "accuracy"]
    losses = list(history["eval"]["ce"].values())
    figures = [f"{value:.5g}" for value in (losses[-1], 8, min(losses), max(losses))]
    assert ["ce", "eval", *figures] in page.rows["curves"]
    assert str(history["eval"]["confusion_matrix"][8]) in page.text["curves"]

    assert profile.profile.bottleneck in page.text["profile"]
    shares = [float(row[2].strip("%")) for row in page.rows["profile"] if row]
    assert sum(shares[: len(profile.profile.parts)]) == pytest.approx(100, abs=1)
    for layer in layers.summary.layers:
        assert [layer.layer, layer.type, f"{layer.output_rms:.3g}"] in [row[:3] for row in page.rows["layers"]]
    size, unit = page.rows["memory"][1][-1].split()
    assert float(size) == pytest.approx(memory.history[8].peak / {"MiB": 2**20, "GiB": 2**30}[unit], abs=0.051)

    shown = [np.array(Image.open(io.BytesIO(content)))[..., 0] for content in page.pictures["samples"]["image"][4:]]
    np.testing.assert_array_equal(shown, [(pictures()[row]["image"] * 255).round() for row in range(4)])
    assert ["y", "0", "1", "2", "0"] in page.rows["samples"]
    assert b"p: (4, 3) float32" in page.pictures["graph"]["Keys in train"][0]
    assert b"Accuracy" in page.pictures["graph"]["Keys in eval"][0]
    assert "Model net: 547 parameters" in page.text["graph"] and "The graph of net" in page.pictures["graph"]


@pytest.mark.parametrize("samples", [False, True])
def test_records_are_in_the_page_only_on_request(tmp_path, samples):
    class Notes(Trace):
        def on_epoch_end(self, data):
            data["note"] = "Ada earns well"

    x = np.tile(np.float32([1.25, 3.625, 7.125, 9.875]), (8, 1))
    x[5, 0] = np.nan
    data = NumpyDataset({"x": x, "y": np.arange(8) % 3, "file": [f"/scans/patient{n}.png" for n in range(8)]})
    trace = ReportTrace(tmp_path / "run.html", samples=samples)
    estimator = small([NaNTrace("skip", 1), Notes("file"), trace], data=data)
    estimator.system.total_epochs = 2
    with pytest.warns(FepipeWarning, match="Skipped a step"), pytest.raises(NonFiniteError):
        estimator.fit()
    records = ["3.625", "9.875", "patient5", "Ada earns"]
    assert [record in trace.report.html for record in records] == [samples] * 4
    assert "index 5" in Page(trace.path).text["nan-incidents"]

    estimator = small([Notes("file")], data=data)
    assert "patient5" in str(fe.debug.check(estimator))
    assert ("patient5" in report(estimator, samples=samples).html) == samples

    data["x"], data["y"] = np.ones((8, 4), "f"), np.full(8, 7)
    with pytest.raises(LabelError, match="patient") as raised:
        (estimator := small([Notes("file")], data=data)).fit()
    assert ("patient" in report(estimator, error=raised.value, samples=samples).html) == samples


@pytest.mark.slow_on_tensorflow
def test_it_leaves_the_run_unchanged(backend, tmp_path):
    def outcome(*traces):
        fe.enable_deterministic(0)
        noise = LambdaOp(lambda x: x + np.random.normal(size=4).astype("float32"), "x", "x")
        estimator = small(traces, [noise], backend=backend, norm=True, dropout=0.5)
        for _ in range(2):
            estimator.fit(warmup=False, eager=True)
        return [*state_of(estimator.network.models[0]), random.random(), np.random.random()]

    trace = ReportTrace(tmp_path / "run.html", samples=True)
    for plain, watched in zip(outcome(), outcome(trace), strict=True):
        np.testing.assert_array_equal(plain, watched)
    assert trace.report.sections == ["Curves", "Samples", "Graph"]


def test_a_one_shot_source_loses_no_sample():
    def samples():
        for number in range(1000):
            yield {"x": np.full(4, number, "float32"), "y": 0}

    class Seen(Trace):
        def on_batch_end(self, data):
            seen.extend(data["x"][:, 0].tolist())

    seen = []
    estimator = small([Seen(inputs="x")], data=GeneratorDataset(samples(), 16))
    estimator.fit()
    assert "Samples" in report(estimator, samples=True).sections
    estimator.fit()
    assert sorted(seen) == list(range(32))


def test_it_says_how_to_get_what_is_missing():
    estimator = small([ProfileTrace(verbose=False)])
    before = report(estimator)
    assert "fit()" in before.missing["Curves"] and "has seen no step" in before.missing["Profile"]
    estimator.fit()
    after = report(estimator)
    assert list(after.missing) == ["Findings", "NaN incidents", "Layers", "Memory", "Samples"]
    for name in ("NaNTrace", "DiagnosticsTrace", "MemoryTrace"):
        assert f"Add fepipe.traces.{name}()" in Page(after.html).text["missing"] and name in repr(after)


def test_the_trace_sees_results_from_the_very_end_and_adds_the_test(tmp_path):
    estimator = small([ReportTrace(tmp_path / "run.html"), ProfileTrace(verbose=False), Accuracy("y", "p")])
    estimator.fit()
    assert "Profile of" in Page(tmp_path / "run.html").text["profile"]
    estimator.test()
    page = Page(tmp_path / "run.html")
    assert {("ce", "train"), ("ce", "test"), ("accuracy", "test")} <= {tuple(row[:2]) for row in page.rows["curves"]}


@pytest.mark.slow_on_tensorflow
def test_a_run_stopped_by_a_nan_gets_its_report(backend, tmp_path):
    estimator = on_pictures(backend, [NaNTrace(), ReportTrace(tmp_path / "run.html", samples=True)], bad=[5])
    with pytest.raises(NonFiniteError) as raised:
        estimator.fit()
    page = Page(tmp_path / "run.html")
    assert "failed" in page.text["header"] and raised.value.report.headline in page.text["error"]
    assert "index 5" in page.text["nan-incidents"] and page.pictures["samples"]["image"]
    assert not hasattr(raised.value, "__notes__")


@pytest.mark.parametrize(
    ("event", "kind", "outcome"),
    [
        ("on_begin", OSError, "failed"),
        ("on_batch_end", KeyboardInterrupt, "interrupted"),
        ("on_end", KeyError, "failed"),
    ],
)
def test_after_any_other_error_no_op_runs_again(event, kind, outcome, tmp_path):
    class Noting(Raiser):
        def fail(self, data):
            calls.clear()
            super().fail(data)

    calls, error = [], kind("out of luck")
    count = LambdaOp(lambda x: calls.append(1) or x, "x", "x")
    estimator = small([Noting(event, error), ReportTrace(tmp_path / "run.html", samples=True)], [count])
    with pytest.raises(kind) as raised:
        estimator.fit()
    page = Page(tmp_path / "run.html")
    assert raised.value is error and not calls
    assert outcome in page.text["header"] and "out of luck" in page.text["error"] and "in fail" in page.text["error"]
    assert b"LambdaOp" in page.pictures["graph"]["Keys in train"][0]
    assert "not loaded again" in page.text["missing"]


def test_a_part_that_fails_loses_no_other(tmp_path):
    def fragile(x):
        if broken:
            raise OSError("the disk has gone")
        return x

    broken = False
    estimator = small([ProfileTrace(verbose=False)], [LambdaOp(fragile, "x", "x")])
    estimator.fit()
    broken = True
    with warnings.catch_warnings(action="error"), pytest.raises(FepipeWarning, match="the disk has gone"):
        report(estimator, tmp_path / "run.html", samples=True)
    page = Page(tmp_path / "run.html")
    assert "the disk has gone" in page.text["samples"] and "Profile of" in page.text["profile"]
    assert b"LambdaOp" in page.pictures["graph"]["Keys in train"][0]


def test_trouble_with_the_report_never_hides_the_runs_error(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError("no space left")

    path = tmp_path / "run.html"
    monkeypatch.setattr("fepipe.debug._report._history.curves_of", refuse)
    with pytest.raises(ZeroDivisionError) as raised:
        small([ReportTrace(path), Raiser("on_batch_end", ZeroDivisionError())]).fit()
    assert "The Curves section could not be made. OSError: no space left" in raised.value.__notes__[-1]

    earlier = path.read_bytes()
    monkeypatch.setattr("fepipe._core.files.flush_to_disk", refuse)
    with pytest.raises(ZeroDivisionError) as raised:
        small([ReportTrace(path), Raiser("on_batch_end", ZeroDivisionError())]).fit()
    assert "could not write" in raised.value.__notes__[-1]
    with pytest.raises(OSError, match="no space left"):
        small([ReportTrace(path)]).fit()
    assert path.read_bytes() == earlier and list(tmp_path.iterdir()) == [path]


def test_many_incidents_are_all_named_and_few_are_told():
    data = blobs(8)
    data["x"] = np.full((8, 4), np.nan, "float32")
    estimator = small([trace := NaNTrace("skip")], data=data)
    estimator.system.total_epochs = 7
    with pytest.warns(FepipeWarning):
        estimator.fit()
    text = Page(report(estimator).html).text["nan-incidents"]
    assert [text.count(each.headline) for each in trace.reports] == [1] * 7
    assert text.count("remedy") == 5 and "2 more in between" in text


def test_wrong_arguments(tmp_path):
    (tmp_path / "folder.html").mkdir()
    for path, message in ((tmp_path / "run.pdf", "ends in .html"), (tmp_path / "folder.html", "a folder"), (3, "path")):
        with pytest.raises(ConfigError, match=message):
            ReportTrace(path)
        with pytest.raises(ConfigError, match=message):
            report(small(), path)
    with pytest.raises(ConfigError, match="got Pipeline"):
        report(small().pipeline)
    with pytest.raises(ConfigError, match="error must be"):
        report(small(), error="it broke")
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="Cannot make the folder"):
        small([ReportTrace(tmp_path / "file" / "run.html"), Raiser("on_begin", AssertionError())]).fit()


def test_a_notebook_shows_it_in_a_sandboxed_frame(tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr("fepipe.traces._report.in_notebook", lambda: True)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=shown.append))
    small([ReportTrace(tmp_path / "shown.html"), ReportTrace(tmp_path / "quiet.html", show=False)]).fit()
    ((tag, attributes),) = Page(shown.pop()._repr_html_()).tags
    assert not shown and tag == "iframe" and attributes["sandbox"] is None
    assert Page(attributes["srcdoc"]).rows["curves"] == Page(tmp_path / "shown.html").rows["curves"]


@pytest.fixture(scope="module")
def hostile_page(tmp_path_factory):
    """The report of a failed run in which every name and value that a user chooses is markup."""
    import torch

    class Logs(Trace):
        def on_batch_end(self, data):
            data[f"number{HOSTILE}\x01字"], data[f"text{HOSTILE}"] = 1.0, HOSTILE

    def model_fn():
        model = torch.nn.Sequential(torch.nn.Flatten())
        model.add_module(HOSTILE.replace(".", ""), torch.nn.Linear(64, 3))
        return model

    path, data = tmp_path_factory.mktemp("hostile") / "run.html", pictures([5], 8)
    data = NumpyDataset({HOSTILE: data["image"], "y": data["y"], "file": [f"/{HOSTILE}\udcff.png"] * 8})
    model = fe.build(model_fn, "sgd", model_name="<img src=x onerror=ran=1>")
    network = fe.Network(
        [ModelOp(model, HOSTILE, "p"), CrossEntropy(("p", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
    )
    named = {"<script>ran=1</script>\x01$\\x$": data}
    pipeline = fe.Pipeline(named, named, batch_size=4, num_process=0, seed=0)
    traces = [NaNTrace("skip"), ProfileTrace(), DiagnosticsTrace(), type(HOSTILE, (Logs,), {})(inputs="file")]
    estimator = fe.Estimator(pipeline, network, 2, traces=traces, log_steps=1)
    with pytest.warns(FepipeWarning), contextlib.redirect_stdout(io.StringIO()):
        estimator.fit(Markup(HOSTILE))
    return report(estimator, path, error=NonFiniteError(HOSTILE), samples=True)


def test_names_and_values_stay_text(hostile_page):
    page = Page(hostile_page.path)
    for section in ("header", "error", "nan-incidents", "curves", "profile", "samples"):
        assert HOSTILE in page.text[section]
    assert HOSTILE.replace(".", "") in page.text["layers"]
    for tag, attributes in page.tags:
        assert tag not in ("script", "svg", "iframe", "link") and not any(name.startswith("on") for name in attributes)
        assert attributes.get("src", "data:image/").startswith("data:image/") and attributes.get("href", "#")[0] == "#"


@pytest.mark.slow
def test_in_a_browser_every_image_loads_and_nothing_runs(hostile_page, tmp_path):
    path, planted = hostile_page.path, tmp_path / "planted.html"
    planted.write_text(hostile_page.html.replace("<main>", "<main><script>window.ran=1</script>"), encoding="utf-8")
    with browser(tmp_path / "profile") as tab:
        tab.open(path)
        assert not tab.told("Log.entryAdded")
        widths = tab.value("[...document.images].map(image => image.complete && image.naturalWidth)")
        assert len(widths) == hostile_page.html.count("<img ") > 10 and all(widths)
        fetched = [event["request"]["url"] for event in tab.told("Network.requestWillBeSent")]
        assert [url for url in fetched if not url.startswith("data:image/")] == [path.as_uri()]
        assert tab.value("document.querySelector('h1').firstChild.data.trim()") == HOSTILE
        assert tab.value("[...document.links].every(link => document.querySelector(link.hash))")

        # The policy stops a script by itself, and so does the escaping.
        tab.open(planted)
        assert tab.value("window.ran") is None
        tab.ask("Page.setBypassCSP", enabled=True)
        tab.open(planted)
        assert tab.value("window.ran") == 1
        tab.open(path)
        assert tab.value("window.ran") is None and tab.value("document.scripts.length") == 0


def test_a_notebook_shows_a_nan_report_as_it_prints():
    found = fe.debug.NaNReport("dataset", "train", 1, 2, 4, [], "the loss 'ce'", key="<script>")
    assert found._repr_html_().startswith("<pre>Overflow first appears in the dataset")
    assert [tag for tag, _ in Page(found._repr_html_()).tags] == ["pre"]
