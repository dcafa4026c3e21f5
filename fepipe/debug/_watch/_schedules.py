"""Compare how a schedule is stepped with what it was made for."""

import os
from dataclasses import dataclass
from typing import Any

from fepipe.backends._loops import Backward
from fepipe.backends._protocol import Optimizer
from fepipe.debug._check._findings import found
from fepipe.debug._watch._tools import Loop, Tool

_CODE = "schedule-misused"
_FEWEST_STEPS = 8
_NEXT_TO_NOTHING = 1e-3


@dataclass
class _Schedule:
    """`moves` counts the scheduler's steps up to the optimizer's latest, and `idle` the updates at next to no rate."""

    scheduler: Any
    source: str | None
    start: int
    steps: int = 0
    moves: int = 0
    idle: int = 0
    rate: float = 0.0
    peak: float = 0.0
    is_told: bool = False
    first_best: float | None = None

    @property
    def optimizer(self) -> Optimizer:
        """Accelerate wraps the one that steps."""
        return getattr(self.scheduler.optimizer, "optimizer", self.scheduler.optimizer)


class Schedules(Tool):
    TITLE = "the watch on the learning rate"

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._schedules: list[_Schedule] = []
        self._may_skip_steps = False
        self._is_judged = False

    def on_new_scheduler(self, scheduler: Any, source: str | None) -> None:
        """One that is made of others comes after them, and stands for them."""
        parts = [id(part) for held in vars(scheduler).values() if isinstance(held, list | tuple) for part in held]
        self._schedules = [each for each in self._schedules[-8:] if id(each.scheduler) not in parts]
        self._schedules.append(_Schedule(scheduler, source, scheduler.last_epoch))
        self.loop.audience.wake(self)

    def _of(self, optimizer: Optimizer) -> list[_Schedule]:
        return [each for each in self._schedules if each.optimizer is optimizer]

    def before_backward(self, event: Backward) -> None:
        self._may_skip_steps |= event.is_scaled

    def before_step(self, optimizer: Optimizer, source: str | None) -> None:
        for own in self._of(optimizer):
            own.moves = own.scheduler.last_epoch - own.start
            if own.moves == 1 and own.first_best is None:
                own.first_best = getattr(own.scheduler, "best", None)
            if not own.steps:
                if own.moves == 1 and not (self._may_skip_steps or optimizer.state or own.start):
                    fix = "Call scheduler.step() after optimizer.step()."
                    self._tell(
                        own, "It is stepped before the optimizer, so its first learning rate is never used.", fix
                    )
                own.start, own.moves = own.scheduler.last_epoch, 0  # The script may have resumed.
            own.rate = self.backend.optimizers.get_lr(optimizer)
            own.peak = max(own.peak, own.rate)
            own.idle += own.rate <= _NEXT_TO_NOTHING * own.peak

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._schedules:
            self.loop.audience.excuse(self, "before_backward", "before_step", "after_step")
        for own in self._of(optimizer):
            own.steps += 1
            # Accelerate steps a scheduler once for each rank.
            most = own.steps * int(os.environ.get("WORLD_SIZE", "1")) if own.steps == _FEWEST_STEPS else own.moves
            if own.moves > 1.5 * most > 0 and not self._may_skip_steps:
                evidence = f"It has been stepped {own.moves} times in {own.steps - 1} updates."
                self._tell(own, evidence, "Step the scheduler only when the optimizer steps.")
            elif not own.steps % 1024:
                self._judge(own, False)

    def finish(self) -> None:
        for own in self._schedules:
            self._judge(own, self.run.is_complete)
        if self._is_judged:
            self.run.passed([_CODE])

    def _judge(self, own: _Schedule, is_over: bool) -> None:
        scheduler, steps = own.scheduler, own.steps
        if is_over and not steps and len(self._schedules) == 1 and self.loop.rounds >= _FEWEST_STEPS:
            fix = "Make the scheduler from the optimizer that the loop steps."
            self._tell(own, "It belongs to an optimizer that never takes a step.", fix)
        if steps < _FEWEST_STEPS:
            return
        self._is_judged = True
        moves = scheduler.last_epoch - own.start
        often = f"It has been stepped {moves} times in {steps} updates"
        base = max(getattr(scheduler, "base_lrs", None) or [0])
        length = getattr(scheduler, "T_max", None)
        planned = getattr(scheduler, "total_steps", None)
        is_by_epoch = moves < steps / 2
        if not moves and (self.loop.epochs > 1 or is_over) and not self._has_stand_in(own):
            self._tell(own, f"{often}, so the learning rate has stayed at {own.rate:.3g}.", "Call scheduler.step().")
        elif hasattr(scheduler, "patience"):
            if own.first_best == scheduler.best and own.rate < own.peak / 2 and self.run.loss_has_fallen():
                evidence = (
                    f"With mode={scheduler.mode!r}, its metric has never improved on the first, {scheduler.best:.3g}."
                )
                fix = "Use mode='max' for an accuracy, and 'min' for a loss."
                self._tell(
                    own, f"{evidence} The learning rate is down to {own.rate:.3g}, yet the loss has fallen.", fix
                )
        elif own.idle > steps / 2 and not (is_by_epoch and own.peak and self.run.loss_has_fallen()):
            self._tell(own, f"{often}, and {own.idle} of those had a learning rate near 0. It is {own.rate:.3g} now.")
        elif length and moves > 2 * length + 1:
            self._tell(own, f"{often}, but T_max is {length}, so the learning rate has fallen and risen again.")
        elif is_over and is_by_epoch and planned and moves < planned / 2:
            self._tell(own, f"{often}, but was made for {planned} steps.")
        elif is_over and is_by_epoch and own.rate == own.peak < base / 2:
            self._tell(own, f"{often}, and the learning rate has warmed up to {own.rate:.3g} of {base:.3g}.")

    def _has_stand_in(self, own: _Schedule) -> bool:
        """Another scheduler may act on the same optimizer, or the script may set the rate itself."""
        others = (each for each in self._schedules if each is not own)
        return own.rate != own.peak or any(each.optimizer is own.optimizer for each in others)

    def _tell(self, own: _Schedule, evidence: str, fix: str | None = None) -> None:
        if not own.is_told:
            own.is_told = True
            self.run.add(found(_CODE, evidence, op=type(own.scheduler).__name__, source=own.source, fix=fix))
