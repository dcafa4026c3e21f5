"""What only many batches show: a sample that throws the loss, data that changes, and classes that are renumbered."""

import weakref
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from fepipe.backends._loops import Backward, Fetch, Pass
from fepipe.backends._programs import IncompleteError
from fepipe.debug._check._findings import found
from fepipe.debug._check._registry import NotRunError
from fepipe.debug._spikes._examining import Jump, SpikeRerun, examine
from fepipe.debug._watch._batches import arrays_in, mark
from fepipe.debug._watch._inputs import Inputs, scales_if_unlike
from fepipe.debug._watch._non_finite import step_again
from fepipe.debug._watch._tools import Loop, Tool

# A jump is so many times the highest loss of the first steps, and of the recent ones.
_JUMP, _FIRST_LOSSES, _RECENT_LOSSES, _MOST_JUMPS_SEARCHED = 100, 4, 32, 3
_EPOCHS_COMPARED, _ROWS_OF_AN_EPOCH = 3, 128
_MOST_SCORED, _FEWEST_OF_A_CLASS = 2048, 10


@dataclass
class _Loader:
    """A loader's first samples in its first epoch and in the present one, and how the present ones are classed.

    Attributes:
        answers: counts each pair of a label and a predicted class.
    """

    epochs: int = 0
    has_floats: bool = True
    first: Inputs = field(default_factory=Inputs)
    present: Inputs = field(default_factory=Inputs)
    answers: Counter[tuple[int, int]] = field(default_factory=Counter)


def _renumbered(answers: Counter[tuple[int, int]]) -> dict[int, int]:
    """Return the labels that are steadily taken for another class, if each class has an answer of its own."""
    totals: Counter[int] = Counter()
    for (label, _), count in answers.items():
        totals[label] += count
    steady = {
        label: own for (label, own), count in answers.items() if count >= max(0.7 * totals[label], _FEWEST_OF_A_CLASS)
    }
    moved = {label: own for label, own in sorted(steady.items()) if own != label}
    return moved if len(moved) > 1 and len(set(steady.values())) == len(steady) else {}


class Samples(Tool):
    TITLE = "the watch on the samples"

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._losses: dict[str | None, tuple[list[float], deque[float]]] = {}
        self._searches = 0
        self._loaders: weakref.WeakKeyDictionary[object, _Loader] = weakref.WeakKeyDictionary()
        self._latest: tuple[_Loader, object] | None = None
        self._source: str | None = None
        self._told: set[str] = set()

    def before_backward(self, event: Backward) -> None:
        first, recent = self._losses.setdefault(event.source, ([], deque(maxlen=_RECENT_LOSSES)))
        loss = abs(event.total)
        if len(first) < _FIRST_LOSSES:
            first.append(loss)
        elif _JUMP * max(*first, *recent) < loss < np.inf and self._searches < _MOST_JUMPS_SEARCHED:
            self._searches += 1
            with suppress(IncompleteError, NotRunError):
                self._search(event, float(np.median(recent)), _JUMP * max(recent) / 10)
            return
        recent.append(loss)

    def _search(self, event: Backward, usual: float, limit: float) -> None:
        with step_again(self.loop, event.value, []) as (estimator, incident):
            report = examine(SpikeRerun(estimator.pipeline, estimator.network, incident, Jump(0, "loss", usual, limit)))
        if report is not None and len(report.rows) < report.batch_size:
            samples = self.loop.batches.named(report.rows, report.batch_size, list(incident.batch.values()))
            jump = f"The loss jumps from about {usual:.3g} to {report.value:.3g} in step {self.run.result.steps + 1}."
            self._tell("extreme-values", f"{jump} Samples: {samples}. {report.cause}", event.source)

    def on_fetch(self, event: Fetch) -> None:
        if (own := self._loaders.get(event.loader)) is None:
            own = self._loaders[event.loader] = _Loader()
        self._latest = None if event.batch is None else (own, event.batch)
        if event.batch is None:
            self._end_epoch(own)
        elif own.epochs < _EPOCHS_COMPARED and own.has_floats and len(own.present.moments) < _ROWS_OF_AN_EPOCH:
            floats = [each for each in arrays_in(self.backend, event.batch) if each.dtype.kind == "f" and each.ndim > 1]
            own.has_floats = bool(floats)
            if floats:
                own.present.add(max(floats, key=lambda each: each.size)[:_ROWS_OF_AN_EPOCH])

    def on_pass(self, event: Pass) -> None:
        """Count the answers of an evaluation whose batches have one label for each sample."""
        self._source = event.source
        if self._latest is None or event.training or event.records or not event.inputs:
            return
        (own, batch), self._latest = self._latest, None
        arrays = arrays_in(self.backend, batch) if own.answers.total() < _MOST_SCORED else []
        if len(columns := [each for each in arrays if each.dtype.kind == "i" and each.ndim == 1]) != 1:
            return
        labels, others = columns[0], [each for each in arrays if each.ndim > 1]
        scores = next((each for each in event.outputs if len(each.shape) == 2 and len(each) == len(labels)), None)
        to_numpy = self.backend.tensors.to_numpy
        if (
            scores is not None
            and scores.shape[1] > labels.max()
            and mark(to_numpy(event.inputs[0])) in map(mark, others)
        ):
            own.answers.update(zip(labels.tolist(), to_numpy(scores).argmax(1).tolist(), strict=True))

    def _end_epoch(self, own: _Loader) -> None:
        if not own.epochs:
            own.first = own.present
        elif scales := scales_if_unlike(own.first, own.present):
            evidence = (
                f"A loader's samples have {scales[0]} in its first epoch, but {scales[1]} in epoch {own.epochs + 1}."
            )
            self._tell("dataset-changes", evidence, self._source)
        if (moved := _renumbered(own.answers)) and self.run.loss_has_fallen():
            pairs = ", ".join(f"{label} for {answer}" for label, answer in list(moved.items())[:6])
            evidence = f"The model has learned, yet in this evaluation it consistently mistakes class {pairs}."
            fix = "Number the classes once, and use that numbering in every split."
            self._tell("labels-misaligned", evidence, self._source, fix=fix, level="warning")
        if own.answers.total() >= 4 * _FEWEST_OF_A_CLASS:
            labels = Counter(label for label, _ in own.answers.elements())
            right = sum(count for (label, answer), count in own.answers.items() if label == answer)
            self.loop.generalises |= right - max(labels.values()) > 2 * own.answers.total() ** 0.5
        own.epochs += 1
        own.present, own.answers = Inputs(), Counter()

    def _tell(self, code: str, evidence: str, source: str | None, **details: str) -> None:
        if code not in self._told and all(each.code != code for each in self.run.result.findings):
            self._told.add(code)
            self.run.add(found(code, evidence, None, source=source, **details))

    def finish(self) -> None:
        if any(own.epochs > 1 and own.first.moments for own in self._loaders.values()):
            self.run.passed(["dataset-changes"])
