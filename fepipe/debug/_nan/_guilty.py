"""Find by experiment which samples of a batch make a step fail."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

_STAND_INS_TRIED = 4
_SECONDS = 30.0


def _take(value: Any, rows: np.ndarray) -> Any:
    if isinstance(value, Mapping):
        return {key: _take(item, rows) for key, item in value.items()}
    if isinstance(value, list) and len(value) == len(rows):
        return [value[row] for row in rows]
    return value[rows] if isinstance(value, np.ndarray) and value.shape[:1] == rows.shape else value


def without_rows(batch: Mapping[str, Any], size: int, rows: Sequence[int], stand_in: int) -> Any:
    picks = np.arange(size)
    picks[list(rows)] = stand_in
    return _take(batch, picks)


def guilty_rows(
    batch: Mapping[str, Any], size: int, fails_on: Callable[[Mapping[str, Any]], bool], suspects: Sequence[int]
) -> list[int]:
    """Halve the batch until single samples are left. `suspects` is the answer where experiments cannot tell.

    Samples that are left out are replaced by a harmless one, so that the others keep their rows and dropout masks.
    """
    everyone, deadline = list(range(size)), time.monotonic() + _SECONDS

    def fails_with(rows: Sequence[int], stand_in: int) -> bool:
        try:
            return fails_on(without_rows(batch, size, [row for row in everyone if row not in rows], stand_in))
        except Exception:  # The ops may not accept a batch of copies.
            return True

    def search(rows: list[int], stand_in: int) -> list[int]:
        if not rows or not fails_with(rows, stand_in):
            return []
        if len(rows) == 1 or time.monotonic() > deadline:
            return rows if len(rows) == 1 else [row for row in rows if row in suspects] or rows
        half = len(rows) // 2
        return search(rows[:half], stand_in) + search(rows[half:], stand_in)

    candidates = [row for row in everyone if row not in suspects][:_STAND_INS_TRIED] or everyone[:_STAND_INS_TRIED]
    stand_in = next((row for row in candidates if not fails_with([], row)), None)
    found = [] if stand_in is None else search([row for row in everyone if row != stand_in], stand_in)
    return found or list(suspects) or everyone
