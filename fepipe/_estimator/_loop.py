"""The one loop: fetch, step, notify."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from fepipe._core.draws import derive_key
from fepipe._core.keys import merges_states, runs_in, runs_on, title
from fepipe._core.machine import keep_freed_memory
from fepipe._core.stateful import Attributes, Stateful, preserved
from fepipe._core.values import Keys
from fepipe._estimator._by_steps import runs_in_both
from fepipe._estimator._data import Data
from fepipe._estimator._divergence import Divergence
from fepipe._estimator._handlers import Handler, handlers, in_order, notify
from fepipe._estimator._logger import Logger
from fepipe._estimator._monitor import Monitor
from fepipe._estimator._phase import Phase
from fepipe._estimator._progress import Position
from fepipe._estimator._system import System
from fepipe._estimator._trace import Trace, TraceOrder
from fepipe._estimator._warmup import name_samples
from fepipe._estimator._wiring import Wiring, active_traces
from fepipe._network._network import set_modes
from fepipe._network._runner import NetworkRunner, select_optimizers
from fepipe._pipeline._iterator import IteratorState
from fepipe._pipeline._request import Request
from fepipe._pipeline._visits import LoadedBatch
from fepipe.backends._stateful import RunningModels
from fepipe.errors import ConfigError
from fepipe.ops.tensorop._op_states import OpStates
from fepipe.ops.tensorop._step import Step, StepOptions
from fepipe.schedule import _items_ever


class _StopRequestedError(Exception):
    """A Trace set `stop_training`."""


@dataclass
class _DatasetRun:
    """What stays the same from one batch of a dataset to the next."""

    wiring: Wiring
    guarded: bool
    on_batch_begin: Sequence[Handler]
    on_step_begin: Sequence[Handler]
    on_batch_end: Sequence[Handler]
    # The same event for the last Traces, which see it after any evaluation that follows the batch.
    on_batch_done: Sequence[Handler]
    # The keys that the Pipeline was last seen to give, and all that a step then has.
    source_keys: Sequence[str] | None = None
    every_key: set[str] = field(default_factory=set)
    keys_before_step: set[str] = field(default_factory=set)


class Loop:
    """One call of `fit` or `test`. It starts from `system.progress`, which a Trace may set before or in `on_begin`."""

    def __init__(self, system: System, eager: bool) -> None:
        self._system = system
        self._strategy = system.strategy
        self._eager = eager
        self._is_by_steps = system.is_by_steps
        self._monitored = system.monitored_keys()
        self._monitor = system.monitor_trace = Monitor(self._monitored)
        self._logger = Logger()
        self._runner = NetworkRunner(system.network, system.strategy)

    def run(self) -> None:
        system = self._system
        listed = [self._monitor, *_items_ever(system.traces), *system.automatic_traces, self._logger]
        in_use = [trace for trace in listed if any(runs_in(trace, mode) for mode in system.modes)]
        traces = in_order(self._strategy.own_traces(in_use), lenient=True)
        for trace in traces:
            trace.system = system
        keep_freed_memory()
        begun: list[Trace] = []
        system.is_running = True
        with ExitStack() as cleanup:
            try:
                cleanup.enter_context(self._strategy.running())
                set_modes(system.network, system.modes[0])
                for trace in traces:
                    trace.on_prepare(cleanup)
                data = Data()
                for trace in traces:
                    self._notify([trace], "on_begin", data)
                    begun.append(trace)
                self._run_epochs(traces)
            except BaseException as error:
                system.failure = error
                raise
            finally:
                self._end(begun)

    def _run_epochs(self, traces: Sequence[Trace]) -> None:
        system, progress = self._system, self._system.progress
        trains = "train" in system.modes
        if trains:  # A call that is refused before this point does not count.
            system.fits_begun = progress.fit + 1
        self._divergence = Divergence(system.network)
        with explaining_failures(traces), suppress(_StopRequestedError):
            self._stop_if_asked()
            system.pipeline.opener.load_loader_states(progress.position.loaders)
            while progress.position.epoch < system.epochs.stop and not self._has_made_last_step():
                self._run_next_phase()
        if trains:
            if system.stop_training:
                self._end_training_phase()
            self._runner.end_training()

    def _run_next_phase(self) -> None:
        system, position = self._system, self._system.progress.position
        mode = system.modes[position.phase]
        is_half_done = position.dataset is not None
        if not is_half_done and not system.has_phase(position.epoch, mode):
            if mode == "train" and system.total_epochs is None:
                raise ConfigError(f"There is no train_data in epoch {position.epoch}, so max_steps cannot be reached.")
            self._advance()
            return
        system.progress.epoch = position.epoch
        phase = Phase(mode, position, batch_idx=system.batch_idx if is_half_done else None)
        traces = self._begin_phase(phase)
        self._run_datasets(phase, traces)
        if not self._has_made_last_step():  # A larger max_steps would go on from the middle of this epoch.
            self._advance()
        self._end_phase(phase, traces)
        self._strategy.agree_on_stop()
        self._stop_where_resumable(traces)

    def _has_made_last_step(self) -> bool:
        return self._system.has_reached_max_steps and not self._system.is_evaluation_due

    def _evaluate_if_due(self, training: Phase) -> None:
        """Evaluate in the middle of an epoch. Training then goes on as if nothing had come between."""
        system, network = self._system, self._system.network
        if training.mode != "train" or not system.is_evaluation_due:
            return
        if not system.pipeline.get_ds_ids(system.epoch_idx, "eval"):
            system.progress.evaluated_at = system.progress.updates
            return
        active = [self._monitor, *active_traces(system, "train", system.epoch_idx)]
        metrics = [trace for trace in active if runs_in_both(trace) and merges_states(trace)]
        parts: list[Stateful] = [Attributes(system, "phase", "step_dropped"), OpStates(metrics)]
        if network.backend is not None:
            parts.append(RunningModels(network.backend, []))
        # An evaluation that is stopped is still due when the run is resumed.
        with preserved(*parts), suppress(_StopRequestedError):
            self._stop_if_asked()
            self._end_training_phase()
            phase = Phase("eval", Position(system.epoch_idx), is_nested=True)
            traces = self._begin_phase(phase)
            self._run_datasets(phase, traces)
            self._end_phase(phase, traces)
            self._strategy.agree_on_stop()
        set_modes(network, "train")
        training.step = None

    def _advance(self) -> None:
        system, position = self._system, self._system.progress.position
        epochs_ended, next_phase = divmod(position.phase + 1, len(system.modes))
        loaders = system.pipeline.opener.loader_states()
        system.progress.position = Position(position.epoch + epochs_ended, next_phase, loaders=loaders)

    def _begin_phase(self, phase: Phase) -> list[Trace]:
        system = self._system
        phase.is_step_stale = system.phase.is_step_stale
        system.phase = phase
        select_optimizers(system.network, system.epoch_idx)
        set_modes(system.network, phase.mode)
        traces = in_order([self._monitor, *active_traces(system, phase.mode, system.epoch_idx), self._logger])
        self._notify(traces, "on_epoch_begin", Data())
        self._stop_if_asked()
        return traces

    def _run_datasets(self, phase: Phase, traces: Sequence[Trace]) -> None:
        position = phase.position
        ds_ids = self._system.pipeline.get_ds_ids(position.epoch, phase.mode)
        for number in range(position.dataset or 0, len(ds_ids)):
            if number != position.dataset:
                position.dataset = number
                position.data = None
                position.batches_before = phase.batch_idx or 0
            phase.ds_id = ds_ids[number]
            self._run_dataset(phase, [trace for trace in traces if runs_on(trace, phase.ds_id)])
            if phase.mode == "train" and self._has_made_last_step():
                break
        phase.leave_dataset()

    def _end_phase(self, phase: Phase, traces: Sequence[Trace]) -> None:
        if phase.mode == "train":
            self._end_training_phase()
        elif phase.mode == "eval":
            self._system.progress.evaluated_at = self._system.progress.updates
        self._strategy.merge_metrics(traces)
        data, phase.logs = phase.logs, Data()
        self._notify([trace for trace in traces if trace.run_order < TraceOrder.OUTPUT], "on_epoch_end", data)
        self._strategy.require_same_figures(traces, data)
        self._notify([trace for trace in traces if trace.run_order >= TraceOrder.OUTPUT], "on_epoch_end", data)

    def _end_training_phase(self) -> None:
        self._strategy.end_training_phase()
        self._divergence.check(self._system)

    def _run_dataset(self, phase: Phase, traces: Sequence[Trace]) -> None:
        system, position, opener = self._system, phase.position, self._system.pipeline.opener
        wiring = Wiring(system, self._monitored, phase.mode, system.epoch_idx, phase.ds_id)
        phase.request = Request(
            phase.mode,
            system.epoch_idx,
            phase.ds_id,
            system.progress.fit,
            keep=wiring.keep,
            steps=system.steps_per_epoch,
            share=self._strategy.share,
            unfused=system.instrumentation.needs_eager,
        )
        position.loaders = opener.loader_states()
        iterator = opener.batches(phase.request, system.instrumentation)
        if position.data is not None:
            iterator.load_state_dict(position.data)
        phase.total_batches = iterator.source.steps()
        self._notify(traces, "on_ds_begin", Data())
        self._stop_if_asked()
        run = _DatasetRun(
            wiring,
            guarded=any(trace.guards_updates for trace in traces),
            on_batch_begin=handlers(traces, "on_batch_begin"),
            on_step_begin=handlers(traces, "on_step_begin"),
            on_batch_end=handlers([each for each in traces if each.run_order < TraceOrder.CHECKPOINT], "on_batch_end"),
            on_batch_done=handlers(
                [each for each in traces if each.run_order >= TraceOrder.CHECKPOINT], "on_batch_end"
            ),
        )
        self._evaluate_if_due(phase)
        phase.step = None
        phase.take_unguarded = partial(self._take_unguarded, phase, wiring)
        plan = self._step_for(phase, run).plan
        with iterator, closing(self._strategy.batches(iterator, wiring, traces)) as batches:
            while not (self._is_by_steps and self._pauses(phase)) and (fetched := next(batches, None)) is not None:
                batch, state_after = fetched
                if batch.size and iterator.source.keys != run.source_keys:
                    run.source_keys = iterator.source.keys
                    run.every_key = set(wiring.check(run.source_keys)) - plan.removed
                    run.keys_before_step = run.every_key - wiring.plan.written
                self._run_batch(phase, run, batch, state_after)
        del phase.take_unguarded  # The cycle would keep the last batch in memory.
        self._stop_where_resumable(traces)
        self._notify(traces, "on_ds_end", phase.logs)
        self._stop_if_asked()

    def _pauses(self, phase: Phase) -> bool:
        """Tell whether a run by steps has come to its end, or to an evaluation."""
        system = self._system
        if phase.mode == "train" and (system.has_reached_max_steps or system.is_evaluation_due):
            self._strategy.agree_on_stop()
            return True
        return False

    def _is_eager(self) -> bool:
        return self._eager or self._system.instrumentation.needs_eager

    def _step_for(self, phase: Phase, run: _DatasetRun) -> Step:
        eager = self._is_eager()
        if phase.is_step_stale:
            phase.step, phase.is_step_stale = None, False
            self._runner.forget_steps()
        if phase.step is None or phase.step.options.eager != eager:
            options = StepOptions(eager, "guard" if run.guarded else "apply", inner_keys=run.wiring.inner_keys)
            phase.step = self._runner.step(run.wiring.plan, run.wiring.outputs, options)
        return phase.step

    def _run_batch(self, phase: Phase, run: _DatasetRun, batch: LoadedBatch, state_after: IteratorState) -> None:
        system, strategy, progress = self._system, self._strategy, self._system.progress
        trains = phase.mode == "train"
        phase.batch = batch
        phase.batch_idx = (phase.batch_idx or 0) + 1
        if trains and phase.request is not None:
            if progress.route.wants(phase.request, progress.batches):
                before_it = phase.position.data, progress.batches, phase.batches_of_dataset - 1
                progress.route.note_batch(system.pipeline.opener, phase.request, batch, *before_it)
            self._count_batch(self._step_for(phase, run) if self._is_by_steps else None)

        before = Data(batch.data, dropped=run.keys_before_step) if run.on_batch_begin or run.on_step_begin else None
        if before is not None and run.on_batch_begin:
            notify(system, strategy.listeners(run.on_batch_begin, run.wiring.plan.inputs), before)
            batch.data |= before.read_written()
        if strategy.stops_before_step():
            raise _StopRequestedError

        step = self._step_for(phase, run)
        if before is not None:
            notify(system, run.on_step_begin, before)
        try:
            values = strategy.take_step(step, batch, partial(self._take_step, phase, run.wiring, step, batch))
        except Exception as error:
            name_samples(error, batch, f"at {phase.mode} batch {phase.batch_idx} of epoch {progress.epoch}")
            raise
        phase.position.data = state_after

        after = Data(values, convert=step.plan.for_reading, dropped=run.every_key)
        if before is not None:
            after.read_logs().update(before.read_logs())
        notify(system, strategy.listeners(run.on_batch_end), after)
        self._divergence.after_step(system, values, after)
        if trains:
            strategy.after_training_step()
        if self._is_by_steps:
            self._evaluate_if_due(phase)
        if run.on_batch_done:
            notify(system, strategy.listeners(run.on_batch_done), after)

    def _count_batch(self, by_updates_of: Step | None) -> None:
        progress = self._system.progress
        progress.batches += 1
        if by_updates_of is None:
            progress.step = progress.batches
        else:
            progress.step = progress.updates + 1
            progress.ends_step = by_updates_of.will_end_update()

    def _take_step(self, phase: Phase, wiring: Wiring, step: Step, batch: LoadedBatch) -> Keys:
        system, progress = self._system, self._system.progress
        subscriber = system.instrumentation.for_ops
        phase.result = None  # The last step's outputs would otherwise take memory throughout this one.
        phase.result = result = step(batch.data, progress.epoch, progress.step, batch.size, subscriber)
        if phase.mode == "train":
            progress.updates += result.updated
            if result.updated and self._is_by_steps:
                progress.route.note_update(progress.batches)
            progress.ends_step = result.updated or not self._is_by_steps
            progress.samples += self._strategy.total_samples(batch.size)
        values = step.plan.merged(batch.data, result.outputs)
        if wiring.plan.pops:
            place = phase.mode, progress.fit, progress.epoch, phase.batch_idx or 0
            wiring.plan.postprocess(values, derive_key(system.pipeline.seed, "pops", *place), subscriber)
        return values

    def _take_unguarded(self, phase: Phase, wiring: Wiring, data: Keys) -> None:
        step = self._runner.step(
            wiring.plan, wiring.outputs, StepOptions(self._is_eager(), inner_keys=wiring.inner_keys)
        )
        batch = replace(cast(LoadedBatch, phase.batch), data=data)
        with preserved(Attributes(self._system.progress, "samples")):
            self._strategy.take_step(step, batch, partial(self._take_step, phase, wiring, step, batch))

    def _stop_if_asked(self) -> None:
        self._strategy.agree_on_stop()
        if self._system.stop_training:
            raise _StopRequestedError

    def _stop_where_resumable(self, traces: Sequence[Trace]) -> None:
        """Act on a stop or a signal that has been agreed, after the Traces have had the chance to save the run."""
        number = self._strategy.signal
        if not (self._system.stop_training or number):
            return
        if self._system.phase.is_nested:
            raise _StopRequestedError
        self._notify(traces, "on_stop", Data())
        raise exit_for(number) if number else _StopRequestedError

    def _end(self, traces: Sequence[Trace]) -> None:
        """Give every Trace its `on_end`, whatever the others do. The first error is the one that is raised."""
        system = self._system
        self._logger.close()
        system.pipeline.close()
        system.phase = Phase(system.modes[0], system.progress.position, batch_idx=system.batch_idx)
        data = Data()
        first = system.failure
        for trace in traces:
            try:
                self._notify([trace], "on_end", data)
            except BaseException as error:
                if first is None:
                    first = error
                else:
                    first.add_note(f"Then on_end of {title(trace)} raised {type(error).__name__}: {error}")
        is_being_raised = first is system.failure
        system.failure = None
        system.is_running = False
        if first is not None and not is_being_raised:
            raise first

    def _notify(self, traces: Sequence[Trace], event: str, data: Data) -> None:
        notify(self._system, handlers(traces, event), data)


def exit_for(number: int) -> BaseException:
    """Return what ends the process as this signal would."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def explaining_failures(traces: Sequence[Trace]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for trace in traces:
            trace.on_failure(error)
        raise
