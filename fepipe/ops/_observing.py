"""The one observation point, and the observers that any layer may need."""

import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from fepipe.ops._runner import Node

Lane = tuple[int, int]


@dataclass(frozen=True)
class Part:
    """A stretch of work that an observer can watch.

    Attributes:
        kind: "numpyop", "tensorop", "forward", "backward", "update", "data", "transfer", "graph" or "trace".
    """

    kind: str
    name: str


class Observer(Protocol):
    """Parts nest: a wrapped op runs inside its wrapper's part."""

    def watch(self, part: Part, node: "Node | None" = None, store: Any = None) -> AbstractContextManager[Any]: ...


class Observers:
    """Several observers as one."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers

    @contextmanager
    def watch(self, part: Part, node: "Node | None" = None, store: Any = None) -> Iterator[None]:
        with ExitStack() as stack:
            for observer in self._observers:
                stack.enter_context(observer.watch(part, node, store))
            yield


def this_lane() -> Lane:
    return os.getpid(), threading.get_native_id()


class Span(NamedTuple):
    """One run of a part. `own` is its seconds less those of the parts inside it, and `lane` is (process, thread)."""

    part: Part
    start: float
    end: float
    own: float
    visits: int
    lane: Lane


class Stopwatch:
    """An observer that notes when each part ran. `settle` is called at the end of each, to wait for a device."""

    def __init__(self, settle: Callable[[], None] | None = None) -> None:
        self.spans: list[Span] = []
        self._settle = settle
        self._inner = 0.0

    @contextmanager
    def watch(self, part: Part, node: "Node | None" = None, store: Any = None) -> Iterator[None]:
        outer, self._inner, start = self._inner, 0.0, time.perf_counter()
        try:
            yield
        finally:
            if self._settle is not None:
                self._settle()
            end = time.perf_counter()
            visits = len(store) if part.kind == "numpyop" and store is not None else 1
            self.spans.append(Span(part, start, end, end - start - self._inner, visits, this_lane()))
            self._inner = outer + end - start

    def add(self, other: "Stopwatch") -> None:
        self.spans += other.spans

    def totals(self) -> tuple[defaultdict[Part, float], Counter[Part]]:
        """Return each part's own seconds, and its visits."""
        seconds: defaultdict[Part, float] = defaultdict(float)
        visits: Counter[Part] = Counter()
        for span in self.spans:
            seconds[span.part] += span.own
            visits[span.part] += span.visits
        return seconds, visits
