"""What a check is given, and how it is registered."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from fepipe._core import checks
from fepipe._core.values import Keys
from fepipe._network._network import Network
from fepipe._pipeline._pipeline import Pipeline
from fepipe.debug._check._findings import Finding

CheckFunction = Callable[..., Iterable[Finding] | Finding | None]


class Probe(ABC):
    """What a check of your own is given: a way to read batches and try steps. Nothing that is done through it lasts.

    Attributes:
        pipeline: the Pipeline. `network` is the Network, and `epoch` and `ds_id` say which of their ops are active.
    """

    pipeline: Pipeline
    network: Network
    epoch: int
    ds_id: str

    @abstractmethod
    def batches(self, mode: str = "train") -> list[Keys]:
        """Return the first batches of a mode, about 2,000 samples in all, or none if it has no data."""

    @abstractmethod
    def values(self, batch: Keys | None = None, mode: str = "train") -> Keys:
        """Run one step with no update, by default on the first training batch. Return every key, as NumPy arrays."""

    @abstractmethod
    def gradients(self, batch: Keys | None = None) -> dict[str, np.ndarray]:
        """Return the gradients of one training step, by the names of the weights that get one."""


class NotRunError(Exception):
    """A check cannot run on this Estimator. The message completes "Could not run it: ..."."""


class Check(NamedTuple):
    function: CheckFunction
    cheap: bool


CHECKS: dict[str, Check] = {}


def register_check(function: CheckFunction | None = None, /, *, cheap: bool = False) -> Any:
    """Add a check of your own to every later `check`. Use it as a decorator, with or without arguments.

    The function takes a `Probe`, and yields or returns Findings. Define it in the file that `fepipe check` loads, and
    it runs there too. Defining one of the same name replaces it. If it raises, it is listed as not run.

    ```python
    from fepipe.debug import Finding, check, register_check
    from train import get_estimator


    @register_check
    def all_classes_occur(probe):
        seen = {label for batch in probe.batches("eval") for label in batch["y"]}
        if len(seen) < 12:
            yield Finding("missing-classes", f"Only {len(seen)} occur.", "Split by class.", "warning", key="y")


    print(check(get_estimator()).findings[-1].headline)
    ```

    ```text
    warning missing-classes: key 'y'
    ```

    Args:
        cheap: let CheckTrace run it too, in the middle of training.
    """

    def register(function: CheckFunction) -> CheckFunction:
        name = getattr(checks.function("A check", function), "__name__", type(function).__name__)
        CHECKS[name.replace("_", "-")] = Check(function, checks.flag("cheap", cheap))
        return function

    return register if function is None else register(function)
