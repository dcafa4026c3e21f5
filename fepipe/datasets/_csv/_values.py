"""Decide what a column of text cells holds, without ever turning text or an id into something else."""

import math
import os
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

# In lower case. They mean "no value" only among numbers; in a column of text, NA may be North America.
MISSING = frozenset({"", "na", "n/a", "nan", "-nan", "<na>", "null", "none", "\\n", "?", "-"}) | {
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
}

_SPACERS = " '\u2019"
_NEGATIVE = re.compile(r"\(([\d.,' ]+)\)|([\d.,' ]+)-")
_FILE_ENDING = re.compile(r"[^\n]*\.(?=\d*[A-Za-z])[A-Za-z0-9]{1,5}")


@dataclass(frozen=True)
class Notation:
    """A way to write numbers: the decimal mark, and the marks that may group thousands."""

    decimal: str
    groups: str

    def fits(self, cells: Iterable[str], zeros: bool = False) -> bool:
        """Tell whether all cells are numbers. Leading zeros mark an id, unless `zeros` allows them."""
        return all(map(_pattern(self.decimal, self.groups, zeros).fullmatch, cells))

    def plain(self, cells: list[str]) -> list[str]:
        """Rewrite numbers as Python reads them."""
        text = "\0".join(cells)
        for mark in self.groups:
            text = text.replace(mark, "")
        return text.replace(self.decimal, ".").split("\0") if cells else []


POINT, COMMA = Notation(".", "," + _SPACERS), Notation(",", "." + _SPACERS)


@cache
def _pattern(decimal: str, groups: str, zeros: bool) -> re.Pattern[str]:
    mark = re.escape(decimal)
    whole = r"\d+" if zeros else r"0|[1-9]\d*"
    if groups:
        whole += rf"|[1-9]\d{{0,2}}([{re.escape(groups)}])\d{{3}}(?:\1\d{{3}})*"
    number = rf"(?:(?:{whole})(?:{mark}\d*)?|{mark}\d+)(?:e[-+]?\d{{1,3}})?"
    return re.compile(rf"[-+]?(?:{number}|inf|infinity)", re.ASCII | re.IGNORECASE)


def respelled(cell: str) -> str:
    """Undo the ways of typing a number that leave no doubt: wide digits, typographic marks, accountants' negatives."""
    if not cell.isascii() and all(char.isdecimal() or not char.isnumeric() for char in cell):
        cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    cell = cell.strip()
    if cell.endswith((")", "-")) and (negative := _NEGATIVE.fullmatch(cell)):
        return "-" + (negative[1] or negative[2])
    return cell


def looks_numeric(cell: str) -> bool:
    return any(notation.fits([respelled(cell)], zeros=True) for notation in (POINT, COMMA))


def known_values(cells: Iterable[str]) -> list[str]:
    """List the distinct cells that are not missing, in their order."""
    return [cell for cell in dict.fromkeys(cells) if cell.strip().lower() not in MISSING]


def notations_of(known: list[str], choices: Collection[Notation], declared: bool) -> list[Notation]:
    """List the notations in which the cells are numbers: none for text, and two only if they give different values."""
    if not known:
        return list(choices)[:1] if declared else []
    if not declared and all(map(_is_list, known)):
        return []
    if not any(notation.fits([respelled(known[0])], zeros=declared) for notation in choices):
        return []
    cells = list(map(respelled, known))
    if not any("." in cell or "," in cell for cell in cells):
        choices = list(choices)[:1]
    return [notation for notation in choices if notation.fits(cells, zeros=declared)]


def _is_list(cell: str) -> bool:
    """Tell whether a cell such as 100,200,300 could as well be a list or an address."""
    return re.fullmatch(r"\d{3}([., ])\d{3}(?:\1\d{3})+", cell) is not None


def parse_numbers(cells: list[str], known: list[str], notation: Notation) -> np.ndarray | None:
    """Return int64 or float64 values with NaN for the missing, or None if neither holds them exactly."""
    plain = notation.plain(list(map(respelled, known)))
    values: list[Any]
    if all(cell.lstrip("+-").isdecimal() for cell in plain):
        if any(len(cell) > 20 for cell in plain):
            return None
        values = list(map(int, plain))
        largest = max(map(abs, values), default=0)
    else:
        values, largest = list(map(float, plain)), None
        if any(math.isinf(value) and "inf" not in cell.lower() for cell, value in zip(plain, values, strict=True)):
            return None
    by_cell = dict(zip(known, values, strict=True))
    whole = largest is not None and all(map(by_cell.__contains__, cells))
    if largest is not None and largest >= (2**63 if whole else 2**53):
        return None
    return np.array([by_cell.get(cell, math.nan) for cell in cells], np.int64 if whole else np.float64)


def parse_truths(cells: list[str], true_values: Collection[str], false_values: Collection[str]) -> np.ndarray | None:
    meaning = {}
    for cell in dict.fromkeys(cells):
        meaning[cell] = cell in true_values or cell.lower() == "true"
        if not meaning[cell] and cell not in false_values and cell.lower() != "false":
            return None
    return np.array([meaning[cell] for cell in cells])


def stray_text(cells: list[str]) -> int | None:
    """Return the first row that is text in a column where three in four cells are numbers."""
    sample = [cell for cell in cells[:: len(cells) // 1000 + 1] if cell.lower() not in MISSING]
    if 4 * sum(map(looks_numeric, sample)) < 3 * len(sample):
        return None
    return first_text(cells)


def first_text(cells: list[str]) -> int | None:
    rows = (row for row, cell in enumerate(cells) if cell.lower() not in MISSING and not looks_numeric(cell))
    return next(rows, None)


def with_forward_slashes(cells: list[str], folder: str) -> list[str]:
    """Rewrite a column of Windows paths so that they open on every system. Any other text stays as it is."""
    first = next((cell for cell in cells if "\\" in cell), None)
    if first is None:
        return cells
    is_path = all(_FILE_ENDING.fullmatch(cell) and not set(cell) & set('{}*?"<>') for cell in cells if cell)
    if is_path or (first.strip("\\.") and os.path.exists(os.path.join(folder, first.replace("\\", "/")))):
        return [cell.replace("\\", "/") for cell in cells]
    return cells
