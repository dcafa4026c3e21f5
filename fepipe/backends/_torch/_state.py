"""The state of modules and optimizers as plain values, and back. In it, an array stands for a dense tensor."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn

from fepipe._core.stateful import Restore
from fepipe._core.store import Bits, Shard, Values
from fepipe._core.values import map_leaves
from fepipe.backends._protocol import Model, Optimizer, Snapshots, Tensor
from fepipe.backends._shared import require_same_entries
from fepipe.backends._stored import DeviceMap, copied, packed, uncompiled, unpacked, values_of
from fepipe.backends._torch import _cuda_kernels as cuda_kernels
from fepipe.backends._torch import _modes as modes
from fepipe.backends._torch import _shards as shards
from fepipe.backends._torch._optimizers import KERNEL_CHOICES, group_members, held_by
from fepipe.backends._torch._tensors import TENSORS
from fepipe.errors import CheckpointError


def _whole(value: Any) -> Any:
    """Keep a tensor's dtype and device too, in arrays that share no memory with it."""
    return map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, Values | Shard) else leaf, map_leaves(packed, value))


def _is_dense(value: Any) -> bool:
    return torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value) and value.layout is torch.strided


def _plain(value: Any) -> Any:
    if torch.nn.parameter.is_lazy(value):
        return None
    return _whole(value)["values"] if _is_dense(value) else _whole(value)


def _tensors(state: Any) -> Any:
    def convert(leaf: object) -> object:
        if isinstance(leaf, Shard):
            return shards.from_local(convert(leaf.rows), leaf.shape)
        if isinstance(leaf, Bits):
            return TENSORS.from_bits(leaf.integers, leaf.dtype)
        return torch.from_numpy(leaf) if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(convert, unpacked(state, DeviceMap()))


