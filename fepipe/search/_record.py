"""A search's trials as JSON."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fepipe.backends._conversion import to_numpy
from fepipe.errors import CheckpointError, ConfigError

INDEX = "search_idx"
FORMAT = 1
# "param" and "result", and from Optuna also "reports" and "pruned".
Trial = dict[str, Any]


def as_json(value: Any, strict: bool = True) -> Any:
    """A function or class stands by its name. Without `strict`, any other object stands by its address."""
    value = to_numpy(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): as_json(item, strict) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, strict) for item in value]
    if isinstance(value, str | int | float | os.PathLike | None):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    if "<" not in (name := getattr(value, "__qualname__", "<")) and not hasattr(value, "__func__"):
        return f"{value.__module__}.{name}"
    if strict:
        raise ConfigError(
            f"A search cannot save {value!r:.80}. Parameters and results must be numbers, text, arrays, or named "
            "functions or classes, also in lists and dicts. Search over names, and look the objects up in eval_fn."
        )
    return f"{type(value).__name__} {id(value):x}"


def text_of(value: object) -> str:
    """Return what is alike for equal settings, also after they were saved."""
    return json.dumps(as_json(value, strict=False), sort_keys=True)


def settings_of(trial: Trial) -> dict[str, Any]:
    return {name: value for name, value in trial["param"].items() if name != INDEX}


def read(path: Path) -> dict[str, Any]:
    if path.is_dir():
        raise CheckpointError(f"{path} is a folder. Name a search's .json file in it.")
    try:
        state: dict[str, Any] = json.loads(path.read_bytes())
        is_whole = all(
            INDEX in trial["param"] and isinstance(trial["result"], dict) for trial in state["search_summary"]
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"Cannot read a search from {path}: {error!r}.") from error
    if not is_whole or state.get("format", FORMAT) != FORMAT:
        raise CheckpointError(f"{path} is not a search file of this release of fepipe.")
    return state
