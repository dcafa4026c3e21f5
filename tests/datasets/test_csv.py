import bz2
import csv
import gzip
import io
import json
import lzma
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
    "decimal comma and groups": european(CLEAN).replace("1250", "1.250"),
    "quoted decimal comma": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "groups": CLEAN.replace("1250.5", '"1,250.5"'),
    "spaced groups": CLEAN.replace("1250", "1 250").replace("12000", "12\u202f000"),
    "bracketed negative": CLEAN.replace("-3.75", "(3.75)"),
    "trailing minus": CLEAN.replace("-3.75", "3.75-"),
    "typographic number": CLEAN.replace("-3.75", "−３.75"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "DOS end mark": CLEAN + "\x1a",
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "joined files": "\ufeff" + CLEAN.replace("dogs/c", "\ufeffimage,label,weight,count\ndogs/c"),
    "group names above the header": "photo,,size,more\n" + CLEAN,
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
        ("a,b,c\n1,2,x\n3,4\n", {"a": [1, 3], "b": [2, 4], "c": ["x", ""]}),
        ("a,b,c\np,q,r\ns\nt,u,v\n", {"a": ["p", "s", "t"], "b": ["q", "", "u"], "c": ["r", "", "v"]}),
        ("# a note\na,b\n5,1\n6,0\n", {"a": [5, 6], "b": [1, 0]}),
        ("my a,b\r\r\nx,y\r\r\n", {"my a": ["x"], "b": ["y"]}),
        ("a,a,a\n1,2,3\n", {"a": [1], "a.1": [2], "a.2": [3]}),
        ("land,2019,2020\nx,1,2\n", {"land": ["x"], "2019": [1], "2020": [2]}),
        ("#name,label\ntom,cat\nrex,dog\n", {"#name": ["tom", "rex"], "label": ["cat", "dog"]}),
        ("#,name\nI,tom\nII,rex\n", {"#": ["I", "II"], "name": ["tom", "rex"]}),
        ("t,y,\np,u,\nq,v,see\nr,w,\n", {"t": ["p", "q", "r"], "y": ["u", "v", "w"], "Unnamed 2": ["", "see", ""]}),
        ("t,y\np,total\nq,total\n", {"t": ["p", "q"], "y": ["total", "total"]}),
        ("n,t\n3,a\n3.0,b\n-0.0,c\n0,d\n", {"n": [3, 3, 0, 0], "t": ["a", "b", "c", "d"]}),
        ("g,n\n1-,1\n1,2\n(1),3\nA,4\nB,5\nC,6\n", {"g": ["1-", "1", "(1)", "A", "B", "C"], "n": [1, 2, 3, 4, 5, 6]}),
        # As R's write.table, write.csv and write.csv2 save them.
        ('"t" "x"\n"1" "p q" 0.5\n"2" "r" 2\n', {"Unnamed 0": [1, 2], "t": ["p q", "r"], "x": [0.5, 2]}),
        ('"","t","ok"\n"1","p",TRUE\n"2","q",FALSE\n', {"Unnamed 0": [1, 2], "t": ["p", "q"], "ok": [True, False]}),
        ('"";"x"\n"1";0,5\n"2";1e-04\n', {"Unnamed 0": [1, 2], "x": [0.5, 0.0001]}),
        # Raw text between tabs, whose quotes would join two rows into one.
        ('t\tn\n"open\t1\nclosed"\t2\n', {"t": ['"open', 'closed"'], "n": [1, 2]}),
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


@pytest.mark.parametrize(("encoding", "word"), [("cp1252", "€ größe"), ("cp1250", "Łódź"), ("cp932", "猫")])
def test_a_code_page_is_asked_for(read, encoding, word):
    content = ("a,b\n" + "x,1\n" * 9000 + f"{word},2\n").encode(encoding)
    with pytest.raises(DataError, match=f"not text in UTF-8. Pass encoding=.*'{encoding}'"):
        read(content)
    assert read(content, encoding=encoding)[-1]["a"] == word


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("word", ["€ 5", "猫", "∑∫≈", "½ × ¾", "\x1b[31mred", "encoding: cp1252 é"])
def test_unicode_is_read_however_odd_its_text(read, encoding, word):
    assert read(("name;y\r\n" + f"{word};1\r\nplain;2\r\n" * 40).encode(encoding))["name"] == [word, "plain"] * 40


@pytest.mark.parametrize("delimiter", " ,\t;")
@pytest.mark.parametrize("fmt", ["%d", "%.18e"])
def test_what_numpy_saves_is_read_back(read, delimiter, fmt):
    values, saved = np.arange(24).reshape(8, 3), io.StringIO()
    np.savetxt(saved, values, fmt, delimiter, header="A note\n" + delimiter.join("abc"))
    np.testing.assert_array_equal(np.transpose([read(saved.getvalue())[key] for key in "abc"]), values)
    np.savetxt(bare := io.StringIO(), values, fmt, delimiter)
    with pytest.raises(DataError, match="names="):
        read(bare.getvalue())
    assert read(bare.getvalue(), names=["a", "b", "c"])["c"].tolist() == values[:, 2].tolist()


@pytest.mark.parametrize("index", [True, False])
def test_a_frame_with_numbered_columns_is_read_back(read, index):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(5, 3)))
    np.testing.assert_array_equal(read(frame.to_csv(index=index))["2"], frame[2])


