"""Where a run's seed comes from, and how users' code that draws from ordinary generators is made to repeat."""

import functools
import os
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fepipe._core.cluster import job_name, this_rank
from fepipe._core.draws import stream_of
from fepipe._core.files import is_library_file

_deterministic_seed: int | None = None
_loose_streams = random.Random()


@dataclass(frozen=True)
class SampleRef:
    """The name of one visit to one sample. With the Pipeline's seed, it fixes every random draw of that visit.

    Attributes:
        fit: how many calls of `fit` came before.
        position: the visit's number within the epoch, from 0, counted before any filter.
        index: the sample's place in its dataset.
        path: the file that the sample names, if it names one.
        other_paths: any further files that it names, such as a mask.
    """

    mode: str
    ds_id: str
    fit: int
    epoch: int
    position: int
    index: int
    path: str | None = field(default=None, compare=False)
    other_paths: tuple[str, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        dataset = f"{self.mode} data" + (f" {self.ds_id!r}" if self.ds_id else "")
        file = f", file{'s' * bool(self.other_paths)} {', '.join([self.path, *self.other_paths])}" if self.path else ""
        return f"sample {self.index} of the {dataset} (epoch {self.epoch}, position {self.position}{file})"


def set_deterministic_seed(seed: int) -> None:
    global _deterministic_seed
    _deterministic_seed = seed
    seed_globally(seed)


def seed_globally(seed: int) -> None:
    _loose_streams.seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def deterministic_seed() -> int | None:
    return _deterministic_seed


def shared_generator() -> Any:
    """Return Python's global generator, or one that all ranks of a job have alike if nothing has seeded that."""
    return random if _deterministic_seed is not None or this_rank().count == 1 else random.Random(job_name())


def fresh_seed() -> int:
    return int.from_bytes(os.urandom(4)) >> 1


class _Visit(threading.local):
    active = False
    seeded: tuple[int, Any] = (0, [])


_visit = _Visit()


def loose_stream(seed: int | None = None) -> int:
    """Return a stream for an op that is run by hand. Within a user's op it follows from that op's visit."""
    if seed is not None:
        return stream_of("seed", int(seed))
    return (random if _visit.active else _loose_streams).getrandbits(64)


@dataclass(frozen=True)
class _Access:
    """How to read, write and seed one kind of generator."""

    save: Callable[[Any], Any]
    restore: Callable[[Any, Any], Any]
    seed: Callable[[Any, int], Any]


def _seed_generator(generator: np.random.Generator, seed: int) -> None:
    generator.bit_generator.state = type(generator.bit_generator)(seed).state


_PYTHON = _Access(lambda g: g.getstate(), lambda g, state: g.setstate(state), lambda g, seed: g.seed(seed))
_LEGACY = _Access(
    lambda g: g.get_state(legacy=False), lambda g, state: g.set_state(state), lambda g, seed: g.seed(seed >> 32)
)
_NUMPY = _Access(
    lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state), _seed_generator
)
_TORCH = _Access(
    lambda g: g.get_state().numpy(),
    lambda g, state: g.set_state(sys.modules["torch"].tensor(state)),
    lambda g, seed: g.manual_seed(seed),
)
_TF = _Access(lambda g: g.state.numpy(), lambda g, state: g.reset(state), lambda g, seed: g.reset_from_seed(seed))
_KERAS = _Access(
    lambda g: g.state.numpy(), lambda g, state: g.state.assign(state), lambda g, seed: g.state.assign([seed >> 33, 0])
)
_OF_FRAMEWORKS = {("torch", "Generator"): _TORCH, ("tensorflow", "Generator"): _TF, ("keras", "SeedGenerator"): _KERAS}

Generators = list[tuple[Any, _Access]]


def _global_generators() -> Generators:
    # torchvision's transforms, and datasets written for a DataLoader, draw from torch's.
    torch_generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return [(np.random, _LEGACY), (random, _PYTHON), *([(torch_generator, _TORCH)] if torch_generator else [])]


def _access(value: Any) -> _Access | None:
    if isinstance(value, np.random.Generator):
        return _NUMPY
    if isinstance(value, np.random.RandomState):
        return _LEGACY
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _PYTHON
    # The `__module__` of Cython's own types, which h5py's objects lead to, is not text.
    return _OF_FRAMEWORKS.get((str(type(value).__module__).partition(".")[0], type(value).__name__))


def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """List the globals and attributes that code names, also in the functions and comprehensions inside it."""
    inner = (
        name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names_in(constant)
    )
    return (*code.co_names, *inner)


def users_classes(cls: type) -> list[type]:
    """List those of a class and its bases that are not from a library."""
    # In a worker, a class that came by value has no module.
    modules = ((base, sys.modules.get(base.__module__)) for base in cls.__mro__)
    return [
        base
        for base, module in modules
        if module is None or base.__module__ == "__main__" or not is_library_file(getattr(module, "__file__", None))
    ]


def reachable_from(value: Any) -> list[Any]:
    """List what an object's code can name directly: attributes, closed-over variables, globals and defaults."""
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        names = _names_in(value.__code__)
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        for module in (*cells, *used):
            if isinstance(module, types.ModuleType) and not is_library_file(vars(module).get("__file__")):
                used += [vars(module)[name] for name in names if name in vars(module)]
        return [*cells, *used, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, list | tuple | dict):
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= 64 else []
    if isinstance(value, type | types.ModuleType):
        return []
    methods = [getattr(type(value), name, None) for name in ("forward", "forward_batch", "__getitem__", "__call__")]
    shared = [part for base in users_classes(type(value)) for _, part in sorted(vars(base).items())]
    return [*getattr(value, "__dict__", {}).values(), *methods, *shared]


def private_generators(owner: Any, depth: int = 5) -> Generators:
    """Find the generators that an op or dataset made for itself."""
    found: Generators = []
    seen: dict[int, Any] = {}
    level = [owner]
    for _ in range(depth + 1):
        following = []
        for value in level:
            if id(value) in seen or str(getattr(value, "__module__", "")).startswith("fepipe._core"):
                continue
            seen[id(value)] = value
            if access := _access(value):
                found.append((value, access))
            else:
                following += reachable_from(value)
        level = following
    return found


@contextmanager
def generators_kept(private: Iterable[tuple[Any, _Access]] = ()) -> Iterator[None]:
    """Put the global generators, and these private ones, back as they were."""
    saved = [(generator, access, access.save(generator)) for generator, access in [*_global_generators(), *private]]
    outer = _visit.active
    try:
        yield
    finally:
        _visit.active = outer
        for generator, access, state in saved:
            access.restore(generator, state)


def seed_generators(stream: int, private: Generators) -> None:
    """Seed the generators for one call of a user's code. Use it inside `generators_kept`."""
    _visit.active, _visit.seeded = True, (stream, private)
    # The global ones come last, since their number depends on whether this process has imported torch.
    for generator, access in private + _global_generators():
        # A step of a full-period congruential generator, so that no two of them run in step.
        stream = (stream * 6364136223846793005 + 1442695040888963407) % 2**64
        access.seed(generator, stream)


def drawn_since_seeding() -> bool:
    """Tell whether any generator has been used since the last `seed_generators`."""

    def states() -> list[bytes]:
        saved = (access.save(generator) for generator, access in _global_generators() + _visit.seeded[1])
        return [pickle.dumps(state) for state in saved]

    now = states()
    seed_generators(*_visit.seeded)
    return now != states()
