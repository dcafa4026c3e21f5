"""Put back what users' ops and layers note on themselves while they run, such as a list of losses."""

import copy
import types
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from fepipe._core.files import is_library_file
from fepipe._core.stateful import Restore
from fepipe._core.users_code import users_classes
from fepipe.backends._registry import framework_tensors

_PLAIN = (type(None), int, float, str, list, dict, set, deque, tuple, np.ndarray, np.generic)
_LARGEST_ARRAY = 2**20


def _is_note(value: object) -> bool:
    return isinstance(value, _PLAIN) or framework_tensors(value) is not None


def _names_in(methods: Iterable[object]) -> set[str]:
    return {name for each in methods if isinstance(each, types.FunctionType) for name in each.__code__.co_names}


def _users_names(owner: object) -> set[str]:
    """Name the attributes that the user's code may set, less those that come with weights that are yet to be made."""
    methods = [(name, method) for cls in users_classes(type(owner)) for name, method in vars(cls).items()]
    builders = ("build",) if getattr(owner, "built", None) is False else ("initialize_parameters",)
    public = {name for name in vars(owner) if not name.startswith("_")}
    built = _names_in(method for name, method in methods if name in builders)
    return (public | _names_in(method for _, method in methods)) - built - {"built"}


def _keep_contents(value: Any, stack: ExitStack) -> None:
    if isinstance(value, list | dict | set | deque) and type(value).__module__ in ("builtins", "collections"):
        stack.callback(value.update if isinstance(value, dict | set) else value.extend, copy.copy(value))
        stack.callback(value.clear)
        return
    if (tensors := framework_tensors(value)) is not None:
        # A torch tensor on the CPU shares its array's memory. Some kinds have no array, and a graph's have no size.
        with suppress(Exception):
            value = tensors.to_numpy(value) if np.prod(value.shape) <= _LARGEST_ARRAY else value
    if isinstance(value, np.ndarray) and value.flags.writeable and value.size <= _LARGEST_ARRAY:
        stack.callback(np.copyto, value, value.copy())


def _put_back(live: dict[str, object], before: dict[str, object], names: set[str]) -> None:
    for name in (name for name in names if name in live and _is_note(live[name])):
        if name in before:
            live[name] = before[name]
        else:
            del live[name]


class UsersGlobals:
    """The global variables and class attributes that users' functions and methods name, if they hold notes."""

    def __init__(self, owners: Iterable[object]) -> None:
        owners = list(owners)
        self._classes = {cls for kind in set(map(type, owners)) for cls in users_classes(kind)}
        functions = (each for each in owners if isinstance(each, types.FunctionType))
        self._functions = [each for each in functions if not is_library_file(each.__code__.co_filename)]

    def snapshot(self) -> Restore:
        stack = ExitStack()
        for cls in (*self._classes, None):
            members = {} if cls is None else vars(cls)
            methods = [each for each in members.values() or self._functions if isinstance(each, types.FunctionType)]
            names = _names_in(methods)
            for name, value in members.items():
                if name in names and _is_note(value):
                    stack.callback(setattr, cls, name, value)
                    _keep_contents(value, stack)
            for live in {id(each.__globals__): each.__globals__ for each in methods}.values():
                stack.callback(_put_back, live, dict(live), names)
                for name in names & live.keys():
                    if isinstance(live[name], list | dict | set | deque):
                        _keep_contents(live[name], stack)
        return stack.close


class UsersAttributes:
    """Attributes that hold anything richer than a note, such as layers made on first use, stay as they become."""

    def __init__(self, owners: Iterable[object]) -> None:
        self._owners = [owner for owner in owners if users_classes(type(owner))]

    def snapshot(self) -> Restore:
        stack = ExitStack()
        for owner in self._owners:
            live = vars(owner)
            names = _users_names(owner)
            stack.callback(_put_back, live, dict(live), names)
            for name in names & live.keys():
                _keep_contents(live[name], stack)
        return stack.close


class UsersClosures:
    """The variables that users' functions have closed over, if they hold notes."""

    def __init__(self, functions: Iterable[object]) -> None:
        own = (
            f for f in functions if isinstance(f, types.FunctionType) and not is_library_file(f.__code__.co_filename)
        )
        self._cells = [cell for function in own for cell in function.__closure__ or ()]

    def snapshot(self) -> Restore:
        stack = ExitStack()
        for cell in self._cells:
            with suppress(ValueError):  # The cell is empty.
                if _is_note(value := cell.cell_contents):
                    stack.callback(setattr, cell, "cell_contents", value)
                    _keep_contents(value, stack)
        return stack.close
