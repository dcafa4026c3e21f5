"""Traces that change the learning rate, or end the run."""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from fepipe._core import checks
from fepipe._core.keys import EVERY_KEY, Names, parse_keys, title
from fepipe._core.stateful import StateDict
from fepipe._core.values import facts_of, leaves
from fepipe._estimator._data import Data
from fepipe._estimator._system import plain
from fepipe._estimator._trace import PerDSTrace, Trace, TraceOrder
from fepipe._estimator._warmup import name_samples
from fepipe._estimator._wiring import active_traces
from fepipe.backends import get_lr, set_lr, to_number
from fepipe.backends._built import built
from fepipe.backends._protocol import Model, Optimizer
from fepipe.errors import ConfigError, NonFiniteError
from fepipe.traces._best import BestWatcher, metric_or_loss
from fepipe.traces._ema import averaged
from fepipe.traces._schedules import Schedules, optimizer_number
from fepipe.traces._unseen import Unseen
from fepipe.traces._updates import has_updated


def _rate_key(model: Model, user: str) -> str:
    built(model, user)
    if model.optimizer is None:
        raise ConfigError(f"{user} needs an optimizer, and {model.model_name!r} has none. Give build an optimizer_fn.")
    return f"{model.model_name}_lr"


def _clock_of(lr_fn: Callable[..., object]) -> inspect.Parameter:
    try:
        parameters = list(inspect.signature(lr_fn).parameters.values())
    except ValueError:
        parameters = []
    clocks = [parameter for parameter in parameters if parameter.name in ("step", "epoch")]
    if len(clocks) != 1 or any(other.default is other.empty for other in parameters if other is not clocks[0]):
        advice = "Write lambda step: ..., or lambda epoch: ..."
        if any(parameter.name.startswith("opt") for parameter in parameters):
            advice = "For a torch scheduler, write scheduler=lambda optimizer: ..."
        raise ConfigError(
            "lr_fn must take one argument, named step or epoch, which says when it is applied, but it takes "
            f"({', '.join(map(str, parameters))}). {advice}"
        )
    return clocks[0]


