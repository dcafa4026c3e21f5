"""What `with pipeline(mode) as loader` gives."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from fepipe._pipeline._passes import Deliveries, Pass


class Loader:
    """One epoch of batches. Each iteration starts it again, and `len` counts its batches before any filter."""

    def __init__(self, passes: Sequence[Pass], stop_helpers: Callable[[], None]) -> None:
        self._passes = passes
        self._stop_helpers = stop_helpers
        self._open: weakref.WeakSet[Deliveries] = weakref.WeakSet()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for deliveries in list(self._open):
            deliveries.close()
        if kind is not None and kind is not GeneratorExit:
            self._stop_helpers()

    def __len__(self) -> int:
        counts = [source.steps() for source in self._passes]
        if None in counts:
            raise TypeError("This loader does not know its length.")
        return sum(count or 0 for count in counts)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for source in self._passes:
            deliveries = source.deliveries()
            self._open.add(deliveries)
            try:
                for delivery in deliveries:
                    yield delivery.data
            except (Exception, KeyboardInterrupt):
                self._stop_helpers()
                raise
