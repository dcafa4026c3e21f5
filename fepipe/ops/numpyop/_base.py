"""NumpyOp, and what a Pipeline may ask about one."""

import copy
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fepipe._core import seeds
from fepipe._core.blame import add_context
from fepipe._core.draws import tally
from fepipe._core.generators import RandomGenerators, seed_generators
from fepipe._core.keys import Names
from fepipe._core.stateful import preserved
from fepipe._core.values import Keys
from fepipe._instrument._events import Subscriber
from fepipe.errors import ConfigError, ShapeError
from fepipe.ops._common import pair_keys
from fepipe.ops._op import Op, State
from fepipe.ops._runner import Node, keys_after, lone_node, run_ops, walk
from fepipe.ops.numpyop._collate import collate
from fepipe.ops.numpyop._rows import FilteredData, Rows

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


class _Traits(NamedTuple):
    """What plans and wrapping ops go by. An op sets each as the attribute of the same name with an underscore."""

    kind: Kind
    # It calls no code of the user's and no global generator, and so may run on any thread.
    pure: bool
    # It takes many samples at once.
    batched: bool
    # False for ops that mark a place in the list, and so cannot stand inside another.
    nests: bool
    # The data cannot do without it, since it sets their size, dtype or scale.
    sets_form: bool


class NumpyOp(Op):
    """An op of a Pipeline. Subclass it and write `forward`, which handles one sample with no batch axis.

    `forward` gets its own copy of each input, so it cannot alter the dataset. It may use `np.random`, `random`
    or a generator of its own: each is seeded for the sample, so that its random choices can be replayed. A
    generator that `forward` makes anew is not. Adding an op leaves the others' random numbers alone, unless it has the
    same class and keys as a later one. Return `FilteredData()` to drop the sample.
    """

    OP_FAMILY = "NumpyOp"
    ACTIVITY_KIND = "numpyop"
    _kind = Kind.OPAQUE
    _pure = False
    _batched = False
    _nests = True
    _sets_form = False
    # True for built-in ops whose result is drawn. With no `mode`, they draw only in training.
    _is_drawn = False

    def forward_batch(self, data: Any, state: State) -> Any:
        """Handle a whole batch, after `Batch` or in a Network's `pops`. By default, call `forward` on each sample."""
        node = lone_node(self)
        inputs = data if self.in_list else [data]
        if not (self.inputs and inputs):
            return self.forward(data, state)
        results = []
        for values in zip(*map(samples_of, self.inputs, inputs), strict=True):
            returned = self.forward(node.argument(list(values)), state)
            if isinstance(returned, FilteredData):
                return returned
            results.append(node.results(returned))
        return self._returned([collate(*pair) for pair in zip(self.outputs, zip(*results, strict=True), strict=False)])

    def transform(
        self, data: Mapping[str, object], mode: str = "train", *, seed: int | None = None
    ) -> Keys | FilteredData:
        """Run this op alone on one sample, whatever its `mode` and `ds_id`.

        Args:
            data: the sample, with no batch axis. It is left as it is.
            mode: what the op finds in `state["mode"]`. An augmentation with no `mode` is random only for "train".
            seed: makes the random choices repeat. Without it, they differ in each call.

        Returns:
            A new dict with the sample's keys and the op's outputs, or FilteredData if the op dropped the sample.
        """
        rows = Rows.of(require_sample(data), seeds.loose_key(seed))
        run_alone([lone_node(self)], rows, mode)
        return rows.dropped or {key: _unshared(value, data.values()) for key, value in rows.row().items()}

    def op_traits(self) -> _Traits:
        """Tell a Pipeline how it may run the op."""
        return _Traits(self._kind, self._pure, self._batched, self._nests, self._sets_form)

    def skips_draws(self, mode: str) -> bool:
        """Tell whether a random op passes its inputs on in this mode, or uses the middle of its ranges."""
        if not self._is_drawn or self.mode or mode == "train":
            return False
        tally.draws += 1  # A Cache shares its samples between modes, so it must know the op for random in each.
        return True

    def is_left_out(self, mode: str) -> bool:
        passes_inputs_on = self.skips_draws(mode) and not self._sets_form
        return passes_inputs_on and self._works_in_place() and not is_overridden(self, whole_batch=True)

    def _works_in_place(self) -> bool:
        return self.inputs[: len(self.outputs)] == self.outputs

    def _returned(self, values: Sequence[object]) -> object:
        """Shape one value for each output as `forward` returns them."""
        if self.out_list:
            return list(values)
        return values[0] if values else None

    def execute_node(self, node: Node, store: Rows, state: State, subscriber: Subscriber | None) -> None:
        if store.dropped:
            return
        pure = self._pure and is_pure(self, store.whole_batch)
        values = [store.columns[key][0] for key in self.inputs]
        if not pure:
            values = list(map(_own_copy, values))
            seed_generators(store.rng_keys.item(0) ^ node.rng_key, node.generators)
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
            store.columns[key] = [value if pure or id(value) in map(id, values) else snapshot(value)]


