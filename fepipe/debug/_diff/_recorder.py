"""Take an Estimator's first training steps, record them, and put everything back."""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from fepipe._core.generators import RandomGenerators
from fepipe._core.keys import runs_in
from fepipe._core.stateful import Attributes, preserved
from fepipe._core.users_code import users_line
from fepipe._estimator._estimator import Estimator
from fepipe._instrument._events import LayerEvent, OpEvent, Subscriber
from fepipe._instrument._instrumentation import Instrumentation
from fepipe._network._runner import select_optimizers
from fepipe._pipeline._passes import SamplePass
from fepipe._pipeline._plan import is_hidden
from fepipe._pipeline._sources import is_sequential
from fepipe._pipeline._visits import LoadedBatch
from fepipe.backends._built import built
from fepipe.debug._check._fitting import schedulers_of, spare_optimizer
from fepipe.debug._check._probe import FullProbe, Weight, model_of
from fepipe.debug._diff._record import Entry, Record, RecordedStep
from fepipe.debug._diff._sketch import sketch
from fepipe.errors import ConfigError
from fepipe.ops._runner import Node, ops_in
from fepipe.ops.numpyop._base import run_alone, snapshot
from fepipe.ops.tensorop import UpdateOp
from fepipe.ops.tensorop._op_states import OpStates
from fepipe.ops.tensorop._plan import StepPlan, own_batch
from fepipe.ops.tensorop._step import dry_run
from fepipe.ops.tensorop._update import UpdateState

_ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11}
_ROUNDING_OF_FLOAT32 = 2**-23
_MOST_SAMPLES_FOLLOWED = 64
# Adam makes a full step out of a gradient that is nothing but rounding, so such entries of an update are left out.
_FAINT_GRADIENT = 1e-3


def _of_op(node: Node, key: str, value: object, inner: list[Entry] | None = None) -> Entry:
    name = type(node.op).__name__
    settings = ((own, held) for own, held in vars(node.op).items() if isinstance(held, int | float | str | tuple))
    note = "; ".join(f"{own}={held!r:.60}" for own, held in settings if own[0] != "_" and own != "declared_at")
    return Entry(key, sketch(value), name, None, node.op.declared_at, name, note, inner or [])


def _note_of(layer: object) -> str:
    if hasattr(layer, "extra_repr"):
        return repr(layer)
    settings = (f"{name}={held}" for name, held in vars(layer).items() if name[0] != "_" and isinstance(held, float))
    return "; ".join([type(layer).__name__, *settings])


class _Values(Subscriber):
    needs_eager = True

    def __init__(self, leaves: set[int]) -> None:
        self.outputs: list[Entry] = []
        self._leaves = leaves
        self._of_layers: list[Entry] = []
        self._node: Node | None = None
        self._frame = inspect.stack(0)[1].frame

    @contextmanager
    def around_op(self, event: OpEvent) -> Iterator[None]:
        node, store = event.node, event.store
        if node is None or node.children or isinstance(node.op, UpdateOp) or not isinstance(store, Mapping):
            yield
            return
        self._node, self._of_layers = node, []
        yield
        self._node = None
        self.outputs += [_of_op(node, key, store[key], self._of_layers) for key in node.op.outputs if key in store]

    @contextmanager
    def around_layer(self, event: LayerEvent) -> Iterator[None]:
        call, node = event.call, self._node
        if node is not None and id(call.layer) in self._leaves and call.args:
            self._note(node, event, "input", call.args[0])
        yield
        if node is not None:
            self._note(node, event, "output", call.output)

    def _note(self, node: Node, event: LayerEvent, name: str, value: object) -> None:
        layer = event.call.layer
        source = users_line(self._frame) or node.op.declared_at
        place = f"{event.layer_id.model}.{event.layer_id.path} {name}"
        note = _note_of(layer) if id(layer) in self._leaves else type(layer).__name__
        self._of_layers.append(Entry(name, sketch(value), type(node.op).__name__, event.name, source, place, note))


