"""Drive one of PyTorch's learning rate schedulers."""

import copy
import inspect
import warnings
from collections.abc import Callable

from torch.optim.lr_scheduler import LRScheduler

from fepipe._core.generators import RandomGenerators
from fepipe._core.stateful import Restore, preserved
from fepipe.backends._protocol import Optimizer, Schedule
from fepipe.errors import ConfigError

_MEMBERS = ("params", "param_names")


class _Settings:
    """All of an optimizer's groups but their weights. They go by place, since loading a state replaces the groups."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def snapshot(self) -> Restore:
        groups = self._optimizer.param_groups
        saved = [{name: copy.deepcopy(group[name]) for name in group if name not in _MEMBERS} for group in groups]

        def restore() -> None:
            for group, settings in zip(self._optimizer.param_groups, saved, strict=False):
                members = {name: group[name] for name in _MEMBERS if name in group}
                group.clear()
                group.update(members | copy.deepcopy(settings))

        return restore


def _require_steppable(scheduler: object) -> None:
    name = type(scheduler).__name__
    if not callable(step := getattr(scheduler, "step", None)):
        raise ConfigError(f"scheduler must return a torch scheduler, but returned {name}. For a number, use lr_fn.")
    for needed in inspect.signature(step).parameters.values():
        if needed.default is needed.empty and needed.kind not in (needed.VAR_POSITIONAL, needed.VAR_KEYWORD):
            raise ConfigError(
                f"The step of {name} needs {needed.name!r}, and an LRScheduler steps with no argument. To follow a "
                "metric, add fepipe.traces.ReduceLROnPlateau to the traces."
            )


class TorchSchedule(Schedule):
    """A scheduler's own state may hold functions, so it is never stored. A new one takes the same steps again."""

    def __init__(self, optimizer: Optimizer, make: Callable[[Optimizer], object]) -> None:
        self._optimizer = optimizer
        self._make = make
        self._scheduler: LRScheduler | None = None
        self._restore_settings = _Settings(optimizer).snapshot()
        self.steps: int | None = None

    def go_to(self, steps: int) -> None:
        if self._scheduler is not None:
            self._step_until(self._scheduler, steps)
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
            self._scheduler = self._new() if self.steps is None else self._replayed(self.steps)
            self._step_until(self._scheduler, steps)

    def _new(self) -> LRScheduler:
        self._restore_settings()
        scheduler: LRScheduler = self._make(self._optimizer)
        _require_steppable(scheduler)
        if getattr(scheduler, "optimizer", self._optimizer) is not self._optimizer:
            raise ConfigError("scheduler must make its scheduler for the optimizer that it is given, and no other.")
        self.steps = 0
        return scheduler

    def _replayed(self, steps: int) -> LRScheduler:
        with preserved(_Settings(self._optimizer), RandomGenerators()):
            scheduler = self._new()
            self._step_until(scheduler, steps)
        return scheduler

    def _step_until(self, scheduler: LRScheduler, steps: int) -> None:
        for step in range(self.steps or 0, steps):
            scheduler.step()
            self.steps = step + 1

    def resume(self, steps: int | None) -> None:
        self._scheduler = None
        self.steps = steps

    def close(self) -> None:
        self._restore_settings()
