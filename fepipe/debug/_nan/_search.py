"""Search a failed step for the origin of its non-finite value."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fepipe._core.values import Keys, facts_of
from fepipe.backends._protocol import Layer, Model, Tensor
from fepipe.debug._nan._causes import diagnose
from fepipe.debug._nan._origins import Origin, OriginTracker
from fepipe.debug._nan._report import NaNReport
from fepipe.debug._nan._rerun import Outcome, Rerun
from fepipe.debug._nan._upstream import find_upstream, numbering
from fepipe.ops._runner import Node, walk
from fepipe.ops.tensorop import UpdateOp

_FILLERS_TRIED = 4
_SECONDS = 30.0


def without_rows(value: Any, size: int, rows: Collection[int], filler: int) -> Any:
    """Put a harmless sample in these rows of a batch, so that the others keep their places and dropout masks."""
    if isinstance(value, Mapping):
        return {key: without_rows(item, size, rows, filler) for key, item in value.items()}
    picks = [filler if row in rows else row for row in range(size)]
    if isinstance(value, list) and len(value) == size:
        return [value[row] for row in picks]
    return value[picks] if isinstance(value, np.ndarray) and value.shape[:1] == (size,) else value


def _guilty_rows(rerun: Rerun, suspects: Sequence[int]) -> list[int]:
    """Halve the batch until single samples are left. `suspects` is the answer where experiments cannot tell."""
    size = rerun.incident.size
    everyone = list(range(size))
    deadline = time.monotonic() + _SECONDS

    def fails_with(rows: Sequence[int], filler: int) -> bool:
        try:
            return rerun.fails_on(without_rows(rerun.incident.batch, size, set(everyone) - set(rows), filler))
        except Exception:  # The ops may not accept a batch of copies.
            return True

    def among(rows: list[int], filler: int) -> list[int]:
        if not rows or not fails_with(rows, filler):
            return []
        if len(rows) == 1 or rerun.agreed(time.monotonic() > deadline):
            return [row for row in rows if row in suspects] or rows
        half = len(rows) // 2
        return among(rows[:half], filler) + among(rows[half:], filler)

    candidates = [row for row in everyone if row not in suspects] or everyone
    filler = next((row for row in candidates[:_FILLERS_TRIED] if not fails_with([], row)), None)
    found = [] if filler is None else among([row for row in everyone if row != filler], filler)
    return found or list(suspects) or everyone


def _blank_report(rerun: Rerun, stage: str, reached: str) -> NaNReport:
    incident = rerun.incident
    when = incident.request.mode, incident.request.epoch, incident.step
    numbered_by = numbering(rerun.pipeline, incident)
    return NaNReport(stage, *when, incident.size, incident.samples, reached, _numbering=numbered_by)


def _first_failure(outcome: Outcome, tracker: OriginTracker) -> tuple[str, Origin | None]:
    for key, loss in outcome.losses.items():
        return f"the loss {key!r}", tracker.origin_of(loss)
    if outcome.buffers:
        return f"the buffer {outcome.buffers[0]}", tracker.buffer
    for update, _ in outcome.gradients:
        origins = (tracker.origin_of(gradient) for _, gradient in reversed(outcome.gradients))
        return f"the gradient of {update.op.loss_name!r}", next(filter(None, origins), tracker.latest)
    return f"the gradient norm of {outcome.overflowing[0].op.loss_name!r}", None


def _follow(rerun: Rerun, batch: Keys, masks: Collection[str]) -> tuple[Outcome, str, Origin | None]:
    with rerun.before_the_step() as step:
        tracker = OriginTracker(rerun.backend, rerun.plan.models, masks)
        outcome = rerun.outcome(tracker.run(lambda: rerun.attempt(step, batch, tracker)))
    rerun.unreplayable |= tracker.unreplayable
    return outcome, *(_first_failure(outcome, tracker) if outcome else ("", None))


def _rows_of(origin: Origin | None, size: int) -> list[int]:
    if origin is None:
        return []
    has_row_a_sample = origin.entries == size or (origin.entries is None and (origin.output.shape or ())[:1] == (size,))
    return origin.rows if has_row_a_sample else []


def _split(rerun: Rerun, first: Origin | None, rows: list[int], masks: Collection[str]) -> tuple[list[int], list[int]]:
    """Return the failing rows that the first origin explains, and those that fail for another reason."""
    incident = rerun.incident
    explained = [row for row in rows if row in _rows_of(first, incident.size)]
    rest = [row for row in rows if row not in explained]
    if first is None or not explained or not rest or len(rows) == incident.size:
        return rows, []
    second = _follow(rerun, without_rows(incident.batch, incident.size, explained, rest[0]), masks)[2]
    same = second is None or (second.site, second.primitive, second.key) == (first.site, first.primitive, first.key)
    return (rows, []) if same else (explained, rest)


def search(rerun: Rerun) -> tuple[NaNReport, Node | None] | None:
    """Return the report and the op at fault, or None if the step is finite this time. No state changes."""
    incident = rerun.incident
    masks: list[str] = []
    outcome, reached, origin = _follow(rerun, incident.batch, masks)
    if not outcome:
        return None
    rows = _rows_of(origin, incident.size)
    if origin is None or origin.key is None or len(rows) > 1:
        rows = _guilty_rows(rerun, rows)
    # Infinities that other samples carry without harm are a mask, and the fault lies in what becomes of them.
    while origin and origin.key and origin.key not in masks:
        if origin.output.nan or not rows or set(origin.rows) <= set(rows):
            break
        masks.append(origin.key)
        origin = _follow(rerun, incident.batch, masks)[2]
    rows, others = _split(rerun, origin, rows, masks)
    in_backward = origin.backward if origin else outcome.gradients
    report = _blank_report(rerun, "backward" if in_backward else "forward", reached)
    if origin is not None and origin.key is not None:
        report.stage, origin, rows, more, report.repeated = find_upstream(rerun.pipeline, incident, origin, rows)
        others += more
    node = origin.site.node if origin else None
    if origin is None and not (outcome.losses or outcome.buffers):
        update = outcome.gradients[0][0] if outcome.gradients else outcome.overflowing[0]
        node = next(node for node in walk(rerun.plan.nodes) if node.op is update.op)
        report.stage = "backward" if outcome.gradients else "update"
        report.key = update.op.loss_name
    _fill(report, origin, node)
    report.rows = rows = [row for row in rows if row < incident.size]
    if len(incident.samples) == incident.size:
        report.samples = [incident.samples[row] for row in rows]
        report.others = [incident.samples[row] for row in sorted(others)]
    is_meant = origin is not None and origin.meant and origin.key is None
    report.cause, report.remedy = diagnose(report, rerun, rows, meant=is_meant)
    return report, node


def _fill(report: NaNReport, origin: Origin | None, node: Node | None) -> None:
    if node is not None:
        report.op = type(node.op).__name__
        report.source = node.op.declared_at
        report.key = report.key or next(iter(node.op.outputs or node.op.inputs), None)
    if origin is not None:
        report.layer = origin.site.layer
        report.primitive = origin.primitive
        report.key = origin.key or origin.output_key or report.key
        report.source = origin.site.source or report.source
        report.inputs, report.output = origin.inputs, origin.output
        report.weight = origin.stored


def unrepeated(rerun: Rerun, reached: str) -> NaNReport:
    report = _blank_report(rerun, "backward" if reached.startswith("a gradient") else "forward", reached)
    report.repeated = False
    if rerun.unreplayable:
        report.cause = "The step uses tf.random, whose numbers cannot be replayed."
        report.remedy = "Use keras.random instead, and the search will find the fault."
    else:
        report.cause = (
            "The same samples and seed gave finite values the second time. An op or layer may keep state or use a "
            "generator of its own; a compiled or GPU kernel may round otherwise; or the hardware may be at fault."
        )
        report.remedy = "Give stateful ops a state_dict, try fit(eager=True), or continue with NaNTrace(action='skip')."
    return report


def ruined_weight(rerun: Rerun, model: Model, weight: Tensor, from_the_start: bool) -> NaNReport:
    """Report on a step whose losses and gradients were finite, and after which this weight is not."""
    backend = rerun.backend

    def name_in(owner: Layer) -> str | None:
        return next((name for name, own in backend.models.weights(owner).items() if own is weight), None)

    path, layer = [entry for entry in backend.models.layers(model).items() if name_in(entry[1])][-1]
    report = _blank_report(rerun, "update", f"the weight {name_in(model)} of {model.model_name!r}")
    report.layer = path or model.model_name
    report.output = facts_of(backend.tensors.to_numpy(weight))
    report.weights_clean = False
    if from_the_start:
        report = replace(report, stage="forward", samples=[], weight=name_in(layer), reached="no loss or gradient yet")
    else:
        nodes = (node for node in walk(rerun.plan.nodes) if isinstance(node.op, UpdateOp) and node.op.model is model)
        _fill(report, None, next(nodes, None))
        report.primitive = type(model.current_optimizer).__name__
    report.cause, report.remedy = diagnose(report, rerun, list(range(rerun.incident.size)), model)
    return report
