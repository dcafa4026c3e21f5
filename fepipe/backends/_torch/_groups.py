"""One setting, such as the learning rate, across an optimizer's parameter groups."""

from collections.abc import Sequence
from typing import Any


def leading_value(groups: Sequence[dict[str, Any]], name: str) -> float:
    """Return the value of the first group in which it is not 0."""
    return next((float(group[name]) for group in groups if group[name]), 0.0)


def set_in_proportion(groups: Sequence[dict[str, Any]], name: str, value: float) -> None:
    """Change the leading value, and keep each group's ratio to it."""
    lead, ratio = leading_value(groups, name), f"{name}_ratio"
    for group in groups:
        # Noted in the group, a ratio outlasts a value of 0, gathers no rounding, and goes into checkpoints.
        if lead and group[name] != lead * group.get(ratio, 1.0):
            group[ratio] = float(group[name]) / lead
        group[name] = value * group.get(ratio, 1.0)
