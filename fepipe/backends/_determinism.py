"""One seed for everything."""

from functools import partial

from fepipe._core import checks, seeds
from fepipe.backends._on_import import when_imported
from fepipe.backends._registry import get_backend


def _seed(framework: str, seed: int) -> None:
    get_backend(framework).state.seed(seed)


def enable_deterministic(seed: int) -> None:
    """Seed Python, NumPy, the frameworks and every later Pipeline, and choose deterministic kernels, attention's too.

    It imports no framework: one that is not loaded yet is seeded when it is first imported. Exact resume on a GPU
    needs it. Where torch has no deterministic kernel for an op, it warns, and runs may differ in their last bits.
    """
    seeds.set_deterministic_seed(checks.whole_number("seed", seed, 0, 2**32 - 1))
    for framework in ("torch", "tensorflow"):
        when_imported(framework, partial(_seed, framework, int(seed)))
