"""The Python values that a step may read. A graph holds them as constants, so it is out of date once one changes."""

import operator
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from fepipe.backends._setting_search import Place, contents, is_same


def _still_holds(place: Place, noted: object) -> bool:
    with suppress(Exception):  # It may be gone.
        return is_same(place.read(), noted)
    return False


def _is_own_attribute(place: Place) -> bool:
    held = getattr(place.owner, "__dict__", None)
    return not place.link.is_item and type(held) is dict and held.get(place.link.key, place) is place.read()


class Settings:
    """The values in some places and containers, as they are now. `ignored` has keys that `changes` has given."""

    def __init__(
        self, places: Iterable[Place], containers: Iterable[tuple[Any, str]], ignored: Collection[Hashable]
    ) -> None:
        distinct = {place.key: place for place in places if place.key not in ignored}.values()
        self._places = [(place, place.read()) for place in distinct]
        self._containers = [(each, label, contents(each)) for each, label in containers if id(each) not in ignored]
        self._arrays = [(each, each.tobytes()) for each, _, _ in self._containers if isinstance(each, np.ndarray)]
        held = [each for each, _, _ in self._containers if not isinstance(each, np.ndarray)]
        self._views = [*held, *(each.values() for each in held if isinstance(each, dict))]
        # Taking attributes straight from their dicts halves the cost to a small step.
        plain = {place.key: place for place in distinct if _is_own_attribute(place)}
        self._dicts = [vars(place.owner) for place in plain.values()]
        self._names = [str(place.link.key) for place in plain.values()]
        self._readers = [place.read for place in distinct if place.key not in plain]
        self._values = self._read()

    def _read(self) -> list[object]:
        attributes = map(dict.__getitem__, self._dicts, self._names)
        return [*attributes, *map(operator.call, self._readers), *chain.from_iterable(self._views)]

    def _are_untouched(self) -> bool:
        """It runs at every step, so its loops stay in C."""
        try:
            values = self._read()
        except Exception:
            return False
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            return False
        return not self._arrays or all(array.tobytes() == noted for array, noted in self._arrays)

    def changes(self) -> dict[Hashable, str]:
        """Name each value that is no longer the same, under a key that stands for its place."""
        if self._are_untouched():
            return {}
        changed = {place.key: place.label for place, noted in self._places if not _still_holds(place, noted)}
        for container, label, noted in self._containers:
            now = contents(container)
            if len(now) != len(noted) or not all(map(is_same, now, noted)):
                changed[id(container)] = label
        if not changed:  # Equal numbers have taken the place of some.
            self._values = self._read()
        return changed
