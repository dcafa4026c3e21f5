"""The op that turns error-correcting codes into probabilities."""

from fepipe import backends
from fepipe._core.hadamard import hadamard_codes, least_distance
from fepipe._core.keys import Names
from fepipe.backends._pairing import shape_text
from fepipe.backends._registry import tensors_of
from fepipe.backends._tensors import Tensor
from fepipe.errors import ShapeError
from fepipe.ops._common import pair_keys
from fepipe.ops._op import State
from fepipe.ops.tensorop._base import TensorOp


class UnHadamard(TensorOp):
    """Give each class a probability in inverse proportion to the distance from its code, as Hadamard makes it."""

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
        pair_keys(self)
        self.labels = hadamard_codes(n_classes, code_length)
        self.n_classes, self.code_length = self.labels.shape

    def forward(self, data: list[Tensor], state: State) -> list[Tensor]:
        return [self._decoded(codes) for codes in data]

    def _decoded(self, codes: Tensor) -> Tensor:
        if codes.shape[-1] not in (self.code_length, None):
            raise ShapeError(f"UnHadamard needs codes of length {self.code_length}, but got {shape_text(codes)}.")
        if tensors_of(codes).dtype(codes) != "float64":  # The inverse of a small distance overflows 16 bits.
            codes = backends.cast(codes, "float32")
        differences = backends.expand_dims(codes, -2) - tensors_of(codes).constant(self.labels, codes)
        least = least_distance(self.n_classes, self.code_length + 1, 0.99999, 1)
        return backends.iwd(backends.reduce_sum(abs(differences), -1), eps=least)
