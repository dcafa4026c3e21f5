"""Traces that save a model's weights."""

import re
from pathlib import Path
from typing import Any

from fepipe._core import checks
from fepipe._core.files import PathLike
from fepipe._estimator._data import Data
from fepipe._estimator._replicas import share_weights
from fepipe._estimator._trace import Trace
from fepipe.backends import load_model, save_model
from fepipe.backends._built import built
from fepipe.backends._models import weights_file
from fepipe.backends._protocol import Model
from fepipe.errors import ConfigError
from fepipe.traces._best import BestWatcher, metric_or_loss


def file_name(text: str) -> str:
    """Replace what some file system would not take in a name."""
    return re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", text)


def make_folder(folder: Path) -> None:
    """Fail at the start of a run, and not after its first epoch."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot make the folder {folder}: {error.strerror}. Choose another place.") from error


class ModelSaver(Trace):
    """Save the weights as "<name>_epoch_<n>" after every `frequency`-th training epoch.

    Args:
        max_to_keep: once a new file is whole, delete this run's oldest ones beyond this many.
        weights_name: by default, the model's name.
        save_architecture: on Keras, save the whole model as a .keras file.
    """

    _lead_only = True

    def __init__(
        self,
        model: Model,
        save_dir: PathLike,
        frequency: int = 1,
        max_to_keep: int | None = None,
        weights_name: str | None = None,
        save_architecture: bool = False,
    ) -> None:
        super().__init__(mode="train")
        built(model, "ModelSaver")
        self.model, self.weights_name = model, weights_name or model.model_name
        self.save_dir = weights_file(model, save_dir, self.weights_name, save_architecture, "ModelSaver").parent
        self.frequency = checks.whole_number("frequency", frequency)
        self.max_to_keep = None if max_to_keep is None else checks.whole_number("max_to_keep", max_to_keep, 0)
        self.save_architecture = checks.flag("save_architecture", save_architecture)
        self._epochs: list[int] = []

    def _name(self, epoch: int) -> str:
        return f"{self.weights_name}_epoch_{epoch}"

    def on_begin(self, data: Data) -> None:
        self._epochs = []
        make_folder(self.save_dir)

    def on_epoch_end(self, data: Data) -> None:
        if (epoch := self.system.epoch_idx) % self.frequency:
            return
        save_model(self.model, self.save_dir, self._name(epoch), save_architecture=self.save_architecture)
        self._epochs.append(epoch)
        while self.max_to_keep and len(self._epochs) > self.max_to_keep:
            oldest = self._name(self._epochs.pop(0))
            weights_file(self.model, self.save_dir, oldest, self.save_architecture, "ModelSaver").unlink(True)

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": list(self._epochs)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epochs = list(state["epochs"])


class BestModelSaver(BestWatcher):
    """Save the weights whenever an evaluation is the best so far. It logs "since_best_<metric>" and "min_<metric>".

    Args:
        metric: the key to follow. By default, the model's only loss.
        save_best_mode: "min" or "max".
        weights_name: by default, "<model name>_best_<metric>".
        load_best_final: load the best weights when the run ends.
        save_architecture: on Keras, save the whole model as a .keras file.

    Attributes:
        model_path: the file, or None before this run has written it.
    """

    def __init__(
        self,
        model: Model,
        save_dir: PathLike,
        metric: str | None = None,
        save_best_mode: str = "min",
        weights_name: str | None = None,
        load_best_final: bool = False,
        save_architecture: bool = False,
    ) -> None:
        self.model, self.metric = model, metric_or_loss(model, metric, "BestModelSaver")
        self.save_best_mode = checks.one_of("save_best_mode", save_best_mode, ("min", "max"))
        outputs = [f"since_best_{self.metric}", f"{save_best_mode}_{self.metric}"]
        super().__init__(self.metric, save_best_mode, outputs, "eval")
        self.weights_name = weights_name or file_name(f"{model.model_name}_best_{self.metric}")
        self.save_dir = weights_file(model, save_dir, self.weights_name, save_architecture, "BestModelSaver").parent
        self.load_best_final = checks.flag("load_best_final", load_best_final)
        self.save_architecture = checks.flag("save_architecture", save_architecture)

    def _reset(self) -> None:
        super()._reset()
        self.model_path: str | None = None

    def on_begin(self, data: Data) -> None:
        super().on_begin(data)
        if self.system.rank == 0:
            make_folder(self.save_dir)

    def _judged(self, better: bool, data: Data) -> None:
        if better:
            arguments = self.model, self.save_dir, self.weights_name, False, self.save_architecture
            self.model_path = self.system.gather(None if self.system.rank else save_model(*arguments))[0]
        data.write_with_log(self.outputs[0], self.wait)
        data.write_with_log(self.outputs[1], float("nan") if self.best is None else self.best)

    def on_end(self, data: Data) -> None:
        if self.load_best_final and self.model_path is not None:
            system = self.system
            if system.rank == 0:
                load_model(self.model, self.model_path)
            if system._exchange is not None and system._failure is None:
                share_weights([self.model], system._exchange)

    def state_dict(self) -> dict[str, Any]:
        # A model's default name, and so the file's, may be another when the run is resumed.
        return super().state_dict() | {"file": self.model_path and Path(self.model_path).name}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.model_path = state["file"] and str(self.save_dir / Path(state["file"]).name)
