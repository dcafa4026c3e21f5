"""The log as a CSV file."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fepipe._core.blame import warn
from fepipe._core.files import PathLike, flush_to_disk, path_argument, replacing
from fepipe._core.keys import EVERY_KEY, Names, parse_keys
from fepipe._estimator._data import Data
from fepipe._estimator._state import storable
from fepipe._estimator._system import plain
from fepipe._estimator._trace import Trace, base_key
from fepipe.errors import ConfigError, ShapeError
from fepipe.traces._saving import make_folder
from fepipe.traces._unseen import Unseen

_COUNTERS = ["mode", "step", "epoch"]
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


def _text(value: Any) -> str:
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


class _Table:
    """A CSV file that grows by rows and, by being rewritten, by columns. A row cut short by a kill is passed over."""

    def __init__(self, path: Path) -> None:
        self.path, self.columns, self.rows = path, list(_COUNTERS), 0

    def _records(self) -> Iterator[bytes]:
        if self.path.exists():
            with self.path.open("rb") as file:
                record = b""
                for line in file:
                    record += line
                    if record.endswith(b"\n") and record.count(b'"') % 2 == 0:
                        yield record.rstrip(b"\r\n")
                        record = b""

    def open(self) -> None:
        """Take up the file that is there."""
        header = next(self._records(), None)
        self.columns = next(csv.reader([header.decode("utf-8-sig", "replace")])) if header else list(_COUNTERS)
        if self.columns[: len(_COUNTERS)] != _COUNTERS:
            raise ConfigError(f"{self.path} is not a CSVLogger's file, so nothing can be added. Choose another name.")

    def rewrite(self, columns: Sequence[str], rows: int | None) -> None:
        """Keep the first rows, or all, with columns added or empty ones taken off at the right."""
        extra, self.rows = len(columns) - len(self.columns), 0
        with replacing(self.path) as temporary, temporary.open("wb") as file:
            file.write(_record(columns) + b"\n")
            for record in itertools.islice(self._records(), 1, None if rows is None else 1 + rows):
                file.write(record.removesuffix(b"," * -extra) + b"," * extra + b"\n")
                self.rows += 1
        self.columns = list(columns)

    def append(self, rows: Sequence[Mapping[str, Any]]) -> None:
        texts = [{_text(key): _text(value) for key, value in row.items()} for row in rows]
        new = sorted({key for row in texts for key in row}.difference(self.columns))
        if new or not self.path.exists():
            self.rewrite([*self.columns, *new], None)
        with self.path.open("ab") as file:
            file.write(b"".join(_record(row.get(key, "") for key in self.columns) + b"\n" for row in texts))
        self.rows += len(rows)


class CSVLogger(Trace):
    """Write a row at each logging step and epoch end: mode, step, epoch and the logged keys.

    `fit` starts the file anew, unless it is resumed, and `test` adds to it. Text that a spreadsheet would run as a
    formula gets a leading apostrophe. Arrays are written as JSON lists.

    Args:
        monitor_names: write only these keys.
        instance_id_key: also write a row for each sample, with this key's value as "instance_id". The row holds the
            per-instance logs, and those of `monitor_names` that have a value for each sample.
    """

    _order, _needs_every_rank = 2, True

    def __init__(
        self, filename: PathLike, monitor_names: Names = None, instance_id_key: str | None = None, mode: Names = None
    ) -> None:
        super().__init__(instance_id_key, None, mode)
        self.filename = path_argument("filename", filename)
        if self.filename.is_dir():
            raise ConfigError(f"filename must name a file, but {self.filename} is a folder.")
        names = parse_keys(monitor_names)
        self.monitor_names = [] if EVERY_KEY in names else names
        self.instance_id_key = instance_id_key
        self._table = _Table(self.filename)

    def _optional_inputs(self) -> list[str]:
        return self.monitor_names

    def on_begin(self, data: Data) -> None:
        self._table, self._unseen = _Table(self.filename), Unseen(self, self.monitor_names)
        if self.system.rank:
            return
        make_folder(self.filename.parent)
        # A call of `fit` is finished from the start when a later call is the one to be resumed.
        adds = self.system.resumed or self.system.mode == "test" or self.system._loop.is_finished
        if adds:
            self._table.open()
        self._table.rewrite(self._table.columns, None if adds else 0)

    def _wanted(self, values: Mapping[str, Any]) -> dict[str, Any]:
        names = self.monitor_names
        return {key: value for key, value in values.items() if not names or key in names or base_key(key) in names}

    def _write(self, rows: Iterable[Mapping[str, Any]]) -> None:
        system = self.system
        if system.rank:
            return
        counters = dict(zip(_COUNTERS, (system.mode, system.global_step or 0, system.epoch_idx), strict=True))
        self._table.append(
            [counters | {f"{key}_" if key in counters else key: value for key, value in row.items()} for row in rows]
        )

    def _instances(self, key: str, data: Data, named: Mapping[str, Any]) -> list[dict[str, Any]]:
        columns = {"instance_id": data[key], **named, **self._wanted(data.read_per_instance_logs())}
        columns = {name: plain(column) for name, column in columns.items()}
        for name, column in columns.items():
            if not self._by_sample(column):
                raise ShapeError(
                    f"{key if name == 'instance_id' else name!r} needs a value for each of the batch's "
                    f"{self.system.batch_size} samples, but is {column!r:.80}."
                )
        where = {"ds_id": self.system.ds_id} if self.system.ds_id else {}
        return [where | dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _by_sample(self, value: Any) -> bool:
        return isinstance(value, list | tuple | np.ndarray) and len(value) == self.system.batch_size

    def on_batch_end(self, data: Data) -> None:
        self._unseen.look_in(data)
        if self.instance_id_key is None and not self.system.is_logging_step:
            return
        named = {key: plain(data[key]) for key in self.monitor_names if key in data}
        if self.instance_id_key is not None:
            by_sample = {key: value for key, value in named.items() if self._by_sample(value)}
            rows = self._instances(self.instance_id_key, data, by_sample) if self.system.batch_size else []
            self._write(
                [row for own in self.system.gather(storable(rows)) for row in own] if self.system._exchange else rows
            )
            named = {key: value for key, value in named.items() if key not in by_sample}
        if self.system.is_logging_step:
            self._write([named | self._wanted(data.read_logs())])

    def on_epoch_end(self, data: Data) -> None:
        self._unseen.look_in(data)
        named = {key: data[key] for key in self.monitor_names if key in data}
        self._write([named | self._wanted(data.read_logs())])

    def on_end(self, data: Data) -> None:
        self._unseen.report()

    def state_dict(self) -> dict[str, Any]:
        if hasattr(self, "system") and self.system.rank:
            return {}
        if self.filename.exists():
            flush_to_disk(self.filename)
        return {"rows": self._table.rows, "columns": list(self._table.columns)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.system.rank:
            return
        table, columns = self._table, state["columns"]
        table.open()
        table.rewrite(columns if table.columns[: len(columns)] == columns else table.columns, state["rows"])
        if table.rows < state["rows"]:
            warn(f"{self.filename} had {state['rows']} rows at the checkpoint, and only {table.rows} are left.")
