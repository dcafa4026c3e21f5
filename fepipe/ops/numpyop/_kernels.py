"""The Numba loops behind fusion. Importing this module imports Numba.

An array's first axis has one entry a sample, or one for all. An entry of `rows` or `columns` holds an offset into the
source sample in its low 32 bits. Each bit above marks a rectangle: a pixel is in it if both row and column have it.
"""

import os
import sys

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from fepipe._core.files import cache_folder

# Unsigned, like every offset here, so that indexing needs no test for a negative number.
_ONE, _TWO, _THREE = np.uintp(1), np.uintp(2), np.uintp(3)
_OFFSET = 2**32 - 1
# Rows are made in blocks of about so many pixels, which stay in the processor's first cache.
_BLOCK = 1024
_SPAN = 128
_IS_LITTLE_ENDIAN = sys.byteorder == "little"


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


@intrinsic
def _word(_, values, index):  # type: ignore[no-untyped-def]
    """Read the four bytes from `values[index]` on as one number."""

    def generate(context, builder, signature, arguments):  # type: ignore[no-untyped-def]
        place = builder.gep(context.make_array(values)(context, builder, arguments[0]).data, arguments[1:])
        return builder.load(builder.bitcast(place, ir.IntType(32).as_pointer()), align=1)

    return numba.uint32(values, index), generate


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
def scale_tables(tables, terms, chosen, in_place, out):  # type: ignore[no-untyped-def]
    """Apply (sample, channel, 5) terms of a `Linear` to (sample, channel, 256) tables. Bytes are rounded."""
    table = np.empty(256, tables.dtype)  # A loop whose input may be its output is not vectorised.
    for sample in range(len(out)):
        if in_place and not _own(chosen, sample):
            continue
        for channel in range(out.shape[1]):
            given, line = _own(_own(tables, sample), channel), out[sample, channel]
            for n in range(256):
                table[n] = given[n]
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


@numba.njit(inline="always")
def _paint(out, start, strides, rows, columns, marks, paints, places):  # type: ignore[no-untyped-def]
    """Paint the rectangles of the sample that begins at `start`. `places` is room for a number for each column."""
    for fill in range(len(marks)):
        mark, count = marks[fill], 0
        for y in range(len(rows)):
            if not rows[y] & mark:
                continue
            # Neighbouring rows mostly lie in the same rectangles, and then have the same columns to paint.
            if not count or (rows[y] ^ rows[y - 1]) & mark:
                count = 0
                for x in range(len(columns)):
                    places[count] = np.uintp(x) * strides[2]
                    count += (rows[y] & columns[x] & mark) != 0
            target = start + np.uintp(y) * strides[1]
            for channel in range(paints.shape[1]):
                paint = paints[fill, channel]
                for n in range(count):
                    out[target + places[n]] = paint
                target += strides[3]


