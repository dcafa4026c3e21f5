"""Refuse values that nest so deeply that copying or parsing them would overflow the stack."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from fepipe.errors import DataError

_DEEPEST = 100
_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|([][{}])', re.DOTALL)


def refuse_deep_values(values: Iterable[Any]) -> None:
    for _ in range(_DEEPEST + 1):
        # Each container counts once on a level, however many others hold it.
        containers = {id(value): value for value in values if isinstance(value, list | tuple | Mapping)}.values()
        if not containers:
            return
        values = itertools.chain.from_iterable(x.values() if isinstance(x, Mapping) else x for x in containers)
    raise DataError(f"A sample nests lists or dicts deeper than the limit of {_DEEPEST}, or holds itself. Flatten it.")


def refuse_deep_brackets(path: str, columns: Mapping[str, Iterable[str]]) -> None:
    """Check text before a parser such as `json.loads` gets it."""
    for key, cells in columns.items():
        for row, cell in enumerate(cells, 1):
            if cell.count("[") + cell.count("{") > _DEEPEST and _depth(cell) > _DEEPEST:
                raise DataError(f"Column {key!r} of {path} nests deeper than the limit of {_DEEPEST}, in row {row}.")


def _depth(text: str) -> int:
    steps = (1 if found[1] in "[{" else -1 for found in _BRACKET.finditer(text) if found[1])
    return max(itertools.accumulate(steps, initial=0))
