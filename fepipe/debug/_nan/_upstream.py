"""Lead a non-finite value in a batch back to the NumpyOp or dataset that made it."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import numpy as np

from fepipe._core.users_code import users_line
from fepipe._core.values import Facts, facts_of, leaves
from fepipe._instrument._events import OpEvent
from fepipe._instrument._stopwatch import Stopwatch
from fepipe._pipeline._pipeline import Pipeline
from fepipe._pipeline._plan import Plan
from fepipe._pipeline._request import Request
from fepipe._pipeline._sources import is_loader, is_sequential
from fepipe._pipeline._visits import LoadedBatch
from fepipe._pipeline._work import Work, merged
from fepipe.datasets import StreamDataset
from fepipe.debug._nan._origins import Origin, non_finite_rows
from fepipe.debug._nan._rerun import Incident
from fepipe.debug._sites import Site
from fepipe.ops._runner import Node, lone_node
from fepipe.ops.numpyop._base import run_alone
from fepipe.ops.numpyop._rows import Rows
from fepipe.schedule import _items_ever

_NAMES = {"divide": "div", "reciprocal": "div", "multiply": "mul", "subtract": "sub", "power": "pow"}


def _worst(value: object) -> Facts:
    """Describe a value, or in a dict or list of arrays the one that is least finite."""
    is_list = isinstance(value, list) and any(isinstance(entry, dict | np.ndarray) for entry in value)
    parts = [facts_of(part) for part in leaves(value)] if is_list or isinstance(value, dict) else [facts_of(value)]
    return max(parts, key=lambda facts: (facts.nan, facts.inf), default=facts_of(None))


def _is_bad(facts: Facts) -> bool:
    return bool(facts.nan or facts.inf)


def _bad_rows(value: np.ndarray | list[object]) -> list[int]:
    if isinstance(value, list):
        return [row for row, entry in enumerate(value) if _is_bad(_worst(entry))]
    return non_finite_rows(value)


@dataclass
class _LoggedOp:
    node: Node
    inputs: dict[str, Facts]
    outputs: dict[str, Facts]
    alarms: list[tuple[str, str | None]]
    rows: dict[str, list[int]]


class _OpLog(Stopwatch):
    """Notes what each op read and wrote, and what NumPy complained of meanwhile."""

    def __init__(self, caller: FrameType | None) -> None:
        super().__init__()
        self._calls: list[_LoggedOp] = []
        self.alarms: list[tuple[str, str | None]] = []
        self._frame = caller

    def write(self, message: str) -> None:
        name = re.sub(r".* in (scalar )?", "", message.strip())
        self.alarms.append((_NAMES.get(name, name), users_line(self._frame)))

    def listening(self) -> np.errstate:
        return np.errstate(divide="log", invalid="log", over="log", call=self)

    @contextmanager
    def around_op(self, event: OpEvent) -> Iterator[None]:
        node, store = event.node, event.store
        if node is None or node.children:
            yield
            return
        before = {key: store.columns[key][0] for key in node.op.inputs}
        inputs = {key: _worst(value) for key, value in before.items()}
        start = len(self.alarms)
        yield
        outputs = {key: _worst(store.columns[key][0]) for key in node.op.outputs if key in store.columns}
        bad = {key: value for key, value in before.items() if _is_bad(inputs[key])}
        rows = {key: _bad_rows(value) for key, value in bad.items() if isinstance(value, np.ndarray | list)}
        self._calls.append(_LoggedOp(node, inputs, outputs, self.alarms[start:], rows))

    def trace(self, key: str) -> tuple[Origin | None, str, list[int] | None]:
        """Return the value's origin, or else the key and rows under which it was there from the start."""
        rows = None
        for call in reversed(self._calls):
            if key not in call.outputs:
                continue
            output = call.outputs[key]
            bad = [name for name, facts in call.inputs.items() if _is_bad(facts)]
            # NumPy hands a NaN on in silence, so an op that it complains of has made one of its own.
            made_its_own = call.alarms and key not in bad and not any(call.inputs[name].inf for name in bad)
            if bad and not made_its_own:
                key = key if key in bad else max(bad, key=lambda name: call.inputs[name].nan)
                rows = call.rows.get(key)
            elif _is_bad(output):
                primitive, source = call.alarms[0] if call.alarms else (None, None)
                site = Site(call.node, None, source)
                return Origin(site, output, primitive, inputs=list(call.inputs.values()), key=key), key, rows
        return None, key, rows


def _can_replay(pipeline: Pipeline, request: Request) -> bool:
    source = pipeline.opener.source(request)
    return not is_loader(source) and not is_sequential(source)


