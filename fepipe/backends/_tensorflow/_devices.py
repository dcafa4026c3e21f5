"""TensorFlow's devices."""

import functools
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager

import keras
import numpy as np
import tensorflow as tf

from fepipe._core.no_context import NO_CONTEXT
from fepipe.backends._protocol import Devices
from fepipe.backends._shared import parse_device
from fepipe.backends._tensorflow._shortcuts import constant
from fepipe.backends._tensorflow._tensors import TENSORS


def _why_no_gpu() -> str:
    if not tf.test.is_built_with_cuda():
        return "this build of TensorFlow is for the CPU alone; tensorflow[and-cuda] is needed for an NVIDIA GPU"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    return "TensorFlow finds no NVIDIA driver, or lacks the CUDA libraries of tensorflow[and-cuda]; see nvidia-smi"


class TensorflowDevices(Devices):
    def describe(self) -> list[str]:
        gpus = [f"gpu:{number}: {gpu.name}" for number, gpu in enumerate(tf.config.list_physical_devices("GPU"))]
        return [f"TensorFlow {tf.__version__}, Keras {keras.__version__}", *(gpus or [f"no GPU: {_why_no_gpu()}"])]

    def gpu_count(self) -> int:
        return len(tf.config.list_logical_devices("GPU"))

    @functools.cached_property
    def has_several(self) -> bool:
        return len(tf.config.list_logical_devices()) > 1

    def device(self, name: str | None) -> str:
        number = parse_device(name, self.gpu_count(), _why_no_gpu)
        return "/CPU:0" if number is None else f"/GPU:{number}"

    def is_gpu(self, device: object) -> bool:
        return "GPU" in str(device)

    def on_device(self, device: object) -> AbstractContextManager[object]:
        return tf.device(device) if device and self.has_several else NO_CONTEXT

    def to_device(self, value: object, device: object) -> object:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return constant(value) if value.dtype.kind in "biuf" and value.dtype.isnative else TENSORS.from_numpy(value)
        if isinstance(value, np.generic | str | int | float):
            return tf.constant(value)
        if isinstance(value, list) and value and all(isinstance(item, str | bytes) for item in value):
            return tf.constant(value)
        if isinstance(value, Mapping):
            return {key: self.to_device(item, device) for key, item in value.items()}
        return [self.to_device(item, device) for item in value] if isinstance(value, list | tuple) else value

    def synchronize(self) -> None:
        if self.gpu_count():
            tf.test.experimental.sync_devices()


DEVICES = TensorflowDevices()
