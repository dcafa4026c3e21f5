"""Where two runs first differ."""
