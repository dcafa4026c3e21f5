"""Find the Python values that a step may read, without running it."""

import functools
import inspect
import operator
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fepipe._core.files import is_library_file
from fepipe._core.keys import title
from fepipe._core.reads import Link, reads_of
from fepipe._core.users_code import users_classes
from fepipe._core.values import is_a

PLAIN = (int, float, str, np.number, np.bool_)
_CONTAINERS = (list, tuple, set, deque, dict, np.ndarray)
# Arguments that end so are spent once their object is built, or its place in the plan is settled.
_SPENT = ("name", "initializer", "input_tensor", "inputs", "outputs", "ds_id")
_DEPTH = 12
_MOST_ENTRIES = 1024
_UNKNOWN = object()


class Place(NamedTuple):
    """Where a value is held. `label` is what a message calls it."""

    owner: object
    link: Link
    read: Callable[[], object]
    label: str

    @property
    def key(self) -> Hashable:
        return id(self.owner), self.link


def is_same(now: object, noted: object) -> bool:
    return now is noted or (isinstance(now, PLAIN) and isinstance(noted, PLAIN) and bool(now == noted))


def contents(container: Any) -> list[object]:
    if isinstance(container, np.ndarray):
        return list(container.ravel().tolist())
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _entries(value: Any) -> int:
    return value.size if isinstance(value, np.ndarray) else len(value) if isinstance(value, _CONTAINERS) else 0


def _is_small(container: Any) -> bool:
    room = _MOST_ENTRIES - _entries(container)
    return room >= 0 and sum(map(_entries, contents(container))) <= room


@functools.cache
def _arguments(cls: type) -> frozenset[str]:
    """Name what a library's class is made with, and its layers. Its other attributes are its own bookkeeping."""
    own = users_classes(cls)
    methods = (vars(base).get("__init__") for base in cls.__mro__ if base not in own)
    names = {name for method in filter(inspect.isfunction, methods) for name in inspect.signature(method).parameters}
    return frozenset(prefix + name for name in (*names, "layers") if not name.endswith(_SPENT) for prefix in ("", "_"))


def _is_library(value: object) -> bool:
    return isinstance(value, types.ModuleType) and is_library_file(vars(value).get("__file__"))


def _members(owner: Any, name: Any) -> list[Any]:
    """List what the user's classes define under a name. All count, since a method may call `super()`."""
    classes = users_classes(owner if isinstance(owner, type) else owner.__class__)
    return [vars(base)[name] for base in classes if name in vars(base)]


def place_of(owner: Any, link: Link, label: str = "") -> Place:
    read: Callable[[], object]
    if link.is_item:
        read = (
            partial(owner.get, link.key) if isinstance(owner, Mapping) else partial(operator.getitem, owner, link.key)
        )
        return Place(owner, link, read, f"{label}[{link.key!r}]" if label else repr(link.key))
    kind = owner.__name__ if isinstance(owner, type | types.ModuleType) else type(owner).__name__
    described = title(owner) if is_a(owner, "fepipe", "Op") else kind
    return Place(owner, link, partial(getattr, owner, str(link.key), None), label or f"{link.key!r} of {described}")


