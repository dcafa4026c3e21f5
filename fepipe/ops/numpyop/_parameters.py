"""Give a constructor the parameters that its whole family shares, without spelling them out in each class."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from fepipe._core.blame import did_you_mean
from fepipe.errors import ConfigError

Constructor = Callable[..., None]


def with_parameters(init: Constructor, shared: Sequence[inspect.Parameter], advice: Mapping[str, str]) -> Constructor:
    """Put `shared` in place of the `**keywords` of `init`, both for callers and for `inspect.signature`.

    Args:
        advice: what to tell those who pass a keyword that is refused on purpose.
    """
    replaced = {parameter.name for parameter in shared} | advice.keys()
    own = [p for p in inspect.signature(init).parameters.values() if p.kind != p.VAR_KEYWORD and p.name not in replaced]
    signature = inspect.Signature(sorted([*own, *shared], key=lambda parameter: parameter.kind), return_annotation=None)
    names = list(signature.parameters)[1:]

    @functools.wraps(init)
    def construct(self: Any, *args: Any, **keywords: Any) -> None:
        _require_known(type(self).__name__, keywords, names, advice)
        try:
            arguments = signature.bind(self, *args, **keywords).arguments
        except TypeError as error:
            raise ConfigError(f"{type(self).__name__}: {error}. It takes {', '.join(names)}.") from None
        init(**arguments)

    construct.__signature__ = signature  # type: ignore[attr-defined]
    return construct


def _require_known(owner: str, given: Collection[str], names: Sequence[str], advice: Mapping[str, str]) -> None:
    for name in given:
        if name not in names:
            way_out = advice.get(name) or f"It takes {', '.join(names)}.{did_you_mean(name, names)}"
            raise ConfigError(f"{owner} has no argument {name!r}. {way_out}")
