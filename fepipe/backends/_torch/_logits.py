"""Reach the input of the softmax or sigmoid that made a tensor. torch keeps its gradient's way, but not its values."""

from typing import Any

import torch

from fepipe.backends._tensors import Tensor
from fepipe.backends._torch._internals import after_backward, softmax_axis

LEAST_LOG = -100.0
_COPYING = ("ToCopyBackward", "CloneBackward")
_RESHAPING = ("ViewBackward", "SqueezeBackward", "UnsqueezeBackward")


def _activation_node(probabilities: Tensor, axis: int | None) -> Any:
    node, passing = probabilities.grad_fn, _COPYING + _RESHAPING * (axis is None)
    while node is not None and node.name().startswith(passing):
        node = node.next_functions[0][0]
    if node is None or not node.name().startswith("SigmoidBackward" if axis is None else "SoftmaxBackward"):
        return None
    return node if axis is None or (softmax_axis(node) - axis) % probabilities.ndim == 0 else None


def logits_behind(probabilities: Tensor, axis: int | None) -> Tensor | None:
    """Return logits that give these probabilities, and whose gradient goes straight to the real ones."""
    if (node := _activation_node(probabilities, axis)) is None:
        return None
    given = probabilities.float() if probabilities.itemsize < 4 else probabilities
    fixed = given.detach()
    values = fixed.log().clamp(min=LEAST_LOG)
    values = values if axis is not None else values - (-fixed).log1p().clamp(min=LEAST_LOG)
    logits, diverted = values + (given - fixed), list[Tensor]()

    def divert(gradient: Tensor) -> Tensor:
        diverted.append(gradient)
        after_backward(diverted.clear)
        return torch.zeros_like(gradient)

    def deliver(gradients: Any, _: Any) -> Any:
        return (gradients[0] + diverted.pop().reshape(gradients[0].shape).to(gradients[0]),) if diverted else None

    logits.register_hook(divert)
    node.register_hook(deliver)
    return logits
