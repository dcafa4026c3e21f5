"""Hooks for the outermost layer that is running.

torch has hooks for one layer or for all, and those for all send every call down a slower path.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from fepipe.backends._torch._internals import of_torch

_GLOBAL_BEFORE = of_torch(nn.modules.module, "_global_forward_pre_hooks")
_GLOBAL_AFTER = of_torch(nn.modules.module, "_global_forward_hooks")
_OWN = ("_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called")


class OuterHooks:
    """They are on all layers, but `narrow_to` moves them to one, until `widen`."""

    def __init__(self, before: Callable[..., None], after: Callable[..., None]) -> None:
        self._before = before
        self._after = after
        self._narrowed: list[Any] = []

    def __enter__(self) -> None:
        self._first = nn.modules.module.register_module_forward_pre_hook(self._before)
        self._last = nn.modules.module.register_module_forward_hook(self._after, always_call=True)

    def __exit__(self, *_: object) -> None:
        self.widen()
        self._first.remove()
        self._last.remove()

    def narrow_to(self, layer: nn.Module) -> None:
        """Call it from the first hook. The layer keeps that one too, since it may call itself."""
        own = [vars(layer).get(name) for name in _OWN]
        if None in own or any(own):  # The order of the script's own hooks would change.
            return
        self._narrowed = own
        before, after, always = self._narrowed
        before[self._first.id] = _GLOBAL_BEFORE.pop(self._first.id)
        after[self._last.id] = _GLOBAL_AFTER.pop(self._last.id)
        always[self._last.id] = True

    def widen_from_hook(self) -> None:
        """After an error torch walks the layer's hooks, which must then not change if the pass has added some."""
        if self._narrowed and (sys.exception() is None or len(self._narrowed[1]) == 1):
            self.widen()

    def widen(self) -> None:
        if self._narrowed:
            (before, after, always), self._narrowed = self._narrowed, []
            _GLOBAL_BEFORE[self._first.id], _GLOBAL_AFTER[self._last.id] = self._before, self._after
            for hooks, handle in ((before, self._first), (after, self._last), (always, self._last)):
                hooks.pop(handle.id, None)
