"""What is heard of a loop that takes its gradients from a tape: Keras's `fit`, or a script's own."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from fepipe.backends._loops import Backward, Clipping
from fepipe.backends._tensors import Model, Optimizer, Tensor


@dataclass(eq=False)
class TapePass:
    """A call of a layer with weights that no other layer made.

    Attributes:
        training: as the script gave it, or None.
        is_new: the call made its weights.
        modes: whether each layer in it that depends on the mode acted as in training, by name.
    """

    model: Model
    source: str | None
    training: object
    is_taped: bool
    is_new: bool
    modes: dict[str, bool] = field(default_factory=dict)


@dataclass(eq=False)
class Gradient:
    """One call of `tape.gradient` by weights. `before` has each buffer of its models, and its value before they ran."""

    backward: Backward
    weights: list[Tensor]
    gradients: list[Tensor]
    passes: list[TapePass]
    before: list[tuple[Tensor, Tensor]]
    penalties_unread: list[TapePass]

    @property
    def variables(self) -> list[Tensor]:
        return [variable for each in self.passes for variable in each.model.variables]


@dataclass(eq=False)
class Applied:
    """An optimizer's step that is about to begin. In a graph that is being traced, no tensor has a value."""

    optimizer: Optimizer
    weights: list[Tensor]
    gradients: list[Tensor]
    source: str | None
    origins: list[Gradient]
    clipping: Clipping | None
    is_eager: bool


@dataclass(eq=False)
class GraphStep:
    """A call of a tf.function that steps optimizers.

    Attributes:
        variables: all that it reads or writes.
        again: runs it eagerly on the same arguments, which take `size` bytes. Or else the reason why that cannot be.
    """

    optimizers: list[Optimizer]
    variables: Sequence[Tensor]
    source: str | None
    again: Callable[[], object] | str
    size: int


@dataclass(eq=False)
class Fit:
    """A call of `fit`. `held_out` is the share of the arrays that it splits off for validation."""

    model: Model
    x: Any
    y: Any
    held_out: float
    source: str | None


class TapeListener:
    """Override the events that you need."""

    def before_fit(self, event: Fit) -> None: ...
    def after_fit(self, event: Fit) -> None: ...
    def on_wait(self, seconds: float) -> None: ...
    def on_pass(self, event: TapePass, first_input: Tensor | None, is_for_training: bool) -> None:
        """It ran, eagerly or in a graph. The input is None where a graph computes it."""

    def on_gradient(self, event: Gradient) -> None:
        """Only eager ones are heard."""

    def before_update(self, event: Applied) -> None: ...
    def on_assignment(self, variable: Tensor) -> None:
        """The script has given a variable a value, eagerly."""

    def before_graph(self, event: GraphStep) -> None: ...
    def after_graph(self, event: GraphStep, loss: float | None) -> None: ...
    def on_failed_evaluation(self, event: GraphStep) -> None:
        """A graph that trains nothing has given a loss of NaN. `again` takes that one's gradient."""

    def after_steps(self, optimizers: Sequence[Optimizer], count: int) -> None: ...
    def on_rest(self) -> None:
        """No tape records, and no layer runs, so the script's models can be tried."""

    def on_fault(self, error: Exception) -> None: ...


class Snapshot(Protocol):
    """Some variables' values, on the host."""

    def add(self, variables: Iterable[Tensor], known: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        """Take in those that are new to it, with their `known` values, or else their present ones."""

    def holds(self, variable: Tensor) -> bool: ...
    def put_back(self) -> None: ...
    def ruined(self) -> str | None:
        """Name a trainable one that was finite, and is not now."""


class TapeFollowing(Protocol):
    naming: bool
    names: dict[int, str]

    def name_now(self) -> None: ...
    def paused(self) -> AbstractContextManager[None]: ...
    def alone(self) -> AbstractContextManager[None]:
        """Hold back the Python code that tf.data runs ahead of the loop."""

    def snapshot(self) -> Snapshot: ...
    def rewound(self, snapshot: Snapshot) -> AbstractContextManager[None]:
        """Go back to a snapshot for the block. After it, those variables and the random generators are as before."""

    def rehearsing(self, listener: TapeListener, updates: bool) -> AbstractContextManager[None]:
        """Let another listener hear the block. Without `updates`, optimizers do nothing."""
