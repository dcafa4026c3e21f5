"""Error-correcting codes for classes (Verma and Swami, 2019): rows of Sylvester's Hadamard matrix."""

import numpy as np

from fepipe._core import checks
from fepipe.errors import ConfigError


def hadamard_codes(n_classes: int, code_length: int | None, shortest: int = 2) -> np.ndarray:
    """Return a row of 1 and -1 for each class. The first column, which would be constant, alternates."""
    n_classes = checks.whole_number("n_classes", n_classes, 2)
    length = max(shortest, 1 << (n_classes - 1).bit_length()) if code_length is None else code_length
    if checks.whole_number("code_length", length, n_classes).bit_count() != 1:
        raise ConfigError(f"code_length must be a power of 2, but is {code_length}.")
    is_odd = np.bitwise_count(np.arange(n_classes)[:, None] & np.arange(length)) % 2 == 1
    is_odd[::2, 0] = True
    return np.where(is_odd, np.float32(-1), np.float32(1))


def least_distance(n_classes: int, others: int, max_prob: float, power: float) -> float:
    """Return the distance at which a class gets `max_prob`, if the other classes are at the distance `others`."""
    share = checks.number("max_prob", max_prob, 1e-7, 1 - 1e-7)
    return float(others * ((1 - share) / (share * (n_classes - 1))) ** (1 / checks.number("power", power, 1e-3)))


def head_widths(code_length: int, heads: int) -> list[int]:
    """Share out a code, less its first column, among dense layers."""
    width, rest = divmod(code_length, max(heads, 1))
    if not 0 < heads < code_length:
        raise ConfigError(f"A code of length {code_length} takes 1 to {code_length - 1} inputs, but got {heads}.")
    return [width + rest - 1, *[width] * (heads - 1)]
