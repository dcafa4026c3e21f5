"""The rules that Sometimes, OneOf, Repeat and Fuse share between NumpyOps and TensorOps."""

import inspect
import math
from collections.abc import Callable, Sequence

import numpy as np

from fepipe._core import checks
from fepipe._core.keys import title, to_list
from fepipe.errors import ConfigError
from fepipe.ops._op import Op
from fepipe.ops._runner import OpT, declared_ops
from fepipe.schedule import Scheduler


def members(wrapper: Op, ops: object, base: type[OpT]) -> list[OpT]:
    """Check the ops to be wrapped: at least one, of the right family, and agreed on where they run."""
    name = type(wrapper).__name__
    if any(isinstance(op, list | tuple) for op in to_list(ops)):
        raise ConfigError(f"{name} takes single ops, but was given a list. To run several as one, use Fuse([...]).")
    found: list[OpT] = []
    advice = f"fepipe.ops.numpyop and fepipe.ops.tensorop each have their own {name}; use the other one."
    for op in declared_ops(ops, base, name, advice):
        if isinstance(op, Scheduler):
            raise ConfigError(f"A Scheduler cannot stand inside {name}. Schedule the whole {name} instead.")
        found.append(op)
        require_agreement(wrapper, found[0], op, "mode", "ds_id")
    if not found:
        raise ConfigError(f"{name} needs at least one op.")
    return found


def require_agreement(wrapper: Op, first: Op, other: Op, *attributes: str) -> None:
    for attribute in attributes:
        if set(getattr(first, attribute)) != set(getattr(other, attribute)):
            raise ConfigError(
                f"The ops of a {type(wrapper).__name__} must agree on {attribute}, but {title(first)} has "
                f"{sorted(getattr(first, attribute))} and {title(other)} has {sorted(getattr(other, attribute))}."
            )


def distinct(*lists: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(key for keys in lists for key in keys))


def require_no_removal(wrapper: Op, op: Op) -> None:
    if op.removed_keys():
        raise ConfigError(
            f"{title(op)} deletes {list(op.removed_keys())} inside {type(wrapper).__name__}, so the keys would depend "
            "on how often it runs. Put the Delete after it."
        )


def chain_keys(ops: Sequence[Op]) -> tuple[list[str], list[str], list[str]]:
    """Return what a chain of ops reads from outside, what it leaves written, and which outside keys it deletes."""
    inputs: list[str] = []
    outputs: list[str] = []
    removed: list[str] = []
    for op in ops:
        for key in op.inputs:
            if key in removed:
                raise ConfigError(f"{title(op)} reads {key!r}, which an earlier op of the same Fuse deletes.")
        inputs = distinct(inputs, [key for key in op.inputs if key not in outputs])
        outputs = [key for key in distinct(outputs, op.outputs) if key not in op.removed_keys()]
        removed = [key for key in distinct(removed, op.removed_keys()) if key not in outputs]
    return inputs, outputs, [key for key in removed if key in inputs]


def temporary_keys(ops: Sequence[Op]) -> list[str]:
    """List the keys that a chain makes and deletes again. One outside that bears such a name must be left alone."""
    inputs, outputs, _ = chain_keys(ops)
    return [key for op in ops for key in op.removed_keys() if key not in (*inputs, *outputs)]


def thresholds(probs: Sequence[float] | None, count: int) -> np.ndarray:
    """Return the points in (0, 1) at which a uniform draw passes from one op to the next."""
    if probs is None:
        return np.arange(1, count) / count
    shares = checks.shares("probs", probs, count, "ops")
    return np.cumsum(shares, dtype=np.float64)[:-1] / sum(shares)


def repeat_rule(repeat: int | Callable[..., object], max_iter: int | None) -> tuple[float, list[str]]:
    """Return the most turns that a Repeat takes, and the keys that its condition reads."""
    limit = math.inf if max_iter is None else checks.whole_number("max_iter", max_iter)
    if not callable(repeat):
        return min(checks.whole_number("repeat", repeat), limit), []
    parameters = inspect.signature(repeat).parameters.values()
    return limit, [parameter.name for parameter in parameters if parameter.default is parameter.empty]
