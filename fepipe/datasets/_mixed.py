"""A dataset that mixes the samples of several by weight."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe.datasets._base import Dataset, comes_in_turn, gives_batches, is_stream, item_of
from fepipe.datasets._memory import as_dataset
from fepipe.datasets._streams import as_stream
from fepipe.datasets._weighted import WeightedDataset
from fepipe.datasets._wrappers import ExtendDataset, InterleaveDataset
from fepipe.errors import ConfigError, DataError


class MixedDataset(Dataset):
    """Train on several sources at once, with every batch holding them in about the proportions of their weights.

    Each source is shuffled as it would be alone, continues from epoch to epoch, and starts again when it ends. An epoch
    has as many samples as all sources together. With a stream among them, it needs `max_steps` or
    `train_steps_per_epoch`. Other modes give each sample once, source by source, as indexing does. With several
    processes, either all of its members must be split by rank, or none.

    Args:
        datasets: datasets of single samples with the same keys: sharded ones, streams or any others.
        weights: a number above 0 for each. They need not add up to 1.
    """

    is_mix = True

    def __init__(self, datasets: Sequence[Any], weights: Sequence[float]) -> None:
        if not isinstance(datasets, list | tuple) or not datasets:
            raise ConfigError(f"MixedDataset needs a list of datasets, but got {datasets!r:.60}.")
        if isinstance(weights, Mapping) or np.shape(weights) != (len(datasets),):
            raise ConfigError(
                f"weights must be a list of {len(datasets)} numbers, one per dataset, but is {weights!r}."
            )
        self.datasets: list[Any] = [as_stream(as_dataset(member)) for member in datasets]
        self.weights = [checks.number("Each weight", weight, 1e-300, 1e300) for weight in weights]
        for number, member in enumerate(self.datasets):
            _require_mixable(number, member)
        self.is_stream = self.items_come_in_turn = any(map(is_stream, self.datasets))

    def __len__(self) -> int:
        return super().__len__() if self.is_stream else self.starts()[-1]

    def starts(self) -> list[int]:
        """Return the index of each source's first sample, and then the length."""
        return list(itertools.accumulate(map(len, self.datasets), initial=0))

    def _item_at(self, index: int, rng_key: int) -> object:
        starts = self.starts()
        number = bisect.bisect_right(starts, index) - 1
        return item_of(self.datasets[number], index - starts[number], rng_key)


def _require_mixable(number: int, member: Any) -> None:
    if is_stream(member) and not isinstance(member, MixedDataset):
        return
    is_indexed = hasattr(member, "__len__") and hasattr(member, "__getitem__") and not isinstance(member, str | Mapping)
    has_own_order = isinstance(member, MixedDataset | InterleaveDataset | ExtendDataset | WeightedDataset)
    if not is_indexed or has_own_order or gives_batches(member) or comes_in_turn(member):
        raise ConfigError(
            f"Member {number} of the MixedDataset is a {type(member).__name__}, which cannot be mixed. Give it plain "
            "datasets of single samples, and wrap any other iterable in StreamDataset."
        )
    if not len(member):
        raise DataError(f"Member {number} of the MixedDataset has no samples. Leave it out.")
