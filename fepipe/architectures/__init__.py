"""Ready models, in `fepipe.architectures.torch` and `fepipe.architectures.tensorflow`."""
