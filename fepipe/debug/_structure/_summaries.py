"""Summaries and graphs of an Estimator: its ops and Traces, and the keys between them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fepipe._core import checks
from fepipe._core.blame import counted
from fepipe._core.keys import EVERY_KEY
from fepipe._core.stateful import preserved
from fepipe._core.values import Keys
from fepipe._estimator._estimator import Estimator
from fepipe._estimator._handlers import in_order
from fepipe._estimator._trace import base_key
from fepipe._instrument._events import LayerEvent, OpEvent, Subscriber
from fepipe._instrument._instrumentation import Instrumentation
from fepipe._network._network import Network, NetworkPlan
from fepipe._pipeline._pipeline import Pipeline
from fepipe.backends._built import built
from fepipe.backends._registry import is_model
from fepipe.debug._arguments import Arguments
from fepipe.debug._listing import Form, Tabular, TextTable, form_of
from fepipe.debug._looks import keys_at
from fepipe.debug._structure._drawing import Arrow, Box, Graph
from fepipe.debug._structure._model_summary import ModelSummary, call_from, elements
from fepipe.debug._walkthrough import Walkthrough, visible
from fepipe.errors import ConfigError
from fepipe.ops._runner import Node, keys_needed, walk
from fepipe.ops.tensorop import ModelOp, TensorOp
from fepipe.ops.tensorop._op_states import OpStates
from fepipe.ops.tensorop._plan import models_of
from fepipe.ops.tensorop._step import try_batch


@dataclass
class Stage:
    """A source of data, an op or a Trace.

    Attributes:
        place: "Pipeline", "Network" or "Traces".
        kind: "data", "op" or "trace".
        outputs: the form of each key that it writes, or None where that is not known.
        models: the names of the models that it runs or trains.
        parameters: those of the models that it runs.
    """

    place: str
    kind: str
    name: str
    inputs: list[str]
    outputs: dict[str, Form | None]
    models: list[str] = field(default_factory=list)
    parameters: int = 0


def _keys(forms: Mapping[str, Form | None]) -> list[str]:
    return [key if form is None else f"{key}: {form}" for key, form in forms.items()]


class _Observations(Subscriber):
    """Notes the forms that each op wrote, and the arguments of each model's latest call that succeeded."""

    def __init__(self) -> None:
        self.written: defaultdict[Node, dict[str, Form | None]] = defaultdict(dict)
        self.arguments: dict[int, Arguments] = {}

    @contextmanager
    def around_op(self, event: OpEvent) -> Iterator[None]:
        yield
        if event.node is not None:
            self.written[event.node] |= _forms_of(keys_at(event, event.node.op.outputs))

    @contextmanager
    def around_layer(self, event: LayerEvent) -> Iterator[None]:
        yield
        model = event.call.layer
        kwargs = dict(event.call.kwargs)
        if built(model).backend_name == "tf":  # Keras adds it.
            kwargs.pop("training", None)
        self.arguments[id(model)] = event.call.args, kwargs


