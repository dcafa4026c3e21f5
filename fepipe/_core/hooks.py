"""How the layers above the loop reach it without being imported by it."""

from collections.abc import Callable
from typing import Any

# Functions whose Traces join every run.
EXTRA_TRACES: list[Callable[[], list[Any]]] = []
# Functions that another process must call before it unpickles this one's objects. Each is importable by its name,
# and harmless when it is called again.
WORKER_SETUP: list[Callable[[], None]] = []
