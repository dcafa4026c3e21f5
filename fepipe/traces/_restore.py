"""Exact resume."""

import signal
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fepipe._core import checks
from fepipe._core.blame import add_context, warn
from fepipe._core.files import PathLike
from fepipe._estimator import _provenance as provenance
from fepipe._estimator._data import Data
from fepipe._estimator._loop import Place
from fepipe._estimator._state import load_network_state, load_parts, load_progress, run_state
from fepipe._estimator._trace import Trace
from fepipe._estimator._warmup import warm_up
from fepipe.backends._primitives import Call, Watch, watching
from fepipe.errors import CheckpointError
from fepipe.traces._checkpoints import CheckpointFolder


class _UnsavedDraws(Watch):
    found = False

    def on_call(self, call: Call) -> None:
        self.found |= call.unreplayable


class RestoreWizard(Trace):
    """Save the whole run, so that running the same script again carries on to the very same weights.

    While it is active, SIGTERM and Ctrl-C finish the step, save, and exit non-zero. A second Ctrl-C stops at once.
    Your own Traces and ops are restored through their `state_dict` and `load_state_dict`.

    Args:
        directory: holds the two latest checkpoints. One run at a time can use it.
        frequency: save after every n-th training epoch. The end of the run is always saved.
        every_steps: also save after every n-th training step.
        allow_changed_data: warn, instead of refusing, when the data is not what it was.
    """

    _rank = 4
    _explains_itself = True

    def __init__(
        self,
        directory: PathLike,
        frequency: int = 1,
        every_steps: int | None = None,
        *,
        allow_changed_data: bool = False,
    ) -> None:
        super().__init__(mode=("train", "eval"))
        self.directory = Path(directory).expanduser()
        self.frequency = checks.whole_number("frequency", frequency)
        self.every_steps = None if every_steps is None else checks.whole_number("every_steps", every_steps)
        self.allow_changed_data = allow_changed_data

    def _before_begin(self, cleanup: ExitStack) -> None:
        self._folder = CheckpointFolder(self.directory)
        cleanup.callback(self._folder.close)
        self._signal: int | None = None
        self._first_step = cleanup.enter_context(ExitStack())
        self._draws: _UnsavedDraws | None = None
        self._state: Any = None
        if latest := self._folder.load_latest():
            try:
                self._resume(*latest)
            except CheckpointError as error:
                add_context(
                    error, f"The checkpoint is {latest[0]}. To start afresh, give RestoreWizard another directory."
                )
                raise
        self._provenance = provenance.describe(self.system)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                cleanup.callback(signal.signal, number, signal.signal(number, self._on_signal) or signal.SIG_DFL)

    def _resume(self, path: Path, state: Any) -> None:
        system, loop = self.system, self.system._loop
        if state["fit"] < system._fit_number and (state["finished"] or state["stopped"]):
            return  # An earlier call of `fit` wrote it, and this one goes on from the weights as they are.
        provenance.adopt_seed(system.pipeline, state["provenance"]["seed"])
        if state["fit"] > system._fit_number:  # This call of `fit` was done before; a later one will resume.
            loop.place, system.resumed = Place(system.total_epochs + 1), True
            return
        provenance.compare(state["provenance"], provenance.describe(system), self.allow_changed_data)
        try:
            load_network_state(system.network, state["network"], quiet=True)
        except CheckpointError:  # A model may make its weights only when it is first called.
            warm_up(
                system, loop.monitored, list(system.pipeline.get_modes() - {"test"}), range(1, system.total_epochs + 1)
            )
            load_network_state(system.network, state["network"], quiet=True)
        load_progress(system, state)
        system._fits, system.resumed, self._state = state["fit"] + 1, True, state
        for reason in provenance.unreplayable(system.pipeline):
            warn(f"The resumed run may not equal an unbroken one: {reason}.")
        self._say(f"resuming after step {system.global_step} of epoch {system.epoch_idx}, from {path}")

    def on_begin(self, data: Data) -> None:
        if (state := self._state) is None:
            return
        system, self._state = self.system, None
        # The other Traces have just begun afresh, and will do so again at the start of an epoch that is half done.
        self._load(state, quiet=False)
        if system._loop.place.dataset is not None:
            system._loop.on_resume = lambda: self._load(state, quiet=True)
        system.stop_training = state["stopped_for_good"]
        if system.stop_training or system._loop.is_finished:
            self._say("this run has already ended")
        elif (backend := system.network._backend) is not None and backend.name == "tf":
            self._draws = _UnsavedDraws()
            self._first_step.enter_context(watching(backend, self._draws))

    def _load(self, state: Any, quiet: bool) -> None:
        self.system.summary.history.clear()
        self.system.summary._extend(state["history"])
        self.system._loop.dataset_logs.update(state["dataset_logs"] if quiet else {})
        load_parts(self.system, state, quiet)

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
        if self._signal is not None and self.system._failure is None:
            self._leave()

    def _save_if(self, due: bool) -> None:
        system, loop, signalled = self.system, self.system._loop, self._signal is not None
        if not (due or signalled or system.stop_training):
            return
        ending = {
            "finished": loop.is_finished,
            "stopped": system.stop_training,
            # A Trace with state, such as EarlyStopping, has judged the run. Any other stop is taken for a pause.
            "stopped_for_good": bool(system.stop_training and loop.stopper is not None and loop.stopper.state_dict()),
        }
        path = self._folder.save(run_state(system) | ending | {"provenance": self._provenance})
        if signalled:
            self._say(f"saved step {system.global_step} to {path}; run the same command to go on")
            self._leave()

    def _on_signal(self, number: int, frame: Any) -> None:
        if self._signal is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def _leave(self) -> None:
        raise KeyboardInterrupt if self._signal == signal.SIGINT else SystemExit(128 + (self._signal or 0))

    def _say(self, message: str) -> None:
        if self.system.log_steps is not None:
            print(f"fepipe-RestoreWizard: {message}", flush=True)
