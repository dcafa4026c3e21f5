"""Hold many strings for a while, without one object for each."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

_CHUNKS_A_BLOCK = 16


class Strings:
    """Strings without NUL, added a chunk at a time and read in order."""

    def __init__(self, first: Sequence[str] = ()) -> None:
        self._chunks: list[str] = []
        self._length = 0
        self.extend(first)

    def extend(self, strings: Sequence[str]) -> None:
        if strings:
            self._chunks.append("\0".join(strings))
            self._length += len(strings)

    def blocks(self) -> Iterator[list[str]]:
        for start in range(0, len(self._chunks), _CHUNKS_A_BLOCK):
            yield "\0".join(self._chunks[start : start + _CHUNKS_A_BLOCK]).split("\0")

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.blocks())

    @property
    def last(self) -> str:
        return self._chunks[-1].rpartition("\0")[2]

    def map(self, function: Callable[[str], str]) -> "Strings":
        mapped = Strings()
        for chunk in self._chunks:
            mapped.extend(list(map(function, chunk.split("\0"))))
        return mapped

    def count_distinct(self) -> int:
        return len(np.unique(np.fromiter(map(hash, self), np.int64)))

    def at(self, place: int) -> str:
        """Return one string, at the cost of reading all before it."""
        return next(itertools.islice(self, place, None))
