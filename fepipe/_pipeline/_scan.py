"""Go through all the data once, and report what is wrong with it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fepipe._core.blame import counted
from fepipe._core.seeds import SampleRef
from fepipe._core.table import format_table
from fepipe._core.values import Keys
from fepipe._pipeline._failures import Failure, failure_of, listing
from fepipe._pipeline._iterator import BatchIterator
from fepipe._pipeline._passes import SamplePass, SourcePass
from fepipe._pipeline._sources import FILE, POSITION
from fepipe._pipeline._visits import UNBOUNDED
from fepipe.ops.numpyop._collate import MISSING, as_array

Form = tuple[tuple[int, ...] | None, str]
Label = float | str
_MOST_CLASSES = 1000
_LONGEST_LABEL = 150
_MOST_EXAMPLES = 5


@dataclass
class KeyScan:
    """What one key holds over a dataset, after the ops.

    Attributes:
        forms: how many samples have each (shape, dtype).
        examples: the first few samples of each form.
        non_finite: the samples that hold a NaN or an infinity.
        classes: how many samples have each label; empty unless the key looks like a label.
        low: the least finite value, and `high` the greatest.
    """

    forms: Counter[Form] = field(default_factory=Counter)
    examples: dict[Form, list[SampleRef]] = field(default_factory=lambda: defaultdict(list))
    non_finite: list[SampleRef] = field(default_factory=list)
    classes: Counter[Label] = field(default_factory=Counter)
    low: float = np.inf
    high: float = -np.inf


def _tally(found: KeyScan, values: np.ndarray | Sequence[object], refs: Sequence[SampleRef]) -> None:
    if not isinstance(values, np.ndarray):
        for value, ref in zip(values, refs, strict=True):
            if (array := as_array(value)) is not None:
                _tally(found, array[None], [ref])
            else:
                labels = [value] if isinstance(value, str) and len(value) <= _LONGEST_LABEL else None
                _tally_form(found, (None, type(value).__name__), [ref], labels)
        return
    flat = values.reshape(len(values), -1)
    finite = np.isfinite(flat)
    found.non_finite += [refs[row] for row in np.flatnonzero(~finite.all(1)).tolist()]
    if finite.any() and flat.dtype.kind != "c":
        usable = flat if finite.all() else flat[finite]
        found.low, found.high = min(found.low, float(usable.min())), max(found.high, float(usable.max()))
    _tally_form(found, (values.shape[1:], values.dtype.name), refs, _labels(values))


def _tally_form(found: KeyScan, form: Form, refs: Sequence[SampleRef], labels: Sequence[Label] | None) -> None:
    were_all_labels = bool(found.classes) or not found.forms
    if were_all_labels and labels is not None and len(found.classes) <= _MOST_CLASSES:
        found.classes.update(labels)
    else:
        found.classes.clear()
    found.forms[form] += len(refs)
    found.examples[form] += refs[: _MOST_EXAMPLES - len(found.examples[form])]


def _usual_and_odd_forms(found: KeyScan, padded: bool) -> tuple[Form, list[Form]]:
    """Return the commonest form, and those that could not share a batch with it."""
    forms = [form for form, _ in found.forms.most_common()]
    # An empty list has no dtype or rank of its own, and pads to any.
    usual, *others = [form for form in forms if not (padded and form == ((0,), "float64"))] or forms
    if padded:
        return usual, [form for form in others if form[1] != usual[1] or len(form[0] or ()) != len(usual[0] or ())]
    return usual, others


def _labels(values: np.ndarray) -> list[Label] | None:
    """Read whole numbers, and one-hot rows with or without smoothing, as labels."""
    if values.size == len(values):
        whole = values.dtype.kind in "biu" or bool((values == np.floor(values.real)).all())
        return values.reshape(-1).tolist() if whole else None
    if values.ndim == 2 and values.size and values.dtype.kind != "c" and np.allclose(values.sum(1), 1):
        one_peak = (values == values.min(1, keepdims=True)).sum(1) == values.shape[1] - 1
        return values.argmax(1).tolist() if one_peak.all() else None
    return None


@dataclass
class DatasetScan:
    """One dataset's findings.

    Attributes:
        samples: how many were read, of which the ops `filtered` some out.
        failures: those that could not be read or made.
        keys: what each key holds. One inside a dict goes by "key.name".
    """

    mode: str
    ds_id: str
    _uneven_keys: set[str]
    samples: int = 0
    filtered: int = 0
    failures: list[Failure] = field(default_factory=list)
    keys: dict[str, KeyScan] = field(default_factory=lambda: defaultdict(KeyScan))

    def problems(self) -> Iterator[str]:
        """Describe each problem: samples that fail, values that are not finite, and shapes or dtypes that differ."""
        if self.failures:
            yield f"{_count(len(self.failures))} cannot be read:{listing(self.failures)}"
        for key, found in self.keys.items():
            if found.non_finite:
                yield f"{key!r} is not finite in {_count(len(found.non_finite))}:{listing(found.non_finite)}"
            usual, odd = _usual_and_odd_forms(found, key in self._uneven_keys)
            if odd:
                lines = [f"{_form(form)}: {ref}" for form in odd for ref in found.examples[form]]
                count = _count(sum(found.forms[form] for form in odd))
                yield f"{key!r} is mostly {_form(usual)}, but not in {count}:{listing(lines)}"

    def __str__(self) -> str:
        rows = []
        for key, found in self.keys.items():
            others = f" and {len(found.forms) - 1} more" if len(found.forms) > 1 else ""
            span = f"{found.low:.4g} .. {found.high:.4g}" if found.low <= found.high else ""
            rows.append([key, _form(found.forms.most_common(1)[0][0]) + others, span])
        lines = [f"{self.mode} data{f' {self.ds_id!r}' if self.ds_id else ''}: {_count(self.samples)}"]
        if self.filtered:
            lines[0] += f", {self.filtered} filtered out"
        lines.append(format_table(["key", "shape and dtype", "range"], rows))
        for key, found in self.keys.items():
            if 0 < len(found.classes) < found.classes.total():
                counts = [f"{label!r}: {count}" for label, count in sorted(found.classes.items(), key=_by_label)]
                shown = counts if len(counts) <= 30 else [*counts[:25], "...", *counts[-5:]]
                lines.append(f"{counted(len(counts), 'class')} in {key!r}: {', '.join(shown)}")
        return "\n".join([*lines, *self.problems()])


def _by_label(entry: tuple[Label, int]) -> tuple[bool, Label]:
    return isinstance(entry[0], str), entry[0]


def _count(samples: int) -> str:
    return counted(samples, "sample")


def _form(form: Form) -> str:
    return form[1] if form[0] is None else f"{form[0]} {form[1]}"


@dataclass
class ScanReport:
    """What `Pipeline.scan` found, one entry of `datasets` for each mode and dataset. Print it for the text."""

    datasets: list[DatasetScan]

    @property
    def failures(self) -> list[Failure]:
        """The samples of all datasets that could not be read or made."""
        return [failure for dataset in self.datasets for failure in dataset.failures]

    @property
    def ok(self) -> bool:
        """Whether no dataset has a problem."""
        return not any(True for dataset in self.datasets for _ in dataset.problems())

    def __str__(self) -> str:
        count = sum(1 for dataset in self.datasets for _ in dataset.problems())
        verdict = f"Found {counted(count, 'problem')}." if count else "No problem was found."
        return "\n\n".join([*map(str, self.datasets), verdict])

    def __repr__(self) -> str:
        return f"<ScanReport: {'no problems' if self.ok else 'problems found'}>"


def scan(source: SourcePass, verbose: bool) -> DatasetScan:
    """Scan one pass: samples as they reach `Batch`, or a ready loader's batches."""
    from rich.console import Console
    from rich.progress import Progress

    order: Any = source.order
    uneven_keys: set[str] = set()
    found = DatasetScan(order.mode, order.ds_id, uneven_keys)
    if isinstance(source, SamplePass):
        total, groups = None if order.length == UNBOUNDED else order.length, _samples(source, found)
    else:
        total, groups = None, ((batch.data, batch.refs()) for batch in BatchIterator(source))
    console = Console(stderr=True)
    is_shown = verbose and (console.is_terminal or console.is_jupyter)
    with Progress(console=console, transient=True, disable=not is_shown) as progress:
        bar = progress.add_task(f"Scanning {order.mode} {order.ds_id}", total=total)
        for columns, refs in groups:
            for key, values in _flattened(columns):
                if isinstance(values, list | np.ndarray) and np.iterable(values) and len(values) == len(refs):
                    _tally(found.keys[key], values, refs)
            found.samples += len(refs)
            progress.update(bar, completed=found.samples)
    uneven_keys.update(key for key in found.keys if _may_be_uneven(source, key))
    return found


def _may_be_uneven(source: SourcePass, key: str) -> bool:
    if not isinstance(source, SamplePass) or source.plan.batch_size in (None, 1) or source.plan.pack:
        return True
    return source.plan.batch.allows_uneven(key)


def _flattened(columns: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Go inside dicts as batching does, naming their entries "key.name"."""
    for key, values in columns.items():
        if isinstance(values, list) and values and all(isinstance(value, Mapping) for value in values):
            names = dict.fromkeys(name for value in values for name in value)
            values = {name: [value.get(name, MISSING) for value in values] for name in names}
        if isinstance(values, Mapping):
            yield from _flattened(values, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", values


def _samples(source: SamplePass, found: DatasetScan) -> Iterator[tuple[Keys, list[SampleRef]]]:
    for chunk in source.chunks():
        for drop in chunk.drops:
            found.samples += 1
            found.filtered += drop.error is None
            if drop.error is not None:
                found.failures.append(failure_of(source.sample_of(drop), drop.error))
        if chunk.columns:
            yield chunk.columns, source.order.refs(chunk.columns.pop(POSITION), chunk.columns.pop(FILE, None))
