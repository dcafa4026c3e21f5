"""Gradients on PyTorch."""

import cmath
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fepipe._core.no_context import NO_CONTEXT
from fepipe.backends._protocol import Autodiff, Model, Tensor
from fepipe.backends._torch import _cuda_kernels as cuda_kernels
from fepipe.backends._torch import _fsdp as fsdp
from fepipe.backends._torch import _shards as shards
from fepipe.backends._torch._models import MODELS
from fepipe.backends._torch._shortcuts import backward, each_norm, each_times, joint_norm

_gradient_of = operator.attrgetter("grad")


@contextmanager
def _recording_old_weights(models: Sequence[Model]) -> Iterator[None]:
    """Save copies of weights for the backward pass, since an update overwrites them in place."""
    changing = {w.untyped_storage().data_ptr() for model in models for w in MODELS.weights(model).values()}

    def keep(tensor: Tensor) -> Tensor:
        shared = tensor.layout is torch.strided and tensor.untyped_storage().data_ptr() in changing
        return tensor.detach().clone() if shared else tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        yield


class TorchAutodiff(Autodiff):
    scaled = staticmethod(each_times)

    def recording(self, enabled: bool, changing: Sequence[Model] = ()) -> Any:
        if changing:
            return _recording_old_weights(changing)
        return NO_CONTEXT if enabled == torch.is_grad_enabled() else torch.set_grad_enabled(enabled)

    def not_recording(self, tape: object) -> torch.no_grad:
        return torch.no_grad()

    def weight_gradients(
        self, loss: Tensor, weights: Sequence[Tensor], tape: object, retain: bool
    ) -> list[Tensor | None]:
        if not loss.requires_grad:
            return [None] * len(weights)
        for weight in weights:
            weight.grad = None
        # Unlike autograd.grad, this lays each gradient out like its weight, which fused optimizers rely on.
        with cuda_kernels.deterministic_attention(loss) if loss.is_cuda else NO_CONTEXT:
            (fsdp.backward if shards.is_sharded(weights[0]) else backward)(loss, weights, retain)
        gradients = list(map(_gradient_of, weights))
        for weight in weights:
            weight.grad = None
        return gradients

    def detach_gradient(self, gradient: Tensor) -> Tensor:
        return gradient.detach()

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def dense(self, gradient: Tensor) -> Tensor:
        return gradient if gradient.layout is torch.strided else gradient.to_dense()

    def on_values(self, function: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
        if not gradient.is_sparse:
            return function(gradient)
        gradient = gradient.coalesce().clone()
        gradient.values().copy_(function(gradient.values()))
        return gradient

    def is_sparse(self, gradient: Tensor) -> bool:
        return bool(gradient.is_sparse)

    def sparse(self, gradient: Tensor) -> Tensor:
        return gradient if gradient.is_sparse else gradient.to_sparse(1)

    def divided(self, gradient: Tensor, divisor: Tensor) -> Tensor:
        return gradient / divisor

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        if any(map(shards.is_sharded, tensors)):
            return self.norms(tensors).norm()
        return joint_norm([t if t.layout is torch.strided else t.to_sparse().coalesce().values() for t in tensors])

    def norms(self, tensors: Sequence[Tensor]) -> Tensor:
        if not any(map(shards.is_sharded, tensors)):
            return each_norm(tensors)
        own = each_norm(list(map(shards.local, tensors)))
        return shards.summed(own.double().square()).sqrt().to(own.dtype)

    def all_finite(self, tensors: Sequence[Tensor]) -> bool:
        if any(map(shards.is_sharded, tensors)):
            is_finite = self.all_finite(list(map(shards.local, tensors)))
            return not shards.summed(torch.tensor([not is_finite], dtype=torch.int32))
        # On the CPU a sum costs a third of a norm, and nothing waits for it.
        sums = [tensor.sum().item() for tensor in tensors if tensor.is_cpu and tensor.layout is torch.strided]
        if len(sums) == len(tensors) and cmath.isfinite(sum(sums)):
            return True
        norm = float(self.norm(tensors))
        if math.isinf(norm):  # Large finite values overflow it too.
            return all(self.dense(tensor).isfinite().all() for tensor in tensors)
        return math.isfinite(norm)
