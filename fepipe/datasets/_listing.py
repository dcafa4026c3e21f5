"""List the files in a folder that are samples, and count the others."""

import os
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from fepipe._core.values import MEDIA_FAMILIES
from fepipe.datasets._strings import Strings
from fepipe.errors import ConfigError, DataError, printable

# What operating systems, file servers, archivers, browsers and editors leave behind, in lower case.
_LITTER_PREFIXES = (".", "~$")
_LITTER_NAMES = {
    *("thumbs.db", "ehthumbs.db", "ehthumbs_vista.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("__macosx", "icon\r", "@eadir", "#recycle", "lost+found", "__pycache__"),
}
# A folder of such a name may well be a class.
_LITTER_FILES = {stem + ending for stem in ("readme", "license", "licence") for ending in ("", ".txt", ".md")}
_LITTER_ENDINGS = ("~", "#", "zone.identifier", ".bak", ".tmp", ".swp", ".orig", ".part", ".crdownload", ".lnk")

_FAMILY_OF = {ending: family for family, endings in MEDIA_FAMILIES.items() for ending in endings.split()}
# Files that describe, make or pack samples. They are samples themselves only where there is little else.
_NOTES = {".txt", ".md", ".json", ".xml", ".csv", ".tsv", ".yaml", ".yml", ".xmp", ".aae", ".ini", ".log", ".html"}
_NOTES |= {".jsonl", ".xlsx", ".py", ".ipynb", ".sh", ".zip", ".tar", ".tgz", ".cache", ".md5", ".url"}
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF....WEBP|BM....\0\0\0\0", re.DOTALL)
_LITTER = "hidden or system"
_NO_EXTENSION = "no extension"
_LINKED = "links to folders that are listed"


def list_files(
    root: str, file_extension: str | Sequence[str] | None, recursive: bool = True, classes: bool = False
) -> tuple[dict[str, Strings], dict[str, int]]:
    """List files with these endings in any letter case. With none given, list the one kind of file that is a sample.

    With `classes`, folders are labels, so files directly in the root have no say in the kind. Return the sorted
    names by the folder's relative path ("" for the root), and counts of what was left out.
    """
    endings = _endings(file_extension)
    litter_endings = tuple(ending for ending in _LITTER_ENDINGS if not ending.endswith(endings))
    ignored: Counter[str] = Counter()
    by_kind: dict[str, dict[str, Strings]] = {}
    files: dict[str, Strings] = {}
    for folder, names in _walk(root, recursive, classes, litter_endings, ignored):
        wanted_names: list[str] = []
        groups: dict[str, list[str]] = {}
        for name in names:
            if endings and name.lower().endswith(endings):
                wanted_names.append(name)
            else:
                groups.setdefault(_extension(name) if endings else _kind(root, folder, name), []).append(name)
        files[folder] = Strings(wanted_names)
        for kind, group in groups.items():
            by_kind.setdefault(kind, {})[folder] = Strings(group)
    counts = {kind: sum(map(len, folders.values())) for kind, folders in sorted(by_kind.items())}
    if counts and not endings:
        inside = Counter({kind: count - len(by_kind[kind].get("", ())) for kind, count in counts.items()})
        chosen = _kind_of_samples(root, +inside if classes and +inside else counts, by_kind)
        files.update(by_kind[chosen])
        del counts[chosen]
    ignored.update(counts)
    if not any(files.values()):
        wanted = f" ending in {' or '.join(map(repr, endings))}" if endings else ""
        others = f"It has only {describe(+ignored)}." if +ignored else "Check the path."
        deeper = "" if recursive else " Its subfolders are not searched, since recursive_search is False."
        raise DataError(f"There are no files{wanted} to use in {root}. {others}{deeper}")
    in_order = sorted(files, key=lambda folder: folder.split(os.sep))
    return {folder: files[folder] for folder in in_order}, dict(+ignored)


def _kind_of_samples(root: str, counts: dict[str, int], by_kind: dict[str, dict[str, Strings]]) -> str:
    """Return the only kind that is not notes. Notes far more numerous than it may be the samples themselves."""
    most = max((count for kind, count in counts.items() if kind not in _NOTES), default=0)
    kinds = {kind: count for kind, count in counts.items() if kind not in _NOTES or count > 3 * most}
    if len(kinds) > 1:
        first, second = (kind for kind, _ in Counter(kinds).most_common(2))
        folder = max(by_kind[second])
        other = os.path.join(folder, by_kind[second][folder].at(0))
        endings = sorted({_extension(name) for names in by_kind[first].values() for name in names})
        example = "" if _NO_EXTENSION in endings else f" For the {first} files, that is file_extension={endings}."
        raise DataError(
            f"{root} holds several kinds of file that may be samples: {describe(kinds)}. "
            f"One of the {second} files is {other!r}. Move the stray files away. "
            f"Or pass file_extension= with the ending of the samples, or a list of their endings.{example}"
        )
    return next(iter(kinds))


def is_media(name: str) -> bool:
    return _extension(name) in _FAMILY_OF


def describe(counts: dict[str, int]) -> str:
    named = Counter(counts).most_common(6)
    rest = sum(counts.values()) - sum(count for _, count in named)
    return ", ".join(f"{count} ({kind})" for kind, count in named) + (f" and {rest} of other kinds" if rest else "")


def _endings(file_extension: str | Sequence[str] | None) -> tuple[str, ...]:
    if file_extension is None:
        return ()
    endings = file_extension if isinstance(file_extension, list | tuple | set) else [file_extension]
    if not endings or not all(isinstance(ending, str) for ending in endings):
        raise ConfigError(f"file_extension must be text such as '.png', or a list of them, but is {file_extension!r}.")
    return tuple(str(ending).lower().lstrip("*") for ending in endings)


def _extension(name: str) -> str:
    _, dot, extension = name.rpartition(".")
    return f".{extension.lower()}" if dot and extension.isalnum() and not extension.isdigit() else _NO_EXTENSION


def _kind(root: str, folder: str, name: str) -> str:
    extension = _extension(name)
    if extension == _NO_EXTENSION and os.access(path := os.path.join(root, folder, name), os.R_OK):
        with open(path, "rb") as file:
            return "image" if _IMAGE_START.match(file.read(12)) else extension
    return _FAMILY_OF.get(extension, extension)


def _walk(
    root: str, recursive: bool, classes: bool, litter_endings: tuple[str, ...], ignored: Counter[str]
) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder once, with its sorted file names. Links wait, so that a folder keeps its own name."""
    real_root = Path(root).resolve()
    seen: dict[Path, tuple[str, bool]] = {}
    waiting = deque([("", False)])
    while waiting:
        folder, linked = waiting.popleft()
        real = Path(root, folder).resolve()
        if real in seen or real in real_root.parents:
            first, first_linked = seen.get(real, ("", False))
            if classes and first_linked and Path(first) not in Path(folder).parents:
                raise DataError(
                    f"{first!r} and {folder!r} in {root} lead to one folder, whose files would have two classes. "
                    "Remove one of the links."
                )
            ignored[_LINKED] += 1
            continue
        seen[real] = folder, linked
        names, subfolders = _entries(os.path.join(root, folder), litter_endings, ignored)
        yield folder, names
        if not recursive:
            return
        for name in subfolders:
            inner = os.path.join(folder, name)
            if os.path.islink(os.path.join(root, inner)):
                waiting.append((inner, True))
            else:
                waiting.appendleft((inner, linked))


def _entries(path: str, litter_endings: tuple[str, ...], ignored: Counter[str]) -> tuple[list[str], list[str]]:
    """Return the sorted names of a folder's files and subfolders, and count its litter."""
    names, subfolders = [], []
    try:
        with os.scandir(path) as entries:
            for entry in entries:
                lowered = entry.name.lower()
                if lowered.startswith(_LITTER_PREFIXES) or lowered in _LITTER_NAMES:
                    ignored[_LITTER] += 1
                elif entry.is_dir():
                    subfolders.append(entry.name)
                elif lowered in _LITTER_FILES or lowered.endswith(litter_endings):
                    ignored[_LITTER] += 1
                elif entry.is_file() or entry.is_symlink():  # A broken link stays, so that reading it fails by name.
                    names.append(entry.name)
                else:
                    ignored[_LITTER] += 1
    except OSError as error:
        raise DataError(
            f"The folder {printable(path)} cannot be listed ({error}). Make it readable, or move it away."
        ) from error
    return sorted(names), sorted(subfolders)
