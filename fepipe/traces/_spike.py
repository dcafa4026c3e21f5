"""The guard against steps whose loss or gradient jumps."""

import math
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.files import PathLike
from fepipe._core.keys import Names
from fepipe._core.stateful import Attributes, preserved
from fepipe._core.values import Keys, take_rows
from fepipe._estimator._data import Data
from fepipe._estimator._state import storable
from fepipe._estimator._wiring import active_traces
from fepipe.backends import get_lr, to_number
from fepipe.backends._built import built
from fepipe.debug._nan._rerun import Incident
from fepipe.debug._spikes._examining import Jump, SpikeRerun, blank_report, examine
from fepipe.debug._spikes._growth import Growth
from fepipe.debug._spikes._history import History
from fepipe.debug._spikes._report import SpikeReport, report_from
from fepipe.errors import ConfigError, SpikeError
from fepipe.ops._op import State
from fepipe.ops._runner import ops_in
from fepipe.ops.tensorop import UpdateOp
from fepipe.ops.tensorop._plan import own_batch
from fepipe.ops.tensorop._step import Step, StepResult, dry_run
from fepipe.traces._guard import Guard
from fepipe.traces._nan import NaNTrace

_MEASURES = ("loss", "gradient norm")
_STEPS_BETWEEN_COPIES = 16
# After so many bad batches running, the data has changed for good.
_MOST_IN_A_ROW = 3
# Weights that have gone bad go on making jumps, which say nothing new.
_QUIET_STEPS = 100


@dataclass
class _Ordinary:
    """The batch of a recent step that was no jump, and what each UpdateOp measured on it."""

    batch: Keys
    measures: list[tuple[float, float]]


