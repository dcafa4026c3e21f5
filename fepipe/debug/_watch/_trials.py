"""Run the checks on a copy of the first step, with the batches of the steps that follow it."""

import re
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fepipe._core.cluster import this_rank
from fepipe._core.machine import free_memory
from fepipe.backends._loops import Backward, Clipping, Fetch
from fepipe.backends._programs import IncompleteError, Value, calls_behind, copy_of, outline, outside_values
from fepipe.backends._protocol import Optimizer
from fepipe.debug._check._findings import CheckResult, Finding, folded
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._registry import CHECKS, NotRunError
from fepipe.debug._check._running import run_checks
from fepipe.debug._watch._parts import is_data
from fepipe.debug._watch._rebuilding import TIME_IS_UP, CopiedStep, batch_of
from fepipe.debug._watch._tools import Loop, Tool

# Gathering batches ends at the first of these limits.
_MOST_STEPS, _MOST_SAMPLES, _MOST_BYTES, _MOST_SECONDS = 32, 1024, 2**28, 10.0
_MOST_OPTIMIZERS = 3
# A copy, its gradients, an optimizer's state, and what the checks keep to put them back.
_COPIES_OF_THE_WEIGHTS = 12
# The run itself shows these, on all of its batches.
_SEEN_IN_THE_RUN = ("step-failed", "kept-graph", "not-updated")
# One batch says little of a whole run, so these wait to see whether the run's own loss falls.
_UNLESS_IT_LEARNS = ("rate-too-low", "cannot-overfit")
# Any model can learn wrong labels by heart, so this waits to see whether it does well on new samples.
_UNLESS_IT_GENERALISES = ("labels-misaligned", "warning")
_STEPS_TO_LEARN = 500
_NO_TRIAL_STEP = "the copy does not take a step as the script does"
# Checks that give these reasons are about a Pipeline. What they ask of an evaluation is asked of the script's own.
_OF_A_PIPELINE = ("the samples come from a loader", "there is no evaluation data")


@dataclass(eq=False)
class _Trial:
    """One optimizer's step.

    Attributes:
        outlines: those of its backward passes, which gave the losses `expected` and took `factor` batches each.
        update: the arguments for an UpdateOp that clips as the script does.
        is_partial: the loss reaches weights that this optimizer does not hold.
    """

    step: CopiedStep
    outlines: list[object]
    expected: list[float]
    factor: int
    source: str | None
    update: dict[str, Any]
    is_partial: bool
    batches: list[list[np.ndarray]] = field(default_factory=list)
    indices: list[list[int] | None] = field(default_factory=list)
    rows: set[int] = field(default_factory=set)
    is_full: bool = False

    def add(self, batch: list[np.ndarray], indices: list[int] | None) -> None:
        """A batch that has come before ends the gathering, since copies of samples would mislead the checks."""
        largest = max(batch, key=lambda each: each.size)
        rows = {hash(row.tobytes()) for row in largest}
        self.is_full |= len(rows & self.rows) > len(rows) / 2
        if not self.is_full:
            self.rows |= rows
            self.batches.append(batch)
            self.indices.append(indices if len(indices or ()) == len(largest) else None)
            size = sum(each.nbytes for own in self.batches for each in own)
            self.is_full = len(self.rows) >= _MOST_SAMPLES or size >= _MOST_BYTES

    def with_indices(self, finding: Finding) -> Finding:
        """Name the finding's samples by their place in the script's dataset."""

        def named(match: re.Match[str]) -> str:
            indices = self.indices[int(match[2]) - 1]
            return match[0] if indices is None else f"sample {indices[int(match[1])]}"

        return replace(finding, evidence=re.sub(r"row (\d+) of batch (\d+)", named, finding.evidence))


