"""The section on labels that may be wrong."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from fepipe.debug._labels._ranking import Ranking
from fepipe.debug._listing import TextTable, printable
from fepipe.debug._report._section import Block, FinishedRun, Gallery, NotCollectedError, Paragraph, Picture
from fepipe.display._output import render

_MOST_PAIRS, _MOST_SHOWN, _BARS = 8, 24, 50


def _draw_margins(margins: np.ndarray, figure: Any) -> None:
    figure.set_size_inches(5.2, 2.7)
    axes = figure.add_axes((0.13, 0.17, 0.84, 0.78))
    width = float(np.ptp(margins)) / _BARS or 1.0
    # No bar may lie on both sides of 0.
    bars, counts = np.unique(margins // width, return_counts=True)
    axes.bar(bars * width, counts, width, align="edge", color=np.where(bars < 0, "#c62828", "C0"), log=True)
    axes.set(xlabel="mean margin", ylabel="samples", ylim=(0.5, None))
    axes.spines[["top", "right"]].set_visible(False)


def _totals(ranking: Ranking) -> Iterator[Block]:
    yield Paragraph(ranking.verdict())
    yield Paragraph("A sample's margin is its label's logit less the highest other, averaged over the run.", "muted")
    chart = render(partial(_draw_margins, ranking.margins), "svg")
    yield Gallery([Picture(chart, "svg+xml", "Wrong labels tend to form a hump on the left")], columns=False)
    below = ranking.margins < 0
    pairs = Counter(zip(ranking.given_labels[below].tolist(), ranking.likely_labels[below].tolist(), strict=True))
    rows = [
        [*(printable(ranking.name_of(n), 40) for n in pair), count] for pair, count in pairs.most_common(_MOST_PAIRS)
    ]
    if rows:
        yield TextTable("The most common disagreements", ["given", "likely", "samples"], rows, [2])


def suspects(run: FinishedRun) -> Iterator[Block]:
    traces = run.traces("MislabelTrace")
    ranked = [trace for trace in traces if hasattr(trace, "system") and len(trace.ranking)]
    if traces and not ranked:
        raise NotCollectedError("MislabelTrace has seen no step yet. It shows the labels that may be wrong.")
    for trace in ranked:
        if len(ranked) > 1:
            yield Paragraph(f"{trace.true_key!r} against {trace.pred_key!r}", "muted")
        yield from _totals(trace.ranking)
        if not run.samples:
            yield Paragraph("The most suspect samples are listed and drawn with samples=True.", "muted")
            continue
        if run.may_run_again:
            grid = trace.ranking.grid(_MOST_SHOWN)._repr_png_()
            yield Gallery([Picture(grid, "png", "The most suspect samples")], columns=False)
        yield trace.ranking.listing(_MOST_SHOWN)
