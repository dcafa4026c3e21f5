"""The log as a CSV file."""

import csv
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from fepipe._core.blame import warn
from fepipe._core.files import PathLike, flush_to_disk, path_argument, replacing
from fepipe._core.keys import EVERY_KEY, Names, parse_keys
from fepipe._core.stateful import StateDict
from fepipe._estimator._data import Data
from fepipe._estimator._monitor import flattened
from fepipe._estimator._state import storable
from fepipe._estimator._system import plain
from fepipe._estimator._trace import Trace, TraceOrder, base_key
from fepipe.errors import ConfigError, ShapeError
from fepipe.traces._own_files import make_folder, set_aside, tell_of, versions_of
from fepipe.traces._unseen import Unseen

_COUNTERS = ["mode", "step", "epoch"]
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


def _text(value: object) -> str:
    value = plain(value)
    if isinstance(value, np.ndarray):
        return json.dumps(value.tolist(), default=_text, ensure_ascii=False)
    if value is None or isinstance(value, int | float):
        return "" if value is None else repr(value)
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _record(cells: Iterable[str]) -> bytes:
    quoted = ('"{}"'.format(cell.replace('"', '""')) if re.search(r'[",;\t\r\n]', cell) else cell for cell in cells)
    return ",".join(quoted).encode(errors="backslashreplace")


def csv_line(values: Iterable[object]) -> bytes:
    return _record(map(_text, values)) + b"\n"


def _records(path: Path) -> Iterator[bytes]:
    """A row cut short by a kill is passed over."""
    if path.exists():
        with path.open("rb") as file:
            lines = []
            quotes = 0
            for line in file:
                lines.append(line)
                quotes += line.count(b'"')
                if line.endswith(b"\n") and quotes % 2 == 0:
                    yield b"".join(lines).rstrip(b"\r\n")
                    lines = []


