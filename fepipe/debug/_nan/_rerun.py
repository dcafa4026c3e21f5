"""Run a step that failed once more, eagerly and with the same random numbers, leaving everything as it is now."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from fepipe._core.seeds import SampleRef
from fepipe._core.values import Keys
from fepipe._estimator._state import load_random_state, load_states
from fepipe._instrument._events import Subscriber
from fepipe._network._network import Network, NetworkPlan
from fepipe._pipeline._iterator import IteratorState
from fepipe._pipeline._pipeline import Pipeline
from fepipe._pipeline._request import Request
from fepipe.backends import to_number
from fepipe.backends._built import built
from fepipe.backends._protocol import Tensor
from fepipe.backends._shared import non_finite
from fepipe.errors import ConfigError
from fepipe.ops._op import State
from fepipe.ops.tensorop import UpdateOp
from fepipe.ops.tensorop._op_states import own_generators
from fepipe.ops.tensorop._plan import own_batch
from fepipe.ops.tensorop._step import Step, StepResult, dry_run
from fepipe.ops.tensorop._update import Update


@dataclass
class Incident:
    """A step that was not finite, with what it takes to run it again. The models are as they were before it.

    Attributes:
        request: the pass that the batch came from, and `data_state` the state of its iterator just before the batch.
        random: the random state before the step, and `op_states` that of the TensorOps.
        losses: those of the training steps before it, and `norms` their gradient norms.
    """

    request: Request
    data_state: IteratorState | None
    step: int
    batch: Keys
    size: int
    samples: list[SampleRef]
    random: State
    op_states: State
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)


@dataclass
class Outcome:
    """What was not finite in a rerun, by name, in the order of suspicion."""

    losses: dict[str, Tensor]
    buffers: list[str]
    gradients: list[tuple[Update, Tensor]]
    overflowing: list[Update]

    def __bool__(self) -> bool:
        return bool(self.losses or self.buffers or self.gradients or self.overflowing)


class Rerun:
    """`agreed` settles what the ranks may see differently, where they must all run the same attempts."""

    def __init__(
        self, pipeline: Pipeline, network: Network, incident: Incident, agreed: Callable[[bool], bool] = bool
    ) -> None:
        if network.backend is None:
            raise ConfigError("A NaN search needs a Network with a model.")
        request = incident.request
        self.pipeline = pipeline
        self.network = network
        self.incident = incident
        self.agreed = agreed
        self.backend = network.backend
        self._loss_keys = sorted(network.get_loss_keys())
        self.plan = NetworkPlan(network, request.mode, request.epoch, request.ds_id).step_plan()
        self.plan.step_type = None  # An incident holds the slice that failed, and not the whole batch.
        self.unreplayable = False
        self._masks = [name for name, value in self._bad_buffers().items() if np.isinf(to_number(value)).any()]

    def _bad_buffers(self) -> dict[str, Tensor]:
        buffers = {
            f"{model.model_name}.{name}": buffer
            for model in self.plan.models
            for name, buffer in self.backend.models.buffers(model).items()
        }
        return non_finite(self.backend, buffers)

    @contextmanager
    def before_the_step(self) -> Iterator[Step]:
        """Yield a dry run that starts from the moment before the step."""
        ops = self.plan.every_op
        with dry_run(self.plan, updates="replay", wanted=self._loss_keys) as step:
            load_random_state(self.backend, own_generators(ops), self.incident.random)
            load_states([op for op in ops if not isinstance(op, UpdateOp)], self.incident.op_states, quiet=True)
            yield step

    def attempt(self, step: Step, batch: Keys, subscriber: Subscriber | None = None) -> StepResult:
        incident = self.incident
        inputs = own_batch({key: batch[key] for key in self.plan.inputs}, self.backend)
        return step(inputs, incident.request.epoch, incident.step, incident.size, subscriber)

    def outcome(self, result: StepResult) -> Outcome:
        """Say what was not finite. Call it before the dry run ends, which puts the buffers back."""

        def is_finite(tensor: Tensor) -> bool:
            return bool(self.backend.autodiff.all_finite([tensor]))

        losses = dict(result.outputs)
        for update in result.updates:
            if is_finite(losses.get(update.op.loss_name, update.loss)):
                losses[update.op.loss_name] = update.loss
        judged = [update for update in result.updates if not _may_overflow(update)]
        return Outcome(
            {key: loss for key, loss in losses.items() if not is_finite(loss)},
            [name for name in self._bad_buffers() if name not in self._masks],
            [(update, gradient) for update in judged for gradient in update.gradients if not is_finite(gradient)],
            [update for update in judged if not is_finite(self.backend.autodiff.norm(update.gradients))],
        )

    def fails_on(self, batch: Keys) -> bool:
        with self.before_the_step() as step:
            return bool(self.outcome(self.attempt(step, batch)))


def _may_overflow(update: Update) -> bool:
    """Above a loss scale of 1, an overflow among the gradients is the scaler's ordinary business."""
    scaler = built(update.op.model).loss_scaler
    return scaler is not None and bool(scaler.scale > 1)
