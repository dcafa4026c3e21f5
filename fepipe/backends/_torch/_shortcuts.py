"""Ways past PyTorch's Python layers, which take a third of a small model's step. They are bit-identical.

They use private parts, and take the public way whenever one is missing or anything is out of the ordinary.
"""

import operator
from collections.abc import Sequence

import torch
from torch.optim import optimizer as optimizers

from fepipe.backends._protocol import Optimizer, Tensor

_run_backward = getattr(torch.autograd.graph, "_engine_run_backward", None)
_run_engine = getattr(getattr(torch.autograd.Variable, "_execution_engine", None), "run_backward", None)
_set_grad_enabled = getattr(torch._C, "_set_grad_enabled", torch.set_grad_enabled)  # noqa: SLF001
_add_to_each = getattr(torch, "_foreach_add_", None)
_multiply_each = getattr(torch, "_foreach_mul", None)
_multiply_each_in_place = getattr(torch, "_foreach_mul_", None)
_norm_of_each = getattr(torch, "_foreach_norm", None)
_is_sparse = operator.attrgetter("is_sparse")
_GLOBAL_HOOKS = [getattr(optimizers, f"_global_optimizer_{when}_hooks", True) for when in ("pre", "post")]


def backward(loss: Tensor, weights: Sequence[Tensor], retain: bool) -> None:
    """Put the gradient of a scalar in the `grad` of these weights, and of no others."""
    if _run_backward is None or type(loss) is not torch.Tensor:
        torch.autograd.backward(loss, retain_graph=retain, inputs=weights)
    else:
        seed = (torch.ones_like(loss),)
        # The wrapper hands Python's context to the threads of a GPU.
        run = _run_engine if loss.is_cpu and weights[0].is_cpu and _run_engine else _run_backward
        run((loss,), seed, retain, False, tuple(weights), allow_unreachable=True, accumulate_grad=True)


def step_plain_sgd(optimizer: Optimizer, weights: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> bool:
    """If the optimizer would only subtract rate times gradient from each weight, do that, and return True."""
    if type(optimizer) is not torch.optim.SGD or len(optimizer.param_groups) != 1 or _add_to_each is None:
        return False
    (group,) = optimizer.param_groups
    own = optimizer.__dict__
    if group["momentum"] or group["weight_decay"] or group["maximize"] or type(group["lr"]) is not float:
        return False
    if group.get("fused") or any(map(_is_sparse, gradients)):
        return False
    # Hooks, and torch's own rate schedulers, which wrap `step`, must see every step.
    if own.get("_optimizer_step_pre_hooks", True) or own.get("_optimizer_step_post_hooks", True) or "step" in own:
        return False
    held = group["params"]
    if any(_GLOBAL_HOOKS) or len(weights) != len(held) or not all(map(operator.is_, weights, held)):
        return False
    was_recording = torch.is_grad_enabled()
    _set_grad_enabled(False)
    try:
        _add_to_each(weights, gradients, alpha=-group["lr"])
    finally:
        _set_grad_enabled(was_recording)
    return True


def _are_apart(gradients: Sequence[Tensor]) -> bool:
    """The backward pass may give two weights views of one gradient."""
    return len({g.untyped_storage().data_ptr() for g in gradients if type(g) is torch.Tensor}) == len(gradients)


def each_times(gradients: Sequence[Tensor], factor: Tensor, may_overwrite: bool = False) -> list[Tensor]:
    are_alike = all(g.dtype is factor.dtype and g.device == factor.device and not g.is_sparse for g in gradients)
    if may_overwrite and _multiply_each_in_place and are_alike and _are_apart(gradients):
        _multiply_each_in_place(gradients, factor)
        return list(gradients)
    if _multiply_each and are_alike:
        return list(_multiply_each(gradients, factor))
    return [gradient * factor.to(gradient.device, gradient.dtype) for gradient in gradients]


def each_norm(tensors: Sequence[Tensor]) -> Tensor:
    with torch.no_grad():
        if _norm_of_each is None or len({tensor.device for tensor in tensors}) != 1:
            return torch.stack([torch.linalg.vector_norm(tensor).to(tensors[0].device) for tensor in tensors])
        return torch.stack(_norm_of_each(tensors))


def joint_norm(tensors: Sequence[Tensor]) -> Tensor:
    if _norm_of_each is None or len({tensor.device for tensor in tensors}) != 1:
        return torch.nn.utils.get_total_norm(tensors)
    with torch.no_grad():
        return torch.linalg.vector_norm(torch.stack(_norm_of_each(tensors)))
