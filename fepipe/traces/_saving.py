"""Traces that save a model's weights."""

import glob
import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from fepipe._core import checks
from fepipe._core.files import PathLike
from fepipe._core.keys import title
from fepipe._core.stateful import StateDict
from fepipe._estimator._data import Data
from fepipe._estimator._progress import Every
from fepipe._estimator._trace import Trace
from fepipe.backends import load_model, save_model
from fepipe.backends._built import built
from fepipe.backends._models import weights_file
from fepipe.backends._protocol import Model
from fepipe.errors import CheckpointError, ConfigError, NonFiniteError
from fepipe.traces._best import BestWatcher, metric_or_loss
from fepipe.traces._ema import averaged
from fepipe.traces._own_files import OwnFiles, file_name, make_folder


class ModelSaver(Trace):
    """Save the weights as "<name>_epoch_<n>" after every `frequency`-th training epoch.

    A file of that name from an earlier run moves into the folder "earlier".

    The files are those of `fepipe.backends.save_model`. To resume a whole run, use RestoreWizard.

    Args:
        max_to_keep: once a new file is whole, delete this run's oldest ones beyond this many.
        weights_name: by default, the model's name.
        save_architecture: on Keras, save the whole model as a .keras file.
        every_steps: instead, save as "<name>_step_<n>" after every n-th training step.
    """

    def __init__(
        self,
        model: Model,
        save_dir: PathLike,
        frequency: int = 1,
        max_to_keep: int | None = None,
        weights_name: str | None = None,
        save_architecture: bool = False,
        *,
        every_steps: int | None = None,
    ) -> None:
        super().__init__(mode="train")
        # Rank 0 needs the others for a sharded model's weights.
        self.rank_zero_only = not built(model, "ModelSaver").is_sharded
        self.model = model
        self.weights_name = weights_name or model.model_name
        self.save_dir = weights_file(model, save_dir, self.weights_name, save_architecture, "ModelSaver").parent
        self.frequency = checks.whole_number("frequency", frequency)
        self.max_to_keep = None if max_to_keep is None else checks.whole_number("max_to_keep", max_to_keep, 0)
        self.save_architecture = checks.flag("save_architecture", save_architecture)
        self.every_steps = None if every_steps is None else checks.whole_number("every_steps", every_steps)
        if every_steps is not None and frequency != 1:
            raise ConfigError("ModelSaver takes either frequency or every_steps. For both, add a second ModelSaver.")
        # The epochs or steps whose files are there, oldest first.
        self._kept: list[int] = []
        self._files = OwnFiles()

    @property
    def _every(self) -> Every:
        return Every(self.frequency, "epoch") if self.every_steps is None else Every(self.every_steps, "step")

    def _name(self, time: int) -> str:
        return f"{self.weights_name}_{self._every.unit}_{time}"

    def _path(self, time: int) -> Path:
        return weights_file(self.model, self.save_dir, self._name(time), self.save_architecture, "ModelSaver")

    def saved_weight_files(self) -> Sequence[tuple[Model, Path]]:
        before, _, after = self._path(0).name.rpartition("_0")
        files = self.save_dir.glob(f"{glob.escape(before)}_[0-9]*{after}")
        return [(self.model, file) for file in sorted(files, key=os.path.getmtime)[-1:]]

    def on_begin(self, data: Data) -> None:
        self._kept = []
        self._files.begin(self.system)
        self.system.strategy.on_rank_zero(partial(make_folder, self.save_dir))

    def on_batch_end(self, data: Data) -> None:
        if self.every_steps is not None:
            self._save_if_due(self.system.progress.step)

    def on_epoch_end(self, data: Data) -> None:
        if self.every_steps is None:
            self._save_if_due(self.system.epoch_idx)

    def _save_if_due(self, time: int) -> None:
        if self._every.is_due(self.system.progress):
            with averaged(self.system), built(self.model).backend.files.gathered(self.model):
                self.system.strategy.on_rank_zero(partial(self._save, time))

    def _save(self, time: int) -> None:
        with self._files.writing(self._path(time)):
            save_model(self.model, self.save_dir, self._name(time), save_architecture=self.save_architecture)
        if time not in self._kept:  # An epoch that max_steps cut short ends again when the run is made longer.
            self._kept.append(time)
        while self.max_to_keep and len(self._kept) > self.max_to_keep:
            self._files.delete(self._path(self._kept.pop(0)))

    def state_dict(self) -> StateDict:
        return {f"{self._every.unit}s": list(self._kept), "checksums": dict(self._files.checksums)}

    def load_state_dict(self, state: StateDict) -> None:
        self._kept = list(state.get(f"{self._every.unit}s", ()))
        self._files.checksums = dict(state.get("checksums", {}))
        if "checksums" not in state:
            for time in self._kept:
                self._files.adopt(self._path(time))


