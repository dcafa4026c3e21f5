"""The Trace that says where the time goes."""

import time
from collections import Counter, defaultdict
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

from fepipe._core import checks
from fepipe._core.files import PathLike
from fepipe._core.keys import MODES
from fepipe._core.stateful import Attributes, preserved
from fepipe._core.table import format_table
from fepipe._estimator._data import Data
from fepipe._estimator._system import System
from fepipe._estimator._trace import Trace, TraceOrder
from fepipe._instrument._events import OpEvent
from fepipe._instrument._stopwatch import Stopwatch, this_lane
from fepipe.debug._speed._profile import Profile, TimedStep, make_profile
from fepipe.ops.numpyop._base import kind_of
from fepipe.schedule import _items_at_epoch

_MOST_KERNELS = 15


class _ModeClock(Stopwatch):
    """Times only what happens in one mode."""

    def __init__(self, system: System) -> None:
        backend = system.network.backend
        super().__init__(backend.devices.synchronize if backend else None)
        self._system = system
        self.mode: str | None = None

    def around_op(self, event: OpEvent) -> AbstractContextManager[None]:  # type: ignore[override]
        return super().around_op(event) if self._system.mode == self.mode else nullcontext()


def _joined(first: TimedStep, second: TimedStep) -> TimedStep:
    return TimedStep(first.spans + second.spans, first.periods + second.periods, first.samples + second.samples)


def _kernel_table(rows: list[tuple[str, int, float]], steps: int) -> str:
    """A window that an evaluation has interrupted gives a kernel several rows."""
    calls: Counter[str] = Counter()
    seconds: defaultdict[str, float] = defaultdict(float)
    for name, count, spent in rows:
        calls[name] += count
        seconds[name] += spent
    slowest = sorted(seconds, key=lambda name: -seconds[name])[:_MOST_KERNELS]
    cells = [(name, calls[name], f"{1000 * seconds[name] / steps:.3f}") for name in slowest]
    return format_table(["kernel", "calls", "ms/step"], cells, (1, 2))


