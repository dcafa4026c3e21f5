"""A folder of checkpoints that one run at a time writes to."""

import os
import re
from pathlib import Path
from typing import IO, Any

from fepipe._core import store
from fepipe._core.blame import warn
from fepipe.backends._exchange import Exchange
from fepipe.errors import CheckpointError

_KEPT = 2


def _try_to_lock(file: IO[str]) -> None:
    """Take a lock that the system releases however the process ends."""
    if os.name == "nt":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)  # type: ignore[attr-defined]
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


class CheckpointFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = (path / ".lock").open("a")
        except OSError as error:
            raise CheckpointError(f"Cannot write checkpoints to {path}: {error}.") from None
        try:
            _try_to_lock(self._lock)
        except (BlockingIOError, PermissionError):
            self._lock.close()
            raise CheckpointError(f"Another run is using {path}. Wait for it, or choose another directory.") from None
        except OSError as error:
            warn(f"{path} cannot be locked ({error}), so nothing keeps a second run from writing to it.")
        # What a killed save left: ours, and the safetensors library's.
        for leftover in (
            *path.glob(".partial-*-checkpoint-*"),
            *path.glob(".partial-*-after-fit-*"),
            *path.glob(".tmp??????"),
        ):
            leftover.unlink()

    def close(self) -> None:
        self._lock.close()

    def _numbered(self, stem: str = "checkpoint") -> list[tuple[int, Path]]:
        matches = ((re.fullmatch(rf"{stem}-(\d+)\.safetensors", path.name), path) for path in self.path.iterdir())
        return sorted((int(match[1]), path) for match, path in matches if match)

    def load_latest(self) -> tuple[Path, Any] | None:
        damaged: list[tuple[Path, CheckpointError]] = []
        for _, path in reversed(self._numbered()):
            try:
                state = store.load(path, "checkpoint")
            except store.NewerFormatError:
                raise
            except CheckpointError as error:
                damaged.append((path, error))
                continue
            for bad, reason in damaged:
                warn(f"{reason} The checkpoint before it, {path.name}, is used instead.")
                bad.replace(bad.with_suffix(".damaged"))
            return path, state
        if damaged:
            raise CheckpointError(f"{damaged[0][1]} No checkpoint there is whole. To start again, empty the folder.")
        if (self.path / "key.txt").is_file() and any((self.path / name).is_dir() for name in "AB"):
            warn(
                f"{self.path} holds FastEstimator's checkpoints, which cannot be resumed, so this run starts afresh "
                "beside them. To start from their weights, give build a weights_path."
            )
        return None

    def save(self, state: Any) -> Path:
        earlier = self._numbered()
        path = self.path / f"checkpoint-{(earlier[-1][0] if earlier else 0) + 1:06d}.safetensors"
        store.save(path, state, "checkpoint")
        for _, old in earlier[: max(0, len(earlier) + 1 - _KEPT)]:
            old.unlink()
        return path

    def save_result(self, fit: int, result: Any) -> None:
        """Keep what a call of `fit` ended with, which the checkpoints of a later call would push out."""
        store.save(self.path / f"after-fit-{fit + 1}.safetensors", result, "result of fit")

    def load_result(self, fits: range) -> tuple[Path, Any] | None:
        """Return the result of the first of these calls that has one."""
        paths = (path for number, path in self._numbered("after-fit") if number - 1 in fits)
        return next(((path, store.load(path, "result of fit")) for path in paths), None)


class SharedFolder:
    """The folder of rank 0, as every rank sees it. The others need no way to its disk."""

    def __init__(self, path: Path, exchange: Exchange) -> None:
        self._folder: Any = None if exchange.rank.number else CheckpointFolder(path)
        self._from_lead = exchange.from_lead

    def close(self) -> None:
        if self._folder is not None:
            self._folder.close()

    def load_latest(self) -> tuple[Path, Any] | None:
        return self._from_lead(lambda: self._folder.load_latest())

    def save(self, state: Any) -> Path:
        return self._from_lead(lambda: self._folder.save(state))

    def save_result(self, fit: int, result: Any) -> None:
        self._from_lead(lambda: self._folder.save_result(fit, result))

    def load_result(self, fits: range) -> tuple[Path, Any] | None:
        return self._from_lead(lambda: self._folder.load_result(fits))
