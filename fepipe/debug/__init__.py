"""Tools that find what is wrong with a run. Those that take a model work in any training loop."""

from fepipe.debug._capsules import replay
from fepipe.debug._nan_report import NaNReport
from fepipe.debug._profile import Profile

__all__ = [
    "NaNReport",
    "Profile",
    "replay",
]
