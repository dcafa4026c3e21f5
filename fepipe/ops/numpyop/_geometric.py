"""The base of geometric ops: one coordinate map moves the image and its masks together."""

from collections.abc import Sequence
from typing import Any

from fepipe._core.draws import Draws
from fepipe._core.keys import Names
from fepipe.errors import ConfigError, ShapeError
from fepipe.ops.numpyop._base import BatchedOp
from fepipe.ops.numpyop._maps import CoordinateMap, Size
from fepipe.ops.numpyop._rows import Column
from fepipe.ops.numpyop._sampling import Sampling


class GeometricOp(BatchedOp):
    """An op that only chooses a coordinate map. Each `*_out` key defaults to its `*_in`."""

    _image_sampling = Sampling()
    _mask_sampling = Sampling(0)

    def __init__(
        self,
        mode: Names = None,
        ds_id: Names = None,
        image_in: str | None = None,
        mask_in: str | None = None,
        image_out: str | None = None,
        mask_out: str | None = None,
    ) -> None:
        keys = {"image": (image_in, image_out), "mask": (mask_in, mask_out)}
        self._roles = [role for role, (source, _) in keys.items() if source is not None]
        if not self._roles:
            raise ConfigError(f"{type(self).__name__} needs a key to work on, as in image_in='x'.")
        inputs: list[Any] = [keys[role][0] for role in self._roles]
        outputs: list[Any] = [keys[role][1] or keys[role][0] for role in self._roles]
        super().__init__(inputs, outputs, mode, ds_id)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        raise NotImplementedError

    def _apply(self, columns: list[Any], draws: Draws) -> Sequence[Column]:
        if len({stack.shape[:2] for stack in columns}) > 1:
            raise ShapeError(f"Sizes differ: {[stack.shape for stack in columns]}.")
        chosen = self._map(columns[0].shape[:2], draws)
        samplings = {"image": self._image_sampling, "mask": self._mask_sampling}
        return [chosen.move(stack, samplings[role]) for role, stack in zip(self._roles, columns, strict=True)]
