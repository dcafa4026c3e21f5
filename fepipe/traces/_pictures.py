"""Traces that draw batches, and that show or save the pictures that other Traces make."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from fepipe import display
from fepipe._core import checks
from fepipe._core.blame import quoted, warn
from fepipe._core.files import PathLike, path_argument
from fepipe._core.keys import Names, title, to_list
from fepipe._core.stateful import StateDict
from fepipe._estimator._data import Data
from fepipe._estimator._progress import Every
from fepipe._estimator._summary import Summary
from fepipe._estimator._system import System
from fepipe._estimator._trace import Trace
from fepipe.display._contents import ClassNames
from fepipe.display._displays import Display
from fepipe.display._output import FORMATS
from fepipe.errors import ConfigError
from fepipe.traces._frequency import every_steps, is_due_at_batch, parse_frequency
from fepipe.traces._own_files import OwnFiles, file_name, make_folder


def _present(value: Any, path: Path | None, verbose: bool, interactive: bool = False) -> None:
    if value is not None and all(isinstance(item, Summary) for item in to_list(value)):
        display.visualize_logs(value, path, verbose=verbose)
        return
    if not isinstance(value, Display):
        is_batch = len(getattr(value, "shape", ())) == 4
        value = display.BatchDisplay(value) if is_batch else display.ImageDisplay(value)
    value.show(path, verbose, interactive=interactive)


def _moment(system: System) -> str:
    """A run by steps may evaluate several times in an epoch."""
    step = f"_step_{system.progress.step}" if system.is_by_steps and system.mode == "eval" else ""
    return f"{system.mode}_epoch_{system.epoch_idx}{step}"


def _modes_of_curves(value: object) -> set[str]:
    summaries = [item for item in to_list(value) if isinstance(item, Summary)]
    return {mode for summary in summaries for mode, curves in summary.history.items() if curves}


class _PictureReader(Trace):
    rank_zero_only = True

    def __init__(self, inputs: Names, mode: Names) -> None:
        super().__init__(inputs, None, mode)
        self._batch_keys: defaultdict[str, set[str]] = defaultdict(set)

    def _take(self, key: str, value: object) -> None:
        raise NotImplementedError

    def on_begin(self, data: Data) -> None:
        self._batch_keys.clear()

    def on_batch_end(self, data: Data) -> None:
        # What a Trace writes on each batch, it may also write at the end.
        for key in self.inputs:
            with suppress(KeyError):
                data.read_on_device(key)
                self._batch_keys[self.system.mode].add(key)

    def on_epoch_end(self, data: Data) -> None:
        missed = self._batch_keys[self.system.mode]
        for key in self.inputs:
            if key in data:
                self._take(key, data[key])
                missed.discard(key)
        if missed:
            warn(
                f"{title(self)} takes what Traces write at the end of an epoch, but only batches have "
                f"{quoted(missed)}. To draw a batch, use the BatchDisplay Trace."
            )

    def on_end(self, data: Data) -> None:
        self._batch_keys.clear()
        self.on_epoch_end(data)


class ImageSaver(_PictureReader):
    """At the end of each epoch and of the run, save pictures as "<key>_<mode>_epoch_<n>.png".

    In a run by steps, "_step_<n>" follows the epoch of an evaluation. Curves of evaluations alone are named "eval".

    Args:
        inputs: keys under which other Traces write a display, an image, a batch of images or a Summary.
        save_dir: by default, the current folder.
    """

    def __init__(self, inputs: Names, save_dir: PathLike = ".", mode: Names = ("eval", "test")) -> None:
        super().__init__(inputs, mode)
        self.save_dir = path_argument("save_dir", save_dir)
        self._files = OwnFiles()

    def on_begin(self, data: Data) -> None:
        super().on_begin(data)
        self._files.begin(self.system)
        make_folder(self.save_dir)

    def _take(self, key: str, value: object) -> None:
        system = self.system
        moment = _moment(system)
        if system.mode == "train" and _modes_of_curves(value) == {"eval"}:  # A run ends in train mode.
            moment = moment.replace("train", "eval")
        path = self.save_dir / file_name(f"{key}_{moment}.png")
        with self._files.writing(path):
            _present(value, path, system.log_steps is not None)


class ImageViewer(_PictureReader):
    """Show what ImageSaver would save, in the notebook or in a window."""

    def __init__(self, inputs: Names, mode: Names = ("eval", "test"), interactive: bool = False) -> None:
        super().__init__(inputs, mode)
        self.interactive = checks.flag("interactive", interactive)

    def _take(self, key: str, value: object) -> None:
        _present(value, None, False, self.interactive)


class _BatchDrawer(Trace):
    rank_zero_only = True

    def __init__(
        self,
        inputs: Sequence[str],
        name: str,
        batch_limit: int | None,
        frequency: int | str | None,
        save_dir: PathLike | None,
        mode: Names,
        ds_id: Names,
        file_format: str,
    ) -> None:
        super().__init__(dict.fromkeys(inputs), None, mode, ds_id)
        self._name = name
        self.file_format = checks.one_of("file_format", file_format, FORMATS)
        self.batch_limit = None if batch_limit is None else checks.whole_number("batch_limit", batch_limit)
        self._frequency = None if frequency is None else parse_frequency("frequency", frequency)
        self.save_dir = None if save_dir is None else path_argument("save_dir", save_dir)
        # How many batches it has seen, by whether they are of an evaluation in the middle of an epoch.
        self._batches = {False: 0, True: 0}
        self._files = OwnFiles()

    def make_display(self, data: Data, limit: int | None) -> Display:
        """Draw the first `limit` samples of a batch, or all."""
        raise NotImplementedError

    def on_begin(self, data: Data) -> None:
        self._files.begin(self.system)
        if self.save_dir is not None:
            make_folder(self.save_dir)

    def on_epoch_begin(self, data: Data) -> None:
        self._batches[self.system.phase.is_nested] = 0

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        self._batches[system.phase.is_nested] += 1
        steps = 100 if system.log_steps is None else system.log_steps
        frequency = self._frequency or (every_steps(steps) if steps else Every(1, "epoch"))
        if is_due_at_batch(frequency, system, self._batches[system.phase.is_nested] == 1):
            name = f"{self._name}_{_moment(system)}_batch_{system.batch_idx}.{self.file_format}"
            path = self.save_dir and self.save_dir / file_name(name)
            with nullcontext() if path is None else self._files.writing(path):
                _present(self.make_display(data, self.batch_limit), path, system.log_steps is not None)

    def state_dict(self) -> StateDict:
        return {"batches": self._batches[False]}

    def load_state_dict(self, state: StateDict) -> None:
        self._batches[False] = state["batches"]


class BatchDisplay(_BatchDrawer):
    """Draw batches with `fepipe.display.BatchDisplay`. The first five arguments are keys.

    Args:
        masks: a key, or `(key, names)`. So is `keypoints`.
        batch_limit: draw at most this many samples.
        frequency: as for TensorBoard, and by default as often as the log is printed. Outside training, an epoch's
            first batch is drawn.
        save_dir: save there, as "<title>_<mode>_epoch_<n>_batch_<n>.html", instead of showing.
        file_format: "html", "png", "jpg", "svg" or "pdf".
    """

    def __init__(
        self,
        image: str | None = None,
        text: str | None = None,
        masks: str | tuple[str, Sequence[str]] | None = None,
        bboxes: str | None = None,
        keypoints: str | tuple[str, Sequence[str]] | None = None,
        mask_threshold: float | None = None,
        color_map: str | tuple[str, str] = ("gray", "turbo"),
        title: str | None = None,
        batch_limit: int | None = None,
        frequency: int | str | None = None,
        save_dir: PathLike | None = None,
        mode: Names = None,
        ds_id: Names = None,
        *,
        file_format: str = "html",
        class_names: ClassNames = (),
        min_score: float | None = None,
    ) -> None:
        if image is None and text is None and masks is None:
            raise ConfigError("BatchDisplay needs the key of an image, masks or text.")
        given = {"image": image, "text": text, "masks": masks, "bboxes": bboxes, "keypoints": keypoints}
        # For each argument: its key, and perhaps names.
        self._parts = {name: to_list(value) for name, value in given.items() if value is not None}
        for name, parts in self._parts.items():
            if not parts or not isinstance(parts[0], str) or len(parts) > (2 if name in ("masks", "keypoints") else 1):
                raise ConfigError(f"{name} must be a key. To draw values at once, use fepipe.display.BatchDisplay.")
        keys = [parts[0] for parts in self._parts.values()]
        self.title = title or keys[0]
        self.mask_threshold = mask_threshold
        self.color_map = color_map
        self._for_boxes: dict[str, Any] = {"class_names": class_names, "min_score": min_score}
        super().__init__(keys, self.title, batch_limit, frequency, save_dir, mode, ds_id, file_format)

    def make_display(self, data: Data, limit: int | None) -> Display:
        values: dict[str, Any] = {
            name: (data[key][:limit], *names) if names else data[key][:limit]
            for name, (key, *names) in self._parts.items()
        }
        return display.BatchDisplay(
            **values, title=self.title, mask_threshold=self.mask_threshold, color_map=self.color_map, **self._for_boxes
        )


class GridDisplay(_BatchDrawer):
    """Draw BatchDisplay Traces side by side. Its own arguments say when, where and how many samples."""

    def __init__(
        self,
        columns: Sequence[BatchDisplay],
        batch_limit: int | None = None,
        frequency: int | str | None = None,
        save_dir: PathLike | None = None,
        title: str = "grid",
        mode: Names = None,
        ds_id: Names = None,
        *,
        file_format: str = "html",
    ) -> None:
        self.columns = to_list(columns)
        if not self.columns or not all(isinstance(column, BatchDisplay) for column in self.columns):
            raise ConfigError(f"columns must be a list of fepipe.traces.BatchDisplay, but is {columns!r:.80}.")
        keys = [key for column in self.columns for key in column.inputs]
        limits = [column.batch_limit for column in self.columns if column.batch_limit]
        batch_limit = min(limits, default=None) if batch_limit is None else batch_limit
        super().__init__(keys, title, batch_limit, frequency, save_dir, mode, ds_id, file_format)

    def make_display(self, data: Data, limit: int | None) -> Display:
        return display.GridDisplay([column.make_display(data, limit) for column in self.columns])
