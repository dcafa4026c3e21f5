"""Run a step that jumped again with parts of its batch replaced, to find what accounts for the jump."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fepipe._core.draws import derive_keys
from fepipe._core.values import Keys, facts_of
from fepipe._network._network import Network
from fepipe._pipeline._pipeline import Pipeline
from fepipe.backends import to_number
from fepipe.debug._nan._rerun import Incident, Rerun
from fepipe.debug._nan._search import without_rows
from fepipe.debug._nan._upstream import numbering
from fepipe.debug._spikes._report import SpikeReport
from fepipe.errors import ConfigError
from fepipe.ops._runner import Node
from fepipe.ops.numpyop._base import run_alone, snapshot
from fepipe.ops.numpyop._rows import Rows

_GROUPS = 16
_REDRAWS = 3
_MOST_SAMPLES_REDRAWN = 4


@dataclass(frozen=True)
class Jump:
    """What went over its limit. `update` is the UpdateOp's place among those of the step."""

    update: int
    measure: str
    usual: float
    limit: float


class SpikeRerun(Rerun):
    def __init__(self, pipeline: Pipeline, network: Network, incident: Incident, jump: Jump) -> None:
        super().__init__(pipeline, network, incident)
        self.jump = jump
        self.op = self.plan.update_ops[jump.update]

    def measure(self, batch: Keys) -> float:
        with self.before_the_step() as step:
            update = next(each for each in self.attempt(step, batch).updates if each.op is self.op)
            value = update.loss if self.jump.measure == "loss" else self.backend.autodiff.norm(update.gradients)
            return float(np.nan_to_num(to_number(value), nan=np.inf, posinf=np.inf))

    def without(self, rows: Collection[int], filler: int) -> float:
        return self.measure(without_rows(self.incident.batch, self.incident.size, rows, filler))


def _shares(rerun: SpikeRerun, value: float, rows: Sequence[int], filler: int) -> list[int]:
    """Return the rows whose removal takes a good part of the jump away, searching by groups."""
    groups = [group.tolist() for group in np.array_split(rows, min(len(rows), _GROUPS))]
    falls = np.array([value - rerun.without(group, filler) for group in groups])
    # The filler's own loss comes in with each replaced row, so the ordinary groups give the zero.
    falls -= np.median(falls) if len(groups) > 2 else falls.min()
    if not falls.max() > 0:
        return list(rows)
    heavy = [group for group, fall in zip(groups, falls, strict=True) if fall >= 0.25 * falls.max()]
    return [row for group in heavy for row in (group if len(group) == 1 else _shares(rerun, value, group, filler))]


def _guilty_rows(rerun: SpikeRerun, value: float) -> list[int]:
    """Take samples out until the jump is gone. If that takes half of them, the batch is at fault as a whole."""
    everyone = list(range(rerun.incident.size))
    if len(everyone) == 1 or not np.isfinite(value):
        return everyone
    filler = min(everyone[:3], key=lambda row: rerun.without(everyone, row))
    guilty = _shares(rerun, value, everyone, filler)
    left = rerun.without(guilty, filler)
    if left > rerun.jump.limit and 2 * len(guilty) < len(everyone):  # The worst sample may have hidden others.
        batch = without_rows(rerun.incident.batch, len(everyone), guilty, filler)
        rest = SpikeRerun(rerun.pipeline, rerun.network, replace(rerun.incident, batch=batch), rerun.jump)
        guilty = sorted({*guilty, *_shares(rest, left, everyone, filler)})
        left = rerun.without(guilty, filler)
    return guilty if left <= rerun.jump.limit and 2 * len(guilty) <= len(everyone) else everyone


def _remade(rerun: SpikeRerun, row: int, redrawn: Collection[Node] | None, attempt: int = 0) -> Keys:
    """Make a sample again. The `redrawn` ops, or with None all of them, get other draws."""
    plan, loaded = rerun.pipeline.opener.revisit(rerun.incident.samples[row])
    own = int(loaded.rng_keys[0])
    other = int(derive_keys(own, np.array([attempt]))[0])
    sample = {key: snapshot(value) for key, value in loaded.row().items()}
    for node in plan.on_samples:
        rows = Rows.of(sample, other if redrawn is None or any(node.op is each.op for each in redrawn) else own)
        run_alone([node], rows, plan.mode)
        sample = rows.row()
    return sample


