"""The Replicated strategy."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import compress
from typing import Any, TypeVar

import numpy as np

from fepipe._core.blame import warn
from fepipe._core.cluster import Rank
from fepipe._core.digest import digest
from fepipe._core.draws import derive_key
from fepipe._core.keys import merges_states, title
from fepipe._core.stateful import Attributes, StateDict, preserved
from fepipe._core.users_code import users_classes
from fepipe._core.values import Keys, take_rows
from fepipe._core.weighted import Weighted
from fepipe._estimator._data import Data
from fepipe._estimator._handlers import Handler, handlers
from fepipe._estimator._replicated import _replicas as replicas
from fepipe._estimator._replicated._checkpoints import of_all_ranks
from fepipe._estimator._replicated._padding import PaddingBatches
from fepipe._estimator._state import states_of
from fepipe._estimator._strategy import Batches, Strategy
from fepipe._estimator._system import System, plain
from fepipe._estimator._trace import Trace
from fepipe._estimator._wiring import Wiring
from fepipe._instrument._events import Activity, observed
from fepipe._pipeline._iterator import BatchIterator
from fepipe._pipeline._visits import LoadedBatch
from fepipe.backends._built import built
from fepipe.backends._collectives import Collectives
from fepipe.backends._protocol import Backend, Model, Tensor
from fepipe.backends._stateful import ModelTensors
from fepipe.backends._strategy import BackwardPass, Gradients, StepStrategy, Trainable
from fepipe.errors import ConfigError, DataError, RankError
from fepipe.ops._runner import ops_in
from fepipe.ops.tensorop._step import Step
from fepipe.ops.tensorop._summed_losses import is_summed, may_be_summed

T = TypeVar("T")
COMMUNICATION = Activity("communication", "exchange with the other ranks")
_STEPS_CHECKED_FOR_DRIFT = 3
# The columns of the table that ranks agree on: each one's requests to stop, and then its next batch.
_STOP, _SIGNAL, _HAS_BATCH, _SIZE, _CHECKSUM = range(5)


def _announcement(batch: LoadedBatch | None) -> tuple[int, int]:
    return (0, 0) if batch is None else (1, batch.size)


class Replicated(Strategy):
    """Each rank takes its share of every batch, and all apply the same gradients."""

    def __init__(self, system: System, backend: Backend, rank: Rank) -> None:
        super().__init__(system)
        self.share = rank.number, rank.count
        self.collectives = Collectives(backend, rank)
        self.collectives.around_wait = lambda: observed(system.instrumentation.for_ops, COMMUNICATION)
        self._backend = backend
        self._rank = rank.number
        self._models = system.network.models
        self._padding = PaddingBatches(system)
        self._training_steps = 0
        self._may_stop_before_step = False
        self._summed_losses: dict[Hashable, list[str]] = {}
        self._with_joined_norms = [model for model in self._models if built(model).sync_batch_norm]

    @contextmanager
    def running(self) -> Iterator[None]:
        replicas.start_alike(self.system, self.collectives)
        self.system.pipeline.opener.find_split_streams(self.system.modes, self.collectives.gather)
        strategies = [Attributes(built(model), "strategy") for model in self._models]
        with self._backend.cluster.seed_kept(), preserved(*strategies):
            if "train" in self.system.modes:
                self.reseed()
            for model in self._models:
                built(model).strategy = self
            try:
                yield
            except BaseException:
                self.collectives.abandon()
                raise

    def describe(self) -> dict[str, int]:
        return {"ranks": self.system.world_size}

    # Within a step

    def allows_compiling(self) -> bool:
        if not self._backend.cluster.can_compile:
            warn("compile=True is left off: XLA cannot compile a step that exchanges gradients with other ranks.")
        return self._backend.cluster.can_compile

    def total_samples(self, own: int) -> int:
        return self.collectives.total_samples

    def loss_scale(self, scale: Tensor, own: Tensor, total: Tensor) -> Tensor:
        """Each sample's gradient is then as large as on one process."""
        like = self._backend.tensors.constant
        return scale * like(own, scale) / like(total, scale)

    def backward(self, backend: Backend, asked: BackwardPass) -> list[Tensor | None]:
        if not self._with_joined_norms:
            return self._backward(backend, asked)
        own = self.collectives.share if asked.count is None else asked.count
        with preserved(Attributes(self.collectives, "gradient_factor")):
            self.collectives.gradient_factor = own if asked.scale is None else own / asked.scale
            return self._backward(backend, asked)

    def _backward(self, backend: Backend, asked: BackwardPass) -> list[Tensor | None]:
        return StepStrategy.backward(self, backend, asked)

    def reduce(
        self, trainable: Trainable, weights: Sequence[Tensor], means: list[Tensor], weight: Tensor | None = None
    ) -> Gradients:
        gradients = means if weight is None else self._backend.autodiff.scaled(means, weight)
        return self._mean(trainable(), weights, gradients, weight)

    def divide(self, trainable: Trainable, weights: Sequence[Tensor], sums: Weighted[list[Tensor]]) -> Gradients:
        return self._mean(trainable(), weights, sums.total, sums.weight)

    def _mean(
        self, every: Sequence[Tensor], weights: Sequence[Tensor], gradients: Sequence[Tensor], weight: Tensor | None
    ) -> Gradients:
        """Return the weights that got a gradient on any rank, and the means of those gradients."""
        own = dict(zip(map(id, weights), gradients, strict=True))
        means = self.collectives.mean(every, [own.get(id(each)) for each in every], weight)
        reached = [place for place, mean in enumerate(means) if mean is not None]
        return [every[place] for place in reached], [means[place] for place in reached]

    def holds_everywhere(self, condition: Tensor) -> Tensor:
        return self.collectives.all(condition)

    # Talking to the others

    def gather(self, value: object) -> list[Any]:
        if self.system.failure is not None:
            raise RankError("gather cannot be used once the run has failed, since the other ranks may not get here.")
        return self.collectives.gather(value)

    def from_rank_zero(self, function: Callable[[], T]) -> T:
        return self.collectives.from_rank_zero(function)

    def on_rank_zero(self, function: Callable[[], object]) -> None:
        if self._rank == 0:
            function()

    def own_traces(self, traces: Iterable[Trace]) -> list[Trace]:
        return [trace for trace in traces if self._rank == 0 or not trace.rank_zero_only]

    # Batches and steps

    def batches(self, iterator: BatchIterator, wiring: Wiring, traces: Sequence[Trace]) -> Batches:
        """The ranks agree before each step on their sizes and on stopping. A rank with no sample gets padding."""
        may_stop_before_step, looks_ahead = self._ways_to_stop(traces)
        own = next(iterator, None)
        table = self._agree(*_announcement(own), own.whole if own else 0)
        self._require_same_data(table)
        while table[:, _HAS_BATCH].any() and not self._is_stopping():
            state_after = iterator.state_dict()
            if looks_ahead:  # The announcement then travels with this step's gradients, which saves a round trip.
                following = next(iterator, None)
                self.collectives.post(*self._stop_requests(), *_announcement(following))
            if total := int(table[:, _SIZE].sum()):
                self.collectives.own_samples = int(table[self._rank, _SIZE])
                self.collectives.total_samples = total
                self._may_stop_before_step = may_stop_before_step
                yield self._padding.batch_or_padding(own, wiring), state_after
            if looks_ahead:
                own = following
                table = self._adopt(self.collectives.collect())
            else:
                own = next(iterator, None)
                table = self._agree(*_announcement(own))
        if self.system.phase.position.data is None and not self._is_stopping():
            self._padding.first_batch(wiring)  # Its error says why there is no batch.

    def _ways_to_stop(self, traces: Sequence[Trace]) -> tuple[bool, bool]:
        """Tell whether any rank's Traces may stop before a step, and whether a batch can be announced a step ahead.

        It cannot if a Trace may stop before it, an evaluation may come between, or an op's state would run ahead.
        """
        may_stop = [trace for trace in traces if trace.may_stop_training or users_classes(type(trace))]
        before_step = bool(handlers(may_stop, "on_batch_begin"))
        after_step = bool(handlers(may_stop, "on_batch_end") or handlers(may_stop, "on_step_begin"))
        has_state = bool(states_of(ops_in(self.system.pipeline.ops)))
        anywhere = self.collectives.table(before_step, after_step, has_state).max(axis=0)
        evaluates_within = self.system.mode == "train" and self.system.eval_every is not None
        return bool(anywhere[0]), not (anywhere.any() or evaluates_within)

    def _require_same_data(self, table: np.ndarray) -> None:
        checksums = table[table[:, _HAS_BATCH] > 0, _CHECKSUM]
        if len(set(checksums)) > 1:
            raise DataError(
                f"The ranks get different batches from the {self.system.mode} data, so they cannot share each one out. "
                "Seed its shuffling and its random choices, in the same way on every rank."
            )

    def listeners(self, handlers: Sequence[Handler], needed: Sequence[str] = ()) -> Sequence[Handler]:
        """At a padding batch, leave out the Traces that read keys and write none that the step needs."""
        if self.system.batch_size:
            return handlers
        return [
            (trace, method)
            for trace, method in handlers
            if not trace.inputs or trace.sees_empty_batches or not set(needed).isdisjoint(trace.outputs)
        ]

    def take_step(self, step: Step, batch: LoadedBatch, run: Callable[[], Keys]) -> Keys:
        step.summed_losses = self._find_summed_losses(step, batch.data)
        joined = self._with_joined_norms
        with self._backend.cluster.batch_norms_joined(joined, self.collectives) if joined else nullcontext():
            if batch.size:
                return run()
            with preserved(*(ModelTensors(self._backend, model) for model in self._models if model not in joined)):
                return take_rows(run(), slice(0))

    def _find_summed_losses(self, step: Step, batch: Keys) -> list[str]:
        """Find out on the first batch, and agree, since a loss of 0 tells a rank nothing."""
        plan = step.plan
        name = plan.mode, *(id(node.op) for node in plan.nodes)
        if name not in self._summed_losses:
            keys = [key for key in sorted(self.system.network.get_loss_keys()) if may_be_summed(plan, key)]
            own = [is_summed(plan, key, batch, self.system.epoch_idx) for key in keys]
            self._summed_losses[name] = list(compress(keys, self.collectives.table(*own).max(0))) if keys else []
        return self._summed_losses[name]

    def after_training_step(self) -> None:
        self._training_steps += 1
        if self._training_steps <= _STEPS_CHECKED_FOR_DRIFT:
            replicas.require_no_drift(self.system, self.collectives)

    # Stopping

    def _stop_requests(self) -> tuple[int, int]:
        return bool(self.system.stop_training), self.system.signal

    def _agree(self, *more: int) -> np.ndarray:
        return self._adopt(self.collectives.table(*self._stop_requests(), *more))

    def _adopt(self, table: np.ndarray) -> np.ndarray:
        self.system.stop_training = bool(table[:, _STOP].any())
        self.signal = int(table[:, _SIGNAL].max())
        return table

    def _is_stopping(self) -> bool:
        return self.system.stop_training or bool(self.signal)

    def agree_on_stop(self) -> None:
        self._agree()

    def stops_before_step(self) -> bool:
        if not self._may_stop_before_step:
            return False
        self._agree()
        return self.system.stop_training

    # Results

    def end_training_phase(self) -> None:
        replicas.require_no_drift(self.system, self.collectives)
        replicas.average_buffers(self._models, self.collectives)

    def merge_metrics(self, traces: Sequence[Trace]) -> None:
        merging = [trace for trace in traces if merges_states(trace)]
        everyone = self.collectives.gather([trace.merge_states({}, [trace.state_dict()]) for trace in merging])
        for trace, states in zip(merging, zip(*everyone, strict=True), strict=True):
            trace.load_state_dict(trace.merge_states(trace.state_dict(), states))

    def require_same_figures(self, traces: Sequence[Trace], data: Data) -> None:
        listening = (trace for trace, _ in handlers(traces, "on_batch_end"))
        counting = (trace for trace in listening if trace.inputs and users_classes(type(trace)))
        owners = {key: trace for trace in counting for key in trace.outputs if key in data.read_logs()}
        everyone = self.collectives.gather({key: [title(owners[key]), digest(plain(data[key]))] for key in owners})
        for key, (owner, mark) in (entry for marks in everyone for entry in marks.items()):
            if any(key not in marks or marks[key][1] != mark for marks in everyone):
                raise ConfigError(
                    f"{owner} gives another {key!r} on each rank, since each sees only its share of the samples. Merge "
                    "what it counts with self.system.gather(...) in on_epoch_end, and write the result on every rank."
                )

    def share_weights(self, models: Sequence[Model]) -> None:
        replicas.share_weights(models, self.collectives)

    def drift(self) -> tuple[str, str] | None:
        return replicas.drift(self._models, self.collectives)

    # Checkpoints

    def joint_checkpoint(self, own: StateDict) -> StateDict:
        return of_all_ranks(self.system, self.collectives, own)

    def reseed(self) -> None:
        if self._rank:
            progress = self.system.progress
            seed = derive_key(self.system.pipeline.seed, "rank", self._rank, progress.fit, progress.batches)
            self._backend.cluster.draw_apart(self._models, seed % 2**31)
