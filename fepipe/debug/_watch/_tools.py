"""The base of the tools that listen to a loop, and what hands the events to them."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from fepipe.backends._loops import Backward, Fetch, Following, LoopListener, Pass
from fepipe.backends._protocol import Backend, Optimizer, Tensor
from fepipe.debug._watch._audience import Audience
from fepipe.debug._watch._batches import RecentBatches
from fepipe.debug._watch._run import WatchedRun

# Of one optimizer, before its rival takes its first.
MOST_TURNS = 8


class Loop(LoopListener):
    """What all tools know of a framework's loop. It hears each event first, and hands it on.

    Attributes:
        steps: how many each living optimizer has taken.
        rounds: the steps of this loop. The run counts those of Keras and of an Estimator too.
        has_rivals: several optimizers take turns.
        generalises: an evaluation has been seen to class its samples far better than chance.
        has_stepped_by_hand: the script has no optimizer, and has moved the weights since the last backward pass.
        epochs: how often a loader has come to its end since the first step, at most.
    """

    following: Following

    def __init__(self, run: WatchedRun, backend: Backend, tools: Sequence[Callable[["Loop"], "Tool"]]) -> None:
        self.run = run
        self.backend = backend
        self.steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._ends: dict[int, int] = {}
        self.batches = RecentBatches(backend)
        self.has_rivals = self.generalises = self.has_optimizer = self.has_stepped_by_hand = False
        self._followed: Tensor = None
        self._values: bytes | None = None
        self.rounds = 0
        self._round: set[int] = set()
        self._first_weights: dict[int, int] = {}
        self._resting: dict[Tool, int] = {}
        self.audience = Audience(run, LoopListener)
        self.audience.seat(self, [make(self) for make in tools])

    def rest(self, tool: "Tool", steps: int) -> None:
        """Tell a tool nothing for so many steps."""
        self.audience.excuse(tool)
        self._resting[tool] = self.rounds + steps

    @property
    def epochs(self) -> int:
        return max(self._ends.values(), default=0)

    def on_fetch(self, event: Fetch) -> None:
        self.run.waited(event.seconds)
        self.run.attempt("the naming of samples", self.batches.add, event, not self.rounds)
        if event.batch is None and self.run.result.steps:
            self._ends[id(event.loader)] = self._ends.get(id(event.loader), 0) + 1
        self.audience.tell("on_fetch", event)

    def on_pass(self, event: Pass) -> None:
        self.audience.tell("on_pass", event)
        if not event.records:
            self.batches.note_use()

    def before_backward(self, event: Backward) -> None:
        self.has_stepped_by_hand = False
        if not self.has_optimizer:
            self._notice_step_by_hand(event)
        self.audience.tell("before_backward", event)
        if self.has_stepped_by_hand:
            self.run.stepped(self.rounds)

    def after_backward(self, event: Backward) -> None:
        self.audience.tell("after_backward", event)
        self.batches.note_use()

    def _notice_step_by_hand(self, event: Backward) -> None:
        """Without any optimizer, a step is a change of the weights between two backward passes."""
        if self._followed is None:
            weights = self.backend.loops.weights_behind(event.loss)
            self._followed = min(weights, key=lambda weight: weight.numel(), default=None)
        if self._followed is not None:
            before, self._values = self._values, self.backend.tensors.to_numpy(self._followed).tobytes()
            self.has_stepped_by_hand = before not in (None, self._values)
            self.rounds += self.has_stepped_by_hand

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        self.steps[optimizer] = 0
        self.has_optimizer = True
        self.audience.tell("on_new_optimizer", optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        self.steps[optimizer] = steps = self.steps.get(optimizer, 0) + 1
        self.has_optimizer = True
        # Optimizers that take turns, as a GAN's do, make one step together.
        if steps == 1:
            held = self.backend.optimizers.held_by(optimizer)
            self._first_weights[id(optimizer)] = id(held[0]) if held else id(optimizer)
        owner = self._first_weights[id(optimizer)]
        is_new_stage = steps == 1 and self.rounds > MOST_TURNS
        if not self._round or owner in self._round or is_new_stage:
            self._round = set()
            self.rounds += 1
        self.has_rivals |= bool(self._round)
        self._round.add(owner)
        for tool, until in list(self._resting.items()):
            if self.rounds >= until:
                del self._resting[tool]
                self.audience.wake(tool)
        self.audience.tell("after_step", optimizer)
        self.run.stepped(self.rounds)

    def on_fault(self, error: Exception) -> None:
        self.run.drop("the watch on the loop", error)

    def paused(self, is_fit: bool) -> AbstractContextManager[None]:
        """Optimizers that have yet to step as an Estimator begins are taken to be its own."""
        for optimizer in [optimizer for optimizer, steps in self.steps.items() if is_fit and not steps]:
            del self.steps[optimizer]
        return self.following.paused()

    def finish(self) -> None:
        with self.following.paused():
            self.audience.call("finish")


class Tool(LoopListener):
    TITLE: str

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.run = loop.run
        self.backend = loop.backend

    def finish(self) -> None:
        """The script has ended, in whatever way."""