def remake_batch(pipeline: Pipeline, incident: Incident, subscriber: Stopwatch | None = None) -> LoadedBatch | None:
    """Make the incident's batch again from the dataset, or return None if its source cannot be replayed."""
    request = replace(incident.request, plain=True, uncached=True, quiet=True, keep=None)
    if not _can_replay(pipeline, request):
        return None
    with pipeline.opener.batches(request) as batches:
        batches.source.stopwatch = subscriber
        if incident.data_state is not None:
            batches.load_state_dict(incident.data_state)
        return next(batches, None)


def numbering(pipeline: Pipeline, incident: Incident) -> str:
    """Say what tells the samples of a batch apart: "index", "position", or "row" where an item is a whole batch."""
    if not _can_replay(pipeline, incident.request):
        return "index" if isinstance(pipeline.opener.source(incident.request), StreamDataset) else "position"
    return "row" if len(incident.samples) > 1 == len(set(incident.samples)) else "index"


def find_upstream(
    pipeline: Pipeline, incident: Incident, found: Origin, rows: list[int]
) -> tuple[str, Origin, list[int], list[int], bool]:
    """Return the stage, the origin, its rows, the rows that began elsewhere, and whether the fault came again."""
    key = found.key or ""
    if not _can_replay(pipeline, incident.request):
        bypassed = is_loader(pipeline.opener.source(incident.request))
        touched = not bypassed and any(key in op.outputs for op in _items_ever(pipeline.ops))
        return "pipeline" if touched else "dataset", found, rows, [], not touched
    log = _OpLog(inspect.currentframe())
    plan, _ = pipeline.opener.revisit(incident.samples[0])
    again = None
    if plan.on_batches or plan.batch.collate_fn is not None or plan.batch.pad_value is not None:
        with log.listening():
            again = remake_batch(pipeline, incident, log)
        origin, key, earlier_rows = log.trace(key)
        if origin is not None:
            return "pipeline", origin, rows, [], True
        rows = [row for row in earlier_rows or () if row in rows] or earlier_rows or rows
    suspects = [row for row in rows if row < len(incident.samples)] or range(len(incident.samples))
    search = _in_packed_row if plan.pack else _in_sample
    results = {row: result for row in suspects if (result := search(pipeline, incident, row, key))}
    if results:
        stage, origin = next(iter(results.values()))
        places = {row: (each.site.node and each.site.node.op, each.key) for row, (_, each) in results.items()}
        own = [row for row, place in places.items() if place == next(iter(places.values()))]
        return stage, origin, own, [row for row in results if row not in own], True
    if again is not None and _is_bad(_worst(again.data.get(found.key or ""))):
        primitive, source = log.alarms[-1] if log.alarms and plan.batch.collate_fn else (None, None)
        site = Site(lone_node(plan.batch), None, source)
        return "pipeline", replace(found, site=site, primitive=primitive, key=key), rows, [], True
    return "pipeline", found, rows, [], False


def _load_row(pipeline: Pipeline, incident: Incident, row: int) -> tuple[Plan, Rows]:
    sample = incident.samples[row]
    within_item = incident.samples[:row].count(sample)
    if not within_item:
        return pipeline.opener.revisit(sample)
    opened = pipeline.opener.open(replace(incident.request, plain=True, uncached=True, keep=None))
    source: Any = next(each for each in opened.source_passes() if each.order.ds_id == sample.ds_id)
    item, _ = Work(source.reader.job, source.reader.task(np.array([sample.position])).task).load_only()
    return source.plan, merged(item).take(np.array([within_item]))


def _in_packed_row(pipeline: Pipeline, incident: Incident, row: int, key: str) -> tuple[str, Origin] | None:
    """The guilty sample then stands for its row."""
    first = incident.samples[row]
    for sample in (replace(first, packed_with=()), *first.packed_with):
        if result := _in_sample(pipeline, replace(incident, samples=[sample]), 0, key):
            incident.samples[row] = sample
            return result
    return None


def _in_sample(pipeline: Pipeline, incident: Incident, row: int, key: str) -> tuple[str, Origin] | None:
    log = _OpLog(inspect.currentframe())
    with log.listening():
        plan, rows = _load_row(pipeline, incident, row)
        loaded = {name: _worst(value) for name, value in rows.row().items()}
        alarms = list(log.alarms)
        run_alone(plan.on_samples, rows, plan.mode, log)
    if key not in rows.columns or not _is_bad(_worst(rows.columns[key][0])):
        return None
    origin, key, _ = log.trace(key)
    if origin is not None:
        return "pipeline", origin
    primitive, source = alarms[0] if alarms else (None, None)
    return "dataset", Origin(Site(source=source), loaded[key], primitive, key=key)
