"""Train on PyTorch or TensorFlow from one definition, and learn which sample, op and line went wrong."""

import importlib
import os
from typing import Any

from fepipe._core.seeds import SampleRef
from fepipe._estimator._estimator import Estimator
from fepipe._estimator._summary import Summary
from fepipe._estimator._trace import EXTRA_TRACES as _EXTRA_TRACES
from fepipe._estimator._trace import Trace as _Trace
from fepipe._network._build import build
from fepipe._network._network import Network
from fepipe._pipeline._pipeline import Pipeline
from fepipe.backends._determinism import enable_deterministic

__version__ = "0.1.0"
__all__ = ["Estimator", "Network", "Pipeline", "SampleRef", "Summary", "build", "enable_deterministic"]


def __getattr__(name: str) -> Any:
    if name in ("architectures", "debug", "display", "traces"):
        return importlib.import_module(f"fepipe.{name}")
    raise AttributeError(f"module 'fepipe' has no attribute {name!r}")


def _diagnostic_traces() -> list[Any]:
    if not (os.environ.get("DUMP_DIAGNOSTICS") or os.environ.get("INF_CHECK")):
        return []
    return importlib.import_module("fepipe.traces._diagnostics").switched_on()


_EXTRA_TRACES.append(_diagnostic_traces)


class _OutOfMemoryAdvice(_Trace):
    """It stands here so that `debug` is imported only when a run has failed."""

    def on_end(self, data: Any) -> None:
        if self.system._failure is not None:
            self._on_failure(self.system._failure)

    def _on_failure(self, error: BaseException) -> None:
        importlib.import_module("fepipe.debug._out_of_memory").explain(error)


_EXTRA_TRACES.append(lambda: [_OutOfMemoryAdvice()])
