"""A batch of equal arrays that puts off work on itself until its values are needed."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fepipe.ops.numpyop._steps import ArrayStep, Shape, channels_of

Source = np.ndarray | Sequence[np.ndarray]
Fuser = Callable[[Source, np.ndarray | None, Sequence[ArrayStep], np.ndarray], None]

# A pass takes every earlier fill through each later step, and each step holds its own arrays until then.
_MOST_STEPS = 48


class Stack:
    """Arrays of one shape and dtype, one for each sample: `source[indices]`, followed by `steps`.

    With a fuser, steps pile up and are later run in one pass. Without one, each is applied at once.

    Attributes:
        shape: the shape of one sample, after the steps.
        dtype: the dtype after the steps.
    """

    __slots__ = ("dtype", "fuser", "indices", "shape", "source", "steps")

    def __init__(self, source: Source, indices: np.ndarray | None = None, fuser: Fuser | None = None) -> None:
        self.source = source
        self.indices = indices
        self.fuser = fuser
        self.steps: tuple[ArrayStep, ...] = ()
        self.shape: Shape = source.shape[1:] if isinstance(source, np.ndarray) else source[0].shape
        self.dtype: np.dtype = source.dtype if isinstance(source, np.ndarray) else source[0].dtype

    def __len__(self) -> int:
        return len(self.source if self.indices is None else self.indices)

    def __getitem__(self, row: int) -> Any:
        if self.steps:
            self.array()
        return self.source[row if self.indices is None else self.indices[row]]

    def __iter__(self) -> Iterator[Any]:
        if self.steps:
            self.array()
        return iter(self.source) if self.indices is None else map(self.source.__getitem__, self.indices.tolist())

    def __reduce__(self) -> tuple[object, ...]:
        return np.asarray, (self.array(),)

    @property
    def channels(self) -> int:
        return channels_of(self.shape)

    @property
    def nbytes(self) -> int:
        return len(self) * math.prod(self.shape) * self.dtype.itemsize

    def then(self, step: ArrayStep) -> "Stack":
        if self.fuser is None:
            return Stack(step.apply(self.array()))
        if len(self.steps) >= _MOST_STEPS:
            self.array()
        following = Stack(self.source, self.indices, self.fuser)
        following.steps = (*self.steps, step)
        following.shape, following.dtype = step.output(self.shape, self.dtype)
        return following

    def take(self, rows: np.ndarray) -> "Stack":
        if self.steps:
            self.array()
        if not isinstance(self.source, np.ndarray):
            return Stack([self.source[row] for row in rows], None, self.fuser)
        return Stack(self.source, rows if self.indices is None else self.indices[rows], self.fuser)

    def write_to(self, out: np.ndarray) -> None:
        """Compute the values into a C-contiguous array."""
        if self.steps and self.fuser is not None:
            self.fuser(self.source, self.indices, self.steps, out)
        elif not isinstance(self.source, np.ndarray):
            for row, item in enumerate(self.source):
                out[row] = item
        elif self.indices is None:
            out[...] = self.source
        elif self.source.flags.c_contiguous and self.source.flags.aligned:
            self.source.take(self.indices, 0, out=out, mode="clip")
        else:  # `take` would first copy the whole source.
            out[...] = self.source[self.indices]

    def array(self) -> np.ndarray:
        """Return the values with a leading batch axis. They may be the dataset's own, so never write to them."""
        if self.steps or self.indices is not None or not isinstance(self.source, np.ndarray):
            if not self.steps and len(self) == 1:
                out = np.asarray(self[0])[None]
            else:
                out = np.empty((len(self), *self.shape), self.dtype)
                self.write_to(out)
            self.source = out
            self.indices = None
            self.steps = ()
            return out
        return self.source


# One value for each sample.
Column = Stack | np.ndarray | list[Any]
