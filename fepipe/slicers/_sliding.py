"""The sliding window."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from fepipe._core import checks
from fepipe._core.keys import Names, title, to_list
from fepipe.backends._conversion import to_number
from fepipe.backends._protocol import Tensor
from fepipe.errors import ConfigError, ShapeError
from fepipe.slicers._base import Slicer, like, require_scores

Box = tuple[slice, ...]
_WHOLE = -1


def _bell(size: int) -> np.ndarray:
    """A Gaussian whose deviation is an eighth of the window."""
    return np.asarray(np.exp(-0.5 * ((np.arange(size) - (size - 1) / 2) / (size / 8)) ** 2))


class SlidingSlicer(Slicer):
    """Cut windows, and put the outputs back in their places. An output must have its window's size on the cut axes.

    Args:
        window_size: a size for each axis, the batch's too, or -1 for an axis that stays whole. A key may lack the whole
            axes at the end, as a mask of class numbers does.
        strides: the step for each axis, or one for all. By default the windows just touch.
        pad_mode: for a last window that does not fit. "nopad" moves it back, "partial" shortens it, "constant" and
            "mirror" pad the input, whose padding then counts in a loss, and "drop" leaves it out.
        pad_val: the constant, and the output's value wherever no window has been.
        unslice_mode: where windows overlap, "avg", "sum", or "gaussian", which trusts a window's middle most and so
            leaves no seams.
        unslice_shape: the shape that was cut, if another slicer has cut it.
        squeeze_window: the ops do not see the axes whose window is 1.
    """

    def __init__(
        self,
        window_size: Sequence[int],
        strides: int | Sequence[int] = (),
        pad_mode: str = "nopad",
        pad_val: float = 0.0,
        slice: Names = None,
        unslice: Names = (),
        unslice_mode: str = "avg",
        unslice_shape: Sequence[int] | None = None,
        squeeze_window: bool = False,
        mode: Names = None,
        ds_id: Names = None,
    ) -> None:
        super().__init__(slice, unslice, mode, ds_id)
        self.window_size = sizes = [checks.whole_number("window_size", size, _WHOLE) for size in to_list(window_size)]
        steps = (list(strides) or sizes) if isinstance(strides, Sequence) else [strides] * len(sizes)
        if len(steps) != len(sizes) or 0 in sizes or max(sizes, default=0) < 1:
            raise ConfigError(
                f"window_size needs a size or -1 for each axis, with at least one size, and strides as many entries. "
                f"They are {window_size!r} and {strides!r}."
            )
        self._cut = [axis for axis, size in enumerate(sizes) if size != _WHOLE]
        self.strides = [checks.whole_number("strides", n, 0) if a in self._cut else 0 for a, n in enumerate(steps)]
        self.pad_mode = checks.one_of("pad_mode", pad_mode, ("nopad", "partial", "constant", "mirror", "drop"))
        self.pad_val = checks.number("pad_val", pad_val)
        self.unslice_mode = checks.one_of("unslice_mode", unslice_mode, ("avg", "sum", "gaussian"))
        if not self.inputs and len(to_list(unslice_shape)) != len(sizes):
            raise ConfigError("A SlidingSlicer that slices nothing needs unslice_shape, with a size for each axis.")
        self._shapes = [tuple(to_list(unslice_shape))]
        squeezes = checks.flag("squeeze_window", squeeze_window)
        self._squeezed = tuple(axis for axis in self._cut if squeezes and sizes[axis] == 1)

    def _spans(self, axis: int, length: int) -> list[slice]:
        if (size := self.window_size[axis]) == _WHOLE:
            return [slice(None)]
        if not (stride := self.strides[axis]) and length != size:
            raise ShapeError(f"{title(self)} has a stride of 0 on axis {axis}, so its window must be -1 or {length}.")
        stride = stride or size
        starts = range(0, min(length, max(length - size, 0) + stride), stride)
        if self.pad_mode in ("nopad", "drop") and length < size:
            raise ShapeError(
                f"{title(self)} has a window of {size} on axis {axis}, where the data has {length}. "
                "Pass pad_mode='constant', 'mirror' or 'partial'."
            )
        if self.pad_mode == "nopad":
            return [slice(start, start + size) for start in dict.fromkeys(min(n, length - size) for n in starts)]
        end = length if self.pad_mode == "partial" else length + size
        return [slice(n, min(n + size, end)) for n in starts if self.pad_mode != "drop" or n + size <= length]

    def _boxes(self, shape: Sequence[int]) -> list[Box]:
        return list(itertools.product(*map(self._spans, itertools.count(), shape[: self._cut[-1] + 1])))

    def _require_rank(self, what: str, shape: Sequence[int]) -> None:
        if not self._cut[-1] < len(shape) <= len(self.window_size):
            raise ShapeError(
                f"{what} has shape {shape}, which the window_size {self.window_size} does not fit. It needs an entry "
                "for each axis, the batch's too, with -1 for those that stay whole."
            )

    def slice_batches(self, batches: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        shapes = [tuple(np.shape(batch)) for batch in batches]
        if len({tuple(shape[axis : axis + 1] for axis in self._cut) for shape in shapes}) > 1:
            raise ShapeError(f"{title(self)} cuts keys that differ on the cut axes: {shapes}. Give each a slicer.")
        return super().slice_batches(batches)

    def _slice_batch(self, batch: Tensor) -> list[Tensor]:
        values = to_number(batch)
        self._require_rank(f"A key of {title(self)}", values.shape)
        boxes = self._boxes(values.shape)
        padding = [(0, 0)] * values.ndim
        for axis in self._cut:
            padding[axis] = (0, max(boxes[-1][axis].stop - values.shape[axis], 0))
        if np.any(padding) and self.pad_mode == "mirror":
            values = np.pad(values, padding, "reflect")
        elif np.any(padding):
            values = np.pad(values, padding, constant_values=self.pad_val)
        return [like(batch, values[box].squeeze(self._squeezed)) for box in boxes]

    def _weights(self, part: np.ndarray) -> np.ndarray:
        """Return what each position of a window counts for. It has a size of 1 on the whole axes."""
        sides = [np.ones(part.shape[axis] if axis in self._cut else 1) for axis in range(part.ndim)]
        for axis in self._cut if self.unslice_mode == "gaussian" else ():
            sides[axis] = _bell(self.window_size[axis])[: part.shape[axis]]
        return functools.reduce(np.multiply.outer, sides).astype(np.float32)

    def _unslice_batch(self, slices: tuple[Tensor, ...], key: str) -> Tensor:
        whole = self._shapes[0]
        boxes = self._boxes(whole)
        self._require_rank(repr(key), (*slices[0].shape, *[1] * len(self._squeezed)))
        parts = [np.expand_dims(to_number(part), self._squeezed) for part in slices]
        found = [[part.shape[axis] for axis in self._cut] for part in parts]
        if found != (due := [[box[axis].stop - box[axis].start for axis in self._cut] for box in boxes]):
            raise ShapeError(
                f"{key!r} comes in {len(found)} slices of size {found[0]} on the axes {self._cut}, but {title(self)} "
                f"has {len(due)} windows of size {due[0]}. Resize it in an op, or join it with a MeanUnslicer."
            )
        shape = [whole[axis] if axis in self._cut else size for axis, size in enumerate(parts[0].shape)]
        total = np.zeros(
            shape, np.promote_types(parts[0].dtype, np.float32) if parts[0].dtype.kind == "f" else np.int64
        )
        weight = np.zeros([size if axis in self._cut else 1 for axis, size in enumerate(shape)], np.float32)
        is_float = total.dtype.kind == "f"
        for box, part in zip(boxes, parts, strict=True):
            unpadded = tuple(slice(size) for size in total[box].shape)
            if self.unslice_mode != "sum" and weight[box].any():
                require_scores(key, part)
            weights = self._weights(part[unpadded])
            total[box] += part[unpadded] * weights if is_float else part[unpadded].astype(np.int64)
            weight[box] += weights
        if is_float and self.unslice_mode != "sum":
            np.divide(total, weight, out=total, where=weight > 0)
        np.copyto(total, self.pad_val, "unsafe", where=weight == 0)
        return like(slices[0], total if self.unslice_mode == "sum" else total.astype(parts[0].dtype, copy=False))
