"""The Network class."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

from fepipe._core import checks, seeds
from fepipe._core.keys import MODES, runs_in, title
from fepipe._core.stateful import preserved
from fepipe._core.values import Keys, map_leaves
from fepipe._instrument._events import Subscriber
from fepipe._network._slicing import SlicedPlan, refuse_unjoined, require_keys
from fepipe.backends._built import built
from fepipe.backends._conversion import to_numpy
from fepipe.backends._protocol import Model
from fepipe.backends._stateful import RunningModels
from fepipe.errors import ConfigError
from fepipe.ops._runner import absent_writers, declared_ops, keys_after, keys_needed, missing_key, ops_in, resolve, walk
from fepipe.ops.numpyop._base import NumpyOp, require_sample, run_alone
from fepipe.ops.numpyop._basic import Batch, RemoveIf
from fepipe.ops.numpyop._rows import Rows
from fepipe.ops.tensorop._base import TensorOp
from fepipe.ops.tensorop._model import ModelOp
from fepipe.ops.tensorop._op_states import OpStates
from fepipe.ops.tensorop._plan import StepPlan, backend_of_batch, common_backend, models_of
from fepipe.ops.tensorop._step import try_batch
from fepipe.schedule import _items_ever
from fepipe.slicers import MeanUnslicer, Slicer


class NetworkPlan:
    """The TensorOps and `pops` that are active for one mode, epoch and dataset."""

    def __init__(self, network: "Network", mode: str, epoch: int, ds_id: str) -> None:
        self.network = network
        self.mode = mode
        self.nodes = resolve(network.ops, "network", mode, epoch, ds_id)
        self.pops = resolve(network.postprocessing, "postprocessing", mode, epoch, ds_id)
        self.slicers = [cast(Slicer, node.op) for node in resolve(network.slicers, "slicers", mode, epoch, ds_id)]
        if all(type(slicer) is MeanUnslicer for slicer in self.slicers):  # The slicers that cut are off in this mode.
            self.slicers = []
        # A key that some op reads is needed only where that op runs. Any other may be misspelt.
        read = {key for op in ops_in(network.ops) for key in op.inputs} if self.slicers else set()
        self._only_sliced = {key: slicer for slicer in self.slicers for key in slicer.inputs if key not in read}
        self.every_node = [*self.nodes, *self.pops]
        self.inputs = sorted(keys_needed(self.nodes, ()))
        self.written = {key for node in self.every_node for key in node.op.outputs}
        self.hints = absent_writers(_items_ever([*network.ops, *network.postprocessing]), mode)

    def keys_needed(self, wanted: Iterable[str]) -> set[str]:
        return keys_needed(self.every_node, wanted) | self._only_sliced.keys()

    def keys_after(self, keys: Iterable[str], hints: Mapping[str, str] | None = None) -> list[str]:
        keys = list(keys)
        for key in self._only_sliced.keys() - keys:
            raise missing_key(title(self._only_sliced[key]), key, keys, self.mode, hints or {})
        return keys_after(self.every_node, keys, self.mode, {**(hints or {}), **self.hints})

    def step_plan(self, batch: Mapping[str, object] | None = None) -> StepPlan:
        """A Network with no model takes its framework from the batch."""
        network = self.network
        backend = network.backend or backend_of_batch(batch or {})
        if backend is not None and network.backend is None:
            for op in _items_ever(network.ops):
                op.build_once(backend.name, None)
        parts = self.nodes, backend, self.mode, network.models
        return SlicedPlan(self.slicers, *parts) if self.slicers else StepPlan(*parts)

    def require_joined(self, values: Keys, read: Iterable[str]) -> None:
        """Refuse to go on with a dry run's values if they lack an output that was left in slices."""
        if self.slicers:
            refuse_unjoined({key for node in self.nodes for key in node.op.outputs} & set(read) - values.keys())

    def try_batch(
        self, batch: Mapping[str, object], epoch: int, subscriber: Subscriber | None = None, warmup: bool = False
    ) -> Keys:
        """Make a dry run of the ops and the `pops`."""
        plan = self.step_plan(batch)
        others = [RunningModels(plan.backend, plan.other_models)] if plan.backend and plan.other_models else []
        with preserved(*others):
            set_modes(self.network, self.mode, plan.other_models)
            values = try_batch(plan, batch, epoch, subscriber, warmup)
        if self.pops:
            self.require_joined(values, keys_needed(self.pops, ()))
            rng_key = 0 if warmup else seeds.loose_key()
            with preserved(OpStates([node.op for node in walk(self.pops)])):
                self.postprocess(values, rng_key, subscriber)
        return {key: plan.for_reading(value) for key, value in values.items()}

    def postprocess(self, values: Keys, rng_key: int, subscriber: Subscriber | None = None) -> None:
        """Run the `pops` on a batch and its outputs, in place."""
        given = {key: map_leaves(to_numpy, values[key]) for key in keys_needed(self.pops, ())}
        rows = Rows.of(given, rng_key, whole_batch=True)
        run_alone(self.pops, rows, self.mode, subscriber)
        if rows.dropped:
            raise ConfigError("An op in pops returned FilteredData, but a batch cannot be dropped after its step.")
        for key in given.keys() - rows.columns.keys():
            del values[key]
        values.update({key: value for key, value in rows.row().items() if value is not given.get(key)})


