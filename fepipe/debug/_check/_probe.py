"""The Probe that checks get, with the ways in which fepipe's own try the Network."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fepipe._core.blame import quoted
from fepipe._core.stateful import Stateful, preserved
from fepipe._core.users_code import users_classes
from fepipe._core.values import Keys, batch_length, is_floats, leaves, map_leaves
from fepipe._estimator._system import System
from fepipe._instrument._layers import layer_names
from fepipe._network._network import NetworkPlan
from fepipe._pipeline._visits import LoadedBatch
from fepipe.backends._built import built
from fepipe.backends._protocol import Backend, Layer, Model, Tensor
from fepipe.backends._shared import map_within
from fepipe.backends._stateful import Variables
from fepipe.debug._check._attributes import UsersAttributes
from fepipe.debug._check._findings import Finding
from fepipe.debug._check._reading import DataProbe, shared
from fepipe.debug._check._recording import Alteration, OpCall, Recording, StepRecorder, with_leaf
from fepipe.debug._check._registry import NotRunError
from fepipe.debug._gradient_check import run_op
from fepipe.ops._runner import Node, walk
from fepipe.ops.tensorop import ModelOp, UpdateOp
from fepipe.ops.tensorop._plan import StepPlan, models_of, own_batch
from fepipe.ops.tensorop._step import dry_run
from fepipe.ops.tensorop._update import Update


@dataclass(eq=False)
class Weight:
    """A parameter, with the dotted name of the innermost layer that holds it."""

    model: Model
    layer: str
    name: str
    live: Tensor
    trainable: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.live.shape)

    def values(self) -> np.ndarray:
        return np.array(built(self.model).backend.tensors.to_numpy(self.live))

    def __str__(self) -> str:
        return f"{self.layer}.{self.name.rpartition('.')[2]}"


def model_of(update: Node) -> Model:
    return update.op.model  # type: ignore[attr-defined]


class FullProbe(DataProbe):
    """`findings` are those of the checks that have run so far."""

    def __init__(self, system: System, epoch: int, ds_id: str, given: list[LoadedBatch] | None = None) -> None:
        super().__init__(system, epoch, ds_id, given)
        self.nodes = NetworkPlan(self.network, "train", epoch, ds_id).nodes
        self.findings: list[Finding] = []
        self.rng = np.random.default_rng(0)

    def values(self, batch: Keys | None = None, mode: str = "train") -> Keys:
        return self.run(batch, mode).values

    def gradients(self, batch: Keys | None = None) -> dict[str, np.ndarray]:
        gradients = self.run(batch).gradients
        return {str(weight): gradients[id(weight.live)] for weight in self.weights if id(weight.live) in gradients}

    @cached_property
    def source_keys(self) -> list[str]:
        """The batch's keys that the models' inputs are made from."""
        return sorted({name for call, key in self.first_run.model_inputs() for name in call.batch_keys(key)})

    # Models

    @property
    def backend(self) -> Backend:
        if self.network.backend is None:
            raise NotRunError("the Network has no model")
        return self.network.backend

    @cached_property
    def updates(self) -> list[Node]:
        nodes = (node for node in walk(self.nodes) if isinstance(node.op, UpdateOp))
        return [node for node in nodes if model_of(node).current_optimizer is not None]

    @cached_property
    def trained_losses(self) -> dict[str, list[Node]]:
        """The UpdateOps, by their loss."""
        if not self.updates:
            raise NotRunError("no UpdateOp is active")
        losses: dict[str, list[Node]] = {}
        for node in self.updates:
            losses.setdefault(node.op.inputs[0], []).append(node)
        return losses

    @cached_property
    def models_held_by_users_ops(self) -> list[Model]:
        """The models that a user's op holds, and so may update by itself."""
        ops = [node.op for node in walk(self.nodes) if not isinstance(node.op, ModelOp | UpdateOp)]
        return models_of([op for op in ops if users_classes(type(op))])

    @cached_property
    def layers(self) -> dict[str, Layer]:
        self.first_run  # noqa: B018 - it makes the layers that are built on first use.
        return dict(layer_names(self.backend, self.network.models))

    @cached_property
    def weights(self) -> list[Weight]:
        models = self.backend.models
        holders = {id(live): name for name, layer in self.layers.items() for live in models.weights(layer).values()}
        found: dict[int, Weight] = {}
        for model in self.network.models:
            trainable = set(map(id, models.trainable(model)()))
            for name, live in models.weights(model).items():
                if "float" in self.backend.tensors.dtype(live):
                    found.setdefault(id(live), Weight(model, holders[id(live)], name, live, id(live) in trainable))
        return list(found.values())

    def trained(self, *updates: Node) -> list[Weight]:
        """List the trainable weights of each UpdateOp's model, in the order in which their layers first run."""
        order = {name: -n for n, name in enumerate(reversed(self.first_run.layers))}
        weights = sorted(self.weights, key=lambda weight: order.get(weight.layer, 1))
        trainable = (set(map(id, self.backend.models.trainable(model_of(node))())) for node in updates)
        return [weight for own in trainable for weight in weights if id(weight.live) in own]

    def model_node(self, model: Model) -> Node | None:
        nodes = (call.node for call in self.first_run.calls if call.runs_model)
        return next((node for node in nodes if model in models_of([node.op])), None)

    def place_of(self, weight: Weight) -> dict[str, Any]:
        """Return a weight's layer, and the line that runs that."""
        events = self.first_run.events_in(weight.layer)
        return events[0].place if events else {"node": self.model_node(weight.model), "layer": weight.layer}

    @contextmanager
    def with_weights(self, values: Mapping[Weight, np.ndarray]) -> Iterator[None]:
        with preserved(Variables(self.backend, [weight.live for weight in values])):
            for weight, value in values.items():
                self.backend.graphs.assign(weight.live, value.astype(weight.values().dtype))
            yield

    def zero_weights_perturbed(self) -> AbstractContextManager[None]:
        """Give weights that are all zero some small values, since a zeroed gate or head hides what comes before it."""
        zeroed = [weight for weight in self.weights if weight.trainable and not weight.values().any()]
        rng = np.random.default_rng(0)
        return self.with_weights({w: rng.normal(0, 0.05, w.shape) for w in zeroed})

    # Steps

    @property
    @shared
    def first_run(self) -> Recording:
        if any(map(self.backend.checks.is_lazy, self.network.models)):
            self.run(lasting=True)  # Keras builds a model by calling it, so this step has everything twice.
        return self.run(primitives=True, lasting=True)

    def run(
        self,
        batch: Keys | None = None,
        mode: str = "train",
        *,
        primitives: bool = False,
        again: bool = False,
        alter: Alteration | None = None,
        until: Node | None = None,
        lasting: bool = False,
        steady: bool = False,
    ) -> Recording:
        """Every run starts from the same state, and makes the same draws.

        Args:
            again: run the step twice, and return the second.
            lasting: what users' ops and layers note on themselves stays, until the whole check ends.
            steady: run the ops of training in evaluation mode, which is without dropout.
        """
        backend = self.backend
        if self._plan(mode).slicers:
            raise NotRunError("the Network has slicers")
        given = self.first_batch if batch is None else batch
        nodes, given = (self.nodes, given) if mode == "train" else self._outside_training(mode, given)
        plan = StepPlan(nodes, backend, "eval" if steady else mode, self.network.models)
        if missing := set(plan.inputs) - given.keys():
            raise NotRunError(f"a Trace adds {quoted(missing)} to the batch, and Traces are not run")
        notes = [] if lasting else [self.users_attributes(plan)]
        with preserved(*notes), dry_run(plan, weights=bool(self.models_held_by_users_ops), wanted=()) as step:
            for _ in range(2 if again else 1):
                recorder = StepRecorder(backend, alter, until, batch_length(given))
                updates: Sequence[Update] = ()
                with recorder.recording(self.network.models, primitives):
                    updates = step(own_batch(given, backend), self.epoch, 1, batch_length(given), recorder).updates
            run = recorder.run
            run.values = {**given, **run.values}
            buffers = (live for model in plan.models for live in backend.models.buffers(model).values())
            run.buffers = {id(live): recorder.copied(live) for live in buffers}
            for update in updates:
                run.gradients |= zip(map(id, update.weights), recorder.copied(update.gradients), strict=True)
        return run

    def users_attributes(self, plan: StepPlan) -> Stateful:
        layers = (layer for model in plan.models for layer in self.backend.models.layers(model).values())
        return UsersAttributes([*plan.every_op, *layers])

    def _outside_training(self, mode: str, batch: Keys) -> tuple[list[Node], Keys]:
        """Where a mode has no data of its own, it takes from training the keys that it lacks, such as a GAN's noise."""
        plan = self._plan(mode)
        if needed := plan.keys_needed(()) - batch.keys():
            batch = batch | {key: value for key, value in self.first_run.values.items() if key in needed}
        present = set(batch)
        nodes = []
        for node in plan.nodes:
            if present.issuperset(node.op.inputs):
                nodes.append(node)
                present.update(node.op.outputs)
        return nodes, batch

    @shared
    def _plan(self, mode: str) -> NetworkPlan:
        ds_id = self.request(mode).ds_id if self.has_data(mode) else self.ds_id
        return NetworkPlan(self.network, mode, self.epoch, ds_id)

    def replacing(self, node: Node, key: str, values: np.ndarray, part: int = 0) -> Alteration:
        """Give an op other values for one key. Floats stay connected to what made them, with a gradient of 0."""

        def alter(store: Keys) -> None:
            old = leaves(store[key])[part]
            new = self.backend.tensors.constant(values, old)
            store[key] = with_leaf(store[key], part, old * 0 + new if is_floats(values) else new)

        return node, alter

    def rerun(self, call: OpCall, changes: Keys, by: str | None = None, part: int = 0) -> np.ndarray:
        """Run one op again on other values. Return its first output, or that one's gradient by the input `by`."""
        backend, tensors = self.backend, self.backend.tensors
        device = built(self.network.models[0]).device

        def on_device(value: object) -> Any:
            return backend.devices.to_device(own_batch({"": value}, None)[""], device)

        values = (call.inputs | changes).items()
        given = {key: map_within(on_device, x) if isinstance(x, Mapping) else on_device(x) for key, x in values}
        with dry_run(StepPlan([call.node], backend, "train")), backend.autodiff.recording(True) as tape:
            if by is not None:
                source = leaves(given[by])[part]
                tensors.watch(source, tape)
                given[by] = with_leaf(given[by], part, backend.autodiff.copy(source))
            if call.inner is None:
                result = run_op(call.node.op, backend, True, given, tape)[call.node.op.outputs[0]]
            else:
                result = call.inner.function(*given.values())
            if by is not None:
                [result] = tensors.gradients(result, [source], tape, False, False)
                if result is None:
                    return np.zeros(tuple(source.shape))
        return np.array(map_leaves(tensors.to_numpy, result))
