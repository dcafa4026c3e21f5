"""Carry Python objects between processes through files in shared memory.

The files have no name, so nothing is left behind by any kind of exit, and they do not count against /dev/shm.
"""

import importlib
import io
import mmap
import os
import pickle
import struct
import sys
import tempfile
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from fepipe._core.files import is_library_file
from fepipe._core.hooks import WORKER_SETUP

Parts = Sequence[bytes | memoryview]
# The module and the name of global variables, by the id of their values.
Globals = Mapping[int, tuple[str, str]]
_ALIGNMENT = 64
_SMALLEST_SEPARATE_BYTES = 4096
# macOS refuses a read or write of 2 GiB.
_LARGEST_CALL_BYTES = 2**30
# The user's classes that were sent by value, under numbers that mean the same in the parent and its workers.
_sent_classes: dict[int, type] = {}


def _global_generator(module: str) -> Any:
    return importlib.import_module(module).shuffle.__self__


_GLOBAL_GENERATORS = {id(_global_generator(module)): module for module in ("random", "numpy.random")}


def nameless_file() -> io.FileIO:
    if hasattr(os, "memfd_create"):
        return io.FileIO(os.memfd_create("fepipe"), "r+")
    return tempfile.TemporaryFile(buffering=0)


def _global_of(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _is_users(module: Any) -> bool:
    path = getattr(module, "__dict__", {}).get("__file__") or ""
    return path.endswith(".py") and not is_library_file(path)


def unsendable_globals() -> Globals:
    """Find the globals of the user's modules that do not pickle, such as a lock, which a worker must import anew."""
    found = {}
    scripts = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    for module_name, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if _is_users(module) and module_name not in scripts else ():
            if not name.startswith("__") and not isinstance(value, type | types.FunctionType | types.ModuleType):
                try:
                    encode(value, returning=True)
                except Exception:
                    found[id(value)] = module_name, name
    return found


def _known_class(token: int) -> type:
    return _sent_classes[token]


def _remember(_set_up: list[None], value: Any, classes: dict[int, type]) -> Any:
    _sent_classes.update(classes)
    return value


def _code_from_file(make: Callable[..., types.CodeType], arguments: Sequence[Any], file: str) -> types.CodeType:
    """Give code back its file name, which cloudpickle may leave out, so that stacks and warnings show it."""
    return make(*arguments).replace(co_filename=file)


def _remap(path: str, offset: int, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)


def _mapped_file(array: np.ndarray) -> tuple[Any, ...] | None:
    """Describe an array that lies in a mapped file by its place in that file."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and root.filename and root.mode != "c" and os.path.exists(root.filename)):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return _remap, (os.fspath(root.filename), offset, array.shape, array.dtype, array.strides)


class _Pickler(cloudpickle.Pickler):
    """Send the user's own modules by value, as they are now. Importing them anew would lose what the run changed."""

    def __init__(
        self, file: io.BytesIO, buffers: list[pickle.PickleBuffer], by_value: bool, returning: bool, imported: Globals
    ) -> None:
        def separate(buffer: pickle.PickleBuffer) -> bool:
            small = buffer.raw().nbytes < _SMALLEST_SEPARATE_BYTES
            buffers.extend([] if small else [buffer])
            return small

        super().__init__(file, 5, separate)
        self.registered: list[types.ModuleType] = []
        self.classes: dict[int, type] = {}
        self._by_value, self._imported = by_value, imported
        self._tokens = {id(known): token for token, known in _sent_classes.items()} if returning else {}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._imported:
            return _global_of, self._imported[id(value)]
        if isinstance(value, np.ndarray):
            return _mapped_file(value) or NotImplemented
        if id(value) in _GLOBAL_GENERATORS:  # `from random import choice` must not bring a copy of one along.
            return _global_generator, (_GLOBAL_GENERATORS[id(value)],)
        if isinstance(value, types.CodeType):
            return _code_from_file, (*self.dispatch_table[types.CodeType](value), value.co_filename)
        if id(value) in self._tokens:  # Sent back by value, a class would overwrite the parent's own.
            return _known_class, (self._tokens[id(value)],)
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
            is_users = _is_users(module)
            if isinstance(value, type) and (is_users or value.__module__ == "__main__"):
                self.classes[id(value)] = value
            known = cloudpickle.list_registry_pickle_by_value()
            if (
                module
                and is_users
                and self._by_value
                and module.__name__ in sys.modules
                and module.__name__ not in known
            ):
                cloudpickle.register_pickle_by_value(module)
                self.registered.append(module)
        return super().reducer_override(value)


class _Call:
    """Calls a function when it is unpickled."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, ()


class _WithClasses:
    """Unpickles as `value`, after setting the process up for it. It also notes the classes that pickling it met."""

    def __init__(self, value: Any, classes: dict[int, type]) -> None:
        self._value, self._classes = value, classes

    def __reduce__(self) -> tuple[Any, ...]:
        return _remember, (list(map(_Call, WORKER_SETUP)), self._value, self._classes)


def encode(value: Any, *, by_value: bool = False, returning: bool = False, imported: Globals | None = None) -> Parts:
    """Pickle a value, with its large arrays left where they are. `returning` is for a worker's answers."""
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(stream, buffers, by_value, returning, imported or {})
    try:
        pickler.dump(value if returning else _WithClasses(value, pickler.classes))
    finally:
        for module in pickler.registered:
            cloudpickle.unregister_pickle_by_value(module)
    if not returning:
        _sent_classes.update(pickler.classes)
    return [stream.getvalue(), *(buffer.raw() for buffer in buffers)]


def _offsets(sizes: Sequence[int]) -> list[int]:
    offsets, end = [], 8 * (len(sizes) + 1)
    for size in sizes:
        offsets.append(end + -end % _ALIGNMENT)
        end = offsets[-1] + size
    return offsets


def write(descriptor: int, parts: Parts) -> None:
    sizes = [len(part) for part in parts]
    header = struct.pack(f"{len(sizes) + 1}q", len(sizes), *sizes)
    for offset, part in zip([0, *_offsets(sizes)], [header, *parts], strict=True):
        view = memoryview(part)
        while view:
            written = os.pwrite(descriptor, view[:_LARGEST_CALL_BYTES], offset)
            view, offset = view[written:], offset + written


def _layout(descriptor: int) -> list[tuple[int, int]]:
    (count,) = struct.unpack("q", os.pread(descriptor, 8, 0))
    sizes = struct.unpack(f"{count}q", os.pread(descriptor, 8 * count, 8))
    return list(zip(_offsets(sizes), sizes, strict=True))


def read(descriptor: int, allocate: Callable[[tuple[int, ...], np.dtype], np.ndarray] = np.empty) -> Any:
    """Copy a value out, so that the file can be used again."""
    parts = []
    for offset, size in _layout(descriptor):
        parts.append(allocate((size,), np.dtype(np.uint8)))
        view = parts[-1].data
        while view:
            count = os.preadv(descriptor, [view[:_LARGEST_CALL_BYTES]], offset)
            view, offset = view[count:], offset + count
    return pickle.loads(parts[0].data, buffers=parts[1:])


def _mapped_parts(descriptor: int) -> list[memoryview]:
    memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    return [memory[offset : offset + size] for offset, size in _layout(descriptor)]


def read_shared(descriptor: int) -> Any:
    """Return a value whose arrays lie in the file itself, so that all workers share one copy."""
    first, *buffers = _mapped_parts(descriptor)
    return pickle.loads(first, buffers=buffers)


def holds(descriptor: int, parts: Parts) -> bool:
    stored = _mapped_parts(descriptor)
    return len(stored) == len(parts) and all(map(_same_bytes, stored, parts))


def _same_bytes(first: bytes | memoryview, second: bytes | memoryview, block: int = 2**20) -> bool:
    starts = range(0, len(first), block)
    return len(first) == len(second) and all(
        bytes(first[n : n + block]) == bytes(second[n : n + block]) for n in starts
    )
