"""Formats that do not list their rows. Each shard is read through once, and what that finds is kept in the cache."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import time
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from fepipe._core.cluster import this_rank
from fepipe._core.extras import require_extra
from fepipe._core.files import cache_folder
from fepipe._core.machine import usable_cores
from fepipe.datasets._base import digest_of
from fepipe.datasets._shards._finding import COMPRESSED
from fepipe.datasets._shards._format import BYTES_A_VALUE, RAW, Columns, Format, Piece
from fepipe.datasets._shards._shard import REQUESTS_AT_ONCE, Shard, for_each
from fepipe.errors import DataError

BLOCK_BYTES = 2**18
_INDEX_VERSION = 2
_DOWNLOAD_BYTES = 2**20
_SECONDS_A_NOTE = 10
# The columns of an index, which has a row for each run, and one more for the end.
_OFFSET, _ROW, _LINE, _CHECKSUM = range(4)


def _zstd(file: IO[bytes]) -> IO[bytes]:
    require_extra("pyarrow", "shards", "Reading a .zst file")
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


# How a compressed file begins, what opens it, and how many MiB that takes at the usual levels.
_UNPACKERS: list[tuple[bytes, Any, int]] = [
    (rb"\x1f\x8b", gzip.open, 1),
    (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open, 4),
    (rb"\xfd7zXZ\0", lzma.open, 9),
    (rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18", _zstd, 3),
]


@dataclass
class Run:
    """Whole rows, of about BLOCK_BYTES in all.

    Attributes:
        rows: each one's line, counted from the run's first, and its content.
        size: the bytes that it takes in the file, and `lines` the lines.
    """

    rows: Any
    size: int
    lines: int
    checksum: int


@dataclass
class Index:
    """`shapes` has the first row of each kind that the format tells apart, by its number.

    `unpacking_mib` is 0 for a file that is its content, and so can be read from anywhere.
    """

    runs: np.ndarray
    unpacking_mib: int
    shapes: list[tuple[int, Any]]

    @property
    def is_seekable(self) -> bool:
        return not self.unpacking_mib


class IndexedFormat(Format):
    """A plain file's runs are its blocks. A compressed file can only be read from its start, and so is one block."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self.indexes = self._indexes()
        self.open_bytes = 4 * BLOCK_BYTES + max(each.unpacking_mib for each in self.indexes) * 2**20
        self.blocks = [
            np.diff(each.runs[:, _ROW]) if each.is_seekable else each.runs[-1:, _ROW] for each in self.indexes
        ]
        self.content_bytes = sum(int(each.runs[-1] @ [1, 4 * BYTES_A_VALUE, 0, 0]) for each in self.indexes)

    def runs(self, file: IO[bytes], is_whole: bool) -> Iterator[Run]:
        """Read a whole file, or one run of it. A DataError says what is wrong after the runs so far."""
        raise NotImplementedError

    def note_shapes(self, shard: Shard, run: Run, row: int, line: int, shapes: list[tuple[int, Any]]) -> None:
        """Add to `shapes`, in values that JSON can hold. The run begins at this row and line."""
        raise NotImplementedError

    def recoded(self, file: IO[bytes]) -> IO[bytes]:
        return file

    def narrowed(self, content: Any, keys: Sequence[str]) -> object:
        """Leave out of a row what only other keys need."""
        return content

    def marks(self) -> list[int]:
        return [zlib.crc32(index.runs.astype("<i8").tobytes()) for index in self.indexes]

    def _indexes(self) -> list[Index]:
        shards, is_remote = self.shards, any(shard.filesystem for shard in self.shards)
        found = for_each(self._cached, shards, REQUESTS_AT_ONCE if is_remote else 1)
        # Ranks that share a cache each make a part of the indexes, and find the rest there.
        rank = this_rank()
        first = len(shards) * rank.number // rank.count
        missing = [number for number in (*range(first, len(shards)), *range(first)) if found[number] is None]
        last_note = time.monotonic()

        def make(number: int) -> None:
            nonlocal last_note
            found[number] = self._made(shards[number])
            if rank.number == 0 and time.monotonic() - last_note > _SECONDS_A_NOTE:
                last_note, done = time.monotonic(), len(found) - found.count(None)
                print(f"fepipe: counted the rows of {done:,} of {len(found):,} shards.", file=sys.stderr)

        if missing:
            for_each(make, missing, REQUESTS_AT_ONCE if is_remote else min(usable_cores(), 4))
        return [index for index in found if index is not None]

    def _index_file(self, shard: Shard) -> Path:
        return cache_folder() / "shards" / digest_of(_INDEX_VERSION, type(self).__name__, shard.name)

    def _cached(self, shard: Shard) -> Index | None:
        with suppress(OSError, ValueError, TypeError):
            version, runs, *rest = json.loads(self._index_file(shard).read_bytes())
            if version == _version_of(shard):
                return Index(np.frombuffer(bytes.fromhex(runs), "<i8").reshape(-1, 4), *rest)
        return None

    def _made(self, shard: Shard) -> Index:
        from filelock import FileLock

        path = self._index_file(shard)
        with ExitStack() as stack:
            with suppress(OSError):  # Without a cache that can be written, each run makes its own.
                stack.enter_context(FileLock(f"{path}.lock"))
            if (index := self._cached(shard)) is None:
                version, index = _version_of(shard), self._scan(shard)
                stored = [version, index.runs.astype("<i8").tobytes().hex(), index.unpacking_mib, index.shapes]
                # It is not flushed to the disk, which would take longer than a small shard. A torn one is no JSON.
                with suppress(OSError):
                    path.write_text(json.dumps(stored))
            return index

    def _scan(self, shard: Shard) -> Index:
        runs = []
        shapes: list[tuple[int, Any]] = []
        offset = row = line = 0
        with self._unpacked(shard) as (file, unpacking_mib):
            for run in _reporting_damage(shard, 0, self.runs(file, is_whole=True)):
                self.note_shapes(shard, run, row, line, shapes)
                runs.append([offset, row, line, run.checksum])
                offset += run.size
                row += len(run.rows)
                line += run.lines
        return Index(np.array([*runs, [offset, row, line, 0]], np.int64), unpacking_mib, shapes)

    @contextmanager
    def _unpacked(self, shard: Shard) -> Iterator[tuple[IO[bytes], int]]:
        """Yield the content, and the MiB that it takes to unpack it."""
        if not shard.size and shard.name.endswith((*COMPRESSED, ".tgz", ".tar")):
            raise DataError(f"The shard {shard.name} is cut off before row 0: it has 0 bytes. Copy or write it again.")
        with ExitStack() as stack:
            stored: Any = stack.enter_context(shard.open(buffer=_DOWNLOAD_BYTES if shard.filesystem else 2**16))
            file, start, mib = stored, stored.peek(16), 1
            for magic, unpack, needed in _UNPACKERS:
                if re.match(magic, start):
                    file, mib = stack.enter_context(unpack(stored)), needed
            file = next(_reporting_damage(shard, 0, map(self.recoded, [file])))
            yield file, 0 if file is stored else mib

    def read(self, shard: int, block: int, keys: Sequence[str]) -> Generator[Piece, None, None]:
        file, index = self.shards[shard], self.indexes[shard]
        with ExitStack() as stack:
            if index.is_seekable:
                entries = index.runs[block : block + 1]
                start, stop = index.runs[block : block + 2, _OFFSET].tolist()
                opened = stack.enter_context(file.open(start, stop, buffer=stop - start))
            else:
                entries = index.runs[:-1]
                opened, _ = stack.enter_context(self._unpacked(file))
            runs = _reporting_damage(file, int(entries[0, _ROW]), self.runs(opened, not index.is_seekable))
            for _, row, line, checksum in entries.tolist():
                if (run := next(runs, None)) is None or run.checksum != checksum:
                    with suppress(OSError):
                        self._index_file(file).unlink()
                    raise file.changed()
                yield Piece(len(run.rows), partial(self._take, file.name, run, row, line, keys))

    def _take(self, name: str, run: Run, row: int, line: int, keys: Sequence[str], rows: np.ndarray) -> Columns:
        taken = ((number, *run.rows[number]) for number in rows.tolist())
        return {RAW: [(name, row + number, line + own, self.narrowed(data, keys)) for number, own, data in taken]}


def _version_of(shard: Shard) -> list[object]:
    """A server may give no version, or the same for a second on end."""
    return [shard.size, shard.version, shard.sampled(2) if shard.filesystem else None]


def _reporting_damage(shard: Shard, row: int, runs: Iterator[Any]) -> Iterator[Any]:
    try:
        for run in runs:
            yield run
            row += len(run.rows)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        where = f"in row {row} or one of the next"
        raise DataError(f"The shard {shard.name} is cut off or damaged, {where}: {error}") from error
    except BrokenRowError as error:
        raise DataError(f"Cannot read row {row + error.row} of the shard {shard.name}: {error}") from None


class BrokenRowError(Exception):
    """`row` is counted from the end of the last run."""

    def __init__(self, row: int, reason: str) -> None:
        super().__init__(reason)
        self.row = row
