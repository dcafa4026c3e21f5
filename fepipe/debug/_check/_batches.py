"""Checks that run the step on other batches: the most unusual ones, and ones with a sample or an input changed."""

from collections.abc import Iterator, Sized
from dataclasses import replace

import numpy as np

from fepipe._core.values import Keys, batch_length, is_floats, leaves, take_rows
from fepipe._pipeline._passes import SamplePass
from fepipe.backends._built import built
from fepipe.debug._check._failures import crashed_on, non_finite
from fepipe.debug._check._findings import Findings, found
from fepipe.debug._check._heads import every_head, heads_of
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._recording import RESHAPING, Event, Recording, is_numbers, same, shifted
from fepipe.debug._check._registry import NotRunError, register_check


def _size_and_ids(values: np.ndarray) -> tuple[int, ...]:
    return (values.size, values.min(), values.max()) if values.dtype.kind == "i" else (values.size,)


def _extremes(batches: list[Keys]) -> set[int]:
    """Choose the first batch, the first that is not finite, and those with the least and most of each size and id."""
    arrays = [[leaf for leaf in leaves(batch) if is_numbers(leaf) and leaf.size] for batch in batches]
    broken = [n for n, own in enumerate(arrays) if not all(np.isfinite(x).all() for x in own if is_floats(x))]
    measures = [[number for leaf in own for number in _size_and_ids(leaf)] for own in arrays]
    columns = zip(*measures, strict=False)
    return {0, *broken[:1], *(int(pick(column)) for column in columns for pick in (np.argmin, np.argmax))}


def _size_of_last_batch(probe: FullProbe, mode: str) -> int:
    """Return 0 unless the epoch is sure to end in a short batch that has not been read."""
    loaded = probe.loaded_batches(mode)
    source, size = loaded[0].source, loaded[0].size
    steps = source.steps() or 0
    if getattr(probe.system, f"{mode}_steps_per_epoch") or len(loaded) >= steps:
        return 0
    if isinstance(source, SamplePass) and source.plan.is_pooled:
        return 0
    if isinstance(source, SamplePass):
        none_filtered = loaded[-1].refs()[-1].position + 1 == size * len(loaded)
        length = source.order.length if none_filtered else 0
    else:
        dataset = getattr(probe.loader(mode), "dataset", None)
        length = len(dataset) if isinstance(dataset, Sized) else 0
    return length % size if length // size + 1 == steps else 0


def _odd_batches(probe: FullProbe, mode: str) -> Iterator[tuple[str, Keys]]:
    if batches := probe.batches(mode):
        yield from ((f"in {mode} batch {number + 1}", batches[number]) for number in sorted(_extremes(batches)))
        if probe.given is None and 0 < (size := _size_of_last_batch(probe, mode)) < batch_length(batches[0]):
            yield f"in a batch as short as the last {mode} batch", take_rows(batches[0], np.arange(size))


def _is_finite(probe: FullProbe, run: Recording) -> bool:
    losses = [run.values[key] for key in probe.network.get_loss_keys() if key in run.values]
    # A loss scaler deals with gradients that overflow.
    is_scaled = any(built(model).loss_scaler for model in probe.network.models)
    judged = losses if is_scaled else [*losses, *run.gradients.values()]
    return all(np.isfinite(value).all() for value in judged)


@register_check(cheap=True)
def odd_batches_run(probe: FullProbe) -> Findings:
    probe.first_run  # noqa: B018 - a failure of the very first step is reported once, elsewhere.
    for mode in ("train", "eval"):
        for when, batch in _odd_batches(probe, mode):
            try:
                run = probe.run(batch, mode)
            except NotRunError:
                raise
            except Exception as error:
                finding = crashed_on(batch, error)
                yield replace(finding, evidence=f"{finding.evidence}\nIt happened {when} (size {batch_length(batch)}).")
                return
            if not _is_finite(probe, run):
                yield non_finite(probe, batch, when, mode)
                return


def _differing_rows(first: object, second: object, size: int) -> np.ndarray:
    if not (is_floats(first) and is_floats(second)) or first.shape != second.shape or first.shape[:1] != (size,):
        return np.zeros(size, bool)
    finite = np.abs(first[np.isfinite(first)])
    close = np.isclose(first, second, rtol=0, atol=1e-5 * finite.max(initial=0), equal_nan=True)
    return np.asarray(~close.reshape(size, -1).all(1))


