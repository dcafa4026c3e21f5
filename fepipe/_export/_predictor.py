"""An exported model, loaded for prediction."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fepipe._core import checks, store
from fepipe._core.blame import did_you_mean, quoted
from fepipe._core.files import PathLike, path_argument
from fepipe._core.keys import Names, parse_keys
from fepipe._core.stateful import StateDict
from fepipe._core.values import Keys, facts_of, leaves, map_leaves
from fepipe._estimator._estimator import Estimator
from fepipe._estimator._predict import INDEX
from fepipe._export._onnx import OnnxGraph, library
from fepipe._export._stored_ops import remade
from fepipe._network._network import Network
from fepipe._pipeline._pipeline import Pipeline
from fepipe.backends._conversion import to_numpy
from fepipe.errors import CheckpointError, ConfigError, DataError
from fepipe.ops._op import State
from fepipe.ops._runner import ops_in
from fepipe.ops.numpyop._base import require_sample
from fepipe.ops.numpyop._reading import FileReader
from fepipe.ops.tensorop import TensorOp

KIND = "model export"
VERSION = 1


def matched(names: Any, value: Any, title: str) -> Iterator[tuple[str, object, str]]:
    """Yield each name in a nest of them, with the value at the same place and what to call that place."""
    if isinstance(names, str):
        yield names, to_numpy(value), title
    elif isinstance(names, dict) and isinstance(value, Mapping) and names.keys() == value.keys():
        for key, inner in names.items():
            yield from matched(inner, value[key], f"{title}[{key!r}]")
    elif isinstance(names, list | tuple) and isinstance(value, list | tuple) and len(names) == len(value):
        for number, inner in enumerate(names):
            yield from matched(inner, value[number], f"{title}[{number}]")
    else:
        wanted = f"a dict of {quoted(names)}" if isinstance(names, dict) else f"a list of {len(names)} arrays"
        raise DataError(f"The exported model takes {title} as {wanted}, but it is {facts_of(value)}.")


class ExportedNetwork(TensorOp):
    """The Network's TensorOps, as one graph. `inputs` and `outputs` give the graph's names for each key's arrays."""

    def __init__(self, onnx: np.ndarray, inputs: Keys, outputs: Keys) -> None:
        super().__init__(list(inputs), list(outputs))
        self._graph = OnnxGraph(onnx.tobytes())
        self._input_names = inputs
        self._output_names = list(outputs.values())

    def forward(self, data: Sequence[object], state: State) -> object:
        keys = zip(self._input_names.items(), data, strict=True)
        found = (entry for (key, names), value in keys for entry in matched(names, value, repr(key)))
        arrays = {name: self._graph.fitted(name, value, title) for name, value, title in found}
        wanted = leaves(self._output_names)
        results = dict(zip(wanted, self._graph.run(arrays, wanted), strict=True))
        return map_leaves(results.__getitem__, self._output_names)


def estimator_of(settings: StateDict, network: Network, num_process: int | None) -> Estimator:
    """Return an Estimator with no data, whose Pipeline is the stored one."""
    pipeline = Pipeline(
        batch_size=settings["batch_size"],
        ops=remade(settings["ops"]),
        num_process=num_process,
        seed=settings["seed"],
        keys=settings["keys"],
    )
    return Estimator(pipeline, network, epochs=settings["epoch"])


def _only_row(value: Any, is_from_graph: bool) -> object:
    """A graph's list holds several batches, and any other list holds samples."""
    if isinstance(value, list) and len(value) == 1 and not is_from_graph:
        return value[0]
    return map_leaves(lambda leaf: leaf[0] if np.shape(leaf)[:1] == (1,) else leaf, value)


class Predictor:
    """What `load` returns: a trained model with its preprocessing. It runs on the CPU, and needs neither framework.

    A sample that fails raises an error, whatever the Pipeline's `on_error` was. A relative `parent_path` starts at the
    current folder, and an absolute path in the data overrides it. Bytes are a file's content, and never a path.

    Attributes:
        inputs: the keys that the data must have.
        outputs: the keys that it gives.
        class_names: the name of each class number, or None if they were not known.
    """

    def __init__(self, content: StateDict, num_process: int | None, *, is_trial: bool = False) -> None:
        self.inputs: list[str] = parse_keys(content["inputs"])
        self.outputs: list[str] = parse_keys(content["outputs"])
        self.class_names: list[str] | None = content["class_names"]
        network = Network([ExportedNetwork(**content["network"])], remade(content["pops"]))
        self._estimator = estimator_of(content["pipeline"], network, num_process)
        for op in ops_in(self._estimator.pipeline.ops):
            if isinstance(op, FileReader):
                op.takes_bytes_for_paths = is_trial
        self._from_graph = set(content["network"]["outputs"])
        self._ds_id = content["pipeline"]["ds_id"]

    def __repr__(self) -> str:
        return f"Predictor({self.inputs} -> {self.outputs})"

    def predict(self, data: object, *, outputs: Names = None, batch_size: int | None = None) -> Iterator[Keys]:
        """Yield NumPy batches in the data's order, as `Estimator.predict` does.

        Args:
            data: anything that a Pipeline takes as a dataset, or a dict of columns.
            outputs: the keys to yield. By default, all that were exported, and "sample_index".
            batch_size: overrides that of the exported Pipeline.
        """
        known = list(dict.fromkeys([*self.outputs, INDEX]))
        wanted = parse_keys(outputs) or known
        for key in wanted:
            if key not in known:
                raise ConfigError(
                    f"{key!r} was not exported. The outputs are {quoted(known)}.{did_you_mean(key, known)} "
                    "Choose others with export(..., outputs=)."
                )
        return self._estimator.predict(data, outputs=wanted, batch_size=batch_size, ds_id=self._ds_id)

    def predict_one(self, sample: Mapping[str, object], *, outputs: Names = None) -> Keys:
        """Return the outputs for one sample. Neither it nor they have a batch axis."""
        (batch,) = self.predict([require_sample(sample)], outputs=outputs or self.outputs, batch_size=1)
        return {key: _only_row(value, key in self._from_graph) for key, value in batch.items()}


def load(path: PathLike, *, num_process: int | None = None) -> Predictor:
    """Load a file that `export` wrote. That needs no training script, and runs no code from the file.

    It needs `onnx` and `onnxruntime`, and neither PyTorch nor TensorFlow.

    Nothing is unpickled, evaluated or imported by name. Ops are looked up among the built-in NumpyOps. A graph with an
    operator outside standard ONNX, or a tensor in another file, raises an error, and its runtime settings are ignored.
    A stranger's file can still use any amount of time and memory, and relies on onnxruntime having no flaw. Its
    `ReadImage` opens the images that the data names, under the stored `parent_path`.

    onnxruntime sends usage reports to Microsoft by default. fepipe sets `ORT_DISABLE_TELEMETRY=1` before importing it,
    unless that variable is set. If your program imports onnxruntime first, set the variable yourself.

    Args:
        num_process: as for a Pipeline.
    """
    path = path_argument("path", path)
    workers = None if num_process is None else checks.whole_number("num_process", num_process, 0)
    content = store.load(path, KIND)
    for name in ("onnx", "onnxruntime"):
        library(name)
    try:
        if content["version"] > VERSION:
            raise ValueError(f"it has version {content['version']}, and this fepipe reads up to {VERSION}. Upgrade it")
        return Predictor(content, workers)
    except Exception as error:
        raise CheckpointError(f"Cannot load the {KIND} {path}: {str(error).rstrip('.')}.") from error
