"""PyTorch's `Hooks`."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import nn

from fepipe._core.shared_context import SharedContext
from fepipe.backends._hooks import Hooks, LayerCall, StepListener, WeightListener
from fepipe.backends._protocol import Tensor
from fepipe.backends._torch._internals import after_backward, base_of, writes_to
from fepipe.backends._torch._layer_hooks import around_layer
from fepipe.backends._torch._models import MODELS
from fepipe.backends._torch._primitives import PrimitiveMode, identity, refusing_as_on_cpu
from fepipe.backends._torch._tensors import TENSORS


def _listen(tensor: Tensor, on_gradient: Callable[[Tensor], None]) -> None:
    """Several layers may return one tensor. The backward pass meets them in reverse, so their callbacks do too."""
    node, number = tensor.grad_fn, tensor.output_nr
    listeners = node.metadata.setdefault(("fepipe", number), [])

    def notify(gradients: Sequence[Tensor | None]) -> None:
        if (gradient := gradients[number]) is not None:
            for listener in reversed(listeners):
                listener(gradient.detach().to_dense())

    if not listeners:
        node.register_prehook(notify)
    listeners.append(on_gradient)


def _listen_to_view(view: Tensor, base: Tensor, on_gradient: Callable[[Tensor], None]) -> None:
    """Writing to a view drops its node from the graph. Its gradient is then a part of its base's."""
    alias = view.detach()
    version = writes_to(view)
    size = base.size()
    stride = base.stride()
    offset = view.storage_offset() - base.storage_offset()

    def from_view(gradient: Tensor) -> None:
        if writes_to(alias) == version:
            on_gradient(gradient)

    def from_base(gradient: Tensor) -> None:
        if writes_to(alias) != version:
            like_base = gradient.new_empty_strided(size, stride).copy_(gradient)
            on_gradient(like_base.as_strided(alias.size(), alias.stride(), offset))

    _listen(view, from_view)
    _listen(base, from_base)


def _forced_eager() -> AbstractContextManager[object]:
    # Nothing is compiled before the compiler's import, which takes seconds.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


class TorchHooks(Hooks):
    MIXES_BRANCHES = False
    after_backward = staticmethod(after_backward)
    around_layer = staticmethod(around_layer)
    eagerly = staticmethod(SharedContext(_forced_eager).held)
    identity = staticmethod(identity)
    on_primitives = PrimitiveMode
    refusing_as_on_cpu = staticmethod(refusing_as_on_cpu)
    stable_paths = staticmethod(MODELS.layers)

    @contextmanager
    def on_optimizer_steps(self, listener: StepListener) -> Iterator[None]:
        def tell(has_ended: bool, optimizer: object, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
            listener(optimizer, has_ended, any(map(callable, (*args[1:], *kwargs.values()))))

        optimizers = importlib.import_module("torch.optim.optimizer")
        with (
            optimizers.register_optimizer_step_pre_hook(functools.partial(tell, False)),
            optimizers.register_optimizer_step_post_hook(functools.partial(tell, True)),
        ):
            yield

    @contextmanager
    def on_weight_gradients(self, model: nn.Module, listener: WeightListener) -> Iterator[None]:
        hooked: set[str] = set()

        def report(name: str, weight: torch.Tensor, gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                listener(name, TENSORS.to_numpy(weight.detach()), TENSORS.to_numpy(gradient.detach()))

        def hook_new_weights() -> None:
            for name, weight in MODELS.weights(model).items():
                if name not in hooked and weight.requires_grad and weight.is_floating_point():
                    hooked.add(name)
                    stack.callback(weight.register_hook(functools.partial(report, name, weight)).remove)

        @contextmanager
        def around_model(call: LayerCall) -> Iterator[None]:
            yield
            hook_new_weights()  # Frozen and lazy weights take no hook until they train or are made.

        with ExitStack() as stack, around_layer(model, around_model):
            hook_new_weights()
            yield

    def tapped(self, tensor: Tensor, on_gradient: Callable[[Tensor], None], traced: bool = False) -> Tensor:
        """No tensor is copied, so in-place code reaches the same memory as without the tap."""
        if not (tensor.requires_grad and torch.is_grad_enabled()) or tensor.layout is not torch.strided:
            return tensor
        if tensor.is_leaf:  # A hook on a leaf would outlive the step.
            tensor = tensor.view_as(tensor)
        if (base := base_of(tensor)) is not None and not base.is_leaf and base.dtype is tensor.dtype:
            _listen_to_view(tensor, base, on_gradient)
        else:
            _listen(tensor, on_gradient)
        return tensor


PART: Hooks = TorchHooks()
