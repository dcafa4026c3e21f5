"""The registry of checks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fepipe._core import checks
from fepipe.debug._check._findings import Finding

if TYPE_CHECKING:
    from fepipe.debug._check._probe import Probe


class NotRunError(Exception):
    """A check cannot run on this definition. The message completes "Could not run it: ..."."""


@dataclass(frozen=True)
class Check:
    function: Callable[["Probe"], Iterable[Finding] | None]
    cheap: bool


CHECKS: dict[str, Check] = {}


def register_check(function: Any = None, /, *, cheap: bool = False) -> Any:
    """Add a check to every later `check`. Use it as a decorator, with or without arguments.

    The function takes a `Probe`, and yields or returns Findings. It goes by its name, so defining it again replaces
    it. If it raises, it is listed as not run.

    Args:
        cheap: CheckTrace runs it too, in the middle of training.
    """

    def register(function: Any) -> Any:
        name = getattr(checks.function("A check", function), "__name__", type(function).__name__)
        CHECKS[name.replace("_", "-")] = Check(function, checks.flag("cheap", cheap))
        return function

    return register if function is None else register(function)
