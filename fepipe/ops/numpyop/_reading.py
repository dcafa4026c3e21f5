"""The op that reads image files."""

import os
import stat
import unicodedata
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import cv2
import numpy as np

from fepipe._core import checks
from fepipe._core.blame import did_you_mean, warn
from fepipe._core.keys import Names
from fepipe._core.values import facts_of
from fepipe._images.channels import MAX_PIXELS, picture_of, with_channels
from fepipe._images.decoding import Decoded, Needs, decode, decode_large, is_image, upright
from fepipe.errors import ConfigError, DataError, ShapeError
from fepipe.ops._common import pair_keys
from fepipe.ops._op import State
from fepipe.ops.numpyop._base import NumpyOp

# The entry of `state` that tells how many rows the next op will read, as `Needs.rows` does.
ROWS_READ = "\0rows read"
_LARGEST_UNCHECKED_BYTES = 32 * 2**20
_DEPTHS = {8: np.dtype(np.uint8), 16: np.dtype(np.uint16)}
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


class _Reading(NamedTuple):
    """What a color_flag asks for. `channels` is 1, 3, or None for those of the file."""

    channels: int | None
    any_depth: bool = False
    any_alpha: bool = False
    as_ids: bool = False


_FLAGS: dict[str | int, _Reading] = {
    **dict.fromkeys(("color", cv2.IMREAD_COLOR, cv2.IMREAD_COLOR_RGB), _Reading(3)),
    **dict.fromkeys(("gray", "grey", cv2.IMREAD_GRAYSCALE), _Reading(1)),
    **dict.fromkeys(("unchanged", cv2.IMREAD_UNCHANGED), _Reading(None, any_depth=True, any_alpha=True)),
    "mask": _Reading(1, as_ids=True),
    cv2.IMREAD_ANYDEPTH: _Reading(1, any_depth=True),
    cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR: _Reading(3, any_depth=True),
    cv2.IMREAD_ANYCOLOR: _Reading(None),
    cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH: _Reading(None, any_depth=True),
}
# The first file that an op has read, by key and dtype. On the op itself, this would alter its digest.
_FIRST_FILES: "WeakKeyDictionary[ReadImage, dict[tuple[str, str], str]]" = WeakKeyDictionary()


