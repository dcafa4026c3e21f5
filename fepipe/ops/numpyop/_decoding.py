"""Turn the bytes of an image file into pixels. The content decides the format, and damage is an error."""

import io
import re
import struct
from typing import IO, Any, NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import BmpImagePlugin, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin, WebPImagePlugin

from fepipe.errors import DataError

FORMATS = "JPEG, PNG, TIFF, WebP, BMP, GIF and PNM"
_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<TIFF>II[*+]\0|MM\0[*+])|(?P<WebP>RIFF....WEBP)"
    rb"|(?P<BMP>BM)|(?P<GIF>GIF8[79]a)|(?P<PNM>P[1-6](?:\s|#[^\n]*\n)+(?P<width>\d+)(?:\s|#[^\n]*\n)+(?P<height>\d+))",
    re.DOTALL,
)
# Not Image.open, which would apply Pillow's process-wide pixel limit in place of the op's.
_READERS: dict[str, Any] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "TIFF": TiffImagePlugin.TiffImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "GIF": GifImagePlugin.GifImageFile,
}
_WIDTH, _HEIGHT, _BITS, _PHOTOMETRIC, _ORIENTATION, _EXTRA_SAMPLES = 256, 257, 258, 262, 274, 338
_RGB, _CMYK = 2, 5
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_DAMAGE = re.compile(r"premature end|bad (Huffman|arithmetic) code|instead of RST|progression", re.IGNORECASE)
_JPEG_LEFTOVER = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")
_MOST_JPEG_SLACK = 16
# By a grey PNG's bits: what Pillow multiplies its values by.
_LOW_BIT_GREY = {2: 85, 4: 17}
_PNM_WHITE = re.compile(rb"P[2356](?:(?:\s|#[^\n]*\n)+(\d+)){3}")


class Decoded(NamedTuple):
    """Pixels in the layout in which they are stored: (H, W, C), as grey, grey and alpha, RGB or RGBA.

    Attributes:
        extra_band: the fourth channel is not alpha, but data such as infrared.
    """

    pixels: np.ndarray
    format: str
    orientation: int = 1
    extra_band: bool = False


def decode(data: bytes, max_pixels: int, as_ids: bool = False) -> Decoded:
    """Decode the first picture of a file. With `as_ids`, palette indices and short integers are left as they are."""
    name = _format_of(data)
    try:
        if name == "JPEG":
            return _jpeg(data, max_pixels)
        require_size(io.BytesIO(data), max_pixels)
        if name == "PNG":
            return _png(data, as_ids)
        if name == "TIFF":
            return _tiff(data, as_ids)
        return _pnm(data, as_ids) if name == "PNM" else _with_pillow(data, name, as_ids)
    except (DataError, MemoryError, Warning):
        raise
    except Image.DecompressionBombError as error:
        raise DataError(f"it is past Pillow's limit for {name} files. Raise PIL.Image.MAX_IMAGE_PIXELS.") from error
    except Exception as error:  # Decoders report bad data through almost every built-in type.
        raise _damaged(name, error) from error


def require_size(file: IO[bytes], max_pixels: int) -> None:
    """Refuse a file that is no image, or too large a one, from its header alone."""
    head = file.read(1024)
    file.seek(0)
    name = _format_of(head)
    try:
        if name == "PNG":
            size = struct.unpack_from(">II", head, 16)
        elif name == "GIF":
            size = struct.unpack_from("<HH", head, 6)
        elif name == "TIFF":
            tags = _tiff_tags(file)
            size = tags[_WIDTH], tags[_HEIGHT]
        elif name == "PNM" and (found := _SIGNATURES.match(head)):
            size = int(found["width"]), int(found["height"])
        else:
            size = _READERS[name](file).size
    except (OSError, SyntaxError, ValueError, KeyError, struct.error) as error:
        raise _damaged(name, "its header cannot be read") from error
    _require_pixels(size[0], size[1], max_pixels)


def lossy_format(name: str, data: bytes) -> str | None:
    """Name the file's format if its compression alters values."""
    if name != "WebP":
        return name if name == "JPEG" else None
    at = 12
    while at + 8 <= len(data) and data[at : at + 4] != b"VP8 ":
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        at += 8 + size + size % 2
    return "lossy WebP" if at + 8 <= len(data) else None


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turn stored pixels as their EXIF orientation says."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _format_of(data: bytes) -> str:
    if found := _SIGNATURES.match(data):
        return str(found.lastgroup)
    if not data:
        raise DataError("the file is empty. Replace it or remove it.")
    raise DataError(f"its content is none of {FORMATS}: it starts with {data[:16]!r}. Convert it or remove it.")


def _damaged(name: str, reason: object) -> DataError:
    variant = " Or it is a variant that cannot be read, such as one with over 4 bands." * (name == "TIFF")
    return DataError(f"this {name} file is cut short or damaged ({reason}).{variant} Replace it or remove it.")


