"""A run whose weights or evaluation have turned non-finite must not go on."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fepipe._estimator._data import Data
from fepipe._estimator._system import System
from fepipe._estimator._warmup import name_samples
from fepipe._network._network import Network
from fepipe.backends import to_number
from fepipe.backends._built import built
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._shared import non_finite
from fepipe.errors import NonFiniteError

_STEPS_BETWEEN_LOOKS = 100


def _are_finite(values: Mapping[str, Tensor], keys: Iterable[str]) -> bool:
    total = 0.0
    for key in keys:
        # It runs at every step, and a scalar is read many times faster than its shape, or than an array is made.
        try:
            total += float(values.get(key, 0))
        except (TypeError, ValueError, RuntimeError):
            total += to_number(values[key]).sum()
    return math.isfinite(total)


def _non_finite(model: Model) -> dict[str, Tensor]:
    backend = built(model).backend
    return non_finite(backend, backend.models.weights(model) | backend.models.buffers(model))


class Divergence:
    def __init__(self, network: Network) -> None:
        # An infinity that is there from the start is meant, as in an attention mask.
        self._exempt = [
            {name for name, tensor in _non_finite(model).items() if not np.isnan(to_number(tensor)).any()}
            for model in network.models
        ]
        self._losses = sorted(network.get_loss_keys())
        self._next_look = _STEPS_BETWEEN_LOOKS
        self._on_gpu = any(built(model).backend.devices.is_gpu(built(model).device) for model in network.models)

    def after_step(self, system: System, values: Mapping[str, object], data: Data) -> None:
        """Look at the losses wherever that needs no wait for a GPU, and no word with other ranks."""
        if system.step_dropped:
            return
        if (mode := system.phase.mode) == "eval":
            self._require_eval_losses(system, values)
        elif mode == "train":
            at_hand = data.read_logs() if self._on_gpu or system.strategy.share is not None else values
            finite = _are_finite(at_hand, self._losses)
            # The weights decide. Float16 skips a step whose loss is not finite, and Keras's ReLU hides a NaN weight.
            if not finite or (system.progress.step >= self._next_look and system.is_logging_step):
                self._next_look = system.progress.step + _STEPS_BETWEEN_LOOKS
                self.check(system)

    def _require_eval_losses(self, system: System, values: Mapping[str, Any]) -> None:
        batch = system.phase.batch
        if batch is None or not batch.size:
            return
        for key in self._losses:
            if key in values and (broken := np.isnan(to_number(values[key]))).any():
                error = NonFiniteError(
                    f"The loss {key!r} is NaN in eval mode, so this epoch cannot be compared with others. Add "
                    "NaNTrace() to the traces: it names the samples, op and layer. NaNTrace('skip') leaves them out."
                )
                if broken.shape == (batch.size,):
                    error.rows = np.flatnonzero(broken).tolist()  # type: ignore[attr-defined]
                name_samples(error, batch, f"at eval batch {system.batch_idx} of epoch {system.epoch_idx}")
                raise error

    def check(self, system: System) -> None:
        advice = "Add NaNTrace() to the traces: it stops before the first bad update, and names the step and samples."
        when = f"by step {system.global_step} of epoch {system.epoch_idx}"
        for model, exempt in zip(system.network.models, self._exempt, strict=True):
            if names := [name for name in _non_finite(model) if name not in exempt]:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise NonFiniteError(
                    f"The weights of {model.model_name!r} have turned non-finite {when}: {names[0]}{more}. {advice}"
                )
            if (scaler := built(model).loss_scaler) and to_number(scaler.scale) < 1:
                raise NonFiniteError(
                    f"The loss scale of {model.model_name!r} has collapsed {when}: its gradients are not finite at any "
                    f"scale, and {to_number(scaler.skipped):.0f} steps were skipped. {advice}"
                )
