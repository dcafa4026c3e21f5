"""How far a run has come."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Place:
    """All of the run up to here is done.

    Attributes:
        phase: which of the run's modes is under way in `epoch`.
        dataset: which of that mode's datasets is, or None before the phase has begun.
        cursor: the cursor of that dataset's last batch, or None before its first.
        batches_before: how many batches the earlier datasets gave.
        loaders: the states of the generators that loaders hold, from before that dataset's first batch.
    """

    epoch: int
    phase: int = 0
    dataset: int | None = None
    cursor: Any = None
    batches_before: int = 0
    loaders: dict[str, list[Any]] = field(default_factory=dict)
