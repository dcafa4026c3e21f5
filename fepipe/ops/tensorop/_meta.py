"""Ops that decide whether, which and how often other ops run. Their mode and ds_id are those of the ops inside."""

import functools
import math
from collections.abc import Callable, Sequence

from fepipe._core import checks
from fepipe._core.keys import title
from fepipe._core.values import Keys, leaves, map_leaves
from fepipe._instrument._events import Subscriber
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._registry import tensors_of
from fepipe.backends._tensors import Tensors
from fepipe.errors import ConfigError
from fepipe.ops import _wrapping as wrapping
from fepipe.ops._op import State
from fepipe.ops._runner import Node, lone_node, ops_of_kind, run_ops
from fepipe.ops.tensorop._base import StepState, TensorOp
from fepipe.ops.tensorop._plan import immediate_updates
from fepipe.ops.tensorop._update import UpdateOp


class _CompositeOp(TensorOp):
    ops: list[TensorOp]

    def _declare(self, inputs: list[str], outputs: list[str]) -> None:
        TensorOp.__init__(self, inputs, outputs, self.ops[0].mode, self.ops[0].ds_id)

    def child_ops(self) -> Sequence[TensorOp]:
        return self.ops

    def _route(self, node: Node, store: Keys, state: State, subscriber: Subscriber | None) -> None:
        raise NotImplementedError

    def execute_node(self, node: Node, store: Keys, state: State, subscriber: Subscriber | None) -> None:
        if type(self).forward is _CompositeOp.forward:
            self._route(node, store, state, subscriber)
        else:
            super().execute_node(node, store, state, subscriber)

    def forward(self, data: list[Tensor], state: State) -> list[Tensor]:
        store = dict(zip(self.inputs, data, strict=True))
        self._route(lone_node(self), store, state, None)
        return [store[key] for key in self.outputs]


class _ControlOp(_CompositeOp):
    """An op whose members may run any number of times, so that in a graph they stand in a branch or a loop."""

    def _adopt(self, ops: Sequence[TensorOp]) -> None:
        self.ops = wrapping.members(self, ops, TensorOp)
        for op in self.ops:
            wrapping.require_no_removal(self, op)
            for update in ops_of_kind(UpdateOp, [lone_node(op)]):
                raise ConfigError(
                    f"{title(update)} cannot stand inside {type(self).__name__}: a step's updates are fixed before it "
                    f"runs. Put it after the {type(self).__name__}, and to train in some epochs only, schedule it."
                )

    def _tensors(self, store: Keys, state: State) -> Tensors:
        backend = getattr(state, "backend", None)
        return backend.tensors if backend else tensors_of(*leaves([store[key] for key in self.inputs]))

    def _outcome(self, nodes: Sequence[Node], store: Keys, state: State, subscriber: Subscriber | None) -> list[Tensor]:
        """Return the outputs as they are after the nodes. The store is left alone, so nothing leaks out of a branch."""
        own = dict(store)
        weights = state.get("loss_weights", {})
        state["loss_weights"] = dict(weights)
        run_ops(nodes, own, state, subscriber)
        state["loss_weights"] = weights
        return [own[key] for key in self.outputs]

    def _require_same_forms(self, tensors: Tensors, first: list[Tensor], second: list[Tensor]) -> None:
        def form(value: Tensor) -> str | None:
            is_open = tensors.is_tensor(value) and not tensors.has_value(value)
            return f"{tensors.dtype(value)} with {len(value.shape)} axes" if is_open else None

        for key, one, other in zip(self.outputs, map_leaves(form, first), map_leaves(form, second), strict=True):
            if one and other and one != other:
                raise ConfigError(
                    f"{title(self)} leaves {key!r} as {one} or as {other}, depending on what runs, and a graph needs "
                    "one form. Cast or reshape it beforehand."
                )

    def _run_one(
        self, thresholds: Sequence[float], node: Node, store: Keys, state: State, subscriber: Subscriber | None
    ) -> None:
        """Run the member between whose thresholds one random number falls, if there is one."""
        branches = [node.children[place : place + 1] for place in range(len(thresholds) + 1)]
        tensors = self._tensors(store, state)
        traced: list[list[Tensor]] = []

        def run(nodes: Sequence[Node]) -> list[Tensor]:
            traced.append(self._outcome(nodes, store, state, subscriber))
            self._require_same_forms(tensors, traced[0], traced[-1])
            return traced[-1]

        draw = tensors.random("uniform", [1])
        number = tensors.reduce("sum", tensors.cast(draw >= tensors.constant(thresholds, draw), "int32"), None, False)
        if state.get("warmup"):  # Try all, so that a fault in a rare branch does not wait for its turn.
            outcome = [run(nodes) for nodes in branches][int(number)]
        else:
            outcome = tensors.choose(number, [functools.partial(run, nodes) for nodes in branches])
        store.update(zip(self.outputs, outcome, strict=True))


