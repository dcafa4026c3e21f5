"""MIT's questions about films, with an entity tag for each word (Liu and others, 2013)."""

from collections.abc import Iterator
from itertools import groupby

from fepipe._core.files import PathLike
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._source import reading
from fepipe.datasets._stock._table import SOURCES
from fepipe.errors import DataError

__all__ = ["load_data"]


class _Vocabulary(set[str]):
    """A set that is gone through in sorted order, so that every process numbers the words alike."""

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(super().__iter__()))


def load_data(root_dir: PathLike | None = None) -> tuple[NumpyDataset, NumpyDataset, set[str], set[str]]:
    """Return training and evaluation data, and the sets of all words and tags. Nothing is downloaded.

    `x` is a sentence, and `y` the list of its words' tags.
    """
    source, parts, words, tags = SOURCES["mitmovie_ner"], [], _Vocabulary(), _Vocabulary()
    for path in source.fetch(source.checksums, source.folder(root_dir), None):
        with reading(path), path.open(encoding="utf-8-sig") as file:
            lines = [line.split() for line in file]
        if wrong := [number for number, line in enumerate(lines, 1) if len(line) not in (0, 2)]:
            raise DataError(f"Line {wrong[0]} of {path} must be a tag and a word, or be empty.")
        sentences = [list(zip(*group, strict=True)) for has_words, group in groupby(lines, bool) if has_words]
        if not sentences:
            raise DataError(f"{path} holds no sentence. Fetch it again.")
        parts.append(NumpyDataset({"x": [" ".join(x) for _, x in sentences], "y": [list(y) for y, _ in sentences]}))
        tags.update(line[0] for line in lines if line)
        words.update(line[1] for line in lines if line)
    return parts[0], parts[1], words, tags
