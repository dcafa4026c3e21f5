"""The strategy in which each rank holds a part of every weight, of its gradient and of the optimizer's state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fepipe._core.cluster import Rank, as_one_process
from fepipe._core.keys import title
from fepipe._core.stateful import StateDict
from fepipe._core.weighted import Weighted
from fepipe._estimator._replicated._strategy import Replicated
from fepipe._estimator._shard_files import with_shards_stored
from fepipe._estimator._system import System
from fepipe.backends._protocol import Backend, Tensor
from fepipe.backends._shared import replacing_methods
from fepipe.backends._strategy import BackwardPass, Gradients, StepStrategy, Trainable
from fepipe.errors import ConfigError
from fepipe.ops._runner import ops_in
from fepipe.ops.tensorop import GradientOp, L2Regularizaton, ModelOp, UpdateOp
from fepipe.ops.tensorop._plan import models_of
from fepipe.schedule import _items_at_epoch, _items_ever

T = TypeVar("T")


def _alone(function: Callable[..., T], /, *args: Any) -> T:
    """A model that is then asked for the other ranks' weights raises, where it would wait for ever."""
    with as_one_process():
        return function(*args)


def _prepare_alone(prepare: Callable[[ExitStack], None], cleanup: ExitStack) -> None:
    own = ExitStack()
    cleanup.push(partial(_alone, own.__exit__))
    _alone(prepare, own)


def _require_shardable(system: System) -> None:
    way_out = "Run it with --nproc alone."
    network = system.network
    for trace in _items_ever(system.traces):
        if reason := trace.needs_whole_models:
            part = reason if isinstance(reason, str) else "it"
            raise ConfigError(
                f"{title(trace)} needs whole models, and --fsdp shards them. Leave {part} out, or use --nproc alone."
            )
    for op in _items_ever(network.ops):
        if len(list(ops_in([op]))) > 1 and models_of([op]):
            raise ConfigError(f"With --fsdp all ranks must run a model alike, so not within {title(op)}. {way_out}")
        if isinstance(op, GradientOp) or (isinstance(op, UpdateOp) and op.gradients is not None):
            raise ConfigError(f"With --fsdp only an UpdateOp can take gradients, from a loss: {title(op)}. {way_out}")
        if isinstance(op, L2Regularizaton):
            raise ConfigError(f"{title(op)} needs whole models, and --fsdp shards them. Use weight_decay instead.")
        if isinstance(op, ModelOp) and op.intermediate_layers and op.gradients:
            raise ConfigError(
                f"With --fsdp gradients can enter a model only by its outputs, and {title(op)} has "
                f"intermediate_layers. Have the model return those values. {way_out}"
            )
    for epoch in system.foreseen_epochs:
        updates = [op for op in _items_at_epoch(network.ops, epoch) if isinstance(op, UpdateOp) and not op.ds_id]
        if len(updates) > 1:
            raise ConfigError(f"With --fsdp a step can have one UpdateOp, and this has {len(updates)}. {way_out}")


class Sharded(Replicated):
    """Every backward pass adds the gradients up, since a rank has no room to accumulate whole ones."""

    is_sharded = True

    def __init__(self, system: System, backend: Backend, rank: Rank) -> None:
        _require_shardable(system)
        super().__init__(system, backend, rank)
        self._weight_of_batch = 1.0

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), ExitStack() as stack:
            for trace in _items_ever([*self.system.traces, *self.system.automatic_traces]):
                events = [name for name in dir(type(trace)) if name.startswith("on_")]
                for event in events if trace.rank_zero_only else ["on_failure"]:
                    wrapper = _prepare_alone if event == "on_prepare" else _alone
                    stack.enter_context(replacing_methods(event, [(trace, wrapper)]))
            try:
                yield
            except RuntimeError as error:  # The engine's own calls are spread over the step.
                self.collectives.explain_if_lost(error)
                raise

    def describe(self) -> dict[str, int]:
        return super().describe() | {"shards": self.system.world_size}

    def loss_scale(self, scale: Tensor, own: Tensor, total: Tensor) -> Tensor:
        return scale

    def _backward(self, backend: Backend, asked: BackwardPass) -> list[Tensor | None]:
        collectives = self.collectives
        own, total = float(collectives.own_samples), float(collectives.total_samples)
        if asked.count is not None:
            own = float(asked.count)
            total = float(collectives.sum(np.array([own]))[0])
        self._weight_of_batch = total
        # The engine takes the mean over the ranks.
        loss = asked.loss * (collectives.rank.count * own / (total or 1))
        collectives.gradient_factor = 1.0
        return super()._backward(backend, replace(asked, loss=loss))

    def weight_of_batch(self, own: Tensor) -> Tensor:
        return self._weight_of_batch

    def reduce(
        self, trainable: Trainable, weights: Sequence[Tensor], means: list[Tensor], weight: Tensor | None = None
    ) -> Gradients:
        return weights, means

    def divide(self, trainable: Trainable, weights: Sequence[Tensor], sums: Weighted[list[Tensor]]) -> Gradients:
        return StepStrategy.divide(self, trainable, weights, sums)

    def from_rank_zero(self, function: Callable[[], T]) -> T:
        return super().from_rank_zero(lambda: _alone(function))

    def on_rank_zero(self, function: Callable[[], object]) -> None:
        super().on_rank_zero(lambda: _alone(function))

    def with_shards_stored(self, state: StateDict, folder: Path) -> StateDict:
        return with_shards_stored(state, folder, self.gather)
