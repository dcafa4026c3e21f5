"""How a script made its loss: the calls of models and functions that lead to it, in a form that can be run again."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

from fepipe.backends._tensors import Tensor


@dataclass(slots=True, eq=False)
class Value:
    """A tensor: a result of `call`, or else one that came from outside, which `tensor` then holds.

    Attributes:
        name: the script's own for it, if one is known.
        is_weight: it is a weight that the script uses outside any layer.
        needs_gradient: the script differentiates by it, or through it.
    """

    shape: tuple[int, ...]
    call: "Call | None" = None
    tensor: Tensor = None
    name: str | None = None
    is_weight: bool = False
    needs_gradient: bool = False


@dataclass(slots=True, eq=False)
class Call:
    """One call of a layer that no other layer made, or of a function of the framework's.

    Attributes:
        number: rises in the order of the calls.
        function: the layer, for a layer.
        arguments: the positional and the keyword ones, as `taken_apart` gives them.
        inputs: the tensors among the arguments. None where they were not recorded, or have been let go.
        kind: "model" for a layer with weights, "loss" for one of the framework's losses, and otherwise "other".
        is_layer: `function` is a layer, with weights or without.
        run: calls the function again with the arguments, as the script did: in its precision, for one.
        random_state: the framework's before the call, if the call may draw.
    """

    number: int
    function: Any
    name: str
    arguments: object
    inputs: list[Value] | None
    source: str | None
    kind: str = "other"
    is_layer: bool = False
    run: Callable[["Call", Any, Sequence[Tensor]], list[Tensor]] | None = None
    random_state: object = None
    outputs: list[Value] = field(default_factory=list)


@dataclass(slots=True)
class _Slot:
    place: int


@dataclass(slots=True)
class _Container:
    kind: type
    items: Any


_PLAIN = frozenset({int, float, bool, str, type(None)})


def taken_apart(value: object, is_tensor: Callable[[object], bool], tensors: list[Tensor]) -> object:
    """Move the tensors within nested tuples, lists and dicts to a list, and return the frame that is left."""
    if is_tensor(value):
        tensors.append(value)
        return _Slot(len(tensors) - 1)
    if isinstance(value, (tuple, list)):
        items = []
        for item in value:
            items.append(item if type(item) in _PLAIN else taken_apart(item, is_tensor, tensors))
        return _Container(type(value), items)
    if isinstance(value, (dict, Mapping)):
        entries = {}
        for key, item in value.items():
            entries[key] = item if type(item) in _PLAIN else taken_apart(item, is_tensor, tensors)
        return _Container(type(value), entries)
    return value


def put_together(frame: object, tensors: Sequence[Tensor]) -> Any:
    if isinstance(frame, _Slot):
        return tensors[frame.place]
    if not isinstance(frame, _Container):
        return frame
    if isinstance(frame.items, dict):
        return frame.kind({key: put_together(item, tensors) for key, item in frame.items.items()})
    items = [put_together(item, tensors) for item in frame.items]
    return frame.kind(*items) if hasattr(frame.kind, "_fields") else frame.kind(items)


def keys_of_slots(frame: object, key: str | None = None) -> dict[int, str]:
    """Return the key or keyword that each tensor stands under, by its place, for those that have one."""
    if isinstance(frame, _Slot):
        return {} if key is None else {frame.place: key}
    if not isinstance(frame, _Container):
        return {}
    items = frame.items.items() if isinstance(frame.items, dict) else ((None, item) for item in frame.items)
    named = (keys_of_slots(item, own if isinstance(own, str) else None) for own, item in items)
    return {place: name for each in named for place, name in each.items()}


class IncompleteError(Exception):
    """A part of the way to a value was not recorded."""


def calls_behind(values: Iterable[Value], known: Collection[Value] = ()) -> list[Call]:
    """List the calls that make these values from the known ones and from outside ones, in their order."""
    found: set[Call] = set()
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if value.call is None or value.call in found or value in known:
            continue
        if value.call.inputs is None:
            where = f" before {value.call.source}" if value.call.source else ""
            raise IncompleteError(f"a part of the step{where} cannot be run again")
        found.add(value.call)
        waiting += value.call.inputs
    return sorted(found, key=lambda call: call.number)


def outside_values(calls: Iterable[Call]) -> list[Value]:
    return list(dict.fromkeys(value for call in calls for value in call.inputs or () if value.call is None))


def copy_of(value: Value, copy_tensor: Callable[[Tensor], Tensor]) -> Value:
    """Copy the way to a value, so that it lasts. Weights and layers stay the script's own."""
    calls = calls_behind([value])
    outside = outside_values(calls) if calls else [value]
    twins = {own: replace(own, tensor=own.tensor if own.is_weight else copy_tensor(own.tensor)) for own in outside}
    for call in calls:
        twin = replace(call, inputs=[twins[each] for each in call.inputs or ()])
        twin.outputs = [replace(each, call=twin) for each in call.outputs]
        twins.update(zip(call.outputs, twin.outputs, strict=True))
    return twins[value]


def outline(calls: Iterable[Call]) -> tuple[object, ...]:
    """Return what is the same for the same step on another batch."""
    return tuple((call.name, call.source, len(call.inputs or ())) for call in calls)


def from_line(source: str | None) -> Callable[..., Any]:
    """Return a function that calls its first argument with the others, and that stands at a line of the script."""
    caller = lambda function, /, *args: function(*args)  # noqa: E731
    if source is None:
        return caller
    file, _, line = source.rpartition(":")
    return FunctionType(caller.__code__.replace(co_filename=file, co_firstlineno=int(line)), {})


def run_calls(
    calls: Sequence[Call],
    tensors: dict[Value, Tensor],
    layers: Mapping[int, object],
    around: Callable[[Call], AbstractContextManager[object]] = lambda call: nullcontext(),
) -> None:
    """Add the calls' results to `tensors`. `layers` has what to call in place of each layer, by its id."""
    for call in calls:
        function = layers[id(call.function)] if call.is_layer else call.function
        with around(call):
            results = from_line(call.source)(call.run, call, function, [tensors[value] for value in call.inputs or ()])
        tensors.update(zip(call.outputs, results, strict=True))
