"""What a checkpoint notes about its run, so that a resumed run can tell whether it is still the same."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from pathlib import PurePath
from typing import Any

import numpy as np

from fepipe._core.digest import digest
from fepipe._core.keys import title, to_list
from fepipe._core.values import leaves
from fepipe._estimator._state import ops_in
from fepipe._estimator._system import System
from fepipe._pipeline import _sources as sources
from fepipe._pipeline._pipeline import Pipeline
from fepipe.backends._built import built
from fepipe.backends._conversion import to_numpy
from fepipe.backends._models import adapter_of
from fepipe.backends._registry import framework_tensors
from fepipe.backends._shared import LAZY_SEED
from fepipe.datasets._base import Dataset
from fepipe.errors import CheckpointError
from fepipe.ops.numpyop import Cache
from fepipe.schedule import _items_ever

_ROWS_COMPARED = 32
_MOST_NAMED = 3


def _every_source(pipeline: Pipeline, modes: Sequence[str] = ("train", "eval")) -> Iterator[tuple[str, Any]]:
    for mode in modes:
        for ds_id, scheduled in pipeline.data.get(mode, {}).items():
            for number, source in enumerate(_items_ever([scheduled])):
                yield (
                    f"{mode}_data" + f"[{ds_id!r}]" * bool(ds_id) + f" (scheduled, {number + 1})" * bool(number),
                    source,
                )


def _parts(source: Any, depth: int = 4) -> Iterator[Any]:
    """Yield a source, and the datasets inside it as far as its own fingerprint does not cover them."""
    yield source
    held = [getattr(source, "dataset", None), *to_list(getattr(source, "datasets", None))]
    inner = [each for each in held if hasattr(each, "__getitem__")]
    if inner and depth and not (isinstance(source, Dataset) and source._fingerprint()):
        yield from (part for each in inner for part in _parts(each, depth - 1))


def _identity(part: Any) -> Any:
    """Return what surely tells content apart. Others' datasets show little: a subset's indices, or a hash."""
    if isinstance(part, Dataset):
        return part._fingerprint()
    clues = (getattr(part, name, None) for name in ("indices", "_fingerprint"))
    return [clue for clue in clues if not callable(clue)]


def _some_rows(part: Any) -> Iterator[Any]:
    """Yield a few rows of each list, array or table that another library's dataset holds with a row a sample."""
    if isinstance(part, Dataset) or not (length := _length(part)):
        return
    held = [part] if isinstance(part, list | tuple) else getattr(part, "__dict__", {}).values()
    for value in held:
        is_group = isinstance(value, dict | tuple) and len(value) < length
        for column in (value.values() if isinstance(value, dict) else value) if is_group else [value]:
            in_memory = isinstance(column, list | tuple | np.ndarray) or hasattr(column, "iloc")
            if (in_memory or framework_tensors(column)) and _length(column) == length:
                places = range(0, length, -(-length // _ROWS_COMPARED))
                rows = [column.iloc[[n]].to_numpy().tolist() if hasattr(column, "iloc") else column[n] for n in places]
                # A list with gaps is a cache that is filling.
                if not any(row is None for row in rows):
                    found = map(to_numpy, leaves(rows))
                    yield [x for x in found if isinstance(x, str | int | float | PurePath | np.ndarray | np.generic)]


def _length(value: Any) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def _describe_data(source: Any) -> dict[str, Any]:
    """Tell content apart without loading a sample."""
    parts, is_loader = list(_parts(source)), sources.is_loader(source)
    rows = (digest(rows) for part in (*parts, getattr(source, "sampler", None)) for rows in _some_rows(part))
    return {
        "length": _length(getattr(source, "dataset", None) if is_loader else source),
        "content": digest([_identity(part) for part in parts]),
        "rows": digest(list(rows)),
    }


def _describe_ops(entries: Any) -> list[str]:
    def settings(op: Any) -> str:
        own = vars(op) if type(op).__module__.startswith("fepipe.") else {}
        public = {name: value for name, value in own.items() if name[0] != "_" and name not in ("in_list", "out_list")}
        return "".join(f" {name}={value}" for name, value in public.items() if _is_numeric(value))

    return [f"{op!r}{settings(op)}" for op in ops_in(entries) if not isinstance(op, Cache)]


def _is_numeric(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, int | float) for item in items)


def describe_data(pipeline: Pipeline) -> dict[str, Any]:
    return {name: _describe_data(source) for name, source in _every_source(pipeline, list(pipeline.data))}


def describe(system: System) -> dict[str, Any]:
    pipeline, every_source = system.pipeline, dict(_every_source(system.pipeline))
    loaders = [source for source in every_source.values() if sources.is_loader(source)]
    sizes = _items_ever([pipeline.batch_size]) + [getattr(loader, "batch_size", None) for loader in loaders]
    layers = {
        f"the layers of model {number}": adapter_of(built(model).backend).describe_layers(model)
        for number, model in enumerate(system.network.models, 1)
        if not hasattr(model, LAZY_SEED)
    }
    return {
        "seed": pipeline.seed,
        "data": {name: _describe_data(source) for name, source in every_source.items()},
        "settings": {
            "batch_size": list(map(str, sizes)),
            "the number of ranks": [str(system.world_size)],
            "train_steps_per_epoch": [str(system.train_steps_per_epoch)],
            "eval_steps_per_epoch": [str(system.eval_steps_per_epoch)],
            "the Pipeline's ops": _describe_ops(pipeline.ops),
            "the Network's ops": _describe_ops(system.network.ops),
            **layers,
        },
    }


def adopt_seed(pipeline: Pipeline, seed: int) -> None:
    if pipeline.seed != seed and pipeline._seed is not None:
        raise CheckpointError(f"The seed has changed: it was {seed} and is {pipeline.seed}.")
    pipeline._seed = seed


def compare(before: Mapping[str, Any], now: Mapping[str, Any], allow_changed_data: bool) -> list[str]:
    """Refuse data that has surely changed. Return the other differences."""
    doubts = []
    changes = [f"{name} is gone" for name in before["data"] if name not in now["data"]]
    for name, data in now["data"].items():
        if (old := before["data"].get(name)) is None:
            changes.append(f"{name} is new")
        elif old["length"] != data["length"]:
            changes.append(f"{name} had {old['length']} samples and has {data['length']}")
        elif old["content"] != data["content"]:
            changes.append(f"{name} holds other samples than it did, as happens after a split with no seed=")
        elif old["rows"] != data["rows"]:
            doubts.append(f"{name} seems to hold other samples than it did, as happens after a split with no seed")
    if changes and not allow_changed_data:
        raise CheckpointError(
            f"The data has changed: {'; '.join(changes)}. To go on anyway, pass allow_changed_data=True."
        )
    settings = ((name, before["settings"].get(name, value), value) for name, value in now["settings"].items())
    return [*changes, *doubts, *(_difference(*setting) for setting in settings if setting[1] != setting[2])]


def _difference(name: str, before: Sequence[str], now: Sequence[str]) -> str:
    gone, new = ([item for item in one if item not in other] for one, other in ((before, now), (now, before)))
    if not gone and not new:
        return f"the order or number of {name} has changed"
    old, present = (
        " and ".join(items[:_MOST_NAMED]) + " and more" * (len(items) > _MOST_NAMED) for items in (gone, new)
    )
    return (
        f"{name} went from {old} to {present}"
        if gone and new
        else f"{name} {'lost' if gone else 'gained'} {old or present}"
    )


def unreplayable(pipeline: Pipeline) -> Iterator[str]:
    for name, source in _every_source(pipeline):
        if sources.is_sequential(source):
            yield f"{name} is a generator, which starts again from its beginning"
        elif sources.is_loader(source) and (isinstance(source, Iterator) or not hasattr(source, "sampler")):
            yield f"{name} is a {type(source).__name__}, whose order and draws are its own"
        elif getattr(source, "persistent_workers", False):
            yield f"{name} has persistent_workers, whose random state is their own"
    for op in ops_in(pipeline.ops) if pipeline.num_process else ():
        if op.state_dict():
            yield f"{title(op)} keeps its state inside the workers"
