"""PyTorch's optimizers."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from fepipe._core.blame import counted
from fepipe._core.no_context import NO_CONTEXT
from fepipe.backends._optimizer_names import torch_settings
from fepipe.backends._protocol import Model, Optimizer, Optimizers, Setting, Tensor, WeightGroup
from fepipe.backends._registry import get_backend
from fepipe.backends._shared import plain_settings, replacing_methods
from fepipe.backends._stored import uncompiled
from fepipe.backends._torch import _shards as shards
from fepipe.backends._torch._schedulers import TorchSchedule
from fepipe.backends._torch._shortcuts import step_plain_sgd
from fepipe.backends._torch._tensors import TENSORS
from fepipe.errors import ConfigError

_OPTIMIZERS = {
    "adadelta": torch.optim.Adadelta,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamax": torch.optim.Adamax,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
    "sgd": torch.optim.SGD,
}
_NEEDS_WHOLE = "This optimizer cannot work on the shards of --fsdp. Choose one such as AdamW, or use --nproc alone."
# They say how a step is computed, which depends on the machine and not on the run.
KERNEL_CHOICES = ("fused", "foreach", "capturable")


def held_by(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def group_members(optimizer: Optimizer, model: Model) -> list[list[str | None]]:
    """Name the weights of each parameter group. One that is not the model's has None."""
    names = {id(weight): uncompiled(name) for name, weight in model.named_parameters()}
    return [[names.get(id(weight)) for weight in group["params"]] for group in optimizer.param_groups]


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _leading_value(groups: Sequence[dict[str, float]], name: str) -> float:
    """Return the value of the first group in which it is not 0."""
    return next((float(group[name]) for group in groups if group[name]), 0.0)


def _set_in_proportion(groups: Sequence[dict[str, float]], name: str, value: float) -> None:
    """Change the leading value, and keep each group's ratio to it."""
    lead = _leading_value(groups, name)
    ratio = f"{name}_ratio"
    for group in groups:
        # Noted in the group, a ratio outlasts a value of 0, gathers no rounding, and goes into checkpoints.
        if lead and group[name] != lead * group.get(ratio, 1.0):
            group[ratio] = float(group[name]) / lead
        group[name] = value * group.get(ratio, 1.0)


def _held_settings(optimizer: Optimizer) -> dict[Setting, object]:
    return {
        (number, name): value
        for number, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if name not in ("params", "param_names", *KERNEL_CHOICES) and not name.endswith("_ratio")
    }


def _part_of(whole: dict[str, Any], group: WeightGroup) -> dict[str, Any]:
    """Return a parameter group with those of the weights that are in `group`, and with its settings."""
    own = set(map(id, group.weights))
    is_own = [id(weight) in own for weight in whole["params"]]
    part = whole | {name: list(compress(whole[name], is_own)) for name in ("params", "param_names") if name in whole}
    if group.lr_scale != 1:
        part |= {"lr": _setting(whole, "lr") * group.lr_scale, "lr_ratio": group.lr_scale}
    if group.weight_decay is not None:
        _setting(whole, "weight_decay")
        part["weight_decay"] = group.weight_decay
    return part


def _setting(group: dict[str, Any], name: str) -> Tensor:
    if group.get(name) is None:
        raise ConfigError(f"This optimizer has no {name} for parameter_groups to change. Choose one that has.")
    return group[name]


