"""Ops that decide whether, which and how often other ops run. Their mode and ds_id are those of the ops inside."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fepipe._core import checks, seeds
from fepipe._core.draws import Draws, derive_keys
from fepipe._core.generators import RandomGenerators, seed_generators
from fepipe._core.keys import title
from fepipe._core.stateful import preserved
from fepipe._instrument._events import Subscriber
from fepipe.errors import ConfigError
from fepipe.ops import _wrapping as wrapping
from fepipe.ops._op import State
from fepipe.ops._runner import Node, lone_node, run_ops, walk
from fepipe.ops.numpyop._base import Kind, NumpyOp, is_overridden, kind_of, mode_in
from fepipe.ops.numpyop._batched import BatchedOp
from fepipe.ops.numpyop._rows import FilteredData, Rows, as_stack, scatter
from fepipe.ops.numpyop._stack import Column, Stack
from fepipe.ops.numpyop._steps import ArrayStep


class NumpyMetaOp(NumpyOp):
    _pure = True
    _batched = True
    ops: list[NumpyOp]

    def _adopt(self, ops: NumpyOp | Sequence[NumpyOp]) -> None:
        self.ops = wrapping.members(self, ops, NumpyOp)
        for op in self.ops:
            if not op.op_traits().nests:
                raise ConfigError(f"{title(op)} cannot stand inside {type(self).__name__}. List it by itself.")
        kinds = list(map(kind_of, self.ops))
        self._kind = kinds[0] if len(kinds) == 1 or all(kind.fuses for kind in kinds) else Kind.OPAQUE

    def _declare(self, inputs: list[str], outputs: list[str]) -> None:
        NumpyOp.__init__(self, inputs, outputs, self.ops[0].mode, self.ops[0].ds_id)

    def child_ops(self) -> Sequence[NumpyOp]:
        return self.ops

    def is_left_out(self, mode: str) -> bool:
        inside = all(op.is_left_out(mode) for op in self.ops) and not is_overridden(self, True)
        return inside or super().is_left_out(mode)

    def _works_in_place(self) -> bool:
        return set(self.outputs) <= set(self.inputs)

    def _route(self, node: Node, rows: Rows, state: State, subscriber: Subscriber | None) -> None:
        raise NotImplementedError

    def execute_node(self, node: Node, store: Rows, state: State, subscriber: Subscriber | None) -> None:
        if store.dropped or is_overridden(self, store.whole_batch):
            super().execute_node(node, store, state, subscriber)
        else:
            self._route(node, store, state, subscriber)

    def forward(self, data: Sequence[object], state: State) -> Any:
        return self._forward(data, state, whole_batch=False)

    def forward_batch(self, data: Sequence[object], state: State) -> Any:
        return self._forward(data, state, whole_batch=True)

    def _forward(self, data: Sequence[object], state: State, whole_batch: bool) -> list[object] | FilteredData:
        node = lone_node(self)
        rows = Rows.of(dict(zip(self.inputs, data, strict=True)), seeds.loose_key(), whole_batch)
        with preserved(RandomGenerators(generator for inner in walk([node]) for generator in inner.generators)):
            self._route(node, rows, state, None)
        return rows.dropped or [rows.columns[key][0] for key in self.outputs]

    def _branch(
        self, choices: np.ndarray, nodes: Sequence[Node], rows: Rows, state: State, subscriber: Subscriber | None
    ) -> None:
        """Run on each row the node that its choice numbers. A choice past the last node runs nothing."""
        if len(rows) > 1 and rows.fuser and self._kind.fuses and self._defer(choices, nodes, rows, state):
            return
        if len(rows) == 1 or (choices == choices[0]).all():
            run_ops(nodes[choices[0] : choices[0] + 1], rows, state, subscriber)
            return
        parts: dict[str, list[tuple[np.ndarray, Column]]] = {key: [] for key in self.outputs}
        for choice in np.unique(choices).tolist():
            numbers = np.flatnonzero(choices == choice)
            branch = rows.take(numbers, self.inputs)
            run_ops(nodes[choice : choice + 1], branch, state, subscriber)
            for key, found in parts.items():
                found.append((numbers, branch.columns[key]))
        rows.columns.update({key: scatter(found) for key, found in parts.items()})

    def _defer(self, choices: np.ndarray, nodes: Sequence[Node], rows: Rows, state: State) -> bool:
        """Add each node's steps to every sample's, switched on for those that chose it. Tell whether that can be."""
        before = {key: stack for key in self.inputs if (stack := as_stack(rows.columns[key])) is not None}
        if not before.keys() >= {*self.inputs, *self.outputs}:
            return False
        added: list[tuple[str, ArrayStep]] = []
        for choice, node in enumerate(nodes):
            copied = replace(rows, columns=dict(before))
            run_ops([node], copied, state)
            for key in self.outputs:
                stack, after = before[key], copied.columns[key]
                done = len(stack.steps)
                if not (
                    isinstance(after, Stack) and after.source is stack.source and after.steps[:done] == stack.steps
                ):
                    return False
                for step in after.steps[done:]:
                    keeps_form = step.output(stack.shape, stack.dtype) == (stack.shape, stack.dtype)
                    switched = step.only_for(choices == choice) if keeps_form else None
                    if switched is None:
                        return False
                    added.append((key, switched))
        for key, step in added:
            before[key] = before[key].then(step)
        rows.columns.update({key: before[key] for key in self.outputs})
        return True


def _uniform(node: Node, rows: Rows) -> np.ndarray:
    return Draws(rows.rng_keys ^ np.uint64(node.rng_key)).random()


class Sometimes(NumpyMetaOp):
    """Run an op with probability `prob`: for each sample, or after `Batch` for each batch.

    Every output must exist beforehand, since it keeps its value when the op is skipped. Outside training it is always
    skipped, unless the op's `mode` names that mode or `prob` is 1.
    """

    def __init__(self, numpy_op: NumpyOp, prob: float = 0.5) -> None:
        self._adopt([numpy_op])
        wrapping.require_no_removal(self, numpy_op)
        self.op = numpy_op
        self.prob = checks.number("prob", prob, 0, 1)
        self._is_drawn = self.prob < 1
        self._sets_form = numpy_op.op_traits().sets_form and not self._is_drawn
        self._declare(wrapping.distinct(numpy_op.inputs, numpy_op.outputs), numpy_op.outputs)

    def _route(self, node: Node, rows: Rows, state: State, subscriber: Subscriber | None) -> None:
        if self.skips_draws(mode_in(state)):
            return
        chosen = _uniform(node, rows) < self.prob
        self._branch((~chosen).astype(np.intp), node.children, rows, state, subscriber)


class OneOf(NumpyMetaOp):
    """Run one of several ops, chosen evenly or by `probs`. They must have the same inputs and outputs.

    Outside training none is run, unless their `mode` names that mode. But if each is a built-in op that sets the size,
    dtype or scale, or an op of your own that makes a new key, the likeliest is run.
    """

    def __init__(self, *numpy_ops: NumpyOp, probs: Sequence[float] | None = None) -> None:
        self._adopt(numpy_ops)
        for op in self.ops:
            wrapping.require_agreement(self, self.ops[0], op, "inputs", "outputs")
            wrapping.require_no_removal(self, op)
        wrapping.thresholds(probs, len(self.ops))
        self.probs = probs
        shares = [1.0] * len(self.ops) if probs is None else list(probs)
        self._likeliest = int(np.argmax(shares))
        self._is_drawn = sum(share > 0 for share in shares) > 1
        self._sets_form = all(op.op_traits().sets_form for op, share in zip(self.ops, shares, strict=True) if share)
        self._declare(self.ops[0].inputs, self.ops[0].outputs)

    def _route(self, node: Node, rows: Rows, state: State, subscriber: Subscriber | None) -> None:
        if self.skips_draws(mode_in(state)):
            self._route_without_draws(node, rows, state, subscriber)
            return
        choices = np.searchsorted(wrapping.thresholds(self.probs, len(self.ops)), _uniform(node, rows), side="right")
        self._branch(choices, node.children, rows, state, subscriber)

    def _route_without_draws(self, node: Node, rows: Rows, state: State, subscriber: Subscriber | None) -> None:
        if self._works_in_place() and not self._sets_form:
            return
        op = next((op for op in self.ops if isinstance(op, BatchedOp) and not op.op_traits().sets_form), None)
        if op is not None:
            rows.columns |= {made: rows.columns[given] for made, given in zip(op.outputs, op.inputs, strict=False)}
        else:
            run_ops([node.children[self._likeliest]], rows, state, subscriber)


class Repeat(NumpyMetaOp):
    """Run an op several times, with new random choices each time.

    Args:
        repeat: a count, or a function whose parameters are named after keys. With a function, the op runs once,
            and then again for as long as the function is true.
        max_iter: the most turns in all.
    """

    def __init__(self, op: NumpyOp, repeat: int | Callable[..., object] = 1, max_iter: int | None = None) -> None:
        self._adopt([op])
        wrapping.require_no_removal(self, op)
        self.op = op
        self.repeat = repeat
        self.max_iter = max_iter
        self._turns, self._condition_keys = wrapping.repeat_rule(repeat, max_iter)
        self._pure = not callable(repeat)
        self._sets_form = op.op_traits().sets_form
        from_outside = [key for key in self._condition_keys if key not in op.outputs]
        self._declare(wrapping.distinct(op.inputs, from_outside), op.outputs)

    def _route(self, node: Node, rows: Rows, state: State, subscriber: Subscriber | None) -> None:
        rng_keys = rows.rng_keys
        turn = 0
        while not rows.dropped and turn < self._turns and (turn == 0 or self._goes_on(node, rows, state)):
            run_ops(node.children, rows, state, subscriber)
            turn += 1
            rows.rng_keys = derive_keys(rng_keys, turn)
        rows.rng_keys = rng_keys

    def _goes_on(self, node: Node, rows: Rows, state: State) -> bool:
        if not callable(self.repeat):
            return True
        if any(isinstance(inner.op, NumpyOp) and inner.op.skips_draws(mode_in(state)) for inner in walk(node.children)):
            return False  # With no fresh draws, the condition might hold for ever.
        seed_generators(int(rows.rng_keys[0]) ^ node.rng_key, node.generators)
        return bool(self.repeat(**{key: rows.columns[key][0] for key in self._condition_keys}))


class Fuse(NumpyMetaOp):
    """Make a chain of ops act as one, for example under `Sometimes`. A `Delete` inside removes temporary keys.

    It is not needed for speed: the Pipeline fuses neighbouring ops by itself.
    """

    def __init__(self, ops: NumpyOp | Sequence[NumpyOp]) -> None:
        self._adopt(ops)
        inputs, outputs, self._removed = wrapping.chain_keys(self.ops)
        self._sets_form = any(op.op_traits().sets_form for op in self.ops)
        self._temporary = wrapping.temporary_keys(self.ops)
        self._declare(inputs, outputs)

    def removed_keys(self) -> Sequence[str]:
        return self._removed

    def _route(self, node: Node, rows: Rows, state: State, subscriber: Subscriber | None) -> None:
        hidden = {key: rows.columns[key] for key in self._temporary if key in rows.columns}
        run_ops(node.children, rows, state, subscriber)
        rows.columns.update(hidden)