@pytest.mark.parametrize("other", ["x", "10.2024", "1.2", "0,5", "1.000,5"])
def test_no_other_column_decides_a_decimal_mark(read, other):
    with pytest.raises(DataError, match="column 'kg'.*1250 or 1.25.*decimal="):
        read(f"kg;other\n1,250;{other}\n")
    assert read(f"kg;other\n1,25;{other}\n")[0]["kg"] == 1.25


def test_a_row_of_totals_is_left_out(read):
    content = "id;kg\n1;0,5\n2;2,25\nTotal;2,75\n"
    with pytest.warns(FepipeWarning, match="Line 4 .*adds up"):
        assert read(content)[:] == [{"id": 1, "kg": 0.5}, {"id": 2, "kg": 2.25}]
    assert len(read(content, skipfooter=0, dtype={"id": str})) == 3


def test_a_missing_key_lists_the_real_ones_with_invisible_characters_shown(read):
    dataset = read("\ufeffimage,my\u00a0label\r\na.png,1\r\n")
    with pytest.raises(MissingKeyError, match=r"'image', 'my\\xa0label'"):
        dataset["my label"]


def test_an_empty_number_is_reported_by_row_and_column(read):
    content = "name,age\nann,31\n\nbob,\n,NA\ndan,#DIV/0!\n"
    with pytest.warns(FepipeWarning, match=r"3 in 'age' from row 2 \(line 4\)"):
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
        ("a, b\n1, -999\n2, 5\n", {"na_values": [-999], "fill_na": 0}, [{"a": 1, "b": 0}, {"a": 2, "b": 5}]),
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
    ("content", "message", "options", "column"),
    [
        ("a,b\n1,x\n2,x\nabout 4,x\n", r"row 3 \(line 4\), 'about 4'", {"dtype": {"a": str}}, ["1", "2", "about 4"]),
        ("a,b\n1,x\n2,x\nlost,x\n", "na_values=", {"na_values": ["lost"], "fill_na": 0}, [1, 2, 0]),
        ("a,b\nkg,x\n1,x\n2,x\n", "skiprows=", {"skiprows": [1]}, [1, 2]),
        ("a;b\n1.5;x\n2,5;x\n", "'2,5' does not fit", {"dtype": str}, ["1.5", "2,5"]),
        ("a,b\n12 345,x\n7,x\n3 101,x\n", "'12 345'", {"thousands": " "}, [12345, 7, 3101]),
        ("a,b\n1-,x\n1,x\n(1),x\n", "'1-'.*dtype=", {"dtype": str}, ["1-", "1", "(1)"]),
        ('a,b\n"1,2",0.5\n', "a number or a list", {"dtype": {"a": str}}, ["1,2"]),
        ("a,b\n1.1,x\n1.10,x\n", "would be equal.*dtype=", {"dtype": {"a": float}}, [1.1, 1.1]),
        (
            "a,b\n9007199254740993,x\n9007199254740992,x\n,x\n",
            "would be equal",
            {"fill_na": 0, "nrows": 1},
            [2**53 + 1],
        ),
        ("a\tb\n12.000\t0,5\n7\t1\n", "12.0 or 12000.*decimal=", {"decimal": ","}, [12000, 7]),
        ("a,b\nthe,1\n the,2\n", "skipinitialspace=", {"skipinitialspace": False}, ["the", " the"]),
        ("a,b\ncat,1\ncat ,2\n", "skipinitialspace=", {"skipinitialspace": True}, ["cat", "cat"]),
        ("a,b\nx,1\ny,2\nTotal,4\n", "skipfooter=0", {"skipfooter": 0}, ["x", "y", "Total"]),
        ("a,b\nx,1\ny,2\nSource: us,\n", "skipfooter=1", {"skipfooter": 1}, ["x", "y"]),
        ("a,b\nx,1\n# note\ny,2\n", "comment=", {"comment": "#"}, ["x", "y"]),
        ("Some cats, dogs\n\na,b\ntom,cat\n", "a title .*header=1", {"header": 1}, ["tom"]),
        ("a,\nfoo,pos\nbar,neg\n", "line above .*header=0", {"header": 0}, ["foo", "bar"]),
        ("b,a\n\nann,lost\nbob,3\ncy,4\n", "'lost'", {"dtype": str}, ["lost", "3", "4"]),
        ("a,b\nx,1\ny,2\nz,4\n,7\n", "totals .*skipfooter=1", {"skipfooter": 1}, ["x", "y", "z"]),
        ("p,q\na,b,c\nd,e,f\n", "a title .*header=1", {"header": 1}, ["d"]),
        ("a\nfine, thanks\nno, sorry\n", "line above .*header=0", {"header": 0}, ["fine, thanks", "no, sorry"]),
        ('a,b\n"Hi" she said,1\n', "Line 2 .*quotechar=None", {"quotechar": None}, ['"Hi" she said']),
    ],
)
def test_two_readings_are_refused_until_an_argument_settles_them(read, content, message, options, column):
    with pytest.raises(DataError, match=message):
        read(content)
    assert list(read(content, **options)["a"]) == column


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b;c\n1,2;3\n", {}, "two ways.*delimiter="),
        ("a;b\n1,234;x\n", {}, r"'a'.*row 1.*1234 or 1\.234.*decimal="),
        ("a.png\nb.png\n", {}, "header=0.* or the first sample .*names="),
        ("a.png,0\nb.png,1\n", {}, "header=0.* or the first sample .*names="),
        ("a,b\n1,2\n3,4,5\n6,7\n", {}, "Line 3 .* 3 cell"),
        ("a,b\n1,2,3\n4,5,6\n", {}, "Line 2 .* 3 cell"),
        ("a,b,c\n1,2,3\n4,5,6\n\nthe end\n", {}, "Line 5 .*skipfooter="),
        ('a,b\n1,2\n3,"open\n4,5\n', {}, "Line 3 .*never closed"),
        ("", {}, "no rows"),
        ("a,b\n", {}, "no rows below"),
        (b"PK\x03\x04....", {}, "Excel"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0", {}, "not text"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-20], {}, "cannot be read"),
        (b"a,b\n\xff,1\n", {"encoding": "utf-8"}, "cannot be read with encoding='utf-8'"),
        ("a,b\n1,2\n", {"encoding": "nonsense"}, "unknown encoding"),
        ("a,b\n1,2\n", {"max_file_size": 5}, "limit of 5 bytes.*max_file_size="),
        pytest.param("," * 2**21 + "a\n", {"delimiter": ","}, "more cells than the limit", id="endless row"),
        pytest.param("a," * 2**16 + "\n" + "x,y\n" * 300, {"header": 0}, "short rows .* limit", id="mostly padding"),
        (f"a,b\n1,{'[' * 101}\n", {"converters": {"b": json.loads}}, "deeper than the limit of 100, in row 1"),
        ("a,b\n1,2\n300,3\n", {"dtype": {"a": "uint8"}}, "row 2 .*'300' does not fit in uint8"),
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
        ({"names": ["a"]}, "names has 1"),
        ({"header": [0, 1]}, "header must"),
        ({"chunksize": 3}, "does not take 'chunksize'"),
    ],
)
def test_wrong_arguments(read, options, message):
    with pytest.raises(ConfigError, match=message):
        read(CLEAN, **options)


