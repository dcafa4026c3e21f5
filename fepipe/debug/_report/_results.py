"""The sections on what went wrong, and on what the debugging Traces found."""

import re
import textwrap
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fepipe._core.blame import counted
from fepipe._core.values import Facts
from fepipe.debug._check._findings import Finding, not_run_lines, tally_line
from fepipe.debug._check._running import LATEST
from fepipe.debug._diagnostics._health import DiagnosticsSummary
from fepipe.debug._listing import TextTable
from fepipe.debug._nan._report import NaNReport
from fepipe.debug._report._history import chart
from fepipe.debug._report._samples import guilty_samples
from fepipe.debug._report._section import (
    Block,
    FinishedRun,
    Folded,
    Gallery,
    NotCollectedError,
    Paragraph,
    ShareBar,
    Verbatim,
    described,
)
from fepipe.debug._speed._profile import PartTime, Profile

_MOST_INCIDENTS = 5
_MOST_OPEN_LAYERS = 40
# As a SampleRef names them, and as the finding of a NaN does.
_SAMPLE_FILES = re.compile(r"(\(epoch \d+, position \d+), files? .*\)")
_LISTED_FILES = re.compile(r"( Samples: [^:;]*);.*")


def _story(run: FinishedRun, report: NaNReport) -> str:
    """Unless samples are asked for, tell an incident without their files and values."""
    if run.samples:
        return str(report)

    def counts(facts: Facts) -> Facts:
        return replace(facts, low=None, high=None, preview="")

    samples = [replace(sample, path=None, other_paths=()) for sample in report.samples]
    inputs = [counts(facts) for facts in report.inputs]
    return str(replace(report, samples=samples, inputs=inputs, output=report.output and counts(report.output)))


def _without_files(run: FinishedRun, text: str) -> str:
    return text if run.samples else _SAMPLE_FILES.sub(r"\1)", text)


def error(run: FinishedRun) -> Iterator[Block]:
    if run.error is None:
        return
    headline, *rest = described(run.error).splitlines()
    whole = "".join(traceback.format_exception(run.error))
    if hasattr(run.error, "report"):  # The incident has a section of its own.
        told = str(run.error.report)
        rest = [line for line in rest if line not in told.splitlines()]
        is_nan = isinstance(run.error.report, NaNReport)
        whole = whole.replace(told, _story(run, run.error.report) if is_nan else run.error.report.headline)
    yield Paragraph(_without_files(run, headline), "bad")
    if rest:
        yield Verbatim(_without_files(run, "\n".join(rest)))
    yield Folded("Traceback", [Verbatim(_without_files(run, whole))])


def _nameless(run: FinishedRun, finding: Finding) -> Finding:
    evidence = _LISTED_FILES.sub(r"\1.", _without_files(run, finding.evidence))
    return replace(finding, evidence=evidence, symptoms=tuple(_nameless(run, each) for each in finding.symptoms))


def _finding(run: FinishedRun, finding: Finding, when: str = "") -> Iterator[Block]:
    return finding_blocks(finding if run.samples else _nameless(run, finding), when)


def finding_blocks(finding: Finding, when: str = "") -> Iterator[Block]:
    yield Paragraph(finding.headline + when, "bad" if finding.level == "error" else "warning")
    yield Verbatim(textwrap.dedent(str(finding).removeprefix(finding.headline)).strip("\n"))
    if finding.symptoms:
        yield Folded("Its symptoms", [Verbatim("\n\n".join(map(str, finding.symptoms)))])


def findings(run: FinishedRun) -> Iterator[Block]:
    result = LATEST.get(run.system)
    traces = [trace for trace in run.traces("CheckTrace") if trace.result is not None]
    if result is None and not traces:
        raise NotCollectedError(
            "Call fepipe.debug.check(estimator), or add fepipe.traces.CheckTrace(), to see bugs that raise no error."
        )
    if result is not None:
        for finding in result.findings:
            yield from _finding(run, finding)
        yield Paragraph(f"Check: {tally_line(result)}", "plain" if result.findings else "good")
        yield from (Paragraph(line, "muted") for line in not_run_lines(result))
    for trace in traces:
        for step, found in trace.findings.items():
            for finding in found:
                yield from _finding(run, finding, f" (step {step})")
        if not trace.findings:
            yield Paragraph("CheckTrace found nothing.", "good")


