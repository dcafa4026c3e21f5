"""What both adapters do alike."""

import copy
import functools
import importlib
import operator
import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from fepipe._core.cluster import this_rank
from fepipe._core.values import map_leaves
from fepipe.backends._protocol import Backend, LayerWrapper, Restore
from fepipe.errors import CheckpointError, ConfigError

# A model that makes weights on its first call has this attribute until then: the seed that they are drawn from.
LAZY_SEED = "_fepipe_lazy_seed"


def private_part(release: str, owner: Any, path: str) -> Any:
    """Follow a dotted path from an object, or from the module of that name, that a later `release` may have dropped."""
    try:
        return operator.attrgetter(path)(importlib.import_module(owner) if isinstance(owner, str) else owner)
    except (ImportError, AttributeError):
        raise ConfigError(
            f"fepipe needs {path}, which {release} lacks. Upgrade fepipe, or install an earlier release."
        ) from None


def parse_device(name: str | None, gpus: int, why_no_gpu: Callable[[], str]) -> int | None:
    """Return the number of the GPU that a name stands for, or None for the CPU."""
    match = re.fullmatch(r"(cpu|cuda|gpu|mps|auto)(?::(\d+))?", str(name or "auto").lower())
    if match is None:
        raise ConfigError(f"The device must be 'cpu', 'cuda', 'cuda:N' or 'mps', but is {name!r}.")
    if match[1] == "cpu" or (match[1] == "auto" and not gpus):
        return None
    if match[2] is None and gpus:
        return this_rank().local % gpus
    if int(match[2] or 0) >= gpus:
        reason = f"there {'is only 1 GPU' if gpus == 1 else f'are only {gpus} GPUs'}" if gpus else why_no_gpu()
        raise ConfigError(f"The device {name!r} is not available: {reason}. Choose 'cpu', or see `fepipe env`.")
    return int(match[2] or 0)


def map_within(function: Callable[[Any], Any], value: Any) -> Any:
    """Like `map_leaves`, but keep the type of a model's own kind of dict, whose entries may be read as attributes."""
    if isinstance(value, MutableMapping) and type(value) is not dict:
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = map_within(function, item)
        return mapped
    if type(value) is dict:
        return {key: map_within(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_within(function, item) for item in value)
    return map_leaves(function, value)


@contextmanager
def replacing_methods(name: str, wrappers: Sequence[tuple[Any, LayerWrapper]]) -> Iterator[None]:
    """Shadow a method on each layer for the length of the block, past the frameworks' own `__setattr__`."""
    with ExitStack() as stack:
        for layer, wrapper in wrappers:
            original = getattr(layer, name)
            if name in vars(layer):
                stack.callback(object.__setattr__, layer, name, original)
            else:
                stack.callback(object.__delattr__, layer, name)
            object.__setattr__(layer, name, functools.update_wrapper(functools.partial(wrapper, original), original))
        yield


def require_same_entries(shapes: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    """Name the differences between a model's tensors, given by shape or None for any, and stored ones."""
    differences = [f"{name} is new" for name in shapes if name not in state]
    differences += [f"{name} is gone" for name in state if name not in shapes]
    differences += [
        f"{name} was {np.shape(state[name])} and is {tuple(shape)}"
        for name, shape in shapes.items()
        if name in state and shape is not None and np.shape(state[name]) != tuple(shape)
    ]
    if differences:
        more = f", and {len(differences) - 5} more" if len(differences) > 5 else ""
        raise CheckpointError(f"The model has changed: {', '.join(differences[:5])}{more}.")


def saved_variables(backend: Backend, variables: Sequence[Any]) -> Restore:
    """Copy variables, and return what puts them back. It works inside a graph."""
    copies = [backend.copy(variable) for variable in variables]

    def restore() -> None:
        for variable, value in zip(variables, copies, strict=True):
            backend.assign(variable, value)

    return restore
