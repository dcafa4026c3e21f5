"""Exact resume."""

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fepipe._core import checks
from fepipe._core.blame import add_context, warn
from fepipe._core.files import PathLike, path_argument
from fepipe._core.keys import title
from fepipe._estimator import _provenance as provenance
from fepipe._estimator._data import Data
from fepipe._estimator._place import Place
from fepipe._estimator._rank_states import of_all_ranks, take_own_part
from fepipe._estimator._state import (
    Freezing,
    load_history,
    load_network_state,
    load_parts,
    load_progress,
    named,
    progress,
    run_state,
)
from fepipe._estimator._trace import Trace, handlers
from fepipe._estimator._warmup import warm_up
from fepipe._estimator._wiring import active_traces
from fepipe.backends._built import built
from fepipe.backends._primitives import Call, Watch, watching
from fepipe.errors import CheckpointError
from fepipe.schedule import _items_ever
from fepipe.traces._adapting import EarlyStopping
from fepipe.traces._checkpoints import CheckpointFolder, SharedFolder


class _UnsavedDraws(Watch):
    found = False

    def on_call(self, call: Call) -> None:
        self.found |= call.unreplayable


class RestoreWizard(Trace):
    """Save the whole run, so that running the same script again carries on to the very same weights.

    While it is active, SIGTERM and Ctrl-C finish the step, save, and exit non-zero. A second Ctrl-C stops at once.
    Your own Traces and ops are restored through their `state_dict` and `load_state_dict`.

    Args:
        directory: holds the two latest checkpoints, and the weights that each `fit` ended with. One run at a time can
            use it.
        frequency: save after every n-th training epoch. The end of the run is always saved.
        every_steps: also save after every n-th training step.
        allow_changed_data: warn, instead of refusing, when the data is not what it was.
    """

    _order = 4
    _explains_itself = True

    def __init__(
        self,
        directory: PathLike,
        frequency: int = 1,
        *,
        every_steps: int | None = None,
        allow_changed_data: bool = False,
    ) -> None:
        super().__init__(mode=("train", "eval"))
        self.directory = path_argument("directory", directory)
        self.frequency = checks.whole_number("frequency", frequency)
        self.every_steps = None if every_steps is None else checks.whole_number("every_steps", every_steps)
        self.allow_changed_data = checks.flag("allow_changed_data", allow_changed_data)

    def _before_begin(self, cleanup: ExitStack) -> None:
        exchange = self.system._exchange
        self._folder = CheckpointFolder(self.directory) if exchange is None else SharedFolder(self.directory, exchange)
        cleanup.callback(self._folder.close)
        self._first_step = cleanup.enter_context(ExitStack())
        self._draws: _UnsavedDraws | None = None
        self._state: Any = None
        self._result: Any = None
        self._provenance = provenance.describe(self.system)
        if latest := self._folder.load_latest():
            try:
                self._resume(*latest)
            except CheckpointError as error:
                add_context(
                    error, f"The checkpoint is {latest[0]}. To start afresh, give RestoreWizard another directory."
                )
                raise
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                cleanup.callback(signal.signal, number, signal.signal(number, self._on_signal) or signal.SIG_DFL)

    def _resume(self, path: Path, state: Any) -> None:
        system = self.system
        if state["fit"] < system._fit_number and (state["finished"] or state["stopped"]):
            return  # An earlier call of `fit` wrote it, and this one goes on from the weights as they are.
        provenance.adopt_seed(system.pipeline, state["provenance"]["seed"])
        self._provenance["seed"], system.resumed = system.pipeline.seed, True
        if result := self._folder.load_result(range(system._fit_number, state["fit"])):
            self._recall(*result)
            return
        self._has_own_draws = take_own_part(system, state)
        changes = provenance.compare(state["provenance"], self._provenance, self.allow_changed_data)
        self._with_weights_made(lambda: load_network_state(system.network, state["network"], quiet=True))
        load_progress(system, state)
        self._state = state
        if changes and system.rank == 0:
            warn(f"The resumed run will not equal an unbroken one: {'; '.join(changes)}.")
        for reason in provenance.unreplayable(system.pipeline) if system.rank == 0 else ():
            warn(f"The resumed run may not equal an unbroken one: {reason}.")
        self._say(f"resuming after step {system.global_step} of epoch {system.epoch_idx}, from {path}")

    def _recall(self, path: Path, result: Any) -> None:
        """This call of `fit` was done before, and a later one will resume. The code between them needs its result."""
        system, models = self.system, self.system.network.models
        if len(models) != len(result["weights"]):
            raise CheckpointError(
                f"The Network has changed: it had {len(result['weights'])} models, not {len(models)}."
            )

        def load() -> None:
            for model, weights in zip(models, result["weights"], strict=True):
                built(model).backend.load_model_state(model, weights)

        self._with_weights_made(load)
        load_progress(system, result)
        system._loop.place, self._result = Place(system.total_epochs + 1), result
        self._say(f"this call of fit has already ended, with the weights in {path}; the next call goes on")

    def _with_weights_made(self, load: Callable[[], None]) -> None:
        system = self.system
        try:
            load()
        except CheckpointError:  # A model may make its weights only when it is first called.
            modes = sorted(system.pipeline.get_modes() - {"test"})
            warm_up(system, system._loop.monitored, modes, range(1, system.total_epochs + 1))
            load()

    def on_begin(self, data: Data) -> None:
        system, state, self._state = self.system, self._state, None
        self._freezing = Freezing(system.network)
        if self._result is not None:
            load_history(system, self._result)
            self._freezing.apply(self._result["trainable"])
        if state is None:
            return
        # The other Traces have just begun afresh, and will do so again at the start of an epoch that is half done.
        self._load(state, quiet=False)
        system.stop_training |= state["stopped_for_good"]
        if system.stop_training or system._loop.is_finished:
            self._say(f"this run has already ended{', stopped by a Trace' * system.stop_training}")
            return
        if system._loop.place.dataset is not None:
            system._loop.on_resume = lambda: self._load(state, quiet=True)
            self._warn_of_partial_figures(state)
        if (backend := system.network._backend) is not None and backend.name == "tf":
            self._draws = _UnsavedDraws()
            self._first_step.enter_context(watching(backend, self._draws))

    def _warn_of_partial_figures(self, state: Any) -> None:
        system, place = self.system, self.system._loop.place
        mode = system._loop.modes[place.phase]
        unsaved = [trace for name, trace in named(_items_ever(system.traces)).items() if name not in state["traces"]]
        for trace in active_traces(system, mode, place.epoch):
            adds_up = trace.outputs and handlers([trace], "on_batch_end") and handlers([trace], "on_epoch_end")
            if adds_up and trace in unsaved:
                cause = "has no state_dict" if type(trace).state_dict is Trace.state_dict else "is new"
                warn(
                    f"{title(trace)} {cause}, so what it writes at the end of {mode} in epoch {place.epoch} will leave "
                    f"out the {system.batch_idx} batch(es) before the checkpoint."
                )

    def _load(self, state: Any, quiet: bool) -> None:
        load_history(self.system, state)
        self.system._loop.dataset_logs.update(state["dataset_logs"] if quiet else {})
        self._freezing.apply(state["trainable"])
        load_parts(self.system, state, quiet)
        if self.system._loop.team is not None and not self._has_own_draws:
            self.system._loop.team.draw_apart()

    def on_batch_end(self, data: Data) -> None:
        training = self.system.mode == "train"
        if self._draws is not None and training:
            draws, self._draws = self._draws, None
            self._first_step.close()
            if draws.found:
                warn("The resumed run will not equal an unbroken one: tf.random cannot be restored. Use keras.random.")
        self._save_if(bool(training and self.every_steps and (self.system.global_step or 0) % self.every_steps == 0))

    def on_epoch_end(self, data: Data) -> None:
        system = self.system
        self._save_if((system.mode == "train" and system.epoch_idx % self.frequency == 0) or system._loop.is_finished)

    def on_end(self, data: Data) -> None:
        system = self.system
        if system._failure is not None:
            return
        if self._result is None:
            # Other Traces have just ended, and may have put the best weights back.
            weights = [built(model).backend.model_state(model) for model in system.network.models]
            result = progress(system) | {"weights": weights, "trainable": self._freezing.changes()}
            self._folder.save_result(system._fit_number, result)
        if system._signal is not None:
            self._leave(system._signal)

    def _save_if(self, due: bool) -> None:
        system = self.system
        if system._exchange is None and (due or system._signal or system.stop_training):
            self._save(system._signal or 0)
        elif due:
            self._save(0)

    def _on_agreed_stop(self, signal: int) -> None:
        self._save(signal)

    def _save(self, signalled: int) -> None:
        system, loop = self.system, self.system._loop
        loop.divergence.check(system)  # Ruined weights must not push out the checkpoints that are sound.
        # A Trace with state has judged the run, and any other stop is taken for a pause. EarlyStopping judges again
        # when it is restored, so that more patience lets the run go on.
        judged = loop.stopper is not None and not isinstance(loop.stopper, EarlyStopping) and loop.stopper.state_dict()
        stops = system.gather([bool(system.stop_training), bool(system.stop_training and judged)])
        more = {
            "finished": loop.is_finished,
            "stopped": any(stopped for stopped, _ in stops),
            "stopped_for_good": any(for_good for _, for_good in stops),
            "trainable": self._freezing.changes(),
            "provenance": self._provenance,
        }
        path = self._folder.save(of_all_ranks(system, run_state(system)) | more)
        if signalled:
            self._say(f"saved step {system.global_step} to {path}; run the same command to go on")
            self._leave(signalled)

    def _on_signal(self, number: int, frame: Any) -> None:
        if self.system._signal is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.system._signal = number

    @staticmethod
    def _leave(number: int) -> None:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _say(self, message: str) -> None:
        if self.system._prints:
            print(f"fepipe-RestoreWizard: {message}", flush=True)
