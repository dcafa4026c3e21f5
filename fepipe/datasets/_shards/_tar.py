"""Tar shards by WebDataset's convention: the files of a sample follow each other, and differ only in their endings."""

import gzip
import io
import json
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from fepipe._core.blame import did_you_mean, quoted
from fepipe._core.values import Keys
from fepipe.datasets._shards._indexed import BLOCK_BYTES, BrokenRowError, IndexedFormat, Run
from fepipe.datasets._shards._shard import Shard
from fepipe.errors import DataError

NAME = "__key__"
_MOST_SHAPES = 64
_LARGEST_READ = 2**24
_NAMES_REMEMBERED = 2**15
_MOST_PADDING = 2**20 + 1024
_END = bytes(tarfile.BLOCKSIZE)
_PAX_FIELD = re.compile(rb"(?:^|\n)\d+ (path|GNU\.sparse\.name|size(?==\d+\n))=([^\n]*)")
_FILE_NAME = re.compile(r"((?:.*/)?[^./][^./]*)\.([^/]+)", re.DOTALL)
# What macOS and WebDataset itself put beside the samples.
_ASIDE = re.compile(r"/(__\w+__/|__MACOSX/|Thumbs\.db$)")
Files = dict[str, bytes | None]


def _header(block: bytes) -> tuple[str, int, bytes]:
    """Return a member's name, size and type. `tarfile` is much slower, so it gets only unusual headers."""
    try:
        has_prefix = len(block) < tarfile.BLOCKSIZE or block[345]
        # Adler-32 begins with 1 plus the sum of the bytes. A header's sum counts its own field as spaces.
        total = (zlib.adler32(block) & 0xFFFF) - (zlib.adler32(block[148:156]) & 0xFFFF) + 8 * 32
        if not has_prefix and int(block[148:154], 8) == total:
            name = block[:100].partition(b"\0")[0].decode("utf-8", "surrogateescape")
            return name, int(block[124:136].rstrip(b"\0"), 8), block[156:157]
    except ValueError:
        pass
    header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    return header.name, header.size, header.type


class _Members:
    """Reads a tar's files in order. `tarfile` would take a cut or damaged header for the end of the archive."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.offset = 0
        # The zeros since the last member. They end an archive.
        self.padding = 0

    def _read(self, size: int) -> bytes:
        """Read a member's content, and pass over its padding. A damaged header may claim any size."""
        padded = max(size + -size % tarfile.BLOCKSIZE, 0)
        data = self._file.read(min(padded, _LARGEST_READ))
        if len(data) < padded:
            parts, missing = [data], padded - len(data)
            while missing:
                parts.append(self._file.read(min(missing, _LARGEST_READ)))
                if not parts[-1]:
                    raise EOFError("it ends within a file")
                missing -= len(parts[-1])
            data = b"".join(parts)
        self.offset += padded
        return data[:size]

    def __iter__(self) -> Iterator[tuple[str, bytes]]:
        fields: dict[bytes, bytes] = {}
        while block := self._file.read(tarfile.BLOCKSIZE):
            self.offset += len(block)
            self.padding = self.padding + len(block) if block == _END else 0
            if self.padding > _MOST_PADDING:
                raise EOFError("only zeros follow, as in a download that has not finished")
            if self.padding:  # More may follow, in archives that were joined with `cat`.
                continue
            name, size, kind = _header(block)
            is_file = kind in tarfile.REGULAR_TYPES
            content = self._read(int(fields.get(b"size", size)) if is_file else size)
            if kind == tarfile.XHDTYPE:
                fields |= dict(_PAX_FIELD.findall(content))
            elif kind == tarfile.GNUTYPE_LONGNAME:
                fields[b"path"] = content.rstrip(b"\0")
            elif kind not in (tarfile.XGLTYPE, tarfile.GNUTYPE_LONGLINK):
                name = fields[b"path"].decode("utf-8", "surrogateescape") if b"path" in fields else name
                if kind in (tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.GNUTYPE_SPARSE) or b"GNU.sparse.name" in fields:
                    raise tarfile.TarError(
                        f"{name!r} is a link or a sparse file. Write the shard with `tar --dereference "
                        "--hard-dereference`, and without --sparse"
                    )
                fields = {}
                if is_file:
                    yield name.removeprefix("./"), content


def _image(content: bytes) -> np.ndarray:
    from fepipe._images.channels import MAX_PIXELS, picture_of, with_channels
    from fepipe._images.decoding import decode, upright

    decoded = decode(content, MAX_PIXELS)
    return np.ascontiguousarray(upright(with_channels(picture_of(decoded), 3, [255]), decoded.orientation))


def _arrays(content: bytes) -> object:
    loaded = np.load(io.BytesIO(content), allow_pickle=False)
    return loaded if isinstance(loaded, np.ndarray) else dict(loaded)


def _text(content: bytes) -> str:
    return content.decode("utf-8-sig")


_DECODERS: dict[str, Callable[[bytes], object]] = {
    **dict.fromkeys(("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm"), _image),
    **dict.fromkeys(("txt", "text", "transcript"), _text),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), lambda content: int(_text(content))),
    **dict.fromkeys(("json", "jsn"), json.loads),
    **dict.fromkeys(("npy", "npz"), _arrays),
}


