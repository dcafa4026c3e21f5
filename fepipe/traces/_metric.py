"""The base of metrics, which keep a small tally for each dataset and merge them for the overall figure."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import add_context
from fepipe._core.keys import MODES, Names, runs_in, title
from fepipe._core.labels import checked_ignore_label
from fepipe._core.stateful import StateDict
from fepipe._core.values import Keys
from fepipe._estimator._data import Data
from fepipe._estimator._system import System
from fepipe._estimator._trace import Trace
from fepipe._estimator._warmup import name_samples
from fepipe.backends import to_number
from fepipe.backends._pairing import padding_mask
from fepipe.errors import ConfigError, DataError
from fepipe.ops._runner import ops_in
from fepipe.ops.tensorop import LossOp
from fepipe.schedule import _items_ever
from fepipe.traces._decisions import ClassAxis

Tally = dict[str, Any]


def _sum(first: Any, second: Any) -> Any:
    """Add counts, and join lists of kept arrays. Counts by class are shorter where a batch lacks the last classes."""
    if isinstance(first, list):
        return joined(first, second)
    if np.ndim(first) == 1 and len(first) != len(second):
        length = max(len(first), len(second))
        first, second = (np.pad(counts, (0, length - len(counts))) for counts in (first, second))
    return first + second


def joined(first: list[np.ndarray], second: list[np.ndarray]) -> list[np.ndarray]:
    """Keep a few pieces of falling size, so that neither the list nor the copying grows with every batch."""
    pieces = [*first, *second]
    while len(pieces) > 1 and len(pieces[-2]) <= len(pieces[-1]):
        pieces[-2:] = [np.concatenate(pieces[-2:])]
    return pieces


def losses_of(system: System) -> list[LossOp]:
    return [op for op in ops_in([*system.network.ops, *system.network.postprocessing]) if isinstance(op, LossOp)]


def alongside(trace: Trace, ops: Sequence[LossOp]) -> list[LossOp]:
    return [op for op in ops if any(runs_in(op, mode) for mode in trace.mode or ("eval",))]


def said_by_losses(trace: Trace, system: System, pred_key: str, name: str) -> Any:
    """Return the argument on which all losses of the very same prediction agree, or None."""
    ops = ops_in([*system.network.ops, *system.network.postprocessing])
    if sum(pred_key in writer.outputs for writer in (*ops, *_items_ever(system.traces))) > 1:
        return None
    losses = [op for op in losses_of(system) if op.inputs[:1] == [pred_key]]
    # A model may give logits only while it trains.
    said = {getattr(op, name, None) for op in alongside(trace, losses)} - {None}
    return said.pop() if len(said) == 1 else None


def ignored_by_losses(trace: Trace, system: System, pred_key: str, true_key: str) -> int | None:
    losses = [op for op in losses_of(system) if op.inputs[:2] == [pred_key, true_key]]
    labels = [getattr(op, "ignore_label", None) for op in alongside(trace, losses) or losses]
    said = sorted({label for label in labels if label is not None})
    if len(said) > 1:
        raise ConfigError(f"The losses of {pred_key!r} ignore the labels {said}. Pass ignore_label.")
    return said[0] if said else None


class EpochFigure(Trace):
    """Logs a figure over all samples of an epoch, under a name that no other such Trace has."""

    output_name: str

    def on_warm_up(self, system: System, values: Mapping[str, object]) -> None:
        for other in (trace for trace in system.traces if isinstance(trace, EpochFigure) and trace is not self):
            if other.output_name == self.output_name and self._runs_beside(other):
                raise ConfigError(
                    f"{title(self)} and {title(other)} both log {self.output_name!r}, so one would hide the other. "
                    "Give each its own output_name."
                )
        # A subclass may change the values before it passes them on.
        if type(self).on_batch_end.__module__.startswith("fepipe.") and values.keys() >= set(self.inputs):
            try:
                self._try_batch(system, values)
            except Exception as error:
                add_context(error, f"Raised in {title(self)}.")
                raise

    def _try_batch(self, system: System, values: Mapping[str, object]) -> None:
        """Raise if this batch cannot be scored. Count nothing."""
        raise NotImplementedError

    def _runs_beside(self, other: Trace) -> bool:
        return self.ds_id == other.ds_id and any(runs_in(self, mode) and runs_in(other, mode) for mode in MODES)


class Tallying(EpochFigure):
    """Keeps a tally for each dataset, so that its figure does not depend on the batch size.

    A tally is a dict of numbers and arrays. Any two can be merged, in any order.
    """

    def __init__(
        self, inputs: Names, mode: Names, ds_id: Names, output_name: str, per_ds: bool, direction: str
    ) -> None:
        super().__init__(inputs, output_name, mode, ds_id, direction=direction)
        self.output_name = output_name
        self.per_ds = checks.flag("per_ds", per_ds)
        self._tallies: dict[str, Tally] = {}

    def _settle(self, system: System) -> None:
        """Take from the Network how the inputs are to be read."""

    def _tally_of(self, values: Mapping[str, object]) -> Tally:
        raise NotImplementedError

    def _merge(self, first: Tally, second: Tally) -> Tally:
        return {name: _sum(first.get(name, 0), second.get(name, 0)) for name in first | second}

    def _refuse(self, tally: Tally) -> None:
        """Raise if the predictions of the warm-up's batch, or of the whole epoch, cannot be read."""

    def _review(self, tally: Tally) -> None:
        """Look once at the whole epoch's tally, to warn of what is amiss."""

    def _results(self, tally: Tally) -> Keys:
        """Return what to log, by key."""
        raise NotImplementedError

    def _try_batch(self, system: System, values: Mapping[str, object]) -> None:
        self._settle(system)
        self._refuse(self._tally_of(values))

    def on_begin(self, data: Data) -> None:
        self._tallies = {}

    def on_epoch_begin(self, data: Data) -> None:
        self._tallies = {}

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        if system.step_dropped:
            return
        self._settle(system)
        try:
            tally = self._tally_of(data)
        except DataError as error:
            if hasattr(error, "rows") and system.phase.batch is not None:
                name_samples(error, system.phase.batch, f"at {system.mode} batch {system.batch_idx}")
            raise
        earlier = self._tallies.get(system.ds_id)
        self._tallies[system.ds_id] = tally if earlier is None else self._merge(earlier, tally)

    def on_epoch_end(self, data: Data) -> None:
        if self._tallies:
            overall = functools.reduce(self._merge, self._tallies.values())
            self._settle(self.system)
            self._refuse(overall)
            self._review(overall)
            data.update(self._results(overall))
        for ds_id, tally in self._tallies.items():
            if ds_id and self.per_ds:
                data.update({f"{key}|{ds_id}": value for key, value in self._results(tally).items()})

    def state_dict(self) -> StateDict:
        return {"tallies": dict(self._tallies)}

    def merge_states(self, own: StateDict, states: Sequence[StateDict]) -> StateDict:
        pooled: dict[str, Tally] = {}
        for ds_id, tally in (entry for state in states for entry in state["tallies"].items()):
            pooled[ds_id] = self._merge(pooled[ds_id], tally) if ds_id in pooled else tally
        return {"tallies": pooled}

    def load_state_dict(self, state: StateDict) -> None:
        self._tallies = dict(state["tallies"])


