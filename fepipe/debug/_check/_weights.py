"""Checks of the weights, and of the signals and gradients that pass them."""

import gc
from collections.abc import Callable
from functools import partial

import numpy as np

from fepipe._core.blame import quoted
from fepipe._core.users_code import users_classes
from fepipe._core.values import Keys, batch_length, is_floats, leaves
from fepipe.debug._check._findings import Findings, found
from fepipe.debug._check._fitting import fit
from fepipe.debug._check._heads import every_head, heads_of, is_fresh, require_fresh
from fepipe.debug._check._probe import FullProbe, Weight, model_of
from fepipe.debug._check._reading import shared
from fepipe.debug._check._recording import WEIGHTED, Event, Recording, rms
from fepipe.debug._check._registry import register_check
from fepipe.debug._gradient_check import check_gradients
from fepipe.ops._runner import Node, walk

_SAMPLES_FOR_DEAD_UNITS = 256


def listed(weights: list[Weight]) -> str:
    first = ", ".join(map(str, weights[:4]))
    return f"{first} and {len(weights) - 4} more" if len(weights) > 4 else first


@shared
def _gradients(probe: FullProbe) -> dict[int, np.ndarray]:
    with probe.zero_weights_perturbed():
        return probe.run().gradients


def _units_are_equal(values: np.ndarray) -> bool:
    spreads = (np.ptp(values, axis=axis).max() for axis in (0, -1) if values.shape[axis] > 1)
    return any(spread <= 1e-3 * np.abs(values).max() for spread in spreads)


@register_check
def units_differ(probe: FullProbe) -> Findings:
    for key, updates in probe.trained_losses.items():
        matrices = [w for w in probe.trained(*updates) if sum(n > 1 for n in w.shape) > 1]
        reached = [w for w in matrices if id(w.live) in probe.first_run.gradients]
        if constant := [weight for weight in reached if np.ptp(weight.values()) == 0]:
            moved = fit(probe, key, steps=4, adam_rate=1e-3).weights
            last = matrices[-1]
            # The last layer's units are told apart by the labels, and one that is shared by all classes is no fault.
            if stuck := [w for w in constant if _units_are_equal(moved[w][1]) and (w is not last or len(constant) > 1)]:
                evidence = (
                    f"{listed(stuck)} start with every value at {stuck[0].values().flat[0]:.3g}, and their units are "
                    "still copies of each other after 4 steps, so each layer acts as one unit."
                )
                yield found("constant-init", evidence, **probe.place_of(stuck[0]))


@register_check
def first_scale(probe: FullProbe) -> Findings:
    require_fresh(probe)
    run = probe.first_run
    for call in (call for call in run.calls if call.runs_model):
        events = [event for event in run.events_of(call) if event.name in WEIGHTED and event.rms]
        if len(events) > 1 and all(np.isfinite(event.rms) for event in events):
            peak, least = (pick(events, key=lambda event: event.rms) for pick in (max, min))
            first_rms = events[0].rms
            grows = peak.rms > 100 * max(first_rms, 0.3) or peak.rms > 100
            far = peak if grows else least
            if grows or (least.rms < 1e-3 * min(first_rms, 1) and least in events[-2:]):
                evidence = f"The RMS is {first_rms:.3g} after the first layer, and {far.rms:.3g} after this one."
                yield found("init-scale", evidence, **far.place)
                return
    # A new head on large pretrained features starts with a high loss, and soon gets over it.
    if len(set(probe.trained(*probe.updates))) != len(probe.weights):
        return
    for head in every_head(probe):
        if head.losses and head.takes in ("logits", "probabilities") and head.targets is not None:
            chance, first = head.loss(head.undecided(head.targets.shape[1])), head.loss(head.prediction)
            if 0 < 3 * chance < first:
                evidence = f"The first loss is {first:.3g}, where a model that knows nothing would have {chance:.3g}."
                yield found("init-scale", evidence, **head.place)