class ProfileTrace(Trace):
    """Find where the time of a training step goes, and name the bottleneck.

    It times a window of steps, part by part, and after that costs nothing. Steps that compile or start workers are left
    out. The parts add up to the wall time; work on other threads or in workers is listed separately, as overlapped. In
    a run by steps, a step is an update with all its batches, and evaluations in between are left out.

    Args:
        start: the first step of the window. A run that ends before it is profiled on the steps that it had.
        steps: the length of the window.
        mode: the mode to profile. By default, the first that runs.
        look_inside: run TensorFlow eagerly within the window, and NumpyOps unfused, so that each op has its own figure.
        kernels: also take the framework profiler's table of kernels, which slows the window down.
        timeline: a JSON file to write for Perfetto.
        verbose: print the profile when the window ends.

    Attributes:
        profile: the Profile, once the window or the run has ended.
    """

    # It comes last, so that a step ends when it is told.
    run_order = TraceOrder.PROFILE

    def __init__(
        self,
        start: int = 3,
        steps: int = 20,
        *,
        mode: str | None = None,
        look_inside: bool = False,
        kernels: bool = False,
        timeline: PathLike | None = None,
        verbose: bool = True,
    ) -> None:
        self._asked = checks.one_of("mode", mode, (None, *MODES[:3]))
        # It must hear of an evaluation that interrupts training.
        super().__init__(mode=("train", "eval") if mode == "train" else mode)
        self.start = checks.whole_number("start", start)
        self.steps = checks.whole_number("steps", steps)
        self.look_inside = checks.flag("look_inside", look_inside)
        self.kernels = checks.flag("kernels", kernels)
        self.timeline = timeline
        self.verbose = checks.flag("verbose", verbose)
        self.profile: Profile | None = None

    def on_prepare(self, cleanup: ExitStack) -> None:
        self._watching = cleanup.enter_context(ExitStack())
        self._window = cleanup.enter_context(ExitStack())
        self._clock = _ModeClock(self.system)
        self._clock.needs_eager = self.look_inside
        self._pipeline_clock = Stopwatch()
        self._steps: list[TimedStep] = []
        self._kernel_rows: list[tuple[str, int, float]] = []
        # What has been timed of the present step.
        self._begun = TimedStep([], [], 0)
        self._paused = False
        self._count = 0
        self._active = False
        # `test` after `fit` leaves the training profile in place, unless it was asked for by name.
        self._done = self.system.mode == "test" and self.profile is not None and not self._asked

    def on_epoch_begin(self, data: Data) -> None:
        system = self.system
        self._clock.mode = self._clock.mode or self._asked or system.mode
        if system.mode == self._clock.mode and not self._done:
            self._watch()
        elif self._active:
            self._pause()

    def _watch(self) -> None:
        instrumentation = self.system.instrumentation
        self._active = True
        self._watching.enter_context(instrumentation.subscribe(self._clock))
        self._watching.enter_context(preserved(Attributes(instrumentation, "pipeline_stopwatch")))
        instrumentation.pipeline_stopwatch = self._pipeline_clock
        if self._count + 1 == self.start or (self._paused and self._count >= self.start):
            self._open_window()
        self._paused = False
        self._mark = time.perf_counter()

    def _pause(self) -> None:
        """The other Traces have already begun the evaluation, so training ended with the last thing that was timed."""
        self._note(0, until=max([self._mark, *(span.end for span in self._clock.spans)]))
        self._active = False
        self._paused = True
        self._watching.close()
        self._window.close()

    def _open_window(self) -> None:
        if self.kernels and (backend := self.system.network.backend):
            self._window.close()
            self._window.enter_context(backend.profiler.kernel_times(self._kernel_rows))

    def _note(self, samples: int, until: float) -> None:
        spans = [span for span in self._clock.spans if span.start >= self._mark]
        self._clock.spans.clear()
        self._begun = _joined(self._begun, TimedStep(spans, [(self._mark, until)], samples))

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        if system.mode != self._clock.mode:
            return
        if self._paused:  # The evaluation was cut short.
            self._watch()
        if not self._active:
            return
        self._note(system.batch_size, time.perf_counter())
        if system.mode != "train" or system.progress.ends_step:
            self._end_step()
        self._mark = time.perf_counter()

    def _end_step(self) -> None:
        self._count += 1
        self._steps = [*self._steps, self._begun][-self.steps :]
        self._begun = TimedStep([], [], 0)
        if self._count < self.start - self.steps:
            self._pipeline_clock.spans.clear()
        if self._count >= self.start + self.steps - 1:
            self._finish()
        elif self._count + 1 == self.start:
            self._open_window()

    def on_epoch_end(self, data: Data) -> None:
        if self.system.mode != self._clock.mode:
            if self._paused:
                self._watch()
            return
        if self._active and (self._steps or self._begun.periods):
            is_between_steps = not self._begun.periods
            self._note(0, time.perf_counter())
            if is_between_steps:
                self._steps[-1] = _joined(self._steps[-1], self._begun)
                self._begun = TimedStep([], [], 0)
        self._active = False
        self._watching.close()

    def on_end(self, data: Data) -> None:
        if not self._done and self._steps:
            self._finish()

    def _finish(self) -> None:
        self._done = True
        self._active = False
        self._watching.close()
        self._window.close()
        in_window = self._count - self.start + 1
        steps = self._steps[-in_window:] if in_window > 0 else self._steps[1:] or self._steps
        pipeline = self.system.pipeline
        fuses = any(kind_of(op).fuses for op in _items_at_epoch(pipeline.ops, self.system.epoch_idx))
        fused = fuses and pipeline.opener.fuser is not None and not self.look_inside
        self.profile = make_profile(steps, self._pipeline_clock.spans, this_lane(), fused)
        if self._count == 1:
            self.profile.notes.append("Only the first step was seen, so the figures include compiling and start-up.")
        if self.kernels and in_window <= 0:
            self.profile.notes.append(f"There is no table of kernels, since the run ended before step {self.start}.")
        if self._kernel_rows:
            self.profile.kernels = _kernel_table(self._kernel_rows, len(steps))
        if self.system.failure is None:
            self._add_other_ranks(self.profile)
        self.system.strategy.on_rank_zero(partial(self._publish, self.profile))

    def _add_other_ranks(self, profile: Profile) -> None:
        working = sum(part.seconds for part in profile.parts if part.kind != "communication")
        everyone = self.system.gather((working / profile.steps, profile.samples / profile.steps))
        seconds, samples = zip(*everyone, strict=True)
        profile.compare_ranks(seconds)
        profile.samples = round(sum(samples) * profile.steps)

    def _publish(self, profile: Profile) -> None:
        if self.timeline is not None:
            profile.save_timeline(self.timeline)
        if self.verbose:
            print(profile, flush=True)
