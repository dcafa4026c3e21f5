"""Checks of how the models behave in training and in evaluation."""

import re

import numpy as np

from fepipe.backends._protocol import Tensor
from fepipe.debug._check._findings import Findings, found
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._reading import shared
from fepipe.debug._check._recording import WEIGHTED, Event, Recording, is_numbers, same
from fepipe.debug._check._registry import register_check
from fepipe.ops._runner import walk
from fepipe.ops.tensorop import UpdateOp

_STATISTICS = re.compile(r"(running|moving)_(mean|var)")


@shared
def _twice(probe: FullProbe, mode: str) -> list[Recording]:
    """Two runs on one batch, with different draws."""
    with probe.zero_weights_perturbed():
        return [probe.run(probe.first_batch_of(mode), mode, primitives=True, again=again) for again in (False, True)]


def _dropouts(first: Recording, second: Recording) -> list[Event]:
    """The primitives that zero other values with each draw."""
    pairs = ((one, two) for one, two in zip(first.events, second.events, strict=False) if one.name == two.name)
    return [one for one, two in pairs if one.dropped and two.dropped and one.zeros != two.zeros]


@register_check(cheap=True)
def evaluation_is_steady(probe: FullProbe) -> Findings:
    for ds_id in probe.pipeline.get_ds_ids(probe.epoch, "eval"):
        for node in walk(probe.wiring("eval", ds_id).plan.nodes):
            if isinstance(node.op, UpdateOp):
                yield found("update-in-eval", "The model is trained on the evaluation data too.", node)
    first, second = _twice(probe, "eval")
    for one, two in zip(first.calls, second.calls, strict=False):
        changed = [key for key, value in one.outputs.items() if is_numbers(value) and not same(value, two.outputs[key])]
        if not changed:
            continue
        # Other draws, such as a VAE's, are meant.
        if dropout := next((event for event in _dropouts(first, second) if event.call is one), None):
            later = first.events[first.events.index(dropout) :]
            if one.outputs[changed[0]].ndim == 0 and not any(event.name in WEIGHTED for event in later):
                return  # The model scores a random part of its input, as a masked autoencoder does.
            share = f"{dropout.dropped:.0%}"
            evidence = f"In evaluation it drops {share} of the values at random, so {changed[0]!r} varies."
            yield found("train-mode-in-eval" if one.is_learned else "random-evaluation", evidence, **dropout.place)
        elif not one.is_learned and changed[0] in one.inputs and probe.batches("eval"):
            evidence = "The same evaluation batch comes out differently from one step to the next."
            yield found("random-evaluation", evidence, one.node, key=changed[0])
        return


@register_check
def dropout_rate(probe: FullProbe) -> Findings:
    if strong := [event for event in _dropouts(*_twice(probe, "train")) if event.dropped > 0.85]:
        yield found("dropout-too-strong", f"It drops {strong[0].dropped:.0%} of the values.", **strong[0].place)


def _moves(probe: FullProbe, mode: str, buffers: list[Tensor]) -> tuple[float, float]:
    """Say how far the buffers go in a first step, and in a second on the same batch."""
    now = {id(live): probe.backend.tensors.to_numpy(live) for live in buffers}
    states = now, *(run.buffers for run in _twice(probe, mode))
    start, first, second = (np.concatenate([state.get(key, now[key]).ravel() for key in now]) for state in states)
    return float(np.abs(first - start).sum()), float(np.abs(second - first).sum())


@register_check(cheap=True)
def batch_norm(probe: FullProbe) -> Findings:
    trained = {weight.layer for weight in probe.trained(*probe.updates)}
    for name, layer in probe.layers.items():
        buffers = [live for key, live in probe.backend.models.buffers(layer).items() if _STATISTICS.match(key)]
        if not buffers or name not in probe.first_run.layers:
            continue
        events = probe.first_run.events_in(name)
        place = events[0].place if events else {"layer": name}
        values = max((np.prod(event.shape) for event in events), default=0)
        channels = np.mean([np.prod(tuple(live.shape)) for live in buffers])
        # With no momentum, torch keeps the plain mean of all batches, and the first one replaces everything too.
        has_momentum = getattr(layer, "momentum", 0) is not None
        first, second = _moves(probe, "train", buffers)
        if _moves(probe, "eval", buffers)[0] > 0:
            yield found("batch-norm", "Its running statistics move in evaluation, so it is in training mode.", **place)
        elif first == 0 and name in trained:
            yield found("batch-norm", "Its weights are trained, but its running statistics never move.", **place)
        elif first > 0 and 0 < values <= channels:
            yield found("batch-norm", "It sees one value for each channel, which it turns into 0.", **place)
        elif second < 0.15 * first and not probe.system.is_running and has_momentum:
            evidence = (
                "Its running statistics are almost replaced by each batch, so evaluation depends on the last one."
            )
            fix = "torch's momentum is the new batch's share (0.1), and Keras's is the old value's (0.99)."
            yield found("batch-norm", evidence, level="warning", fix=fix, **place)
