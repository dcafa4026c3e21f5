"""The PyTorch adapter. Its modules have the same names as those of the TensorFlow one."""
