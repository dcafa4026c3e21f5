"""The few objects that behave in FastEstimator's way where fepipe's own do not."""

import functools
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fepipe._core import store
from fepipe._core.blame import warn
from fepipe._core.files import PathLike, path_argument
from fepipe._core.keys import Declaration, to_list
from fepipe._core.users_code import users_classes
from fepipe._core.values import Keys, map_leaves
from fepipe._estimator import _estimator, _state, _system
from fepipe._estimator._progress import Position
from fepipe._network import _build
from fepipe._pipeline import _loader, _pipeline
from fepipe.backends import _models
from fepipe.backends._built import attach
from fepipe.backends._conversion import to_tensor
from fepipe.backends._protocol import Model
from fepipe.compat._decorators import traceable
from fepipe.ops import numpyop
from fepipe.ops._runner import ops_in
from fepipe.schedule import _items_ever

_STATE_FILE = "system.safetensors"


def _as_tensors(batches: object) -> Any:
    """Where PyTorch is absent, TensorFlow's tensors also have the `.numpy()` that scripts call."""
    installed = (name for name in ("torch", "tensorflow") if importlib.util.find_spec(name) is not None)
    return to_tensor(batches, next(installed, "np"))


class _TensorLoader(_loader.Loader):
    def __iter__(self) -> Iterator[Keys]:
        return map(_as_tensors, super().__iter__())


class Pipeline(_pipeline.Pipeline):
    """A `fepipe.Pipeline` that hands out its batches as torch tensors."""

    @functools.wraps(_pipeline.Pipeline.__call__)
    def __call__(self, *args: Any, **kwargs: Any) -> _loader.Loader:
        loader = super().__call__(*args, **kwargs)
        loader.__class__ = _TensorLoader
        return loader

    @functools.wraps(_pipeline.Pipeline.get_results, assigned=())
    def get_results(self, *args: Any, **kwargs: Any) -> Any:
        """Return the first batches, as torch tensors: one dict if there is one batch, and otherwise a list."""
        return _as_tensors(super().get_results(*args, **kwargs))


class System(_system.System):
    """A `fepipe.traces.System` that can be saved and loaded by hand."""

    @functools.cached_property
    def custom_graphs(self) -> dict[str, list[Any]]:
        return {}

    def add_graph(self, graph_name: str, graph: object) -> None:
        """Keep Summaries in `custom_graphs`, where `visualize_logs` can be given them."""
        self.custom_graphs[graph_name] = to_list(graph)

    def _owners(self) -> list[Declaration]:
        return [*ops_in(self.pipeline.ops), *_items_ever(self.traces)]

    def save_state(self, save_dir: PathLike) -> None:
        """Write the models, optimizers, counters and history, and the state of ops and Traces."""
        state = {
            "epoch_idx": self.epoch_idx,
            "global_step": self.global_step,
            "history": _state.storable(self.summary.history),
            "network": _state.network_state(self.network),
            "owners": _state.states_of(self._owners()),
        }
        store.save(path_argument("save_dir", save_dir) / _STATE_FILE, state, "system state")

    def load_state(self, load_dir: PathLike) -> None:
        """Read what `save_state` wrote. Called in `on_begin`, it makes `fit` go on with the next epoch."""
        state = store.load(path_argument("load_dir", load_dir) / _STATE_FILE, "system state")
        _state.load_network_state(self.network, state["network"])
        _state.load_states(self._owners(), state["owners"])
        _state.load_history(self, state)
        if self.is_running and self.mode == "train" and self.epoch_idx == 0:
            self.progress.position = Position(state["epoch_idx"] + 1)
        self.epoch_idx, self.global_step = state["epoch_idx"], state["global_step"]


class Estimator(_estimator.Estimator):
    """A `fepipe.Estimator` whose `system` has `save_state`, `load_state` and `add_graph`.

    The user's Traces and TensorOps count as `traceable`.
    """

    @functools.wraps(_estimator.Estimator.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.system.__class__ = System
        for owner in (*ops_in(self.network.ops), *_items_ever(self.traces)):
            if users_classes(type(owner)):
                traceable()(type(owner))


class PadSequence(numpyop.PadSequence):
    """A `PadSequence` that cuts a longer sequence short without being asked."""

    @functools.wraps(numpyop.PadSequence.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, truncate: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, truncate=truncate, **kwargs)


def _as_saved(path: PathLike) -> PathLike:
    """A script that asks for `name.h5` expects to find there what a Trace has saved as `name.weights.h5`."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix != ".h5":
        return path
    asked = Path(path).expanduser()
    saved = asked.with_suffix(".weights.h5")
    if asked.exists() and saved.exists():
        warn(f"{asked} is loaded, but fepipe saves under the name {saved.name}, which is also there.")
    return saved if saved.exists() and not asked.exists() else path


@functools.wraps(_models.load_model, assigned=("__doc__",))
def load_model(model: Model, weights_path: PathLike, load_optimizer: bool = False) -> None:
    _models.load_model(model, _as_saved(weights_path), load_optimizer)


@functools.wraps(_build.build, assigned=("__doc__",))
def build(model_fn: Any, optimizer_fn: Any, weights_path: object = None, *args: Any, **kwargs: Any) -> Model:
    made = _build.build(model_fn, optimizer_fn, map_leaves(_as_saved, weights_path), *args, **kwargs)
    for model in to_list(made):
        attach(model, fe_compiled=True)
    return made


def record_history(path: bool | str | None) -> None:
    """Accept FastEstimator's setting. fepipe keeps no database of runs, and warns if one is asked for."""
    if path is not False:
        warn("fepipe keeps no database of runs. Keep the Summary that fit returns, or add a CSVLogger.")
