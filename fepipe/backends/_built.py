"""What `build` attaches to a model."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fepipe.backends._protocol import Backend, Model
from fepipe.backends._registry import get_backend
from fepipe.errors import ConfigError

_FIRST_LOSS_SCALE = 2.0**15


@dataclass
class Built:
    """A model's settings.

    Attributes:
        precision: the dtype of mixed precision, or None.
        scaling: if the loss is scaled, the scale, the count of good steps since it changed, and of steps skipped.
        steps_to_double: how many good steps double the scale.
        loaded: its weights have been read from a file.
        trained: a call of `fit` has run it, or it has a checkpoint's weights.
        marks: a few values of each weight, as `build` left them.
        in_trial: updates are switched off, because the step is only being looked at.
        exchange: while the model is trained by several ranks, their Exchange.
    """

    backend_name: str
    device: Any
    precision: str | None
    scaling: list[Any] = field(default_factory=list)
    steps_to_double: float = 2000
    loaded: bool = False
    trained: bool = False
    marks: dict[str, bytes] = field(default_factory=dict)
    in_trial: bool = False
    exchange: Any = None

    def __post_init__(self) -> None:
        if self.precision == "float16":
            self.scale_loss(_FIRST_LOSS_SCALE, self.steps_to_double)

    def scale_loss(self, first_scale: float, steps_to_double: float) -> None:
        self.steps_to_double = steps_to_double
        self.scaling = [self.backend.variable(np.array(n, np.float32), self.device) for n in (first_scale, 0, 0)]

    @property
    def backend(self) -> Backend:
        return get_backend(self.backend_name)


def attach(model: Model, **attributes: Any) -> None:
    """Set attributes past Keras's tracking, which would take an optimizer for a part of the model."""
    for name, value in attributes.items():
        object.__setattr__(model, name, value)


def is_built(model: Model) -> bool:
    return isinstance(getattr(model, "_fepipe", None), Built)


def built(model: Model, user: str = "This") -> Built:
    if not isinstance(found := getattr(model, "_fepipe", None), Built):
        raise ConfigError(
            f"{user} needs a model that comes from fepipe.build, but got "
            f"{getattr(model, '__name__', type(model).__name__)}. "
            "Make it with model = fepipe.build(model_fn=lambda: ..., optimizer_fn='adam')."
        )
    return found


def current_optimizer(model: Model, user: str) -> Any:
    built(model, user)
    if model.current_optimizer is None:
        raise ConfigError(
            f"{user} needs an optimizer, and {model.model_name!r} has none now. Give build an optimizer_fn."
        )
    return model.current_optimizer