class Trials(Tool):
    TITLE = "the checks"

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._trials: dict[int, _Trial | None] = {}
        # The backward passes since the last step, or the ones before it until another comes: outline, loss and value.
        self._passes: list[tuple[object, Value, float]] = []
        self._are_used = False
        self._clipping: dict[str, Any] = {}
        self._reason = "no optimizer took a step after a backward pass"
        self._batch_sizes: set[int] = set()
        self._first_step: float | None = None
        self._is_done = this_rank().number > 0
        self._held_back: list[Finding] = []
        self._doubted: list[Finding] = []
        self._rate_tried = 0.0
        self._rate_rises = False

    def on_fetch(self, event: Fetch) -> None:
        if event.indices and not self._is_done:
            self._batch_sizes.add(len(event.indices))

    def before_backward(self, event: Backward) -> None:
        if self._is_done:
            return
        if self._are_used or self.loop.has_stepped_by_hand or len(self._passes) > 8 * _MOST_STEPS:
            self._passes, self._are_used, self._clipping = [], False, {}
        try:
            loss = copy_of(event.value, self.backend.autodiff.copy)
        except IncompleteError as error:
            self._reason = str(error)
            return
        self._passes.append((outline(calls_behind([loss])), loss, event.total))
        if self.loop.has_stepped_by_hand:
            self.before_step(None, event.source)
            if self.loop.rounds >= _MOST_STEPS or all(
                trial is None or trial.is_full for trial in self._trials.values()
            ):
                self._check()
                self.loop.following.naming = False

    def on_clipping(self, event: Clipping) -> None:
        if 0 < event.limit < np.inf:
            self._clipping[event.argument] = event.limit

    def before_step(self, optimizer: Optimizer, source: str | None) -> None:
        if self._is_done or not self._passes:
            return
        self._are_used = True
        self._first_step = self._first_step or time.monotonic()
        groups: dict[object, list[Value]] = {}
        for own, loss, _ in self._passes:
            groups.setdefault(own, []).append(loss)
        if id(optimizer) not in self._trials and len(self._trials) < _MOST_OPTIMIZERS:
            self._trials[id(optimizer)] = self._begin(optimizer, groups, source)
        if (trial := self._trials.get(id(optimizer))) is None:
            return
        if optimizer is not None:
            self._follow_rate(trial, optimizer)
        for losses in zip(*(groups.get(own, ()) for own in trial.outlines), strict=False):
            if len(batch := batch_of(self.backend, losses)) == len(trial.step.batch_keys):
                trial.add(batch, self.loop.batches.indices_of(batch))

    def _begin(self, optimizer: Optimizer, groups: dict[object, list[Value]], source: str | None) -> _Trial | None:
        losses = [own[0] for own in groups.values()]
        expected = [next(total for _, loss, total in self._passes if loss is first) for first in losses]
        if not np.isfinite(expected).all():
            self._reason = "the first step is not finite"
            return None
        try:
            self._require_room(losses)
            with self.run.aside():
                step = CopiedStep(self.backend, losses, optimizer, self.loop.following.names)
        except IncompleteError as error:
            self._reason = str(error)
            return None
        except (TypeError, RuntimeError) as error:
            self._reason = f"the model cannot be copied ({str(error).splitlines()[0]:.100})"
            return None
        step.optimizer = step.optimizer or self.backend.optimizers.optimizer(step.model, "adam")
        trainable = len(self.backend.models.trainable(step.model)())
        self.backend.loops.train_only(step.model, self.backend.optimizers.held_by(step.optimizer) or ())
        self.backend.loops.unschedule(step.optimizer)
        is_partial = len(self.backend.models.trainable(step.model)()) < trainable
        factor = min(map(len, groups.values()))
        return _Trial(step, list(groups), expected, factor, source, dict(self._clipping), is_partial)

    def _require_room(self, losses: list[Value]) -> None:
        backend = self.backend
        models = [call.function for call in calls_behind(losses) if call.kind == "model"]
        weights = {id(weight): weight for model in models for weight in backend.models.weights(model).values()}
        size = sum(4 * int(np.prod(weight.shape)) for weight in weights.values())
        on_device = backend.loops.free_memory(models[0]) if models else None
        if _COPIES_OF_THE_WEIGHTS * size > min(free_memory(), np.inf if on_device is None else 2 * on_device):
            raise IncompleteError("there is too little free memory for a copy of the model")

    def _follow_rate(self, trial: _Trial, optimizer: Optimizer) -> None:
        """A warm-up begins near 0, so the copy gets the highest rate so far."""
        optimizers = self.backend.optimizers
        rate = optimizers.get_lr(optimizer)
        self._rate_rises = rate > optimizers.get_lr(trial.step.optimizer)
        self._rate_tried = max(self._rate_tried, rate)
        if self._rate_rises:
            optimizers.set_lr(trial.step.optimizer, rate)

    def after_step(self, optimizer: Optimizer) -> None:
        steps = self.loop.steps[optimizer]
        if not self._is_done:
            are_full = all(trial is None or trial.is_full for trial in self._trials.values())
            is_late = self._first_step is not None and time.monotonic() > self._first_step + _MOST_SECONDS
            if steps >= _MOST_STEPS or (steps > 1 and (are_full or is_late) and all(self.loop.steps.values())):
                self._check()
        elif self._held_back and self.backend.optimizers.get_lr(optimizer) > 2 * self._rate_tried:
            self._held_back = []
            self.run.abstained(["rate-is-not-too-low"], "the learning rate rose after the first steps")
        elif (self._held_back or self._doubted) and steps >= _STEPS_TO_LEARN:
            self._release()
        if steps > 1 and self._is_done:
            if not (self._held_back or self._doubted):
                self.loop.audience.excuse(self)
            elif self.loop.following.naming:
                self.loop.audience.excuse(self, "on_fetch", "before_backward", "before_step")
            self.loop.following.naming = False

    def finish(self) -> None:
        if not self._is_done and (self._trials or self._passes or self.loop.steps):
            self._check()
        self._release()

    def _release(self) -> None:
        findings, self._held_back = self._held_back, []
        is_warming_up = self._rate_rises and self.run.result.steps < _STEPS_TO_LEARN
        if findings and not is_warming_up and not self.run.loss_has_fallen():
            self.run.add(*findings)
        findings, self._doubted = self._doubted, []
        has_new_samples_alone = bool(self._batch_sizes) and not self.loop.epochs
        if not (self.loop.generalises or (has_new_samples_alone and self.run.loss_has_fallen())):
            self.run.add(*findings)

    def _check(self) -> None:
        self._is_done = True
        trials = [trial for trial in self._trials.values() if trial is not None]
        self._trials, self._passes = {}, []
        if not trials:
            self.run.abstained(CHECKS, self._reason)
        if trials and not self.run.is_interrupted:
            self.run.say("fepipe: checking a copy of the first step ...")
        deadline = time.monotonic() + self.run.seconds
        for trial in trials:
            try:
                with self.run.aside(), trial.step.leaving_no_trace():
                    result = self._result_of(trial, deadline)
            except (IncompleteError, NotRunError) as error:
                self.run.abstained(CHECKS, str(error))
                continue
            self._held_back += [each for each in result.findings if each.code in _UNLESS_IT_LEARNS]
            self._doubted += [each for each in result.findings if (each.code, each.level) == _UNLESS_IT_GENERALISES]
            at_once = [each for each in result.findings if each not in (*self._held_back, *self._doubted)]
            self.run.add_checks(replace(result, findings=at_once))

    def _result_of(self, trial: _Trial, deadline: float) -> CheckResult:
        if self.run.is_interrupted:
            raise NotRunError("the script was interrupted first")
        if time.monotonic() >= deadline:
            raise NotRunError(TIME_IS_UP)
        step = trial.step
        try:
            is_faithful = np.allclose(step.losses_again(), trial.expected, rtol=0.02, atol=1e-4)
        except NotRunError as error:
            raise NotRunError("the step does not run again on a copy of the model") from error
        if not is_faithful:
            raise NotRunError("a copy of the model gives another loss, so the step depends on more than its inputs")
        if not self.backend.models.trainable(step.model)():
            raise NotRunError("the optimizer holds no trainable weight of the model")
        step.deadline = deadline
        ignore = [*self.run.ignore, *_SEEN_IN_THE_RUN, *self._unfounded(trial)]
        with step.as_estimator(trial.batches, trial.source, trial.factor, **trial.update) as estimator:
            result = run_checks([FullProbe(estimator.system, 1, "")], ignore)
        # The run's own first NaN is reported where it happens.
        kept = (each for each in result.findings if (each.code, each.level) != ("non-finite", "error"))
        skipped = {name: reason for name, reason in result.skipped.items() if not reason.startswith(_OF_A_PIPELINE)}
        skipped = {name: reason.replace("the first step fails", _NO_TRIAL_STEP) for name, reason in skipped.items()}
        return replace(result, findings=folded(map(trial.with_indices, kept)), skipped=skipped)

    def _labels_are_places(self, trial: _Trial) -> bool:
        """A contrastive loss is told where each sample's partner stands, which is alike in every batch."""
        calls = trial.step.calls
        fed = outside_values(calls_behind([value for call in calls if call.kind == "model" for value in call.outputs]))
        data = filter(is_data, outside_values(calls))
        for value, column in zip(data, zip(*trial.batches, strict=True), strict=True):
            first = column[0]
            if value not in fed and first.ndim == 1 and (first.dtype.kind == "i" or not first.any()):
                is_alike = sum(np.array_equal(each, first) for each in column) > max(len(column) / 2, 1)
                if is_alike and (len(np.unique(first)) == len(first) > 2 or self.loop.batches.never_held(first)):
                    return True
        return False

    def _unfounded(self, trial: _Trial) -> list[str]:
        """List the codes that rest on what an Estimator declares and a script does not show."""
        codes = ["frozen-head", "cannot-overfit", "rate-too-low"] if self.loop.has_rivals or trial.is_partial else []
        if not self.loop.has_optimizer:  # The script's own update is not known.
            codes += ["rate-too-high", "rate-too-low", "penalty-dominates"]
        elif self.run.result.steps < 2:  # One step does not show a warm-up.
            codes.append("rate-too-low")
        first = trial.batches[0]
        if self.loop.has_rivals and any(each.size and each.min() == each.max() for each in first):  # As in a GAN.
            codes += ["sorted-by-label", "skewed-classes", "labels-misaligned", "loss-mismatch", "not-probabilities"]
        if self._labels_are_places(trial):
            codes += ["sorted-by-label", "skewed-classes", "labels-misaligned"]
        size = len(first[0])
        has_one_truth_a_sample = any(each.size == size for each in first[1:])
        is_one_graph = len(trial.batches) == 1 and len(first) > 2
        if is_one_graph or not (size in self._batch_sizes or has_one_truth_a_sample):  # Time may come first.
            codes += ["samples-mixed", "samples-dropped", "labels-misaligned"]
        calls = trial.step.calls
        divisions = [call for call in calls if "div" in call.name and not any(each.shape for each in call.outputs)]
        if divisions or any(not value.shape and not value.is_weight for value in outside_values(calls)):
            codes.append("loss-reduction")  # A count of samples stands in the record as a plain number.
        return codes
