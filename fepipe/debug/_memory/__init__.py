"""Find what holds memory."""
