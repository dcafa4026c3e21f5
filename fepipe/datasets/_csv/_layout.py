"""Find a file's delimiter and header from its first rows, and read the table below."""

import itertools
import re
from array import array
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fepipe.datasets._csv._records import WHITESPACE, Dialect, Record, UnclosedQuoteError
from fepipe.datasets._csv._values import MISSING, looks_numeric
from fepipe.datasets._listing import is_media
from fepipe.datasets._strings import Strings
from fepipe.errors import ConfigError, DataError

_DELIMITERS = (",", ";", "\t", "|")
_SAMPLE_ROWS, _SAMPLE_SIZE, _MOST_TITLE_ROWS = 200, 2**20, 50
_ROWS_A_CHUNK = 256
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[\r\n]*', re.IGNORECASE)

Header = int | str | None


def _filled_width(cells: list[str]) -> int:
    return next(place for place in range(len(cells), 0, -1) if cells[place - 1])


def _is_value(cell: str) -> bool:
    """Tell whether a cell is a number or the name of a media file, which a column's name seldom is."""
    return looks_numeric(cell) or is_media(cell)


class Layout:
    """One reading of the first rows of a file: its width, and which row starts the table."""

    def __init__(self, dialect: Dialect, header: Header) -> None:
        self.dialect = dialect
        self.rows: list[Record] = []
        self.unclosed = False
        size = 0
        try:
            for number, cells in itertools.islice(dialect.records(), _SAMPLE_ROWS):
                self.rows.append((number, cells))
                size += sum(map(len, cells))
                if size > _SAMPLE_SIZE and len(self.rows) > 10:
                    break
        except UnclosedQuoteError:
            self.unclosed = True
        self.has_header = header is not None
        self.start = header if isinstance(header, int) else self._count_titles() if self.has_header else 0
        self.first = self.rows[self.start][1] if self.start < len(self.rows) else []
        self.body = [cells for _, cells in self.rows[self.start + 1 :]]
        self.value_columns = self._value_columns(self.start)

    def _value_columns(self, above: int) -> list[int]:
        """List the columns that are mostly numbers or file names below a row."""
        columns = itertools.zip_longest(*(cells for _, cells in self.rows[above + 1 : above + 21]), fillvalue="")
        known = ([cell for cell in column if cell.lower() not in MISSING] for column in columns)
        return [place for place, cells in enumerate(known) if 2 * sum(map(_is_value, cells)) > len(cells)]

    def _over_values(self, row: int) -> list[str]:
        """Return the filled cells of a row that stand above such columns."""
        cells = self.rows[row][1]
        return [cells[place] for place in self._value_columns(row) if place < len(cells) and cells[place]]

    def names_values(self, row: int) -> bool:
        return any(not _is_value(cell) and cell.lower() not in MISSING for cell in self._over_values(row))

    def is_data(self, row: int) -> bool:
        return any(map(_is_value, self._over_values(row))) and not self.names_values(row)

    def _count_titles(self) -> int:
        if len(self.rows) < 2:
            return 0
        lower = [cells for _, cells in self.rows[len(self.rows) // 2 :]]
        length = Counter(map(len, reversed(lower))).most_common(1)[0][0]
        width = max(_filled_width(cells) for cells in lower if len(cells) == length)
        wide_rows: list[int] = []
        for row, (number, cells) in enumerate(self.rows[: min(_MOST_TITLE_ROWS, len(self.rows) - 1)]):
            if self.is_data(row) and wide_rows:
                break
            if _filled_width(cells) == 1 < width:
                continue
            wide_rows.append(row)
            # A header may leave the first cell empty, above row labels.
            fits = width <= _filled_width(cells) <= length + 1 and all(cells[1:width])
            following = self.rows[row + 1][0]
            spaced_out = row + 2 < len(self.rows) and self.rows[row + 2][0] > following + 1
            set_apart = (following > number + 1 and not spaced_out) or cells[0].startswith("#")
            if not fits or (set_apart and self._header_follows(row, length)):
                continue
            if _filled_width(cells) <= length or not self._header_follows(row, length):
                return row
        if self.is_data(row) and wide_rows:
            return wide_rows[-1]
        return wide_rows[0] if wide_rows else len(self.rows) - 1

    def _header_follows(self, row: int, length: int) -> bool:
        later = (place for place in range(row + 1, len(self.rows) - 1) if len(self.rows[place][1]) >= length)
        place = next(later, None)
        if place is None:
            return False
        if self._value_columns(place):
            return self.names_values(place)
        return self.rows[row][1][0].startswith("#") or any(map(looks_numeric, self.rows[row][1]))

    @property
    def misfits(self) -> int:
        width = _filled_width(self.first)
        return sum(len(cells) < width or _filled_width(cells) > len(self.first) for cells in self.body)

    @property
    def is_table(self) -> bool:
        """Tell whether the delimiter really divides this file, rather than just occurring in one column of text."""
        if len(self.first) < 2:
            return False
        if not self.start:
            return True
        if self.is_data(self.start):
            return not all(looks_numeric(str(self.dialect.delimiter).join(cells)) for cells in self.body)
        return bool(self.body) and (4 * self.misfits <= len(self.body) or self.names_values(self.start))

    @property
    def cost(self) -> float:
        """Weigh what this reading leaves unexplained."""
        cells = [cell for row in (self.first, *self.body) for cell in row]
        broken_quotes = any(cell.count('"') % 2 and '"' in (cell[0], cell[-1]) for cell in cells)
        loose_ends = any(cell.endswith((",", ";")) or cell.startswith((",", ";")) for cell in self.first)
        evidence = self.names_values(self.start) if self.has_header else bool(self.value_columns)
        mistaken = self.has_header and self.is_data(self.start)
        penalties = 2 * (broken_quotes + loose_ends + mistaken) + 3 * self.unclosed + 0.75 * (not evidence)
        return self.start + 1.5 * self.misfits + penalties


def find_layout(dialect: Dialect, header: Header) -> Layout:
    """Choose the reading that explains the file best. `dialect.delimiter` is None unless the user gave one."""
    number, line = next(dialect.lines(), (0, ""))
    if hint := _EXCEL_HINT.fullmatch(line):
        skips = dialect.skips
        dialect = replace(
            dialect,
            delimiter=dialect.delimiter or hint[1],
            skips=lambda index: index == number - 1 or bool(skips and skips(index)),
        )
    if dialect.delimiter is not None:
        return Layout(dialect, header)
    layouts = [Layout(replace(dialect, delimiter=delimiter), header) for delimiter in _DELIMITERS]
    tables = sorted((layout for layout in layouts if layout.is_table), key=lambda layout: layout.cost)
    if len(tables) > 1 and tables[0].cost == tables[1].cost:
        first, second = (f"{table.dialect.delimiter!r} gives the columns {table.first[:6]}" for table in tables[:2])
        raise DataError(
            f"{dialect.path} can be read in two ways: the separator {first}, and {second}. Pass delimiter=."
        )
    if tables:
        return tables[0]
    spaced = Layout(replace(dialect, delimiter=WHITESPACE), header)
    # Spaces divide a file only where they set numbers apart.
    has_numbers = any(all(map(looks_numeric, cells)) for cells in zip(*spaced.body, strict=False))
    if spaced.is_table and has_numbers and not spaced.misfits and not (spaced.start and spaced.is_data(spaced.start)):
        return spaced
    return Layout(dialect, header)


@dataclass
class Table:
    """Text cells by column, with each row's line in the file and the warnings that reading gave rise to."""

    names: list[str]
    columns: list[Strings]
    lines: Sequence[int]
    doubts: list[str]


def read_table(layout: Layout, header: Header, names: list[str] | None, nrows: int | None, skipfooter: int) -> Table:
    path = layout.dialect.path
    records: Iterator[Record] = itertools.islice(layout.dialect.records(), layout.start, None)
    head = next(records, None)
    if head is None:
        raise DataError(f"{path} has no rows to read. It is empty, or skiprows= or header= passes its end.")
    doubts = _check_header(layout) if header == "infer" else []
    if header is None:
        records = itertools.chain([head], records)
    if names is not None and not _filled_width(head[1]) <= len(names) <= len(head[1]):
        raise ConfigError(f"names has {len(names)} entries, but line {head[0]} of {path} has {len(head[1])} cells.")
    if names is None:
        names = [str(place) for place in range(_filled_width(head[1]))] if header is None else head[1]
        names = names + [""] * (len(head[1]) - len(names))
    rows = _regular(itertools.islice(_without_last(records, skipfooter), nrows), layout, len(names), doubts)
    table = Table(names, [Strings() for _ in names], lines := array("q"), doubts)
    while chunk := list(itertools.islice(rows, _ROWS_A_CHUNK)):
        numbers, cells = zip(*chunk, strict=True)
        lines.extend(numbers)
        for packed, column in zip(table.columns, zip(*cells, strict=True), strict=True):
            packed.extend(column)
    if not lines:
        raise DataError(
            f"{path} has the header {names[:8]} and no rows below it. If that row is data, pass header=None."
        )
    return table


def _check_header(layout: Layout) -> list[str]:
    """Refuse a header that may be data, and return doubts about what was passed over."""
    path, number = layout.dialect.path, layout.rows[layout.start][0]
    if layout.is_data(layout.start):
        numbers = [cell for cell in layout.first if looks_numeric(cell)]
        finding = (
            f"Line {number} of {path} ({layout.first[:6]}) looks like the rows below it, so it may be the header or "
            f"the first sample. Pass header={layout.start} if it is the header, and names=[...] if there is none."
        )
        # Columns numbered from 0, or named by year.
        first = int(numbers[0]) if numbers and numbers[0].isdecimal() and len(numbers[0]) < 5 else -1
        counted = numbers == [str(first + step) for step in range(len(numbers))]
        if counted and len(numbers) > 1 and (first == 0 or 1800 < first < 2200):
            return [f"{finding} It is read as the header."]
        raise DataError(finding)
    if layout.value_columns:
        return []
    following = [line for line, _ in layout.rows[layout.start + 1 : layout.start + 3]]
    if len(following) == 2 and number + 1 < following[0] == following[1] - 1 and _reads_as_prose(layout):
        return [
            f"Line {number} of {path} ({layout.first[:6]}) is taken for the header, though it may be a title. "
            f"Pass header={layout.start} to confirm that, or header={layout.start + 1} for the row below."
        ]
    if layout.start:
        above, cells = layout.rows[layout.start - 1]
        if above == number - 1 and sum(map(bool, cells)) > 1 and not cells[0].startswith("#"):
            return [
                f"Line {above} of {path} is taken for a title, and line {number} ({layout.first[:6]}) for the header. "
                f"Pass header={layout.start} to confirm that, or header={layout.start - 1} for the row above."
            ]
    return []


def _reads_as_prose(layout: Layout) -> bool:
    return any(" " in cell for cell in layout.first) and not any(" " in cell for cell in layout.body[0])


def _without_last(records: Iterator[Record], count: int) -> Iterator[Record]:
    waiting = deque(itertools.islice(records, count))
    for record in records:
        waiting.append(record)
        yield waiting.popleft()


def _regular(records: Iterator[Record], layout: Layout, width: int, doubts: list[str]) -> Iterator[Record]:
    """Give every row `width` cells, or refuse it."""
    path = layout.dialect.path
    needed = min(width, _filled_width(layout.first))
    repeatable = layout.first if layout.has_header and layout.names_values(layout.start) else None
    short, repeats = array("q"), array("q")
    for number, cells in records:
        if cells == repeatable:
            repeats.append(number)
            continue
        if len(cells) != width:
            lone = len(cells) == 1 < needed and (needed > 2 or cells[0].startswith("#"))
            if lone or any(cells[width:]):
                remedy = (
                    "If it is a note, remove it or pass comment= or skipfooter=."
                    if lone
                    else f"Put quotes around cells that hold {layout.dialect.delimiter!r}, or pass delimiter=."
                )
                shown = [cell[:40] for cell in cells[:8]]
                raise DataError(
                    f"Line {number} of {path} has {len(cells)} cell(s), {shown}, but the table has {width} columns, "
                    f"{layout.first[:8]}. {remedy}"
                )
            if len(cells) < needed:
                short.append(number)
            cells = (cells + [""] * width)[:width]
        yield number, cells
    if short:
        doubts.append(
            f"{len(short)} row(s) of {path} have fewer than {needed} cells, first on line {short[0]}. "
            "The missing cells are read as empty. Check that the file is not cut short."
        )
    if repeats:
        doubts.append(
            f"{path} repeats its header {len(repeats)} time(s), first on line {repeats[0]}. These are left out."
        )
