"""Tensor statistics and the check for non-finite values, as Traces."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.files import PathLike, path_argument
from fepipe._core.keys import Names
from fepipe._estimator._data import Data
from fepipe._estimator._trace import Trace, TraceOrder
from fepipe._instrument._events import Subscriber
from fepipe._instrument._layers import backend_of_models
from fepipe.backends._built import built
from fepipe.backends._conversion import to_number
from fepipe.backends._protocol import Model
from fepipe.debug._diagnostics._health import DiagnosticsSummary
from fepipe.debug._diagnostics._hooks import InfCheck, ModelListener, is_switched_on
from fepipe.debug._diagnostics._model import ModelDiagnostic
from fepipe.debug._diagnostics._statistics import TensorDiagnosticOptions
from fepipe.errors import ConfigError
from fepipe.traces._own_files import OwnFiles


class _EagerSteps(Subscriber):
    needs_eager = True


class _HookingTrace(Trace):
    """Has its hooks on for single steps, which run eagerly."""

    # The hooks come off before any other Trace can run the step again, as NaNTrace does.
    run_order = TraceOrder.HOOKS
    needs_whole_models = True

    def on_prepare(self, cleanup: ExitStack) -> None:
        self._this_step = cleanup.enter_context(ExitStack())

    def _hook_this_step(self, hooks: ModelListener) -> None:
        self._this_step.enter_context(hooks.attach())
        self._this_step.enter_context(self.system.instrumentation.subscribe(_EagerSteps()))

    def on_batch_end(self, data: Data) -> None:
        self._this_step.close()

    def on_end(self, data: Data) -> None:
        self._this_step.close()


class DiagnosticsTrace(_HookingTrace):
    """Find the layers that are dead, saturated, exploding or starved of gradient.

    For a few steps it collects statistics of every layer's output, its gradient and every parameter, and then prints a
    `DiagnosticsSummary`. Float16's loss scale is divided out. `ModelDiagnostic` tells the cost and the dump's format.

    Two environment variables do the like for any Estimator, with no change to its script. `0`, `false`, `no`, `off` and
    an empty value leave them off.

    - `DUMP_DIAGNOSTICS=1` collects five steps, prints the dump, writes the summary to standard error, and stops.
    - `INF_CHECK=1` logs each output and gradient that is not finite, in the order in which they arise.

    Args:
        model: one model or a list. By default, all of the Network's.
        steps: how many steps to collect. A shorter run is reported at its end.
        start: how many steps to let pass first.
        output_file: where to write the dump, or "-" to print it. By default only the summary is printed.
        stop: end the run once the steps are collected.
        max_eig_dim: the longest axis that gets eigenvalues.
        mode: of these, the first that runs is collected.

    Attributes:
        diagnostics: the ModelDiagnostic of the latest run that it collected from, or None.
        summary: its DiagnosticsSummary, once the steps are collected.
    """

    rank_zero_only = may_stop_training = True

    def __init__(
        self,
        model: Model | Sequence[Model] | None = None,
        *,
        steps: int = 5,
        start: int = 0,
        output_file: PathLike | None = None,
        stop: bool = False,
        max_eig_dim: int = 512,
        mode: Names = "train",
        ds_id: Names = None,
    ) -> None:
        super().__init__(mode=mode, ds_id=ds_id)
        self._models = None if model is None else backend_of_models(model)[1]
        self.steps = checks.whole_number("steps", steps)
        self.start = checks.whole_number("start", start, 0)
        self.output_file = output_file if output_file in (None, "-") else path_argument("output_file", output_file)
        self.stop = checks.flag("stop", stop)
        self._options = TensorDiagnosticOptions(max_eig_dim)
        self.diagnostics: ModelDiagnostic | None = None
        self.summary: DiagnosticsSummary | None = None
        self._files = OwnFiles()

    def on_begin(self, data: Data) -> None:
        models = self._models or self.system.network.models
        if not models:
            raise ConfigError("Tensor diagnostics need a model, and the Network has none. Add a ModelOp.")
        self._collector: ModelDiagnostic | None = ModelDiagnostic(models, self._options)
        self._steps_begun = 0
        self._is_within_step = False
        self._watched_mode = ""

    def on_batch_begin(self, data: Data) -> None:
        self._watched_mode = self._watched_mode or self.system.mode
        if self._collector is None or self.system.mode != self._watched_mode:
            return
        self._steps_begun += not self._is_within_step
        if self._steps_begun > self.start:
            self._collector.loss_scales = {
                id(model): float(to_number(scaler.scale))
                for model in self.system.network.models
                if (scaler := built(model).loss_scaler)
            }
            self._hook_this_step(self._collector)

    def on_batch_end(self, data: Data) -> None:
        super().on_batch_end(data)
        if self._collector is None or self.system.mode != self._watched_mode:
            return
        self._is_within_step = self.system.mode == "train" and not self.system.progress.ends_step
        if self._steps_begun == self.start + self.steps and not self._is_within_step:
            self._report(self._collector)
            if self.stop:
                self.system.stop_training = True

    def on_end(self, data: Data) -> None:
        super().on_end(data)
        if self._collector is not None and self._steps_begun > self.start:
            self._report(self._collector)
        elif self._collector is not None and self.system.failure is None:
            warn(f"DiagnosticsTrace collected nothing: start is {self.start}, and it saw {self._steps_begun} steps.")

    def _report(self, collected: ModelDiagnostic) -> None:
        self._collector = None
        self.diagnostics = collected
        self.summary = collected.summary()
        if isinstance(self.output_file, Path):
            self._files.begin(self.system)
            with self._files.writing(self.output_file.resolve()):
                collected.print_diagnostics(self.output_file)
        elif self.output_file == "-":
            collected.print_diagnostics()
        print(
            f"Diagnostics of {self._watched_mode} steps {self.start + 1} to {self._steps_begun}:\n{self.summary}",
            # A printed dump is usually sent to a file, and the summary should still be seen.
            file=sys.stderr if self.output_file == "-" else sys.stdout,
        )


class _InfCheckTrace(_HookingTrace):
    def on_batch_begin(self, data: Data) -> None:
        system = self.system
        if system.network.models:
            heading = f"INF_CHECK: {system.mode} batch {system.batch_idx} of epoch {system.epoch_idx}"
            self._hook_this_step(InfCheck(system.network.models, heading))


def switched_on() -> list[Trace]:
    """Return the Traces that the environment asks for."""
    traces: list[Trace] = [_InfCheckTrace()] if is_switched_on("INF_CHECK") else []
    if is_switched_on("DUMP_DIAGNOSTICS"):
        traces.append(DiagnosticsTrace(output_file="-", stop=True, mode=None))
    return traces
