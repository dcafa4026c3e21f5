"""Checks of the shapes that models are built for."""

from collections.abc import Sequence

from fepipe._core import checks
from fepipe.errors import ConfigError


def image_shape(name: str, shape: Sequence[int], channels_first: bool, smallest_side: int) -> tuple[int, int, int]:
    """Return (height, width, channels)."""
    layout = "(channels, height, width)" if channels_first else "(height, width, channels)"
    if not isinstance(shape, list | tuple) or len(shape) != 3:
        raise ConfigError(f"{name} must be {layout}, but is {shape!r}.")
    sizes = [checks.whole_number(f"Each size of {name}", size) for size in shape]
    height, width, channels = (*sizes[1:], sizes[0]) if channels_first else sizes
    if min(height, width) < smallest_side:
        raise ConfigError(f"{name} is {layout}, with sides of at least {smallest_side}, but is {tuple(shape)}.")
    return height, width, channels
