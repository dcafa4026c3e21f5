"""Make users' code repeat that draws from ordinary generators: find them, seed them, and put them back."""

import itertools
import pickle
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import ismemberdescriptor
from typing import Any

import numpy as np

from fepipe._core.blame import warn
from fepipe._core.stateful import Restore, StateDict, preserved
from fepipe._core.users_code import LONGEST_FOLLOWED, reachable_from, reachable_within

_PLAIN = frozenset((str, bytes, int, float, bool, type(None), np.ndarray))
_MOST_SEEDED = 1000


class _Seeding(threading.local):
    active = False
    latest: "tuple[int, Generators]" = (0, [])


_seeding = _Seeding()


def is_within_visit() -> bool:
    """Tell whether this thread is running a user's code on seeded generators."""
    return _seeding.active


@dataclass(frozen=True)
class _Access:
    """How to read, write and seed one kind of generator."""

    save: Callable[[Any], object]
    restore: Callable[[Any, Any], object]
    seed: Callable[[Any, int], object]


def _seed_generator(generator: np.random.Generator, seed: int) -> None:
    generator.bit_generator.state = type(generator.bit_generator)(seed).state


def _restore_legacy(generator: np.random.RandomState, state: StateDict) -> None:
    if state["bit_generator"] == "MT19937":  # NumPy reads the 624 words one by one, and far faster from a list.
        state = state | {"state": state["state"] | {"key": state["state"]["key"].tolist()}}
    generator.set_state(state)


_PYTHON = _Access(lambda g: g.getstate(), lambda g, state: g.setstate(state), lambda g, seed: g.seed(seed))
_LEGACY = _Access(lambda g: g.get_state(legacy=False), _restore_legacy, lambda g, seed: g.seed(seed >> 32))
_NUMPY = _Access(
    lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state), _seed_generator
)
_TORCH = _Access(
    lambda g: g.get_state().numpy(),
    # `torch.tensor` would put the state on the default device, and it must be on the CPU.
    lambda g, state: g.set_state(sys.modules["torch"].from_numpy(np.array(state))),
    lambda g, seed: g.manual_seed(seed),
)
_TF = _Access(lambda g: g.state.numpy(), lambda g, state: g.reset(state), lambda g, seed: g.reset_from_seed(seed))
_KERAS = _Access(
    lambda g: g.state.numpy(), lambda g, state: g.state.assign(state), lambda g, seed: g.state.assign([seed >> 33, 0])
)
_OF_FRAMEWORKS = {("torch", "Generator"): _TORCH, ("tensorflow", "Generator"): _TF, ("keras", "SeedGenerator"): _KERAS}

Generators = list[tuple[object, _Access]]


def _global_generators() -> Generators:
    # torchvision's transforms, and datasets written for a DataLoader, draw from torch's.
    torch_generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return [(np.random, _LEGACY), (random, _PYTHON), *([(torch_generator, _TORCH)] if torch_generator else [])]


def _access(value: object) -> _Access | None:
    if isinstance(value, np.random.Generator):
        return _NUMPY
    if isinstance(value, np.random.RandomState):
        return _LEGACY
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _PYTHON
    # The `__module__` of Cython's own types, which h5py's objects lead to, is not text.
    return _OF_FRAMEWORKS.get((str(type(value).__module__).partition(".")[0], type(value).__name__))


def _of_a_long_container(items: Collection[object], depth: int) -> list[object]:
    """Look into a spread of the items and one of each type, and then follow all of the types that held a generator."""
    spread = itertools.islice(items, 0, None, -(-len(items) // LONGEST_FOLLOWED))
    tried = [*spread, *dict(zip(map(type, items), items, strict=True)).values()]
    kinds = {type(item) for item in tried if any(map(_access, reachable_within(item, depth, _parts)))}
    return [item for item in items if type(item) in kinds] if kinds else []


def _parts(value: object, depth: int) -> list[object]:
    if type(value) in _PLAIN or _access(value) or str(getattr(value, "__module__", "")).startswith("fepipe._core"):
        return []
    if isinstance(value, list | tuple | dict | deque):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(items) <= LONGEST_FOLLOWED else _of_a_long_container(items, depth)
    bases = [vars(base) for base in type(value).__mro__ if base.__module__ != "builtins"]
    slots = (part for base in bases if "__slots__" in base for part in base.values() if ismemberdescriptor(part))
    # An installed class is not searched like the user's, but it may hold a generator itself.
    shared = (part for base in bases for part in base.values() if not callable(part) and _access(part))
    return [*reachable_from(value), *shared, *(getattr(value, slot.__name__, None) for slot in slots)]


def private_generators(owner: object, depth: int = 5) -> Generators:
    """Find the generators that an op or dataset made for itself."""
    found = [(value, access) for value in reachable_within(owner, depth, _parts) if (access := _access(value))]
    if len(found) > _MOST_SEEDED:
        warn(
            f"{type(owner).__name__} holds {len(found):,} random generators, too many to seed for every sample, so its "
            "random numbers cannot be replayed and depend on the workers. Use one generator: it is seeded per sample."
        )
        return []
    return found


class RandomGenerators:
    """The state of the global generators, and of these private ones."""

    def __init__(self, private: Iterable[tuple[object, _Access]] = ()) -> None:
        self._private = list(private)

    def snapshot(self) -> Restore:
        generators = _global_generators() + self._private
        saved = [(generator, access, access.save(generator)) for generator, access in generators]
        was_active = _seeding.active

        def restore() -> None:
            _seeding.active = was_active
            for generator, access, state in saved:
                access.restore(generator, state)

        return restore


def seed_generators(rng_key: int, private: Generators) -> None:
    """Seed the generators for one call of a user's code. Use it inside `preserved(RandomGenerators(...))`."""
    _seeding.active = True
    _seeding.latest = rng_key, private
    # The global ones come last, since their number depends on whether this process has imported torch.
    for generator, access in private + _global_generators():
        # A step of a full-period congruential generator, so that no two of them run in step.
        rng_key = (rng_key * 6364136223846793005 + 1442695040888963407) % 2**64
        access.seed(generator, rng_key)


class DrawsApart:
    """Draws that go on from one block to the next, whatever is drawn in between, and leave the generators as they were.

    The global generators start from `rng_key`, and the private ones from where they are.
    """

    def __init__(self, rng_key: int, private: Generators) -> None:
        self._generators = RandomGenerators(private)
        self._go_on: Restore = lambda: seed_generators(rng_key, [])

    @contextmanager
    def drawing(self) -> Iterator[None]:
        with preserved(self._generators):
            self._go_on()
            yield
            self._go_on = self._generators.snapshot()


def drawn_since_seeding() -> bool:
    """Tell whether any generator has been used since the last `seed_generators`."""

    def states() -> list[bytes]:
        saved = (access.save(generator) for generator, access in _global_generators() + _seeding.latest[1])
        return [pickle.dumps(state) for state in saved]

    now = states()
    seed_generators(*_seeding.latest)
    return now != states()
