"""The strategy that exchanges gradients during the backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fepipe._core.cluster import Rank
from fepipe._core.values import Keys
from fepipe._core.weighted import Weighted
from fepipe._estimator._replicated._strategy import Replicated
from fepipe._estimator._system import System
from fepipe._pipeline._visits import LoadedBatch
from fepipe.backends._cluster import Exchange
from fepipe.backends._protocol import Backend, Model, Tensor
from fepipe.backends._strategy import BackwardPass, Gradients, Trainable
from fepipe.ops.tensorop._step import Step


class DataParallel(Replicated):
    """What the framework's engine cannot run is left to the flat sum of `Replicated`."""

    def __init__(self, system: System, backend: Backend, rank: Rank) -> None:
        super().__init__(system, backend, rank)
        # For each model: the ids of the weights that train now, and their engine.
        self._engines: dict[Model, tuple[list[int], Exchange | None]] = {}
        # What each UpdateOp's latest backward pass has already exchanged.
        self._exchanged: dict[Trainable, Gradients] = {}
        self._has_nested_updates = False

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with super().running():
                yield
        finally:
            for model in list(self._engines):
                self._close(model)

    def _close(self, model: Model) -> None:
        if (engine := self._engines.pop(model, (None, None))[1]) is not None:
            engine.close()

    def take_step(self, step: Step, batch: LoadedBatch, run: Callable[[], Keys]) -> Keys:
        # Inside another op, an UpdateOp may run several times before its update is applied.
        self._has_nested_updates = any(op not in step.plan.ops for op in step.plan.update_ops)
        try:
            return super().take_step(step, batch, run)
        finally:
            self._exchanged.clear()

    def _engine_for(self, backend: Backend, asked: BackwardPass) -> Exchange | None:
        weights = list(map(id, asked.weights))
        if self._engines.get(asked.model, (None,))[0] != weights:
            self._close(asked.model)
            self._engines[asked.model] = weights, backend.cluster.exchange(asked, self.collectives)
        return self._engines[asked.model][1]

    def _backward(self, backend: Backend, asked: BackwardPass) -> list[Tensor | None]:
        earlier = asked.accumulated() if asked.accumulated else None
        is_due = not self._has_nested_updates and (asked.accumulated is None or earlier is not None)
        if not is_due or (engine := self._engine_for(backend, asked)) is None:
            return super()._backward(backend, asked)
        own, means = engine.backward(asked, earlier)
        reached = [place for place, mean in enumerate(means) if mean is not None]
        self._exchanged[asked.trainable] = [asked.weights[place] for place in reached], [means[n] for n in reached]
        return own

    def reduce(
        self, trainable: Trainable, weights: Sequence[Tensor], means: list[Tensor], weight: Tensor | None = None
    ) -> Gradients:
        return self._exchanged.pop(trainable, None) or super().reduce(trainable, weights, means, weight)

    def divide(self, trainable: Trainable, weights: Sequence[Tensor], sums: Weighted[list[Tensor]]) -> Gradients:
        return self._exchanged.pop(trainable, None) or super().divide(trainable, weights, sums)
