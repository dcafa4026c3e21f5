"""What the Traces share that hold a step back, and run it again to see what is wrong with it."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.digest import digest
from fepipe._core.files import PathLike
from fepipe._core.keys import Declaration, Names
from fepipe._core.values import Keys, leaves, map_leaves
from fepipe._estimator._data import Data
from fepipe._estimator._state import load_random_state, load_states, random_state, states_of
from fepipe._estimator._trace import PerDSTrace, TraceOrder
from fepipe.backends import to_number
from fepipe.debug._nan._capsules import save_capsule
from fepipe.debug._nan._rerun import Incident, Rerun
from fepipe.errors import CheckpointError
from fepipe.ops.tensorop import UpdateOp
from fepipe.ops.tensorop._op_states import own_generators
from fepipe.ops.tensorop._step import Step, StepResult

_PROBED_STEPS = 2


def _arrays(batch: Keys) -> list[np.ndarray]:
    return [value for value in leaves(batch) if isinstance(value, np.ndarray)]


class Guard(PerDSTrace):
    """A subclass calls `_probe` after each step while `_probes` are left."""

    # It runs before the others, which would trip over the NaN or count it.
    run_order = TraceOrder.GUARD
    guards_updates = True
    explains_errors = True

    def __init__(self, save_dir: PathLike | None, max_capsules: int, mode: Names, ds_id: Names = None) -> None:
        super().__init__(mode=mode, ds_id=ds_id)
        self.save_dir = None if save_dir is None else Path(save_dir).expanduser()
        self.max_capsules = checks.whole_number("max_capsules", max_capsules)

    def on_ds_begin(self, data: Data) -> None:
        self._step: Step | None = None

    def on_ds_end(self, data: Data) -> None:
        self.system.step_dropped = False

    def on_step_begin(self, data: Data) -> None:
        """Note what the step will change, beyond what the guard puts back."""
        phase = self.system.phase
        self.system.step_dropped = False
        if phase.step is not None and phase.step is not self._step:
            self._begin_with(phase.step)
        batch = phase.batch.data  # type: ignore[union-attr]
        if self._writes_to_batch or (self._probes and self._plan.shares_memory):
            batch = map_leaves(lambda value: value.copy() if isinstance(value, np.ndarray) else value, batch)
        op_states = copy.deepcopy(states_of(self._stateful)) if self._stateful else {}
        # The guard itself notes the framework's random state.
        draws = random_state(None, self._generators) if self._probes or self._draws_in_python else None
        self._before = batch, phase.position.data, draws, op_states

    def _begin_with(self, step: Step) -> None:
        self._step = step
        self._plan = step.plan
        self._generators = own_generators(step.plan.every_op)
        ops = (op for op in step.plan.every_op if not isinstance(op, UpdateOp))
        self._stateful = [op for op in ops if type(op).state_dict is not Declaration.state_dict]
        self._probes = _PROBED_STEPS
        self._writes_to_batch = False
        self._draws_in_python = False

    def _probe(self) -> None:
        """Copies cost a few percent of a step, so they are kept only of what the first steps are seen to change."""
        batch, _, draws, _ = self._before
        self._probes -= 1
        now = self.system.phase.batch.data  # type: ignore[union-attr]
        self._writes_to_batch |= batch is not now and digest(_arrays(batch)) != digest(_arrays(now))
        self._draws_in_python |= digest(draws) != digest(random_state(None, self._generators))

    def _incident(self, result: StepResult, losses: Sequence[float] = (), norms: Sequence[float] = ()) -> Incident:
        """Describe the step that has been held back, and put the ops' state back to before it."""
        system = self.system
        batch, data_state, random, op_states = self._before
        batch = {**batch, **result.sliced}
        framework = map_leaves(to_number, result.random_before)
        random = (random or random_state(None, self._generators)) | {"framework": framework}
        request: Any = system.phase.request
        load_states(self._stateful, op_states)
        place = request, data_state, system.progress.step
        return Incident(*place, batch, system.batch_size, system.samples, random, op_states, [*losses], [*norms])

    def _take_again(self, incident: Incident) -> None:
        """Take the step that was held back as it would have been taken without a guard."""
        load_states(self._stateful, incident.op_states)
        load_random_state(self._plan.backend, self._generators, incident.random)
        self.system.phase.take_unguarded(incident.batch)

    def _save(self, kind: str, rerun: Rerun, step: int, report: object, weights_clean: bool = True) -> str | None:
        """Return the capsule's path, if one is saved."""
        if (folder := self.save_dir) is None:
            return None
        system = self.system
        has_own_step = system.mode == "train" and not system.is_by_steps
        batch = "" if has_own_step else f"-{system.mode}-{system.batch_idx}"
        path = folder / f"{kind}-{system.experiment_time}-step-{step}{batch}.capsule"
        try:
            save_capsule(path, rerun, report, weights_clean)
        except CheckpointError as error:  # The report matters more than the capsule.
            warn(str(error))
            return None
        own = folder.glob(f"{kind}-{system.experiment_time}-*.capsule")
        for old in sorted(own, key=lambda file: file.stat().st_mtime_ns)[: -self.max_capsules]:
            old.unlink()
        return str(path)
