"""Where the time of a window of steps went."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fepipe._core.blame import counted
from fepipe._core.files import PathLike, replacing
from fepipe._core.table import format_table
from fepipe._instrument._events import Activity
from fepipe._instrument._stopwatch import Lane, Span
from fepipe._pipeline._iterator import WAITING
from fepipe._pipeline._work import JOINING, LOADING
from fepipe.debug._listing import TextTable
from fepipe.ops.tensorop._step import GRAPH

_LOOP = Activity("other", "the loop itself")
_LABELS = {"forward": "forward: ", "backward": "backward: ", "trace": "Trace "}
# In the order of the table.
_ADVICE = {
    "data": "Give the loader more workers or prefetching, or if it is a Pipeline of ops, raise num_process",
    "numpyop": "Make it cheaper, put Cache() after it if it is not random, or raise num_process",
    "transfer": "Send smaller batches to the device, such as uint8 that is scaled there",
    "graph": "ProfileTrace(look_inside=True) splits it by op; mixed precision or Network(compile=True) may help",
    "forward": "ModelProfiler(model) splits it by layer; mixed precision or Network(compile=True) may help",
    "tensorop": "Work on the whole batch at once, or move it into the Pipeline, where it overlaps training",
    "backward": "ModelProfiler(model) splits it by layer; mixed precision or freezing layers may help",
    "update": "Use a fused optimizer, or larger batches",
    "communication": "That includes waiting for the slowest rank. Use larger batches, or gradient accumulation",
    "trace": "Do its work less often, as only when system.is_logging_step",
    "other": "Use larger batches",
}
_DATASET_ADVICE = "Make reading a sample cheaper, hold the data in a NumpyDataset, or raise num_process"
# Compiling a graph or a kernel, or starting workers, takes at least this long and many times a usual step.
_START_UP_SECONDS = 0.15
_START_UP_FACTOR = 10
_MOST_START_UPS = 2


@dataclass(frozen=True)
class PartTime:
    """One part's own time.

    Attributes:
        kind: "data" (waiting for it), "numpyop", "transfer", "graph", "forward", "tensorop", "backward", "update",
            "communication" (with other ranks), "trace" or "other".
        seconds: over the whole window.
        share: of the wall time.
    """

    kind: str
    name: str
    seconds: float
    share: float

    @property
    def label(self) -> str:
        """Its name as the table shows it."""
        return _LABELS.get(self.kind, "") + self.name


@dataclass
class Profile:
    """A window of steps, by part.

    Attributes:
        seconds: the window's wall time, which `parts` add up to.
        overlapped: the Pipeline's work on other threads or in workers, for as many samples as the window used.
        notes: what the figures hide or leave out.
        kernels: the framework profiler's table, if it was asked for.
        rank_seconds: in a job of several ranks, how long each worked in the window, less its communication.
    """

    steps: int
    samples: int
    seconds: float
    parts: list[PartTime]
    overlapped: list[PartTime]
    notes: list[str]
    kernels: str | None = None
    _spans: Sequence[Span] = field(default=(), repr=False, kw_only=True)
    rank_seconds: list[float] = field(default_factory=list)

    @property
    def slowest_rank(self) -> int | None:
        """The rank that the others wait for, or None on one process."""
        return max(range(len(self.rank_seconds)), key=self.rank_seconds.__getitem__, default=None)

    def compare_ranks(self, seconds_a_step: Sequence[float]) -> None:
        """Take in how long each rank works on a step. One rank alone has nothing to compare."""
        if len(seconds_a_step) == 1:
            return
        self.rank_seconds = [seconds * self.steps for seconds in seconds_a_step]
        slowest, fastest = 1000 * max(seconds_a_step), 1000 * min(seconds_a_step)
        self.notes.append(
            f"The slowest rank is {self.slowest_rank}: apart from communication, it works {slowest:.2f} ms a step, and "
            f"the fastest {fastest:.2f} ms. The table is this rank's."
        )

    @property
    def bottleneck(self) -> str:
        """A sentence that names what holds the run back, what to try, and the most that it could gain."""
        worst = max(self.parts, key=lambda part: part.seconds)
        culprit = worst
        story = f"takes {worst.share:.0%} of each step"
        if worst.kind == "data" and self.overlapped:
            culprit = max(self.overlapped, key=lambda part: part.seconds)
            work = culprit.seconds / sum(part.seconds for part in self.overlapped)
            story = f"is {work:.0%} of the Pipeline's work, and training waits for data {worst.share:.0%} of the time"
        gain = 1 / max(1 - worst.share, 1e-3)
        advice = _DATASET_ADVICE if Activity(culprit.kind, culprit.name) == LOADING else _ADVICE[culprit.kind]
        return f"{culprit.label} {story}. {advice}. At best, that makes a step {gain:.1f} times as fast."

    def _rows(self, parts: Iterable[PartTime]) -> list[list[str]]:
        return [[part.label, f"{1000 * part.seconds / self.steps:.3f}", f"{part.share:.1%}"] for part in parts]

    def __str__(self) -> str:
        rate = f"{1000 * self.seconds / self.steps:.2f} ms a step, {self.samples / self.seconds:,.0f} samples/sec"
        sections = [
            f"Profile of {counted(self.steps, 'step')}: {rate}",
            format_table(["part", "ms/step", "share"], self._rows(self.parts), (1, 2)),
        ]
        if self.overlapped:
            header = ["overlapped with the above", "ms/step", "share"]
            sections.append(format_table(header, self._rows(self.overlapped), (1, 2)))
        return "\n".join([*sections, *self.notes, f"Bottleneck: {self.bottleneck}", *filter(None, [self.kernels])])

    def _repr_html_(self) -> str:
        rows = self._rows(self.parts) + [[f"{name} (overlapped)", *rest] for name, *rest in self._rows(self.overlapped)]
        notes = [*self.notes, f"Bottleneck: {self.bottleneck}"]
        return TextTable(str(self).partition("\n")[0], ["part", "ms/step", "share"], rows, (1, 2), notes).html()

    def save_timeline(self, path: PathLike) -> None:
        """Write the window in the Trace Event format, which Perfetto and chrome://tracing open."""
        origin = min(span.start for span in self._spans)
        main = next(span.lane for span in self._spans if span.activity == WAITING)
        events = [
            {
                "name": _LABELS.get(span.activity.kind, "") + span.activity.name,
                "cat": span.activity.kind,
                "ph": "X",
                "ts": (span.start - origin) * 1e6,
                "dur": (span.end - span.start) * 1e6,
                "pid": span.lane[0],
                "tid": span.lane[1],
            }
            for span in sorted(self._spans, key=lambda span: span.start)
        ]
        for lane in dict.fromkeys(span.lane for span in self._spans):
            name = "pipeline thread" if lane[0] == main[0] else "pipeline worker"
            name = "training" if lane == main else name
            events.append({"name": "thread_name", "ph": "M", "pid": lane[0], "tid": lane[1], "args": {"name": name}})
        with replacing(path) as temporary:
            temporary.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