def named_like(live: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give stored entries the model's own names, whichever of the two went through `torch.compile`."""
    own = {uncompiled(name): name for name in live}
    return {own.get(uncompiled(name), name): value for name, value in state.items()}


def require_fitting(live: Mapping[str, Tensor], stored: Mapping[str, Tensor], sized: set[str]) -> None:
    """Require the same names, and for the `sized` ones the same shapes."""
    shapes = {name: value.shape if name in sized else None for name, value in live.items()}
    require_same_entries(shapes, {name: getattr(value, "shape", ()) for name, value in stored.items()})


def _regroup(optimizer: Optimizer, model: Model, members: list[list[str | None]]) -> None:
    """Give the optimizer the groups that it had, since a Trace may have added some."""
    named = {uncompiled(name): weight for name, weight in model.named_parameters()}
    known = set(map(id, named.values()))
    others = [weight for weight in held_by(optimizer) if id(weight) not in known]
    if (count := sum(name not in named for group in members for name in group)) != len(others):
        raise CheckpointError(
            f"Its optimizer had {count} weights that are not the model's, and has {len(others)}. "
            "Give them to it before fit, or make them a part of the model."
        )
    rest = iter(others)
    first = optimizer.param_groups[0]
    optimizer.param_groups[:] = [
        first | {"params": [named[name] if name in named else next(rest) for name in group]} for group in members
    ]


def _generators() -> list[tuple[Callable[[], Tensor], Callable[[Tensor], None]]]:
    """The reader and the writer of each default generator's state, the CPU's first."""
    found = [(torch.get_rng_state, torch.set_rng_state)]
    if torch.cuda.is_initialized():
        found += [(generator.get_state, generator.set_state) for generator in torch.cuda.default_generators]
    if torch.backends.mps.is_available():
        found.append((torch.mps.get_rng_state, torch.mps.set_rng_state))
    return found


class TorchSnapshots(Snapshots):
    def __init__(self) -> None:
        # Those of running models that have not been put back yet. Weights that are made meanwhile join them.
        self.open_snapshots: list[ExitStack] = []

    def snapshot(self, model: Model, weights: bool = False, optimizer: Optimizer = None) -> Restore:
        # A layer may replace a buffer as well as write into it, so its place is kept too.
        places = [(layer, *entry) for layer in model.modules() for entry in layer.named_buffers(recurse=False)]
        live = [*(buffer for _, _, buffer in places), *(model.parameters() if weights else ())]
        copies = [(tensor, tensor.detach().clone()) for tensor in live if not nn.parameter.is_lazy(tensor)]
        slots = optimizer and {weight: copy.deepcopy(state) for weight, state in optimizer.state.items()}

        def restore() -> None:
            for tensor, saved in copies:
                if tensor.shape == saved.shape:
                    tensor.data.copy_(saved)
                else:
                    tensor.data = saved
            for layer, name, buffer in places:
                setattr(layer, name, buffer)
            if optimizer is not None:
                optimizer.state.clear()
                optimizer.state.update(slots)

        return restore

    def snapshot_attempt(self, model: Model) -> Restore:
        restore_buffers = self.snapshot(model)
        random_state = self.random_state()

        def restore() -> None:
            restore_buffers()
            self.set_random_state(random_state)

        return restore

    def snapshot_running(self, models: Sequence[Model], weights: bool) -> Restore:
        stack = ExitStack()
        stack.callback(self.set_random_state, self.random_state())
        for model in models:
            stack.callback(self.snapshot(model, weights))
            stack.callback(modes.saved_modes(model))
            for weight in model.parameters():
                stack.callback(setattr, weight, "grad", weight.grad)
        self.open_snapshots.append(stack)
        stack.callback(self.open_snapshots.pop)
        return stack.close

    def snapshot_optimizer(self, optimizer: Optimizer, model: Model) -> Restore:
        """The optimizer goes on with copies, so that it gets its very own tensors back."""
        stack = ExitStack()
        for notes in (optimizer.__dict__, *optimizer.param_groups):
            stack.callback(notes.update, dict(notes))
            stack.callback(notes.clear)
        state = copy.copy(optimizer.state)
        state.update({weight: copy.deepcopy(slots) for weight, slots in state.items()})
        optimizer.state = state
        for weight in held_by(optimizer):  # A gradient left over from the user's own loop would be applied too.
            stack.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        return stack.close

    def live_state(self, model: Model) -> dict[str, Any]:
        parts: dict[int, Shard] = {}

        def entry(name: str, value: object) -> object:
            if shards.is_sharded(value):
                return parts.setdefault(id(value), values_of(value))
            if name.endswith("_extra_state"):
                return _whole(value)
            return value if _is_dense(value) else _plain(value)

        return {name: entry(name, value) for name, value in model.state_dict(keep_vars=True).items()}

    def model_state(self, model: Model) -> dict[str, Any]:
        return copied(self.live_state(model))

    def load_model_state(self, model: Model, state: Mapping[str, Any]) -> None:
        live = model.state_dict(keep_vars=True)  # It carries the layers' version numbers along.
        stored = named_like(live, _tensors(state))
        # A layer may resize its buffers as it loads them, as those of quantization do.
        weights = (name for name, value in live.items() if type(value) is nn.Parameter or shards.is_sharded(value))
        sized = {name for name in weights if stored.get(name) is not None}
        require_fitting(live, stored, sized)
        live.update(
            {name: value for name, value in stored.items() if value is not None or not torch.is_tensor(live[name])}
        )
        try:
            model.load_state_dict(live)
        except RuntimeError as error:
            raise CheckpointError(f"The model has changed. {error}") from error

    def optimizer_state(self, optimizer: Optimizer, model: Model) -> dict[str, Any]:
        state = optimizer.state_dict()
        own_dtypes = [
            (number, name, str(slot.dtype).removeprefix("torch."))
            for number, weight in enumerate(held_by(optimizer))
            for name, slot in state["state"].get(number, {}).items()
            if torch.is_tensor(slot) and slot.dtype != weight.dtype
        ]
        return {**map_leaves(_plain, state), "members": group_members(optimizer, model), "own_dtypes": own_dtypes}

    def load_optimizer_state(self, optimizer: Optimizer, model: Model, state: dict[str, Any]) -> None:
        state = _tensors(state)
        members = state.pop("members", None)
        own_dtypes = state.pop("own_dtypes", ())
        if members is not None and members != group_members(optimizer, model):
            _regroup(optimizer, model, members)
        for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=False):
            saved.update({name: group[name] for name in KERNEL_CHOICES if name in group})
        weights = held_by(optimizer)
        for number, slots in state["state"].items():
            if number in range(len(weights)) and shards.is_sharded(weights[number]):
                slots.update({name: shards.sharded_like(slot, weights[number]) for name, slot in slots.items()})
        optimizer.load_state_dict(state)
        # torch has cast every slot to its weight's dtype, which rounds NAdam's and ASGD's running factors.
        for number, name, dtype in own_dtypes:
            slots = optimizer.state[weights[number]]
            if torch.is_tensor(slots.get(name)):
                slots[name] = state["state"][number][name].to(slots[name].device, getattr(torch, dtype))
        # Fused kernels take it for granted that a slot is laid out like its weight.
        for weight in weights:
            slots = optimizer.state.get(weight, {})
            for name, slot in slots.items():
                is_dense = torch.is_tensor(slot) and slot.layout is weight.layout is torch.strided
                if is_dense and slot.shape == weight.shape and slot.stride() != weight.stride():
                    slots[name] = torch.empty_like(weight, dtype=slot.dtype, device=slot.device).copy_(slot)

    def random_state(self) -> list[np.ndarray]:
        return [read().numpy() for read, _ in _generators()]

    def set_random_state(self, state: Sequence[np.ndarray]) -> None:
        """A state may come from a machine with other devices. Generators that it has nothing for go on as they are."""
        for number, ((read, write), saved) in enumerate(zip(_generators(), state, strict=False)):
            if number == 0 or len(saved) == len(read()):
                write(torch.from_numpy(np.array(saved)))

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)
        cuda_kernels.choose_deterministic()


STATE = TorchSnapshots()
