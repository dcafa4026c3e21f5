"""How the layers above the loop reach it without being imported by it."""

from collections.abc import Callable
from typing import Any

# Functions whose Traces join every run.
EXTRA_TRACES: list[Callable[[], list[Any]]] = []
