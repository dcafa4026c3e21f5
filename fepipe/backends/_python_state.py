"""What a step keeps in Python, and a graph would freeze: its ops' plain attributes, and ordinary random generators."""

import pickle
import random
from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fepipe._core.generators import Generators, RandomGenerators
from fepipe._core.reads import Link
from fepipe._core.stateful import Attributes, Restore, preserved
from fepipe._core.users_code import users_classes
from fepipe.backends._setting_search import PLAIN, Place, Search, place_of
from fepipe.backends._settings import Settings


@contextmanager
def _new_generators() -> Iterator[list[int]]:
    """Yield a list that grows when NumPy asks the system for a seed, as `default_rng()` does."""
    asked: list[int] = []
    source: Any = np.random.bit_generator
    with preserved(Attributes(source, "randbits")):
        if (original := getattr(source, "randbits", None)) is not None:
            source.randbits = lambda count: asked.append(count) or original(count)  # type: ignore[func-returns-value]
        yield asked


def _draws(private: Generators) -> bytes:
    states = [access.save(generator) for generator, access in private]
    return pickle.dumps([np.random.get_state(), random.getstate(), *states])


class PythonState:
    """`trains` tells whether the step may use its models' optimizers."""

    def __init__(self, ops: Sequence[Any], find_generators: Callable[[], Generators], trains: bool = False) -> None:
        self.trains = trains
        self._ops = ops
        self._find_generators = find_generators

    def _plain_attributes(self) -> list[tuple[Any, str, object]]:
        return [
            (op, name, value)
            for op in self._ops
            for name, value in ChainMap(vars(op), *(dict(vars(base)) for base in users_classes(type(op)))).items()
            if isinstance(value, PLAIN) and not name.startswith("__")
        ]

    def _plain_places(self) -> list[Place]:
        return [place_of(op, Link(name)) for op, name, _ in self._plain_attributes()]

    def settings(self, parts: Sequence[object], ignored: Collection[Hashable]) -> Settings:
        """Note all that the ops and these other parts of the step may read."""
        methods = [method for op in self._ops if isinstance(method := getattr(op, "method", None), str)]
        search = Search([*self._ops, *parts], methods)
        return Settings([*search.places, *self._plain_places()], search.containers, ignored)

    def snapshot(self) -> Restore:
        attributes = self._plain_attributes()
        restore_generators = RandomGenerators(self._find_generators()).snapshot()

        def restore() -> None:
            restore_generators()
            for op, name, value in attributes:
                vars(op)[name] = value

        return restore

    @contextmanager
    def changes(self) -> Iterator[list[str]]:
        """Yield a list, which at the end of the block says what the block has done to the state."""
        settings = Settings(self._plain_places(), (), ())
        found: list[str] = []
        private = self._find_generators()
        before = _draws(private)
        with _new_generators() as made:
            yield found
        if made or _draws(private) != before:
            found.append("it takes random numbers from NumPy or Python. keras.random works in a graph")
        if setting := next(iter(settings.changes().values()), None):
            found.append(f"it changes {setting}. A keras.Variable works in a graph")