class Network:
    """The TensorOps that make one step: models, losses and updates. Its framework is that of its models.

    On TensorFlow the step runs as a graph, which `TensorOp` explains. On torch it runs op by op, and waits for a
    GPU at most once. Logging, float16's loss scaling, NaNTrace, `Sometimes`, `OneOf`, several processes and a Trace
    that reads an output add more waits.

    Args:
        ops: TensorOps and Schedulers of them.
        pops: postprocessing: NumpyOps that run on each batch after the step.
        slicers: Slicers and Schedulers of them, which cut each batch before the ops and join their outputs.
        compile: use `torch.compile` on the models, or XLA on a TensorFlow step. Values may change in the last bits.
            XLA drops checks, so a label out of range gives a NaN loss, and a bad index for `Gather` goes unnoticed. It
            may fail to compile the gradient of a model inside `Sometimes`, `OneOf` or `Repeat`.
    """

    def __init__(self, ops: object, pops: object = None, slicers: object = None, *, compile: bool = False) -> None:
        self.slicers = declared_ops(slicers, Slicer, "slicers", "Move it to ops.")
        self.ops = declared_ops(
            ops, TensorOp, "a Network", "Move it to the Pipeline or to pops, or take it from fepipe.ops.tensorop."
        )
        self.postprocessing = declared_ops(pops, NumpyOp, "pops", "Move it to ops.")
        for op in ops_in(self.postprocessing):
            if isinstance(op, Batch | RemoveIf):
                raise ConfigError(f"{title(op)} cannot stand in pops, where the batch has already been used.")
        require_keys(_items_ever(self.slicers), ops_in(self.ops))
        self.models = models_of(_items_ever(self.ops))
        self.compile = checks.flag("compile", compile)
        self.backend = common_backend(self.models)
        names = [model.model_name.lower() for model in self.models]
        for model in self.models:
            if names.count(model.model_name.lower()) > 1:
                raise ConfigError(f"Two models are both called {model.model_name!r}. Give each its own model_name.")
        if self.backend is not None:
            for tensor_op in _items_ever(self.ops):
                tensor_op.build_once(self.backend.name, built(self.models[0]).device)

    def get_loss_keys(self) -> set[str]:
        """Return the names of the losses that the UpdateOps train on."""
        return {key for op in _items_ever(self.ops) for key in op.get_fe_loss_keys()}

    def transform(self, data: Any, mode: str, epoch: int = 1, ds_id: str = "") -> Any:
        """Run the ops eagerly. No weight, buffer, optimizer or random generator changes, whatever the mode.

        Args:
            data: a batch of arrays or tensors, a list of batches, or a Pipeline. It is left as it is.

        Returns:
            For each batch, its keys and all outputs, as detached tensors on the CPU. A single batch gives one dict.
        """
        checks.one_of("mode", mode, MODES)
        checks.whole_number("epoch", epoch)
        if hasattr(data, "get_ds_ids"):
            names = [ds_id] if ds_id else data.get_ds_ids(epoch, mode) or [""]
            batches = ((name, batch) for name in names for batch in data.opener.peek_through(mode, epoch, name))
            return [self.transform(batch, mode, epoch, name) for name, batch in batches]
        if isinstance(data, list | tuple):
            return [self.transform(batch, mode, epoch, ds_id) for batch in data]
        plan = NetworkPlan(self, mode, epoch, ds_id)
        plan.keys_after(require_sample(data))
        return plan.try_batch(data, epoch)


def set_modes(network: Network, mode: str, models: Iterable[Model] | None = None) -> None:
    """Traces and users' ops then meet the models as a ModelOp runs them."""
    model_ops = (op for op in ops_in(network.ops) if isinstance(op, ModelOp))
    trained = [op.model for op in model_ops if op.trainable and runs_in(op, "train")]
    for model in network.models if models is None else models:
        in_training = True if model in trained else None
        built(model).backend.models.set_training(model, in_training if mode == "train" else False)
