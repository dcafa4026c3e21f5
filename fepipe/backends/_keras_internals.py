"""Every use of a private part of Keras, in one place."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from fepipe._core.seeds import generators_kept
from fepipe.errors import ConfigError


def _private(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise ConfigError(f"fepipe needs {name}, which Keras {keras.__version__} lacks. Use Keras 3.16.") from None


def named_layers(model: Any, name_of: Callable[[Any, int], str]) -> dict[str, Any]:
    """Return the model, as "", and every layer in it once, by a dotted path of `name_of(layer, place)`."""
    found: dict[str, Any] = {}
    seen: set[int] = set()

    def visit(path: str, layer: Any) -> None:
        if id(layer) not in seen:
            seen.add(id(layer))
            found[path if path not in found else f"{path}#{len(found)}"] = layer
            inner = [each for each in _private(layer, "_layers") if not isinstance(each, keras.layers.InputLayer)]
            for place, each in enumerate(inner):
                visit(f"{path}.{name_of(each, place)}".removeprefix("."), each)

    visit("", model)
    return found


def own_weights(layer: Any) -> list[Any]:
    """List the layer's own variables that gradients can train, whether or not it is frozen now."""
    return list(_private(layer, "_trainable_variables"))


def own_buffers(layer: Any) -> list[Any]:
    generators = _private(layer, "_seed_generators")
    return [*_private(layer, "_non_trainable_variables"), *(generator.state for generator in generators)]


def declared_inputs(model: Any) -> list[Any]:
    return list(getattr(getattr(model, "_functional", None) or model, "_inputs", None) or ())


def global_seed_state() -> Any:
    """Return the variable behind unseeded `keras.random` calls."""
    with generators_kept(), tf.init_scope():  # Making it, on first use, draws from Python's generator.
        return _private(_private(keras, "src").random.seed_generator, "global_seed_generator")().state
