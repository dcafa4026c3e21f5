"""Turn a function of a framework's tensors into a graph with open axes, and check the graph against the function."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from fepipe._core.values import leaves, map_leaves
from fepipe._export._comparison import require_same
from fepipe._export._onnx import OnnxGraph, library, serialized, widen_bfloat16
from fepipe.backends._conversion import to_numpy
from fepipe.backends._exports import FlatFunction, GraphInput
from fepipe.backends._protocol import Backend, Model, Tensor
from fepipe.errors import ExportError

T = TypeVar("T")
# One array for each input, or for each output.
Arrays = list[np.ndarray]
Runner = Callable[[Arrays], Arrays]


def nested_like(structure: object, values: Sequence[object]) -> Any:
    """Undo `leaves`."""
    waiting = iter(values)
    return map_leaves(lambda _: next(waiting), structure)


@contextmanager
def _quietly() -> Iterator[None]:
    """The converters say a great deal about their own workings, and print whole graphs when they fail."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


@dataclass(frozen=True)
class Computation:
    """What some models compute, from a flat list of tensors to another.

    Attributes:
        function: runs it as the framework does. `traceable` does the same for a converter.
        inputs: the names in the graph, as are `outputs`.
        titles: what an error calls each output.
    """

    backend: Backend
    models: Sequence[Model]
    device: object
    function: FlatFunction
    traceable: FlatFunction
    inputs: Sequence[str]
    outputs: Sequence[str]
    titles: Sequence[str]

    def tensors(self, arrays: Arrays) -> list[Tensor]:
        return [self.backend.devices.to_device(array.copy(), self.device) for array in arrays]

    def run(self, arrays: Arrays) -> Arrays:
        return [to_numpy(tensor) for tensor in leaves(self.function(self.tensors(arrays)))]


def _halved(arrays: Arrays, axis: int, size: int) -> Arrays:
    """Inputs of one size along an axis, such as ids and their mask, are cut together."""
    return [
        array.take(range(size // 2), axis) if array.shape[axis : axis + 1] == (size,) else array for array in arrays
    ]


def _other_sizes(computation: Computation, arrays: Arrays) -> list[Arrays]:
    """Return the batch cut short along each further axis in which the models take another size."""
    accepted = []
    for axis, size in sorted(
        {entry for array in arrays for entry in enumerate(array.shape) if entry[0] and entry[1] > 1}
    ):
        with suppress(Exception), _quietly():
            computation.run(shorter := _halved(arrays, axis, size))
            accepted.append(shorter)
    return accepted


def _graph_inputs(computation: Computation, batches: Sequence[Arrays]) -> list[GraphInput]:
    """An axis is open if the batches differ in it. The example is the largest, since a size of 1 is traced as fixed."""
    example = computation.tensors(max(batches, key=lambda arrays: sum(array.size for array in arrays)))
    inputs = []
    for name, tensor, arrays in zip(computation.inputs, example, zip(*batches, strict=True), strict=True):
        sizes = zip(*(array.shape for array in arrays), strict=True)
        inputs.append(
            GraphInput(name, tensor, frozenset(axis for axis, each in enumerate(sizes) if len(set(each)) > 1))
        )
    return inputs


def _gist(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.400}"


def checked(
    computation: Computation,
    batches: Sequence[Arrays],
    tolerance: float,
    convert: Callable[[list[GraphInput]], tuple[T, Runner]],
) -> T:
    """Convert with as many open axes as will work. The batches are real ones, of different lengths."""

    def attempt(tried: Sequence[Arrays]) -> T:
        expected = list(map(computation.run, tried))
        try:
            with _quietly():
                converted, run = convert(_graph_inputs(computation, tried))
                results = list(map(run, tried))
        except Exception as error:
            raise ExportError(
                f"The model cannot be turned into a graph that takes any batch size, so nothing was written. "
                f"{_gist(error)}\nA graph holds only tensor operations: look for Python that reads a tensor's values "
                "or its length, as `if x.sum() > 0`, `len(x)`, `.item()`, `.numpy()` and `generate` do, or for a layer "
                "or dtype that the format lacks."
            ) from error
        for pair in zip(expected, results, strict=True):
            own, exported = (dict(zip(computation.titles, arrays, strict=True)) for arrays in pair)
            require_same(own, exported, tolerance)
        return converted

    if others := _other_sizes(computation, batches[-1]):
        with suppress(ExportError):
            return attempt([*batches, *others])
    return attempt(batches)


def to_onnx(computation: Computation, batches: Sequence[Arrays], tolerance: float) -> bytes:
    exports = computation.backend.exports
    for name in ("onnx", "onnxruntime", exports.converter):
        library(name)

    def convert(inputs: list[GraphInput]) -> tuple[bytes, Runner]:
        proto = exports.to_onnx(computation.traceable, computation.models, inputs, computation.outputs)
        widen_bfloat16(proto)
        content = serialized(proto)
        graph = OnnxGraph(content)
        return content, lambda arrays: graph.run(
            dict(zip(computation.inputs, arrays, strict=True)), computation.outputs
        )

    return checked(computation, batches, tolerance, convert)
