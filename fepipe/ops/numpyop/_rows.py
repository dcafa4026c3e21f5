"""The store that NumpyOps run on: several samples, held key by key."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fepipe._core.values import Keys
from fepipe.ops.numpyop._stack import Column, Fuser, Stack

Allocator = Callable[[tuple[int, ...], np.dtype], np.ndarray]


@dataclass(frozen=True)
class FilteredData:
    """Return this from a NumpyOp to drop the sample, or after `Batch` the whole batch.

    Args:
        replacement: in training, take another sample in its place, so that the epoch keeps its length.
    """

    replacement: bool = True


@dataclass(slots=True)
class Rows:
    """Samples by key, each with its own rng key.

    Users' ops see one row at a time; only built-in ops are given several.

    Attributes:
        whole_batch: there is one row, and its values are batches.
        fuser: what runs steps in one pass, or None to run them one by one.
        dropped: set when an op filtered the one row out.
    """

    columns: dict[str, Column]
    rng_keys: np.ndarray
    whole_batch: bool = False
    fuser: Fuser | None = None
    dropped: FilteredData | None = None

    @classmethod
    def of(cls, values: Mapping[str, object], rng_key: int, whole_batch: bool = False) -> "Rows":
        return cls({key: [value] for key, value in values.items()}, np.array([rng_key], np.uint64), whole_batch)

    def __len__(self) -> int:
        return len(self.rng_keys)

    def row(self, number: int = 0) -> Keys:
        return {key: column[number] for key, column in self.columns.items()}

    def take(self, numbers: np.ndarray, keys: Iterable[str] | None = None) -> "Rows":
        columns = {key: take(self.columns[key], numbers) for key in (self.columns if keys is None else keys)}
        return replace(self, columns=columns, rng_keys=self.rng_keys[numbers])


def take(column: Column, numbers: np.ndarray) -> Column:
    if isinstance(column, list) or not len(numbers):
        return [column[number] for number in numbers.tolist()]
    return (column if isinstance(column, Stack) else Stack(column)).take(numbers)


def as_stack(column: Column) -> Stack | None:
    """Return the column as a Stack, or None unless it holds plain numeric arrays of one shape and dtype."""
    if not isinstance(column, list):
        return column if isinstance(column, Stack) else Stack(column)
    if not column or any(type(item) is not np.ndarray for item in column) or column[0].dtype.kind not in "biufc":
        return None
    return Stack(column) if len({(item.shape, item.dtype) for item in column}) == 1 else None


def join(columns: Sequence[Column], allocate: Allocator = np.empty) -> np.ndarray | list[Any]:
    """Put columns end to end: in one new array if their samples agree, and otherwise in a list."""
    filled = [column for column in columns if len(column)]
    stacks = [stack for column in filled if (stack := as_stack(column)) is not None]
    if len(stacks) < len(filled) or len({(stack.shape, stack.dtype) for stack in stacks}) != 1:
        return [item for column in filled for item in column]
    out = allocate((sum(map(len, stacks)), *stacks[0].shape), stacks[0].dtype)
    start = 0
    for stack in stacks:
        stack.write_to(out[start : start + len(stack)])
        start += len(stack)
    return out


def scatter(parts: Sequence[tuple[np.ndarray, Column]]) -> Column:
    """Put together a column from parts, each given with the numbers of its rows."""
    if len(parts) == 1:
        return parts[0][1]
    order = np.argsort(np.concatenate([numbers for numbers, _ in parts]))
    return take(join([column for _, column in parts]), order)
