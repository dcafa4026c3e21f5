"""PyTorch's devices."""

import itertools
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from fepipe._core.cluster import this_rank
from fepipe._core.no_context import NO_CONTEXT
from fepipe._core.values import NUMERIC_KINDS, map_leaves
from fepipe.backends._protocol import Devices, Model, Tensor
from fepipe.backends._shared import parse_device
from fepipe.backends._torch._tensors import TENSORS
from fepipe.backends._torch._transfers import CPU, gpus_in_use, is_cuda, moved

_ARRAYS = (np.ndarray, np.generic)


def _why_no_gpu() -> str:
    if torch.backends.mps.is_available():
        return "ranks cannot exchange gradients on Apple's GPU"
    if not torch.backends.cuda.is_built():
        return "this build of PyTorch is for the CPU alone; a CUDA build is needed for an NVIDIA GPU"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    return f"PyTorch is built for CUDA {torch.version.cuda}, but finds no GPU with a driver for it; see nvidia-smi"


class TorchDevices(Devices):
    def describe(self) -> list[str]:
        lines = [f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads"]
        if torch.cuda.is_available():
            return [*lines, *(f"cuda:{n}: {torch.cuda.get_device_name(n)}" for n in range(self.gpu_count()))]
        return [*lines, "mps: Apple GPU" if torch.backends.mps.is_available() else f"no GPU: {_why_no_gpu()}"]

    def gpu_count(self) -> int:
        if torch.cuda.is_available():
            return int(torch.cuda.device_count())
        return int(torch.backends.mps.is_available() and this_rank().count == 1)

    def device(self, name: str | None) -> torch.device:
        number = parse_device(name, self.gpu_count(), _why_no_gpu)
        return CPU if number is None else torch.device("cuda" if torch.cuda.is_available() else "mps", number)

    def device_of(self, model: Model) -> torch.device:
        return next((tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())), None)

    def is_gpu(self, device: torch.device) -> bool:
        return bool(device.type != "cpu")

    def shares_arrays(self, device: torch.device) -> bool:
        return not self.is_gpu(device)

    def on_device(self, device: torch.device) -> AbstractContextManager[object]:
        """Make a bare "cuda" mean this device."""
        is_other = is_cuda(device) and device.index != torch.cuda.current_device()
        return torch.cuda.device(device) if is_other else NO_CONTEXT

    def to_device(self, value: object, device: torch.device) -> Any:
        if isinstance(value, _ARRAYS) and value.dtype.kind in NUMERIC_KINDS:
            value = TENSORS.from_numpy(np.asarray(value))
            if device == CPU:
                return value
        elif not isinstance(value, torch.Tensor):
            nested = isinstance(value, Mapping | list | tuple)
            return map_leaves(lambda leaf: self.to_device(leaf, device), value) if nested else value
        return value if device is None else moved(value, device)

    def to_host(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def synchronize(self) -> None:
        for number in gpus_in_use():
            torch.cuda.synchronize(number)
        if torch.backends.mps.is_available():
            torch.mps.synchronize()


DEVICES = TorchDevices()
