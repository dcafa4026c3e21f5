"""Recognise what a user gives as data, and read samples from it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fepipe._core.blame import quoted
from fepipe._core.keys import check_ds_id
from fepipe._core.values import Keys, is_a, is_from, looks_like_path
from fepipe.datasets import InterleaveDataset, LabeledDirDataset
from fepipe.datasets._base import Dataset, Indexable, comes_in_turn, is_stream, item_of
from fepipe.datasets._memory import StoredDataset, as_dataset
from fepipe.datasets._streams import as_stream
from fepipe.errors import ConfigError, DataError
from fepipe.ops._runner import HIDDEN
from fepipe.ops.numpyop._base import snapshot
from fepipe.ops.numpyop._collate import as_array, is_sparse
from fepipe.schedule import Scheduler, _items_ever

POSITION = HIDDEN + "position"
# A sample's place in its task, which tells apart those of an item that is a whole batch.
ROW = HIDDEN + "row"
# The files that the ops before a Cache read for a sample.
OPENED = HIDDEN + "opened"
# Every file that a sample names, joined by a character that no path can hold.
FILE = HIDDEN + "file"
BETWEEN_FILES = "\0"


def is_loader(source: object) -> bool:
    """Tell whether a source gives ready batches, as a DataLoader and a tf.data.Dataset do."""
    return not (hasattr(source, "__len__") and hasattr(source, "__getitem__"))


def named_sources(argument: str, data: object) -> dict[str, Any]:
    """Check one of a Pipeline's data arguments, and return it as {ds_id: source or Scheduler}."""
    if not isinstance(data, Mapping):
        return {} if data is None else {"": _checked(argument, data)}
    if (
        argument == "train_data"
        and (is_a(data, "", "DatasetDict") or is_a(data, "", "IterableDatasetDict"))
        and len(data) > 1
    ):
        raise ConfigError(
            f"train_data is a DatasetDict, so all of {quoted(data)} would be trained on. Choose one split, as in "
            "data['train'], or pass dict(data) to train on all."
        )
    has_arrays = any(hasattr(value, "dtype") and hasattr(value, "shape") for value in data.values())
    if has_arrays or any(isinstance(value, list) and value and np.isscalar(value[0]) for value in data.values()):
        raise ConfigError(f"A dict in {argument} names several datasets. For columns, use NumpyDataset({{...}}).")
    return {check_ds_id(name): _checked(argument, source) for name, source in data.items() if source is not None}


def _checked(argument: str, source: Any) -> object:
    source = as_stream(as_dataset(source))
    if isinstance(source, Scheduler):
        for value in _items_ever([source]):
            if _checked(argument, value) is not value:
                wrap = "a DataFrame in NumpyDataset(frame)" if is_from("pandas", value) else "a stream in StreamDataset"
                raise ConfigError(f"Wrap {wrap} to schedule it in {argument}.")
        return source
    if isinstance(source, type):
        raise ConfigError(f"{argument} was given the class {source.__name__}. Call it: {source.__name__}(...).")
    if is_sparse(source):
        raise ConfigError(
            f"{argument} is sparse ({type(source).__name__}), and batches are dense. Pass NumpyDataset({{'x': "
            "matrix.toarray()}), or a dataset whose __getitem__ makes one row dense."
        )
    if isinstance(source, tuple) and source and all(getattr(part, "ndim", 0) for part in source):
        raise ConfigError(f"{argument} is a tuple of arrays. Name them, as in NumpyDataset({{'x': x, 'y': y}}).")
    if isinstance(source, tuple | list) and source and isinstance(source[0], Dataset):
        raise ConfigError(
            f"{argument} is a {type(source).__name__} of datasets. Take it apart, as in `train, evaluation = "
            "mnist.load_data()`, or join the datasets with CombinedDataset."
        )
    if isinstance(source, str | bytes | Mapping) or (is_loader(source) and not isinstance(source, Iterable)):
        raise ConfigError(
            f"{argument} must be a dataset (anything with __len__ and __getitem__), a DataFrame, a DataLoader or a "
            f"tf.data.Dataset, but is {type(source).__name__}. For files, see DirDataset, LabeledDirDataset and "
            "CSVDataset."
        )
    if not (is_loader(source) or is_stream(source)):
        require_samples(argument, source)
    return source


