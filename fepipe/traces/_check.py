"""The Trace that runs the cheap checks during training."""

from dataclasses import replace

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.keys import Names
from fepipe._core.values import Keys
from fepipe._estimator._data import Data
from fepipe._estimator._progress import Every
from fepipe._estimator._trace import Trace
from fepipe._pipeline._visits import LoadedBatch
from fepipe.debug._check._findings import CheckResult, Finding, found
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._running import ignored_codes, run_checks
from fepipe.errors import ConfigError
from fepipe.ops.tensorop._plan import own_batch

_SAMPLES, _MOST_BATCHES = 256, 8


class CheckTrace(Trace):
    """Check for silent bugs during a long run, such as units that die or gradients that vanish on the way.

    It runs those checks of `fepipe.debug.check` that need no training, on the run's own batches, and warns once of each
    finding. The run's result does not change.

    Args:
        every_steps: the training steps between two rounds of checks. The first round is at the start.
        action: "warn", or "stop" to raise ConfigError at a finding that is an error.
        ignore: the codes of findings to leave out.

    Attributes:
        findings: each finding of the latest `fit`, by the step at which it was first made.
        result: the latest round's CheckResult, or None.
    """

    explains_errors = True

    needs_whole_models = True

    def __init__(self, every_steps: int = 1000, action: str = "warn", *, ignore: Names = None) -> None:
        super().__init__(mode="train")
        self.every_steps = checks.whole_number("every_steps", every_steps)
        self.action = checks.one_of("action", action, ("warn", "stop"))
        self._ignore = ignored_codes(ignore)
        self.findings: dict[int, list[Finding]] = {}
        self.result: CheckResult | None = None

    def on_begin(self, data: Data) -> None:
        self.findings = {}
        self.result = None
        self._gathered: list[LoadedBatch] = []
        self._before: Keys | None = None
        self._due = 0
        self._first_step_of_epoch = 0
        self._ds_id = ""

    def on_batch_begin(self, data: Data) -> None:
        batch = self.system.phase.batch
        self._before = None
        if self.system.batch_idx == 1:
            self._first_step_of_epoch = self.system.progress.step
        if batch is not None and batch.size and self.system.progress.step >= self._due:
            self._before = own_batch(batch.data, None)  # An op may write to the batch in place.

    def on_batch_end(self, data: Data) -> None:
        system, batch = self.system, self.system.phase.batch
        self._look_for_drift()
        if self._before is None or batch is None or system.step_dropped:
            return
        if system.ds_id != self._ds_id:
            self._gathered = []
            self._ds_id = system.ds_id
        self._gathered.append(replace(batch, data=own_batch(batch.data, None) | self._before))
        enough = sum(each.size for each in self._gathered) >= _SAMPLES
        if enough or len(self._gathered) >= min(_MOST_BATCHES, self.every_steps):
            self._check()

    def on_epoch_end(self, data: Data) -> None:
        # The next epoch's ops may differ, so a round starts again there, unless it has had a whole epoch already.
        if self._gathered and self._due <= self._first_step_of_epoch:
            self._check()
        self._gathered = []

    def _check(self) -> None:
        probe = FullProbe(self.system, self.system.epoch_idx, self._ds_id, self._gathered)
        self._gathered = []
        self._due = (self.system.progress.step // self.every_steps + 1) * self.every_steps
        self.result = run_checks([probe], self._ignore, cheap=True)
        self._tell(self.result.findings)

    def _look_for_drift(self) -> None:
        """Every rank must take part, so it goes by the step alone."""
        system = self.system
        is_due = Every(self.every_steps, "step").is_due(system.progress) and "replicas-drifted" not in self._ignore
        if is_due and (drifted := system.strategy.drift()):
            self._tell([found("replicas-drifted", drifted[1], layer=drifted[0].rpartition(".")[0])])

    def _tell(self, findings: list[Finding]) -> None:
        step = self.system.progress.step
        known = {finding.headline for earlier in self.findings.values() for finding in earlier}
        for finding in (finding for finding in findings if finding.headline not in known):
            self.findings.setdefault(step, []).append(finding)
            if self.action == "stop" and finding.level == "error":
                raise ConfigError(f"At step {step}, CheckTrace found the {finding}")
            warn(f"At step {step}, CheckTrace found the {finding}")
