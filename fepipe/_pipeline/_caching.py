"""What a Cache op keeps, and how it knows that a kept sample still holds."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from fepipe._core import store
from fepipe._core.blame import add_context, warn
from fepipe._core.digest import digest
from fepipe._core.keys import title
from fepipe._core.machine import free_memory
from fepipe._core.values import Keys, leaves, may_be_path
from fepipe._pipeline._file_watch import Stamps, stamp
from fepipe._pipeline._plan import Plan
from fepipe._pipeline._sources import OPENED, ROW
from fepipe._pipeline._work import Task, positions_of
from fepipe.errors import CheckpointError
from fepipe.ops._runner import keys_needed, walk
from fepipe.ops.numpyop._base import is_pure
from fepipe.ops.numpyop._basic import Cache
from fepipe.ops.numpyop._reading import FileReader
from fepipe.ops.numpyop._rows import Rows

_SHARE_OF_FREE_SPACE = 1 / 3
_ENTRY_OVERHEAD_BYTES = 400


def _is_current(kept: str | None, opened: Stamps, version: str) -> bool:
    return kept == version and all(stamp(file) == before for file, before in opened.items())


class CacheStore(ABC):
    """Samples by name, within a budget. Nothing is evicted for a new one: under shuffling, that only loses hits."""

    def __init__(self, used: int, budget: int | None, free: int) -> None:
        self.used = used
        self.budget = used + int(free * _SHARE_OF_FREE_SPACE) if budget is None else budget
        self.is_full = self.has_warned = False
        self.write_error: OSError | None = None
        self.aliases: dict[str, str] = {}

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def get(self, name: str, version: str) -> Keys | None:
        """Return a sample whose name is there, or None after discarding another version of it."""

    @abstractmethod
    def put(self, name: str, version: str, opened: Stamps, sample: Keys) -> bool:
        """Keep the sample with the files that were read to make it, or tell that there is no room."""

    def _release(self, size: int) -> None:
        self.used -= size
        self.is_full = False


class MemoryCacheStore(CacheStore):
    def __init__(self, budget: int | None) -> None:
        super().__init__(0, budget, free_memory())
        self._samples: dict[str, tuple[str, Stamps, Keys, int]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._samples

    def get(self, name: str, version: str) -> Keys | None:
        kept, opened, sample, size = self._samples[name]
        if _is_current(kept, opened, version):
            return sample
        del self._samples[name]
        self._release(size)
        return None

    def put(self, name: str, version: str, opened: Stamps, sample: Keys) -> bool:
        size = _ENTRY_OVERHEAD_BYTES * (1 + len(opened)) + sum(getattr(leaf, "nbytes", 64) for leaf in leaves(sample))
        if name not in self._samples and self.used + size <= self.budget:
            # A view would keep the whole batch that it was cut from.
            own = {k: v.copy() if isinstance(v, np.ndarray) and v.base is not None else v for k, v in sample.items()}
            self._samples[name] = version, opened, own, size
            self.used += size
        return name in self._samples


class DiskCacheStore(CacheStore):
    """One file for each sample, in the stored format, so that reading it runs no code."""

    def __init__(self, folder: Path, budget: int | None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        used = sum(path.stat().st_size for path in folder.glob("*.sample"))
        super().__init__(used, budget, shutil.disk_usage(folder).free)

    def __contains__(self, name: str) -> bool:
        return (self._folder / f"{name}.sample").exists()

    def get(self, name: str, version: str) -> Keys | None:
        path = self._folder / f"{name}.sample"
        try:
            entry = store.load(path, "sample")
        except CheckpointError:
            entry = {}
        if _is_current(entry.get("version"), entry.get("opened", {}), version):
            return dict(entry["sample"])
        with suppress(OSError):  # Another run may share the folder.
            self._release(path.stat().st_size)
            path.unlink()
        return None

    def put(self, name: str, version: str, opened: Stamps, sample: Keys) -> bool:
        if name in self:
            return True
        content = store.to_bytes({"version": version, "opened": opened, "sample": sample}, "sample")
        if self.used + len(content) > self.budget:
            return False
        # No flush and no rename: a torn file fails its checksum, and is then made again.
        try:
            (self._folder / f"{name}.sample").write_bytes(content)
        except OSError as error:
            self.budget = self.used
            self.write_error = error
            return False
        self.used += len(content)
        return True


def new_cache_store(op: Cache) -> CacheStore:
    return MemoryCacheStore(op.max_bytes) if op.directory is None else DiskCacheStore(op.directory, op.max_bytes)


class CacheView:
    """A Cache as one pass uses it.

    A sample is named by the values that the cached ops read. Its version covers the ops' code and settings, and
    the size and change time of the files that it names. Those that the ops find are noted as they run.
    """

    def __init__(self, plan: Plan, cache_store: CacheStore) -> None:
        self._op = plan.cache
        self._nodes = plan.cached_nodes
        self._cache_store = cache_store
        self._read = sorted(keys_needed(self._nodes, ()))
        self._touched = {key for node in self._nodes for key in (*node.op.outputs, *node.op.removed_keys())}
        # A user's op may look at the mode.
        mode = "" if all(is_pure(node.op) for node in self._nodes) else plan.mode
        self._group = repr([mode, *(node.op for node in self._nodes)])
        self._at_start = self._digest_ops()
        self._recipe = cache_store.aliases.get(self._at_start, self._at_start)
        self._ops_change_themselves: bool | None = None

    def _digest_ops(self) -> str:
        return digest([node.op for node in self._nodes])

    def close(self) -> None:
        """Take what an op did to itself while it ran, such as counting its calls, for no change."""
        if self._ops_change_themselves:
            self._cache_store.aliases[self._digest_ops()] = self._recipe

    def _version(self, sample: Keys) -> str:
        files = [value for value in leaves(sample) if may_be_path(value)]
        for node in walk(self._nodes):
            if isinstance(node.op, FileReader) and all(key in sample for key in node.op.inputs):
                files += node.op.file_paths([sample[key] for key in node.op.inputs])
        return f"{self._recipe}{[stamp(file) for file in dict.fromkeys(files)]}"

    def look_up(self, task: Task) -> dict[int, tuple[str, str]]:
        """Move the samples that are kept from `task.rows` to `task.ready`. Name, by row, the others that may be."""
        rows, cache_store = task.rows, self._cache_store
        hits, misses, found = [], [], []
        rows.columns[ROW] = np.arange(len(rows))
        names: dict[int, tuple[str, str]] = {}
        for number in range(len(rows)):
            sample = {key: rows.columns[key][number] for key in self._read}
            name = digest([self._group, *sample.values()])
            is_there = name in cache_store
            version = self._version(sample) if is_there or not cache_store.is_full else ""
            if is_there and (kept := cache_store.get(name, version)) is not None:
                hits.append(number)
                found.append(kept)
                continue
            misses.append(number)
            if not cache_store.is_full:
                names[number] = name, version
        task.keeps = bool(names)
        if hits:
            task.ready = rows.take(np.array(hits), [key for key in rows.columns if key not in self._touched])
            task.ready.columns |= {key: [sample[key] for sample in found] for key in found[0]}
            order = [key for key in rows.columns if key in task.ready.columns]
            task.ready.columns = {key: task.ready.columns[key] for key in order} | task.ready.columns
            task.rows = rows.take(np.array(misses, np.intp))
        return names

    def keep(self, task: Task, fresh: Sequence[Rows], names: dict[int, tuple[str, str]]) -> None:
        if len(task.rows) and self._ops_change_themselves is None:
            self._ops_change_themselves = self._digest_ops() != self._at_start
        for rows in fresh:
            for number, row in enumerate(positions_of(rows, ROW).tolist()):
                if row in names and not self._cache_store.is_full:
                    sample = {key: column[number] for key, column in rows.columns.items() if key in self._touched}
                    self._put(*names[row], rows.columns[OPENED][number] if OPENED in rows.columns else {}, sample)

    def _put(self, name: str, version: str, opened: Stamps, sample: Keys) -> None:
        cache_store = self._cache_store
        try:
            cache_store.is_full = not cache_store.put(name, version, opened, sample)
        except CheckpointError as error:
            add_context(error, f"Raised in {title(self._op)}. Without a directory, it keeps any value.")
            raise
        if cache_store.is_full and not cache_store.has_warned:
            cache_store.has_warned = True
            remedy = "Raise max_bytes" if self._op.directory else "Raise max_bytes, or give it a directory"
            if cache_store.write_error is not None:
                remedy = f"It cannot write more: {cache_store.write_error}"
            warn(
                f"{title(self._op)} is full at {cache_store.used / 2**20:,.1f} MiB, so the other samples are "
                f"made anew in each epoch. {remedy}."
            )
