"""What a checkpoint notes about its run, so that a resumed run can tell whether it is still the same."""

import math
import weakref
from collections.abc import Iterator, Sequence, Sized
from pathlib import PurePath
from typing import Any

import numpy as np

from fepipe._core.digest import digest
from fepipe._core.keys import title, to_list
from fepipe._core.stateful import StateDict
from fepipe._core.values import leaves
from fepipe._estimator import _settings as settings
from fepipe._estimator._system import System
from fepipe._pipeline import _sources as sources
from fepipe._pipeline._loader_pass import holds_stream
from fepipe._pipeline._pipeline import Pipeline
from fepipe.backends._built import built, weight_marks
from fepipe.backends._conversion import to_numpy
from fepipe.backends._protocol import Model
from fepipe.backends._registry import framework_tensors
from fepipe.datasets import MixedDataset, WeightedDataset
from fepipe.datasets._base import Dataset, is_stream
from fepipe.datasets._shards._dataset import ShardedDataset
from fepipe.errors import CheckpointError
from fepipe.ops._runner import ops_in
from fepipe.schedule import _items_ever

_ROWS_COMPARED = 32
_first_weights: weakref.WeakKeyDictionary[Model, str] = weakref.WeakKeyDictionary()


def _every_source(pipeline: Pipeline, modes: Sequence[str] = ("train", "eval")) -> Iterator[tuple[str, object]]:
    for mode in modes:
        for ds_id, scheduled in pipeline.data.get(mode, {}).items():
            for number, source in enumerate(_items_ever([scheduled])):
                name = f"{mode}_data[{ds_id!r}]" if ds_id else f"{mode}_data"
                yield f"{name} (scheduled, {number + 1})" if number else name, source


def _parts(source: object, depth: int = 4) -> Iterator[object]:
    """Yield a source, and the datasets inside it as far as its own fingerprint does not cover them."""
    yield source
    held = [getattr(source, "dataset", None), *to_list(getattr(source, "datasets", None))]
    inner = [each for each in held if hasattr(each, "__getitem__")]
    if inner and depth and not (isinstance(source, Dataset) and source.content_fingerprint()):
        yield from (part for each in inner for part in _parts(each, depth - 1))


def _identity(part: object) -> object:
    """Return what surely tells content apart. Others' datasets show little: a subset's indices, or a hash."""
    if isinstance(part, Dataset):
        return part.content_fingerprint()
    clues = (getattr(part, name, None) for name in ("indices", "_fingerprint"))
    return [clue for clue in clues if not callable(clue)]


def _some_rows(part: object) -> Iterator[tuple[str, object]]:
    """Yield a few rows of each list, array or table that another library's dataset holds with a row a sample."""
    # A DataLoader holds no rows, and its batch sampler may have no length before its first epoch.
    if isinstance(part, Dataset) or hasattr(part, "batch_sampler") or not (length := _length(part)):
        return
    held = {"": part} if isinstance(part, list | tuple) else getattr(part, "__dict__", {})
    for attribute, value in held.items():
        is_group = isinstance(value, dict | tuple) and len(value) < length
        columns = [value]
        if is_group:
            columns = list(value.values() if isinstance(value, dict) else value)
        for number, column in enumerate(columns):
            if (rows := _spread_of_rows(column, length)) is not None:
                yield f"{attribute}.{number}", rows


def _spread_of_rows(column: Any, length: int) -> list[object] | None:
    is_table = hasattr(column, "iloc")
    is_in_memory = is_table or isinstance(column, list | tuple | np.ndarray) or framework_tensors(column)
    if not is_in_memory or _length(column) != length:
        return None
    places = range(0, length, math.ceil(length / _ROWS_COMPARED))
    rows = [column.iloc[[place]].to_numpy().tolist() if is_table else column[place] for place in places]
    if any(row is None for row in rows):  # A list with gaps is a cache that is filling.
        return None
    found = map(to_numpy, leaves(rows))
    return [leaf for leaf in found if isinstance(leaf, str | int | float | PurePath | np.ndarray | np.generic)]


