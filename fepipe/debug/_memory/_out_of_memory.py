"""Add the largest activations, and what to try, to an out-of-memory error.

Nothing is measured before the error: the activations are scaled up from a trial on two of the batch's samples. On a
machine with a GPU, the traceback's local variables are cleared to make room for that trial.
"""

import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from fepipe._core.machine import free_memory
from fepipe._core.values import Keys, map_leaves
from fepipe.backends._protocol import Model
from fepipe.backends._registry import backend_of_model, loaded_backends
from fepipe.debug._listing import in_units, listed
from fepipe.debug._memory._usage import memory_usage
from fepipe.debug._speed._layer_meter import LayerMeter
from fepipe.debug._structure._model_summary import bytes_of, name_of_model
from fepipe.ops.tensorop._plan import StepPlan
from fepipe.ops.tensorop._step import Step, try_batch

_HEADLINE = "Out of memory."
# Batch norm cannot train on fewer.
_DRY_RUN_SAMPLES = 2
_MOST_LISTED = 5
_LEAK_ADVICE = "If earlier steps fitted, something may be growing: {} names what holds the memory."


def _needs_advice(error: BaseException) -> bool:
    lacks = isinstance(error, MemoryError) or any(b.memory.is_out_of_memory(error) for b in loaded_backends())
    return lacks and not any(note.startswith(_HEADLINE) for note in getattr(error, "__notes__", ()))


def explain(error: BaseException) -> None:
    """Add a note to an out-of-memory error of a run or its warm-up. Any other error is left alone."""
    if not _needs_advice(error):
        return
    lines = [_figures()]
    # Only the traceback knows the step and its batch in the warm-up too, where the System has no phase yet.
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    local = next((dict(frame.f_locals) for frame in frames if frame.f_code is Step.__call__.__code__), None)
    if local is None:
        lines.append("It was not in the Network's step. fepipe.debug.allocations(pipeline) shows what each op takes.")
    else:
        step, batch, epoch, size = (local[name] for name in ("self", "batch", "epoch", "size"))
        del local
        plan = step.plan
        lines += map(_weights, plan.models)
        lines += _estimate(error, plan, batch, epoch, size)
        lines += [
            "What to try:",
            f"  - a batch_size below {size}, with UpdateOp(merge_grad=N) to keep the same batch for each update",
            "  - ModelOp(gradient_checkpointing=True), which stores fewer activations and runs layers twice",
            "  - fepipe.build(mixed_precision=True), which halves them",
            "  - smaller inputs, or an early stride or pooling, if the first layers are the largest",
        ]
    error.add_note("\n".join([*lines, _LEAK_ADVICE.format("MemoryTrace()")]))


def explain_in_layers(error: BaseException, model: Model, meter: LayerMeter) -> None:
    """The same for a loop of the user's, from what was measured up to the error."""
    if _needs_advice(error):
        where = [] if meter.failed_in is None else [f"It ran out in {_title(model, meter.failed_in)}."]
        lines = [
            _figures(),
            _weights(model),
            *where,
            *_largest("so far in this pass", [(model, meter)], 1, 1),
            "What to try: a smaller batch with gradient accumulation, gradient checkpointing, mixed precision, and no "
            "recording of gradients in evaluation.",
            _LEAK_ADVICE.format("fepipe.debug.LeakFinder"),
        ]
        error.add_note("\n".join(lines))


def _figures() -> str:
    usage = memory_usage()
    on_devices = "".join(
        f" {device.name} has {in_units(device.allocated)} allocated"
        + (f" of {in_units(device.reserved)} reserved." if device.reserved else ".")
        for device in usage.devices
    )
    return f"{_HEADLINE} The process holds {in_units(usage.resident)}.{on_devices}"


def _weights(model: Model) -> str:
    size = in_units(bytes_of(backend_of_model(model).models.weights(model).values()))
    return f"The weights of {name_of_model(model)} take {size}; gradients take as much again, and Adam twice as much."


def _title(model: Model, name: str) -> str:
    kind = type(backend_of_model(model).models.layers(model)[name]).__name__
    return f"{name_of_model(model)}.{name}".rstrip(".") + f" ({kind})"


def _estimate(error: BaseException, plan: StepPlan, batch: Keys, epoch: int, size: int) -> list[str]:
    """Measure the layers in a dry run on a few of the samples, and scale up."""
    if plan.backend is None or not plan.models:
        return []
    count = min(size, _DRY_RUN_SAMPLES)
    refused = plan.backend.memory.bytes_refused(error) or 0
    # The system may grant a smaller request that it cannot meet, and then kill the process.
    if size > count and refused * count / size > free_memory() / 4:
        return [f"One tensor of {in_units(refused)} could not be allocated, and is too large even for {count} samples."]

    def first(value: Any) -> object:
        return value[:count] if tuple(getattr(value, "shape", ()))[:1] == (size,) else value

    given = {key: batch[key] for key in plan.inputs}
    few = {key: value[:count] if isinstance(value, list) else map_leaves(first, value) for key, value in given.items()}
    if plan.backend.devices.gpu_count():
        traceback.clear_frames(error.__traceback__)  # They hold the activations that filled the device.
    meters = [(model, LayerMeter(model)) for model in plan.models]
    # Whatever goes wrong in the dry run, the user's own error is the one to raise.
    with suppress(Exception), ExitStack() as stack:
        for _, meter in meters:
            stack.enter_context(meter.measuring())
        try_batch(plan, few, epoch)
    failed = [_title(model, meter.failed_in) for model, meter in meters if meter.failed_in is not None]
    lines = _largest(f"for {size} samples, scaled up from a dry run with {count}", meters, count, size)
    return lines + [f"Even the dry run failed, in {title}." for title in failed]


def _largest(scope: str, meters: Sequence[tuple[Model, LayerMeter]], count: int, size: int) -> list[str]:
    found = [
        (taken * size / count, model, name, meter.latest.outputs[name])
        for model, meter in meters
        for name, taken in meter.latest.sizes.items()
        if taken
    ]
    if not found:
        return []
    lines = [f"The largest activations {scope}, of {in_units(sum(entry[0] for entry in found))} in all:"]
    for taken, model, name, forms in sorted(found, key=lambda entry: -entry[0])[:_MOST_LISTED]:
        scaled = [replace(f, shape=(size, *f.shape[1:])) if f.shape and f.shape[0] == count else f for f in forms]
        lines.append(f"  {in_units(taken):>10}  {_title(model, name)}: {listed(scaled)}")
    return lines
