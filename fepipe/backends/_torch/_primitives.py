"""Primitives on PyTorch. This rests on private parts: the dispatch mode, schemas, and autograd's numbers for nodes."""

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fepipe._core.values import leaves, map_leaves
from fepipe.backends._hooks import Primitive, PrimitiveListener
from fepipe.backends._protocol import Tensor
from fepipe.backends._torch import _shards as shards
from fepipe.backends._torch._internals import of_torch

_current_autograd_node = of_torch(torch, "_C._current_autograd_node")
_get_sequence_nr = of_torch(torch.autograd, "_get_sequence_nr")
_DispatchMode: Any = of_torch("torch.utils._python_dispatch", "TorchDispatchMode")
_NAMES = {
    **dict.fromkeys(("addmm", "mm", "bmm", "mv", "baddbmm", "dot"), "matmul"),
    "reciprocal": "div",
    "to_copy": "cast",
    "convolution": "conv",
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm"), "batch_norm"),
    "native_layer_norm": "layer_norm",
    "linalg_vector_norm": "norm",
    "safe_softmax": "softmax",
    "rsub": "sub",
    "mkldnn_rnn_layer": "lstm",
    "cudnn_rnn": "rnn",
    "thnn_fused_lstm_cell": "lstm",
    "nll_loss_forward": "nll_loss",
    "nll_loss2d_forward": "nll_loss",
    "max_pool2d_with_indices": "max_pool",
}
# Autograd does not tell when a node has gone, so only the sites of the latest forward primitives are kept.
_MOST_SITES = 2**16
# These never read their first argument, which may be uninitialised memory.
_OVERWRITING = frozenset({"copy", "fill", "zero", "normal", "uniform", "bernoulli"})
_ASSERTING_ON_VALUES = frozenset({"binary_cross_entropy", "multinomial"})
_ASSERTING_ON_INDICES = frozenset(
    {"nll_loss_forward", "nll_loss2d_forward", "embedding", "embedding_bag", "multi_margin_loss"}
    | {"index", "index_put", "index_add", "index_select", "gather", "scatter", "scatter_add"}
)


def identity(tensor: Tensor) -> Hashable:
    """Views of one tensor are one value here."""
    tensor = shards.local(tensor)
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else id(tensor)


def _floats(value: object) -> list[Tensor]:
    found = (leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor))
    return [tensor for tensor in found if tensor.is_floating_point() and tensor.layout is torch.strided]


def _values_of(function: Any, result: object) -> object:
    """Leave out the notes that attention keeps for its backward pass, which some kernels pad with infinities."""
    name = function.overloadpacket.__name__
    return result[0] if "attention" in name and "backward" not in name and isinstance(result, tuple) else result


def _is_recomputing() -> bool:
    """Tell whether gradient checkpointing is running forward code again, inside the backward pass."""
    frame = inspect.currentframe() if torch.is_grad_enabled() else None
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is not None


def _is_sharding(args: Any) -> bool:
    """Tell whether FSDP2 is moving weights or gradients, which is no part of the user's computation."""
    if not shards.are_in_use():
        return False
    frame = inspect.currentframe()
    while frame is not None and "._fully_shard._fsdp_" not in frame.f_globals.get("__name__", ""):
        frame = frame.f_back
    return frame is not None or any(map(shards.is_sharded, leaves(args)))


class PrimitiveMode(_DispatchMode):
    def __init__(self, listener: PrimitiveListener, step: Callable[[], int]) -> None:
        super().__init__()
        self._listener = listener
        self._step = step
        self._forward: OrderedDict[int, tuple[str, object]] = OrderedDict()

    def __torch_dispatch__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        name = function.overloadpacket.__name__.strip("_")
        if self._listener.paused or function.is_view or "empty" in name or name == "unsafe_view" or _is_sharding(args):
            return function(*args, **kwargs)
        node = _current_autograd_node()
        node = None if node is None or _is_recomputing() else node
        read = [args[1:] if name in _OVERWRITING else args, {k: v for k, v in kwargs.items() if k != "out"}]
        # Batch norm writes to its running statistics, though its schema does not say so.
        mutates = of_torch(function, "_schema.is_mutable") or (name.endswith("batch_norm") and node is None)
        inputs = [(identity(tensor), tensor.detach().clone() if mutates else tensor) for tensor in _floats(read)]
        result = function(*args, **kwargs)
        with self._listener.pause():
            if node is None:
                name, site = _NAMES.get(name, name), self._listener.site()
                # Autograd has just numbered the node that will differentiate this primitive.
                self._forward.setdefault(_get_sequence_nr() - 1, (name, site))
                if len(self._forward) > _MOST_SITES:
                    self._forward.popitem(last=False)
            else:
                name, site = self._forward.get(of_torch(node, "_sequence_nr")(), (_NAMES.get(name, name), None))
            constant = any(isinstance(leaf, float) and not math.isfinite(leaf) for leaf in leaves(read))
            outputs = [(identity(tensor), tensor) for tensor in _floats(_values_of(function, result))]
            self._listener.on_primitive(
                Primitive(self._step(), name, inputs, outputs, node is not None, site, constant)
            )
        return result


class _CpuFirst(_DispatchMode):
    def __torch_dispatch__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        name = function.overloadpacket.__name__.strip("_")

        def on_cpu(value: object) -> object:
            if not isinstance(value, torch.Tensor):
                return None if isinstance(value, torch.Generator) else value
            if name in _ASSERTING_ON_INDICES and value.is_floating_point() and value.layout is torch.strided:
                return torch.empty(value.shape, dtype=value.dtype, device="cpu")
            return value.to("cpu", copy=True)

        if name in _ASSERTING_ON_VALUES | _ASSERTING_ON_INDICES and not args[0].is_cpu:
            function(*map_leaves(on_cpu, args), **map_leaves(on_cpu, kwargs))
        return function(*args, **kwargs)


def refusing_as_on_cpu() -> AbstractContextManager[object]:
    """Where a GPU's kernel asserts, which ends all use of the GPU in the process, let the CPU's raise first."""
    return _CpuFirst() if torch.cuda.is_initialized() else nullcontext()
