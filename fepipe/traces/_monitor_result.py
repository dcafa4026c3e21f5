"""Look at chosen keys whenever a condition holds."""

import inspect
import textwrap
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import counted
from fepipe._core.files import PathLike, path_argument, replacing
from fepipe._core.keys import EVERY_KEY, Names, parse_keys, to_list
from fepipe._core.seeds import SampleRef
from fepipe._core.values import Facts, Keys, facts_of, leaves, map_leaves
from fepipe._estimator._data import Data
from fepipe._estimator._system import System
from fepipe._estimator._trace import Trace
from fepipe._instrument._tensors import places
from fepipe.backends._conversion import to_numpy
from fepipe.errors import ConfigError
from fepipe.ops.tensorop._inner_keys import SAMPLES, WEIGHT_GRADIENTS, WEIGHTS, is_inner, subject_and_kind
from fepipe.traces._inner_data import DataWithInnerKeys
from fepipe.traces._own_files import OwnFiles

_MOST_BYTES_KEPT = 2**20
_MOST_NUMBERS_SHOWN = 100
_MOST_SAMPLES_SHOWN = 16


@dataclass(frozen=True)
class Hit:
    """One batch for which the condition held.

    Attributes:
        step: the global training step, which is 0 before any.
        samples: the batch's samples, in its order.
        facts: each key's shape, dtype, range and counts of NaN and infinity.
        values: copies, as NumPy arrays, of the keys that take at most 1 MiB.
        path: the saved batch, if there is one.
        rows: where the condition gave a bool for each sample, the places in the batch of those that met it.
        matches: those samples.
    """

    step: int
    mode: str
    ds_id: str
    epoch: int
    batch_idx: int
    samples: list[SampleRef] = field(repr=False)
    facts: dict[str, Facts] = field(repr=False)
    values: Keys = field(repr=False, compare=False)
    path: Path | None = None
    rows: list[int] = field(default_factory=list, repr=False)
    matches: list[SampleRef] = field(default_factory=list, repr=False)


