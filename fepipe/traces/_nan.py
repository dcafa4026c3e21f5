"""The guard against non-finite steps."""

import math
import uuid
from collections import deque
from dataclasses import asdict
from functools import partial

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.files import PathLike
from fepipe._core.keys import Names
from fepipe._estimator._data import Data
from fepipe.backends import to_number
from fepipe.backends._built import built
from fepipe.backends._protocol import Model, Tensor
from fepipe.debug._nan._capsules import incident_from, stored_incident
from fepipe.debug._nan._origins import flawed_state
from fepipe.debug._nan._report import NaNReport, report_from
from fepipe.debug._nan._rerun import Incident, Rerun
from fepipe.debug._nan._search import ruined_weight, search, unrepeated
from fepipe.errors import ConfigError, NonFiniteError
from fepipe.ops._op import State
from fepipe.ops.tensorop._step import StepResult
from fepipe.traces._guard import Guard

_RECENT_STEPS = 50


class NaNTrace(Guard):
    """Catch a NaN or an infinity, and find the sample, op, layer and line where it first appears.

    Every step gets a cheap check of its losses, gradients, buffers and new weights, and an update that is not finite is
    held back. The step then runs again, with the same samples, random numbers and dropout masks, to follow the value to
    its origin. The samples that cause it are found by replacing the others with a harmless one, half at a time. An
    attention mask's infinity is not blamed, nor is a loss scaler's ordinary overflow.

    - If the update itself overflows, the weights are lost, and the report says so.
    - Plain `tf.random`, generators, and ops that have state but no `state_dict` cannot be replayed. The report then
      says that the fault does not repeat.
    - `np.random` and `random` inside the Network, and ops that write into their batch, are replayed only if they
      already do so in an epoch's first two steps.
    - A loader's or generator's samples go by their position in the epoch. Where an item of the dataset is a whole
      batch, as in `BatchDataset`, a sample goes by its row, and `inspect` and `--pdb` show the batch's first sample.
    - In a NumpyOp, the line is that of NumPy's first warning, which may be a harmless one.
    - A prediction that feeds no loss is not checked.
    - Under float16, a NaN gradient counts as an overflow until the loss scale has fallen to 1.

    Args:
        action: "stop" raises NonFiniteError with the report. "skip" warns, drops the step and continues.
        max_skips: stop after more than this many skipped steps in a row.
        save_dir: for each incident, leave a capsule here: a file with the failed step, for `fepipe replay`.
        max_capsules: how many of its capsules a run keeps. The oldest go first.

    Attributes:
        reports: one NaNReport for each incident of the latest `fit`, and of `test` after it.
    """

    def __init__(
        self,
        action: str = "stop",
        max_skips: int = 10,
        save_dir: PathLike | None = None,
        *,
        max_capsules: int = 5,
        mode: Names = None,
    ) -> None:
        super().__init__(save_dir, max_capsules, mode)
        self.action = checks.one_of("action", action, ("stop", "skip"))
        self.max_skips = checks.whole_number("max_skips", max_skips, 0)
        self.reports: list[NaNReport] = []

    def on_begin(self, data: Data) -> None:
        if self.system.network.backend is None:
            raise ConfigError("NaNTrace needs a Network with a model. To check the data alone, use pipeline.scan().")
        self.reports = self.reports if self.system.mode == "test" else []
        self._skips_in_a_row = 0
        self._recent: deque[tuple[list[Tensor], Tensor]] = deque(maxlen=_RECENT_STEPS)
        self._loss_keys = sorted(self.system.network.get_loss_keys())

    def on_ds_begin(self, data: Data) -> None:
        super().on_ds_begin(data)
        models = self.system.network.models
        flaws = (tensor for model in models for tensor in flawed_state(built(model).backend, model).values())
        # For each weight that is not finite as the pass begins: whether it holds a NaN, rather than a mask's infinity.
        self._had_nan = {id(tensor): bool(np.isnan(to_number(tensor)).any()) for tensor in flaws}

    def _ruined_weight(self, result: StepResult) -> tuple[Model, Tensor] | None:
        """Return a model and a weight that is not finite after the update. Their norm is the quick test."""
        if result.weight_norm is None or math.isfinite(result.weight_norm):
            return None
        for model in self._plan.models:
            backend = built(model).backend
            for weight in backend.models.trainable(model)():
                is_mask = self._had_nan.get(id(weight)) is False and not np.isnan(to_number(weight)).any()
                if not is_mask and not backend.autodiff.all_finite([weight]):
                    return model, weight
        return None

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        if (result := system.phase.result) is None:
            return
        if self._probes:
            self._probe()
        ruined = self._ruined_weight(result) if result.finite else None
        if result.finite and ruined is None:
            self._skips_in_a_row = 0
            if result.gradient_norm is not None:
                losses = [data.read_on_device(key) for key in self._loss_keys if key in data and system.batch_size]
                self._recent.append((losses, result.gradient_norm))
            return
        report = self._investigate(data, result, ruined)
        self._skips_in_a_row += 1
        may_skip = self.action == "skip" and report.weights_clean
        if may_skip and self._skips_in_a_row <= self.max_skips:
            system.step_dropped = True
            system.strategy.on_rank_zero(partial(warn, f"Skipped a step. {report}"))
            return
        gave_up = f"\nThat is {self._skips_in_a_row} steps in a row, and max_skips is {self.max_skips}."
        error = NonFiniteError(f"{report}{gave_up if may_skip else ''}")
        error.report = report  # type: ignore[attr-defined]
        raise error

    def _investigate(self, data: Data, result: StepResult, ruined: tuple[Model, Tensor] | None) -> NaNReport:
        system = self.system
        losses = [float(sum(np.abs(to_number(loss)).mean() for loss in each)) for each, _ in self._recent]
        norms = [float(to_number(norm)) for _, norm in self._recent]
        norms = list(filter(math.isfinite, norms))
        rerun = Rerun(system.pipeline, system.network, self._incident(result, losses, norms))
        bad = [key for key in self._loss_keys if key in data and not np.isfinite(to_number(data[key])).all()]
        reached = f"the loss {bad[0]!r}" if bad else "a gradient or a buffer"
        try:
            if ruined is not None:
                report = ruined_weight(rerun, *ruined, self._had_nan.get(id(ruined[1]), False))
            elif system.strategy.is_sharded:
                report = self._search_together(rerun.incident, bool(bad)) or unrepeated(rerun, reached)
            else:
                found = search(rerun) if system.batch_size else None
                report = found[0] if found else unrepeated(rerun, reached)
        except Exception as error:
            report = unrepeated(rerun, reached)
            report.cause = f"Running the step again raised {type(error).__name__}: {error}"
            report.weights_clean = ruined is None
        report = self._agree_on(report, rerun)
        self.reports.append(report)
        return report

    def _search_together(self, own: Incident, has_bad_loss: bool) -> NaNReport | None:
        """No rank can run a sharded model alone, so all search each rank's batch in turn. Its owner gets the report."""
        system = self.system
        suspicions = system.gather((not has_bad_loss, own.size))
        for rank in sorted(range(system.world_size), key=lambda rank: suspicions[rank][0]):
            if suspicions[rank][1]:
                incident = incident_from(system.gather(stored_incident(own) if rank == system.rank else None)[rank])
                rerun = Rerun(system.pipeline, system.network, incident, lambda fact: any(system.gather(fact)))
                if found := search(rerun):
                    return found[0] if rank == system.rank else None
        return None

    def _agree_on(self, own: NaNReport, rerun: Rerun) -> NaNReport:
        """The first rank on which the fault came again saves the capsule, and all take its report."""
        claim = uuid.uuid4().hex
        claims, repeated = zip(*self.system.gather((claim, own.repeated)), strict=True)
        guilty = repeated.index(True) if any(repeated) else 0
        is_guilty = claims[guilty] == claim
        own.rank = guilty if len(claims) > 1 else None
        if is_guilty:
            own.capsule = self._save("nan", rerun, own.step, own, own.weights_clean)
        shared = self.system.gather(asdict(own) if is_guilty else None)[guilty]
        return own if is_guilty else report_from(shared)

    def state_dict(self) -> State:
        return {"skips_in_a_row": self._skips_in_a_row}

    def load_state_dict(self, state: State) -> None:
        self._skips_in_a_row = state["skips_in_a_row"]
