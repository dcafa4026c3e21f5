"""The `diff` function, and what it finds."""

import textwrap
import weakref
from dataclasses import dataclass, field

from fepipe._core import checks
from fepipe._core.blame import counted
from fepipe._core.files import PathLike, path_argument
from fepipe._estimator._estimator import Estimator
from fepipe._estimator._system import System
from fepipe.debug._diff._comparing import Comparison, Parting
from fepipe.debug._diff._record import Entry, Record, load_record, save_record
from fepipe.debug._diff._recorder import record_of
from fepipe.debug._sites import labelled, source_lines
from fepipe.errors import ConfigError

_WIDTH = 110
_LOUD_ROUNDING = 0.1
_DRAWS = "If the scripts are the same, something is random with no seed, or keeps state between runs."


@dataclass(repr=False)
class DiffResult:
    """Where two runs first differ. Print it for the two values and both lines.

    Attributes:
        same: no value differs by more than rounding. The fields that say where are then None.
        steps: how many steps both runs had to compare.
        step: that in which they first differ, or 0 for weights that differ from the start.
        stage: "order" for other samples in the batch, "batch", "weights", "forward", "gradient", "update", or
            "statistics" for a buffer such as a running mean.
        op: the class name of the op, `layer` the layer's dotted name, and `key` the key or weight that differs.
        sources: "file:line" in each run.
        distance: the RMS of the difference, as a share of the values' own. For runs that are the same, the largest.
        trail: the stage, the distance and the distance allowed for rounding, of each value that was compared.
        text: what it prints as.
    """

    same: bool
    steps: int
    distance: float
    step: int | None = None
    stage: str | None = None
    op: str | None = None
    layer: str | None = None
    key: str | None = None
    sources: tuple[str | None, str | None] = (None, None)
    trail: list[tuple[str, float, float]] = field(default_factory=list)
    text: str = ""

    def __repr__(self) -> str:
        return self.text


# For the HTML report.
LATEST: weakref.WeakKeyDictionary[System, DiffResult] = weakref.WeakKeyDictionary()


def _what(stage: str, entry: Entry) -> str:
    if stage == "order":
        return "the batch holds other samples"
    if stage == "batch":
        return f"{entry.name!r} " + (
            f"after {entry.op}" if entry.op else "in the dataset" if entry.place else "in the batch"
        )
    if stage == "forward":
        return (
            f"the {entry.name} of layer {entry.layer!r}, in {entry.op}"
            if entry.layer
            else f"{entry.name!r} of {entry.op}"
        )
    words = {"weights": "first values", "statistics": "running values"}
    return f"the {words.get(stage, stage)} of {entry.name}"


def _hint(found: Parting, first: Record, second: Record) -> str:
    entry = found.first or found.second
    if found.stage == "order":
        seeds = (
            f"The Pipelines have the seeds {first.seed} and {second.seed}. Give both one, or call enable_deterministic."
        )
        others = "The datasets' lengths, batch sizes, filters or samplers differ, or only one run has trained before."
        return seeds if first.seed != second.seed else others
    if found.stage == "weights":
        return "Call enable_deterministic before each model is built, or load both from one file."
    if found.stage == "gradient":
        return "The forward passes agree, so look for a detach, a frozen weight, a penalty or a hand-written gradient."
    if found.stage == "update":
        return "The gradients agree, so look at the optimizers, their learning rates and the clipping."
    if found.stage == "statistics":
        return "Training agrees, but evaluation will not. Look at the momentum: torch's 0.1 is Keras's 0.9."
    if entry is not None and entry.layer and entry.name == "input":
        return "The layers before it agree, so look at the code that leads up to this call."
    is_one_line = (
        found.first
        and found.second
        and (found.first.source, found.first.note) == (found.second.source, found.second.note)
    )
    return _DRAWS if is_one_line and found.first.source else ""  # type: ignore[union-attr]


def _side(entry: Entry | None, other: Entry | None) -> list[str]:
    if entry is None:
        return ["has no such value"]
    theirs = other.note.split("; ") if other else []
    settings = ", ".join(part for part in entry.note.split("; ") if part not in theirs)
    return [entry.value.preview, *textwrap.wrap(settings, _WIDTH - 8), *source_lines(entry.source, _WIDTH)]


