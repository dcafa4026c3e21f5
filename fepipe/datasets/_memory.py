"""Datasets whose columns are in memory or mapped into it."""

import copy
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from fepipe._core.blame import did_you_mean, quoted
from fepipe._core.files import PathLike
from fepipe._core.values import Keys, is_from
from fepipe.datasets._base import Dataset, SplitSize, digest_of
from fepipe.datasets._columns import Column, SparseRows, is_numeric, pack
from fepipe.datasets._paths import existing_path
from fepipe.datasets._splitting import choose_parts
from fepipe.datasets._summary import DatasetSummary, KeySummary, summarize_values
from fepipe.errors import ConfigError, DataError, MissingKeyError


def distinct_keys(**keys: object) -> None:
    if not all(isinstance(key, str) and key for key in keys.values()) or len(set(keys.values())) < len(keys):
        given = ", ".join(f"{name}={key!r}" for name, key in keys.items())
        raise ConfigError(f"Each key must be text and differ from the others, but got {given}.")


def _column(key: object, values: Any) -> Column:
    if not isinstance(key, str):
        raise ConfigError(f"A dataset's keys must be text, but one is {key!r}. Name the column, as in 'x'.")
    if is_from("scipy", values) and hasattr(values, "tocsr"):
        return Column(SparseRows(values))
    if hasattr(values, "dense_shape") or "sparse" in str(getattr(values, "layout", "")):
        raise ConfigError(f"The key {key!r} is a sparse tensor. Make it dense, or pass a SciPy sparse matrix.")
    if is_from("torch", values) and hasattr(values, "detach"):
        values = values.detach().cpu()
    if is_from("pandas", values):
        values = values.to_numpy()
    if "numpy.ma" in sys.modules and isinstance(values, np.ma.MaskedArray):
        raise ConfigError(
            f"The key {key!r} is a masked array, whose mask a batch would lose. Pass array.filled(value)."
        )
    if isinstance(values, Sequence) and not (isinstance(values, str | bytes) or hasattr(values, "__array__")):
        return Column(pack(list(values)))
    if not hasattr(values, "__array__") or not np.ndim(values):
        raise ConfigError(
            f"The key {key!r} must be an array or a list of values, but is of type {type(values).__name__}."
        )
    array = values if isinstance(values, np.memmap) else np.asarray(values)
    if array.ndim > 1 and array.dtype.kind == "O":
        # A table with both bool and float columns, as from pandas.get_dummies, comes as objects.
        numbers = pack(array.ravel().tolist())
        array = numbers.reshape(array.shape) if is_numeric(numbers) else array
    return Column(pack(array.tolist()) if array.ndim == 1 and array.dtype.kind in "OUT" else array)


class StoredDataset(Dataset):
    """A dataset that holds its samples as columns, from which a Pipeline takes many at once."""

    def __init__(self, columns: dict[str, Column]) -> None:
        if not columns:
            raise DataError(f"{type(self).__name__} needs at least one key, as in {{'x': images}}, but has none.")
        self.stored_columns = columns
        self._length = len(next(iter(columns.values())))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        """Return a sample for a number, a list of samples for a slice, and a column for a key."""
        return self._column(index).values() if isinstance(index, str) else super().__getitem__(index)

    def _item_at(self, index: int, rng_key: int) -> Keys:
        return {key: column[index] for key, column in self.stored_columns.items()}

    def __setitem__(self, index: int | str, value: object) -> None:
        """Replace a sample, or add or replace a column."""
        if isinstance(index, str):
            column = _column(index, value)
            if len(column) != len(self):
                raise DataError(f"The key {index!r} needs {len(self)} values, one per sample, but got {len(column)}.")
            self.stored_columns[index] = column
            return
        position = self._position(index)
        if not isinstance(value, Mapping) or set(value) != set(self.stored_columns):
            found = f"has {quoted(value)}" if isinstance(value, Mapping) else f"is of type {type(value).__name__}"
            raise DataError(
                f"Sample {position} must be a dict with the keys {quoted(self.stored_columns)}, but {found}. "
                "Add a key to all samples with dataset[key] = values."
            )
        for key, column in self.stored_columns.items():
            column[position] = value[key]

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.stored_columns = {key: column.copy() for key, column in self.stored_columns.items()}
        return twin

    def summary(self) -> DatasetSummary:
        return DatasetSummary(len(self), {key: _summarize(column) for key, column in self.stored_columns.items()})

    def _column(self, key: str) -> Column:
        if key not in self.stored_columns:
            raise MissingKeyError(
                f"This {type(self).__name__} has no key {key!r}. "
                f"Its keys are {quoted(self.stored_columns)}.{did_you_mean(key, self.stored_columns)}"
            )
        return self.stored_columns[key]

    def stored_values(self, key: str) -> np.ndarray | list[object]:
        return self._column(key).values()

    def restrict_to_rows(self, indices: np.ndarray) -> None:
        """Drop all samples but these."""
        self.stored_columns = {key: column.take(indices) for key, column in self.stored_columns.items()}
        self._length = len(indices)

    def _split(self, fractions: tuple[SplitSize, ...], seed: int | None, stratify: str | None) -> list[Self]:
        chosen = choose_parts(fractions, len(self), seed, None if stratify is None else self.class_numbers_of(stratify))
        parts = [copy.copy(self) for _ in chosen]
        for part, indices in zip(parts, chosen, strict=True):
            part.restrict_to_rows(indices)
        self.restrict_to_rows(np.delete(np.arange(len(self)), np.concatenate(chosen)))
        return parts

    def class_numbers_of(self, key: str) -> np.ndarray:
        """Number the distinct values of a key from 0, and return each sample's number."""
        values = self._column(key).values()
        if isinstance(values, np.ndarray):
            return np.unique(values, axis=0 if values.ndim > 1 else None, return_inverse=True)[1].ravel()
        numbers: dict[str, int] = {}
        return np.array([numbers.setdefault(repr(value), len(numbers)) for value in values])

    def content_fingerprint(self) -> str | None:
        return digest_of([(key, self.stored_columns[key].fingerprint()) for key in sorted(self.stored_columns)])


