"""Float64 for a while, on PyTorch."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from fepipe.backends._protocol import Backend, Model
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
                if tensor.is_floating_point():
                    stack.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = tensor.data.to(torch.float64, copy=True)
        yield
