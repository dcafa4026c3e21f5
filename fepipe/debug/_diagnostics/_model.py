"""The statistics of a whole model, in any training loop."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from fepipe._core import checks, store
from fepipe._core.blame import warn
from fepipe._core.files import PathLike
from fepipe._instrument._events import TensorEvent
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._registry import backend_of_model
from fepipe.debug._diagnostics._format import write_text
from fepipe.debug._diagnostics._health import DiagnosticsSummary, LayerWatch, summarize_layers
from fepipe.debug._diagnostics._hooks import ModelListener, is_switched_on
from fepipe.debug._diagnostics._statistics import TensorDiagnostic, TensorDiagnosticOptions, Vectors, options_from

Statistics = dict[str, dict[int, Vectors]]
Target = PathLike | IO[str] | None
_KIND = "file of diagnostics"


class ModelDiagnostic(ModelListener):
    """Collects statistics of every output, gradient and parameter, until `remove` or the end of a `with` block.

    Memory does not grow with the steps, but a watched step is slow: the sums are taken in float64 on the CPU. On
    TensorFlow it runs eagerly, which may round differently from a graph, and `GradientTape.gradient` is wrapped.

    The dump is in the text format of nndiagnostics 0.1.9, and `fepipe diagnostics` makes reports from it:

        module=enc.fc.output, type=Linear, dim=1, size=3, rms [0.61 0.58 0.7], norm=1.1, mean=0.63, rms=0.632

    Tensors are `LAYER.output`, `LAYER.grad` (for that output), `PARAMETER.param_value` and `PARAMETER.param_grad`. The
    model itself is `<top-level>`; with several models, each name begins with its model's. Nested tuples, lists and
    dicts are recorded too. A line holds one statistic for each index on one axis, over all other axes and all steps. A
    long vector is shown as 11 percentiles.

    | Statistic | Meaning |
    |---|---|
    | `value`, `abs`, `rms`, `stddev` | mean, mean absolute value, root mean square, standard deviation |
    | `max`, `min`, `positive` | the extremes, and the share above 0 |
    | `rms-sort` | percentiles of the RMS along the axis |
    | `eigs` | roots of the eigenvalues of the uncentred covariance, for an axis of one length up to `max_eig_dim` |

    Unlike in nndiagnostics, vectors are NumPy arrays, `save` writes fepipe's stored format, and `type=` is the bare
    class name. NaN, half precision, in-place layers, sparse gradients and outputs whose rank changes all work.

    Attributes:
        diagnostics: each tensor's TensorDiagnostic, by its name in the dump.
        loss_scales: what each model's loss is multiplied by under float16, by its `id`. Gradients are divided by it.
    """

    def __init__(self, model: Model | Sequence[Model], opts: TensorDiagnosticOptions | None = None) -> None:
        super().__init__(model)
        self.opts = options_from(opts)
        self.diagnostics: dict[str, TensorDiagnostic] = {}
        self._layers: dict[str, LayerWatch] = {}
        self._containers: set[str] = set()
        self._weights: dict[str, tuple[TensorDiagnostic, TensorDiagnostic]] = {}
        self.loss_scales: dict[int, float] = {}
        self._first_step: int | None = None

    def _add(self, name: str, array: np.ndarray, class_name: str | None = None) -> TensorDiagnostic:
        if name not in self.diagnostics:
            self.diagnostics[name] = TensorDiagnostic(self.opts, name)
        self.diagnostics[name].accumulate(array, class_name)
        return self.diagnostics[name]

    def _unscaled(self, model: Model, gradient: np.ndarray) -> np.ndarray:
        return gradient / np.float64(self.loss_scales[id(model)]) if id(model) in self.loss_scales else gradient

    def _on_layer(self, model: Model, name: str, kind: str, event: TensorEvent, tensor: Tensor) -> None:
        array = self._backend.tensors.to_numpy(self._backend.autodiff.dense(tensor))
        if not array.size:
            return
        layer = event.layer
        place = "" if event.is_alone else event.place
        array = self._unscaled(model, array) if kind == "grad" else array
        diagnostic = self._add(f"{name}.{kind}{place}", array, type(layer).__name__)
        if kind == "grad":
            self._layers[name + place].gradient = diagnostic
            return
        if name + place not in self._layers:
            is_container = len(self._backend.models.layers(layer)) > 1
            has_weights = not is_container and bool(self._backend.models.weights(layer))
            data_format = getattr(layer, "data_format", "")
            channels_first = self._backend.tensors.channel_axis == 1 or data_format == "channels_first"
            self._layers[name + place] = LayerWatch(layer, diagnostic, has_weights, channels_first)
            if is_container:
                self._containers.add(name + place)
        self._layers[name + place].see(array)

    def _on_parameter(self, model: Model, name: str, value: np.ndarray, gradient: np.ndarray) -> None:
        if value.size:
            gradient = self._unscaled(model, gradient)
            self._weights[name] = self._add(f"{name}.param_value", value), self._add(f"{name}.param_grad", gradient)

    def statistics(self) -> Statistics:
        """Return `{tensor name: {axis: {statistic: vector}}}`."""
        return {name: self.diagnostics[name].statistics() for name in sorted(self.diagnostics)}

    def summary(self) -> DiagnosticsSummary:
        """Rank the layers that look exploding, dead, saturated or starved of gradient."""
        return summarize_layers(self._layers, self._containers, self._weights)

    def should_stop(self, step: int, stop_after_steps: int = 5) -> bool:
        """Tell whether this many steps have run, counting from the first `step` given since the last dump."""
        checks.whole_number("stop_after_steps", stop_after_steps)
        self._first_step = step if self._first_step is None else self._first_step
        return step + 1 >= self._first_step + stop_after_steps

    def print_diagnostics(self, output_file: Target = None) -> Statistics:
        """Write the dump to a path, an open file or the standard output, and return the statistics."""
        if not self.diagnostics:
            warn("The dump is empty, since the model has not run while the diagnostics were attached.")
        self._first_step = None
        dump = io.StringIO()
        statistics = {name: self.diagnostics[name].print_diagnostics(dump) for name in sorted(self.diagnostics)}
        write_text(dump.getvalue(), output_file)
        return statistics

    print = print_diagnostics

    def save(self, path: PathLike, output_file: Target = None) -> Path:
        """Write the dump, and store the statistics at `path` for `load_diagnostics`."""
        store.save(path, self.print_diagnostics(output_file), _KIND)
        return Path(path)


def load_diagnostics(path: PathLike) -> Statistics:
    """Read the statistics that `ModelDiagnostic.save` stored."""
    statistics: Statistics = store.load(Path(path).expanduser(), _KIND)
    return statistics


def attach_diagnostics(model: Model, opts: TensorDiagnosticOptions | None = None) -> ModelDiagnostic:
    """Start collecting statistics from a torch or Keras model, in any training loop. Its results do not change.

    Run a few steps inside `with attach_diagnostics(model) as diagnostics:`, and then print `diagnostics.summary()`.
    """
    return ModelDiagnostic(model, opts).attach()


def maybe_attach_diagnostics(model: Model, max_eig_dim: int = 512, ddp_unwrap: bool = True) -> ModelDiagnostic | None:
    """Call `attach_diagnostics` if the environment variable DUMP_DIAGNOSTICS is on.

    Args:
        ddp_unwrap: look at `model.module`, where that is a model, as in DistributedDataParallel.
    """
    opts = TensorDiagnosticOptions(max_eig_dim)
    if not is_switched_on("DUMP_DIAGNOSTICS"):
        return None
    unwrap = ddp_unwrap and backend_of_model(model).models.is_model(getattr(model, "module", None))
    return attach_diagnostics(model.module if unwrap else model, opts)
