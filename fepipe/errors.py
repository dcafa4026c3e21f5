"""The errors and the warning that fepipe raises. Each error is also the built-in type that one would expect."""

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DataError",
    "DisconnectedLossError",
    "DownloadError",
    "FepipeError",
    "FepipeWarning",
    "LabelError",
    "MissingFrameworkError",
    "MissingKeyError",
    "NonFiniteError",
    "OutputError",
    "RankError",
    "ShapeError",
    "WorkerError",
]


class FepipeError(Exception):
    """The base of every error that fepipe raises itself."""

    def __str__(self) -> str:
        # KeyError would quote the message and escape its line breaks.
        return str(self.args[0]) if self.args else ""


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


class NonFiniteError(FepipeError, FloatingPointError):
    """A NaN or an infinity reached a loss, a gradient or the weights."""


class MissingFrameworkError(FepipeError, ImportError):
    """PyTorch or TensorFlow is needed and is not installed."""


class DownloadError(FepipeError, OSError):
    """A dataset could not be fetched."""


class WorkerError(FepipeError, RuntimeError):
    """A worker process stalled, kept dying, or could not be started."""


class RankError(FepipeError, RuntimeError):
    """Another rank of the job has failed, or the ranks' weights have drifted apart."""


class CheckpointError(FepipeError, RuntimeError):
    """A stored file cannot be written, read, or applied to this run."""


class FepipeWarning(UserWarning):
    """Something is probably wrong, and the run can go on."""