@register_check
def samples_are_independent(probe: FullProbe) -> Findings:
    batch = probe.first_batch_of("eval")
    if (size := batch_length(batch)) < 3:
        raise NotRunError("a batch holds fewer than 3 samples")
    row = size // 2
    altered = take_rows(batch, np.where(np.arange(size) == row, 0, np.arange(size)))
    with probe.zero_weights_perturbed():
        first, second = (probe.run(each, "eval", primitives=True) for each in (batch, altered))
    scored = {head.key for head in every_head(probe)}

    def leaks(one: object, two: object) -> int:
        return int(np.delete(_differing_rows(one, two, size), row).sum())

    for one, two in zip(first.calls, second.calls, strict=False):
        for key, value in one.outputs.items():
            # A matrix of all pairs is what a contrastive loss is meant to get.
            is_judged = (one.runs_model or key in scored) and getattr(value, "shape", None) != (size, size)
            if is_judged and (count := leaks(value, two.outputs[key])):
                pairs = zip(first.events, second.events, strict=False)
                event = next((a for a, b in pairs if a.shape[:1] == (size,) and leaks(a.rows, b.rows)), None)
                evidence = f"Changing sample {row} of an evaluation batch changes {key!r} for {count} other samples."
                code = "batch-norm" if event and _averages_the_batch(first, event, size) else "samples-mixed"
                yield found(code, evidence, key=key, **(event.place if event else {"node": one.node}))
                return


def _averages_the_batch(run: Recording, mixing: Event, size: int) -> bool:
    own = [event for event in run.events_in(mixing.layer) if event.call is mixing.call]
    means = (event.name == "mean" and event.shape[:1] != (size,) for event in own[: own.index(mixing)])
    return mixing.call.runs_model and mixing.name not in RESHAPING and ("batch_norm" in mixing.name or any(means))


@register_check
def every_sample_counts(probe: FullProbe) -> Findings:
    size = batch_length(probe.first_batch)
    for call in probe.first_run.calls:
        for key, value in call.outputs.items():
            given = call.inputs.get(key, next(iter(call.inputs.values()), None) if call.runs_model else None)
            if not (is_numbers(given) and is_numbers(value) and value.ndim and given.shape[:1] == (size,)):
                continue
            if 1 < len(value) < size and size not in value.shape:
                evidence = f"{size} samples go in, and {key!r} comes out with {len(value)} rows."
                yield found("samples-dropped", evidence, call.node, key=key)
                return
    for head in heads_of(probe):
        if len(head.prediction) == size > 3 and len(head.call.inputs) == 2 and not head.is_flat and head.varies:
            counted = head.samples_with_a_gradient()
            moved = shifted(head.prediction), shifted(head.truth)
            # A mask goes with its sample, while a slice stays with its place.
            if 0 < counted.sum() < size and not np.isclose(head.loss(*moved), head.loss(head.prediction), rtol=1e-5):
                evidence = f"Only {counted.sum()} of the {size} samples of a batch count in the loss."
                yield found("samples-dropped", evidence, head.node, key=head.key)


@register_check
def every_input_matters(probe: FullProbe) -> Findings:
    if batch_length(probe.first_batch) < 2:
        raise NotRunError("a batch holds one sample")
    with probe.zero_weights_perturbed():
        plain = probe.run()
        for call, key in plain.model_inputs():
            values = call.inputs[key]
            # Some samples go and others come twice, since a mean loss may stay the same in any order.
            if not values.ndim or same(values, others := shifted(values)[np.arange(len(values)) // 2]):
                continue
            other = probe.run(alter=probe.replacing(call.node, key, others)).call_of(call.node)
            outputs = (filter(is_numbers, leaves(each.outputs)) for each in (call, other or call))
            if other and all(np.array_equal(*pair) for pair in zip(*outputs, strict=True)):
                evidence = f"The model's output stays bit-identical when {key!r} is taken from other samples."
                yield found("input-ignored", evidence, call.node, key=key)
