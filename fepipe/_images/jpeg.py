"""Decode JPEG files: whole, at a reduced size, or down to the last row that is needed."""

import functools
import importlib.util
import io
import re
import struct
import zlib

import numpy as np

from fepipe._images.decoding import Decoded, Needs, damaged, exif_orientation, require_pixels, require_size, with_pillow

_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_DAMAGE = re.compile(r"premature end|bad (Huffman|arithmetic) code|instead of RST|progression", re.IGNORECASE)
_JPEG_LEFTOVER = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")
_MOST_JPEG_SLACK = 16
_JPEG_ARITHMETIC = 0xC9
_JPEG_WITH_HUFFMAN_BLOCKS = (0xC0, 0xC1, 0xC2)
_LARGEST_UNTRIED_JPEG = 2**26
# Colours are interpolated between rows, so a row's pixels depend on a few below it.
_JPEG_MARGIN = 4
_MOST_SOUND_JPEGS = 2**21
# The length and checksum of each file that has been decoded to its end without a complaint.
_sound_jpegs: set[int] = set()


def read_jpeg(data: bytes, max_pixels: int, needs: Needs) -> Decoded:
    exif = None
    at = 2
    channels = height = width = frame = 0
    while not channels and data[at : at + 1] == b"\xff" and at + 10 < len(data):
        marker = data[at + 1]
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker in _JPEG_FRAMES:
            height, width, channels = struct.unpack_from(">HHB", data, at + 5)
            require_pixels(width, height, max_pixels)
            frame = at
            # With Huffman codes, a block of 64 pixels takes at least one bit.
            if marker < _JPEG_ARITHMETIC and width * height > 64 * 8 * len(data):
                raise ValueError(f"it is too short to hold {width} x {height} pixels")
        elif marker == 0xE1 and exif is None and data.startswith(b"Exif\0", at + 4):
            exif = data[at + 4 : end]
        at = at + 1 if marker == 0xFF else end
    if not channels:
        require_size(io.BytesIO(data), max_pixels)
    if not _has_simplejpeg():
        return with_pillow(data, "JPEG", as_ids=False)
    import simplejpeg

    colours, orientation = "GRAY" if channels == 1 else "RGB", exif_orientation(exif)
    factor = next((n for n in (8, 4, 2) if needs.min_size and min(height, width) >= n * needs.min_size), 1)
    is_plain = factor == orientation == 1 and channels in (1, 3) and data[frame + 1] in _JPEG_WITH_HUFFMAN_BLOCKS
    mark = len(data) << 32 | zlib.crc32(data) if needs.rows and is_plain else None
    # Damage anywhere must be found, so only content that has once been decoded whole is stopped early.
    if needs.rows and mark in _sound_jpegs and (rows := needs.rows((height, width)) + _JPEG_MARGIN) < height:
        pixels = np.empty((height, width, channels), np.uint8)
        shortened = b"".join([data[: frame + 5], struct.pack(">H", rows), memoryview(data)[frame + 7 :]])
        simplejpeg.decode_jpeg(shortened, colours, buffer=pixels, strict=False)
        return Decoded(pixels, "JPEG", lossy=True)
    # Unlike OpenCV and Pillow, which paint the rest grey, this decoder stops at data that do not add up.
    try:
        if width * height > _LARGEST_UNTRIED_JPEG:  # Decoding at an eighth of the size finds damage in little memory.
            simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)
        least = (-(-height // factor), -(-width // factor)) if factor > 1 else (0, 0)
        pixels = simplejpeg.decode_jpeg(data, colours, min_height=least[0], min_width=least[1])
    except ValueError as error:
        if _is_jpeg_damage(str(error), data):
            raise damaged("JPEG", error) from None
    else:
        if mark and len(_sound_jpegs) < _MOST_SOUND_JPEGS:
            _sound_jpegs.add(mark)
        if channels in (1, 3):
            return Decoded(pixels, "JPEG", orientation, lossy=True)
    return with_pillow(data, "JPEG", as_ids=False)


@functools.cache
def _has_simplejpeg() -> bool:
    return importlib.util.find_spec("simplejpeg") is not None


def _is_jpeg_damage(complaint: str, data: bytes) -> bool:
    """Tell lost picture data from the harmless oddities of some cameras, such as padding before the end marker."""
    if leftover := _JPEG_LEFTOVER.search(complaint):
        count = int(leftover[1])
        end = data.rfind(b"\xff\xd9")
        return count > _MOST_JPEG_SLACK and len(set(data[end - count : end])) > 1
    return bool(_JPEG_DAMAGE.search(complaint))
