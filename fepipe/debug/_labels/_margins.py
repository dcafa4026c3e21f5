"""A sample's margin is its label's logit less the highest other one. Here they are added up over its visits."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from fepipe._core.stateful import StateDict
from fepipe.errors import LabelError

# The columns of a table. The rival is the other class that got the highest probability in any visit, its chance.
INDEX, LABEL, TOTAL, VISITS, RIVAL, CHANCE = range(6)
# Margins are rounded to this, so that their sums are exact, whatever the order of batches, ranks and checkpoints.
_GRAIN = 2.0**-20
# A probability that has underflowed to 0 would give an infinite one.
_LARGEST_MARGIN = 100


def visits_table(indices: np.ndarray, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Give each visit a row, but for those whose prediction is not finite."""
    finite = np.isfinite(logits.max(1, initial=-np.inf))
    indices, labels, logits = indices[finite], labels[finite], logits[finite]
    logits -= logits.max(1, keepdims=True)
    whole, rows = np.exp(logits).sum(1), np.arange(len(labels))
    own = logits[rows, labels]
    logits[rows, labels] = -np.inf
    rivals = logits.argmax(1)
    rivals += rivals == labels  # Where every other class is impossible.
    best = logits[rows, rivals]
    margins = np.round((own - best).clip(-_LARGEST_MARGIN, _LARGEST_MARGIN) / _GRAIN) * _GRAIN
    return np.column_stack([indices, labels, margins, np.ones(len(labels)), rivals, np.exp(best) / whole])


def _by_sample(table: np.ndarray) -> np.ndarray:
    if not len(table):
        return table
    table = table[np.argsort(table[:, INDEX], kind="stable")]
    is_first = np.diff(table[:, INDEX], prepend=-1) != 0
    starts, samples = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    merged = table[starts]
    for row in np.flatnonzero(table[:, LABEL] != merged[samples, LABEL])[:1]:
        raise LabelError(
            f"Sample {table[row, INDEX]:.0f} had the label {merged[samples[row], LABEL]:.0f} once and "
            f"{table[row, LABEL]:.0f} another time, so it has no one label to judge. An op or the dataset picks random "
            "labels or reorders its samples. Leave that out of the run that looks for wrong labels."
        )
    merged[:, TOTAL : VISITS + 1] = np.add.reduceat(table[:, TOTAL : VISITS + 1], starts)
    merged[:, CHANCE] = np.maximum.reduceat(table[:, CHANCE], starts)
    is_best = table[:, CHANCE] == merged[samples, CHANCE]
    merged[:, RIVAL] = np.minimum.reduceat(np.where(is_best, table[:, RIVAL], np.inf), starts)
    return merged


@dataclass
class Margins:
    """Six numbers for each sample of one dataset that has been seen.

    Attributes:
        epoch: one in which the Pipeline has this dataset.
        files: by index, where only loading the sample again would tell.
    """

    epoch: int
    pieces: list[np.ndarray] = field(default_factory=lambda: [np.empty((0, CHANCE + 1))])
    files: dict[int, str] = field(default_factory=dict)

    def add(self, visits: np.ndarray) -> None:
        self.pieces.append(visits)
        if sum(map(len, self.pieces)) > 2 * len(self.pieces[0]):
            self.table()

    def table(self) -> np.ndarray:
        """Return a row for each sample, in the order of their indices."""
        if len(self.pieces) > 1:
            self.pieces = [_by_sample(np.concatenate(self.pieces))]
        return self.pieces[0]


ByDataset = dict[str, Margins]


def pooled(parts: Iterable[ByDataset]) -> ByDataset:
    found: ByDataset = {}
    for ds_id, own in (entry for part in parts for entry in part.items()):
        margins = found.setdefault(ds_id, Margins(own.epoch))
        margins.pieces += own.pieces
        margins.files |= own.files
    for margins in found.values():
        margins.table()
    return found


def as_state(margins: ByDataset) -> StateDict:
    return {
        ds_id: {"epoch": own.epoch, "table": own.table(), "files": json.dumps(own.files)}
        for ds_id, own in margins.items()
    }


def from_state(state: StateDict) -> ByDataset:
    return {
        ds_id: Margins(own["epoch"], [own["table"]], {int(at): file for at, file in json.loads(own["files"]).items()})
        for ds_id, own in state.items()
    }
