"""Fold a run of steps into one pass from the source array to the output batch.

The pass is bit-identical to the steps run one by one, so it never matters which of the two ran.
"""

import functools
import importlib
import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from fepipe.ops.numpyop._stack import Source, Stack
from fepipe.ops.numpyop._steps import (
    MOST_RECTANGLES,
    ArrayStep,
    Fill,
    IndexMap,
    Linear,
    Pointwise,
    Regroup,
    Reorder,
    for_each,
)

# Loading Numba and a cached kernel takes about this long, so a job that needs less without them never waits for it.
_SECONDS_BEFORE_COMPILING = 0.25
_SMALLEST_SEPARATE_BYTES = 32 * 1024
_BYTE_VALUES = np.arange(256, dtype=np.uint8)[None, None]
_FIRST_MARK = 2**32
_MOST_TABLES = 64
# More channels than this, if they stay last, are faster pixel by pixel.
_MOST_PLANES = 4
# From so many pixels on, it costs less to put a step into a table that is looked up anyway than to compute it.
_PIXELS_WORTH_A_TABLE = 4096
_seconds_without_kernel: defaultdict[tuple[np.dtype, np.dtype], float] = defaultdict(float)
_loading = threading.Lock()


def fuse_always(source: Source, indices: np.ndarray | None, steps: Sequence[ArrayStep], out: np.ndarray) -> None:
    stack = Stack(source, indices)
    remaining = list(steps)
    while remaining:
        program = _Program(stack)
        while remaining and program.absorb(remaining[0]):
            del remaining[0]
        if not program.saves_work:
            for step in program.steps or [remaining.pop(0)]:
                stack = stack.then(step)
        elif remaining:
            stack = Stack(program.run(np.empty((len(stack), *program.shape), program.dtype)))
        else:
            program.run(out)
            return
    stack.write_to(out)


def fuse_when_it_pays(source: Source, indices: np.ndarray | None, steps: Sequence[ArrayStep], out: np.ndarray) -> None:
    """Go step by step until that has cost as much as loading the kernel would, and use the kernel from then on."""
    stack = Stack(source, indices)
    variant = (stack.dtype, out.dtype)
    if _seconds_without_kernel[variant] >= _SECONDS_BEFORE_COMPILING:
        fuse_always(source, indices, steps, out)
        return
    start = time.perf_counter()
    for step in steps:
        stack = stack.then(step)
    stack.write_to(out)
    _seconds_without_kernel[variant] += time.perf_counter() - start


@functools.cache
def _kernels() -> ModuleType:
    with _loading:
        return importlib.import_module("fepipe.ops.numpyop._kernels")


def _plain(values: np.ndarray, dtype: type | None = None) -> np.ndarray:
    """Numba compiles anew for each layout, and for arrays that are read-only."""
    return np.require(values, dtype, ("C", "W"))


def _terms(step: Pointwise) -> np.ndarray:
    """Return the terms of a Linear step as (sample, channel, 5), with one entry where all are the same."""
    given = step.function.terms  # type: ignore[attr-defined]
    samples, _, _, channels = np.broadcast(_BYTE_VALUES[None, ..., :1], *given).shape
    terms = np.empty((samples, 1, 1, channels, 5), np.float32)
    for place, term in enumerate(given):
        terms[..., place] = term
    return terms[:, 0, 0]


def _is_stage(step: Pointwise) -> bool:
    """Tell whether the kernel can compute a step by itself, which is faster than looking it up in a table."""
    return isinstance(step.function, Linear) and step.dtype == np.float32


def _mapped(tables: np.ndarray, step: Pointwise) -> np.ndarray:
    """Apply a step to (sample, channel, 256) tables. It may overwrite them."""
    values = step.of_chosen(tables.swapaxes(1, 2)[:, None])[:, 0].swapaxes(1, 2)
    if step.chosen is None:
        return _plain(values)
    if tables.shape != (shape := (len(step.chosen), *values.shape[1:])) or tables is _BYTE_VALUES:
        tables = np.broadcast_to(tables, shape).copy()
    tables[step.chosen] = values
    return tables


