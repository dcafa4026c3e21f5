"""The sections for the record: a TestReport's verdicts, and what Traceability has noted."""

from collections.abc import Iterator

from fepipe._core.blame import counted
from fepipe._estimator._provenance import mark_of
from fepipe.debug._listing import TextTable, printable
from fepipe.debug._report._section import Block, FinishedRun, Folded, Paragraph

_MOST_IDS = 200


def tests(run: FinishedRun) -> Iterator[Block]:
    for trace in run.traces("TestReport") if run.system.mode == "test" else ():
        if trace.results is None:
            yield Paragraph("The test did not get to the end of its data, so no case was judged.", "bad")
            continue
        failed = sum(not case["passed"] for case in trace.results)
        verdict = f"{failed} of {len(trace.results)} failed." if failed else f"All {len(trace.results)} passed."
        yield Paragraph(f"{trace.test_title}: {verdict}" if trace.test_title else verdict, "bad" if failed else "good")
        rows = []
        for case in sorted(trace.results, key=lambda case: case["passed"]):
            if "inputs" in case:
                values = (f"{k} = {v:.6g}" if isinstance(v, float) else f"{k} = {v}" for k, v in case["inputs"].items())
                found = printable(", ".join(values), 200)
            else:
                found = f"{case['fail_number']:,} of {case['samples']:,} samples fail; {case['fail_threshold']:,} may"
            rows.append(("passed" if case["passed"] else "FAILED", case["description"], found))
        yield TextTable("", ("verdict", "case", "found"), rows)
        for case in trace.results:
            if ids := case.get("fail_id"):
                more = f" and {len(ids) - _MOST_IDS:,} more, which the JSON file lists" if len(ids) > _MOST_IDS else ""
                title = f"{case['description']}: {counted(len(ids), 'failing sample')}, by {trace.data_id or 'index'}"
                yield Folded(title, [Paragraph(", ".join(map(str, ids[:_MOST_IDS])) + more)])


def provenance(run: FinishedRun) -> Iterator[Block]:
    for trace in run.traces("Traceability")[:1]:
        for title, facts in trace.facts.items():
            table = TextTable("" if len(facts) > 12 else title, (), [*facts.items()])
            yield table if table.title else Folded(f"{title} ({len(facts)})", [table])
        if run.may_use_models:
            marks = [(model.model_name, mark_of(model)) for model in run.system.network.models]
            yield TextTable("Fingerprints of the weights at the end", (), marks)
