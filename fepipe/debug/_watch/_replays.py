"""Go back to an earlier moment of a TensorFlow loop: to its first step for the checks, and to before a NaN."""

import math
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from fepipe._core.generators import RandomGenerators, private_generators
from fepipe._core.machine import free_memory
from fepipe._core.stateful import Attributes, preserved
from fepipe._core.users_code import reachable_within
from fepipe.backends._loops import Fetch
from fepipe.backends._programs import IncompleteError, calls_behind, from_line, outside_values
from fepipe.backends._protocol import Optimizer, Tensor
from fepipe.backends._tapes import Applied, Gradient, GraphStep, Snapshot, TapeListener
from fepipe.debug._check._attributes import UsersAttributes, UsersGlobals
from fepipe.debug._check._findings import found
from fepipe.debug._check._registry import CHECKS
from fepipe.debug._nan._report import NaNReport
from fepipe.debug._sites import listed
from fepipe.debug._watch._non_finite import NonFinite
from fepipe.debug._watch._tape_tools import TapeLoop, TapeTool
from fepipe.debug._watch._tools import Loop
from fepipe.debug._watch._trials import Trials

_STEPS, _MOST_BYTES, _MOST_SECONDS, _MOST_SAMPLES = 32, 2**28, 10.0, 1024
_MOST_STAGES = 3
# A stretch lasts so many times as long as it took to save its start.
_STEPS_TO_SAVING = 200
_MOST_ENTRIES, _SECONDS_TO_REPLAY = 500, 120.0
_COPIES_OF_THE_VARIABLES = 8


@dataclass
class _Stretch:
    """The variables at some moment, and what has happened since: each call with the number of steps before it."""

    start: Snapshot
    calls: list[tuple[int, Callable[[], object]]] = field(default_factory=list)
    updates: list[Applied] = field(default_factory=list)
    functions: dict[int, GraphStep] = field(default_factory=dict)
    hindrance: str | None = None
    steps: int = 0
    size: int = 0
    saving: float = 0.0
    begun: float = field(default_factory=time.perf_counter)

    def add(self, step: GraphStep, steps_before: int) -> None:
        if id(step.variables) not in self.functions:
            self.functions[id(step.variables)] = step
            if _COPIES_OF_THE_VARIABLES * sum(4 * math.prod(each.shape) for each in step.variables) > free_memory():
                self.hindrance = "there is too little free memory for a copy of the weights"
            elif not self.hindrance:
                start = time.perf_counter()
                self.start.add(step.variables)
                self.saving += time.perf_counter() - start
        if isinstance(step.again, str):
            self.hindrance = step.again
        else:
            self.calls.append((steps_before, partial(from_line(step.source), step.again)))
        self.steps += 1
        self.size += step.size

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.begun


class _Replaying(TapeTool):
    _stretch: _Stretch | None = None

    def on_assignment(self, variable: Tensor) -> None:
        stretch = self._stretch
        if stretch is not None and stretch.calls and stretch.start.holds(variable):
            value = variable.numpy()
            stretch.size += value.nbytes
            stretch.calls.append((self.run.result.steps, partial(variable.assign, value)))
            if stretch.size > 2 * _MOST_BYTES or len(stretch.calls) > 32 * _MOST_ENTRIES:
                self._close()

    def _close(self) -> None:
        raise NotImplementedError

    def after_fit(self, event: object) -> None:
        self._close()

    def finish(self) -> None:
        self._close()

    @contextmanager
    def _rewound(self, start: Snapshot) -> Iterator[None]:
        with self.loop.following.alone(), self.run.aside(), self.loop.following.rewound(start):
            yield

    @contextmanager
    def _rehearsing(self, stretch: _Stretch, listener: TapeListener, updates: bool) -> Iterator[None]:
        """A tf.function's Python code runs only when it is traced, so what it notes down now is taken back."""
        functions = [step.again for step in stretch.functions.values()]
        owners = [each for each in reachable_within(functions, 6) if hasattr(each, "__dict__")]
        parts = UsersAttributes(owners), UsersGlobals(owners), RandomGenerators(private_generators(functions))
        with self._rewound(stretch.start), preserved(*parts), self.loop.following.rehearsing(listener, updates):
            yield


class _Gathering(TapeListener):
    def __init__(self, updates: list[Applied]) -> None:
        self.before_update = updates.append  # type: ignore[assignment,method-assign]


def _data_of(update: Applied) -> list[Tensor]:
    try:
        values = outside_values(calls_behind([each.backward.value for each in update.origins]))
    except IncompleteError:
        return []
    return [value.tensor for value in values if value.shape]


