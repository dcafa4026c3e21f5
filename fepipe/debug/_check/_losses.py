"""Checks of the losses and metrics themselves."""

import copy
from typing import Any

import numpy as np

from fepipe._core.users_code import users_classes
from fepipe._core.values import batch_length, is_floats, leaves, take_rows
from fepipe._estimator._wiring import active_traces
from fepipe.backends._shared import map_within
from fepipe.debug._check._findings import Findings, found
from fepipe.debug._check._fitting import diverges
from fepipe.debug._check._heads import Head, every_head, heads_of, require_known_kinds
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._recording import OpCall, is_numbers, same, shifted
from fepipe.debug._check._registry import NotRunError, register_check
from fepipe.errors import DataError


def _scored_heads(probe: FullProbe) -> list[Head]:
    """The heads of losses, and of values that are only logged."""
    logged = [head for head in every_head(probe) if probe.monitored & head.call.outputs.keys()]
    return list(dict.fromkeys([*heads_of(probe), *logged]))


@register_check
def broadcasting(probe: FullProbe) -> Findings:
    for head in _scored_heads(probe):
        prediction, truth = head.prediction, head.truth
        if prediction.size != truth.size or prediction.ndim == truth.ndim or len(truth) < 2:
            continue
        trial = truth.reshape(prediction.shape).astype(prediction.dtype) * 0.5 + 0.25
        try:
            grown = np.broadcast_shapes(prediction.shape, truth.shape)
            given, aligned = head.loss(trial), head.loss(trial, truth.reshape(prediction.shape))
        except Exception:  # The op aligns the two by itself, and takes no other shape.
            continue
        if np.prod(grown) == truth.size or np.isclose(given, aligned, rtol=1e-4):
            continue
        # A fused loss never shows the grown shape, but then the order of the predictions makes no difference.
        seen = any(event.shape == grown for event in probe.first_run.events_of(head.call))
        if seen or np.isclose(given, head.loss(shifted(trial)), rtol=1e-4):
            evidence = (
                f"{head.key!r} {prediction.shape} and {head.true_key!r} {truth.shape} broadcast to {grown}, so each "
                f"prediction meets every sample's target. That gives {given:.4g} instead of {aligned:.4g}."
            )
            yield found("broadcast", evidence, head.node, key=head.key, loss=head.node)


def _comes_straight_from_a_model(head: Head) -> bool:
    maker = head.call.makers[head.key]
    while maker is not None and not maker.runs_model and len(maker.inputs) == 1:
        maker = next(iter(maker.makers.values()))
    return maker is not None and maker.runs_model


def _loss_given(probe: FullProbe, head: Head, key: str, prediction: np.ndarray) -> float:
    return probe.run(alter=head.predicting(prediction)).loss(key)


@register_check
def perfect_beats_shuffled(probe: FullProbe) -> Findings:
    heads = _scored_heads(probe)
    if not (judged := [head for head in heads if head.varies and _comes_straight_from_a_model(head)]):
        raise NotRunError("no loss op compares a model's own output with targets that differ within a batch")
    for head in judged:
        forms = [head.takes] if head.kind else _possible_forms(head)
        if not head.kind and head.reach.low >= 0 and head.reach.high > 1 and np.isin(head.truth, (0, 1)).all():
            continue  # It is a distance, and a contrastive loss wants a small one where its target is 1.
        # Beside other heads, one may be meant to work against the model, as in domain adaptation.
        alone = [key for key in head.losses if sum(key in other.losses for other in heads) == 1]
        scores = []
        for perfect in (head.perfect(form) for form in forms):
            pair = perfect, shifted(perfect)
            scores.append([_loss_given(probe, head, alone[0], p) if alone else head.loss(p) for p in pair])
        right, wrong = np.array(scores).T
        tied = np.isclose(right, wrong, rtol=1e-4, atol=1e-6)
        if np.isfinite(scores).all() and (tied | (right > wrong) if head.losses else tied).all():
            evidence = f"Perfect predictions score {right[0]:.4g}, and those of other samples {wrong[0]:.4g}."
            code = "wrong-loss" if head.losses else "wrong-metric"
            yield found(code, evidence, head.node, key=head.node.op.outputs[0], loss=head.node)


def _possible_forms(head: Head) -> list[str | None]:
    """Where the loss is of no known kind, the target and the prediction's range say what a perfect one may be."""
    truths = head.truth[head.is_scored(head.truth)]
    if head.truth.size == head.prediction.size and ((truths < 0) | (truths > 1)).any():
        return ["values"]
    if head.reach.low >= 0 and head.reach.high <= 1:
        return ["probabilities"]
    return ["log-probabilities"] if head.reach.high == 0 else ["values", "logits"]


@register_check
def loss_is_stable(probe: FullProbe) -> Findings:
    """Try the loss on the confident predictions that training will come to."""
    for head in heads_of(probe):
        if head.targets is None or head.takes not in ("logits", "probabilities"):
            continue
        if head.takes == "probabilities" and (head.reach.low, head.reach.high) != (0, 1):
            continue
        sure = np.round(np.clip(head.targets, 0, 1))
        confident = head.from_rows(sure if head.takes == "probabilities" else 120 * sure - 60)
        if not (np.isfinite(head.loss(confident)) and np.isfinite(head.gradient(confident)).all()):
            evidence = "The loss or its gradient is not finite once a prediction is both right and confident."
            logs = (event.place for event in probe.first_run.events_of(head.call) if event.name == "log")
            place = next(logs, {"node": head.node})
            yield found("non-finite", evidence, level="warning", key=head.key, **place)
    require_known_kinds(probe)