class MonitorResult(Trace):
    """Print chosen values in the middle of a run, after each batch for which a condition holds.

    A key with a colon names a value that no op writes. For a layer "fc1" and a loss "ce":

    | Key | Value |
    |---|---|
    | "fc1:output" | the layer's output, before any in-place layer writes to it |
    | "fc1:gradient" | the gradient of this batch's loss by that output, without float16's loss scale |
    | "fc1:weights" | a dict of the layer's weights, before this step's update |
    | "fc1:weight_gradients" | a dict of their gradients for this batch, before accumulation and clipping |
    | "ce:samples" | the loss that each sample would have as a batch of its own |

    - A layer goes by its dotted name, or by an ending that only one name has. With several models, the model's name
      comes first. A layer that is called several times in a step gives a list.
    - The values are tensors on the CPU, and half precision becomes float32. Training stays bit-identical, except under
      XLA and for a compiled torch model, which runs uncompiled in steps whose outputs or gradients are kept.
    - With several UpdateOps, a gradient is that of the loss which trains the layer's own model.
    - A layer that was not called has no output, and one with nothing trainable before it has no gradient.
      `"fc1:gradient" in data` tells.
    - A layer inside a branch or loop of a TensorFlow graph, such as an RNN's cell, needs `fit(eager=True)`.
    - For "ce:samples", a loss op of your own or a sum of losses runs again on each sample, with the state that it has
      after the step. A loss that is not a mean or sum over the samples, such as a contrastive one, raises an error. So
      does one that is computed inside the model.

    Args:
        inputs: the keys to print, or "*" for all. `when` can read these, and the Network's inputs and losses.
        when: `lambda data, system: ...`, such as `data["ce"] > 5`. It gives one bool, or one for each sample,
            as `data["ce:samples"] > 5` does. By default, every batch counts.
        max_hits: how many of the latest hits are kept.
        save_dir: write every key of each such batch into this folder, as a file for `numpy.load` with no pickles.
        debug: call `breakpoint()` at each hit, with `data`, `system` and `hit` in scope.

    Attributes:
        hits: a Hit for each of the latest such batches since `fit` began, oldest first.
        hit_count: how many there were in all.
    """

    def __init__(
        self,
        inputs: Names,
        when: Callable[[Data, System], object] | None = None,
        mode: Names = "train",
        ds_id: Names = None,
        *,
        max_hits: int = 100,
        save_dir: PathLike | None = None,
        debug: bool = False,
    ) -> None:
        is_one_or_set = isinstance(inputs, str | bytes | set | frozenset) or not isinstance(inputs, Iterable)
        self._shown = to_list(inputs) if is_one_or_set else list(cast(Iterable[str], inputs))
        self._inner = [key for key in self._shown if is_inner(key)]
        super().__init__([key for key in self._shown if not is_inner(key)], None, mode, ds_id)
        losses = [subject for subject, kind in map(subject_and_kind, self._inner) if kind == SAMPLES]
        self.inputs = list(dict.fromkeys([*self.inputs, *parse_keys(losses)]))
        if not self._shown:
            raise ConfigError("MonitorResult needs inputs: the keys to print, or '*' for all.")
        of_weights = (key for key in self._inner if subject_and_kind(key)[1] in (WEIGHTS, WEIGHT_GRADIENTS))
        self.needs_whole_models = next(map(repr, of_weights), False)
        self.when = None if when is None else _condition(when)
        self.may_stop_training = when is not None
        self.max_hits = checks.whole_number("max_hits", max_hits)
        self.save_dir = None if save_dir is None else path_argument("save_dir", save_dir)
        self.debug = checks.flag("debug", debug)
        self.hits: list[Hit] = []
        self.hit_count = 0
        self._files = OwnFiles()
        self._trusted_losses: set[int] = set()

    def inner_keys(self) -> list[str]:
        return self._inner

    def on_begin(self, data: Data) -> None:
        self._files.begin(self.system)
        if self.system.mode == "train":
            self.hits = []
            self.hit_count = 0

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        if not system.batch_size:
            return
        data = DataWithInnerKeys(data, system, self._inner, self._trusted_losses)
        if system.phase.batches_of_dataset == 1:  # What cannot be found is refused now, and not at a late first hit.
            for key in filter(data.__contains__, self._inner):
                data[key]
        holds, rows = self._answer(data)
        if not holds:
            return
        shown = dict.fromkeys([*data, *self._inner] if EVERY_KEY in self._shown else self._shown)
        absent = {key: data.why_absent(key) for key in self._inner if key not in data}
        values = {key: map_leaves(to_numpy, data[key]) for key in shown if key not in absent}
        samples = system.samples
        hit = Hit(
            system.progress.step,
            system.mode,
            system.ds_id,
            system.epoch_idx,
            system.batch_idx or 0,
            samples,
            {key: facts_of(value) for key, value in values.items()},
            {key: deepcopy(value) for key, value in values.items() if _bytes(value) <= _MOST_BYTES_KEPT},
            self._save(data),
            rows,
            [samples[row] for row in rows] if len(samples) == system.batch_size else [],
        )
        self.hit_count += 1
        self.hits.append(hit)
        del self.hits[: -self.max_hits]
        print("\n".join(_lines(hit, values, absent, system.batch_size)), flush=True)
        if self.debug:
            _pause(data, system, hit)

    def _answer(self, data: Data) -> tuple[bool, list[int]]:
        """Tell whether the condition holds, and for which rows."""
        if self.when is None:
            return True, []
        answer = to_numpy(self.when(data, self.system))
        size = self.system.batch_size
        if isinstance(answer, list | tuple) and len(answer) == size:
            flags = [to_numpy(each) for each in answer]
            answer = (
                np.array(flags) if all(np.shape(x) == () and np.asarray(x).dtype == bool for x in flags) else answer
            )
        if not isinstance(answer, np.ndarray):
            return bool(answer), []
        if answer.dtype == bool and answer.shape[:1] == (size,) and answer.size == size:
            return bool(answer.any()), np.flatnonzero(answer).tolist()
        if answer.size != 1:
            raise ConfigError(
                f"when must give one bool for the batch, or one for each of its {size} samples, but gave "
                f"{answer.dtype} of the shape {answer.shape}. Compare and reduce it, as in "
                "(fepipe.backends.to_number(data['y_pred']) > 9).any(axis=1)."
            )
        return bool(answer), []

    def _save(self, data: Data) -> Path | None:
        if self.save_dir is None:
            return None
        system = self.system
        name = f"{system.mode}-epoch{system.epoch_idx}-batch{system.batch_idx}-step{system.progress.step}"
        path = self.save_dir / f"{system.strategy.own_name(name)}.npz"
        # numpy.savez would take a key named "file" for its own argument.
        with self._files.writing(path), replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            for key in data:
                for place, array in _arrays(key, data[key]):
                    with archive.open(f"{place}.npy", "w", force_zip64=True) as file:
                        np.save(file, array, allow_pickle=False)
        return path


