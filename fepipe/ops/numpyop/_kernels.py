"""The Numba loops behind fusion. Importing this module imports Numba.

An array's first axis has one entry a sample, or one for all. An entry of `rows` or `columns` holds an offset into the
source sample in its low 32 bits. Each bit above marks a rectangle: a pixel is in it if both row and column have it.
"""

import os

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from fepipe._core.files import cache_folder

# Unsigned, like every offset here, so that indexing needs no test for a negative number.
_ONE, _TWO = np.uintp(1), np.uintp(2)
_OFFSET = 2**32 - 1


def _compiled(function):  # type: ignore[no-untyped-def]
    """Compile without fast-math, so that the bits equal NumPy's, and keep the machine code in fepipe's cache."""
    usual = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = os.environ.get("NUMBA_CACHE_DIR") or str(cache_folder() / "kernels")
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # No folder can be written to.
        return numba.njit(nogil=True)(function)
    finally:
        numba.config.CACHE_DIR = usual


@numba.njit(inline="always")
def _own(values, sample):  # type: ignore[no-untyped-def]
    return values[sample if len(values) > 1 else 0]


@numba.njit(inline="always")
def _five(values):  # type: ignore[no-untyped-def]
    """Values in a tuple stay in registers, which lets the loop that uses them be vectorised."""
    return values[0], values[1], values[2], values[3], values[4]


@numba.njit(inline="always")
def _linear(value, term):  # type: ignore[no-untyped-def]
    centre, scale, shift, low, high = term
    value = (value - centre) * scale + shift
    return low if value < low else high if value > high else value


@intrinsic
def _prefetch(_, values, index):  # type: ignore[no-untyped-def]
    """Have the processor start to fetch `values[index]` into its cache."""

    def generate(context, builder, signature, arguments):  # type: ignore[no-untyped-def]
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        place = builder.gep(context.make_array(values)(context, builder, arguments[0]).data, arguments[1:])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.bitcast(place, pointer), flag(0), flag(3), flag(1)])

    return numba.void(values, index), generate


@_compiled
def move_axis(own, other, transposed, picks, mark_outside, mark_all, out):  # type: ignore[no-untyped-def]
    """Pick from the rows or columns `own`, or from `other` for the samples that are transposed."""
    for sample in range(len(out)):
        axis = _own(other, sample) if _own(transposed, sample) else _own(own, sample)
        for place, pick in enumerate(_own(picks, sample)):
            out[sample, place] = axis[pick] | mark_all | (mark_outside if pick < 0 else 0)


@_compiled
def mark_spans(axis, spans, first_mark):  # type: ignore[no-untyped-def]
    """Give each span of (sample, rectangle, 2) its own bit, from `first_mark` upward."""
    for sample in range(len(axis)):
        for number, (start, stop) in enumerate(_own(spans, sample)):
            for place in range(max(start, 0), min(stop, axis.shape[1])):
                axis[sample, place] |= first_mark << number


@_compiled
def scale_tables(tables, terms, chosen, out):  # type: ignore[no-untyped-def]
    """Apply (sample, channel, 5) terms of a `Linear` to (sample, channel, 256) tables. Bytes are rounded."""
    for sample in range(len(out)):
        for channel in range(out.shape[1]):
            table, line = _own(_own(tables, sample), channel), out[sample, channel]
            term = _five(_own(_own(terms, sample), channel))
            if not _own(chosen, sample):
                for n in range(256):
                    line[n] = table[n]
            elif out.itemsize == 1:
                for n in range(256):
                    line[n] = min(max(np.rint(_linear(np.float32(table[n]), term)), np.float32(0)), np.float32(255))
            else:
                for n in range(256):
                    line[n] = _linear(np.float32(table[n]), term)


@_compiled
def chain_tables(first, second, out):  # type: ignore[no-untyped-def]
    for sample in range(len(out)):
        for channel in range(out.shape[1]):
            levels, table = _own(_own(first, sample), channel), _own(_own(second, sample), channel)
            for n in range(256):
                out[sample, channel, n] = table[levels[n]]


