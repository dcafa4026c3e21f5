"""Show what a model or an Estimator is made of."""
