"""The Penn Treebank as prepared for language models (Mikolov and others, 2010)."""

from pathlib import Path
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.files import PathLike
from fepipe.datasets._memory import NumpyDataset
from fepipe.datasets._stock._source import reading
from fepipe.datasets._stock._table import SOURCES
from fepipe.errors import DataError

__all__ = ["load_data"]


def load_data(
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
