"""Tests that an op leaves its input alone, and gives the same again: in this process, and in a worker."""

import copy
import pickle
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fepipe._core.digest import digest
from fepipe._core.values import Keys, facts_of
from fepipe._pipeline import _transport as transport
from fepipe._pipeline._pipeline import Pipeline
from fepipe.backends._shared import replacing_methods
from fepipe.datasets import NumpyDataset
from fepipe.debug._check._recording import is_numbers
from fepipe.debug._op_check._trial import Outcome, Trial, as_arrays, described, failed, not_applicable, passed
from fepipe.errors import ConfigError
from fepipe.ops._op import Op, State
from fepipe.ops.numpyop._base import NumpyOp, is_pure


def _difference(first: object, second: object) -> str:
    if is_numbers(first) and is_numbers(second) and first.shape == second.shape:
        count = np.count_nonzero((first != second) & ~(np.isnan(first) & np.isnan(second)))
        return f"{count:,} of {first.size:,} values"
    return f"{facts_of(first)} against {facts_of(second)}"


def _first_change(before: Keys, after: Keys) -> str | None:
    changed = (key for key in before | after if digest(before.get(key)) != digest(after.get(key)))
    return next((f"{key!r} ({_difference(before.get(key), after.get(key))})" for key in changed), None)


def leaves_its_input(trial: Trial) -> Outcome:
    """A user's `forward` is handed copies, so the test looks at those."""
    found: list[str] = []

    def watch(op: Op, forward: Callable[[object, State], object], data: list[object], state: State) -> object:
        given = dict(zip(op.inputs, list(data) if op.in_list else [data], strict=False))
        before = copy.deepcopy(as_arrays(given))
        result = forward(data, state)
        if change := _first_change(before, as_arrays(given)):
            found.append(f"{type(op).__name__} writes into {change}")
        return result

    watched = [(op, partial(watch, op)) for op in trial.every_op if not op.child_ops() and not is_pure(op)]
    sample = copy.deepcopy(trial.sample)
    with replacing_methods("forward", watched):
        if isinstance(trial.op, NumpyOp):
            for seed in range(trial.draws):
                trial.visit(sample, seed)
        else:
            trial.runs()
    if change := _first_change(trial.sample, sample):
        found.append(f"it writes into {change}")
    if found:
        return failed(f"{found[0]}. Copy it first, or compute a new value.")
    return passed("it is left unchanged")


def can_be_replayed(trial: Trial) -> Outcome:
    first, again = trial.runs(), trial.runs()
    for one, two in zip(first, again, strict=True):
        if (one is None) != (two is None):
            return failed("with the same seed, it drops the sample once and keeps it once.")
        if change := _first_change(one or {}, two or {}):
            source = "np.random or random" if isinstance(trial.op, NumpyOp) else "torch or keras.random"
            outside = "" if isinstance(trial.op, NumpyOp) else " outside state_dict"
            return failed(
                f"two runs with the same seed differ in {change}. Take random numbers from {source}, and carry "
                f"nothing over from one call to the next{outside}."
            )
    is_random = len(set(map(digest, first))) > 1
    if not is_random and not isinstance(trial.op, NumpyOp):
        trial.draws = 1
    return passed(
        f"{len(first)} seeds give the same results again" if is_random else f"{2 * len(first)} runs give one result"
    )


class _InWorker(NumpyOp):
    def __init__(self, trial: Trial) -> None:
        super().__init__("digests", "digests")
        self.trial = trial

    def forward(self, data: object, state: State) -> str:
        results = self.trial.runs()
        transport.encode(results, returning=True)
        return digest(results)


def _from_a_worker(trial: Trial) -> str:
    pipeline = Pipeline(NumpyDataset({"digests": [0]}), batch_size=1, ops=[_InWorker(trial)], num_process=1, seed=0)
    try:
        with pipeline(mode="train") as batches:
            digests: Sequence[str] = next(iter(batches))["digests"]
            return digests[0]
    finally:
        pipeline.close()


def can_be_sent(trial: Trial) -> Outcome:
    if not isinstance(trial.op, NumpyOp):
        return not_applicable("a TensorOp runs in the training process")
    here = digest(trial.runs())
    is_built_in = all(type(op).__module__.startswith("fepipe.") and is_pure(op) for op in trial.every_op)
    try:
        there = digest(pickle.loads(pickle.dumps(trial)).runs()) if is_built_in else None
    except Exception:  # An argument needs the workers' own pickler.
        there = None
    where = "a worker process" if there is None else "a pickled copy"
    try:
        there = there or _from_a_worker(trial)
    except ConfigError as error:
        if error.__cause__ is None:
            return failed(f"in a worker it raises {described(error)}")
        return failed(
            f"it cannot be pickled ({described(error.__cause__)}). Make that on first use, and leave it out in "
            "__getstate__."
        )
    except Exception as error:
        return failed(f"in a worker it raises {described(error)}")
    if not trial.repeats:
        return passed(f"it runs in {where}; the values were not compared, since it cannot be replayed")
    if there != here:
        return failed(f"{where} gives other values, so it depends on something that is not sent with it.")
    return passed(f"{where} gives the same values")
