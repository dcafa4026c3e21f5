"""What a checkpoint notes about the data, so that a resumed run can tell whether it is still the same run."""

from collections.abc import Iterator, Mapping
from typing import Any

from fepipe._core.blame import warn
from fepipe._core.digest import digest
from fepipe._core.keys import title
from fepipe._estimator._state import ops_in
from fepipe._estimator._system import System
from fepipe._pipeline import _sources as sources
from fepipe._pipeline._pipeline import Pipeline
from fepipe.datasets._base import Dataset
from fepipe.errors import CheckpointError
from fepipe.schedule import _items_ever


def _every_source(pipeline: Pipeline) -> Iterator[tuple[str, Any]]:
    for mode in ("train", "eval"):
        for ds_id, scheduled in pipeline.data.get(mode, {}).items():
            for number, source in enumerate(_items_ever([scheduled])):
                yield (
                    f"{mode}_data" + f"[{ds_id!r}]" * bool(ds_id) + f" (scheduled, {number + 1})" * bool(number),
                    source,
                )


def _content(source: Any) -> str | None:
    """Tell content apart without loading a sample. Others' datasets show little: a subset's indices, or a hash."""
    if isinstance(source, Dataset):
        return source._fingerprint()
    clues = [getattr(source, name, None) for name in ("indices", "_fingerprint")]
    return digest([clue for clue in clues if not callable(clue)])


def describe(system: System) -> dict[str, Any]:
    pipeline = system.pipeline
    return {
        "seed": pipeline.seed,
        "data": {
            name: {"length": None if sources.is_loader(source) else len(source), "content": _content(source)}
            for name, source in _every_source(pipeline)
        },
        "settings": {
            "batch_size": _items_ever(pipeline.batch_size),
            "train_steps_per_epoch": system.train_steps_per_epoch,
            "the Pipeline's ops": [repr(op) for op in _items_ever(pipeline.ops)],
            "the Network's ops": [repr(op) for op in _items_ever(system.network.ops)],
        },
    }


def adopt_seed(pipeline: Pipeline, seed: int) -> None:
    if pipeline.seed != seed and pipeline._seed is not None:
        raise CheckpointError(f"The seed has changed: it was {seed} and is {pipeline.seed}.")
    pipeline._seed = seed


def compare(before: Mapping[str, Any], now: Mapping[str, Any], allow_changed_data: bool) -> None:
    changes = [f"{name} is gone" for name in before["data"] if name not in now["data"]]
    for name, data in now["data"].items():
        if (old := before["data"].get(name)) is None:
            changes.append(f"{name} is new")
        elif old["length"] != data["length"]:
            changes.append(f"{name} had {old['length']} samples and has {data['length']}")
        elif old["content"] != data["content"]:
            changes.append(f"{name} holds other samples than it did, as happens after a split with no seed=")
    if changes and not allow_changed_data:
        raise CheckpointError(
            f"The data has changed: {'; '.join(changes)}. To go on anyway, pass allow_changed_data=True."
        )
    changes += [
        f"{name} went from {before['settings'][name]} to {value}"
        for name, value in now["settings"].items()
        if before["settings"].get(name, value) != value
    ]
    if changes:
        warn(f"The resumed run will not equal an unbroken one: {'; '.join(changes)}.")


def unreplayable(pipeline: Pipeline) -> Iterator[str]:
    for name, source in _every_source(pipeline):
        if any(getattr(member, "_sequential", False) for member in sources.members(source)):
            yield f"{name} is a generator, which starts again from its beginning"
        elif sources.is_loader(source) and (isinstance(source, Iterator) or not hasattr(source, "sampler")):
            yield f"{name} is a {type(source).__name__}, whose order and draws are its own"
    for op in ops_in(pipeline.ops) if pipeline.num_process else ():
        if op.state_dict():
            yield f"{title(op)} keeps its state inside the workers"