def _condition(when: Callable[[Data, System], object]) -> Callable[[Data, System], object]:
    try:
        inspect.signature(when).bind("data", "system")
    except (TypeError, ValueError):
        raise ConfigError(f"when must take two arguments, as lambda data, system: ... does, but is {when!r}.") from None
    return when


def _pause(data: Data, system: System, hit: Hit) -> None:
    breakpoint()  # Look at data, system and hit, and then enter c to go on.


def _bytes(value: object) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in leaves(value))


def _arrays(place: str, value: object) -> Iterator[tuple[str, np.ndarray]]:
    """Yield plain arrays. Ragged lists and dicts go under "key/0" or "key/name", and any other object as its repr."""
    value = to_numpy(value)
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    if isinstance(value, list | tuple) and not any(all(isinstance(v, kind) for v in value) for kind in (str, bytes)):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _arrays(f"{place}/{name}", item)
    else:
        array = np.asarray(value)
        yield place, np.asarray(repr(value)) if array.dtype.hasobject else array


def _parts(key: str, value: object) -> Iterator[tuple[str, object]]:
    """Take a layer's weights, outputs or calls apart."""
    yield from zip(places(value, key), leaves(value), strict=True) if is_inner(key) else [(key, value)]


def _lines(hit: Hit, values: Keys, absent: Mapping[str, str], size: int) -> Iterator[str]:
    dataset = f" of {hit.ds_id!r}" if hit.ds_id else ""
    yield f"MonitorResult at step {hit.step} ({hit.mode} batch {hit.batch_idx}{dataset}, epoch {hit.epoch})"
    by_sample = {}
    for key in values:
        for name, value in _parts(key, values[key]):
            facts = hit.facts[key] if name == key else facts_of(value)
            yield f"  {name}: {value if facts.shape == () else facts!s}"
            if not (isinstance(value, np.ndarray) and value.ndim):
                continue
            if len(value) == size and not (is_inner(key) and subject_and_kind(key)[1] in (WEIGHTS, WEIGHT_GRADIENTS)):
                by_sample[name] = value
            is_small = key in hit.values and (value.ndim <= 2 or value.size <= _MOST_NUMBERS_SHOWN)
            if is_small and not (hit.rows and name in by_sample):
                text = np.array2string(value, max_line_width=116, precision=4, threshold=_MOST_NUMBERS_SHOWN)
                yield textwrap.indent(text, "    ")
    yield from (f"  {key}: none, since {reason}" for key, reason in absent.items())
    if hit.rows:
        yield from _lines_of_matches(hit, by_sample, size)
    elif hit.samples:
        more = len(hit.samples) - _MOST_SAMPLES_SHOWN
        indices = ", ".join(str(sample.index) for sample in hit.samples[:_MOST_SAMPLES_SHOWN])
        yield f"  dataset indices: {indices}" + (f" and {more} more" if more > 0 else "")
    if hit.path is not None:
        yield f"  saved to {hit.path}"


def _lines_of_matches(hit: Hit, by_sample: Mapping[str, np.ndarray], size: int) -> Iterator[str]:
    yield f"  the condition holds for {len(hit.rows)} of {counted(size, 'sample')}"
    for number, row in enumerate(hit.rows[:_MOST_SAMPLES_SHOWN]):
        yield f"  row {row}" + (f": {hit.matches[number]}" if hit.matches else "")
        for name, value in by_sample.items():
            own = np.asarray(value[row])
            is_short = own.ndim <= 1 and own.size <= _MOST_SAMPLES_SHOWN
            yield f"    {name}: {np.array2string(own, 400, 4) if is_short else facts_of(own)}"
    if len(hit.rows) > _MOST_SAMPLES_SHOWN:
        yield f"  and {len(hit.rows) - _MOST_SAMPLES_SHOWN} more"
