"""What a TensorOp needs to run a model, take gradients and apply them by itself."""

from collections.abc import Callable, Sequence
from typing import Any

from fepipe._core.values import leaves, map_leaves
from fepipe.backends._built import Built, built, current_optimizer, is_built
from fepipe.backends._protocol import Model
from fepipe.backends._registry import backend_of_model, tensors_of
from fepipe.backends._tensors import Tensor
from fepipe.errors import ConfigError, DisconnectedLossError


def feed_forward(model: Model, *x: object, training: bool = True) -> Any:
    """Run a model, from `build` or not. Inputs go to its device, and floats take its float type."""
    backend = backend_of_model(model)
    settings = built(model) if is_built(model) else Built(backend.name, backend.devices.device_of(model), None)
    tensors = backend.tensors

    def floats_as(dtype: str, values: object) -> Any:
        return map_leaves(
            lambda v: tensors.cast(v, dtype) if tensors.is_tensor(v) and "float" in tensors.dtype(v) else v, values
        )

    inputs = floats_as(backend.models.float_dtype(model), backend.devices.to_device(list(x), settings.device))
    result = backend.models.forward(model, inputs, {}, training, settings.precision)
    return result if settings.precision is None else floats_as("float32", result)


def watch(tensor: Tensor, tape: object = None) -> Tensor:
    """Make a float tensor one that later results can be differentiated by, and return it.

    Args:
        tape: `state["tape"]`, which TensorFlow needs.
    """
    tensors = tensors_of(tensor)
    if "float" not in tensors.dtype(tensor):
        raise ConfigError(
            f"Only floats have gradients, and this is {tensors.dtype(tensor)}. Cast it first, as ToFloat or Minmax do."
        )
    tensors.watch(tensor, tape)
    return tensor


def get_gradient(
    target: Tensor,
    sources: Tensor | Sequence[Tensor],
    higher_order: bool = False,
    tape: object = None,
    retain_graph: bool = True,
) -> Any:
    """Differentiate the sum of `target` by a tensor, or by each in a list. One that has no part in it gets None.

    Args:
        higher_order: let the gradient be differentiated in turn.
        tape: `state["tape"]`, which TensorFlow needs.
        retain_graph: False frees torch's record, after which nothing more can be differentiated through it.

    Raises:
        DisconnectedLossError: the target depends on none of the sources.
    """
    found = tensors_of(target).gradients(target, leaves(sources), tape, higher_order, retain_graph)
    if all(gradient is None for gradient in found):
        raise DisconnectedLossError(
            "There is no gradient: the target is not connected to what it is differentiated by. Data must be watched "
            "before it is used, with Watch or watch(), and no detach, stop_gradient or argmax may stand between."
        )
    gradients = iter(found)
    return map_leaves(lambda _: next(gradients), sources)


def update_model(
    model: Model,
    gradients: Sequence[Tensor | None],
    defer: bool = False,
    deferred: dict[str, list[Callable[[], None]]] | None = None,
) -> None:
    """Step the model's optimizer. In warm-up, `transform` and other dry runs it does nothing.

    Args:
        gradients: one for each trainable weight, in the framework's order. None leaves a weight alone.
        defer: step only after all ops have run. It needs `deferred=state["deferred"]`.
    """
    optimizer = current_optimizer(model, "update_model")
    settings = built(model)
    backend = settings.backend
    weights = backend.models.trainable(model)()
    if not isinstance(gradients, list | tuple) or len(gradients) != len(weights):
        raise ConfigError(
            f"update_model needs a list of {len(weights)} gradients, one for each trainable weight of "
            f"{model.model_name!r}."
        )
    if defer and deferred is None:
        raise ConfigError("update_model(defer=True) also needs deferred=state['deferred'].")
    if settings.strategy.is_dry_run:
        return
    reached = [weight for weight, gradient in zip(weights, gradients, strict=True) if gradient is not None]
    detached = [backend.autodiff.detach_gradient(gradient) for gradient in gradients if gradient is not None]

    def step() -> None:
        backend.optimizers.prepare_update(optimizer, model)
        backend.optimizers.update(optimizer, *settings.strategy.reduce(lambda: weights, reached, detached), scaled=True)

    if defer and deferred is not None:
        deferred.setdefault(model.model_name, []).append(step)
    else:
        step()
