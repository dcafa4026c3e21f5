"""A digest of a value, code included, that is the same in every process."""

import enum
import hashlib
import pickle
import re
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from fepipe._core.files import is_library_file
from fepipe._core.users_code import reachable_from, users_classes

_PLAIN = (str, bytes, int, float, complex, type(None), PurePath, enum.Enum, np.dtype, range, re.Pattern)
_DEEPEST = 12


def digest(value: Any) -> str:
    """Cover data by content, the user's code by its instructions and what they refer to, and libraries by name."""
    hasher = hashlib.blake2b(digest_size=16)
    for piece in _pieces(value, ()):
        hasher.update(piece.encode(errors="surrogatepass") + b"\0" if isinstance(piece, str) else piece)
    return hasher.hexdigest()


def _pieces(value: Any, outer: tuple[int, ...]) -> Iterator[Any]:
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield f"{value.dtype.str}{value.shape}"
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    elif isinstance(value, set | frozenset):
        yield repr(sorted(map(digest, value)))
    elif id(value) not in outer and len(outer) < _DEEPEST:
        yield type(value).__qualname__
        for part in _parts(value):
            yield from _pieces(part, (*outer, id(value)))
        yield "."


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [part for entry in value.items() for part in entry]
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.FunctionType):
        if is_library_file(value.__code__.co_filename) and not value.__closure__:
            return [value.__module__, value.__qualname__]
        return [value.__code__, *reachable_from(value)]
    if isinstance(value, type):
        bases = users_classes(value)
        hidden = ("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl")
        return [value.__qualname__, *({k: v for k, v in vars(base).items() if k not in hidden} for base in bases)]
    if isinstance(value, staticmethod | classmethod | property):
        return [getattr(value, "__func__", None) or getattr(value, "fget", None)]
    if isinstance(value, types.MethodType | types.BuiltinMethodType) or type(value).__name__ == "partial":
        return [getattr(value, "__name__", ""), *reachable_from(value)]
    if hasattr(value, "detach") and hasattr(value, "numpy"):
        return [value.detach().cpu().double().numpy()]
    if getattr(value, "__dict__", None):
        return [
            type(value),
            {name: part for name, part in vars(value).items() if name not in ("_origin", "_arguments")},
        ]
    try:
        return [type(value), pickle.dumps(value)]
    except Exception:  # A lock or a handle, which has no content to speak of.
        return [type(value)]
