"""The sections on jumps of the loss, and on where two runs first differ."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fepipe.debug._diff._diff import LATEST, DiffResult
from fepipe.debug._report._samples import guilty_samples
from fepipe.debug._report._section import Block, FinishedRun, Folded, Gallery, Paragraph, Picture, Verbatim
from fepipe.debug._spikes._report import SpikeReport
from fepipe.display._output import render

_MOST_SPIKES = 5
_RED = "#c62828"
_LEAST_DRAWN = 1e-9


def _axes(figure: Any, width: float) -> Any:
    figure.set_size_inches(width, 2.7)
    axes = figure.add_axes((0.7 / width, 0.17, 1 - 0.85 / width, 0.76))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _spike_chart(report: SpikeReport) -> Picture:
    def draw(figure: Any) -> None:
        axes = _axes(figure, 4.2)
        steps, values = np.array(report.recent).T
        axes.plot(steps, values)
        axes.plot(steps[-1], values[-1], "o", color=_RED)
        if report.began is not None:
            axes.axvline(report.began, color=_RED, linewidth=1, linestyle=":", label="the growth begins")
            axes.legend(fontsize=8)
        axes.set(xlabel="step", yscale="log" if values.min() > 0 and values.max() > 20 * values.min() else "linear")
        axes.locator_params("x", integer=True, min_n_ticks=1, nbins=6)

    return Picture(render(draw, "svg"), "svg+xml", f"{report.key}: the {report.measure} up to step {report.step}")


def _spike(run: FinishedRun, report: SpikeReport) -> list[Block]:
    told = report
    if not run.samples:
        nameless = [replace(each, path=None, other_paths=(), shard=None) for each in report.samples]
        told = replace(report, samples=nameless, cause=report.cause.partition(". '")[0].removesuffix(".") + ".")
    story = Verbatim(textwrap.dedent(str(told).removeprefix(report.headline)).strip("\n"))
    pictures = run.attempt(f"The picture of step {report.step}'s samples", guilty_samples, report)
    return [story, Gallery([_spike_chart(report)]), *pictures]


def spikes(run: FinishedRun) -> Iterator[Block]:
    if not run.traces("SpikeTrace"):
        return
    traces = run.collected("SpikeTrace", "reports", "why the loss jumps")
    reports = [report for trace in traces for report in trace.reports]
    if not reports:
        yield Paragraph("SpikeTrace found no jump of the loss or the gradient.", "good")
        return
    yield Paragraph(reports[0].headline, "bad")
    yield from _spike(run, reports[0])
    yield from (Folded(report.headline, _spike(run, report)) for report in reports[1:_MOST_SPIKES])
    if others := reports[_MOST_SPIKES:]:
        yield Folded(f"{len(others):,} more", [Verbatim("\n".join(report.headline for report in others))])


def _diff_chart(result: DiffResult) -> Picture:
    def draw(figure: Any) -> None:
        axes = _axes(figure, 6.4)
        stages = np.array([stage for stage, _, _ in result.trail])
        distances, tolerances = np.clip([entry[1:] for entry in result.trail], _LEAST_DRAWN, 10).T
        places = np.arange(1, len(stages) + 1)
        axes.step(places, tolerances, where="mid", color=_RED, linewidth=1, linestyle=":", label="limit of rounding")
        for stage in dict.fromkeys(stages):
            axes.plot(places[stages == stage], distances[stages == stage], ".", label=stage)
        axes.set(xlabel="the values, in the order in which the runs make them", yscale="log")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.legend(fontsize=8, ncols=5, loc="upper left")
        axes.set_ylim(_LEAST_DRAWN / 3, 100 * max(distances.max(), tolerances.max()))

    return Picture(render(draw, "svg"), "svg+xml", "How far the runs' values differ, as a share of their size")


def difference(run: FinishedRun) -> Iterator[Block]:
    if (result := LATEST.get(run.system)) is None:
        return
    headline, *lines = str(result).splitlines()
    yield Paragraph(headline, "good" if result.same else "bad")
    if lines and (run.samples or result.stage != "batch"):
        yield Verbatim(textwrap.dedent("\n".join(lines)))
    yield Gallery([_diff_chart(result)], columns=False)
