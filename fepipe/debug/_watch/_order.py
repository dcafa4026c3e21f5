"""Follow each gradient from its backward pass to its step. A healthy loop uses each once, and clips it before."""

import weakref
from collections import Counter
from dataclasses import dataclass, field

from fepipe.backends._loops import Backward, Clipping
from fepipe.backends._protocol import Optimizer, Tensor
from fepipe.debug._check._findings import found
from fepipe.debug._watch._tools import Loop, Tool

_WEIGHTS_FOLLOWED = 4
# A loop may drop the leftover gradients of an epoch, or skip a step, so a fault must come in several steps running.
_STEPS_RUNNING = 3
# Such a fault stays, so after the first steps a look now and then is enough.
_STEPS_OF_A_LOOK, _STEPS_OF_REST = 8, 64
_CODES = ("gradients-not-cleared", "gradients-discarded", "clipping-misplaced")


@dataclass(eq=False)
class _BackwardPass:
    source: str | None
    is_scaled: bool
    users: set[int] = field(default_factory=set)
    clipped_at: str | None = None


@dataclass
class _Gradients:
    """What the gradients of one optimizer are made of, as a few of its smallest weights show.

    Attributes:
        held: the passes whose gradients are in them, and `discarded` those that were cleared since the last step.
        marks: what tells whether a backward pass, or anything else, has changed the gradients and the weights.
        faults: for each, in how many steps running it has come.
    """

    weights: list[Tensor] = field(default_factory=list)
    held: list[_BackwardPass] = field(default_factory=list)
    discarded: list[_BackwardPass] = field(default_factory=list)
    marks: tuple[object, object] = (None, None)
    is_unscaled: bool = False
    faults: Counter[str] = field(default_factory=Counter)
    seen: dict[str, tuple[str, str, str | None, str]] = field(default_factory=dict)


