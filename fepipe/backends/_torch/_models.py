"""PyTorch's files and optimizer settings, as a `ModelAdapter`."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fepipe._core.values import map_leaves
from fepipe.backends._protocol import Model
from fepipe.backends._shared import require_same_entries
from fepipe.backends._torch._groups import set_in_proportion
from fepipe.errors import CheckpointError

ENDING = OPTIMIZER_ENDING = ".pt"
ARCHITECTURE_ENDING = None
FOREIGN_ENDINGS = (".h5", ".keras")


def _portable(value: Any) -> Any:
    if torch.nn.parameter.is_lazy(value):
        raise CheckpointError("The model has lazy layers with no weights yet. Call it on one batch first.")
    if isinstance(value, torch.Tensor):
        return value.cpu()
    return value.item() if isinstance(value, np.generic) else value


def _write(state: Any, path: Path) -> None:
    with path.open("wb") as file:  # Given a path, torch would write its temporary name into the file.
        torch.save(state, file)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise CheckpointError(f"The state holds {', '.join(unsafe)}, which only a pickle can. Keep it in tensors.")


def read_state(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        if zipfile.is_zipfile(path):  # torch does not look at the checksums.
            with zipfile.ZipFile(path) as archive:
                if (entry := archive.testzip()) is not None and archive.getinfo(entry).CRC:
                    raise ValueError(f"the checksum of {entry} does not match")
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path.name} is damaged, or holds Python objects, whose loading would run code. "
            "Write it with torch.save(model.state_dict(), path)."
        ) from None
    except Exception as error:
        raise CheckpointError(f"{path.name} is damaged, or is not a file of weights ({error!r}).") from error


def write_weights(model: Model, path: Path) -> None:
    state = model.state_dict()
    state.update(map_leaves(_portable, state))
    _write(state, path)


def read_weights(model: Model, path: Path) -> bool:
    state, live = read_state(path), model.state_dict(keep_vars=True)
    if not isinstance(state, Mapping):
        raise CheckpointError(f"It holds a {type(state).__name__}, not a state dict.")
    if state.keys().isdisjoint(live):  # DataParallel and torch.compile put a prefix on every name.
        for prefix in ("module.", "_orig_mod."):
            torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(state, prefix)
    rearranged = [
        layer._from_fastestimator(state, f"{name}." * bool(name))
        for name, layer in model.named_modules()
        if hasattr(layer, "_from_fastestimator")
    ]
    sized = {name for name, value in live.items() if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)}
    require_same_entries(
        {name: value.shape if name in sized else None for name, value in live.items()},
        {name: np.broadcast_to(0, getattr(value, "shape", ())) for name, value in state.items()},
    )
    model.load_state_dict(state)
    return any(rearranged)


def write_optimizer(model: Model, path: Path, origin: dict[str, Any]) -> None:
    _write(map_leaves(_portable, model.current_optimizer.state_dict()) | {"origin": origin}, path)


def read_optimizer(path: Path) -> dict[str, Any]:
    return read_state(path)


def equip(optimizer: Any) -> None:
    pass


def set_weight_decay(optimizer: Any, value: float) -> bool:
    groups = [group for group in optimizer.param_groups if "weight_decay" in group]
    set_in_proportion(groups, "weight_decay", value)
    return bool(groups)


def loss_scaling(model: Model, optimizer: Any) -> tuple[float, float] | None:
    return None


def end_training(optimizer: Any) -> None:
    pass


def end_names(model: Model) -> tuple[list[str], list[str]]:
    return [], []


def describe_layers(model: Model) -> list[str]:
    return [
        f"{path} {type(layer).__name__}({layer.extra_repr() if layer.__module__.startswith('torch.') else ''})".strip()
        for path, layer in model.named_modules()
    ]


def switches(model: Model) -> dict[str, tuple[Any, str]]:
    return {name: (weight, "requires_grad") for name, weight in model.named_parameters()}
