"""The events, and the base class of everything that listens to them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fepipe._core.no_context import NO_CONTEXT
from fepipe.backends._hooks import LayerCall, Primitive
from fepipe.backends._protocol import Layer, Optimizer, Tensor

if TYPE_CHECKING:
    from fepipe.ops._runner import Node


@dataclass(frozen=True)
class Activity:
    """An op, or another stretch of a run's work.

    Attributes:
        kind: "numpyop", "tensorop", "forward", "backward", "update", "data", "transfer", "graph", "trace" or
            "communication".
    """

    kind: str
    name: str


@dataclass(slots=True)
class OpEvent:
    """One run of an activity. For an op, `node` is its place in the plan and `store` holds the keys."""

    activity: Activity
    node: "Node | None" = None
    store: Any = None
    step: int = 0


class LayerId(NamedTuple):
    """The same in every process and run of a script: the number of the model, and the layer's place in it."""

    model: int
    path: str


@dataclass(frozen=True, eq=False)
class LayerEvent:
    """One call of a layer. `name` is the dotted name that a user knows it by, and a model goes by its own name."""

    step: int
    layer_id: LayerId
    name: str
    call: LayerCall


@dataclass(frozen=True, eq=False)
class TensorEvent:
    """One float tensor at one call of a layer. An output and its gradient come with the same event.

    Attributes:
        place: where the tensor is within a tuple or dict, such as "[0]" or "['logits']", and otherwise "".
        call: tells the calls of layers apart, as for a shared layer. It rises in the order that they begin.
        depth: how many of the subscriber's layers are running around this one.
        is_alone: the layer returned a tuple that holds nothing else.
    """

    step: int
    layer_id: LayerId
    name: str
    layer: Layer
    place: str
    call: int
    depth: int
    is_alone: bool = False

    def __str__(self) -> str:
        return self.name + self.place


@dataclass(frozen=True)
class WeightEvent:
    """A weight of the model of that number has got its dense gradient. The arrays may be the live ones."""

    step: int
    model: int
    name: str
    value: np.ndarray
    gradient: np.ndarray


@dataclass(frozen=True)
class OptimizerEvent:
    step: int
    optimizer: Optimizer
    has_closure: bool


class Subscriber:
    """A base class for a tool of your own that is told of ops, layers, gradients and single tensor operations.

    Override the events that you need; hooks are added for those alone. In a Trace's `on_prepare`, subscribe with
    `cleanup.enter_context(self.system.instrumentation.subscribe(subscriber))`.

    A tensor comes detached. Do not write to it, and reduce or copy it at once, since an in-place layer may overwrite
    it. A container's outputs come after those of its layers, and its gradients before theirs. An output that the
    framework does not differentiate, such as that of a frozen first layer, has no gradient.

    Attributes:
        needs_eager: it must see inside graphs, compiled models and fused ops, so these run op by op meanwhile.
        paused: it is not told of primitives now.
    """

    needs_eager = False
    paused = False

    def around_op(self, event: OpEvent) -> AbstractContextManager[object]:
        """Return a context manager that is entered around each op. A wrapped op runs inside its wrapper."""
        return nullcontext()

    def around_layer(self, event: LayerEvent) -> AbstractContextManager[object]:
        """The same for each call of a layer, also while a graph is traced and tensors have no values."""
        return nullcontext()

    def on_input(self, event: TensorEvent, tensor: Tensor) -> None:
        """A float tensor goes into a layer. The event has its `step`, `layer_id`, `name`, `layer` and `place`."""

    def on_output(self, event: TensorEvent, tensor: Tensor) -> None:
        """A float tensor has come out of a layer."""

    def on_gradient(self, event: TensorEvent, gradient: Tensor) -> None:
        """The backward pass has reached an output."""

    def on_weight_gradient(self, event: WeightEvent) -> None:
        """A weight has got its gradient. The event has its `name`, `value` and `gradient`."""

    def before_optimizer_step(self, event: OptimizerEvent) -> None:
        """The event's `optimizer` is about to step. On TensorFlow only eager steps are seen."""

    def after_optimizer_step(self, event: OptimizerEvent) -> None:
        """The same, once the weights have changed."""

    def on_primitive(self, primitive: Primitive) -> None:
        """A primitive, which is a single tensor operation, has run. Those that this method runs are left out."""

    def site(self) -> object:
        """Say where the program is at a forward primitive. Its backward primitives then carry that."""
        return None

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Leave out all primitives within the block."""
        outer = self.paused
        self.paused = True
        try:
            yield
        finally:
            self.paused = outer

    def listens_to(self, *events: str) -> bool:
        """Tell whether it overrides any of these methods."""
        return any(getattr(getattr(self, name), "__func__", None) is not getattr(Subscriber, name) for name in events)


def observed(subscriber: Subscriber | None, activity: Activity) -> AbstractContextManager[object]:
    return NO_CONTEXT if subscriber is None else subscriber.around_op(OpEvent(activity))
