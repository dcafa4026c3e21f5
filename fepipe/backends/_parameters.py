"""Look at a model's parameters: as their gradients arrive, and in files."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import numpy as np

from fepipe.backends._protocol import Model
from fepipe.backends._registry import adapter, get_backend

# Called with a parameter's name, its value and its dense gradient. The arrays may be the live ones.
Listener = Callable[[str, np.ndarray, np.ndarray], None]


class ParameterAdapter(Protocol):
    def listening(self, model: Model, listener: Listener) -> AbstractContextManager[None]:
        """Within the block, report each parameter in each backward pass that reaches it."""

    def read_arrays(self, path: Path) -> dict[str, np.ndarray]:
        """Return the tensors in one of the framework's own files, with no model and without running code from it."""


def parameters_of(backend_name: str) -> ParameterAdapter:
    return adapter(get_backend(backend_name), "parameters")