class Order(Tool):
    TITLE = "the watch on the loop's order"

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._gradients: weakref.WeakKeyDictionary[Optimizer, _Gradients] = weakref.WeakKeyDictionary()
        self._steps_followed = 0
        self._has_clipped = self._has_followed = False

    def _all(self) -> list[tuple[Optimizer, _Gradients]]:
        for optimizer in list(self.loop.steps):
            if optimizer not in self._gradients:
                self._gradients[optimizer] = _Gradients()
        return list(self._gradients.items())

    def _marks(self, own: _Gradients) -> tuple[object, object]:
        loops = self.backend.loops
        gradients = map(loops.gradient_of, own.weights)
        of_gradients = [None if each is None else (id(each), loops.changes(each)) for each in gradients]
        return of_gradients, list(map(loops.changes, own.weights))

    def _notice_clearing(self, own: _Gradients) -> None:
        marks = self._marks(own)
        if own.held and marks[0] != own.marks[0] and not any(map(self.backend.checks.has_gradient, own.weights)):
            if marks[1] == own.marks[1]:  # Otherwise the script has moved the weights by them, as SAM does.
                own.discarded += [each for each in own.held if not each.users]
            own.held = []
            own.is_unscaled = False
        own.marks = marks

    def before_backward(self, event: Backward) -> None:
        for _, own in self._all():
            self._notice_clearing(own)

    def after_backward(self, event: Backward) -> None:
        backward = _BackwardPass(event.source, event.is_scaled)
        for optimizer, own in self._all():
            if not own.weights:
                held = self.backend.optimizers.held_by(optimizer) or ()
                reached = (weight for weight in held if self.backend.loops.gradient_of(weight) is not None)
                own.weights = sorted(reached, key=lambda weight: weight.numel())[:_WEIGHTS_FOLLOWED]
            marks = self._marks(own)
            # Gradients that are 0 from the start would later look cleared. Telling that costs a wait for the device.
            is_blank = bool(own.faults) and not any(map(self.backend.checks.has_gradient, own.weights))
            if own.weights and marks[0] != own.marks[0] and not is_blank:
                if clipped := next((each for each in own.held if each.clipped_at and not each.users), None):
                    evidence = "The gradients are clipped, and another backward pass then adds to them."
                    self._see(own, "clipping-misplaced", evidence, clipped.clipped_at, "warning")
                own.held = [*own.held[-64:], backward]
            own.marks = marks

    def on_unscale(self, optimizer: Optimizer) -> None:
        if optimizer in self._gradients:
            self._gradients[optimizer].is_unscaled = True

    def on_clipping(self, event: Clipping) -> None:
        if event.limit == float("inf"):  # That only measures the norm.
            return
        self._has_clipped = True
        given = set(map(id, event.weights))
        for _, own in self._all():
            if own.weights and (not given or not given.isdisjoint(map(id, own.weights))):
                self._notice_clearing(own)
                self._judge_clipping(own, event)

    def _judge_clipping(self, own: _Gradients, event: Clipping) -> None:
        fresh = [each for each in own.held if not each.users]
        if not event.weights:
            evidence = "It is given no weights, as happens with a generator that is used up."
        elif not fresh:
            evidence = "No gradient is waiting for a step at that point, so the clipping has no effect."
        elif fresh[-1].is_scaled and not own.is_unscaled:
            evidence = "The gradients still carry the GradScaler's factor, so they are clipped to almost nothing."
        else:
            fresh[-1].clipped_at = event.source or "?"
            return
        self._see(own, "clipping-misplaced", evidence, event.source)

    def _see(self, own: _Gradients, code: str, evidence: str, source: str | None, level: str = "error") -> None:
        own.seen[evidence] = code, evidence, source, level

    def before_step(self, optimizer: Optimizer, source: str | None) -> None:
        if (own := self._gradients.get(optimizer)) is None:
            return
        self._notice_clearing(own)
        self._has_followed |= bool(own.weights)
        fresh = [each for each in own.held if not each.users]
        lost = [each for each in own.discarded if not each.users and not each.is_scaled]
        if fresh and any(id(optimizer) in each.users for each in own.held):
            evidence = "The last step's gradients are still there as the next backward pass begins, so they add up."
            self._see(own, "gradients-not-cleared", evidence, source)
        elif fresh and (foreign := next((each for each in own.held if each.users), None)):
            evidence = "The gradients of another optimizer's loss are still in these weights, and join this step."
            self._see(own, "gradients-not-cleared", evidence, foreign.source, "warning")
        if own.discarded and not own.held:
            evidence = "The gradients are cleared after the backward pass and before the step, which then has none."
            self._see(own, "gradients-discarded", evidence, source)
        elif same := [each for each in lost if each.source in {used.source for used in fresh}]:
            evidence = "Of the backward passes that are meant to add up, only the last one reaches the step."
            self._see(own, "gradients-discarded", evidence, same[0].source)
        for each in own.held:
            each.users.add(id(optimizer))
        own.discarded = []

    def after_step(self, optimizer: Optimizer) -> None:
        if (own := self._gradients.get(optimizer)) is None:
            return
        own.is_unscaled = False
        own.marks = own.marks[0], self._marks(own)[1]
        if own.seen or own.faults:
            own.faults = Counter({evidence: own.faults[evidence] + 1 for evidence in own.seen})
            for code, evidence, source, level in own.seen.values():
                if own.faults[evidence] == _STEPS_RUNNING:
                    self.run.add(found(code, evidence, source=source, level=level))
            own.seen = {}
        self._steps_followed += 1
        is_first_look = self.loop.rounds < _STEPS_OF_REST
        if (
            self._steps_followed >= _STEPS_OF_A_LOOK
            and not is_first_look
            and not any(each.faults for _, each in self._all())
        ):
            self.loop.rest(self, _STEPS_OF_REST)
            self._steps_followed = 0
            self._gradients.clear()

    def finish(self) -> None:
        if self._has_followed and self.run.result.steps > _STEPS_RUNNING:
            self.run.passed(_CODES if self._has_clipped else _CODES[:2])
        elif self.loop.steps:
            self.run.abstained(_CODES[:2], f"it needs {_STEPS_RUNNING + 1} steps on the gradients of a backward pass")
