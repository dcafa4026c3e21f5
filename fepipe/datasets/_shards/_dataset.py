"""The sharded datasets."""

import copy
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import did_you_mean, quoted
from fepipe._core.extras import require_extra
from fepipe._core.keys import Names, parse_keys, to_list
from fepipe._core.values import Keys, map_leaves
from fepipe.datasets._base import Dataset, SplitSize, digest_of
from fepipe.datasets._columns import own_copy
from fepipe.datasets._per_sample import class_numbers, values_for
from fepipe.datasets._shards._finding import COMPRESSED, Paths, find_shards
from fepipe.datasets._shards._format import RAW, Columns, Decoder, Format
from fepipe.datasets._shards._indexed import BLOCK_BYTES
from fepipe.datasets._shards._jsonl import JSONLFormat
from fepipe.datasets._shards._rows import Layout, RowReader, Selection, joined
from fepipe.datasets._shards._tar import TarFormat
from fepipe.datasets._splitting import choose_parts
from fepipe.errors import ConfigError, DataError, MissingKeyError

_USUAL_WINDOW_BYTES = 64 * 2**20


class _Pages:
    """The rows that indexing has read lately, by the index of each page's first. A copy starts with none."""

    def __init__(self) -> None:
        self.kept: OrderedDict[int, Columns] = OrderedDict()
        self.reader: RowReader | None = None
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Pages, ()


