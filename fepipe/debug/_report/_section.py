"""What a report's section is given, and the blocks that it yields. They hold no markup; the template adds that."""

import base64
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fepipe._core.values import is_a
from fepipe._estimator._system import System
from fepipe.debug._listing import TextTable
from fepipe.errors import NonFiniteError, SpikeError
from fepipe.schedule import _items_ever


@dataclass(frozen=True)
class Paragraph:
    """`tone` is "plain", "muted", "good", "warning" or "bad"."""

    text: str
    tone: str = "plain"


@dataclass(frozen=True)
class Verbatim:
    """Text whose lines and spaces are kept."""

    text: str


@dataclass(frozen=True)
class Picture:
    """A file of the media type `kind`. In an `<img>`, an SVG can neither run script nor load anything."""

    content: bytes = field(repr=False)
    kind: str
    caption: str

    @property
    def uri(self) -> str:
        return f"data:image/{self.kind};base64,{base64.b64encode(self.content).decode()}"


@dataclass(frozen=True)
class Gallery:
    """Pictures side by side: in equal columns, or each at its own size."""

    pictures: Sequence[Picture]
    columns: bool = True


@dataclass(frozen=True)
class ShareBar:
    """A figure in a TextTable, with a bar that fills `share` of its cell."""

    share: float
    text: str


@dataclass(frozen=True)
class Folded:
    """Blocks that show when their title is clicked."""

    title: str
    blocks: Sequence["Block"]


# A TextTable's cell is a Picture, a ShareBar or text.
Block = Paragraph | Verbatim | Gallery | TextTable | Folded


class NotCollectedError(Exception):
    """A section has nothing to show. The message says how to get it."""


@dataclass
class FinishedRun:
    """A run that has ended.

    Attributes:
        error: what ended the run, if that is known.
        samples: whether the page may hold records of the data.
        failures: what went wrong in making the report, by part.
    """

    system: System
    error: BaseException | None
    samples: bool
    failures: dict[str, Exception] = field(default_factory=dict)

    @property
    def epoch(self) -> int:
        return self.system.epoch_idx or 1

    @property
    def may_run_again(self) -> bool:
        """Code that has just crashed a worker, hung or used up the memory might take this process down with it."""
        return self.error is None or isinstance(self.error, NonFiniteError | SpikeError)

    @property
    def may_use_models(self) -> bool:
        """One rank writes the report, and cannot use a sharded model alone."""
        return self.may_run_again and not self.system.strategy.is_sharded

    @property
    def datasets(self) -> list[tuple[str, str]]:
        """The mode and ds_id of each dataset of the last epoch. Test data is read only once it has been used."""
        modes = ["train", "eval", "test"] if self.system.mode == "test" else ["train", "eval"]
        return [(mode, ds_id) for mode in modes for ds_id in self.system.pipeline.get_ds_ids(self.epoch, mode)]

    def traces(self, kind: str) -> list[Any]:
        """List the Traces of one of fepipe's classes. It goes by name, since they lie in the layer above."""
        traces = _items_ever([*self.system.traces, *self.system.automatic_traces])
        return [trace for trace in traces if is_a(trace, "fepipe.", kind)]

    def collected(self, kind: str, result: str, gain: str) -> list[Any]:
        """List the Traces of a class that have begun and hold a result, or say how to get one."""
        traces = self.traces(kind)
        if found := [trace for trace in traces if hasattr(trace, "system") and getattr(trace, result) is not None]:
            return found
        if traces:
            raise NotCollectedError(f"{kind} has seen no step yet. It shows {gain}.")
        raise NotCollectedError(f"Add fepipe.traces.{kind}() to the Estimator's traces to see {gain}.")

    def attempt(self, part: str, make: Callable[..., Iterable[Block]], *arguments: object) -> list[Block]:
        """Return `make(self, *arguments)`. If it fails, return the blocks that it had made, and what went wrong."""
        blocks: list[Block] = []
        try:
            for block in make(self, *arguments):
                blocks.append(block)
        except NotCollectedError:
            raise
        except Exception as error:
            self.failures[part] = error
            blocks.append(Paragraph(f"{part} could not be made. {first_line(error)}", "warning"))
            blocks.append(Folded("Traceback", [Verbatim("".join(traceback.format_exception(error)))]))
        return blocks


def described(error: BaseException) -> str:
    """Give an error's type, message and notes, also where its `__str__` fails."""
    return "".join(traceback.format_exception_only(error)).strip()


def first_line(error: BaseException) -> str:
    return described(error).splitlines()[0]


def dataset_name(mode: str, ds_id: str) -> str:
    return f"{mode}, dataset {ds_id!r}" if ds_id else mode
