"""One watched run: what its tools share, and how each is kept from harming the script."""

import io
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress

import numpy as np

from fepipe._core.cluster import as_one_process, this_rank
from fepipe._core.generators import RandomGenerators
from fepipe._core.stateful import preserved
from fepipe.debug._check._findings import CheckResult, Finding, folded
from fepipe.debug._watch._result import WatchResult
from fepipe.debug._watch._wording import for_a_script
from fepipe.errors import printable_lines

_MOST_LOSSES = 2000


class EnoughSteps(BaseException):
    """Ends the script. It is no Exception, so that the script's own handlers let it pass."""


class WatchedRun:
    """The findings and figures of one run.

    Attributes:
        seconds: the longest that the checks may take.
        is_complete: the script came to its own end, without an error.
        pauses: each keeps a framework's loop from being followed for a block, and is told whether that is a `fit`.
    """

    def __init__(self, most_steps: int | None, ignore: Collection[str], seconds: float) -> None:
        self.result = WatchResult()
        self.ignore = ignore
        self.seconds = seconds
        self.is_complete = self.is_interrupted = False
        self.pauses: list[Callable[[bool], AbstractContextManager[object]]] = []
        self._most_steps = most_steps
        self._findings: list[Finding] = []
        self._stream = sys.stderr
        self._first_batch: float | None = None
        self._waited = self._set_aside = 0.0
        self._strides: dict[str, int] = {}

    def say(self, text: str) -> None:
        with suppress(OSError, ValueError):  # The script may have closed the stream.
            sys.stdout.flush()
            print(printable_lines(text), file=self._stream, flush=True)

    def add(self, *findings: Finding, are_of_an_estimator: bool = False) -> None:
        """Show each finding at once, unless it is known already or follows from one that is."""
        known = {(each.code, each.place) for each in self.result.findings}
        for finding in findings if are_of_an_estimator else map(for_a_script, findings):
            # Of one fault in many layers, the first is enough.
            if not any((each.code, each.evidence) == (finding.code, finding.evidence) for each in self._findings):
                self._findings.append(finding)
                self.result.skipped.pop(finding.code, None)
        self.result.findings = folded(self._findings, self.ignore)
        rank = this_rank()
        for finding in self.result.findings:
            # Every rank would say the same of the script. Only the data is its own.
            if (finding.code, finding.place) not in known and (not rank.number or finding.code == "non-finite"):
                self.say(f"\nfepipe{f', rank {rank.number}' if rank.count > 1 else ''}: {finding}\n")

    def add_checks(self, checked: CheckResult, are_of_an_estimator: bool = False) -> None:
        self.add(*checked.findings, are_of_an_estimator=are_of_an_estimator)
        self.passed(checked.passed)
        for name, reason in checked.skipped.items():
            self.abstained([name], reason)

    def passed(self, names: Iterable[str]) -> None:
        failed = {finding.code for finding in self._findings}
        for name in (name for name in names if name not in self.result.passed and name not in failed):
            self.result.passed.append(name)
            self.result.skipped.pop(name, None)

    def abstained(self, names: Iterable[str], reason: str) -> None:
        judged = {*self.result.passed, *(finding.code for finding in self._findings)}
        self.result.skipped |= {name: reason for name in names if name not in judged}

    def attempt(self, tool: str, work: Callable[..., object], *arguments: object) -> None:
        """Do a tool's work. If that fails, the tool is dropped."""
        if tool not in self.result.dropped:
            try:
                work(*arguments)
            except Exception as error:
                self.drop(tool, error)

    def drop(self, tool: str, error: Exception) -> None:
        self.result.dropped.setdefault(tool, "".join(traceback.format_exception_only(error)).splitlines()[0][:200])
        if os.environ.get("FEPIPE_TRACEBACK"):
            self.say("".join(traceback.format_exception(error)))

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Run the script's code again, with no output and no trace in the random generators or the times."""
        start = time.perf_counter() - self._set_aside
        with ExitStack() as stack:
            stack.callback(lambda: setattr(self, "_set_aside", time.perf_counter() - start))
            for context in (redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), as_one_process()):
                stack.enter_context(context)
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), preserved(RandomGenerators()):
                yield

    def waited(self, seconds: float) -> None:
        """Count a wait for a batch. That for the very first is start-up."""
        if self._first_batch is None:
            self._first_batch, self._set_aside = time.perf_counter(), 0.0
        else:
            self._waited += seconds

    def note_loss(self, name: str, loss: float) -> None:
        curve = self.result.losses.setdefault(name, [])
        stride = self._strides.setdefault(name, 1)
        if not self.result.steps % stride:
            curve.append((self.result.steps + 1, loss))
        if len(curve) > _MOST_LOSSES:
            curve[:] = curve[::2]
            self._strides[name] *= 2

    def stepped(self, steps: int) -> None:
        """Take the number of steps so far. This may end the script, so no tool may be at work."""
        self.result.steps = max(self.result.steps, steps)
        if self._first_batch is not None and self.result.steps > 1:
            self.result.data_wait = min(self._waited / (time.perf_counter() - self._first_batch - self._set_aside), 1)
        if self._most_steps is not None and self.result.steps >= self._most_steps:
            raise EnoughSteps

    def loss_has_fallen(self) -> bool:
        """Tell whether any loss of the run itself has clearly come down."""
        for curve in self.result.losses.values():
            losses = np.array([loss for _, loss in curve])
            first, last = losses[: max(1, min(len(losses) // 5, 10))], losses[-max(1, len(losses) // 5) :]
            if np.mean(first) - np.mean(last) > 0.1 * abs(np.mean(first)):
                return True
        return False