def _text(found: Parting, entry: Entry, first: Record, second: Record) -> str:
    when = f"in step {found.step}" if found.step else "before the first step"
    sides = {"a": _side(found.first, found.second), "b": _side(found.second, found.first)}
    if found.stage == "order":
        batches = [record.steps[found.step - 1].indices for record in (first, second)]
        row = next((row for row, (one, two) in enumerate(zip(*batches, strict=False)) if one != two), 0)
        sides = {
            name: [f"{counted(len(own), 'sample')}, from row {row} on with the indices {own[row : row + 10]}"]
            for name, own in zip("ab", batches, strict=True)
        }
    elif found.distance < float("inf"):
        sides["by"] = [f"{found.distance:.2g} of their size, where rounding explains up to {found.tolerance:.2g}"]
    sides["hint"] = textwrap.wrap(_hint(found, first, second), _WIDTH - 8)
    lines = labelled(sides, 6)
    return "\n".join([f"The runs first differ {when}: {_what(found.stage, entry)}.", *lines])


def compare(first: Record, second: Record) -> DiffResult:
    comparison = Comparison(first, second)
    found = comparison.parting()
    steps = min(len(first.steps), len(second.steps))
    if not comparison.trail:
        raise ConfigError("The two runs have no key, loss or weight in common, so there is nothing to compare.")
    if found is None or (entry := found.first or found.second) is None:
        largest = max(distance for _, distance, _ in comparison.trail)
        how = (
            f"but for rounding: they differ by at most {largest:.2g} of their size" if largest else "to the last digit"
        )
        text = (
            f"The runs are the same for {counted(steps, 'step')}, {how}. {len(comparison.trail)} values were compared."
        )
        if largest > _LOUD_ROUNDING:
            text += "\nThe rounding has grown so large that a real difference could hide in it."
        return DiffResult(True, steps, largest, trail=comparison.trail, text=text)
    sources = getattr(found.first, "source", None), getattr(found.second, "source", None)
    result = DiffResult(False, steps, found.distance, found.step, found.stage, sources=sources, trail=comparison.trail)
    if found.stage != "order":
        result.op, result.layer, result.key = entry.op, entry.layer, entry.name
    result.text = _text(found, entry, first, second)
    return result


def _record(name: str, run: Estimator | PathLike, steps: int) -> Record:
    if isinstance(run, Estimator):
        return record_of(run, steps)
    if not isinstance(run, str) and not hasattr(run, "__fspath__"):
        raise ConfigError(f"{name} must be an Estimator, or a file that `record` wrote, but is {type(run).__name__}.")
    loaded = load_record(path_argument(name, run))
    del loaded.steps[steps:]
    return loaded


def diff(a: Estimator | PathLike, b: Estimator | PathLike, *, steps: int = 5) -> DiffResult:
    """Take the first training steps of two runs, and find the first value in which they differ by more than rounding.

    Use it to check a refactor, a port between torch and Keras, or mixed precision against float32. It compares the
    batch after each op, each layer's output, the gradients and the update, and after the first step also running
    statistics. Both Estimators are left as they were. No evaluation runs and no Trace is fired, but an LRScheduler sets
    its learning rate. The `report` of either Estimator then draws the distance of each value.

    - Keys are matched by name. Layers and weights are matched by their values, so they may be renamed, regrouped or
      laid out otherwise. One that only one side has is passed over.
    - For a port, both sides need the same first weights, and no dropout, since the frameworks' random numbers differ.
      Weights, layers and images are then compared by their sorted values alone.
    - A forward value may differ by 100 roundings of float32, or 8 of half precision if either run uses that, and a
      gradient or update by 8 times as much. From the second step on, a difference must also be 10 times the largest so
      far.
    - Rounding also grows within a step, so a layer may differ by 3 times the most before it, and a large model's
      gradients by what a few flipped ReLUs explain. In a deep model at half precision that can hide a real difference,
      and the result then says so.

    Args:
        a: an Estimator, or a file that `record` wrote. `b` is the same, and may be on the other framework.
    """
    checks.whole_number("steps", steps)
    result = compare(_record("a", a, steps), _record("b", b, steps))
    LATEST.update({run.system: result for run in (a, b) if isinstance(run, Estimator)})
    return result


def record(estimator: Estimator, path: PathLike, *, steps: int = 5) -> None:
    """Write the first training steps to a file, for `diff` to compare with later, or on another machine.

    The file holds a few kilobytes for each value, and small batches and weights whole.
    """
    if not isinstance(estimator, Estimator):
        raise ConfigError(f"record needs an Estimator, but got {type(estimator).__name__}.")
    save_record(path_argument("path", path), record_of(estimator, checks.whole_number("steps", steps)))
