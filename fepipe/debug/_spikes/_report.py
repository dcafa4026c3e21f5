"""The answer to a jump of the loss."""

import textwrap
from dataclasses import dataclass, field, replace
from typing import Any

from fepipe._core.seeds import SampleRef, stored_ref
from fepipe.debug._listing import Preformatted
from fepipe.debug._sites import labelled, source_lines

_WIDTH = 110
_MOST_SAMPLES = 4


@dataclass
class SpikeReport(Preformatted):
    """Why a step's loss or gradient norm jumped. Print it to read the diagnosis.

    Attributes:
        kind: "batch" if the batch is at fault, and "weights" if they had gone bad before it.
        measure: "loss" or "gradient norm". It was `value`, where `usual` is the median of the recent steps.
        key: the name of the loss.
        samples: for a batch, those that account for the jump, and `rows` their places in it.
        stage: for a batch, "dataset" if the samples are bad as they are stored, "pipeline" if the random choices of
            the augmentation `op` made them so, and None where they cannot be made again.
        layer: for weights, the one that has grown most, and `began` the step in which that began.
        source: "file:line" of `op`, or for weights of the UpdateOp.
        recent: pairs of a step and its measure, up to this one.
        capsule: the file that `fepipe replay` takes, if one was saved.
        rank: in a job of several ranks, the one that met the jump.
    """

    kind: str
    epoch: int
    step: int
    key: str
    measure: str
    value: float
    usual: float
    batch_size: int
    samples: list[SampleRef] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    stage: str | None = None
    op: str | None = None
    layer: str | None = None
    began: int | None = None
    source: str | None = None
    cause: str = ""
    remedy: str = ""
    recent: list[tuple[int, float]] = field(default_factory=list, repr=False)
    capsule: str | None = None
    rank: int | None = None
    # Whether `samples` have their place in a dataset, and not just in the epoch.
    has_indices: bool = field(default=True, repr=False)

    @property
    def headline(self) -> str:
        """What jumped, when, and what is at fault."""
        what = f"The loss {self.key!r}" if self.measure == "loss" else f"The gradient norm of {self.key!r}"
        rank = "" if self.rank is None else f", rank {self.rank}"
        fault = "a bad batch" if self.kind == "batch" else "the weights had gone bad"
        when = f"step {self.step}, epoch {self.epoch}{rank}"
        return f"{what} jumped from about {self.usual:.3g} to {self.value:.3g} ({when}): {fault}."

    def _sample_lines(self) -> list[str]:
        if not self.rows:
            return []
        if len(self.rows) == self.batch_size > 1:
            return [f"all {self.batch_size} in the batch"]
        lines = [
            f"index {each.index}{_whence(each)}" if self.has_indices else f"position {each.position} in the epoch"
            for each in self.samples[:_MOST_SAMPLES]
        ]
        more = [f"and {len(self.rows) - len(lines)} more"] if 0 < len(lines) < len(self.rows) else []
        return [f"{len(self.rows)} of {self.batch_size} in the batch", *lines, *more]

    def __str__(self) -> str:
        fields = {
            "samples": self._sample_lines(),
            "line": source_lines(self.source, _WIDTH),
            "cause": textwrap.wrap(self.cause, _WIDTH - 11),
            "remedy": textwrap.wrap(self.remedy, _WIDTH - 11),
            "replay": [f"fepipe replay {self.capsule} YOUR_SCRIPT.py [ITS ARGUMENTS]"] if self.capsule else [],
        }
        lines = labelled(fields, 9)
        return "\n".join([self.headline, *lines])


def _whence(sample: SampleRef) -> str:
    dataset = f" of {sample.ds_id!r}" if sample.ds_id else ""
    files = [f"{sample.shard}, row {sample.row}"] if sample.shard else []
    files += [sample.path, *sample.other_paths] if sample.path else []
    return f"{dataset}: {', '.join(files)}" if files else dataset


def report_from(values: dict[str, Any]) -> SpikeReport:
    """Undo `dataclasses.asdict`."""
    return replace(SpikeReport(**values), samples=[stored_ref(each) for each in values["samples"]])
