"""Ops that run a function, remove keys, or do one plain thing to a tensor."""

import itertools
import math
from collections.abc import Sequence

from fepipe import backends
from fepipe._core import checks
from fepipe._core.keys import Names, parse_keys, to_list
from fepipe._core.values import Keys
from fepipe._instrument._events import Subscriber
from fepipe.backends._math import alike, floating
from fepipe.backends._pairing import fits, shape_text
from fepipe.backends._registry import tensors_of
from fepipe.backends._shapes import RESIZE_MODES, axes_of, volume_shape
from fepipe.backends._tensors import Tensor
from fepipe.errors import ConfigError, ShapeError
from fepipe.ops._common import DeleteBase, LambdaBase, NormalizeBase, pair_keys, require_pairs, wrong_keys
from fepipe.ops._op import State
from fepipe.ops._runner import Node
from fepipe.ops.tensorop._base import TensorOp


class LambdaOp(LambdaBase, TensorOp):
    """Call `fn(*inputs)` on the batch's tensors.

    Args:
        outputs: where `fn` returns a dict, several keys are taken from it by name, and a single key holds all of it.
            A dict such as {"logits": "y_pred"} picks entries and names them.
    """


class Delete(DeleteBase, TensorOp):
    """Remove keys."""

    def execute_node(self, node: Node, store: Keys, state: State, subscriber: Subscriber | None) -> None:
        for key in self.inputs:
            store.pop(key, None)


class _EachOp(TensorOp):
    """An op that makes one output from each input."""

    def __init__(self, inputs: Names, outputs: Names, mode: Names, ds_id: Names) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        pair_keys(self)

    def forward(self, data: list[Tensor], state: State) -> list[Tensor]:
        return [self._apply(tensor) for tensor in data]

    def _apply(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError


class Argmax(_EachOp):
    """Find the place of the largest value.

    Args:
        axis: by default that of the classes: the last of two, or an image's channels. Axis 0 is the batch.
    """

    def __init__(
        self, inputs: Names, outputs: Names, axis: int | None = None, mode: Names = None, ds_id: Names = None
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.axis = None if axis is None else checks.whole_number("axis", axis, -math.inf)

    def _apply(self, tensor: Tensor) -> Tensor:
        axis = tensors_of(tensor).channel_axis if self.axis is None else self.axis
        rank = len(tensor.shape)
        if self.axis is None and (rank < 2 or (rank == 3 and axis == 1)):
            raise ShapeError(
                f"Argmax cannot tell which axis of {shape_text(tensor)} holds the classes. Pass axis=, as in axis=-1."
            )
        return backends.argmax(tensor, *axes_of(tensor, axis))


class Reshape(_EachOp):
    """Give each input a new shape. It includes the batch axis, which is best left as -1."""

    def __init__(
        self, inputs: Names, outputs: Names, shape: int | Sequence[int], mode: Names = None, ds_id: Names = None
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.shape = [checks.whole_number("Each size of shape", size, -1) for size in to_list(shape)]
        if self.shape.count(-1) > 1:
            raise ConfigError(f"Only one size of shape can be -1, but it is {shape!r}.")

    def _apply(self, tensor: Tensor) -> Tensor:
        return backends.reshape(tensor, self.shape)


class Permute(_EachOp):
    """Reorder the axes. The default moves a batch of images from channels last to channels first."""

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        permutation: Sequence[int] = (0, 3, 1, 2),
        mode: Names = None,
        ds_id: Names = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        axes = [checks.whole_number("Each axis of permutation", axis, -math.inf) for axis in to_list(permutation)]
        if sorted(axis + len(axes) if axis < 0 else axis for axis in axes) != list(range(len(axes))):
            raise ConfigError(f"permutation must list each axis once, as in (0, 3, 1, 2), but is {permutation!r}.")
        self.permutation = axes

    def _apply(self, tensor: Tensor) -> Tensor:
        return backends.permute(tensor, self.permutation)


class Normalize(NormalizeBase, _EachOp):
    """Compute (x - mean * max_pixel_value) / (std * max_pixel_value), as a float.

    The channels are last or on axis 1, whichever has their number. If both have, they are where the framework has them.

    Args:
        max_pixel_value: the value of white. By default it is 255, and floats that seem scaled raise an error.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mean: float | Sequence[float] = (0.485, 0.456, 0.406),
        std: float | Sequence[float] = (0.229, 0.224, 0.225),
        max_pixel_value: float | None = None,
        mode: Names = None,
        ds_id: Names = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._set_statistics(mean, std, max_pixel_value)

    def forward(self, data: list[Tensor], state: State) -> list[Tensor]:
        if state.get("warmup") and not self._is_told:
            for values in map(backends.to_number, data):
                if (abs(values) < 2).all() and (values % 1).any():  # Dark pixels and masks are whole.
                    self._report_scaled(values)
        return super().forward(data, state)

    def _apply(self, tensor: Tensor) -> Tensor:
        return backends.normalize(tensor, self.mean, self.std, self.max_pixel_value)


class Resize3D(_EachOp):
    """Resize batches of volumes, with channels first on torch and last on TensorFlow.

    Args:
        resize_mode: "nearest", which takes the voxel under each centre and suits masks, "bilinear" or "area".
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        output_shape: Sequence[int],
        resize_mode: str = "nearest",
        mode: Names = None,
        ds_id: Names = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.output_shape = volume_shape(output_shape)
        self.resize_mode = checks.one_of("resize_mode", resize_mode, RESIZE_MODES)

    def _apply(self, tensor: Tensor) -> Tensor:
        return backends.resize_3d(tensor, self.output_shape, self.resize_mode)


class Average(TensorOp):
    """Take the mean of several inputs of one shape, element by element."""

    def __init__(self, inputs: Names, outputs: Names, mode: Names = None, ds_id: Names = None) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        if not self.inputs or len(self.outputs) != 1:
            raise wrong_keys(self, "inputs and one output")
        self.in_list = True

    def forward(self, data: list[Tensor], state: State) -> Tensor:
        for key, tensor in zip(self.inputs, data, strict=True):
            if not fits(tensor.shape, data[0].shape):
                raise ShapeError(
                    f"Average needs equal shapes, but {self.inputs[0]!r} has {shape_text(data[0])} and {key!r} has "
                    f"{shape_text(tensor)}. Reshape one of them."
                )
        return sum(alike(*map(floating, data))) / len(data)


class Gather(TensorOp):
    """Take from each sample the entry at its own index, such as the probability of its true class.

    Args:
        indices: the key that holds one index for each sample, or one such key for each input. With None, each
            sample gives its largest entry.
    """

    def __init__(
        self, inputs: Names, outputs: Names, indices: Names = None, mode: Names = None, ds_id: Names = None
    ) -> None:
        sources = parse_keys(inputs)
        self.indices = parse_keys(indices)
        super().__init__([*self.indices, *sources], outputs, mode, ds_id)
        require_pairs(self, inputs=sources, outputs=self.outputs)
        if len(self.indices) > 1:
            require_pairs(self, inputs=sources, indices=self.indices)
        self.out_list = True

    def forward(self, data: list[Tensor], state: State) -> list[Tensor]:
        indices, sources = data[: len(self.indices)], data[len(self.indices) :]
        if not indices:
            return [backends.reduce_max(source, 1) for source in sources]
        return list(map(backends.gather_from_batch, sources, itertools.cycle(indices)))
