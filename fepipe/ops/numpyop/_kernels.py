"""The Numba pass behind fusion. Importing this module imports Numba."""

import os

import numba
import numpy as np

from fepipe._core.files import cache_folder

# Unsigned, like every offset here, so that indexing needs no test for a negative number.
_ONE, _TWO = np.uintp(1), np.uintp(2)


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


@_compiled
def fused_pass(source, starts, rows, columns, tables, terms, switches, bands, stripes, paints, out, strides, channels):  # type: ignore[no-untyped-def]
    """Make every output pixel straight from the source. An argument that is None compiles its part away.

    source, out: flat. An output element is at sample * strides[0] + y * strides[1] + x * strides[2] + c * strides[3].
    starts, rows, columns: offsets into the source, which add up to that of a pixel.
    tables: (sample, channel, 256), looked up with the source's bytes.
    terms, switches: (sample, stage, channel, 5) as in `Linear`, and (sample, stage).
    bands, stripes, paints: for each fill, the rows and columns that it covers, and its value.
    """
    height, width = rows.shape[1], np.uintp(columns.shape[1])
    line = np.empty(width, out.dtype)
    across, second, third = strides[2], strides[3], strides[3] + strides[3]
    # Colour images go pixel by pixel, which reads each offset once and is about three times as fast.
    by_pixel = channels == 3 and terms is None
    for sample in range(len(starts)):
        own_rows, own_columns = _own(rows, sample), _own(columns, sample)
        if tables is not None:
            table = _own(tables, sample)
        for y in range(height):
            origin = starts[sample] + own_rows[y]
            target = np.uintp(sample) * strides[0] + np.uintp(y) * strides[1]
            if by_pixel:
                for x in range(width):
                    pixel, place = origin + own_columns[x], target + x * across
                    red, green, blue = source[pixel], source[pixel + _ONE], source[pixel + _TWO]
                    if tables is None:
                        out[place], out[place + second], out[place + third] = red, green, blue
                    else:
                        out[place], out[place + second] = table[0, red], table[1, green]
                        out[place + third] = table[2, blue]
                continue
            for channel in range(channels):
                if tables is not None:
                    for x in range(width):
                        out[target + x * across] = table[channel, source[origin + own_columns[x]]]
                elif terms is not None:
                    for x in range(width):
                        line[x] = source[origin + own_columns[x]]
                    for stage in range(terms.shape[1]):
                        if switches[sample, stage]:
                            term = terms[sample if len(terms) > 1 else 0, stage, channel]
                            centre, scale, shift, low, high = term[0], term[1], term[2], term[3], term[4]
                            for x in range(width):
                                value = (line[x] - centre) * scale + shift
                                line[x] = low if value < low else high if value > high else value
                    for x in range(width):
                        out[target + x * across] = line[x]
                else:
                    for x in range(width):
                        out[target + x * across] = source[origin + own_columns[x]]
                origin, target = origin + _ONE, target + second
        for fill in range(bands.shape[1]):
            band, stripe, paint = bands[sample, fill], stripes[sample, fill], paints[sample, fill]
            for y in range(height):
                if band[y]:
                    target = np.uintp(sample) * strides[0] + np.uintp(y) * strides[1]
                    for x in range(width):
                        if stripe[x]:
                            for channel in range(channels):
                                out[target + x * across + np.uintp(channel) * strides[3]] = paint[channel]
