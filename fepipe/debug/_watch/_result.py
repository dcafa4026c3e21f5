"""What watching a script has found."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from fepipe._core.blame import counted
from fepipe.debug._check._findings import CheckResult, not_run_lines, tally_line

_WIDTH, _MOST_NAMES = 110, 4


@dataclass(repr=False)
class WatchResult(CheckResult):
    """What `watch` found. It is complete once the block has ended.

    Attributes:
        steps: the optimizer steps that were seen. With several optimizers, those of the one that took the most.
        data_wait: the share of the time, from the first batch to the last step, that was spent waiting for a loader.
            None if no loader was seen.
        dropped: the error of each tool that failed inside, by its name.
        losses: pairs of a step and its loss, for each line that begins a backward pass. Long runs are thinned out.
    """

    steps: int = 0
    data_wait: float | None = None
    dropped: dict[str, str] = field(default_factory=dict)
    losses: dict[str, list[tuple[int, float]]] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return it as plain values, as `fepipe watch --json` writes it. The losses are left out."""
        return {name: value for name, value in super().to_dict().items() if name != "losses"}

    def __repr__(self) -> str:
        return "\n\n".join([*map(str, self.findings), summary(self)])


def overview(result: WatchResult) -> str:
    if not result.steps:
        return "No step of an optimizer was seen."
    wait = "" if result.data_wait is None else f", with {result.data_wait:.0%} of the time spent waiting for data"
    return f"Watched {counted(result.steps, 'step')}{wait}."


def limits(result: WatchResult) -> list[str]:
    dropped = (f"Dropped {tool}, which failed inside fepipe: {error}" for tool, error in result.dropped.items())
    return [*not_run_lines(result, _MOST_NAMES), *dropped]


def summary(result: WatchResult) -> str:
    lines = [f"fepipe: {overview(result)}", *(f"  {finding.headline}" for finding in result.findings)]
    lines += [textwrap.fill(line, _WIDTH, subsequent_indent="  ") for line in limits(result)]
    return "\n".join([*lines, tally_line(result)])
