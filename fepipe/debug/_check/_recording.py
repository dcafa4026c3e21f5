"""Record one dry run: what each op read and wrote, and on request what each primitive did."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from fepipe._core.users_code import users_classes, users_line
from fepipe._core.values import Keys
from fepipe._instrument._events import LayerEvent, OpEvent, Subscriber
from fepipe._instrument._instrumentation import Instrumentation
from fepipe.backends._hooks import Primitive
from fepipe.backends._protocol import Backend, Model, Tensor
from fepipe.backends._shared import map_within
from fepipe.ops._runner import Node
from fepipe.ops.tensorop import LossOp, TensorOp, UpdateOp

RECTIFIERS = frozenset({"relu", "relu6", "clamp_min", "maximum", "threshold", "clamp"})
WEIGHTED = frozenset({"matmul", "conv", "conv3_d", "depthwise_conv2d_native", "lstm", "rnn"})
RESHAPING = frozenset({"reshape", "identity", "squeeze", "cast", "clone"})
_MASKING = frozenset({"mul", "where", "native_dropout", "masked_fill"})
_SLOPES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sigmoid": lambda y: 4 * y * (1 - y),
    "tanh": lambda y: 1 - y * y,
}

# Called with the store just before the op runs.
Alteration = tuple[Node, Callable[[Keys], None]]


def rms(values: ArrayLike) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64)))) if np.size(values) else 0.0


def is_numbers(value: object) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def same(first: object, second: object) -> bool:
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape or first.dtype.kind not in "biuf" or second.dtype.kind not in "biuf":
        return first.shape == second.shape and repr(first.tolist()) == repr(second.tolist())
    return bool(np.allclose(first, second, rtol=1e-5, atol=1e-7, equal_nan=True))


def shifted(values: np.ndarray) -> np.ndarray:
    """Give each sample the values of the one before it."""
    return np.roll(values, 1, 0)


def with_leaf(value: object, part: int, new: object) -> Any:
    """Replace one of the values in nested dicts, lists and tuples, by its number. A lone value is number 0."""
    numbers = itertools.count()
    return map_within(lambda leaf: new if next(numbers) == part else leaf, value)


@dataclass(eq=False)
class LossCall:
    """One call of a loss of the framework's.

    Attributes:
        arguments: what it got as its prediction and as its target, with the samples on an axis of their own.
        events: how many primitives the step had run by then.
    """

    name: str
    function: Callable[[Tensor, Tensor], Tensor]
    arguments: list[np.ndarray]
    source: str | None
    events: int
    result: np.ndarray | None = None


class InnerLoss(TensorOp):
    """Stands for the LossCall of this number within the op `outer`, so that it can be altered and run as ops are."""

    def __init__(self, outer: Node, number: int, inputs: list[str], output: str, true_key: str = "") -> None:
        super().__init__(inputs, output)
        self.outer, self.number, self.true_key = outer, number, true_key


@dataclass(eq=False)
class OpCall:
    """One run of an op, with copies of its values.

    Attributes:
        makers: the call that wrote each input, or None where it comes from the batch.
        upstream: every call that it depends on.
        losses: the framework's, which it called. `inner` is the one that it is itself, if its op is an InnerLoss.
    """

    node: Node
    inputs: Keys
    makers: dict[str, "OpCall | None"]
    upstream: set["OpCall"]
    outputs: Keys = field(default_factory=dict)
    ran_layers: bool = False
    losses: list[LossCall] = field(default_factory=list)
    inner: LossCall | None = None

    @property
    def output(self) -> Any:
        """The first output, or None."""
        return next(iter(self.outputs.values()), None)

    @property
    def runs_model(self) -> bool:
        return self.node.op.ACTIVITY_KIND == "forward" or self.ran_layers

    @property
    def is_learned(self) -> bool:
        """Whether its outputs depend on a model."""
        return self.runs_model or any(call.runs_model for call in self.upstream)

    def learned_keys(self) -> list[str]:
        return [key for key, maker in self.makers.items() if maker is not None and maker.is_learned]

    def batch_keys(self, key: str) -> set[str]:
        """Return the batch's keys that one of its inputs is made from."""
        maker = self.makers[key]
        return {key} if maker is None else {name for own in maker.inputs for name in maker.batch_keys(own)}