@register_check(cheap=True)
def units_fire(probe: FullProbe) -> Findings:
    def firing(run: Recording) -> list[tuple[Event, np.ndarray]]:
        return [(event, event.firing) for event in run.events if event.firing is not None and event.call.runs_model]

    fired = [(event, units.copy()) for event, units in firing(probe.first_run)]
    seen = batch_length(probe.first_batch)
    for batch in probe.batches()[1:32]:
        if seen >= _SAMPLES_FOR_DEAD_UNITS or all(units.mean() > 0.1 for _, units in fired):
            break
        seen += batch_length(batch)
        for (_, units), (_, more) in zip(fired, firing(probe.run(batch, primitives=True)), strict=False):
            if more.shape == units.shape:
                units |= more
    for event, units in fired:
        if units.mean() <= 0.1:
            evidence = f"{len(units) - units.sum()} of its {len(units)} units stay at 0 for each of {seen} samples."
            blocks = not units.any() and any(not gradient.any() for gradient in _gradients(probe).values())
            yield found("dead-units", evidence, level="error" if blocks else "warning", **event.place)
            return


@register_check(cheap=True)
def gradient_flow(probe: FullProbe) -> Findings:
    gradients = _gradients(probe)
    saturated = [e for e in probe.first_run.events if e.saturated > 0.9 and e.call.runs_model and is_fresh(probe)]
    for event in saturated[:1]:
        evidence = f"{event.saturated:.0%} of the values of this {event.name} are saturated."
        yield found("vanishing-gradients", evidence, **event.place)
    for node in probe.updates:
        matrices = [w for w in probe.trained(node) if len(w.shape) > 1 and id(w.live) in gradients]
        norms = [rms(gradients[id(w.live)]) * np.sqrt(gradients[id(w.live)].size) for w in matrices]
        if len(norms) < 3 or not np.isfinite(norms).all():
            continue
        first, last = max(norms[: max(len(norms) // 6, 1)]), max(norms[-2:])
        evidence = f"The gradient's norm is {last:.3g} at {matrices[-1].layer!r}, and {first:.3g} at the first layers."
        if first > 300 * last > 0 and first > 1:
            yield found("exploding-gradients", evidence, **probe.place_of(matrices[0]))
        elif 0 < first < 1e-4 * last:
            yield found("vanishing-gradients", evidence, **probe.place_of(matrices[0]))


def _is_part_of_a_librarys_model(probe: FullProbe, weight: Weight) -> bool:
    """Such a model has parts for other tasks, as BERT has its pooler."""
    around = [layer for name, layer in probe.layers.items() if f"{weight.layer}.".startswith(f"{name}.") or not name]
    own = (type(layer) for layer in (weight.model, *around) if not users_classes(type(layer)))
    return any(kind.__module__.partition(".")[0] not in ("torch", "keras", "fepipe") for kind in own)


@register_check(cheap=True)
def gradients_reach_the_weights(probe: FullProbe) -> Findings:
    for node in probe.updates:
        key = node.op.inputs[0]
        gradients = _gradients(probe)
        missed = [weight for weight in probe.trained(node) if not np.any(gradients.get(id(weight.live), 0))]
        if len(missed) < len(probe.trained(node)):  # A gradient of exactly 0 is common for a single weight.
            missed = [weight for weight in missed if id(weight.live) not in gradients]
        if not missed:
            continue
        for number, batch in enumerate(probe.batches()[1:4]):
            with probe.zero_weights_perturbed():  # A second step makes other draws, which may pick other layers.
                more = probe.run(batch, again=number == 1).gradients
            missed = [weight for weight in missed if not np.any(more.get(id(weight.live), 0))]
        if not missed:
            continue
        shaken = {w: w.values() + probe.rng.normal(0, 1, w.shape) for w in missed}
        with probe.with_weights(shaken):
            changed = probe.run().loss(key)
        # A step that does not repeat exactly is no evidence.
        matter = changed != probe.first_run.loss(key) == probe.run().loss(key)
        if matter or len(missed) == len(probe.trained(node)):
            evidence = f"The loss {key!r} gives no gradient to {listed(missed)}, which are trainable."
            # Other faults can bring a gradient to 0, but none of them cuts the graph.
            is_cut = matter and any(id(weight.live) not in gradients for weight in missed)
            yield found("no-gradient", evidence, is_root=is_cut, **probe.place_of(missed[-1]))
        elif missed := [weight for weight in missed if not _is_part_of_a_librarys_model(probe, weight)]:
            evidence = f"The loss {key!r} does not depend on {listed(missed)}, on any batch that was tried."
            fix = "Use them in the forward pass, or remove or freeze them."
            yield found("no-gradient", evidence, level="warning", fix=fix, **probe.place_of(missed[0]))


@register_check
def head_is_trainable(probe: FullProbe) -> Findings:
    trained = set(map(model_of, probe.updates))
    for head in heads_of(probe):
        last = [weight for weight in head.last_weights if weight.layer == head.last_weights[0].layer]
        is_frozen = last and trained == {last[0].model} and not any(weight.trainable for weight in last)
        sizes = [(np.prod(weight.shape), weight.trainable) for weight in probe.weights if weight not in last]
        is_adapted = sum(size for size, trainable in sizes if trainable) < sum(size for size, _ in sizes) / 2
        # Adapters and prompts steer a language model through its frozen head.
        if is_frozen and not (is_adapted and head.prediction.ndim == 3) and head.varies and is_fresh(probe):
            evidence = f"The layer that makes {head.key!r} is frozen, and the model does no better than chance."
            yield found("frozen-head", evidence, **probe.place_of(last[0]))


@register_check
def hand_written_gradients(probe: FullProbe) -> Findings:
    for name, (event, function, arguments) in probe.first_run.custom_gradients.items():
        # Values such as 0 often lie on a kink.
        given = [a + probe.rng.uniform(1e-3, 2e-3, a.shape) if is_floats(a) else a for a in arguments]
        compare = partial(check_gradients, function, *given, backend=probe.backend.name, max_elements=12)
        results = [compare(eps=eps, rtol=1e-2, atol=1e-5) for eps in (1e-5, 1e-7)]
        # Rounding has no slope and a reversal the slope 1, and both are meant to pass on another.
        if not any(results) and not results[0].note and np.abs(results[0].numerical - np.array([0, 1])).min() > 1e-6:
            evidence = (
                f"The backward pass of {name} gives a derivative of {results[0].analytic:.4g} where its forward pass "
                f"has {results[0].numerical:.4g}, by finite differences in float64."
            )
            yield found("wrong-gradient", evidence, **event.place)


@register_check
def graphs_are_freed(probe: FullProbe) -> Findings:
    graph_behind = probe.backend.checks.graph_behind
    graphs: list[Callable[[], object]] = []

    def mark(store: Keys) -> None:
        graphs.extend(filter(None, map(graph_behind, leaves(store))))

    probe.run(alter=(next(iter(probe.trained_losses.values()))[0], mark), lasting=True)
    if not graphs:
        return
    probe.run(again=True, lasting=True)  # What keeps only the latest graph lets go of it here.
    if any(graph() for graph in graphs):
        gc.collect()
    if any(graph() for graph in graphs):
        owners: list[tuple[Node | None, str | None, object]] = [(node, None, node.op) for node in walk(probe.nodes)]
        owners += [(None, name, layer) for name, layer in probe.layers.items()]
        evidence = "The graph of one step is still in memory two steps later"
        for node, layer, owner in owners:
            if names := [name for name, value in vars(owner).items() if any(map(graph_behind, leaves(value)))]:
                yield found("kept-graph", f"{evidence}: {quoted(names)} holds it.", node, layer=layer)
                return
        yield found("kept-graph", f"{evidence}. MemoryTrace names what holds it.")
