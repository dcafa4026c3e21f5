"""Ops that mix each sample of a batch, and its label, with the one before it."""

from fepipe._core import checks
from fepipe._core.keys import Names
from fepipe.backends import get_shape, reduce_mean, reshape, roll, tensor_sqrt, where
from fepipe.backends._creation import random_beta
from fepipe.backends._math import floating
from fepipe.backends._pairing import shape_text
from fepipe.backends._protocol import Tensor
from fepipe.backends._registry import tensors_of
from fepipe.errors import LabelError, ShapeError
from fepipe.ops._common import wrong_keys
from fepipe.ops._op import State
from fepipe.ops.tensorop._base import TensorOp


class _Mixing(TensorOp):
    mixes_samples = True

    def __init__(
        self, inputs: Names, outputs: Names, mode: Names = "train", ds_id: Names = None, alpha: float = 1.0
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        if (len(self.inputs), len(self.outputs)) != (2, 2):
            raise wrong_keys(self, "inputs=(x, y) and two outputs")
        self.alpha = checks.number("alpha", alpha, 1e-30, 1e6)

    def _blendable(self, y: Tensor) -> Tensor:
        """Refuse class numbers, whose blend would be some other class."""
        if "int" in tensors_of(y).dtype(y) and all(size == 1 for size in y.shape[1:]):
            raise LabelError(
                f"{self.inputs[1]!r} holds class numbers, which cannot be blended. Put Onehot in the Pipeline or, for "
                "two classes or a regression, ToFloat."
            )
        return y


def _blend(tensor: Tensor, own_share: Tensor) -> Tensor:
    tensor = floating(tensor)
    share = reshape(tensors_of(tensor).constant(own_share, tensor), [-1, *[1] * (len(tensor.shape) - 1)])
    return share * tensor + (1 - share) * roll(tensor, 1, 0)


class MixUpBatch(_Mixing):
    """Blend each sample's (x, y) with the previous sample's, as in MixUp. y is one-hot, or floats.

    A sample keeps the share max(w, 1 - w) of both its x and its y, where w is random, from Beta(alpha, alpha).

    Args:
        shared_beta: use one w for the whole batch.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = "train",
        ds_id: Names = None,
        alpha: float = 1.0,
        shared_beta: bool = False,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, alpha)
        self.shared_beta = checks.flag("shared_beta", shared_beta)

    def forward(self, data: list[Tensor], state: State) -> list[Tensor]:
        x, y = data
        draws = random_beta(self.alpha, [1 if self.shared_beta else get_shape(x)[0]], x)
        own_share = where(draws < 0.5, 1 - draws, draws)
        return [_blend(x, own_share), _blend(self._blendable(y), own_share)]


class CutMixBatch(_Mixing):
    """Paste a patch of the previous image into each, at one place for the whole batch.

    Images are (B, H, W), or have their channels first on torch and last on TensorFlow. The patch's share of the area
    comes from Beta(alpha, alpha), before the borders cut it. One-hot labels are blended by the area that remains;
    a y with three axes or more is a mask, and gets the same patch.
    """

    def forward(self, data: list[Tensor], state: State) -> list[Tensor]:
        x, y = data
        tensors = tensors_of(x)
        side = tensor_sqrt(random_beta(self.alpha, [1], x))
        centres = tensors.random("uniform", [2], x)

        def patch(images: Tensor) -> Tensor:
            rank = len(images.shape)
            if rank not in (3, 4):
                raise ShapeError(f"CutMixBatch needs a batch of images, with 3 or 4 axes, not {shape_text(images)}.")
            first = 2 if rank == 4 and tensors.channel_axis == 1 else 1
            bands = []
            for number, size in enumerate(get_shape(images)[first : first + 2]):
                places = (tensors.constant(tensors.arange(size, x), side) + 0.5) / tensors.constant(size, side)
                inside = abs(places - centres[number]) < side / 2
                bands.append(reshape(inside, [-1, *[1] * (rank - 1 - first - number)]))
            return bands[0] & bands[1]

        inside = patch(x)
        mixed = where(inside, roll(x, 1, 0), x)
        if len(y.shape) > 2:
            return [mixed, where(patch(y), roll(y, 1, 0), y)]
        return [mixed, _blend(self._blendable(y), 1 - reduce_mean(inside))]
