"""PyTorch runs a step as it is. Only its models are compiled."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch

from fepipe._core.stateful import Attributes, preserved
from fepipe._core.store import Shard
from fepipe.backends._protocol import Graphs, Model, Tensor
from fepipe.backends._python_state import PythonState
from fepipe.backends._torch import _shards as shards
from fepipe.backends._torch._models import MODELS
from fepipe.backends._torch._tensors import TENSORS
from fepipe.backends._torch._transfers import CPU

T = TypeVar("T")


class TorchGraphs(Graphs):
    def variable(self, value: np.ndarray, device: torch.device) -> Tensor:
        return torch.tensor(value, device=device)

    def zeros_like(self, weight: Tensor, dtype: str, device: torch.device) -> Tensor:
        if shards.is_sharded(weight):
            return torch.zeros_like(weight, dtype=getattr(torch, dtype))
        return torch.zeros(weight.shape, dtype=getattr(torch, dtype), device=device)

    def tally(self, value: np.ndarray, device: torch.device) -> Tensor:
        return torch.tensor(value, device=CPU)

    def assign(self, variable: Tensor, value: Tensor) -> None:
        if shards.is_sharded(variable):
            value = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
            value = value.rows if isinstance(value, Shard) else shards.local(shards.sharded_like(value, variable))
            variable = shards.local(variable)
        variable.data.copy_(value.detach() if torch.is_tensor(value) else TENSORS.constant(value, variable))

    def add_scaled(self, variable: Tensor, value: Tensor, factor: Tensor) -> None:
        variable.data.add_(value.detach(), alpha=factor.item())

    def clear(self, variable: Tensor) -> None:
        variable.data.zero_()

    def compile(
        self, step: Callable[..., T], models: Sequence[Model], optimise: bool, state: PythonState
    ) -> Callable[..., T] | None:
        if not optimise:
            return None
        callers = {model: torch.compile(model) for model in models}

        def compiled(*arguments: object) -> T:
            with preserved(Attributes(MODELS, "callers")):
                MODELS.callers = callers
                return step(*arguments)

        return compiled
