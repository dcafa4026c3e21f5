"""What a check finds, and how findings are put in order."""

import sys
import textwrap
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from fepipe._core import checks
from fepipe._core.blame import counted
from fepipe.debug._check._codes import CODES
from fepipe.debug._sites import labelled, source_lines
from fepipe.ops._runner import Node

Findings = Iterator["Finding"]
_WIDTH = 110
_RANKS = {code: rank for rank, code in enumerate(CODES)}


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong.

    Attributes:
        code: a name that stays the same in later releases, such as "double-activation".
        evidence: what was measured.
        fix: what to do about it.
        level: "error", or "warning" where it rests on statistics or may be meant.
        op: the class name of the op or Trace. `layer` is a dotted name, and `key` a key of the batch or the Network.
        source: "file:line" of the user's code.
        symptoms: the findings that this one probably causes.
    """

    code: str
    evidence: str
    fix: str = ""
    level: str = "error"
    op: str | None = None
    layer: str | None = None
    key: str | None = None
    source: str | None = None
    symptoms: tuple["Finding", ...] = ()

    def __post_init__(self) -> None:
        checks.one_of("A finding's level", self.level, ("error", "warning"))

    @property
    def place(self) -> str:
        """The layer, op and key, as far as they are known."""
        parts = self.layer and f"layer {self.layer!r}", self.op, self.key and f"key {self.key!r}"
        return ", ".join(part for part in parts if part)

    @property
    def headline(self) -> str:
        """The level, the code and the place."""
        return f"{self.level} {self.code}: {self.place}" if self.place else f"{self.level} {self.code}"

    def __str__(self) -> str:
        parts = {
            "line": source_lines(self.source, _WIDTH),
            "found": _wrapped(self.evidence),
            "fix": _wrapped(self.fix),
            "causes": _wrapped(", ".join(dict.fromkeys(symptom.code for symptom in self.symptoms))),
        }
        lines = labelled(parts, 8)
        return "\n".join([self.headline, *lines])


def _wrapped(text: str) -> list[str]:
    return [part for line in text.splitlines() for part in textwrap.wrap(line, _WIDTH - 10, break_long_words=False)]


@dataclass(frozen=True)
class _Found(Finding):
    """A finding of fepipe's own checks, with what limits its causes.

    Attributes:
        is_root: its evidence rules out that it is a symptom.
        loss: the loss op that it is about. It is no symptom of a finding about another.
    """

    is_root: bool = False
    loss: Node | None = None


def found(code: str, evidence: str, node: Node | None = None, **details: Any) -> Finding:
    """Make a finding with its code's usual level and fix. The line is the op's, unless a nearer one is given."""
    known: dict[str, Any] = {"fix": CODES[code].fix, "level": CODES[code].level}
    if node is not None:
        known |= {"op": type(node.op).__name__, "source": node.op.declared_at}
    return _Found(code, evidence, **known | {name: value for name, value in details.items() if value})


def folded(findings: Iterable[Finding], ignore: Collection[str] = ()) -> list[Finding]:
    """Put each symptom under its first possible cause, which takes the worst of their levels. Errors come first."""
    families: list[list[Finding]] = []
    for finding in sorted(findings, key=lambda each: _RANKS.get(each.code, len(_RANKS))):
        if finding.code in ignore or any(_repeats(earlier, finding) for family in families for earlier in family):
            continue
        if family := next((family for family in families if _explains(family[0], finding)), None):
            family.append(finding)
        else:
            families.append([finding])
    return sorted(map(_root_of, families), key=lambda root: root.level != "error")


def _root_of(family: list[Finding]) -> Finding:
    root, *symptoms = (Finding(*(getattr(each, part.name) for part in fields(Finding))) for each in family)
    level = "error" if any(each.level == "error" for each in family) else "warning"
    return replace(root, level=level, symptoms=(*root.symptoms, *symptoms))


def may_cause(code: str, symptom: str) -> bool:
    return code in CODES and code != symptom and symptom in CODES[code].symptoms


def _explains(root: Finding, other: Finding) -> bool:
    losses = {id(loss) for each in (root, other) if (loss := getattr(each, "loss", None))}
    return may_cause(root.code, other.code) and len(losses) < 2 and not getattr(other, "is_root", False)


def _repeats(first: Finding, second: Finding) -> bool:
    """Two checks may meet one fault from different sides."""
    if first.code != second.code or (first.level, second.level) == ("warning", "error"):
        return False
    shared = (first.key and first.key == second.key) or (first.layer and first.layer == second.layer)
    retold = first.place == second.place and second.evidence.startswith(first.evidence)
    return first == second or (first.code in CODES and bool(shared or retold or not second.place))


@dataclass
class CheckResult:
    """What `check` found. Print it to read it.

    Attributes:
        findings: the root causes, errors first. Each holds the findings that it explains in `symptoms`. An independent
            fault, such as a cut graph or a NaN in the data, is listed on its own.
        passed: the names of the checks that ran and found nothing.
        skipped: why each of the others could not run, by name. These never count as passed.
    """

    findings: list[Finding] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.level != "error" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Return it as plain values, as `fepipe check --json` prints it."""
        return {"ok": self.ok, **asdict(self)}

    def __repr__(self) -> str:
        not_run = [textwrap.fill(line, _WIDTH, subsequent_indent="  ") for line in not_run_lines(self)]
        return "\n\n".join([*map(str, self.findings), "\n".join([*not_run, tally_line(self)])])


def tally_line(result: CheckResult) -> str:
    errors = sum(finding.level == "error" for finding in result.findings)
    counts = f"{counted(errors, 'error')}, {counted(len(result.findings) - errors, 'warning')}"
    return f"{counts}. {counted(len(result.passed), 'check')} passed, and {len(result.skipped)} could not run."


def not_run_lines(result: CheckResult, most_names: int = sys.maxsize) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, reason in result.skipped.items():
        names.setdefault(reason, []).append(name)
    listed = {why: ", ".join(own) if len(own) <= most_names else f"{len(own)} checks" for why, own in names.items()}
    return [f"Could not run {own}: {why}." for why, own in listed.items()]
