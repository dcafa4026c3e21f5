"""The op that joins short sequences into full rows."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.keys import Names, parse_keys, title
from fepipe._core.values import Keys, facts_of
from fepipe.errors import ConfigError, DataError, ShapeError
from fepipe.ops.numpyop._base import NumpyOp
from fepipe.ops.numpyop._collate import MISSING, as_array, pad_value_of


@dataclass(slots=True)
class Segment:
    """A sequence, or a part of a long one. `values` has its tokens, labels and whatever else comes token by token."""

    values: Mapping[str, np.ndarray]
    length: int
    position: int
    index: int


class Pack(NumpyOp):
    """Join sequences into rows of one length, so that a causal language model spends little on padding.

    It stands last, or just before `Batch`, and batch_size then counts rows. A sequence that fits in a row stays whole.
    A longer one is cut into parts, which count as sequences. A row has the `inputs` and these keys, and no others:

    - "labels": the samples' own "labels" if they have any, and else the tokens. They are not shifted. Padding and each
      sequence's first token have `ignore_label`, so that no sequence is asked to predict the next.
    - "position_ids": from 0 within each sequence. Hugging Face's models keep sequences apart by these, if they are
      called with `use_cache=False` and no attention mask.
    - "segment_ids": 1 for the row's first sequence, 2 for the second, and 0 for padding, to make a mask from.
    - "sample_index": the dataset's index of the sample that each token came from, and -1 for padding.

    Called in that way, Llama and GPT-2 give each token the loss that it has unpacked. Another model may need the mask,
    or its sequences attend to each other. A row's `SampleRef` names its first sample, and `packed_with` the others.
    The number of batches is not known beforehand, so a schedule that needs it needs `max_steps`. With several
    processes, each runs the ops on every sample.

    Args:
        inputs: the key of the tokens, and after it any others that have a value for each token.
        length: the tokens in a row.
        pad_value: for what is left of a row. A dict gives one for each input, where the default is 0.
        pool_size: how many samples are fitted together at a time.
    """

    _nests = False

    def __init__(
        self,
        inputs: Names,
        length: int,
        mode: Names = "!infer",
        ds_id: Names = None,
        *,
        pad_value: float | Mapping[str, float] = 0,
        ignore_label: int = -100,
        pool_size: int = 1024,
    ) -> None:
        made = ["labels", "position_ids", "segment_ids", "sample_index"]
        keys = [key for key in parse_keys(inputs) if key != "labels"]
        if not keys or set(keys) & set(made):
            raise ConfigError(f"Pack needs the key of the tokens, and makes {made[1:]} itself, but got {inputs!r}.")
        super().__init__(keys, [*keys, *made], mode, ds_id)
        self.length = checks.whole_number("length", length)
        self.pad_value = pad_value
        self._pads = {key: checks.number("pad_value", pad_value_of(key, pad_value) or 0) for key in keys}
        self.ignore_label = checks.whole_number("ignore_label", ignore_label, -(2**31))
        self.pool_size = checks.whole_number("pool_size", pool_size)

    def forward(self, data: Any, state: object) -> Any:
        raise ConfigError("Pack joins several samples, so it runs only in a Pipeline. Try pipeline.get_results().")

    def pack_rows(
        self, columns: Keys, positions: Sequence[int], indices: Sequence[int], name_sample: Callable[[int], str]
    ) -> list[list[Segment]]:
        """Put each sequence, from the longest down, into the row that it fills best."""
        segments = []
        for number, visit in enumerate(zip(positions, indices, strict=True)):
            values = self._values(columns, number, name_sample)
            total = len(values["labels"])
            for start in range(0, total, self.length):
                part = {key: value[start : start + self.length] for key, value in values.items()}
                segments.append(Segment(part, min(total - start, self.length), *visit))
        rows: list[list[Segment]] = []
        # The room left in each row that has any, with the row's number, in order.
        gaps: list[tuple[int, int]] = []
        for segment in sorted(segments, key=lambda segment: -segment.length):
            best = bisect.bisect_left(gaps, (segment.length, 0))
            room, number = gaps.pop(best) if best < len(gaps) else (self.length, len(rows))
            if number == len(rows):
                rows.append([])
            rows[number].append(segment)
            if room > segment.length:
                bisect.insort(gaps, (room - segment.length, number))
        return rows

    def _values(self, columns: Keys, number: int, name_sample: Callable[[int], str]) -> dict[str, np.ndarray]:
        values: dict[str, np.ndarray] = {}
        for key in (*self.inputs, "labels"):
            given = columns[key][number] if key in columns else MISSING
            if given is MISSING and key == "labels":
                given = values[self.inputs[0]]
            array = as_array(given)
            if array is None or not array.ndim:
                found = "missing" if given is MISSING else facts_of(given)
                raise DataError(
                    f"{title(self)} needs a value for each token, but {key!r} is {found} in {name_sample(number)}. "
                    "Tokenize text first, and Delete a key that is no sequence."
                )
            tokens = next(iter(values.values()), array)
            if len(array) != len(tokens) or (array is tokens and array.ndim > 1):
                raise ShapeError(
                    f"{title(self)} needs one flat sequence a sample, and a value for each token in its other keys, "
                    f"but {key!r} has the shape {array.shape} in {name_sample(number)}, with {tokens.size} tokens."
                )
            if key == "labels" and array.size and (array.dtype.kind not in "biu" or array.ndim > 1):
                raise DataError(
                    f"{title(self)} needs whole numbers as labels, or else as tokens, but finds {facts_of(array)} in "
                    f"{name_sample(number)}. Cast them, or list other values after the tokens in inputs."
                )
            values[key] = array
        return values

    def filled(self, rows: Sequence[Sequence[Segment]]) -> Keys:
        """Return a batch of these rows."""
        shape = len(rows), self.length
        segments = [segment for row in rows for segment in row]
        batch = {}
        for key, pad in self._pads.items():
            dtype = np.result_type(*{segment.values[key].dtype for segment in segments})
            batch[key] = np.full((*shape, *segments[0].values[key].shape[1:]), pad).astype(dtype)
            if dtype.kind in "biu" and batch[key].flat[0] != pad:
                raise DataError(
                    f"pad_value={pad:g} does not fit {key!r}, which is {dtype}. Cast the key, or pad with 0."
                )
        batch["labels"] = np.full(shape, self.ignore_label, np.int64)
        batch["position_ids"] = np.empty(shape, np.int64)
        batch["segment_ids"] = np.zeros(shape, np.int64)
        batch["sample_index"] = np.full(shape, -1, np.int64)
        for number, row in enumerate(rows):
            start = 0
            for count, segment in enumerate(row, 1):
                span = number, slice(start, start + segment.length)
                for key, value in segment.values.items():
                    batch[key][span] = value
                batch["labels"][number, start] = self.ignore_label
                batch["position_ids"][span] = np.arange(segment.length)
                batch["segment_ids"][span] = count
                batch["sample_index"][span] = segment.index
                start += segment.length
            batch["position_ids"][number, start:] = np.arange(self.length - start)
        return batch
