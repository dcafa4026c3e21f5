"""Primitives on PyTorch. This rests on three private parts: the dispatch mode and two autograd counters."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fepipe._core.values import leaves
from fepipe.backends._primitives import Call, Watch
from fepipe.backends._protocol import Tensor
from fepipe.errors import ConfigError

try:
    from torch._C import _current_autograd_node
    from torch.autograd import _get_sequence_nr
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError as error:
    raise ConfigError(f"fepipe cannot watch primitives on PyTorch {torch.__version__}: {error}.") from None

_NAMES = {
    **dict.fromkeys(("addmm", "mm", "bmm", "mv", "baddbmm", "dot"), "matmul"),
    "reciprocal": "div",
    "to_copy": "cast",
    "convolution": "conv",
    "native_batch_norm": "batch_norm",
    "native_layer_norm": "layer_norm",
    "linalg_vector_norm": "norm",
    "safe_softmax": "softmax",
    "rsub": "sub",
}
# These never read their first argument, which may be uninitialised memory.
_OVERWRITING = frozenset({"copy", "fill", "zero", "normal", "uniform", "bernoulli"})


def identity(tensor: Tensor) -> Hashable:
    """Views of one tensor are one value here."""
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else id(tensor)


def _floats(value: Any) -> list[Tensor]:
    found = (leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor))
    return [tensor for tensor in found if tensor.is_floating_point() and tensor.layout is torch.strided]


class _Mode(TorchDispatchMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch
        self._forward: dict[int, tuple[str, Any]] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.overloadpacket.__name__.strip("_")
        if self._watch.paused or function.is_view or "empty" in name or name == "unsafe_view":
            return function(*args, **kwargs)
        node = _current_autograd_node()
        read = [args[1:] if name in _OVERWRITING else args, {k: v for k, v in kwargs.items() if k != "out"}]
        mutates = function._schema.is_mutable
        inputs = [(identity(tensor), tensor.detach().clone() if mutates else tensor) for tensor in _floats(read)]
        result = function(*args, **kwargs)
        with self._watch.pause():
            if node is None:
                name, site = _NAMES.get(name, name), self._watch.site()
                # Autograd has just numbered the node that will differentiate this primitive.
                self._forward.setdefault(_get_sequence_nr() - 1, (name, site))
            else:
                name, site = self._forward.get(node._sequence_nr(), (_NAMES.get(name, name), None))
            constant = any(isinstance(leaf, float) and not math.isfinite(leaf) for leaf in leaves(read))
            outputs = [(identity(tensor), tensor) for tensor in _floats(result)]
            self._watch.on_call(Call(name, inputs, outputs, node is not None, site, constant))
        return result


@contextmanager
def watching(watch: Watch) -> Iterator[None]:
    with _Mode(watch):
        yield
