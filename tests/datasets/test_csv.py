import csv
import gzip
import io
import math
import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fepipe.datasets import CSVDataset
from fepipe.errors import ConfigError, DataError, FepipeWarning, MissingKeyError

CLEAN = "image,label,weight,count\ncats/größe 1.png,NA,0.25,3\ndogs/b.png,EU,1250.5,12000\ndogs/c.png,null,-3.75,7\n"
ROWS = [
    {"image": "cats/größe 1.png", "label": "NA", "weight": 0.25, "count": 3},
    {"image": "dogs/b.png", "label": "EU", "weight": 1250.5, "count": 12000},
    {"image": "dogs/c.png", "label": "null", "weight": -3.75, "count": 7},
]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return CSVDataset(path, **options)

    return read


def european(text):
    return re.sub(r"(?<=\d)\.(?=\d)", ",", text.replace(",", ";"))


VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal comma": european(CLEAN),
    "decimal comma and groups": european(CLEAN).replace("1250", "1.250").replace("12000", "12.000"),
    "quoted decimal comma": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "groups": CLEAN.replace("1250.5", '"1,250.5"').replace("12000", '"12,000"'),
    "spaced groups": CLEAN.replace("1250", "1\u202f250").replace("12000", "12 000"),
    "bracketed negative": CLEAN.replace("-3.75", "(3.75)"),
    "trailing minus": CLEAN.replace("-3.75", "3.75-"),
    "typographic number": CLEAN.replace("-3.75", "−３.75"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "DOS end mark": CLEAN + "\x1a",
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 big-endian, unmarked": CLEAN.encode("utf-16-be"),
    "UTF-16 little-endian, unmarked": CLEAN.encode("utf-16-le"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "empty rows": "\n\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "padding": CLEAN.replace(",", "  , ").replace("\n", " \n"),
    "tab padding": CLEAN.replace(",", ",\t"),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "quoted and padded": re.sub(r"[^,\n]+", r' "\g<0>" ', CLEAN),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separators below the header": CLEAN.replace("\n", ",\n").replace("count,", "count"),
    "title": "Animal photos\n" + CLEAN,
    "title padded by a spreadsheet": "Animal photos,,,\nExported,2024,,\n,,,\n" + CLEAN,
    "title as wide as the table": "Cats, dogs, birds, and more\n\n" + CLEAN,
    "title wider than the table": "Cats, dogs, birds, fish, and more\n" + CLEAN,
    "title with commas over semicolons": "Photos, March, 2024\n" + european(CLEAN),
    "comment": "# made by a, b, c, d\n" + CLEAN,
    "Excel's hint": "sep=;\n" + european(CLEAN),
    "Windows paths": CLEAN.replace("/", "\\"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_files_result(read, name):
    dataset = read(VARIANTS[name])
    assert dataset[:] == ROWS
    assert (dataset["weight"].dtype, dataset["count"].dtype) == (np.float64, np.int64)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "title", ["", "Photos\n", "Photos{0}\n{0}\n", "Photos of March\nSecond draft\n\n", "Cats{0} dogs\n\n"]
)
@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_table_of_text_alone_is_found_under_a_title(read, delimiter, title, count):
    rows = [{"image": f"{number}.png", "label": "cat"} for number in range(count)]
    lines = [delimiter.join(cells) for cells in [("image", "label"), *(row.values() for row in rows)]]
    assert read(title.format(delimiter) + "\n".join(lines))[:] == rows


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("price\n1,5\n2,25\n", {"price": [1.5, 2.25]}),
        ("Prices\n\nprice\n1\n2\n", {"price": [1, 2]}),
        ("text\nhello, world\nplain\nmore\n", {"text": ["hello, world", "plain", "more"]}),
        ("file name\nmy cat.png\nmy dog.png\n", {"file name": ["my cat.png", "my dog.png"]}),
        ("x  y\n1  2.5\n10 3.5\n", {"x": [1, 10], "y": [2.5, 3.5]}),
        ("id,tags\n1,a;b\n2,c;d\n", {"id": [1, 2], "tags": ["a;b", "c;d"]}),
        ('"a,x";"b,y"\n"p,q";"r,s"\n', {"a,x": ["p,q"], "b,y": ["r,s"]}),
        (",a\n0,5\n1,6\n", {"Unnamed 0": [0, 1], "a": [5, 6]}),
        ("a,,c\n1,2,3\n4,5,6\n", {"a": [1, 4], "Unnamed 1": [2, 5], "c": [3, 6]}),
        ("name,age\nann,\nbob,\ncat,x\n", {"name": ["ann", "bob", "cat"], "age": ["", "", "x"]}),
        ("a:b,c|d\n1,2\n", {"ab": [1], "cd": [2]}),
        ("# x,y\n1,2\n3,4\n", {"x": [1, 3], "y": [2, 4]}),
        ('t\tn\n"Hi" she said\t1\n5" pipe\t2\n', {"t": ['"Hi" she said', '5" pipe'], "n": [1, 2]}),
        ('t,n\n" kept ",1\n', {"t": [" kept "], "n": [1]}),
        ("id,n\n007,1\n120,2\n", {"id": ["007", "120"], "n": [1, 2]}),
        ("id,n\n99999999999999999999,9007199254740993\n", {"id": ["9" * 20], "n": [9007199254740993]}),
        ("ip,n\n192.168.100.200,1\n", {"ip": ["192.168.100.200"], "n": [1]}),
        ("ok,n\nTRUE,1.234\nfalse,2.345\n", {"ok": [True, False], "n": [1.234, 2.345]}),
        ("tex,n\n\\alpha + x.y,1\nplain,2\n", {"tex": ["\\alpha + x.y", "plain"], "n": [1, 2]}),
        ("t,n\n10²,1\n", {"t": ["10²"], "n": [1]}),
    ],
)
def test_small_tables(read, content, columns):
    dataset = read(content)
    assert {key: list(dataset[key]) for key in dataset[0]} == columns


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.lists(st.text('ab ,;|\t"\n\r\\é猫'), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_standard_library_writes_is_read_back(tmp_path_factory, texts, delimiter, quoting):
    rows = [{"n": str(number), "text": f"<{text}>"} for number, text in enumerate(texts)]
    written = io.StringIO(newline="")
    writer = csv.DictWriter(written, ["n", "text"], delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(written.getvalue().encode())
    assert CSVDataset(path, dtype=str)[:] == rows


def test_numbers_equal_those_that_pandas_wrote(read):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"a": generator.normal(size=900) * 10.0 ** generator.integers(-20, 20, 900), "b": range(900)})
    for options in ({}, {"sep": ";", "decimal": ","}):
        dataset = read(frame.to_csv(index=False, **options))
        np.testing.assert_array_equal(dataset["a"], frame["a"], strict=True)
        np.testing.assert_array_equal(dataset["b"], frame["b"], strict=True)