@dataclass(eq=False)
class Event:
    """One forward primitive, boiled down.

    Attributes:
        rows: a fingerprint of each row of the output.
        firing: for a rectifier, which channels were ever above their floor.
        saturated: for sigmoid and tanh, the share of values at under 1% of the steepest slope.
        dropped: for a primitive that can mask, the share of its input's non-zero values that became zero.
        zeros: a fingerprint of where the output is zero.
    """

    name: str
    call: OpCall
    layer: str | None
    source: str | None
    shape: tuple[int, ...]
    rms: float
    rows: np.ndarray
    input_rms: float = 0.0
    firing: np.ndarray | None = None
    saturated: float = 0.0
    dropped: float = 0.0
    zeros: int = 0

    @property
    def place(self) -> dict[str, Any]:
        return {"node": self.call.node, "layer": self.layer, "source": self.source}


@dataclass
class Recording:
    """One dry run.

    Attributes:
        values: the batch's keys and the Network's, as they were at the end.
        gradients: by the id of each weight that got one.
        layers: the names of those that ran, in the order in which they ended.
        custom_gradients: each call of a function with a hand-written gradient, with its arguments.
    """

    values: Keys = field(default_factory=dict)
    calls: list[OpCall] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    layers: list[str] = field(default_factory=list)
    gradients: dict[int, np.ndarray] = field(default_factory=dict)
    buffers: dict[int, np.ndarray] = field(default_factory=dict)
    custom_gradients: dict[str, tuple[Event, Callable[..., Tensor], list[object]]] = field(default_factory=dict)

    def call_of(self, node: Node) -> OpCall | None:
        if not isinstance(op := node.op, InnerLoss):
            return next((call for call in reversed(self.calls) if call.node is node), None)
        if (outer := self.call_of(op.outer)) is None or op.number >= len(outer.losses):
            return None
        loss = outer.losses[op.number]
        learned = outer.learned_keys()
        maker = outer if outer.runs_model or len(learned) != 1 else outer.makers[learned[0]]
        makers = {key: outer.makers[key] if key == op.true_key else maker for key in op.inputs}
        inputs = dict(zip(op.inputs, loss.arguments, strict=True))
        return OpCall(node, inputs, makers, {outer, *outer.upstream}, {op.outputs[0]: loss.result}, inner=loss)

    def events_in(self, layer: str | None) -> list[Event]:
        return [event for event in self.events if event.layer == layer]

    def events_of(self, *calls: OpCall) -> list[Event]:
        return [event for event in self.events if event.call in calls]

    def model_inputs(self) -> list[tuple[OpCall, str]]:
        """List the inputs that models get from the data, rather than from other models."""
        inputs = [(call, key) for call in self.calls if call.node.op.ACTIVITY_KIND == "forward" for key in call.inputs]
        return [(call, key) for call, key in inputs if key not in call.learned_keys() and is_numbers(call.inputs[key])]

    def loss(self, key: str) -> float:
        return float(np.mean(self.values[key]))


