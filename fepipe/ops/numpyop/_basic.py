"""Ops that run a function, remove keys or samples, or mark where samples are cached or batched."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fepipe._core import checks
from fepipe._core.files import PathLike
from fepipe._core.keys import Names, parse_keys
from fepipe._core.values import Keys
from fepipe._instrument._events import Subscriber
from fepipe.errors import ConfigError
from fepipe.ops._common import DeleteBase, LambdaBase, PickedEntries
from fepipe.ops._op import State
from fepipe.ops._runner import Node
from fepipe.ops.numpyop._base import NumpyOp
from fepipe.ops.numpyop._collate import PadValue, as_array, pad_value_of
from fepipe.ops.numpyop._rows import FilteredData, Rows


class LambdaOp(LambdaBase, NumpyOp):
    """Call `fn(*inputs)`. After `Batch`, and in a Network's `pops`, it gets whole batches.

    `fn` may return any Mapping, so it can be a Hugging Face tokenizer:

    | `outputs` | What is written |
    |---|---|
    | `("input_ids", "attention_mask")` | those entries |
    | `{"input_ids": "ids"}` | that entry, under the key `ids` |
    | `"tokens"` or `["tokens"]` | the whole dict, under that key |

    Before `Batch`, an entry that is a list stays one. After it, even lists of numbers become arrays, so
    `tokenizer(texts, padding=True)` works there, and can pad on the left.
    """

    def forward(self, data: Sequence[object], state: State) -> object:
        result = self.fn(*data)
        return result if isinstance(result, FilteredData) else self._picked(result)

    def forward_batch(self, data: Sequence[object], state: State) -> object:
        result = self.forward(data, state)
        if not isinstance(result, PickedEntries):
            return result
        # No batching follows that would make arrays of a tokenizer's lists.
        return [value if (array := as_array(value)) is None else array for value in result]


class RemoveIf(NumpyOp):
    """Drop the sample when `fn(*inputs)` is true. After `Batch`, `fn` gets the batch and drops all of it.

    Args:
        replacement: in training, take further samples, so that the epoch keeps its length. Other modes repeat none.
    """

    def __init__(
        self,
        fn: Callable[..., object],
        replacement: bool = True,
        inputs: Names = None,
        mode: Names = None,
        ds_id: Names = None,
    ) -> None:
        super().__init__(inputs, None, mode, ds_id)
        self.fn = checks.function("fn", fn)
        self.replacement = checks.flag("replacement", replacement)
        self.in_list = True

    def forward(self, data: Sequence[object], state: State) -> FilteredData | None:
        return FilteredData(self.replacement) if self.fn(*data) else None

    def forward_batch(self, data: Sequence[object], state: State) -> FilteredData | None:
        return self.forward(data, state)


class Delete(DeleteBase, NumpyOp):
    """Remove keys."""

    _pure = True
    _batched = True

    def execute_node(self, node: Node, store: Rows, state: State, subscriber: Subscriber | None) -> None:
        for key in self.inputs:
            store.columns.pop(key, None)


class Batch(NumpyOp):
    """Mark where samples become a batch. Ops after it run on whole batches.

    Use it for samples of different sizes: pad them, keep them in lists, or join them with a function of your own.

    ```python
    import fepipe as fe
    from fepipe.ops.numpyop import Batch

    samples = [{"ids": [5, 6, 7], "labels": [5, 6, 7]}, {"ids": [8], "labels": [8]}]
    pad = Batch(2, pad_value={"ids": 0, "labels": -100}, padding_mask={"ids": "mask"})
    batch = fe.Pipeline(samples, ops=pad).get_results()
    print(batch["labels"].tolist(), batch["mask"].tolist())  # [[5, 6, 7], [8, -100, -100]] [[1, 1, 1], [1, 0, 0]]
    ```

    Args:
        batch_size: overrides the Pipeline's.
        drop_last: leave out a last training batch that is not full. It holds in eval or test mode only for a Batch
            whose `mode` leaves training out.
        pad_value: pad arrays at the end of each axis, to the largest size in the batch. A dict such as
            {"input_ids": 0, "labels": -100} pads only those keys; an entry of a sample's dict goes by "key.name".
            Lists of numbers pad like arrays.
        collate_fn: turns a list of samples into one dict, in place of stacking.
        padding_mask: a dict such as {"input_ids": "attention_mask"}, which names a new key for each padded one. It
            has that key's shape, and is int64: 1 for a sample's own values, and 0 for padding. It goes by the samples'
            sizes, so a real token may equal the pad value. If they have a mask already, pad that with 0 instead.
        as_list: keys that are never stacked or padded. The batch holds a list with one entry a sample, as detectors
            take their images and targets. Numbers and lists of numbers in it become arrays, and reach the Network as
            tensors. Give a sample with no objects an array such as `np.zeros((0, 4))`, since `[]` has no shape. After
            Batch, a LambdaOp gets the list, and an op that works sample by sample raises an error. TensorFlow traces
            its graph for each length of list.
        bucket_by: a key whose length varies. Samples of like length then share a batch, which saves padding. They are
            sorted within pools, and training shuffles each pool's batches. `predict` keeps the samples' order.
            With several processes, each runs the ops on every sample.
        max_tokens: with `bucket_by`, take as many samples as fit: their number times the longest length is at most
            this, and a longer sample is an error. A batch_size is then only an upper limit. The number of batches is
            not known beforehand, so a schedule that needs it needs `max_steps`.
        pool_size: how many samples are sorted at a time. The default is 64 batches, and at most about 4,096 samples.
            In training it is at most about half of the data, so that the batches change from epoch to epoch.
    """

    _nests = False

    def __init__(
        self,
        batch_size: int | None = None,
        drop_last: bool = False,
        pad_value: PadValue = None,
        collate_fn: Callable[[list[Keys]], Keys] | None = None,
        mode: Names = None,
        ds_id: Names = None,
        *,
        padding_mask: Mapping[str, str] | None = None,
        as_list: Names = None,
        bucket_by: str | None = None,
        max_tokens: int | None = None,
        pool_size: int | None = None,
    ) -> None:
        if not isinstance(bucket_by, str) and (bucket_by, max_tokens, pool_size) != (None, None, None):
            raise ConfigError(f"Name the key whose length counts, as in bucket_by='input_ids'. It is {bucket_by!r}.")
        self.bucket_by = bucket_by
        self.max_tokens = None if max_tokens is None else checks.whole_number("max_tokens", max_tokens)
        self.pool_size = None if pool_size is None else checks.whole_number("pool_size", pool_size)
        if padding_mask is not None and not isinstance(padding_mask, Mapping):
            raise ConfigError(
                f"padding_mask must be a dict such as {{'input_ids': 'attention_mask'}}, but is {padding_mask!r}."
            )
        self.padding_mask = dict(padding_mask or {})
        super().__init__(self.padding_mask.keys(), self.padding_mask.values(), mode, ds_id)
        for name, value in {"pad_value": pad_value, "padding_mask": padding_mask, "as_list": as_list}.items():
            if value is not None and collate_fn is not None:
                raise ConfigError(f"Batch takes {name} or collate_fn, not both. Do that inside your collate_fn.")
        self.batch_size = None if batch_size is None else checks.whole_number("batch_size", batch_size)
        self.drop_last = checks.flag("drop_last", drop_last)
        self.pad_value = _checked_pad_value(pad_value)
        self.collate_fn = None if collate_fn is None else checks.function("collate_fn", collate_fn)
        self.as_list = parse_keys(as_list)
        self._require_one_way_for_each_key()

    def _require_one_way_for_each_key(self) -> None:
        padded = [*self.inputs, *self.outputs, *(self.pad_value if isinstance(self.pad_value, Mapping) else ())]
        for key in filter(self.keeps_apart, padded):
            raise ConfigError(f"Batch cannot both pad {key!r} and keep it in a list. Name it in one argument only.")
        for key in self.inputs:
            if pad_value_of(key, self.pad_value) is None:
                raise ConfigError(f"padding_mask names {key!r}, which is not padded. Give it a pad_value.")
        if len({*self.inputs, *self.outputs}) < 2 * len(self.inputs):
            raise ConfigError(f"padding_mask must give each mask a key of its own, but is {self.padding_mask!r}.")

    def keeps_apart(self, key: str) -> bool:
        """Tell whether a key, or the "key.name" of an entry of its dict, is in `as_list`."""
        return any(key == name or key.startswith(f"{name}.") for name in self.as_list)

    def allows_uneven(self, key: str) -> bool:
        """Tell whether samples may differ in the shape of this key."""
        return self.collate_fn is not None or self.keeps_apart(key) or pad_value_of(key, self.pad_value) is not None


def _checked_pad_value(pad_value: PadValue) -> PadValue:
    def checked(name: str, value: float | None) -> float:
        if value is None:
            raise ConfigError(
                f"{name} must be a number, but is None. If your tokenizer has no pad_token_id, use its eos_token_id."
            )
        if value == value and not isinstance(value, bool):  # NaN may pad too.
            checks.number(name, value)
        return value

    if isinstance(pad_value, Mapping):
        return {key: checked(f"pad_value[{key!r}]", pad_value[key]) for key in parse_keys(pad_value)}
    return None if pad_value is None else checked("pad_value", pad_value)


class Cache(NumpyOp):
    """Keep each sample as the ops before this one leave it, and skip those ops when the sample comes again.

    Put it after slow steps, such as reading and resizing, and before the augmentation. A random op before it is an
    error. Samples past the budget are made in each epoch, with one warning.

    A sample is made anew when those ops' code or settings change, or the values that they read, or a file. The files
    that count are those that the values or the ops name, and those that an op opens from Python or with `cv2.imread`.
    For a library that opens files in native code, such as h5py, keep the path in the sample or in an op's attribute.

    Args:
        directory: keep samples in this folder, where later runs find them, instead of in memory.
        max_bytes: the budget. The default is a third of the memory, or of the disk space, that is free.
    """

    _pure = True
    _batched = True
    _nests = False

    def __init__(
        self,
        *,
        directory: PathLike | None = None,
        max_bytes: int | None = None,
        mode: Names = None,
        ds_id: Names = None,
    ) -> None:
        super().__init__(None, None, mode, ds_id)
        self.directory = None if directory is None else Path(directory).expanduser()
        if self.directory is not None and self.directory.is_file():
            raise ConfigError(f"Cache needs a folder, but {self.directory} is a file.")
        self.max_bytes = None if max_bytes is None else int(checks.number("max_bytes", max_bytes, 1, 2**63))
