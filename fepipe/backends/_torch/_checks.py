"""What `check` and the gradient check ask of PyTorch."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fepipe._core import checks
from fepipe._core.stateful import Attributes
from fepipe._core.users_code import users_classes
from fepipe._core.values import leaves
from fepipe.backends._built import built, is_built
from fepipe.backends._protocol import Checks, LossTerms, LossWrapper, Model, Optimizer, Tensor
from fepipe.backends._torch import _internals as internals
from fepipe.backends._torch._optimizers import needs_closure
from fepipe.backends._torch._transfers import CPU, WITHOUT_FLOAT64
from fepipe.errors import ConfigError

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_LOSSES = {
    getattr(functional, name): name
    for name in (
        *("cross_entropy", "nll_loss", "kl_div", "binary_cross_entropy", "binary_cross_entropy_with_logits"),
        *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    )
}


class _Marker:
    pass


class _WrappedLosses(TorchFunctionMode):
    def __init__(self, wrapper: LossWrapper) -> None:
        super().__init__()
        self._wrapper = wrapper

    def __torch_function__(
        self,
        function: Callable[..., Tensor],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        settings = kwargs or {}
        if function not in _LOSSES or len(args) != 2:
            return function(*args, **settings)
        return self._wrapper(_LOSSES[function], partial(function, **settings), *args)


class TorchChecks(Checks):
    is_differentiating = staticmethod(internals.is_differentiating)
    wrapping_losses = _WrappedLosses

    def is_lazy(self, model: Model) -> bool:
        return any(map(torch.nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))

    def as_optimizer(self, optimizer: object) -> Optimizer:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ConfigError(f"optimizer must be the torch optimizer that the loop steps, but is {optimizer!r:.60}.")
        if needs_closure(optimizer):
            raise ConfigError(f"{type(optimizer).__name__} steps with a closure. Give check one such as Adam instead.")
        return optimizer

    def loss_terms(self, model: Model, loss: object, truth: object) -> LossTerms:
        """A torch loss takes the whole prediction and the whole truth."""
        return {"": (None, checks.function("loss", loss))}

    @contextmanager
    def in_float64(self, models: Sequence[Model]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
            for model in models:
                for tensor in (*model.parameters(), *model.buffers()):
                    if torch.nn.parameter.is_lazy(tensor):
                        raise ConfigError(f"{type(model).__name__} has not made its weights yet. Call it once first.")
                    device = CPU if tensor.device.type in WITHOUT_FLOAT64 else tensor.device
                    if tensor.is_floating_point() or device != tensor.device:
                        stack.callback(setattr, tensor, "data", tensor.data)
                        tensor.data = tensor.data.to(device, copy=True)
                        tensor.data = tensor.data.double() if tensor.is_floating_point() else tensor.data
                if is_built(model) and getattr(built(model).device, "type", None) in WITHOUT_FLOAT64:
                    stack.callback(Attributes(built(model), "device").snapshot())
                    built(model).device = CPU
            yield

    def custom_gradient_call(self) -> tuple[str, Callable[..., Tensor], list[Tensor]] | None:
        owner, arguments = internals.running_function() or (None, [])
        return (owner.__name__, owner.apply, arguments) if owner and users_classes(owner) else None

    def devices(self, model: Model) -> dict[str, str]:
        return {name: str(tensor.device) for name, tensor in (*model.named_parameters(), *model.named_buffers())}

    def unregistered(self, model: Model) -> list[str]:
        known = set(map(id, model.parameters()))
        names = []
        for path, layer in model.named_modules():
            for name, value in vars(layer).items():
                if isinstance(value, list | tuple | dict) and name not in _OF_EVERY_MODULE:
                    parts = [leaf for leaf in leaves(value) if isinstance(leaf, torch.nn.Module | torch.nn.Parameter)]
                    weights = leaves([part if torch.is_tensor(part) else list(part.parameters()) for part in parts])
                    if any(weight.requires_grad and id(weight) not in known for weight in weights):
                        names.append(f"{path}.{name}".removeprefix("."))
        return names

    def graph_behind(self, tensor: Tensor) -> Callable[[], object] | None:
        if getattr(tensor, "grad_fn", None) is None:
            return None
        return weakref.ref(tensor.grad_fn.metadata.setdefault("fepipe marker", _Marker()))

    def has_gradient(self, weight: Tensor) -> bool:
        gradient = weight.grad
        return gradient is not None and bool((gradient.coalesce().values() if gradient.is_sparse else gradient).any())


PART: Checks = TorchChecks()