class BestModelSaver(BestWatcher):
    """Save the weights whenever an evaluation is the best so far.

    It logs "since_best_<metric>", and "min_<metric>" or "max_<metric>". A file of the same name from an earlier run
    moves into the folder "earlier".

    Load the file with `build(weights_path=)` or `fepipe.backends.load_model`. A run in which it saves nothing fails.

    Args:
        metric: the key to follow. By default, the model's only loss.
        save_best_mode: "min" or "max". By default, the direction that the loss or metric declares.
        weights_name: by default, "<model name>_best_<metric>".
        load_best_final: load the best weights when the run ends.
        save_architecture: on Keras, save the whole model as a .keras file.

    Attributes:
        model_path: the file, or None before this run has written it.
    """

    _ARGUMENT = "save_best_mode"

    def __init__(
        self,
        model: Model,
        save_dir: PathLike,
        metric: str | None = None,
        save_best_mode: str | None = None,
        weights_name: str | None = None,
        load_best_final: bool = False,
        save_architecture: bool = False,
    ) -> None:
        self.model = model
        self.metric = metric_or_loss(model, metric, "BestModelSaver")
        self.save_best_mode = save_best_mode
        # Other Traces may read either, until the run has settled the direction.
        outputs = [f"since_best_{self.metric}", f"min_{self.metric}", f"max_{self.metric}"]
        super().__init__(self.metric, save_best_mode, outputs, "eval")
        self._settle_outputs()
        self.weights_name = weights_name or file_name(f"{model.model_name}_best_{self.metric}")
        self.save_dir = weights_file(model, save_dir, self.weights_name, save_architecture, "BestModelSaver").parent
        self.load_best_final = checks.flag("load_best_final", load_best_final)
        self.save_architecture = checks.flag("save_architecture", save_architecture)
        self._files = OwnFiles()

    def _settle_outputs(self) -> None:
        if self._direction:
            self.outputs[1:] = [f"{self._direction}_{self.metric}"]

    def _reset(self) -> None:
        super()._reset()
        self.model_path: str | None = None

    def on_prepare(self, cleanup: ExitStack) -> None:
        super().on_prepare(cleanup)
        self._settle_outputs()

    def on_begin(self, data: Data) -> None:
        super().on_begin(data)
        self._files.begin(self.system)
        self.system.strategy.on_rank_zero(partial(make_folder, self.save_dir))

    def _path(self) -> Path:
        return weights_file(self.model, self.save_dir, self.weights_name, self.save_architecture, "BestModelSaver")

    def saved_weight_files(self) -> Sequence[tuple[Model, Path]]:
        return [(self.model, self._path())] if self._path().exists() else []

    def _save(self) -> str:
        with self._files.writing(self._path()):
            return save_model(self.model, self.save_dir, self.weights_name, save_architecture=self.save_architecture)

    def _judged(self, better: bool, data: Data) -> None:
        if better:
            with built(self.model).backend.files.gathered(self.model):
                self.model_path = self.system.strategy.from_rank_zero(self._save)
        data.write_with_log(self.outputs[0], self.wait)
        data.write_with_log(self.outputs[1], float("nan") if self.best is None else self.best)

    def on_end(self, data: Data) -> None:
        system = self.system
        if self.model_path is None:
            if self.wait and system.failure is None:
                raise NonFiniteError(f"{title(self)} has saved nothing: {self.metric!r} was never finite.")
            return
        system.strategy.on_rank_zero(partial(self._find_and_load, Path(self.model_path)))
        if self.load_best_final and system.failure is None:
            if system.strategy.is_sharded:
                load_model(self.model, system.gather(self.model_path)[0])
            system.strategy.share_weights([self.model])

    def _find_and_load(self, written: Path) -> None:
        if (path := self._files.find(written)) is not None:
            self.model_path = str(path)
            if self.load_best_final and not self.system.strategy.is_sharded:
                load_model(self.model, path)
        elif self.load_best_final:
            raise CheckpointError(f"The best weights cannot be loaded: {written} is gone, or has been overwritten.")

    def state_dict(self) -> StateDict:
        # A model's default name, and so the file's, may be another when the run is resumed.
        return super().state_dict() | {"file": self.model_path, "checksums": dict(self._files.checksums)}

    def _load_best(self, state: StateDict) -> None:
        super()._load_best(state)
        self._files.checksums = dict(state.get("checksums", {}))
        if not state["file"] or state["file"] == self.model_path:
            return
        written = Path(state["file"])
        here = self.save_dir / written.name
        if "checksums" not in state:
            self._files.adopt(here)
        # The folder has been moved, or the script names another one now.
        self.model_path = str(here if self._files.find(here) or not written.is_absolute() else written)
