"""The built-in Trace that reports losses, monitored keys and times."""

import time
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fepipe._estimator._data import Data
from fepipe._estimator._trace import Trace
from fepipe.backends import get_lr, to_number
from fepipe.errors import DataError


class Monitor(Trace):
    """In training it reports the present batch's values. In eval and test it reports their mean over all samples."""

    _order = 0

    def __init__(self, keys: Collection[str]) -> None:
        super().__init__(outputs=sorted(keys))
        # For each dataset and key: the sum over its samples, and their count.
        self._totals: dict[str, dict[str, list[Any]]] = {}

    def on_begin(self, data: Data) -> None:
        self._run_start = time.perf_counter()
        if self.system.mode == "train":
            data.write_with_log("num_device", self.system.num_devices)
            if self.system.world_size > 1:
                data.write_with_log("ranks", self.system.world_size)
            data.write_with_log("logging_interval", self.system.log_steps or 0)
            data.write_with_log("seed", self.system.pipeline.seed)

    def on_epoch_begin(self, data: Data) -> None:
        self._totals = {}
        self._epoch_start = self._lap_start = time.perf_counter()
        self._lap_steps = 0

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        if system.mode != "train":
            if system.batch_size and not system.step_dropped:
                self._accumulate(data)
            return
        self._lap_steps += 1
        if system.is_logging_step:
            data.read_logs().update(self._of_the_batch(data))
            if system.global_step != 1:
                data.write_with_log("steps/sec", round(self._lap_steps / (time.perf_counter() - self._lap_start), 2))
            self._lap_start, self._lap_steps = time.perf_counter(), 0

    def _of_the_batch(self, data: Data) -> dict[str, Any]:
        size = self.system.batch_size
        values = {key: to_number(data[key]) for key in self.outputs if key in data and size}
        own = {key: value.mean(0) if self._by_sample(value) else value for key, value in values.items()}
        if self.system._exchange is None:
            return own
        parts, sizes = zip(*(part for part in self.system.gather((own, size)) if part[1]), strict=True)

        def mean(key: str) -> Any:
            values = [np.asarray(part.get(key)) for part in parts]
            fits = all(value.dtype.kind in "biuf" and value.shape == values[0].shape for value in values)
            return np.average(values, axis=0, weights=sizes) if fits else values[0]

        return {key: mean(key) for key in parts[0]}

    def _by_sample(self, value: np.ndarray) -> bool:
        return value.dtype.kind in "biuf" and value.shape[:1] == (self.system.batch_size,)

    def _accumulate(self, data: Data) -> None:
        totals, size = self._totals.setdefault(self.system.ds_id, {}), self.system.batch_size
        for key in self.outputs:
            if key in data:
                value = to_number(data[key])
                if value.dtype.kind not in "biuf":
                    raise DataError(f"{key!r} is monitored, so it must be a number, but it is {value.dtype}.")
                # Which of a value's axes is the batch's cannot be told when their sizes happen to agree, so only the
                # overall mean is the same at every batch size.
                total = totals.setdefault(key, [0.0, 0])
                total[0] += float(value.mean(dtype=np.float64)) * size
                total[1] += size

    def on_epoch_end(self, data: Data) -> None:
        if self.system.mode == "train":
            data.write_with_log("epoch_time(sec)", round(time.perf_counter() - self._epoch_start, 2))
        for key in self.outputs:
            found = {ds_id: totals[key] for ds_id, totals in self._totals.items() if key in totals}
            if found:
                data.write_with_log(key, sum(total for total, _ in found.values()) / sum(n for _, n in found.values()))
            for ds_id, (total, count) in found.items():
                if ds_id:
                    data.write_with_log(f"{key}|{ds_id}", total / count)

    def on_end(self, data: Data) -> None:
        if self.system.mode != "test":
            data.write_with_log("total_time(sec)", round(time.perf_counter() - self._run_start, 2))
            for model in self.system.network.models:
                if model.current_optimizer is not None:
                    data.write_with_log(f"{model.model_name}_lr", get_lr(model))

    def state_dict(self) -> dict[str, Any]:
        return {"totals": self._totals}

    def _pooled(self, own: dict[str, Any], states: Sequence[dict[str, Any]]) -> dict[str, Any]:
        pooled: dict[str, dict[str, list[Any]]] = {}
        for ds_id, totals in (entry for state in states for entry in state["totals"].items()):
            for key, (total, count) in totals.items():
                so_far = pooled.setdefault(ds_id, {}).get(key, [0.0, 0])
                pooled[ds_id][key] = [so_far[0] + total, so_far[1] + count]
        return {"totals": pooled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals = state["totals"]