class ShardedDataset(Dataset):
    """Rows that stay in their files. Index 0 is the first row of the first shard.

    Attributes:
        window_bytes: about how much memory a Pipeline gives to the rows that it is shuffling.
        is_window_chosen: the user has set that.
    """

    def __init__(self, format: Format, window_bytes: int | None) -> None:
        self._layout = Layout(format)
        self._select(Selection(int(self._layout.block_edges[-1])))
        self.is_window_chosen = window_bytes is not None
        self.window_bytes = window_bytes or _USUAL_WINDOW_BYTES
        if not len(self):
            others = ", and so is every other shard" * (len(self.shards) > 1)
            raise DataError(f"This {type(self).__name__} has no rows: {self.shards[0]} is empty{others}.")

    def _select(self, selection: Selection) -> None:
        self._selection = selection
        self._pages = _Pages()

    def __getitem__(self, index: Any) -> Any:
        """A key gives its value for every row, and reads every shard for that."""
        return self.stored_values(index) if isinstance(index, str) else super().__getitem__(index)

    def __len__(self) -> int:
        return len(self._selection)

    @property
    def shards(self) -> list[str]:
        """The files' paths or URLs, in order."""
        return [shard.name for shard in self._layout.format.shards]

    @property
    def columns(self) -> list[str]:
        """The keys of each sample."""
        return list(self._layout.format.keys)

    def locate(self, index: int) -> tuple[str, int]:
        """Return a sample's shard, and its row there, from 0."""
        return self.locate_all(np.array([self._position(index)]))[0]

    def locate_all(self, indices: np.ndarray) -> list[tuple[str, int]]:
        return self._layout.locate(self._selection.stored(indices))

    def block_edges(self) -> np.ndarray:
        """Return the index at which each block begins, and then the length. A block can be read by itself."""
        return np.unique(self._selection.before(self._layout.block_edges))

    @property
    def decoder(self) -> Decoder | None:
        return self._layout.format.decoder

    @property
    def row_bytes(self) -> float:
        return self._layout.format.content_bytes / self._selection.total

    @property
    def open_bytes(self) -> int:
        return self._layout.format.open_bytes

    @property
    def is_read_in_blocks(self) -> bool:  # type: ignore[override]
        return len(self) * self.row_bytes > self.window_bytes

    def reader(self, keys: Sequence[str]) -> RowReader:
        return RowReader(self._layout, self._selection, keys)

    def _item_at(self, index: int, rng_key: int) -> Keys:
        item = self.raw_item(index)
        return map_leaves(own_copy, item) if self.decoder is None else self.decoder[item]

    def raw_item(self, index: int) -> object:
        """Read a row with its neighbours, and keep a window's worth of such pages."""
        block = self._layout.block_of(int(self._selection.stored(np.array(index))))
        first, end = self._selection.before(self._layout.block_edges[block : block + 2]).tolist()
        # To go back within a block is to read it again from its start, so data that fits is read a block at a time.
        rows = max(int(BLOCK_BYTES / self.row_bytes), 1) if self.is_read_in_blocks else end - first
        start, pages = index - (index - first) % rows, self._pages
        with pages.lock:
            if start not in pages.kept:
                pages.reader = pages.reader or self.reader(self.columns)
                pages.kept[start] = joined(pages.reader.read(start, min(start + rows, end)))
                while len(pages.kept) > 1 + self.window_bytes // BLOCK_BYTES and self.is_read_in_blocks:
                    pages.kept.popitem(last=False)
            pages.kept.move_to_end(start)
            row = {key: column[index - start] for key, column in pages.kept[start].items()}
        return row.get(RAW, row)

    def stored_values(self, key: str) -> np.ndarray | list[Any]:
        if key not in self.columns:
            raise MissingKeyError(
                f"This {type(self).__name__} has no key {key!r}. Its keys are {quoted(self.columns)}."
                f"{did_you_mean(key, self.columns)}"
            )
        reader, decoder = self.reader([key]), self.decoder
        rows = max(int(self.window_bytes / self.row_bytes), 1)
        parts: list[Columns] = []
        for start in range(0, len(self), rows):
            part = joined(reader.read(start, min(start + rows, len(self))))
            parts.append(part if decoder is None else {key: [decoder[raw][key] for raw in part[RAW]]})
        return joined(parts)[key]

    def _split(self, fractions: tuple[SplitSize, ...], seed: int | None, stratify: str | None) -> list[Self]:
        classes = None if stratify is None else class_numbers("stratify", values_for("stratify", stratify, self))
        chosen = choose_parts(fractions, len(self), seed, classes)
        parts = [self.part(indices) for indices in chosen]
        self._select(self._selection.without(np.concatenate(chosen)))
        return parts

    def part(self, indices: np.ndarray) -> Self:
        """Return a dataset of these rows, in the order of the files."""
        part = copy.copy(self)
        part.restrict_to_rows(indices)
        return part

    def restrict_to_rows(self, indices: np.ndarray) -> None:
        self._select(self._selection.only(indices))

    @cached_property
    def shard_marks(self) -> list[int]:
        return self._layout.format.marks()

    def content_fingerprint(self) -> str:
        """The window counts, since it shapes the order."""
        selection = self._selection
        rows = hashlib.blake2b(selection.listed.astype("<i8").tobytes()).hexdigest(), selection.is_inverse
        return digest_of(self.shard_marks, self.columns, rows, self.window_bytes)


def _chosen(columns: Names, separator: str | None = None) -> list[str] | None:
    if columns is None:
        return None
    given = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str | set) else to_list(columns)
    for name in given:
        parse_keys(name.split(separator) if separator and isinstance(name, str) else [name])
    if not given:
        raise ConfigError("columns must name at least one key. Leave it out to read all.")
    return list(dict.fromkeys(given))


def _window(window_bytes: int | None) -> int | None:
    """Check it before the shards are read, which may take long."""
    return None if window_bytes is None else int(min(checks.number("window_bytes", window_bytes, 1), 2**62))


def _with_compression(*endings: str) -> list[str]:
    return [ending + more for ending in endings for more in ("", *COMPRESSED)]


