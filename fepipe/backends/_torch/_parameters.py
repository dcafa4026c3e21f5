"""PyTorch's `ParameterAdapter`."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fepipe.backends._parameters import Listener
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._torch._backend import BACKEND
from fepipe.backends._torch._models import read_state
from fepipe.errors import CheckpointError


def _array(tensor: Tensor) -> np.ndarray:
    return BACKEND.tensors.to_numpy(BACKEND.dense(tensor.detach()))


@contextmanager
def listening(model: Model, listener: Listener) -> Iterator[None]:
    hooked: set[str] = set()

    def report(name: str, weight: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            listener(name, _array(weight), _array(gradient))

    def hook_new_weights() -> None:
        for name, weight in BACKEND.weights(model).items():
            if name not in hooked and weight.requires_grad and weight.is_floating_point():
                hooked.add(name)
                stack.callback(weight.register_hook(functools.partial(report, name, weight)).remove)

    def forward(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        hook_new_weights()  # Frozen and lazy weights take no hook until they thaw or are made.
        return output

    with ExitStack() as stack, BACKEND.wrapping([(model, forward)]):
        hook_new_weights()
        yield


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    state = read_state(path)
    if not isinstance(state, Mapping):
        raise CheckpointError(f"{path} holds a {type(state).__name__}, not a state dict.")
    inner = (state.get(key) for key in ("model", "state_dict", "model_state_dict"))
    state = next((entry for entry in inner if isinstance(entry, Mapping)), state)
    return {str(name): _array(value) for name, value in state.items() if torch.is_tensor(value)}
