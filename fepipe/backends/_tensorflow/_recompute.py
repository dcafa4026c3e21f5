"""Gradient checkpointing of one layer, on TensorFlow.

`tf.recompute_grad` and `keras.remat` would draw new dropout masks and update batch norm twice. Here both passes run in
a StatelessScope, from the same values of every variable, and only the first one's updates are kept.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from fepipe._core.values import leaves
from fepipe.backends._protocol import Layer, Tensor
from fepipe.backends._shared import map_within
from fepipe.backends._tensorflow import _internals as internals
from fepipe.errors import ConfigError


def _is_float(value: object) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating


def _floats(structure: object) -> list[Tensor]:
    return [leaf for leaf in leaves(structure) if _is_float(leaf)]


def _with_floats(structure: object, tensors: Sequence[Tensor]) -> Any:
    given = iter(tensors)
    return map_within(lambda old: internals.with_mask_of(old, next(given)) if _is_float(old) else old, structure)


def _refuse_stateful_draws(layer: Layer, operations: Sequence[tf.Operation]) -> None:
    for operation in operations:
        if operation.type.startswith(("Random", "Rng", "Multinomial", "TruncatedNormal")):
            raise ConfigError(
                f"The layer {layer.name!r} uses tf.random ({operation.type}), which gradient checkpointing "
                "cannot repeat. Use keras.random with a SeedGenerator, or leave it out of gradient_checkpointing."
            )


def call_recomputing(
    layer: Layer,
    call: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    tape: tf.GradientTape,
) -> object:
    if tape is None:
        return call(*args, **kwargs)
    weights = layer.trainable_variables
    trained = set(map(id, weights))
    others = [variable for variable in (*layer.variables, internals.global_seed_state()) if id(variable) not in trained]
    fixed = [(variable, tf.identity(internals.stored(variable))) for variable in others]
    context = internals.call_context()
    first: dict[str, Any] = {}

    def run(tensors: Sequence[Tensor]) -> tuple[object, keras.StatelessScope]:
        given, named = _with_floats((args, kwargs), tensors[len(weights) :])
        with context(), keras.StatelessScope([*zip(weights, tensors, strict=False), *fixed], True) as scope:
            return call(*given, **named), scope

    @tf.custom_gradient
    def forward(*tensors: Tensor) -> object:
        with tape.stop_recording():
            first["result"], first["scope"] = run(tensors)

        def backward(*upstream: Tensor, variables: Sequence[Tensor] | None = None) -> object:
            # Without the dependency, a graph would merge the two passes, or run the second one early.
            with tf.control_dependencies([tf.convert_to_tensor(each) for each in upstream if each is not None]):
                again = [tf.identity(tensor) for tensor in tensors]
            with tf.GradientTape() as inner:
                inner.watch(again)
                result, scope = run(again)
            gradients = inner.gradient(_floats((result, scope.losses)), [*again, *(variables or ())], list(upstream))
            return (gradients[: len(again)], gradients[len(again) :]) if variables else gradients

        return _floats((first["result"], first["scope"].losses)), backward

    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    known = len(graph.get_operations()) if graph else 0
    outputs = forward(*(tf.identity(internals.stored(weight)) for weight in weights), *_floats((args, kwargs)))
    _refuse_stateful_draws(layer, graph.get_operations()[known:] if graph else ())
    scope = first.pop("scope")
    for variable, before in fixed:
        if (after := scope.get_current_value(variable)) is not before:
            variable.assign(after)
    result, losses = _with_floats((first.pop("result"), scope.losses), outputs)
    for loss in losses:
        layer.add_loss(loss)
    return result
