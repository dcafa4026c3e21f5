"""Traces: they watch a run at its batch and epoch events, to measure, save, adapt or debug it."""

from fepipe._estimator._data import Data
from fepipe._estimator._system import System
from fepipe._estimator._trace import PerDSTrace, Trace
from fepipe.traces._classification import Accuracy

__all__ = [
    "Accuracy",
    "Data",
    "PerDSTrace",
    "System",
    "Trace",
]
