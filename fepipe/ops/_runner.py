"""Resolve a list of ops into nodes once, and run the nodes. Pipelines and Networks both run their ops here."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from fepipe._core.blame import add_context, counted, did_you_mean, quoted
from fepipe._core.draws import derive_key
from fepipe._core.generators import Generators, private_generators
from fepipe._core.keys import Declaration, require_initialised, runs_in, runs_on, title, to_list
from fepipe._instrument._events import Activity, OpEvent, Subscriber
from fepipe.errors import ConfigError, MissingKeyError, OutputError
from fepipe.ops._op import Op, State
from fepipe.schedule import Scheduled, Scheduler, _items_at_epoch, _items_ever

# Keys that start with this carry fepipe's own notes on a sample, and are never shown.
HIDDEN = "\0"

OpT = TypeVar("OpT", bound=Op)


class Node:
    """An op at its place in a plan, with everything about it that need not be worked out on each step."""

    def __init__(self, op: Op, place: str, number: str, equals: Counter[str]) -> None:
        self.op = op
        self.place = place
        self.number = number
        signature = _signature(op)
        self.rng_key = derive_key(signature, equals[signature])
        equals[signature] += 1
        self.children = [
            Node(child, place, f"{number}.{order}", equals) for order, child in enumerate(op.child_ops(), 1)
        ]
        self.activity = Activity(op.ACTIVITY_KIND, f"{number} {op!r}".strip())

    def __str__(self) -> str:
        where = f"{self.place} op {self.number}, " if self.place else ""
        return f"{type(self.op).__name__} ({where}declared at {self.op.declared_at})"

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "generators"}

    @cached_property
    def generators(self) -> Generators:
        return private_generators(self.op)

    def argument(self, values: Sequence[object]) -> Any:
        """Shape the input values as `forward` takes them."""
        if self.op.in_list:
            return values
        return values[0] if values else None

    def results(self, returned: object) -> Sequence[Any]:
        """Take what `forward` returned apart into one value for each output."""
        outputs = self.op.outputs
        if not outputs:
            return ()
        if len(outputs) == 1 and type(returned) is np.ndarray:
            return [returned]
        is_several = self.op.out_list and isinstance(returned, list | tuple)
        values = to_list(returned) if is_several else [returned]
        if returned is not None and len(values) != len(outputs):
            found = f"{counted(len(values), 'value')}. Return"
            if self.op.out_list and not is_several:
                found = f"1 value, of type {type(returned).__name__}. Return a list or tuple with"
            raise OutputError(
                f"{self} has {counted(len(outputs), 'output')} ({', '.join(map(repr, outputs))}) but returned {found} "
                "one value for each output."
            )
        for key, value in zip(outputs, values, strict=False):
            if value is None:
                raise OutputError(
                    f"{self} returned None for its output {key!r}. Is a `return` missing? "
                    "An op that only prints or asserts should have no outputs."
                )
        return values


def _signature(op: Op) -> str:
    return repr((type(op).__name__, op.inputs, op.outputs, [_signature(child) for child in op.child_ops()]))


def declared_ops(ops: object, base: type[OpT], owner: str, advice: str) -> list[OpT | Scheduler[OpT]]:
    """Return the entries of a user's list less the Nones, after checking that each op is of the right kind."""
    entries = [entry for entry in to_list(ops) if entry is not None]
    for op in _items_ever(entries):
        if isinstance(op, Op) and not isinstance(op, base):
            raise ConfigError(f"{title(op)} is a {op.OP_FAMILY}, and {owner} takes {base.OP_FAMILY}s. {advice}")
        if isinstance(op, type) and issubclass(op, Op):
            raise ConfigError(f"{owner} was given the class {op.__name__}. Call it: {op.__name__}(inputs=..., ...).")
        if not isinstance(op, base):
            hint = " Wrap a function in LambdaOp(fn, inputs, outputs)." if callable(op) else ""
            raise ConfigError(f"{owner} takes {base.OP_FAMILY}s, but was given {op!r}.{hint}")
        require_initialised(op)
    return entries


