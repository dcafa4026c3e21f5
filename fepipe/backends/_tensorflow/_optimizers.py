"""Do with a Keras optimizer what `keras.Model.fit` does. One may wrap others: a loss scaler, or a MultiOptimizer."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import keras
import numpy as np
import tensorflow as tf

from fepipe.backends._built import attach, built
from fepipe.backends._optimizer_names import keras_settings
from fepipe.backends._protocol import Model, Optimizer, Optimizers, Setting, Tensor, WeightGroup
from fepipe.backends._shared import LAZY_SEED, plain_settings
from fepipe.backends._tensorflow import _internals as internals
from fepipe.backends._tensorflow._devices import DEVICES
from fepipe.backends._tensorflow._groups import GroupedOptimizer, require_divisible
from fepipe.backends._tensorflow._internals import buffers_of, weights_of
from fepipe.backends._tensorflow._tensors import TENSORS
from fepipe.errors import ConfigError

_DECAY_OPTIONS = {"dtype": "float64", "trainable": False, "aggregation": "only_first_replica"}


def _made(optimizer_fn: str | Callable[..., object]) -> Optimizer:
    if isinstance(optimizer_fn, str):
        return keras.optimizers.get({"class_name": optimizer_fn, "config": keras_settings(optimizer_fn)})
    optimizer = optimizer_fn()
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ConfigError(f"optimizer_fn must return a Keras optimizer, but returned {type(optimizer).__name__}.")
    return optimizer


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Leave out a loss scaler, whose work the UpdateOp does."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def parts(optimizer: Optimizer) -> list[Optimizer]:
    """List the optimizers that take the steps. A MultiOptimizer that goes by a function has none until it is built."""
    return list(getattr(unwrapped(optimizer), "optimizers", [unwrapped(optimizer)]))


def _rate(optimizer: Optimizer) -> float:
    return float(str(np.asarray(optimizer.learning_rate)))  # Through text, float32's 0.001 stays 0.001.


@contextmanager
def _frozen_weights_kept(optimizer: Optimizer) -> Iterator[None]:
    """An optimizer here also knows the frozen weights, and would replace them too by their averages."""
    frozen = [internals.stored(weight) for weight in internals.built_with(optimizer) if not weight.trainable]
    values = [tf.identity(weight) for weight in frozen]
    yield
    for weight, value in zip(frozen, values, strict=True):
        weight.assign(value)


def _step_part(optimizer: Optimizer, gradients: list[Tensor], weights: list[Tensor]) -> None:
    if (factor := optimizer.loss_scale_factor) is not None:  # It divides by that.
        gradients = [keras.ops.divide(gradient, 1 / factor) for gradient in gradients]
    if optimizer.use_ema and optimizer.ema_overwrite_frequency:
        with _frozen_weights_kept(optimizer):
            optimizer.apply(gradients, weights)
    else:
        optimizer.apply(gradients, weights)


def _may_train(model: Model) -> list[Tensor]:
    """Layers that are frozen now may train later, and an optimizer takes no variable that it was not built with."""
    return [*weights_of(model).values(), *(buffer for buffer in buffers_of(model).values() if buffer.trainable)]


def _held_settings(optimizer: Optimizer) -> dict[Setting, Tensor]:
    held = {}
    for number, part in enumerate(parts(optimizer)):
        names = (name for name in vars(part) if name[0] != "_" and name not in ("name", "built"))
        held.update({(number, name): getattr(part, name) for name in names})
        held[number, "learning_rate"] = internals.rate_of(part)
    return held


def _keep_decay_in_variable(optimizer: Optimizer) -> None:
    """Like the rate: a number would be fixed in the graph."""
    decay = optimizer.weight_decay
    if isinstance(decay, int | float) and not optimizer.built:
        optimizer.weight_decay = keras.Variable(np.float64(decay), name="weight_decay", **_DECAY_OPTIONS)


def _note_ratios(optimizers: Sequence[Optimizer], values: Sequence[float], note: str) -> None:
    """Note each value's ratio to the first that is not 0. It then outlasts a value of 0, and gathers no rounding."""
    leading = next(filter(None, values), 0.0)
    for optimizer, value in zip(optimizers, values, strict=True):
        if leading and not math.isclose(value, leading * getattr(optimizer, note, 1.0), rel_tol=1e-6):
            attach(optimizer, **{note: value / leading})