class FileReader(NumpyOp):
    """An op whose inputs name files. A Cache notices when one of them changes."""

    _pure = _sets_form = True
    _reads = "a file"
    # A server hands on bytes that a stranger sent, which must not name a file.
    takes_bytes_for_paths = True

    def __init__(self, inputs: Names, outputs: Names, mode: Names, ds_id: Names, parent_path: object) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        if not isinstance(parent_path, str | os.PathLike):
            raise ConfigError(f"parent_path must be the path of a folder, but is {parent_path!r}.")
        self.parent_path = os.path.expanduser(parent_path)

    def file_paths(self, values: Sequence[object]) -> list[str]:
        """Return the paths that one sample's input values stand for."""
        given = zip(self.inputs, values, strict=True)
        return [self._path(key, value) for key, value in given if _content_of(value) is None]

    def _path(self, key: str, value: object) -> str:
        if isinstance(value, bytes) and not self.takes_bytes_for_paths:
            raise DataError(f"{key!r} holds {len(value):,} bytes that it cannot read. To name a file, pass a str.")
        if type(value) is not str:
            value = value.get("path", value) if isinstance(value, dict) else value
            value = value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value
            value = os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else value
        if not isinstance(value, str) or not value or "\0" in value:
            raise DataError(f"{key!r} must be the path of {self._reads}, but is {facts_of(value)}.")
        path = os.path.join(self.parent_path, value) if self.parent_path else value
        if (path.isascii() and "\\" not in path) or os.path.exists(path):
            return path
        # Lists of files are often written on another system, with its separator and its way to store accents.
        slashed = path.replace("\\", "/")
        spellings = (slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
        return next(filter(os.path.exists, spellings), path)


class ReadImage(FileReader):
    """Read the file `parent_path/value` as an upright (H, W, C) array, by default RGB and uint8.

    It reads JPEG, PNG, TIFF, WebP, BMP, GIF and PNM, whatever the extension. A value may also be a file's content, as
    bytes or as the dict of a Hugging Face `Image` column. An animation or a multi-page file gives its first picture.
    Bytes that look like text are a path, except in a predictor from `fepipe.load`, where bytes are always content.
    Colour profiles and gamma tags are not applied.

    | `color_flag` | Result |
    |---|---|
    | "color", 1 | (H, W, 3) RGB. Grey, palette, CMYK, YCbCr and Lab files are converted. |
    | "gray", "grey", 0 | (H, W, 1) luminance. It would destroy the ids of a palette mask. |
    | "mask" | (H, W, 1) class ids: the stored palette indices or grey levels, or 0 and 1 for a 1-bit file. |
    | "unchanged", -1 | The file's own bands, alpha and depth, in RGB order. A palette becomes its colours. |
    | 2, 3, 4, 6 | OpenCV's `ANYDEPTH` and `ANYCOLOR` combinations. For its reduced sizes, use `min_size`. |

    - A mask in true colours, JPEG or lossy WebP raises an error. Sparse `CrossEntropy` takes a mask as it is.
    - "unchanged" gives all bands of a TIFF, also the channels of an ImageJ or OME stack. The other flags take the
      bands that the file marks as RGB, and raise an error for several grey ones.
    - A path that does not exist is tried with slashes for backslashes, and with accents composed and decomposed, so
      that lists from Windows and macOS work.
    - If a crop of the image alone comes next, a JPEG is decoded only down to the crop's last row, with the same pixels.
      A process does this from its second reading of a file, since the first must find any damage.
    - A missing, truncated or damaged file raises a `DataError` that names it. `Pipeline.scan` finds all such files, and
      `Pipeline(on_error="skip")` drops them. PNG's checksums show any altered pixel. JPEG has none, so a few flipped
      bits can pass, and in other formats only missing parts and what stops the decoder are found.

    Args:
        color_flag: one of the above, or one for each input. ("color", "mask") reads an image with its mask, and checks
            that their sizes agree.
        depth: needed for files of more than 8 bits, except as "mask" or "unchanged". 8 gives `value // 256` of a
            16-bit file, and 16 gives `value * 257` of an 8-bit one. "stored" keeps each file's dtype, and is the only
            choice for float, signed and 32-bit files. Except in a mask, 4 or 12 bits are stretched to fill 8 or 16.
        background: the grey level or RGB colour, from 0 to 255, that shows through transparent pixels.
        keep_alpha: add the alpha channel instead, which is opaque for files that have none.
        apply_orientation: turn the pixels as the file's EXIF orientation says. Pass False for labels that were made on
            the stored layout.
        max_pixels: a larger image raises an error before memory is taken for it. A pixel counts once for every four
            bands.
        min_size: decode a JPEG at a half, a quarter or an eighth of its size, which is faster, as long as its shorter
            side keeps this many pixels. It changes the values, and masks and pixel coordinates no longer fit. Other
            formats, CMYK files and the odd ones that need Pillow keep their size.
    """

    _reads = "an image file, or the file's content as bytes"

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        parent_path: str | os.PathLike[str] = "",
        color_flag: str | int | Sequence[str | int] = 1,
        *,
        depth: int | str | None = None,
        background: float | Sequence[float] = 255,
        keep_alpha: bool = False,
        apply_orientation: bool = True,
        max_pixels: int = MAX_PIXELS,
        min_size: int | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, parent_path)
        pair_keys(self)
        flags: list[Any] = list(color_flag) if isinstance(color_flag, list | tuple) else [color_flag] * len(self.inputs)
        if len(flags) != len(self.inputs):
            raise ConfigError(f"color_flag must be one flag, or one for each of {self.inputs}, but is {color_flag!r}.")
        self._background = [checks.number("background", level, 0, 255) for level in np.ravel(background).tolist()]
        if len(self._background) not in (1, 3):
            raise ConfigError(f"background must be a grey level or (red, green, blue), but is {background!r}.")
        self.color_flag = color_flag
        self.depth = checks.one_of("depth", depth, (None, 8, 16, "stored"))
        self.keep_alpha = checks.flag("keep_alpha", keep_alpha)
        self.apply_orientation = checks.flag("apply_orientation", apply_orientation)
        self.max_pixels = checks.whole_number("max_pixels", max_pixels)
        self._readings = [_FLAGS[checks.one_of("color_flag", flag, _FLAGS)] for flag in flags]
        self._pairs_masks = len({reading.as_ids for reading in self._readings}) > 1
        self.min_size = None if min_size is None else checks.whole_number("min_size", min_size)
        if min_size and any(reading.as_ids for reading in self._readings):
            raise ConfigError("min_size shrinks JPEG files alone, so masks would not fit. Follow with Resize instead.")

    def forward(self, data: Sequence[object], state: State) -> list[np.ndarray]:
        contents = list(map(_content_of, data))
        given = zip(self.inputs, data, contents, strict=True)
        paths = [key if content else self._path(key, value) for key, value, content in given]
        needs = Needs(self.min_size, state.get(ROWS_READ) if state else None)
        images = list(map(partial(self._read, needs), self.inputs, paths, contents, self._readings))
        if self._pairs_masks and len({image.shape[:2] for image in images}) > 1:
            sizes = [f"{path!r} is {im.shape[1]} x {im.shape[0]}" for path, im in zip(paths, images, strict=True)]
            raise ShapeError(
                f"An image and its mask must be of one size, but {' and '.join(sizes)}. "
                "If the mask was drawn without regard to the image's EXIF orientation, pass apply_orientation=False."
            )
        return images

    def _read(self, needs: Needs, key: str, path: str, content: bytes | None, reading: _Reading) -> np.ndarray:
        try:
            if content is None:
                decoded = _decode_file(path, self.max_pixels, reading.as_ids, needs)
            else:
                decoded = decode(content, self.max_pixels, reading.as_ids, needs)
            if reading.as_ids:
                pixels = _class_ids(decoded)
            elif decoded.picture is not None and reading.channels is None:
                pixels = self._at_depth(decoded.pixels, key, path, reading)
            else:
                background = None if self.keep_alpha or reading.any_alpha else self._background
                pixels = with_channels(picture_of(decoded), reading.channels, background, self.keep_alpha)
                pixels = self._at_depth(pixels, key, path, reading)
        except DataError as error:
            raise DataError(f"Cannot read {path!r}: {error}") from error.__cause__
        if decoded.orientation != 1 and self.apply_orientation:
            pixels = upright(pixels, decoded.orientation)
        return np.ascontiguousarray(pixels)

    def _at_depth(self, pixels: np.ndarray, key: str, path: str, reading: _Reading) -> np.ndarray:
        if self.depth == "stored" or (self.depth is None and reading.any_depth):
            self._note_depth(key, pixels.dtype, path)
            return pixels
        wanted = _DEPTHS[16 if self.depth == 16 else 8]
        if pixels.dtype == wanted:
            return pixels
        if pixels.dtype not in _DEPTHS.values():
            raise DataError(f"it holds {pixels.dtype} values, whose range is not known. Pass depth='stored'.")
        if self.depth is None:
            raise DataError(
                "it has 16 bits a value. Pass depth=16 to keep them, and to scale any 8-bit files up. Or pass depth=8 "
                "for value // 256, which leaves a 12-bit scan only 16 levels."
            )
        return np.asarray(pixels * np.uint16(257) if self.depth == 16 else (pixels >> 8).astype(wanted))

    def _note_depth(self, key: str, dtype: np.dtype, path: str) -> None:
        first_files = _FIRST_FILES.setdefault(self, {})
        kind = (key, dtype.name)
        if kind not in first_files and first_files.setdefault(kind, path) is path:  # Threads may get here together.
            found = [f"{first!r} is {name}" for (other, name), first in list(first_files.items()) if other == key]
            if len(found) > 1:
                warn(f"The files of {key!r} differ in depth: {' and '.join(found)}. Pass depth=8 or depth=16.")