def test_a_converters_exception_keeps_its_type(read):
    with pytest.raises(ZeroDivisionError) as raised:
        read(CLEAN, converters={"count": lambda cell: 1 / 0})
    assert "'converters'" in raised.value.__notes__[0]


def test_a_long_document_fits_in_a_cell(read):
    text = "A line, of text.\n" * 60_000
    assert read(f'text,n\n"{text}",1\n')[0]["text"] == text


@pytest.mark.slow
def test_an_endless_field_is_refused_before_it_is_in_memory(tmp_path):
    path = tmp_path / "huge.csv.gz"
    path.write_bytes(gzip.compress(b"a,b\n1,") + gzip.compress(b"x" * 2**24, compresslevel=1) * 64)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="limit .*max_file_size="):
            CSVDataset(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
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
def test_utf_16_with_no_mark_is_asked_for(tmp_path, encoding, word):
    (tmp_path / "a.csv").write_bytes(f"{word},y\n{word},1\n".encode(encoding))
    with pytest.raises(DataError, match="encoding=.*UTF-16 with no byte-order mark"):
        CSVDataset(tmp_path / "a.csv")
    assert CSVDataset(tmp_path / "a.csv", encoding=encoding)[0] == {word: word, "y": 1}


def test_an_empty_cell_among_truths_is_reported(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1,True\n2,\n3,False\n")
    with pytest.warns(FepipeWarning, match="1 in 'b' from row 2"):
        np.testing.assert_array_equal(CSVDataset(tmp_path / "a.csv")["b"], [1, np.nan, 0])
    filled = CSVDataset(tmp_path / "a.csv", fill_na=False)["b"]
    assert (filled.dtype, filled.tolist()) == (bool, [True, False, False])


@pytest.mark.parametrize(("text", "kind"), [('{"a": 1, "b": 2}\n' * 2, "JSON"), ("<!DOCTYPE html>\n<p>", "HTML")])
def test_other_kinds_of_text_are_named(tmp_path, text, kind):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match=f"not a CSV file but {kind}"):
        CSVDataset(tmp_path / "a.csv")
