"""NumpyOp, and the base of the built-in ops that work on many samples at once."""

import copy
import enum
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fepipe._core import seeds
from fepipe._core.blame import add_context
from fepipe._core.draws import Draws, substreams
from fepipe._core.keys import Names
from fepipe._core.values import facts_of
from fepipe.errors import ConfigError, DataError, ShapeError
from fepipe.ops._observing import Observer
from fepipe.ops._op import Op, State
from fepipe.ops._runner import Node, keys_after, lone_node, run_ops, walk
from fepipe.ops.numpyop._collate import as_array, collate
from fepipe.ops.numpyop._rows import Column, FilteredData, Rows, as_stack, scatter, take
from fepipe.ops.numpyop._stack import Fuser, Stack
from fepipe.ops.numpyop._steps import Shape

# An array above this size may be a window on a huge file, so an op gets a read-only view instead of a copy.
LARGEST_COPY_BYTES = 64 * 2**20
_IMMUTABLE = (str, bytes, int, float, np.generic, type(None))


class Kind(enum.Enum):
    """What an op does to an image. The first three fuse."""

    INDEX_MAP = "index map"
    POINTWISE = "pointwise"
    FILL = "fill"
    WARP = "warp"
    OPAQUE = "opaque"

    @property
    def fuses(self) -> bool:
        return self in (Kind.INDEX_MAP, Kind.POINTWISE, Kind.FILL)


class NumpyOp(Op):
    """An op of a Pipeline. Subclass it and write `forward`, which handles one sample with no batch axis.

    `forward` gets its own copy of each input, so it cannot alter the dataset. It may draw from `np.random`,
    `random` or a generator of its own: each is seeded for the sample, so that the draws can be replayed.
    """

    _FAMILY = "NumpyOp"
    _PART_KIND = "numpyop"
    _kind = Kind.OPAQUE
    # True for built-in ops that call no code of the user's and no global generator, and so may run on any thread.
    _pure = False
    _batched = False

    def forward_batch(self, data: Any, state: State) -> Any:
        """Handle a whole batch, after `Batch` or in a Network's `pops`. By default, call `forward` on each sample."""
        node = lone_node(self)
        inputs = (data if self.in_list else [data]) if self.inputs else []
        if not inputs:
            return self.forward(data, state)
        results = []
        for values in zip(*map(_samples_of, self.inputs, inputs), strict=True):
            returned = self.forward(node.argument(list(values)), state)
            if isinstance(returned, FilteredData):
                return returned
            results.append(node.results(returned))
        return self._returned([collate(*pair) for pair in zip(self.outputs, zip(*results, strict=True), strict=False)])

    def transform(
        self, data: Mapping[str, Any], mode: str = "train", *, seed: int | None = None
    ) -> dict[str, Any] | FilteredData:
        """Run this op alone on one sample, whatever its `mode` and `ds_id`.

        Args:
            data: the sample, with no batch axis. It is left as it is.
            mode: what the op finds in `state["mode"]`.
            seed: makes the random draws repeat. Without it, each call draws afresh.

        Returns:
            A new dict with the sample's keys and the op's outputs, or FilteredData if the op dropped the sample.
        """
        rows = Rows.of(require_sample(data), seeds.loose_stream(seed))
        run_alone([lone_node(self)], rows, mode)
        return rows.dropped or {key: _unshared(value, data.values()) for key, value in rows.row().items()}

    def _returned(self, values: Sequence[Any]) -> Any:
        """Shape one value for each output as `forward` returns them."""
        return list(values) if self.out_list else values[0] if values else None

    def _execute(self, node: Node, store: Rows, state: State, observer: Observer | None) -> None:
        if store.dropped:
            return
        pure = is_pure(self, store.whole_batch)
        values = [store.columns[key][0] for key in self.inputs]
        if not pure:
            values = [_own_copy(value) for value in values]
            seeds.seed_generators(int(store.streams[0]) ^ node.stream, node.generators)
        try:
            returned = (self.forward_batch if store.whole_batch else self.forward)(node.argument(values), state)
        except ValueError as error:
            if "read-only" in str(error):
                add_context(error, f"Arrays above {LARGEST_COPY_BYTES >> 20} MiB come read-only. Copy before writing.")
            raise
        if isinstance(returned, FilteredData):
            store.dropped = returned
            return
        for key, value in zip(self.outputs, node.results(returned), strict=True):
            # The copy guards against an op that fills one buffer of its own for every sample.
            store.columns[key] = [value if pure or any(value is given for given in values) else snapshot(value)]


