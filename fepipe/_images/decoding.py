"""Turn the bytes of an image file into pixels. The content decides the format, and damage is an error."""

import io
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import cv2
import numpy as np
from PIL import BmpImagePlugin, GifImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from fepipe.errors import DataError

FORMATS = "JPEG, PNG, TIFF, WebP, BMP, GIF and PNM"
_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<TIFF>II[*+]\0|MM\0[*+])|(?P<WebP>RIFF....WEBP)"
    rb"|(?P<BMP>BM)|(?P<GIF>GIF8[79]a)|(?P<PNM>P[1-6](?:\s|#[^\n]*\n)+(?P<width>\d+)(?:\s|#[^\n]*\n)+(?P<height>\d+))",
    re.DOTALL,
)
# Not Image.open, which would apply Pillow's process-wide pixel limit in place of the op's.
_READERS: dict[str, type[ImageFile.ImageFile]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "GIF": GifImagePlugin.GifImageFile,
}
_ORIENTATION = 274
_HEAD_BYTES = 1024
# By a grey PNG's bits: what Pillow multiplies its values by.
_LOW_BIT_GREY = {2: 85, 4: 17}
_PNM_WHITE = re.compile(rb"P[2356](?:(?:\s|#[^\n]*\n)+(\d+)){3}")


class Decoded(NamedTuple):
    """Pixels in the layout in which they are stored, as (H, W, C).

    Attributes:
        picture: the channels that make up grey, grey and alpha, RGB or RGBA, where the file has other bands too,
            such as infrared. It is empty if the file does not say which bands make a picture.
    """

    pixels: np.ndarray
    format: str
    orientation: int = 1
    picture: list[int] | None = None
    lossy: bool = False


class Needs(NamedTuple):
    """How little of a JPEG file will do.

    Attributes:
        min_size: it may be shrunk by 2, 4 or 8, as long as its shorter side keeps this many pixels.
        rows: tells from the height and width how many rows will be read. The others may be left unset.
    """

    min_size: int | None = None
    rows: Callable[[tuple[int, int]], int] | None = None


_WHOLE = Needs()


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turn stored pixels as their EXIF orientation says."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels


def damaged(name: str, reason: object) -> DataError:
    return DataError(f"this {name} file is cut short or damaged ({reason}). Replace it or remove it.")


