"""The built-in Trace that reports losses, monitored keys and times."""

import math
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from fepipe._core.blame import warn
from fepipe._core.stateful import StateDict
from fepipe._core.weighted import Weighted
from fepipe._estimator._data import Data
from fepipe._estimator._system import System
from fepipe._estimator._trace import Trace, TraceOrder
from fepipe.backends import get_lr, to_number
from fepipe.errors import DataError

# For each dataset and key: the sum over its samples, and their count.
_Totals = dict[str, dict[str, Weighted[float]]]
# For each key of one batch: its mean, and what that weighs.
_Means = dict[str, tuple[np.ndarray, float]]


def flattened(values: Mapping[str, object], keys: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Yield those of the keys that are there. A dict, such as one of losses, gives "key/name" for each entry."""
    for key in keys:
        if key in values:
            if isinstance(value := values[key], Mapping):
                inner = {f"{key}/{name}": item for name, item in value.items()}
                yield from flattened(inner, inner)
            else:
                yield key, value


def require_numbers(values: Mapping[str, object], keys: Iterable[str]) -> dict[str, np.ndarray]:
    numbers = {key: to_number(value) for key, value in flattened(values, keys)}
    for key, value in numbers.items():
        if value.dtype.kind not in "biuf":
            raise DataError(f"{key!r} is monitored, so it must be a number, but it is {value.dtype}.")
    return numbers


def batch_weight(system: System, key: str) -> float:
    """Return what a value is a mean over: tokens or pixels if its op has said so, and otherwise samples."""
    result = system.phase.result
    weight = None if result is None else result.loss_weights.get(key)
    return system.batch_size if weight is None else float(to_number(weight))


def weighted_mean(parts: Sequence[tuple[np.ndarray, float]]) -> np.ndarray:
    """Values that cannot be averaged give the first."""
    values = [np.asarray(value) for value, _ in parts]
    weights = [weight for _, weight in parts]
    fits = all(value.dtype.kind in "biuf" and value.shape == values[0].shape for value in values)
    if len(parts) == 1 or not fits or not sum(weights):
        return parts[0][0]
    return np.asarray(np.average(values, axis=0, weights=weights))


def _added(*parts: Weighted[float] | None) -> Weighted[float]:
    present = [part for part in parts if part is not None]
    return Weighted(sum(part.total for part in present), sum(part.weight for part in present))


def _mean(summed: Weighted[float]) -> float:
    """The mean of nothing is NaN. A 0 would pass for the best loss."""
    return summed.total / summed.weight if summed.weight else math.nan


def _as_state(totals: _Totals) -> StateDict:
    return {"totals": {ds_id: {key: astuple(own) for key, own in keys.items()} for ds_id, keys in totals.items()}}


def _from_states(states: Sequence[StateDict]) -> _Totals:
    merged: _Totals = {}
    for state in states:
        for ds_id, keys in state["totals"].items():
            totals = merged.setdefault(ds_id, {})
            for key, entry in keys.items():
                totals[key] = _added(totals.get(key), Weighted(*entry))
    return merged


class Monitor(Trace):
    """In training it reports the present step's values. In eval and test it reports their mean over all the data."""

    run_order = TraceOrder.LOSSES

    def __init__(self, keys: Collection[str]) -> None:
        super().__init__(outputs=sorted(keys))
        self._totals: _Totals = {}
        self._batches_of_step: list[_Means] = []
        # The keys whose first axis is not the batch's, however long a later batch is.
        self._not_by_sample: set[str] = set()

    def on_begin(self, data: Data) -> None:
        self._run_start = time.perf_counter()
        if self.system.mode == "train":
            data.write_with_log("num_device", self.system.num_devices)
            data.update(self.system.strategy.describe())
            data.write_with_log("logging_interval", self.system.log_steps or 0)
            data.write_with_log("seed", self.system.pipeline.seed)

    def on_epoch_begin(self, data: Data) -> None:
        self._totals = {}
        if self.system.mode == "train":
            self._epoch_start = time.perf_counter()
            self._restart_interval()

    def _restart_interval(self) -> None:
        self._interval_start = time.perf_counter()
        self._interval_steps = 0

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        if system.phase.mode != "train":
            if system.batch_size and not system.step_dropped:
                self._accumulate(data)
            return
        self._interval_steps += system.progress.ends_step
        if not system.logging_steps.includes(system.progress):
            return
        if system.batch_size and (system.progress.ends_step or not system.step_dropped):
            self._batches_of_step.append(self._of_the_batch(data))
        if system.progress.ends_step:
            self._log_step(data)

    def _of_the_batch(self, data: Data) -> _Means:
        values = {key: to_number(value) for key, value in flattened(data, self.outputs)}
        self._not_by_sample |= {key for key, value in values.items() if not self._by_sample(value)}
        return {
            key: (value if key in self._not_by_sample else value.mean(0), batch_weight(self.system, key))
            for key, value in values.items()
        }

    def _log_step(self, data: Data) -> None:
        """Log the mean over the step's batches, on all ranks."""
        batches = [batch for own in self.system.gather(self._batches_of_step) for batch in own]
        self._batches_of_step = []
        for key in dict.fromkeys(key for batch in batches for key in batch):
            data.read_logs()[key] = weighted_mean([batch[key] for batch in batches if key in batch])
        if self.system.global_step != 1:
            seconds = time.perf_counter() - self._interval_start
            data.write_with_log("steps/sec", round(self._interval_steps / seconds, 2))
        self._restart_interval()

    def _by_sample(self, value: np.ndarray) -> bool:
        return value.dtype.kind in "biuf" and value.shape[:1] == (self.system.batch_size,)

    def _accumulate(self, data: Data) -> None:
        totals = self._totals.setdefault(self.system.ds_id, {})
        for key, value in require_numbers(data, self.outputs).items():
            # Which of a value's axes is the batch's cannot be told when their sizes happen to agree, so only the
            # overall mean is the same at every batch size.
            weight = batch_weight(self.system, key)
            totals[key] = _added(totals.get(key), Weighted(float(value.mean(dtype=np.float64)) * weight, weight))

    def on_epoch_end(self, data: Data) -> None:
        if self.system.mode == "train":
            data.write_with_log("epoch_time(sec)", round(time.perf_counter() - self._epoch_start, 2))
        for key in sorted({key for totals in self._totals.values() for key in totals}):
            found = {ds_id: totals[key] for ds_id, totals in self._totals.items() if key in totals}
            by_name = {key: _added(*found.values())} | {f"{key}|{ds_id}": own for ds_id, own in found.items() if ds_id}
            if blank := [name for name, summed in by_name.items() if not summed.weight]:
                warn(
                    f"{blank[0]!r} is NaN, because nothing in the {self.system.mode} data was scored: every target is "
                    "ignored or masked. Check the labels, also after truncation."
                )
            for name, summed in by_name.items():
                data.write_with_log(name, _mean(summed))

    def on_end(self, data: Data) -> None:
        if self.system.mode != "test":
            data.write_with_log("total_time(sec)", round(time.perf_counter() - self._run_start, 2))
            for model in self.system.network.models:
                if model.current_optimizer is not None:
                    data.write_with_log(f"{model.model_name}_lr", get_lr(model))

    def state_dict(self) -> StateDict:
        return _as_state(self._totals) | {"step": self._batches_of_step}

    def merge_states(self, own: StateDict, states: Sequence[StateDict]) -> StateDict:
        return own | _as_state(_from_states(states))

    def load_state_dict(self, state: StateDict) -> None:
        self._totals = _from_states([state])
        self._batches_of_step = list(state.get("step", ()))
