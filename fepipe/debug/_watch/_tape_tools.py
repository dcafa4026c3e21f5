"""The base of the tools that listen to a TensorFlow loop, and what hands the events to them."""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fepipe._core.users_code import users_frames
from fepipe._core.values import leaves
from fepipe.backends._protocol import Optimizer
from fepipe.backends._registry import get_backend
from fepipe.backends._tapes import Applied, Fit, TapeFollowing, TapeListener
from fepipe.debug._watch._audience import Audience
from fepipe.debug._watch._run import WatchedRun
from fepipe.debug._watch._tools import MOST_TURNS, Loop


class TapeLoop(TapeListener):
    """It hears each event first, and hands it on. `fit` is the latest call of Keras's, until it has come to its end."""

    following: TapeFollowing

    def __init__(self, run: WatchedRun, tools: Sequence[Callable[["TapeLoop"], "TapeTool"]]) -> None:
        self.run = run
        self.fit: Fit | None = None
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._round: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._audience = Audience(run, TapeListener)
        self._audience.seat(self, [make(self) for make in tools])

    def before_fit(self, event: Fit) -> None:
        self.fit = event
        self._audience.tell("before_fit", event)

    def after_fit(self, *arguments: object) -> None:
        self._audience.tell("after_fit", *arguments)
        self.fit = None

    def on_wait(self, seconds: float) -> None:
        if self.run.result.steps:  # Until then, the graph is being traced.
            self.run.waited(seconds)

    def after_steps(self, optimizers: Sequence[Optimizer], count: int) -> None:
        """Optimizers that take turns, as a GAN's do, make one step together."""
        steps = self.run.result.steps
        is_new_stage = optimizers[0] not in self._optimizers and steps > MOST_TURNS
        if not self._round or optimizers[0] in self._round or is_new_stage:
            self._round.clear()
            steps += count
        self._round.update(optimizers)
        self._optimizers.update(optimizers)
        self.run.stepped(steps)
        self._audience.tell("after_steps", optimizers, count)

    def on_fault(self, error: Exception) -> None:
        self.run.drop("the watch on the loop", error)

    def on_trial(self, first: Applied) -> None:
        self._audience.call("on_trial", first)

    def as_loop(self) -> Loop:
        """For the tools that serve both frameworks. Loading the backend any earlier would change its settings."""
        loop = Loop(self.run, get_backend("tf"), ())
        loop.following = self.following  # type: ignore[assignment]
        loop.steps.update(dict.fromkeys(self._optimizers, 1))
        return loop

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield those that `fit` was given, and then all of the script's, with its names for them."""
        scopes = [dict(frame.f_locals) for frame in users_frames()] + [vars(sys.modules["__main__"])]
        variables = [(name, value) for scope in scopes for name, value in scope.items() if not name.startswith("_")]
        given = [] if self.fit is None else [each for each in leaves(self.fit.x) if hasattr(each, "__array__")]
        for array in given:
            yield (
                next((name for name, value in variables if value is array), "the data given to fit"),
                np.asarray(array),
            )
        arrays = [(name, value) for name, value in variables if isinstance(value, np.ndarray) and value.ndim]
        yield from sorted(arrays, key=lambda entry: -len(entry[1]))

    def finish(self) -> None:
        with self.following.paused():
            self._audience.call("finish")


class TapeTool(TapeListener):
    TITLE: str

    def __init__(self, loop: TapeLoop) -> None:
        self.loop = loop
        self.run = loop.run

    def on_trial(self, first: Applied) -> None:
        """The variables are as before this first step of a stage, and will be put back."""

    def finish(self) -> None:
        """The script has ended, in whatever way."""
