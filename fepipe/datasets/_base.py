"""What a Pipeline may ask of a built-in dataset, beyond `len` and indexing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

Sample = dict[str, Any]


class Dataset:
    """The base of the built-in datasets. Any other object with `__len__` and `__getitem__` works as well."""

    # Each item is a list of samples that makes one batch.
    _gives_batches = False
    # Items come in turn from one source: they are loaded in the calling thread, in order, and cannot be replayed.
    _sequential = False

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError

    def _visit(self, index: int, stream: int) -> Any:
        """Load an item for a Pipeline. `stream` is one random stream for the whole pass over the data."""
        return self[index]

    @contextmanager
    def _peeking(self) -> Iterator[None]:
        """Put back whatever is loaded within the block."""
        yield

    def _fingerprint(self) -> str | None:
        """Return a digest of the content that is the same in every process, or None if that cannot be told."""
        return None


class ColumnDataset(Dataset):
    """A dataset held key by key, from which a Pipeline takes many samples at once."""

    def _keys(self) -> list[str]:
        raise NotImplementedError

    def _gather(self, key: str, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray] | list[Any]:
        """Return a numeric column as (array, rows of it), with nothing copied, and any other as a list of values."""
        raise NotImplementedError
