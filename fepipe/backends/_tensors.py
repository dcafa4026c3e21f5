"""The half of the seam that needs no model: what fepipe asks of one kind of array."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np

# The frameworks' own objects, whose types cannot be named without importing a framework.
Tensor = Any
Model = Any
Layer = Any
Optimizer = Any
Axes = int | Sequence[int] | None
# One turn of a loop, from its values to the next ones.
Turn = Callable[[list[Any]], list[Any]]


class Tensors(Protocol):
    """Arithmetic on one kind of array. NumPy has this part too. The bodies here are those of the simplest kind.

    Attributes:
        name: "np", "torch" or "tf".
        channel_axis: where a batch of images has its channels, by that library's custom.
        least_log: where that library's own losses clip the logarithm of a probability.
    """

    name: str
    channel_axis: int
    least_log: float = math.log(1e-7)

    def is_tensor(self, value: object) -> bool: ...
    def from_numpy(self, array: np.ndarray) -> Tensor: ...
    def to_numpy(self, tensor: Tensor) -> np.ndarray: ...
    def to_bits(self, tensor: Tensor) -> np.ndarray:
        """Return floats of a dtype that NumPy lacks as integers with the same bits."""
        array = np.asarray(tensor)
        return array.view(f"i{array.itemsize}")

    def from_bits(self, integers: np.ndarray, dtype: str) -> Tensor:
        return integers.view(dtype)

    def own_rows(self, tensor: Tensor) -> Tensor | None:
        """Return this rank's rows of a sharded tensor, and None for any other."""
        return None

    def from_own_rows(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        """Undo `own_rows`."""
        return rows

    def taken_apart(self, tensor: Tensor) -> tuple[Tensor, dict[str, object]]:
        """Return dense values to store, and notes to store beside them: the "device", and the places if "sparse"."""
        return tensor, {}

    def put_together(self, values: Tensor, places: Mapping[str, object]) -> Tensor:
        return values

    def constant(self, value: object, like: Tensor) -> Tensor:
        """Make a tensor with the dtype and device of another."""

    def beside(self, array: np.ndarray, like: Tensor) -> Tensor:
        """Make a tensor with the array's own dtype, on the device of another."""
        return self.from_numpy(array)

    def fails_late(self, tensor: Tensor) -> bool:
        """Tell whether a kernel that is given a bad index would spoil the device, rather than raise."""
        return False

    def has_value(self, tensor: Tensor) -> bool:
        """Tell whether it can be read, which it cannot while a graph is being traced."""
        return True

    def mask_of(self, tensor: Tensor) -> Tensor | None:
        """Return the padding mask that Keras hangs on a layer's output. `detach` and `cast` hand it on."""
        return None

    def detach(self, tensor: Tensor) -> Tensor: ...
    def dtype(self, tensor: Tensor) -> str: ...
    def cast(self, tensor: Tensor, dtype: str) -> Tensor: ...
    def shape(self, tensor: Tensor) -> list[Tensor | int]:
        """Return each axis's length: a number, or a tensor where a graph leaves it open."""

    def call(self, function: str, *tensors: Tensor) -> Tensor:
        """Apply an element-wise function, named as in NumPy, or "sigmoid", "softplus" or "matmul"."""

    def reduce(self, how: str, tensor: Tensor, axis: Axes, keepdims: bool) -> Tensor:
        """`how` is "sum", "mean", "max" or "min"."""

    def argmax(self, tensor: Tensor, axis: int) -> Tensor: ...
    def clip(self, tensor: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor: ...
    def where(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor: ...
    def reshape(self, tensor: Tensor, shape: Sequence[Tensor | int]) -> Tensor: ...
    def permute(self, tensor: Tensor, axes: Sequence[int]) -> Tensor: ...
    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor: ...
    def roll(self, tensor: Tensor, shifts: Sequence[int], axes: Sequence[int]) -> Tensor: ...
    def flip(self, tensor: Tensor, axes: Sequence[int]) -> Tensor: ...
    def sort(self, tensor: Tensor) -> Tensor:
        """Sort the last axis."""

    def arange(self, count: Tensor | int, like: Tensor) -> Tensor:
        """Count from 0 in int64, on the device of another tensor."""

    def gather(self, tensor: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        """Index one axis, with indices from 0."""

    def pick(self, rows: Tensor, labels: Tensor) -> Tensor:
        """Take one entry of each row of a matrix. A label that is out of range raises."""

    def log_softmax(self, tensor: Tensor) -> Tensor:
        """Normalise the last axis."""

    def logits_behind(self, probabilities: Tensor, axis: int | None) -> tuple[Tensor, Tensor] | None:
        """Return the logits that a softmax over the axis, or for None a sigmoid, may have had, and whether it did."""
        return None

    def label_cross_entropy(self, logits: Tensor, labels: Tensor, average: bool) -> Tensor:
        """Take (N, classes) and (N,). A label that is out of range raises."""

    def usual_cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor | None:
        """Return the mean of `label_cross_entropy` if the two are fit for it as they stand, and otherwise None."""
        return None

    def checked(self, tensor: Tensor, wrong: Tensor, fail: Callable[[], None]) -> Tensor:
        """Return the tensor, unless any of `wrong` is true: then call `fail`, or in a graph raise as it runs."""
        if wrong.any():
            fail()
        return tensor

    def postponing_checks(self) -> AbstractContextManager[None]:
        """Within the block, `checked` waits for no device. It gives zeros where `wrong`, and fails when settled."""
        return nullcontext()

    def with_the_checks(self, scalar: Tensor) -> Tensor:
        """Bring a float32 to the host in the one wait of the postponed checks. Read it only once they are settled."""
        return scalar

    def settle_checks(self) -> None:
        """Wait for the postponed checks, and raise if one has failed."""
        return

    def random(self, kind: str, shape: Sequence[Tensor | int], like: Tensor | None = None) -> Tensor:
        """Draw "uniform" or "normal" float32, from the state that a checkpoint keeps and a dry run puts back."""

    def choose(self, number: Tensor, branches: Sequence[Callable[[], list[Any]]]) -> list[Any]:
        """Return what the branch of that number returns. A graph traces all, and runs one."""
        return branches[int(number)]()

    def loop(self, goes_on: Callable[[list[Any]], object], turn: Turn, values: list[Any], most: float) -> list[Any]:
        """Replace the values by `turn(values)` while `goes_on(values)`, at `most` so many times."""
        while most > 0 and goes_on(values):
            values = turn(values)
            most = most - 1
        return values

    def watch(self, tensor: Tensor, tape: object) -> None:
        """Record what is computed from the tensor from now on."""

    def gradients(
        self, target: Tensor, sources: Sequence[Tensor], tape: object, higher_order: bool, retain: bool
    ) -> list[Tensor | None]:
        """Differentiate the sum of the target. A source that it does not depend on gets None."""
