"""Give some of a model's weights their own learning rate or weight decay."""

import sys
from collections import defaultdict
from collections.abc import Sequence

from fepipe._core import checks
from fepipe._core.keys import to_list
from fepipe._instrument._weights import chosen_parts
from fepipe.backends._protocol import Backend, Model, Tensor, WeightGroup
from fepipe.backends._shared import LAZY_SEED
from fepipe.errors import ConfigError


class ParameterGroup:
    """Give some weights their own learning rate or weight decay, through `build(parameter_groups=)`.

    `ParameterGroup("encoder", lr_scale=0.1)` trains the encoder more slowly. `get_lr`, `set_lr`, schedulers and the log
    speak of the optimizer's own learning rate. A weight may take its learning rate from one group and its decay from
    another, but two values for one setting raise an error. So does an entry of `layers` that matches no weight.

    On Keras each group gets its own optimizer from `optimizer_fn`, within a `MultiOptimizer`. In place of
    `global_clipnorm`, a `LearningRateSchedule` or a `LossScaleOptimizer`, use `UpdateOp(clip_norm=)`, an `LRScheduler`
    or `mixed_precision`.

    Args:
        layers: a dotted name, a pattern such as `"encoder.*"` or `"*.bias"`, a layer class, or a list of these. A layer
            stands for all its weights. One weight is named as in `"head.weight"`, or on Keras `"head.kernel"`.
        lr_scale: their learning rate is this many times the optimizer's, whatever a scheduler makes of that.
        weight_decay: in place of the optimizer's.
        exclude: what to leave out of `layers`, given in the same way.
    """

    def __init__(
        self,
        layers: object,
        *,
        lr_scale: float | None = None,
        weight_decay: float | None = None,
        exclude: object = None,
    ) -> None:
        if lr_scale is None and weight_decay is None:
            raise ConfigError(f"ParameterGroup({layers!r}) would change nothing. Give it lr_scale or weight_decay.")
        self.layers = layers
        self.lr_scale = _optional("lr_scale", lr_scale)
        self.weight_decay = _optional("weight_decay", weight_decay)
        self.exclude = exclude


def _optional(name: str, value: float | None) -> float | None:
    return None if value is None else checks.number(name, value, 0, sys.float_info.max)


def _values(backend: Backend, model: Model, groups: Sequence[ParameterGroup], setting: str) -> dict[int, float]:
    """Return one setting's value by each weight's id."""
    owners: dict[int, ParameterGroup] = {}
    for group in (group for group in groups if getattr(group, setting) is not None):
        for name, weight in chosen_parts(backend, model, group.layers, group.exclude).weights.items():
            first = owners.setdefault(id(weight), group)
            if getattr(first, setting) != getattr(group, setting):
                raise ConfigError(
                    f"The parameter groups {first.layers!r} and {group.layers!r} each give {name!r} another {setting}. "
                    "Take it out of one of them with exclude=."
                )
    return {weight: getattr(group, setting) for weight, group in owners.items()}


def weight_groups(backend: Backend, model: Model, given: object) -> list[WeightGroup]:
    """Sort the weights by their settings. The first group has the optimizer's own, and may be empty."""
    groups = to_list(given)
    if not all(isinstance(group, ParameterGroup) for group in groups):
        raise ConfigError(f"parameter_groups takes a list of fepipe.ParameterGroup, but was given {given!r}.")
    if hasattr(model, LAZY_SEED):
        raise ConfigError("parameter_groups needs the model's weights, which are not made yet. Call it in model_fn.")
    scales, decays = (_values(backend, model, groups, setting) for setting in ("lr_scale", "weight_decay"))
    alike: dict[tuple[float, float | None], list[Tensor]] = defaultdict(list, {(1.0, None): []})
    for weight in backend.models.weights(model).values():
        alike[scales.get(id(weight), 1.0), decays.get(id(weight))].append(weight)
    return [WeightGroup(weights, *settings) for settings, weights in alike.items()]
