"""The log as TensorBoard's event files."""

import io
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from fepipe._core import checks
from fepipe._core.files import PathLike, flush_to_disk, path_argument
from fepipe._core.keys import MODES, Names, parse_keys, runs_in
from fepipe._core.stateful import StateDict
from fepipe._estimator._data import Data
from fepipe._estimator._monitor import batch_weight, flattened, weighted_mean
from fepipe._estimator._system import plain
from fepipe._estimator._trace import Trace, TraceOrder
from fepipe.backends import to_number
from fepipe.backends._built import built
from fepipe.display._contents import read_image, to_unit_range
from fepipe.display._displays import Display
from fepipe.errors import ConfigError
from fepipe.schedule import _items_at_epoch
from fepipe.traces import _events as events
from fepipe.traces._events import Message
from fepipe.traces._frequency import is_due_at_batch, is_due_at_epoch, is_due_at_step, parse_frequency
from fepipe.traces._own_files import file_name, make_folder, numbered
from fepipe.traces._unseen import Unseen

_IMAGES_OF_A_BATCH = 3
_MOST_CURVES_OF_A_KEY = 100
_STORABLE = int | float | np.ndarray


def _png(value: object) -> bytes:
    from PIL import Image

    pixels = np.nan_to_num(to_unit_range(read_image(value))).clip(0, 1)
    file = io.BytesIO()
    Image.fromarray(np.round(pixels * 255).astype(np.uint8)).save(file, "png")
    return file.getvalue()


def _values(logs: Mapping[str, object]) -> Iterator[Message]:
    for key, logged in logs.items():
        value = plain(logged)
        if isinstance(value, int | float):
            yield events.scalar(key, value)
        elif not isinstance(value, np.ndarray):
            yield events.text(key, str(value))
        elif value.ndim == 1 and value.dtype.kind in "biuf" and len(value) <= _MOST_CURVES_OF_A_KEY:
            yield from (events.scalar(f"{key}/{number}", item) for number, item in enumerate(value))
        else:
            yield events.text(key, np.array2string(value, max_line_width=200))


