"""Call back with what each layer of a plain model takes and gives, and with the gradients of what it gives."""

import fnmatch
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fepipe._core.blame import did_you_mean, warn
from fepipe._core.keys import to_list
from fepipe._core.values import leaves
from fepipe.backends._protocol import Backend, LayerWrapper, Model, Tensor
from fepipe.backends._registry import backend_of_model
from fepipe.backends._shared import map_within
from fepipe.backends._taps import taps_of
from fepipe.debug._sites import layer_names
from fepipe.errors import ConfigError


@dataclass(frozen=True, eq=False)
class Tap:
    """One float tensor at one call of a layer. An output and its gradient come with the same Tap.

    Attributes:
        name: the layer's dotted name. The model itself goes by its own name.
        place: where the tensor is within a tuple or dict, such as "[0]" or "['logits']", and otherwise "".
        call: tells the calls of layers apart, as for a shared layer. It rises in the order that they begin.
        depth: how many tapped layers are running around this one.
    """

    name: str
    layer: Any
    place: str
    call: int
    depth: int

    def __str__(self) -> str:
        return self.name + self.place


Listener = Callable[[Tap, Tensor], None]


def backend_of_models(models: Model | Sequence[Model]) -> tuple[Backend, list[Model]]:
    listed = list(models) if isinstance(models, list | tuple) else [models]
    backends = [backend_of_model(model) for model in listed]
    if len(set(backends)) != 1:
        raise ConfigError("Give one model, or a list of models of one framework.")
    return backends[0], listed


def chosen_layers(backend: Backend, models: Sequence[Model], layers: Any) -> list[tuple[str, Any]]:
    """Pick by name, pattern ("encoder.*"), class or the layer itself, or by a list of those. None picks all."""
    named = layer_names(backend, models)
    if layers is None:
        return named

    def fits(wanted: Any, name: str, layer: Any) -> bool:
        if isinstance(wanted, str):
            return name == wanted or fnmatch.fnmatchcase(name, wanted)
        return isinstance(layer, wanted) if isinstance(wanted, type) else layer is wanted

    choices = to_list(layers) if isinstance(layers, list | tuple | set) else [layers]
    for wanted in choices:
        if not any(fits(wanted, *entry) for entry in named):
            names = [name for name, _ in named]
            raise ConfigError(
                f"No layer matches {wanted!r}. The layers are {', '.join(names[:20])}{', ...' * (len(names) > 20)}."
                + did_you_mean(wanted, names)
            )
    return [entry for entry in named if any(fits(wanted, *entry) for wanted in choices)]


def places(value: Any, prefix: str = "") -> Iterator[str]:
    """Name each of `leaves(value)` by the subscripts that reach it."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from places(item, f"{prefix}[{key!r}]")
    else:
        yield prefix


@contextmanager
def tapping(
    models: Model | Sequence[Model],
    on_output: Listener | None = None,
    on_gradient: Listener | None = None,
    *,
    on_input: Listener | None = None,
    layers: Any = None,
) -> Iterator[None]:
    """Listen to layers within the block, without changing any result. Nothing is called after the block.

    A listener gets a detached tensor. It must not write to it, and must reduce or copy it at once, since an in-place
    layer may overwrite it. A container's outputs come after those of its layers, and its gradients before theirs. An
    output that the framework does not differentiate, such as that of a frozen first layer, has no gradient.

    A `tf.function` or a `torch.compile`d model runs eagerly within the block. What is traced all the same, such as a
    concrete function, has no values: it is passed over with a warning, and the graph holds no taps. A concrete function
    from before the block is not seen.
    """
    backend, listed = backend_of_models(models)
    tensors, taps, calls = backend.tensors, taps_of(backend), itertools.count()
    active, warned, depth = True, False, 0

    def is_float(value: Any) -> bool:
        return tensors.is_tensor(value) and "float" in tensors.dtype(value)

    def can_listen(name: str) -> bool:
        nonlocal warned
        if tensors.has_value(None):
            return active
        if active and not warned and not taps.only_shapes():
            warned = True
            warn(
                f"The layer {name!r} is being traced into a graph, where its values cannot be seen. Run it eagerly: "
                "call the model itself, or pass eager=True to fit."
            )
        return False

    def output(tap: Tap, value: Any) -> Any:
        if not is_float(value):
            return value
        if on_output is not None:
            on_output(tap, tensors.detach(value))
        if on_gradient is None:
            return value
        return taps.tapped(value, lambda gradient: on_gradient(tap, gradient) if active else None)

    def wrapper(name: str, layer: Any) -> LayerWrapper:
        def tapped_call(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            if not can_listen(name):
                return call(*args, **kwargs)
            number = next(calls)
            if on_input is not None:
                given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
                for place, value in zip(places(given), leaves(given), strict=True):
                    if is_float(value):
                        on_input(Tap(name, layer, place, number, depth), tensors.detach(value))
            depth += 1
            try:
                result = call(*args, **kwargs)
            finally:
                depth -= 1
            found = leaves(result)
            outputs = [
                output(Tap(name, layer, place, number, depth), value)
                for place, value in zip(places(result), found, strict=True)
            ]
            if all(new is old for new, old in zip(outputs, found, strict=True)):
                return result
            in_order = iter(outputs)
            return map_within(lambda _: next(in_order), result)

        return tapped_call

    wrappers = [(layer, wrapper(name, layer)) for name, layer in chosen_layers(backend, listed, layers)]
    try:
        with taps.eagerly(), backend.wrapping(wrappers):
            yield
    finally:
        active = False
