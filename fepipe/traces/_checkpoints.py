"""A folder of checkpoints that one run at a time writes to."""

import inspect
import re
import shutil
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from fepipe._core import store
from fepipe._core.blame import warn
from fepipe._core.cluster import Rank
from fepipe._core.stateful import StateDict
from fepipe._estimator import _shard_files as shard_files
from fepipe._estimator._base_files import BaseFiles
from fepipe._estimator._migrations import load_upgraded
from fepipe._estimator._progress import Position
from fepipe._estimator._strategy import Strategy
from fepipe.backends._protocol import Model
from fepipe.errors import CheckpointError
from fepipe.traces._history_files import HistoryFiles

if TYPE_CHECKING:
    from filelock import BaseFileLock

T = TypeVar("T")
# A file and its content.
Found = tuple[Path, StateDict] | None
_KEPT = 2


def _lock(folder: Path) -> "BaseFileLock":
    """Take a lock that the system releases however the process ends."""
    from filelock import FileLock, Timeout

    # A soft lock would outlive a killed run. Older releases never fall back on one.
    has_fallback = "fallback_to_soft" in inspect.signature(FileLock.__init__).parameters
    lock = FileLock(folder / ".lock", fallback_to_soft=False) if has_fallback else FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise CheckpointError(f"Another run is using {folder}. Wait for it, or choose another directory.") from None
    except (OSError, NotImplementedError) as error:
        warn(f"{folder} cannot be locked ({error}), so nothing keeps a second run from writing to it.")
    return lock


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    matches = ((re.fullmatch(r"checkpoint-(\d{6,})\.safetensors", path.name), path) for path in folder.iterdir())
    return sorted((int(match[1]), path) for match, path in matches if match)


def _require_whole_shards(checkpoint: Path) -> None:
    """Their checksums are left to the ranks that read them."""
    for name in store.needed_files(checkpoint, "checkpoint"):
        if name.startswith(shard_files.KIND):
            if not (path := checkpoint.with_name(name)).exists():
                raise store.DamagedError(f"{checkpoint} is damaged: its shard {name} is missing.")
            store.needed_files(path, shard_files.KIND)


def with_own_shards(found: Found, strategy: Strategy) -> Found:
    if found is None or not found[1].get("sharded"):
        return found
    rank = Rank(*strategy.share) if strategy.share and strategy.is_sharded else None
    return found[0], shard_files.with_shards_read(found[1], found[0].parent, rank)


def _latest_whole(folder: Path) -> Found:
    damaged: list[store.DamagedError] = []
    for _, path in reversed(_numbered(folder)):
        try:
            state = load_upgraded(path, "checkpoint")
            _require_whole_shards(path)
        except store.DamagedError as error:
            damaged.append(error)
            continue
        for reason in damaged:
            warn(f"{reason} The checkpoint before it, {path.name}, is used instead.")
        return path, state
    if damaged:
        raise CheckpointError(f"{damaged[0]} No checkpoint there is intact. To start again, empty the folder.")
    if (folder / "key.txt").is_file() and any((folder / name).is_dir() for name in "AB"):
        raise CheckpointError(
            f"{folder} holds FastEstimator's checkpoints, which cannot be resumed. Give RestoreWizard another "
            "directory, and to start from their weights give build a weights_path."
        )
    return None


def _result_file(folder: Path, fit: int) -> Path:
    return folder / f"after-fit-{fit + 1}.safetensors"


def read_trained(folder: Path) -> Found:
    """Return the latest checkpoint, with the weights that `fit` ended with if it ended there. Nothing is written."""
    if not folder.is_dir() or (latest := _latest_whole(folder)) is None:
        return None
    path, state = latest
    if (ended := _result_file(folder, state["fit"])).exists():
        result = load_upgraded(ended, "result of fit")
        if all(result["counters"][name] == state["counters"][name] for name in ("exp_id", "epoch_idx", "global_step")):
            path = ended
            state["base"] = result.get("base")
            state["sharded"] = state.get("sharded") or result.get("sharded")
            state["traces"] = {}  # They have put their final weights in the models.
            for entry, weights in zip(state["network"]["models"], result["weights"], strict=True):
                entry["weights"] = weights
    return path, state