def _incident(run: FinishedRun, report: NaNReport) -> list[Block]:
    story = Verbatim(textwrap.dedent(_story(run, report).removeprefix(report.headline)).strip("\n"))
    return [story, *run.attempt(f"The picture of step {report.step}'s samples", guilty_samples, report)]


def incidents(run: FinishedRun) -> Iterator[Block]:
    traces = run.collected("NaNTrace", "reports", "where a NaN or an infinity first appears")
    reports = [report for trace in traces for report in trace.reports]
    if not reports:
        yield Paragraph("NaNTrace found no NaN or infinity.", "good")
        return
    yield Paragraph(reports[0].headline, "bad")
    yield from _incident(run, reports[0])
    # The last one is always told in full, since it may have ended the run.
    for place, report in enumerate(reports[1:], 2):
        if place < _MOST_INCIDENTS or place == len(reports):
            yield Folded(report.headline, _incident(run, report))
    if others := reports[_MOST_INCIDENTS - 1 : -1]:
        yield Folded(f"{len(others):,} more in between", [Verbatim("\n".join(report.headline for report in others))])


def _parts(title: str, profile: Profile, parts: Sequence[PartTime]) -> TextTable:
    rows = [
        [part.label, f"{1000 * part.seconds / profile.steps:.3f}", ShareBar(part.share, f"{part.share:.1%}")]
        for part in parts
    ]
    return TextTable(title, ["part", "ms/step", "share of a step"], rows, [1])


def profile(run: FinishedRun) -> Iterator[Block]:
    for trace in run.collected("ProfileTrace", "profile", "where the time of a step goes"):
        found = trace.profile
        yield Paragraph(f"Bottleneck: {found.bottleneck}")
        yield _parts(str(found).partition("\n")[0], found, found.parts)
        if found.overlapped:
            yield _parts("The Pipeline's work, overlapped with the above", found, found.overlapped)
        yield from (Paragraph(note, "muted") for note in found.notes)
        if found.kernels:
            yield Folded("The slowest kernels", [Verbatim(found.kernels)])


def _layer_table(summary: DiagnosticsSummary) -> TextTable:
    rows = [
        [
            row.layer,
            row.type,
            *("" if rms is None else f"{rms:.3g}" for rms in (row.output_rms, row.gradient_rms)),
            *("" if share is None else ShareBar(share, f"{share:.0%}") for share in (row.dead, row.saturated)),
        ]
        for row in summary.layers
    ]
    return TextTable("", ["layer", "type", "output RMS", "gradient RMS", "dead units", "saturated"], rows, [2, 3])


def layers(run: FinishedRun) -> Iterator[Block]:
    for trace in run.collected("DiagnosticsTrace", "summary", "which layers look dead, saturated or exploding"):
        summary = trace.summary
        if summary.findings:
            yield Paragraph(f"{counted(len(summary.findings), 'finding')}, the worst first.", "warning")
            rows = [[each.layer, each.problem, each.evidence, each.advice] for each in summary.findings]
            yield TextTable("", ["layer", "looks", "evidence", "what to try"], rows)
        else:
            yield Paragraph(str(summary), "good" if summary.layers else "muted")
        table = _layer_table(summary)
        yield table if len(table.rows) <= _MOST_OPEN_LAYERS else Folded(counted(len(table.rows), "layer"), [table])


def memory(run: FinishedRun) -> Iterator[Block]:
    for trace in run.collected("MemoryTrace", "history", "the memory in use, and what holds a leak"):
        if not trace.history and not trace.leaks:
            raise NotCollectedError("MemoryTrace has seen no logging step. Set the Estimator's log_steps above 0.")
        yield from (Paragraph(str(leak), "warning") for leak in trace.leaks)
        if not trace.leaks:
            yield Paragraph("MemoryTrace gave no warning of a leak.", "good")
        sizes: dict[str, list[list[float]]] = {}
        for step, usage in trace.history.items():
            for place, size in [("process", usage.resident), *((each.name, each.allocated) for each in usage.devices)]:
                sizes.setdefault(place, []).append([step, *[size / 2**20] * 3])
        if len(trace.history) > 1:
            yield Gallery([chart(f"{place}, MiB", [(place, "train", np.array(rows))]) for place, rows in sizes.items()])
        if trace.history:
            last = max(trace.history)
            yield from (replace(table, title=f"At step {last:,}") for table in trace.history[last].tables())
