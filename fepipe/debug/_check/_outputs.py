"""Checks of how a prediction, its target and their loss fit together."""

import numpy as np

from fepipe.debug._check._findings import Findings, found
from fepipe.debug._check._heads import Head, heads_of, require_known_kinds
from fepipe.debug._check._kinds import NORMALISING
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._recording import rms, shifted
from fepipe.debug._check._registry import register_check


@register_check
def softmax_axis(probe: FullProbe) -> Findings:
    softmaxes = [event for event in probe.first_run.events if "softmax" in event.name and "entropy" not in event.name]
    # On some CPUs, TensorFlow's softmax of one value is 0.99999994.
    flat = [event for event in softmaxes if round(event.rms, 5) in (0, 1)]
    # A decoder that goes step by step attends to one token at first, and to more later.
    working = {(event.layer, event.source) for event in softmaxes if event not in flat}
    for event in flat:
        if event.call.is_learned and (event.layer, event.source) not in working:
            evidence = f"A softmax over an axis of length 1 gives the same value for every input, in {event.shape}."
            yield found("softmax-axis", evidence, **event.place)
    for head in heads_of(probe):
        reach = head.reach
        size = len(head.prediction)
        if reach.low == reach.high == 1:
            evidence = f"{head.key!r} is 1 whatever the weights, as a softmax over one unit is."
            yield found("softmax-axis", evidence, **head.place)
        elif size > 1 and (reach.sums_to_one(0) or (reach.high == 0 and reach.sums_to_one(0, np.exp))):
            evidence = f"{head.key!r} sums to 1 over the {size} samples of the batch, so they compete with each other."
            yield found("softmax-axis", evidence, **head.place)
        elif head.kind and head.kind.one_class and head.axis is not None and not reach.sums_to_one(head.axis):
            for axis in (axis for axis in range(1, head.prediction.ndim) if reach.low == 0 and reach.sums_to_one(axis)):
                evidence = f"{head.key!r} {head.prediction.shape} sums to 1 along axis {axis}, not along the classes."
                yield found("softmax-axis", evidence, **head.place)


@register_check
def loss_suits_task(probe: FullProbe) -> Findings:
    for head in heads_of(probe):
        if (targets := head.targets) is None:
            continue
        kind, columns = head.kind, targets.shape[1]
        several = float(np.mean(targets.sum(1) > 1.05))
        if columns == 1 and (head.is_flat or (kind and kind.one_class and kind.takes != "log-probabilities")):
            if not head.is_flat or len({head.loss(np.full_like(head.prediction, v)) for v in (0.2, 0.8)}) == 1:
                evidence = f"The loss chooses among classes, but {head.key!r} has one column, so there is no choice."
                yield found("loss-mismatch", evidence, **head.truths_place)
        elif kind is None:
            continue
        elif kind.takes == "values":
            if columns > 2 and np.isin(targets, (0, 1)).all() and (targets.sum(1) == 1).all():
                evidence = f"A squared or absolute error is taken on one-hot labels of {columns} classes."
                yield found("loss-mismatch", evidence, level="warning", **head.truths_place)
        elif targets.min() < -0.01 or targets.max() > 1.01:
            evidence = f"Cross-entropy needs targets from 0 to 1, but has {targets.min():.3g} to {targets.max():.3g}."
            yield found("loss-mismatch", evidence, **head.truths_place)
        elif several and columns > 1 and (kind.one_class or _ends_in_a_softmax(head)):
            evidence = f"{several:.0%} of the targets name several classes, but the classes share a probability of 1."
            yield found("loss-mismatch", evidence, **head.truths_place)
    require_known_kinds(probe)


def _ends_in_a_softmax(head: Head) -> bool:
    return head.reach.low == 0 and head.reach.sums_to_one(head.axis or -1)


def _reads_the_logits_behind(probe: FullProbe, head: Head) -> bool:
    """Keras hangs the logits on a softmax's result, and its own losses use them. A copy of the values has none."""
    in_the_step = float(np.mean(head.call.output))
    return probe.backend.name == "tf" and not np.isclose(in_the_step, head.loss(head.prediction), rtol=1e-4)