def _require_pixels(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise DataError(
            f"it is {width} x {height}, which is {width * height:,} pixels, and the limit is {max_pixels:,}. "
            "If that size is right, raise it with ReadImage(max_pixels=...)."
        )


def _orientation(exif: bytes | None) -> int:
    if not exif:
        return 1
    tags = Image.Exif()
    try:
        tags.load(exif)
        return int(tags.get(_ORIENTATION, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):  # Broken metadata leaves the pixels usable.
        return 1


def _jpeg(data: bytes, max_pixels: int) -> Decoded:
    exif, at, channels = None, 2, 0
    while not channels and data[at : at + 1] == b"\xff" and at + 10 < len(data):
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker in _JPEG_FRAMES:
            height, width, channels = struct.unpack_from(">HHB", data, at + 5)
            _require_pixels(width, height, max_pixels)
        elif marker == 0xE1 and exif is None and data.startswith(b"Exif\0", at + 4):
            exif = data[at + 4 : end]
        at = at + 1 if marker == 0xFF else end
    if not channels:
        require_size(io.BytesIO(data), max_pixels)
    # Unlike OpenCV and Pillow, which paint the rest grey, this decoder stops at data that do not add up.
    try:
        pixels = simplejpeg.decode_jpeg(data, "GRAY" if channels == 1 else "RGB")
    except ValueError as error:
        if _is_jpeg_damage(str(error), data):
            raise _damaged("JPEG", error) from None
    else:
        if channels in (1, 3):
            return Decoded(pixels, "JPEG", _orientation(exif))
    return _with_pillow(data, "JPEG", as_ids=False)


def _is_jpeg_damage(complaint: str, data: bytes) -> bool:
    """Tell lost picture data from the harmless oddities of some cameras, such as padding before the end marker."""
    if leftover := _JPEG_LEFTOVER.search(complaint):
        count, end = int(leftover[1]), data.rfind(b"\xff\xd9")
        return count > _MOST_JPEG_SLACK and len(set(data[end - count : end])) > 1
    return bool(_JPEG_DAMAGE.search(complaint))


def _png(data: bytes, as_ids: bool) -> Decoded:
    bits, colour_type = data[24:26]
    header = data[: data.find(b"IDAT")]
    if bits == 8 and colour_type in (0, 2) and b"eXIf" not in data and not re.search(b"tRNS|iCCP|acTL", header):
        return Decoded(_with_opencv(data), "PNG")
    _READERS["PNG"](io.BytesIO(data)).verify()  # Decoding alone would skip the checksums.
    if bits < 16:
        return _with_pillow(data, "PNG", as_ids)
    image, pixels = _READERS["PNG"](io.BytesIO(data)), _with_opencv(data)
    if colour_type == 4:
        pixels = pixels[..., 2:]
    elif colour_type == 0 and "transparency" in image.info:
        pixels = np.dstack([pixels, (pixels != image.info["transparency"]) * np.uint16(65535)])
    return Decoded(pixels, "PNG", image.getexif().get(_ORIENTATION, 1) if b"eXIf" in data else 1)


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


def _tiff_tags(file: IO[bytes]) -> Any:
    head = file.read(16)
    tags = TiffImagePlugin.ImageFileDirectory_v2(head if b"+" in head[:4] else head[:8])
    file.seek(tags.next)
    tags.load(file)
    return tags


def _tiff(data: bytes, as_ids: bool) -> Decoded:
    tags = _tiff_tags(io.BytesIO(data))
    extra_band = tags.get(_PHOTOMETRIC) == _RGB and tags.get(_EXTRA_SAMPLES) == (0,)
    # Pillow would drop that band, and cut deep colour down to 8 bits.
    by_opencv = extra_band or (max(tags.get(_BITS, (1,))) > 8 and tags.get(_PHOTOMETRIC) != _CMYK)
    pixels = _with_opencv(data) if by_opencv else _with_pillow(data, "TIFF", as_ids).pixels
    orientation = tags.get(_ORIENTATION, 1)
    # Both libraries have turned the picture already.
    return Decoded(upright(pixels, {6: 8, 8: 6}.get(orientation, orientation)), "TIFF", orientation, extra_band)


def _with_opencv(data: bytes) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("its pixels cannot be decoded")
    if pixels.ndim == 2 or pixels.shape[2] < 3:
        return np.atleast_3d(pixels)
    if pixels.dtype in (np.uint8, np.uint16):
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)
    return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


def _with_pillow(data: bytes, name: str, as_ids: bool) -> Decoded:
    image = _READERS[name](io.BytesIO(data))
    stretch = _LOW_BIT_GREY.get(data[24], 1) if name == "PNG" and image.mode == "L" else 1
    if name == "TIFF":  # Pillow applies its limit again when it has to find the memory itself.
        image.im = Image.new(image.mode, (image.tag_v2[_WIDTH], image.tag_v2[_HEIGHT])).im
    image.load()
    orientation = _orientation(image.info.get("exif"))
    if as_ids and image.mode in ("1", "L", "P", "PA"):
        return Decoded(np.atleast_3d(np.asarray(image) // np.uint8(stretch)), name, orientation)
    if stretch > 1 and "transparency" in image.info:
        image.info["transparency"] = min(image.info["transparency"] * stretch, 255)
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
    return Decoded(np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode))), name, orientation)