def is_overridden(op: Op, whole_batch: bool = False) -> bool:
    methods = ("forward", "forward_batch") if whole_batch else ("forward",)
    return any(name in vars(op) or not getattr(type(op), name).__module__.startswith("fepipe.") for name in methods)


def is_pure(op: Any, whole_batch: bool = False) -> bool:
    return op._pure and not is_overridden(op, whole_batch) and all(is_pure(c, whole_batch) for c in op._children())


def is_batched(op: Any) -> bool:
    return op._batched and is_pure(op) and all(map(is_batched, op._children()))


def kind_of(op: Any) -> Kind:
    return op._kind if is_batched(op) else Kind.OPAQUE


def require_sample(data: Any) -> Mapping[str, Any]:
    if not isinstance(data, Mapping):
        raise ConfigError(f"Expected a dict of keys such as {{'x': image}}, but got {type(data).__name__}.")
    return data


def run_alone(nodes: Sequence[Node], rows: Rows, mode: str, observer: Observer | None = None) -> None:
    """Check the keys, then run the nodes on one row, leaving every generator as it was."""
    keys_after(nodes, rows.columns, mode, {})
    with seeds.generators_kept(generator for node in walk(nodes) for generator in node.generators):
        run_ops(nodes, rows, {"mode": mode}, observer)


