"""Traces: they watch a run at its batch and epoch events, to measure, save, adapt or debug it."""

from typing import TYPE_CHECKING

from fepipe._core.lazy import on_first_use

if TYPE_CHECKING:
    from fepipe._estimator._data import Data
    from fepipe._estimator._system import System
    from fepipe._estimator._trace import PerDSTrace, Trace, TraceOrder
    from fepipe.traces._adapting import EarlyStopping, LRScheduler, ReduceLROnPlateau, TerminateOnNaN
    from fepipe.traces._bleu import BleuScore
    from fepipe.traces._calibration import CalibrationError, PBMCalibrator
    from fepipe.traces._check import CheckTrace
    from fepipe.traces._classification import (
        MCC,
        Accuracy,
        ClassificationReport,
        ConfusionMatrix,
        F1Score,
        MeanIoU,
        Precision,
        Recall,
    )
    from fepipe.traces._csv_logger import CSVLogger
    from fepipe.traces._detection import MeanAveragePrecision
    from fepipe.traces._diagnostics import DiagnosticsTrace
    from fepipe.traces._ema import EMATrace
    from fepipe.traces._explaining import EigenCAM, GradCAM, Saliency
    from fepipe.traces._freezing import FreezeTrace
    from fepipe.traces._memory import MemoryTrace
    from fepipe.traces._metric_trace import MetricTrace
    from fepipe.traces._mislabels import MislabelTrace
    from fepipe.traces._mlflow import MLflow
    from fepipe.traces._monitor_result import MonitorResult
    from fepipe.traces._nan import NaNTrace
    from fepipe.traces._perplexity import Perplexity
    from fepipe.traces._pictures import BatchDisplay, GridDisplay, ImageSaver, ImageViewer
    from fepipe.traces._profile import ProfileTrace
    from fepipe.traces._ranking import AUCScore
    from fepipe.traces._regression import MAE, RMSE, R2Score
    from fepipe.traces._report import ReportTrace
    from fepipe.traces._restore import RestoreWizard
    from fepipe.traces._saving import BestModelSaver, ModelSaver
    from fepipe.traces._segmentation import Dice
    from fepipe.traces._spike import SpikeTrace
    from fepipe.traces._tensorboard import TensorBoard
    from fepipe.traces._test_report import TestCase, TestReport
    from fepipe.traces._top_k import TopKAccuracy
    from fepipe.traces._traceability import Traceability
    from fepipe.traces._tracking import InstanceTracker, LabelTracker
    from fepipe.traces._wandb import WandB
else:
    __getattr__, __dir__ = on_first_use()

__all__ = [
    "MAE",
    "MCC",
    "RMSE",
    "AUCScore",
    "Accuracy",
    "BatchDisplay",
    "BestModelSaver",
    "BleuScore",
    "CSVLogger",
    "CalibrationError",
    "CheckTrace",
    "ClassificationReport",
    "ConfusionMatrix",
    "Data",
    "DiagnosticsTrace",
    "Dice",
    "EMATrace",
    "EarlyStopping",
    "EigenCAM",
    "F1Score",
    "FreezeTrace",
    "GradCAM",
    "GridDisplay",
    "ImageSaver",
    "ImageViewer",
    "InstanceTracker",
    "LRScheduler",
    "LabelTracker",
    "MLflow",
    "MeanAveragePrecision",
    "MeanIoU",
    "MemoryTrace",
    "MetricTrace",
    "MislabelTrace",
    "ModelSaver",
    "MonitorResult",
    "NaNTrace",
    "PBMCalibrator",
    "PerDSTrace",
    "Perplexity",
    "Precision",
    "ProfileTrace",
    "R2Score",
    "Recall",
    "ReduceLROnPlateau",
    "ReportTrace",
    "RestoreWizard",
    "Saliency",
    "SpikeTrace",
    "System",
    "TensorBoard",
    "TerminateOnNaN",
    "TestCase",
    "TestReport",
    "TopKAccuracy",
    "Trace",
    "TraceOrder",
    "Traceability",
    "WandB",
]
