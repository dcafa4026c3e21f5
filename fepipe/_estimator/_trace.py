"""The Trace base class."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fepipe._core import checks
from fepipe._core.blame import quoted
from fepipe._core.keys import Declaration, Names, require_initialised, to_list
from fepipe._estimator._data import Data
from fepipe.backends._protocol import Model
from fepipe.errors import ConfigError
from fepipe.schedule import Scheduler, _items_ever

if TYPE_CHECKING:
    from fepipe._estimator._system import System


class TraceOrder(IntEnum):
    """Traces run from the lowest to the highest, before any other rule."""

    WEIGHTS = -4
    REPORT = -3
    HOOKS = -2
    GUARD = -1
    LOSSES = 0
    DEFAULT = 1
    OUTPUT = 2
    LOG = 3
    CHECKPOINT = 4
    PROFILE = 5


class Trace(Declaration):
    """Watches a run. Subclass it and override the events that you need; `self.system` is there from `on_begin`.

    What an event writes to `data` is logged, and later Traces can read it. For a Trace to resume, give it
    `state_dict()` and `load_state_dict(state)`. To add up a figure over several ranks, give it `merge_states`, or call
    `system.gather`. To hear of ops, layers and gradients, subscribe a `fepipe.debug.Subscriber` in `on_prepare`:
    `cleanup.enter_context(self.system.instrumentation.subscribe(subscriber))`.

    Args:
        inputs: the keys that it reads. A key that nothing declares is dropped, and "*" keeps all. A Trace runs after
            those that write its inputs, and with "*" after all the others.
        outputs: the keys that it writes.
        mode: where it runs, as for an op.
        ds_id: the named datasets whose batches it sees, as for an op.
        direction: "max" if its outputs are better when higher, "min" if lower, or a dict of these by key.
            BestModelSaver, EarlyStopping and ReduceLROnPlateau follow it.

    Attributes:
        fe_monitor_names: keys to be averaged and logged, as with the Estimator's `monitor_names`.
        run_order: a TraceOrder. `OUTPUT` and later see the figures of all other Traces.
        guards_updates: while it is active, a step that is not finite applies no update, and says so in its result.
        explains_errors: its errors need no note of where they came from.
        rank_zero_only: in a job of several ranks, it runs on rank 0 alone.
        needs_whole_models: it runs or hooks a model on its own, so `--fsdp` refuses it. A str names the setting
            that makes it so.
        sees_empty_batches: it is also told of a batch of which this rank has no sample, so that it can `gather`.
        may_stop_training: it may stop the run at a batch event. That is assumed of every class of the user's.
    """

    system: "System"
    run_order = TraceOrder.DEFAULT
    guards_updates = False
    explains_errors = False
    rank_zero_only = False
    needs_whole_models: bool | str = False
    sees_empty_batches = False
    may_stop_training = False

    def __init__(
        self,
        inputs: Names = None,
        outputs: Names = None,
        mode: Names = None,
        ds_id: Names = None,
        *,
        direction: str | Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.fe_monitor_names: set[str] = set()
        by_key = direction if isinstance(direction, Mapping) else dict.fromkeys(self.outputs, direction)
        if unknown := by_key.keys() - set(self.outputs):
            raise ConfigError(f"direction names {quoted(unknown)}, but the outputs are: {quoted(self.outputs)}.")
        self.output_directions = {
            key: checks.one_of("direction", way, ("min", "max")) for key, way in by_key.items() if way is not None
        }

    def on_warm_up(self, system: "System", values: Mapping[str, Any]) -> None:
        """Raise for what it would fail on later, given the values of a warm-up step. It counts and writes nothing."""

    def on_prepare(self, cleanup: ExitStack) -> None:
        """Act before any Trace's `on_begin`. `cleanup` is closed after the last `on_end`."""

    def on_failure(self, error: BaseException) -> None:
        """Add to the error that is ending the run or its warm-up."""

    def on_step_begin(self, data: Data) -> None:
        """After every Trace's `on_batch_begin`, when the batch is final."""

    def on_stop(self, data: Data) -> None:
        """The run is stopping early, after a batch or an epoch, from where it could resume."""

    def saved_weight_files(self) -> Sequence[tuple[Model, Path]]:
        """Return each model and file of weights that an earlier run of this Trace has left."""
        return ()

    def optional_input_keys(self) -> Sequence[str]:
        """Return keys that it reads where they exist."""
        return ()

    def inner_keys(self) -> Sequence[str]:
        """Return keys such as "fc1:output", whose values it reads from `system.phase.result.inner`."""
        return ()

    def on_begin(self, data: Data) -> None:
        """Once, at the start of `fit` or `test`."""

    def on_epoch_begin(self, data: Data) -> None:
        """At the start of each mode of each epoch."""

    def on_batch_begin(self, data: Data) -> None:
        """Before each step. `data` holds the batch, as NumPy arrays."""

    def on_batch_end(self, data: Data) -> None:
        """After each step. `data` holds the batch and the Network's outputs, as detached tensors on the CPU."""

    def on_epoch_end(self, data: Data) -> None:
        """At the end of each mode of each epoch."""

    def on_end(self, data: Data) -> None:
        """Once, at the end of `fit` or `test`, also after an error or Ctrl-C."""


class PerDSTrace(Trace):
    """A Trace that is also told where each dataset's batches begin and end."""

    def on_ds_begin(self, data: Data) -> None:
        """Before a dataset's first batch."""

    def on_ds_end(self, data: Data) -> None:
        """After a dataset's last batch. What is written here is still there at the end of the epoch."""


def declared_traces(traces: object) -> "list[Trace | Scheduler[Trace]]":
    entries = [entry for entry in to_list(traces) if entry is not None]
    for trace in _items_ever(entries):
        if not isinstance(trace, Trace):
            advice = f" Call it: {trace.__name__}(...)." if isinstance(trace, type) else ""
            raise ConfigError(f"traces takes instances of Trace, but was given {trace!r}.{advice}")
        require_initialised(trace)
    return entries


def base_key(key: str) -> str:
    """Return "accuracy" for "accuracy|a"."""
    return key.partition("|")[0]
