"""Datasets of file paths, found in a folder."""

import copy
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import did_you_mean, quoted, warn
from fepipe._core.files import PathLike
from fepipe._core.values import Keys
from fepipe.datasets._base import Dataset, SplitSize, digest_of
from fepipe.datasets._columns import Column, Texts, is_numeric, pack
from fepipe.datasets._listing import list_files
from fepipe.datasets._memory import StoredDataset, distinct_keys
from fepipe.datasets._paths import SPLIT_NAME, existing_path, in_natural_order
from fepipe.datasets._strings import Strings
from fepipe.datasets._summary import DatasetSummary, KeySummary
from fepipe.errors import ConfigError, DataError, LabelError

Extensions = str | Sequence[str] | None


def _relative_paths(files: Mapping[str, Strings]) -> Iterable[str]:
    for folder, names in files.items():
        prefix = os.path.join(folder, "")
        yield from (prefix + name for name in names)


class DirDataset(StoredDataset):
    """The absolute paths of the files in a folder, sorted. `ReadImage` turns such a path into pixels.

    - Without `file_extension`, all image formats count as one kind of file, and so do all sounds and all videos. Notes,
      scripts and archives beside the samples are left out. Two kinds that may both be samples, such as `.png` and
      `.npy`, raise an error. So does a folder with no samples.
    - Stray files are always left out: hidden files and folders, `__MACOSX`, `Thumbs.db`, editors' backups and READMEs.
    - Links are followed. Each folder is listed once, under its own name if it has one there.

    Args:
        file_extension: one or more endings, in any letter case. It is needed where several kinds may be samples.

    Attributes:
        ignored: how many files of each kind were left out.
    """

    def __init__(
        self, root_dir: PathLike, data_key: str = "x", file_extension: Extensions = None, recursive_search: bool = True
    ) -> None:
        distinct_keys(data_key=data_key)
        root = existing_path("DirDataset", root_dir, "folder")
        files, self.ignored = list_files(root, file_extension, recursive_search)
        super().__init__({data_key: Column(Texts(sorted(_relative_paths(files)), os.path.join(root, "")))})

    def summary(self) -> DatasetSummary:
        return replace(super().summary(), ignored_files=self.ignored or None)


class LabeledDirDataset(StoredDataset):
    """File paths with labels, from a folder that has a subfolder for each class, as in `photos/cat/001.jpg`.

    Files are found as by `DirDataset`. Each folder that holds some is a class, named by its relative path. Files
    directly in the root and empty folders are left out, with a warning. Folders that look like splits, such as
    `train/cat` and `test/cat`, raise an error unless `label_mapping` makes them classes.

    Args:
        label_mapping: the label of each class name. The default numbers the sorted names from 0, in numeric order
            if all of them are numbers. Names such as `c2` and `c10` go in text order, with a warning.
        file_extension: one or more endings, in any letter case. It is needed where several kinds may be samples.

    Attributes:
        mapping: the label of each class name. Pass it as `label_mapping` for the other splits. A Pipeline raises an
            error for splits whose mappings disagree.
        ignored: how many files of each kind were left out.
    """

    def __init__(
        self,
        root_dir: PathLike,
        data_key: str = "x",
        label_key: str = "y",
        label_mapping: Mapping[str, object] | None = None,
        file_extension: Extensions = None,
    ) -> None:
        distinct_keys(data_key=data_key, label_key=label_key)
        root = existing_path("LabeledDirDataset", root_dir, "folder")
        listing, self.ignored = list_files(root, file_extension, classes=True)
        files = {folder: names for folder, names in listing.items() if folder and names}
        if not files:
            raise DataError(
                f"{root} has files, but no class folders that hold any. "
                "Name the folder above the class folders, or use DirDataset for files without labels."
            )
        if loose := listing[""]:
            self.ignored["outside the class folders"] = len(loose)
            warn(f"{len(loose)} file(s) directly in {root}, such as {loose.at(0)!r}, have no class and are left out.")
        names = [_class_name(folder) for folder in files]
        if label_mapping is None:
            _refuse_splits(root, names)
            _warn_of_empty_classes(root, listing)
            self.mapping: dict[str, Any] = {name: label for label, name in enumerate(_in_order(root, names))}
        else:
            self.mapping = _checked_mapping(root, label_mapping, names)
        self._label_key = label_key
        labels = [self.mapping[name] for name in names]
        classes = np.repeat(np.arange(len(files)), [len(inside) for inside in files.values()])
        packed = pack(labels)
        label_store = packed[classes] if is_numeric(packed) else pack([labels[place] for place in classes.tolist()])
        paths = Texts(_relative_paths(files), os.path.join(root, ""))
        super().__init__({data_key: Column(paths), label_key: Column(label_store)})

    def summary(self) -> DatasetSummary:
        return replace(
            super().summary(),
            num_classes=len(set(map(repr, self.mapping.values()))),
            class_key=self._label_key,
            class_key_mapping=dict(self.mapping),
            ignored_files=self.ignored or None,
        )


