"""The answer to a NaN."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from fepipe._core.seeds import SampleRef, stored_ref
from fepipe._core.values import Facts
from fepipe.debug._listing import Preformatted
from fepipe.debug._sites import labelled, listed, source_lines

_MOST_SAMPLES = 4
_MOST_INPUTS = 3
_WIDTH = 110
_PLACES = {
    "dataset": "in the dataset",
    "pipeline": "in the Pipeline",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "update": "in the update",
}


def _joined(separator: str, *parts: str | None) -> str:
    return separator.join(filter(None, parts))


@dataclass
class NaNReport(Preformatted):
    """Where a NaN or an infinity first appeared. Print it to read the diagnosis.

    | `stage` | Means | Next step |
    |---|---|---|
    | "dataset" | the value was in the data | `pipeline.scan()` lists all such samples |
    | "pipeline" | a NumpyOp made it | `pipeline.inspect(report.samples[0])` repeats the same random choices |
    | "forward" | a layer or TensorOp made it | read `source` and `cause` |
    | "backward" | a gradient is not finite, but its input is | keep the input off that point, as `sqrt` off 0 |
    | "update" | the gradients are too large for the optimizer | lower the learning rate, or clip |

    Attributes:
        op: the class name of the op. For a gradient, it is the op whose forward pass is being differentiated.
        key: the key that first held the value: the dataset's, or the op's output.
        layer: the layer's dotted name.
        primitive: "log", "sqrt", "div" and so on.
        source: "file:line" of the user's code, or of the op's declaration where only library code ran.
        samples: those that cause it. `others` are those of the batch that fail for another reason.
        rows: where `samples` are in the batch.
        weight: the layer's weight or buffer that held the value before the step, if that is the fault.
        inputs: the shape, dtype, finite range and counts of NaN and infinity of each input, and `output` the same.
        reached: what the check found to be non-finite.
        repeated: whether running the step again gave the fault again. If not, little else is known.
        weights_clean: whether weights, buffers and optimizer state are as they were before the step.
        capsule: the file that `fepipe replay` takes, if one was saved.
        rank: in a job of several ranks, the one that met the value. `rows` and `batch_size` are then of its part.
    """

    stage: str
    mode: str
    epoch: int
    step: int
    batch_size: int
    samples: list[SampleRef]
    reached: str
    op: str | None = None
    key: str | None = None
    layer: str | None = None
    primitive: str | None = None
    source: str | None = None
    inputs: list[Facts] = field(default_factory=list)
    output: Facts | None = None
    cause: str = ""
    remedy: str = ""
    repeated: bool = True
    weights_clean: bool = True
    capsule: str | None = None
    others: list[SampleRef] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    weight: str | None = None
    rank: int | None = None
    # What tells samples apart: "index"; "position" for a loader or generator; "row" where an item is a whole batch.
    _numbering: str = field(default="index", repr=False, kw_only=True)

    @property
    def headline(self) -> str:
        """What first appeared where, and when."""
        when = _joined(
            ", ",
            f"step {self.step}" if self.step else None,
            f"epoch {self.epoch}",
            None if self.mode == "train" else f"{self.mode} mode",
            None if self.rank is None else f"rank {self.rank}",
        )
        if not self.repeated:
            return f"A non-finite value reached {self.reached} ({when}), but the fault does not repeat."
        value = "Overflow"
        if self.output and (self.output.nan or self.output.inf):
            value = "NaN" if self.output.nan else "Infinity"
        if self.weight is not None:
            return f"{value} in the model from the start: {self.weight!r} of layer {self.layer!r} ({when})."
        maker = f"the gradient of {self.primitive}" if self.primitive and self.stage == "backward" else self.primitive
        key = f"key {self.key!r}" if self.stage == "dataset" else None
        where = _joined(" in ", maker, self.layer and f"layer {self.layer!r}", self.op, key)
        return f"{value} first appears {_PLACES[self.stage]}: {where} ({when})."

    def _indices(self, samples: list[SampleRef]) -> str:
        dataset = f" of {samples[0].ds_id!r}" if samples[0].ds_id else ""
        if self._numbering == "row":
            within = f"{listed('row', 'rows', self.rows)} of " if self.rows and samples is self.samples else ""
            return f"{within}the batch at index {samples[0].index}{dataset}"
        if self._numbering == "position":
            return f"{listed('position', 'positions', [sample.position for sample in samples])} in the epoch{dataset}"
        return listed("index", "indices", [sample.index for sample in samples]) + dataset

    def _whereabouts(self, sample: SampleRef) -> str:
        row = sample.shard and f"shard {sample.shard}, row {sample.row}"
        packed = f"packed with {self._indices(list(sample.packed_with))}" if sample.packed_with else None
        return _joined(", ", row, sample.path, *sample.other_paths, packed)

    def sample_lines(self) -> list[str]:
        """Return the lines of the report that name the samples that cause it."""
        found = len(self.samples)
        count = f"all {found}" if found >= self.batch_size > 1 else f"{found} of {self.batch_size}"
        count += " in the batch"
        if not any(map(self._whereabouts, self.samples)):
            return [f"{count}: {self._indices(self.samples)}"] if found else []
        lines = [_joined(": ", self._indices([s]), self._whereabouts(s)) for s in self.samples[:_MOST_SAMPLES]]
        return [count, *lines, *([f"and {found - _MOST_SAMPLES} more"] if found > _MOST_SAMPLES else [])]

    def __str__(self) -> str:
        weights = "as they were before this step"
        if not self.weights_clean:
            weights = "already changed, and that cannot be undone"
        in_key = self.stage in ("dataset", "pipeline") or self.reached.startswith("the loss")
        through_key = in_key and self.key is not None and repr(self.key) not in self.reached
        fields = {
            "line": source_lines(self.source, _WIDTH),
            "samples": self.sample_lines(),
            "also": [f"another fault in this batch, at {self._indices(self.others)}"] if self.others else [],
            "input": [str(facts) for facts in self.inputs[:_MOST_INPUTS]],
            "output": [f"{self.output}"] if self.output else [],
            "reached": [f"{self.key!r}, and then {self.reached}" if through_key else self.reached],
            "cause": textwrap.wrap(self.cause, _WIDTH - 11),
            "remedy": textwrap.wrap(self.remedy, _WIDTH - 11),
            "weights": [weights],
            "replay": [f"fepipe replay {self.capsule} YOUR_SCRIPT.py [ITS ARGUMENTS]"] if self.capsule else [],
        }
        lines = labelled(fields, 9)
        return "\n".join([self.headline, *lines])


def report_from(values: dict[str, Any]) -> NaNReport:
    """Undo `dataclasses.asdict`."""
    report = NaNReport(**values)
    report.samples = [stored_ref(each) for each in values["samples"]]
    report.others = [stored_ref(each) for each in values["others"]]
    report.inputs = [Facts(**each) for each in values["inputs"]]
    report.output = values["output"] and Facts(**values["output"])
    return report