def test_other_encodings_are_read_as_windows_1252_with_a_warning(read):
    content = ("a,b\n" + "x,1\n" * 9000 + "€ größe,2\n").encode("cp1252")
    with pytest.warns(FepipeWarning, match="Windows-1252"):
        assert read(content)[-1]["a"] == "€ größe"
    assert read("a,b\n猫,1\n".encode("shift_jis"), encoding="shift_jis")[0]["a"] == "猫"


def test_a_missing_key_lists_the_real_ones_with_invisible_characters_shown(read):
    dataset = read("\ufeffimage,my\u00a0label\r\na.png,1\r\n")
    with pytest.raises(MissingKeyError, match=r"'image', 'my\\xa0label'"):
        dataset["my label"]


def test_an_empty_number_is_reported_by_row_and_column(read):
    content = "name,age\nann,31\n\nbob,\n,NA\ndan,#DIV/0!\n"
    with pytest.warns(FepipeWarning, match=r"column 'age': row 2 \(line 4\), row 3 \(line 5\), row 4"):
        dataset = read(content)
    np.testing.assert_array_equal(dataset["age"], [31, math.nan, math.nan, math.nan])
    assert dataset["name"] == ["ann", "bob", "", "dan"]
    np.testing.assert_array_equal(read(content, fill_na=-1)["age"], np.array([31, -1, -1, -1]), strict=True)
    assert read(content, fill_na=None)[2] == {"name": None, "age": None}
    assert len(read(content, include_if="age > 0")) == 1


def test_column_types_can_be_declared(read):
    dataset = read("id;n;w\n12;007;0,5\n", dtype={"id": str, "n": "uint8", "w": np.float32})
    assert [(type(value), value) for value in dataset[0].values()] == [(str, "12"), (np.uint8, 7), (np.float32, 0.5)]


