"""The part of a backend that follows anyone's training loop, without being told of its models."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from fepipe.backends._programs import Value
from fepipe.backends._tensors import Layer, Model, Optimizer, Tensor


@dataclass(slots=True, eq=False)
class Pass:
    """A call of a layer with weights that no other layer made.

    Attributes:
        inputs: the tensors among its arguments, and `outputs` those of its result.
        value_of: tells how a tensor was made. That costs time.
        records: the framework was recording gradients.
    """

    model: Model
    source: str | None
    inputs: list[Tensor]
    outputs: list[Tensor]
    value_of: Callable[[Tensor], Value]
    training: bool
    records: bool


@dataclass(slots=True, eq=False)
class Backward:
    """A backward pass that is about to begin. `loss` has no loss scale, and `value` tells how it was made."""

    loss: Tensor
    value_of: Callable[[Tensor], Value]
    source: str | None
    is_scaled: bool
    _total: float | None = None

    @property
    def value(self) -> Value:
        return self.value_of(self.loss)

    @property
    def total(self) -> float:
        """The loss as a number. The first call waits for the device."""
        if self._total is None:
            self._total = float(self.loss.detach().sum() if self.loss.ndim else self.loss.item())
        return self._total


@dataclass(slots=True, eq=False)
class Clipping:
    """`argument` is that of an UpdateOp which does the same."""

    weights: list[Tensor]
    argument: str
    limit: float
    source: str | None


@dataclass(slots=True, eq=False)
class Fetch:
    """A batch that a loader has given, or None at the end of an epoch. `indices` are its samples' in the dataset."""

    loader: object
    batch: object
    indices: list[int] | None
    seconds: float


class LoopListener:
    """Override the events that you need. Keep no tensor that holds a graph."""

    def on_fetch(self, event: Fetch) -> None: ...
    def on_pass(self, event: Pass) -> None: ...
    def before_backward(self, event: Backward) -> None: ...
    def after_backward(self, event: Backward) -> None: ...
    def on_unscale(self, optimizer: Optimizer) -> None: ...
    def on_clipping(self, event: Clipping) -> None: ...
    def on_new_optimizer(self, optimizer: Optimizer) -> None: ...
    def on_new_scheduler(self, scheduler: Any, source: str | None) -> None: ...
    def before_step(self, optimizer: Optimizer, source: str | None) -> None:
        """The gradients are ready. With a closure, this comes after each call of it."""

    def after_step(self, optimizer: Optimizer) -> None: ...
    def on_fault(self, error: Exception) -> None:
        """Following the loop has failed, and no more events come."""


class Following(Protocol):
    """A loop that is being followed.

    Attributes:
        naming: look up the script's names for tensors and layers, which costs time.
        names: those of layers and weights, by their id.
    """

    naming: bool
    names: dict[int, str]

    def name_now(self) -> None:
        """Look the names up once, whatever `naming` says."""

    def paused(self) -> AbstractContextManager[None]: ...
    def latest(self) -> tuple[Value, Tensor] | None:
        """Return the last result of a model, or the last single number made from one, since a backward pass."""


class Loops(Protocol):
    # Even a lone model is tried within `as_one_model`.
    NEEDS_HOLDER: bool = False

    def following(self, listener: LoopListener) -> AbstractContextManager[Following]:
        """Tell the listener what this thread does within the block. No result changes."""

    def aside(self) -> AbstractContextManager[object]:
        """Compute as a fresh script would, whatever block of the script's this is within, and on this rank alone."""
        return nullcontext()

    def without_other_ranks(self) -> AbstractContextManager[object]:
        """Raise IncompleteError where the block would wait for other ranks."""
        return nullcontext()

    def copies(self, originals: Sequence[object]) -> list[Any]:
        """Copy layers, weights and optimizers, with what they share. The script's own hooks are left out."""

    def free_memory(self, model: Model) -> int | None:
        """Return the free bytes of the model's device, unless that is the host."""

    def as_one_model(self, parts: Mapping[str, Layer | Tensor]) -> Model: ...
    def evaluating(self, layer: Layer) -> AbstractContextManager[None]: ...
    def train_only(self, model: Model, weights: Iterable[Tensor]) -> None: ...
    def unschedule(self, optimizer: Optimizer) -> None:
        """Take the marks of a scheduler off the copy of an optimizer."""

    def mend_statistics(self, model: Model) -> None:
        """Take out of the running statistics what a pass that was not finite has left there."""

    def as_input(self, tensor: Tensor, value: Value) -> Tensor:
        """Give an outside value's dummy the dtype and device of the real one, and its need for a gradient."""

    def weights_behind(self, loss: Tensor) -> list[Tensor]: ...
    def gradient_of(self, weight: Tensor) -> Tensor | None: ...
    def changes(self, tensor: Tensor) -> int:
        """Count the in-place changes to a tensor."""

    def depends_on_mode(self, layer: Layer) -> bool:
        """Tell whether a layer acts differently in training."""
