"""Checks of images and series, as the first layers see them: the order of their axes, and their normalisation."""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from fepipe._core.values import is_floats
from fepipe._instrument._events import Subscriber, TensorEvent
from fepipe._instrument._instrumentation import Instrumentation, tapping
from fepipe.backends._hooks import Primitive
from fepipe.backends._protocol import Backend, Tensor
from fepipe.debug._check._findings import Findings, found
from fepipe.debug._check._fitting import is_pretrained
from fepipe.debug._check._probe import FullProbe
from fepipe.debug._check._reading import shared
from fepipe.debug._check._recording import WEIGHTED, Event
from fepipe.debug._check._registry import NotRunError, register_check

_MOST_VALUES = 2**20
_STATISTIC = re.compile(r"(?:running|moving)_(mean|var)")


class _FirstOperand(Subscriber):
    """Keeps what the first primitive with weights is given, so a reshape inside the model has happened."""

    def __init__(self, backend: Backend) -> None:
        self._tensors = backend.tensors
        self.values: np.ndarray | None = None

    def on_primitive(self, primitive: Primitive) -> None:
        if self.values is None and primitive.name in WEIGHTED and primitive.inputs:
            self.values = np.array(self._tensors.to_numpy(primitive.inputs[0][1]), np.float32)


def _first_weighted(probe: FullProbe) -> Event | None:
    return next((event for event in probe.first_run.events if event.name in WEIGHTED and event.call.runs_model), None)


@shared
def _convolved(probe: FullProbe) -> np.ndarray | None:
    """The input of a model that begins with a convolution."""
    first = next((event for event in probe.first_run.events if event.name in WEIGHTED), None)
    if first is None or "conv" not in first.name or not first.call.runs_model:
        return None
    operand = _FirstOperand(probe.backend)
    with Instrumentation(probe.backend).subscribe(operand):
        probe.run()
    return operand.values


def _arranged_inputs(probe: FullProbe, first: Event) -> Iterator[tuple[np.ndarray, int, str | None]]:
    """Yield inputs in which the model tells space or time from channels, with the channels' axis and their key."""
    given = {key: call.inputs[key] for call, key in probe.first_run.model_inputs() if call is first.call}
    floats = {key: values for key, values in given.items() if is_floats(values)}
    if (convolved := _convolved(probe)) is not None:
        key = next((key for key, values in floats.items() if values.size == convolved.size), None)
        yield convolved, probe.backend.tensors.channel_axis, key
        return
    for key, values in floats.items():
        if values.ndim == 3 and np.prod(first.shape[:-1]) == np.prod(values.shape[:-1]):
            yield values, -1, key


def _steps(values: np.ndarray) -> float:
    """Given (sample, ..., channel), multiply the mean squared steps between neighbours along each axis of space."""
    return float(np.prod([np.square(np.diff(values, axis=axis)).mean() for axis in range(1, values.ndim - 1)]))


def _roughness(values: np.ndarray) -> np.ndarray:
    """Say for each axis, that of the channels too, how little neighbours have in common, from near 0 up to 1."""
    space = tuple(range(1, values.ndim - 1))
    values = values - values.mean(space, keepdims=True)
    values /= np.sqrt(np.square(values).mean((0, *space))) + 1e-20
    steps = [np.diff(values, axis=axis) for axis in range(1, values.ndim)]
    return np.array([np.square(each).mean() / 2 if each.size else 1 for each in steps]).clip(0.02, 1)


