"""The PyTorch adapter. Its modules have the same names as those of the TensorFlow one.

These use private parts of torch:

- `_internals.py`: the engine's callback and present node; a view's base and version; a node's saved tensors, softmax
  axis and sparseness; a weight's hooks; the frame of an `autograd.Function`; whether a dispatch mode is on.
- `_primitives.py`: the dispatch mode, schemas, node numbers and checkpoint frames.
- `_layer_hooks.py`: the frame that calls a global hook, for keyword arguments and to notice a call that Ctrl-C ended.
- `_following.py`, `_recorder.py`: a DataLoader's iterator and its indices; the function that clips by norm; the stack
  of function modes; the frames that call hooks.
- `_ddp.py`, `_fsdp.py`: the method that takes DDP's hooks off; the class that FSDP2 gives a layer.
- `_models.py`: a module's `_call_impl`, to put back a wrapper that another library has removed.
- `_shortcuts.py`: direct calls that skip argument handling; the public way is the fallback.
- `_files.py`: the prefix that `torch.compile` adds.
"""
