"""Train for a few steps on one batch, and take it all back."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np

from fepipe._core.stateful import Attributes, preserved
from fepipe._core.users_code import reachable_from, users_classes
from fepipe._core.values import Keys, batch_length
from fepipe._estimator._wiring import active_traces
from fepipe.backends import get_lr, to_number
from fepipe.backends._built import attach, built
from fepipe.backends._protocol import Model
from fepipe.backends._stateful import OptimizerEffects, Variables
from fepipe.backends._strategy import ONE_PROCESS
from fepipe.debug._check._failures import non_finite
from fepipe.debug._check._findings import Finding
from fepipe.debug._check._heads import every_head
from fepipe.debug._check._probe import FullProbe, Weight, model_of
from fepipe.debug._check._reading import shared
from fepipe.debug._check._recording import Recording, shifted
from fepipe.debug._check._registry import NotRunError
from fepipe.ops._runner import Node
from fepipe.ops.tensorop._plan import StepPlan, own_batch
from fepipe.ops.tensorop._step import Step, dry_run

STEPS = 20
_MOST_STEPS, _MOST_VALUES = 100, 2e7
# Keras's optimizers clip by themselves.
_CLIPPING = ("clipnorm", "global_clipnorm", "clipvalue")


@dataclass
class Fit:
    """`before` and `after` are dry runs with the same draws, so that dropout does not blur their difference.

    Attributes:
        losses: of each step, before its update.
        failure: where a value stopped being finite, which ended the fit.
    """

    key: str
    before: Recording
    after: Recording
    losses: list[float] = field(default_factory=list)
    weights: dict[Weight, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    failure: Finding | None = None

    @property
    def start(self) -> float:
        return self.before.loss(self.key)

    @property
    def end(self) -> float:
        end = self.after.loss(self.key)
        return end if self.failure is None and np.isfinite(end) else np.inf

    @property
    def fall(self) -> float:
        """The share of the loss that went."""
        return (self.start - self.end) / max(abs(self.start), 1e-30)

    def cosine(self, direction: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> float:
        """Compare the whole change with a direction, which is made from each weight's first value and gradient."""
        sums = np.zeros(3)
        for weight, (old, new) in self.weights.items():
            if (gradient := self.before.gradients.get(id(weight.live))) is not None:
                live = gradient != 0
                change, way = (new - old)[live].astype(np.float64), direction(old, gradient)[live].astype(np.float64)
                sums += change @ way, change @ change, way @ way
        return float(sums[0] / (np.sqrt(sums[1] * sums[2]) + 1e-300))

    @property
    def shrinking(self) -> float:
        """The cosine between the whole change and the way to zero."""
        return self.cosine(lambda values, _: -values)


@runtime_checkable
class _Scheduler(Protocol):
    """An LRScheduler, which lies in the layer above."""

    model: Model

    @property
    def rate_unit(self) -> str: ...
    def apply_rate(self, time: int) -> None: ...


def schedulers_of(probe: FullProbe, model: Model) -> list[_Scheduler]:
    traces = active_traces(probe.system, "train", probe.epoch)
    return [trace for trace in traces if isinstance(trace, _Scheduler) and trace.model is model]


def rate_may_rise(probe: FullProbe, model: Model) -> bool:
    """Tell whether the first steps' rate may say little about the run's, as in a warm-up."""
    traces = active_traces(probe.system, "train", probe.epoch)
    held = [value for trace in traces if users_classes(type(trace)) for value in reachable_from(trace)]
    if model.optimizer is not model.current_optimizer or any(x is model or x is model.optimizer for x in held):
        return True
    if probe.backend.optimizers.is_scheduled(model.current_optimizer):
        return True
    total_epochs = len(probe.system.foreseen_epochs)
    with spare_optimizer(probe, model, None):
        for trace in schedulers_of(probe, model):
            first, last = (1, probe.planned_steps) if trace.rate_unit == "step" else (probe.epoch, total_epochs)
            rates = []
            for time in np.geomspace(1, last, 30):
                trace.apply_rate(max(round(time), first))
                rates.append(get_lr(model))
            if max(rates) > 2 * rates[0]:
                return True
    return False


@contextmanager
def spare_optimizer(probe: FullProbe, model: Model, adam_rate: float | None, clipped: bool = True) -> Iterator[None]:
    """Let the block step the model's optimizer, or a new Adam, and put all back after it."""
    backend = probe.backend
    parts = Attributes(model, "optimizer", "current_optimizer"), Variables(backend, built(model).scaler_variables)
    with preserved(*parts), ExitStack() as stack:
        if adam_rate is None:
            optimizer = backend.optimizers.spare(model.current_optimizer)
            stack.enter_context(preserved(OptimizerEffects(backend, model, optimizer)))
        else:
            optimizer = backend.optimizers.optimizer(model, "adam")
            backend.optimizers.set_lr(optimizer, adam_rate)
            for name in _CLIPPING if clipped else ():
                if limit := getattr(model.current_optimizer, name, None):
                    setattr(optimizer, name, limit)
        attach(model, optimizer=optimizer, current_optimizer=optimizer)
        yield