class SpikeTrace(Guard):
    """Notice when the loss or the gradient norm jumps, and find out why. A NaN is left to NaNTrace.

    The step is held back, and batches that were ordinary a few steps ago run again. If they now jump too, the weights
    had gone bad, and the report names the layer that has moved most. Otherwise it names the samples without which the
    jump is gone. Up to four of those are made again with other random numbers, which tells bad data from a bad
    augmentation. That needs samples with an index, and no op that changes them after `Batch`.

    What counts as a jump follows from the latest 64 steps, for each UpdateOp and dataset:

    - A loss must lie 3 times as far above the median as the second highest does, and 6 standard deviations above it on
      a log scale. For the gradient norm the factor is 20.
    - A rise of under 2% of the run's first loss never counts. A bad sample or bad weights must add half of the first
      loss, and weights twice that loss just after the learning rate has gone up. With several losses, as in a GAN, a
      rise must be 20 times the first loss.
    - In the first 12 steps, a batch must give about 100 times the usual loss.
    - After 3 bad batches in a row, the data is taken to have changed, and the limits start afresh. After bad weights,
      no more of those are reported for 100 steps.

    `tf.random` cannot be replayed, so a step that is reported and then taken gets new numbers from it. Those from
    `keras.random` stay the same.

    Args:
        action: "report" warns, and then takes the step as if nothing had happened. "skip" warns, and drops the step if
            the batch is at fault. "stop" raises SpikeError, with the weights as they were before the step.
        save_dir: for each report, leave a capsule here: a file with that step, for `fepipe replay`.
        max_capsules: how many of its capsules a run keeps. The oldest go first.

    Attributes:
        reports: one SpikeReport for each jump of the latest `fit`.
    """

    needs_whole_models = True

    def __init__(
        self, action: str = "report", save_dir: PathLike | None = None, *, max_capsules: int = 5, ds_id: Names = None
    ) -> None:
        super().__init__(save_dir, max_capsules, "train", ds_id)
        self.action = checks.one_of("action", action, ("report", "skip", "stop"))
        self.reports: list[SpikeReport] = []
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._histories: dict[str, History] = {}
        self._ordinary: dict[str, deque[_Ordinary]] = {}
        self._growths: dict[int, Growth] = {}
        self._in_a_row = self._quiet_until = 0

    def on_prepare(self, cleanup: ExitStack) -> None:
        self._every_update = [op for op in ops_in(self.system.network.ops) if isinstance(op, UpdateOp)]
        if not self._every_update:
            raise ConfigError("SpikeTrace needs a Network with an UpdateOp, whose loss it follows.")
        for op in self._every_update:
            settings = built(op.model)
            cleanup.enter_context(preserved(Attributes(op, "guard_limits")))
            unlimited = np.array(np.inf, np.float32)
            op.guard_limits = tuple(settings.backend.graphs.variable(unlimited, settings.device) for _ in _MEASURES)

    def on_begin(self, data: Data) -> None:
        self.reports = []
        self._start_afresh()

    def _begin_with(self, step: Step) -> None:
        """Each dataset, and each set of ops, has losses of its own."""
        super()._begin_with(step)
        self._ops = sorted(step.plan.update_ops, key=lambda op: op.defer)
        kinds = ",".join(f"{type(op).__name__}{op.outputs}" for op in step.plan.ops)
        self._name = f"{self.system.ds_id}|{kinds}"
        self._own = [self._histories.setdefault(f"{self._name}|{n}", History()) for n in range(len(self._ops))]
        self._has_rivals = len({op.loss_name for op in self._ops}) > 1
        self._set_limits()

    def on_step_begin(self, data: Data) -> None:
        super().on_step_begin(data)
        for op in self._ops:
            if id(op.model) not in self._growths and self.system.progress.step:
                growth = self._growths[id(op.model)] = Growth(built(op.model).backend, op.model)
                growth.note(self.system.progress.step - 1)
        if self._own and not self._own[0].first and self.system.batch_size > 3:
            self._begin_history()

    def _begin_history(self) -> None:
        """The first batch has none before it, so the calmer of its halves stands in for them."""
        system, backend = self.system, built(self._ops[0].model).backend
        size = system.batch_size
        halves = []
        for half in np.array_split(np.arange(size), 2):
            batch = own_batch(take_rows(self._before[0], np.resize(half, size)), backend)
            with suppress(Exception), dry_run(self._plan, wanted=()) as step:  # The ops may not take copies.
                updates = {each.op: each for each in step(batch, system.epoch_idx, system.progress.step, size).updates}
                own = [(updates[op].loss, backend.autodiff.norm(updates[op].gradients)) for op in self._ops]
                halves.append([(float(to_number(loss)), float(to_number(norm))) for loss, norm in own])
        finite = [measures for measures in halves if np.isfinite(measures).all()]  # In float16 a jump overflows.
        if len(halves) == 2 and finite:
            self._count(min(finite, key=lambda measures: abs(measures[0][0])), is_of_the_batch=False)

    def on_ds_end(self, data: Data) -> None:
        super().on_ds_end(data)
        self._assign(self._every_update, [History() for _ in self._every_update])

    def _set_limits(self) -> None:
        self._assign(self._ops, self._own)

    @staticmethod
    def _assign(ops: list[UpdateOp], histories: list[History]) -> None:
        for op, history in zip(ops, histories, strict=True):
            for variable, limit in zip(op.guard_limits or (), history.limits, strict=True):
                built(op.model).backend.graphs.assign(variable, np.array(min(limit, 3e38), np.float32))

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        if (result := system.phase.result) is None or not result.measures:
            return
        if self._probes:
            self._probe()
        measures = [(float(loss), float(norm)) for loss, norm in result.measures]
        if not result.finite:
            if not any(isinstance(each, NaNTrace) for each in active_traces(system, "train", system.epoch_idx)):
                self._take_again(self._incident(result))
        elif not result.within_limits:
            self._investigate(result, measures)
        else:
            self._in_a_row = 0
            self._count(measures)
        for growth in self._growths.values():
            growth.note(system.progress.step)

    def _count(self, measures: list[tuple[float, float]], is_of_the_batch: bool = True) -> None:
        system = self.system
        # An UpdateOp that runs only sometimes leaves the measures without their owners.
        if not system.batch_size or len(measures) != len(self._ops) or not all(map(math.isfinite, sum(measures, ()))):
            return
        is_renewed = False
        for op, history, (loss, norm) in zip(self._ops, self._own, measures, strict=True):
            rate = history.rows[-1][3] if history.count % 4 else get_lr(op.model) if op.model.current_optimizer else 0.0
            is_renewed |= history.add(system.progress.step, loss, norm, rate, system.batch_size, self._has_rivals)
        if is_renewed:
            self._set_limits()
        ordinary = self._ordinary.setdefault(self._name, deque(maxlen=2))
        if is_of_the_batch and (len(ordinary) < 2 or not self._own[0].count % _STEPS_BETWEEN_COPIES):
            batch = self._before[0]
            ordinary.append(_Ordinary(own_batch({key: batch[key] for key in self._plan.inputs}, None), measures))

    def _investigate(self, result: StepResult, measures: list[tuple[float, float]]) -> None:
        system = self.system
        incident = self._incident(result)
        rerun = self._rerun_of(incident, measures)
        own = None if rerun is None else self._explained(rerun, measures)
        claims = system.gather(own is not None)
        report = None
        if any(claims):
            guilty = claims.index(True)
            if own is not None and rerun is not None and guilty == system.rank:
                own.rank = guilty if len(claims) > 1 else None
                own.capsule = self._save("spike", rerun, own.step, own)
            report = report_from(system.gather(own and asdict(own))[guilty])
        self._act_on(report, incident, measures)

    def _act_on(self, report: SpikeReport | None, incident: Incident, measures: list[tuple[float, float]]) -> None:
        system = self.system
        self._in_a_row += report is not None
        has_changed = report is not None and (report.kind == "weights" or self._in_a_row >= _MOST_IN_A_ROW)
        is_skipped = report is not None and self.action == "skip" and not has_changed
        if report is not None and (report.kind == "batch" or report.step >= self._quiet_until):
            self.reports.append(report)
            if self.action == "stop":
                error = SpikeError(str(report))
                error.report = report
                raise error
            system.strategy.on_rank_zero(partial(warn, f"{'Skipped a step. ' if is_skipped else ''}{report}"))
        if is_skipped:
            system.step_dropped = True
            return
        self._take_again(incident)
        if report is None:
            self._count(measures)
        elif has_changed:
            self._quiet_until = report.step + _QUIET_STEPS
            self._ordinary.pop(self._name, None)
            for history in self._own:
                history.begin_anew()
            self._set_limits()

    def _rerun_of(self, incident: Incident, measures: list[tuple[float, float]]) -> SpikeRerun | None:
        """Find what went over its limit on this rank. A short batch swings more, in proportion."""
        if not incident.size or len(measures) != len(self._ops):
            return None
        for op, history, own in zip(self._ops, self._own, measures, strict=True):
            for place, measure in enumerate(_MEASURES):
                if own[place] > history.limits[place]:
                    usual = history.usual(1 + place)
                    limit = usual + (history.limits[place] - usual) * max(history.usual(4) / incident.size, 1)
                    if own[place] > limit:
                        jump = Jump(self._plan.update_ops.index(op), measure, usual, limit)
                        return SpikeRerun(self.system.pipeline, self.system.network, incident, jump)
        return None

    def _explained(self, rerun: SpikeRerun, measures: list[tuple[float, float]]) -> SpikeReport | None:
        jump = rerun.jump
        number, place = self._ops.index(rerun.op), _MEASURES.index(jump.measure)
        history, value = self._own[number], measures[number][place]
        ordinary = self._ordinary.get(self._name, ())
        rises = [rerun.measure(each.batch) - each.measures[number][place] for each in ordinary]
        if rises and np.mean(rises) > 0.15 * (value - jump.usual):
            report = self._about_weights(rerun, history, value, float(np.mean(rises)))
        else:
            report = examine(rerun) if history.can_judge_a_batch(value, jump.limit) else None
            # On a plateau the spread is tiny, and a few ordinary samples may stand out of it.
            if report and (value - jump.usual) * report.batch_size / len(report.rows) < 0.5 * history.start[place]:
                return None
        if report is not None:
            report.recent = [*((row[0], row[1 + place]) for row in history.rows), (report.step, value)]
        return report

    def _about_weights(self, rerun: SpikeRerun, history: History, value: float, rise: float) -> SpikeReport | None:
        """A run may give back a little of what it has learned, and more when its rate goes up, as at a restart."""
        jump, model = rerun.jump, rerun.op.model
        rate = get_lr(model) if model.current_optimizer else 0.0
        start = history.start[_MEASURES.index(jump.measure)]
        if jump.measure == "loss" and value - jump.usual < (2 if history.rate_has_risen(rate) else 0.5) * start:
            return None
        growth = self._growths.get(id(model))
        layer, began, factor = (growth and growth.origin()) or (None, None, 1.0)
        cause = [f"Batches that were ordinary a few steps ago now give {rise:.3g} more too."]
        if layer is not None:
            cause.append(f"Layer {layer!r} began to move in step {began}, and is now {factor:.3g} times its size.")
        return replace(
            blank_report(rerun, "weights", value),
            layer=layer,
            began=began,
            source=rerun.op.declared_at,
            cause=" ".join([*cause, self._likely(began)]),
            remedy=f"Lower the learning rate from {rate:.3g}, warm it up, or clip with UpdateOp(clip_norm=1.0).",
        )

    def _likely(self, began: int | None) -> str:
        earlier = [each.step for each in self.reports[-1:] if each.kind == "batch" and self.action == "report"]
        if earlier and began is not None and began - 1 <= earlier[0]:
            return f"The bad batch of step {earlier[0]} set it off; SpikeTrace('skip') would have dropped that."
        return "The learning rate is probably too high."

    def state_dict(self) -> State:
        """What decides which steps are skipped. The sizes of the layers are not kept."""
        return {
            "histories": {name: asdict(history) for name, history in self._histories.items()},
            "ordinary": {name: [storable(vars(each)) for each in own] for name, own in self._ordinary.items()},
            "in_a_row": self._in_a_row,
            "quiet_until": self._quiet_until,
        }

    def load_state_dict(self, state: State) -> None:
        self._histories = {name: History(**values) for name, values in state["histories"].items()}
        self._ordinary = {
            name: deque((_Ordinary(**each) for each in own), 2) for name, own in state["ordinary"].items()
        }
        self._in_a_row, self._quiet_until = state["in_a_row"], state["quiet_until"]
        self._step = None