@pytest.mark.parametrize(
    ("content", "options", "rows"),
    [
        ("1,2\n3,4\n", {"names": ["a", "b"]}, [{"a": 1, "b": 2}, {"a": 3, "b": 4}]),
        ("1,2\n", {"header": None}, [{"0": 1, "1": 2}]),
        ("5,9\n3,4\n", {"header": 0}, [{"5": 3, "9": 4}]),
        ("x,y\na,b\n1,2\n3,4\n", {"skiprows": 1, "nrows": 1}, [{"a": 1, "b": 2}]),
        ("a,b,c\n1,2,3\nthe end\n", {"skipfooter": 1, "usecols": ["c"]}, [{"c": 3}]),
        ('a,b\n# note\n1,"#2" # why\n', {"comment": "#"}, [{"a": 1, "b": "#2"}]),
        ('a,b\n"x\\"y",p\\,q\n', {"escapechar": "\\"}, [{"a": 'x"y', "b": "p,q"}]),
        ("a,b;c\n1,2;3\n", {"delimiter": ";"}, [{"a,b": 1.2, "c": 3}]),
        ("a::b\n1::2\n", {"sep": "::"}, [{"a": 1, "b": 2}]),
        ('a b\n"p q"  2 \n', {"sep": r"\s+"}, [{"a": "p q", "b": 2}]),
        ("a;b\n1.234;x\n", {"decimal": ","}, [{"a": 1234, "b": "x"}]),
        ("a,b\n-999,007\n4,NA\n", {"na_values": [-999], "fill_na": 0}, [{"a": 0, "b": "007"}, {"a": 4, "b": "NA"}]),
        ("a,b\nyes,1 2\n", {"true_values": ["yes"], "converters": {"b": str.split}}, [{"a": True, "b": ["1", "2"]}]),
        (",d\n0,2024-01-05\n", {"index_col": 0, "parse_dates": ["d"]}, [{"d": np.datetime64("2024-01-05")}]),
    ],
)
def test_options_of_pandas(read, content, options, rows):
    assert read(content, **options)[:] == rows


@pytest.mark.parametrize(
    "include_if", [{"label": ["EU", "null"]}, "count > 3", lambda label, weight: label != "NA" and weight != 0]
)
def test_include_if_numbers_the_kept_rows_from_zero(read, tmp_path, include_if):
    dataset = read(CLEAN, include_if=include_if)
    assert dataset[:] == ROWS[1:]
    assert dataset.split([0]).parent_path == str(tmp_path)


@pytest.mark.parametrize(
    ("content", "message", "length"),
    [
        ("a,b,c\n1,2,x\n3,4\n", "fewer than 3 cells, first on line 3", 2),
        ("a,b\n1,2\na,b\n3,4\n", "repeats its header", 2),
        ("\ufeffa,b\n1,2\n\ufeffa,b\n3,4\n", "repeats its header", 2),
        ("a,a\n1,2\n", "becomes 'a.1'", 1),
        ("a,b\n1,x\n2,x\n3,x\nabout 4,x\n", r"row 4 \(line 5\) holds 'about 4'", 4),
        ("a,b\nx,1\ny,2\nTotal,3\n", "skipfooter=1", 3),
        ("land,2019,2020\nx,1,2\n", "It is read as the header", 1),
        ('a,b\n"1,2",0.5\n', "commas between digits", 1),
        ("Some cats, dogs\n\nname,kind\ntom,cat\n", "may be a title", 2),
        ("p,q\na,b,c\nd,e,f\n", "taken for a title", 1),
    ],
)
def test_a_doubtful_reading_warns(read, content, message, length):
    with pytest.warns(FepipeWarning, match=message):
        assert len(read(content)) == length


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b;c\n1,2;3\n", {}, "two ways.*delimiter="),
        ("a;b\n1,234;x\n", {}, r"'a'.*row 1.*1234 or as 1\.234.*decimal="),
        ("a.png\nb.png\n", {}, "header or the first sample"),
        ("a.png,0\nb.png,1\n", {}, "header or the first sample"),
        ("a,b\n1,2\n3,4,5\n6,7\n", {}, "Line 3 .* 3 cell"),
        ("a,b\n1,2,3\n4,5,6\n", {}, "Line 2 .* 3 cell"),
        ("a,b,c\n1,2,3\n4,5,6\nthe end\n", {}, "Line 4 .*skipfooter="),
        ('a,b\n1,2\n3,"open\n4,5\n', {}, "Line 3 .*never closed"),
        ("", {}, "no rows"),
        ("a,b\n", {}, "no rows below"),
        (b"PK\x03\x04....", {}, "Excel"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0", {}, "not text"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-20], {}, "cannot be read"),
        (b"a,b\n\xff,1\n", {"encoding": "utf-8"}, "not valid utf-8"),
        ("a,b\n1,2\n300,3\n", {"dtype": {"a": "uint8"}}, "uint8, but row 2 .*'300'"),
        ("a,b\n1,2\nx,3\n", {"dtype": {"a": float}}, "row 2 .*'x'"),
        ("a,b\n1,2\n,3\n", {"dtype": {"a": int}}, "row 2 .*fill_na="),
        ("a,b\n1,2\n", {"include_if": {"a": "1"}}, "keeps none"),
        ("a,b\n1,abcdef\n", {"max_field_size": 5}, "Line 2 .*max_field_size="),
    ],
)
def test_a_refusal_names_the_cause(read, content, options, message):
    with pytest.raises(DataError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"usecol": ["a"]}, "Did you mean 'usecols'"),
        ({"dtype": {"lable": str}}, "Did you mean 'label'"),
        ({"include_if": "cuont > 1"}, "The columns are"),
        ({"include_if": "count + 1"}, "true or false"),
        ({"encoding": "nonsense"}, "encoding must"),
        ({"names": ["a"]}, "names has 1"),
        ({"chunksize": 3}, "does not take 'chunksize'"),
    ],
)
def test_wrong_arguments(read, options, message):
    with pytest.raises(ConfigError, match=message):
        read(CLEAN, **options)