def resolve(entries: Iterable[Scheduled[Op]], place: str, mode: str, epoch: int, *ds_ids: str) -> list[Node]:
    """Return the ops that are active, numbered by their place in the user's list."""
    equals: Counter[str] = Counter()
    nodes = [
        Node(op, place, str(number), equals)
        for number, entry in enumerate(entries, 1)
        for op in _items_at_epoch([entry], epoch)
        if runs_in(op, mode) and runs_on(op, *ds_ids) and not op.is_left_out(mode)
    ]
    moved: dict[str, Op] = {}
    for node in walk(nodes):
        node.op.follow_channels(moved)
    return nodes


def lone_node(op: Op) -> Node:
    require_initialised(op)
    return Node(op, "", "", Counter())


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from walk(node.children)


def ops_of_kind(kind: type[OpT], nodes: Iterable[Node]) -> list[OpT]:
    return [node.op for node in walk(nodes) if isinstance(node.op, kind)]


def ops_in(entries: Iterable[Scheduled[Op]]) -> list[Op]:
    """List every op of a user's list once, also those inside others and those of other epochs."""
    return _items_ever(ops_of_kind(Op, map(lone_node, _items_ever(entries))))


def absent_writers(declarations: Iterable[Declaration], mode: str) -> dict[str, str]:
    """For each key that something makes, say why a reader in this mode might not find it."""
    hints: dict[str, str] = {}
    for writer in declarations:
        if not runs_in(writer, mode):
            reason = f"only with mode={quoted(writer.mode)}; add {mode!r} to that mode, or limit the reader's"
        elif writer.ds_id:
            reason = f"only with ds_id={quoted(writer.ds_id)}"
        else:
            reason = "but later in the list, in another epoch, or before it is deleted"
        hints |= {key: f" {title(writer)} writes it, {reason}." for key in writer.outputs if key not in writer.inputs}
    return hints


def missing_key(
    reader: object, key: str, present: Collection[str], mode: str, hints: Mapping[str, str]
) -> MissingKeyError:
    present = [name for name in present if not str(name).startswith(HIDDEN)]
    return MissingKeyError(
        f"{reader} reads {key!r}, which is not there in {mode} mode. Keys at that point: {quoted(present)}."
        + (hints.get(key) or did_you_mean(key, present))
    )


def keys_after(nodes: Iterable[Node], keys: Iterable[str], mode: str, hints: Mapping[str, str]) -> list[str]:
    """Follow the keys through the nodes, and raise at the first that is read before it is written."""
    present = dict.fromkeys(keys)
    for node in nodes:
        for key in node.op.inputs:
            if key not in present:
                readers = (inner for inner in walk([node]) if key in inner.op.inputs and not inner.children)
                raise missing_key(next(readers, node), key, present, mode, hints)
        present.update(dict.fromkeys(node.op.outputs))
        for key in node.op.removed_keys():
            present.pop(key, None)
    return list(present)


def keys_needed(nodes: Sequence[Node], wanted: Iterable[str]) -> set[str]:
    """Return the keys that must be there before the nodes run, for them and for the readers of `wanted`."""
    needed = set(wanted)
    for node in reversed(nodes):
        needed = (needed - set(node.op.outputs)) | set(node.op.inputs)
    return needed


def run_ops(nodes: Iterable[Node], store: object, state: State, subscriber: Subscriber | None = None) -> None:
    """Run nodes in order on a store of keys. An exception leaves with the name of the innermost op that it met."""
    for node in nodes:
        try:
            if subscriber is None:
                node.op.execute_node(node, store, state, None)
            else:
                with subscriber.around_op(OpEvent(node.activity, node, store)):
                    node.op.execute_node(node, store, state, subscriber)
        except Exception as error:
            if not hasattr(error, "fepipe_op"):
                error.fepipe_op = type(node.op).__name__  # type: ignore[attr-defined]
                if str(node) not in str(error):
                    add_context(error, f"Raised in {node}, which reads {quoted(node.op.inputs)}.")
            raise
