"""Judge from the statistics which layers look unhealthy."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fepipe._core.table import format_table
from fepipe.backends._protocol import Layer
from fepipe.debug._diagnostics._statistics import TensorDiagnostic
from fepipe.debug._listing import Preformatted

_LIMITS = {"tanh": (-1, 1), "softsign": (-1, 1), "sigmoid": (0, 1), "hardsigmoid": (0, 1)}
_NEAR_A_LIMIT = 0.025
_MOST = 0.6
_LARGE_OUTPUT, _LARGE_GRADIENT = 1e4, 1e2
_SMALL_BESIDE_OTHERS = 1e-4
_SMALL_BESIDE_WEIGHT = 1e-3
_NO_EFFECT = 1e-8
_ADVICE = {
    "exploding": "lower the learning rate, scale the inputs, or clip the gradients",
    "dead": "lower the learning rate, check the biases, or use a leaky activation",
    "saturated": "scale down its inputs or the weights before it, or add normalisation",
    "starved": "look for dead or saturated layers after it, or add normalisation or skip connections",
}


@dataclass(frozen=True)
class LayerFinding:
    """One layer that looks unhealthy.

    Attributes:
        problem: "exploding", "dead", "saturated" or "starved".
        severity: from 0 to 1, among findings of the same problem.
    """

    layer: str
    problem: str
    severity: float
    evidence: str

    @property
    def advice(self) -> str:
        """What to try."""
        return _ADVICE[self.problem]


@dataclass(frozen=True)
class LayerStatistics:
    """A layer's output and the gradient for it, over all calls. `None` stands for what was not seen or does not apply.

    Attributes:
        dead: the share of its units that were never positive and passed nothing on.
        saturated: the share of a bounded activation's values that lay at a limit.
    """

    layer: str
    type: str
    output_rms: float
    gradient_rms: float | None
    dead: float | None
    saturated: float | None


@dataclass(frozen=True)
class DiagnosticsSummary(Preformatted):
    """The layers that look unhealthy, as `findings`, and each layer's figures in running order, as `layers`.

    Findings are ranked as below, since a dead or saturated layer starves those before it. They are hints: a confident
    final sigmoid is saturated too.

    - Exploding: an output's RMS is over 1e4, a parameter's gradient's is over 100, or either is not finite.
    - Dead: over 60% of its units were always 0, or always negative with no gradient.
    - Saturated: over 60% of a tanh's, sigmoid's or softsign's values lie within 2.5% of its range from a limit. It must
      be a layer, or a Keras layer's `activation`.
    - Starved: a weight matrix's gradient is under 1e-4 of the model's largest and 1e-3 of the weights, or under 1e-8 of
      the weights.
    """

    findings: list[LayerFinding]
    layers: list[LayerStatistics]

    def __str__(self) -> str:
        if not self.layers:
            return "No layer has run while the diagnostics were attached."
        if not self.findings:
            verdict = "No layer looks dead, saturated, exploding or starved."
            unseen = all(row.gradient_rms is None for row in self.layers)
            return f"{verdict} No gradient was seen." if unseen else verdict
        rows = [(each.layer, each.problem, each.evidence) for each in self.findings]
        advice = {each.problem: f"If {each.problem}: {each.advice}." for each in self.findings}
        return "\n".join([format_table(("layer", "looks", "evidence"), rows), *advice.values()])


def _activation_of(layer: Layer) -> str:
    """A Keras layer may hold its activation, where any other is named after it."""
    return getattr(getattr(layer, "activation", None), "__name__", type(layer).__name__).lower().replace("_", "")


class LayerWatch:
    """What is kept about one output of a layer, beyond the dump's statistics."""

    def __init__(self, layer: Layer, output: TensorDiagnostic, has_weights: bool, channels_first: bool) -> None:
        self.output = output
        self.type = type(layer).__name__
        self.gradient: TensorDiagnostic | None = None
        self._limits = _LIMITS.get(_activation_of(layer))
        # Pooling, dropout and containers would only repeat what the layer before them shows.
        self._has_units = has_weights or "relu" in _activation_of(layer)
        self._channels_first = channels_first
        self._at_a_limit = self._elements = 0

    def see(self, array: np.ndarray) -> None:
        if self._limits is not None:
            low, high = self._limits
            margin = (high - low) * _NEAR_A_LIMIT
            self._at_a_limit += int(np.count_nonzero((array < low + margin) | (array > high - margin)))
            self._elements += array.size

    def _dead_share(self) -> float | None:
        output = self.output.statistics(eigs=False)
        if not self._has_units or len(output) < 2:
            return None
        is_sequence = len(output) == 3 and not re.search("Conv|BatchNorm|InstanceNorm|GroupNorm", self.type)
        axis = 1 if self._channels_first and not is_sequence else len(output) - 1
        silent = output[axis]["abs"] == 0
        # A ReLU that is a function has no output to look at, but it stops the gradient of the units that it silences.
        gradient = self.gradient.statistics(eigs=False).get(axis) if self.gradient else None
        if gradient is not None and gradient["abs"].shape == silent.shape:
            is_telling = gradient["abs"].any() or (output[0]["max"] < 0).all()
            silent |= (output[axis]["max"] < 0) & (gradient["abs"] == 0) & is_telling
        return float(silent.mean())

    def statistics(self, name: str) -> LayerStatistics:
        saturated = self._at_a_limit / self._elements if self._elements else None
        gradient = self.gradient.rms() if self.gradient else None
        return LayerStatistics(name, self.type, self.output.rms(), gradient, self._dead_share(), saturated)


