"""Time and memory by layer, in any training loop."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from fepipe._core import checks
from fepipe._core.blame import counted, warn
from fepipe.backends._protocol import Model
from fepipe.debug._listing import Form, Tabular, TextTable, in_units, listed
from fepipe.debug._memory._out_of_memory import explain_in_layers
from fepipe.debug._speed._layer_meter import LayerMeter
from fepipe.debug._structure._layer_flow import depth_of
from fepipe.debug._structure._model_summary import ModelSummary, name_of_model
from fepipe.errors import ConfigError


@dataclass(frozen=True)
class LayerProfile:
    """One layer in one pass. Every figure is its own, without the layers inside it, so each column adds up.

    Attributes:
        name: its dotted name, or the model's own.
        calls: how often it runs in a pass.
        forward_seconds: the mean of the passes.
        activation_bytes: the new memory behind its outputs in the largest pass. A view or in-place result has none.
    """

    name: str
    kind: str
    depth: int
    calls: int
    outputs: list[Form]
    parameters: int
    forward_seconds: float
    backward_seconds: float
    activation_bytes: int

    @property
    def seconds(self) -> float:
        """Forward and backward together."""
        return self.forward_seconds + self.backward_seconds


class ModelProfiler(Tabular):
    """Measure each layer's time and memory: run some steps in `with ModelProfiler(model) as profiler:`, and print it.

    Each row has a layer's output, parameters, forward and backward time, and activation memory. Every figure is the
    layer's own, so the columns add up. A container's row is the code between its layers.

    - Times are means over the passes. The first pass is left out if there are more. Compiled code runs eagerly in the
      block, so the times are those of unfused layers.
    - Activation memory leaves out the tensors inside a layer; `allocations` has those.
    - The loss's backward time goes to the model's own row. Layers that run again for gradient checkpointing count as
      backward time.
    - On Keras, the time of a `tf.custom_gradient` may go to a layer that runs beside it, and the profiler keeps the
      tensors of one pass alive.
    - An out-of-memory error that leaves the block gains the activations so far, and the layer that was running.

    Args:
        model: a torch or Keras model.
        depth: how many levels of layers to tell apart; by default all. With 1, each top-level block is one row.
    """

    def __init__(self, model: Model, *, depth: int | None = None) -> None:
        self._model = model
        self._depth = None if depth is None else checks.whole_number("depth", depth)
        self._meter = LayerMeter(model, self._depth or math.inf)
        self._block = ExitStack()

    def __enter__(self) -> Self:
        if self._meter.is_measuring:
            raise ConfigError("This ModelProfiler is already measuring. Leave its block before entering it again.")
        self._block.enter_context(self._meter.measuring())
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        self._block.close()
        if error is not None:
            explain_in_layers(error, self._model, self._meter)
        elif self._meter.was_traced or not self.passes:
            seen = "ran in a graph, where its layers cannot be seen" if self._meter.was_traced else "did not run"
            warn(
                f"ModelProfiler: {name_of_model(self._model)} {seen}. Call the model inside the block, and not "
                "through a concrete function; for fit, pass eager=True."
            )

    @property
    def passes(self) -> int:
        """How many forward passes the means are taken over."""
        return self._meter.passes

    @property
    def layers(self) -> list[LayerProfile]:
        """Every layer once, the model itself first."""
        meter = self._meter
        summary = ModelSummary(self._model, None, self._depth)
        largest = meter.largest
        return [
            LayerProfile(
                layer.name or summary.name,
                layer.kind,
                depth_of(layer.name),
                largest.calls[layer.name],
                largest.outputs.get(layer.name, []),
                layer.parameters,
                meter.seconds.get((layer.name, "forward"), 0) / max(meter.passes, 1),
                meter.seconds.get((layer.name, "backward"), 0) / max(meter.backward_passes, 1),
                largest.sizes[layer.name],
            )
            for layer in summary.layers
        ]

    @property
    def total(self) -> LayerProfile:
        """The sums over all layers."""
        layers = self.layers
        figures = ("parameters", "forward_seconds", "backward_seconds", "activation_bytes")
        sums = {figure: sum(getattr(layer, figure) for layer in layers) for figure in figures}
        return LayerProfile("total", "", 0, layers[0].calls, [], **sums)

    @property
    def slowest(self) -> LayerProfile:
        """The layer with the most time of its own, forward and backward."""
        return max(self.layers, key=lambda layer: layer.seconds)

    def tables(self) -> list[TextTable]:
        layers = self.layers
        total = self.total
        rows = [
            [
                "  " * layer.depth + layer.name,
                f"{layer.kind} ({layer.calls} calls)" if layer.calls > 1 and layer is not total else layer.kind,
                listed(layer.outputs),
                f"{layer.parameters:,}" if layer.parameters else "",
                f"{layer.forward_seconds * 1e3:.3f}",
                f"{layer.backward_seconds * 1e3:.3f}",
                f"{layer.seconds / (total.seconds or 1):.0%}",
                in_units(layer.activation_bytes or None),
            ]
            for layer in (*layers, total)
        ]
        header = ["layer", "type", "output", "parameters", "forward ms", "backward ms", "share", "activations"]
        title = f"{layers[0].name}, mean of {counted(self.passes, 'pass')}"
        notes = []
        if total.seconds:
            slowest = self.slowest
            largest = max(layers, key=lambda layer: layer.activation_bytes)
            notes.append(
                f"Slowest: {slowest.name} ({slowest.kind}), {slowest.seconds / total.seconds:.0%} of the time. "
                f"Largest activation: {largest.name}, {in_units(largest.activation_bytes)}."
            )
        return [TextTable(title, header, rows, range(3, 8), notes)]
