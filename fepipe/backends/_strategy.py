"""The part of a Strategy that a step needs: the backward pass, and the reduction of its gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fepipe._core.weighted import Weighted
from fepipe.backends._protocol import Backend, Model, Tensor
from fepipe.backends._registry import tensors_of

# Weights, and a gradient for each.
Gradients = tuple[Sequence[Tensor], list[Tensor]]
# It lists a model's trainable weights.
Trainable = Callable[[], list[Tensor]]


def safe_divisor(weight: Tensor) -> Tensor:
    """Where there was nothing to score, the total is 0 and stays so."""
    tensors = tensors_of(weight)
    return tensors.where(weight > 0, weight, tensors.constant(1, weight))


@dataclass(slots=True)
class BackwardPass:
    """What an UpdateOp asks for: the gradients of a mean loss.

    Attributes:
        scale: what the loss is multiplied by on the way, if anything.
        count: how many tokens or pixels the loss is a mean of, or None for the batch's samples.
        accumulated: for an op that accumulates. If this batch ends an update, it returns the totals so far, by the
            weights' ids, and otherwise None.
    """

    model: Model
    trainable: Trainable
    loss: Tensor
    weights: Sequence[Tensor]
    tape: object
    retain: bool
    scale: Tensor | None
    count: Tensor | None
    accumulated: Callable[[], Weighted[dict[int, Tensor]] | None] | None


class StepStrategy:
    """These are the answers of one process. All but `total_samples` and `gather` work inside a graph.

    Attributes:
        is_dry_run: the step is only being tried, so a user's op must update nothing.
        is_sharded: each process holds a part of every weight, so none can run a model alone.
    """

    is_sharded = False

    def __init__(self, is_dry_run: bool = False) -> None:
        self.is_dry_run = is_dry_run

    def allows_compiling(self) -> bool:
        return True

    def total_samples(self, own: int) -> int:
        """Return the size of the whole batch, of which this process has `own` samples."""
        return own

    def gather(self, value: object) -> list[Any]:
        return [value]

    def backward(self, backend: Backend, asked: BackwardPass) -> list[Tensor | None]:
        """Return a gradient, or None, for each weight. `reduce` and `divide` finish what this leaves undone."""
        autodiff, scale = backend.autodiff, asked.scale
        if scale is None:
            return autodiff.weight_gradients(asked.loss, asked.weights, asked.tape, asked.retain)
        loss = backend.tensors.constant(asked.loss, scale) * scale
        scaled = autodiff.weight_gradients(loss, asked.weights, asked.tape, asked.retain)
        return [None if gradient is None else autodiff.divided(gradient, scale) for gradient in scaled]

    def weight_of_batch(self, own: Tensor) -> Tensor:
        """Return what the gradients from `backward` weigh among those of other batches."""
        return own

    def loss_scale(self, scale: Tensor, own: Tensor, total: Tensor) -> Tensor:
        """Return the scale for the mean loss of `own` samples among `total`."""
        return scale

    def reduce(
        self, trainable: Trainable, weights: Sequence[Tensor], means: list[Tensor], weight: Tensor | None = None
    ) -> Gradients:
        """Turn the gradients of this process's mean loss into the whole batch's. By default, samples weigh alike."""
        return weights, means

    def divide(self, trainable: Trainable, weights: Sequence[Tensor], sums: Weighted[list[Tensor]]) -> Gradients:
        """Turn the gradients of this process's total loss into those of the mean over all."""
        divisor = safe_divisor(sums.weight)
        return weights, [total / divisor for total in sums.total]

    def holds_everywhere(self, condition: Tensor) -> Tensor:
        return condition


ONE_PROCESS = StepStrategy()
DRY_RUN = StepStrategy(is_dry_run=True)
