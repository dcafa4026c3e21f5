"""The section that draws the Estimator and its models."""

import copy
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from fepipe._core.blame import counted
from fepipe._estimator._system import System
from fepipe.debug._report._section import Block, FinishedRun, Folded, Gallery, Paragraph, Picture, dataset_name
from fepipe.debug._structure._drawing import Graph
from fepipe.debug._structure._summaries import FlowSummary
from fepipe.debug._walkthrough import Walkthrough

# Graphviz takes minutes to lay out thousands.
_MOST_BOXES = 600


def _without_data(system: System) -> System:
    """Return a view that can be summarised with no dataset or op running."""
    view = copy.copy(system)
    view.pipeline = copy.copy(system.pipeline)
    view.pipeline.data = {}
    return view


def _drawn(graph: Graph, caption: str) -> Block:
    if len(graph) > _MOST_BOXES:
        return Paragraph(f"{caption} has {len(graph):,} boxes. Draw it with graph(..., depth=2).", "muted")
    return Gallery([Picture(graph.svg.encode(), "svg+xml", caption)], columns=False)


def _models(summary: FlowSummary) -> Iterator[Block]:
    for name, model in summary.models.items():
        blocks: list[Block] = [*model.tables()]
        if any(layer.calls for layer in model.layers):
            blocks.append(_drawn(model.graph(), f"The graph of {name}"))
        yield Folded(f"Model {name}: {counted(model.parameters, 'parameter')}", blocks)


def _flow(run: FinishedRun, system: System, mode: str, ds_id: str, found: dict[str, FlowSummary]) -> Iterator[Block]:
    summary = found[mode] = FlowSummary(Walkthrough(system, None, mode, run.epoch, ds_id), None)
    # A Trace with no keys would only stand apart and widen the picture.
    summary.stages = [stage for stage in summary.stages if stage.kind != "trace" or stage.inputs or stage.outputs]
    yield _drawn(summary.graph(), f"Keys in {dataset_name(mode, ds_id)}")


def graphs(run: FinishedRun) -> Iterator[Block]:
    found: dict[str, FlowSummary] = {}
    # Each mode is drawn for its first dataset.
    for mode, datasets in groupby(run.datasets, key=itemgetter(0)):
        _, ds_id = next(datasets)
        if run.may_use_models:
            yield from run.attempt(f"The graph of {mode} with its shapes", _flow, run.system, mode, ds_id, found)
        if mode not in found:
            yield from run.attempt(f"The graph of {mode}", _flow, _without_data(run.system), mode, ds_id, found)
    if found:
        yield from _models(next(iter(found.values())))
