"""Functions on models that come from `build`."""

from fepipe._core import checks
from fepipe.backends._built import built, current_optimizer
from fepipe.backends._protocol import Model


def get_lr(model: Model) -> float:
    """Return the learning rate of the model's present optimizer."""
    return built(model, "get_lr").backend.get_lr(current_optimizer(model, "get_lr"))


def set_lr(model: Model, lr: float) -> None:
    """Set the learning rate of the model's present optimizer."""
    built(model, "set_lr").backend.set_lr(current_optimizer(model, "set_lr"), checks.number("lr", lr, 0))
