"""Checks that hold for a loss of any kind: it has a floor, gets its arguments in order, and each term trains."""

from collections.abc import Iterator

import numpy as np

from fepipe._core.values import Keys, is_floats
from fepipe.backends._protocol import Tensor
from fepipe.debug._check._findings import Findings, found
from fepipe.debug._check._heads import Head, heads_of
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._recording import OpCall, Recording, rms, same, shifted
from fepipe.debug._check._registry import register_check

_MOST_TERMS, _DESCENTS = 6, 25


def _sinks_below(head: Head, floor: float) -> tuple[float, np.ndarray] | None:
    """Move the prediction downhill, as far as the model could. Return the loss and the prediction, if it gets there."""
    prediction, reach = head.perfect("values"), head.reach
    loss, step = head.loss(prediction), 1.0
    for _ in range(_DESCENTS):
        gradient = np.nan_to_num(head.gradient(prediction))
        if not gradient.any():
            return None
        for _ in range(8):
            moved = np.clip(prediction - step * gradient / np.abs(gradient).max(), reach.low, reach.high)
            if (lower := head.loss(moved := moved.astype(prediction.dtype))) < loss:
                break
            step /= 3
        else:
            return None
        prediction, loss, step = moved, lower, step * 3
        if -np.inf < loss < floor:
            return loss, prediction
    return None


def _with_no_floor(head: Head) -> Findings:
    truth = head.perfect("values")
    perfect = head.loss(truth)
    if perfect < head.loss(shifted(truth)) and (sunk := _sinks_below(head, -30 * max(abs(perfect), 1))):
        loss, prediction = sunk
        evidence = (
            f"The loss has no minimum. It is {perfect:.3g} where {head.key!r} equals the target, and {loss:.3g} for "
            f"values from {prediction.min():.3g} to {prediction.max():.3g}, which the model can give."
        )
        fix = "The loss expects probabilities. Apply a sigmoid or a softmax before it."
        yield found("not-probabilities", evidence, fix=fix, **head.place)


def _content_with_a_constant(head: Head, low: float, high: float) -> Findings:
    truth = head.perfect("values")
    right = np.where(truth > 0, high, low).astype(truth.dtype)
    perfect, wrong = head.loss(right), head.loss(shifted(right))
    for constant in (low, high):
        loss = head.loss(np.full_like(truth, constant))
        if perfect < wrong and loss <= min(perfect, head.loss(truth)) + 1e-6 * (wrong - perfect):
            evidence = (
                f"Perfect predictions score {perfect:.3g}, and always predicting {constant:.3g} scores {loss:.3g}."
            )
            fix = "Let the loss count both kinds of mistake: false negatives and false positives."
            yield found("wrong-loss", evidence, head.node, fix=fix, key=head.key, loss=head.node)


@register_check
def loss_is_least_at_the_target(probe: FullProbe) -> Findings:
    """Rewards and a critic's signs rightly give a loss with no floor, so only classes and masks are judged."""
    for head in heads_of(probe):
        targets = head.targets
        if head.kind or targets is None or not head.varies or len(head.call.inputs) != 2:
            continue
        # Another term may make up for this one.
        is_whole = all(same(probe.first_run.values[key], head.call.output) for key in head.losses)
        if not np.isin(targets, (0, 1)).all():
            continue
        if head.reach.low < 0 < head.reach.high:
            yield from _with_no_floor(head)
        if is_whole and (head.reach.low, head.reach.high) == (-np.inf, np.inf) and not head.is_sparse:
            yield from _content_with_a_constant(head, -12, 12)
        elif is_whole and (head.reach.low, head.reach.high) == (0, 1) and not head.reach.sums_to_one(head.axis or -1):
            yield from _content_with_a_constant(head, 1e-5, 1 - 1e-5)


def _are_shares(values: np.ndarray) -> bool:
    return values.min() >= 0 and any(np.allclose(values.sum(axis), 1, atol=0.01) for axis in range(values.ndim))


