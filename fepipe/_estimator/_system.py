"""What a Trace can know about the run, and ask of it."""

import functools
import sys
import time
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fepipe._core.cluster import this_rank
from fepipe._core.forwarded import Forwarded
from fepipe._core.seeds import SampleRef
from fepipe._estimator._phase import Phase
from fepipe._estimator._progress import Every, Position, Progress
from fepipe._estimator._strategy import Strategy
from fepipe._estimator._summary import Summary
from fepipe._instrument._instrumentation import Instrumentation
from fepipe._network._network import Network
from fepipe._pipeline._pipeline import Pipeline
from fepipe.backends._conversion import to_numpy
from fepipe.schedule import Scheduler, _items_ever

if TYPE_CHECKING:
    from fepipe._estimator._trace import Trace

_USUAL_LOG_STEPS = 100
_MOST_EPOCHS_CHECKED = 1000


class System:
    """A view of the run, which each Trace has as `self.system`. The built-in Traces use nothing else.

    The members of `phase` and `strategy` may change in any release.

    Attributes:
        mode: "train", "eval" or "test".
        ds_id: the present dataset's name, or "".
        epoch_idx: from 1; 0 before the first epoch.
        batch_idx: from 1 within the epoch and mode, counting on across datasets.
        progress: the counts of epochs, batches, updates and samples, and the position to resume from.
        phase: the present mode of the present epoch, with its batch and the result of its step.
        stop_training: set it to stop once all Traces have had the present event. After that only `on_end` runs.
        stopped_by: the Trace that has set it, or None.
        signal: set it to a signal's number to stop where the run can be saved, and exit as that signal would.
        failure: the error that is ending the run, or None.
        resumed: this run has resumed from a checkpoint.
        step_dropped: NaNTrace or SpikeTrace has skipped the present step, so its values should not count.
        instrumentation: sends the events of ops, layers and gradients to whoever subscribes.
        strategy: does whatever depends on the number of ranks.
        num_devices: the number of GPUs.
        rank: this process's number in a job of several, from 0, and `world_size` how many there are.
        experiment_time: when the run began, as YYYYmmdd-HHMMSS.
    """

    mode = Forwarded[str]("phase")
    ds_id = Forwarded[str]("phase")
    batch_idx = Forwarded[int | None]("phase")
    epoch_idx = Forwarded[int]("progress", "epoch")

    def __init__(
        self,
        pipeline: Pipeline,
        network: Network,
        traces: "list[Trace | Scheduler[Trace]]",
        total_epochs: int | None,
        train_steps_per_epoch: int | None,
        eval_steps_per_epoch: int | None,
        log_steps: int | None,
        eval_log_steps: Sequence[int],
        max_steps: int | None = None,
        eval_every: int | None = None,
    ) -> None:
        self.pipeline = pipeline
        self.network = network
        self.traces = traces
        self.total_epochs = total_epochs
        self.train_steps_per_epoch = train_steps_per_epoch
        self.eval_steps_per_epoch = eval_steps_per_epoch
        self.log_steps = log_steps
        self.eval_log_steps = eval_log_steps
        self.max_steps = max_steps
        self.eval_every = eval_every
        self.monitor_names: set[str] = set()
        self.num_devices = 0 if network.backend is None else network.backend.devices.gpu_count()
        self.rank = this_rank().number
        self.world_size = this_rank().count
        self.strategy = Strategy(self)
        # The Traces that join a run without being listed. `monitor_trace` is the one that reports the losses.
        self.automatic_traces: list[Trace] = []
        self.monitor_trace: Trace | None = None
        self.fits_begun = 0
        self.is_running = False
        self.begin_fit(None)

    def begin_fit(self, name: str | None) -> None:
        """Restart the counters and the history."""
        self.progress: Progress = Progress(self.fits_begun)
        self.phase = Phase("train", self.progress.position)
        self.summary = Summary(name)
        self.experiment_time = time.strftime("%Y%m%d-%H%M%S")
        self.exp_id = uuid.uuid4().int >> 65
        self.begin_call(("train", "eval"), range(1, self.total_epochs + 1 if self.total_epochs else sys.maxsize))

    def begin_call(self, modes: Sequence[str], epochs: range) -> None:
        """Get ready for a call of `fit` or `test`, which runs these modes in each of these epochs."""
        self.modes = modes
        self.epochs = epochs
        self.mode = modes[0]
        self.progress.position = Position(epochs.start)
        self.stop_training = False
        self.stopped_by: Trace | None = None
        self.signal = 0
        self.failure: BaseException | None = None
        self.resumed = False
        self.step_dropped = False
        self.instrumentation = Instrumentation(self.network.backend, self.network.models, lambda: self.progress.step)

    @property
    def global_step(self) -> int | None:
        """The number of the latest training step, or None before the first."""
        return self.progress.step or None

    @global_step.setter
    def global_step(self, step: int | None) -> None:
        self.progress.step = step or 0
        # The next step is numbered from this count.
        setattr(self.progress, "updates" if self.is_by_steps else "batches", step or 0)

    @property
    def steps_per_epoch(self) -> int | None:
        """The present mode's limit, or None."""
        return {"train": self.train_steps_per_epoch, "eval": self.eval_steps_per_epoch}.get(self.mode)

    @property
    def samples(self) -> list[SampleRef]:
        """The samples of the present batch, in its order."""
        return [] if self.phase.batch is None else self.phase.batch.refs()

    @property
    def batch_size(self) -> int:
        """How many samples the present batch holds, on this rank."""
        return 0 if self.phase.batch is None else self.phase.batch.size

    @property
    def is_logging_step(self) -> bool:
        """Whether this is the first training step or a multiple of `log_steps`."""
        return self.phase.mode == "train" and self.progress.ends_step and self.logging_steps.includes(self.progress)

    @property
    def logging_steps(self) -> Every:
        """The steps that are logged."""
        return _logging_steps(_USUAL_LOG_STEPS if self.log_steps is None else self.log_steps)

    @property
    def is_by_steps(self) -> bool:
        """Whether the run has `max_steps` or `eval_every`. A step is then an update, and otherwise a batch."""
        return self.max_steps is not None or self.eval_every is not None

    @property
    def foreseen_epochs(self) -> range:
        """The epochs that are checked beforehand. With `max_steps` alone, the run may end before the last."""
        return range(1, (self.total_epochs or min(self.max_steps or 1, _MOST_EPOCHS_CHECKED)) + 1)

    @property
    def latest_epoch(self) -> int:
        """The epoch whose ops and data `test` and `predict` use."""
        return self.epoch_idx or self.total_epochs or 1

    @property
    def has_reached_max_steps(self) -> bool:
        """Whether `fit` has made all its updates."""
        return self.max_steps is not None and self.progress.updates >= self.max_steps and "train" in self.modes

    @property
    def is_evaluation_due(self) -> bool:
        """Whether a run by steps owes an evaluation before its next batch."""
        updates = self.progress.updates
        is_multiple = self.eval_every is not None and updates > 0 and updates % self.eval_every == 0
        return (is_multiple or self.has_reached_max_steps) and self.progress.evaluated_at != updates

    def has_phase(self, epoch: int, mode: str) -> bool:
        """Tell whether a mode runs in an epoch, apart from the evaluations in the middle of training."""
        if mode == "eval" and self.is_by_steps:
            is_replaced = self.eval_every is not None and epoch != self.total_epochs
            if is_replaced or self.progress.evaluated_at == self.progress.updates:
                return False
        return bool(self.pipeline.get_ds_ids(epoch, mode))

    @property
    def is_finished(self) -> bool:
        """Whether this call of `fit` or `test` has no batch left to run."""
        position = self.progress.position
        if position.epoch >= self.epochs.stop:
            return True
        if self.has_reached_max_steps:
            return not self.is_evaluation_due
        if self.total_epochs is None and "train" in self.modes:
            return False
        for epoch in range(position.epoch, self.epochs.stop):
            modes_left = self.modes[position.phase :] if epoch == position.epoch else self.modes
            if any(self.has_phase(epoch, mode) for mode in modes_left):
                return False
        return True

    @property
    def verbose(self) -> bool:
        """Whether this process prints the log."""
        return self.log_steps is not None and self.rank == 0

    def monitored_keys(self) -> set[str]:
        """Return the keys that are logged without a Trace: the losses, and those that are asked for by name."""
        of_traces = (trace.fe_monitor_names for trace in _items_ever(self.traces))
        return self.monitor_names.union(self.network.get_loss_keys(), *of_traces)

    def renew_step(self) -> None:
        """Say that the trainable weights, or something else that a TensorFlow graph holds fixed, have changed."""
        self.phase.is_step_stale = True

    def gather(self, value: object) -> list[Any]:
        """Return every rank's value, in their order. Every rank must call it, so use it at the end of an epoch.

        Args:
            value: numbers, text, arrays and tensors, in lists and dicts. Tensors come back as arrays.
        """
        return self.strategy.gather(value)

    def write_summary(self, key: str, value: object) -> None:
        """Put a value in the history, under the present mode and step."""
        self.summary.history[self.mode][key][self.progress.step] = plain(value)


@functools.cache
def _logging_steps(count: int) -> Every:
    return Every(count, "step", and_first=True)


def plain(value: object) -> Any:
    """Return a tensor or array as a number, or as an array of its own."""
    value = to_numpy(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.item() if value.ndim == 0 else np.array(value)
    return value
