"""The op that applies a calibrator."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fepipe._core import calibration, checks, store
from fepipe._core.files import PathLike, path_argument
from fepipe._core.keys import Names
from fepipe.errors import CheckpointError
from fepipe.ops._common import pair_keys
from fepipe.ops._op import State
from fepipe.ops.numpyop._base import NumpyOp


@functools.lru_cache(8)
def _loaded(path: Path, version: object) -> Any:
    return store.load(path, calibration.KIND)


class Calibrate(NumpyOp):
    """Turn predictions into calibrated probabilities, among a Network's `pops`.

    Args:
        calibration_fn: a function of a batch's array, or the file that PBMCalibrator saves. The file need not exist
            before the op first runs, and is read again when it changes. A pickle raises an error.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        calibration_fn: PathLike | Callable[[np.ndarray], np.ndarray],
        mode: Names = ("test", "infer"),
        ds_id: Names = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        pair_keys(self)
        self.calibration_fn: Any = calibration_fn
        if isinstance(calibration_fn, str | os.PathLike):
            self.calibration_fn = path_argument("calibration_fn", calibration_fn)
        elif not isinstance(calibration_fn, Mapping):
            checks.function("calibration_fn", calibration_fn)

    def forward(self, data: list[np.ndarray], state: State) -> list[np.ndarray]:
        return [batch[0] for batch in self.forward_batch([np.asarray(scores)[None] for scores in data], state)]

    def forward_batch(self, data: list[np.ndarray], state: State) -> list[np.ndarray]:
        calibrator = self._calibrator()
        apply = calibrator if callable(calibrator) else functools.partial(calibration.calibrated, calibrator)
        return [apply(np.asarray(scores)) for scores in data]

    def _calibrator(self) -> Any:
        if not isinstance(path := self.calibration_fn, Path):
            return path
        if not path.is_file():
            raise CheckpointError(f"There is no calibrator at {path}. Fit first, with PBMCalibrator(save_path=...).")
        return _loaded(path, (path.stat().st_ino, path.stat().st_ctime_ns))

    def whole_arguments(self) -> Any:
        """An exported model holds the calibrator itself, and not its path."""
        return (self.inputs, self.outputs, self._calibrator()), {}
