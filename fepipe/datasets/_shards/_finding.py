"""Turn a path, folder, glob, URL or list of these into shards."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from fepipe._core.blame import did_you_mean, quoted
from fepipe._core.extras import require_extra
from fepipe._core.files import PathLike
from fepipe.datasets._paths import SPLIT_NAME, absolute_path, in_natural_order
from fepipe.datasets._shards._shard import Shard, for_each, local_shard, remote_shard, without_secrets
from fepipe.errors import ConfigError, DataError

Paths = PathLike | Iterable[PathLike]

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}|\{([^{}]*,[^{}]*)\}")
_MOST_SHARDS = 1_000_000
_DELTA_LOG = "_delta_log"


def find_shards(reader: str, paths: Paths, endings: Sequence[str]) -> list[Shard]:
    """A list keeps its order. What a folder or a glob holds is sorted by name."""
    given = [paths] if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable) else list(paths)
    if not given or "" in given:
        raise ConfigError(f"{reader} was given no shard, but an empty {'path' if given else 'list'}.")
    texts = [path if isinstance(path, str) and "://" in path else absolute_path(reader, path) for path in given]
    patterns = [pattern for text in texts for pattern in _spelt_out(text, len(_existing_part(text)))]
    urls = [pattern for pattern in patterns if "://" in pattern]
    remote = dict(zip(urls, for_each(partial(_at_url, reader, endings), urls), strict=True))
    shards = [shard for each in patterns for shard in remote.get(each) or _on_disk(reader, endings, each)]
    _require_distinct(reader, shards)
    try:
        max(shards, key=lambda shard: shard.size if shard.filesystem else 0).require_ranges()
    except OSError as error:
        raise DataError(without_secrets(f"{reader} cannot read {urls[0]}: {error!r}")) from error
    return shards


def _require_distinct(reader: str, shards: Sequence[Shard]) -> None:
    counts = Counter(shard.url or shard.name for shard in shards)
    for shard in shards:
        name = shard.url or shard.name
        if counts[name] > 1:
            raise ConfigError(
                f"{reader} was given {shard.name} {counts[name]} times. To see some data more often, use MixedDataset."
            )
        if name.endswith(COMPRESSED) and name.rpartition(".")[0] in counts:
            raise DataError(
                f"{reader} finds {shard.name} both compressed and plain, and would read its rows twice. Remove one, "
                "or choose with a glob."
            )


def _spelt_out(pattern: str, start: int) -> list[str]:
    """Spell out WebDataset's "shard-{000..127}.tar", and "{en,fr}.jsonl"."""
    if (found := _BRACES.search(pattern, start)) is None:
        return [pattern]
    low, high, words = found.groups()
    choices = words.split(",") if words else range(int(low), int(high) + 1)
    form = f"0{max(len(low), len(high))}" if low and low != str(int(low)) else ""
    tails = _spelt_out(pattern[found.end() :], 0)
    if not 0 < len(choices) * len(tails) <= _MOST_SHARDS:
        raise ConfigError(f"{pattern} must stand for 1 to {_MOST_SHARDS:,} shards, with the lower number first.")
    return [f"{pattern[: found.start()]}{choice:{form}}{tail}" for choice in choices for tail in tails]


def _existing_part(path: str) -> str:
    """A folder that is there may have brackets in its name, which are then no pattern."""
    while "://" not in path and not os.path.lexists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return "" if "://" in path else path


def _on_disk(reader: str, endings: Sequence[str], path: str) -> list[Shard]:
    existing = _existing_part(path)
    if existing == path:
        names = _of_folder(reader, endings, path, list(_walk(path, set()))) if os.path.isdir(path) else [path]
    else:
        pattern = path[len(existing) :]
        matches = glob.glob(glob.escape(existing) + pattern, recursive=True)
        chosen = [name for name in matches if not any(map(_is_aside, name[len(existing) :].split(os.sep)))]
        # Spark names a folder of shards as one would a file. With "**", its files are matched themselves.
        chosen = [name for name in chosen if not ("**" in pattern and os.path.isdir(name))]
        if not chosen:
            folder, name = os.path.split(path)
            hint = did_you_mean(name, os.listdir(folder)) if os.path.isdir(folder) else ""
            raise DataError(f"{reader} finds nothing at {path}.{hint}")
        return [shard for name in sorted(chosen, key=in_natural_order) for shard in _on_disk(reader, endings, name)]
    try:
        return list(map(local_shard, names))
    except FileNotFoundError as error:
        raise DataError(f"The shard {error.filename} is a link to a file that is not there.") from None


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    """Follow links, and enter each folder once."""
    seen.add(os.path.realpath(folder))
    with os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if not entry.is_dir() or entry.name == _DELTA_LOG:
                yield entry.path
            elif not _is_aside(entry.name) and os.path.realpath(entry.path) not in seen:
                yield from _walk(entry.path, seen)


def _is_aside(name: str) -> bool:
    """Hidden files, and what Spark and macOS keep beside the data."""
    return name.startswith((".", "_SUCCESS", "_temporary", "_metadata", "_common_metadata", _DELTA_LOG, "__MACOSX"))


def _of_folder(reader: str, endings: Sequence[str], folder: str, paths: Sequence[str]) -> list[str]:
    if any(_DELTA_LOG in path for path in paths):
        raise DataError(
            f"{folder} holds a Delta Lake table, whose folder also keeps deleted and replaced rows. Pass the list of "
            "its present files, as from DeltaTable(path).file_uris()."
        )
    visible = [path for path in paths if not _is_aside(os.path.basename(path))]
    names = sorted((path for path in visible if path.lower().endswith(tuple(endings))), key=in_natural_order)
    if not names:
        others = {os.path.splitext(path)[1] for path in visible}
        raise DataError(
            f"{reader} finds no {endings[0]} file in {folder}. Endings there: {quoted(others)}. If shards have "
            "another ending, name them with a glob."
        )
    within = {name: name.partition(folder.partition("://")[2] or folder)[2].lower() for name in names}
    splits = {tuple(found[0][:3] for found in SPLIT_NAME.finditer(within[name])): name for name in names}
    if len(splits) > 1:
        first, second, *_ = splits.values()
        raise DataError(
            f"{first} and {second} look like two splits, and would be read as one. Choose one split with a glob or "
            "its folder. To read them all, use a glob that matches them all."
        )
    return names


def _at_url(reader: str, endings: Sequence[str], url: str) -> list[Shard]:
    require_extra("fsspec", "shards", "Reading a URL")
    from fsspec.core import url_to_fs

    try:
        filesystem, path = url_to_fs(url)
        if "*" in path.partition("?")[0]:
            names = sorted(filesystem.glob(path), key=in_natural_order)
        elif url.partition("?")[0].lower().endswith(tuple(endings)) or not filesystem.isdir(path):
            names = [path]
        else:
            names = _of_folder(reader, endings, url, filesystem.find(path))
        shards = for_each(partial(remote_shard, filesystem), [filesystem.unstrip_protocol(name) for name in names])
    except DataError:
        raise
    except (OSError, ValueError) as error:
        cause = error.__cause__ or error
        raise DataError(without_secrets(f"{reader} cannot read {url}: {type(cause).__name__}: {cause}")) from error
    if not shards:
        raise DataError(f"{reader} finds nothing at {without_secrets(url)}.")
    return shards
