"""CSVDataset: its arguments, its filter, and the options that it hands to pandas."""

import codecs
import csv
import inspect
import io
import itertools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import add_context, did_you_mean, quoted, warn
from fepipe._core.files import PathLike
from fepipe.datasets._columns import Column, pack
from fepipe.datasets._csv._columns import KEEP_NAN, Typing, column_key, declared_types
from fepipe.datasets._csv._layout import Table, find_layout, read_table
from fepipe.datasets._csv._records import MAX_FIELD_SIZE, WHITESPACE, WINDOWS_1252, Dialect, marked_encoding
from fepipe.datasets._memory import StoredDataset
from fepipe.datasets._paths import existing_file
from fepipe.datasets._strings import Strings
from fepipe.errors import ConfigError, DataError

# Options of pandas.read_csv that only tune its parser, or ask for what is always done here.
_NEEDLESS = ("engine", "low_memory", "memory_map", "float_precision", "skipinitialspace", "compression", "doublequote")
_UNSUPPORTED = ("chunksize", "iterator", "on_bad_lines", "dialect", "lineterminator", "skip_blank_lines")

_DELIMITER_SPELLINGS: dict[str | None, str] = {r"\t": "\t", r"\|": "|", " ": WHITESPACE}

Filter = Mapping[str, Any] | str | Callable[..., Any] | None


class CSVDataset(StoredDataset):
    """One sample for each row of a CSV file. Separator, decimal mark, encoding and header are detected.

    Args:
        delimiter: the separator, if it should not be detected.
        include_if: which rows to keep: a dict from column to allowed value(s), a pandas query, or a function whose
            parameters are named after columns.
        fill_na: what an empty cell becomes. By default it is NaN among numbers, with a warning, and "" among text.
        max_field_size: the most characters that one cell may have.
        kwargs: options of `pandas.read_csv`, such as `dtype`, `decimal`, `encoding`, `header`, `names` or `usecols`.

    Attributes:
        parent_path: the file's folder, for `ReadImage(parent_path=...)`.
    """

    def __init__(
        self,
        file_path: PathLike,
        delimiter: str | None = None,
        include_if: Filter = None,
        fill_na: Any = KEEP_NAN,
        *,
        max_field_size: int = MAX_FIELD_SIZE,
        **kwargs: Any,
    ) -> None:
        path = existing_file("CSVDataset", file_path)
        if not (include_if is None or isinstance(include_if, Mapping | str) or callable(include_if)):
            raise ConfigError(f"include_if must be a dict, a query string or a function, but is {include_if!r}.")
        options = {name: value for name, value in kwargs.items() if name not in _NEEDLESS}
        table, delimiter = _read(path, options.pop("sep", delimiter), max_field_size, options)
        places = _column_places(path, table)
        typing = Typing(
            path,
            table,
            delimiter,
            declared_types(options.pop("dtype", None), list(places)),
            fill_na,
            _character("decimal", options.pop("decimal", None)),
            _character("thousands", options.pop("thousands", None)),
            options.pop("true_values", None) or (),
            options.pop("false_values", None) or (),
        )
        finished: dict[str, Any] = {}
        if options:
            places, finished = _through_pandas(path, table, places, options)
        finished |= typing.stores({key: place for key, place in places.items() if key not in finished})
        super().__init__({key: Column(finished[key]) for key in places})
        self.parent_path = os.path.dirname(path)
        kept = np.arange(len(self))
        if include_if is not None:
            kept = np.flatnonzero(self._included(include_if))
            if not kept.size:
                raise DataError(
                    f"include_if keeps none of the {len(self)} rows of {path}. The first row is {self[0]!r:.300}."
                )
            self._keep(kept)
        for doubt in table.doubts:
            warn(doubt)
        typing.report_gaps(kept)

    def _included(self, include_if: Any) -> Any:
        if isinstance(include_if, Mapping):
            return np.all([self._among(key, allowed) for key, allowed in include_if.items()] or [[True] * len(self)], 0)
        if isinstance(include_if, str):
            import pandas as pd

            frame = pd.DataFrame({key: column.values() for key, column in self._columns.items()})
            try:
                answers = np.asarray(frame.eval(include_if))
            except Exception as error:
                raise ConfigError(
                    f"The include_if query {include_if!r} failed ({error}). The columns are {quoted(self._columns)}."
                ) from error
            if answers.dtype != bool or answers.shape != (len(self),):
                raise ConfigError(
                    f"include_if must be true or false for each row, as 'y > 0' is, but is {include_if!r}."
                )
            return answers
        parameters = inspect.signature(include_if).parameters.values()
        keys = [each.name for each in parameters if each.default is each.empty or each.name in self._columns]
        columns = {key: self._column(key) for key in keys}
        included = np.empty(len(self), bool)
        for row in range(len(self)):
            try:
                included[row] = bool(include_if(**{key: column[row] for key, column in columns.items()}))
            except Exception as error:
                add_context(error, f"Raised by include_if of CSVDataset, on row {row + 1}.")
                raise
        return included

    def _among(self, key: str, allowed: Any) -> list[bool]:
        many = isinstance(allowed, list | tuple | set | frozenset | range | np.ndarray)
        choices = set(allowed) if many else {allowed}
        return [value in choices for value in self._column(column_key(key)).values()]


def _character(name: str, value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and len(value) == 1):
        raise ConfigError(f"{name} must be one character, but is {value!r}.")
    return value