class TorchOptimizers(Optimizers):
    held_by = staticmethod(held_by)
    schedule = TorchSchedule

    def optimizer(self, model: Model, optimizer_fn: str | Callable[..., object]) -> Optimizer:
        weights = list(model.parameters())
        if not weights:
            raise ConfigError(
                f"{type(model).__name__} has no parameters to optimise. Pass optimizer_fn=None, or, if it keeps its "
                "layers in a plain list, use nn.ModuleList."
            )
        if isinstance(optimizer_fn, str):
            settings = torch_settings(optimizer_fn)
            fusable = all(not nn.parameter.is_lazy(w) and w.is_floating_point() and w.is_contiguous() for w in weights)
            sparse = any(getattr(layer, "sparse", False) is True for layer in model.modules())
            if optimizer_fn in ("adam", "adamw") and fusable and not sparse:
                settings["fused"] = True
            return _OPTIMIZERS[optimizer_fn](weights, **settings)
        optimizer = optimizer_fn(weights)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ConfigError(f"optimizer_fn must return a torch optimizer, but returned {type(optimizer).__name__}.")
        return optimizer

    def grouped(
        self, model: Model, optimizer_fn: str | Callable[..., object], groups: Sequence[WeightGroup]
    ) -> Optimizer:
        """It is split after it is made, so that `optimizer_fn` gets the weights as it always does."""
        optimizer = self.optimizer(model, optimizer_fn)
        if len(optimizer.param_groups) > 1:
            raise ConfigError("optimizer_fn makes parameter groups of its own. Use either those or parameter_groups.")
        (whole,) = optimizer.param_groups
        # What is no weight of the model's keeps the optimizer's own settings.
        known = set(map(id, model.parameters()))
        strays = [weight for weight in whole["params"] if id(weight) not in known]
        first = replace(groups[0], weights=[*groups[0].weights, *strays])
        optimizer.param_groups[:] = [_part_of(whole, group) for group in (first, *groups[1:])]
        return optimizer

    def averaging(self, averages: Sequence[Tensor], weights: Sequence[Tensor], decay: float) -> Callable[[], object]:
        move = get_ema_multi_avg_fn(decay)
        pairs = list(zip(averages, weights, strict=True))
        return lambda: move(list(averages), [weight.detach().to(average) for average, weight in pairs], None)

    def get_lr(self, optimizer: Optimizer) -> float:
        return _leading_value(optimizer.param_groups, "lr")

    def set_lr(self, optimizer: Optimizer, rate: float) -> None:
        _set_in_proportion(optimizer.param_groups, "lr", rate)

    def is_scheduled(self, optimizer: Optimizer) -> bool:
        return any("initial_lr" in group for group in optimizer.param_groups)

    def set_weight_decay(self, optimizer: Optimizer, value: float) -> bool:
        groups = [group for group in optimizer.param_groups if "weight_decay" in group]
        _set_in_proportion(groups, "weight_decay", value)
        return bool(groups)

    def settings(self, optimizer: Optimizer) -> dict[Setting, object]:
        return plain_settings(_held_settings(optimizer))

    def put_setting(self, optimizer: Optimizer, setting: Setting, value: object) -> None:
        held = _held_settings(optimizer)
        if torch.is_tensor(held.get(setting)):
            get_backend("torch").graphs.assign(held[setting], value)
        elif setting in held:
            group, name = setting
            optimizer.param_groups[group][name] = value

    def members(self, optimizer: Optimizer, model: Model) -> list[list[str]]:
        groups = group_members(optimizer, model)
        return [sorted(name or "a weight outside the model" for name in group) for group in groups]

    def groups_added_once(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        def add(original: Callable[..., None], param_group: dict[str, Any]) -> None:
            given = param_group["params"]
            given = [given] if torch.is_tensor(given) else list(given)
            held = set(map(id, held_by(optimizer)))
            if not all(id(each[1] if isinstance(each, tuple) else each) in held for each in given):
                original(param_group | {"params": given})

        return replacing_methods("add_param_group", [(optimizer, add)])

    def require_usable(self, optimizer: Optimizer, model: Model, updated: Sequence[Model]) -> None:
        title = f"The {type(optimizer).__name__} of {model.model_name!r}"
        if needs_closure(optimizer):
            raise ConfigError(
                f"{title} runs the model again within its step, which an UpdateOp does not offer. Choose another, "
                "such as Adam, or call model.optimizer.step(closure) in a TensorOp of your own."
            )
        known = {id(weight) for each in updated for weight in each.parameters()}
        if strays := [weight for weight in held_by(optimizer) if weight.requires_grad and id(weight) not in known]:
            raise ConfigError(
                f"{title} holds {counted(len(strays), 'weight')} of no model that an UpdateOp trains, the first of "
                f"shape {tuple(strays[0].shape)}. They would never learn, nor be saved. Make them attributes of the "
                "model."
            )

    def update(
        self, optimizer: Optimizer, weights: Sequence[Tensor], gradients: Sequence[Tensor | None], scaled: bool = False
    ) -> None:
        TENSORS.settle_checks()
        if step_plain_sgd(optimizer, weights, gradients):
            return
        for weight, gradient in zip(weights, gradients, strict=True):
            if gradient is not None and not gradient.is_sparse and gradient.stride() != weight.stride():
                gradient = torch.empty_like(weight).copy_(gradient.detach())
            weight.grad = gradient
        try:
            with shards.explaining(_NEEDS_WHOLE) if shards.are_in_use() else NO_CONTEXT:
                optimizer.step()
        finally:
            for weight in weights:
                weight.grad = None
