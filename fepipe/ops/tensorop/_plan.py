"""What is known of a list of TensorOps before it runs: its models, its keys, and where its updates fall."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fepipe._core.values import Keys, leaves, map_leaves
from fepipe.backends._built import built
from fepipe.backends._protocol import Backend, Model
from fepipe.backends._registry import framework_tensors, get_backend, title_of
from fepipe.errors import ConfigError
from fepipe.ops._op import Op
from fepipe.ops._runner import Node, keys_needed, ops_of_kind, walk
from fepipe.ops.tensorop._base import TensorOp
from fepipe.ops.tensorop._losses import LossOp
from fepipe.ops.tensorop._model import ModelOp
from fepipe.ops.tensorop._update import UpdateOp


def models_of(ops: Sequence[Op]) -> list[Model]:
    used = (sorted(op.get_fe_models(), key=_name_of) for op in ops if isinstance(op, TensorOp))
    return list({id(model): model for models in used for model in models}.values())


def _name_of(model: Model) -> str:
    built(model, "A Network")
    return str(model.model_name)


def common_backend(models: Sequence[Model]) -> Backend | None:
    for model in models:
        if built(model).backend is not built(models[0]).backend:
            first, other = (f"{m.model_name!r} is a {title_of(built(m).backend)} model" for m in (models[0], model))
            raise ConfigError(f"A Network cannot mix backends, but {first} and {other}. Build all with one framework.")
    return built(models[0]).backend if models else None


def backend_of_batch(batch: Mapping[str, object]) -> Backend | None:
    found = next(filter(None, map(framework_tensors, leaves(batch))), None)
    return get_backend(found.name) if found else None


def immediate_updates(nodes: Sequence[Node]) -> list[UpdateOp]:
    return [op for op in ops_of_kind(UpdateOp, nodes) if not op.defer]


def _split_after_updates(nodes: Sequence[Node]) -> list[list[Node]]:
    """Cut the list wherever an op follows updates, since it must see the new weights."""
    segments: list[list[Node]] = [[]]
    for node in nodes:
        if immediate_updates(segments[-1]) and not isinstance(node.op, UpdateOp):
            segments.append([])
        segments[-1].append(node)
    return segments


def _single_sources(nodes: Sequence[Node]) -> dict[str, str]:
    """Find the keys that are computed from one output of a loss or model, and from no other key."""
    sources: dict[str, str] = {}
    for op in (node.op for node in walk(nodes) if not node.children):
        found = {sources.get(key, key) for key in op.inputs}
        derives = len(found) == 1 and not isinstance(op, LossOp | ModelOp)
        for key in op.outputs:
            sources[key] = min(found) if derives else key
    return sources


class StepPlan:
    """The TensorOps of one step.

    Args:
        network_models: all of the Network's models. A LambdaOp may call one that no op of this plan names.

    Attributes:
        ops: one for each node. `every_op` also has those inside others.
        segments: the nodes, cut where updates are applied.
        records: some op takes gradients. `retains` means that more than one may.
        updated_early: the models that are updated before the last gradient is taken.
        step_type: a subclass of Step that is to run it, or None.
    """

    step_type: Any = None

    def __init__(
        self, nodes: Sequence[Node], backend: Backend | None, mode: str, network_models: Sequence[Model] = ()
    ) -> None:
        self.nodes = nodes
        self.backend = backend
        self.mode = mode
        self.ops = ops = [node.op for node in nodes if isinstance(node.op, TensorOp)]
        self.every_op = ops_of_kind(TensorOp, nodes)
        self.update_ops = ops_of_kind(UpdateOp, nodes)
        self.models = models_of(ops)
        self.other_models = [model for model in network_models if model not in self.models]
        self.inputs = sorted(keys_needed(nodes, ()))
        self.written = list(dict.fromkeys(key for op in ops for key in op.outputs))
        self.removed = {key for op in ops for key in op.removed_keys()}
        self.derived_from = _single_sources(nodes)
        self.segments = _split_after_updates(nodes)
        differentiating = [place for place, op in enumerate(ops) if op.fe_retain_graph() is not None]
        self.records = bool(differentiating)
        self.retains = len(differentiating) > 1 or any(nodes[place].children for place in differentiating)
        before_last_segment = len(nodes) - len(self.segments[-1])
        early = nodes[: min(before_last_segment, max(differentiating, default=0))]
        self.updated_early = models_of(immediate_updates(early))
        self.updated_early += [model for op in self.every_op for model in op.models_updated_within()]
        self.updates_between_ops = len(self.segments) > 1 or bool(self.updated_early)

    @property
    def device(self) -> Any:
        models = self.models or self.other_models
        return built(models[0]).device if models else None

    @property
    def shares_memory(self) -> bool:
        """Whether an op that writes in place would change the batch's own arrays."""
        return self.backend is not None and self.backend.devices.shares_arrays(self.device)

    def merged(self, batch: Mapping[str, object], outputs: Keys) -> Keys:
        """Return the batch's keys that no op deleted, and the outputs."""
        if self.removed:
            batch = {key: value for key, value in batch.items() if key not in self.removed}
        return {**batch, **outputs}

    def for_reading(self, value: object) -> Any:
        """Return a batch's value or an output as Traces get it: numbers as the framework's tensors, on the CPU."""
        if (backend := self.backend) is None:
            return value

        def convert(leaf: object) -> object:
            if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc":
                return backend.tensors.from_numpy(np.asarray(leaf))
            return backend.devices.to_host(leaf) if backend.tensors.is_tensor(leaf) else leaf

        return map_leaves(convert, value)


def own_batch(batch: Mapping[str, object], backend: Backend | None) -> Keys:
    """Copy a batch into arrays, since a tensor shares its array's memory and an op may write to it."""

    def own(value: object) -> object:
        if isinstance(value, list) and value and all(isinstance(item, int | float) for item in leaves(value)):
            return np.array(value)
        return map_leaves(own_leaf, value)

    def own_leaf(leaf: object) -> object:
        tensors = framework_tensors(leaf)
        if tensors is None:
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
        if backend is not None and tensors is backend.tensors:
            return backend.autodiff.copy(tensors.detach(leaf))
        return np.array(tensors.to_numpy(leaf))

    return {key: own(value) for key, value in batch.items()}
