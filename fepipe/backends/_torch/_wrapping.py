"""The layer hook on PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from fepipe.backends._protocol import LayerWrapper
from fepipe.backends._shared import replacing_methods

# `Module.__call__` goes through this private method. Without it, a hook that was removed would only stay so.
_BEFORE_FORWARD = "_call_impl"


def _mending(layer: Any, hook: Callable[..., Any], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    vars(layer).setdefault("forward", hook)
    return call(*args, **kwargs)


@contextmanager
def wrapping_forward(wrappers: Sequence[tuple[Any, LayerWrapper]]) -> Iterator[None]:
    """Hugging Face's models reset some layers' `forward` at each change of mode, so the hook is put back on a call."""
    with replacing_methods("forward", wrappers):
        layers = (layer for layer, _ in wrappers if hasattr(layer, _BEFORE_FORWARD))
        with replacing_methods(_BEFORE_FORWARD, [(layer, partial(_mending, layer, layer.forward)) for layer in layers]):
            yield
