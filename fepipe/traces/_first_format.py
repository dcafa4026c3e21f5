"""Bring a checkpoint of format version 1 to the present layout. What it did not note is left out, not made up."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any


def _op(text: str) -> dict[str, Any]:
    op, *settings = re.split(r" (\w+)=", text)
    return {"op": op, "attributes": dict(zip(settings[::2], settings[1::2], strict=True))}


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    noted, count = state["provenance"], len(state["network"]["models"])
    settings = dict(noted["settings"])
    layers = [settings.pop(f"the layers of model {number + 1}", None) for number in range(count)]
    ops = {name: list(map(_op, settings.pop(name))) for name in ("the Pipeline's ops", "the Network's ops")}
    provenance = noted | {
        "ranks": int(settings.pop("the number of ranks", [1])[0]),
        "settings": settings,
        "ops": ops,
        "models": [{} if each is None else {"layers": each} for each in layers],
        "framework": None,
        "first_weights": [],
    }
    return state | {"provenance": provenance, "tuning": [{}] * count, "first_format": True}


def renamed(states: dict[str, Any], present: Collection[str]) -> dict[str, Any]:
    """Find each state's owner by its class and inputs, where a changed default has given it other outputs or modes."""

    def stem(name: str) -> str:
        return re.split("[;)]", name)[0]

    unserved = [name for name in present if name not in states]
    orphans = Counter(stem(name) for name in states if name not in present)

    def owner(name: str) -> str:
        heirs = [other for other in unserved if stem(other) == stem(name)]
        return heirs[0] if name not in present and len(heirs) == orphans[stem(name)] == 1 else name

    return {owner(name): state for name, state in states.items()}