def _chained(levels: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """Join two (sample, channel, 256) tables, of which the first gives bytes."""
    if levels is _BYTE_VALUES or tables is _BYTE_VALUES:
        return tables if levels is _BYTE_VALUES else levels
    out = np.empty(np.broadcast_shapes(levels.shape, tables.shape), f"u{tables.itemsize}")
    _kernels().chain_tables(levels, tables.view(out.dtype), out)
    return out.view(tables.dtype)


class _Program:
    """What a run of steps comes to: where each pixel is read, how its value is mapped, and what is painted over it.

    `rows`, `columns` and the marks of `fills` are as the kernels take them.
    """

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.steps: list[ArrayStep] = []
        self.shape, self.dtype = stack.shape, stack.dtype
        self.channels = stack.channels
        height, width = stack.shape[:2] if len(stack.shape) in (2, 3) else (1, math.prod(stack.shape[:-1]))
        self.rows = np.arange(height, dtype=np.int64)[None] * (width * self.channels)
        self.columns = np.arange(width, dtype=np.int64)[None] * self.channels
        self.pointwise: list[Pointwise] = []
        self.fills: list[tuple[int, np.ndarray]] = []
        self.rectangles = 0
        self.axes: Sequence[int] = (0, 1, 2)
        self.laid_out = False

    @property
    def saves_work(self) -> bool:
        return not all(isinstance(step, Regroup) for step in self.steps)

    def absorb(self, step: ArrayStep) -> bool:
        """Take a step into the program, or tell that it cannot be."""
        shape, dtype = step.output(self.shape, self.dtype)
        if not (math.prod(shape) and math.prod(self.shape) and dtype.isnative and dtype.kind in "biuf"):
            return False
        if not self.dtype.isnative or max(dtype.itemsize, self.dtype.itemsize) > 8:
            return False
        if math.prod(self.stack.shape) >= _FIRST_MARK or self.rectangles + step.rectangles > MOST_RECTANGLES:
            return False
        if isinstance(step, Regroup):
            self.laid_out |= not (self.channels == 1 and shape[:2] == self.shape[:2] and shape[2:] in ((), (1,)))
        elif self.laid_out:
            return False
        elif isinstance(step, Reorder) and len(shape) in (2, 3):
            self.axes = (*step.axes, 2)[:3]
            self.laid_out = True
        elif isinstance(step, IndexMap) and len(shape) in (2, 3):
            self._move(step)
        elif isinstance(step, Fill) and len(shape) in (2, 3):
            self._fill(step)
        elif isinstance(step, Pointwise) and self._can_map(step):
            self.pointwise.append(step)
            self.fills = [(marks, step.on_pixels(paint)) for marks, paint in self.fills]
        else:
            return False
        self.steps.append(step)
        self.shape, self.dtype = shape, dtype
        return True

    def _can_map(self, step: Pointwise) -> bool:
        if self.stack.dtype == np.uint8:
            return self.channels <= _MOST_TABLES or _is_stage(step)
        return _is_stage(step) and self.stack.dtype != np.float16

    def _paint(self, count: int, value: np.ndarray) -> int:
        """Take marks for so many rectangles of one value, and return the first."""
        mark = _FIRST_MARK << self.rectangles
        self.rectangles += count
        paint = np.broadcast_to(value, (1, 1, 1, self.channels)).astype(self.dtype)
        self.fills.append(((mark << count) - mark, paint))
        return mark

    def _fill(self, step: Fill) -> None:
        mark = self._paint(step.rectangles, step.value)
        self.rows, self.columns = (for_each(axis, len(self.stack)).copy() for axis in (self.rows, self.columns))
        _kernels().mark_spans(self.rows, _plain(step.boxes[..., ::2], np.int64), mark)
        _kernels().mark_spans(self.columns, _plain(step.boxes[..., 1::2], np.int64), mark)

    def _move(self, step: IndexMap) -> None:
        # Padding is two rectangles: the rows outside by all columns, and all rows by the columns outside.
        mark = 0 if step.fill is None else self._paint(2, step.fill)
        swaps = np.zeros(1, bool) if step.transposed is None else step.transposed

        def moved(own: np.ndarray, other: np.ndarray, picks: np.ndarray, *marks: int) -> np.ndarray:
            out = np.empty((max(map(len, (own, other, swaps, picks))), picks.shape[1]), np.int64)
            _kernels().move_axis(own, other, swaps, _plain(picks, np.int64), *marks, out)
            return out

        rows = moved(self.rows, self.columns, step.rows, mark, 2 * mark)
        self.rows, self.columns = rows, moved(self.columns, self.rows, step.columns, 2 * mark, mark)

    def _tables(self, steps: Sequence[Pointwise]) -> np.ndarray:
        """A table gains its axes of samples and channels only with a step that depends on them."""
        levels = tables = _BYTE_VALUES
        for number, step in enumerate(steps):
            # A costly function is best run on the bytes themselves, which all samples and channels share.
            to_come = steps[number : number + 1] if step.dtype == np.uint8 else steps[number:]
            if tables.dtype == np.uint8 and not all(isinstance(later.function, Linear) for later in to_come):
                levels, tables = _chained(levels, tables), _BYTE_VALUES
            is_scaling = isinstance(step.function, Linear) and step.dtype == (np.uint8 if step.rounds else np.float32)
            terms = _terms(step) if is_scaling and tables.dtype in (np.uint8, np.float32) else None
            chosen = np.ones(1, bool) if step.chosen is None else step.chosen
            if terms is not None and max(len(tables), len(terms), len(chosen)) > 1:
                shape = np.broadcast_shapes(tables.shape, terms[..., :1].shape, (len(chosen), 1, 1))
                in_place = (tables.shape, tables.dtype) == (shape, step.dtype)
                out = tables if in_place else np.empty(shape, step.dtype)
                _kernels().scale_tables(tables, terms, chosen, in_place, out)
                tables = out
            else:
                tables = _mapped(tables, step)
        return _chained(levels, tables)

    def _stages(self, steps: Sequence[Pointwise]) -> tuple[np.ndarray, np.ndarray]:
        stages = list(map(_terms, steps))
        terms = np.empty((max(map(len, stages)), len(stages), max(stage.shape[1] for stage in stages), 5), np.float32)
        switches = np.empty((len(self.stack), len(stages)), bool)
        for number, (step, stage) in enumerate(zip(steps, stages, strict=True)):
            terms[:, number], switches[:, number] = stage, True if step.chosen is None else step.chosen
        return terms, switches

    def _strides(self) -> np.ndarray:
        sizes = (self.rows.shape[1], self.columns.shape[1], self.channels)
        strides = {axis: math.prod(sizes[later] for later in self.axes[n + 1 :]) for n, axis in enumerate(self.axes)}
        return np.array([math.prod(sizes), strides[0], strides[1], strides[2]], np.uintp)

    def _sources(self) -> list[tuple[np.ndarray, np.ndarray, slice]]:
        """List contiguous arrays to read from, each with the rows to take and the samples that they make."""
        stack = self.stack
        source = stack.source
        if isinstance(source, np.ndarray) and source.flags.c_contiguous and source.flags.aligned:
            return [(source, np.arange(len(stack)) if stack.indices is None else stack.indices, slice(None))]
        if math.prod(stack.shape) * stack.dtype.itemsize >= _SMALLEST_SEPARATE_BYTES:
            first = np.zeros(1, np.intp)
            return [(np.require(image, None, ("C", "A")), first, slice(n, n + 1)) for n, image in enumerate(stack)]
        return [(np.require(stack.array(), None, ("C", "A")), np.arange(len(stack)), slice(None))]

    def run(self, out: np.ndarray) -> np.ndarray:
        by_terms = list(itertools.takewhile(_is_stage, self.pointwise[::-1]))[::-1]
        if len(by_terms) < len(self.pointwise) and self.rows.shape[1] * self.columns.shape[1] >= _PIXELS_WORTH_A_TABLE:
            by_terms = []
        by_table = self.pointwise[: len(self.pointwise) - len(by_terms)]
        # Values that are only moved go as unsigned integers, so one kernel serves every dtype of a size.
        carrier = self.dtype if by_terms else np.dtype(f"u{self.dtype.itemsize}")
        marks = np.array([marks for marks, _ in self.fills], np.int64)
        paints = np.empty((len(self.stack), len(marks), self.channels), self.dtype)
        for number, (_, paint) in enumerate(self.fills):
            paints[:, number] = paint[:, 0, 0]
        tables = self._tables(by_table) if by_table else None
        if tables is not None and not (by_terms and tables.dtype == np.uint8):
            tables = tables.astype(self.dtype, copy=False).view(carrier)
        stages = self._stages(by_terms) if by_terms else (None, None)
        arguments = [self.rows, self.columns, tables, *stages, paints.view(carrier)]
        strides = self._strides()
        size = math.prod(self.stack.shape)
        is_by_pixels = self.channels > _MOST_PLANES and tuple(self.axes) == (0, 1, 2)
        kernel = _kernels().pass_by_pixels if is_by_pixels else _kernels().pass_by_planes
        for source, rows, samples in self._sources():
            flat = np.asarray(source).reshape(-1)
            flat = flat.view(flat.dtype if self.pointwise else carrier)
            flat.flags.writeable = False
            own = [part if part is None or len(part) == 1 else part[samples] for part in arguments]
            target = out[samples].reshape(-1).view(carrier)
            kernel(flat, (rows * size).astype(np.uintp), *own, target, marks, strides, self.channels)
        return out