class ParquetDataset(ShardedDataset):
    """Parquet files, read as training goes, so that they may be larger than memory.

    A run reads only the columns that its ops and Traces use. Numbers keep their dtype, and lists of numbers become
    arrays. A struct is a dict. A null, which is how pandas writes NaN, is None. `ReadImage` decodes a column of bytes,
    or a Hugging Face `Image` column.
    The [rules for shards][fepipe.datasets--rules-for-shards] apply, and these:

    - pandas' nameless index is left out. Hive partition columns, as in `label=3/part-0.parquet`, are not read.
    - A few pages of each column are in memory for each open row group, and a page can hold 1,024 values. So write
      large images in row groups of about 100 rows.
    - A changed file is noticed by its footer and 4 KiB of sampled bytes. An edit that keeps every size and statistic
      can pass.

    Args:
        paths: a file, folder, glob or URL, or a list of these. "part-{00..15}.parquet" stands for 16 names.
        columns: the columns to offer. By default all, and the shards must then have the same.
        window_bytes: about how much memory goes to the rows that are being shuffled. The default is 64 MiB.
    """

    def __init__(self, paths: Paths, *, columns: Names = None, window_bytes: int | None = None) -> None:
        require_extra("pyarrow", "shards", "ParquetDataset")
        from fepipe.datasets._shards._parquet import ParquetFormat

        window_bytes = _window(window_bytes)
        shards = find_shards("ParquetDataset", paths, [".parquet", ".parq", ".pq", ".parquet.gzip", ".parquet.snappy"])
        super().__init__(ParquetFormat(shards, _chosen(columns)), window_bytes)


class JSONLDataset(ShardedDataset):
    """Files with one JSON object a line, read as training goes, so that they may be larger than memory.

    They may be compressed with gzip, bzip2, xz or Zstandard.
    The [rules for shards][fepipe.datasets--rules-for-shards] apply, and these:

    - The first use reads each shard through, to count its rows and take a checksum. Both are kept in
      `$FEPIPE_CACHE/shards`, by default under `~/.cache/fepipe`. Keep that folder between jobs.
    - Keys and their types are learnt from the first 100 rows of each shard. A key with a fraction there is a float in
      every row. Other values are as `json.loads` gives them.
    - Blank lines are not rows. CRLF, byte-order marks and UTF-16 are accepted.
    - A plain file that is cut off exactly at a line's end looks whole.

    Args:
        paths: a file, folder, glob or URL, or a list of these. "part-{00..15}.jsonl" stands for 16 names.
        columns: the keys to offer; a row that lacks one has None. By default every row must have the same keys.
        window_bytes: about how much memory goes to the rows that are being shuffled. The default is 64 MiB.
    """

    def __init__(self, paths: Paths, *, columns: Names = None, window_bytes: int | None = None) -> None:
        window_bytes = _window(window_bytes)
        endings = [*_with_compression(".jsonl", ".ndjson"), *_with_compression(".json")[1:]]
        super().__init__(JSONLFormat(find_shards("JSONLDataset", paths, endings), _chosen(columns)), window_bytes)


class TarDataset(ShardedDataset):
    """Tar files in WebDataset's layout, plain or compressed: `a/1.jpg` and `a/1.cls` make one sample.

    A sample has a key for each ending, and "__key__" for the name. Images become upright RGB arrays, "txt" text, "cls"
    and "id" whole numbers, "json" its value, and "npy" and "npz" arrays. A last ".gz" is unpacked. All else stays
    bytes. Nothing is unpickled or written to disk. Write shards with `tar --sort=name`, or WebDataset's writer.

    The [rules for shards][fepipe.datasets--rules-for-shards] apply. Compression and the first use are as for
    `JSONLDataset`. A file that the run does not use is read, but not decoded.

    Args:
        paths: a file, folder, glob or URL, or a list of these. "train-{000..127}.tar" stands for 128 names.
        columns: the endings to offer; a sample that lacks one has None. "jpg;png" takes either, as "jpg". By default
            every sample must have the same endings.
        raw: keys to leave as bytes, such as a mask for `ReadImage(color_flag="mask")`.
        window_bytes: about how much memory goes to the rows that are being shuffled. The default is 64 MiB.
    """

    def __init__(
        self, paths: Paths, *, columns: Names = None, raw: Names = None, window_bytes: int | None = None
    ) -> None:
        window_bytes = _window(window_bytes)
        shards = find_shards("TarDataset", paths, [*_with_compression(".tar"), ".tgz"])
        super().__init__(TarFormat(shards, _chosen(columns, ";"), parse_keys(raw)), window_bytes)