class _InPlace(Trials):
    def check(self, updates: Sequence[Applied]) -> None:
        for update in updates:
            for data in _data_of(update)[:1]:  # Keras always has the samples on the first axis.
                self.on_fetch(Fetch(None, None, list(range(len(data))), 0.0))
            for origin in update.origins:
                self.before_backward(origin.backward)
            if update.origins:
                if update.clipping is not None:
                    self.on_clipping(update.clipping)
                self.before_step(update.optimizer, update.source)
        self._check()

    def _follow_rate(self, trial: object, optimizer: Optimizer) -> None:
        """The script's optimizer has been put back to its first step."""


class FirstSteps(_Replaying):
    """Runs the checks for each stage of training, which begins where a new optimizer steps."""

    TITLE = Trials.TITLE

    def __init__(self, loop: TapeLoop) -> None:
        super().__init__(loop)
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stages: list[Trials] = []
        self._count = 0

    def _open_for(self, optimizers: Sequence[Optimizer]) -> _Stretch | None:
        if self._stretch is None and self._count < _MOST_STAGES and not self._seen.issuperset(optimizers):
            self._count += 1
            self._stretch = _Stretch(self.loop.following.snapshot())
        self._seen.update(optimizers)
        return self._stretch

    def before_graph(self, event: GraphStep) -> None:
        if (stretch := self._open_for(event.optimizers)) is not None:
            stretch.add(event, self.run.result.steps)

    def before_update(self, event: Applied) -> None:
        if event.is_eager and (stretch := self._open_for([event.optimizer])) is not None:
            stretch.start.add(event.optimizer.variables)
            for origin in event.origins:
                stretch.start.add(origin.variables, origin.before)
                origin.gradients = []
            stretch.updates.append(replace(event, gradients=[]))
            stretch.steps += 1
            stretch.size += sum(
                each.dtype.size * math.prod(each.shape) for each in _data_of(event) if each.dtype.is_numeric
            )

    def on_rest(self) -> None:
        own = self._stretch
        if own and own.steps > 1 and (own.steps >= _STEPS or own.size > _MOST_BYTES or own.seconds > _MOST_SECONDS):
            self._close()

    def _close(self) -> None:
        stretch, self._stretch = self._stretch, None
        if stretch is None:
            return
        reason = "the script was interrupted first" if self.run.is_interrupted else stretch.hindrance
        if reason := reason or self._rehearse(stretch):
            self.run.abstained(CHECKS, reason)
            return
        with self._rewound(stretch.start):
            loop = self.loop.as_loop()
            loop.has_rivals = len({id(each.optimizer) for each in stretch.updates}) > 1
            self._stages.append(trials := _InPlace(loop))
            trials.check(stretch.updates)
            self.loop.on_trial(stretch.updates[0])

    def _rehearse(self, stretch: _Stretch) -> str | None:
        """Record the steps that ran as graphs, or say why that cannot be."""
        deadline = time.monotonic() + _MOST_SECONDS
        with self._rehearsing(stretch, _Gathering(stretch.updates), False):
            for _, call in stretch.calls:
                try:
                    call()
                except Exception as error:
                    return f"the step does not run eagerly ({type(error).__name__})"
                first = [each for each in stretch.updates if each.optimizer is stretch.updates[0].optimizer]
                samples = sum(len(data) for each in first for data in _data_of(each)[:1])
                if samples >= _MOST_SAMPLES or time.monotonic() > deadline:
                    break
        if not any(each.origins for each in stretch.updates):
            return "the gradients are not taken where the optimizer is given them"
        return None

    def finish(self) -> None:
        self._close()
        for trials in self._stages:
            trials.finish()


class _Search(NonFinite):
    def __init__(self, loop: Loop, arrays: Callable[[], Iterator[tuple[str, np.ndarray]]], losses: list[float]) -> None:
        super().__init__(loop)
        self._named_arrays = arrays
        self._losses.extend(losses)

    def tell(self, event: Gradient, what: str, is_trained: bool) -> None:
        self._report(event.backward.value, what, event.backward.source, is_trained)

    def _samples(self, report: NaNReport, batch: list[np.ndarray]) -> str:
        """Look the rows up in the script's arrays, where each is to be found just once."""
        whole = [each for each in batch if len(each) == report.batch_size and each.dtype.kind in "fiu"]
        rows: Tensor = max(whole, key=lambda each: each.size)[report.rows] if whole else np.zeros(0)
        for name, array in self._named_arrays() if 0 < len(rows) < report.batch_size else ():
            if len(array) > report.batch_size and array[0].size == rows[0].size and array.dtype.kind in "fiu":
                places = {place for row in rows for place in _places_of(row, array)}
                if len(places) == len(rows):
                    return f"Samples: {listed('index', 'indices', list(places))} of {name}."
        return super()._samples(report, batch)


