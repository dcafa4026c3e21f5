"""Apply a step's updates, and with the guard on hold back all of them if anything is not finite."""

from collections.abc import Sequence
from typing import Any

from fepipe.backends._built import built
from fepipe.backends._protocol import Backend, Model, Restore, Tensor
from fepipe.backends._shared import saved_variables
from fepipe.ops._runner import HIDDEN
from fepipe.ops.tensorop._update import Update

# What a guarded step adds to its outputs.
WAS_FINITE = HIDDEN + "finite"
WEIGHT_NORM = HIDDEN + "weight norm after"
RANDOM_BEFORE = HIDDEN + "random state"
GRADIENT_NORM = HIDDEN + "gradient norm"


class Updates:
    """The gradients of one step, between the ops that find them and the moment that they are applied."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.waiting: list[Update] = []
        self.exchange: Any = None

    def add(self, update: Update) -> None:
        self.waiting.append(update)

    def apply(self, last: bool, losses: Sequence[Tensor] = ()) -> None:
        """Apply those that are due. Deferred ones are due after the `last` op."""
        for update in self._due(last):
            update.op._apply(update)

    def _due(self, last: bool) -> list[Update]:
        due = self.waiting if last else [update for update in self.waiting if not update.op.defer]
        self.waiting = [] if last else [update for update in self.waiting if update.op.defer]
        self.backend.tensors.settle_checks()
        for update in due:
            update.op._prepare(update)
        return due

    def outcome(self) -> dict[str, Any]:
        return {}


class HeldUpdates(Updates):
    """For a step that is only looked at. The gradients stay in `waiting`."""

    def apply(self, last: bool, losses: Sequence[Tensor] = ()) -> None:
        pass


class GuardedUpdates(Updates):
    """Apply nothing, and put the buffers back, unless losses, gradients and buffers are all finite.

    Args:
        watched: each model that has buffers, and the names of those that held an infinity from the start, as masks do.
    """

    def __init__(self, backend: Backend, watched: Sequence[tuple[Model, set[str]]]) -> None:
        super().__init__(backend)
        self._watched = watched
        self._undo: list[Restore] = [backend.snapshot(model) for model, _ in watched]
        self._random_before = backend.random_state()
        self._finite: Any = True
        self._applied: list[Update] = []
        self._norms: list[Tensor] = []

    def _suspects(self, due: Sequence[Update]) -> list[Tensor]:
        tensors, suspects = self.backend.tensors, []
        for model, exempt in self._watched:
            buffers = self.backend.buffers(model).items()
            suspects += [buffer for name, buffer in buffers if name not in exempt and "float" in tensors.dtype(buffer)]
        for update in due:
            # A norm that overflows on finite gradients counts too: it would leave an infinity in Adam's state.
            self._norms.append(norm := self.backend.norm(update.gradients))
            if scaling := built(update.op.model).scaling:
                # An overflow is the loss scaler's ordinary business, until it has no smaller scale left to try.
                norm = tensors.where(scaling[0] > 1, tensors.constant(0, norm), norm)
            suspects += [update.loss, norm]
        return suspects

    def apply(self, last: bool, losses: Sequence[Tensor] = ()) -> None:
        backend, due = self.backend, self._due(last)
        finite = backend.all_finite([*self._suspects(due), *losses])
        self._finite = self._finite & (finite if self.exchange is None else self.exchange.all(finite))
        if not last:  # A later op may yet fail, and then these updates are taken back.
            for update in due:
                self._undo.append(backend.snapshot(update.op.model, True, update.op.model.current_optimizer))
                self._undo.append(saved_variables(backend, update.op._variables()))

        def apply_all() -> None:
            for update in due:
                update.op._apply(update)

        def undo_all() -> None:
            for undo in reversed(self._undo if last else ()):
                undo()

        self._applied += due
        backend.branch(self._finite, apply_all, undo_all)

    def outcome(self) -> dict[str, Any]:
        outcome = {WAS_FINITE: self._finite, RANDOM_BEFORE: self._random_before}
        if self._applied:
            outcome[WEIGHT_NORM] = self.backend.norm([weight for update in self._applied for weight in update.weights])
            outcome[GRADIENT_NORM] = sum(self._norms[1:], self._norms[0])
        return outcome