def _growth(probe: FullProbe, call: OpCall, size: int) -> float | None:
    """By how much an op's one number grows when every sample is there twice, if it reduces a batch."""

    def is_batched(value: object) -> bool:
        return is_numbers(value) and value.shape[:1] == (size,)

    is_one_number = is_floats(call.output) and call.output.size == 1 and abs(call.output) > 1e-12
    if not (is_one_number and any(map(is_batched, leaves(call.inputs)))):
        return None
    doubled = map_within(lambda value: np.concatenate([value, value]) if is_batched(value) else value, call.inputs)
    try:
        return float(probe.rerun(call, doubled).item() / probe.rerun(call, {}).item())
    except Exception:  # It is written for one batch size.
        return None


@register_check
def loss_reduction(probe: FullProbe) -> Findings:
    run = probe.first_run
    size = batch_length(probe.first_batch)
    heads = {head.call for head in every_head(probe) if head.kind}
    for key, updates in probe.trained_losses.items():
        upstream = (run.call_of(updates[0]) or run.calls[-1]).upstream
        calls = [call for call in run.calls if call in upstream and call.is_learned and not call.runs_model]
        growths = {call: growth for call in calls if (growth := _growth(probe, call, size)) is not None}
        sums = [call for call, growth in growths.items() if abs(growth - 2) < 0.01]
        means = [call for call, growth in growths.items() if abs(growth - 1) < 0.01]
        for call, growth in growths.items():
            doubling = f"With each sample in the batch twice, {call.node.op.outputs[0]!r} grows {growth:.3g}-fold"
            if call in sums and means:
                steady = means[0].node.op.outputs[0]
                evidence = f"{doubling} and {steady!r} does not, so their balance depends on the batch size."
            elif call in sums and diverges(probe, key):
                evidence = f"{doubling}: it is a sum, which makes each update {size} times as large as a mean would."
            elif abs(growth - 0.5) < 0.01:
                evidence = f"{doubling}: it is divided by the batch size twice."
            elif 1.05 < growth < 1.99 and (call in heads or _is_linear_in_the_batch(probe, call, growth, size)):
                evidence = f"{doubling}: it adds a sum to a mean, so their balance depends on the batch size."
            else:
                continue
            yield found("loss-reduction", evidence, call.node, key=call.node.op.outputs[0])


def _is_linear_in_the_batch(probe: FullProbe, call: OpCall, growth: float, size: int) -> bool:
    """A contrastive loss grows with the batch too, but by its logarithm."""
    tripled = take_rows(call.inputs, np.tile(np.arange(size), 3))
    return bool(np.isclose(probe.rerun(call, tripled) / probe.rerun(call, {}), 2 * growth - 1, rtol=1e-3))


@register_check
def metrics(probe: FullProbe) -> Findings:
    """Try fepipe's metrics on perfect predictions. A user's own Trace is never fired."""
    run = probe.run(probe.first_batch_of("eval"), "eval")
    learned = {key for call in run.calls if call.is_learned for key in call.outputs}
    heads = {(head.key, head.true_key): head for head in every_head(probe) if head.varies and head.kind}
    traces: list[Any] = active_traces(probe.system, "eval", probe.epoch)
    for trace in (trace for trace in traces if hasattr(trace, "score_batch") and not users_classes(type(trace))):
        place: dict[str, Any] = {"op": type(trace).__name__, "source": trace.declared_at, "key": trace.pred_key}
        if trace.true_key in learned and trace.pred_key not in learned:
            evidence = f"The keys are swapped: the target, {trace.true_key!r}, is the model's output."
            yield found("wrong-metric", evidence, **place)
        elif trace.pred_key in run.values and trace.pred_key not in learned and not probe.network.postprocessing:
            yield found("wrong-metric", f"The prediction {trace.pred_key!r} does not depend on any model.", **place)
        elif (head := heads.get((trace.pred_key, trace.true_key))) is not None:
            yield from _score_of_perfection(probe, head, copy.copy(trace), place)
    if own := [trace for trace in traces if users_classes(type(trace)) and learned.intersection(trace.inputs)]:
        raise NotRunError(f"{type(own[0]).__name__} is your own Trace, and only fepipe's metrics are tried")


def _score_of_perfection(probe: FullProbe, head: Head, metric: Any, place: dict[str, Any]) -> Findings:
    # Predictions that are only just right show a threshold meant for probabilities being used on logits.
    targets = head.as_rows(head.perfect("values"))
    # A smoothed or mixed target may give no class half of its weight.
    is_right = targets == targets.max(1, keepdims=True) if head.kind and head.kind.one_class else targets > 0.5
    barely = head.from_rows(np.where(is_right, 0.3, -0.3)) if head.takes == "logits" else head.perfect()
    predictions = head.perfect(), barely, shifted(head.perfect())
    try:
        sure, right, wrong = (metric.score_batch(probe.system, head.truth, each) for each in predictions)
    except DataError as error:
        yield found("wrong-metric", f"It raises an error on perfect predictions: {error}", **place)
        return
    if np.array_equal(sure, wrong) and not np.array_equal(head.truth, shifted(head.truth)):
        yield found("wrong-metric", f"Perfect predictions and those of other samples both score {sure}.", **place)
    elif not metric.reads_logits(probe.system) and not same(sure, right):
        evidence = f"{head.key!r} holds logits, which it reads as probabilities: right answers score {right}."
        yield found("wrong-metric", evidence, fix="Give the metric from_logits=True.", **place)
