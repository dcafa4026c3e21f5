"""Names that come from files reach the terminal as text."""

import warnings

import numpy as np
import pytest

import fepipe as fe
from fepipe.datasets import NumpyDataset
from fepipe.errors import DataError
from fepipe.ops.numpyop import LambdaOp, ReadImage

NAME = "\x1b[31mred\rfepipe-Finish\u202e\x9b.png"
SPELLED = r"\x1b[31mred\rfepipe-Finish\u202e\x9b.png"


def pipeline_of(op, name=NAME, **options):
    return fe.Pipeline(NumpyDataset({"x": [name]}), batch_size=1, ops=[op], num_process=0, **options)


def assert_spelled_out(text):
    assert SPELLED in text
    assert all(line.isprintable() for line in text.split("\n"))


def test_an_error_and_a_scan_spell_a_file_name_out():
    pipeline = pipeline_of(ReadImage("x", "x"))
    with pytest.raises(DataError) as caught:
        pipeline.get_results()
    assert_spelled_out(str(caught.value))
    report = pipeline.scan(verbose=False)
    assert_spelled_out(str(report))
    assert report.failures[0].sample.path == NAME


def test_a_note_on_a_users_error_and_a_warning_spell_it_out():
    def fail(path):
        if path == NAME:
            raise ValueError(path)
        return 0

    with pytest.raises(ValueError, match="red") as caught:
        pipeline_of(LambdaOp(fail, "x", "x")).get_results()
    assert caught.value.args == (NAME,)
    assert_spelled_out("\n".join(caught.value.__notes__))
    data = NumpyDataset({"x": [NAME, "good.png"]})
    with warnings.catch_warnings(record=True, action="always") as warned:
        list(fe.Pipeline(data, batch_size=1, ops=[LambdaOp(fail, "x", "x")], on_error="skip")("train"))
    assert_spelled_out(str(warned[0].message))


def test_a_table_spells_a_column_name_out_and_leaves_other_scripts_alone():
    persian = "گربه\u200cها"
    pipeline = fe.Pipeline(NumpyDataset({NAME: np.zeros(2)}), NumpyDataset({persian: np.zeros(2)}), batch_size=1)
    assert_spelled_out(str(pipeline.scan("train", verbose=False)))
    assert_spelled_out(str(pipeline.inspect(verbose=False)))
    assert r"two\nlines" in str(pipeline.inspect({"two\nlines": 0}, verbose=False))
    assert persian in str(pipeline.scan("eval", verbose=False))
