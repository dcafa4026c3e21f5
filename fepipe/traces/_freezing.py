"""Freeze and unfreeze layers as a run goes on."""

import math
from contextlib import ExitStack

from fepipe._core import checks
from fepipe._core.keys import title
from fepipe._core.stateful import StateDict
from fepipe._estimator._data import Data
from fepipe._estimator._state import optimizers_of
from fepipe._estimator._trace import Trace
from fepipe._estimator._trained import make_lazy_weights
from fepipe._instrument._weights import Choice, chosen_parts
from fepipe.backends._built import built
from fepipe.backends._protocol import Model
from fepipe.backends._shared import LAZY_SEED
from fepipe.errors import ConfigError
from fepipe.schedule import _items_ever
from fepipe.traces._updates import is_accumulating


class FreezeTrace(Trace):
    """Freeze some layers at one step, and unfreeze them at a later one.

    With `FreezeTrace(model, "*", exclude="*.bias", unfreeze_at=200)`, only the biases train in steps 1 to 199. To
    unfreeze in stages, give each part its own Trace. Two of them may not hold the same weight frozen at once.

    A batch norm whose weights are all frozen runs as in evaluation and keeps its statistics, while dropout stays on.
    During gradient accumulation, a change waits for the next update to begin. The layers stay as they are after `fit`.

    Args:
        layers: a name, a pattern such as "encoder.*" or "*.bias", a layer class, or a list of these. A layer stands
            for all the weights in it.
        freeze_at: the first step in which they are frozen.
        unfreeze_at: the first step in which they train, even those that `model_fn` had frozen. None is never.
        exclude: what to leave out of `layers`, given in the same way.
    """

    def __init__(
        self,
        model: Model,
        layers: object,
        *,
        freeze_at: int = 1,
        unfreeze_at: int | None = None,
        exclude: object = None,
    ) -> None:
        super().__init__(mode="train")
        self._backend = built(model, "FreezeTrace").backend
        self.model = model
        self.layers = layers
        self.exclude = exclude
        self.freeze_at = checks.whole_number("freeze_at", freeze_at)
        if unfreeze_at is not None:
            unfreeze_at = checks.whole_number("unfreeze_at", unfreeze_at, self.freeze_at + 1)
        self.unfreeze_at = unfreeze_at
        self._stage = "before"
        if not hasattr(model, LAZY_SEED):
            _parts_of(self)

    def on_prepare(self, cleanup: ExitStack) -> None:
        if self.model not in self.system.network.models:
            raise ConfigError(f"{title(self)} is for {self.model.model_name!r}, which the Network does not run.")
        make_lazy_weights(self.system)
        self._parts = _parts_of(self)
        if self.unfreeze_at is not None:
            self._require_held()
        for other in _items_ever(self.system.traces):
            if isinstance(other, FreezeTrace) and other is not self and other.model is self.model:
                self._refuse_overlap(other)

    def _require_held(self) -> None:
        held = [self._backend.optimizers.held_by(optimizer) for optimizer in optimizers_of(self.model)]
        known = {id(weight) for weights in held for weight in weights or ()}
        missing = [name for name, weight in self._parts.weights.items() if id(weight) not in known]
        if missing and None not in held:
            raise ConfigError(
                f"{title(self)} would unfreeze {missing[0]!r}, which no optimizer of {self.model.model_name!r} holds, "
                "so it would never learn. In optimizer_fn, pass on all the weights, also the frozen ones."
            )

    def _refuse_overlap(self, other: "FreezeTrace") -> None:
        shared = sorted(self._parts.weights.keys() & _parts_of(other).weights.keys())
        if shared and self.freeze_at <= other.freeze_at <= (self.unfreeze_at or math.inf):
            raise ConfigError(
                f"{title(self)} and {title(other)} both freeze {shared[0]!r} at step {other.freeze_at}, so either "
                "could say when it trains again. Take it out of one of them with exclude=."
            )

    def _stage_at(self, step: int) -> str:
        if step < self.freeze_at:
            return "before"
        return "frozen" if step < (self.unfreeze_at or math.inf) else "after"

    def on_batch_begin(self, data: Data) -> None:
        system = self.system
        stage = self._stage_at(system.progress.step)
        is_first = system.progress.batches == 1
        if not is_first and (stage == self._stage or is_accumulating(system, self.model)):
            return
        # Before its time it only takes back what it has itself frozen, in an earlier call of `fit`.
        if stage != "before" or self._stage == "frozen":
            weights = list(self._parts.weights.values())
            self._backend.models.set_trainable(self.model, self._parts.layers, weights, stage != "frozen")
            system.renew_step()
        self._stage = stage

    def state_dict(self) -> StateDict:
        return {"stage": self._stage}

    def load_state_dict(self, state: StateDict) -> None:
        self._stage = state["stage"]


def _parts_of(trace: FreezeTrace) -> Choice:
    return chosen_parts(built(trace.model).backend, trace.model, trace.layers, trace.exclude)