class TensorflowOptimizers(Optimizers):
    def optimizer(self, model: Model, optimizer_fn: str | Callable[..., object]) -> Optimizer:
        optimizer = _made(optimizer_fn)
        if not parts(optimizer) and LAZY_SEED not in model.__dict__:
            optimizer.build(_may_train(model))
        _keep_decay_in_variable(optimizer)
        if not self.is_scheduled(optimizer):  # A checkpoint from a rate of 0 would not tell them.
            _note_ratios(parts(optimizer), list(map(_rate, parts(optimizer))), "_fepipe_ratio")
        return optimizer

    def grouped(
        self, model: Model, optimizer_fn: str | Callable[..., object], groups: Sequence[WeightGroup]
    ) -> Optimizer:
        made = [_made(optimizer_fn) for _ in groups]
        if len(set(map(id, made))) < len(made):
            raise ConfigError("For parameter_groups, optimizer_fn must make a new optimizer each time it is called.")
        for part, group in zip(made, groups, strict=True):
            require_divisible(part)
            part.weight_decay = part.weight_decay if group.weight_decay is None else group.weight_decay
            part.learning_rate = _rate(part) * group.lr_scale
            attach(part, _fepipe_ratio=group.lr_scale)
            _keep_decay_in_variable(part)
        optimizer = GroupedOptimizer(made, groups)
        optimizer.build(_may_train(model))
        return optimizer

    def members(self, optimizer: Optimizer, model: Model) -> list[list[str]]:
        names = {id(weight): name for name, weight in weights_of(model).items()}
        groups = parts(optimizer) if isinstance(optimizer, GroupedOptimizer) else []
        return [sorted(names[id(each)] for each in internals.built_with(part) if id(each) in names) for part in groups]

    def averaging(self, averages: Sequence[Tensor], weights: Sequence[Tensor], decay: float) -> Callable[[], object]:
        def move() -> None:
            for average, weight in zip(averages, weights, strict=True):
                average.assign_add((tf.cast(internals.stored(weight), average.dtype) - average) * (1 - decay))

        graph: Callable[[], object] = tf.function(move, autograph=False).get_concrete_function()
        return graph

    def get_lr(self, optimizer: Optimizer) -> float:
        return next((rate for part in parts(optimizer) if (rate := _rate(part))), 0.0)

    def set_lr(self, optimizer: Optimizer, rate: float) -> None:
        """The parts keep their ratio to the first whose rate is not 0, as torch's parameter groups do."""
        if self.is_scheduled(optimizer):
            raise ConfigError(
                "This optimizer's learning_rate is a schedule, so nothing else can set it. Give it a number in "
                "optimizer_fn, or let the schedule alone set it."
            )
        _note_ratios(parts(optimizer), list(map(_rate, parts(optimizer))), "_fepipe_ratio")
        for part in parts(optimizer):
            part.learning_rate = rate * getattr(part, "_fepipe_ratio", 1.0)

    def is_scheduled(self, optimizer: Optimizer) -> bool:
        return any(callable(internals.rate_of(part)) for part in parts(optimizer))

    def set_weight_decay(self, optimizer: Optimizer, value: float) -> bool:
        owners = parts(optimizer) if isinstance(optimizer, GroupedOptimizer) else [optimizer]
        owners = [owner for owner in owners if isinstance(owner.weight_decay, keras.Variable)]
        _note_ratios(owners, [float(np.asarray(owner.weight_decay)) for owner in owners], "_fepipe_decay_ratio")
        for owner in owners:
            owner.weight_decay.assign(value * getattr(owner, "_fepipe_decay_ratio", 1.0))
        return bool(owners)

    def settings(self, optimizer: Optimizer) -> dict[Setting, object]:
        return plain_settings(_held_settings(optimizer))

    def put_setting(self, optimizer: Optimizer, setting: Setting, value: object) -> None:
        held: Tensor = _held_settings(optimizer).get(setting)
        if TENSORS.is_tensor(held):
            held.assign(tf.cast(value, held.dtype))

    def spare(self, optimizer: Optimizer) -> Optimizer:
        if optimizer.built:  # An unbuilt one could not be unbuilt again.
            return optimizer
        return self.like(optimizer)

    def held_by(self, optimizer: Optimizer) -> list[Tensor] | None:
        """Keras's are given their weights anew in each step. Only one that stands in for a script's has its own."""
        return getattr(optimizer, "_fepipe_held", None)

    def like(self, optimizer: Optimizer) -> Optimizer:
        """Make one with the same settings, which has taken no step."""
        if parts(optimizer) != [optimizer] or not self.is_scheduled(optimizer):
            return type(optimizer).from_config(optimizer.get_config())
        schedule = internals.rate_of(optimizer)
        with internals.without_rate(optimizer):  # A user's own schedule need not have a config.
            config = optimizer.get_config()
        return type(optimizer).from_config(config | {"learning_rate": schedule})

    def loss_scaling(self, model: Model, optimizer: Optimizer) -> tuple[float, float] | None:
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return optimizer.initial_scale, optimizer.dynamic_growth_steps
        if model.dtype_policy.name == "mixed_float16":  # `compile` would wrap it.
            return self.loss_scaling(model, keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))
        return (optimizer.loss_scale_factor, math.inf) if (optimizer.loss_scale_factor or 1) > 1 else None

    def prepare_update(self, optimizer: Optimizer, model: Model) -> None:
        if not optimizer.built:
            with tf.init_scope(), DEVICES.on_device(built(model).device):
                optimizer.build(_may_train(model))
        if hasattr(optimizer, "dynamic_scale") and (scaler := built(model).loss_scaler) is not None:
            attach(optimizer, dynamic_scale=scaler.scale)  # It then tells the scale that the UpdateOp uses.

    def update(
        self, optimizer: Optimizer, weights: Sequence[Tensor], gradients: Sequence[Tensor | None], scaled: bool = False
    ) -> None:
        pairs = [pair for pair in zip(gradients, weights, strict=True) if pair[0] is not None]
        known = {id(weight): part for part in parts(optimizer) for weight in internals.built_with(part)}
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

    def end_training(self, optimizer: Optimizer) -> None:
        """Before its first step an optimizer's averages are all 0."""
        for part in parts(optimizer):
            if part.built and int(np.asarray(part.iterations)):
                with _frozen_weights_kept(part):
                    part.finalize_variable_values(internals.built_with(part))


OPTIMIZERS = TensorflowOptimizers()
