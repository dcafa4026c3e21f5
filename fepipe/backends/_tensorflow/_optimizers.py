"""Do with a Keras optimizer what `keras.Model.fit` does. One may wrap others: a loss scaler, or a MultiOptimizer."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fepipe.backends._built import attach
from fepipe.backends._optimizer_names import keras_settings
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._tensorflow import _internals as internals
from fepipe.errors import ConfigError


def made(optimizer_fn: str | Callable[..., Any]) -> Any:
    if isinstance(optimizer_fn, str):
        return keras.optimizers.get({"class_name": optimizer_fn, "config": keras_settings(optimizer_fn)})
    if not isinstance(optimizer := optimizer_fn(), keras.optimizers.Optimizer):
        raise ConfigError(f"optimizer_fn must return a Keras optimizer, but returned {type(optimizer).__name__}.")
    return optimizer


def unwrapped(optimizer: Any) -> Any:
    """Leave out a loss scaler, whose work the UpdateOp does."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def parts(optimizer: Any) -> list[Any]:
    """List the optimizers that take the steps. A MultiOptimizer that goes by a function has none until it is built."""
    return getattr(unwrapped(optimizer), "optimizers", [unwrapped(optimizer)])


def loss_scaling(model: Model, optimizer: Any) -> tuple[float, float] | None:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return optimizer.initial_scale, optimizer.dynamic_growth_steps
    if model.dtype_policy.name == "mixed_float16":  # `compile` would wrap it.
        return loss_scaling(model, keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))
    return (optimizer.loss_scale_factor, math.inf) if (optimizer.loss_scale_factor or 1) > 1 else None


def _rate(optimizer: Any) -> float:
    return float(str(np.asarray(optimizer.learning_rate)))  # Through text, float32's 0.001 stays 0.001.


def leading_rate(optimizer: Any) -> float:
    return next((rate for part in parts(optimizer) if (rate := _rate(part))), 0.0)


def set_rate(optimizer: Any, rate: float) -> None:
    """The parts keep their ratio to the first whose rate is not 0, as torch's parameter groups do."""
    if any(callable(internals.rate_of(part)) for part in parts(optimizer)):
        raise ConfigError(
            "This optimizer's learning_rate is a schedule, so nothing else can set it. Give it a number in "
            "optimizer_fn, or leave the rate to the schedule."
        )
    leading = leading_rate(optimizer)
    for part in parts(optimizer):
        if leading:  # Noted on the part, a ratio outlasts a rate of 0.
            attach(part, _fepipe_ratio=_rate(part) / leading)
        part.learning_rate = rate * getattr(part, "_fepipe_ratio", 1.0)


@contextmanager
def _frozen_weights_kept(optimizer: Any) -> Iterator[None]:
    """An optimizer here also knows the frozen weights, and would replace them too by their averages."""
    frozen = [internals.stored(weight) for weight in internals.weights_of(optimizer) if not weight.trainable]
    values = [tf.identity(weight) for weight in frozen]
    yield
    for weight, value in zip(frozen, values, strict=True):
        weight.assign(value)


def step(optimizer: Any, pairs: Sequence[tuple[Tensor, Any]], scaled: bool) -> None:
    """Apply pairs of a gradient and its weight."""
    known = {id(weight): part for part in parts(optimizer) for weight in internals.weights_of(part)}
    if new := [weight.path for _, weight in pairs if id(weight) not in known]:
        raise ConfigError(
            f"The weight {new[0]!r} is newer than its Keras optimizer, which cannot take on more. Give the model a "
            "new one, with fepipe.build(lambda: model, optimizer_fn), or make the weight inside model_fn."
        )
    if scaled and (optimizer is not unwrapped(optimizer) or optimizer.loss_scale_factor):
        optimizer.apply_gradients(pairs)
        return
    for part in parts(optimizer):
        if own := [pair for pair in pairs if known[id(pair[1])] is part]:
            _step_part(part, *map(list, zip(*own, strict=True)))
    if parts(optimizer) != [unwrapped(optimizer)]:
        unwrapped(optimizer).iterations.assign_add(1)


def _step_part(optimizer: Any, gradients: list[Tensor], weights: list[Any]) -> None:
    if (factor := optimizer.loss_scale_factor) is not None:  # It divides by that.
        gradients = [keras.ops.divide(gradient, 1 / factor) for gradient in gradients]
    if optimizer.use_ema and optimizer.ema_overwrite_frequency:
        with _frozen_weights_kept(optimizer):
            optimizer.apply(gradients, weights)
    else:
        optimizer.apply(gradients, weights)


def finalize(optimizer: Any) -> None:
    """Before its first step an optimizer's averages are all 0."""
    for part in parts(optimizer):
        if part.built and int(np.asarray(part.iterations)):
            with _frozen_weights_kept(part):
                part.finalize_variable_values(internals.weights_of(part))
