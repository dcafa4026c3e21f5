"""PyTorch's `Loops`."""

import copy
import operator
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from fepipe._core.users_code import users_classes
from fepipe._core.values import leaves
from fepipe.backends._loops import Following, LoopListener, Loops
from fepipe.backends._programs import IncompleteError, Value
from fepipe.backends._protocol import Layer, Model, Optimizer, Tensor
from fepipe.backends._torch._following import TorchFollowing
from fepipe.backends._torch._internals import nodes_behind, of_torch, writes_to
from fepipe.backends._torch._modes import saved_modes

_DispatchMode: Any = of_torch("torch.utils._python_dispatch", "TorchDispatchMode")
_FOLLOWS_MODE = re.compile(r"Dropout|BatchNorm|DropPath|StochasticDepth")
# Their hooks are a part of what a layer computes. Anyone else's may log, or write to the script's own variables.
_COMPUTING_IN_HOOKS = ("torch", "transformers", "peft")
_SHARDING = ("torch.distributed", "deepspeed")


class _Alone(_DispatchMode):
    def __torch_dispatch__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if "c10d" in function.namespace:
            raise IncompleteError("the step needs the other ranks")
        return function(*args, **(kwargs or {}))


def _is_kept(hook: object) -> bool:
    owner = getattr(getattr(hook, "hook", hook), "__module__", None)
    return str(owner).partition(".")[0] in _COMPUTING_IN_HOOKS and not hasattr(hook, "__self__")


def _prepare_copy(layer: nn.Module, memo: dict[int, object]) -> None:
    kinds = (base for each in (layer, *layer.parameters(False)) for base in type(each).__mro__)
    if any(str(kind.__module__).startswith(_SHARDING) for kind in kinds):
        raise IncompleteError("the model is sharded over several ranks")
    for name, held in vars(layer).items():
        if name.endswith("hooks") and isinstance(held, dict) and ("forward" in name or "backward" in name):
            memo[id(held)] = OrderedDict((key, hook) for key, hook in held.items() if _is_kept(hook))
        elif not name.startswith("_") or not isinstance(held, dict) or name == "_buffers":
            with_graph = (leaf for leaf in leaves(held) if isinstance(leaf, torch.Tensor) and not leaf.is_leaf)
            memo.update((id(tensor), tensor.detach().clone()) for tensor in with_graph)


class TorchLoops(Loops):
    changes = staticmethod(writes_to)  # type: ignore[assignment]
    gradient_of = operator.attrgetter("grad")  # type: ignore[assignment]
    without_other_ranks = _Alone

    @contextmanager
    def following(self, listener: LoopListener) -> Iterator[Following]:
        following = TorchFollowing(listener)
        with following.installed():
            yield following

    @contextmanager
    def aside(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
            for device in filter(torch.is_autocast_enabled, ("cuda", "cpu", "mps")):
                stack.enter_context(torch.autocast(device, enabled=False))
            yield

    def copies(self, originals: Sequence[object]) -> list[Any]:
        memo: dict[int, object] = {}
        for original in originals:
            for layer in original.modules() if isinstance(original, nn.Module) else ():
                _prepare_copy(layer, memo)
        return copy.deepcopy(list(originals), memo)

    def free_memory(self, model: Model) -> int | None:
        device = next(model.parameters()).device
        return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None

    def as_one_model(self, parts: Mapping[str, Layer | Tensor]) -> Model:
        model = nn.Module()
        for name, part in parts.items():
            plain = name.replace(".", "_")
            setattr(model, f"{plain}_" if hasattr(model, plain) else plain, part)
        return model

    @contextmanager
    def evaluating(self, layer: Layer) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(saved_modes(layer))
            layer.eval()
            yield

    def train_only(self, model: Model, weights: Iterable[Tensor]) -> None:
        trained = set(map(id, weights))
        for weight in model.parameters():
            weight.requires_grad_(weight.requires_grad and id(weight) in trained)

    def unschedule(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            group.pop("initial_lr", None)

    def mend_statistics(self, model: Model) -> None:
        for layer in model.modules():
            if layer.training and getattr(layer, "running_mean", None) is not None:
                layer.running_mean.nan_to_num_(0, 0, 0)
                layer.running_var.nan_to_num_(1, 1, 1)

    def as_input(self, tensor: Tensor, value: Value) -> Tensor:
        tensor = tensor.to(value.tensor.device, value.tensor.dtype)
        return tensor.requires_grad_() if value.needs_gradient and tensor.is_leaf else tensor

    def weights_behind(self, loss: Tensor) -> list[Tensor]:
        ends = (getattr(node, "variable", None) for node in nodes_behind(loss, set()))
        return [weight for weight in ends if isinstance(weight, nn.Parameter)]

    def depends_on_mode(self, layer: Layer) -> bool:
        if users_classes(type(layer)):
            return "training" in getattr(getattr(type(layer).forward, "__code__", None), "co_names", ())
        own_rate = getattr(layer, "dropout", None)  # Recurrent and attention layers have one.
        is_known = _FOLLOWS_MODE.search(type(layer).__name__) is not None and getattr(layer, "p", 1) != 0
        return is_known or (isinstance(own_rate, float) and own_rate > 0)


PART: Loops = TorchLoops()
