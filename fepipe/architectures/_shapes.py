"""The sizes that both frameworks' models are built from."""

from collections.abc import Sequence

from fepipe._core import checks
from fepipe.errors import ConfigError

RESNET9_STAGES = ((128, True), (256, False), (512, True))  # Each one's width, and whether a residual branch follows.
UNET_WIDTHS = (64, 128, 256, 512)
VGG16_STAGES = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))


def image_shape(
    name: str, shape: Sequence[int], channels_first: bool, smallest_side: int, multiple: int = 1
) -> tuple[int, int, int]:
    """Return (height, width, channels)."""
    layout = "(channels, height, width)" if channels_first else "(height, width, channels)"
    if not isinstance(shape, list | tuple) or len(shape) != 3:
        raise ConfigError(f"{name} must be {layout}, but is {shape!r}.")
    sizes = [checks.whole_number(f"Each size of {name}", size) for size in shape]
    height, width, channels = (*sizes[1:], sizes[0]) if channels_first else sizes
    if min(height, width) < smallest_side:
        raise ConfigError(f"{name} is {layout}, with sides of at least {smallest_side}, but is {tuple(shape)}.")
    if height % multiple or width % multiple:
        raise ConfigError(f"{name} is {layout}, with sides that are multiples of {multiple}, but is {tuple(shape)}.")
    return height, width, channels