def _content_of(value: object) -> bytes | None:
    """Return a file's content, if that is what the value is. Hugging Face's Parquet files hold it in a dict."""
    if isinstance(value, dict):
        return value.get("bytes") or None
    return value if isinstance(value, bytes) and (is_image(value) or b"\0" in value) else None


def _class_ids(decoded: Decoded) -> np.ndarray:
    if decoded.lossy:
        raise DataError(
            f"it is a lossy {decoded.format} file, whose compression makes up class ids along every edge. Store masks "
            "as PNG. If this one is black and white, read it with color_flag='gray' and follow it with Binarize(128)."
        )
    pixels = picture_of(decoded)
    if pixels.shape[2] > 2 and (pixels[..., 1:3] != pixels[..., :1]).any():
        raise DataError(
            "it holds colours, and a mask must hold class ids: palette indices or grey levels. "
            "Read it with color_flag='color', and map its colours to ids in an op of your own."
        )
    if pixels.shape[2] % 2 == 0 and np.ptp(pixels[..., -1]) and not np.ptp(pixels[..., 0]):
        raise DataError(
            "its regions differ in transparency alone, and a mask must hold class ids: palette indices or grey "
            "levels. Read it with keep_alpha=True and color_flag='gray', and take the last channel."
        )
    return pixels[..., :1]


def _decode_file(path: str, max_pixels: int, as_ids: bool, needs: Needs) -> Decoded:
    """Read a file in few system calls, since each one hands the interpreter lock to another thread."""
    try:
        descriptor = os.open(path, _OPEN_FLAGS)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise DataError("it is a folder or a device, not a file.")
            size = status.st_size
            if size <= _LARGEST_UNCHECKED_BYTES and len(data := os.read(descriptor, size)) == size:
                return decode(data, max_pixels, as_ids, needs)
        finally:
            os.close(descriptor)
        with open(path, "rb") as file:
            return decode_large(file, max_pixels, as_ids, needs)
    except FileNotFoundError:
        raise DataError(f"there is no such file.{advice_on_missing(path)}") from None
    except OSError as error:
        raise DataError(f"{error.strerror}.") from error


def advice_on_missing(path: str) -> str:
    folder, name = os.path.split(os.path.abspath(path.replace("\\", "/")))
    if not os.path.isdir(folder):
        return f" The folder {folder!r} does not exist either. Check parent_path."
    stem = os.path.splitext(name)[0].strip().lower()
    return did_you_mean(name, [entry for entry in os.listdir(folder) if os.path.splitext(entry)[0].lower() == stem])
