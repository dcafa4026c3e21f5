"""The base of Traces that send the log to an experiment tracker."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Literal

import numpy as np

from fepipe._core.extras import require_extra
from fepipe._core.generators import RandomGenerators
from fepipe._core.keys import Names
from fepipe._core.stateful import preserved
from fepipe._estimator._data import Data
from fepipe._estimator._monitor import flattened
from fepipe._estimator._settings import tuning_of
from fepipe._estimator._state import optimizers_of
from fepipe._estimator._system import System, plain
from fepipe._estimator._trace import Trace, TraceOrder
from fepipe.backends._built import built
from fepipe.errors import ConfigError
from fepipe.ops._runner import ops_in
from fepipe.schedule import _items_ever
from fepipe.traces._csv_logger import chosen_logs, chosen_names
from fepipe.traces._unseen import Unseen

_MOST_CURVES_OF_A_KEY = 100
_RUN_LENGTHS = ("max_steps", "eval_every", "train_steps_per_epoch", "eval_steps_per_epoch")

Outcome = Literal["finished", "failed", "killed"]
Row = dict[str, float | str]


def _entries(key: str, logged: object) -> Iterator[tuple[str, float | str]]:
    value = plain(logged)
    if isinstance(value, int | float):
        yield key, float(value)
    elif not isinstance(value, np.ndarray):
        yield key, str(value)
    elif value.ndim == 1 and value.dtype.kind in "biuf" and len(value) <= _MOST_CURVES_OF_A_KEY:
        yield from ((f"{key}/{number}", float(item)) for number, item in enumerate(value))
    else:
        yield key, json.dumps(value.tolist(), default=str, ensure_ascii=False)


def _model_settings(system: System) -> Iterator[tuple[str, object]]:
    for model in system.network.models:
        place = f"models/{model.model_name}"
        yield f"{place}/class", type(model).__name__
        yield f"{place}/precision", built(model).precision
        yield f"{place}/optimizer", ", ".join(type(optimizer).__name__ for optimizer in optimizers_of(model))
        for (number, group, name), value in tuning_of(model).items():
            yield f"{place}/{name}" + (f".{number}.{group}" if number or group else ""), value


def _op_settings(system: System) -> Iterator[tuple[str, object]]:
    equals: Counter[str] = Counter()
    for op in ops_in([*system.pipeline.ops, *system.network.ops, *system.network.postprocessing]):
        kind = type(op).__name__
        equals[kind] += 1
        place = f"ops/{kind}" + (f".{equals[kind]}" if equals[kind] > 1 else "")
        yield from ((f"{place}/{name}", value) for name, value in op.given_arguments().items() if value != "...")


def run_settings(system: System) -> dict[str, object]:
    backend = system.network.backend
    sizes = _items_ever([system.pipeline.batch_size])
    settings = {
        "epochs": system.total_epochs,
        **{name: getattr(system, name) for name in _RUN_LENGTHS},
        "batch_size": sizes[0] if len(sizes) == 1 else sizes or None,
        "seed": system.pipeline.seed,
        "backend": backend and f"{backend.name} {backend.version}",
        "ranks": system.world_size,
        **dict(_model_settings(system)),
        **dict(_op_settings(system)),
    }
    return {name: value for name, value in settings.items() if value is not None}


class Tracker(Trace):
    """The tracked run goes by `system.exp_id`, which checkpoints keep. So a tracker needs no state of its own."""

    run_order = TraceOrder.OUTPUT
    rank_zero_only = True
    # The client's import name, which is also that of its extra.
    _LIBRARY: str

    def __init__(
        self, name: str | None, config: Mapping[str, object] | None, monitor_names: Names, mode: Names
    ) -> None:
        super().__init__(mode=mode)
        require_extra(self._LIBRARY, self._LIBRARY, type(self).__name__, ConfigError)
        if not isinstance(config, Mapping | None):
            raise ConfigError(f"config must be a dict of settings, but is {config!r}.")
        self.name = name
        self.config = dict(config or {})
        self.monitor_names = chosen_names(monitor_names)
        self._is_open = False

    def _open(self, identity: str, name: str | None, settings: Mapping[str, object]) -> None:
        """Begin the tracked run of this identity, or go on in it. Settings that it has already stay."""
        raise NotImplementedError

    def _send(self, row: Row, step: int) -> None:
        raise NotImplementedError

    def _close(self, outcome: Outcome) -> None:
        raise NotImplementedError

    def optional_input_keys(self) -> list[str]:
        return self.monitor_names

    def on_prepare(self, cleanup: ExitStack) -> None:
        cleanup.push(self._finish)  # Another Trace's `on_end` may still fail the run.

    def on_begin(self, data: Data) -> None:
        system = self.system
        self._unseen = Unseen(self, self.monitor_names)
        settings = run_settings(system) | dict(flattened(self.config, self.config))
        with preserved(RandomGenerators()):  # A client may draw a name for the run.
            self._open(f"{system.exp_id:016x}", self.name or system.summary.name, settings)

    def _write(self, data: Data) -> None:
        system = self.system
        named = dict(flattened(data, self.monitor_names))
        logs = {"epoch": system.epoch_idx} | named | chosen_logs(data.read_logs(), self.monitor_names)
        row = dict(entry for key, value in logs.items() for entry in _entries(f"{system.mode}/{key}", value))
        with preserved(RandomGenerators()):  # It may also draw how long to wait before it tries again.
            self._send(row, system.progress.step)

    def on_batch_end(self, data: Data) -> None:
        self._unseen.look_in(data)
        if self.system.is_logging_step:
            self._write(data)

    def on_epoch_end(self, data: Data) -> None:
        self._unseen.look_in(data)
        self._write(data)

    def on_end(self, data: Data) -> None:
        self._unseen.report()

    def _finish(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._is_open:
            return
        self._is_open = False
        if error is None:
            self._close("finished")
            return
        try:
            self._close("failed" if isinstance(error, Exception) else "killed")
        except Exception as failure:
            error.add_note(f"Then {type(self).__name__} could not end its run: {type(failure).__name__}: {failure}")