@register_check
def loss_arguments(probe: FullProbe) -> Findings:
    """A teacher's output is no part of the data, so a divergence from it has no Head."""
    for call in probe.first_run.calls:
        for loss in (loss for loss in call.losses if loss.name == "kl_div"):
            given, wanted = loss.arguments
            if given.size and given.max() > 0.01 and (_are_shares(wanted) or _are_shares(np.exp(wanted))):
                evidence = f"kl_div takes log-probabilities first, but gets values up to {given.max():.3g}."
                fix = "Give it the log_softmax of the prediction."
                yield found("not-probabilities", evidence, call.node, source=loss.source, fix=fix)
    heads = heads_of(probe)
    outer = [head.call for head in heads if head.call.inner is None]
    inner = [head.call for head in heads if head.call.inner is not None]
    for head in heads:
        # A symmetric cross-entropy has both orders.
        losses = head.call.losses or [each.inner for each in inner if each.inner and not outer]
        losses = [loss for loss in losses if "entropy" in loss.name.lower()]
        if losses and all(same(loss.arguments[0].ravel(), head.truth.ravel()) for loss in losses):
            evidence = f"{losses[0].name} gets the target, {head.true_key!r}, in the place of the prediction."
            fix = "Swap the arguments: torch takes the prediction first, and Keras the target."
            yield found("loss-mismatch", evidence, source=losses[0].source, fix=fix, **head.truths_place)


def _terms(probe: FullProbe, key: str) -> Iterator[tuple[OpCall, str]]:
    """Yield what is joined into a trained loss: the inputs of ops with several, and the losses within ops."""
    run = probe.first_run
    upstream = (run.call_of(probe.trained_losses[key][0]) or run.calls[-1]).upstream
    for call in reversed(run.calls):
        if call in upstream and not call.runs_model and len(call.learned_keys()) > 1 and np.ndim(call.output) == 0:
            yield from ((call, name) for name in call.learned_keys() if is_floats(call.inputs[name]))
    for call in (call for call in run.calls if call in upstream and call.losses):
        for head in (head for head in heads_of(probe) if head.call.inner in call.losses):
            if not same(head.call.output, run.values[key]):
                yield head.call, head.key


def _only_adds(probe: FullProbe, loss: str, call: OpCall, key: str, plain: Recording) -> bool:
    """Tell whether an input, when it is cut from the graph and changed, changes the loss and none of its gradients."""

    def cut(store: Keys) -> None:
        term: Tensor = store[key]
        store[key] = term * 0 + probe.backend.tensors.detach(term) * 0.9 + 0.01

    run = probe.run(alter=(call.node, cut))
    weights = [id(weight.live) for weight in probe.trained(*probe.updates)]
    pairs = [(plain.gradients.get(weight, 0), run.gradients.get(weight, 0)) for weight in weights]
    is_trained = any(np.any(old) for old, _ in pairs)
    return is_trained and run.loss(loss) != plain.loss(loss) and all(np.all(old == new) for old, new in pairs)


@register_check
def every_term_trains(probe: FullProbe) -> Findings:
    for loss, updates in probe.trained_losses.items():
        for call, key in list(_terms(probe, loss))[:_MOST_TERMS]:
            if not _only_adds(probe, loss, call, key, probe.first_run):
                continue
            # A clamped term, or one behind a zeroed layer, may have a gradient with other weights.
            values = {weight: weight.values() for weight in probe.trained(*updates)}
            rng = np.random.default_rng(0)
            with probe.with_weights({w: v + rng.normal(0, rms(v) or 0.05, v.shape) for w, v in values.items()}):
                other = probe.run()
                twin = other.call_of(call.node)
                if (
                    not twin
                    or same(twin.inputs[key], call.inputs[key])
                    or not _only_adds(probe, loss, call, key, other)
                ):
                    continue
            term = f"This {call.inner.name}" if call.inner else f"The term {key!r}"
            evidence = f"{term} changes with the weights and is a part of {loss!r}, but gives them no gradient."
            yield found("term-ignored", evidence, (call if call.inner else call.makers[key] or call).node, key=key)
