"""The private parts of Keras and TensorFlow. The few others that are used go through `of_tensorflow`."""

import copy
import inspect
import random
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any

import keras
import tensorflow as tf

from fepipe._core.generators import RandomGenerators
from fepipe._core.stateful import Attributes, preserved
from fepipe.backends._protocol import Layer, Model, Optimizer, Tensor
from fepipe.backends._shared import frame_running, private_part

_of_keras = partial(private_part, f"Keras {keras.__version__}")
of_tensorflow = partial(private_part, f"TensorFlow {tf.__version__}")


def named_layers(model: Model, name_of: Callable[[Layer, int], str]) -> dict[str, Layer]:
    """Return the model, as "", and every layer in it once, by a dotted path of `name_of(layer, place)`."""
    found: dict[str, Layer] = {}
    seen: set[int] = set()

    def visit(path: str, layer: Layer) -> None:
        if id(layer) not in seen:
            seen.add(id(layer))
            found[path if path not in found else f"{path}#{len(found)}"] = layer
            inner = [each for each in _of_keras(layer, "_layers") if not isinstance(each, keras.layers.InputLayer)]
            for place, each in enumerate(inner):
                visit(f"{path}.{name_of(each, place)}".removeprefix("."), each)

    visit("", model)
    return found


def layers_by_place(model: Model) -> dict[str, Layer]:
    """Name layers by their class and place, since Keras's own names carry a process-wide counter."""
    return named_layers(model, lambda layer, place: f"{type(layer).__name__}_{place}")


def stored(variable: Tensor) -> Tensor:
    """Return the tf.Variable itself. Under mixed precision, `value` may be a rounded copy."""
    return _of_keras(variable, "_value") if isinstance(variable, keras.Variable) else variable


def mask_of(tensor: Tensor) -> Tensor:
    """Return the padding mask that Keras hangs on a tensor, or None."""
    return _of_keras(keras, "src.backend.common.masking.get_keras_mask")(tensor)


def with_mask(tensor: Tensor, mask: Tensor) -> Tensor:
    if mask is not None:
        _of_keras(keras, "src.backend.common.masking.set_keras_mask")(tensor, mask)
    return tensor


def with_mask_of(old: Tensor, new: Tensor) -> Tensor:
    return with_mask(new, mask_of(old))


def logits_of(tensor: Tensor) -> Tensor:
    """Return the input that Keras hangs on the output of a softmax or sigmoid, or None."""
    return getattr(tensor, "_keras_logits", None)


def with_logits_of(old: Tensor, new: Tensor) -> Tensor:
    """Hand on the logits that a softmax or sigmoid hangs on its result, which Keras's cross-entropies read."""
    return with_logits(new, logits_of(old))


def with_logits(tensor: Tensor, logits: Tensor | None) -> Tensor:
    if logits is not None:
        tensor._keras_logits = logits  # noqa: SLF001
    return tensor


def is_working_out_shapes() -> bool:
    """Tell whether Keras is running layers in a graph that it will throw away."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and not getattr(graph, "name", "").startswith("scratch_graph"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def is_deterministic() -> bool:
    return bool(of_tensorflow("tensorflow.python.framework.config", "is_op_determinism_enabled")())


def global_seed() -> int | None:
    seed: int | None = of_tensorflow("tensorflow.python.eager.context", "global_seed")()
    return seed


def is_recording(tape: tf.GradientTape) -> bool:
    """A wrong False only has the tape record the gradient's own steps as well."""
    return getattr(tape, "_recording", False)


def gradient_engine() -> CodeType:
    """Return the code that runs a tape's backward pass."""
    code: CodeType = of_tensorflow("tensorflow.python.eager.imperative_grad", "imperative_grad").__code__
    return code


def running_custom_gradient() -> tuple[Any, list[Tensor]] | None:
    """Return the function and the arguments of the tf.custom_gradient whose forward pass is running, if one is."""
    caller = inspect.unwrap(of_tensorflow("tensorflow.python.ops.custom_gradient", "_eager_mode_decorator")).__code__
    frame = frame_running(caller)
    return None if frame is None else (frame.f_locals["f"], list(frame.f_locals["args"]))


def after_backward(callback: Callable[[], None]) -> None:
    if (frame := frame_running(gradient_engine())) is not None:
        # A tape has no such hook, but what is left in the engine's frame is freed as that returns.
        frame.f_locals[f"fepipe {id(callback)}"] = marker = type("Marker", (), {})()
        weakref.finalize(marker, callback).atexit = False


def call_context() -> Callable[[], AbstractContextManager[None]]:
    """Return a way back into what the running layer inherits from its callers: `training`, and the autocast dtype."""
    state = _of_keras(keras, "src.backend.common.global_state")
    now = {name: copy.copy(state.get_global_attribute(name)) for name in ("current_call_ctx", "autocast_scope")}

    @contextmanager
    def again() -> Iterator[None]:
        with ExitStack() as stack:
            for name, value in now.items():
                stack.callback(state.set_global_attribute, name, state.get_global_attribute(name))
                state.set_global_attribute(name, copy.copy(value))
            yield

    return again


@contextmanager
def eager_seeds_kept() -> Iterator[None]:
    """Once seeded, eager `tf.random` takes a new seed from one generator for each call. The block gets another."""
    context = of_tensorflow("tensorflow.python.eager.context", "context")()
    with ExitStack() as stack:
        if (own := getattr(context, "_rng", None)) is not None:
            stack.callback(setattr, context, "_rng", own)
            context._rng = random.Random(repr(own.getstate()))  # noqa: SLF001
        yield


def own_weights(layer: Layer) -> list[Tensor]:
    """List the layer's own variables that gradients can train, whether or not it is frozen now."""
    return list(_of_keras(layer, "_trainable_variables"))