class TensorBoard(Trace):
    """Write the log to "<log_dir>/<start time>/<mode>", for `tensorboard --logdir`. TensorBoard need not be installed.

    A frequency is a number of steps, "step", "epoch", or text such as "10s" or "2e". None is never.

    Each run gets a folder of its own. A resumed run drops what was written after its checkpoint and continues in the
    same files, so restart a TensorBoard that was open at the time.

    Args:
        update_freq: how often to write in training. Results of eval and test are always written.
        write_graph: write the graph of the Network's ops and keys.
        write_images: keys of batches of images, of which three are written, or of displays that Traces write.
        weight_histogram_freq: how often to write a histogram of each weight.
        paint_weights: not supported, like the four arguments for embeddings.

    Attributes:
        run_dir: this run's folder, once it has begun.
    """

    run_order = TraceOrder.OUTPUT
    rank_zero_only = True

    def __init__(
        self,
        log_dir: PathLike = "logs",
        update_freq: int | str | None = 100,
        write_graph: bool = True,
        write_images: Names = None,
        weight_histogram_freq: int | str | None = None,
        paint_weights: bool = False,
        embedding_freq: int | str | None = "epoch",
        write_embeddings: Names = None,
        embedding_labels: Names = None,
        embedding_images: Names = None,
    ) -> None:
        super().__init__()
        unsupported = {
            "paint_weights": paint_weights,
            "embedding_freq": embedding_freq not in ("epoch", None),
            "write_embeddings": write_embeddings,
            "embedding_labels": embedding_labels,
            "embedding_images": embedding_images,
        }
        if given := [name for name, value in unsupported.items() if value]:
            raise ConfigError(
                f"TensorBoard does not support {', '.join(given)}: it writes scalars, text, images, histograms and "
                "the graph of ops. For weights, use weight_histogram_freq."
            )
        self.log_dir = path_argument("log_dir", log_dir)
        self.write_graph = checks.flag("write_graph", write_graph)
        self.write_images = parse_keys(write_images)
        self._updates = parse_frequency("update_freq", update_freq)
        self._histograms = parse_frequency("weight_histogram_freq", weight_histogram_freq)
        self.needs_whole_models = bool(weight_histogram_freq) and "weight_histogram_freq"
        self.run_dir: Path | None = None
        # When training is written by the epoch: the latest value of each key.
        self._latest: dict[str, object] = {}
        # For each key, the mean and the weight of each batch of the present step.
        self._of_step: dict[str, list[tuple[np.ndarray, float]]] = {}

    def optional_input_keys(self) -> list[str]:
        return self.write_images

    def _new_run_dir(self, number: int = 1) -> Path:
        folder = self.log_dir / numbered(self.system.experiment_time, number)
        try:
            folder.mkdir()
        except FileExistsError:  # Another run began in the same second.
            return self._new_run_dir(number + 1)
        return folder

    def _file(self, mode: str) -> Path:
        self.run_dir = self.run_dir or self._new_run_dir()
        return self.run_dir / mode / "events.out.tfevents.fepipe"

    def _append(self, event: Message) -> None:
        path = self._file(self.system.mode)
        make_folder(path.parent)
        events.append(path, event)

    def _write(self, values: Iterator[Message]) -> None:
        if listed := list(values):
            self._append({"step": self.system.progress.step, "summary": {"value": listed}})

    def _nodes(self) -> Iterator[Message]:
        writers: dict[str, str] = {}
        ops = [op for op in _items_at_epoch(self.system.network.ops, 1) if runs_in(op, "train")]
        for number, op in enumerate(ops, 1):
            for key in op.inputs:
                if key not in writers:
                    writers[key] = re.sub(r"\W", "_", key)
                    yield {"name": writers[key], "op": "Placeholder"}
            name = re.sub(r"\W", "_", "_".join([str(number), type(op).__name__, *op.outputs]))
            yield {"name": name, "op": type(op).__name__, "input": [writers[key] for key in op.inputs]}
            writers |= dict.fromkeys(op.outputs, name)

    def _images(self, data: Data) -> Iterator[Message]:
        for key in filter(data.__contains__, self.write_images):
            if isinstance(value := data[key], Display):
                yield events.image(key, value._repr_png_())
            elif self.system.phase.batch is None and np.ndim(to_number(value)) < 4:
                yield events.image(key, _png(value))
            else:
                yield from (events.image(f"{key}/{n}", _png(one)) for n, one in enumerate(value[:_IMAGES_OF_A_BATCH]))

    def _weights(self) -> Iterator[Message]:
        for model in self.system.network.models:
            for name, weight in built(model).backend.models.weights(model).items():
                tag = f"{model.model_name}/{name}"
                values = to_number(weight)
                finite = values[np.isfinite(values)]
                if finite.size:
                    yield events.histogram(tag, finite)
                if finite.size < values.size:
                    yield events.scalar(f"{tag}/not_finite", values.size - finite.size)

    def _note_batch(self, data: Data) -> None:
        """The losses are logged only on logging steps, which need not be this Trace's."""
        system = self.system
        if not system.batch_size or (system.step_dropped and not system.progress.ends_step):
            return
        for key, value in flattened(data, sorted(system.monitored_keys())):
            if (numbers := to_number(value)).dtype.kind in "biuf":
                self._of_step.setdefault(key, []).append((np.asarray(numbers.mean()), batch_weight(system, key)))

    def _end_step(self, data: Data) -> None:
        logs = {key: weighted_mean(batches) for key, batches in self._of_step.items()} | data.read_logs()
        self._of_step = {}
        if self._updates.unit == "step":
            self._write(_values(logs))
        else:
            self._latest |= {key: plain(value) for key, value in logs.items()}

    def on_begin(self, data: Data) -> None:
        events.load_library()
        make_folder(self.log_dir)
        self._latest = {}
        self._of_step = {}
        self._unseen = Unseen(self, self.write_images)
        if self.system.mode == "train":
            self.run_dir = None
            if not (self.system.resumed or self.system.is_finished):
                self._append(events.graph(list(self._nodes())) if self.write_graph else {})

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        self._unseen.look_in(data)
        if system.mode == "train" and self._updates.includes(system.progress):
            self._note_batch(data)
            if system.progress.ends_step:
                self._end_step(data)
        elif system.mode == "train":
            self._of_step = {}
        if is_due_at_batch(self._updates, system, system.batch_idx == 1):
            self._write(self._images(data))
        if is_due_at_step(self._histograms, system):
            self._write(self._weights())

    def on_epoch_end(self, data: Data) -> None:
        system = self.system
        self._unseen.look_in(data)
        if system.mode != "train":
            self._write(itertools.chain(_values(data.read_logs()), self._images(data)))
            return
        if self._updates.unit == "step" or is_due_at_epoch(self._updates, system):
            self._write(itertools.chain(_values(self._latest | data.read_logs()), self._images(data)))
        if is_due_at_epoch(self._histograms, system):
            self._write(self._weights())
        self._latest = {}

    def on_end(self, data: Data) -> None:
        self._unseen.look_in(data)
        self._write(self._images(data))
        self._unseen.report()

    def state_dict(self) -> StateDict:
        files = {mode: path for mode in MODES if self.run_dir and (path := self._file(mode)).exists()}
        for path in files.values():
            flush_to_disk(path)
        return {
            "run": self.run_dir and self.run_dir.name,
            "sizes": {mode: path.stat().st_size for mode, path in files.items()},
            "step": self._of_step,
            "latest": {
                key: value if isinstance(value, _STORABLE) else str(value) for key, value in self._latest.items()
            },
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._latest = dict(state["latest"])
        self._of_step = dict(state.get("step", {}))
        if state["run"]:
            self.run_dir = self.log_dir / file_name(state["run"])
            for mode in ("train", "eval"):
                path = self._file(mode)
                size = state["sizes"].get(mode, 0)
                if path.exists() and path.stat().st_size > size:
                    os.truncate(path, size)
