"""The last line of defence: a run whose weights have turned non-finite must not end as a success."""

from typing import Any

import numpy as np

from fepipe._estimator._system import System
from fepipe._network._network import Network
from fepipe.backends import to_number
from fepipe.backends._built import built
from fepipe.backends._protocol import Model
from fepipe.errors import NonFiniteError


def _non_finite(model: Model) -> dict[str, Any]:
    backend = built(model).backend
    tensors = backend.weights(model) | backend.buffers(model)
    floats = {name: tensor for name, tensor in tensors.items() if "float" in backend.tensors.dtype(tensor)}
    if backend.all_finite(list(floats.values())):
        return {}
    return {name: tensor for name, tensor in floats.items() if not backend.all_finite([tensor])}


class Divergence:
    def __init__(self, network: Network) -> None:
        # An infinity that is there from the start is meant, as in an attention mask.
        self._exempt = [
            {name for name, tensor in _non_finite(model).items() if not np.isnan(to_number(tensor)).any()}
            for model in network.models
        ]

    def check(self, system: System) -> None:
        advice = "Add NaNTrace() to the traces: it stops before the first bad update, and names the step and samples."
        when = f"by step {system.global_step} of epoch {system.epoch_idx}"
        for model, exempt in zip(system.network.models, self._exempt, strict=True):
            if names := [name for name in _non_finite(model) if name not in exempt]:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise NonFiniteError(
                    f"The weights of {model.model_name!r} have turned non-finite {when}: {names[0]}{more}. {advice}"
                )
            if (scaling := built(model).scaling) and to_number(scaling[0]) < 1:
                raise NonFiniteError(
                    f"The loss scale of {model.model_name!r} has collapsed {when}: its gradients are not finite at any "
                    f"scale, and {to_number(scaling[2]):.0f} steps were skipped. {advice}"
                )