class LRScheduler(PerDSTrace):
    """Set the learning rate before each training step or epoch, and log it as "<model name>_lr".

    Write `LRScheduler(model, lambda step: warmup_cosine(step, 1000, 1e-3, warmup_steps=100))`, with a function of
    `fepipe.schedule` or your own. The cuts that a ReduceLROnPlateau has made multiply the learning rate, so a warm-up
    and cuts can be combined.

    In a run by epochs, `step` counts batches. So with gradient accumulation (`merge_grad`), count a schedule's length
    in batches, or give the Estimator `max_steps`.

    Args:
        lr_fn: returns the learning rate. Its argument counts from 1, and is named `step` or `epoch`.
        scheduler: in place of `lr_fn`, a function that takes the torch optimizer and returns a scheduler for it, such
            as `lambda optimizer: OneCycleLR(optimizer, 1e-3, total_steps=1000)`. That steps once for each update of
            the model, as in a plain loop. It starts from the optimizer's settings at the call of `fit`, and they are
            put back when `fit` ends. A resumed run makes a new scheduler and steps it up to the checkpoint. For one
            whose `step` needs a metric, use the Trace ReduceLROnPlateau.
    """

    def __init__(
        self,
        model: Model,
        lr_fn: Callable[..., float] | None = None,
        ds_id: Names = None,
        *,
        scheduler: Callable[[Optimizer], object] | None = None,
    ) -> None:
        super().__init__(None, _rate_key(model, "LRScheduler"), "train", ds_id)
        if (lr_fn is None) == (scheduler is None):
            raise ConfigError("LRScheduler takes either lr_fn or scheduler.")
        self.model = model
        self.lr_fn = lr_fn
        self._clock = None if lr_fn is None else _clock_of(checks.function("lr_fn", lr_fn))
        self._schedules = None if scheduler is None else Schedules(model, scheduler)
        # A resumed epoch begins twice, a step may have several batches, and lr_fn may build on the present rate.
        self._applied: list[object] = []
        self._cutters: list[ReduceLROnPlateau] = []

    @property
    def rate_unit(self) -> str:
        """What the rate follows: "step" or "epoch"."""
        return "step" if self._clock is None else self._clock.name

    def apply_rate(self, time: int) -> None:
        """Set the model's rate to that of this step or epoch."""
        if self.model.current_optimizer is None:
            return
        if self._schedules is not None:
            self._schedules.try_out(time)
        elif self.lr_fn is not None and self._clock is not None:
            scale = self._take_back_cuts()
            by_name = self._clock.kind is not self._clock.POSITIONAL_ONLY
            rate = self.lr_fn(**{self._clock.name: time}) if by_name else self.lr_fn(time)
            rate = checks.number(f"The learning rate from lr_fn({self._clock.name}={time})", plain(rate), 0)
            set_lr(self.model, rate * scale)

    def _take_back_cuts(self) -> float:
        """Return their product. The next rate may be made from the present one, and would then be cut twice."""
        scale: float = math.prod(cutter.scale for cutter in self._cutters)
        if 0 < scale < 1:
            set_lr(self.model, get_lr(self.model) / scale)
        return scale

    def _apply_once(self, time: int, place: object) -> None:
        if [time, place] != self._applied:
            self.apply_rate(time)
            self._applied = [time, place]

    def on_prepare(self, cleanup: ExitStack) -> None:
        if self._schedules is not None:
            cleanup.enter_context(self._schedules.running())

    def on_begin(self, data: Data) -> None:
        self._applied = []

    def on_ds_begin(self, data: Data) -> None:
        if self.rate_unit == "epoch":
            self._apply_once(self.system.epoch_idx, self.system.ds_id if self.ds_id else "")

    def on_epoch_begin(self, data: Data) -> None:
        others = active_traces(self.system, "eval", self.system.epoch_idx)
        self._cutters = [each for each in others if isinstance(each, ReduceLROnPlateau) and each.model is self.model]
        if self._schedules is not None:
            self._refuse_rivals()
        if not self.ds_id:
            self.on_ds_begin(data)

    def _refuse_rivals(self) -> None:
        for other in active_traces(self.system, "train", self.system.epoch_idx):
            is_rival = isinstance(other, LRScheduler) and other is not self and other.model is self.model
            if is_rival and not (self.ds_id and other.ds_id):
                raise ConfigError(
                    f"{title(self)} and {title(other)} would both set the learning rate of "
                    f"{self.model.model_name!r}. Keep one, and join torch's schedulers with its SequentialLR or "
                    "ChainedScheduler."
                )

    def on_batch_begin(self, data: Data) -> None:
        if self.model.current_optimizer is None or self.rate_unit == "epoch":
            return
        if self._schedules is None:
            self._apply_once(self.system.progress.step, optimizer_number(self.model))
        elif self._schedules.is_behind:
            scale = self._take_back_cuts()
            self._schedules.catch_up()
            if scale != 1:
                set_lr(self.model, get_lr(self.model) * scale)

    def on_batch_end(self, data: Data) -> None:
        if self.model.current_optimizer is None:
            return
        if self._schedules is not None and has_updated(self.system, self.model):
            self._schedules.count_update()
        if self.system.is_logging_step:
            data.write_with_log(self.outputs[0], get_lr(self.model))

    def state_dict(self) -> StateDict:
        return {"applied": self._applied} | ({} if self._schedules is None else self._schedules.state_dict())

    def load_state_dict(self, state: StateDict) -> None:
        self._applied = state["applied"]
        if self._schedules is not None:
            self._schedules.load_state_dict(state)


class EarlyStopping(BestWatcher):
    """Stop the run when a loss or metric has not improved for `patience` evaluations in a row. 0 acts as 1.

    Args:
        monitor: the key to follow.
        min_delta: a value is better only by more than this.
        compare: "min" or "max". By default, the direction that the loss or metric declares.
        baseline: the value to beat at first.
        mode: "train" judges each training epoch instead of each evaluation.
        restore_best: keep a copy of every model's best weights and buffers in main memory, and put them back however
            the run ends: by patience, the last epoch, another Trace or an error.

    Attributes:
        best_epoch: the epoch of the best value so far, or None. `best_step` is its step.
    """

    _ARGUMENT = "compare"

    def __init__(
        self,
        monitor: str = "loss",
        min_delta: float = 0.0,
        patience: int = 0,
        compare: str | None = None,
        baseline: float | None = None,
        mode: str = "eval",
        *,
        restore_best: bool = False,
    ) -> None:
        super().__init__(monitor, compare, None, checks.one_of("mode", mode, ("train", "eval")), min_delta, baseline)
        self.monitor = monitor
        self.patience = checks.whole_number("patience", patience, 0)
        self.restore_best = checks.one_of("restore_best", restore_best, (False, True))

    def _reset(self) -> None:
        super()._reset()
        self.best_epoch: int | None = None
        self.best_step: int | None = None
        self._weights: list[dict[str, np.ndarray]] = []

    def _is_spent(self) -> bool:
        return self.wait >= max(self.patience, 1)

    def _judged(self, better: bool, data: Data) -> None:
        if better:
            self.best_epoch, self.best_step = self.system.epoch_idx, self.system.global_step
            if self.restore_best:
                self._keep_weights()
        elif self._is_spent():
            self.system.stop_training = True
            unit = "evaluation" if self.system.is_by_steps and self.system.mode == "eval" else "epoch"
            data.write_with_log("stopped_early", f"{self.monitor} was no better for {self.wait} {unit}(s)")

    def _keep_weights(self) -> None:
        with averaged(self.system):
            self._weights = [built(model).backend.state.model_state(model) for model in self.system.network.models]

    def on_end(self, data: Data) -> None:
        if self._weights:
            for model, weights in zip(self.system.network.models, self._weights, strict=True):
                built(model).backend.state.load_model_state(model, weights)
            data.write_with_log("restored_epoch", self.best_epoch)
            if self.system.is_by_steps:
                data.write_with_log("restored_step", self.best_step)

    def state_dict(self) -> StateDict:
        best = {"best_epoch": self.best_epoch, "best_step": self.best_step, "weights": self._weights}
        return super().state_dict() | best

    def _load_best(self, state: StateDict) -> None:
        super()._load_best(state)
        self.best_epoch, self.best_step = state["best_epoch"], state.get("best_step")
        self._weights = state["weights"] if self.restore_best else []
        if self._is_spent():
            self.system.stop_training = True


