"""What `build` attaches to a model."""

from dataclasses import dataclass, field

from fepipe.backends._loss_scaler import LossScaler
from fepipe.backends._protocol import Backend, Model, Optimizer, Tensor
from fepipe.backends._registry import get_backend
from fepipe.backends._strategy import ONE_PROCESS, StepStrategy
from fepipe.errors import ConfigError


@dataclass
class Built:
    """A model's settings.

    Attributes:
        precision: the dtype of mixed precision, or None.
        loaded: its weights have been read from a file.
        trained: a call of `fit` has run it, or it has a checkpoint's weights.
        marks: a few values of each weight, as `build` left them.
        strategy: that of the run or dry run which is using the model.
        is_sharded: each rank holds a part of every weight.
    """

    backend_name: str
    device: object
    precision: str | None
    loss_scaler: LossScaler | None = None
    loaded: bool = False
    trained: bool = False
    marks: dict[str, bytes] = field(default_factory=dict)
    strategy: StepStrategy = ONE_PROCESS
    is_sharded: bool = False
    sync_batch_norm: bool = False

    def __post_init__(self) -> None:
        if self.precision == "float16":
            self.loss_scaler = LossScaler(self.backend, self.device)

    @property
    def scaler_variables(self) -> list[Tensor]:
        return [] if self.loss_scaler is None else self.loss_scaler.variables()

    @property
    def backend(self) -> Backend:
        return get_backend(self.backend_name)


def attach(model: Model, **attributes: object) -> None:
    """Set attributes past Keras's tracking, which would take an optimizer for a part of the model."""
    for name, value in attributes.items():
        object.__setattr__(model, name, value)


def is_built(model: Model) -> bool:
    return isinstance(getattr(model, "_fepipe", None), Built)


def built(model: Model, user: str = "This") -> Built:
    found = getattr(model, "_fepipe", None)
    if not isinstance(found, Built):
        raise ConfigError(
            f"{user} needs a model that comes from fepipe.build, but got "
            f"{getattr(model, '__name__', type(model).__name__)}. "
            "Make it with model = fepipe.build(model_fn=lambda: ..., optimizer_fn='adam')."
        )
    return found


def current_optimizer(model: Model, user: str) -> Optimizer:
    built(model, user)
    if model.current_optimizer is None:
        raise ConfigError(
            f"{user} needs an optimizer, and {model.model_name!r} has none now. Give build an optimizer_fn."
        )
    return model.current_optimizer


def _has_values(weight: Tensor) -> bool:
    return not getattr(weight, "is_meta", False) and "sparse" not in str(getattr(weight, "layout", ""))


def weight_marks(backend: Backend, model: Model) -> dict[str, bytes]:
    """Return a few values of each weight, which tell at little cost whether the weights have been replaced."""
    tensors = backend.tensors

    def mark(weight: Tensor) -> bytes:
        corner = weight[(slice(2),) * len(weight.shape)]
        return tensors.to_numpy(tensors.cast(corner, "float32")).tobytes()

    weights = backend.models.weights(model).items()
    return {name: mark(weight) for name, weight in weights if "float" in tensors.dtype(weight) and _has_values(weight)}
