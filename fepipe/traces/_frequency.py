"""How often a Trace acts."""

import re
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from fepipe._estimator._system import System
from fepipe.errors import ConfigError


@dataclass(frozen=True)
class Frequency:
    """Every `count` steps or epochs. A count of 0 is never."""

    count: int
    by_step: bool

    @classmethod
    def parse(cls, name: str, value: Any) -> "Frequency":
        if value is None or (isinstance(value, Integral) and int(value) >= 0):
            return cls(int(value or 0), True)
        short = {"step": "1s", "batch": "1s", "epoch": "1e"}.get(str(value), str(value))
        if (match := re.fullmatch(r"(\d+)([se])", short)) is None:
            raise ConfigError(
                f"{name} must be a number of steps, 'step', 'epoch', or text such as '10s' for 10 steps or '2e' for "
                f"2 epochs, but is {value!r}."
            )
        return cls(int(match[1]), match[2] == "s")

    def at_step(self, system: System) -> bool:
        """Tell whether this training step is the first or a multiple."""
        step = system.global_step or 0
        return self.by_step and self.count > 0 and system.mode == "train" and (step == 1 or step % self.count == 0)

    def at_epoch(self, system: System) -> bool:
        return not self.by_step and self.count > 0 and (system.mode == "test" or system.epoch_idx % self.count == 0)

    def at_batch(self, system: System, is_first: bool) -> bool:
        """For looking at batches. Where steps do not apply, an epoch's first batch stands for it."""
        if self.by_step and system.mode == "train":
            return self.at_step(system)
        return is_first and self.count > 0 and (self.by_step or self.at_epoch(system))
