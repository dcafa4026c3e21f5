"""Traces that follow a value of each sample through a run, by label or sample by sample."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fepipe._core import checks
from fepipe._core.keys import Names, to_list
from fepipe._core.stateful import StateDict
from fepipe._estimator._data import Data
from fepipe._estimator._summary import Summary
from fepipe._estimator._trace import Trace
from fepipe.backends import to_number
from fepipe.errors import ShapeError
from fepipe.ops.tensorop._inner_keys import is_inner
from fepipe.traces._inner_data import DataWithInnerKeys
from fepipe.traces._metric import joined

_BOUNDS = {None: "", "std": " (mean ± std)", "range": " (min, mean, max)"}


class ValWithError(NamedTuple):
    """A value between two bounds, which `visualize_logs` draws as a bar."""

    y_min: float
    y: float
    y_max: float


class _Tracker(Trace):
    """Keeps a table for each mode and step. A row has one group's mean, deviation, least and greatest value."""

    def __init__(self, group: str, metric: str, mode: Names, ds_id: Names, outputs: str | None) -> None:
        name = outputs or f"{metric.removesuffix(':samples')}_by_{group}"
        super().__init__([group] if is_inner(metric) else [group, metric], name, mode, ds_id)
        self.group_key, self.metric_key = group, metric
        self._open: dict[str, list[list[np.ndarray]]] = {}
        self._tables: dict[str, dict[int, list[np.ndarray]]] = {}
        self._trusted_losses: set[int] = set()

    def inner_keys(self) -> list[str]:
        return [self.metric_key] if is_inner(self.metric_key) else []

    def on_begin(self, data: Data) -> None:
        if self.system.mode == "train":
            self._open, self._tables = {}, {}

    def on_epoch_begin(self, data: Data) -> None:
        self._open.pop(self.system.mode, None)

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        if system.step_dropped:
            return
        data = DataWithInnerKeys(data, system, self.inner_keys(), self._trusted_losses)
        groups, values = to_number(data[self.group_key]), to_number(data[self.metric_key])
        if not (groups.ndim and values.ndim and len(groups) == groups.size == values.size):
            raise ShapeError(
                f"{self.group_key!r} and {self.metric_key!r} must hold one value for each sample, but have the shapes "
                f"{groups.shape} and {values.shape}. For each sample's own loss, write it as in 'ce:samples'."
            )
        new = np.array(groups.ravel().tolist()), values.astype(np.float64).ravel()
        kept = self._open.get(system.mode, [[], []])
        self._open[system.mode] = [joined(pieces, [piece]) for pieces, piece in zip(kept, new, strict=True)]

    def on_epoch_end(self, data: Data) -> None:
        system = self.system
        if not (shares := list(filter(None, system.gather(self._open.pop(system.mode, None))))):
            return
        groups, values = (np.concatenate([piece for share in shares for piece in share[part]]) for part in (0, 1))
        values = values[groups.argsort(kind="stable")]
        names, counts = np.unique(groups, return_counts=True)
        starts = counts.cumsum() - counts
        with np.errstate(invalid="ignore"):
            means = np.add.reduceat(values, starts) / counts
            squares = np.add.reduceat((values - means.repeat(counts)) ** 2, starts)
            ends = (function.reduceat(values, starts) for function in (np.minimum, np.maximum))
            table = np.column_stack([means, np.sqrt(squares / np.maximum(counts - 1, 1)), *ends])
        self._tables.setdefault(system.mode, {})[system.progress.step] = [names, self._columns(table)]

    def _columns(self, table: np.ndarray) -> np.ndarray:
        return table

    def _points(self, tables: dict[int, list[np.ndarray]]) -> Iterator[tuple[object, str, int, object]]:
        """Yield the curve's name, the key, the step and the value of each point of one mode."""
        raise NotImplementedError

    def on_end(self, data: Data) -> None:
        curves: dict[object, Summary] = {}
        for mode, tables in self._tables.items():
            for name, key, step, value in self._points(tables):
                curves.setdefault(name, Summary(str(name))).history[mode][key][step] = value
        if curves:
            data.write_without_log(self.outputs[0], list(curves.values()))

    def state_dict(self) -> StateDict:
        return {"open": dict(self._open), "tables": {mode: dict(tables) for mode, tables in self._tables.items()}}

    def load_state_dict(self, state: StateDict) -> None:
        self._open = dict(state["open"])
        self._tables = {mode: dict(tables) for mode, tables in state["tables"].items()}


