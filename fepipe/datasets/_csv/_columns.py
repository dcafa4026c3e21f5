"""Turn one column into booleans, numbers or text: the first that fits all of its cells. No other column has a say."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from fepipe.datasets._base import Indexable
from fepipe.datasets._columns import Texts, pack
from fepipe.datasets._csv._numbers import Notation, is_missing, is_number
from fepipe.datasets._csv._table import CsvTable
from fepipe.errors import DataError

_PATH = re.compile(r'[^\n{}*?"<>]*\.(?=\d*[A-Za-z])[A-Za-z0-9]{1,5}|')
_LONG_LIST = re.compile(r"\d{3}([.,]\d{3}){2,}|")
_PAIR = re.compile(r"\d*(,0|,[1-9]\d*)?")


class Typing:
    def __init__(self, table: CsvTable, key: str, dtype: np.dtype | None, options: dict[str, Any]) -> None:
        self.table, self.key, self.dtype, self.options = table, key, dtype, options
        self.cells = table.columns[key].map(str.strip)
        self.as_text = f"dtype={{{key!r}: str}}"

    def store(self, fill_na: Any) -> Indexable:
        fills = str(fill_na) != "pandas_default"
        is_text = self.dtype is not None and self.dtype.kind in "OU"
        found = None if is_text else self._truths() or self._numbers()
        if not found:
            return pack([cell or fill_na for cell in self._text()]) if fills else Texts(self._text())
        values, missing = found
        if missing.any() and fills and not isinstance(fill_na, int | float | np.number):
            return pack([fill_na if gap else value for value, gap in zip(values.tolist(), missing, strict=True)])
        values = np.where(missing, fill_na if fills else np.nan, values) if missing.any() else values
        with np.errstate(all="ignore"):
            cast = values if self.dtype is None else values.astype(self.dtype)
        changed = np.isinf(cast) != np.isinf(values) if cast.dtype.kind == "f" else cast != values
        if changed.any():
            raise self._refusal(
                changed.argmax(), f"does not fit in {self.dtype}. Pass another dtype=, or fill_na= for empty cells"
            )
        return cast

    def _text(self) -> Iterable[str]:
        written, cells = self.table.columns[self.key], self.cells
        strips = self.options["skipinitialspace"]
        row = next((row for row, cell in enumerate(written) if cell != cell.strip() != ""), None)
        merges = row is not None and cells.count_distinct() < (distinct := written.count_distinct())
        if strips is None and merges and self.key not in self.table.quoted and distinct <= max(100, len(cells) // 2):
            ways = "Pass skipinitialspace=True to drop them, or False to keep them"
            raise self._refusal(row, f"has spaces around it, and without them some cells would be equal. {ways}")
        cells = written if strips is False or (not strips and (merges or self.key in self.table.quoted)) else cells
        are_paths = self.dtype is None and any("\\" in cell for cell in cells) and all(map(_PATH.fullmatch, cells))
        return (cell.replace("\\", "/") for cell in cells) if are_paths else cells

    def _truths(self) -> tuple[np.ndarray, ...] | None:
        usual = {"false": 0, "true": 1, "": 2, "na": 2, "nan": 2}
        own = {x: code for code, name in enumerate(["false_values", "true_values"]) for x in self.options[name] or ()}
        codes = (own.get(cell, usual.get(cell.lower(), 3)) for cell in self.cells)
        found = np.fromiter(itertools.takewhile(lambda code: code < 3, codes), np.int8)
        return (found == 1, found == 2) if len(found) == len(self.cells) and found.min() < 2 else None

    def _numbers(self) -> tuple[np.ndarray, ...] | None:
        cells, thousands = self.cells, self.options["thousands"]
        declared = self.dtype is not None
        marks = self.options["decimal"] or {".": ",", "": ".,"}.get(thousands or "", ".")
        row = next((row for row, cell in enumerate(cells) if "." in cell or "," in cell), -1)
        point = Notation(marks[0], thousands, declared).parse(cells)
        comma = Notation(marks[1], thousands, declared).parse(cells) if row >= 0 and len(marks) > 1 else None
        if not (found := point or comma):
            self._refuse_stray_text(Notation(marks[0], thousands))
            return None
        if not declared and not thousands and all(is_missing(cell) or _LONG_LIST.fullmatch(cell) for cell in cells):
            return None
        if point and comma and (self.table.dialect.delimiter in ";\t" or "," in cells.at(row)):
            raise self._refusal(row, f"can be {point[0][row]} or {comma[0][row]}. Pass decimal='.' or decimal=','")
        if comma and not declared and self.table.dialect.delimiter == "," and all(map(_PAIR.fullmatch, cells)):
            raise self._refusal(row, f"can be a number or a list. Pass decimal=',' or {self.as_text}")
        values, missing, spellings = found
        kept = (values * 1.0 if missing.any() else values)[~missing]
        if not declared and len(np.unique(kept)) < len(np.unique(spellings)):
            problem = "starts a column in which cells that differ, as 1.1 and 1.10 do, would be equal as numbers"
            raise self._refusal(0, f"{problem}. Pass {self.as_text}, or float to allow that")
        return values, missing

    def _refuse_stray_text(self, notation: Notation) -> None:
        """Refuse a few words among numbers. Whole numbers among many other cells are ids."""
        sample = [x for x in itertools.islice(self.cells, 0, None, len(self.cells) // 1000 + 1) if not is_missing(x)]
        share = sum(map(is_number, sample)) / max(1, len(sample))
        if self.dtype is None and share <= 0.5:
            return
        for fits in (is_number, notation.fits):
            words = {x: row for row, x in enumerate(self.cells) if not (x.isdecimal() or is_missing(x) or fits(x))}
            few = len(words) == 1 or (share >= 0.75 and (len(words) < 10 or "." in str(sample) or share == 1))
            if words and (few or self.dtype is not None):
                ways = f"Pass na_values= if it means missing, {self.as_text} for text, or skiprows= to drop the row"
                raise self._refusal(min(words.values()), f"does not fit among numbers. {ways}")

    def _refusal(self, row: Any, problem: str) -> DataError:
        place = f"column {self.key!r} of {self.table.dialect.path}, row {row + 1} (line {self.table.lines[row]})"
        return DataError(f"In {place}, {self.table.columns[self.key].at(int(row))[:40]!r} {problem}.")
