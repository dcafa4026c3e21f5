"""Hooks on every output, gradient and parameter of a model, and the check for non-finite values that uses them."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import numpy as np

from fepipe._instrument._events import Subscriber, TensorEvent, WeightEvent
from fepipe._instrument._instrumentation import Instrumentation
from fepipe._instrument._layers import backend_of_models
from fepipe.backends._protocol import Model, Tensor
from fepipe.debug._diagnostics._format import ROOT


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


@dataclass
class _Namer(Subscriber):
    """Gives one model's tensors their names in the dump. The prefix tells several models apart."""

    needs_eager = True
    _model: Model
    _prefix: str
    _on_layer: Callable[[Model, str, str, TensorEvent, Tensor], None]
    _on_parameter: Callable[[Model, str, np.ndarray, np.ndarray], None]

    def _full(self, name: str) -> str:
        return f"{self._prefix}.{name}" if self._prefix else name

    def _layer_name(self, event: TensorEvent) -> str:
        return (self._prefix or ROOT) if event.layer is self._model else self._full(event.name)

    def on_output(self, event: TensorEvent, tensor: Tensor) -> None:
        self._on_layer(self._model, self._layer_name(event), "output", event, tensor)

    def on_gradient(self, event: TensorEvent, gradient: Tensor) -> None:
        self._on_layer(self._model, self._layer_name(event), "grad", event, gradient)

    def on_weight_gradient(self, event: WeightEvent) -> None:
        self._on_parameter(self._model, self._full(event.name), event.value, event.gradient)


class ModelListener:
    """Subclasses hear of each tensor, under its name in the dump, between `attach` and `remove`."""

    def __init__(self, models: Model | Sequence[Model]) -> None:
        self._backend, self._models = backend_of_models(models)
        self._subscriptions = ExitStack()

    def _on_layer(self, model: Model, name: str, kind: str, event: TensorEvent, tensor: Tensor) -> None:
        """`kind` is "output" or "grad"."""

    def _on_parameter(self, model: Model, name: str, value: np.ndarray, gradient: np.ndarray) -> None: ...

    def attach(self) -> Self:
        """Put the hooks on, as after `remove`."""
        self.remove()
        with ExitStack() as stack:
            for number, model in enumerate(self._models):
                prefix = getattr(model, "model_name", str(number)) if len(self._models) > 1 else ""
                namer = _Namer(model, prefix, self._on_layer, self._on_parameter)
                stack.enter_context(Instrumentation(self._backend, [model]).subscribe(namer))
            self._subscriptions = stack.pop_all()
        return self

    def remove(self) -> None:
        """Take the hooks off the model. What has been collected stays."""
        self._subscriptions.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


class InfCheck(ModelListener):
    """Logs a warning for each non-finite output or gradient, until `remove` or the end of a `with` block."""

    def __init__(self, models: Model | Sequence[Model], heading: str = "") -> None:
        super().__init__(models)
        self._heading = heading  # It is logged once, ahead of the first warning.

    def _on_layer(self, model: Model, name: str, kind: str, event: TensorEvent, tensor: Tensor) -> None:
        if not self._backend.autodiff.all_finite([tensor]):
            place = "[0]" if kind == "grad" and not event.place else event.place
            self._log(f"{name}.{kind}{place}")

    def _on_parameter(self, model: Model, name: str, value: np.ndarray, gradient: np.ndarray) -> None:
        if not np.isfinite(gradient).all():
            self._log(f"{name}.param_grad")

    def _log(self, name: str) -> None:
        if self._heading:
            logging.getLogger().warning("%s", self._heading)
            self._heading = ""
        logging.getLogger().warning("The sum of %s is not finite", name)


def register_inf_check_hooks(model: Model) -> InfCheck:
    """Log a warning on the root logger for each output or gradient that holds a NaN or an infinity.

    It tests the elements, so a sum that overflows raises no alarm. Gradients come in the order of the backward pass: a
    container, its layers, their parameters. On Keras all parameters come last.
    """
    return InfCheck(model).attach()


def maybe_register_inf_check_hooks(model: Model) -> InfCheck | None:
    """Call `register_inf_check_hooks` if the environment variable INF_CHECK is on."""
    return register_inf_check_hooks(model) if is_switched_on("INF_CHECK") else None
