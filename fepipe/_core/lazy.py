"""Namespaces that load each name on first use, so that a script waits only for what it uses."""

import dis
import importlib
import sys
from collections.abc import Callable
from typing import Any


def on_first_use() -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return `__getattr__` and `__dir__` for the calling package.

    Its imports stand under `if TYPE_CHECKING:`, so type checkers and editors read the same list as this does. Any other
    name in its `__all__` is a submodule.
    """
    frame = sys._getframe(1)  # noqa: SLF001
    names, homes, module = frame.f_globals, {}, ""
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.opname == "IMPORT_NAME":
            module = instruction.argval
        elif instruction.opname == "IMPORT_FROM":
            homes[instruction.argval] = module

    def load(name: str) -> object:
        if name not in names["__all__"]:
            raise AttributeError(f"module {names['__name__']!r} has no attribute {name!r}")
        if name in homes:
            return names.setdefault(name, getattr(importlib.import_module(homes[name]), name))
        return importlib.import_module(f"{names['__name__']}.{name}")

    return load, lambda: sorted({*names, *names["__all__"]})
