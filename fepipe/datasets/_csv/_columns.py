"""Turn a table of text into typed columns."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fepipe._core.blame import did_you_mean, quoted, warn
from fepipe.datasets._columns import Texts, pack
from fepipe.datasets._csv import _values as values
from fepipe.datasets._csv._layout import Table
from fepipe.datasets._strings import Strings
from fepipe.errors import ConfigError, DataError

KEEP_NAN = "pandas_default"
_TEXT = np.dtype(object)
_TOTAL = re.compile(r"(grand )?(total|sum|gesamt)", re.IGNORECASE)


def column_key(name: Any) -> str:
    """Drop the characters that have a meaning of their own in keys."""
    return str(name).translate(dict.fromkeys(map(ord, ":;|\ufeff\u200b"))).strip()


def declared_types(dtype: Any, keys: list[str]) -> dict[str, np.dtype]:
    if dtype is None:
        return {}
    declared = {}
    for name, kind in (dtype if isinstance(dtype, Mapping) else dict.fromkeys(keys, dtype)).items():
        key = keys[name] if isinstance(name, int) and 0 <= name < len(keys) else column_key(name)
        if key not in keys:
            raise ConfigError(f"dtype names {name!r}, but the columns are {quoted(keys)}.{did_you_mean(name, keys)}")
        try:
            textual = str(kind) in ("str", "string", "category")
            declared[key] = _TEXT if textual else np.dtype(kind.lower() if isinstance(kind, str) else kind)
        except TypeError:
            declared[key] = np.dtype("V")
        if declared[key].kind not in "biufOU":
            raise ConfigError(f"dtype must be str, bool or a type of number, but is {kind!r} for column {key!r}.")
    return declared


@dataclass
class Typing:
    """How the cells of one file become values."""

    path: str
    table: Table
    delimiter: str | None
    declared: dict[str, np.dtype]
    fill_na: Any
    decimal: str | None
    thousands: str | None
    true_values: Collection[str]
    false_values: Collection[str]
    # For each column of numbers with cells that were left NaN, their rows.
    gaps: dict[str, np.ndarray] = field(default_factory=dict)

    def stores(self, places: Mapping[str, int]) -> dict[str, Any]:
        """Convert the columns at these places of the table."""
        possible = {key: self._possible_notations(key, self.table.columns[place]) for key, place in places.items()}
        proven = {found[0] for found, marked in possible.values() if marked and len(found) == 1}
        stores = {
            key: self._store(key, self.table.columns[place], possible[key][0], proven) for key, place in places.items()
        }
        self._warn_of_totals(list(stores.values()))
        return stores

    def _warn_of_totals(self, stores: list[Any]) -> None:
        last = len(self.table.lines) - 1
        named = any(isinstance(store, Texts) and _TOTAL.match(store[last]) for store in stores)
        numbers = (store for store in stores if isinstance(store, np.ndarray))
        if named and any(store[last] and np.isclose(np.nansum(store[:last]), store[last]) for store in numbers):
            warn(f"In {self.path}, {self.where(last)} adds up the others. If it is no sample, pass skipfooter=1.")

    def where(self, row: int) -> str:
        return f"row {row + 1} (line {self.table.lines[row]})"

    @property
    def _fills(self) -> bool:
        return not (isinstance(self.fill_na, str) and self.fill_na == KEEP_NAN)

    def _choices(self) -> list[values.Notation]:
        if self.decimal is None and self.thousands is None:
            return [values.POINT, values.COMMA]
        decimal = self.decimal or ("," if self.thousands == "." else ".")
        usual = {".": values.POINT.groups, ",": values.COMMA.groups}.get(decimal, "")
        return [values.Notation(decimal, self.thousands or usual)]

    def _possible_notations(self, key: str, cells: Strings) -> tuple[list[values.Notation], bool]:
        """Return the notations that fit a column, and whether it has any mark that tells them apart."""
        if key in self.declared and self.declared[key].kind in "OU":
            return [], False
        return values.notations_of(cells, self._choices(), key in self.declared)

    def _settle(self, key: str, cells: Strings, proven: set[values.Notation]) -> values.Notation:
        """Choose for a column like 1.234 or 1,234, from what the rest of the file shows."""
        if len(proven) == 1:
            return next(iter(proven))
        row, cell = next((row, values.respelled(cell)) for row, cell in enumerate(cells) if "." in cell or "," in cell)
        if "." in cell and self.delimiter != ";":
            return values.POINT
        point, comma = (notation.plain([cell])[0] for notation in (values.POINT, values.COMMA))
        raise DataError(
            f"In column {key!r} of {self.path}, {self.where(row)}, {cell!r} can be read as {point} or as "
            f"{comma}, and nothing in the file says which. Pass decimal='.' or decimal=','."
        )

    def _store(self, key: str, cells: Strings, notations: list[values.Notation], proven: set[values.Notation]) -> Any:
        dtype = self.declared.get(key)
        if dtype is not None and dtype.kind in "OU":
            return self._text(cells)
        truths = values.parse_truths(cells, self.true_values, self.false_values)
        if truths is not None:
            return self._filled(key, cells, *truths, dtype)
        numbers = None
        if notations == [values.COMMA] and values.POINT in proven and self.delimiter == "," and dtype is None:
            warn(
                f"Column {key!r} of {self.path} has commas between digits while others have decimal points, so it is "
                f"read as text. Pass dtype={{{key!r}: str}} to confirm that, or dtype={{{key!r}: float}}."
            )
        elif notations:
            notation = notations[0] if len(notations) == 1 else self._settle(key, cells, proven)
            numbers = values.parse_numbers(cells, notation)
        if numbers is not None:
            return self._filled(key, cells, *numbers, dtype)
        if dtype is not None:
            raise self._misfit(key, cells, values.first_text(cells) or 0, dtype)
        if (row := values.stray_text(cells)) is not None:
            warn(
                f"Column {key!r} of {self.path} is read as text, because {self.where(row)} holds "
                f"{cells.at(row)[:40]!r} among numbers. "
                f"Pass na_values=[...] if that means no value, or dtype={{{key!r}: str}} if it is text."
            )
        return self._text(values.with_forward_slashes(cells, os.path.dirname(self.path)))

    def _text(self, cells: Iterable[str]) -> Any:
        return pack([cell or self.fill_na for cell in cells]) if self._fills else Texts(cells)

    def _filled(
        self, key: str, cells: Strings, numbers: np.ndarray, missing: np.ndarray, dtype: np.dtype | None
    ) -> Any:
        if missing.any():
            if not self._fills:
                self.gaps[key] = missing
            fill = self.fill_na if self._fills else np.nan
            if not isinstance(fill, int | float | np.number):
                return pack([fill if gap else value for value, gap in zip(numbers.tolist(), missing, strict=True)])
            numbers = np.where(missing, fill, numbers)
        if dtype is None:
            return numbers
        with np.errstate(all="ignore"):
            cast = numbers.astype(dtype)
        changed = np.isinf(cast) != np.isinf(numbers) if dtype.kind == "f" else cast != numbers
        if changed.any():
            raise self._misfit(key, cells, int(changed.argmax()), dtype)
        return cast

    def _misfit(self, key: str, cells: Strings, row: int, dtype: np.dtype) -> DataError:
        cell = cells.at(row)[:40]
        remedy = "Correct it, or declare another dtype=." if values.known_values([cell]) else "Pass fill_na=."
        return DataError(
            f"Column {key!r} of {self.path} is declared as {dtype}, but {self.where(row)} holds {cell!r}. {remedy}"
        )

    def report_gaps(self, kept: np.ndarray) -> None:
        """Warn of the empty cells among numbers in the rows that became samples."""
        rows = {key: kept[missing[kept]] for key, missing in self.gaps.items()}
        findings = [
            f"column {key!r}: {', '.join(map(self.where, found[:5].tolist()))}"
            + (f" and {len(found) - 5} more" if len(found) > 5 else "")
            for key, found in rows.items()
            if len(found)
        ]
        if findings:
            more = f"; and {len(findings) - 20} more columns" if len(findings) > 20 else ""
            warn(
                f"{self.path} has empty cells among numbers, which are read as NaN: {'; '.join(findings[:20])}{more}. "
                "Pass fill_na= to fill them, or include_if= to leave those rows out."
            )
