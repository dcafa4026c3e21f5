"""Grid and golden-section search."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fepipe._core import checks
from fepipe.errors import ConfigError
from fepipe.search._record import INDEX, as_json, text_of
from fepipe.search._search import Search, cost, score

_GOLDEN_SHARE = (3 - math.sqrt(5)) / 2


def choices_of(name: str, values: Iterable[object]) -> dict[str, object]:
    """Return a parameter's values by their text."""
    is_listed = isinstance(values, Iterable) and not isinstance(values, str | Mapping | set)
    if not is_listed or not (choices := {text_of(value): value for value in values}):
        raise ConfigError(f"params[{name!r}] must be a list of the values to try, but is {values!r}.")
    return choices


def named_parameters(params: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(params, Mapping) or not params:
        raise ConfigError(f"params must be a dict with the values of each parameter, but is {params!r}.")
    return params


class GridSearch(Search):
    """Try every combination of `params`. A saved search may be resumed with more values, but not with fewer.

    Args:
        best_mode: "min" or "max". It and `optimize_field`, the key of the result, serve `get_best_results`.
    """

    def __init__(
        self,
        eval_fn: Callable[..., Any],
        params: Mapping[str, Iterable[object]],
        best_mode: str | None = None,
        optimize_field: str | None = None,
        name: str = "grid_search",
    ) -> None:
        super().__init__(eval_fn, name)
        self._choices = {name: choices_of(name, values) for name, values in named_parameters(params).items()}
        self.params = {name: list(choices.values()) for name, choices in self._choices.items()}
        self._require_arguments(params)
        self.best_mode = checks.one_of("best_mode", best_mode, ("min", "max", None))
        self.optimize_field = optimize_field

    def _could_try(self, settings: Mapping[str, object]) -> bool:
        choices = self._choices
        return settings.keys() == choices.keys() and all(text_of(settings[name]) in choices[name] for name in choices)

    def _identity(self) -> dict[str, object]:
        as_json(self.params)  # It refuses what has no name, before the first trial.
        return super()._identity()

    def _fit(self) -> None:
        for values in itertools.product(*self.params.values()):
            self.evaluate(**dict(zip(self.params, values, strict=True)))


class GoldenSection(Search):
    """Find the best value of the one parameter of `eval_fn`, whose result must have a single peak or trough.

    Args:
        max_iter: the trials after the first two. Each narrows the range to 0.618 of what it was.
        integer: try whole numbers from `x_min` to `x_max`, and end once the best is certain.
    """

    def __init__(
        self,
        eval_fn: Callable[..., Any],
        x_min: float,
        x_max: float,
        max_iter: int,
        best_mode: str,
        optimize_field: str | None = None,
        integer: bool = True,
        name: str = "golden_section_search",
    ) -> None:
        super().__init__(eval_fn, name)
        self.integer = checks.flag("integer", integer)
        check = checks.whole_number if integer else checks.number
        self.x_min, self.x_max = (check(f"With integer={integer}, each limit", x, -math.inf) for x in (x_min, x_max))
        if not 0 < x_max - x_min < math.inf:
            raise ConfigError(f"x_min must be below x_max, and both finite, but they are {x_min} and {x_max}.")
        self.max_iter = checks.whole_number("max_iter", max_iter)
        self.best_mode = checks.one_of("best_mode", best_mode, ("min", "max"))
        self.optimize_field = optimize_field
        names = [name for name in self._signature.parameters if name != INDEX]
        required = [name for name in names if self._signature.parameters[name].default is self._signature.empty]
        if len(required or names) != 1:
            raise ConfigError(f"eval_fn must take one parameter beside {INDEX}, but takes {names}.")
        (self._parameter,) = required or names

    def _identity(self) -> dict[str, object]:
        return super()._identity() | {"range": (self.x_min, self.x_max), "integer": self.integer}

    def _could_try(self, settings: Mapping[str, object]) -> bool:
        return list(settings) == [self._parameter]

    def _cost(self, x: float) -> float:
        return cost(score(self.evaluate(**{self._parameter: x}), self.optimize_field), self.best_mode)

    def _towards(self, start: float, end: float) -> float:
        step = _GOLDEN_SHARE * (end - start)
        return start + (round(step) if self.integer else step)

    def _fit(self) -> None:
        # The best lies strictly between these, so that a whole number at either limit can be tried.
        low, high = self.x_min - self.integer, self.x_max + self.integer
        lowest = self._cost(best := self._towards(low, high))
        for _ in range(self.max_iter + 1):
            x = self._towards(best, high if high - best > best - low else low)
            if x == best:
                break
            # A tie of two runs that diverged goes to the lower value, as suits a learning rate.
            if (found := self._cost(x), x) < (lowest, best):
                best, x, lowest = x, best, found
            low, high = (x, high) if x < best else (low, x)
