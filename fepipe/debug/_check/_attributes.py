"""Put back what users' ops and layers note on themselves while they run, such as a list of losses."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from fepipe._core.seeds import users_classes
from fepipe.backends._registry import framework_tensors


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str | list | dict | set | deque | tuple)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)


@contextmanager
def attributes_kept(owners: Iterable[Any]) -> Iterator[None]:
    """Attributes that hold anything richer, such as layers that were made on first use, stay as they become."""
    users = [owner for owner in owners if users_classes(type(owner))]
    saved = [(vars(owner), dict(vars(owner))) for owner in users]
    containers = [
        (value, copy.copy(value))
        for _, before in saved
        for name, value in before.items()
        if type(value) in (list, dict, set, deque) and not name.startswith("_")
    ]
    try:
        yield
    finally:
        for container, contents in containers:
            _refill(container, contents)
        for live, before in saved:
            for name, value in list(live.items()):
                is_note = _is_plain(value) or framework_tensors(value) is not None
                if is_note and not name.startswith("_") and name != "built" and name in before:
                    live[name] = before[name]
