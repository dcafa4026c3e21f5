"""PyTorch's modules."""

import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fepipe._core.cluster import shards_models
from fepipe._core.machine import give_back_freed_memory
from fepipe._core.no_context import NO_CONTEXT
from fepipe._core.stateful import preserved
from fepipe.backends._collectives import note_torch_model
from fepipe.backends._protocol import Layer, LayerWrapper, Model, Models, Tensor
from fepipe.backends._registry import get_backend
from fepipe.backends._shared import LAZY_SEED, replacing_methods
from fepipe.backends._stateful import RunningModels
from fepipe.backends._stored import uncompiled
from fepipe.backends._torch import _cuda_kernels as cuda_kernels
from fepipe.backends._torch import _fsdp as fsdp
from fepipe.backends._torch import _modes as modes
from fepipe.backends._torch._devices import DEVICES
from fepipe.backends._torch._label_count import TorchLabelCount
from fepipe.backends._torch._recompute import call_recomputing
from fepipe.backends._torch._state import STATE
from fepipe.backends._torch._tensors import TENSORS
from fepipe.backends._torch._transfers import CPU

# `Module.__call__` goes through this private method. Should it go, a wrapper that was removed just stays removed.
_BEFORE_FORWARD = "_call_impl"
_requires_grad = operator.attrgetter("requires_grad")


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _mending(
    layer: Layer, hook: Callable[..., object], call: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    layer.__dict__.setdefault("forward", hook)
    return call(*args, **kwargs)


class TorchModels(Models):
    recomputing = staticmethod(call_recomputing)

    def __init__(self) -> None:
        # Within a compiled step: what is called in place of each model.
        self.callers: dict[Model, nn.Module] = {}
        self._recurrent: weakref.WeakKeyDictionary[Model, bool] = weakref.WeakKeyDictionary()

    def is_model(self, value: object) -> bool:
        return isinstance(value, nn.Module)

    def place(self, model: Model, device: torch.device) -> None:
        note_torch_model(device)
        model.to(device)
        modes.note_arrival(model)
        if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
            setattr(model, LAZY_SEED, int(torch.randint(2**31, (), device=CPU)))

    def building(self, precision_on: object, device: str | None) -> AbstractContextManager[None]:
        return fsdp.building_on_disk() if shards_models() else nullcontext()

    def shard(self, model: Model, device: torch.device) -> None:
        note_torch_model(device)
        modes.note_arrival(model)
        if device.type == "cpu":
            give_back_freed_memory()
        fsdp.shard(model)

    def entry_point(self, model: Model) -> Any:
        return model.forward

    def float_dtype(self, model: Model) -> str:
        floats = (weight for weight in model.parameters() if weight.is_floating_point())
        return TENSORS.dtype(next(floats, torch.empty(0)))

    def has_embedding(self, model: Model) -> bool:
        return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())

    def faster_layout(self, model: Model, precision: str | None) -> Callable[[Tensor], Tensor] | None:
        if not any(isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) for layer in model.modules()):
            return None
        kind = DEVICES.device_of(model).type
        helps = self.float_dtype(model) != "float64" if kind == "cpu" else kind == "cuda" and precision is not None
        return _channels_last if helps else None

    def usual_layout(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous()

    def begin(self, model: Model) -> None:
        self.set_training(model, model.training)
        self._recurrent.pop(model, None)

    def set_training(self, model: Model, training: bool | None) -> None:
        if training is not None or modes.was_switched_to_eval(model):
            modes.set_modes(model, training is not False, modes.frozen_parts(model))

    def forward(
        self,
        model: Model,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        training: bool,
        precision: str | None,
        method: str | None = None,
    ) -> object:
        if LAZY_SEED in model.__dict__:
            self._make_lazy_weights(model, args, kwargs)
        if model.training != training:
            self.set_training(model, training)
        recurrence = self._recurrence(model) if torch.cuda.is_initialized() else NO_CONTEXT
        with recurrence, NO_CONTEXT if precision is None else self._autocast(model, precision):
            if fsdp.is_sharded(model):
                return fsdp.call(model, method, lambda: self._caller(model, method)(*args, **kwargs))
            return self._caller(model, method)(*args, **kwargs)

    def _caller(self, model: Model, method: str | None) -> Any:
        return self.callers.get(model, model) if method is None else getattr(model, method)

    def label_count(self) -> TorchLabelCount:
        return TorchLabelCount()

    def _autocast(self, model: Model, precision: str) -> AbstractContextManager[object]:
        kind = (DEVICES.device_of(model) or CPU).type
        autocast: AbstractContextManager[object] = torch.autocast(kind, getattr(torch, precision))
        return autocast

    def _recurrence(self, model: Model) -> AbstractContextManager[object]:
        if not self._recurrent.get(model, True):
            return NO_CONTEXT
        layers = cuda_kernels.recurrent_layers(model)
        self._recurrent[model] = bool(layers)
        return cuda_kernels.recurrence_as_on_cpu(layers)

    def _make_lazy_weights(self, model: Model, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """Draw them from the model's own seed, so that it makes no difference whether a dry run comes first."""
        # With no models, it is just the random state.
        with preserved(RunningModels(get_backend("torch"), [])), torch.no_grad():
            torch.manual_seed(getattr(model, LAZY_SEED))
            self.set_training(model, False)
            model(*args, **kwargs)
        delattr(model, LAZY_SEED)
        for snapshot in STATE.open_snapshots:
            snapshot.callback(STATE.snapshot(model, True))

    def layers(self, model: Model) -> dict[str, Layer]:
        return dict(model.named_modules())

    def describe_layers(self, model: Model) -> list[str]:
        def described(layer: Layer) -> str:
            kind = fsdp.own_class(layer)
            return f"{kind.__name__}({layer.extra_repr() if kind.__module__.startswith('torch.') else ''})"

        return [f"{path} {described(layer)}".strip() for path, layer in model.named_modules()]

    def weights(self, model: Model) -> dict[str, Tensor]:
        return {name: weight for name, weight in model.named_parameters() if not is_lazy(weight)}

    def weight_paths(self, model: Model) -> dict[str, Tensor]:
        return {uncompiled(name): weight for name, weight in model.named_parameters(remove_duplicate=False)}

    def buffers(self, model: Model) -> dict[str, Tensor]:
        return {name: buffer for name, buffer in model.named_buffers() if not is_lazy(buffer)}

    def trainable(self, model: Model) -> Callable[[], list[Tensor]]:
        weights = list(model.parameters())
        return lambda: list(filter(_requires_grad, weights))

    def set_trainable(self, model: Model, layers: Sequence[Layer], weights: Sequence[Tensor], trainable: bool) -> None:
        frozen = modes.frozen_parts(model)
        for weight in weights:
            weight.requires_grad_(trainable and (weight.is_floating_point() or weight.is_complex()))
        chosen = set(map(id, (*layers, *weights)))
        for name, layer in model.named_modules():
            if getattr(layer, "running_mean", None) is not None:
                own = list(layer.parameters())
                if not chosen.isdisjoint(map(id, own or [layer])):
                    trains = any(weight.requires_grad for weight in own) if own else trainable
                    modes.ModeSwitch(model, name, name not in frozen).follows = trains

    def switches(self, model: Model) -> dict[str, tuple[object, str]]:
        frozen = modes.frozen_parts(model)
        switches: dict[str, tuple[object, str]] = {
            uncompiled(f"{name}.training"): (modes.ModeSwitch(model, name, name not in frozen), "follows")
            for name in list(self.layers(model))[1:]
        }
        return switches | {uncompiled(name): (weight, "requires_grad") for name, weight in model.named_parameters()}

    @contextmanager
    def wrapping(self, wrappers: Sequence[tuple[Layer, LayerWrapper]]) -> Iterator[None]:
        """Hugging Face's layers reset their `forward` at each change of mode, so each call puts the wrapper back."""
        with replacing_methods("forward", wrappers):
            layers = (layer for layer, _ in wrappers if hasattr(layer, _BEFORE_FORWARD))
            menders = [(layer, partial(_mending, layer, layer.forward)) for layer in layers]
            with replacing_methods(_BEFORE_FORWARD, menders):
                yield


MODELS = TorchModels()
