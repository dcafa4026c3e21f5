"""What `check` and the gradient check ask of TensorFlow."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from fepipe._core.files import is_library_file
from fepipe.backends._protocol import Checks, LossTerms, LossWrapper, Model, Optimizer, Tensor
from fepipe.backends._python_state import PythonState
from fepipe.backends._tensorflow import _internals as internals
from fepipe.backends._tensorflow._models import MODELS
from fepipe.backends._tensorflow._optimizers import unwrapped
from fepipe.backends._tensorflow._repeating import Repeated
from fepipe.errors import ConfigError


def _as_function(loss: object, factor: float) -> Callable[..., Tensor]:
    """Treat a loss as `compile` does, which gives a name or a function the truth in the prediction's rank."""
    try:
        function = keras.losses.get(loss)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"loss must be a Keras loss, its name or a function, but is {loss!r:.60}.") from error

    def term(prediction: Tensor, truth: Tensor, weights: Tensor | None = None) -> Tensor:
        if isinstance(function, keras.losses.Loss):
            return factor * function(truth, prediction, weights)
        truth = keras.ops.cast(truth, "float32")
        prediction = keras.ops.cast(prediction, "float32") if "16" in str(prediction.dtype) else prediction
        if len(truth.shape) == len(prediction.shape) - 1 and prediction.shape[-1] == 1:
            truth = truth[..., None]
        each = function(truth, prediction)
        if weights is not None:
            each = keras.ops.transpose(each) * keras.ops.transpose(keras.ops.cast(weights, each.dtype))
        return factor * keras.ops.mean(each)

    return term


class TensorflowChecks(Checks):
    def is_lazy(self, model: Model) -> bool:
        return not model.built

    def as_optimizer(self, optimizer: object) -> Optimizer:
        """A loss scaler is left out, since it expects the gradients of a loss that it has scaled."""
        if not isinstance(optimizer, keras.optimizers.Optimizer):
            raise ConfigError(f"optimizer must be the Keras optimizer that the loop steps, but is {optimizer!r:.60}.")
        return unwrapped(optimizer)

    def loss_terms(self, model: Model, loss: object, truth: Tensor) -> LossTerms:
        if not keras.tree.is_nested(truth):
            return {"": (None, _as_function(keras.tree.flatten(loss)[0], 1.0))}
        names = list(getattr(model, "output_names", None) or ())
        factors = internals.loss_weights(model)

        def part(whole: object, own: str | int) -> Any:
            """Outputs, truths and losses may each go by name or by place."""
            if isinstance(whole, Mapping):
                return whole.get(own if isinstance(own, str) else names[own])
            if isinstance(whole, list | tuple):
                return whole[names.index(own) if isinstance(own, str) else own]
            return whole

        terms: LossTerms = {}
        outputs = list(truth if isinstance(truth, Mapping) else range(len(truth)))
        for own in outputs:
            if part(loss, own) is not None:
                factor = 1.0 if part(factors, own) is None else part(factors, own)
                terms[f"_{own}"] = partial(part, own=own), _as_function(part(loss, own), factor)
        return terms

    @contextmanager
    def wrapping_losses(self, wrapper: LossWrapper) -> Iterator[None]:
        plain = keras.losses.Loss.__call__
        listening = {threading.get_ident()}

        def call(loss: keras.losses.Loss, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
            thread = threading.get_ident()
            if thread not in listening or not (tf.executing_eagerly() and all(map(tf.is_tensor, (y_true, y_pred)))):
                return plain(loss, y_true, y_pred, sample_weight)
            listening.remove(thread)
            try:
                return wrapper(type(loss).__name__, lambda p, t: plain(loss, t, p, sample_weight), y_pred, y_true)
            finally:
                listening.add(thread)

        keras.losses.Loss.__call__ = call
        try:
            yield
        finally:
            keras.losses.Loss.__call__ = plain

    @contextmanager
    def in_float64(self, models: Sequence[Model]) -> Iterator[None]:
        with ExitStack() as stack:
            keras.config.dtype_policy()  # Its first use settles the default for good, from floatx.
            stack.callback(keras.config.set_floatx, keras.config.floatx())
            keras.config.set_floatx("float64")
            for model in models:
                if not model.built:
                    raise ConfigError(f"{type(model).__name__} has not made its weights yet. Call it once first.")
                stack.enter_context(internals.computing_in("float64", MODELS.layers(model).values(), model.variables))
            yield

    def repeated(self, step: Callable[..., Any], state: PythonState) -> Callable[..., Any]:
        return Repeated(step, state)

    def custom_gradient_call(self) -> tuple[str, Callable[..., Tensor], list[Tensor]] | None:
        function, arguments = internals.running_custom_gradient() or (None, [])
        if function is None or is_library_file(getattr(getattr(function, "__code__", None), "co_filename", None)):
            return None
        return function.__name__, keras.ops.custom_gradient(function), arguments


PART: Checks = TensorflowChecks()
