"""The base of metrics, which keep a small tally for each dataset and merge them for the overall figure."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.keys import Names
from fepipe._estimator._data import Data
from fepipe._estimator._trace import Trace
from fepipe._estimator._warmup import name_samples
from fepipe.backends import to_number
from fepipe.backends._registry import tensors_of
from fepipe.errors import DataError

Tally = dict[str, Any]


def _sum(first: Any, second: Any) -> Any:
    """Add counts. Those by class may differ in length, where a batch lacks the last classes."""
    if np.ndim(first) == 1 and len(first) != len(second):
        length = max(len(first), len(second))
        first, second = (np.pad(counts, (0, length - len(counts))) for counts in (first, second))
    return first + second


class Metric(Trace):
    """A figure over all samples of an epoch, which therefore does not depend on the batch size.

    A tally is a dict of numbers and arrays. Any two can be merged, in any order.
    """

    def __init__(self, true_key: str, pred_key: str, mode: Names, ds_id: Names, output_name: str, per_ds: bool) -> None:
        super().__init__((true_key, pred_key), output_name, mode, ds_id)
        self.true_key = true_key
        self.pred_key = pred_key
        self.output_name = output_name
        self.per_ds = checks.flag("per_ds", per_ds)
        self._tallies: dict[str, Tally] = {}
        # Where the framework of the present prediction keeps channels and classes.
        self._channel_axis = -1

    def _tally(self, y_true: np.ndarray, y_pred: np.ndarray) -> Tally:
        raise NotImplementedError

    def _merge(self, first: Tally, second: Tally) -> Tally:
        return {name: _sum(first[name], second[name]) for name in first}

    def _review(self, tally: Tally) -> None:
        """Look once at the whole epoch's tally, to warn of what is amiss."""

    def _results(self, tally: Tally) -> dict[str, Any]:
        """Return what to log, by key."""
        raise NotImplementedError

    def _numbers(self, data: Data, key: str) -> np.ndarray:
        array = to_number(data[key])
        if array.dtype.kind not in "biuf" or not array.ndim:
            found = f"it is {array.dtype} of shape {array.shape}"
            raise DataError(
                f"{key!r} must hold numbers for each sample, but {found}. Map names to class numbers first."
            )
        return array

    def on_begin(self, data: Data) -> None:
        self._tallies = {}

    def on_epoch_begin(self, data: Data) -> None:
        self._tallies = {}

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        if system.step_dropped:
            return
        self._channel_axis = tensors_of(data[self.pred_key]).channel_axis
        try:
            tally = self._tally(self._numbers(data, self.true_key), self._numbers(data, self.pred_key))
        except DataError as error:
            if hasattr(error, "rows") and system._delivery is not None:
                name_samples(error, system._delivery, f"at {system.mode} batch {system.batch_idx}")
            raise
        earlier = self._tallies.get(system.ds_id)
        self._tallies[system.ds_id] = tally if earlier is None else self._merge(earlier, tally)

    def on_epoch_end(self, data: Data) -> None:
        if self._tallies:
            overall = functools.reduce(self._merge, self._tallies.values())
            self._review(overall)
            data.update(self._results(overall))
        for ds_id, tally in self._tallies.items():
            if ds_id and self.per_ds:
                data.update({f"{key}|{ds_id}": value for key, value in self._results(tally).items()})

    def state_dict(self) -> dict[str, Any]:
        return {"tallies": dict(self._tallies)}

    def _pooled(self, own: dict[str, Any], states: Sequence[dict[str, Any]]) -> dict[str, Any]:
        pooled: dict[str, Tally] = {}
        for ds_id, tally in (entry for state in states for entry in state["tallies"].items()):
            pooled[ds_id] = self._merge(pooled[ds_id], tally) if ds_id in pooled else tally
        return {"tallies": pooled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tallies = dict(state["tallies"])
