"""Running statistics of one tensor, axis by axis. They take the same memory after any number of calls."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from fepipe._core import checks
from fepipe.backends._conversion import to_number
from fepipe.debug._diagnostics._format import format_line
from fepipe.errors import ConfigError, DataError

Vectors = dict[str, np.ndarray]
_OF_VECTORS = ("value", "abs", "max", "min")
_OF_MATRICES = ("abs", "max", "min", "positive", "value", "rms", "rms-sort", "eigs", "stddev")
# Sums are taken in float64, on this many elements at a time, so that a large tensor is never copied whole.
_BLOCK = 2**18


@dataclass(frozen=True)
class TensorDiagnosticOptions:
    """`max_eig_dim` is the longest axis that gets eigenvalues. An axis of length n keeps n x n sums for them."""

    max_eig_dim: int = 512

    def __post_init__(self) -> None:
        checks.whole_number("max_eig_dim", self.max_eig_dim, 0)


def options_from(opts: object) -> TensorDiagnosticOptions:
    if opts is not None and not isinstance(opts, TensorDiagnosticOptions):
        raise ConfigError(f"opts must be a TensorDiagnosticOptions or None, but is {opts!r}.")
    return opts or TensorDiagnosticOptions()


def _blocks(array: np.ndarray, axis: int) -> Iterator[np.ndarray]:
    """Yield all elements, as matrices with one row for each index on the axis."""
    moved = np.moveaxis(np.atleast_2d(array).T if array.ndim == 1 else array, axis, 0)
    longest = 1 + int(np.argmax(moved.shape[1:]))
    for part in np.array_split(moved, min(math.ceil(array.size / _BLOCK), moved.shape[longest]), longest):
        yield np.ascontiguousarray(part, np.float64).reshape(len(moved), -1)


class _Totals:
    """For one axis at one length."""

    def __init__(self, length: int, with_eigs: bool) -> None:
        self.with_eigs = with_eigs
        self.count = self.matrix_calls = self.product_count = 0
        self.mean, self.deviations, self.absolute, self.positive = np.zeros((4, length))
        self.high, self.low = np.full(length, -np.inf), np.full(length, np.inf)
        self.sorted_rms = np.zeros(11)
        self.products: np.ndarray | float = 0.0

    def add(self, array: np.ndarray, axis: int) -> None:
        along = []
        for block in _blocks(array, axis):
            self._add_block(block)
            if array.ndim > 1:
                along.append(np.einsum("ij,ij->j", block, block))
                if self.with_eigs:
                    self.products += block @ block.T
                    self.product_count += block.shape[1]
        if along:
            squares = np.sort(np.concatenate(along))
            places = np.minimum(np.arange(11) * len(squares) // 10, len(squares) - 1)
            self.sorted_rms += np.sqrt(squares[places] / len(self.mean))
            self.matrix_calls += 1

    def _add_block(self, block: np.ndarray) -> None:
        # Deviations are merged about each block's own mean. A sum of plain squares would cancel.
        added = block.shape[1]
        share = added / (self.count + added)
        mean = block.mean(axis=1)
        centred = block - mean[:, None]
        shift = mean - self.mean
        self.deviations += np.einsum("ij,ij->i", centred, centred) + shift * shift * self.count * share
        self.mean = np.where(np.isfinite(shift), self.mean + shift * share, self.mean + mean)
        self.count += added
        self.absolute += np.abs(block).sum(axis=1)
        self.positive += (block > 0).sum(axis=1)
        self.high = np.maximum(self.high, block.max(axis=1))
        self.low = np.minimum(self.low, block.min(axis=1))

    def vectors(self) -> Vectors:
        absolute = self.absolute / self.count
        variance = self.deviations / self.count
        found = {
            "abs": absolute,
            "max": self.high,
            "min": self.low,
            "positive": self.positive / self.count,
            "value": self.mean,
            "rms": np.where(np.isinf(absolute), np.inf, np.sqrt(variance + self.mean**2)),
            "stddev": np.sqrt(variance),
        }
        return found | ({"rms-sort": self.sorted_rms / self.matrix_calls} if self.matrix_calls else {})

    def eigs(self) -> np.ndarray:
        if not np.isfinite(self.products).all():
            return np.full(len(self.mean), np.nan)
        roots: np.ndarray = np.sqrt(np.abs(np.linalg.eigvalsh(self.products / self.product_count)))
        return roots


class TensorDiagnostic:
    """The statistics of a tensor that is seen many times, as an array or as either framework's tensor."""

    def __init__(self, opts: TensorDiagnosticOptions | None, name: str) -> None:
        self.opts = options_from(opts)
        self.name = name
        self.class_name: str | None = None
        self._axes: list[dict[int, _Totals]] = []

    def accumulate(self, x: object, class_name: str | None = None) -> None:
        """Add one value of the tensor. A scalar counts as a vector of length 1, and an empty tensor as nothing."""
        array = np.atleast_1d(to_number(x[0] if isinstance(x, tuple) and len(x) == 1 else x))
        if not np.can_cast(array.dtype, np.float64):
            raise DataError(f"{self.name} must hold real numbers to have statistics, but holds {array.dtype}.")
        self.class_name = class_name or self.class_name
        if not array.size:
            return
        for axis, length in enumerate(array.shape):
            if axis == len(self._axes):
                self._axes.append({})
            lengths = self._axes[axis]
            if length not in lengths:
                for earlier in lengths.values():
                    earlier.with_eigs = False
                    earlier.products = 0.0
                lengths[length] = _Totals(length, not lengths and length <= self.opts.max_eig_dim)
            with np.errstate(all="ignore"):
                lengths[length].add(array, axis)

    def _parts(self, axis: int, eigs: bool) -> dict[str, list[np.ndarray]]:
        """Return each statistic, in the dump's order, as one vector for each length that the axis took."""
        totals = list(self._axes[axis].values())
        with np.errstate(all="ignore"):
            found = [each.vectors() for each in totals]
            if eigs and totals[0].with_eigs and totals[0].product_count:
                found[0]["eigs"] = totals[0].eigs()
        order = _OF_MATRICES if len(self._axes) > 1 else _OF_VECTORS
        return {name: parts for name in order if (parts := [each[name] for each in found if name in each])}

    def statistics(self, *, eigs: bool = True) -> dict[int, Vectors]:
        """Return `{axis: {statistic: vector}}`."""
        return {
            axis: {name: np.concatenate(parts) for name, parts in self._parts(axis, eigs).items()}
            for axis in range(len(self._axes))
        }

    def rms(self) -> float:
        """Return the root mean square of every element seen."""
        totals = list(self._axes[0].values())
        with np.errstate(all="ignore"):
            squares = sum(np.square(each.vectors()["rms"]).sum() * each.count for each in totals)
        return math.sqrt(squares / sum(each.count * len(each.mean) for each in totals))

    def print_diagnostics(self, file: IO[str] | None = None) -> dict[int, Vectors]:
        """Write the tensor's lines of the dump, and return its statistics."""
        statistics: dict[int, Vectors] = {}
        for axis in range(len(self._axes)):
            for name, parts in self._parts(axis, True).items():
                print(format_line(self.name, self.class_name, axis, name, parts), end="", file=file)
                statistics.setdefault(axis, {})[name] = np.concatenate(parts)
        return statistics
