"""The Slicer base class, and the slicers that need no windows."""

import itertools
from collections.abc import Sequence

import numpy as np

from fepipe._core import checks
from fepipe._core.keys import Names, title, to_list
from fepipe.backends._conversion import to_number
from fepipe.backends._protocol import Tensor
from fepipe.backends._registry import tensors_of
from fepipe.errors import ConfigError, DataError, ShapeError
from fepipe.ops._op import Op


def like(model: Tensor, array: np.ndarray) -> Tensor:
    return tensors_of(model).from_numpy(array)


def require_scores(key: str, value: np.ndarray) -> None:
    if value.dtype.kind not in "fc":
        raise DataError(
            f"{key!r} is {value.dtype}, and a mean of class numbers means nothing. Join the scores, and take "
            "their arg-max in the Network's pops. Cast counts to float."
        )


class Slicer(Op):
    """The base of all slicers. Subclass it for another way to cut and join.

    Write `_slice_batch(batch)`, which lists the slices of one key, and `_unslice_batch(slices, key)`, which joins them.
    Both get tensors on the CPU. The slicers of a Network cut in step with each other, and so must make equally many
    slices. One that cuts a key again cuts each slice of those before it, and joins its own first.

    Args:
        slice: the keys to cut. Every slice gets the other keys whole.
        unslice: the outputs to join; by default, the keys of `slice`. A single number, such as a loss, needs no
            mention: it is averaged by what each slice weighs. Any other output that is not joined is dropped.
    """

    OP_FAMILY = "Slicer"

    def __init__(self, slice: Names = None, unslice: Names = (), mode: Names = None, ds_id: Names = None) -> None:
        super().__init__(slice, unslice, mode, ds_id)
        self.outputs = self.inputs if unslice == () else self.outputs
        self.slice_inputs, self.unslice_inputs = self.inputs, self.outputs
        if not self.inputs and not self.outputs:
            raise ConfigError(f"{type(self).__name__} needs keys to slice or to unslice.")
        for keys, method in ((self.inputs, "_slice_batch"), (self.outputs, "_unslice_batch")):
            if keys and getattr(type(self), method) is getattr(Slicer, method):
                raise ConfigError(f"{type(self).__name__} needs the method {method} for the keys {keys}.")

    def slice_batches(self, batches: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        """Cut the value of each key, and return a tuple of values for each slice."""
        self._shapes = [tuple(np.shape(batch)) for batch in batches]
        slices = [self._slice_batch(batch) for batch in batches]
        if len(counts := {len(own) for own in slices}) > 1 or 0 in counts:
            raise ShapeError(f"{title(self)} cuts the shapes {self._shapes} into {list(map(len, slices))} slices.")
        return list(zip(*slices, strict=True))

    def unslice_batches(self, slices: Sequence[Tensor], key: str) -> Tensor:
        """Join the values that an output had in the slices."""
        return self._unslice_batch(tuple(slices), key)

    def _slice_batch(self, batch: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def _unslice_batch(self, slices: tuple[Tensor, ...], key: str) -> Tensor:
        raise NotImplementedError

    def _require_axes(self, axes: Sequence[int], rank: int) -> None:
        if len({axis % rank for axis in axes if -rank <= axis < rank}) < len(axes):
            raise ShapeError(f"{title(self)} needs the axes {list(axes)}, but a batch has {rank} axes.")


class AxisSlicer(Slicer):
    """Take one index of an axis at a time, as to feed a volume to a 2-D model. The batch's axis is 0."""

    def __init__(
        self, axis: int, slice: Names = None, unslice: Names = (), mode: Names = None, ds_id: Names = None
    ) -> None:
        super().__init__(slice, unslice, mode, ds_id)
        self.axis = checks.whole_number("axis", axis, -8, 7)

    def _slice_batch(self, batch: Tensor) -> list[Tensor]:
        self._require_axes([self.axis], np.ndim(values := to_number(batch)))
        return [like(batch, np.asarray(part)) for part in np.moveaxis(values, self.axis, 0)]

    def _unslice_batch(self, slices: tuple[Tensor, ...], key: str) -> Tensor:
        self._require_axes([self.axis], len(slices[0].shape) + 1)
        return like(slices[0], np.stack(list(map(to_number, slices)), self.axis))


class MeanUnslicer(Slicer):
    """Average an output over the slices, such as a classifier's scores. In a mode with no slices it does nothing."""

    def __init__(self, unslice: Names, mode: Names = None, ds_id: Names = None) -> None:
        super().__init__(None, unslice, mode, ds_id)

    def _unslice_batch(self, slices: tuple[Tensor, ...], key: str) -> Tensor:
        return _mean(slices[0], list(map(to_number, slices)), key)


def _mean(model: Tensor, parts: Sequence[np.ndarray], key: str) -> Tensor:
    require_scores(key, parts[0])
    if len(shapes := {part.shape for part in parts}) > 1:
        raise ShapeError(f"{key!r} cannot be averaged, since its slices have the shapes {sorted(shapes)}.")
    total = sum(parts, np.zeros((), np.promote_types(parts[0].dtype, np.float64)))
    return like(model, np.asarray(total / len(parts), parts[0].dtype))


class FlipSlicer(Slicer):
    """Test-time augmentation: run every combination of flips on `axes`, none included. The batch's axis is 0.

    Args:
        unslice: outputs that are laid out as a sliced key is, such as a mask's scores. They are flipped back and
            averaged. Give a classifier's scores to a MeanUnslicer instead.
    """

    def __init__(
        self, axes: int | Sequence[int], slice: Names, unslice: Names = (), mode: Names = "!train", ds_id: Names = None
    ) -> None:
        super().__init__(slice, unslice, mode, ds_id)
        self.axes = [checks.whole_number("axes", axis, -8, 7) for axis in to_list(axes)]
        if not self.axes or 0 in self.axes or not self.inputs:
            raise ConfigError(f"FlipSlicer needs keys to slice, and axes other than the batch's, but axes is {axes!r}.")
        self._views = [view for count in range(len(self.axes) + 1) for view in itertools.combinations(self.axes, count)]

    def _slice_batch(self, batch: Tensor) -> list[Tensor]:
        self._require_axes([0, *self.axes], np.ndim(values := to_number(batch)))
        return [like(batch, np.flip(values, view)) for view in self._views]

    def _unslice_batch(self, slices: tuple[Tensor, ...], key: str) -> Tensor:
        if len(slices[0].shape) not in map(len, self._shapes):
            raise ShapeError(
                f"{key!r} has shape {tuple(slices[0].shape)}, so it cannot be flipped back like {self._shapes[0]}. "
                f"If it has no layout, join it with MeanUnslicer({key!r})."
            )
        parts = [np.flip(to_number(part), view) for part, view in zip(slices, self._views, strict=True)]
        return _mean(slices[0], parts, key)
