"""An op and its sample, to be run many times, and what can come of a test."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, cast

import numpy as np

from fepipe._core.seeds import loose_key
from fepipe._core.stateful import Stateful, preserved
from fepipe._core.values import Keys, batch_length, map_leaves
from fepipe.backends._built import built
from fepipe.backends._protocol import Backend
from fepipe.backends._stateful import RunningModels
from fepipe.debug._check._attributes import UsersAttributes, UsersClosures, UsersGlobals
from fepipe.debug._looks import values_of
from fepipe.ops._op import Op
from fepipe.ops._runner import Node, lone_node, ops_in
from fepipe.ops.numpyop._base import NumpyOp, run_alone, snapshot
from fepipe.ops.numpyop._rows import Rows
from fepipe.ops.tensorop._base import TensorOp
from fepipe.ops.tensorop._op_states import OpStates
from fepipe.ops.tensorop._plan import StepPlan, models_of, own_batch
from fepipe.ops.tensorop._step import dry_run

# A prime, so that an op which counts its calls is out of step in the next round.
DRAWS = 13


@dataclass(frozen=True)
class Outcome:
    """What came of one test. `detail` is what was tried, the evidence of a failure, or why it does not apply."""

    status: Literal["passed", "failed", "not applicable"]
    detail: str


def passed(detail: str) -> Outcome:
    return Outcome("passed", detail)


def failed(evidence: str) -> Outcome:
    return Outcome("failed", evidence)


def not_applicable(reason: str) -> Outcome:
    return Outcome("not applicable", reason)


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def as_arrays(value: object) -> Any:
    """Copy a value, with arrays for its tensors."""
    return map_leaves(lambda leaf: snapshot(values_of(leaf)), value)


def _stand_in(op: Op, backend: Backend | None) -> Op:
    """Copy an op, but not its models."""
    models = models_of([op])
    layers = (layer for model in models for layer in built(model).backend.models.layers(model).values())
    try:
        return copy.deepcopy(op, {id(part): part for part in (backend, *map(built, models), *layers)})
    except Exception:  # It holds a lock or a file.
        return copy.copy(op)


@dataclass
class Trial:
    """`sample` holds arrays, and is a batch for a TensorOp. `op` is a copy of the user's."""

    op: Op
    sample: Keys
    mode: str
    backend: Backend | None
    draws: int = DRAWS
    repeats: bool = True
    gradient_error: str | None = None

    @cached_property
    def node(self) -> Node:
        return lone_node(self.op)

    @property
    def every_op(self) -> list[Op]:
        return ops_in([self.op])

    def declaring(self, attribute: str) -> Op | None:
        return next((op for op in self.every_op if getattr(op, attribute, False)), None)

    def runs(self, sample: Keys | None = None) -> list[Keys | None]:
        """Return the keys after each draw, or None where the sample was dropped. The same call draws the same again."""
        sample = self.sample if sample is None else sample
        seeds = range(self.draws)
        if isinstance(self.op, NumpyOp):
            return [self.visit(copy.deepcopy(sample), seed) for seed in seeds]
        plan = StepPlan([self.node], self.backend, self.mode)
        with dry_run(plan, weights=self.mode == "train") as step:
            outputs = (step(own_batch(sample, self.backend), 1, 1, batch_length(sample)).outputs for _ in seeds)
            return [as_arrays(plan.merged(sample, each)) for each in outputs]

    def visit(self, sample: Keys, seed: int) -> Keys | None:
        """Do as `transform` does with this seed, but search the op for its generators only once."""
        rows = Rows.of(sample, loose_key(seed))
        run_alone([self.node], rows, self.mode)
        return None if rows.dropped else cast(Keys, as_arrays(rows.row()))

    def tensor_runs(self, batch: Keys) -> list[Keys]:
        return cast(list[Keys], self.runs(batch))


@contextmanager
def trial_of(op: Op, sample: Keys, mode: str, backend: Backend | None) -> Iterator[Trial]:
    """After the block, the op, its models and the random generators are as they were."""
    stand_in = _stand_in(op, backend)
    ops = ops_in([stand_in])
    functions: list[Callable[..., object]] = [getattr(each, "fn", type(each).forward) for each in ops]
    owners = [*ops, *functions]
    parts: list[Stateful] = [OpStates(ops), UsersAttributes(owners), UsersGlobals(owners), UsersClosures(functions)]
    if backend is not None:
        parts.append(RunningModels(backend, models_of([op])))
    with preserved(*parts), np.errstate(all="ignore"):
        if isinstance(stand_in, TensorOp) and backend is not None:
            stand_in.build_once(backend.name, StepPlan([lone_node(stand_in)], backend, mode).device)
        yield Trial(stand_in, sample, mode, backend)
