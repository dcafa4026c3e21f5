"""New tensors in the shape of another, and random numbers.

Draws come from torch's default generator, from the generator behind unseeded `keras.random`, or from `np.random`.
"""

import math
from collections.abc import Sequence

from fepipe.backends._conversion import cast
from fepipe.backends._registry import tensors_of
from fepipe.backends._tensors import Tensor


def zeros_like(tensor: Tensor, dtype: str | None = None) -> Tensor:
    """Return zeros in the tensor's shape. `dtype=None` is the tensor's."""
    return cast(tensors_of(tensor).call("zeros_like", tensor), dtype or tensor)


def ones_like(tensor: Tensor, dtype: str | None = None) -> Tensor:
    """Return ones in the tensor's shape. `dtype=None` is the tensor's."""
    return cast(tensors_of(tensor).call("ones_like", tensor), dtype or tensor)


def random_normal_like(tensor: Tensor, mean: float = 0.0, std: float = 1.0, dtype: str | None = "float32") -> Tensor:
    """Return normal random numbers, new on every step, in a graph too. `dtype=None` is the tensor's."""
    tensors = tensors_of(tensor)
    return cast(tensors.random("normal", tensors.shape(tensor), tensor) * std + mean, dtype or tensor)


def random_uniform_like(
    tensor: Tensor, minval: float = 0.0, maxval: float = 1.0, dtype: str | None = "float32"
) -> Tensor:
    """Return random numbers from `minval` up to `maxval`, which integers leave out. `dtype=None` is the tensor's."""
    tensors = tensors_of(tensor)
    draws = tensors.random("uniform", tensors.shape(tensor), tensor) * (maxval - minval)
    if "int" in (dtype or tensors.dtype(tensor)):
        return cast(tensors.cast(draws, "int64") + int(minval), dtype or tensor)
    return cast(draws + minval, dtype or tensor)


def random_beta(alpha: float, shape: Sequence[Tensor | int], like: Tensor) -> Tensor:
    """Draw from Beta(alpha, alpha).

    This is the polar method for Student's t, mapped onto (0, 1). Unlike the libraries' own samplers it rejects
    nothing, so it takes two uniform numbers whatever their values, and it stays finite for a tiny alpha.
    """
    tensors = tensors_of(like)
    draws = tensors.random("uniform", [2, *shape], like)
    radius = (1 - draws[0]) ** (1 / alpha)
    cosine = tensors.call("cos", 2 * math.pi * draws[1])
    offset = cosine * tensors.call("sqrt", (1 - radius) / (radius + (1 - radius) * cosine**2))
    return tensors.clip(0.5 + 0.5 * offset, 0.0, 1.0)
