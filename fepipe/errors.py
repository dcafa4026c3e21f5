"""The errors and the warning that fepipe raises. Each error is also the built-in type that one would expect."""

import re

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DataError",
    "DisconnectedLossError",
    "DownloadError",
    "ExportError",
    "FepipeError",
    "FepipeWarning",
    "LabelError",
    "MissingFrameworkError",
    "MissingKeyError",
    "NonFiniteError",
    "OutputError",
    "RankError",
    "ShapeError",
    "SpikeError",
    "WorkerError",
]

# Control codes, line separators, marks that reorder text, and the surrogates for bytes that are not text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(name: object) -> str:
    """Write a name as one line of text, with whatever a terminal would obey spelled out as `repr` does."""
    return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], str(name))


def printable_lines(message: object) -> str:
    """Do the same for a whole message, which keeps its breaks and tabs. Give names in it `!r` or `printable`."""
    return re.sub(r"[^\n\t]+", lambda found: printable(found[0]), str(message))


class FepipeError(Exception):
    """The base of every error that fepipe raises itself."""

    def __str__(self) -> str:
        # KeyError would quote the message and escape its line breaks.
        return printable_lines(self.args[0]) if self.args else ""


class ConfigError(FepipeError, ValueError):
    """An argument, or the way that the parts are put together, is wrong."""


class MissingKeyError(FepipeError, KeyError):
    """An op or Trace reads a key that is not there."""


class OutputError(ConfigError):
    """What an op returned does not match its outputs."""


class DisconnectedLossError(ConfigError):
    """A loss does not depend on the model that it should train."""


class DataError(FepipeError, ValueError):
    """A dataset, file, sample or batch cannot be used as it is."""


class ShapeError(DataError):
    """Shapes that must agree do not."""


class LabelError(DataError):
    """A label is not one of the classes."""


class SpikeError(FepipeError, ArithmeticError):
    """SpikeTrace has stopped the run at a jump of the loss. `report` says why it jumped."""

    report: object = None


class NonFiniteError(FepipeError, FloatingPointError):
    """A NaN or an infinity reached a loss, a gradient or the weights."""


class MissingFrameworkError(FepipeError, ImportError):
    """PyTorch or TensorFlow is needed and is not installed."""


class DownloadError(FepipeError, OSError):
    """A dataset could not be fetched."""


class WorkerError(FepipeError, RuntimeError):
    """A worker process stalled, kept dying, or could not be started."""


class RankError(FepipeError, RuntimeError):
    """Another process (rank) of the job has failed, or the processes' weights have drifted apart."""


class CheckpointError(FepipeError, RuntimeError):
    """A stored file cannot be written, read, or applied to this run."""


class ExportError(FepipeError, RuntimeError):
    """A model cannot be turned into a graph, or the graph does not give the model's own results."""


class FepipeWarning(UserWarning):
    """Something is probably wrong, and the run can continue."""