def _own_copy(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value if isinstance(value, _IMMUTABLE) else copy.deepcopy(value)
    if value.nbytes <= LARGEST_COPY_BYTES:
        return copy.deepcopy(value) if value.dtype.hasobject else np.array(value, order="C")
    view = value.view()
    view.flags.writeable = False
    return view


def snapshot(value: Any) -> Any:
    return _own_copy(value) if isinstance(value, np.ndarray) else value


def _unshared(value: Any, originals: Any) -> Any:
    """Copy a result that is a view of the caller's data, so that writing to one leaves the other alone."""
    is_view = isinstance(value, np.ndarray) and value.base is not None and not any(value is v for v in originals)
    return value.copy() if is_view else value


def _samples_of(key: str, batch: Any) -> Sequence[Any]:
    if isinstance(batch, Mapping):
        columns = [_samples_of(key, column) for column in batch.values()]
        return [dict(zip(batch, values, strict=True)) for values in zip(*columns, strict=True)]
    if not isinstance(batch, list | tuple) and np.ndim(batch) == 0:
        raise ShapeError(f"{key!r} has no batch axis to go through. Write forward_batch, or use a LambdaOp.")
    return batch


class BatchedOp(NumpyOp):
    """A built-in op whose one implementation, `_apply`, takes many samples. `forward` gives it a batch of one."""

    _pure = True
    _batched = True

    def _apply(self, columns: list[Any], draws: Draws) -> Sequence[Column]:
        """Return one column for each output. Array inputs come as Stacks, and the others as lists."""
        raise NotImplementedError

    def _array_inputs(self) -> Sequence[bool]:
        """Tell for each input whether it is an array."""
        return [True] * len(self.inputs)

    def _varies_size(self, shape: Shape) -> bool:
        """Tell whether samples of this shape can come out in different shapes, and so must go one at a time."""
        return False

    def forward(self, data: Any, state: State) -> Any:
        columns: list[Column] = [[value] for value in (data if self.in_list else [data])]
        results = self._run(columns, np.array([seeds.loose_stream()], np.uint64), None)
        return self._returned([snapshot(column[0]) for column in results])

    def _execute(self, node: Node, store: Rows, state: State, observer: Observer | None) -> None:
        if store.dropped or is_overridden(self, store.whole_batch):
            return super()._execute(node, store, state, observer)
        columns = [store.columns[key] for key in self.inputs]
        streams = store.streams ^ np.uint64(node.stream)
        if store.whole_batch:
            batches = [_samples_of(key, column[0]) for key, column in zip(self.inputs, columns, strict=True)]
            columns = [batch if isinstance(batch, np.ndarray) else list(batch) for batch in batches]
            results = self._run(columns, substreams(streams, np.arange(len(columns[0]))), store.fuser)
            results = [[_as_batch(key, column)] for key, column in zip(self.outputs, results, strict=True)]
        else:
            results = self._run(columns, streams, store.fuser)
        store.columns.update(zip(self.outputs, results, strict=True))
        return None

    def _run(self, columns: list[Column], streams: np.ndarray, fuser: Fuser | None) -> Sequence[Column]:
        """Apply the op to each group of samples whose arrays have equal shapes and dtypes."""
        flags = self._array_inputs()
        columns = [
            _arrays(key, column) if flag else column
            for flag, key, column in zip(flags, self.inputs, columns, strict=True)
        ]
        groups = self._groups([column for flag, column in zip(flags, columns, strict=True) if flag], len(streams))
        results = []
        for numbers in groups:
            parts = columns if len(groups) == 1 else [take(column, numbers) for column in columns]
            prepared = [
                _with_fuser(part, fuser) if flag else list(part) for flag, part in zip(flags, parts, strict=True)
            ]
            results.append(self._apply(prepared, Draws(streams[numbers])))
        return [scatter(list(zip(groups, parts, strict=True))) for parts in zip(*results, strict=True)]

    def _groups(self, columns: list[Column], count: int) -> list[np.ndarray]:
        ragged = [column for column in columns if isinstance(column, list)]
        groups: dict[Any, Any] = {(): np.arange(count)}
        if ragged:
            groups = defaultdict(list)
            for number, items in enumerate(zip(*ragged, strict=True)):
                groups[tuple((item.shape, item.dtype) for item in items)].append(number)
        split = []
        for numbers in map(np.asarray, groups.values()):
            first = columns[0] if columns else None
            shape = first.shape if isinstance(first, Stack) else () if first is None else first[numbers[0]].shape
            split += list(numbers[:, None]) if self._varies_size(shape) else [numbers]
        return split


def _arrays(key: str, column: Column) -> Column:
    """Return a column as a Stack, or as a list of arrays where their shapes or dtypes differ."""
    if isinstance(column, list):
        arrays = [as_array(item) for item in column]
        for item, array in zip(column, arrays, strict=True):
            if array is None:
                advice = " Read a file with ReadImage, or map text to numbers, first." if isinstance(item, str) else ""
                raise DataError(f"{key!r} must be an array of numbers, but is {facts_of(item)}.{advice}")
        column = [np.asarray(array) for array in arrays]
    stack = as_stack(column)
    return column if stack is None else stack


def _with_fuser(column: Any, fuser: Fuser | None) -> Stack:
    stack = column if isinstance(column, Stack) else Stack(column)
    stack.fuser = fuser
    return stack


def _as_batch(key: str, column: Column) -> Any:
    if isinstance(column, list):
        return collate(key, column)
    return np.ascontiguousarray(column.array() if isinstance(column, Stack) else column)


class UnivariateOp(BatchedOp):
    """A built-in op that maps each input to the output at the same place, with one draw for all of them."""

    def __init__(self, inputs: Names, outputs: Names, mode: Names = None, ds_id: Names = None) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        require_paired_keys(self)

    def _apply(self, columns: list[Stack], draws: Draws) -> Sequence[Column]:
        return [self._apply_to(stack, draws.again()) for stack in columns]

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        """Return `stack.then(step)`, an array with a batch axis, or a list with one array for each sample."""
        raise NotImplementedError


def require_paired_keys(op: Op) -> None:
    """Check that an op has one output for each input, and have its `forward` take and give lists."""
    if not op.inputs or len(op.inputs) != len(op.outputs):
        raise ConfigError(
            f"{type(op).__name__} needs one output for each input, but has inputs={op.inputs} and outputs={op.outputs}."
        )
    op.in_list = op.out_list = True