def _decoded(ending: str, content: bytes) -> object:
    rest, _, last = ending.rpartition(".")
    if last == "gz":
        return _decoded(rest, gzip.decompress(content))
    return _DECODERS[last](content) if last in _DECODERS else content


@dataclass
class TarDecoder:
    """`endings` lists, for each key, the endings that its file may have."""

    endings: dict[str, list[str]]
    raw: Sequence[str]

    def __getitem__(self, raw: tuple[str, int, int, tuple[str, Files]]) -> Keys:
        shard, row, _, (name, files) = raw
        sample: Keys = {NAME: name}
        for key, endings in self.endings.items():
            ending = next((ending for ending in endings if ending in files), key)
            content = files.get(ending)
            try:
                sample[key] = content if content is None or key in self.raw else _decoded(ending, content)
            except Exception as error:  # Decoders report bad data through almost every built-in type.
                raise DataError(
                    f"Cannot decode {name}.{ending}, in row {row} of the shard {shard}: {error} "
                    f"To get its bytes, pass raw={key!r}."
                ) from error
        return sample


class TarFormat(IndexedFormat):
    decoder: TarDecoder

    def __init__(self, shards: Sequence[Shard], columns: Sequence[str] | None, raw: Sequence[str]) -> None:
        super().__init__(shards)
        found = [(shard, *shape) for shard, index in zip(shards, self.indexes, strict=True) for shape in index.shapes]
        first = found[0][2][1] if found else []
        for shard, row, (name, endings) in [] if columns else found:
            if endings != first:
                raise DataError(
                    f"Row {row} of the shard {shard.name}, {name!r}, has the endings {quoted(endings)}, but the first "
                    f"row has {quoted(first)}. If samples do differ, name the endings to read, as in "
                    "columns=['jpg;png', 'cls']."
                )
        chosen = [column.lower().split(";") for column in columns or first if column != NAME]
        present = {ending for _, _, (_, endings) in found for ending in endings}
        for endings in chosen if found else ():
            if present.isdisjoint(endings):
                raise DataError(
                    f"No file in the shards ends in {';'.join(endings)!r}. Their endings are {quoted(present)}."
                    f"{did_you_mean(endings[0], present)}"
                )
        self.decoder = TarDecoder({endings[0]: endings for endings in chosen}, raw)
        self.keys = [NAME, *self.decoder.endings]
        for key in set(raw) - set(self.keys) if found else ():
            raise DataError(f"raw names {key!r}, but the keys are {quoted(self.keys)}.{did_you_mean(key, self.keys)}")

    def narrowed(self, content: tuple[str, Files], keys: Sequence[str]) -> object:
        name, files = content
        wanted = (ending for key in keys if key != NAME for ending in self.decoder.endings[key])
        return name, {ending: files[ending] for ending in wanted if ending in files}

    def runs(self, file: IO[bytes], is_whole: bool) -> Iterator[Run]:
        members = _Members(file)
        run = Run([], 0, 0, 0)
        start = end = 0
        earlier: dict[str, str] = {}
        try:
            for path, content in members:
                if (named := _FILE_NAME.fullmatch(path)) is None or _ASIDE.search(f"/{path}"):
                    continue
                name, ending = named[1], named[2].lower()
                if not run.rows or run.rows[-1][1][0] != name:
                    if is_whole and run.size >= BLOCK_BYTES:
                        yield run
                        run = Run([], 0, 0, 0)
                        start = end
                    run.rows.append((0, (name, {})))
                    # A name may come again as a whole sample. With another first ending, it is the rest of one.
                    if earlier.get(name, ending) != ending:
                        raise tarfile.TarError(
                            f"{path!r} lies apart from {f'{name}.{earlier[name]}'!r}. A sample's files must follow "
                            "each other: write the shard with `tar --sort=name`"
                        )
                    if len(earlier) < _NAMES_REMEMBERED and is_whole:
                        earlier[name] = ending
                files = run.rows[-1][1][1]
                if ending in files:
                    raise tarfile.TarError(f"it has two files named {path!r}")
                files[ending] = content
                end = members.offset
                run.size = end - start
                run.checksum = zlib.crc32(content, zlib.crc32(path.encode(errors="surrogateescape"), run.checksum))
            if is_whole and not members.padding:
                raise EOFError("it lacks the mark that ends an archive")
        except EOFError as error:
            raise BrokenRowError(max(len(run.rows) - 1, 0), f"the shard is cut off there: {error}.") from None
        except tarfile.HeaderError as error:
            raise BrokenRowError(len(run.rows), f"it is cut off, damaged or not a tar file ({error}).") from None
        except tarfile.TarError as error:
            raise BrokenRowError(max(len(run.rows) - 1, 0), f"{error}.") from None
        if run.rows:
            yield run

    def note_shapes(self, shard: Shard, run: Run, row: int, line: int, shapes: list[tuple[int, Any]]) -> None:
        known = [endings for _, (_, endings) in shapes]
        for number, (_, (name, files)) in enumerate(run.rows):
            if (endings := sorted(files)) not in known and len(known) < _MOST_SHAPES:
                known.append(endings)
                shapes.append((row + number, (name, endings)))
