"""The settings that shape a run, and what a resumed run does about one that its script has changed."""

import re
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fepipe._core.stateful import StateDict
from fepipe._estimator._state import optimizers_of
from fepipe._estimator._system import System
from fepipe._pipeline import _sources as sources
from fepipe.backends._built import built
from fepipe.backends._protocol import Model
from fepipe.backends._shared import LAZY_SEED
from fepipe.backends._stored import uncompiled
from fepipe.errors import CheckpointError
from fepipe.ops._op import Op
from fepipe.ops._runner import ops_in
from fepipe.ops.numpyop import Cache
from fepipe.schedule import _items_ever

_MOST_NAMED = 3
STEP_SETTING = "the meaning of a step, which max_steps and eval_every set,"
# An optimizer's state means the same whatever these are.
_FREE_TO_CHANGE = ("lr", "learning_rate", "weight_decay")
# The number of an optimizer in the model's schedule, that of a parameter group, and a name.
Tuning = dict[tuple[int, int, str], object]
# A model's precision, layers and groups by name, beside its Tuning.
_ModelSettings = dict[Any, Any]

# For each model: its settings as the script has given them, and as the latest run left them.
_given: weakref.WeakKeyDictionary[Model, _ModelSettings] = weakref.WeakKeyDictionary()
_left: weakref.WeakKeyDictionary[Model, _ModelSettings] = weakref.WeakKeyDictionary()


@dataclass
class Changes:
    """How a script differs from the one that wrote a checkpoint.

    Attributes:
        applied: those that have one meaning.
        conflicting: those after which the run would be another.
        tuning: for each model, the optimizer settings that the script has changed.
    """

    applied: list[str] = field(default_factory=list)
    conflicting: list[str] = field(default_factory=list)
    tuning: list[Tuning] = field(default_factory=list)


def tuning_of(model: Model) -> Tuning:
    return {
        (number, *setting): value
        for number, optimizer in enumerate(optimizers_of(model))
        for setting, value in built(model).backend.optimizers.settings(optimizer).items()
    }


def tune(models: Sequence[Model], tuning: Sequence[Tuning]) -> None:
    for model, values in zip(models, tuning, strict=False):
        optimizers = optimizers_of(model)
        for (number, group, name), value in values.items():
            if number < len(optimizers):
                built(model).backend.optimizers.put_setting(optimizers[number], (group, name), value)


def _present(model: Model) -> _ModelSettings:
    backend = built(model).backend
    settings: _ModelSettings = {
        "precision": built(model).precision,
        "groups": [backend.optimizers.members(optimizer, model) for optimizer in optimizers_of(model)],
    }
    if not hasattr(model, LAZY_SEED):
        settings |= {"layers": backend.models.describe_layers(model), "dtype": backend.models.float_dtype(model)}
    return settings | tuning_of(model)


def note_end_of_run(models: Sequence[Model]) -> None:
    _left.update({model: _present(model) for model in models})


def _given_by_script(model: Model) -> _ModelSettings:
    """What an earlier run has changed, as a scheduler does the rate, is not the script's doing."""
    left, given = _left.get(model, {}), _given.setdefault(model, {})
    given.update({name: value for name, value in _present(model).items() if name not in left or left[name] != value})
    return dict(given)


def _op_lists(system: System) -> dict[str, list[Op]]:
    network = system.network
    lists = {
        "the Pipeline's ops": system.pipeline.ops,
        "the Network's ops": network.ops,
        "pops": network.postprocessing,
        "slicers": network.slicers,
    }
    return {name: [op for op in ops_in(ops) if not isinstance(op, Cache)] for name, ops in lists.items()}


def _arguments(op: Op) -> StateDict:
    return op.given_arguments() | {"mode": sorted(op.mode) or None, "ds_id": sorted(op.ds_id) or None}


def describe(system: System, every_source: Sequence[object]) -> StateDict:
    loaders = [source for source in every_source if sources.is_loader(source)]
    sizes = _items_ever([system.pipeline.batch_size]) + [getattr(loader, "batch_size", None) for loader in loaders]
    backend = system.network.backend
    return {
        "settings": {
            "batch_size": list(map(str, sizes)),
            "train_steps_per_epoch": [str(system.train_steps_per_epoch)],
            STEP_SETTING: ["an update" if system.is_by_steps else "a batch"],
            "eval_steps_per_epoch": [str(system.eval_steps_per_epoch)],
        },
        "ranks": system.world_size,
        "ops": {
            name: [{"op": repr(op), "arguments": _arguments(op)} for op in ops]
            for name, ops in _op_lists(system).items()
        },
        "models": [_given_by_script(model) for model in system.network.models],
        "framework": backend and backend.version,
    }


def _shown(value: object) -> str:
    return f"{value:.7g}" if isinstance(value, float) else repr(value)


def _differing(before: _ModelSettings, now: _ModelSettings) -> Iterator[tuple[Any, str]]:
    """A name that only one side has comes from another release, of fepipe or of the framework."""
    for name, value in now.items():
        if name in before and before[name] != value:
            yield name, f"went from {_shown(before[name])} to {_shown(value)}"


def _first_few(items: Sequence[str]) -> str:
    return " and ".join(items if len(items) <= _MOST_NAMED else [*items[:_MOST_NAMED], "more"])


