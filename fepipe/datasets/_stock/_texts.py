"""The stock datasets of text. Each public function is the `load_data` of its name."""

import zipfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.files import PathLike
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._pickles import unpickle
from fepipe.datasets._stock._source import reading
from fepipe.datasets._stock._table import SOURCES
from fepipe.errors import DataError

_START, _UNKNOWN, _SHIFT = 1, 2, 3
_SEED = 113  # It gives the samples in Keras's order.


def imdb_review(
    max_len: int, vocab_size: int, *, root_dir: PathLike | None = None, mirror: str | None = None
) -> tuple[NumpyDataset, NumpyDataset]:
    """Return training and evaluation reviews: int64 words `x` (max_len,), and `y`, which is 1 for a positive one.

    As in Keras, 0 pads, 1 starts a review, and 2 is a word whose number is `vocab_size` or more. Of 25,000 reviews
    each, only those shorter than `max_len` are kept.
    """
    max_len, vocab_size = checks.whole_number("max_len", max_len), checks.whole_number("vocab_size", vocab_size, 3)
    source, order, parts = SOURCES["imdb_review"], np.random.RandomState(_SEED), []
    (path,) = source.fetch(source.checksums, source.folder(root_dir), mirror)
    for part in ("train", "test"):
        with reading(path), zipfile.ZipFile(path) as arrays, arrays.open(f"x_{part}.npy") as file:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
            reviews, labels = unpickle(file), np.load(arrays.open(f"y_{part}.npy"))
        kept = [row for row in order.permutation(len(reviews)) if len(reviews[row]) + 1 < max_len]
        if not kept:
            raise DataError(f"No review is shorter than max_len={max_len}. Raise it.")
        words = np.zeros((len(kept), max_len), np.int64)
        for padded, row in zip(words, kept, strict=True):
            padded[: len(reviews[row]) + 1] = [_START, *(word + _SHIFT for word in reviews[row])]
        parts.append(NumpyDataset({"x": np.where(words < vocab_size, words, _UNKNOWN), "y": labels[kept]}))
    return parts[0], parts[1]


class _Vocabulary(set[str]):
    """A set that is gone through in sorted order, so that every process numbers the words alike."""

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(super().__iter__()))


def mitmovie_ner(root_dir: PathLike | None = None) -> tuple[NumpyDataset, NumpyDataset, set[str], set[str]]:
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


def penn_treebank(
    root_dir: PathLike | None = None, seq_length: int = 64, return_text_path: bool = False, *, mirror: str | None = None
) -> tuple[Any, Any, Any, list[str]]:
    """Return training, evaluation and test data, and the sorted vocabulary. Each line ends in the word "<eos>".

    `x` is the int64 numbers of `seq_length` words in a row. Words that do not fill a last sample are left out.

    Args:
        return_text_path: give the three files' paths in place of the datasets.
    """
    checks.whole_number("seq_length", seq_length)
    source, texts = SOURCES["penn_treebank"], []
    paths = source.fetch(source.checksums, source.folder(root_dir), mirror)
    for path in paths:
        with reading(path), path.open(encoding="utf-8-sig") as lines:
            texts.append([word for line in lines if line.strip() for word in (*line.split(), "<eos>")])
    numbers = {word: number for number, word in enumerate(sorted(set(texts[0])))}

    def cut(path: Path, words: list[str]) -> NumpyDataset:
        if unknown := set(words) - set(numbers):
            raise DataError(f"{path} has the word {min(unknown)!r}, which the training text lacks.")
        if len(words) < seq_length:
            raise DataError(f"{path} has {len(words)} words, which is fewer than seq_length={seq_length}.")
        whole = words[: len(words) // seq_length * seq_length]
        return NumpyDataset({"x": np.array([numbers[word] for word in whole], np.int64).reshape(-1, seq_length)})

    train, evaluation, test = map(str, paths) if return_text_path else map(cut, paths, texts)
    return train, evaluation, test, list(numbers)


_SOURCES_OF = {"en": "az az_tr be be_ru gl gl_pt pt ru tr", "pt": "es fr he it ru"}
_OPTIONS = [f"{source}_to_{target}" for target, sources in _SOURCES_OF.items() for source in sources.split()]


def tednmt(
    root_dir: PathLike | None = None, translate_option: str = "az_to_en", *, mirror: str | None = None
) -> tuple[NumpyDataset, NumpyDataset, NumpyDataset]:
    """Return training, evaluation and test pairs of sentences, `source` and `target`.

    Args:
        translate_option: "az", "az_tr", "be", "be_ru", "gl", "gl_pt", "pt", "ru" or "tr" followed by "_to_en", or
            "es", "fr", "he", "it" or "ru" followed by "_to_pt". Of two source languages, only the first is evaluated.
    """
    first, second = checks.one_of("translate_option", translate_option, _OPTIONS).split("_to_")
    sides = {"train": first.replace("_", "-"), "dev": first[:2], "test": first[:2]}
    names = [f"datasets/{translate_option}/{side}.{part}" for part in sides for side in (sides[part], second)]
    texts, parts = [], []
    for origin, content in SOURCES["tednmt"].read(names, SOURCES["tednmt"].folder(root_dir), mirror).items():
        with reading(origin):
            texts.append([line.strip() for line in content.decode("utf-8-sig").removesuffix("\n").split("\n")])
    for name, sources, targets in zip(names[::2], texts[::2], texts[1::2], strict=True):
        if len(sources) != len(targets):
            raise DataError(f"{name} has {len(sources)} lines, but its translation has {len(targets)}.")
        pairs = [pair for pair in zip(sources, targets, strict=True) if all(pair)]
        if len(pairs) < len(sources):
            warn(f"{len(sources) - len(pairs)} line(s) of {name} or its translation are empty, and are left out.")
        parts.append(NumpyDataset({"source": [x for x, _ in pairs], "target": [y for _, y in pairs]}))
    return parts[0], parts[1], parts[2]


def wikitext_103(root_dir: PathLike | None = None, *, mirror: str | None = None) -> tuple[str, str, str]:
    """Return the paths of the training, evaluation and test Parquet files, for `ParquetDataset`. Their key is `text`.

    As in FastEstimator, the training file is the first half of the training set.
    """
    source = SOURCES["wikitext_103"]
    train, evaluation, test = map(str, source.fetch(source.checksums, source.folder(root_dir), mirror))
    return train, evaluation, test
