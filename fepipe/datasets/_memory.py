"""Datasets whose columns are in memory or mapped into it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fepipe.datasets._base import ColumnDataset


class NumpyDataset(ColumnDataset):
    """A dict of equally long arrays or lists."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self._columns = dict(data)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self._columns[index]
        return {key: column[index] for key, column in self._columns.items()}

    def _keys(self) -> list[str]:
        return list(self._columns)

    def _gather(self, key: str, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray] | list[Any]:
        column = self._columns[key]
        if isinstance(column, np.ndarray) and column.dtype.kind in "biufc":
            return column, indices
        return [column[index] for index in indices.tolist()]
