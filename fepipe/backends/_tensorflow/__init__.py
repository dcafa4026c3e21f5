"""The TensorFlow adapter. Its modules have the same names as those of the PyTorch one.

These use private parts of TensorFlow or Keras:

- `_internals.py`: a layer's variables, sublayers, inputs and dtype; masks and logits on tensors; the call context;
  seeds; scratch graphs; whether ops are deterministic; a tape's recording flag; the frames of the gradient engine and
  of a custom gradient; an optimizer's schedule and weights; a compiled model's loss weights.
- `_shortcuts.py`: a graph's direct call; the class of eager tensors; a tensor's plain shape.
- `_primitives.py`, `_profiler.py`: op callbacks; the profiler's file format.
- `_files.py`: the names inside Keras's weight files.
"""
