"""One step of a plan of TensorOps, for real or as a dry run."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

from fepipe._core.blame import add_context
from fepipe._core.no_context import NO_CONTEXT
from fepipe._core.stateful import Attributes, Stateful, preserved
from fepipe._core.values import Keys, batch_length, map_leaves
from fepipe._instrument._events import Activity, Subscriber, observed
from fepipe.backends._built import built
from fepipe.backends._protocol import Backend, Model, Tensor
from fepipe.backends._python_state import PythonState
from fepipe.backends._shared import UnsettledError
from fepipe.backends._stateful import RunningModels
from fepipe.backends._strategy import DRY_RUN, ONE_PROCESS, StepStrategy
from fepipe.errors import DataError, FepipeError
from fepipe.ops._runner import Node, keys_after, lone_node, run_ops
from fepipe.ops.numpyop._base import require_sample
from fepipe.ops.tensorop._base import OpOfModel, StepState, TensorOp
from fepipe.ops.tensorop._inner_values import InnerKeys, InnerValues
from fepipe.ops.tensorop._op_states import OpStates, own_generators
from fepipe.ops.tensorop._plan import StepPlan, backend_of_batch, common_backend, models_of, own_batch
from fepipe.ops.tensorop._update import Update, UpdateState
from fepipe.ops.tensorop._updates import GuardedUpdates, HeldUpdates, ReplayedUpdates, Updates, watched_buffers

TRANSFER = Activity("transfer", "transfer")
UPDATE = Activity("update", "update")
GRAPH = Activity("graph", "graph step")
_UNGUARDED = {"apply": Updates, "hold": HeldUpdates, "replay": ReplayedUpdates}

UpdatePolicy = Literal["apply", "guard", "hold", "replay"]
# The outputs, and what the updates add to the StepResult. A graph can return no richer type.
_RawResult = tuple[Keys, dict[str, Any]]


@dataclass(frozen=True)
class StepOptions:
    """How a step runs.

    Attributes:
        eager: not as a graph.
        updates: "apply" them; "guard", which applies none unless all is finite; "hold" them all back; or "replay",
            which applies only those that later ops would see. The last two are for `dry_run`.
        optimise: use torch.compile or XLA.
        inner_keys: keys such as "fc1:output", whose values the step should hand out as well.
    """

    eager: bool = False
    updates: UpdatePolicy = "apply"
    warmup: bool = False
    optimise: bool = False
    inner_keys: frozenset[str] = frozenset()

    @property
    def is_dry_run(self) -> bool:
        return self.updates in ("hold", "replay")


@dataclass(slots=True)
class StepResult:
    """What a step gave.

    Attributes:
        outputs: the wanted keys, detached, and on their device still.
        weight: how many samples it counts for, in this process.
        loss_weights: for each output that is a mean over tokens or pixels, their count.
        updated: it has ended an update. That is false while gradients accumulate, and where the guard held it back.
        updates: in a dry run, each UpdateOp's loss and gradients. A real step frees them at once.
        finite: under the guard, whether losses, gradients and buffers were finite.
        gradient_norm: under the guard, that of the gradients. `weight_norm` is that of the weights after the update.
        within_limits: under the guard, whether each UpdateOp with `guard_limits` kept to them. `measures` has the
            loss and the gradient norm of each, in the order in which they are applied.
        random_before: under the guard, the framework's random state before the step.
        inner: what it has kept for the `inner_keys`.
        sliced: where a slice was not finite, its part of the keys that were cut.
    """

    outputs: Keys
    weight: int
    loss_weights: Mapping[str, Tensor] = field(default_factory=dict)
    updated: bool = False
    updates: Sequence[Update] = ()
    finite: Tensor = True
    gradient_norm: Tensor | None = None
    weight_norm: Tensor | None = None
    within_limits: Tensor = True
    measures: Sequence[tuple[Tensor, Tensor]] = ()
    random_before: object = None
    inner: Keys = field(default_factory=dict)
    sliced: Keys = field(default_factory=dict)


class Step:
    """A plan, ready to run on batches: move the batch in, run the ops, apply the updates, and hand the results out.

    Args:
        wanted: the keys to hand out, or None for all that the ops write.
        loss_keys: the losses that the guard checks, beside those of the UpdateOps that run.
        trained: the models that train on each loss. It is handed out with their own penalties added, as Keras logs it.

    Attributes:
        summed_losses: those that add up over the batch, where a Strategy must tell them from means.
    """

    def __init__(
        self,
        plan: StepPlan,
        wanted: Collection[str] | None,
        options: StepOptions,
        loss_keys: Collection[str] = (),
        trained: Sequence[tuple[str, Model]] = (),
    ) -> None:
        self.plan = plan
        self.options = options
        self.summed_losses: Collection[str] = ()
        self._is_dry_run = options.is_dry_run
        # With no UpdateOp, a user's own op may update a model at every step.
        self._only_accumulates = bool(plan.update_ops) and all(op.merge_grad > 1 for op in plan.update_ops)
        self._outputs = [key for key in plan.written if wanted is None or key in wanted]
        self._loss_keys = [key for key in loss_keys if key in plan.written]
        self._penalised = [self._penalised_in(segment, trained) for segment in plan.segments]
        self._fixed_state = {
            "mode": plan.mode,
            "warmup": options.warmup,
            "eager": options.eager,
            "req_grad": plan.records,
            "tape": None,
        }
        self._inner_keys = InnerKeys(plan, options.inner_keys) if options.inner_keys else None
        self._graph: Callable[..., _RawResult] | None = None
        self._repeated: Callable[..., _RawResult] | None = None
        if plan.backend is not None and plan.nodes and not options.eager:
            trains = plan.mode == "train" or bool(plan.update_ops)
            state = PythonState(plan.every_op, lambda: own_generators(plan.every_op), trains)
            self._graph = plan.backend.graphs.compile(self._run, plan.models, options.optimise, state)

    def expect_many(self) -> None:
        """Say that this eager step will be taken many times, with no subscriber."""
        if self.plan.backend is not None:
            state = PythonState(self.plan.every_op, lambda: own_generators(self.plan.every_op))
            self._repeated = self.plan.backend.checks.repeated(self._run, state)

    def _penalised_in(self, segment: Sequence[Node], trained: Sequence[tuple[str, Model]]) -> list[tuple[str, Model]]:
        """Keep the wanted losses that these ops are the last to write, and the models that have run by then."""
        nodes = self.plan.nodes
        end = nodes.index(segment[-1]) + 1 if segment else 0
        keys = {key for node in segment for key in node.op.outputs if key in self._outputs}
        keys -= {key for node in nodes[end:] for key in node.op.outputs}
        ran = models_of(self.plan.ops[:end])
        return [(key, model) for key, model in trained if key in keys and model in ran]

    def begin(self, strategy: StepStrategy = ONE_PROCESS) -> None:
        """Call this before a run of steps. It looks again at what may have changed since the last."""
        plan, backend = self.plan, self.plan.backend
        self._strategy = strategy
        if backend is None:
            return
        for model in plan.models:
            backend.models.begin(model)
            if plan.mode != "train":  # An op of the user's may call the model itself.
                backend.models.set_training(model, False)
            if (device := backend.devices.device_of(model)) is not None:
                built(model).device = device
        self._device = plan.device
        on_gpu = self._device is not None and backend.devices.is_gpu(self._device)
        self._postpones_checks = on_gpu and not self.options.is_dry_run
        for op in plan.every_op:
            if isinstance(op, OpOfModel):
                op.begin_steps()
        self._watched = watched_buffers(backend, plan.models) if self.options.updates == "guard" else []

    def __call__(
        self, batch: Mapping[str, Any], epoch: int, step: int, size: int, subscriber: Subscriber | None = None
    ) -> StepResult:
        """A `size` of 0 is for a padding batch, whose rows count for nothing."""
        backend = self.plan.backend
        if backend is None:
            inputs = {key: batch[key] for key in self.plan.inputs}
            return StepResult(self._run(inputs, (epoch, step, size), subscriber)[0], size, updated=True)
        waiting = [op.batches_waiting() for op in self.plan.update_ops] if self._only_accumulates else None
        with backend.devices.on_device(self._device):
            with observed(subscriber, TRANSFER):
                inputs = {key: backend.devices.to_device(batch[key], self._device) for key in self.plan.inputs}
                rows = size or batch_length(batch)
                counters = backend.graphs.counters(epoch, step, rows, size, self._strategy.total_samples(rows))
            try:
                with backend.tensors.postponing_checks() if self._postpones_checks else NO_CONTEXT:
                    if self._graph is not None:
                        outputs, facts = self._run_graph(self._graph, inputs, counters, subscriber, batch, epoch)
                    elif self._repeated is not None:
                        outputs, facts = self._repeated(inputs, counters)
                    else:
                        outputs, facts = self._run(inputs, counters, subscriber)
            except Exception as error:
                if not self._hides_its_op(error):
                    raise
                failure = error
            else:
                result = StepResult(outputs, size, **facts)
                is_applied = bool(result.finite) and bool(result.within_limits)
                result.updated = is_applied and (waiting is None or self._has_ended_update(waiting))
                return result
            raise self._explained(failure, batch, epoch, step, size)

    def _run_graph(
        self,
        graph: Callable[..., _RawResult],
        inputs: Keys,
        counters: Tensor,
        subscriber: Subscriber | None,
        batch: Mapping[str, Any],
        epoch: int,
    ) -> _RawResult:
        with observed(subscriber, GRAPH):
            with suppress(UnsettledError):
                return graph(dict(inputs), counters)
            try_batch(self.plan, batch, epoch, warmup=True)
            return graph(inputs, counters)

    def will_end_update(self) -> bool:
        """Tell whether the next batch is the last of an update, if nothing holds that back."""
        ops = self.plan.update_ops
        return not ops or any(op.batches_waiting() + 1 >= op.merge_grad for op in ops)

    def _has_ended_update(self, waiting_before: Sequence[int]) -> bool:
        ops = self.plan.update_ops
        return any(op.batches_waiting() < waiting for op, waiting in zip(ops, waiting_before, strict=True))

    def _hides_its_op(self, error: Exception) -> bool:
        """A graph or a postponed check hardly says where its error came from."""
        if self._strategy.is_sharded:  # One rank cannot run the step again.
            return False
        if self._postpones_checks and isinstance(error, DataError):
            return True
        return self._graph is not None and not isinstance(error, FepipeError)

    def _explained(self, failure: Exception, batch: Mapping[str, Any], epoch: int, step: int, size: int) -> Exception:
        """Return the error of an eager dry run, which names the op."""
        try:
            with dry_run(self.plan, weights=True) as eager_step:
                eager_step(batch, epoch, step, size)
        except Exception as error:
            return error
        if not isinstance(failure, FepipeError):
            add_context(failure, "The step fails when it is compiled, but works eagerly, as with fit(eager=True).")
        return failure

    def _new_updates(self, backend: Backend) -> Updates:
        if self.options.updates == "guard":
            return GuardedUpdates(backend, self._strategy, self._watched)
        return _UNGUARDED[self.options.updates](backend, self._strategy)

    def _run(self, store: Keys, counters: Tensor, subscriber: Subscriber | None = None) -> _RawResult:
        plan, backend, options = self.plan, self.plan.backend, self.options
        state = StepState(
            self._fixed_state,
            epoch=counters[0],
            step=counters[1],
            batch_size=counters[2],
            deferred={},
            loss_weights={},
        )
        if backend is None:
            run_ops(plan.nodes, store, dict(state), subscriber)
            return {key: store[key] for key in self._outputs if key in store}, {}
        state.backend = backend
        state.is_dry_run = self._is_dry_run
        state.retain = plan.retains
        state.samples, state.total_samples = counters[3], counters[4]
        state.strategy = self._strategy
        state.summed_losses = self.summed_losses
        state.derived_from = plan.derived_from
        state.updates = updates = self._new_updates(backend)
        penalties = []
        inner = self._inner_keys and InnerValues(self._inner_keys, backend, state, subscriber)
        with (
            backend.autodiff.recording(plan.records, plan.updated_early) as tape,
            inner.listening() if inner else NO_CONTEXT,
        ):
            state["tape"] = tape
            for segment, penalised in zip(plan.segments, self._penalised, strict=True):
                if updates.waiting:
                    with backend.autodiff.not_recording(tape), observed(subscriber, UPDATE):
                        updates.apply(last=False)
                run_ops(segment, store, state, inner or subscriber)
                for key, model in penalised:
                    for penalty in backend.models.penalties(model):
                        penalties.append((key, penalty))
        is_guarded = options.updates == "guard"
        if updates.waiting or is_guarded or state["deferred"]:
            with observed(subscriber, UPDATE):
                updates.apply(True, [store[key] for key in self._loss_keys if key in store] if is_guarded else ())
                if state["deferred"] and not self._is_dry_run:
                    for deferred_update in chain(*state["deferred"].values()):
                        deferred_update()
        outputs = {key: self._detached(store[key]) for key in self._outputs if key in store}
        if self.summed_losses:
            outputs = {key: state.for_whole_batch(key, value) for key, value in outputs.items()}
        for key, penalty in penalties:
            if key in outputs:
                outputs[key] = outputs[key] + backend.tensors.constant(penalty, outputs[key])
        facts = updates.facts()
        if inner:
            facts["inner"] = inner.values()
        if state["loss_weights"]:
            # No `:=` here: AutoGraph would give up on this function, and so on the users' ops that it calls.
            weights = {key: state.weight_of(key) for key in outputs}
            facts["loss_weights"] = {key: weight for key, weight in weights.items() if weight is not None}
        return outputs, facts

    def _detached(self, value: object) -> object:
        backend = self.plan.backend
        if backend and backend.tensors.is_tensor(value):
            return backend.autodiff.detach_gradient(value)
        return map_leaves(self._detached, value) if isinstance(value, Mapping | list | tuple) else value


@contextmanager
def dry_run(
    plan: StepPlan,
    *,
    updates: UpdatePolicy = "hold",
    weights: bool = False,
    wanted: Collection[str] | None = None,
    warmup: bool = False,
) -> Iterator[Step]:
    """Yield an eager Step that runs in this process alone. After the block, all is as it was before.

    Args:
        updates: as for StepOptions. With "apply" or "guard", the caller must see to the optimizers.
        weights: put the weights back too, which costs a copy. That is implied wherever an update is applied.
    """
    models = [*plan.models, *plan.other_models]
    parts: list[Stateful] = [OpStates(plan.every_op), *(Attributes(built(model), "strategy") for model in models)]
    if plan.backend is not None:
        parts.append(RunningModels(plan.backend, plan.models, weights or updates != "hold"))
        if plan.other_models:
            parts.append(RunningModels(plan.backend, plan.other_models))
    if updates == "replay" and plan.updates_between_ops:
        parts += map(UpdateState, plan.update_ops)
    with preserved(*parts):
        for model in models:
            built(model).strategy = DRY_RUN
        step = (plan.step_type or Step)(plan, wanted, StepOptions(eager=True, updates=updates, warmup=warmup))
        step.begin(DRY_RUN)
        yield step


def try_batch(
    plan: StepPlan,
    batch: Mapping[str, Any],
    epoch: int = 1,
    subscriber: Subscriber | None = None,
    warmup: bool = False,
) -> Keys:
    """Make a dry run on a copy of a user's batch. Return its keys and the outputs, as Traces get them."""
    given = own_batch(batch, plan.backend)
    with dry_run(plan, weights=plan.mode == "train", warmup=warmup) as step:
        result = step(own_batch(batch, plan.backend), epoch, 1, batch_length(batch), subscriber)
    return {key: plan.for_reading(value) for key, value in plan.merged(given, result.outputs).items()}


def run_alone(op: TensorOp, batch: Mapping[str, Any], mode: str) -> Keys:
    node = lone_node(op)
    keys_after([node], require_sample(batch), mode, {})
    backend = common_backend(models_of([op])) or backend_of_batch(batch)
    plan = StepPlan([node], backend, mode)
    if backend is not None:
        op.build_once(backend.name, plan.device)
    return try_batch(plan, batch)
