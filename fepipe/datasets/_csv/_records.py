"""Turn a file's bytes into records of text cells.

The standard library's reader cannot tell a quoted cell, whose spaces are data, from a padded one, and its limit on
field size is one setting for the whole process.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from fepipe.errors import DataError

MAX_FIELD_SIZE = 2**24
WHITESPACE = r"\s+"
WINDOWS_1252 = "cp1252"

Record = tuple[int, list[str]]

_PACKED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh91AY&SY": bz2.open, b"\xfd7zXZ": lzma.open}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"PAR1\x15": "a Parquet file. Use NumpyDataset(pandas.read_parquet(path))",
    b'{"': "JSON. Use NumpyDataset(pandas.read_json(path)), with lines=True for one object a line",
    b"<!DOCTYPE": "a web page. Download the raw file",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def _as_latin_1(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("latin-1"), error.end


# Python's Windows-1252 leaves five bytes undefined, which Windows itself reads as control characters.
codecs.register_error("fepipe.latin-1", _as_latin_1)


@contextmanager
def _open_bytes(path: str) -> Iterator[Any]:
    try:
        with open(path, "rb") as file:
            start = file.read(16)
        with next((opener for mark, opener in _PACKED.items() if start.startswith(mark)), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"{path} cannot be read: {error}") from error


def marked_encoding(path: str) -> str | None:
    """Return the encoding that the start of the file shows, or None for one like UTF-8."""
    with _open_bytes(path) as file:
        start = file.read(4096)
    for mark, kind in _OTHER_FORMATS.items():
        if start.startswith(mark):
            raise DataError(f"{path} is not a CSV file but {kind}.")
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    for encoding in ("utf-16-le", "utf-16-be") if b"\0" in start and not _has_stray_nuls(start) else ():
        text = start.decode(encoding, "ignore")
        if "\0" not in text and ("\n" in text or "\r" in text or text.isascii()):
            return encoding
    return None


def _has_stray_nuls(start: bytes) -> bool:
    """Tell plain text with a few NUL bytes, which would pass for Chinese in UTF-16."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return 4 * text.count("\0") < len(text) and not re.search(r"[\x01-\x08\x0b\x0c\x0e-\x19]", text)


