"""Batch norm over the samples of all ranks.

torch's SyncBatchNorm needs GPUs, takes every rank for equal in the backward pass, and would make a dry run wait.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn

from fepipe.backends._collectives import Collectives
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._torch._models import MODELS

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, collectives: Collectives) -> Tensor:
        context.collectives = collectives
        return collectives.waiting_for(collectives.backend.cluster.sum_on_device, own.clone())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Each rank's loss counts by its factor, which will be applied to what is returned here as well."""
        collectives = context.collectives
        factor = float(collectives.share if collectives.gradient_factor is None else collectives.gradient_factor)
        own = gradient * factor if factor else torch.zeros_like(gradient)
        total = collectives.waiting_for(collectives.backend.cluster.sum_on_device, own)
        return total / (factor or 1), None


def _normalised(layer: Any, collectives: Collectives, alone: Callable[..., Tensor], values: Tensor) -> Tensor:
    if not layer.training and layer.running_mean is not None:
        return alone(values)
    wide = values.float() if values.itemsize < 4 else values
    variance, mean = (each.double() for each in torch.var_mean(wide, [0, *range(2, wide.ndim)], correction=0))
    own = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * (wide.numel() // len(mean))
    count, total, squares = _Sum.apply(own if collectives.share else own.nan_to_num() * 0, collectives)
    count = count.detach()
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if layer.training and layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            rate = 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean), rate)
            layer.running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(layer.running_var), rate)
    shape = (-1, *[1] * (wide.ndim - 2))
    result = (wide - mean.to(wide).view(shape)) * (variance + layer.eps).rsqrt().to(wide).view(shape)
    if layer.weight is not None:
        result = result * layer.weight.view(shape)
    return (result if layer.bias is None else result + layer.bias.view(shape)).to(values.dtype)


def batch_norms_joined(models: Sequence[Model], collectives: Collectives) -> AbstractContextManager[object]:
    """A subclass with a `forward` of its own is left as it is."""
    plain = {kind.forward for kind in _NORMS}
    layers = (layer for model in models for layer in model.modules() if type(layer).forward in plain)
    return MODELS.wrapping([(layer, partial(_normalised, layer, collectives)) for layer in layers])
