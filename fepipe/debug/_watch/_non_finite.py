"""Catch the first loss or gradient that is not finite, and search a copy of its step for the origin."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from fepipe._core.cluster import this_rank
from fepipe._core.seeds import SampleRef
from fepipe._core.values import batch_length
from fepipe._estimator._estimator import Estimator
from fepipe._estimator._state import random_state
from fepipe._pipeline._request import Request
from fepipe.backends._loops import Backward, Pass
from fepipe.backends._programs import IncompleteError, Value, copy_of
from fepipe.backends._protocol import Tensor
from fepipe.debug._check._findings import Finding, found
from fepipe.debug._check._registry import NotRunError
from fepipe.debug._nan._report import NaNReport
from fepipe.debug._nan._rerun import Incident, Rerun
from fepipe.debug._nan._search import search
from fepipe.debug._watch._rebuilding import CopiedStep, batch_of
from fepipe.debug._watch._tools import Loop, Tool
from fepipe.ops._runner import ops_in

_RECENT_LOSSES = 50
# A loss scaler halves its scale after each overflow. From 65,536, it is far below 1 after so many.
_MOST_OVERFLOWS = 24


@contextmanager
def step_again(loop: Loop, value: Value, losses: list[float]) -> Iterator[tuple[Estimator, Incident]]:
    """Yield the step that has just made a value, on copies, with the draws that it made."""
    backend = loop.backend
    loop.following.name_now()
    loss = copy_of(value, backend.autodiff.copy)
    batch = batch_of(backend, [loss])
    with loop.run.aside():
        step = CopiedStep(backend, [loss], None, loop.following.names)
        step.optimizer = backend.optimizers.optimizer(step.model, "sgd")
        rates = [backend.optimizers.get_lr(each) for each, steps in loop.steps.items() if steps]
        backend.optimizers.set_lr(step.optimizer, max(rates, default=0.0))
        backend.loops.mend_statistics(step.model)
        step.draws_again = True
        with step.leaving_no_trace(), step.as_estimator([batch], None) as estimator:
            keyed = dict(zip(step.batch_keys, batch, strict=True))
            size = batch_length(keyed)
            rows = [SampleRef("train", "", 0, 1, row, row) for row in range(size)]
            state = random_state(backend, [])
            yield estimator, Incident(Request("train", 1), None, 0, keyed, size, rows, state, {}, losses)


class NonFinite(Tool):
    TITLE = "the search for NaN"

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._losses: deque[float] = deque(maxlen=_RECENT_LOSSES)
        self._overflows = 0
        self._is_found = False

    def before_backward(self, event: Backward) -> None:
        loss = event.total
        self.run.note_loss(event.source or "loss", loss)
        if math.isfinite(loss):
            self._losses.append(abs(loss))
        else:
            self._report(event.value, "The loss", event.source)

    def after_backward(self, event: Backward) -> None:
        if not self._is_found:
            backend = self.backend
            weights = chain(*filter(None, map(backend.optimizers.held_by, self.loop.steps)))
            gradients = [gradient for gradient in map(backend.loops.gradient_of, weights) if gradient is not None]
            is_finite = not gradients or backend.autodiff.all_finite(gradients)
            self._overflows = 0 if is_finite else self._overflows + 1
            if self._overflows > (_MOST_OVERFLOWS if event.is_scaled else 0):
                self._report(event.value, "A gradient", event.source)

    def on_pass(self, event: Pass) -> None:
        """A pass that is trained on shows in its loss."""
        first = event.outputs[0]
        if event.records or self._is_found or "float" not in self.backend.tensors.dtype(first):
            return
        if math.isnan(float(first.sum())) and np.isnan(self._as_array(first)).any():
            self._report(event.value_of(first), "The model's result", event.source, is_trained=False)

    def _as_array(self, tensor: Tensor) -> np.ndarray:
        return self.backend.tensors.to_numpy(tensor)

    def finish(self) -> None:
        """A script may stop at a NaN before its backward pass, and some losses refuse one."""
        if (latest := self.loop.following.latest()) is not None:
            value, tensor = latest
            values = self._as_array(tensor)
            if np.isnan(values).any() or (not values.ndim and np.isinf(values)):
                what = "The model's result" if values.ndim else "The loss"
                self._report(value, what, value.call.source if value.call else None)
        if self.run.result.losses:
            self.run.passed(["non-finite"])

    def _report(self, value: Value, what: str, source: str | None, is_trained: bool = True) -> None:
        if self._is_found:
            return
        self._is_found = True
        steps = self.run.result.steps
        when = f"in step {steps + 1}" if is_trained else f"in a pass without gradients after step {steps}"
        plain = f"{what} is not finite {when}."
        try:
            finding = self._searched(value, when)
        except (IncompleteError, NotRunError) as reason:
            finding = found("non-finite", f"{plain} Its origin is not known, since {reason}.", source=source)
        except Exception as error:
            self.run.drop(self.TITLE, error)
            finding = found("non-finite", plain, source=source)
        if finding is None and what == "A gradient" and this_rank().count > 1:
            if this_rank().number == 0:
                evidence = f"{plain} It came from another process (rank), which reports its origin."
                self.run.add(found("non-finite", evidence, source=source, fix="See that process's finding."))
            return
        self.run.add(finding or found("non-finite", f"{plain} Run again on a copy, the step is finite.", source=source))

    def _searched(self, value: Value, when: str) -> Finding | None:
        with step_again(self.loop, value, list(self._losses)) as (estimator, incident):
            result = search(Rerun(estimator.pipeline, estimator.network, incident))
            source = next(op.declared_at for op in ops_in(estimator.network.ops))
        return None if result is None else self._told(result[0], list(incident.batch.values()), when, source)

    def _told(self, report: NaNReport, batch: list[np.ndarray], when: str, source: str | None) -> Finding:
        if report.weight is not None and self.run.result.steps:
            report = replace(
                report,
                cause=f"{report.weight!r} stopped being finite in an update, though the gradients were finite.",
                remedy="Lower the learning rate, and check the optimizer's epsilon, especially in float16.",
            )
            headline = f"NaN or infinity in {report.weight!r} of layer {report.layer!r}"
        else:
            headline = replace(report, op=None if report.layer else report.op).headline.rpartition(" (")[0]
        samples = "" if report.weight else f" {self._samples(report, batch)}"
        is_of_data = report.stage == "dataset"
        where: dict[str, Any] = {"layer": report.layer, "source": report.source or source, "is_root": is_of_data}
        evidence = f"{headline}, {when}.{samples} {report.cause}"
        return found("non-finite", evidence, fix=report.remedy, key=report.key if is_of_data else None, **where)

    def _samples(self, report: NaNReport, batch: list[np.ndarray]) -> str:
        if len(report.rows) >= report.batch_size > 1:
            return f"All {report.batch_size} samples of the batch fail."
        return f"Samples: {self.loop.batches.named(report.rows, report.batch_size, batch)}."
