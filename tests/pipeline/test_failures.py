import io

import numpy as np
import pytest
from PIL import Image
from pipeline_kit import Logged, column, epoch, images, numbers

import fepipe as fe
from fepipe.datasets import DirDataset, NumpyDataset
from fepipe.errors import ConfigError, DataError, FepipeWarning, MissingKeyError, OutputError, ShapeError
from fepipe.ops import numpyop as ops
from fepipe.ops import tensorop


def failing_on(*bad):
    def check(number):
        if number in bad:
            raise ZeroDivisionError("mine")

    return ops.LambdaOp(check, "id")


@pytest.fixture(params=[0, None, pytest.param(2, marks=pytest.mark.slow)])
def reading(request, tmp_path):
    """Make Pipelines over 20 JPEGs, of which number 4 is cut in half and number 5 is empty."""
    content = io.BytesIO()
    Image.fromarray(images(1, (32, 32, 3))["x"][0]).save(content, "JPEG")
    for number in range(20):
        (tmp_path / f"{number:02}.jpg").write_bytes(content.getvalue()[: {4: content.tell() // 2, 5: 0}.get(number)])
    made = []

    def make(**options):
        read = ops.ReadImage("x", "x")
        made.append(fe.Pipeline(DirDataset(tmp_path), batch_size=2, ops=read, num_process=request.param, **options))
        return made[-1]

    yield make
    for pipeline in made:
        pipeline.close()


def test_damaged_files_are_found_by_a_scan_and_stop_a_run(reading):
    pipeline = reading()
    report = pipeline.scan(verbose=False)
    assert [(failure.sample.path[-6:], failure.op) for failure in report.failures] == [
        ("04.jpg", "ReadImage"),
        ("05.jpg", "ReadImage"),
    ]
    assert not report.ok and report.datasets[0].samples == 20
    with pytest.raises(DataError, match=r"(?s)04\.jpg.*ReadImage \(pipeline op 1.*sample 4 of the train data"):
        epoch(pipeline, shuffle=False)


def test_a_whole_batch_of_damaged_files_is_skipped_counted_and_listed(reading):
    pipeline = reading(on_error="skip")
    for _ in range(2):
        with pytest.warns(FepipeWarning, match=r"(?s)Skipped 2 samples.*04\.jpg.*05\.jpg"):
            assert [len(batch["x"]) for batch in epoch(pipeline, shuffle=False)] == [2] * 9
    assert [failure.sample.index for failure in pipeline.skipped] == [4, 5]


def test_too_many_failures_stop_the_run():
    with pytest.raises(DataError, match=r"3 in one epoch, and the limit is 2.*max_errors"):
        epoch(fe.Pipeline(numbers(), batch_size=4, ops=failing_on(1, 2, 3), on_error="skip", max_errors=2))
    with pytest.raises(DataError, match=r"(?s)gives no batch: its samples fail.*mine"):
        epoch(fe.Pipeline(numbers(3), batch_size=4, ops=failing_on(0, 1, 2), on_error="skip"))


def test_a_users_exception_keeps_its_type_and_gains_the_op_and_the_sample():
    with pytest.raises(ZeroDivisionError) as caught:
        epoch(fe.Pipeline(numbers(), batch_size=4, ops=ops.Sometimes(failing_on(7), 1)))
    notes = "\n".join(caught.value.__notes__)
    assert str(caught.value) == "mine"
    assert "LambdaOp (pipeline op 1.1, declared at " + __file__ in notes and "sample 7 of the train data" in notes


def test_a_failing_dataset_is_named():
    class Broken(Logged):
        def __getitem__(self, index):
            return {"id": 1 // (index - 3)}

    with pytest.raises(ZeroDivisionError) as caught:
        epoch(fe.Pipeline(Broken(), batch_size=4))
    assert "Broken loaded" in caught.value.__notes__[0] and "sample 3 " in caught.value.__notes__[1]


def test_a_built_in_op_that_fails_on_a_whole_batch_names_the_one_sample():
    data = NumpyDataset({"y": np.array([0, 1, 9, 1])})
    with pytest.raises(DataError, match=r"(?s)label 9.*Onehot.*sample 2 "):
        epoch(fe.Pipeline(data, batch_size=4, ops=ops.Onehot("y", "y", 2)))


@pytest.mark.parametrize("wrap", [NumpyDataset, lambda _: [{"x": "a.jpg", "m": "a.png", "id": 0}]])
def test_a_failure_names_every_file_and_keeps_one_usable_path(wrap):
    data = wrap({"x": ["a.jpg"], "m": ["a.png"], "id": [0]})
    (failure,) = fe.Pipeline(data, batch_size=1, ops=failing_on(0)).scan(verbose=False).failures
    assert (failure.sample.path, failure.sample.other_paths) == ("a.jpg", ("a.png",))
    assert "files a.jpg, a.png" in str(failure)


@pytest.mark.parametrize(
    ("chain", "error", "message"),
    [
        (ops.Minmax("idd", "x"), MissingKeyError, r"Minmax .*test_failures.py:\d+.* 'idd'.*'id'. Did you mean 'id'"),
        ([ops.Minmax("id", "x", mode="eval"), ops.Minmax("x", "x")], MissingKeyError, "only with mode='eval'"),
        ([ops.Batch(), ops.Minmax("x", "x")], MissingKeyError, "reads 'x'"),
        (ops.Sometimes(ops.LambdaOp(abs, "id", "new")), MissingKeyError, "Sometimes.*'new'"),
        (ops.LambdaOp(lambda id: None, "id", "x"), OutputError, "returned None for its output 'x'"),
        (ops.LambdaOp(lambda id: (1, 2, 3), "id", ("a", "b")), OutputError, "2 outputs .* returned 3"),
        (ops.LambdaOp(np.ones, "id", "x"), ShapeError, r"'x' .* \(0,\) in sample 0 .* \(1,\) in sample 1 .*pad_value"),
        (ops.Batch(collate_fn=list), OutputError, "must return a dict"),
        (ops.RemoveIf(lambda: True), DataError, "filter out every sample"),
        (ops.RemoveIf(lambda: True, replacement=False), DataError, "filter out every sample"),
        ([ops.Batch(), ops.RemoveIf(lambda: True)], DataError, "filter out every sample"),
        ([ops.Batch(drop_last=True), ops.RemoveIf(lambda: True, False)], DataError, "filter out every sample"),
        (ops.Batch(50, drop_last=True), DataError, "drop_last=True, and fewer than 50"),
    ],
)
def test_a_faulty_definition_is_an_error_even_when_samples_may_be_skipped(chain, error, message):
    with pytest.raises(error, match=message):
        epoch(fe.Pipeline(numbers(), batch_size=4, ops=chain, on_error="skip"), shuffle=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ops": tensorop.LambdaOp(abs, "id", "id")}, "is a TensorOp.*Move it to the Network"),
        ({"ops": [ops.Minmax]}, "the class Minmax. Call it"),
        ({"ops": abs}, "Wrap a function in LambdaOp"),
        ({"ops": ops.Minmax("id", "id", ds_id="a")}, "no dataset has that name"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"batch_size": [2, 3]}, "batch_size must be a whole number"),
        ({"num_process": -1}, "num_process must be"),
        ({"on_error": "skipp"}, "Did you mean 'skip'"),
        ({"eval_data": Logged}, "the class Logged. Call it"),
        ({"eval_data": "folder/"}, "eval_data must be a dataset"),
        ({"eval_data": {"x": np.zeros(3)}}, "use NumpyDataset"),
        ({"eval_data": (np.zeros(3), np.zeros(3))}, "tuple of arrays.*NumpyDataset"),
        ({"eval_data": {"a:b": numbers()}}, "A dataset's name"),
    ],
)
def test_wrong_arguments_fail_at_construction(arguments, message):
    with pytest.raises(ConfigError, match=message):
        fe.Pipeline(numbers(), **arguments)


def test_a_wrong_request_names_what_there_is():
    pipeline = fe.Pipeline({"first": numbers()}, batch_size=2)
    for call, message in [
        (lambda: pipeline("trian"), "Did you mean 'train'"),
        (lambda: pipeline.get_results("eval"), "no eval data. Modes with data: 'train'"),
        (lambda: pipeline("train", ds_id="frist"), "Did you mean 'first'"),
        (lambda: pipeline.transform({}, "train", ds_id="frist"), "Did you mean 'first'"),
        (lambda: pipeline.transform(np.zeros(3), "train"), "Expected a dict"),
        (lambda: pipeline("train", shuffle="no"), "shuffle must be"),
        (lambda: pipeline.inspect(12), "index must be a whole number from 0 to 11"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()
    with pytest.raises(MissingKeyError, match="Did you mean 'id'"):
        epoch(pipeline, output_keys="idd")
    with pytest.raises(DataError, match="train_data is empty"):
        fe.Pipeline([])


def test_a_scan_reports_odd_values_odd_forms_and_classes(capsys):
    samples = [{"x": np.ones((2, 2), "float32"), "y": number % 3} for number in range(10)]
    samples[3]["x"][0, 0], samples[5]["x"], samples[6]["x"] = np.nan, np.ones((2, 3), "float32"), np.ones((2, 2))
    report = fe.Pipeline(samples, numbers(), batch_size=4).scan()
    train, evaluation = report.datasets
    assert [ref.index for ref in train.keys["x"].non_finite] == [3]
    assert train.keys["y"].classes == {0: 4, 1: 3, 2: 3} and evaluation.samples == 12
    printed = capsys.readouterr().out
    for line in ("(2, 3) float32: sample 5 ", "(2, 2) float64: sample 6 ", "0: 4, 1: 3, 2: 3", "Found 2 problems."):
        assert line in printed
    assert fe.Pipeline(images(), batch_size=4).scan(verbose=False).ok


def test_batches_before_a_failure_are_delivered():
    batches = []
    with pytest.raises(ZeroDivisionError):
        batches.extend(fe.Pipeline(numbers(), batch_size=3, ops=failing_on(7))("train", shuffle=False))
    assert column(batches) == list(range(6))


@pytest.mark.parametrize(
    ("text", "is_file"),
    [
        *(
            (text, False)
            for text in ("see www.a.com", "www.a.de", "a.com", "me@a.de", "Good film.Loved", "/r/a is fun")
        ),
        *((text, True) for text in ("my photo.JPG", "a@2x.png", "scans/1.xyz", "/data/1", "a b/c.nii.gz")),
    ],
)
def test_only_the_name_of_a_file_is_reported_as_one(text, is_file):
    for data in (NumpyDataset({"x": [text], "id": [0]}), [{"x": text, "id": 0}]):
        (failure,) = fe.Pipeline(data, batch_size=1, ops=failing_on(0)).scan(verbose=False).failures
        assert failure.sample.path == (text if is_file else None)


def test_a_scan_looks_inside_dicts():
    data = [{"target": {"boxes": np.full(4, value)}} for value in (1.0, np.nan, 2.0)]
    (found,) = fe.Pipeline(data, batch_size=2).scan(verbose=False).datasets
    assert [sample.index for sample in found.keys["target.boxes"].non_finite] == [1]


def test_a_sample_with_no_objects_is_odd_only_without_padding():
    data = [{"boxes": [[1, 2, 3, 4]] * count} for count in (0, 0, 1, 2)]
    assert fe.Pipeline(data, batch_size=2, ops=ops.Batch(pad_value=0)).scan(verbose=False).ok
    assert not fe.Pipeline(data, batch_size=2).scan(verbose=False).ok


def test_free_text_is_not_counted_as_classes():
    rows = [{"prompt": "word " * (1 + 100 * (n % 2)), "kind": "ab"[n % 2]} for n in range(6)]
    text = str(fe.Pipeline(rows, batch_size=2).scan())
    assert "2 classes in 'kind'" in text
    assert "in 'prompt'" not in text