class ReduceLROnPlateau(BestWatcher):
    """Multiply the learning rate by `factor` after `patience` evaluations in a row that are not better.

    Args:
        metric: the key to follow. By default, the model's only loss.
        best_mode: "min" or "max". By default, the direction that the loss or metric declares.

    Attributes:
        scale: the product of its cuts so far. An LRScheduler of the same model multiplies its learning rates by it.
    """

    _ARGUMENT = "best_mode"

    def __init__(
        self,
        model: Model,
        metric: str | None = None,
        patience: int = 10,
        factor: float = 0.1,
        best_mode: str | None = None,
        min_lr: float = 1e-6,
    ) -> None:
        self.model = model
        self.metric = metric_or_loss(model, metric, "ReduceLROnPlateau")
        super().__init__(self.metric, best_mode, _rate_key(model, "ReduceLROnPlateau"), "eval")
        self.patience = checks.whole_number("patience", patience, 0)
        self.factor = checks.number("factor", factor, 0, 1)
        self.min_lr = checks.number("min_lr", min_lr, 0)

    def _reset(self) -> None:
        super()._reset()
        self.scale = 1.0

    def _judged(self, better: bool, data: Data) -> None:
        if not better and self.wait >= self.patience and self.model.current_optimizer is not None:
            self.wait = 0
            rate = get_lr(self.model)
            if rate > self.min_lr:
                lowered = max(rate * self.factor, self.min_lr)
                set_lr(self.model, lowered)
                self.scale *= lowered / rate
            data.write_with_log(self.outputs[0], get_lr(self.model))

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"scale": self.scale}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self.scale = state.get("scale", 1.0)


class TerminateOnNaN(Trace):
    """End the run with a NonFiniteError at a NaN or infinity. The step's update has been applied by then.

    NaNTrace holds the update back, and finds the cause.

    Args:
        monitor_names: the keys to check, by default the losses. "*" is the losses and all that Traces write.
    """

    run_order = TraceOrder.OUTPUT

    def __init__(self, monitor_names: Names = None, mode: Names = None, ds_id: Names = None) -> None:
        super().__init__(None, None, mode, ds_id)
        self.monitor_names = parse_keys(monitor_names)

    def optional_input_keys(self) -> list[str]:
        return [key for key in self.monitor_names if key != EVERY_KEY]

    def on_begin(self, data: Data) -> None:
        by_default = not self.monitor_names or EVERY_KEY in self.monitor_names
        self._keys = [*self.optional_input_keys(), *sorted(self.system.network.get_loss_keys() if by_default else ())]
        self._unseen = Unseen(self, self.optional_input_keys())

    def _check(self, data: Data) -> None:
        """Check the keys that this event has."""
        self._unseen.look_in(data)
        written = data.read_written() if EVERY_KEY in self.monitor_names else {}
        for key in filter(data.__contains__, [*self._keys, *written]):
            for value in map(to_number, leaves(data[key])):
                if value.dtype.kind in "fc" and not np.isfinite(value).all():
                    raise self._error(key, value)

    on_batch_end = on_epoch_end = _check

    def _error(self, key: str, value: np.ndarray) -> NonFiniteError:
        system = self.system
        when = f"in {system.mode} mode, at step {system.progress.step} of epoch {system.epoch_idx}"
        error = NonFiniteError(
            f"{key!r} is not finite {when}: {facts_of(value)}. Add NaNTrace() to the traces: it stops before the "
            "bad update, and names the samples, op and layer."
        )
        if system.phase.batch is not None:
            if value.shape[:1] == (system.batch_size,):
                error.rows = np.unique(np.nonzero(~np.isfinite(value))[0]).tolist()  # type: ignore[attr-defined]
            name_samples(error, system.phase.batch, f"at batch {system.batch_idx}")
        return error

    def on_end(self, data: Data) -> None:
        self._unseen.report()
