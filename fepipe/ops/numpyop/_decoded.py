"""What the decoders of image files share."""

from typing import NamedTuple

import numpy as np

from fepipe.errors import DataError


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


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turn stored pixels as their EXIF orientation says."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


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