class CheckpointFolder:
    """The weights in what it is given to save are live tensors, and `trained` has the ids of those that learn."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            (path / ".lock").touch()
        except OSError as error:
            raise CheckpointError(f"Cannot write checkpoints to {path}: {error}.") from None
        self._lock = _lock(path)
        for name in ("checkpoint", "after-fit", "history", "base", shard_files.KIND):
            for leftover in path.glob(f".partial-????????-{name}-*.safetensors*"):  # What a killed save left.
                remove = shutil.rmtree if leftover.is_dir() else Path.unlink
                remove(leftover)
        self._checkpoints = _numbered(path)
        self._history: HistoryFiles | None = None
        self._base = BaseFiles(path)

    def close(self) -> None:
        self._lock.release()

    def note_first_weights(self, models: Sequence[Model]) -> None:
        self._base.note_first_weights(models)

    def _go_on_from(self, path: Path, state: StateDict) -> tuple[Path, StateDict]:
        self._base.go_on_from(state)
        self._history = HistoryFiles(self.path, state)
        return path, state | {"history": self._history.completed(state["history"])}

    def load_latest(self) -> Found:
        if (latest := _latest_whole(self.path)) is None:
            return None
        while self._checkpoints[-1][1] != latest[0]:
            _, damaged = self._checkpoints.pop()
            damaged.replace(damaged.with_suffix(".damaged"))
        return self._go_on_from(*latest)

    def go_back_to_start_of(self, fit: int, epoch: int, phase: int) -> Found:
        """If the checkpoint before the latest is whole and was made at this place, make it the latest."""
        if len(self._checkpoints) < 2:
            return None
        _, path = self._checkpoints[-2]
        try:
            state = load_upgraded(path, "checkpoint")
        except store.DamagedError:
            return None
        place = Position(**state["place"])
        if (state["fit"], place.epoch, place.phase, place.dataset) != (fit, epoch, phase, None):
            return None
        self._checkpoints.pop()[1].unlink()
        return self._go_on_from(path, state)

    def _history_of(self, state: StateDict) -> HistoryFiles:
        if self._history is None or self._history.run != state["counters"]["exp_id"]:
            self._history = HistoryFiles(self.path, state)
        return self._history

    def save(self, state: StateDict, trained: Collection[int]) -> Path:
        number = (self._checkpoints[-1][0] if self._checkpoints else 0) + 1
        path = self.path / f"checkpoint-{number:06d}.safetensors"
        history = self._history_of(state)
        # No checkpoint names the new file until it is whole.
        history.file_away(state["history"])
        state = self._base.shortened(state, trained)
        store.save(path, state | history.shortened(state["history"]), "checkpoint")
        self._checkpoints.append((number, path))
        while len(self._checkpoints) > _KEPT:
            self._checkpoints.pop(0)[1].unlink(missing_ok=True)
        self._remove_unneeded_bases()
        return path

    def _remove_unneeded_bases(self) -> None:
        results = dict.fromkeys(self.path.glob("after-fit-*.safetensors"), "result of fit")
        self._base.remove_unneeded(results | {path: "checkpoint" for _, path in self._checkpoints})

    def save_result(self, result: StateDict, trained: Collection[int]) -> None:
        """Keep what a call of `fit` ended with, which the checkpoints of a later call would push out."""
        shortened = self._history_of(result).shortened(result["history"])
        result = self._base.shortened(result, trained)
        store.save(_result_file(self.path, result["fit"]), result | shortened, "result of fit")
        self._remove_unneeded_bases()

    def load_result(self, fits: range) -> Found:
        """Return the result of the first of these calls that has one."""
        for path in (_result_file(self.path, fit) for fit in fits):
            if path.exists():
                result = load_upgraded(path, "result of fit")
                return path, result | {"history": HistoryFiles(self.path, result).completed(result["history"])}
        return None


class SharedFolder:
    """The folder of rank 0, as every rank sees it. The others need access to its disk only for shards."""

    _folder: CheckpointFolder

    def __init__(self, path: Path, strategy: Strategy) -> None:
        self._strategy = strategy
        strategy.on_rank_zero(lambda: setattr(self, "_folder", CheckpointFolder(path)))

    def close(self) -> None:
        self.tell(CheckpointFolder.close)

    def tell(self, action: Callable[[CheckpointFolder], None]) -> None:
        self._strategy.on_rank_zero(lambda: action(self._folder))

    def ask(self, action: Callable[[CheckpointFolder], T]) -> T:
        return self._strategy.from_rank_zero(lambda: action(self._folder))

    def load(self, action: Callable[[CheckpointFolder], Found]) -> Found:
        return with_own_shards(self.ask(action), self._strategy)