class FlowSummary(Tabular):
    """What `summarize` found in an Estimator, Pipeline or Network.

    Attributes:
        stages: a Stage for the data and for each active op and Trace, in the order in which they run.
        models: a ModelSummary for each of the Network's models, by name.
    """

    def __init__(self, walkthrough: Walkthrough, depth: int | None) -> None:
        self.mode = walkthrough.mode
        self.epoch = walkthrough.epoch
        self.ds_id = walkthrough.ds_id
        self.stages: list[Stage] = []
        self.models: dict[str, ModelSummary] = {}
        if walkthrough.pipeline is not None:
            self._add_pipeline(walkthrough)
        if walkthrough.network_plan is not None:
            self._add_network(walkthrough, walkthrough.network_plan, depth)
        self.stages += [
            Stage("Traces", "trace", type(trace).__name__, list(trace.inputs), dict.fromkeys(trace.outputs))
            for trace in in_order(walkthrough.traces)
        ]

    def _add_source(self, place: str, name: str, values: Keys | None, nodes: Sequence[Node]) -> None:
        forms = dict.fromkeys(sorted(keys_needed(nodes, ()))) if values is None else _forms_of(visible(values))
        self.stages.append(Stage(place, "data", name, [], forms))

    def _add_op(self, place: str, node: Node, forms: Mapping[str, Form | None]) -> None:
        op = node.op
        name = type(op).__name__
        if node.children:
            name += f"[{', '.join(type(child.op).__name__ for child in node.children)}]"
        outputs = {key: forms.get(key) for key in op.outputs}
        models = [model.model_name for model in models_of([op])] if isinstance(op, TensorOp) else []
        run = models_of([each.op for each in walk([node]) if isinstance(each.op, ModelOp)])
        parameters = sum(elements(built(model).backend.models.weights(model).values()) for model in run)
        self.stages.append(Stage(place, "op", name, list(op.inputs), outputs, models, parameters))

    def _add_pipeline(self, walkthrough: Walkthrough) -> None:
        plan = walkthrough.pipeline_plan
        if plan is None:
            self._add_source("Pipeline", "loader", walkthrough.batch, [])
            return
        self._add_source("Pipeline", "sample", walkthrough.sample, [*plan.on_samples, *plan.on_batches])
        seen = _Observations()
        walkthrough.through_pipeline(seen)
        for node in plan.on_samples:
            self._add_op("Pipeline", node, seen.written[node])
        final = _forms_of(visible(walkthrough.batch or {}))
        if walkthrough.batch is not None:
            early = _unwritten(final, plan.on_batches)
            made = dict.fromkeys(key for stage in self.stages for key in stage.outputs)
            keys = [key for key in made if key in final or key in keys_needed(plan.on_batches, ())]
            self.stages.append(Stage("Pipeline", "data", "batch", keys, dict.fromkeys(keys) | early))
        # The one sample's shapes would mislead here, so each key's last writer shows the real batch's.
        for place, node in enumerate(plan.on_batches, 1):
            self._add_op("Pipeline", node, _unwritten(final, plan.on_batches[place:]))

    def _add_network(self, walkthrough: Walkthrough, plan: NetworkPlan, depth: int | None) -> None:
        if walkthrough.pipeline is None:
            self._add_source("Network", "batch", walkthrough.batch, plan.every_node)
        models = models_of([node.op for node in plan.nodes])
        seen = _Observations()
        if (step := walkthrough.step_plan()) is not None:
            with Instrumentation(step.backend, models).subscribe(seen, layers=models):
                values = try_batch(step, walkthrough.batch or {}, self.epoch, seen, warmup=True)
            if plan.pops:
                with preserved(OpStates([node.op for node in walk(plan.pops)])):
                    plan.postprocess(values, 0, seen)
        for node in plan.every_node:
            self._add_op("Network", node, seen.written[node])
        for model in models:
            call = seen.arguments.get(id(model)) or call_from(model, None)
            self.models[model.model_name] = ModelSummary(model, call, depth)

    def tables(self) -> list[TextTable]:
        tables = []
        where = f"{self.mode} mode, epoch {self.epoch}" + (f", dataset {self.ds_id!r}" if self.ds_id else "")
        for place in dict.fromkeys(stage.place for stage in self.stages):
            rows = []
            for stage in (stage for stage in self.stages if stage.place == place):
                first, *others = _keys(stage.outputs) or [""]
                name = f"{stage.name} ({', '.join(stage.models)})" if stage.models else stage.name
                reads = "" if stage.kind == "data" else ", ".join(stage.inputs)
                rows.append([name, reads, first, f"{stage.parameters:,}" if stage.parameters else ""])
                rows += [["", "", other, ""] for other in others]
            header = ["", "reads", "writes", "parameters"][: 4 if place == "Network" else 3]
            tables.append(TextTable(f"{place}, {where}", header, [row[: len(header)] for row in rows], [3]))
        return tables + [table for model in self.models.values() for table in model.tables()]

    def graph(self) -> Graph:
        """Draw the keys as they flow from the data through the ops to the Traces."""
        boxes, arrows = [], []
        writers: dict[str, int] = {}
        for place, stage in enumerate(self.stages):
            lines = [stage.name, *stage.models]
            if stage.parameters:
                lines.append(counted(stage.parameters, "parameter"))
            if EVERY_KEY in stage.inputs:
                lines.append("every key")
            lines += _keys(stage.outputs)
            boxes.append(Box(lines, "weights" if stage.parameters else stage.kind, [stage.place]))
            keys = [key for key in dict.fromkeys(map(base_key, stage.inputs)) if key in writers]
            for writer in dict.fromkeys(writers[key] for key in keys):
                arrows.append(Arrow(writer, place, [", ".join(key for key in keys if writers[key] == writer)]))
            writers |= dict.fromkeys(map(base_key, stage.outputs), place)
        return Graph(boxes, arrows)


def _forms_of(values: Keys) -> dict[str, Form | None]:
    return {key: form_of(value) for key, value in values.items()}


def _unwritten(forms: Mapping[str, Form | None], nodes: Sequence[Node]) -> dict[str, Form | None]:
    return {key: form for key, form in forms.items() if not any(key in node.op.outputs for node in nodes)}


def summarize(
    subject: Any, data: Any = None, *, mode: str = "train", epoch: int = 1, ds_id: str = "", depth: int | None = None
) -> FlowSummary | ModelSummary:
    """Return the inputs, outputs, shapes, dtypes and parameter counts of an Estimator or any part of one. Print it.

    One batch is run, and nothing changes. With no data at all, the shapes are left out. A shared weight counts once, at
    its first layer. Buffers, such as a batch norm's running means, are not parameters.

    Args:
        subject: an Estimator, a Pipeline, a Network, or any torch or Keras model.
        data: for a model, its input, a tuple of several, or a dict of them by name; a Keras model with an Input needs
            none. For a Network, a batch or a Pipeline. For a Pipeline, a sample to use in place of its own data.
        ds_id: one of the named datasets; by default the first.
        depth: how many levels of a model's layers to show; by default all.
    """
    depth = None if depth is None else checks.whole_number("depth", depth)
    if isinstance(subject, Estimator | Pipeline | Network):
        return FlowSummary(Walkthrough(subject, data, mode, epoch, ds_id), depth)
    if not is_model(subject):
        raise ConfigError(
            f"Expected an Estimator, a Pipeline, a Network, or a torch or Keras model, but got {subject!r:.60}."
        )
    return ModelSummary(subject, call_from(subject, data), depth)


def graph(
    subject: Any, data: Any = None, *, mode: str = "train", epoch: int = 1, ds_id: str = "", depth: int | None = None
) -> Graph:
    """Draw the keys that flow through ops to Traces, or a model's layers. The arguments are those of `summarize`.

    `.save("run.svg")` writes the picture, as SVG or PNG, and a notebook shows it. No system Graphviz is needed.

    A model is drawn as it ran in eval mode, so a branch that was not taken is missing. Boxes with weights are orange,
    and a dashed line joins those that share some. Functions between layers, such as the `add` of a skip connection, are
    white. Only floats are followed between layers, so the arrow of an integer or boolean mask may be missing.
    """
    return summarize(subject, data, mode=mode, epoch=epoch, ds_id=ds_id, depth=depth).graph()
