"""Follow layers, tapes and optimizers, eagerly and while a graph is traced."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from fepipe._core.files import is_library_file
from fepipe._core.users_code import users_line
from fepipe.backends._loops import Backward, Clipping
from fepipe.backends._programs import Call, Value
from fepipe.backends._protocol import Optimizer, Tensor
from fepipe.backends._shared import wrapping_attribute
from fepipe.backends._tapes import Applied, Gradient, TapeListener, TapePass
from fepipe.backends._tensorflow import _internals as internals
from fepipe.backends._tensorflow._recorder import Recorder, tensors_in

is_taping = internals.of_tensorflow("tensorflow.python.eager.record", "could_possibly_record")
_MOST_KEPT = 64


@dataclass
class Traced:
    """What a graph does. Each pass comes with the place of its first input among the graph's, if it is one."""

    optimizers: list[Optimizer] = field(default_factory=list)
    passes: list[tuple[TapePass, int | None]] = field(default_factory=list)
    differentiates: bool = False
    facts: Any = None


def traced_graphs() -> Iterator[tuple[Any, Traced]]:
    """Yield the graphs that are being traced. The notes hang on each, and go when it goes."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "building_function", False):
        graph.fepipe_notes = getattr(graph, "fepipe_notes", None) or Traced()
        yield graph, graph.fepipe_notes
        graph = graph.outer_graph


def _line() -> str | None:
    """AutoGraph runs a rewritten copy of the script's code, and TensorFlow's own stack tells the original."""
    if tf.executing_eagerly():
        return users_line()
    frames = list(internals.of_tensorflow("tensorflow.python.util.tf_stack", "extract_stack")())
    own = (each for each in frames[::-1] if not is_library_file(each.filename) and "__autograph_" not in each.filename)
    return next((f"{each.filename}:{each.lineno}" for each in own), None)


class Tapes:
    """Every wrapper does its own work within `safely`, and leaves the script's call as it is."""

    def __init__(self, listener: TapeListener) -> None:
        self.listener = listener
        self.recorder = Recorder(self._give_up)
        self.pauses = 0
        self.skips_updates = False
        self._thread: int | None = threading.get_ident()
        self._pass: TapePass | None = None
        self._passes: deque[TapePass] = deque(maxlen=_MOST_KEPT)
        self._gradients: deque[Gradient] = deque(maxlen=_MOST_KEPT)
        self._before: dict[int, tuple[Tensor, Tensor]] = {}
        self._scaled: tuple[Tensor, Tensor] | None = None
        self._clipping: Clipping | None = None
        self._has_read_penalties = self._has_updated = False

    @property
    def is_on(self) -> bool:
        return not self.pauses and self._thread == threading.get_ident()

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_listening = self.recorder.is_listening
        self.recorder.listen(False)
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1
            self.recorder.listen(was_listening and self._thread is not None)

    def safely(self, work: Callable[..., object], *arguments: object) -> Any:
        with self.paused():
            try:
                return None if self._thread is None else work(*arguments)
            except Exception as error:
                return self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._thread = None
        self.listener.on_fault(error)

    def wrap(self, owner: object, name: str, wrapper: Any, stack: ExitStack) -> None:
        def if_on(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
            return wrapper(function, *args, **kwargs) if self.is_on else function(*args, **kwargs)

        stack.enter_context(wrapping_attribute(owner, name, if_on))

    def install(self, stack: ExitStack) -> None:
        optimizers = keras.optimizers
        steppers = [optimizers.Optimizer, *(k for k in optimizers.Optimizer.__subclasses__() if "apply" in vars(k))]
        custom = internals.of_tensorflow("tensorflow.python.ops", "custom_gradient")
        for owner, name, wrapper in [
            (keras.Layer, "__call__", self._around_layer),
            (keras.losses.Loss, "__call__", self._around_loss),
            (custom, "_eager_mode_decorator", self._around_custom_gradient),
            (tf.GradientTape, "__enter__", self._around_entry),
            (tf.GradientTape, "__exit__", self._around_exit),
            (tf.GradientTape, "gradient", self._around_gradient),
            (tf, "clip_by_global_norm", self._around_clipping),
            (optimizers.Optimizer, "scale_loss", self._around_scaling),
            (optimizers.LossScaleOptimizer, "scale_loss", self._around_scaling),
            *((kind, "apply", self._around_update) for kind in steppers),
        ]:
            self.wrap(owner, name, wrapper, stack)
        for kind in (keras.layers.Dropout, keras.layers.BatchNormalization):
            stack.enter_context(wrapping_attribute(kind, "call", self._around_mode_layer))
        losses = vars(keras.Layer)["losses"]
        keras.Layer.losses = property(partial(self._penalties, losses.fget), doc=losses.__doc__)
        stack.callback(setattr, keras.Layer, "losses", losses)
        stack.callback(self.recorder.listen, False)
        stack.callback(setattr, self, "_thread", None)

    def _recorded(self, run: Callable[[], object], function: object, name: str, kind: str, *arguments: Any) -> object:
        is_recorded = self.recorder.is_listening and tf.executing_eagerly()
        with self.paused():
            result = run()
        if is_recorded:
            self.safely(self.recorder.record, function, name, kind, *arguments, result)
        return result

    # Layers and losses

    def _around_layer(self, call: Callable[..., object], layer: keras.Layer, /, *args: Any, **kwargs: Any) -> object:
        given = self.safely(self._begin_pass, layer, args, kwargs)
        event = self._pass
        try:
            with self.paused():
                result = call(layer, *args, **kwargs)
        finally:
            self._pass = None
        if given:
            self.safely(self._end_pass, event, given[0], self.recorder.is_listening, args, kwargs, result)
        return result

    def _begin_pass(self, layer: keras.Layer, args: Any, kwargs: Any) -> list[Tensor]:
        if not (given := tensors_in((args, kwargs))) or internals.is_working_out_shapes():
            return []
        training = kwargs.get("training", next((arg for arg in args if isinstance(arg, bool)), None))
        self._pass = TapePass(layer, _line(), training, bool(is_taping()), not layer.built)
        if self._pass.is_taped and tf.executing_eagerly():
            for buffer in map(internals.stored, layer.non_trainable_variables):
                if id(buffer) not in self._before and not buffer.trainable:
                    self._before[id(buffer)] = buffer, buffer.read_value()
        return given

    def _end_pass(self, event: TapePass, first: Tensor, is_recorded: bool, *call: Any) -> None:
        layer = event.model
        is_model = bool(layer.weights)
        if is_recorded and tf.executing_eagerly():
            self.recorder.record(layer, type(layer).__name__, "model" if is_model else "other", *call)
        if not is_model:
            return
        self._passes.append(event)
        if tf.executing_eagerly():
            self.listener.on_pass(event, first, event.is_taped)
        for graph, notes in traced_graphs():
            notes.passes.append((event, next((n for n, each in enumerate(graph.inputs) if each is first), None)))

    def _around_mode_layer(self, call: Callable[..., object], layer: Any, /, *args: Any, **kwargs: Any) -> object:
        if self._pass is not None and getattr(layer, "rate", layer.trainable) and not internals.is_working_out_shapes():
            training = kwargs.get("training", args[1] if len(args) > 1 else None)
            self._pass.modes[layer.name] = training is not None and training is not False
        return call(layer, *args, **kwargs)

    def _around_loss(self, call: Callable[..., object], loss: Any, /, *args: Any, **kwargs: Any) -> object:
        name = getattr(getattr(loss, "fn", None), "__name__", "") if "Wrapper" in type(loss).__name__ else ""
        run = partial(call, loss, *args, **kwargs)
        return self._recorded(run, loss, name or type(loss).__name__, "loss", args, kwargs)

    def _around_custom_gradient(self, call: Callable[..., object], function: Any, args: Any, kwargs: Any) -> object:
        again = tf.custom_gradient(function)
        return self._recorded(partial(call, function, args, kwargs), again, again.__name__, "other", args, kwargs)

    def _penalties(self, own: Callable[[keras.Layer], list[Tensor]], layer: keras.Layer) -> list[Tensor]:
        if self._thread == threading.get_ident():
            self._has_read_penalties = True
        if not self.is_on:
            return own(layer)
        with self.paused():
            losses = own(layer)
        if losses and self.recorder.is_listening:
            self.safely(self.recorder.record_penalties, layer, losses)
        return losses

    # Tapes

    def _around_entry(self, enter: Callable[..., object], tape: tf.GradientTape) -> object:
        if not is_taping():
            if tf.executing_eagerly():
                self.safely(self.listener.on_rest)
            self.recorder.forget()
            self._passes = deque([each for each in list(self._passes)[-1:] if not each.is_taped], _MOST_KEPT)
            if self._has_updated:
                self._begin_step()
        entered = enter(tape)
        if tf.executing_eagerly() and self.is_on:
            self.recorder.listen(True)
        return entered

    def _begin_step(self) -> None:
        self._gradients.clear()
        self._before, self._clipping = {}, None
        self._has_read_penalties = self._has_updated = False

    def _around_exit(self, leave: Callable[..., object], tape: tf.GradientTape, *error: object) -> None:
        leave(tape, *error)
        if tf.executing_eagerly() and not is_taping():
            self.recorder.listen(False)

    def _around_scaling(self, scale: Callable[..., object], optimizer: Optimizer, loss: Tensor) -> object:
        with self.paused():
            scaled = scale(optimizer, loss)
        self._scaled = None if scaled is loss else (scaled, loss)
        return scaled

    def _around_gradient(self, call: Any, tape: object, /, target: Any, sources: Any, *args: Any, **kw: Any) -> object:
        with self.paused():
            gradients = call(tape, target, sources, *args, **kw)
        self.safely(self._differentiated, target, tf.nest.flatten(sources), tf.nest.flatten(gradients))
        return gradients

    def _differentiated(self, loss: Any, sources: list[Tensor], gradients: list[Tensor]) -> None:
        lost = Call(0, None, "", None, None, _line())
        for gradient in tensors_in(gradients) if is_taping() else ():  # A penalty may be made of them.
            self.recorder.stand_in(gradient, Value((), lost))
        for _, notes in traced_graphs():
            notes.differentiates = True
        if not sources or not all(isinstance(each, keras.Variable | tf.Variable) for each in sources):
            return
        is_scaled = self._scaled is not None and self._scaled[0] is loss
        loss = self._scaled[1] if self._scaled is not None and is_scaled else loss
        has_value = tf.executing_eagerly() and isinstance(loss, tf.Tensor)
        value = self.recorder.value_of(loss) if has_value else Value((), lost)
        value.name = "loss" if value.call else None
        passes = list(self._passes)
        unread = [] if self._has_read_penalties else [each for each in passes if internals.has_penalties(each.model)]
        backward = Backward(
            loss, lambda _: value, lost.source, is_scaled, float(loss.numpy().sum()) if has_value else None
        )
        self._gradients.append(Gradient(backward, sources, gradients, passes, list(self._before.values()), unread))
        if has_value:
            self.listener.on_gradient(self._gradients[-1])

    # Optimizers

    def _around_clipping(
        self, clip: Callable[..., object], /, t_list: Any, clip_norm: Any, *args: Any, **kw: Any
    ) -> object:
        if isinstance(clip_norm, int | float):
            self._clipping = Clipping([], "clip_norm", clip_norm, None)
        return clip(t_list, clip_norm, *args, **kw)

    def _around_update(
        self, apply: Any, optimizer: Optimizer, /, grads: Any, trainable_variables: Any = None
    ) -> object:
        self.safely(self._begin_update, optimizer, grads, trainable_variables)
        with self.paused():
            result = None if self.skips_updates else apply(optimizer, grads, trainable_variables)
        if tf.executing_eagerly():
            self.safely(self.listener.after_steps, [optimizer], 1)
        return result

    def _begin_update(self, optimizer: Optimizer, gradients: Any, given: Any) -> None:
        weights = list(internals.built_with(optimizer) if given is None else given)
        held = set(map(id, weights))
        origins = [each for each in self._gradients if not held.isdisjoint(map(id, each.weights))]
        for each in origins:
            self._gradients.remove(each)
        self._has_updated = True
        for _, notes in traced_graphs():
            notes.optimizers += [] if optimizer in notes.optimizers else [optimizer]
        is_eager = tf.executing_eagerly()
        self.listener.before_update(
            Applied(optimizer, weights, list(gradients), _line(), origins, self._clipping, is_eager)
        )
