"""FastEstimator's import paths, for scripts that must run unchanged."""
