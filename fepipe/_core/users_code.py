"""Tell the user's classes from those of libraries, and find what their code can reach."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator

from fepipe._core.files import FRAMEWORKS, is_library_file

LONGEST_FOLLOWED = 64


@functools.cache
def _is_users_file(path: str) -> bool:
    return not is_library_file(path)


def users_frames(below: types.FrameType | None = None) -> Iterator[types.FrameType]:
    """Yield the running frames of the user's code, the innermost first, among the calls made from the frame `below`."""
    frame = inspect.currentframe()
    while frame is not None and frame is not below:
        if _is_users_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def users_line(below: types.FrameType | None = None) -> str | None:
    """Return "file:line" of the first of `users_frames`."""
    frame: types.FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame is not None and frame is not below:
        if _is_users_file(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """List the globals and attributes that code names, also in the functions and comprehensions inside it."""
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return sum(map(_names_in, inner), code.co_names)


def users_classes(cls: type) -> list[type]:
    """List those of a class and its bases that are not from a library.

    A package that derives from fepipe's classes is the user's too, so that an op is the same once it is installed.
    """
    own = {"__main__"}
    if any(_package(base.__module__) == "fepipe" for base in cls.__mro__):
        heirs = (base for base in cls.__mro__ if any(_package(part.__module__) == "fepipe" for part in base.__mro__))
        own |= {_package(heir.__module__) for heir in heirs} - {"fepipe"}
    # In a worker, a class that came by value has no module.
    modules = ((base, sys.modules.get(base.__module__)) for base in cls.__mro__)
    return [
        base
        for base, module in modules
        if module is None or _package(base.__module__) in own or not is_library_file(getattr(module, "__file__", None))
    ]


def _belongs_with(function: types.FunctionType, module: types.ModuleType) -> bool:
    """Tell whether a module is the user's, or another part of the installed package that the function is from."""
    package = _package(vars(module).get("__name__"))
    is_shared = package in ("fepipe", *FRAMEWORKS) or package in sys.stdlib_module_names
    return not is_library_file(vars(module).get("__file__")) or (
        package == _package(function.__module__) and not is_shared
    )


def reachable_from(value: object) -> list[object]:
    """List what an object's code can name directly: attributes, closed-over variables, globals and defaults."""
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        names = _names_in(value.__code__)
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        for module in (*cells, *used):
            if isinstance(module, types.ModuleType) and _belongs_with(value, module):
                used += [vars(module)[name] for name in names if name in vars(module)]
        return [*cells, *used, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(items) <= LONGEST_FOLLOWED else []
    if isinstance(value, type | types.ModuleType):
        return []
    methods = [getattr(type(value), name, None) for name in ("forward", "forward_batch", "__getitem__", "__call__")]
    shared = [part for base in users_classes(type(value)) for _, part in sorted(vars(base).items())]
    return [*getattr(value, "__dict__", {}).values(), *methods, *shared]


def reachable_within(
    owner: object,
    depth: int,
    parts: Callable[[object, int], Iterable[object]] = lambda value, _: reachable_from(value),
) -> Iterator[object]:
    """Yield each object within so many steps once, the nearest first. `parts` also gets the number of steps left."""
    seen: dict[int, object] = {}
    level = [owner]
    for left in range(depth, -1, -1):
        following: list[object] = []
        for value in level:
            if id(value) not in seen:
                seen[id(value)] = value
                yield value
                if left:
                    following += parts(value, left - 1)
        level = following