@contextmanager
def _short_training(
    probe: FullProbe, key: str, updates: list[Node], adam_rate: float | None, clipped: bool
) -> Iterator[Step]:
    """Yield a dry run in which only these UpdateOps act, so that a GAN's rivals are tried one at a time."""
    plan = StepPlan(probe.nodes, probe.backend, "train", probe.network.models)
    trained = list(map(model_of, updates))
    parts = [
        probe.users_attributes(plan),
        *(Attributes(model, "current_optimizer") for model in plan.models),
        *(Attributes(op, "merge_grad", "clip_value", "clip_norm") for op in plan.update_ops),
    ]
    with dry_run(plan, updates="guard", wanted={key}) as step, preserved(*parts), ExitStack() as stack:
        for model in plan.models:
            if model in trained:
                stack.enter_context(spare_optimizer(probe, model, adam_rate, clipped))
                built(model).strategy = ONE_PROCESS  # A user's own op may update it too.
            else:
                attach(model, current_optimizer=None)
        for op in plan.update_ops:
            op.merge_grad = 1  # Accumulation over copies of one batch would only take longer.
            if not clipped:
                op.clip_norm = op.clip_value = None
            if adam_rate is not None:  # Clipping makes sparse gradients dense, as Adam needs them.
                op.clip_value = op.clip_value or np.inf
        yield step


def fit(
    probe: FullProbe,
    key: str,
    batch: Keys | None = None,
    steps: int = STEPS,
    *,
    factor: float = 1.0,
    adam_rate: float | None = None,
    enough: Callable[[Recording], bool] | None = None,
    others: Sequence[Keys] = (),
    clipped: bool = True,
) -> Fit:
    """Train on one loss.

    Args:
        factor: stretch each update by this much, which stands for another rate on any optimizer and schedule.
        adam_rate: use a new Adam with this rate, in place of the models' optimizers.
        enough: asked every few steps; ends the fit early.
        others: further batches, which take turns with the one that the fit is judged on.
        clipped: False leaves the Estimator's clipping out.
    """
    updates = probe.trained_losses[key]
    batch = probe.first_batch if batch is None else batch
    weights = probe.trained(*updates)
    schedulers = [] if adam_rate else [trace for node in updates for trace in schedulers_of(probe, model_of(node))]
    before = probe.run(batch)
    result = Fit(key, before, before)
    first = [weight.values() for weight in weights]
    with _short_training(probe, key, updates, adam_rate, clipped) as step:
        if steps >= STEPS:
            step.expect_many()
        last = first
        for number, given in zip(range(1, steps + 1), itertools.cycle([batch, *others])):
            for trace in schedulers:
                trace.apply_rate(number if trace.rate_unit == "step" else probe.epoch)
            taken = step(own_batch(given, probe.backend), probe.epoch, number, batch_length(given))
            if not taken.finite:
                result.failure = non_finite(probe, given, f"in step {number}" + ("" if others else " on one batch"))
                break
            result.losses.append(float(np.mean(to_number(taken.outputs.get(key, given.get(key))))))
            if factor != 1:
                with np.errstate(over="ignore"):
                    last = [old + (weight.values() - old) * factor for weight, old in zip(weights, last, strict=True)]
                for weight, value in zip(weights, last, strict=True):
                    probe.backend.graphs.assign(weight.live, np.asarray(value))
            if enough is not None and number % 10 == 0 and enough(probe.run(batch)):
                break
        result.weights = {weight: (old, weight.values()) for weight, old in zip(weights, first, strict=True)}
    with probe.with_weights({weight: new for weight, (_, new) in result.weights.items()}):
        result.after = probe.run(batch)
    return result


@shared
def own_fit(probe: FullProbe, key: str, factor: float = 1.0) -> Fit:
    """The fit that several checks share: the first batch, with the Estimator's own optimizer."""
    return fit(probe, key, factor=factor)


def finite_fit(probe: FullProbe, key: str) -> Fit:
    own = own_fit(probe, key)
    if own.failure is not None:
        raise NotRunError("a step is not finite")
    return own


def affordable_steps(probe: FullProbe) -> int:
    """A small model may be tried for longer. Its size decides, so that the result does not depend on the machine."""
    shapes = [event.shape for event in probe.first_run.events] + [weight.shape for weight in probe.weights]
    values = sum(map(math.prod, shapes))
    return int(np.clip(_MOST_VALUES / max(values, 1), STEPS, _MOST_STEPS))


@shared
def is_pretrained(probe: FullProbe) -> bool:
    """Normalising layers start with equal gains, which only long training spreads out."""
    with_matrices = {weight.layer for weight in probe.weights if len(weight.shape) > 1}
    vectors = [w.values() for w in probe.weights if w.layer not in with_matrices and np.prod(w.shape) > 1]
    return any(np.mean(each > 0) > 0.9 and each.std() > 0.1 * each.mean() for each in vectors)


def diverges(probe: FullProbe, key: str) -> Fit | None:
    """Return a gentler fit that does better, if the loss leaps up at the Estimator's own rate."""
    own = own_fit(probe, key)
    # A model that has converged starts near 0, so its loss on the wrong samples' targets gives the scale.
    by_chance = [abs(head.loss(shifted(head.prediction))) for head in every_head(probe) if key in head.losses]
    scale = max(abs(own.start), max(by_chance, default=0.0))
    peak = max([*own.losses, own.end])
    if peak < own.start + 2 * scale:
        return None
    for factor in (1e-2, 1e-4):
        gentle = own_fit(probe, key, factor)
        if gentle.end < gentle.start and max(gentle.losses) < own.start + 2 * scale:
            return gentle if gentle.end < own.end or peak > own.start + 10 * scale else None
    return None
