"""The base of metrics, which keep a small tally for each dataset and merge them for the overall figure."""

import functools
from typing import Any

import numpy as np

from fepipe._core.keys import Names
from fepipe._estimator._data import Data
from fepipe._estimator._trace import Trace
from fepipe.backends import to_number


class Metric(Trace):
    """A figure over all samples of an epoch, which therefore does not depend on the batch size.

    A tally is a dict of numbers and arrays. Any two can be merged, in any order.
    """

    def __init__(self, true_key: str, pred_key: str, mode: Names, ds_id: Names, output_name: str, per_ds: bool) -> None:
        super().__init__((true_key, pred_key), output_name, mode, ds_id)
        self.true_key, self.pred_key, self.output_name, self.per_ds = true_key, pred_key, output_name, per_ds
        self._tallies: dict[str, dict[str, Any]] = {}

    def _tally(self, y_true: np.ndarray, y_pred: np.ndarray) -> dict[str, Any]:
        raise NotImplementedError

    def _merge(self, first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
        return {name: first[name] + second[name] for name in first}

    def _results(self, tally: dict[str, Any]) -> dict[str, Any]:
        """Return what to log, by key."""
        raise NotImplementedError

    def on_epoch_begin(self, data: Data) -> None:
        self._tallies = {}

    def on_batch_end(self, data: Data) -> None:
        tally = self._tally(to_number(data[self.true_key]), to_number(data[self.pred_key]))
        earlier = self._tallies.get(self.system.ds_id)
        self._tallies[self.system.ds_id] = tally if earlier is None else self._merge(earlier, tally)

    def on_epoch_end(self, data: Data) -> None:
        if self._tallies:
            data.update(self._results(functools.reduce(self._merge, self._tallies.values())))
        for ds_id, tally in self._tallies.items():
            if ds_id and self.per_ds:
                data.update({f"{key}|{ds_id}": value for key, value in self._results(tally).items()})

    def state_dict(self) -> dict[str, Any]:
        return {"tallies": self._tallies}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tallies = dict(state["tallies"])
