"""What `check` asks of TensorFlow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras

from fepipe._core.files import is_library_file
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._tensorflow._backend import BACKEND
from fepipe.backends._tensorflow._internals import running_custom_gradient


def custom_gradient_call() -> tuple[str, Callable[..., Any], list[Any]] | None:
    """Return the name, the function and the arguments of a user's custom gradient that is running now."""
    function, arguments = running_custom_gradient() or (None, [])
    if function is None or is_library_file(getattr(getattr(function, "__code__", None), "co_filename", None)):
        return None
    return function.__name__, keras.ops.custom_gradient(function), arguments


def held_by(optimizer: Any) -> list[Any] | None:
    """A Keras optimizer takes the weights that it is given."""
    return None


def is_scheduled(optimizer: Any) -> bool:
    try:
        return not isinstance(optimizer.get_config().get("learning_rate"), int | float)
    except NotImplementedError:  # A user's own schedule need not have a config.
        return True


@contextmanager
def lent(optimizer: Any, model: Model) -> Iterator[Any]:
    """Yield an optimizer that goes on from where this one is, and leave no trace of its steps."""
    if not optimizer.built and not is_scheduled(optimizer):  # It could not be unbuilt again.
        yield type(optimizer).from_config(optimizer.get_config())
        return
    BACKEND.prepare_update(optimizer, model)
    restore = BACKEND.snapshot(model, False, optimizer)
    try:
        yield optimizer
    finally:
        restore()


def devices(model: Model) -> dict[str, str]:
    """TensorFlow copies between devices by itself."""
    return {}


def unregistered(model: Model) -> list[str]:
    """Keras tracks the layers in plain lists and dicts."""
    return []


def graph_behind(tensor: Tensor) -> Callable[[], Any] | None:
    """A tensor holds no graph: the tape does."""
    return None


def as_loss(loss: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a loss of this framework's custom as a function of the prediction and the truth."""
    losses = keras.tree.map_structure(keras.losses.get, loss)

    def total(prediction: Any, truth: Any) -> Tensor:
        if callable(losses) and not keras.tree.is_nested(prediction):
            return losses(truth, prediction)
        predictions, truths = keras.tree.flatten(prediction), keras.tree.flatten(truth)
        each = [losses] * len(truths) if callable(losses) else keras.tree.flatten(losses)
        return sum(keras.ops.mean(one(t, p)) for one, t, p in zip(each, truths, predictions, strict=True))

    return total
