"""Find where time goes."""
