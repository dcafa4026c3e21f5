"""CSVDataset and its arguments."""

import csv
import inspect
import io
import itertools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fepipe._core.blame import add_context, did_you_mean, quoted, warn
from fepipe._core.files import PathLike
from fepipe.datasets._base import Indexable
from fepipe.datasets._columns import DEEPEST, Column, is_numeric, pack
from fepipe.datasets._csv._columns import Typing
from fepipe.datasets._csv._layout import find_layout
from fepipe.datasets._csv._rows import Dialect, read_text
from fepipe.datasets._csv._table import CsvTable
from fepipe.datasets._memory import StoredDataset
from fepipe.datasets._paths import existing_path
from fepipe.datasets._strings import Strings
from fepipe.errors import ConfigError, DataError

_UNSUPPORTED = {"chunksize", "iterator", "on_bad_lines", "dialect", "lineterminator", "skip_blank_lines"}
_SET_ASIDE = ("decimal", "thousands", "true_values", "false_values", "skipinitialspace", "engine", "compression")
_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|([][{}])', re.DOTALL)
Filter = Mapping[str, Any] | str | Callable[..., object] | None


class CSVDataset(StoredDataset):
    """One sample for each row of a CSV file, with a key for each column.

    The format is read from the file, each column on its own. Where a file can be read in two ways, the error names the
    place and the argument that settles it.

    | What | Found in the file | To set it yourself |
    |---|---|---|
    | encoding | UTF-8; UTF-16 and UTF-32 with a byte-order mark | `encoding` |
    | compression | gzip, bzip2, xz | |
    | separator | comma, semicolon, tab, bar; spaces between numbers; Excel's `sep=` line | `delimiter` |
    | header | below titles or comments; after `#`; beside R's row names | `header`, `names`, `skiprows` |
    | numbers | decimal point or comma; grouped thousands; `(1.5)` and `1.5-` for -1.5 | `decimal`, `thousands` |
    | types | int64, float64, bool (`true`, `false`) or text | `dtype` |

    - Text stays text: `NA` among words, ids with leading zeros or too many digits, dates, percentages and amounts with
      a currency sign. Spaces around a cell are dropped, unless the column has some inside quotes. In a column of file
      paths, backslashes become slashes.
    - Column names lose `:`, `;` and `|`, and a second `a` becomes `a.1`.
    - Empty cells and the ends of short rows are missing. Among numbers, so are markers such as `NA`, `null` and
      `#DIV/0!`. They become NaN, and a warning counts them. A bool column with gaps becomes 1, 0 and NaN.
    - Empty rows and repeats of the header are left out. So is a last row of totals that add up, with a warning.
    - In a file with neither numbers nor file names, the first full row is taken for the header. Pass `names` if it has
      none, and `skiprows` for a title above a single column of text.
    - A row may have 1,048,576 cells, short rows may lack about 16 million in all, and a cell that goes to `converters`
      may nest brackets 100 deep.

    Args:
        include_if: the rows to keep: a dict such as {"part": "train"}, a pandas query, or a function of columns.
        fill_na: what a missing cell becomes. By default it is NaN among numbers, and "" among text.
        max_field_size: the most characters in a cell.
        max_file_size: the most bytes in the unpacked file. The default is 2 GiB, and a compressed file may unpack to
            100 times its size, or to 16 MiB.
        kwargs: most options of `pandas.read_csv`, such as those above, `usecols`, `nrows`, `na_values` or `converters`.

    Attributes:
        parent_path: the file's folder, for `ReadImage(parent_path=...)`.
    """

    def __init__(
        self,
        file_path: PathLike,
        delimiter: str | None = None,
        include_if: Filter = None,
        fill_na: object = "pandas_default",
        *,
        max_field_size: int = 2**24,
        max_file_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        path = existing_path("CSVDataset", file_path, "file")
        typing = {name: kwargs.pop(name, None) for name in _SET_ASIDE}
        former_limit = csv.field_size_limit(max_field_size)  # It is one setting for the whole process.
        try:
            table = _read(path, kwargs.pop("sep", delimiter), max_file_size, kwargs.pop)
        finally:
            csv.field_size_limit(former_limit)
        types = _declared_types(kwargs.pop("dtype", None), list(table.columns))
        stores = _through_pandas(table, kwargs) if kwargs else {}
        stores |= {x: Typing(table, x, types.get(x), typing).store(fill_na) for x in table.columns if x not in stores}
        super().__init__({key: Column(stores[key]) for key in table.columns})
        self.parent_path = os.path.dirname(path)
        rows = np.arange(len(self))
        if include_if is not None:
            rows = _included_rows(self, include_if)
            self.restrict_to_rows(rows)
        gaps = ((key, rows[np.isnan(x[rows])]) for key, x in stores.items() if is_numeric(x) and x.ndim == 1)
        found = [f"{len(x)} in {key!r} from row {x[0] + 1} (line {table.lines[x[0]]})" for key, x in gaps if len(x)]
        if found and str(fill_na) == "pandas_default":
            warn(f"{path} has missing numbers, which are NaN: {'; '.join(found[:20])}. See fill_na= and include_if=.")


def _read(path: str, delimiter: str | None, max_file_size: int | None, take: Callable[[str, Any], Any]) -> CsvTable:
    text = read_text(path, take("encoding", None), take("encoding_errors", "strict"), max_file_size)
    skips, names, nrows, footer = (take(name, None) for name in ("skiprows", "names", "nrows", "skipfooter"))
    skips = skips if callable(skips) else (set(skips) if np.iterable(skips) else range(skips or 0)).__contains__
    separator = {r"\t": "\t", r"\|": "|", r"\s+": " "}.get(delimiter or "", delimiter or "\0")
    quote = take("quotechar", '"') if take("quoting", None) != csv.QUOTE_NONE else None
    dialect = Dialect(path, separator, quote, take("escapechar", None), take("comment", None), skips)
    header = take("header", "infer")
    names = None if names is None else list(map(str, names))
    layout = find_layout(dialect, text, None if names and header == "infer" else header)
    names = layout.names(names)
    table = CsvTable(layout, text, names, nrows, footer or 0)
    if footer is None and table.ends_in_totals():
        return CsvTable(layout, text, names, len(table.lines) - 1, 0)
    return table


def _declared_types(dtype: Any, keys: list[str]) -> dict[str, np.dtype]:
    if not isinstance(dtype, Mapping):
        dtype = dict.fromkeys(keys, dtype) if dtype else {}
    declared = {}
    for name, kind in dtype.items():
        key = keys[name] if name in range(len(keys)) else name
        if key not in keys:
            raise ConfigError(f"dtype names {name!r}, but the columns are {quoted(keys)}.{did_you_mean(name, keys)}")
        kind = kind.lower() if isinstance(kind, str) else kind
        declared[key] = np.dtype(object if str(kind) in ("str", "string", "category") else kind)
    return declared


def _through_pandas(table: CsvTable, options: dict[str, Any]) -> dict[str, Indexable]:
    """Let pandas apply the options that choose or convert columns, and return the columns that it converted."""
    import pandas as pd

    keys, path = list(table.columns), table.dialect.path
    accepted = set(inspect.signature(pd.read_csv).parameters) - _UNSUPPORTED
    for name in set(options) - accepted:
        raise ConfigError(f"CSVDataset does not take {name!r}.{did_you_mean(name, accepted)}")
    converted = [*(options.get("converters") or ()), *np.ravel(options.get("parse_dates") or ()).tolist()]
    plain = {key: object for place, key in enumerate(keys) if key not in converted and place not in converted}
    _refuse_deep_brackets(path, {key: cells for key, cells in table.columns.items() if key not in plain})
    compared = set(keys if options.get("na_values") is not None else set(keys) - set(plain)) - table.quoted
    columns = (cells.map(str.strip) if key in compared else cells for key, cells in table.columns.items())
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(zip(*columns, strict=True))
    text.seek(0)
    try:
        frame = pd.read_csv(text, header=None, names=keys, dtype=plain, **{"keep_default_na": False, **options})
    except Exception as error:
        add_context(error, f"Raised by pandas for {quoted(options)} on {path}, with the columns {quoted(keys)}.")
        raise
    table.columns = {key: Strings(x.fillna("").tolist() if key in plain else ()) for key, x in frame.items()}
    return {key: pack(x.tolist()) if x.dtype.kind == "O" else x.values for key, x in frame.items() if key not in plain}


def _refuse_deep_brackets(path: str, columns: Mapping[str, Strings]) -> None:
    """Check text before a parser such as `json.loads` gets it."""
    for key, cells in columns.items():
        for row, cell in enumerate(cells, 1):
            if cell.count("[") + cell.count("{") > DEEPEST and _depth(cell) > DEEPEST:
                raise DataError(f"Column {key!r} of {path} nests deeper than the limit of {DEEPEST}, in row {row}.")


def _depth(text: str) -> int:
    steps = (1 if found[1] in "[{" else -1 for found in _BRACKET.finditer(text) if found[1])
    return max(itertools.accumulate(steps, initial=0))


def _included_rows(data: StoredDataset, include_if: Filter) -> np.ndarray:
    if isinstance(include_if, Mapping):
        answers: np.ndarray | list[bool] = np.ones(len(data), bool)
        for key, allowed in include_if.items():
            many = isinstance(allowed, list | tuple | set | frozenset | range | np.ndarray)
            choices = set(allowed) if many else {allowed}
            answers &= np.array([value in choices for value in data[str(key)]])
    elif isinstance(include_if, str):
        answers = _query(data, include_if)
    elif callable(include_if):
        answers = _ask(data, include_if)
    else:
        raise ConfigError(f"include_if must be a dict, a query string or a function, but is {include_if!r}.")
    if not np.any(answers):
        raise DataError(f"include_if keeps none of the {len(data)} rows. The first row is {data[0]!r:.300}.")
    return np.flatnonzero(answers)


def _query(data: StoredDataset, query: str) -> np.ndarray:
    import pandas as pd

    frame = pd.DataFrame({key: data[key] for key in data[0]})
    try:
        answers = np.asarray(frame.eval(query))
    except Exception as error:
        raise ConfigError(
            f"The include_if query {query!r} failed ({error}). The columns are {quoted(frame)}."
        ) from error
    if answers.dtype != bool or answers.shape != (len(data),):
        raise ConfigError(f"include_if must be true or false for each row, as 'y > 0' is, but is {query!r}.")
    return answers


def _ask(data: StoredDataset, function: Callable[..., object]) -> list[bool]:
    parameters = inspect.signature(function).parameters.values()
    columns = {each.name: data[each.name] for each in parameters if each.default is each.empty or each.name in data[0]}
    answers = []
    for row in range(len(data)):
        try:
            answers.append(bool(function(**{key: column[row] for key, column in columns.items()})))
        except Exception as error:
            add_context(error, f"Raised by include_if, on row {row + 1}.")
            raise
    return answers
