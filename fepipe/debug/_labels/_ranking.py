"""The samples from most suspect down, as a list, a table and a grid of pictures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import counted
from fepipe._core.files import PathLike
from fepipe._core.generators import RandomGenerators
from fepipe._core.seeds import SampleRef
from fepipe._core.stateful import preserved
from fepipe._pipeline._feed import Reader
from fepipe._pipeline._passes import SamplePass
from fepipe._pipeline._pipeline import Pipeline
from fepipe._pipeline._request import Request
from fepipe._pipeline._sources import BETWEEN_FILES
from fepipe.debug._labels._margins import INDEX, LABEL, RIVAL, TOTAL, VISITS, ByDataset
from fepipe.debug._listing import Tabular, TextTable, printable
from fepipe.display import GridDisplay, ImageDisplay
from fepipe.display._contents import read_image, read_text
from fepipe.errors import DataError
from fepipe.ops._runner import ops_in
from fepipe.ops.tensorop._op_states import OpStates

_MOST_LISTED = 10
_LOOKED_UP_AT_ONCE = 4096
# In pixels. A narrower table of numbers is more likely boxes or keypoints than an image.
_SHORTEST_SIDE = 8


@dataclass(frozen=True)
class Suspect:
    """One training sample.

    Attributes:
        index: its place in its dataset, which `ds_id` names.
        file: the file that it names, or the shard that holds it at `row`, or None.
        likely_label: the other class that the model has favoured most. It matters only if the given label is wrong.
        margin: the given label's logit less the highest other, as a mean over the `visits` times that it was read.
    """

    index: int
    file: str | None
    given_label: int
    likely_label: int
    margin: float
    visits: int
    ds_id: str = ""
    row: int | None = None


def _is_picture(value: object) -> bool:
    try:
        return isinstance(value, np.ndarray) and min(read_image(value).shape[:2]) >= _SHORTEST_SIDE
    except DataError:
        return False


class Ranking(Tabular):
    """A sequence of Suspects, the lowest margin first. `margins`, `given_labels` and `likely_labels` are arrays."""

    def __init__(self, pipeline: Pipeline, margins: ByDataset, true_key: str, names: Sequence[str] | None) -> None:
        self._pipeline, self._datasets, self._true_key, self._names = pipeline, margins, true_key, names
        self._ds_ids = sorted(margins)
        tables = [margins[ds_id].table() for ds_id in self._ds_ids] or [np.empty((0, RIVAL + 1))]
        table = np.concatenate(tables)
        means = table[:, TOTAL] / table[:, VISITS]
        order = np.argsort(means, kind="stable")
        self.margins: np.ndarray = means[order]
        columns = table[:, [INDEX, LABEL, RIVAL, VISITS]][order].astype(np.int64).T
        self._indices, self.given_labels, self.likely_labels, self._visits = columns
        self._owners = np.repeat(np.arange(len(tables)), list(map(len, tables)))[order]
        self._readers: dict[str, Reader] = {}

    def __len__(self) -> int:
        return len(self.margins)

    @overload
    def __getitem__(self, place: int) -> Suspect: ...
    @overload
    def __getitem__(self, place: slice) -> list[Suspect]: ...
    def __getitem__(self, place: int | slice) -> Suspect | list[Suspect]:
        places = range(len(self))[place]
        return self._suspects(np.array(places, int)) if isinstance(places, range) else self[places : places + 1][0]

    def __iter__(self) -> Iterator[Suspect]:
        for start in range(0, len(self), _LOOKED_UP_AT_ONCE):
            yield from self[start : start + _LOOKED_UP_AT_ONCE]

    def _reader(self, ds_id: str) -> Reader:
        """Unshuffled, a sample's position is its index."""
        opener, epoch = self._pipeline.opener, self._datasets[ds_id].epoch
        for name in () if ds_id in self._readers else opener.selected("train", epoch, ""):
            request = Request("train", epoch, name, shuffle=False, peek=True, plain=True, uncached=True)
            with opener.peeking(request):
                passes = opener.open(request).source_passes()
            self._readers |= {each.order.ds_id: each.reader for each in passes if isinstance(each, SamplePass)}
        return self._readers[ds_id]

    def _suspects(self, places: np.ndarray) -> list[Suspect]:
        found: dict[int, Suspect] = {}
        for owner in np.unique(self._owners[places]).tolist():
            ds_id, own = self._ds_ids[owner], places[self._owners[places] == owner]
            columns = (self.given_labels, self.likely_labels, self.margins, self._visits)
            rows = zip(*(column[own].tolist() for column in columns), strict=True)
            for place, ref, row in zip(own.tolist(), self._reader(ds_id).refs(self._indices[own]), rows, strict=True):
                file = ref.path or self._datasets[ds_id].files.get(ref.index, "").partition(BETWEEN_FILES)[0]
                where = (file, None) if file else (ref.shard, ref.row)
                found[place] = Suspect(ref.index, where[0], row[0], row[1], row[2], row[3], ds_id, where[1])
        return [found[place] for place in places.tolist()]

    def name_of(self, label: int) -> str:
        """Return a class's name, or its number."""
        return str(label) if self._names is None else self._names[label]

    def listing(self, count: int) -> TextTable:
        """Return the table of the `count` most suspect samples."""
        rows = [
            [
                f"{each.ds_id} {each.index}".strip(),
                *(printable(self.name_of(label), 40) for label in (each.given_label, each.likely_label)),
                f"{each.margin:.2f}",
                printable(each.file or "", 200) + ("" if each.row is None else f", row {each.row}"),
            ]
            for each in self[:count]
        ]
        header = ["index", "given", "likely", "margin", "file"][: 5 if any(row[-1] for row in rows) else 4]
        return TextTable("The most suspect labels", header, [row[: len(header)] for row in rows], [0, 3])

    def verdict(self) -> str:
        """Say how many labels the model disagrees with."""
        below = int(np.count_nonzero(self.margins < 0))
        found = f"The margin is below 0 for {below:,} of {counted(len(self), 'sample')}: another class scores higher."
        return found + " The ranking says little until the model has learned more." * (2 * below > len(self))

    def tables(self) -> list[TextTable]:
        """Return the tables that it prints as."""
        table = self.listing(_MOST_LISTED)
        return [TextTable(table.title, table.header, table.rows, table.right, [self.verdict()])]

    def _cell(self, suspect: Suspect) -> ImageDisplay:
        """Show the first image that the ops have, which is the one before any augmentation, or else the values."""
        ref = SampleRef("train", suspect.ds_id, 0, self._datasets[suspect.ds_id].epoch, suspect.index, suspect.index)
        stages = self._pipeline.inspect(ref, verbose=False).stages
        values: list[dict[str, Any]] = [
            {key: value for key, value in stage.values.items() if key != self._true_key}
            for stage in stages
            if not stage.batched
        ]
        image = next((value for stage in values for value in stage.values() if _is_picture(value)), None)
        given, likely = (printable(self.name_of(label), 40) for label in (suspect.given_label, suspect.likely_label))
        lines = [f"{suspect.ds_id} index {suspect.index}, margin {suspect.margin:.1f}".strip()]
        if image is None:
            lines += [
                printable(f"{key}: {' '.join(read_text(value).split())}", 100) for key, value in values[0].items()
            ]
        return ImageDisplay(image=image, text="\n".join(lines), title=f"given {given}, likely {likely}")

    def grid(self, count: int = 24) -> GridDisplay:
        """Return a display of the `count` most suspect samples."""
        if not (suspects := self[: checks.whole_number("count", count)]):
            raise DataError("No sample has been ranked yet. Call fit() first.")
        with preserved(OpStates(ops_in(self._pipeline.ops))):
            return GridDisplay(list(map(self._cell, suspects)))

    def show(self, save_path: PathLike | None = None, *, count: int = 24, verbose: bool = True) -> None:
        """Draw the `count` most suspect samples, in a notebook or window, or into a file.

        Each picture is the sample's first image in the Pipeline, before any augmentation. A sample with no image shows
        its values.
        """
        # Importing Matplotlib may draw from `random`.
        with preserved(RandomGenerators()):
            self.grid(count).show(save_path, verbose)