class Search:
    """The user's code is followed along the paths that it reads.

    An object that is a root, or is handed on whole, may be read anywhere. Of such an object, the search takes the
    arguments of its library's classes, its methods that override theirs, and each name read of an unknown value.
    """

    places: list[Place]

    def __init__(self, roots: Sequence[object], methods: Iterable[str]) -> None:
        self._loose: set[object] = {"__call__", *methods}
        known = 0
        while known < len(self._loose):  # Code that is found late may name a part of what was found early.
            known = len(self._loose)
            self._walk(roots)
        # What the step's own code assigns is its state, unless that is a number, which may be set only once.
        self.places = [
            place for place in self.places if place.link.key not in self._stored or isinstance(place.read(), PLAIN)
        ]

    def _walk(self, roots: Sequence[object]) -> None:
        self.places = []
        self.containers: list[tuple[Any, str]] = []
        self._stored: set[str] = set()
        self._seen: dict[Hashable, object] = {}
        self._waiting: list[tuple[object, str]] = [(root, "") for root in roots]
        for _ in range(_DEPTH):
            level, self._waiting = self._waiting, []
            for value, label in level:
                if value is not None and not isinstance(value, PLAIN) and self._is_new(id(value), value):
                    self._take_whole(value, label)

    def _is_new(self, key: Hashable, kept: object) -> bool:
        is_new = key not in self._seen
        self._seen[key] = kept
        return is_new

    def _take_whole(self, value: Any, label: str) -> None:
        if isinstance(value, types.FunctionType):
            self._take_function(value)
        elif isinstance(value, types.MethodType) and _members(value.__self__, value.__name__):
            self._follow(value.__self__, [Link(value.__name__)], "")
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._waiting.append((value.__self__, label))
        elif isinstance(value, partial):
            self._waiting += [(part, label) for part in (value.func, *value.args, *value.keywords.values())]
        elif not isinstance(value, _CONTAINERS):
            self._take_object(value)
        elif _is_small(value):
            self.containers += [] if isinstance(value, tuple) else [(value, label)]
            self._waiting += [(item, label) for item in contents(value)]

    def _take_object(self, owner: Any) -> None:
        if _is_library(owner):
            return
        cls = owner if isinstance(owner, type) else owner.__class__
        own = users_classes(cls)
        defined = {name: member for base in own for name, member in vars(base).items()}
        bases = [base for base in cls.__mro__[:-1] if base not in own]
        held = dict.fromkeys(getattr(owner, "__dict__", ()) if own or cls is not owner else ())
        for name in held | defined:
            is_override = inspect.isfunction(defined.get(name)) and any(name in vars(base) for base in bases)
            if (
                name in self._loose
                or (name in held and name in _arguments(cls))
                or (is_override and name != "__init__")
            ):
                self._follow(owner, [Link(name)], "")

    def _take_function(self, function: Any, owner: object = _UNKNOWN) -> None:
        """`owner` is its `self`."""
        function = inspect.unwrap(function)
        if not inspect.isfunction(function) or is_library_file(function.__code__.co_filename):
            return
        if not self._is_new((id(function), id(owner)), owner):
            return
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        reads = reads_of(code)
        self._stored |= reads.stored
        for path in reads.paths:
            if path.is_global:
                self._follow(function.__globals__, [Link(path.root, True), *path.links], "")
            elif path.root in cells:
                self._follow(cells[path.root], [Link("cell_contents"), *path.links], repr(path.root))
            else:
                self._follow(owner if (path.root,) == code.co_varnames[:1] else _UNKNOWN, path.links, "")
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._waiting += [(value, f"a default of {function.__name__}") for value in defaults]

    def _follow(self, value: Any, links: Sequence[Link], label: str) -> None:
        for link in links:
            if _is_library(value):
                return
            if value is not _UNKNOWN:
                value, label = self._through(value, link, label)
            elif not link.is_item:
                self._loose.add(link.key)
        if value is not _UNKNOWN:
            self._waiting.append((value, label))

    def _through(self, owner: Any, link: Link, label: str) -> tuple[object, str]:
        members = [] if link.is_item else _members(owner, link.key)
        if code := [each for each in members if isinstance(each, types.FunctionType | property | classmethod)]:
            for each in code:
                self._take_function(getattr(each, "fget", None) or getattr(each, "__func__", each), owner)
            if link.key not in getattr(owner, "__dict__", ()) or isinstance(owner, type):
                return _UNKNOWN, ""
        # The path may lie in a branch that is never taken, and so lead nowhere.
        with suppress(Exception):
            is_named = link.is_item or isinstance(owner, types.CellType)
            place = place_of(owner, link, label if is_named else "")
            value = place.read()
            if is_same(place.read(), value):  # Otherwise it is made anew for each reader, as a method is.
                self.places.append(place)
            return value, place.label
        return _UNKNOWN, ""
