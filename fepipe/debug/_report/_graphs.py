"""The section that draws the definition and its models."""

import copy
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from fepipe._core.blame import counted
from fepipe._estimator._estimator import Estimator
from fepipe.debug._report._blocks import Block, Folded, Gallery, Paragraph, Picture
from fepipe.debug._report._run import Run, dataset_name
from fepipe.debug._structure._drawing import Graph
from fepipe.debug._structure._summaries import FlowSummary, summarize

# Graphviz takes minutes to lay out thousands.
_MOST_BOXES = 600


def _without_data(estimator: Estimator) -> Estimator:
    """Return a view that can be summarised with no dataset or op running."""
    view = copy.copy(estimator)
    view.system = copy.copy(estimator.system)
    view.system.pipeline = copy.copy(estimator.pipeline)
    view.system.pipeline.data = {}
    return view


def _drawn(graph: Graph, caption: str) -> Block:
    if len(graph._boxes) > _MOST_BOXES:
        return Paragraph(f"{caption} has {len(graph._boxes):,} boxes. Draw it with graph(..., depth=2).", "muted")
    return Gallery([Picture(graph.svg.encode(), "svg+xml", caption)], columns=False)


def _models(summary: FlowSummary) -> Iterator[Block]:
    for name, model in summary.models.items():
        blocks: list[Block] = [*model._listings()]
        if model._flow is not None:
            blocks.append(_drawn(model.graph(), f"The graph of {name}"))
        yield Folded(f"Model {name}: {counted(model.parameters, 'parameter')}", blocks)


def _flow(run: Run, estimator: Estimator, mode: str, ds_id: str, summaries: list[Any]) -> Iterator[Block]:
    summaries.append(summarize(estimator, mode=mode, epoch=run.epoch, ds_id=ds_id))
    summary = summaries[-1]
    # A Trace with no keys would only stand apart and widen the picture.
    summary.stages = [stage for stage in summary.stages if stage.kind != "trace" or stage.inputs or stage.outputs]
    yield _drawn(summary.graph(), f"Keys in {dataset_name(mode, ds_id)}")


def graphs(run: Run) -> Iterator[Block]:
    summaries: list[FlowSummary] = []
    # Each mode is drawn for its first dataset.
    for mode, datasets in groupby(run.datasets, key=itemgetter(0)):
        _, ds_id = next(datasets)
        part, before = f"The graph of {mode}", len(summaries)
        if run.may_run_again:
            yield from run.attempt(f"{part} with its shapes", _flow, run.estimator, mode, ds_id, summaries)
        if len(summaries) == before:
            yield from run.attempt(part, _flow, _without_data(run.estimator), mode, ds_id, summaries)
    if summaries:
        yield from _models(summaries[0])
