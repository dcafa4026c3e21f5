"""Ops that encode labels."""

import numpy as np

from fepipe._core import checks
from fepipe._core.draws import Draws
from fepipe._core.keys import Names
from fepipe._core.labels import require_labels
from fepipe.errors import LabelError
from fepipe.ops.numpyop._batched import UnivariateOp
from fepipe.ops.numpyop._rows import Column
from fepipe.ops.numpyop._stack import Stack


class Onehot(UnivariateOp):
    """Encode integer labels as float32. One label gives (num_classes,), and an array gains a last axis.

    Args:
        label_smoothing: the share that is spread evenly over all classes.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        num_classes: int,
        label_smoothing: float = 0.0,
        mode: Names = None,
        ds_id: Names = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.num_classes = checks.whole_number("num_classes", num_classes)
        self.label_smoothing = checks.number("label_smoothing", label_smoothing, 0, 1)

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        if stack.dtype.kind not in "biu":
            raise LabelError(f"Onehot needs integer labels, but got {stack.dtype}. Cast them to int first.")
        labels = stack.array().reshape(-1).astype(np.intp, copy=False)
        require_labels(labels, self.num_classes, f"num_classes is {self.num_classes}")
        off = self.label_smoothing / self.num_classes
        encoded = np.full((len(labels), self.num_classes), off, np.float32)
        encoded[np.arange(len(labels)), labels] = 1 - self.label_smoothing + off
        return encoded.reshape(len(stack), *(() if len(labels) == len(stack) else stack.shape), self.num_classes)