@register_check
def last_activation(probe: FullProbe) -> Findings:
    for head in heads_of(probe):
        if head.kind is None or head.takes == "values":
            continue
        reach = head.reach
        span = f"{head.key!r} can only run from {reach}, whatever the weights"
        loss = type(head.node.op).__name__
        if head.takes == "logits":
            if 0 <= reach.low < reach.high <= 1 and not _reads_the_logits_behind(probe, head):
                evidence = f"{span}, but {loss} takes it for logits and applies a softmax or sigmoid again."
                yield found("double-activation", evidence, **head.place)
            elif reach.low == 0 and reach.high > 1:
                yield found("relu-before-logits", f"{span}, but {loss} needs negative logits too.", **head.place)
            elif reach.low < 0 and reach.high - reach.low <= 2:
                yield found(
                    "output-range", f"{span}. Logits in that range never give a confident answer.", **head.place
                )
        elif head.takes == "log-probabilities":
            if head.axis is not None and not head.shares_one(lambda rows: np.exp(np.minimum(rows, 9))):
                evidence = f"{loss} expects log-probabilities, but the exponentials of {head.key!r} do not sum to 1."
                yield found("not-probabilities", evidence, **head.place)
        elif reach.seen[0] < -0.01 or reach.seen[1] > 1.01:
            now = f"{head.prediction.min():.3g} to {head.prediction.max():.3g}"
            evidence = f"{loss} expects probabilities, but {head.key!r} runs from {now} now, and can run from {reach}."
            yield found("not-probabilities", evidence, **head.place)
        elif reach.low == 0.5 and reach.high == 1:
            yield found("relu-before-logits", f"{span}: a sigmoid is given no negative logit.", **head.place)
        elif 0 < reach.low < reach.high < 0.9:
            yield found("double-activation", f"{span}, as after two softmaxes or sigmoids.", **head.place)
        elif head.kind.one_class and head.axis is not None and not head.shares_one():
            evidence = f"{loss} expects one probability shared among the classes, but {head.key!r} does not sum to 1."
            level = "warning" if head.kind is NORMALISING else "error"
            yield found("not-probabilities", evidence, level=level, **head.place)
        # The range of the model's own softmax hides a ReLU between it and the last layer.
        match head.events_before():
            case [*_, before, last] if "softmax" in last.name and before.shape == last.shape:
                if before.firing is not None:
                    evidence = "A ReLU cuts off the logits just before the softmax."
                    yield found("relu-before-logits", evidence, **before.place)
    require_known_kinds(probe)


def _wants_the_truth_itself(head: Head) -> bool:
    return head.loss(head.perfect()) < head.loss(shifted(head.perfect()))


@register_check
def target_range(probe: FullProbe) -> Findings:
    for head in heads_of(probe):
        if head.takes not in ("values", None) or head.truth.size != head.prediction.size:
            continue
        # Where the target reaches the loss unchanged, that of every batch that was read can be judged.
        is_unchanged = head.call.makers[head.true_key] is None and head.call.inner is None
        column = probe.column(head.true_key) if is_unchanged else None
        truths = head.truth if column is None else column
        truths = truths[head.is_scored(truths)]
        reach = head.reach
        predicted = rms(head.prediction)
        margin = 0.05 * float(truths.std())
        outside = float(np.mean((truths < reach.low - margin) | (truths > reach.high + margin)))
        if outside > 0.02 and reach.low < reach.high and (head.kind or _wants_the_truth_itself(head)):
            evidence = (
                f"{head.key!r} can only run from {reach}, whatever the weights, and {outside:.0%} of the targets lie "
                f"outside that: they run from {truths.min():.3g} to {truths.max():.3g}."
            )
            yield found("output-range", evidence, **head.place)
        elif head.kind and rms(truths) > 300 * max(predicted, 0.3):
            evidence = (
                f"The targets have an RMS of {rms(truths):.3g}, and the first predictions one of {predicted:.3g}."
            )
            yield found("targets-unscaled", evidence, **head.truths_place)
