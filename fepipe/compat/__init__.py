"""FastEstimator's import paths, for scripts that must run unchanged."""

from fepipe.compat._importing import install

__all__ = ["install"]
