"""Keys, modes, seeds and files: what every layer shares. NumPy is the only dependency."""
