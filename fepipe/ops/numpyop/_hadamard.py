"""The op that turns labels into error-correcting codes."""

import numpy as np

from fepipe._core.draws import Draws
from fepipe._core.hadamard import hadamard_codes
from fepipe._core.keys import Names
from fepipe._core.labels import require_labels
from fepipe.ops.numpyop._batched import UnivariateOp
from fepipe.ops.numpyop._stack import Column, Stack


class Hadamard(UnivariateOp):
    """Encode class numbers as float32 codes of 1 and -1, for a hinge loss. The TensorOp UnHadamard decodes them.

    Args:
        code_length: a power of 2 that is at least `n_classes`. By default it is the smallest.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        n_classes: int,
        code_length: int | None = None,
        mode: Names = None,
        ds_id: Names = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.labels = hadamard_codes(n_classes, code_length)
        self.n_classes, self.code_length = self.labels.shape

    def _apply_to(self, stack: Stack, draws: Draws) -> Column:
        labels = stack.array()
        require_labels(labels, self.n_classes, f"n_classes is {self.n_classes}")
        return np.take(self.labels, (labels.ravel() if labels.size == len(stack) else labels).astype(np.intp), 0)
