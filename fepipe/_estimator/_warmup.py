"""Before a run: try one batch of every distinct configuration, changing nothing."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from fepipe._core.blame import add_context, did_you_mean, quoted, warn
from fepipe._core.keys import EVERY_KEY, title
from fepipe._core.stateful import preserved
from fepipe._estimator._monitor import require_numbers
from fepipe._estimator._system import System
from fepipe._estimator._trace import base_key
from fepipe._estimator._truths import look_ahead
from fepipe._estimator._wiring import Wiring
from fepipe._pipeline._visits import LoadedBatch
from fepipe.errors import MissingKeyError
from fepipe.ops._runner import lone_node, ops_in, walk
from fepipe.ops.numpyop import Batch
from fepipe.ops.tensorop._inner_values import InnerKeys
from fepipe.ops.tensorop._op_states import OpStates
from fepipe.schedule import Scheduler, _at_epoch, _items_ever

_LATE_ERROR = (
    "A GPU reports a bad index or probability late, so the fault may lie in an earlier op or batch. To find the line "
    "and the samples, run again within fepipe.debug.synchronous_kernels(), or on the CPU."
)


def distinct_epochs(system: System, mode: str, epochs: Sequence[int]) -> Iterator[int]:
    """Yield the first epoch of each combination of scheduled values."""
    pipeline, network = system.pipeline, system.network
    items = [*pipeline.data[mode].values(), pipeline.batch_size, *pipeline.ops, *network.ops, *network.postprocessing]
    schedules = [item for item in (*items, *network.slicers, *system.traces) if isinstance(item, Scheduler)]
    seen = set()
    for epoch in epochs if schedules else epochs[:1]:
        values = tuple(id(_at_epoch(schedule, epoch)) for schedule in schedules)
        if values not in seen:
            seen.add(values)
            yield epoch


def warm_up(system: System, monitored: Collection[str], modes: Sequence[str], epochs: Sequence[int]) -> None:
    with preserved(OpStates(ops_in(system.pipeline.ops))):
        _try_each(system, monitored, modes, epochs)
        look_ahead(system, "train", epochs[0])


def _try_each(system: System, monitored: Collection[str], modes: Sequence[str], epochs: Sequence[int]) -> None:
    produced: set[str] = set()
    for mode in modes:
        for epoch in distinct_epochs(system, mode, epochs):
            for ds_id in system.pipeline.get_ds_ids(epoch, mode):
                wiring = Wiring(system, monitored, mode, epoch, ds_id)
                batch = _first_batch(system, wiring)
                produced |= {*wiring.check(batch.source.keys), *wiring.from_traces}
                if wiring.inner_keys:
                    InnerKeys(wiring.plan.step_plan(), wiring.inner_keys)
                # Keys that a Trace adds to the batch are not there yet, since warm-up fires no event.
                if wiring.plan.keys_needed(()) <= batch.data.keys():
                    _try_one(system, wiring, monitored, batch)
    if missing := set(monitored) - system.network.get_loss_keys() - produced:
        key = min(missing)
        raise MissingKeyError(
            f"monitor_names has {key!r}, which nothing writes. Keys: {quoted(produced)}.{did_you_mean(key, produced)}"
        )


def _first_batch(system: System, wiring: Wiring) -> LoadedBatch:
    """Return this process's part of it, or the whole if that part is empty."""
    request = wiring.first_batch_request(system.fits_begun)
    for share in dict.fromkeys((system.strategy.share, None)):
        with system.pipeline.opener.peek(replace(request, share=share)) as batches:
            batch = next(batches)
        if batch.data:
            break
    return batch


def _try_one(system: System, wiring: Wiring, monitored: Collection[str], batch: LoadedBatch) -> None:
    """Refuse now what the step, the log or a Trace would refuse after an epoch of training."""
    try:
        values = wiring.plan.try_batch(batch.data, wiring.epoch, warmup=True)
        wiring.plan.require_joined(values, [*monitored, *(key for trace in wiring.traces for key in trace.inputs)])
        values = {key: value for key, value in values.items() if key not in wiring.from_traces}
        if wiring.mode != "train":
            require_numbers(values, monitored)
        for trace in wiring.traces:
            trace.on_warm_up(system, values)
    except Exception as error:
        name_samples(error, batch, f"in the warm-up for {wiring.mode} mode, epoch {wiring.epoch}")
        if batch.source.is_unbatched:
            add_context(error, "The Pipeline has no batch_size, so each item was taken for a batch.")
        raise


def name_samples(error: Exception, batch: LoadedBatch, when: str) -> None:
    refs = batch.refs()
    rows = [row for row in getattr(error, "rows", ()) if row < len(refs)]
    if "device-side assert" in str(error):
        add_context(error, f"It was noticed {when}. {_LATE_ERROR}")
    elif rows:
        more = f" and {len(rows) - 1} more" if len(rows) > 1 else ""
        add_context(error, f"It happened {when}, on {refs[rows[0]]}{more}.")
    else:
        indices = ", ".join(str(ref.index) for ref in refs[:8])
        more = ", ..." if len(refs) > 8 else ""
        add_context(error, f"It happened {when}, on the batch of samples {indices}{more}.")


def warn_of_unread_keys(system: System, monitored: Collection[str]) -> None:
    """Warn of a key that an op writes and nothing reads, in any mode or epoch: it is often a slip of the pen."""
    pipeline, network = system.pipeline, system.network
    ops = _items_ever([*pipeline.ops, *network.ops, *network.postprocessing])
    traces = _items_ever(system.traces)
    read = {base_key(key) for trace in traces for key in (*trace.inputs, *trace.optional_input_keys())} | set(monitored)
    if EVERY_KEY in read or any(getattr(op, "collate_fn", None) for op in ops):
        return
    inputs = {id(op): {key for node in walk([lone_node(op)]) for key in node.op.inputs} for op in ops}
    read |= {op.bucket_by for op in ops if isinstance(op, Batch) and op.bucket_by}
    for op in ops:
        others = read.union(*(keys for owner, keys in inputs.items() if owner != id(op)))
        # An op with several outputs must name them all, and one for inference alone is read by `transform`.
        if op.outputs and others.isdisjoint(op.outputs) and (not op.mode or op.mode & pipeline.get_modes()):
            warn(
                f"{title(op)} writes {quoted(op.outputs)}, which nothing reads.{did_you_mean(op.outputs[0], others)} "
                "To log a value, add it to monitor_names."
            )