def _orders_beyond(ratio: float) -> float:
    """Turn how many times a threshold is passed into a severity."""
    return 1 - 1 / (1 + math.log10(ratio)) if math.isfinite(ratio) else 1.0


def _too_large(layer: str, what: str, rms: float, limit: float) -> Iterator[LayerFinding]:
    if not rms <= limit:
        evidence = f"{what} has RMS {rms:.3g}" if math.isfinite(rms) else f"{what} holds NaN or infinity"
        yield LayerFinding(layer, "exploding", _orders_beyond(rms / limit), evidence)


def _of_outputs(row: LayerStatistics) -> Iterator[LayerFinding]:
    yield from _too_large(row.layer, "its output", row.output_rms, _LARGE_OUTPUT)
    if row.dead is not None and row.dead > _MOST:
        yield LayerFinding(row.layer, "dead", row.dead, f"{row.dead:.0%} of its units were never active")
    if row.saturated is not None and row.saturated > _MOST:
        yield LayerFinding(row.layer, "saturated", row.saturated, f"{row.saturated:.0%} of its values lie at a limit")


def _of_weights(weights: Mapping[str, tuple[TensorDiagnostic, TensorDiagnostic]]) -> Iterator[LayerFinding]:
    sizes = {name: (value.rms(), gradient.rms()) for name, (value, gradient) in weights.items()}
    best = max((gradient for _, gradient in sizes.values() if math.isfinite(gradient)), default=0.0)
    for name, (value, gradient) in sizes.items():
        layer, _, own = name.rpartition(".")
        layer = layer or name
        yield from _too_large(layer, f"the gradient of its {own}", gradient, _LARGE_GRADIENT)
        least = max(min(best * _SMALL_BESIDE_OTHERS, value * _SMALL_BESIDE_WEIGHT), value * _NO_EFFECT)
        # A bias ahead of a normalisation rightly gets no gradient, so vectors are left out.
        if gradient < least and len(weights[name][0].statistics(eigs=False)) > 1:
            evidence = f"the gradient of its {own} has RMS {gradient:.3g}; the model's largest is {best:.3g}"
            yield LayerFinding(layer, "starved", _orders_beyond(least / gradient) if gradient else 1.0, evidence)


def summarize_layers(
    layers: Mapping[str, LayerWatch],
    containers: set[str],
    weights: Mapping[str, tuple[TensorDiagnostic, TensorDiagnostic]],
) -> DiagnosticsSummary:
    """Rank causes ahead of their effects: a dead or saturated layer starves those before it."""
    rows = [watch.statistics(name) for name, watch in layers.items()]
    found = [finding for row in rows if row.layer not in containers for finding in _of_outputs(row)]
    worst: dict[tuple[str, str], LayerFinding] = {}
    for finding in sorted([*found, *_of_weights(weights)], key=lambda f: (list(_ADVICE).index(f.problem), -f.severity)):
        worst.setdefault((finding.layer, finding.problem), finding)
    return DiagnosticsSummary(list(worst.values()), rows)