class LabelTracker(_Tracker):
    """Follow the mean of a value for each label. At the end it writes a Summary for each, which ImageSaver draws.

    Like InstanceTracker, it counts the samples of all processes, and keeps its history through a resume.

    Args:
        metric: a key with a number for each sample, or a loss's name and ":samples", as in "ce:samples".
        label_mapping: {name: label}. Other labels are left out.
        bounds: "std", "range", None, or several of them: the bar around each mean.
        outputs: by default "<metric>_by_<label>".
    """

    def __init__(
        self,
        label: str,
        metric: str,
        label_mapping: Mapping[str, Any] | None = None,
        bounds: str | Iterable[str | None] | None = "std",
        mode: Names = "eval",
        ds_id: Names = None,
        outputs: str | None = None,
    ) -> None:
        super().__init__(label, metric, mode, ds_id, outputs)
        self._names = {value: name for name, value in (label_mapping or {}).items()}
        self.bounds = [checks.one_of("bounds", kind, _BOUNDS) for kind in to_list(bounds) or [None]]

    def _points(self, tables: dict[int, list[np.ndarray]]) -> Iterator[tuple[object, str, int, object]]:
        for step, (labels, table) in tables.items():
            for label, (mean, deviation, least, greatest) in zip(labels.tolist(), table.tolist(), strict=True):
                bars = {"std": (mean - deviation, mean, mean + deviation), "range": (least, mean, greatest)}
                for kind in self.bounds if label in self._names or not self._names else ():
                    value = mean if kind is None else ValWithError(*bars[kind])
                    yield self._names.get(label, label), self.metric_key + _BOUNDS[kind], step, value


class InstanceTracker(_Tracker):
    """Follow a value for single samples. At the end it writes a Summary for each, which ImageSaver draws.

    Args:
        index: a key that names each sample, by number or text. One that comes twice in an epoch gets its mean.
        metric: as for LabelTracker.
        n_max_to_keep: how many samples to draw whose last value is highest or NaN, and `n_min_to_keep` lowest.
        list_to_keep: further samples to draw.
        epoch_frequency: record only one in this many epochs.
    """

    def __init__(
        self,
        index: str,
        metric: str,
        n_max_to_keep: int = 5,
        n_min_to_keep: int = 5,
        list_to_keep: Iterable[Any] | None = None,
        epoch_frequency: int = 1,
        mode: Names = "eval",
        ds_id: Names = None,
        outputs: str | None = None,
    ) -> None:
        super().__init__(index, metric, mode, ds_id, outputs)
        self.n_max_to_keep = checks.whole_number("n_max_to_keep", n_max_to_keep, 0)
        self.n_min_to_keep = checks.whole_number("n_min_to_keep", n_min_to_keep, 0)
        self.list_to_keep = [] if list_to_keep is None else list(list_to_keep)
        self.epoch_frequency = checks.whole_number("epoch_frequency", epoch_frequency)

    def on_batch_end(self, data: Data) -> None:
        if self.system.mode == "test" or self.system.epoch_idx % self.epoch_frequency == 0:
            super().on_batch_end(data)

    def _columns(self, table: np.ndarray) -> np.ndarray:
        return table[:, 0].copy()

    def _points(self, tables: dict[int, list[np.ndarray]]) -> Iterator[tuple[object, str, int, object]]:
        last: dict[object, float] = {}
        for names, means in tables.values():
            last.update(zip(names.tolist(), means.tolist(), strict=True))
        ranked = np.array(list(last))[np.argsort(list(last.values()), kind="stable")]
        chosen = [*ranked[::-1][: self.n_max_to_keep], *ranked[: self.n_min_to_keep], *self.list_to_keep]
        for step, (names, means) in tables.items():
            for row in np.flatnonzero(np.isin(names, chosen)):
                yield names[row].item(), self.metric_key, step, float(means[row])
