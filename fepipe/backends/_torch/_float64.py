"""Float64 for a while, on PyTorch."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from fepipe.backends._built import built, is_built
from fepipe.backends._protocol import Backend, Model
from fepipe.backends._torch._devices import CPU, WITHOUT_FLOAT64
from fepipe.errors import ConfigError


@contextmanager
def in_float64(backend: Backend, models: Sequence[Model]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        for model in models:
            for tensor in (*model.parameters(), *model.buffers()):
                if torch.nn.parameter.is_lazy(tensor):
                    raise ConfigError(f"{type(model).__name__} has not made its weights yet. Call it once first.")
                device = CPU if tensor.device.type in WITHOUT_FLOAT64 else tensor.device
                if tensor.is_floating_point() or device != tensor.device:
                    stack.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = tensor.data.to(device, copy=True)
                    tensor.data = tensor.data.double() if tensor.is_floating_point() else tensor.data
            if is_built(model) and (settings := built(model)).device.type in WITHOUT_FLOAT64:
                stack.callback(setattr, settings, "device", settings.device)
                settings.device = CPU
        yield