def _other_readings(values: np.ndarray) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Yield each shape that the samples may have had before a reshape, and what a transpose makes of that."""
    for order in itertools.permutations(range(1, values.ndim)):
        shape = tuple(values.shape[axis] for axis in order)
        if shape != values.shape[1:]:
            yield shape, values.reshape(-1, *shape).transpose(0, *(np.argsort(order) + 1))


@register_check
def input_layout(probe: FullProbe) -> Findings:
    if (first := _first_weighted(probe)) is None:
        return
    for values, axis, key in _arranged_inputs(probe, first):
        if values.ndim == 4 and values.shape[1] == 1 and axis == -1:  # TensorFlow gives a series a height of 1.
            values = values[:, 0]
        values = values[: max(_MOST_VALUES // values[0].size, 2)].astype(np.float32)
        space = np.delete(values.shape, [0, axis])
        if not len(space) or space.min() < 4 or values.size < 1024 or not np.isfinite(values).all():
            continue
        given = np.moveaxis(values, axis, -1)
        others = ((shape, np.moveaxis(other, axis, -1)) for shape, other in _other_readings(values))
        smoother = [(shape, _roughness(other)) for shape, other in others if _steps(other) < 0.5 * _steps(given)]
        own = _roughness(given)
        if axis != -1 and own[-1] < 0.2:  # A reshape would have made the channels of far-apart places.
            continue
        shape, best = min(smoother, key=lambda other: other[1].prod(), default=((), own))
        # The product over all axes stays the same where a reading only swaps them.
        if best.prod() < 0.4 * own.prod() and best[:-1].max() < 0.6:
            evidence = (
                f"The first layer gets samples of {values.shape[1:]}, in which neighbours in space or time have a "
                f"correlation of {1 - own[:-1].mean():.2f}. Read as {shape} and transposed, the same values have "
                f"{1 - best[:-1].mean():.2f}."
            )
            is_sure = len(space) > 1 and best.prod() < 0.25 * own.prod()
            yield found("wrong-layout", evidence, **first.place, key=key, level="error" if is_sure else "warning")


def _statistics_after(probe: FullProbe, first: Event) -> tuple[str, np.ndarray] | None:
    """Return the batch norm that follows the first layer, with its running variances."""
    events = probe.first_run.events
    for event in events[events.index(first) + 1 :]:
        if event.name in WEIGHTED:
            break
        held = probe.backend.models.buffers(probe.layers[event.layer]) if event.layer in probe.layers else {}
        for name, live in held.items():
            if event.layer and (match := _STATISTIC.match(name)) and match[1] == "var":
                return event.layer, np.array(probe.backend.tensors.to_numpy(live), np.float64)
    return None


def _variances_at(probe: FullProbe, layer: str) -> np.ndarray | None:
    seen: list[np.ndarray] = []

    def keep(event: TensorEvent, tensor: Tensor) -> None:
        values = np.moveaxis(probe.backend.tensors.to_numpy(tensor), probe.backend.tensors.channel_axis, -1)
        # Padding makes edges of its own.
        values = values[(slice(None), *(slice(size // 6, size - size // 6) for size in values.shape[1:-1]))]
        seen.append(values.reshape(-1, values.shape[-1]).var(0, dtype=np.float64))

    with tapping(probe.network.models, on_input=keep, layers=[probe.layers[layer]]):
        probe.run()
    return seen[0] if seen else None


@register_check
def input_normalization(probe: FullProbe) -> Findings:
    """A pretrained model's first batch norm remembers how far its inputs used to spread."""
    first, images = _first_weighted(probe), _convolved(probe)
    if first is None or images is None or not is_pretrained(probe):
        return
    if (statistics := _statistics_after(probe, first)) is None:
        raise NotRunError("the pretrained model has no batch norm after its first layer to go by")
    layer, known = statistics
    if (seen := _variances_at(probe, layer)) is None or seen.shape != known.shape:
        raise NotRunError("the input of the first batch norm cannot be seen")
    if np.ptp(known) < 0.5 * known.max():
        raise NotRunError("the running statistics are still near their first values")
    live = known > 1e-3 * np.median(known)
    # Blur lowers, and noise raises, only the channels that look for edges.
    least, most = np.quantile(np.sqrt(seen[live] / known[live]), (0.2, 0.9))
    low, high, expected = images.min(), images.max(), images.std() / max(most, 1e-30)
    # Values from 0 to 1 cannot have a deviation above 0.5. Those of a dull image could, had they been normalised.
    is_unit = low >= 0 and high <= 1 and expected > 0.5
    is_signed = -1 <= low < -0.98 and 0.98 < high <= 1 and most < 0.6
    if least > 3 or most < 0.05 or is_unit or is_signed:
        evidence = (
            f"The first layer gets values from {low:.3g} to {high:.3g}. Its outputs spread "
            f"{least if least > 1 else most:.2g} times as widely as the running statistics of {layer!r} say they did "
            "in pretraining."
        )
        key = next(_arranged_inputs(probe, first))[2]
        yield found("wrong-normalization", evidence, **first.place, key=key)