def _length(value: object) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def _describe_data(source: object) -> StateDict:
    """Tell content apart without loading a sample."""
    parts, is_loader = list(_parts(source)), sources.is_loader(source)
    holders = enumerate((*parts, getattr(source, "sampler", None)))
    columns = {f"{number}.{name}": digest(rows) for number, part in holders for name, rows in _some_rows(part)}
    weights = [each.weights for each in sources.members(source) if isinstance(each, WeightedDataset | MixedDataset)]
    sharded = [member for member in sources.members(source) if isinstance(member, ShardedDataset)]
    shards = [[name, mark] for each in sharded for name, mark in zip(each.shards, each.shard_marks, strict=True)]
    return {
        **({"shards": shards} if shards else {}),
        **({"weights": digest(weights)} if weights else {}),
        "length": _length(getattr(source, "dataset", None) if is_loader else source),
        "content": digest([_identity(part) for part in parts]),
        "columns": columns,
    }


def describe_data(pipeline: Pipeline) -> StateDict:
    return {name: _describe_data(source) for name, source in _every_source(pipeline, list(pipeline.data))}


def mark_of(model: Model) -> str:
    return digest(list(weight_marks(built(model).backend, model).values()))


def describe(system: System) -> StateDict:
    every_source, models = dict(_every_source(system.pipeline)), system.network.models
    _first_weights.update({model: mark_of(model) for model in models if model not in _first_weights})
    return settings.describe(system, list(every_source.values())) | {
        "seed": system.pipeline.seed,
        "data": {name: _describe_data(source) for name, source in every_source.items()},
        "first_weights": [_first_weights[model] for model in models],
    }


def adopt_seed(pipeline: Pipeline, seed: int) -> None:
    if pipeline.seed != seed and pipeline.opener.fixed_seed is not None:
        raise CheckpointError(f"The seed has changed: it was {seed} and is {pipeline.seed}. To resume, put it back.")
    pipeline.opener.fixed_seed = seed


def _has_other_rows(before: StateDict, now: StateDict) -> bool:
    columns = now["columns"]
    if "rows" in before:  # The first format has one digest for all.
        return bool(before["rows"] != digest(list(columns.values())))
    # A column that only one side has is a cache that has filled since.
    return any(before["columns"].get(name, rows) != rows for name, rows in columns.items())


def _changed_shards(before: StateDict, now: StateDict) -> str | None:
    """Shards are compared by content, so that they may be moved."""
    old, new = before.get("shards", ()), now.get("shards", ())
    old_marks, new_marks = ({mark for _, mark in each} for each in (old, new))
    names = [name for name, mark in new if mark not in old_marks]
    verb = "is new or has changed" if names else "is gone"
    names = names or [name for name, mark in old if mark not in new_marks]
    if not names:
        return None
    return f"the shard {names[0]} {verb}" + (f", as with {len(names) - 1} more" if len(names) > 1 else "")


def changed_samples(before: StateDict, now: StateDict) -> list[str]:
    """Compare the datasets that both have."""
    changes = []
    for name, data in now.items():
        if (old := before.get(name)) is None:
            continue
        if changed := _changed_shards(old, data):
            changes.append(f"in {name}, {changed}")
        elif old["length"] != data["length"]:
            changes.append(f"{name} had {old['length']} samples and has {data['length']}")
        elif old.get("weights") != data.get("weights"):
            changes.append(f"{name} is sampled with other weights than it was")
        elif old["content"] != data["content"] or _has_other_rows(old, data):
            changes.append(
                f"{name} holds other samples than it did, as happens after a split with another seed or none"
            )
    return changes


def changed_data(before: StateDict, now: StateDict) -> list[str]:
    gone, new = [name for name in before if name not in now], [name for name in now if name not in before]
    return [*(f"{name} is gone" for name in gone), *(f"{name} is new" for name in new), *changed_samples(before, now)]


def refuse_changed_data(changes: Sequence[str]) -> None:
    if changes:
        raise CheckpointError(
            f"The data has changed: {'; '.join(changes)}. To resume anyway, give RestoreWizard allow_changed_data=True."
        )


def unreplayable(pipeline: Pipeline) -> Iterator[str]:
    for name, source in _every_source(pipeline):
        if is_stream(source) or holds_stream(source) or (isinstance(source, Dataset) and source.stream_place()):
            continue  # On resume, it is compared with what it gave before.
        if sources.is_sequential(source):
            yield f"{name} is a generator, which starts again from its beginning"
        elif sources.is_loader(source) and (isinstance(source, Iterator) or not hasattr(source, "sampler")):
            yield f"{name} is a {type(source).__name__}, which has its own order and random numbers"
        elif getattr(source, "persistent_workers", False):
            yield f"{name} has persistent_workers, whose random state is their own"
    for op in ops_in(pipeline.ops) if pipeline.num_process else ():
        if op.state_dict():
            yield f"{title(op)} keeps its state inside the workers"