def _skipped_lines(skiprows: Any) -> Callable[[int], bool] | None:
    if skiprows is None or callable(skiprows):
        return skiprows
    many = isinstance(skiprows, list | tuple | set | range | np.ndarray)
    return (set(skiprows) if many else range(checks.whole_number("skiprows", skiprows, 0))).__contains__


def _read(path: str, delimiter: Any, max_field_size: int, options: dict[str, Any]) -> tuple[Table, str | None]:
    """Read the file's cells, taking out of `options` those that say where the cells are."""
    if delimiter is not None and not (isinstance(delimiter, str) and delimiter.strip("\r\n")):
        raise ConfigError(f"delimiter must be text such as ';', or None to detect it, but is {delimiter!r}.")
    if unsupported := set(options) & set(_UNSUPPORTED):
        raise ConfigError(f"CSVDataset does not take {quoted(unsupported)}. Use NumpyDataset(pandas.read_csv(...)).")
    marked, given = marked_encoding(path), options.pop("encoding", None)
    try:
        encoding = codecs.lookup(given or marked or "utf-8").name
    except (LookupError, TypeError):
        raise ConfigError(f"encoding must be a name such as 'cp1252', but is {given!r}.") from None
    quotechar = _character("quotechar", options.pop("quotechar", '"'))
    dialect = Dialect(
        path,
        encoding,
        options.pop("encoding_errors", None),
        _DELIMITER_SPELLINGS.get(delimiter, delimiter),
        None if options.pop("quoting", None) == csv.QUOTE_NONE else quotechar,
        _character("escapechar", options.pop("escapechar", None)),
        _character("comment", options.pop("comment", None)),
        _skipped_lines(options.pop("skiprows", None)),
        checks.whole_number("max_field_size", max_field_size),
    )
    names = options.pop("names", None)
    if isinstance(names, str):
        raise ConfigError(f"names must be a list with a name for each column, but is {names!r}.")
    names = None if names is None else list(map(str, names))
    header = options.pop("header", "infer")
    if header == "infer":
        header = None if names else header
    elif header is not None:
        header = checks.whole_number("header", header, 0)
    nrows = options.pop("nrows", None)
    nrows = None if nrows is None else checks.whole_number("nrows", nrows)
    skipfooter = checks.whole_number("skipfooter", options.pop("skipfooter", 0), 0)

    def read(dialect: Dialect) -> tuple[Table, str | None]:
        layout = find_layout(dialect, header)
        return read_table(layout, header, names, nrows, skipfooter), layout.dialect.delimiter

    try:
        return read(dialect)
    except UnicodeError as error:
        if given or marked:
            raise DataError(f"{path} is not valid {encoding} text ({error}). Pass the right encoding=.") from error
    table, delimiter = read(replace(dialect, encoding=WINDOWS_1252))
    table.doubts.append(
        f"{path} is neither UTF-8 nor UTF-16, so it is read as Windows-1252. "
        "Pass encoding='cp1252' to confirm that, or name the right one."
    )
    return table, delimiter


def _column_places(path: str, table: Table) -> dict[str, int]:
    """Name the columns. One with neither a name nor a value comes from a trailing separator, and is left out."""
    places: dict[str, int] = {}
    taken = set(map(column_key, table.names))
    for place, name in enumerate(table.names):
        key = column_key(name.removeprefix("# ") if place == 0 else name)
        if not key and not any(table.columns[place]):
            continue
        key = key or f"Unnamed {place}"
        if key in places:
            spare = next(f"{key}.{count}" for count in itertools.count(1) if f"{key}.{count}" not in taken)
            table.doubts.append(f"{path} has several columns named {key!r}. Column {place + 1} becomes {spare!r}.")
            taken.add(key := spare)
        places[key] = place
    return places


def _through_pandas(
    path: str, table: Table, places: dict[str, int], options: dict[str, Any]
) -> tuple[dict[str, int], dict[str, Any]]:
    """Let pandas apply its other options to the cleaned cells. Return the columns left, and those that it converted."""
    import pandas as pd

    accepted = inspect.signature(pd.read_csv).parameters
    for name in options:
        if name not in accepted:
            raise ConfigError(f"Neither CSVDataset nor pandas.read_csv takes {name}=.{did_you_mean(name, accepted)}")
    text = io.StringIO(newline="")
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(
        zip(*(table.columns[place] for place in places.values()), strict=True)
    )
    text.seek(0)
    keys = list(places)
    converted = [*(options.get("converters") or ()), *(np.ravel(options.get("parse_dates") or ()).tolist())]
    special = {keys[name] if type(name) is int and name < len(keys) else name for name in converted}
    dtypes = {key: object for key in keys if key not in special}
    try:
        frame = pd.read_csv(text, header=None, names=keys, dtype=dtypes, **{"keep_default_na": False, **options})
    except Exception as error:
        add_context(error, f"Raised by pandas for {quoted(options)} on {path}, whose columns are {quoted(keys)}.")
        raise
    if not len(frame.columns):
        raise ConfigError(f"{quoted(options)} leaves none of the columns of {path}, which are {quoted(keys)}.")
    finished = {}
    for key, column in frame.items():
        if key in special:
            finished[key] = pack(column.tolist()) if column.dtype.kind == "O" else column.to_numpy()
        else:
            table.columns[places[key]] = Strings(column.fillna("").tolist())
    return {key: places[key] for key in frame}, finished