@_compiled
def fused_pass(source, starts, rows, columns, tables, terms, switches, paints, out, marks, strides, channels):  # type: ignore[no-untyped-def]
    """Make every output pixel straight from the source. An argument that is None compiles its part away.

    source, out: flat. An output element is at sample * strides[0] + y * strides[1] + x * strides[2] + c * strides[3].
    starts: each sample's offset into the source.
    tables: (sample, channel, 256), looked up with the source's bytes. One channel may serve for all.
    terms, switches: (sample, stage, channel, 5) as in `Linear`, and (sample, stage).
    paints, marks: for each fill, its (sample, fill, channel) value, and the bits of its rectangles.
    """
    height, width = rows.shape[1], np.uintp(columns.shape[1])
    line, offsets = np.empty(width, out.dtype), np.empty(width, np.uintp)
    across, second, third = strides[2], strides[3], strides[3] + strides[3]
    for sample in range(len(starts)):
        own_rows, own_columns = _own(rows, sample), _own(columns, sample)
        later = min(sample + 1, len(starts) - 1)
        later_rows, later_columns = _own(rows, later), _own(columns, later)
        for x in range(width):
            offsets[x] = own_columns[x] & _OFFSET
        if tables is not None:
            table = _own(tables, sample)
            reds, greens, blues = table[0], table[len(table) // 2], table[-1]
        for y in range(height):
            for x in (0, len(offsets) // 2, len(offsets) - 1):  # Shuffled samples are in no cache.
                _prefetch(source, starts[later] + np.uintp((later_rows[y] + later_columns[x]) & _OFFSET))
            origin = starts[sample] + np.uintp(own_rows[y] & _OFFSET)
            target = np.uintp(sample) * strides[0] + np.uintp(y) * strides[1]
            # Colour images go pixel by pixel, which reads each offset once. A fixed stride makes planes faster.
            if tables is not None and channels == 3 and across == 1:
                for x in range(width):
                    pixel, place = origin + offsets[x], target + x
                    red, green, blue = source[pixel], source[pixel + _ONE], source[pixel + _TWO]
                    out[place], out[place + second], out[place + third] = reds[red], greens[green], blues[blue]
                continue
            if channels == 3 and terms is None:
                for x in range(width):
                    pixel, place = origin + offsets[x], target + x * across
                    red, green, blue = source[pixel], source[pixel + _ONE], source[pixel + _TWO]
                    if tables is None:
                        out[place], out[place + second], out[place + third] = red, green, blue
                    else:
                        out[place], out[place + second], out[place + third] = reds[red], greens[green], blues[blue]
                continue
            for channel in range(channels):
                if tables is not None:
                    own = channel if len(table) > 1 else 0
                    for x in range(width):
                        out[target + x * across] = table[own, source[origin + offsets[x]]]
                elif terms is not None:
                    for x in range(width):
                        line[x] = source[origin + offsets[x]]
                    for stage in range(terms.shape[1]):
                        if switches[sample, stage]:
                            term = _five(terms[sample if len(terms) > 1 else 0, stage, channel])
                            for x in range(width):
                                line[x] = _linear(line[x], term)
                    for x in range(width):
                        out[target + x * across] = line[x]
                else:
                    for x in range(width):
                        out[target + x * across] = source[origin + offsets[x]]
                origin, target = origin + _ONE, target + second
        for fill, mark in enumerate(marks):
            count = 0
            for y in range(height):
                if not own_rows[y] & mark:
                    continue
                # Neighbouring rows mostly lie in the same rectangles, and then have the same columns to paint.
                if not count or (own_rows[y] ^ own_rows[y - 1]) & mark:
                    count = 0
                    for x in range(width):
                        offsets[count] = x * across
                        count += (own_rows[y] & own_columns[x] & mark) != 0
                target = np.uintp(sample) * strides[0] + np.uintp(y) * strides[1]
                for channel in range(channels):
                    paint = paints[sample, fill, channel]
                    for n in range(count):
                        out[target + offsets[n]] = paint
                    target += second
