"""Train on PyTorch or TensorFlow, and learn which sample, op and line went wrong."""

import importlib
import os as _os
from typing import TYPE_CHECKING, Any

from fepipe._core import hooks as _hooks

if TYPE_CHECKING:
    from fepipe._core.seeds import SampleRef
    from fepipe._estimator._estimator import Estimator
    from fepipe._estimator._summary import Summary
    from fepipe._export._bare import export_model
    from fepipe._export._export import export
    from fepipe._export._predictor import load
    from fepipe._network._build import build
    from fepipe._network._groups import ParameterGroup
    from fepipe._network._network import Network
    from fepipe._pipeline._op_dataset import OpDataset
    from fepipe._pipeline._pipeline import Pipeline
    from fepipe.backends._determinism import enable_deterministic

__version__ = "0.1.0"
__all__ = [
    "Estimator",
    "Network",
    "OpDataset",
    "ParameterGroup",
    "Pipeline",
    "SampleRef",
    "Summary",
    "build",
    "enable_deterministic",
    "export",
    "export_model",
    "load",
]

# Each part loads on first use, so that a worker or a script that only reads data pays for no more than that.
_MODULES = {
    "Estimator": "_estimator._estimator",
    "Network": "_network._network",
    "OpDataset": "_pipeline._op_dataset",
    "ParameterGroup": "_network._groups",
    "Pipeline": "_pipeline._pipeline",
    "SampleRef": "_core.seeds",
    "Summary": "_estimator._summary",
    "build": "_network._build",
    "enable_deterministic": "backends._determinism",
    "export": "_export._export",
    "export_model": "_export._bare",
    "load": "_export._predictor",
}
_NAMESPACES = (
    "architectures", "backends", "compat", "datasets", "debug", "display", "errors", "ops", "schedule",
    "search", "slicers", "traces",
)  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"fepipe.{_MODULES[name]}"), name)
    if name in _NAMESPACES:
        return importlib.import_module(f"fepipe.{name}")
    raise AttributeError(f"module 'fepipe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_NAMESPACES, "__version__"])


_hooks.EXTRA_TRACES.append(lambda: importlib.import_module("fepipe.traces._automatic").automatic_traces())

if "TF_CONFIG" in _os.environ:
    importlib.import_module("fepipe.backends._collectives").join_with_tensorflow()
