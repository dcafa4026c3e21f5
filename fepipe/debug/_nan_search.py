"""Search a failed step for the birth of its non-finite value."""

from typing import Any

import numpy as np

from fepipe._core.values import facts_of
from fepipe.backends import get_lr
from fepipe.backends._protocol import Model
from fepipe.debug._births import Birth, BirthRegister
from fepipe.debug._causes import diagnose
from fepipe.debug._guilty import guilty_rows
from fepipe.debug._nan_report import NaNReport
from fepipe.debug._rerun import Incident, Outcome, Rerun
from fepipe.debug._upstream import find_upstream
from fepipe.ops._runner import Node, walk
from fepipe.ops.tensorop import UpdateOp


def _blank_report(incident: Incident, stage: str, reached: str) -> NaNReport:
    request = incident.request
    return NaNReport(stage, request.mode, request.epoch, incident.step, incident.size, incident.samples, reached)


def _first_failure(outcome: Outcome, register: BirthRegister) -> tuple[str, Birth | None]:
    for key, loss in outcome.losses.items():
        return f"the loss {key!r}", register.birth_of(loss)
    if outcome.buffers:
        return f"the buffer {outcome.buffers[0]}", register.buffer
    for update, _ in outcome.gradients:
        births = (register.birth_of(gradient) for _, gradient in reversed(outcome.gradients))
        return f"the gradient of {update.op.loss_name!r}", next(filter(None, births), None)
    return f"the gradient norm of {outcome.overflowing[0].op.loss_name!r}", None


def search(rerun: Rerun) -> tuple[NaNReport, Node | None] | None:
    """Return the report and the guilty op, or None if the step is finite this time. No state changes."""
    incident = rerun.incident
    with rerun.as_before() as undo:
        register = BirthRegister(rerun.backend, rerun.step.models)
        outcome = register.run(lambda: rerun.attempt(incident.batch, undo, register))()
    rerun.unreplayable = register.unreplayable
    if not outcome:
        return None
    reached, birth = _first_failure(outcome, register)
    report = _blank_report(incident, "forward", reached)
    if birth is not None and birth.key is not None:
        report.stage, birth, rows, report.repeated = find_upstream(rerun.pipeline, incident, birth)
    else:
        by_sample = birth is not None and (birth.output.shape or ())[:1] == (incident.size,)
        rows = guilty_rows(incident.batch, incident.size, rerun.fails_on, birth.rows if birth and by_sample else [])
        report.stage = "backward" if (birth.backward if birth else outcome.gradients) else "forward"
    node = birth.site.node if birth else None
    if birth is None and not (outcome.losses or outcome.buffers):
        update = outcome.gradients[0][0] if outcome.gradients else outcome.overflowing[0]
        node = next(node for node in walk(rerun.step.nodes) if node.op is update.op)
        report.stage, report.key = "backward" if outcome.gradients else "update", update.op.loss_name
    _fill(report, birth, node)
    rows = [row for row in rows if row < incident.size]
    if len(incident.samples) == incident.size:
        report.samples = [incident.samples[row] for row in rows]
    _explain(report, rerun, rows)
    return report, node


def _fill(report: NaNReport, birth: Birth | None, node: Node | None) -> None:
    if node is not None:
        report.op, report.source = type(node.op).__name__, node.op._origin
        report.key = report.key or next(iter(node.op.outputs or node.op.inputs), None)
    if birth is not None:
        report.layer, report.primitive = birth.site.layer, birth.primitive
        report.key, report.source = birth.key or report.key, birth.site.source or report.source
        report.inputs, report.output = birth.inputs, birth.output


def _weights(rerun: Rerun) -> list[tuple[Model, str, np.ndarray]]:
    backend = rerun.backend
    return [
        (model, name, backend.tensors.to_numpy(weight))
        for model in rerun.step.models
        for name, weight in backend.weights(model).items()
    ]


def _explain(report: NaNReport, rerun: Rerun, rows: list[int], model: Any = None) -> None:
    incident = rerun.incident
    if not report.repeated:
        report.cause = (
            f"{report.key!r} was not finite in the batch, but making the samples again does not show why. An op or "
            "the dataset keeps state, is a generator, or draws in a way that cannot be replayed."
        )
        report.remedy = "Draw from np.random or random, and keep no state from one sample to the next."
        return
    largest = max((float(np.abs(w[np.isfinite(w)]).max(initial=0)) for _, _, w in _weights(rerun)), default=0)
    trained = [model] if model else [op.model for op in rerun.step.every_op if isinstance(op, UpdateOp)]
    rate = max((get_lr(each) for each in trained if each.current_optimizer is not None), default=None)
    batch = {key: incident.batch[key] for key in rerun.step.inputs}
    report.cause, report.remedy = diagnose(report, batch, rows, incident.losses, incident.norms, largest, rate)


def unrepeated(rerun: Rerun, reached: str) -> NaNReport:
    report = _blank_report(rerun.incident, "backward" if reached.startswith("a gradient") else "forward", reached)
    report.repeated = False
    if rerun.unreplayable:
        report.cause = "The step draws from tf.random, whose numbers cannot be replayed."
        report.remedy = "Draw from keras.random instead, and the search will find the fault."
    else:
        report.cause = (
            "The same samples and draws gave finite values the second time. An op or layer may keep state or use a "
            "generator of its own; a compiled or GPU kernel may round otherwise; or the hardware may be at fault."
        )
        report.remedy = "Give stateful ops a state_dict, try fit(eager=True), or go on with NaNTrace(action='skip')."
    return report


def ruined_update(rerun: Rerun) -> NaNReport:
    """Report on a step whose losses and gradients were finite, and whose new weights are not."""
    model, name, weight = next(entry for entry in _weights(rerun) if not np.isfinite(entry[2]).all())
    report = _blank_report(rerun.incident, "update", f"the weight {name} of {model.model_name!r}")
    nodes = (node for node in walk(rerun.step.nodes) if isinstance(node.op, UpdateOp) and node.op.model is model)
    _fill(report, None, next(nodes, None))
    layers = rerun.backend.layers(model).items()
    live = rerun.backend.weights(model)[name]
    owners = [path for path, layer in layers if any(own is live for own in rerun.backend.weights(layer).values())]
    report.layer, report.output, report.weights_clean = owners[-1] or model.model_name, facts_of(weight), False
    report.primitive = type(model.current_optimizer).__name__
    _explain(report, rerun, list(range(rerun.incident.size)), model)
    return report
