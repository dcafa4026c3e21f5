"""Exact resume."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from types import FrameType

from fepipe._core import checks
from fepipe._core.blame import add_context, warn
from fepipe._core.files import PathLike, path_argument
from fepipe._core.stateful import StateDict
from fepipe._estimator import _provenance as provenance
from fepipe._estimator import _settings as settings
from fepipe._estimator._base import SavedBase, trained_weights
from fepipe._estimator._data import Data
from fepipe._estimator._divergence import Divergence
from fepipe._estimator._loop import exit_for
from fepipe._estimator._migrations import renamed
from fepipe._estimator._progress import Every, Position
from fepipe._estimator._replicated._checkpoints import take_own_part
from fepipe._estimator._state import (
    Freezing,
    load_history,
    load_network_state,
    load_parts,
    load_progress,
    named,
    optimizers_of,
    progress,
    require_fitting_weights,
    require_same_models,
    run_state,
)
from fepipe._estimator._system import System
from fepipe._estimator._trace import TraceOrder
from fepipe._estimator._trained import RunKeeper, make_lazy_weights
from fepipe._instrument._events import (
    Subscriber,
)
from fepipe._instrument._instrumentation import Instrumentation
from fepipe.backends._built import built
from fepipe.backends._hooks import Primitive
from fepipe.errors import CheckpointError
from fepipe.ops._runner import ops_in
from fepipe.schedule import _items_ever
from fepipe.traces._adapting import EarlyStopping
from fepipe.traces._checkpoints import CheckpointFolder, SharedFolder, read_trained, with_own_shards
from fepipe.traces._ema import averaged
from fepipe.traces._half_counted import half_counted, withholding


class _UnsavedDraws(Subscriber):
    found = False

    def on_primitive(self, call: Primitive) -> None:
        self.found |= call.unreplayable


def _by_present_names(system: System, state: StateDict) -> StateDict:
    if "first_format" not in state:
        return state
    traces = renamed(state["traces"], named(_items_ever([system.monitor_trace, *system.traces])))
    ops = renamed(state["network"]["ops"], named(ops_in([*system.network.ops, *system.network.postprocessing])))
    return state | {"traces": traces, "network": state["network"] | {"ops": ops}}


class RestoreWizard(RunKeeper):
    """Save checkpoints of the whole run, so that running the same script again resumes it.

    A run resumes in the middle of an epoch too, and with any number of workers. On a CPU its final weights are
    bit-identical to an unbroken run's. On a GPU that also needs `enable_deterministic`. Samples that were already used
    are not loaded again, except from the sources below. `Estimator.test` and `predict` also take their weights from
    here. To move a run, copy the whole folder.

    ## Stops

    | What happens | Result |
    |---|---|
    | SIGTERM or Ctrl-C | The step finishes and is saved, and the process exits non-zero. |
    | a second Ctrl-C, or SIGKILL | The run stops at once. The steps since the latest checkpoint are run again. |
    | a kill or a full disk during a save | The last checkpoint stays whole. |
    | a damaged checkpoint | The one before it is used, with a warning. If none is whole, that is an error. |
    | weights that have turned non-finite | The run fails instead of saving them. |
    | a stop by another Trace | If that Trace has a `state_dict`, the run stays stopped. If not, it only pauses. |
    | a script that calls `fit` several times | A call that had ended returns at once, with its history and weights. |

    ## Changes to the script

    The warning or error names the setting and both of its values.

    | Change | Result |
    |---|---|
    | more `epochs`, or more `patience` in EarlyStopping | A run that had ended continues. |
    | Traces, the code of functions, `torch.compile` | Applied without a warning. |
    | learning rate, weight decay, an op's arguments, mixed precision | Applied; an error once the run has ended. |
    | a learning rate or weight decay that a scheduler had moved; other optimizer settings | An error. |
    | the ops or their order, layers and their settings, the weights' dtype, `batch_size`, steps per epoch | An error. |
    | the data, as after another `split` | An error, in `test` too, unless `allow_changed_data`. |
    | weight shapes, the optimizer's class or weights, the seed | An error that no argument lifts. |

    A seed that was chosen automatically is restored. Your own dataset or DataLoader must keep its length, a Subset's
    indices, and 32 evenly spaced rows of the lists, arrays and tables that it holds. Files are not opened to compare.

    ## Frozen weights

    With LoRA or frozen layers, a checkpoint holds only what changes. The frozen base is written once, to
    `base-*.safetensors`. Each save checks that it is unchanged, so unfreezing a layer or writing to one loses nothing.
    Resuming, `test` and `predict` compare the script's frozen weights with those that the run began with:

    - If they are the same, the base files are not read. One that is missing is written again at the next save.
    - If they came from `weights_path`, `load_model` or Hugging Face's `from_pretrained` and share no matrix with the
      run's, that is an error. `allow_changed_settings`, or `restore=True` in `test` and `predict`, uses the run's base.
    - If they differ in any other way, as unseeded random weights do, the run's base is put back, with a warning.

    ## Shards, streams and loaders

    | Source | What is read again |
    |---|---|
    | shards | about a window; a changed shard is an error that names it, and a moved one is fine |
    | a stream with `state_dict` and `load_state_dict` | one shuffle buffer |
    | any other stream, or a Hugging Face stream with its own `shuffle` | the round so far, without running the ops |
    | buckets and packing | one pool, beside what its source needs |
    | a DataLoader | everything up to the saved batch |
    | a DataLoader with no workers, over a stream with a state | up to 16 batches |

    These resume on another number of processes too, unless a stream is split by process. A stream is compared with
    what it gave at the saved place. If it differs, a warning says that this round may repeat or miss samples.

    ## Your own Traces and ops

    They are restored through their `state_dict` and `load_state_dict`. State in plain attributes is not seen. Frozen
    layers, parameter groups that a Trace has added, and the random generators of TensorOps and layers are restored.

    On resuming, `on_begin` fires with `system.resumed` set and the counters restored. In the middle of an epoch,
    `on_epoch_begin` fires again too. `load_state_dict` comes after those, and gets each tensor back on its device. If
    the models have left that GPU, or it is gone, the tensors follow the models.

    A metric that is new or has no `state_dict` cannot continue in the middle of an epoch. An evaluation is then run
    again from its start. In training, that epoch's value is left out of the log, with a warning.

    Resuming warns of what it cannot restore: generators, `tf.data` and one-shot loaders, a DataLoader's persistent
    workers, plain `tf.random`, and ops that keep their state inside workers.

    Args:
        directory: holds the two latest checkpoints, the frozen weights, the history, and the weights that each `fit`
            ended with. One run at a time can use it.
        frequency: save after every n-th training epoch. The end of the run is always saved, and in a run
            by steps each evaluation.
        every_steps: also save after every n-th training step.
        allow_changed_data: warn, instead of raising an error, when the data is not what it was.
        allow_changed_settings: continue with the script's values where a changed setting is an error.
    """

    run_order = TraceOrder.CHECKPOINT
    explains_errors = True

    def __init__(
        self,
        directory: PathLike,
        frequency: int = 1,
        *,
        every_steps: int | None = None,
        allow_changed_data: bool = False,
        allow_changed_settings: bool = False,
    ) -> None:
        super().__init__(mode=("train", "eval"))
        self.directory = path_argument("directory", directory)
        self.frequency = checks.whole_number("frequency", frequency)
        self.every_steps = None if every_steps is None else checks.whole_number("every_steps", every_steps)
        self.allow_changed_data = checks.flag("allow_changed_data", allow_changed_data)
        self.allow_changed_settings = checks.flag("allow_changed_settings", allow_changed_settings)

    def saved_run(self, system: System) -> tuple[Path, StateDict] | None:
        return with_own_shards(system.strategy.from_rank_zero(lambda: read_trained(self.directory)), system.strategy)

    def on_prepare(self, cleanup: ExitStack) -> None:
        self._folder = SharedFolder(self.directory, self.system.strategy)
        cleanup.callback(self._folder.close)
        # What a resumed run sets up, by how long it lasts.
        self._until_loaded = cleanup.enter_context(ExitStack())
        self._first_step = cleanup.enter_context(ExitStack())
        self._first_mode = cleanup.enter_context(ExitStack())
        self._draws: _UnsavedDraws | None = None
        self._state: StateDict | None = None
        self._result: StateDict | None = None
        # A half-done epoch's state, until the Traces have begun that epoch again.
        self._pending: StateDict | None = None
        self._last_saved: tuple[object, Path] | None = None
        self._provenance = provenance.describe(self.system)
        cleanup.callback(settings.note_end_of_run, self.system.network.models)
        if latest := self._folder.load(CheckpointFolder.load_latest):
            self._path = latest[0]
            with self._naming_the_checkpoint():
                self._resume(latest[1])
        if self._state is None and self._result is None:
            self._folder.tell(lambda folder: folder.note_first_weights(self.system.network.models))
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                cleanup.callback(signal.signal, number, signal.signal(number, self._on_signal) or signal.SIG_DFL)

    @contextmanager
    def _naming_the_checkpoint(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            add_context(
                error, f"The checkpoint is {self._path}. To start afresh, give RestoreWizard another directory."
            )
            raise

    def _resume(self, state: StateDict) -> None:
        system = self.system
        if state["fit"] < system.progress.fit and (state["finished"] or state["stopped"]):
            return  # An earlier call of `fit` wrote it, and this one goes on from the weights as they are.
        provenance.adopt_seed(system.pipeline, state["provenance"]["seed"])
        self._provenance["seed"] = system.pipeline.seed
        system.resumed = True
        make_lazy_weights(system)
        if result := self._folder.load(lambda folder: folder.load_result(range(system.progress.fit, state["fit"]))):
            self._recall(*result)
            return
        state, again = self._with_whole_evaluation(state)
        before = state["provenance"]
        self._provenance["first_weights"] = before["first_weights"] or self._provenance["first_weights"]
        self._changed_data = provenance.changed_data(before["data"], self._provenance["data"])
        provenance.refuse_changed_data([] if self.allow_changed_data else self._changed_data)
        self._changes = settings.compare(before, self._provenance, state["tuning"], system)
        require_same_models(system.network, state["network"])
        if self._changes.conflicting and not self.allow_changed_settings:
            # Weights that do not fit come first, since no argument gets past those.
            whole = SavedBase(system, self.directory, state).completed(state)
            require_fitting_weights(system.network, whole["network"])
        self._refuse(self._changes.conflicting, "The script has changed")
        base = self._checked_base(state)
        state["traces"] = base.filled(state["traces"])
        self._has_own_draws = take_own_part(system, state)
        self._state = state = _by_present_names(system, state) | again
        load_network_state(system.network, base.completed(state)["network"], quiet=True)
        base.warn_of_differences()
        load_progress(system, state)
        for model in system.network.models:
            for optimizer in optimizers_of(model):
                self._until_loaded.enter_context(built(model).backend.optimizers.groups_added_once(optimizer))

    def _checked_base(self, state: StateDict) -> SavedBase:
        base = SavedBase(self.system, self.directory, state)
        if not self.allow_changed_settings:
            base.refuse_another("give RestoreWizard allow_changed_settings=True")
        return base

    def _refuse(self, changes: Sequence[str], reason: str) -> None:
        if changes and not self.allow_changed_settings:
            raise CheckpointError(
                f"{reason}: {'; '.join(changes)}. Put that back, or give RestoreWizard allow_changed_settings=True to "
                "continue with the script's values."
            )

    def _with_whole_evaluation(self, state: StateDict) -> tuple[StateDict, StateDict]:
        """Go back to the start of an evaluation that a metric would miss a part of.

        Returns:
            A checkpoint, and the entries that replace its own where none was made at that start.
        """
        system, place = self.system, Position(**state["place"])
        is_open = system.modes[place.phase] == "eval" and not state["stopped_for_good"]
        if not (is_open and half_counted(system, _by_present_names(system, state))):
            return state, {}
        if earlier := self._folder.load(
            lambda folder: folder.go_back_to_start_of(state["fit"], place.epoch, place.phase)
        ):
            self._path, state = earlier
            return state, {}
        return state, {"place": asdict(replace(place, dataset=None, data=None, batches_before=0))}

    def _recall(self, path: Path, result: StateDict) -> None:
        """This call of `fit` was done before, and a later one will resume. The code between them needs its result."""
        system, models = self.system, self.system.network.models
        if len(models) != len(result["weights"]):
            raise CheckpointError(
                f"The Network has changed: it had {len(result['weights'])} models, not {len(models)}."
            )
        base = self._checked_base(result)
        for model, weights in base.weights().items():
            built(model).backend.state.load_model_state(model, weights)
        base.warn_of_differences()
        settings.tune(models, result.get("tuning", ()))
        load_progress(system, result)
        system.progress.position = Position(system.epochs.stop)
        self._result = result
        self._say(f"this call of fit has already ended, with the weights in {path}; the next call resumes")

    def on_begin(self, data: Data) -> None:
        system = self.system
        state, self._state = self._state, None
        self._freezing = Freezing(system.network)
        if self._result is not None:
            load_history(system, self._result)
            self._freezing.apply(self._result["trainable"])
        if state is not None:
            self._go_on_from(state)
        self._divergence = Divergence(system.network)

    def _go_on_from(self, state: StateDict) -> None:
        system = self.system
        # The other Traces have just begun afresh, and will do so again at the start of an epoch that is half done.
        self._load(state, quiet=False)
        system.stop_training |= state["stopped_for_good"]
        if has_ended := system.stop_training or system.is_finished:
            with self._naming_the_checkpoint():
                self._refuse(self._changes.applied, "The run has already ended, so a change would do nothing")
        system.strategy.on_rank_zero(partial(self._tell_of_resuming, state["provenance"]["ranks"]))
        if has_ended:
            self._say("this run has already ended" + (", stopped by a Trace" if system.stop_training else ""))
        if has_ended or system.progress.position.dataset is None:
            self._until_loaded.close()
        else:
            self._pending = state
            self._first_mode.enter_context(withholding(system, state))
        if not has_ended and (backend := system.network.backend) is not None and backend.state.has_unsaved_generators:
            self._draws = _UnsavedDraws()
            self._first_step.enter_context(Instrumentation(backend).subscribe(self._draws))

    def _tell_of_resuming(self, ranks: int) -> None:
        system = self.system
        changes = [*self._changed_data, *self._changes.conflicting, *self._changes.applied]
        if ranks != system.world_size:
            changes.append(f"the number of ranks went from {ranks} to {system.world_size}")
        if system.max_steps is not None and system.progress.updates > system.max_steps:
            changes.append(f"max_steps is {system.max_steps}, and the weights are those of step {system.global_step}")
        if system.total_epochs is not None and system.epoch_idx > system.total_epochs:
            changes.append(f"epochs is {system.total_epochs}, and the weights are those of epoch {system.epoch_idx}")
        if changes:
            warn(f"The resumed run will not equal an unbroken one: {'; '.join(changes)}.")
        for reason in provenance.unreplayable(system.pipeline):
            warn(f"The resumed run may not equal an unbroken one: {reason}.")
        self._say(f"resuming after step {system.global_step} of epoch {system.epoch_idx}, from {self._path}")

    def _load(self, state: StateDict, quiet: bool) -> None:
        load_history(self.system, state)
        self._freezing.apply(state["trainable"])
        # The base is compared afresh, since a Trace may have written to it.
        load_parts(self.system, SavedBase(self.system, self.directory, state).completed(state), quiet)
        settings.tune(self.system.network.models, self._changes.tuning)
        if not self._has_own_draws:
            self.system.strategy.reseed()

    def on_ds_begin(self, data: Data) -> None:
        """In a half-done epoch the Traces have just started afresh, so their saved state goes over that."""
        state, self._pending = self._pending, None
        if state is None:
            return
        self._until_loaded.close()
        self.system.phase.logs.update(state["dataset_logs"])
        self._load(state, quiet=True)

    def on_batch_end(self, data: Data) -> None:
        training = self.system.mode == "train"
        if self._draws is not None and training:
            draws, self._draws = self._draws, None
            self._first_step.close()
            if draws.found:
                warn("The resumed run will not equal an unbroken one: tf.random cannot be restored. Use keras.random.")
        progress = self.system.progress
        was_evaluated = self.system.is_by_steps and progress.ends_step and progress.evaluated_at == progress.updates
        if training and (was_evaluated or Every(self.every_steps or 0, "step").is_due(progress)):
            self._save()

    def on_epoch_end(self, data: Data) -> None:
        system = self.system
        if system.phase.is_nested:
            return
        self._first_mode.close()
        if system.is_finished or (system.mode == "train" and Every(self.frequency, "epoch").is_due(system.progress)):
            self._save()

    def on_stop(self, data: Data) -> None:
        path = self._save()
        if self.system.strategy.signal:
            self._say(f"saved step {self.system.global_step} to {path}; run the same command to resume")

    def on_end(self, data: Data) -> None:
        system = self.system
        if system.failure is not None:
            return
        if self._result is None:
            # Other Traces have just ended, and may have put the best weights back.
            weights = [built(model).backend.state.live_state(model) for model in system.network.models]
            result = progress(system) | self._changed_by_the_run() | {"weights": weights}
            result = system.strategy.with_shards_stored(result, self.directory)
            self._folder.ask(lambda folder: folder.save_result(result, trained_weights(system.network)))
        if system.signal:
            raise exit_for(system.signal)

    def _changed_by_the_run(self) -> StateDict:
        tuning = [settings.tuning_of(model) for model in self.system.network.models]
        return {"trainable": self._freezing.changes(), "tuning": tuning}

    def _is_stopped_for_good(self) -> bool:
        """A Trace with state has judged the run, and any other stop is taken for a pause.

        EarlyStopping judges again when it is restored, so that more patience lets the run go on.
        """
        stopper = self.system.stopped_by
        has_judged = stopper is not None and not isinstance(stopper, EarlyStopping) and bool(stopper.state_dict())
        return bool(self.system.stop_training) and has_judged

    def _save(self) -> Path:
        system = self.system
        stops = system.gather([bool(system.stop_training), self._is_stopped_for_good()])
        facts = {
            "finished": system.is_finished,
            "stopped": any(stopped for stopped, _ in stops),
            "stopped_for_good": any(for_good for _, for_good in stops),
        }
        # A second copy would only push the checkpoint before it out.
        moment = (
            system.epoch_idx,
            system.mode,
            system.batch_idx,
            system.progress.position.dataset,
            system.progress.evaluated_at,
            facts,
        )
        if self._last_saved is None or self._last_saved[0] != moment:
            with averaged(system, False):
                self._divergence.check(system)  # Ruined weights must not push out the checkpoints that are sound.
                state = system.strategy.with_shards_stored(run_state(system), self.directory)
                state = system.strategy.joint_checkpoint(state)
                state |= self._changed_by_the_run() | facts | {"provenance": self._provenance}
                trained = trained_weights(system.network)
                self._last_saved = moment, self._folder.ask(lambda folder: folder.save(state, trained))
        return self._last_saved[1]

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.system.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.system.signal = number

    def _say(self, message: str) -> None:
        if self.system.verbose:
            print(f"fepipe-RestoreWizard: {message}", flush=True)