def _difference(name: str, before: Sequence[str], now: Sequence[str]) -> list[str]:
    if list(before) == list(now):
        return []
    old, new = set(before), set(now)
    gone, come = [item for item in before if item not in new], [item for item in now if item not in old]
    if not gone and not come:  # Their order or number has changed.
        start = next((n for n, pair in enumerate(zip(before, now, strict=False)) if pair[0] != pair[1]), None)
        start = min(len(before), len(now)) if start is None else start
        gone, come = list(before[start:]), list(now[start:])
    was, present = _first_few(gone), _first_few(come)
    if gone and come:
        return [f"{name} went from {was} to {present}"]
    return [f"{name} lost {was}" if gone else f"{name} gained {present}"]


def _numeric_attributes(op: Op) -> dict[str, str]:
    """Return what the first format noted in place of an op's arguments."""

    def is_numeric(value: object) -> bool:
        return all(isinstance(item, int | float) for item in (value if isinstance(value, list | tuple) else [value]))

    return {name: str(value) for name, value in vars(op).items() if is_numeric(value)}


def _compare_ops(before: StateDict, system: System, changes: Changes) -> None:
    for name, ops in _op_lists(system).items():
        if name not in before:
            continue
        if other_ops := _difference(name, [entry["op"] for entry in before[name]], list(map(repr, ops))):
            changes.conflicting += other_ops
            continue
        for entry, op in zip(before[name], ops, strict=True):
            if "arguments" in entry:
                differing = _differing(entry["arguments"], _arguments(op))
            else:
                differing = _differing(entry["attributes"], _numeric_attributes(op))
            changes.applied += [f"{setting} of {op!r} {change}" for setting, change in differing]


def changed_batches(before: StateDict, system: System) -> list[str]:
    """List the changes since a checkpoint that would give a training step another batch."""
    changes, now = Changes(), describe(system, system.pipeline.opener.every_source())["settings"]
    _compare_ops({name: ops for name, ops in before["ops"].items() if "Pipeline" in name}, system, changes)
    for name in ("train_steps_per_epoch", STEP_SETTING):
        changes.conflicting += _difference(name, before["settings"].get(name, now[name]), now[name])
    sizes = list(map(str, _items_ever([system.pipeline.batch_size])))
    changes.conflicting += _difference("batch_size", before["settings"]["batch_size"][: len(sizes)], sizes)
    return changes.conflicting + changes.applied


def _without_compiling(layers: Sequence[str]) -> list[str]:
    kept = (uncompiled(layer) for layer in layers if not layer.endswith("OptimizedModule()"))
    return [re.sub(r"\.?_orig_mod ", " ", layer).strip() for layer in kept]


def _says_more_or_less(first: str, second: str) -> bool:
    """Tell whether two descriptions of a layer differ only in settings that one of them leaves out."""
    one, other = (set(re.split(r"\(|\)$|, (?=\w+=)", text)) for text in (first, second))
    return one <= other or other <= one


def _changed_layers(name: str, before: Sequence[str], now: Sequence[str], same_release: bool) -> list[str]:
    before, now = _without_compiling(before), _without_compiling(now)
    if not same_release and len(before) == len(now):
        now = [old if _says_more_or_less(old, new) else new for old, new in zip(before, now, strict=True)]
    return _difference(f"the layers of {name}", before, now)


def _require_same_groups(name: str, before: Sequence[list[list[str]]], now: Sequence[list[list[str]]]) -> None:
    def listed(groups: Sequence[Sequence[str]]) -> list[str]:
        return [f"{weight} in group {number}" for number, group in enumerate(groups) for weight in group]

    for old, new in zip(before, now, strict=False):
        for change in _difference(f"The optimizer of {name}", listed(old), listed(new)):
            raise CheckpointError(f"{change}, so its saved state does not fit.")


def _compare_model(
    model: Model,
    before: _ModelSettings,
    now: _ModelSettings,
    reached: Tuning,
    same_release: bool,
    changes: Changes,
) -> None:
    """`reached` has the optimizer settings at the checkpoint, and `before` those that its script gave."""
    name = repr(model.model_name)
    tuning = Tuning()
    for key, change in _differing(before, now):
        if key == "layers":
            changes.conflicting += _changed_layers(name, before[key], now[key], same_release)
        elif key == "groups":
            _require_same_groups(name, before[key], now[key])
        elif isinstance(key, str):
            (changes.conflicting if key == "dtype" else changes.applied).append(f"the {key} of {name} {change}")
        else:
            number, group, setting = key
            in_optimizer = f" in optimizer {number + 1}" if number else ""
            in_group = f" in parameter group {group}" if group else ""
            text = f"{setting} of {name}{in_optimizer}{in_group} {change}"
            tuning[key] = now[key]
            if reached.get(key, before[key]) not in (before[key], now[key]):
                changes.conflicting.append(f"{text}, but the run had itself taken it to {_shown(reached[key])}")
            else:
                (changes.applied if setting in _FREE_TO_CHANGE else changes.conflicting).append(text)
    changes.tuning.append(tuning)


def compare(before: StateDict, now: StateDict, reached: Sequence[Tuning], system: System) -> Changes:
    changes = Changes()
    for name, value in now["settings"].items():
        changes.conflicting += _difference(name, before["settings"].get(name, value), value)
    _compare_ops(before["ops"], system, changes)
    same_release = before["framework"] == now["framework"]
    for entry in zip(system.network.models, before["models"], now["models"], reached, strict=False):
        _compare_model(*entry, same_release, changes)
    return changes
