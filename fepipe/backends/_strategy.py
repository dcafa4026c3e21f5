"""The part of a Strategy that a step needs: the backward pass, and the reduction of its gradients."""

from collections.abc import Callable, Sequence
from typing import Any

from fepipe._core.weighted import Weighted
from fepipe.backends._protocol import Backend, Tensor
from fepipe.backends._registry import tensors_of

# Weights, and a gradient for each.
Gradients = tuple[Sequence[Tensor], list[Tensor]]
# It lists a model's trainable weights.
Trainable = Callable[[], list[Tensor]]


def safe_divisor(weight: Tensor) -> Tensor:
    """Where there was nothing to score, the total is 0 and stays so."""
    tensors = tensors_of(weight)
    return tensors.where(weight > 0, weight, tensors.constant(1, weight))


class StepStrategy:
    """These are the answers of one process. All but `total_samples` and `gather` work inside a graph.

    Attributes:
        is_dry_run: the step is only being tried, so a user's op must update nothing.
    """

    def __init__(self, is_dry_run: bool = False) -> None:
        self.is_dry_run = is_dry_run

    def allows_compiling(self) -> bool:
        return True

    def total_samples(self, own: int) -> int:
        """Return the size of the whole batch, of which this process has `own` samples."""
        return own

    def gather(self, value: object) -> list[Any]:
        return [value]

    def backward(
        self, backend: Backend, loss: Tensor, weights: Sequence[Tensor], tape: object, retain: bool
    ) -> list[Tensor | None]:
        return backend.autodiff.weight_gradients(loss, weights, tape, retain)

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
