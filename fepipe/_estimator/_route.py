"""The way that a run has come through its training data, as far as its seed does not tell without running the ops."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field

import numpy as np

from fepipe._core.values import Keys
from fepipe._pipeline._iterator import IteratorState
from fepipe._pipeline._opening import Opener
from fepipe._pipeline._request import Request
from fepipe._pipeline._sources import is_loader, is_sequential
from fepipe._pipeline._visits import LoadedBatch

_MOST_BOOKMARKS = 256
_ROWS_SUMMED = 4


def checksums(batch: Keys) -> dict[str, int]:
    """Tell batches apart by the shape and a few rows of each array."""
    return {
        key: zlib.crc32(value[:: max(len(value) // _ROWS_SUMMED, 1)].tobytes(), zlib.crc32(repr(value.shape).encode()))
        for key, value in batch.items()
        if isinstance(key, str) and isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf"
    }


@dataclass
class Leg:
    """One dataset's batches in one epoch. A resumed run begins a new one.

    Attributes:
        first: how many batches the run had before it, and `skipped` how many of those this dataset gave in this epoch.
        share: the rank that noted it, and how many there were.
        checksums: those of its first batch.
    """

    epoch: int
    ds_id: str
    first: int
    skipped: int = 0
    share: Sequence[int] | None = None
    checksums: dict[str, int] = field(default_factory=dict)


class Route:
    """It grows by a Leg for each epoch and dataset.

    Attributes:
        bookmarks: by a number of batches, the state from which the data went on. They thin out as the run grows.
        updates: in a run by steps, the batches that ended an update, as runs of (first, last, stride).
    """

    def __init__(self) -> None:
        self.seed: int | None = None
        self.legs: list[Leg] = []
        self.bookmarks: dict[int, IteratorState] = {}
        self.updates: list[list[int]] = []
        self._stride = 1
        self._request: Request | None = None
        self._takes_bookmarks = False

    def wants(self, request: Request, in_run: int) -> bool:
        """Tell whether there is anything to note of the batch that follows so many."""
        return request is not self._request or in_run % self._stride == 0

    def note_batch(
        self, opener: Opener, request: Request, batch: LoadedBatch, state: IteratorState | None, in_run: int, own: int
    ) -> None:
        """The batch follows `state`, and so many others in the run and of its own dataset's epoch."""
        if request is not self._request:
            self._request, self.seed = request, opener.seed
            source = opener.source(request)
            self._takes_bookmarks = request.share is None and not (is_loader(source) or is_sequential(source))
            marks = checksums(batch.data) if batch.size else {}
            self.legs.append(Leg(request.epoch, request.ds_id, in_run, own, request.share, marks))
        if in_run % self._stride == 0 and state is not None and self._takes_bookmarks:
            self.bookmarks[in_run] = state
            if len(self.bookmarks) > _MOST_BOOKMARKS:
                self._stride *= 2
                self.bookmarks = {at: kept for at, kept in self.bookmarks.items() if at % self._stride == 0}

    def note_update(self, batches: int) -> None:
        _, last, stride = self.updates[-1] if self.updates else (0, 0, 0)
        if batches - last == stride:
            self.updates[-1][1] = batches
        else:
            self.updates.append([batches, batches, batches - last])

    def as_text(self) -> str:
        """One text is stored much faster than thousands of numbers."""
        parts = self.seed, list(map(astuple, self.legs)), list(self.bookmarks.items()), self.updates, self._stride
        return json.dumps(parts, default=int, separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str | None) -> "Route":
        route = cls()
        if text is not None:
            route.seed, legs, bookmarks, route.updates, route._stride = json.loads(text)
            route.legs, route.bookmarks = [Leg(*leg) for leg in legs], dict(bookmarks)
        return route