@_compiled
def pass_by_planes(source, starts, rows, columns, tables, terms, switches, paints, out, marks, strides, channels):  # type: ignore[no-untyped-def]
    """Make every output pixel straight from the source. An argument that is None compiles its part away.

    A block of pixels is gathered first. All later loops then run over plain lines, and so are vectorised.

    source, out: flat. An output element is at sample * strides[0] + y * strides[1] + x * strides[2] + c * strides[3].
    starts: each sample's offset into the source.
    tables: (sample, channel, 256), looked up with the bytes. Here and in `terms`, one channel may serve for all.
    terms, switches: (sample, stage, channel, 5) as in `Linear`, and (sample, stage). They follow the tables.
    paints, marks: for each fill, its (sample, fill, channel) value, and the bits of its rectangles.
    """
    height, width = rows.shape[1], np.uintp(columns.shape[1])
    down, across, second = strides[1], strides[2], strides[3]
    block = max(_BLOCK // columns.shape[1], 1)
    lines, words = np.empty((3, block * columns.shape[1]), out.dtype), np.empty(block * columns.shape[1], np.uint32)
    offsets = np.empty(width, np.uintp)
    is_planar = across == 1 and down == width
    is_rgb = channels == 3 and second == 1 and across == 3 and down == width * _THREE
    for sample in range(len(starts)):
        own, own_x = sample if len(rows) > 1 else 0, sample if len(columns) > 1 else 0
        later = min(sample + 1, len(starts) - 1)
        widest = deepest = 0
        for x in range(width):
            offsets[x] = columns[own_x, x] & _OFFSET
            widest = max(widest, columns[own_x, x] & _OFFSET)
        for y in range(height):
            deepest = max(deepest, rows[own, y] & _OFFSET)
        # One load takes all of a pixel's bytes, wherever that does not pass the source's end.
        is_packed = _IS_LITTLE_ENDIAN and source.itemsize == 1 and 1 < channels <= 4
        is_packed &= np.intp(starts[sample]) + deepest + widest + 4 <= len(source)
        for top in range(0, height, block):
            bottom = min(top + block, height)
            count = np.uintp(bottom - top) * width
            for y in range(top, bottom):
                ahead = starts[later] + np.uintp(rows[later if len(rows) > 1 else 0, y] & _OFFSET)
                for x in (0, len(offsets) // 2, len(offsets) - 1):  # Shuffled samples are in no cache.
                    _prefetch(source, ahead + np.uintp(columns[later if len(columns) > 1 else 0, x] & _OFFSET))
                if is_packed:
                    origin, first = starts[sample] + np.uintp(rows[own, y] & _OFFSET), np.uintp(y - top) * width
                    for x in range(width):
                        words[first + x] = _word(source, origin + offsets[x])
            target = np.uintp(sample) * strides[0] + np.uintp(top) * down
            for channel in range(channels):
                place, shift = target + np.uintp(channel) * second, np.uint32(8 * channel)
                line = out[place : place + count] if is_planar else lines[channel if is_rgb else 0]
                if tables is not None:
                    table = tables[sample if len(tables) > 1 else 0, channel if tables.shape[1] > 1 else 0]
                if is_packed:
                    for n in range(count):
                        byte = source.dtype.type(np.uint8(words[n] >> shift))
                        if tables is None:
                            line[n] = byte
                        else:
                            line[n] = table[byte]
                else:
                    for y in range(top, bottom):
                        origin = starts[sample] + np.uintp((rows[own, y] & _OFFSET) + channel)
                        first = np.uintp(y - top) * width
                        for x in range(width):
                            if tables is None:
                                line[first + x] = source[origin + offsets[x]]
                            else:
                                line[first + x] = table[source[origin + offsets[x]]]
                if terms is not None:
                    for stage in range(terms.shape[1]):
                        if switches[sample, stage]:
                            own_term = channel if terms.shape[2] > 1 else 0
                            term = _five(terms[sample if len(terms) > 1 else 0, stage, own_term])
                            for n in range(count):
                                line[n] = _linear(line[n], term)
                if not is_planar and not is_rgb:
                    for y in range(np.uintp(bottom - top)):
                        for x in range(width):
                            out[place + y * down + x * across] = line[y * width + x]
            if is_rgb:
                red, green, blue = lines[0], lines[1], lines[2]
                for n in range(count):
                    place = target + n * _THREE
                    out[place], out[place + _ONE], out[place + _TWO] = red[n], green[n], blue[n]
        _paint(out, np.uintp(sample) * strides[0], strides, rows[own], columns[own_x], marks, paints[sample], offsets)


@_compiled
def pass_by_pixels(source, starts, rows, columns, tables, terms, switches, paints, out, marks, strides, channels):  # type: ignore[no-untyped-def]
    """Do as `pass_by_planes` does, for channels that stay last. Its inner loops run along them, so they may be many."""
    width, count = columns.shape[1], np.uintp(channels)
    length = np.uintp(width) * count
    offsets = np.empty(width, np.uintp)
    if terms is not None:
        # The channels' terms are repeated until they fill a few vectors.
        span = terms.shape[2] * -(-min(_SPAN, width * channels) // terms.shape[2])
        tiled = np.empty((terms.shape[1], 5, span), np.float32)
    for sample in range(len(starts)):
        own, own_x = sample if len(rows) > 1 else 0, sample if len(columns) > 1 else 0
        later = min(sample + 1, len(starts) - 1)
        if terms is not None and sample < len(terms):
            for stage, part, n in np.ndindex(tiled.shape):
                tiled[stage, part, n] = terms[sample, stage, n % terms.shape[2], part]
        for y in range(rows.shape[1]):
            _prefetch(source, starts[later] + np.uintp(rows[later if len(rows) > 1 else 0, y] & _OFFSET))
            origin = starts[sample] + np.uintp(rows[own, y] & _OFFSET)
            target = np.uintp(sample) * strides[0] + np.uintp(y) * length
            for x in range(width):
                pixel, place = origin + np.uintp(columns[own_x, x] & _OFFSET), target + np.uintp(x) * count
                for c in range(count):
                    if tables is None:
                        out[place + c] = source[pixel + c]
                    else:
                        own_table = c if tables.shape[1] > 1 else np.uintp(0)
                        out[place + c] = tables[sample if len(tables) > 1 else 0, own_table, source[pixel + c]]
            if terms is not None:
                for stage in range(len(tiled)):
                    for first in range(0, np.intp(length) if switches[sample, stage] else 0, span):
                        place = target + np.uintp(first)
                        for n in range(np.uintp(min(span, np.intp(length) - first))):
                            out[place + n] = _linear(out[place + n], _five(tiled[stage, :, n]))
        _paint(out, np.uintp(sample) * strides[0], strides, rows[own], columns[own_x], marks, paints[sample], offsets)