def _rows(path: Path, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    return itertools.islice(_records(path), 1 + start, None if stop is None else 1 + stop)


def _checksum(records: Iterable[bytes], checksum: int = 0) -> int:
    """Columns that are added later do not change it."""
    for record in records:
        checksum = zlib.crc32(record.rstrip(b","), checksum)
    return checksum


def _columns(path: Path) -> list[str]:
    if not path.exists() or not path.stat().st_size:
        return list(_COUNTERS)
    header = next(_records(path), b"").decode("utf-8-sig", "replace")
    if not re.match(",".join(_COUNTERS) + "(,|$)", header):
        raise ConfigError(f"{path} is not a CSVLogger's file, so it is left as it is. Choose another filename.")
    return next(csv.reader([header]))


def chosen_names(monitor_names: Names) -> list[str]:
    """No names stand for all."""
    names = parse_keys(monitor_names)
    return [] if EVERY_KEY in names else names


def chosen_logs(values: Mapping[str, object], names: Sequence[str]) -> dict[str, object]:
    """A name also chooses its figures by dataset, and the entries of its dict."""
    dicts = tuple(f"{name}/" for name in names)
    return {
        key: value
        for key, value in values.items()
        if not names or key in names or base_key(key) in names or key.startswith(dicts)
    }


class _CsvFile:
    """A CSV file that grows by rows and, by being rewritten, by columns."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns = list(_COUNTERS)
        self.rows = self.checksum = 0

    def rewrite(self, source: Path, columns: Sequence[str], rows: int | None) -> None:
        """Take the first rows of `source`, or all, with columns added or empty ones taken off at the right."""
        extra = len(columns) - len(_columns(source))
        self.rows = self.checksum = 0
        with replacing(self.path) as temporary, temporary.open("wb") as file:
            file.write(_record(columns) + b"\n")
            for record in _rows(source, 0, rows):
                file.write(record.removesuffix(b"," * -extra) + b"," * extra + b"\n")
                self.rows += 1
                self.checksum = _checksum([record], self.checksum)
        self.columns = list(columns)

    def append(self, rows: Sequence[Mapping[str, object]]) -> None:
        texts = [{_text(key): _text(value) for key, value in row.items()} for row in rows]
        new = sorted({key for row in texts for key in row}.difference(self.columns))
        if new or not self.path.exists():
            self.rewrite(self.path, [*self.columns, *new], None)
        records = [_record(row.get(key, "") for key in self.columns) for row in texts]
        with self.path.open("ab") as file:
            file.write(b"".join(record + b"\n" for record in records))
        self.rows += len(rows)
        self.checksum = _checksum(records, self.checksum)


class CSVLogger(Trace):
    """Write the log as CSV: a row at each logging step and epoch end, with mode, step, epoch and the logged keys.

    A new key adds a column. Arrays are written as JSON lists, and a dict entry by entry, as "key/name". Text that
    starts like a spreadsheet formula (`=`, `+`, `-`, `@`) gets a leading apostrophe.

    `fit` moves an earlier run's log into the folder "earlier", and raises an error for a file that is no log. `test`
    adds to the log. A resumed run drops the rows after its checkpoint, and continues in the same file.

    Args:
        monitor_names: write only these keys.
        instance_id_key: also write a row for each sample, with this key's value as "instance_id". The row holds what
            Traces give to `data.write_per_instance_log`, and those of `monitor_names` with a value for each sample.
    """

    run_order = TraceOrder.OUTPUT
    sees_empty_batches = True

    def __init__(
        self, filename: PathLike, monitor_names: Names = None, instance_id_key: str | None = None, mode: Names = None
    ) -> None:
        super().__init__(instance_id_key, None, mode)
        self.filename = path_argument("filename", filename)
        if self.filename.is_dir():
            raise ConfigError(f"filename must name a file, but {self.filename} is a folder.")
        self.monitor_names = chosen_names(monitor_names)
        self.instance_id_key = instance_id_key
        self._csv = _CsvFile(self.filename)
        # Of several ranks, one alone has the file.
        self._has_file = True
        # A resumed run repeats an evaluation that was cut short, so a checkpoint leaves its rows out.
        self._before_evaluation: StateDict | None = None

    def optional_input_keys(self) -> list[str]:
        return self.monitor_names

    def on_begin(self, data: Data) -> None:
        self._csv = _CsvFile(self.filename)
        self._unseen = Unseen(self, self.monitor_names)
        self._has_file = False
        self._before_evaluation = None
        self.system.strategy.on_rank_zero(self._open_file)

    def _open_file(self) -> None:
        self._has_file = True
        make_folder(self.filename.parent)
        # A call of `fit` is finished from the start when a later call is the one to be resumed.
        adds = self.system.resumed or self.system.mode == "test" or self.system.is_finished
        columns = _columns(self.filename)
        if adds:
            self._csv.rewrite(self.filename, columns, None)
        else:
            self._keep_what_is_there()
            self._csv.rewrite(self.filename, _COUNTERS, 0)

    def _keep_what_is_there(self) -> Path:
        """Return where the rows are afterwards."""
        if not any(_rows(self.filename)):
            return self.filename
        kept = set_aside(self.filename)
        tell_of(kept, self.system)
        return kept

    def _wanted(self, values: Mapping[str, object]) -> dict[str, object]:
        return chosen_logs(values, self.monitor_names)

    def _write(self, rows: Iterable[Mapping[str, object]]) -> None:
        system = self.system
        if not self._has_file:
            return
        counters = dict(zip(_COUNTERS, (system.mode, system.progress.step, system.epoch_idx), strict=True))
        self._csv.append(
            [counters | {f"{key}_" if key in counters else key: value for key, value in row.items()} for row in rows]
        )

    def _instances(self, key: str, data: Data, named: Mapping[str, object]) -> list[dict[str, object]]:
        given = {"instance_id": data[key], **named, **self._wanted(data.read_per_instance_logs())}
        columns = {name: plain(column) for name, column in given.items()}
        for name, column in columns.items():
            if not self._by_sample(column):
                raise ShapeError(
                    f"{key if name == 'instance_id' else name!r} needs a value for each of the batch's "
                    f"{self.system.batch_size} samples, but is {column!r:.80}."
                )
        where = {"ds_id": self.system.ds_id} if self.system.ds_id else {}
        return [where | dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _by_sample(self, value: object) -> bool:
        return isinstance(value, list | tuple | np.ndarray) and len(value) == self.system.batch_size

    def on_epoch_begin(self, data: Data) -> None:
        self._before_evaluation = self._extent() if self.system.phase.is_nested else None

    def on_batch_end(self, data: Data) -> None:
        self._unseen.look_in(data)
        if self.instance_id_key is None and not self.system.is_logging_step:
            return
        named = {key: plain(value) for key, value in flattened(data, self.monitor_names)}
        if self.instance_id_key is not None:
            by_sample = {key: value for key, value in named.items() if self._by_sample(value)}
            rows = self._instances(self.instance_id_key, data, by_sample) if self.system.batch_size else []
            self._write([row for own in self.system.gather(storable(rows)) for row in own])
            named = {key: value for key, value in named.items() if key not in by_sample}
        if self.system.is_logging_step:
            self._write([named | self._wanted(data.read_logs())])

    def on_epoch_end(self, data: Data) -> None:
        self._before_evaluation = None
        self._unseen.look_in(data)
        named = dict(flattened(data, self.monitor_names))
        self._write([named | self._wanted(data.read_logs())])

    def on_end(self, data: Data) -> None:
        self._unseen.report()

    def state_dict(self) -> StateDict:
        if not self._has_file:
            return {}
        if self.filename.exists():
            flush_to_disk(self.filename)
        return self._before_evaluation or self._extent()

    def _extent(self) -> StateDict:
        return {"rows": self._csv.rows, "columns": list(self._csv.columns), "checksum": self._csv.checksum}

    def load_state_dict(self, state: StateDict) -> None:
        if not self._has_file:
            return
        path = self.filename
        rows, checksum = state["rows"], state.get("checksum")
        # Another run may have come in between, and have set this one's log aside.
        own = next((file for file in versions_of(path) if checksum in (None, _checksum(_rows(file, 0, rows)))), None)
        # The rows after the checkpoint will be written again, if they are surely those of this call of `fit`.
        if own != path or not rows or any(row.startswith(b"test,") for row in _rows(path, rows)):
            kept = self._keep_what_is_there()
            own = kept if own == path else own
        if own is None:
            self._csv.rewrite(path, _COUNTERS, 0)
        else:
            columns = state["columns"]
            present = _columns(own)
            self._csv.rewrite(own, columns if present[: len(columns)] == columns else present, rows)
        if self._csv.rows < rows:
            warn(f"{path} had {rows} rows at the checkpoint, and only {self._csv.rows} of them are left in it.")
