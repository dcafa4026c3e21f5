"""The Strategy: all that depends on how many processes share a run."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fepipe._core.stateful import StateDict
from fepipe._core.values import Keys, map_leaves
from fepipe._estimator._data import Data
from fepipe._pipeline._iterator import BatchIterator, IteratorState
from fepipe._pipeline._visits import LoadedBatch, Share
from fepipe.backends._conversion import to_numpy
from fepipe.backends._protocol import Model
from fepipe.backends._strategy import StepStrategy
from fepipe.ops.tensorop._step import Step

if TYPE_CHECKING:
    from fepipe._estimator._handlers import Handler
    from fepipe._estimator._system import System
    from fepipe._estimator._trace import Trace
    from fepipe._estimator._wiring import Wiring

T = TypeVar("T")
# Each batch, with the state from which the data would go on after it.
Batches = Generator[tuple[LoadedBatch, IteratorState], None, None]


class Strategy(StepStrategy):
    """One process does everything. With several, every rank must make the same calls in the same order.

    Attributes:
        share: which part of each batch this process loads, or None for all.
        signal: the signal that the run has agreed to stop for, or 0.
    """

    share: Share | None = None

    def __init__(self, system: "System") -> None:
        super().__init__()
        self.system = system
        self.signal = 0

    def running(self) -> AbstractContextManager[None]:
        """Surround a call of `fit` or `test`."""
        return nullcontext()

    def describe(self) -> dict[str, int]:
        """Return what the first line of the log should say."""
        return {}

    def own_name(self, name: str) -> str:
        """Return a name for a file that no other process gives to its own."""
        return name if self.share is None else f"{name}-rank{self.share[0]}"

    # Talking to the others

    def gather(self, value: object) -> list[Any]:
        return [map_leaves(to_numpy, value)]

    def from_rank_zero(self, function: Callable[[], T]) -> T:
        """Call a function on rank 0 alone, and return its result on all."""
        return function()

    def on_rank_zero(self, function: Callable[[], object]) -> None:
        """Call a function on rank 0 alone. The others do not wait for it."""
        function()

    def own_traces(self, traces: Iterable["Trace"]) -> list["Trace"]:
        """Keep those that run in this process."""
        return list(traces)

    # Batches and steps

    def batches(self, iterator: BatchIterator, wiring: "Wiring", traces: Sequence["Trace"]) -> Batches:
        """Yield this process's batches, until the data ends or a stop has been agreed."""
        system = self.system
        for batch in iterator:
            yield batch, iterator.state_dict()
            if system.stop_training or system.signal:
                break
        self.agree_on_stop()

    def listeners(self, handlers: Sequence["Handler"], needed: Sequence[str] = ()) -> Sequence["Handler"]:
        """Keep the handlers that should see the present batch. The step reads the `needed` keys."""
        return handlers

    def take_step(self, step: Step, batch: LoadedBatch, run: Callable[[], Keys]) -> Keys:
        """Call `run`, which takes the step and returns its keys."""
        return run()

    def after_training_step(self) -> None: ...

    # Stopping

    def agree_on_stop(self) -> None:
        """A stop that any process has asked for, or a signal that any has had, now holds for all."""
        self.signal = self.system.signal

    def stops_before_step(self) -> bool:
        return self.system.stop_training

    # Results

    def end_training_phase(self) -> None:
        """Make every process evaluate, and leave behind, the same models."""

    def merge_metrics(self, traces: Sequence["Trace"]) -> None:
        """Give each Trace what all processes have counted."""

    def require_same_figures(self, traces: Sequence["Trace"], data: Data) -> None:
        """Raise if a user's Trace has written a figure that rests on this process's samples alone."""

    def share_weights(self, models: Sequence[Model]) -> None:
        """Give every process the weights and buffers of rank 0."""

    def drift(self) -> tuple[str, str] | None:
        """Return the name of a weight that differs between processes, and what was measured."""
        return None

    # Checkpoints

    def with_shards_stored(self, state: StateDict, folder: Path) -> StateDict:
        """Write this process's parts of sharded tensors, and return a state that refers to every process's."""
        return state

    def joint_checkpoint(self, own: StateDict) -> StateDict:
        """Return one checkpoint that holds every process's state."""
        return own

    def reseed(self) -> None:
        """Give each process its own random draws again, after all have loaded the same random state."""
