"""Tell the user's classes from those of libraries, and find what their code can reach."""

import functools
import sys
import types
from typing import Any

from fepipe._core.files import is_library_file


def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """List the globals and attributes that code names, also in the functions and comprehensions inside it."""
    inner = (
        name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names_in(constant)
    )
    return (*code.co_names, *inner)


def users_classes(cls: type) -> list[type]:
    """List those of a class and its bases that are not from a library."""
    # In a worker, a class that came by value has no module.
    modules = ((base, sys.modules.get(base.__module__)) for base in cls.__mro__)
    return [
        base
        for base, module in modules
        if module is None or base.__module__ == "__main__" or not is_library_file(getattr(module, "__file__", None))
    ]


def reachable_from(value: Any) -> list[Any]:
    """List what an object's code can name directly: attributes, closed-over variables, globals and defaults."""
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        names = _names_in(value.__code__)
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        for module in (*cells, *used):
            if isinstance(module, types.ModuleType) and not is_library_file(vars(module).get("__file__")):
                used += [vars(module)[name] for name in names if name in vars(module)]
        return [*cells, *used, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, list | tuple | dict):
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= 64 else []
    if isinstance(value, type | types.ModuleType):
        return []
    methods = [getattr(type(value), name, None) for name in ("forward", "forward_batch", "__getitem__", "__call__")]
    shared = [part for base in users_classes(type(value)) for _, part in sorted(vars(base).items())]
    return [*getattr(value, "__dict__", {}).values(), *methods, *shared]
