"""The base of all ops. The ops themselves are in `fepipe.ops.numpyop` and `fepipe.ops.tensorop`."""

from fepipe.ops._op import Op

__all__ = ["Op"]