def _by_sample(shapes: list[tuple[int, ...]], samples: int) -> list[tuple[int, ...]]:
    """Undo the flattening of samples and positions into rows."""
    rows = {shape[0] if 0 < len(shape) < 3 else 0 for shape in shapes}
    may_broadcast = shapes[0] != shapes[1] and np.prod(shapes[0]) == np.prod(shapes[1])
    if may_broadcast or len(rows) > 1 or (count := rows.pop()) <= samples or count % samples:
        return shapes
    return [(samples, count // samples, *shape[1:]) for shape in shapes]


class _StoppedError(Exception):
    """The step has come as far as it was wanted."""


class StepRecorder(Subscriber):
    """Fills a Recording from the events of ops, layers and primitives."""

    needs_eager = True

    def __init__(self, backend: Backend, alter: Alteration | None, until: Node | None, samples: int) -> None:
        self.run = Recording()
        self._samples = samples
        self._backend = backend
        self._alter = alter
        self._until = until
        self._writers: dict[str, OpCall] = {}
        self._call: OpCall | None = None
        self._layers: list[str] = []

    def copied(self, value: object) -> Any:
        with self.pause():
            return map_within(self._as_array, value)

    def _as_array(self, leaf: object) -> object:
        tensors, autodiff = self._backend.tensors, self._backend.autodiff
        if not tensors.is_tensor(leaf):
            return leaf
        return np.array(tensors.to_numpy(autodiff.dense(autodiff.detach_gradient(leaf))))

    @contextmanager
    def recording(self, models: Sequence[Model], primitives: bool) -> Iterator[None]:
        instrumentation = Instrumentation(self._backend, models)
        self._frame = sys._getframe(2)  # noqa: SLF001
        try:
            losses = self._backend.checks.wrapping_losses(self._around_loss)
            with instrumentation.subscribe(self, primitives=primitives), losses, suppress(_StoppedError):
                yield
        finally:
            del self._frame  # It holds this recorder, and such a cycle would keep the step's graph in memory.

    @contextmanager
    def around_op(self, event: OpEvent) -> Iterator[None]:
        node, store = event.node, event.store
        if node is None or node.children or not isinstance(store, Mapping):
            yield
            return
        if self._alter is not None and node is self._alter[0]:
            self._alter[1](store)  # type: ignore[arg-type]
        makers = {key: self._writers.get(key) for key in node.op.inputs}
        upstream = {call for maker in makers.values() if maker for call in (maker, *maker.upstream)}
        call = OpCall(node, {key: self.copied(store[key]) for key in makers}, makers, upstream)
        self.run.calls.append(call)
        if node is self._until:
            raise _StoppedError
        self._call = None if isinstance(node.op, UpdateOp) else call
        try:
            yield
        finally:
            self._call = None
        call.outputs = {key: self.copied(store[key]) for key in node.op.outputs if key in store}
        self._writers |= dict.fromkeys(call.outputs, call)
        self.run.values |= call.outputs

    def _around_loss(self, name: str, function: Callable[[Tensor, Tensor], Tensor], *given: Tensor) -> Tensor:
        call, tensors = self._call, self._backend.tensors
        is_fepipes = call is not None and isinstance(call.node.op, LossOp) and not users_classes(type(call.node.op))
        if call is None or is_fepipes or not all(map(tensors.is_tensor, given)):
            return function(*given)
        number, shapes = len(call.losses), [tuple(each.shape) for each in given]

        def is_meant(node: Node | None) -> bool:
            op = node and node.op
            return isinstance(op, InnerLoss) and op.outer is call.node and op.number == number

        def shaped(values: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
            pairs = zip(values, shapes, strict=True)
            return [each if tuple(each.shape) == shape else tensors.reshape(each, shape) for each, shape in pairs]

        by_sample = _by_sample(shapes, self._samples)
        with self.pause():
            arguments = shaped(given, by_sample)
            if self._alter is not None and is_meant(self._alter[0]):
                store = dict(zip(self._alter[0].op.inputs, arguments, strict=True))
                self._alter[1](store)
                arguments = list(store.values())
                given = tuple(shaped(arguments, shapes))
        source, events = users_line(self._frame), len(self.run.events)
        again = function if by_sample == shapes else lambda *new: function(*shaped(new, shapes))
        loss = LossCall(name, again, self.copied(arguments), source, events)
        call.losses.append(loss)
        if is_meant(self._until):
            raise _StoppedError
        result = function(*given)
        loss.result = self.copied(result)
        return result

    @contextmanager
    def around_layer(self, event: LayerEvent) -> Iterator[None]:
        self._layers.append(event.name)
        try:
            yield
        finally:
            self._layers.pop()
            if self._call is not None:
                self._call.ran_layers = True
                self.run.layers.append(event.name)

    def on_primitive(self, primitive: Primitive) -> None:
        if primitive.backward or self._call is None or not primitive.outputs or primitive.constant:
            return
        to_numpy = self._backend.tensors.to_numpy
        output = to_numpy(primitive.outputs[0][1])
        if not output.size:
            return
        rows = output.reshape(len(np.atleast_1d(output)), -1)
        fingerprints = rows @ np.linspace(1, 2, rows.shape[1], dtype=np.float32)
        layer = self._layers[-1] if self._layers else None
        event = Event(
            primitive.name, self._call, layer, users_line(self._frame), output.shape, rms(output), fingerprints
        )
        if primitive.name in WEIGHTED:
            event.input_rms = max(rms(to_numpy(tensor)) for _, tensor in primitive.inputs)
        elif primitive.name in RECTIFIERS and output.ndim > 1:
            channels = np.moveaxis(output, self._backend.tensors.channel_axis if output.ndim > 3 else -1, 0)
            event.firing = channels.reshape(len(channels), -1).max(axis=1) > 0 if output.min() == 0 else None
        elif primitive.name in _SLOPES:
            event.saturated = float(np.mean(_SLOPES[primitive.name](output) < 0.01))
        elif primitive.name in _MASKING and not output.all():
            self._note_masking(event, output, [to_numpy(tensor) for _, tensor in primitive.inputs])
        self.run.events.append(event)
        if (custom := self._backend.checks.custom_gradient_call()) is not None:
            name, function, arguments = custom
            self.run.custom_gradients.setdefault(name, (event, function, self.copied(arguments)))

    @staticmethod
    def _note_masking(event: Event, output: np.ndarray, inputs: Sequence[np.ndarray]) -> None:
        for given in inputs:
            # The mask itself is an input too, with one value beside zero.
            if given.shape == output.shape and (live := given[given != 0]).size and live.min() != live.max():
                event.dropped = float(np.mean(output[given != 0] == 0))
                event.zeros = hash((output == 0).tobytes())