class Metric(Tallying):
    """Compares a target with a prediction."""

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Names,
        ds_id: Names,
        output_name: str,
        per_ds: bool,
        *,
        from_logits: bool | None = None,
        ignore_label: int | None = None,
        class_axis: int | None = None,
        direction: str = "max",
    ) -> None:
        super().__init__((true_key, pred_key), mode, ds_id, output_name, per_ds, direction)
        self.true_key = true_key
        self.pred_key = pred_key
        self.from_logits = None if from_logits is None else checks.flag("from_logits", from_logits)
        self.ignore_label = checked_ignore_label(ignore_label)
        self.class_axis = checks.one_of("class_axis", class_axis, (None, 1, -1))
        self._settled_for: System | None = None

    def _settle(self, system: System) -> None:
        """Take from the Network how the prediction is to be read."""
        if system is self._settled_for:
            return
        self._ignored = self._ignored_label(system)
        self._settled_for = system
        backend = system.network.backend
        self._logits = self._setting(system, "from_logits")
        self._stated_axis: int | None = self._setting(system, "class_axis")
        # Where the framework keeps channels and classes.
        self._channel_axis = -1 if backend is None else backend.tensors.channel_axis
        self._axis = ClassAxis(self._stated_axis, self._channel_axis, self._ignored)

    def score_batch(self, system: System, y_true: np.ndarray, y_pred: np.ndarray) -> Any:
        """Return the figure for these samples alone. Nothing is logged, or added to the epoch's tally."""
        self._settle(system)
        return self._results(self._tally(y_true, y_pred))[self.output_name]

    def reads_logits(self, system: System) -> bool:
        """Tell whether it takes the prediction for logits, by its own argument or by that of the losses."""
        return bool(self._setting(system, "from_logits"))

    def _setting(self, system: System, name: str) -> Any:
        """Return this metric's argument, or else what all losses of the very same prediction say, or else None."""
        if (own := getattr(self, name)) is not None:
            return own
        return said_by_losses(self, system, self.pred_key, name)

    def _ignored_label(self, system: System) -> int | None:
        """Return this metric's argument, or else that of the losses on the same prediction and target."""
        if self.ignore_label is not None:
            return self.ignore_label
        return ignored_by_losses(self, system, self.pred_key, self.true_key)

    def _scored(self, labels: np.ndarray) -> np.ndarray:
        return np.ones(labels.shape, bool) if self._ignored is None else labels != self._ignored

    def _tally(self, y_true: np.ndarray, y_pred: np.ndarray) -> Tally:
        raise NotImplementedError

    def _numbers(self, data: Mapping[str, object], key: str) -> np.ndarray:
        array = to_number(data[key])
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise DataError(
                f"{key!r} must hold numbers for each sample, but it is {array.dtype} of shape {array.shape}. "
                "Map names to class numbers first."
            )
        return array

    def _tally_of(self, values: Mapping[str, object]) -> Tally:
        y_true, y_pred = self._numbers(values, self.true_key), self._numbers(values, self.pred_key)
        mask = padding_mask(values[self.pred_key])
        if mask is None or y_true.shape[: len(mask.shape)] != mask.shape:
            return self._tally(y_true, y_pred)
        return self._tally_without_padding(y_true, y_pred, to_number(mask).astype(bool))

    def _tally_without_padding(self, y_true: np.ndarray, y_pred: np.ndarray, real: np.ndarray) -> Tally:
        """Score each place that a Keras mask leaves in as a sample of its own."""
        try:
            return self._tally(y_true[real], y_pred[real])
        except DataError as error:
            if hasattr(error, "rows"):
                error.rows = np.unique(real.nonzero()[0][list(error.rows)]).tolist()
            raise
