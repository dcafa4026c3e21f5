"""Values that change with the epoch, and learning-rate schedules for an LRScheduler.

A Scheduler can take the place of a dataset, batch size, op, Trace or optimizer. For example,
`batch_size=EpochScheduler({1: 32, 3: 64})` doubles the batch size from epoch 3 on.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeAlias, TypeVar

from fepipe._core import checks
from fepipe.errors import ConfigError

__all__ = ["EpochScheduler", "RepeatScheduler", "Scheduler", "cosine_decay", "warmup_cosine", "warmup_linear"]

T = TypeVar("T", covariant=True)


class Scheduler(Generic[T]):
    """A value for each epoch. None switches the item off."""

    def get_current_value(self, epoch: int) -> T | None:
        """Return the value for an epoch, counted from 1."""
        raise NotImplementedError

    def get_all_values(self) -> list[T | None]:
        """Return every value that any epoch can have."""
        raise NotImplementedError


class EpochScheduler(Scheduler[T]):
    """Give the value at the largest key that is not above the epoch, and None before the first key."""

    def __init__(self, epoch_dict: Mapping[int, T | None]) -> None:
        if not isinstance(epoch_dict, Mapping) or not epoch_dict:
            raise ConfigError(f"EpochScheduler takes a dict such as {{1: first, 3: later}}, but got {epoch_dict!r}.")
        for epoch in epoch_dict:
            checks.whole_number("Each key of an EpochScheduler", epoch)
        self.epoch_dict = dict(sorted(epoch_dict.items(), key=lambda entry: entry[0]))

    def get_current_value(self, epoch: int) -> T | None:
        started = [start for start in self.epoch_dict if start <= epoch]
        return self.epoch_dict[max(started)] if started else None

    def get_all_values(self) -> list[T | None]:
        return list(self.epoch_dict.values())


class RepeatScheduler(Scheduler[T]):
    """Go through a list, one item an epoch, and start again at its end."""

    def __init__(self, repeat_list: Sequence[T | None]) -> None:
        if not isinstance(repeat_list, list | tuple) or len(repeat_list) < 2:
            raise ConfigError(f"RepeatScheduler takes a list of two or more items, but got {repeat_list!r}.")
        self.repeat_list: list[T | None] = list(repeat_list)

    def get_current_value(self, epoch: int) -> T | None:
        return self.repeat_list[(epoch - 1) % len(self.repeat_list)]

    def get_all_values(self) -> list[T | None]:
        return list(self.repeat_list)


def cosine_decay(
    time: int,
    cycle_length: int,
    init_lr: float,
    min_lr: float = 1e-6,
    start: int = 1,
    cycle_multiplier: float = 1,
    warmup: bool = False,
) -> float:
    """Return a learning rate that falls from `init_lr` to `min_lr` along half a cosine, and then starts again.

    Args:
        time: the step or epoch, from 1.
        cycle_length: the length of the first cycle.
        init_lr: the learning rate before `start`, and the top of each cycle.
        min_lr: the learning rate at the last `time` of each cycle.
        start: when the first cycle begins.
        cycle_multiplier: how many times longer each cycle is than the one before.
        warmup: rise in a straight line to `init_lr` before `start`.
    """
    length = checks.number("cycle_length", cycle_length, 1)
    growth = checks.number("cycle_multiplier", cycle_multiplier, 1)
    if time < start:
        return float(init_lr * time / start if warmup else init_lr)
    position = float(time - start + 1)
    if growth == 1:
        position = (position - 1) % length + 1
    while position > length:
        position, length = position - length, length * growth
    return float(min_lr + (init_lr - min_lr) * (1 + math.cos(math.pi * position / length)) / 2)


def warmup_cosine(step: int, total_steps: int, init_lr: float, warmup_steps: int = 0, min_lr: float = 0.0) -> float:
    """Return a learning rate that rises in a straight line from 0 to `init_lr`, and falls along half a cosine.

    It equals transformers' `get_cosine_schedule_with_warmup`. After `total_steps` it stays at `min_lr`.

    Args:
        step: from 1. The first step of a warm-up has a learning rate of 0, and the step after its last has `init_lr`.
        total_steps: how many there are, with those of the warm-up.
        init_lr: the highest learning rate.
        warmup_steps: how many steps it rises for.
        min_lr: the learning rate that it falls towards.
    """

    def share(done: int, length: int) -> float:
        return 0.5 * (1 + math.cos(math.pi * (done / length)))

    return _warmed_up(share, step, total_steps, init_lr, warmup_steps, min_lr)


def warmup_linear(step: int, total_steps: int, init_lr: float, warmup_steps: int = 0, min_lr: float = 0.0) -> float:
    """As `warmup_cosine`, but it falls in a straight line, like transformers' `get_linear_schedule_with_warmup`."""
    return _warmed_up(lambda done, length: (length - done) / length, step, total_steps, init_lr, warmup_steps, min_lr)


def _warmed_up(
    share: Callable[[int, int], float], step: int, total_steps: int, init_lr: float, warmup_steps: int, min_lr: float
) -> float:
    """`share` gives what is left of the rate when so many of the falling steps are done."""
    done = checks.whole_number("step", step) - 1
    total = checks.whole_number("total_steps", total_steps)
    rising = checks.whole_number("warmup_steps", warmup_steps, 0, total)
    top = checks.number("init_lr", init_lr, 0)
    bottom = checks.number("min_lr", min_lr, 0, top)
    if done < rising:
        return top * (done / rising)
    return bottom if done >= total else bottom + (top - bottom) * share(done - rising, total - rising)


# An item, a schedule of such items, or None for no item.
Scheduled: TypeAlias = Scheduler[T] | T | None


def _at_epoch(item: Scheduled[T], epoch: int) -> T | None:
    while isinstance(item, Scheduler):
        item = item.get_current_value(epoch)
    return item


def _items_at_epoch(items: Iterable[Scheduled[T]], epoch: int) -> list[T]:
    return [value for item in items if (value := _at_epoch(item, epoch)) is not None]


def _items_ever(items: Iterable[Scheduled[T]]) -> list[T]:
    """List every value that the items take in any epoch, each once."""
    found: list[T] = []
    for item in items:
        if isinstance(item, Scheduler):
            found += _items_ever(item.get_all_values())
        elif item is not None:
            found.append(item)
    return list({id(value): value for value in found}.values())
