"""Tensor functions on PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from fepipe.backends._tensors import Axes, Eager, Tensor
from fepipe.backends._torch._cuda_kernels import deterministic_attention
from fepipe.backends._torch._devices import CPU, PostponedChecks, moved
from fepipe.backends._torch._logits import LEAST_LOG, logits_behind

_FUNCTIONS = {"softplus": functional.softplus, "power": torch.pow}
_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}
# By default torch passes over the label -100 in silence. -(2**63) would not do either: NaN is cast to it.
_NO_IGNORED_LABEL = 1 - 2**63


class TorchTensors(Eager):
    name = "torch"
    channel_axis = 1
    least_log = LEAST_LOG
    _postponed: PostponedChecks | None = None

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def from_numpy(self, array: np.ndarray) -> Tensor:
        if (flags := array.flags).carray and array.dtype.isnative and array.size > 1 and 1 not in array.shape:
            return torch.from_numpy(array)
        if not (flags.c_contiguous and flags.writeable and array.dtype.isnative) or min(array.strides, default=0) < 0:
            array = np.array(array, array.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(array)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
        return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)

    def constant(self, value: Any, like: Tensor) -> Tensor:
        if isinstance(value, torch.Tensor):
            return moved(value, like.device).to(like.dtype)
        if isinstance(value, int | float) and not like.is_cpu:  # To fill in a number takes no copy from the host.
            return torch.full((), value, dtype=like.dtype, device=like.device)
        value = self.from_numpy(value) if isinstance(value, np.ndarray) else value
        return moved(torch.as_tensor(value, dtype=like.dtype, device=CPU), like.device)

    def beside(self, array: np.ndarray, like: Tensor) -> Tensor:
        return moved(self.from_numpy(array), like.device)

    def fails_late(self, tensor: Tensor) -> bool:
        return not tensor.is_cpu

    def checked(self, tensor: Tensor, wrong: Tensor, fail: Callable[[], None]) -> Tensor:
        if self._postponed is None or wrong.is_cpu:
            return super().checked(tensor, wrong, fail)
        self._postponed.add(wrong, fail)
        return tensor.masked_fill(wrong, 0)

    @contextmanager
    def postponing_checks(self) -> Iterator[None]:
        outer, self._postponed = self._postponed, PostponedChecks()
        try:
            yield
            self.settle_checks()
        finally:
            self._postponed = outer

    def settle_checks(self) -> None:
        if self._postponed is not None:
            self._postponed.settle()

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def dtype(self, tensor: Tensor) -> str:
        return _DTYPE_NAMES[tensor.dtype]

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor if _DTYPE_NAMES[tensor.dtype] == dtype else tensor.to(getattr(torch, dtype))

    def shape(self, tensor: Tensor) -> list[Any]:
        return list(tensor.shape)

    def call(self, function: str, *tensors: Tensor) -> Tensor:
        return (_FUNCTIONS.get(function) or getattr(torch, function))(*tensors)

    def reduce(self, how: str, tensor: Tensor, axis: Axes, keepdims: bool) -> Tensor:
        if isinstance(axis, Sequence) and not axis:  # To torch, no axes would mean all of them.
            return tensor
        return _REDUCTIONS[how](tensor, tuple(range(tensor.ndim)) if axis is None else axis, keepdims)

    def argmax(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.argmax(axis)

    def clip(self, tensor: Tensor, low: Any, high: Any) -> Tensor:
        if isinstance(low, torch.Tensor) != isinstance(high, torch.Tensor) and low is not None and high is not None:
            return tensor.clamp(min=low).clamp(max=high)
        return tensor.clamp(low, high)

    def where(self, condition: Tensor, yes: Any, no: Any) -> Tensor:
        return torch.where(condition, yes, no)

    def reshape(self, tensor: Tensor, shape: Sequence[Any]) -> Tensor:
        return tensor.reshape(tuple(shape))

    def permute(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return tensor.permute(tuple(axes))

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(tensors), axis)

    def roll(self, tensor: Tensor, shifts: Sequence[int], axes: Sequence[int]) -> Tensor:
        return tensor.roll(tuple(shifts), tuple(axes))

    def flip(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return tensor.flip(tuple(axes))

    def sort(self, tensor: Tensor) -> Tensor:
        return tensor.sort().values

    def arange(self, count: Any, like: Tensor) -> Tensor:
        return torch.arange(count, device=like.device)

    def gather(self, tensor: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        return tensor[(*[slice(None)] * (axis % tensor.ndim), indices)]

    def pick(self, rows: Tensor, labels: Tensor) -> Tensor:
        return rows.gather(1, labels[:, None])[:, 0]

    def log_softmax(self, tensor: Tensor) -> Tensor:
        return tensor.log_softmax(-1)

    def logits_behind(self, probabilities: Tensor, axis: int | None) -> tuple[Tensor, Tensor] | None:
        logits = logits_behind(probabilities, axis)
        return None if logits is None else (logits, logits.new_ones((), dtype=torch.bool))

    def label_cross_entropy(self, logits: Tensor, labels: Tensor, average: bool) -> Tensor:
        return functional.cross_entropy(
            logits, labels, ignore_index=_NO_IGNORED_LABEL, reduction="mean" if average else "none"
        )

    def random(self, kind: str, shape: Sequence[Any], like: Tensor | None = None) -> Tensor:
        draw = torch.randn if kind == "normal" else torch.rand
        return draw(tuple(shape), dtype=torch.float32, device="cpu" if like is None else like.device)

    def watch(self, tensor: Tensor, tape: Any) -> None:
        if not tensor.requires_grad:
            tensor.requires_grad_()

    def gradients(
        self, target: Tensor, sources: Sequence[Tensor], tape: Any, higher_order: bool, retain: bool
    ) -> list[Tensor | None]:
        watched = [source for source in sources if source.requires_grad]
        if not (watched and target.requires_grad):
            return [None] * len(sources)
        with deterministic_attention(target) if target.is_cuda else nullcontext():
            found = torch.autograd.grad(
                target, watched, torch.ones_like(target), retain or higher_order, higher_order, allow_unused=True
            )
        dense = iter(gradient if gradient is None else gradient.to_dense() for gradient in found)
        return [next(dense) if source.requires_grad else None for source in sources]
