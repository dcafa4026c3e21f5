"""Hooks on every output, gradient and parameter of a model, and the check for non-finite values that uses them."""

import functools
import logging
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from fepipe.backends._parameters import parameters_of
from fepipe.backends._protocol import Model, Tensor
from fepipe.debug._diagnostics._format import ROOT
from fepipe.debug._taps import Tap, backend_of_models, tapping

_attached: list["weakref.ref[Hooks]"] = []


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


class Hooks:
    """Subclasses hear of each tensor, under its name in the dump, between `_attach` and `remove`."""

    def __init__(self, models: Model | Sequence[Model]) -> None:
        self._backend, self._models = backend_of_models(models)
        self._stack = ExitStack()
        self._gives_one_tuple: dict[int, bool] = {}

    def _on_layer(self, model: Model, name: str, kind: str, tap: Tap, tensor: Tensor) -> None:
        """`kind` is "output" or "grad"."""

    def _on_parameter(self, model: Model, name: str, value: np.ndarray, gradient: np.ndarray) -> None: ...

    def _attach(self) -> Self:
        with ExitStack() as stack:
            for number, model in enumerate(self._models):
                self._hook(stack, model, getattr(model, "model_name", str(number)) if len(self._models) > 1 else "")
            self._stack = stack.pop_all()
        _attached.append(weakref.ref(self))
        return self

    def _hook(self, stack: ExitStack, model: Model, own: str) -> None:
        def full(name: str) -> str:
            return f"{own}.{name}" if own else name

        def on_layer(kind: str, tap: Tap, tensor: Tensor) -> None:
            self._on_layer(model, (own or ROOT) if tap.layer is model else full(tap.name), kind, tap, tensor)

        def on_parameter(name: str, value: np.ndarray, gradient: np.ndarray) -> None:
            self._on_parameter(model, full(name), value, gradient)

        layers = self._backend.layers(model).values()
        stack.enter_context(
            self._backend.wrapping([(each, functools.partial(self._call, id(each))) for each in layers])
        )
        stack.enter_context(tapping(model, functools.partial(on_layer, "output"), functools.partial(on_layer, "grad")))
        stack.enter_context(parameters_of(self._backend.name).listening(model, on_parameter))

    def _call(self, layer_id: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        self._gives_one_tuple[layer_id] = isinstance(result, tuple) and len(result) == 1
        return result

    def remove(self) -> None:
        """Take the hooks off the model. What has been collected stays."""
        live = [hooks for reference in _attached if (hooks := reference()) is not None]
        if self in live:
            # Hooks lie on top of each other, so later ones come off first and go on again.
            place = live.index(self)
            _attached[:] = map(weakref.ref, live[:place])
            for hooks in reversed(live[place:]):
                hooks._stack.close()
            for hooks in live[place + 1 :]:
                hooks._attach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


class InfCheck(Hooks):
    """Logs a warning for each non-finite output or gradient, until `remove` or the end of a `with` block."""

    # Logged once, ahead of the next warning.
    _heading = ""

    def _on_layer(self, model: Model, name: str, kind: str, tap: Tap, tensor: Tensor) -> None:
        if not self._backend.all_finite([tensor]):
            self._log(f"{name}.{kind}{tap.place or ('[0]' if kind == 'grad' else '')}")

    def _on_parameter(self, model: Model, name: str, value: np.ndarray, gradient: np.ndarray) -> None:
        if not np.isfinite(gradient).all():
            self._log(f"{name}.param_grad")

    def _log(self, name: str) -> None:
        if self._heading:
            logging.getLogger().warning("%s", self._heading)
            self._heading = ""
        logging.getLogger().warning("The sum of %s is not finite", name)


def register_inf_check_hooks(model: Model) -> InfCheck:
    """Log a warning on the root logger for each output or gradient that holds a NaN or an infinity."""
    return InfCheck(model)._attach()


def maybe_register_inf_check_hooks(model: Model) -> InfCheck | None:
    """Do so if the environment variable INF_CHECK is on."""
    return register_inf_check_hooks(model) if is_switched_on("INF_CHECK") else None
