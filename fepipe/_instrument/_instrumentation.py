"""The Instrumentation, which puts hooks on for its subscribers and takes them off again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Self

import numpy as np

from fepipe._instrument._events import (
    LayerEvent,
    LayerId,
    OpEvent,
    OptimizerEvent,
    Subscriber,
    TensorEvent,
    WeightEvent,
)
from fepipe._instrument._layers import backend_of_models, chosen_layers, layer_ids
from fepipe._instrument._stopwatch import Stopwatch
from fepipe._instrument._tensors import TensorRelay
from fepipe.backends._hooks import LayerCall
from fepipe.backends._protocol import Backend, Layer, Model, Optimizer, Tensor

_AroundLayer = Callable[[LayerEvent], AbstractContextManager[object]]
TensorListener = Callable[[TensorEvent, Tensor], None]


class Instrumentation(Subscriber):
    """The events of one source: a run of an Estimator, a dry run, or a block of anyone's own loop.

    Layers, gradients, optimizers and primitives are heard through the framework. Ops are announced by whoever runs
    them, for whom this is one subscriber that stands for all.

    Args:
        step: tells the source's present step. Without it, a step ends with each step of an optimizer.

    Attributes:
        for_ops: itself while anything listens to ops, and otherwise None, so that no event need be made.
        pipeline_stopwatch: takes the times of NumpyOps, which may run in other processes.
    """

    def __init__(
        self, backend: Backend | None, models: Sequence[Model] = (), step: Callable[[], int] | None = None
    ) -> None:
        self._backend = backend
        self._models = models
        self._counted_step = 1
        self._given_step = step
        self._subscribers: list[Subscriber] = []
        self._op_subscribers: list[Subscriber] = []
        self.for_ops: Subscriber | None = None
        self.pipeline_stopwatch: Stopwatch | None = None

    def step(self) -> int:
        return self._counted_step if self._given_step is None else self._given_step()

    @contextmanager
    def around_op(self, event: OpEvent) -> Iterator[None]:
        event.step = self.step()
        with ExitStack() as stack:
            for subscriber in list(self._op_subscribers):
                stack.enter_context(subscriber.around_op(event))
            yield

    @contextmanager
    def subscribe(self, subscriber: Subscriber, layers: object = None, primitives: bool = True) -> Iterator[Self]:
        """Send events to a subscriber within the block. No result changes, and no hook stays after the block.

        Args:
            layers: the layers to hear of, as for `chosen_layers`.
            primitives: False leaves those events out, which are by far the most costly.
        """
        with ExitStack() as stack:
            self._list_subscribers([*self._subscribers, subscriber])
            stack.callback(self._unlist, subscriber)
            if self._backend is not None:
                self._install_hooks(stack, self._backend, subscriber, layers, primitives)
            yield self

    def _unlist(self, subscriber: Subscriber) -> None:
        self._list_subscribers([other for other in self._subscribers if other is not subscriber])

    def _list_subscribers(self, subscribers: list[Subscriber]) -> None:
        self._subscribers = subscribers
        self._op_subscribers = [each for each in subscribers if each.listens_to("around_op")]
        self.for_ops = self if self._op_subscribers else None
        self.needs_eager = any(each.needs_eager for each in subscribers)

    def _install_hooks(
        self, stack: ExitStack, backend: Backend, subscriber: Subscriber, layers: object, primitives: bool
    ) -> None:
        arounds: list[_AroundLayer] = []
        if subscriber.listens_to("around_layer"):
            arounds.append(subscriber.around_layer)
        if subscriber.listens_to("on_input", "on_output", "on_gradient"):
            relay = TensorRelay(backend, subscriber)
            stack.callback(relay.close)
            arounds.append(relay.around_layer)
        primitives = primitives and subscriber.listens_to("on_primitive")
        if subscriber.needs_eager and (arounds or primitives):
            stack.enter_context(backend.hooks.eagerly())
        chosen = chosen_layers(backend, self._models, layers) if arounds or layers is not None else []
        for around in arounds:
            self._hook_layers(stack, backend, chosen, around)
        if subscriber.listens_to("on_weight_gradient"):
            for number, model in enumerate(self._models):
                listener = partial(self._on_weight_gradient, subscriber, number)
                stack.enter_context(backend.hooks.on_weight_gradients(model, listener))
        if self._given_step is None or subscriber.listens_to("before_optimizer_step", "after_optimizer_step"):
            stack.enter_context(backend.hooks.on_optimizer_steps(partial(self._on_optimizer_step, subscriber)))
        if primitives:
            stack.enter_context(backend.hooks.on_primitives(subscriber, self.step))

    def _hook_layers(
        self, stack: ExitStack, backend: Backend, layers: Sequence[tuple[str, Layer]], around: _AroundLayer
    ) -> None:
        def on_call(layer_id: LayerId, name: str, call: LayerCall) -> AbstractContextManager[object]:
            return around(LayerEvent(self.step(), layer_id, name, call))

        ids = layer_ids(backend, self._models)
        for name, layer in layers:
            stack.enter_context(backend.hooks.around_layer(layer, partial(on_call, ids[id(layer)], name)))

    def _on_weight_gradient(
        self, subscriber: Subscriber, model: int, name: str, value: np.ndarray, gradient: np.ndarray
    ) -> None:
        subscriber.on_weight_gradient(WeightEvent(self.step(), model, name, value, gradient))

    def _on_optimizer_step(
        self, subscriber: Subscriber, optimizer: Optimizer, has_ended: bool, has_closure: bool
    ) -> None:
        event = OptimizerEvent(self.step(), optimizer, has_closure)
        if not has_ended:
            subscriber.before_optimizer_step(event)
            return
        subscriber.after_optimizer_step(event)
        if subscriber is self._subscribers[-1]:
            self._counted_step += 1


def tapping(
    models: Model | Sequence[Model],
    on_output: TensorListener | None = None,
    on_gradient: TensorListener | None = None,
    *,
    on_input: TensorListener | None = None,
    layers: object = None,
) -> AbstractContextManager[Instrumentation]:
    """Subscribe plain functions to the tensors of any loop's models.

    What is traced in spite of `needs_eager`, such as a concrete function, is passed over with a warning.
    """
    subscriber = Subscriber()
    subscriber.needs_eager = True
    listeners = {"on_input": on_input, "on_output": on_output, "on_gradient": on_gradient}
    vars(subscriber).update({name: listener for name, listener in listeners.items() if listener is not None})
    return Instrumentation(*backend_of_models(models)).subscribe(subscriber, layers)
