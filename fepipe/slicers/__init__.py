"""Sliding windows for large inputs, and test-time augmentation.

A slicer cuts each batch on the CPU, sends the slices through the Network one at a time, and joins the outputs. The
device holds one slice, and the CPU holds them all. Traces and `pops` see whole batches.

```python
import numpy as np
import torch

import fepipe as fe
from fepipe.ops.tensorop import ModelOp
from fepipe.slicers import FlipSlicer, SlidingSlicer

model = fe.build(lambda: torch.nn.Conv2d(1, 3, 3, padding=1), "adam")
flips = FlipSlicer(axes=(2, 3), slice="x", unslice="scores")
windows = SlidingSlicer((-1, -1, 64, 64), strides=32, slice="x", unslice="scores", unslice_mode="gaussian")
network = fe.Network([ModelOp(model, "x", "scores")], slicers=[flips, windows])  # Each flip is cut into windows.
print(network.transform({"x": np.ones((1, 1, 200, 150), np.float32)}, "infer")["scores"].shape)  # (1, 3, 200, 150)
```

- Name in `unslice` each output that is read after the step. Join scores, and take their arg-max afterwards, since class
  numbers cannot be blended. For a classifier, use `[FlipSlicer(3, "x"), MeanUnslicer("scores")]`.
- If a loss is computed, slice the mask as well. The logged loss is the mean over the slices.
- In training, each slice makes an update, unless gradient accumulation (`merge_grad`) adds up several. The log,
  `max_steps` and Traces count the batch as one step. Several processes must have equally many slices.
- To train on random crops and evaluate on whole images, give the slicer `mode="!train"`.
- `NaNTrace` examines the first slice that fails, and the updates before it stay. `check` runs only its checks of the
  data. `SpikeTrace`, `diff` and `export` raise an error for slicers in the mode that they work in.
"""

from fepipe.slicers._base import AxisSlicer, FlipSlicer, MeanUnslicer, Slicer
from fepipe.slicers._sliding import SlidingSlicer

__all__ = ["AxisSlicer", "FlipSlicer", "MeanUnslicer", "Slicer", "SlidingSlicer"]
