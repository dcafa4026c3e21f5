"""The Python values that a step may read. A graph holds them as constants, so it is out of date once one changes."""

import functools
import inspect
import operator
import types
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from fepipe._core.files import is_library_file
from fepipe._core.keys import Declaration, title
from fepipe._core.users_code import names_in, users_classes
from fepipe._core.values import is_a

PLAIN = (int, float, str, np.number, np.bool_)
_ENTRY_POINTS = frozenset({"forward", "call", "__call__", "update_step"})
# Arguments that end so are spent once their object is built.
_SPENT = ("name", "initializer", "input_tensor")
_DEPTH = 6
_LONGEST_WATCHED = 1024


class _Globals:
    """A function's globals, as attributes."""

    def __init__(self, function: types.FunctionType) -> None:
        self.__dict__ = function.__globals__


@functools.cache
def _arguments(cls: type) -> frozenset[str]:
    """Name what a library's class is made with. Its other attributes are its own bookkeeping."""
    own = users_classes(cls)
    methods = (vars(base).get("__init__") for base in cls.__mro__ if base not in own)
    names = {name for method in filter(inspect.isfunction, methods) for name in inspect.signature(method).parameters}
    return frozenset(prefix + name for name in names if not name.endswith(_SPENT) for prefix in ("", "_"))


def _contents(container: Any) -> list[object]:
    if isinstance(container, np.ndarray):
        return container.ravel().tolist()
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def is_same(now: object, noted: object) -> bool:
    return now is noted or (isinstance(now, PLAIN) and isinstance(noted, PLAIN) and bool(now == noted))


def _described(owner: Any) -> str:
    if isinstance(owner, type | types.ModuleType):
        return owner.__name__
    return title(owner) if is_a(owner, "fepipe", "Op") else type(owner).__name__


def _key(owner: object, name: str) -> Hashable:
    return id(vars(owner) if isinstance(owner, _Globals) else owner), name


class _Search:
    """Follows, from the roots, the arguments of libraries' objects and whatever the user's code names."""

    def __init__(self, roots: Sequence[object]) -> None:
        self._names = set(_ENTRY_POINTS)
        known = 0
        while known < len(self._names):  # Code that is found late may name a part of what was found early.
            known = len(self._names)
            self._walk(roots)

    def _walk(self, roots: Sequence[object]) -> None:
        # The owner, the attribute's name, and what a message calls it.
        self.attributes: list[tuple[object, str, str]] = []
        self.containers: list[tuple[object, str]] = []
        seen: dict[int, object] = {}
        level = [(root, "") for root in roots]
        for _ in range(_DEPTH):
            fresh = {id(value): (value, label) for value, label in level if id(value) not in seen}
            seen.update(fresh)
            level = [part for value, label in fresh.values() for part in self._parts(value, label)]

    def _watch(self, owner: object, name: str, label: str) -> tuple[object, str]:
        self.attributes.append((owner, name, label))
        return getattr(owner, name, None), label

    def _parts(self, value: Any, label: str) -> Iterable[tuple[object, str]]:
        if isinstance(value, types.FunctionType):
            return self._of_function(value)
        if isinstance(value, types.MethodType):
            return zip((value.__self__, value.__func__), repeat(label))
        if isinstance(value, functools.partial):
            return zip((value.func, value.args, value.keywords), repeat(label))
        if isinstance(value, property | staticmethod | classmethod):
            return [(value.fget if isinstance(value, property) else value.__func__, label)]
        if not isinstance(value, list | tuple | set | dict | np.ndarray):
            return self._of_object(value)
        if (value.size if isinstance(value, np.ndarray) else len(value)) > _LONGEST_WATCHED:
            return ()
        if not isinstance(value, tuple):
            self.containers.append((value, label))
        return zip(_contents(value), repeat(label))

    def _of_function(self, function: types.FunctionType) -> Iterator[tuple[object, str]]:
        if wrapped := getattr(function, "__wrapped__", None):
            yield wrapped, ""
        if is_library_file(function.__code__.co_filename):
            return
        names = dict.fromkeys(names_in(function.__code__))
        self._names.update(names)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():
                yield self._watch(cell, "cell_contents", repr(name))
        for name in filter(function.__globals__.__contains__, names):
            yield self._watch(_Globals(function), name, repr(name))
        yield function.__defaults__, f"a default of {function.__name__}"

    def _of_object(self, owner: Any) -> Iterator[tuple[object, str]]:
        own = getattr(owner, "__dict__", None)
        if own is None or (isinstance(owner, types.ModuleType) and is_library_file(own.get("__file__"))):
            return
        classes = users_classes(owner if isinstance(owner, type) else type(owner))
        members = {name: member for base in reversed(classes) for name, member in vars(base).items()}
        found = members if isinstance(owner, type) else {**members, **own}
        described = _described(owner)
        arguments = _arguments(owner.__class__)
        for name, value in found.items():
            if name not in self._names and name not in arguments:
                continue
            if value is members.get(name) and hasattr(type(value), "__get__"):
                yield value, ""
            else:
                yield self._watch(owner, name, f"{name!r} of {described}")


class Settings:
    """The values as they are now.

    Args:
        roots: the ops, layers and optimizers of a step.
        of_ops: attributes to watch whether or not any code names them.
        ignored: keys that `changes` has given.
    """

    def __init__(
        self, roots: Sequence[object], of_ops: Iterable[tuple[Declaration, str]], ignored: Collection[Hashable]
    ) -> None:
        search = _Search(roots)
        every = chain(search.attributes, ((op, name, f"{name!r} of {title(op)}") for op, name in of_ops))
        attributes = {_key(owner, name): (owner, name, label) for owner, name, label in every}
        self._attributes = {key: entry for key, entry in attributes.items() if key not in ignored}
        self._owners = [owner for owner, _, _ in self._attributes.values()]
        self._names = [name for _, name, _ in self._attributes.values()]
        self._containers = [
            (container, label, _contents(container))
            for container, label in search.containers
            if id(container) not in ignored
        ]
        self._arrays = [(each, each.tobytes()) for each, _, _ in self._containers if isinstance(each, np.ndarray)]
        held: list[Any] = [each for each, _, _ in self._containers if not isinstance(each, np.ndarray)]
        self._views = [*held, *(each.values() for each in held if isinstance(each, dict))]
        self._note()

    def _note(self) -> None:
        self._values, self._items = list(self._read()), list(chain.from_iterable(self._views))

    def _read(self) -> Iterator[object]:
        return map(getattr, self._owners, self._names, repeat(None))

    def _are_untouched(self) -> bool:
        """It runs at every step, so its loops stay in C."""
        items = list(chain.from_iterable(self._views))
        return (
            len(items) == len(self._items)
            and all(map(operator.is_, items, self._items))
            and all(map(operator.is_, self._read(), self._values))
            and all(array.tobytes() == noted for array, noted in self._arrays)
        )

    def changes(self) -> dict[Hashable, str]:
        """Name each value that is no longer the same, under a key that stands for its place."""
        if self._are_untouched():
            return {}
        pairs = zip(self._attributes.items(), self._read(), self._values, strict=True)
        changed = {key: label for (key, (_, _, label)), now, noted in pairs if not is_same(now, noted)}
        for container, label, noted in self._containers:
            now = _contents(container)
            if len(now) != len(noted) or not all(map(is_same, now, noted)):
                changed[id(container)] = label
        if not changed:  # Equal numbers have taken the place of some.
            self._note()
        return changed