@dataclass(frozen=True)
class Dialect:
    """A file, and how to cut it into cells. A delimiter of None means that each row is one cell."""

    path: str
    encoding: str
    encoding_errors: str | None = None
    delimiter: str | None = None
    quotechar: str | None = '"'
    escapechar: str | None = None
    comment: str | None = None
    skips: Callable[[int], bool] | None = None
    max_field_size: int = MAX_FIELD_SIZE

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line with its number from 1 and its own line end."""
        errors = self.encoding_errors or ("fepipe.latin-1" if self.encoding == WINDOWS_1252 else "strict")
        limit = 4 * max(self.max_field_size, 2**22)
        with _open_bytes(self.path) as file, io.TextIOWrapper(file, self.encoding, errors, newline="") as text:
            for number, line in enumerate(iter(partial(text.readline, limit), ""), 1):
                if "\0" in line:
                    raise DataError(
                        f"Line {number} of {self.path} has a NUL byte, so the file is damaged or is not text. "
                        "If it is text in another encoding, pass encoding=."
                    )
                if len(line) == limit:
                    raise self._too_long(number, "a row", limit)
                if not (self.skips and self.skips(number - 1)):
                    # Files that were joined have a byte-order mark at each seam.
                    yield number, line.lstrip("\ufeff")

    def records(self) -> Iterator[Record]:
        """Yield each row that is not empty, with the number of its first line."""
        lines = self.lines()
        scanner = _Scanner(self)
        separator = None if self.delimiter == WHITESPACE else self.delimiter or "\0"
        quote, escape, comment = (mark or "\0" for mark in (self.quotechar, self.escapechar, self.comment))
        for number, line in lines:
            if quote in line or escape in line or comment in line:
                cells = scanner.cells(number, line, lines)
            else:
                cells = list(map(str.strip, line.split(separator)))
            if len(line) > self.max_field_size:
                self.check_size(number, max(map(len, cells), default=0))
            # DOS tools end a file with Ctrl-Z.
            if any(cells) and cells != ["\x1a"]:
                yield number, cells

    def check_size(self, number: int, size: int) -> None:
        if size > self.max_field_size:
            raise self._too_long(number, "a field", self.max_field_size)

    def _too_long(self, number: int, what: str, limit: int) -> DataError:
        return DataError(
            f"Line {number} of {self.path} starts {what} of more than {limit:,} characters, which is the limit. "
            "Look for a quote that is never closed, or raise max_field_size=."
        )


class _Scanner:
    """Cuts rows that hold quotes, escapes or comments. NUL stands for a mark that is not in use."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        marks = (dialect.quotechar, dialect.escapechar, dialect.comment, dialect.delimiter)
        quote, escape, comment, delimiter = (re.escape(mark or "\0") for mark in marks)
        padding = rf"(?:(?!{delimiter})[^\S\r\n])*+"
        if dialect.delimiter == WHITESPACE:
            padding, delimiter = r"[^\S\r\n]*+", r"[^\S\r\n]"
        self._opening = re.compile(padding + quote)
        self._inside = re.compile(rf"(?:[^{quote}{escape}]++|{quote}{quote}|{escape}.)*+", re.DOTALL)
        last = rf"\s*(?:{comment}.*)?\Z"
        if dialect.delimiter == WHITESPACE:
            ending = rf"(?:{last}|({delimiter}))"
        else:
            ending = rf"{padding}(?:({delimiter})|{last})"
        self._closing = re.compile(quote + ending, re.DOTALL)
        self._plain = re.compile(rf"{padding}((?:{escape}.|(?!{delimiter}|{comment}).)*+){ending}", re.DOTALL)
        self._escaped = re.compile(rf"{escape}(.)", re.DOTALL)
        self._escaped_in_quotes = re.compile(rf"(?:{escape}|{quote})(.)", re.DOTALL)

    def cells(self, number: int, line: str, more: Iterator[tuple[int, str]]) -> list[str]:
        cells, position = [], 0
        while True:
            opening = self._opening.match(line, position)
            if opening and (quoted := self._quoted(number, line, opening.end(), more)):
                cell, match = quoted
            else:
                match = _matched(self._plain, line, position)
                cell = match[1].strip()
                cell = self._escaped.sub(r"\1", cell) if self._dialect.escapechar else cell
            cells.append(cell)
            if match.groups()[-1] is None:
                return cells
            line, position = match.string, match.end()

    def _quoted(
        self, number: int, line: str, start: int, more: Iterator[tuple[int, str]]
    ) -> tuple[str, re.Match[str]] | None:
        """Return a quoted cell and what ends it, or None if the quote only opens plain text, as in `"Hi" she said`."""
        pieces, size = [], 0
        while True:
            inside = _matched(self._inside, line, start)
            pieces.append(inside[0])
            size += len(inside[0])
            self._dialect.check_size(number, size)
            if closing := self._closing.match(line, inside.end()):
                return self._escaped_in_quotes.sub(lambda escaped: escaped[1], "".join(pieces)), closing
            if inside.end() < len(line) and len(pieces) == 1:
                return None
            if inside.end() < len(line) or not (line := next(more, (0, ""))[1]):
                raise UnclosedQuoteError(
                    f"Line {number} of {self._dialect.path} opens a quote that is never closed. "
                    "Close it, or pass quotechar=None if quotes are plain text in this file."
                )
            start = 0


class UnclosedQuoteError(DataError):
    """A quoted cell has no end, which may only mean that the delimiter is another."""


def _matched(pattern: re.Pattern[str], line: str, position: int) -> Any:
    """Match a pattern that fits any text."""
    return pattern.match(line, position)
