"""Tensor functions on PyTorch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from fepipe.backends._tensors import Axes, Tensor, Tensors
from fepipe.backends._torch import _shards as shards
from fepipe.backends._torch._cuda_kernels import deterministic_attention
from fepipe.backends._torch._internals import after_backward, softmax_axis
from fepipe.backends._torch._transfers import CPU, PostponedChecks, moved

_FUNCTIONS = {"softplus": functional.softplus, "power": torch.pow}
_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}
# By default torch passes over the label -100 in silence. -(2**63) would not do either: NaN is cast to it.
_NO_IGNORED_LABEL = 1 - 2**63
_LEAST_LOG = -100.0
_COPYING = ("ToCopyBackward", "CloneBackward")
_RESHAPING = ("ViewBackward", "SqueezeBackward", "UnsqueezeBackward")


def _activation_node(probabilities: Tensor, axis: int | None) -> torch.autograd.graph.Node | None:
    node = probabilities.grad_fn
    passing = _COPYING + _RESHAPING if axis is None else _COPYING
    while node is not None and node.name().startswith(passing):
        node = node.next_functions[0][0]
    if node is None or not node.name().startswith("SigmoidBackward" if axis is None else "SoftmaxBackward"):
        return None
    return node if axis is None or (softmax_axis(node) - axis) % probabilities.ndim == 0 else None


def _logits_behind(probabilities: Tensor, axis: int | None) -> Tensor | None:
    """Make logits that give these probabilities. Their gradient goes to the real ones, whose values torch drops."""
    if (node := _activation_node(probabilities, axis)) is None:
        return None
    given = probabilities.float() if probabilities.itemsize < 4 else probabilities
    fixed = given.detach()
    values = fixed.log().clamp(min=_LEAST_LOG)
    values = values if axis is not None else values - (-fixed).log1p().clamp(min=_LEAST_LOG)
    logits = values + (given - fixed)
    diverted = list[Tensor]()

    def divert(gradient: Tensor) -> Tensor:
        diverted.append(gradient)
        after_backward(diverted.clear)
        return torch.zeros_like(gradient)

    def deliver(gradients: Sequence[Tensor], _: object) -> tuple[Tensor] | None:
        return (gradients[0] + diverted.pop().reshape(gradients[0].shape).to(gradients[0]),) if diverted else None

    logits.register_hook(divert)
    node.register_hook(deliver)
    return logits


class TorchTensors(Tensors):
    name = "torch"
    channel_axis = 1
    is_exporting = False
    least_log = _LEAST_LOG
    argmax = staticmethod(torch.argmax)
    where = staticmethod(torch.where)
    from_own_rows = staticmethod(shards.from_local)
    _postponed: PostponedChecks | None = None

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def from_numpy(self, array: np.ndarray) -> Tensor:
        flags = array.flags
        if flags.carray and array.dtype.isnative and array.size > 1 and 1 not in array.shape:
            return torch.from_numpy(array)
        if not (flags.c_contiguous and flags.writeable and array.dtype.isnative) or min(array.strides, default=0) < 0:
            array = np.array(array, array.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(array)

    def own_rows(self, tensor: Tensor) -> Tensor | None:
        return shards.local(tensor) if shards.is_sharded(tensor) else None

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        tensor = shards.whole(tensor) if tensor.layout is torch.strided else tensor.to_dense()
        return np.asarray((tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True))

    def to_bits(self, tensor: Tensor) -> np.ndarray:
        return self.to_numpy(tensor.detach().view(torch.int16 if tensor.element_size() == 2 else torch.int8))

    def from_bits(self, integers: np.ndarray, dtype: str) -> Tensor:
        return self.from_numpy(integers).view(getattr(torch, dtype))

    def taken_apart(self, tensor: Tensor) -> tuple[Tensor, dict[str, object]]:
        """A sparse tensor is kept as its values and their places, since the dense one may not fit in memory."""
        notes: dict[str, object] = {"device": str(tensor.device)}
        if tensor.layout is torch.strided:
            return tensor, notes
        in_blocks = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
        # Entries at one place are not summed: that would change the last bits of the steps to come.
        entries = tensor.detach().to_sparse()
        notes["sparse"] = {
            "indices": entries._indices().numpy(force=True),  # noqa: SLF001
            "shape": tuple(tensor.shape),
            "coalesced": entries.is_coalesced(),
            "layout": str(tensor.layout).removeprefix("torch."),
            "block": tuple(tensor.values().shape[1:3]) if in_blocks else None,
        }
        return entries._values(), notes  # noqa: SLF001

    def put_together(self, values: Tensor, places: Mapping[str, Any]) -> Tensor:
        indices = torch.tensor(places["indices"], device=values.device)
        entries = torch.sparse_coo_tensor(
            indices,
            values,
            places["shape"],
            device=values.device,
            check_invariants=True,
            is_coalesced=places["coalesced"],
        )
        return entries.to_sparse(layout=getattr(torch, places["layout"]), blocksize=places["block"])

    def constant(self, value: object, like: Tensor) -> Tensor:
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
        if self.is_exporting:  # The graph cannot raise, but it does refuse an index that is out of range.
            return tensor.masked_fill(wrong, 2**30)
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

    def with_the_checks(self, scalar: Tensor) -> Tensor:
        return scalar if self._postponed is None or scalar.is_cpu else self._postponed.fetch(scalar)

    def settle_checks(self) -> None:
        if self._postponed is not None:
            self._postponed.settle()

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def dtype(self, tensor: Tensor) -> str:
        return _DTYPE_NAMES[tensor.dtype]

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor if _DTYPE_NAMES[tensor.dtype] == dtype else tensor.to(getattr(torch, dtype))

    def shape(self, tensor: Tensor) -> list[Tensor | int]:
        return list(tensor.shape)

    def call(self, function: str, *tensors: Tensor) -> Tensor:
        return (_FUNCTIONS.get(function) or getattr(torch, function))(*tensors)

    def reduce(self, how: str, tensor: Tensor, axis: Axes, keepdims: bool) -> Tensor:
        if isinstance(axis, Sequence) and not axis:  # To torch, no axes would mean all of them.
            return tensor
        return _REDUCTIONS[how](tensor, tuple(range(tensor.ndim)) if axis is None else axis, keepdims)

    def clip(self, tensor: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
        if isinstance(low, torch.Tensor) != isinstance(high, torch.Tensor) and low is not None and high is not None:
            return tensor.clamp(min=low).clamp(max=high)
        return tensor.clamp(low, high)

    def reshape(self, tensor: Tensor, shape: Sequence[Tensor | int]) -> Tensor:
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

    def arange(self, count: Tensor | int, like: Tensor) -> Tensor:
        return torch.arange(count, device=like.device)

    def gather(self, tensor: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        return tensor[(*[slice(None)] * (axis % tensor.ndim), indices)]

    def pick(self, rows: Tensor, labels: Tensor) -> Tensor:
        return rows.gather(1, labels[:, None])[:, 0]

    def log_softmax(self, tensor: Tensor) -> Tensor:
        return tensor.log_softmax(-1)

    def logits_behind(self, probabilities: Tensor, axis: int | None) -> tuple[Tensor, Tensor] | None:
        logits = _logits_behind(probabilities, axis)
        return None if logits is None else (logits, logits.new_ones((), dtype=torch.bool))

    def label_cross_entropy(self, logits: Tensor, labels: Tensor, average: bool) -> Tensor:
        return functional.cross_entropy(
            logits, labels, ignore_index=_NO_IGNORED_LABEL, reduction="mean" if average else "none"
        )

    def usual_cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor | None:
        are_tensors = type(logits) is type(labels) is torch.Tensor
        if not (are_tensors and logits.dtype is torch.float32 and labels.dtype is torch.int64 and logits.is_cpu):
            return None
        shape = logits.shape
        if len(shape) != 2 or shape[1] == 1 or labels.ndim != 1:
            return None
        try:
            return functional.cross_entropy(logits, labels, ignore_index=_NO_IGNORED_LABEL)
        except (IndexError, ValueError):  # The long way says what is wrong with the labels.
            return None

    def random(self, kind: str, shape: Sequence[Tensor | int], like: Tensor | None = None) -> Tensor:
        draw = torch.randn if kind == "normal" else torch.rand
        return draw(tuple(shape), dtype=torch.float32, device="cpu" if like is None else like.device)

    def watch(self, tensor: Tensor, tape: object) -> None:
        if not tensor.requires_grad:
            tensor.requires_grad_()

    def gradients(
        self, target: Tensor, sources: Sequence[Tensor], tape: object, higher_order: bool, retain: bool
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


TENSORS = TorchTensors()
