"""Present each call of a framework's loss, inside a model or an op, as if it were an op of its own."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from fepipe._core.values import Keys, leaves
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._recording import InnerLoss, LossCall, OpCall, is_numbers, same, with_leaf
from fepipe.ops._runner import lone_node

# Smoothed one-hot labels take two values, and an ignored row a third.
_MOST_VALUES_OF_A_CODE = 3


def _data_of(outer: OpCall) -> Iterator[tuple[str, int, np.ndarray]]:
    """Yield the arrays that an op gets from the data, last first, since targets tend to come last."""
    for key in reversed([key for key in outer.inputs if key not in outer.learned_keys()]):
        parts = reversed(list(enumerate(leaves(outer.inputs[key]))))
        yield from ((key, part, values) for part, values in parts if is_numbers(values) and values.size)


def _may_come_from(values: np.ndarray, source: np.ndarray) -> bool:
    own = np.unique(values.ravel()[: 2**16])
    if len(own) <= _MOST_VALUES_OF_A_CODE:
        return True
    return bool(np.isin(own, source.astype(own.dtype), invert=True).sum() <= 1)  # That one is the ignored label.


def _source_of(probe: FullProbe, outer: OpCall, number: int, side: int) -> str | None:
    """Return the key of the data that an argument of a loss is taken from. A trial settles what the values do not."""
    values = outer.losses[number].arguments[side]
    possible = [each for each in _data_of(outer) if _may_come_from(values, each[2])]
    equal = [key for key, _, source in possible if same(source.ravel(), values.ravel())]
    if len(equal) == 1:
        return equal[0]
    stop = lone_node(InnerLoss(outer.node, number, ["first", "second"], "loss"))
    for key, part, source in possible:

        def move(store: Keys, key: str = key, part: int = part, source: np.ndarray = source) -> None:
            moved = np.roll(source, 1, 0 if source.ndim and len(source) > 1 else None)
            store[key] = with_leaf(store[key], part, probe.backend.tensors.constant(moved, leaves(store[key])[part]))

        with suppress(Exception):  # Inputs that belong together may be refused apart.
            call = probe.run(alter=(outer.node, move), until=stop).call_of(stop)
            if call is not None and not same(list(call.inputs.values())[side], values):
                return key
    return None


def _name_of_prediction(outer: OpCall, values: np.ndarray) -> str:
    """Use the key, or the entry of a dict, that holds as many values."""
    around = outer.outputs if outer.runs_model else {key: outer.inputs[key] for key in outer.learned_keys()}
    for key, value in around.items():
        for name, each in value.items() if isinstance(value, dict) else [(key, value)]:
            is_its_only_input = not outer.runs_model and len(around) == 1 and each is value
            if is_numbers(each) and (each.size == values.size or is_its_only_input):
                return str(name)
    return "prediction"


def _as_op(probe: FullProbe, outer: OpCall, number: int, loss: LossCall) -> OpCall | None:
    for side in (1, 0):
        if (true_key := _source_of(probe, outer, number, side)) is not None:
            key = _name_of_prediction(outer, loss.arguments[1 - side])
            keys = [key if key != true_key else f"predicted {key}", true_key]
            output = next((key for key, value in outer.outputs.items() if _equals(value, loss.result)), loss.name)
            # Findings name an op by its class.
            op = type(loss.name, (InnerLoss,), {"__module__": __name__})(
                outer.node, number, keys if side else keys[::-1], output, true_key
            )
            op.declared_at = loss.source or outer.node.op.declared_at
            return probe.first_run.call_of(lone_node(op))
    return None


def _equals(value: object, result: np.ndarray | None) -> bool:
    return is_numbers(value) and same(value, result)


def inner_calls(probe: FullProbe, outer: OpCall) -> list[OpCall]:
    """List the losses within an op that compare something with the data."""
    calls = (_as_op(probe, outer, number, loss) for number, loss in enumerate(outer.losses))
    return [call for call in calls if call is not None]
