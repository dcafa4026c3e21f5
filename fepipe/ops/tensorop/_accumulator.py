"""Gradient accumulation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fepipe._core.weighted import Weighted
from fepipe.backends._built import built
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._stored import uncompiled, values_of

Totals = dict[str, Any]

_BATCHES = "batches"
_WEIGHT = "samples"


class Accumulator:
    """Adds up one model's gradients over several batches, each by its weight. It works inside a graph."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._built = built(model)
        # The two counts, and each weight's total gradient by its name.
        self._totals: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}
        # The weights that have had a gradient since the last release, and whether it was sparse.
        self._reached: dict[int, bool] = {}

    def variables(self) -> list[Tensor]:
        return list(self._totals.values())

    def batches(self) -> int:
        return int(self._built.backend.tensors.to_numpy(self._totals[_BATCHES])) if self._totals else 0

    def prepare(self, weights: Sequence[Tensor]) -> None:
        """Make the totals of these weights, which a branch of a graph could not."""
        if all(id(weight) in self._names for weight in weights):
            return
        backend = self._built.backend
        named = backend.models.weights(self._model)
        wanted = set(map(id, weights))
        self._names |= {id(weight): name for name, weight in named.items() if id(weight) in wanted}
        dtype = "float64" if backend.models.float_dtype(self._model) == "float64" else "float32"
        for name in {_BATCHES, _WEIGHT, *self._names.values()} - self._totals.keys():
            self._make_total(name, named, dtype)

    def _make_total(self, name: str, weights: Mapping[str, Tensor], dtype: str) -> None:
        graphs, device = self._built.backend.graphs, self._built.device
        if name in (_BATCHES, _WEIGHT):
            self._totals[name] = graphs.tally(np.zeros((), dtype), device)
        else:
            self._totals[name] = graphs.zeros_like(weights[name], dtype, device)

    def so_far(self) -> Weighted[dict[int, Tensor]]:
        """Return the totals of the weights that have been reached, by the weights' ids."""
        totals = {weight: self._totals[self._names[weight]] for weight in self._reached}
        return Weighted(totals, self._totals.get(_WEIGHT, 0.0))

    def add(self, weights: Sequence[Tensor], means: Sequence[Tensor], weight_of_batch: Tensor) -> None:
        backend, totals = self._built.backend, self._totals
        factor = backend.tensors.constant(weight_of_batch, totals[_WEIGHT])

        def add_gradients() -> None:
            for weight, mean in zip(weights, means, strict=True):
                total = totals[self._names[id(weight)]]
                gradient = backend.tensors.constant(backend.autodiff.dense(mean), total)
                backend.graphs.add_scaled(total, gradient, factor)

        backend.graphs.branch(factor > 0, add_gradients, lambda: None)
        self._reached.update(zip(map(id, weights), map(backend.autodiff.is_sparse, means), strict=True))
        backend.graphs.assign(totals[_WEIGHT], totals[_WEIGHT] + factor)
        backend.graphs.assign(totals[_BATCHES], totals[_BATCHES] + 1)

    def release_after(
        self, batches: int, trainable: Sequence[Tensor], use: Callable[[list[Tensor], Weighted[list[Tensor]]], None]
    ) -> None:
        """Once it holds so many batches, hand on the weights that were reached and their totals, and start again."""
        backend, totals = self._built.backend, self._totals

        def release() -> None:
            weights = [weight for weight in trainable if id(weight) in self._reached]
            sums = [self._total_of(weight) for weight in weights]
            self._reached = {}
            use(weights, Weighted(sums, totals[_WEIGHT]))
            for total in totals.values():
                backend.graphs.clear(total)

        backend.graphs.branch(totals[_BATCHES] >= batches, release, lambda: None)

    def _total_of(self, weight: Tensor) -> Tensor:
        total = self._totals[self._names[id(weight)]]
        return self._built.backend.autodiff.sparse(total) if self._reached[id(weight)] else total

    def state_dict(self) -> Totals:
        """Between two updates the gradients' totals are all 0, and are left out."""
        names = self._totals.keys() if self.batches() else self._totals.keys() & {_BATCHES, _WEIGHT}
        return {name: values_of(self._totals[name]).copy() for name in sorted(names)}

    @staticmethod
    def merge_states(own: Totals, states: Sequence[Totals]) -> Totals:
        totals = {name: np.asarray(sum((state.get(name, 0) for state in states), 0 * own[name])) for name in own}
        return totals | {_BATCHES: own[_BATCHES]}

    def load_state_dict(self, state: Totals) -> None:
        backend = self._built.backend
        weights = backend.models.weights(self._model)
        present_names = {uncompiled(name): name for name in weights}
        state = {present_names.get(uncompiled(name), name): total for name, total in state.items()}
        for name in state.keys() - self._totals.keys():
            self._make_total(name, weights, str(state[name].dtype))
        for name, total in self._totals.items():
            backend.graphs.assign(total, state[name] if name in state else backend.tensors.call("zeros_like", total))
        self._names |= {id(weight): name for name, weight in weights.items() if name in state}
        self._reached = {weight: False for weight, name in self._names.items() if self._has_gradient(name, state)}

    def _has_gradient(self, name: str, state: Totals) -> bool:
        if self._built.is_sharded and name in state:  # One rank's rows cannot tell.
            return bool(self._built.backend.autodiff.norm([self._totals[name]]) != 0)
        return bool(np.any(state.get(name, 0)))