def require_pixels(width: int, height: int, max_pixels: int, bands: int = 1) -> None:
    """Bands count as a further pixel for every four, since that is the memory they take."""
    count = width * height * -(-bands // 4)
    if count > max_pixels:
        size = f"{width} x {height}" + (f" with {bands} bands, which counts as" if bands > 4 else ", which is")
        raise DataError(
            f"it is {size} {count:,} pixels, and the limit is {max_pixels:,}. "
            "If that size is right, raise it with ReadImage(max_pixels=...)."
        )


def decode(data: bytes, max_pixels: int, as_ids: bool = False, needs: Needs = _WHOLE) -> Decoded:
    """Decode the first picture of a file. With `as_ids`, palette indices and short integers are left as they are."""
    name = _format_of(data)
    with _reporting_damage(name):
        if name == "JPEG":
            from fepipe._images.jpeg import read_jpeg

            return read_jpeg(data, max_pixels, needs)
        if name == "TIFF":
            return _tiff(io.BytesIO(data), max_pixels, as_ids)
        require_size(io.BytesIO(data), max_pixels)
        if name == "PNG":
            return _png(data, as_ids)
        return _pnm(data, as_ids) if name == "PNM" else with_pillow(data, name, as_ids)


def decode_large(file: IO[bytes], max_pixels: int, as_ids: bool = False, needs: Needs = _WHOLE) -> Decoded:
    """Do as `decode` does, but read no more than the header of a file that is no image, or too large a one."""
    name = _format_of(file.read(_HEAD_BYTES))
    file.seek(0)
    with _reporting_damage(name):
        if name == "TIFF":
            return _tiff(file, max_pixels, as_ids)
        require_size(file, max_pixels)
    file.seek(0)
    return decode(file.read(), max_pixels, as_ids, needs)


def upright_size(path: str) -> tuple[int, int]:
    """Return the height and width that ReadImage gives. Of the usual formats, only the header is read."""
    with open(path, "rb") as file:
        name = _format_of(file.read(_HEAD_BYTES))
        file.seek(0)
        if name in _READERS:
            with _reporting_damage(name):
                header = _READERS[name](file)
            (width, height), orientation = header.size, exif_orientation(header.info.get("exif"))
        else:
            decoded = decode_large(file, 2**31)
            (height, width), orientation = decoded.pixels.shape[:2], decoded.orientation
    return (width, height) if orientation in (5, 6, 7, 8) else (height, width)


@contextmanager
def _reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (DataError, ImportError, MemoryError, Warning):
        raise
    except Image.DecompressionBombError as error:
        raise DataError(f"it is past Pillow's limit for {name} files. Raise PIL.Image.MAX_IMAGE_PIXELS.") from error
    except Exception as error:  # Decoders report bad data through almost every built-in type.
        raise damaged(name, error) from error


def require_size(file: IO[bytes], max_pixels: int) -> None:
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    name = _format_of(head)
    try:
        if name == "PNG":
            size = struct.unpack_from(">II", head, 16)
        elif name == "GIF":
            size = struct.unpack_from("<HH", head, 6)
        elif name == "PNM" and (found := _SIGNATURES.match(head)):
            size = int(found["width"]), int(found["height"])
        else:
            size = _READERS[name](file).size
    except (OSError, SyntaxError, ValueError, KeyError, struct.error) as error:
        raise damaged(name, "its header cannot be read") from error
    require_pixels(size[0], size[1], max_pixels)


def _is_lossy_webp(data: bytes) -> bool:
    at = 12
    while at + 8 <= len(data) and data[at : at + 4] != b"VP8 ":
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        at += 8 + size + size % 2
    return at + 8 <= len(data)


def is_image(data: bytes) -> bool:
    """Tell the content of a file from a name that begins like one."""
    return _SIGNATURES.match(data) is not None and (b"\0" in data or b"\n" in data)


def _format_of(data: bytes) -> str:
    if found := _SIGNATURES.match(data):
        return str(found.lastgroup)
    if not data:
        raise DataError("the file is empty. Replace it or remove it.")
    raise DataError(f"its content is none of {FORMATS}: it starts with {data[:16]!r}. Convert it or remove it.")


def exif_orientation(exif: bytes | None) -> int:
    if not exif:
        return 1
    tags = Image.Exif()
    try:
        tags.load(exif)
        return int(tags.get(_ORIENTATION, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):  # Broken metadata leaves the pixels usable.
        return 1


def _png_chunks(data: bytes) -> set[bytes]:
    """Name the chunks, and check their lengths, since a decoder takes as much memory as a length asks for."""
    names = set[bytes]()
    at = 8
    while at + 8 <= len(data) and b"IEND" not in names:
        length, name = struct.unpack_from(">I4s", data, at)
        at += length + 12
        if at > len(data):
            raise ValueError("a chunk runs past the end of the file")
        names.add(name)
    return names


def _png(data: bytes, as_ids: bool) -> Decoded:
    bits, colour_type = data[24:26]
    chunks = _png_chunks(data)
    if bits == 8 and colour_type in (0, 2) and chunks.isdisjoint((b"eXIf", b"tRNS", b"iCCP", b"acTL")):
        return Decoded(_with_opencv(data), "PNG")
    _READERS["PNG"](io.BytesIO(data)).verify()  # Decoding alone would skip the checksums.
    if bits < 16:
        return with_pillow(data, "PNG", as_ids)
    image = _READERS["PNG"](io.BytesIO(data))
    pixels = _with_opencv(data)
    if colour_type == 4:
        pixels = pixels[..., 2:]
    elif colour_type == 0 and "transparency" in image.info:
        pixels = np.dstack([pixels, (pixels != image.info["transparency"]) * np.uint16(65535)])
    return Decoded(pixels, "PNG", image.getexif().get(_ORIENTATION, 1) if b"eXIf" in chunks else 1)


def _pnm(data: bytes, as_ids: bool) -> Decoded:
    if data[1:2] in b"123":  # OpenCV needs white space after the last number of a text file.
        data += b"\n"
    if (header := _PNM_WHITE.match(data)) is None:
        return Decoded(_with_opencv(data) // np.uint8(255 if as_ids else 1), "PNM")
    white = int(header[1])
    full = 255 if white <= 255 else 65535
    if white == full or not 0 < white < full:
        return Decoded(_with_opencv(data), "PNM")
    # OpenCV scales some variants by the header's white and others not, so it is told that there is nothing to scale.
    pixels = _with_opencv(data[: header.start(1)] + b"%d" % full + data[header.end(1) :])
    if pixels.max() > white:
        raise ValueError(f"it holds the value {pixels.max()}, above its stated maximum of {white}")
    return Decoded(pixels if as_ids else np.rint(pixels * (full / white)).astype(pixels.dtype), "PNM")


def _tiff(file: IO[bytes], max_pixels: int, as_ids: bool) -> Decoded:
    from fepipe._images.tiff import read_tiff

    return read_tiff(file, max_pixels, as_ids)


def _with_opencv(data: bytes) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("its pixels cannot be decoded")
    if pixels.ndim == 2 or pixels.shape[2] < 3:
        return np.atleast_3d(pixels)
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA))


def with_pillow(data: bytes, name: str, as_ids: bool) -> Decoded:
    image = _READERS[name](io.BytesIO(data))
    stretch = _LOW_BIT_GREY.get(data[24], 1) if name == "PNG" and image.mode == "L" else 1
    image.load()
    orientation = exif_orientation(image.info.get("exif"))
    lossy = name == "JPEG" or (name == "WebP" and _is_lossy_webp(data))
    if as_ids and image.mode in ("1", "L", "P", "PA"):
        return Decoded(np.atleast_3d(np.asarray(image) // np.uint8(stretch)), name, orientation, lossy=lossy)
    if stretch > 1 and "transparency" in image.info:
        image.info["transparency"] = min(image.info["transparency"] * stretch, 255)
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + ("A" if image.has_transparency_data else "")
    pixels = np.array(image if image.mode == mode else image.convert(mode))
    return Decoded(np.atleast_3d(pixels), name, orientation, lossy=lossy)