def _after_each_op(probe: FullProbe, loaded: LoadedBatch) -> dict[str, list[Entry]]:
    """Take the batch's samples through the Pipeline's ops once more, where they can be read again."""
    source = loaded.source
    if not isinstance(source, SamplePass) or is_sequential(source.reader.dataset):
        return {}
    values: dict[tuple[Node | None, str], list[object]] = {}
    for ref in loaded.refs()[:_MOST_SAMPLES_FOLLOWED]:
        try:
            plan, rows = probe.pipeline.opener.revisit(ref)
        except ConfigError:  # It comes from a stream.
            return {}
        nodes = {id(node.op): node for node in source.plan.on_samples}
        for key, value in rows.row().items():
            values.setdefault((None, key), []).append(snapshot(value))
        for node in plan.on_samples:
            run_alone([node], rows, "train")
            for key in (key for key in node.op.outputs if key in rows.columns):
                values.setdefault((nodes.get(id(node.op), node), key), []).append(snapshot(rows.row()[key]))
    entries: dict[str, list[Entry]] = {}
    for (maker, key), column in values.items():
        if maker is None:
            entries[key] = [Entry(key, sketch(column), place="dataset")]
            continue
        # A key that an op has made from others goes back to those.
        origins = [key] if key in maker.op.inputs else maker.op.inputs
        entries[key] = [*(each for name in origins for each in entries.get(name, ())), _of_op(maker, key, column)]
    return entries


def _batch_entries(probe: FullProbe, loaded: LoadedBatch, keys: Sequence[str]) -> list[Entry]:
    history = _after_each_op(probe, loaded)
    return [Entry(key, sketch(loaded.data[key]), inner=history.get(key, [])) for key in keys if not is_hidden(key)]


def _settings(probe: FullProbe, node: Node) -> str:
    op: Any = node.op
    optimizer = op.model.current_optimizer
    settings = probe.backend.optimizers.settings(optimizer)
    own = {str(name[-1] if isinstance(name, tuple) else name): value for name, value in settings.items()}
    own |= {"clip_norm": op.clip_norm, "clip_value": op.clip_value, "merge_grad": op.merge_grad}
    return "; ".join([type(optimizer).__name__, *(f"{name}={value}" for name, value in own.items())])


