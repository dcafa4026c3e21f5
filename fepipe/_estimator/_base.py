"""A run's frozen base: tell whether the script has made the same one, and get back what it has not."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fepipe._core import store
from fepipe._core.blame import warn
from fepipe._core.stateful import StateDict
from fepipe._core.store import Reference, Values
from fepipe._estimator._base_files import (
    Checksums,
    keys_by_file,
    read_base,
    resolved,
    tensors_by_place,
    weights_in,
    with_weights,
)
from fepipe._estimator._system import System
from fepipe._network._network import Network
from fepipe.backends._built import built
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._stored import uncompiled, values_of
from fepipe.errors import CheckpointError
from fepipe.ops._runner import ops_in
from fepipe.ops.tensorop import UpdateOp


def trained_weights(network: Network) -> set[int]:
    """Return the ids of the weights that an UpdateOp moves now."""
    found = set()
    for model in {op.model for op in ops_in(network.ops) if isinstance(op, UpdateOp)}:
        backend, optimizer = built(model).backend, model.current_optimizer
        trainable = set(map(id, backend.models.trainable(model)()))
        held = None if optimizer is None else backend.optimizers.held_by(optimizer)
        found |= trainable if held is None else trainable & set(map(id, held))
    return found


def _was_read_from_a_file(model: Model, weight: Tensor) -> bool:
    # Hugging Face's `from_pretrained` marks each weight that it has loaded.
    return built(model).loaded or bool(getattr(weight, "_is_hf_initialized", False))


def _first_of(names: Sequence[str]) -> str:
    return f"{names[0]} differs" if len(names) == 1 else f"{names[0]} and {len(names) - 1} more differ"


class SavedBase:
    """A stored state's base, beside the models as they are at this moment. Every rank must make the same calls.

    Args:
        wanted: for each model, whether it is to be loaded. By default all are.
    """

    def __init__(self, system: System, folder: Path, state: StateDict, wanted: Sequence[bool] | None = None) -> None:
        self._strategy = system.strategy
        self._folder = folder
        self._state = state
        models = system.network.models
        self._models = {number: model for number, model in enumerate(models) if wanted is None or wanted[number]}
        self._live = tensors_by_place(built(model).backend.state.live_state(model) for model in models)
        self._checksums = Checksums()
        self._read: dict[str, Values] = {}
        # For each model, the weights that the run has never changed and that the script has made otherwise.
        self._differing: dict[Model, list[str]] = {}
        self._others: list[Model] = []
        for number, checksums in enumerate(state.get("base") or ()):
            # A model that this process has trained no longer shows what the script makes.
            if number in self._models and not built(models[number]).trained:
                self._compare(number, checksums)

    def _compare(self, number: int, checksums: Mapping[str, str]) -> None:
        model = self._models[number]
        live = {name: self._live[number, name] for name in checksums if (number, name) in self._live}
        if names := [name for name, weight in live.items() if self._checksums.of(weight) != checksums[name]]:
            self._differing[model] = names
        read = {name for name, weight in live.items() if len(weight.shape) > 1 and _was_read_from_a_file(model, weight)}
        if read and read <= set(names):
            self._others.append(model)

    def refuse_another(self, way_on: str) -> None:
        """Refuse a base that was read from a file, and has no matrix in common with the run's."""
        for model in self._others:
            raise CheckpointError(
                f"The script loads another frozen base into {model.model_name!r} than the run had: "
                f"{_first_of(self._differing[model])}. Put that back, or {way_on} to resume with the run's own base."
            )

    def warn_of_differences(self) -> None:
        for model, names in self._differing.items():
            message = (
                f"The frozen weights that the script gave {model.model_name!r} are not the run's: {_first_of(names)}. "
                "The run's own have been put back. If they are set at random, enable_deterministic makes them alike."
            )
            self._strategy.on_rank_zero(partial(warn, message))

    def _fetch(self, references: Iterable[Reference]) -> None:
        """Get from rank 0's files what any rank lacks."""
        everyone = self._strategy.gather([each for each in references if each.key not in self._read])
        for file, keys in keys_by_file(store.references(everyone)).items():
            self._read |= self._strategy.from_rank_zero(partial(read_base, self._folder, file, keys))

    def _at_hand(self, number: int, entries: StateDict) -> StateDict:
        """Put a model's own tensor in the place of each reference to the values that it has."""
        found = dict(entries)
        for name, value in entries.items():
            live = self._live.get((number, uncompiled(name)))
            if isinstance(value, Reference) and live is not None and self._checksums.of(live) == value.key:
                found[name] = live
        return found

    def _whole(self, state: StateDict) -> dict[int, StateDict]:
        saved = weights_in(state)
        weights = {number: self._at_hand(number, saved[number]) for number in self._models}
        self._fetch(store.references(weights))
        return dict(resolved(weights, self._read))

    def weights(self) -> dict[Model, StateDict]:
        """Return what to load into each model that is wanted."""
        return {self._models[number]: entries for number, entries in self._whole(self._state).items()}

    def completed(self, state: StateDict) -> StateDict:
        """Return this state, or one made from it, with weights that can be loaded."""
        return with_weights(state, self._whole(state).values())

    def filled(self, value: object) -> Any:
        """Replace the references in another part of the state by values of its own."""
        references = store.references(value)
        keys = {each.key for each in references}
        live = {self._checksums.of(tensor): tensor for tensor in self._live.values()} if keys else {}
        copies = {key: values_of(live[key]).copy() for key in keys & live.keys()}
        self._fetch(each for each in references if each.key not in copies)
        return resolved(value, self._read | copies)
