"""Checks that each sample keeps its own label, and its place in the batch."""

import numpy as np

from fepipe._core.values import Keys, batch_length
from fepipe.debug._check._findings import Findings, found
from fepipe.debug._check._heads import heads_of
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._recording import is_numbers
from fepipe.debug._check._registry import register_check
from fepipe.debug._check._samples import copied, sample_pass
from fepipe.ops._runner import lone_node
from fepipe.ops.numpyop._base import run_alone


def _order(before: object, after: object) -> str | None:
    """Say "kept" or "shuffled" where an op left the same rows, as a name for their order."""
    if not (is_numbers(before) and is_numbers(after)) or before.shape != after.shape or not before.ndim:
        return None
    old, new = ([row.tobytes() for row in each.astype(np.float64).reshape(len(each), -1)] for each in (before, after))
    if sorted(old) != sorted(new):
        return None
    return "kept" if old == new else "shuffled"


def _torn_apart(before: Keys, after: Keys, keys: list[str]) -> str | None:
    """Return a key whose rows were shuffled, if the other keys' rows did not go with them."""
    orders = {key: _order(before.get(key), after.get(key)) for key in keys}
    known = [key for key, order in orders.items() if order]
    if "shuffled" not in orders.values():
        return None
    rows = (
        np.hstack([each[key].reshape(len(each[key]), -1).astype(np.float64) for key in known])
        for each in (before, after)
    )
    return None if _order(*rows) else next(key for key in known if orders[key] == "shuffled")


@register_check
def labels_stay_with_samples(probe: FullProbe) -> Findings:
    truths = {key: head for head in heads_of(probe) for key in head.call.batch_keys(head.true_key)}
    keys = sorted({*probe.source_keys, *truths})
    shuffled = "It reorders the rows of {!r}, but does not reorder the other keys to match."
    if key := _torn_apart(probe.first_batch, probe.first_run.values, keys):
        writer = next(call for call in probe.first_run.calls if key in call.outputs)
        yield found("labels-misaligned", shuffled.format(key), writer.node, key=key)
    plan = sample_pass(probe, "train").plan
    loaded = probe.loaded_batches("train")[0]
    if (plan.on_batches or plan.batch.collate_fn) and not plan.pack:
        samples = []
        for ref in loaded.refs():
            own_plan, rows = probe.pipeline.opener.revisit(ref)
            run_alone(own_plan.on_samples, rows, "train")
            samples.append(copied(rows.row()))
        even = (key for key in keys if len({np.shape(sample.get(key, 0)) for sample in samples}) == 1)
        stacked = {key: np.array([sample.get(key) for sample in samples]) for key in even}
        writers = [node for node in plan.on_batches if set(node.op.outputs) & set(keys)] or [lone_node(plan.batch)]
        if key := _torn_apart(stacked, loaded.data, keys):
            yield found("labels-misaligned", shuffled.format(key), writers[-1], key=key)
        elif 0 < batch_length(loaded.data) < len(samples) and not loaded.source.is_unbatched:
            evidence = f"{len(samples)} samples go into the batch, and {batch_length(loaded.data)} come out."
            yield found("samples-dropped", evidence, writers[-1], level="warning")


@register_check
def every_sample_is_evaluated(probe: FullProbe) -> Findings:
    source = sample_pass(probe, "eval")
    size, length = source.plan.batch_size, source.order.length
    if source.plan.drops_last and size and length % size:
        evidence = f"drop_last leaves the last {length % size} of {length:,} evaluation samples out of every metric."
        fix = "Remove drop_last from the Batch op for evaluation."
        yield found("samples-dropped", evidence, lone_node(source.plan.batch), fix=fix, level="warning")