def _class_name(folder: object) -> str:
    # macOS stores accents apart from their letters, which would make one name two classes.
    return unicodedata.normalize("NFC", str(folder)).replace("\\", "/")


def _in_order(root: str, names: list[str]) -> list[str]:
    as_text = sorted(set(names))
    by_number = sorted(as_text, key=in_natural_order)
    if all(name.isdecimal() for name in names):
        return by_number
    for first, second in zip(as_text, by_number, strict=True):
        if first != second:
            warn(
                f"The classes in {root} are labelled in text order, so {first!r} comes before {second!r}. "
                "Pass label_mapping= to choose the labels, or pad the numbers with zeros."
            )
            break
    return as_text


def _warn_of_empty_classes(root: str, files: Mapping[str, Strings]) -> None:
    parents = {os.path.dirname(folder) for folder in files}
    if empty := [folder for folder, names in files.items() if not names and folder not in parents]:
        warn(
            f"These folders in {root} hold no samples and get no label: {quoted(empty[:10])}. "
            "If they are classes, pass label_mapping= so that the others keep their labels."
        )


def _refuse_splits(root: str, names: list[str]) -> None:
    """Refuse folders that differ only in the name of a split, such as train/cat and test/cat, or cat and val/cat."""
    last_with: dict[tuple[str, ...], str] = {}
    for name in sorted({*names, *(name.partition("/")[0] for name in names)}):
        rest = tuple(filter(None, SPLIT_NAME.sub("", name.lower()).split("/")))
        other = last_with.get(rest, name)
        last_with[rest] = name
        differ = SPLIT_NAME.findall(other.lower()) != SPLIT_NAME.findall(name.lower())
        if differ and not name.startswith(f"{other}/"):
            raise DataError(
                f"The folders {other!r} and {name!r} in {root} look like splits, which would be trained on as "
                "classes. Give each split a dataset of its own, or pass label_mapping= if they are classes."
            )


def _checked_mapping(root: str, label_mapping: Mapping[str, object], names: list[str]) -> dict[str, object]:
    if not isinstance(label_mapping, Mapping):
        raise ConfigError(f"label_mapping must be a dict from class name to label, but is {label_mapping!r}.")
    mapping = {_class_name(name): label for name, label in label_mapping.items()}
    if unknown := [name for name in names if name not in mapping]:
        raise LabelError(
            f"label_mapping has no label for the class folder(s) {quoted(unknown)} in {root}. "
            f"It knows {quoted(mapping)}.{did_you_mean(unknown[0], mapping)}"
        )
    return mapping


