"""Show what a model or a definition is made of."""
