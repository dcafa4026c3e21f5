"""Traces watch a run, to measure, adapt, save, log or debug it.

Give them to the Estimator as `traces`. The order of the list does not matter, since a Trace runs after those whose
outputs it reads. They work on both backends, and continue where they were when a run is resumed.

| To | Use |
|---|---|
| score classes | Accuracy, TopKAccuracy, Precision, Recall, F1Score, MCC, AUCScore, ConfusionMatrix |
| score each class in a table | ClassificationReport |
| score masks and boxes | Dice, MeanIoU, MeanAveragePrecision |
| score numbers and text | MAE, RMSE, R2Score, Perplexity, BleuScore |
| use a metric of torchmetrics or Keras | MetricTrace |
| measure and correct overconfidence | CalibrationError, PBMCalibrator |
| adapt the run | LRScheduler, ReduceLROnPlateau, EarlyStopping, FreezeTrace, EMATrace, TerminateOnNaN |
| save and resume | BestModelSaver, ModelSaver, RestoreWizard |
| log | CSVLogger, TensorBoard, MLflow, WandB |
| show pictures | BatchDisplay, GridDisplay, ImageSaver, ImageViewer |
| find faults | CheckTrace, NaNTrace, SpikeTrace, MislabelTrace, DiagnosticsTrace, ReportTrace |

## Metrics

A metric takes the key of the targets first, and then that of the predictions. It adds up over all samples of an
epoch, so the batch size does not change it. It leaves out samples that a filter or `on_error="skip"` drops, steps
beyond `eval_steps_per_epoch`, and steps that NaNTrace skips. With named datasets and `per_ds`, it is also logged for
each dataset, as "accuracy|name". The warm-up tries each metric on one batch, so most errors come before training.
Accuracy says how the metrics of classes read their inputs.

## Which way is better

BestModelSaver, EarlyStopping and ReduceLROnPlateau follow one key. Losses, MAE, RMSE, Perplexity and CalibrationError
are better when lower, and the other metrics when higher. A Trace of your own says which with `direction`. For any
other key, `fit` asks for the direction before it trains. The argument `save_best_mode`, `compare` or `best_mode`
always wins. A key that only batches have, such as a training loss, is averaged over the epoch. NaN is never the best.

## Files of earlier runs

A Trace replaces or deletes only what its own run has written. A run is one call of `fit`, with the `test` after it.
Any other weights, log, picture, report or dump in its way moves into the folder "earlier" beside it, under the time
when it was written: `weights/earlier/20250314-101502_model_best_accuracy.pt`. Nothing empties that folder.

A resumed run continues in its own files, even if another run has used the folder in between. It knows them by their
checksums, which are in `.written` in the RestoreWizard's folder.
"""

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
