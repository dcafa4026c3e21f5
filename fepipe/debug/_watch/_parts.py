"""Cut a recorded step into the ops that a Network would have, and name their keys as the script does."""

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from fepipe.backends._programs import Call, Value, calls_behind

_ADDING = ("add", "add_", "__add__", "__iadd__", "__radd__")
_RESHAPING = re.compile(
    r"view|reshape|flatten|ravel|(un)?squeeze|expand|permute|transpose|t|contiguous|clone|detach|__get(item)?__"
    r"|to|type|cpu|cuda|float|double|half|long|int|cast|convert_to_tensor|expand_?dims|identity"
)


class Part(NamedTuple):
    calls: list[Call]
    given: list[Value]
    made: list[Value]


def is_data(value: Value) -> bool:
    """A single number from outside is a setting of the step."""
    return value.call is None and not value.is_weight and len(value.shape) > 0


def _terms(loss: Value) -> list[Value]:
    """List the numbers that are added up on the last stretch of the way to a loss."""
    terms = []
    waiting = [loss]
    while waiting:
        call = waiting.pop().call
        inputs = [] if call is None else call.inputs or []
        if call is not None and call.kind == "other" and all(prod(each.shape) == 1 for each in inputs):
            terms += inputs if call.name in _ADDING and len(inputs) > 1 else []
            waiting += inputs
    return terms


def _cuts(calls: Sequence[Call], losses: Sequence[Value]) -> set[Value]:
    """Choose the values that get a key: those around each model and each known loss, and the terms of a sum."""
    cuts = {*losses, *(term for loss in losses for term in _terms(loss))}
    learned: set[Value] = set()
    for call in calls:
        inputs = call.inputs or []
        if call.kind == "model":
            cuts.update(inputs, call.outputs)
        elif call.kind == "loss":
            cuts.update(call.outputs, (value for value in inputs if value in learned or not _is_reshaped(value)))
        if call.kind == "model" or not learned.isdisjoint(inputs):
            learned.update(call.outputs)
    return {value for value in cuts if value.call is not None}


def _is_reshaped(value: Value) -> bool:
    """Tell whether it is one piece of the batch in another shape or dtype, which the checks then know as its target."""
    size = prod(value.shape)
    while value.call is not None and len(value.call.inputs or ()) == 1 and prod(value.shape) == size:
        if not _RESHAPING.fullmatch(value.call.name.removesuffix("_as").lower()):
            return False
        value = (value.call.inputs or [])[0]
    return value.call is None and prod(value.shape) == size


def parts_of(calls: Sequence[Call], losses: Sequence[Value]) -> list[Part]:
    cuts = _cuts(calls, losses)
    parts = []
    for call in calls:
        if made := [value for value in call.outputs if value in cuts]:
            own = [*calls_behind(call.inputs or (), cuts), call]
            read = (value for each in own for value in each.inputs or ())
            parts.append(Part(own, list(dict.fromkeys(v for v in read if v in cuts or is_data(v))), made))
    return parts


def _expression(value: Value, names: Mapping[int, str]) -> str:
    """Write a value that has no name as the call that makes it."""
    call = value.call
    if call is None:
        return "input"
    first = next(iter(call.inputs or ()), None)
    function = names.get(id(call.function), call.name) if call.is_layer else call.name.strip("_")
    return f"{function}({first.name if first and first.name else '...'})"


def keys_of(parts: Sequence[Part], losses: Sequence[Value], names: Mapping[int, str]) -> dict[Value, str]:
    keys: dict[Value, str] = {}
    for value in (value for part in parts for value in (*part.given, *part.made) if value not in keys):
        name = value.name or ("loss" if value in losses else _expression(value, names))
        numbered = (name, *(f"{name} ({number})" for number in range(2, len(keys) + 3)))
        keys[value] = next(key for key in numbered if key not in keys.values())
    return keys
