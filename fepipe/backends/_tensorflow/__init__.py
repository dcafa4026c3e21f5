"""The TensorFlow adapter. Its modules have the same names as those of the PyTorch one."""