class SiameseDirDataset(Dataset):
    """Pairs of paths from class folders, labelled 1 if both are of one class and 0 if not.

    Sample i has file i on the left. Its partner is another file, chosen at random each time the sample is read. Files
    and classes are found as by `LabeledDirDataset`.

    Args:
        percent_matching_data: the chance of a matching pair, from 0 to 1. A file alone in its class has none.
    """

    def __init__(
        self,
        root_dir: PathLike,
        data_key_left: str = "x_a",
        data_key_right: str = "x_b",
        label_key: str = "y",
        percent_matching_data: float = 0.5,
        label_mapping: Mapping[str, object] | None = None,
        file_extension: Extensions = None,
    ) -> None:
        distinct_keys(data_key_left=data_key_left, data_key_right=data_key_right, label_key=label_key)
        self._left, self._right = data_key_left, data_key_right
        self._label_key = label_key
        self.percent_matching_data = checks.number("percent_matching_data", percent_matching_data, 0, 1)
        self.pair_up_files(LabeledDirDataset(root_dir, data_key_left, label_key, label_mapping, file_extension))

    def pair_up_files(self, files: LabeledDirDataset) -> Self:
        """Draw the pairs from these files from now on."""
        classes = files.class_numbers_of(self._label_key)
        sizes = np.bincount(classes)
        if len(sizes) < 2 and self.percent_matching_data < 1:
            raise DataError(f"Pairs that differ need two classes, but these {len(files)} files are in one class.")
        if sizes.max() < 2 and self.percent_matching_data > 0:
            raise DataError(f"Pairs that match need a class with two files, but all {len(files)} classes have one.")
        self._files, self._classes = files, classes
        self._by_class = np.argsort(classes, kind="stable")
        self._starts = np.concatenate([[0], sizes.cumsum()])
        return self

    def __len__(self) -> int:
        return len(self._files)

    def _item_at(self, left: int, rng_key: int) -> Keys:
        start, end = self._starts[self._classes[left] :][:2]
        matching = np.random.random() < self.percent_matching_data and end - start > 1
        if matching:
            right = self._by_class[np.random.randint(start, end - 1)]
            right = self._by_class[end - 1] if right == left else right
        else:
            right = self._by_class[(end + np.random.randint(len(self) - (end - start))) % len(self)]
        paths = self._files.stored_columns[self._left]
        return {self._left: paths[left], self._right: paths[int(right)], self._label_key: np.int64(matching)}

    def one_shot_trial(self, n: int) -> tuple[list[str], list[str]]:
        """Return one random path `n` times, and paths of `n` classes, of which only the first is of its class."""
        groups = [group for group in np.split(self._by_class, self._starts[1:-1]) if len(group)]
        own, *others = sorted(map(groups.__getitem__, np.random.permutation(len(groups))), key=lambda g: len(g) < 2)
        if len(own) < 2:
            raise DataError("A trial needs a class with two files, but each file is alone in its class.")
        rivals = np.random.choice(len(others), checks.whole_number("n", n, 2, len(groups)) - 1, replace=False)
        rows = [*np.random.choice(own, 2, replace=False), *(np.random.choice(others[rival]) for rival in rivals)]
        anchor, *candidates = (self._files[row][self._left] for row in rows)
        return [anchor] * n, candidates

    def summary(self) -> DatasetSummary:
        files = self._files.summary()
        paths = files.keys[self._left]
        keys = {self._left: paths, self._right: paths, self._label_key: KeySummary("int64", [], 2)}
        return replace(files, keys=keys, class_key=None, class_key_mapping=None)

    def _split(self, fractions: tuple[SplitSize, ...], seed: int | None, stratify: str | None) -> list[Self]:
        rest = copy.copy(self._files)
        made = rest.split(*fractions, seed=seed, stratify=stratify)
        parts = [copy.copy(self).pair_up_files(files) for files in (made if len(fractions) > 1 else [made])]
        self.pair_up_files(rest)
        return parts

    def stored_values(self, key: str) -> np.ndarray | list[object]:
        """As for `split`, the label key stands for the class of the left file."""
        return self._files.stored_values(key)

    def content_fingerprint(self) -> str | None:
        return digest_of(self._files.content_fingerprint(), self._right, self.percent_matching_data)