def _places_of(row: np.ndarray, array: np.ndarray) -> list[int]:
    values, places = row.ravel(), np.arange(len(array))
    for column in np.argsort(-np.abs(np.nan_to_num(values.astype(float), nan=np.inf)))[:8]:
        own = array[(places, *np.unravel_index(column, array.shape[1:]))].astype(row.dtype)
        places = places[(own == values[column]) | (np.isnan(own) & np.isnan(values[column]))]
    return [int(n) for n in places if np.array_equal(array[n].ravel().astype(row.dtype), values, equal_nan=True)]


class FirstNaN(_Replaying):
    """An eager step is caught before its update. A graph's is found by running the last steps again."""

    TITLE = NonFinite.TITLE

    def __init__(self, loop: TapeLoop) -> None:
        super().__init__(loop)
        self._caught: tuple[Gradient, str, Snapshot, int] | None = None
        self._losses: list[float] = []
        self._is_found = self._is_loss_bad = False
        self._trusts_losses = True

    def on_gradient(self, event: Gradient) -> None:
        loss = event.backward.total
        self.run.note_loss(event.backward.source or "loss", loss)
        self._judge(event)

    def _judge(self, event: Gradient) -> None:
        if self._is_found or self._caught:
            return
        loss = event.backward.total
        gradients: Iterator[Tensor] = (getattr(each, "values", each) for each in event.gradients if each is not None)
        what = "The loss"
        if math.isfinite(loss):
            self._losses = [*self._losses[-49:], abs(loss)]
            if event.backward.is_scaled or all(np.isfinite(each).all() for each in gradients):
                return
            what = "A gradient"
        before = self.loop.following.snapshot()
        before.add(event.variables, event.before)
        self._caught = event, what, before, self.run.result.steps

    def before_graph(self, event: GraphStep) -> None:
        if not self._is_found:
            self._stretch = self._stretch or _Stretch(self.loop.following.snapshot())
            self._stretch.add(event, self.run.result.steps)

    def after_graph(self, event: GraphStep, loss: float | None) -> None:
        if loss is not None:
            self.run.note_loss(event.source or "loss", loss)
            self._is_loss_bad |= self._trusts_losses and not math.isfinite(loss)

    def on_rest(self) -> None:
        own = self._stretch
        is_long = (
            own and own.steps >= _STEPS and (own.seconds > _STEPS_TO_SAVING * own.saving or own.steps > _MOST_ENTRIES)
        )
        if self._caught or self._is_loss_bad or is_long or (own and own.size > _MOST_BYTES):
            self._close()

    def on_failed_evaluation(self, event: GraphStep) -> None:
        self._close()
        if not self._is_found and self._trusts_losses:
            self._stretch, self._is_loss_bad = _Stretch(self.loop.following.snapshot()), True
            self._stretch.add(event, self.run.result.steps)
            self._close(is_trained=False)

    def _close(self, is_trained: bool = True) -> None:
        stretch, self._stretch = self._stretch, None
        is_loss_bad, self._is_loss_bad = self._is_loss_bad, False
        if stretch is not None and ((ruined := stretch.start.ruined()) or is_loss_bad):
            reason = stretch.hindrance or self._replay(stretch)
            self._trusts_losses = False
            if not self._caught and (ruined or reason):
                self._is_found = True
                what = f"The weight {ruined!r}" if ruined else "The loss"
                why = reason or "the steps' losses and gradients are finite when they are run again"
                evidence = (
                    f"{what} is not finite by step {self.run.result.steps}. Its origin is not known, since {why}."
                )
                self.run.add(found("non-finite", evidence, source=next(iter(stretch.functions.values())).source))
        if self._caught:
            (event, what, before, steps), self._caught, self._is_found = self._caught, None, True
            with self._rewound(before), preserved(Attributes(self.run.result, "steps")):
                self.run.result.steps = steps
                _Search(self.loop.as_loop(), self.loop.arrays, self._losses).tell(event, what, is_trained)

    def _replay(self, stretch: _Stretch) -> str | None:
        listener = TapeListener()
        listener.on_gradient = self._judge  # type: ignore[method-assign]
        deadline = time.monotonic() + _SECONDS_TO_REPLAY
        with self._rehearsing(stretch, listener, True), preserved(Attributes(self.run.result, "steps")):
            for self.run.result.steps, call in stretch.calls:
                if time.monotonic() > deadline or self.run.is_interrupted:
                    return "the time limit for the search was reached"
                try:
                    call()
                except Exception as error:
                    return f"the step does not run eagerly ({type(error).__name__})"
                if self._caught:
                    break
        return None

    def finish(self) -> None:
        self._close()
        if self.run.result.losses:
            self.run.passed(["non-finite"])
