"""A digest of a value, code included, that is the same in every process."""

import enum
import hashlib
import pickle
import re
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from fepipe._core.files import is_library_file
from fepipe._core.seeds import reachable_from

_PLAIN = (str, bytes, int, float, complex, type(None), PurePath, enum.Enum, np.dtype, range, re.Pattern)
_DEEPEST = 12


def digest(value: Any) -> str:
    """Cover data by content, the user's code by its instructions and what they refer to, and libraries by name."""
    hasher = hashlib.blake2b(digest_size=16)
    for piece in _pieces(value, (), ()):
        hasher.update(piece.encode(errors="surrogatepass") + b"\0" if isinstance(piece, str) else piece)
    return hasher.hexdigest()


def _pieces(value: Any, outer: tuple[int, ...], names: tuple[str, ...]) -> Iterator[Any]:
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield f"{value.dtype.str}{value.shape}"
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    elif isinstance(value, set | frozenset):
        yield repr(sorted(map(digest, value)))
    elif id(value) not in outer and len(outer) < _DEEPEST:
        yield type(value).__qualname__
        names = _names_in(value.__code__) if isinstance(value, types.FunctionType) else names
        for part in _parts(value, names):
            yield from _pieces(part, (*outer, id(value)), names)
        yield "."


def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (
        name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names_in(constant)
    )
    return (*code.co_names, *inner)


def _parts(value: Any, names: tuple[str, ...]) -> list[Any]:
    if isinstance(value, Mapping):
        return [part for entry in value.items() for part in entry]
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, types.ModuleType):
        is_users = not is_library_file(getattr(value, "__file__", None))
        return [value.__name__, *(vars(value)[name] for name in names if is_users and name in vars(value))]
    if isinstance(value, types.FunctionType):
        if is_library_file(value.__code__.co_filename) and not value.__closure__:
            return [value.__module__, value.__qualname__]
        return [
            value.__code__,
            *reachable_from(value),
            *(value.__globals__.get(n) for n in names[len(value.__code__.co_names) :]),
        ]
    if isinstance(value, type):
        bases = [base for base in value.__mro__ if not _is_library_class(base)]
        hidden = ("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl")
        return [value.__qualname__, *({k: v for k, v in vars(base).items() if k not in hidden} for base in bases)]
    if isinstance(value, staticmethod | classmethod | property):
        return [getattr(value, "__func__", None) or getattr(value, "fget", None)]
    if isinstance(value, types.MethodType | types.BuiltinMethodType) or type(value).__name__ == "partial":
        return [getattr(value, "__name__", ""), *reachable_from(value)]
    if hasattr(value, "detach") and hasattr(value, "numpy"):
        return [value.detach().cpu().double().numpy()]
    if getattr(value, "__dict__", None):
        return [type(value), {name: part for name, part in vars(value).items() if name != "_origin"}]
    try:
        return [type(value), pickle.dumps(value)]
    except Exception:  # A lock or a handle, which has no content to speak of.
        return [type(value)]


def _is_library_class(cls: type) -> bool:
    return cls.__module__ != "__main__" and is_library_file(getattr(sys.modules.get(cls.__module__), "__file__", None))
