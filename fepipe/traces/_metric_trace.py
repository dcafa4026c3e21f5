"""The Trace for the metrics of torchmetrics and Keras."""

from collections.abc import Mapping, Sequence

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import did_you_mean, quoted
from fepipe._core.keys import Names, parse_keys
from fepipe._core.stateful import StateDict
from fepipe._core.values import Keys, map_leaves
from fepipe._estimator._data import Data
from fepipe._estimator._monitor import flattened
from fepipe._estimator._system import System, plain
from fepipe.backends._conversion import to_numpy
from fepipe.backends._metrics import MetricState, library_metric
from fepipe.errors import ConfigError
from fepipe.traces._metric import EpochFigure

_OVERALL = ""


def _copied(value: object) -> object:
    value = to_numpy(value)
    return value.copy() if isinstance(value, np.ndarray) else value


def _numbered(result: object) -> object:
    """Give the parts of a result such as (precision, recall, thresholds) their places for names."""
    if isinstance(result, list | tuple):
        result = dict(enumerate(result))
    return {name: _numbered(part) for name, part in result.items()} if isinstance(result, Mapping) else result


class MetricTrace(EpochFigure):
    """Log a metric of torchmetrics or Keras over each epoch, whichever framework trains.

    Write `MetricTrace(MulticlassCohenKappa(10), ("y_pred", "y"), "kappa")`. torchmetrics is the extra `torchmetrics`.

    - The metric gets the values as they are. For logits and ignored labels, use its own arguments.
    - A MetricCollection, or a result that is a dict or a tuple, is logged entry by entry, as "<output_name>/<entry>".
    - The object's own counts are neither used nor changed.
    - Checkpoints hold the state that it declares with `add_state` or `add_variable`. Several processes are merged by
      that state's `dist_reduce_fx` or `aggregation`, and the library's own synchronization never runs.
    - `MinMaxMetric`, `Running` and `MetricTracker` raise an error, since each epoch is scored by itself.

    Args:
        inputs: (prediction, target) as for a loss, also for Keras. Further keys follow, such as sample weights.
        per_ds: also log each named dataset's value, as "<output_name>|name".
        entries: those entries of a result that other Traces read, such as "map_50". A collection's members need none.
        direction: "max" or "min". By default, as the metric says with `higher_is_better`, or Keras for its own.
    """

    def __init__(
        self,
        metric: object,
        inputs: Names,
        output_name: str,
        mode: Names = ("eval", "test"),
        ds_id: Names = None,
        per_ds: bool = True,
        *,
        entries: Names = None,
        direction: str | None = None,
    ) -> None:
        if not isinstance(output_name, str):
            raise ConfigError(f"output_name must be one key, but is {output_name!r}.")
        self._metric = library_metric(metric)
        self._entries = [f"{output_name}/{entry}" for entry in parse_keys(entries)]
        own = {f"{output_name}/{name}" if name else output_name: way for name, way in self._metric.directions.items()}
        ways = dict.fromkeys(self._entries, own.get(output_name)) | own
        directions = {key: way for key, way in ways.items() if way is not None}
        super().__init__(inputs, list(ways), mode, ds_id, direction=direction or directions)
        if not self.inputs:
            raise ConfigError("MetricTrace needs inputs: the keys of the prediction and the target.")
        self.output_name = output_name
        self.per_ds = checks.flag("per_ds", per_ds)
        # For the whole epoch and for each named dataset: a state from each rank, of which the last is added to.
        # The whole is counted by itself, since a metric that is written for one process may not know how to merge.
        self._states: dict[str, list[MetricState]] = {}

    def _try_batch(self, system: System, values: Mapping[str, object]) -> None:
        self._metric.try_out([values[key] for key in self.inputs])

    def on_begin(self, data: Data) -> None:
        self._states = {}

    def on_epoch_begin(self, data: Data) -> None:
        self._states = {}

    def on_batch_end(self, data: Data) -> None:
        if self.system.step_dropped:
            return
        inputs = [data[key] for key in self.inputs]
        for name in dict.fromkeys([_OVERALL, self.system.ds_id] if self.per_ds else [_OVERALL]):
            states = self._states.setdefault(name, [])
            states[-1:] = [self._metric.updated(states[-1] if states else None, inputs)]

    def _results(self, states: Sequence[MetricState]) -> Keys:
        result = {self.output_name: _numbered(self._metric.result(states))}
        results = {key: plain(value) for key, value in flattened(result, result)}
        if missing := [key for key in self._entries if key not in results]:
            raise ConfigError(
                f"entries asks for {quoted(missing)}, but the metric gives {quoted(results)}."
                f"{did_you_mean(missing[0], results)}"
            )
        return results

    def on_epoch_end(self, data: Data) -> None:
        for name, states in self._states.items():
            suffix = f"|{name}" if name else ""
            data.update({key + suffix: value for key, value in self._results(states).items()})

    def state_dict(self) -> StateDict:
        return {"states": map_leaves(_copied, self._states)}

    def merge_states(self, own: StateDict, states: Sequence[StateDict]) -> StateDict:
        pooled: dict[str, list[MetricState]] = {}
        for name, parts in (entry for state in states for entry in state["states"].items()):
            pooled.setdefault(name, []).extend(parts)
        return {"states": pooled}

    def load_state_dict(self, state: StateDict) -> None:
        self._states = {name: list(map(self._metric.revived, parts)) for name, parts in state["states"].items()}