def test_a_long_document_fits_in_a_cell(read):
    text = "A line, of text.\n" * 60_000
    assert read(f'text,n\n"{text}",1\n')[0]["text"] == text


def test_an_endless_field_is_refused_before_it_is_in_memory(tmp_path):
    path = tmp_path / "huge.csv.gz"
    path.write_bytes(gzip.compress(b"a,b\n1,") + gzip.compress(b"x" * 2**24, compresslevel=1) * 64)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="Line 2 .*limit"):
            CSVDataset(path)
        assert tracemalloc.get_traced_memory()[1] < 2**28
    finally:
        tracemalloc.stop()


def test_rows_are_not_python_objects(read):
    content = "image,y\n" + "".join(f"images/{row:06}.png,{row % 7}\n" for row in range(20_000))
    read("a,b\n1,2\n")
    tracemalloc.start()
    try:
        dataset = read(content)
        blocks = len(tracemalloc.take_snapshot().traces)
    finally:
        tracemalloc.stop()
    assert blocks < len(dataset) / 4


def test_the_last_row_of_a_long_file_still_decides_a_columns_type(read):
    dataset = read("a;b;c;d\n" + "1;1;1.000;7\n" * 9000 + "1;0,5;1.000,5;007\n")
    assert dataset[0] == {"a": 1, "b": 1.0, "c": 1000.0, "d": "7"}
    assert dataset[-1] == {"a": 1, "b": 0.5, "c": 1000.5, "d": "007"}


@pytest.mark.parametrize("place", range(4, 16))
def test_a_stray_nul_is_not_taken_for_utf_16(tmp_path, place):
    content = b"a,b\n1,xy\n2,yz\n3,z\n"
    (tmp_path / "a.csv").write_bytes(content[:place] + b"\0" + content[place:])
    with pytest.raises(DataError, match="NUL byte"):
        CSVDataset(tmp_path / "a.csv")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("word", ["cat", "Домашняя кошка", "上海的猫咪们", "बिल्लियाँ"])
def test_utf_16_needs_no_mark_in_any_script(tmp_path, encoding, word):
    (tmp_path / "a.csv").write_bytes(f"{word},y\n{word},1\n".encode(encoding))
    assert CSVDataset(tmp_path / "a.csv")[0] == {word: word, "y": 1}


def test_an_empty_cell_among_truths_is_reported(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1,True\n2,\n3,False\n")
    with pytest.warns(FepipeWarning, match="column 'b': row 2"):
        np.testing.assert_array_equal(CSVDataset(tmp_path / "a.csv")["b"], [1, np.nan, 0])
    filled = CSVDataset(tmp_path / "a.csv", fill_na=False)["b"]
    assert (filled.dtype, filled.tolist()) == (bool, [True, False, False])


@pytest.mark.parametrize(("text", "kind"), [('{"a": 1, "b": 2}\n' * 2, "JSON"), ("<!DOCTYPE html>\n<p>", "a web page")])
def test_other_kinds_of_text_are_named(tmp_path, text, kind):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match=f"not a CSV file but {kind}"):
        CSVDataset(tmp_path / "a.csv")