def require_samples(name: str, dataset: Indexable) -> int:
    if not (length := len(dataset)):
        raise DataError(f"{name} is empty: this {type(dataset).__name__} has no samples.")
    return length


def members(source: object) -> Iterator[object]:
    """Yield a source and every dataset inside it."""
    yield source
    if isinstance(source, Dataset):
        for member in getattr(source, "datasets", ()):
            yield from members(member)


def is_sequential(source: object) -> bool:
    """Tell whether a source holds a generator, whose samples come in order and cannot be read again."""
    return any(comes_in_turn(member) for member in members(source))


def member_names(source: object) -> list[str]:
    return [name for inner in members(source) if isinstance(inner, InterleaveDataset) for name in inner.names if name]


def require_equal_labels(sources: Mapping[str, object]) -> None:
    """Refuse folder datasets, given by where they stand, in which one class has two labels or two classes one."""
    distinct: dict[str, tuple[str, Mapping[str, object]]] = {}
    for place, scheduled in sources.items():
        for inner in (inner for source in _items_ever([scheduled]) for inner in members(source)):
            if isinstance(inner, LabeledDirDataset):
                distinct.setdefault(repr(inner.mapping), (place, inner.mapping))
    mappings = list(distinct.values())
    for number, (place, mapping) in enumerate(mappings):
        for other_place, other in mappings[:number]:
            first, second = ({name: repr(label) for name, label in m.items()} for m in (other, mapping))
            moved = {name for name in first.keys() & second.keys() if first[name] != second[name]}
            only_first, only_second = first.keys() - second.keys(), second.keys() - first.keys()
            shared = {first[name] for name in only_first} & {second[name] for name in only_second}
            if moved or shared:
                changes = "".join(f" {name!r} is {first[name]} and {second[name]}." for name in sorted(moved)[:5])
                raise DataError(
                    f"Labels mean different classes in {other_place} and {place}.{changes} Only in {other_place}: "
                    f"{quoted(only_first)}. Only in {place}: {quoted(only_second)}. Give both the same "
                    "label_mapping, as in label_mapping=train.mapping."
                )


def is_columnar(dataset: object) -> bool:
    return isinstance(dataset, StoredDataset) and type(dataset).__getitem__.__module__.startswith("fepipe.")


def as_sample(item: object, keys: Sequence[str] | None, owner: object) -> Keys:
    """Return a dataset's item, or a loader's batch, as a new dict."""
    if isinstance(item, Mapping):
        return dict(item)
    if item is None or (isinstance(item, list) and not item):
        raise DataError(f"{type(owner).__name__} gave {item!r} in place of a sample. Is a `return` missing?")
    values = item if isinstance(item, tuple | list) else (item,)
    if keys is None or len(keys) != len(values):
        given = "" if keys is None else f", but keys={tuple(keys)} names {len(keys)}"
        found = f"a {type(item).__name__} of {len(values)} values" if values is item else type(item).__name__
        example = ("x", "y", *(f"z{number}" for number in range(len(values) - 2)))[: len(values)]
        raise ConfigError(
            f"{type(owner).__name__} gives {found}{given}. Return dicts, or name the values with "
            f"Pipeline(..., keys={example})."
        )
    return dict(zip(keys, values, strict=True))


def load(dataset: Indexable, index: int, rng_key: int, keys: Sequence[str] | None) -> tuple[list[Keys], bool]:
    """Return an item's samples, and whether the item is a whole batch of them."""
    item = item_of(dataset, index, rng_key)
    is_batch = isinstance(item, list) and bool(item) and all(isinstance(sample, Mapping) for sample in item)
    samples = [as_sample(sample, keys, dataset) for sample in (item if is_batch else [item])]
    for sample in samples:
        for key, value in sample.items():
            is_tensor = type(value).__module__.startswith(("torch", "tensorflow"))
            array = as_array(value) if is_tensor else None
            sample[key] = snapshot(value if array is None else array)
        sample[FILE] = BETWEEN_FILES.join([str(value) for value in sample.values() if looks_like_path(value)])
    return samples, is_batch


def member_id(ds_id: str, name: str, number: int) -> str:
    """Name a member of an InterleaveDataset in SampleRefs."""
    return f"{ds_id}/{name or number}".removeprefix("/")