@dataclass
class TimedStep:
    """One step's spans in the training thread, and the stretches of wall time that they lie in."""

    spans: list[Span]
    periods: list[tuple[float, float]]
    samples: int

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self.periods)

    def covers(self, span: Span) -> bool:
        return any(start <= span.start < end for start, end in self.periods)


def _start_ups(seconds: Sequence[float]) -> set[int]:
    """Return the places of one-off delays. Any more than a few are part of the run."""
    usual = statistics.median_low(seconds)
    slow = {place for place, value in enumerate(seconds) if value > max(_START_UP_SECONDS, _START_UP_FACTOR * usual)}
    return slow if len(slow) <= _MOST_START_UPS else set()


def _times(seconds: dict[Activity, float], wall: float) -> list[PartTime]:
    def place(part: Activity) -> tuple[int, int]:
        return list(_ADVICE).index(part.kind), (part == JOINING) - (part == LOADING)

    return [PartTime(part.kind, part.name, seconds[part], seconds[part] / wall) for part in sorted(seconds, key=place)]


def _overlapped(spans: Sequence[Span], samples: int) -> dict[Activity, float]:
    """Scale by samples, since work that is done ahead of time does not line up with the window."""
    by_part: defaultdict[Activity, list[Span]] = defaultdict(list)
    for span in spans:
        by_part[span.activity].append(span)
    made = sum(span.visits for span in by_part.get(JOINING, ()))
    if not made:
        return {}
    seconds = {}
    for part, own in by_part.items():
        left_out = _start_ups([span.own for span in own])
        kept = [span.own for place, span in enumerate(own) if place not in left_out]
        seconds[part] = statistics.fmean(kept) * len(own) * samples / made
    return seconds


def make_profile(steps: Sequence[TimedStep], pipeline_spans: Sequence[Span], main: Lane, fused: bool) -> Profile:
    compiling = ("data", "graph", "forward", "backward")
    left_out = _start_ups([sum(span.own for span in step.spans if span.activity.kind in compiling) for step in steps])
    steps = [step for place, step in enumerate(steps) if place not in left_out]
    inline = [span for span in pipeline_spans if span.lane == main and any(step.covers(span) for step in steps)]
    elsewhere = [span for span in pipeline_spans if span.lane != main]
    spans = [*(span for step in steps for span in step.spans), *inline]
    seconds: defaultdict[Activity, float] = defaultdict(float)
    for span in spans:
        seconds[span.activity] += span.own
    wall = sum(step.seconds for step in steps)
    samples = sum(step.samples for step in steps)
    seconds[WAITING] = max(0.0, seconds[WAITING] - sum(span.own for span in inline))
    seconds[_LOOP] = max(0.0, wall - sum(seconds.values()))
    hidden = {
        "The graph step is one figure: it holds every TensorOp, the backward pass and the update.": GRAPH in seconds,
        "Ops that fuse show only the time for their random choices; their pixels move in the fused pass.": fused,
    }
    notes = [f"{note} look_inside=True splits it." for note, applies in hidden.items() if applies]
    if GRAPH in seconds and any(part.kind == "forward" for part in seconds):
        notes.append("Another Trace had some of these steps run eagerly, which is slower. Choose a later start.")
    if {span.activity for span in inline if span.activity != JOINING} & {span.activity for span in elsewhere}:
        notes.append("Ops that moved to threads or workers within the window show twice. Choose a later start.")
    if left_out:
        notes.append(f"Left out: {counted(len(left_out), 'step')} spent compiling or starting workers.")
    overlapped = _times(_overlapped(elsewhere, samples), wall)
    recent = [span for span in elsewhere if span.end >= steps[0].periods[0][0]]
    return Profile(len(steps), samples, wall, _times(seconds, wall), overlapped, notes, _spans=[*spans, *recent])