def has_penalties(model: Model) -> bool:
    """Tell whether `model.losses` holds any, without computing them."""
    added = any(_of_keras(layer, "_losses") for layer in layers_by_place(model).values())
    return added or any(weight.regularizer is not None for weight in model.trainable_weights)


@contextmanager
def keras_globals_kept() -> Iterator[None]:
    """Keras numbers its layers' names, and makes its global seed on first use, from Python's generator."""
    state = _of_keras(keras, "src.backend.common.global_state")
    names, seed = (state.get_global_attribute(name) for name in ("object_name_uids", "global_seed_generator"))
    with ExitStack() as stack:
        stack.callback(state.set_global_attribute, "object_name_uids", copy.copy(names))
        stack.callback(state.set_global_attribute, "global_seed_generator", seed)
        if seed is not None:
            stack.callback(seed.state.assign, seed.state.numpy())
        yield


def own_buffers(layer: Layer) -> list[Tensor]:
    return [*_of_keras(layer, "_non_trainable_variables"), *seed_states(layer), *carried_states(layer)]


def carried_states(layer: Layer) -> list[Tensor]:
    """List what a stateful RNN carries from batch to batch, which Keras leaves out of its variables."""
    return keras.tree.flatten(layer.states or []) if isinstance(layer, keras.layers.RNN) and layer.stateful else []


def seed_states(layer: Layer) -> list[Tensor]:
    return [generator.state for generator in _of_keras(layer, "_seed_generators")]


def declared_inputs(model: Model) -> list[Tensor]:
    return list(getattr(getattr(model, "_functional", None) or model, "_inputs", None) or ())


def input_names(model: Model) -> list[str]:
    """Return the keys under which a functional model takes its inputs as one dict."""
    inputs = getattr(model, "_inputs_struct", None)
    if isinstance(inputs, dict):
        return list(inputs)
    is_flat = isinstance(inputs, list | tuple) and all(isinstance(each, keras.KerasTensor) for each in inputs)
    return [each.name for each in inputs or ()] if is_flat else []


def rate_of(optimizer: Optimizer) -> keras.Variable | keras.optimizers.schedules.LearningRateSchedule:
    """Return the variable or the schedule. The public attribute gives only its present value."""
    return _of_keras(optimizer, "_learning_rate")


def built_with(optimizer: Optimizer) -> list[Tensor]:
    """List the weights that the optimizer was built with."""
    return list(_of_keras(optimizer, "_trainable_variables"))


@contextmanager
def without_rate(optimizer: Optimizer) -> Iterator[None]:
    with preserved(Attributes(optimizer, "_learning_rate")):
        object.__setattr__(optimizer, "_learning_rate", None)
        yield


def loss_weights(model: Model) -> object:
    """Return what `compile` was given as `loss_weights`, or None."""
    compiled = getattr(model, "_compile_loss", None)
    return None if compiled is None else _of_keras(compiled, "_user_loss_weights")


@contextmanager
def computing_in(dtype: str, layers: Iterable[Layer], variables: Iterable[Tensor]) -> Iterator[None]:
    """Give layers and variables another float type for a while. Keras fixes theirs when it makes them."""
    with ExitStack() as stack:

        def replace(owner: object, name: str, value: object) -> None:
            stack.callback(object.__setattr__, owner, name, _of_keras(owner, name))
            object.__setattr__(owner, name, value)

        for layer in layers:
            replace(layer, "_dtype_policy", keras.DTypePolicy(dtype))
            # A model casts to the dtype of its symbolic inputs, and a Sequential to that of its InputLayer too.
            input_layers = [each for each in _of_keras(layer, "_layers") if isinstance(each, keras.layers.InputLayer)]
            for declared in (*declared_inputs(layer), *input_layers):
                if "float" in declared.dtype:
                    replace(declared, "_dtype", dtype)
        for variable in variables:
            if "float" in variable.dtype:
                replace(variable, "_value", tf.Variable(tf.cast(stored(variable), dtype), trainable=variable.trainable))
                replace(variable, "_dtype", dtype)
        yield


def move_global_seed_state(device: str) -> None:
    """XLA cannot reach a variable on another device. Graphs that were traced before keep the old one."""
    state = global_seed_state()
    if not stored(state).device.endswith(device.removeprefix("/")):
        with tf.device(device):
            state._value = tf.Variable(stored(state).numpy(), trainable=False)  # noqa: SLF001


def global_seed_state() -> keras.Variable:
    """Return the variable behind unseeded `keras.random` calls."""
    with preserved(RandomGenerators()), tf.init_scope():  # Making it, on first use, draws from Python's generator.
        return _of_keras(keras, "src.random.seed_generator.global_seed_generator")().state


def _named_variables(model: Model, of_layer: Callable[[Layer], list[Tensor]]) -> dict[str, Tensor]:
    """The names are the same in every process."""
    named: dict[str, Tensor] = {}
    seen: set[int] = set()
    for path, layer in layers_by_place(model).items():
        for place, variable in enumerate(of_layer(layer)):
            name = f"{path}.{re.sub(r'^variable(_[0-9]+)?$', 'variable', variable.name)}".removeprefix(".")
            if id(variable) not in seen:
                seen.add(id(variable))
                named[f"{name}_{place}" if name in named else name] = variable
    return named


def weights_of(model: Model) -> dict[str, Tensor]:
    return _named_variables(model, own_weights)


def buffers_of(model: Model) -> dict[str, Tensor]:
    return _named_variables(model, own_buffers)


def every_variable(model: Model) -> dict[str, Tensor]:
    return weights_of(model) | {f"{name} (buffer)": buffer for name, buffer in buffers_of(model).items()}
