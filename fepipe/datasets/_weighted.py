"""A dataset whose samples are drawn by weight in training."""

import numpy as np

from fepipe.datasets._base import Indexable
from fepipe.datasets._per_sample import PerSample, class_numbers, values_for
from fepipe.datasets._wrappers import Revisited
from fepipe.errors import ConfigError, DataError


class WeightedDataset(Revisited):
    """Sample a dataset by weight in training, with replacement, for example to balance its classes.

    An epoch keeps its length; wrap this in an ExtendDataset for another. The choices depend only on the seed, the epoch
    and the position, so a run can resume in mid-epoch. Other modes give each sample once, as do indexing and passes
    that are not shuffled, such as `scan`.

    The weights are read once, here, so split first. They must not change when a run resumes. No sample is loaded for
    them: a key works for a dataset with columns, a list of dicts, or a CombinedDataset of these. For any other, pass an
    array, as in `balance=dataset.targets`. This may be part of an InterleaveDataset, but not of a Combined, Batch or
    Mixed one.

    Args:
        weights: a number of at least 0 for each sample, or the key that holds them. They need not add up to 1.
        balance: in place of weights, each sample's class or the key that holds it. All classes are then equally likely.
    """

    is_drawn_by_weight = True

    def __init__(
        self, dataset: Indexable, weights: PerSample | None = None, *, balance: PerSample | None = None
    ) -> None:
        super().__init__(dataset)
        if self.items_are_batches or self.items_come_in_turn:
            raise ConfigError(
                f"A WeightedDataset needs single samples that it can read in any order, which this "
                f"{type(dataset).__name__} does not give."
            )
        if weights is not None and balance is None:
            self._weights = _checked(values_for("weights", weights, self.dataset))
        elif balance is not None and weights is None:
            classes = class_numbers("balance", values_for("balance", balance, self.dataset))
            self._weights = 1 / np.bincount(classes)[classes]
        else:
            raise ConfigError("WeightedDataset takes either weights or balance, as in balance='y'.")
        totals = np.cumsum(self._weights / self._weights.max())
        self._bounds_of_chances: np.ndarray = totals / totals[-1]

    @property
    def weights(self) -> np.ndarray:
        """Each sample's weight, read-only, as it was when this dataset was made."""
        return np.broadcast_to(self._weights, self._weights.shape)

    def chance_bounds(self) -> np.ndarray:
        """Return the samples' chances, added up to 1."""
        if len(self) != len(self._weights):
            raise DataError(
                f"A WeightedDataset has {len(self._weights)} weights, but its dataset now has {len(self)} samples. "
                "Split the data first, and wrap only the training part."
            )
        return self._bounds_of_chances


def _checked(values: np.ndarray) -> np.ndarray:
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise DataError(
            f"weights must be one number for each sample, but are {values.dtype.name} of shape {values.shape}. "
            "For classes, pass balance= instead."
        )
    weights = values.astype(np.float64)
    if (wrong := np.flatnonzero(np.isinf(weights) | (weights < 0))).size:
        raise DataError(f"weights must be finite and at least 0, but sample {wrong[0]} has {weights[wrong[0]]:g}.")
    if not weights.any():
        raise DataError("weights are all 0, so no sample could be chosen.")
    return weights
