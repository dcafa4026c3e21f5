"""Counter-based random numbers: a draw is a hash of its rng key and its number, whatever the order or batching."""

import functools
import hashlib
import math
import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

Shape = tuple[int, ...]
_MASK = 2**64 - 1
_MOST_SHARED = 64
# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
_STRIDE, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def derive_key(*parts: str | int) -> int:
    """Make an rng key from a tuple. Unlike a sum, (1, 0) and (0, 1) have nothing in common."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def scramble(values: np.ndarray) -> np.ndarray:
    values = (values ^ (values >> 30)) * _FIRST
    values = (values ^ (values >> 27)) * _SECOND
    return np.asarray(values ^ (values >> 31))


def derive_keys(rng_key: int | np.ndarray, numbers: ArrayLike) -> np.ndarray:
    """Return the rng keys that lie below `rng_key` under these numbers."""
    return scramble((np.atleast_1d(numbers).astype(np.uint64) + 1) * _STRIDE + rng_key)


def permutation(rng_key: int, length: int) -> np.ndarray:
    """Shuffle range(length), the same way on every NumPy version."""
    return np.argsort(derive_keys(rng_key, np.arange(length)))


def _bits(rng_keys: np.ndarray, call: int, shape: Shape) -> np.ndarray:
    start = rng_keys + (call * _STRIDE << 32 & _MASK)
    if not shape:
        return scramble(start)
    return derive_keys(start[:, None], np.arange(math.prod(shape))).reshape(len(start), *shape)


class _Tally(threading.local):
    draws = 0


# How many draws this thread has made, by which a Cache tells that an op is random.
tally = _Tally()


class Draws:
    """One op's random numbers for several samples. Every result has a leading axis with one entry a sample.

    A sample's numbers depend only on its rng key and on how many calls came before, so code must make the same
    calls whichever samples share the batch.
    """

    def __init__(self, rng_keys: np.ndarray, few_bits: Callable[[int, Shape], np.ndarray] | None = None) -> None:
        self.rng_keys = rng_keys
        self._calls = 0
        # Samples of different sizes go one at a time, and a few numbers for all cost little more than for one.
        self._few_bits = few_bits or functools.cache(functools.partial(_bits, rng_keys))

    def __len__(self) -> int:
        return len(self.rng_keys)

    def again(self) -> "Draws":
        """Return draws that repeat these from the start."""
        return self.of(slice(None))

    def of(self, samples: np.ndarray | slice) -> "Draws":
        """Return the draws of some of the samples, from the start."""
        return type(self)(self.rng_keys[samples], lambda call, shape: self._few_bits(call, shape)[samples])

    def bits(self, *shape: int) -> np.ndarray:
        self._calls += 1
        tally.draws += 1
        is_few = math.prod(shape) <= _MOST_SHARED
        return self._few_bits(self._calls, shape) if is_few else _bits(self.rng_keys, self._calls, shape)

    def random(self, *shape: int) -> np.ndarray:
        """Draw floats in [0, 1)."""
        return np.asarray((self.bits(*shape) >> 11) * 2.0**-53)

    def uniform(self, low: ArrayLike, high: ArrayLike, *shape: int) -> np.ndarray:
        return np.asarray(low + np.subtract(high, low) * self.random(*shape))

    def integers(self, low: ArrayLike, high: ArrayLike, *shape: int) -> np.ndarray:
        """Draw whole numbers from `low` to `high`, both included."""
        return np.asarray(low + ((np.subtract(high, low) + 1) * self.random(*shape)).astype(np.int64))

    def permutation(self, length: int) -> np.ndarray:
        return np.argsort(self.bits(length), axis=1)

    def generators(self) -> list[np.random.Generator]:
        """Return a NumPy generator for each sample, for noise the size of an image."""
        return [np.random.Generator(np.random.SFC64(seed)) for seed in self.bits().tolist()]


class Middle(Draws):
    """Draws that all give the middle of their range, and the lower of two whole numbers that share it."""

    def random(self, *shape: int) -> np.ndarray:
        return np.full((len(self), *shape), 0.5 - 2.0**-40)
