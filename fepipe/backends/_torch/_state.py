"""The state of modules and optimizers as plain values, and back. In it, an array stands for a dense tensor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fepipe._core.values import map_leaves
from fepipe.backends._protocol import Model
from fepipe.backends._shared import require_same_entries
from fepipe.backends._stored import Devices, packed, uncompiled, unpacked
from fepipe.errors import CheckpointError

# They say how a step is computed, which depends on the machine and not on the run.
KERNEL_CHOICES = ("fused", "foreach", "capturable")


def _whole(value: Any) -> Any:
    """Keep a tensor's dtype and device too, in arrays that share no memory with it."""
    return map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, map_leaves(packed, value))


def _plain(value: Any) -> Any:
    if torch.nn.parameter.is_lazy(value):
        return None
    return _whole(value)["values"] if torch.is_tensor(value) and value.layout is torch.strided else _whole(value)


def _tensors(state: Any) -> Any:
    def convert(leaf: Any) -> Any:
        return torch.from_numpy(leaf) if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(convert, unpacked(state, Devices()))


def named_like(live: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """Give stored entries the model's own names, whichever of the two went through `torch.compile`."""
    own = {uncompiled(name): name for name in live}
    return {own.get(uncompiled(name), name): value for name, value in state.items()}


def model_state(model: Model) -> dict[str, Any]:
    return {
        name: _whole(value) if name.endswith("_extra_state") else _plain(value)
        for name, value in model.state_dict().items()
    }


def load_model_state(model: Model, state: Mapping[str, Any]) -> None:
    live = model.state_dict(keep_vars=True)  # It carries the layers' version numbers along.
    stored = named_like(live, _tensors(state))
    # A layer may resize its buffers as it loads them, as the observers of quantization do.
    sized = {name for name, value in live.items() if type(value) is torch.nn.Parameter and stored.get(name) is not None}
    require_same_entries(
        {name: value.shape if name in sized else None for name, value in live.items()},
        {name: np.broadcast_to(0, getattr(value, "shape", ())) for name, value in stored.items()},
    )
    live.update({name: value for name, value in stored.items() if value is not None or not torch.is_tensor(live[name])})
    try:
        model.load_state_dict(live)
    except RuntimeError as error:
        raise CheckpointError(f"The model has changed. {error}") from error


def held_by(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def group_members(optimizer: Any, model: Model) -> list[list[str | None]]:
    """Name the weights of each parameter group. One that is not the model's has None."""
    names = {id(weight): uncompiled(name) for name, weight in model.named_parameters()}
    return [[names.get(id(weight)) for weight in group["params"]] for group in optimizer.param_groups]


def optimizer_state(optimizer: Any, model: Model) -> Any:
    state = optimizer.state_dict()
    own_dtypes = [
        (number, name, str(slot.dtype).removeprefix("torch."))
        for number, weight in enumerate(held_by(optimizer))
        for name, slot in state["state"].get(number, {}).items()
        if torch.is_tensor(slot) and slot.dtype != weight.dtype
    ]
    return map_leaves(_plain, state) | {"members": group_members(optimizer, model), "own_dtypes": own_dtypes}


def _regroup(optimizer: Any, model: Model, members: list[list[str | None]]) -> None:
    """Give the optimizer the groups that it had, since a Trace may have added some."""
    named = {uncompiled(name): weight for name, weight in model.named_parameters()}
    known = set(map(id, named.values()))
    others = [weight for weight in held_by(optimizer) if id(weight) not in known]
    if (count := sum(name not in named for group in members for name in group)) != len(others):
        raise CheckpointError(
            f"Its optimizer had {count} weights that are not the model's, and has {len(others)}. "
            "Give them to it before fit, or make them a part of the model."
        )
    rest, first = iter(others), optimizer.param_groups[0]
    optimizer.param_groups[:] = [
        first | {"params": [named[name] if name in named else next(rest) for name in group]} for group in members
    ]


def load_optimizer_state(optimizer: Any, model: Model, state: Any) -> None:
    state = _tensors(state)
    members, own_dtypes = state.pop("members", None), state.pop("own_dtypes", ())
    if members is not None and members != group_members(optimizer, model):
        _regroup(optimizer, model, members)
    for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=False):
        saved.update({name: group[name] for name in KERNEL_CHOICES if name in group})
    optimizer.load_state_dict(state)
    weights = held_by(optimizer)
    # torch has cast every slot to its weight's dtype, which rounds NAdam's and ASGD's running factors.
    for number, name, dtype in own_dtypes:
        slots = optimizer.state[weights[number]]
        if torch.is_tensor(slots.get(name)):
            slots[name] = state["state"][number][name].to(slots[name].device, getattr(torch, dtype))
    # Fused kernels take it for granted that a slot is laid out like its weight.
    for weight in weights:
        for name, slot in (slots := optimizer.state.get(weight, {})).items():
            is_dense = torch.is_tensor(slot) and slot.layout is weight.layout is torch.strided
            if is_dense and slot.shape == weight.shape and slot.stride() != weight.stride():
                slots[name] = torch.empty_like(weight, dtype=slot.dtype, device=slot.device).copy_(slot)
