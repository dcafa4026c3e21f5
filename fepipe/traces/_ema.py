"""Evaluate and save a moving average of the weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fepipe._core import checks
from fepipe._core.keys import title
from fepipe._core.stateful import StateDict
from fepipe._estimator._data import Data
from fepipe._estimator._system import System
from fepipe._estimator._trace import TraceOrder
from fepipe._estimator._trained import WeightKeeper, make_lazy_weights
from fepipe.backends._average import WeightAverage
from fepipe.backends._built import built
from fepipe.backends._protocol import Model
from fepipe.errors import CheckpointError, ConfigError
from fepipe.schedule import _items_at_epoch, _items_ever
from fepipe.traces._updates import has_updated


class EMATrace(WeightKeeper):
    """Evaluate and save an exponential moving average of a model's weights.

    The average is that of torch's `swa_utils.AveragedModel` with `get_ema_multi_avg_fn`, on both backends.

    | When | The model holds |
    |---|---|
    | in training | its own weights, bit-identical to a run without this Trace |
    | in evaluation, and for the savers and `restore_best` | the average |
    | after `fit`, however it ends | the average, unless `restore_best` or `load_best_final` loads the best one |
    | in `test` and `predict` from a checkpoint | the average; until the run has ended, that needs this Trace |
    | in a second `fit` with the same Trace | its own weights again, and the average continues |
    | in a second `fit` with other weights or another Trace | what it has then, and a new average begins |

    Buffers, such as a batch norm's statistics, are not averaged. Only weights that train are copied, so a frozen base
    costs nothing. The average of 16-bit weights is kept in float32. Outside training, a second copy holds the model's
    own weights, and what a Trace writes to the averaged weights is lost.

    Args:
        decay: how much of the average each update keeps. The first update copies the weights.
    """

    run_order = TraceOrder.WEIGHTS

    def __init__(self, model: Model, decay: float = 0.999) -> None:
        super().__init__(mode=("train", "eval"))
        built(model, "EMATrace")
        self.model = model
        self.decay = checks.number("decay", decay, 0, 1)
        self._average = WeightAverage(model, self.decay)

    def on_prepare(self, cleanup: ExitStack) -> None:
        system, name = self.system, self.model.model_name
        if self.model not in system.network.models:
            raise ConfigError(f"{title(self)} is for {name!r}, which the Network does not run.")
        if any(other is not self and other.model is self.model for other in _averagers(system)):
            raise ConfigError(f"{name!r} has two EMATraces, and can be evaluated with only one average. Keep one.")
        is_active = [self in _items_at_epoch(system.traces, epoch) for epoch in system.foreseen_epochs]
        if is_active != sorted(is_active):
            raise ConfigError(f"A Scheduler may start {title(self)} late, but not switch it off again.")
        make_lazy_weights(system)

    def on_begin(self, data: Data) -> None:
        if self._average.is_intact():
            self._average.show(False)
        else:
            self._average = WeightAverage(self.model, self.decay)

    def _suit_mode(self, data: Data) -> None:
        """Any event may be the first after an evaluation was cut short, or after a checkpoint was loaded."""
        self._average.show(self.system.mode != "train")

    on_epoch_begin = on_batch_begin = on_ds_end = on_epoch_end = on_stop = _suit_mode

    def on_step_begin(self, data: Data) -> None:
        if self.system.mode == "train":
            self._average.include_trainable()

    def on_batch_end(self, data: Data) -> None:
        if self.system.mode == "train" and has_updated(self.system, self.model):
            self._average.update()

    def on_end(self, data: Data) -> None:
        self._average.show(False)  # A Keras optimizer with use_ema has just written over what was shown.
        self._average.show(True)

    @contextmanager
    def showing_average(self, wanted: bool) -> Iterator[None]:
        """Within the block the model holds the average, or else the weights of training."""
        before = self._average.is_shown
        try:
            self._average.show(wanted)
            yield
        finally:
            self._average.show(before)

    def load_final_weights(self, state: StateDict) -> None:
        average = WeightAverage(self.model, self.decay)
        average.load_state_dict(state)
        average.show(True)

    def state_dict(self) -> StateDict:
        return self._average.state_dict() | {"model": self.system.network.models.index(self.model)}

    def load_state_dict(self, state: StateDict) -> None:
        if state["model"] != self.system.network.models.index(self.model):
            raise CheckpointError(
                f"The saved average does not fit {self.model.model_name!r}. Keep the Traces in order."
            )
        self._average.show(False)
        self._average = WeightAverage(self.model, self.decay)
        self._average.load_state_dict(state)


def _averagers(system: System) -> list[EMATrace]:
    return [trace for trace in _items_ever(system.traces) if isinstance(trace, EMATrace)]


@contextmanager
def averaged(system: System, wanted: bool = True) -> Iterator[None]:
    """Within the block, each model that has an average holds it, or with False holds the weights of training."""
    with ExitStack() as stack:
        for trace in _averagers(system):
            stack.enter_context(trace.showing_average(wanted))
        yield
