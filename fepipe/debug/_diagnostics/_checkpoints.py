"""Compare the weights in two files. No code in them is run."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from fepipe._core import store
from fepipe._core.files import PathLike
from fepipe._estimator._base_files import with_base
from fepipe._estimator._migrations import load_upgraded
from fepipe._estimator._shard_files import with_shards_read
from fepipe.backends._registry import get_backend
from fepipe.debug._diagnostics._reports import grouped
from fepipe.errors import CheckpointError

_HDF5 = b"\x89HDF"
_ZIP = b"PK"
_PICKLE = b"\x80"


def _widened(value: Any, backend: str) -> Any:
    if not isinstance(value, store.Bits):
        return value
    tensors = get_backend(backend).tensors
    return tensors.to_numpy(tensors.cast(tensors.from_bits(value.integers, value.dtype), "float32"))


def _from_safetensors(path: Path) -> dict[str, np.ndarray]:
    from safetensors import safe_open

    with safe_open(path, "np") as tensors:
        is_ours = "fepipe_manifest" in (tensors.metadata() or {})
    if not is_ours:
        return get_backend("torch").files.read_arrays(path)
    state = with_shards_read(load_upgraded(path, "checkpoint"), path.parent)
    models = with_base(state["network"]["models"], path.parent)
    return {
        (f"{model['name']}." if len(models) > 1 else "") + name.removesuffix(" (buffer)"): _widened(
            value, model["backend"]
        )
        for model in models
        for name, value in model["weights"].items()
    }


def _arrays(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        return _from_safetensors(path)
    if not start.startswith((_ZIP, _HDF5, _PICKLE)):
        raise CheckpointError(f"{path} is not a torch, Keras or fepipe checkpoint.")
    is_keras = start.startswith(_HDF5)
    if start.startswith(_ZIP):
        with zipfile.ZipFile(path) as archive:
            is_keras = "model.weights.h5" in archive.namelist()
    return get_backend("tensorflow" if is_keras else "torch").files.read_arrays(path)


def _read_weights(file: PathLike) -> dict[str, np.ndarray]:
    from safetensors import SafetensorError

    try:
        arrays = _arrays(Path(file).expanduser())
    except (OSError, zipfile.BadZipFile, SafetensorError) as error:
        raise CheckpointError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}.") from None
    weights = {
        name: array
        for name, array in arrays.items()
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size
    }
    if not weights:
        raise CheckpointError(f"{file} holds no floating-point weights. Save the model's own state in it.")
    return weights


def _rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(array, dtype=np.float64))))


def _direction(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64) / (_rms(array) or 1.0)


def compare_epochs(checkpoint1: PathLike, checkpoint2: PathLike, summarize: bool = False) -> list[str]:
    """Show each weight's RMS, and how far it has turned between two checkpoints, whatever its scale.

    It reads torch state dicts, .weights.h5, .keras and RestoreWizard's checkpoints, and runs no code from them. Both
    must name their weights alike. A weight that one file lacks or whose shape changed is listed, and one that was or
    became all 0 differs by 1.
    """
    first, second = _read_weights(checkpoint1), _read_weights(checkpoint2)
    if first.keys().isdisjoint(second):
        raise CheckpointError(
            f"{checkpoint1} and {checkpoint2} have no weight in common: one begins with {next(iter(first))!r}, the "
            f"other with {next(iter(second))!r}. Compare two files of one model, in one format."
        )
    rows, differences = [], {}
    for name in first | second:
        old, new = first.get(name), second.get(name)
        if old is None or new is None:
            rows.append(f"For {name}, missing from {checkpoint1 if old is None else checkpoint2}")
        elif old.shape != new.shape:
            rows.append(f"For {name}, shape={old.shape}->{new.shape}")
        elif old.size == 1:
            rows.append(f"For {name}, value={old.item():.4g}->{new.item():.4g}")
        else:
            with np.errstate(all="ignore"):
                differences[name] = _rms(_direction(new) - _direction(old))
                rows.append(f"For {name}, rms, diff: {_rms(old):.4g} {differences[name]:.4g}")
    if summarize:
        members = grouped(dict.fromkeys(differences, 1.0))
        rows += ["", "# Aggregated diffs by module group"]
        rows += [f"{key} {total / members[key]:.4g}" for key, total in grouped(differences).items()]
    return rows