def _summarize(column: Column) -> KeySummary:
    if len(column) and (column.is_array or isinstance(column.store, SparseRows)):
        first = column[0]
        unique = None if np.ndim(first) else len(np.unique(column.values()))
        return KeySummary(first.dtype.name, list(first.shape), unique)
    return summarize_values(column[index] for index in range(len(column)))


class NumpyDataset(StoredDataset):
    """Samples from a dict of equally long arrays, lists or SciPy sparse matrices, or from a pandas DataFrame.

    Your arrays are neither copied nor written. A memory-mapped array stays mapped, also after a split and in workers.
    A row of a sparse matrix comes dense. A value may nest lists and dicts 100 deep.

    These work here, and for the Pickle, CSV, Dir and LabeledDir datasets:

    | Code | Effect |
    |---|---|
    | `data[0]`, `data[:5]` | a sample as a new dict, or a list of them |
    | `data["y"]` | a column: a read-only array, or a list for text and ragged values |
    | `data["weight"] = values` | adds or replaces a column |
    | `data[0] = sample` | replaces a sample, in this dataset only |
    """

    def __init__(self, data: Mapping[str, Any]) -> None:
        is_frame = is_from("pandas", data) and hasattr(data, "columns")
        if not isinstance(data, Mapping) and not is_frame:
            raise ConfigError(
                "NumpyDataset takes a dict of arrays or lists, as in {'x': images, 'y': labels}, or a DataFrame, "
                f"but got a value of type {type(data).__name__}."
            )
        columns: dict[str, Column] = {}
        for name, values in data.items():
            key = str(name) if is_frame else name
            if key in columns:
                raise DataError(f"The DataFrame has two columns named {key!r}. Rename or drop one.")
            columns[key] = _column(key, values)
        if len({len(column) for column in columns.values()}) > 1:
            lengths = ", ".join(f"{key!r} has {len(column)}" for key, column in columns.items())
            raise DataError(f"Every key needs one value per sample, but the lengths differ: {lengths}.")
        super().__init__(columns)


def as_dataset(source: Any) -> Any:
    """Return a DataFrame as a NumpyDataset, and refuse a Series: pandas takes an index for a label, not a place."""
    if not is_from("pandas", source):
        return source
    if not hasattr(source, "columns"):
        raise ConfigError(f"A {type(source).__name__} is not a dataset. Wrap it, as in NumpyDataset({{'x': values}}).")
    return NumpyDataset(source)


class PickleDataset(NumpyDataset):
    """A pickled DataFrame. Loading a pickle can run any code, so use this only on files that you trust.

    Attributes:
        parent_path: the file's folder, for `ReadImage(parent_path=...)`.
    """

    def __init__(self, file_path: PathLike) -> None:
        import pandas as pd

        path = existing_path("PickleDataset", file_path, "file")
        try:
            frame = pd.read_pickle(path)
        except Exception as error:
            raise DataError(
                f"{path} cannot be read as a pickle ({type(error).__name__}: {error}). Write it with to_pickle."
            ) from error
        if not isinstance(frame, pd.DataFrame | Mapping):
            raise DataError(
                f"{path} holds a value of type {type(frame).__name__}, but PickleDataset needs a DataFrame."
            )
        super().__init__(frame)
        self.parent_path = os.path.dirname(path)
