"""Decide what a column of text cells holds, without ever turning text or an id into something else."""

import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np

from fepipe.datasets._strings import Strings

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


def notations_of(cells: Strings, choices: list[Notation], declared: bool) -> tuple[list[Notation], bool]:
    """List the notations in which the cells are numbers, and tell whether any cell has a point or a comma.

    There is none for text, and there are two only if they give different values.
    """
    marked, convincing = False, declared
    for block in cells.blocks():
        known = list(map(respelled, known_values(block)))
        choices = [notation for notation in choices if notation.fits(known, zeros=declared)]
        if not choices:
            return [], False
        marked = marked or any("." in cell or "," in cell for cell in known)
        convincing = convincing or not all(map(_is_list, known))
    return (choices if marked else choices[:1], marked) if convincing else ([], False)


def _is_list(cell: str) -> bool:
    """Tell whether a cell such as 100,200,300 could as well be a list or an address."""
    return re.fullmatch(r"\d{3}([., ])\d{3}(?:\1\d{3})+", cell) is not None


def parse_numbers(cells: Strings, notation: Notation) -> tuple[np.ndarray, np.ndarray] | None:
    """Return int64 or float64 values, and which are missing and stand as 0. Return None if neither type holds them."""
    blocks, gaps = [], []
    for block in cells.blocks():
        known = known_values(block)
        plain = notation.plain(list(map(respelled, known)))
        whole = all(cell.lstrip("+-").isdecimal() for cell in plain)
        try:
            by_cell = dict(zip(known, map(int if whole else float, plain), strict=True))
            blocks.append(np.array([by_cell.get(cell, 0) for cell in block], np.int64 if whole else np.float64))
        except (OverflowError, ValueError):
            return None
        if any("inf" not in block[row].lower() for row in np.flatnonzero(np.isinf(blocks[-1]))):
            return None
        gaps.append(~np.fromiter(map(by_cell.__contains__, block), bool))
    numbers, missing = np.concatenate(blocks), np.concatenate(gaps)
    # NaN needs floats, which would round a long id.
    if numbers.dtype.kind == "i" and missing.any() and np.abs(numbers).max() > 2**53:
        return None
    return numbers, missing


def parse_truths(
    cells: Strings, true_values: Collection[str], false_values: Collection[str]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return bool values, and which are missing and stand as False. Return None if the cells are anything else."""
    truths, missing = [], []
    for cell in cells:
        truths.append(cell in true_values or cell.lower() == "true")
        missing.append(not truths[-1] and cell not in false_values and cell.lower() != "false")
        if missing[-1] and cell:
            return None
    return None if all(missing) else (np.array(truths), np.array(missing))


def stray_text(cells: Strings) -> int | None:
    """Return the first row that is text in a column where three in four cells are numbers."""
    sample = [cell for cell in itertools.islice(cells, 0, None, len(cells) // 1000 + 1) if cell.lower() not in MISSING]
    return first_text(cells) if 4 * sum(map(looks_numeric, sample)) >= 3 * len(sample) else None


def first_text(cells: Strings) -> int | None:
    filled = ((row, cell) for row, cell in enumerate(cells) if not cell.isdecimal() and cell.lower() not in MISSING)
    rows = (row for row, cell in filled if not looks_numeric(cell))
    return next(rows, None)


def with_forward_slashes(cells: Strings, folder: str) -> Iterable[str]:
    """Rewrite a column of Windows paths so that they open on every system. Any other text stays as it is."""
    first = next((cell for cell in cells if "\\" in cell), None)
    if first is None:
        return cells
    is_path = all(_FILE_ENDING.fullmatch(cell) and not set(cell) & set('{}*?"<>') for cell in cells if cell)
    if is_path or (first.strip("\\.") and os.path.exists(os.path.join(folder, first.replace("\\", "/")))):
        return (cell.replace("\\", "/") for cell in cells)
    return cells