class Sometimes(_ControlOp):
    """Run an op on a whole batch with probability `prob`.

    Every output must exist beforehand, since it keeps its value when the op is skipped. Outside training the op is
    always skipped, unless its `mode` says otherwise. These rules also hold for `OneOf` and `Repeat`:

    - An `UpdateOp` cannot stand inside. A model that is updated must have a part in its loss whichever branch runs.
    - Warm-up runs every branch, so that a fault in a rare one shows before training.
    - In a TensorFlow graph they become branches and loops, which choose anew on every step and pass gradients. An
      output must then have one dtype and number of axes whichever branch runs.
    """

    def __init__(self, tensor_op: TensorOp, prob: float = 0.5) -> None:
        self._adopt([tensor_op])
        self.op = tensor_op
        self.prob = checks.number("prob", prob, 0, 1)
        self._declare(wrapping.distinct(tensor_op.inputs, tensor_op.outputs), tensor_op.outputs)

    def _route(self, node: Node, store: Keys, state: State, subscriber: Subscriber | None) -> None:
        if state["mode"] == "train" or self.mode or self.prob >= 1:
            self._run_one([self.prob], node, store, state, subscriber)


class OneOf(_ControlOp):
    """Run one of several ops on a batch, chosen evenly or by `probs`. They must have the same inputs and outputs.

    Where they change keys in place and run no model, none runs outside training, unless their `mode` says otherwise.
    """

    def __init__(self, *tensor_ops: TensorOp, probs: Sequence[float] | None = None) -> None:
        self._adopt(tensor_ops)
        for op in self.ops:
            wrapping.require_agreement(self, self.ops[0], op, "inputs", "outputs")
        self.probs = probs
        self._thresholds = wrapping.thresholds(probs, len(self.ops)).tolist()
        self._declare(self.ops[0].inputs, self.ops[0].outputs)

    def _route(self, node: Node, store: Keys, state: State, subscriber: Subscriber | None) -> None:
        is_wanted = state["mode"] == "train" or self.mode
        if is_wanted or not set(self.outputs) <= set(self.inputs) or self.get_fe_models():
            self._run_one(self._thresholds, node, store, state, subscriber)


class Repeat(_ControlOp):
    """Run an op several times, with fresh random numbers each time.

    For example, `Repeat(Fuse([Watch(...), ModelOp(...), CrossEntropy(...), FGSM(...)]), 5)` is a five-step attack.

    Args:
        repeat: a count, or a function whose parameters are named after keys. With a function, the op runs once, and
            then again for as long as the function is true. In a graph it gets tensors: join tests with `&` and `|`.
        max_iter: the most turns in all.
    """

    def __init__(self, op: TensorOp, repeat: int | Callable[..., object] = 1, max_iter: int | None = None) -> None:
        self._adopt([op])
        self.op = op
        self.repeat = repeat
        self.max_iter = max_iter
        self._turns, self._condition_keys = wrapping.repeat_rule(repeat, max_iter)
        self._declare(wrapping.distinct(op.inputs, sorted(set(self._condition_keys) - set(op.outputs))), op.outputs)

    def _route(self, node: Node, store: Keys, state: State, subscriber: Subscriber | None) -> None:
        condition = self.repeat
        for _ in range(1 if callable(condition) else int(self._turns)):
            run_ops(node.children, store, state, subscriber)
        if not callable(condition) or self._turns == 1:
            return
        tensors = self._tensors(store, state)

        def with_outputs(values: list[Tensor]) -> Keys:
            return store | dict(zip(self.outputs, values, strict=True))

        def goes_on(values: list[Tensor]) -> Tensor:
            answer = condition(**{key: with_outputs(values)[key] for key in self._condition_keys})
            if not tensors.has_value(answer) and not tensors.is_tensor(answer) and answer and self._turns == math.inf:
                raise ConfigError(
                    f"The condition of {title(self)} returns a plain {answer!r}, which a graph would take as true for "
                    "ever. Compute it from the tensors, give max_iter, or run with eager=True."
                )
            return answer

        def turn(values: list[Tensor]) -> list[Tensor]:
            outcome = self._outcome(node.children, with_outputs(values), state, subscriber)
            self._require_same_forms(tensors, values, outcome)
            return outcome

        store |= with_outputs(tensors.loop(goes_on, turn, [store[key] for key in self.outputs], self._turns - 1))


class Fuse(_CompositeOp):
    """Make a chain of ops act as one, for example under `Sometimes`. A `Delete` inside removes temporary keys."""

    def __init__(self, ops: TensorOp | Sequence[TensorOp]) -> None:
        self.ops = wrapping.members(self, ops, TensorOp)
        inputs, outputs, self._removed = wrapping.chain_keys(self.ops)
        self._temporary = wrapping.temporary_keys(self.ops)
        self._declare(inputs, outputs)
        updates = [immediate_updates([lone_node(op)]) for op in self.ops]
        # The members that follow an update, and so must see the new weights.
        self._after_update = [
            any(updates[:place]) and not isinstance(op, UpdateOp) for place, op in enumerate(self.ops)
        ]
        self._changing = [update.model for found in updates for update in found] if any(self._after_update) else []

    def models_updated_within(self) -> Sequence[Model]:
        return self._changing

    def removed_keys(self) -> Sequence[str]:
        return self._removed

    def _route(self, node: Node, store: Keys, state: State, subscriber: Subscriber | None) -> None:
        hidden = {key: store[key] for key in self._temporary if key in store}
        for child, after_update in zip(node.children, self._after_update, strict=True):
            if after_update and isinstance(state, StepState) and state.updates.waiting:
                with state.backend.autodiff.not_recording(state["tape"]):
                    state.updates.apply(last=False)
            run_ops([child], store, state, subscriber)
        store.update(hidden)