class _Recorder:
    def __init__(self, probe: FullProbe) -> None:
        self._probe = probe
        self._plan = StepPlan(probe.nodes, probe.backend, "train", probe.network.models)
        self._owners = {id(weight): node for node in probe.updates for weight in probe.trained(node)}
        order = {name: -number for number, name in enumerate(reversed(probe.first_run.layers))}
        self.weights = sorted(probe.weights, key=lambda weight: order.get(weight.layer, 1))
        models = probe.backend.models
        self._leaves = {id(layer) for layer in probe.layers.values() if len(models.layers(layer)) == 1}
        owners = {id(live): model for model in probe.network.models for live in models.buffers(model).values()}
        self._every_buffer = [
            Weight(owners[id(live)], layer, name, live, False)
            for layer in sorted(probe.layers, key=lambda layer: order.get(layer, 1))
            if id(probe.layers[layer]) in self._leaves
            for name, live in models.buffers(probe.layers[layer]).items()
            if id(live) in owners and "float" in probe.backend.tensors.dtype(live)
        ]

    def of_weight(self, weight: Weight, value: np.ndarray, is_update: bool = False) -> Entry:
        node = self._owners[id(weight)] if is_update else self._probe.model_node(weight.model)
        line = None if is_update else self._probe.place_of(weight).get("source")
        op, declared_at = (type(node.op).__name__, node.op.declared_at) if node else (None, None)
        note = _settings(self._probe, node) if is_update and node else ""
        return Entry(str(weight), sketch(value), op, weight.layer, line or declared_at, note=note)

    def step(self, number: int, loaded: LoadedBatch) -> RecordedStep:
        """Look at the step with its updates held back, and then take it."""
        probe, backend = self._probe, self._probe.backend
        for trace in (trace for node in probe.updates for trace in schedulers_of(probe, model_of(node))):
            trace.apply_rate(number if trace.rate_unit == "step" else probe.epoch)
        values = _Values(self._leaves)
        instrumentation = Instrumentation(backend, probe.network.models)
        with dry_run(self._plan, updates="replay") as step, instrumentation.subscribe(values):
            updates = step(own_batch(loaded.data, backend), probe.epoch, number, loaded.size, values).updates
            gradients = {
                id(weight): np.array(backend.tensors.to_numpy(backend.autodiff.dense(gradient)), np.float64)
                for update in updates
                for weight, gradient in zip(update.weights, update.gradients, strict=True)
            }
            losses = [
                Entry(each.op.loss_name, sketch(each.loss), "UpdateOp", None, each.op.declared_at) for each in updates
            ]
        batch = _batch_entries(probe, loaded, sorted(self._plan.inputs))
        before = self._buffers()
        of_weights = self._update(number, loaded, gradients)
        statistics = [
            replace(self.of_weight(buffer, after), note=_note_of(probe.layers[buffer.layer]))
            for buffer, after in self._buffers().items()
            if not np.array_equal(after, before[buffer], equal_nan=True)
        ]
        indices = [ref.index for ref in loaded.refs()]
        return RecordedStep(indices, batch, values.outputs, losses, *of_weights, statistics)

    def _buffers(self) -> dict[Weight, np.ndarray]:
        return {buffer: buffer.values() for buffer in self._every_buffer}

    def _update(
        self, number: int, loaded: LoadedBatch, gradients: dict[int, np.ndarray]
    ) -> tuple[list[Entry | None], list[Entry | None]]:
        before = {id(weight): weight.values() for weight in self.weights if id(weight.live) in gradients}
        self.take(own_batch(loaded.data, self._probe.backend), self._probe.epoch, number, loaded.size)
        squares = sum(float(np.square(each).sum()) for each in gradients.values())
        faint = _FAINT_GRADIENT**2 * squares / max(sum(each.size for each in gradients.values()), 1) + 1e-300
        of_gradients: list[Entry | None] = []
        of_updates: list[Entry | None] = []
        for weight in self.weights:
            if (gradient := gradients.get(id(weight.live))) is None:
                of_gradients.append(None)
                of_updates.append(None)
                continue
            change = weight.values().astype(np.float64) - before[id(weight)]
            of_gradients.append(self.of_weight(weight, gradient))
            of_updates.append(self.of_weight(weight, change * gradient**2 / (gradient**2 + faint), True))
        return of_gradients, of_updates

    @contextmanager
    def training(self) -> Iterator[None]:
        with ExitStack() as stack:
            self.take = stack.enter_context(dry_run(self._plan, updates="apply", wanted=()))
            for model in dict.fromkeys(map(model_of, self._probe.updates)):
                stack.enter_context(spare_optimizer(self._probe, model, None))
            stack.enter_context(preserved(*map(UpdateState, self._plan.update_ops)))
            yield


def _rounding(probe: FullProbe) -> float:
    models = probe.network.models
    dtypes = {built(model).precision for model in models} | {
        probe.backend.tensors.dtype(each.live) for each in probe.weights
    }
    return max(_ROUNDING.get(str(dtype), _ROUNDING_OF_FLOAT32) for dtype in dtypes)


def record_of(estimator: Estimator, steps: int) -> Record:
    system, pipeline, network = estimator.system, estimator.pipeline, estimator.network
    if not (names := pipeline.get_ds_ids(1, "train")) or not network.models:
        raise ConfigError("diff needs train_data in epoch 1, and a Network with a model.")
    if any(runs_in(slicer, "train") for slicer in ops_in(network.slicers)):
        raise ConfigError("diff compares one update a batch, but each slice makes one. Give the slicers mode='!train'.")
    optimizers = [Attributes(model, "current_optimizer") for model in network.models]
    with preserved(RandomGenerators(), OpStates(ops_in(pipeline.ops)), *optimizers), closing(pipeline):
        select_optimizers(network, 1)
        with pipeline.opener.peek(FullProbe(system, 1, names[0]).request("train")) as iterator:
            batches = [replace(each, data=own_batch(each.data, None)) for each in itertools.islice(iterator, steps)]
        probe = FullProbe(system, 1, names[0], batches)
        with preserved(probe.users_attributes(StepPlan(probe.nodes, probe.backend, "train", network.models))):
            recorder = _Recorder(probe)
            weights = [recorder.of_weight(weight, weight.values()) for weight in recorder.weights]
            with recorder.training():
                recorded = [recorder.step(number, loaded) for number, loaded in enumerate(batches, 1)]
    return Record(probe.backend.name, _rounding(probe), pipeline.seed, weights, recorded)
