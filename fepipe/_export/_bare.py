"""Export a model alone, in a format that other programs read."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fepipe._core.cluster import this_rank
from fepipe._core.files import PathLike, path_argument, replacing
from fepipe._core.generators import RandomGenerators
from fepipe._core.stateful import preserved
from fepipe._core.values import facts_of, leaves, map_leaves
from fepipe._export._comparison import tolerance_for
from fepipe._export._conversion import Arrays, Computation, Runner, checked, nested_like, to_onnx
from fepipe._export._examples import BATCH_SIZES
from fepipe.backends._conversion import to_numpy
from fepipe.backends._exports import GraphInput
from fepipe.backends._protocol import Backend, Model, Tensor
from fepipe.backends._registry import backend_of_model
from fepipe.backends._stateful import RunningModels
from fepipe.errors import CheckpointError, ConfigError

_IN_SAVED_MODEL = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}


def _named(value: object, default: str, name: str = "") -> Iterator[tuple[str, object]]:
    """Name the leaves as "logits", "hidden_states_0" or, where there is no dict, after the default."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named(item, default, f"{name}_{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value):
            yield from _named(item, default, f"{name or default}_{number}")
    else:
        yield re.sub(r"\W", "_", name or default), value


def _example(inputs: object, floats: str) -> Arrays:
    arrays = [to_numpy(leaf) for leaf in leaves(inputs)]
    for (name, _), array in zip(_named(inputs, "input"), arrays, strict=True):
        if not (isinstance(array, np.ndarray) and array.dtype.kind in "biuf" and array.ndim and array.size):
            raise ConfigError(f"inputs must be batches, as arrays or tensors, but {name!r} is {facts_of(array)}.")
    if len({len(array) for array in arrays}) != 1:
        raise ConfigError(f"inputs must share their first axis, but have the shapes {[x.shape for x in arrays]}.")
    floats = "float32" if floats == "bfloat16" else floats  # NumPy lacks it.
    return [array.astype(floats) if array.dtype == np.float64 else array for array in arrays]


def _computation(backend: Backend, model: Model, inputs: object, example: Arrays) -> Computation:
    is_bfloat16 = backend.models.float_dtype(model) == "bfloat16"

    def run(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        if is_bfloat16:
            tensors = [backend.tensors.cast(x, "bfloat16") if "float" in str(x.dtype) else x for x in tensors]
        result = backend.models.forward(model, *backend.exports.arguments(nested_like(inputs, tensors)), False, None)
        return {name: value for name, value in _named(result, "output") if backend.tensors.is_tensor(value)}

    def flat(tensors: Sequence[Tensor]) -> list[Tensor]:
        return list(run(tensors).values())

    device = backend.devices.device_of(model)
    names = [name for name, _ in _named(inputs, "input")]
    titles = list(run([backend.devices.to_device(array.copy(), device) for array in example]))
    if not titles:
        raise ConfigError("The model must return tensors, alone or in lists and dicts, but returns none.")
    outputs = [f"output_{name}" if name in names else name for name in titles]
    return Computation(backend, [model], device, flat, flat, names, outputs, titles)


@contextmanager
def _replacing_folder(target: Path) -> Iterator[Path]:
    """Yield the path of a folder to write, and swap it in if the block succeeds."""
    if target.exists() and (target.is_file() or {entry.name for entry in target.iterdir()} - _IN_SAVED_MODEL):
        raise ConfigError(f"{target} holds something other than a SavedModel and would be replaced. Choose a new path.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        yield Path(scratch, "new")
        if target.exists():
            target.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(target)


def _write_saved_model(
    computation: Computation, inputs: object, batches: Sequence[Arrays], tolerance: float, target: Path
) -> None:
    exports = computation.backend.exports

    def arguments(values: Sequence[object]) -> Sequence[object]:
        return exports.arguments(nested_like(inputs, values))[0]

    def convert(signature: list[GraphInput]) -> tuple[None, Runner]:
        serve = exports.write_saved_model(computation.models[0], arguments(signature), folder)

        def run(arrays: Arrays) -> Arrays:
            results = dict(_named(map_leaves(to_numpy, serve(*arguments(computation.tensors(arrays)))), "output"))
            return [np.asarray(results[name]) for name in computation.titles]

        return None, run

    with _replacing_folder(target) as folder:
        checked(computation, batches, tolerance, convert)


def export_model(model: Model, path: PathLike, inputs: object, *, tolerance: float | None = None) -> Path:
    """Write a model alone, with the weights that it has now, for other programs. Return the path.

    It takes any batch size. Nothing is written unless it gives the model's own outputs in eval mode. The limits are
    those of `export`.

    Args:
        path: ends in ".onnx" for ONNX. For a Keras model, any other path is the folder of a SavedModel, with the
            endpoint `serve` and the signature `serving_default`.
        inputs: a real batch, as the model takes it. A tuple is several arguments. A dict is keyword arguments for a
            torch model, and one argument for a Keras model. Its keys, and those of a dict that the model returns, are
            the names in the graph. Otherwise they are `input` and `output`, or `input_0`, `input_1` and so on.
        tolerance: as for `export`.
    """
    backend = backend_of_model(model)
    target = path_argument("path", path)
    is_onnx = target.suffix == ".onnx"
    if not (is_onnx or backend.exports.has_saved_model):
        raise ConfigError(f"A torch model is exported as ONNX, so path must end in .onnx, but is {target}.")
    if target.suffix in (".keras", ".h5", ".tflite"):
        raise ConfigError(f"export_model writes an .onnx file or a SavedModel's folder, but path is {target}.")
    tolerance = tolerance_for(tolerance, backend, [model])
    example = _example(inputs, backend.models.float_dtype(model))
    batches = [[array[np.arange(size) % len(array)] for array in example] for size in BATCH_SIZES]
    if this_rank().number:
        return target
    try:
        with preserved(RandomGenerators(), RunningModels(backend, [model])), backend.autodiff.recording(False):
            backend.models.set_training(model, False)
            computation = _computation(backend, model, inputs, batches[0])
            if is_onnx:
                content = to_onnx(computation, batches, tolerance)
                with replacing(target) as temporary:
                    temporary.write_bytes(content)
            else:
                _write_saved_model(computation, inputs, batches, tolerance, target)
    except OSError as error:
        raise CheckpointError(f"Cannot write {target}: {error}. Earlier files are untouched.") from error
    return target
