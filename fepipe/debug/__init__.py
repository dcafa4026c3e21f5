"""Tools that find what is wrong with a run. Those that take a model work in any training loop."""

from typing import TYPE_CHECKING

from fepipe._core.lazy import on_first_use

if TYPE_CHECKING:
    from fepipe._instrument._events import Subscriber
    from fepipe.debug._check._findings import CheckResult, Finding
    from fepipe.debug._check._loop_watch import watch_loop
    from fepipe.debug._check._registry import Probe, register_check
    from fepipe.debug._check._running import check
    from fepipe.debug._diagnostics._health import DiagnosticsSummary
    from fepipe.debug._diagnostics._hooks import maybe_register_inf_check_hooks, register_inf_check_hooks
    from fepipe.debug._diagnostics._model import (
        ModelDiagnostic,
        attach_diagnostics,
        load_diagnostics,
        maybe_attach_diagnostics,
    )
    from fepipe.debug._diagnostics._statistics import TensorDiagnostic, TensorDiagnosticOptions
    from fepipe.debug._diff._diff import DiffResult, diff, record
    from fepipe.debug._gradient_check import GradientCheck, check_gradients
    from fepipe.debug._memory._allocations import allocations
    from fepipe.debug._memory._leaks import LeakFinder
    from fepipe.debug._memory._usage import memory_usage
    from fepipe.debug._nan._capsules import replay
    from fepipe.debug._nan._checked import checked, synchronous_kernels
    from fepipe.debug._nan._detector import NaNDetector, NaNFinding
    from fepipe.debug._nan._report import NaNReport
    from fepipe.debug._op_check._check_op import OpCheck, check_op
    from fepipe.debug._past._batch_at import batch_at
    from fepipe.debug._report._page import report
    from fepipe.debug._saliency import SaliencyNet
    from fepipe.debug._speed._model_profiler import ModelProfiler
    from fepipe.debug._speed._profile import Profile
    from fepipe.debug._speed._timer import Timer
    from fepipe.debug._spikes._report import SpikeReport
    from fepipe.debug._stepper import debug_model
    from fepipe.debug._structure._summaries import graph, summarize
    from fepipe.debug._trace_level import trace_level
    from fepipe.debug._watch._result import WatchResult
    from fepipe.debug._watch._watch import watch
else:
    __getattr__, __dir__ = on_first_use()

__all__ = [
    "CheckResult",
    "DiagnosticsSummary",
    "DiffResult",
    "Finding",
    "GradientCheck",
    "LeakFinder",
    "ModelDiagnostic",
    "ModelProfiler",
    "NaNDetector",
    "NaNFinding",
    "NaNReport",
    "OpCheck",
    "Probe",
    "Profile",
    "SaliencyNet",
    "SpikeReport",
    "Subscriber",
    "TensorDiagnostic",
    "TensorDiagnosticOptions",
    "Timer",
    "WatchResult",
    "allocations",
    "attach_diagnostics",
    "batch_at",
    "check",
    "check_gradients",
    "check_op",
    "checked",
    "debug_model",
    "diff",
    "graph",
    "load_diagnostics",
    "maybe_attach_diagnostics",
    "maybe_register_inf_check_hooks",
    "memory_usage",
    "record",
    "register_check",
    "register_inf_check_hooks",
    "replay",
    "report",
    "summarize",
    "synchronous_kernels",
    "trace_level",
    "watch",
    "watch_loop",
]