class PairedOp(NumpyOp):
    """A built-in op that maps each input to the output at the same place."""

    _pure = True
    _sets_form = True

    def __init__(self, inputs: Names, outputs: Names, mode: Names = None, ds_id: Names = None) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        pair_keys(self)


def mode_in(state: State | None) -> str:
    """A `forward` that is called by hand may be told no mode."""
    return str(state.get("mode", "train")) if state else "train"


def is_overridden(op: Op, whole_batch: bool = False) -> bool:
    methods = ("forward", "forward_batch") if whole_batch else ("forward",)
    return any(name in vars(op) or not getattr(type(op), name).__module__.startswith("fepipe.") for name in methods)


def is_pure(op: Op, whole_batch: bool = False) -> bool:
    if not (isinstance(op, NumpyOp) and op.op_traits().pure) or is_overridden(op, whole_batch):
        return False
    return all(is_pure(child, whole_batch) for child in op.child_ops())


def is_batched(op: Op) -> bool:
    return isinstance(op, NumpyOp) and op.op_traits().batched and is_pure(op) and all(map(is_batched, op.child_ops()))


def kind_of(op: Op) -> Kind:
    return op.op_traits().kind if isinstance(op, NumpyOp) and is_batched(op) else Kind.OPAQUE


def require_sample(data: object) -> Mapping[str, Any]:
    if not isinstance(data, Mapping):
        raise ConfigError(f"Expected a dict of keys such as {{'x': image}}, but got {type(data).__name__}.")
    return data


def run_alone(nodes: Sequence[Node], rows: Rows, mode: str, subscriber: Subscriber | None = None) -> None:
    """Check the keys, then run the nodes on one row, leaving every generator as it was."""
    keys_after(nodes, rows.columns, mode, {})
    with preserved(RandomGenerators(generator for node in walk(nodes) for generator in node.generators)):
        run_ops(nodes, rows, {"mode": mode}, subscriber)


def _own_copy(value: object) -> object:
    if not isinstance(value, np.ndarray):
        return value if isinstance(value, _IMMUTABLE) else copy.deepcopy(value)
    if value.nbytes <= LARGEST_COPY_BYTES:
        return copy.deepcopy(value) if value.dtype.hasobject else np.array(value, order="C")
    view = value.view()
    view.flags.writeable = False
    return view


def snapshot(value: Any) -> Any:
    return _own_copy(value) if isinstance(value, np.ndarray) else value


def _unshared(value: object, originals: Iterable[object]) -> object:
    """Copy a result that is a view of the caller's data, so that writing to one leaves the other alone."""
    if isinstance(value, np.ndarray) and value.base is not None and not any(value is v for v in originals):
        return value.copy()
    return value


def samples_of(key: str, batch: Mapping[str, Any] | Sequence[Any] | np.ndarray) -> Sequence[object] | np.ndarray:
    if isinstance(batch, Mapping):
        columns = [samples_of(key, column) for column in batch.values()]
        return [dict(zip(batch, values, strict=True)) for values in zip(*columns, strict=True)]
    if not isinstance(batch, list | tuple) and np.ndim(batch) == 0:
        raise ShapeError(f"{key!r} has no batch axis to go through. Write forward_batch, or use a LambdaOp.")
    return batch
