"""Export a trained model with the ops around it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from fepipe._core import store
from fepipe._core.blame import quoted
from fepipe._core.files import PathLike, path_argument
from fepipe._core.generators import RandomGenerators
from fepipe._core.keys import Names, parse_keys, title
from fepipe._core.stateful import StateDict, preserved
from fepipe._core.values import Keys
from fepipe._estimator._estimator import Estimator
from fepipe._estimator._predict import INDEX
from fepipe._estimator._trained import load_trained
from fepipe._export._comparison import require_same, tolerance_for
from fepipe._export._examples import examples, known_class_names
from fepipe._export._network_graph import network_graph, require_traceable
from fepipe._export._predictor import KIND, VERSION, Predictor, estimator_of
from fepipe._export._stored_ops import stored_op
from fepipe._network._network import Network, NetworkPlan
from fepipe.backends._stateful import RunningModels
from fepipe.errors import ConfigError
from fepipe.ops._runner import Node, keys_needed, ops_in, ops_of_kind, resolve
from fepipe.ops.numpyop import Batch, RemoveIf
from fepipe.ops.tensorop._op_states import OpStates
from fepipe.ops.tensorop._plan import StepPlan
from fepipe.schedule import _at_epoch


def _needed(nodes: Sequence[Node], wanted: Iterable[str]) -> tuple[list[Node], set[str]]:
    """Return the nodes that the wanted keys depend on, and the keys that must be there before them."""
    kept: list[Node] = []
    keys = set(wanted)
    for node in reversed(nodes):
        if isinstance(node.op, Batch):
            kept.insert(0, node)
            masked = {key for key, mask in node.op.padding_mask.items() if mask in keys}
            keys = (keys - set(node.op.outputs)) | masked
        elif keys.intersection(node.op.outputs) or isinstance(node.op, RemoveIf):
            kept.insert(0, node)
            keys = keys_needed([node], keys)
    return kept, keys


def _refuse_lists(nodes: Sequence[Node], graph_inputs: Sequence[str]) -> None:
    for batch in ops_of_kind(Batch, nodes):
        for key in filter(batch.keeps_apart, graph_inputs):
            raise ConfigError(
                f"{title(batch)} cannot be exported: it keeps {key!r} as a list with one entry a sample, and a graph "
                "takes a fixed number of arrays. Give infer mode a Batch that stacks or pads that key."
            )


def _written(plan: NetworkPlan) -> list[str]:
    return [key for key in plan.keys_after(plan.keys_needed(())) if key in plan.written]


def _class_names(given: Iterable[str]) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str | set | dict) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"class_names must list the names in the order of the classes, but is {given!r}.")
    return list(map(str, names))


def _require_name_per_class(names: list[str], batch: Keys) -> None:
    """Judge only outputs that are all rows of scores. Labels, masks and a single score do not tell the class count."""
    widths = {
        key: value.shape[1]
        for key, value in batch.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim == 2 and value.shape[1] > 1
    }
    if len(widths) == len(batch) and len(names) not in widths.values():
        found = " and ".join(f"{key!r} has {width}" for key, width in widths.items())
        raise ConfigError(f"class_names has {len(names)} names, but {found} scores a sample. Name each class once.")


def _checked_content(
    estimator: Estimator, outputs: list[str], data: object, ds_id: str, tolerance: float | None, given: list[str] | None
) -> StateDict:
    pipeline, network, epoch = estimator.pipeline, estimator.network, estimator.system.latest_epoch
    plan = NetworkPlan(network, "infer", epoch, ds_id)
    if plan.slicers:
        raise ConfigError("An export cannot hold slicers. Give them mode='!infer', and cut the input before it.")
    outputs = outputs or _written(plan)
    pops, after_graph = _needed(plan.pops, outputs)
    tensor_nodes, batch_keys = _needed(plan.nodes, after_graph)
    numpy_nodes, inputs = _needed(resolve(pipeline.ops, "pipeline", "infer", epoch, ds_id), batch_keys)
    step = StepPlan(tensor_nodes, network.backend, "infer")
    require_traceable(step)
    _refuse_lists(numpy_nodes, step.inputs)
    if not step.models or (backend := network.backend) is None:
        raise ConfigError(
            f"There is no model to export: none is needed for the outputs {quoted(outputs)}. In infer mode, the "
            f"Network writes {quoted(plan.written)}."
        )
    settings = {
        "ops": [stored_op(node.op) for node in numpy_nodes],
        "batch_size": _at_epoch(pipeline.batch_size, epoch),
        "keys": pipeline.opener.keys,
        "seed": pipeline.seed,
        "epoch": epoch,
        "ds_id": ds_id,
    }
    names = given or known_class_names(pipeline)
    content: StateDict = {"version": VERSION, "inputs": sorted(inputs), "outputs": outputs, "class_names": names}
    content |= {"pipeline": settings, "pops": [stored_op(node.op) for node in pops]}
    tolerance = tolerance_for(tolerance, backend, step.models)
    states = OpStates(ops_in([*pipeline.ops, *network.ops, *network.postprocessing]))
    with preserved(RandomGenerators(), states, RunningModels(backend, network.models)):
        tried = examples(pipeline, data, epoch, ds_id)

        def predicted(predict: Callable[..., Iterator[Keys]], keys: list[str]) -> list[Keys]:
            return [batch for example in tried for batch in example.predicted(predict, keys)]

        own = predicted(partial(estimator.predict, ds_id=ds_id, eager=True, restore=False), outputs)
        if given:
            _require_name_per_class(given, own[0])
        feeder = estimator_of(settings, Network([]), num_process=0)
        batches = predicted(partial(feeder.predict, ds_id=ds_id), step.inputs)
        with backend.devices.on_device(step.device), backend.autodiff.recording(False):
            from_graph = [key for key in step.written if key in after_graph]
            content["network"] = network_graph(step, backend, from_graph, batches, tolerance)
        predictor = Predictor(store.from_bytes(store.to_bytes(content, KIND)), num_process=0, is_trial=True)
        exported = predicted(predictor.predict, outputs)
    for pair in zip(own, exported, strict=True):
        require_same(*pair, tolerance)
    return content


def export(
    estimator: Estimator,
    path: PathLike,
    *,
    outputs: Names = None,
    data: object = None,
    ds_id: str = "",
    class_names: Iterable[str] | None = None,
    restore: bool | None = None,
    tolerance: float | None = None,
) -> Path:
    """Write one file for `load`, with the models and the ops that the outputs need in "infer" mode. Return its path.

    It needs the extra `export`. A script that has not trained exports the weights that `predict` would use. Of several
    processes, the first writes.

    The ops are those of the latest epoch. Built-in NumpyOps are stored by name and arguments, and the models with the
    TensorOps around them as one ONNX graph. `Cache`, `Delete` and ops with no outputs are left out. An op that runs
    code of your own, such as a `LambdaOp`, a `RemoveIf` or a tokenizer, raises an error. A ModelOp that reads labels
    would need them for every prediction, so give it `mode="!infer"` and add one for "infer" without them.

    Before it writes, it compares its result with `Estimator.predict` on five samples, in batches of 1, 2 and 5. If they
    differ, it raises an `ExportError`, and an earlier file stays. Models and random generators are left as they were.

    Any batch size works. Each further axis, such as a text's length, is cut in half for a trial, and takes any size if
    the model and the graph agree on that. Data of a shape that the graph does not take gets a `ShapeError`.

    - A graph holds at most 2 GB. It cannot hold Python that reads a tensor's values, as `generate` does, nor gradients,
      nor a model that takes its samples as a list.
    - A branch on a size other than the batch's, such as `if length > 100`, is noticed only if `data` takes both ways.
    - A torch model with `mixed_precision` is exported in float32. So is any model in bfloat16, for which onnxruntime
      has few kernels.

    Args:
        outputs: the keys to give. By default, all that the Network writes.
        data: what to check on, as `predict` takes it. By default, the Pipeline's test, eval or training data.
        ds_id: also export the ops that are meant for this named dataset.
        class_names: in the order of the classes. By default, those of a LabeledDirDataset labelled 0, 1, 2, ...
        restore: as for `Estimator.test`.
        tolerance: how far a result may be off, as a share of that output's largest value, and the share of whole
            numbers that may differ. The default is 0.0001, and 0.03 for a model on a GPU or in 16 bits.
    """
    if not isinstance(estimator, Estimator):
        raise ConfigError(f"export takes an Estimator, not {type(estimator).__name__}. For a model, use export_model.")
    target = path_argument("path", path)
    if target.is_dir() or target.suffix == ".onnx":
        raise ConfigError(
            f"export writes one file in fepipe's own format, such as model.fepipe, so path cannot be {target}. "
            "For ONNX or a SavedModel, use export_model."
        )
    wanted = [key for key in parse_keys(outputs) if key != INDEX]
    names = None if class_names is None else _class_names(class_names)
    load_trained(estimator.system, restore, same_data=False)

    def write() -> None:
        store.save(target, _checked_content(estimator, wanted, data, ds_id, tolerance, names), KIND)

    estimator.system.strategy.on_rank_zero(write)
    return target
