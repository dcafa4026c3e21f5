"""The bases of the built-in ops that work on many samples at once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from fepipe._core import seeds
from fepipe._core.draws import Draws, Middle, derive_keys
from fepipe._core.keys import title
from fepipe._core.values import facts_of
from fepipe._images.levels import in_native_order
from fepipe._instrument._events import Subscriber
from fepipe.errors import ConfigError, DataError
from fepipe.ops._op import Op, State
from fepipe.ops._runner import Node
from fepipe.ops.numpyop._base import Kind, NumpyOp, PairedOp, is_overridden, mode_in, samples_of, snapshot
from fepipe.ops.numpyop._collate import as_array, collate
from fepipe.ops.numpyop._rows import Rows, as_stack, scatter, take
from fepipe.ops.numpyop._stack import Column, Fuser, Stack
from fepipe.ops.numpyop._steps import Shape


class BatchedOp(NumpyOp):
    """A built-in op whose one implementation, `_apply`, takes many samples. `forward` gives it a batch of one."""

    _pure = True
    _batched = True
    _sets_form = True

    def _apply(self, columns: list[Any], draws: Draws) -> Sequence[Column]:
        """Return one column for each output. Array inputs come as Stacks, and the others as lists."""
        raise NotImplementedError

    def _array_inputs(self) -> Sequence[bool]:
        """Tell for each input whether it is an array."""
        return [True] * len(self.inputs)

    def _channels_last_inputs(self) -> Sequence[str]:
        """Name the inputs whose result depends on their channels being last."""
        return ()

    def follow_channels(self, moved: dict[str, Op]) -> None:
        for key in moved.keys() & self._channels_last_inputs():
            raise ConfigError(
                f"{title(self)} needs the channels of {key!r} last, but {title(moved[key])} has put them first. "
                "Put ChannelTranspose after it."
            )
        carried = {made: moved[given] for given, made in zip(self.inputs, self.outputs, strict=False) if given in moved}
        super().follow_channels(moved)
        if self._kind is Kind.POINTWISE:
            moved |= carried

    def _varies_size(self, shape: Shape) -> bool:
        """Tell whether samples of this shape can come out in different shapes, and so must go one at a time."""
        return False

    def forward(self, data: Any, state: State) -> Any:
        columns: list[Column] = [[value] for value in (data if self.in_list else [data])]
        results = self._results(columns, np.array([seeds.loose_key()], np.uint64), None, state)
        return self._returned([snapshot(column[0]) for column in results])

    def execute_node(self, node: Node, store: Rows, state: State, subscriber: Subscriber | None) -> None:
        # A user's code needs its own copy of each sample, and seeded generators.
        if store.dropped or not self._pure or is_overridden(self, store.whole_batch):
            return super().execute_node(node, store, state, subscriber)
        columns = [store.columns[key] for key in self.inputs]
        rng_keys = store.rng_keys ^ np.uint64(node.rng_key)
        if store.whole_batch:
            batches = [samples_of(key, column[0]) for key, column in zip(self.inputs, columns, strict=True)]
            columns = [batch if isinstance(batch, np.ndarray) else list(batch) for batch in batches]
            results = self._results(columns, derive_keys(rng_keys, np.arange(len(columns[0]))), store.fuser, state)
            results = [[_as_batch(key, column)] for key, column in zip(self.outputs, results, strict=True)]
        else:
            results = self._results(columns, rng_keys, store.fuser, state)
        store.columns.update(zip(self.outputs, results, strict=True))
        return None

    def _results(
        self, columns: list[Column], rng_keys: np.ndarray, fuser: Fuser | None, state: State
    ) -> Sequence[Column]:
        if not self.skips_draws(mode_in(state)):
            return self._run(columns, Draws(rng_keys), fuser)
        return self._run(columns, Middle(rng_keys), fuser) if self._sets_form else columns[: len(self.outputs)]

    def _run(self, columns: list[Column], draws: Draws, fuser: Fuser | None) -> Sequence[Column]:
        """Apply the op to each group of samples whose arrays have equal shapes and dtypes."""
        flags = self._array_inputs()
        columns = [
            _arrays(key, column) if flag else column
            for flag, key, column in zip(flags, self.inputs, columns, strict=True)
        ]
        groups = self._groups([column for flag, column in zip(flags, columns, strict=True) if flag], len(draws))
        results = []
        for numbers in groups:
            parts = columns if len(groups) == 1 else [take(column, numbers) for column in columns]
            prepared = [
                _with_fuser(part, fuser) if flag else list(part) for flag, part in zip(flags, parts, strict=True)
            ]
            results.append(self._apply(prepared, draws.of(numbers)))
        return [scatter(list(zip(groups, parts, strict=True))) for parts in zip(*results, strict=True)]

    def _groups(self, columns: list[Column], count: int) -> list[np.ndarray]:
        ragged = [column for column in columns if isinstance(column, list)]
        groups = [np.arange(count)]
        if ragged:
            alike = defaultdict(list)
            for number, items in enumerate(zip(*ragged, strict=True)):
                alike[tuple((item.shape, item.dtype) for item in items)].append(number)
            groups = list(map(np.asarray, alike.values()))
        split: list[np.ndarray] = []
        for numbers in groups:
            shape: Shape = ()
            if columns:
                shape = columns[0].shape if isinstance(columns[0], Stack) else columns[0][numbers[0]].shape
            split += list(numbers[:, None]) if self._varies_size(shape) else [numbers]
        return split


def _arrays(key: str, column: Column) -> Column:
    """Return a column as a Stack, or as a list of arrays where their shapes or dtypes differ."""
    if isinstance(column, list):
        if (stack := as_stack(column)) is not None and stack.dtype.isnative:
            return stack
        arrays = [as_array(item) for item in column]
        for item, array in zip(column, arrays, strict=True):
            if array is None:
                advice = " Read a file with ReadImage, or map text to numbers, first." if isinstance(item, str) else ""
                raise DataError(f"{key!r} must be an array of numbers, but is {facts_of(item)}.{advice}")
        column = [in_native_order(np.asarray(array)) for array in arrays]
    elif not column.dtype.isnative:
        column = in_native_order(column.array() if isinstance(column, Stack) else column)
    stack = as_stack(column)
    return column if stack is None else stack


def _with_fuser(column: Column, fuser: Fuser | None) -> Stack:
    stack = column if isinstance(column, Stack) else Stack(column)
    stack.fuser = fuser
    return stack


def _as_batch(key: str, column: Column) -> object:
    if isinstance(column, list):
        return collate(key, column)
    return np.ascontiguousarray(column.array() if isinstance(column, Stack) else column)


class UnivariateOp(BatchedOp, PairedOp):
    """An op that treats each input by itself, with one draw for all of them."""

    def _apply(self, columns: list[Stack], draws: Draws) -> Sequence[Column]:
        return [self._apply_to(stack, draws.again()) for stack in columns]

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        """Return `stack.then(step)`, an array with a batch axis, or a list with one array for each sample."""
        raise NotImplementedError