def _with_samples(batch: Keys, samples: Mapping[int, Keys]) -> Keys:
    """Put samples in their rows. Where the batch is padded, each takes the first corner of its row."""
    changed = dict(batch)
    for key, column in batch.items():
        if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
            changed[key] = column = column.copy()
            for row, sample in samples.items():
                value = np.asarray(sample.get(key))
                if value.dtype.kind in "biuf" and value.ndim == column.ndim - 1:
                    corner: Any = tuple(map(slice, np.minimum(value.shape, column.shape[1:])))
                    column[(row, *corner)] = value[corner]
    return changed


def _augmentation_at_fault(rerun: SpikeRerun, rows: Sequence[int], value: float) -> tuple[str | None, Node | None]:
    """Return the stage, and the op whose draws made the samples bad."""
    batch = rerun.incident.batch
    cured = min(rerun.jump.limit, (value + rerun.jump.usual) / 2)

    def measured(redrawn: Collection[Node] | None, attempt: int = 0) -> float:
        return rerun.measure(_with_samples(batch, {row: _remade(rerun, row, redrawn, attempt) for row in rows}))

    def is_cured_by(redrawn: Collection[Node] | None) -> bool:
        return any(measured(redrawn, attempt) <= cured for attempt in range(_REDRAWS))

    plan, _ = rerun.pipeline.opener.revisit(rerun.incident.samples[rows[0]])
    if not np.isclose(measured(()), value, rtol=1e-3):  # Ops on whole batches have changed the samples since.
        return None, None
    if not is_cured_by(None):
        return "dataset", None
    return "pipeline", next((node for node in plan.on_samples if is_cured_by([node])), None)


def _oddest_key(batch: Keys, size: int, rows: Sequence[int]) -> str:
    """Say which key is far larger in these rows than in the others, if any is."""
    for key, column in batch.items():
        if isinstance(column, np.ndarray) and column.shape[:1] == (size,) and column.dtype.kind == "f" and column.size:
            peaks = np.abs(column.reshape(size, -1)).max(1)
            others = np.delete(peaks, rows)
            if len(others) and peaks[rows].max() > 10 * others.max() > 0:
                facts = facts_of(column[rows])
                far = max(facts.low or 0, facts.high or 0, key=abs)
                return f" {key!r} reaches {far:.4g} there, and at most {others.max():.3g} in the other samples."
    return ""


def blank_report(rerun: SpikeRerun, kind: str, value: float) -> SpikeReport:
    incident, jump = rerun.incident, rerun.jump
    when = incident.request.epoch, incident.step
    return SpikeReport(kind, *when, rerun.op.loss_name, jump.measure, value, jump.usual, incident.size)


def examine(rerun: SpikeRerun) -> SpikeReport | None:
    """Report on a jump that the batch is to blame for, or return None if it does not come again."""
    incident = rerun.incident
    if not (value := rerun.measure(incident.batch)) > rerun.jump.limit:
        return None
    report = blank_report(rerun, "batch", value)
    report.rows = rows = _guilty_rows(rerun, value)
    report.samples = [incident.samples[row] for row in rows] if len(incident.samples) == incident.size else []
    report.has_indices = numbering(rerun.pipeline, incident) == "index"
    node: Any = None
    if report.has_indices and 0 < len(report.samples) <= _MOST_SAMPLES_REDRAWN:
        try:
            report.stage, node = _augmentation_at_fault(rerun, rows, value)
        except ConfigError:  # The sample has no index to be fetched by.
            report.has_indices = False
    odd = _oddest_key(incident.batch, incident.size, rows)
    if report.stage == "pipeline":
        report.op, report.source = (type(node.op).__name__, node.op.declared_at) if node else (None, None)
        where = f" in {report.op}" if node else ""
        report.cause = f"An augmentation is at fault: with other random choices{where}, the jump is gone.{odd}"
        report.remedy = "Narrow its range. pipeline.inspect(report.samples[0]) shows the sample after each op."
    elif report.stage == "dataset":
        report.cause = f"The stored data is at fault: the jump stays with other random choices in the ops.{odd}"
        report.remedy = "Look at the sample and its label, and repair or remove it."
    elif len(rows) == incident.size > 1:
        report.cause = "No small group of samples accounts for it, so the whole batch is unlike those before it."
        report.remedy = "Look for a change of source or order in the data, and shuffle it as a whole."
    else:
        report.cause = f"Without these samples the jump is gone.{odd}"
        report.remedy = "Look at them and their labels, as they are stored and as they reach the Network."
    return report
