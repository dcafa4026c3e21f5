"""The stored format: one safetensors file, in which a JSON text describes the other tensors. See docs/api/formats.md.

Reading a file never runs code from it.
"""

import json
import math
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from fepipe._core.files import PathLike, replacing
from fepipe._core.stateful import StateDict
from fepipe._core.values import leaves
from fepipe.errors import CheckpointError

FORMAT_VERSION = 3
DEEPEST_NESTING = 100
LONGEST_TEXT = 2**30
_CONTENT = "fepipe_content"
_NATIVE_DTYPES = frozenset(map(np.dtype, "?bBhHiIqQefd"))
_CONTAINERS: dict[str, Callable[[list[object]], object]] = {"list": list, "tuple": tuple, "set": set}


class DamagedError(CheckpointError):
    """The file can be read, but does not hold what it should."""


@dataclass(frozen=True, eq=False)
class Bits:
    """Floats of a dtype that NumPy lacks, such as bfloat16, as integers with the same bits."""

    dtype: str
    integers: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.integers.shape

    @property
    def nbytes(self) -> int:
        return self.integers.nbytes

    def copy(self) -> "Bits":
        return Bits(self.dtype, self.integers.copy())

    def __getitem__(self, rows: slice) -> "Bits":
        return Bits(self.dtype, self.integers[rows])


@dataclass(frozen=True)
class Reference:
    """Stands for values that are stored once, under `key`: in the `file` beside this one, or with None in this one."""

    file: str | None
    key: str


Values = np.ndarray | Bits


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's rows of a sharded tensor, which has this `shape` as a whole."""

    rows: Values
    shape: tuple[int, ...]

    @property
    def dtype(self) -> object:
        return self.rows.dtype

    def copy(self) -> "Shard":
        return Shard(self.rows.copy(), self.shape)


@dataclass(frozen=True)
class Pieces:
    """Stands for a sharded tensor, whose rows are under `key` in the `files` beside this one: one for each rank."""

    files: tuple[str, ...]
    key: str
    shape: tuple[int, ...]


def references(value: object) -> list[Reference]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Reference)]


def _encode(value: object, place: str, arrays: dict[str, np.ndarray], depth: int = 0) -> object:
    """Return a value as JSON, in which every object has one entry that names its type."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and not isinstance(value, str):
        return _encode_array(value, place, arrays)
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if depth >= DEEPEST_NESTING and isinstance(value, Mapping | list | tuple | set):
        raise CheckpointError(f"{place.strip('/'):.80} is nested more than {DEEPEST_NESTING} deep, or holds itself.")
    inner = partial(_encode, arrays=arrays, depth=depth + 1)
    if isinstance(value, Mapping):
        return {"dict": [[inner(key, place), inner(item, f"{place}/{key}")] for key, item in value.items()]}
    if isinstance(value, list | tuple | set):
        items = [inner(item, f"{place}/{number}") for number, item in enumerate(value)]
        tag = "tuple" if isinstance(value, tuple) else "set"
        return items if isinstance(value, list) else {tag: items}
    if isinstance(value, Bits):
        return {"bits": [value.dtype, _encode_array(value.integers, place, arrays)]}
    if isinstance(value, Reference):
        return {"reference": [value.file, value.key]}
    if isinstance(value, Pieces):
        return {"pieces": [value.files, value.key, value.shape]}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    raise CheckpointError(
        f"{place.strip('/')} is a {type(value).__name__}, which cannot be stored. "
        "Only numbers, text, arrays and tensors can, in lists, tuples, sets and dicts."
    )


def _encode_array(value: np.ndarray | np.generic, place: str, arrays: dict[str, np.ndarray]) -> object:
    if isinstance(value, np.ma.MaskedArray) or np.dtype(value.dtype.str) != value.dtype:
        raise CheckpointError(
            f"{place.strip('/')} is a {type(value).__name__} of {value.dtype}, which cannot be stored without loss. "
            "Keep its parts in plain arrays."
        )
    name = place if place not in arrays else f"{place}#{len(arrays)}"
    # safetensors would silently store a transposed array in the wrong order.
    array = np.asarray(value, order="C")
    arrays[name] = array if array.dtype in _NATIVE_DTYPES else array.reshape(-1).view(np.uint8)
    entry = {"name": name, "dtype": array.dtype.str, "shape": array.shape, "crc32": _checksum(arrays[name])}
    return {"array" if isinstance(value, np.ndarray) else "scalar": entry}


def _decode(value: object, take: Callable[[str], np.ndarray], depth: int = 0) -> object:
    if not isinstance(value, list | dict):
        return value
    content: Any
    ((tag, content),) = value.items() if isinstance(value, dict) else [("list", value)]
    if depth >= DEEPEST_NESTING and (tag == "dict" or tag in _CONTAINERS):
        raise RecursionError
    if tag == "dict":
        return {_decode(key, take, depth + 1): _decode(item, take, depth + 1) for key, item in content}
    if tag in _CONTAINERS:
        return _CONTAINERS[tag]([_decode(item, take, depth + 1) for item in content])
    if tag == "bits":
        return Bits(content[0], _decode_array(content[1]["array"], take))
    if tag == "reference":
        return Reference(*content)
    if tag == "pieces":
        return Pieces(tuple(content[0]), content[1], tuple(content[2]))
    if tag not in ("array", "scalar"):
        return {"float": float, "bytes": bytes.fromhex, "path": Path}[tag](content)
    array = _decode_array(content, take)
    return array if tag == "array" else array[()]


def _decode_array(entry: StateDict, take: Callable[[str], np.ndarray]) -> np.ndarray:
    stored = take(entry["name"])
    if _checksum(stored) != entry["crc32"]:
        raise ValueError(f"the checksum of {entry['name']!r} does not match")
    array: np.ndarray = stored.reshape(-1).view(entry["dtype"]).reshape(entry["shape"])
    return array


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _files_of(leaf: object) -> tuple[str, ...]:
    if isinstance(leaf, Reference) and leaf.file:
        return (leaf.file,)
    return leaf.files if isinstance(leaf, Pieces) else ()


def _contents(value: object, kind: str) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    arrays: dict[str, np.ndarray] = {}
    # The text is a tensor too, since the library takes no header above 100 MB.
    text = np.frombuffer(json.dumps(_encode(value, "", arrays)).encode(), np.uint8)
    if len(text) > LONGEST_TEXT:
        raise CheckpointError(f"The {kind} has over {LONGEST_TEXT:,} bytes of numbers and text. Keep them in arrays.")
    arrays[_CONTENT] = text
    needs = sorted({file for leaf in leaves(value) for file in _files_of(leaf)})
    facts = {"format_version": FORMAT_VERSION, "kind": kind, "content_crc32": _checksum(text), "needs": needs}
    manifest = json.dumps(facts)
    return arrays, {"fepipe_manifest": manifest, "fepipe_manifest_crc32": str(zlib.crc32(manifest.encode()))}


def to_bytes(value: object, kind: str) -> bytes:
    from safetensors.numpy import save

    return save(*_contents(value, kind))


def from_bytes(content: bytes) -> Any:
    """Read what `to_bytes` gave, which has come from another process and not from a file."""
    from safetensors.numpy import load

    tensors = load(content)
    return _decode(json.loads(tensors[_CONTENT].tobytes()), tensors.__getitem__)


def save(path: PathLike, value: object, kind: str) -> None:
    """Write the file whole, or leave what was there."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    arrays, metadata = _contents(value, kind)
    try:
        # In a folder of its own, the library's temporary file cannot be taken for someone else's after a kill.
        with replacing(path) as temporary, tempfile.TemporaryDirectory("", temporary.name, temporary.parent) as folder:
            temporary.touch()
            written = Path(folder, "file")
            save_file(arrays, written, metadata)
            written.chmod(temporary.stat().st_mode)  # The library makes its files readable by their owner alone.
            os.replace(written, temporary)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write the {kind} {path}: {error}. Earlier files are untouched.") from error


def _manifest(metadata: Mapping[str, str], path: PathLike, kind: str) -> StateDict:
    if "fepipe_manifest" not in metadata:
        raise ValueError("it has no fepipe manifest")
    if str(zlib.crc32(metadata["fepipe_manifest"].encode())) != metadata.get("fepipe_manifest_crc32"):
        raise ValueError("the checksum of its manifest does not match")
    manifest: StateDict = json.loads(metadata["fepipe_manifest"])
    if manifest["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {manifest['format_version']}, and this fepipe reads up to "
            f"{FORMAT_VERSION}. Upgrade fepipe to open it."
        )
    if manifest["kind"] != kind:
        raise ValueError(f"it holds a {manifest['kind']!r}")
    return manifest


def _content(manifest: StateDict, tensors: Any) -> object:
    unread = set(tensors.keys())

    def take(name: str) -> np.ndarray:
        if name not in unread:  # A small file could otherwise fill the memory with copies of one tensor.
            raise ValueError(f"the tensor {name!r} is missing, or is used twice")
        unread.remove(name)
        return np.asarray(tensors.get_tensor(name))

    if manifest["format_version"] == 1:
        return _decode(manifest["content"], take)
    stored = tensors.get_slice(_CONTENT)
    if stored.get_dtype() != "U8" or math.prod(stored.get_shape()) > LONGEST_TEXT:
        raise ValueError(f"its content is not a text of at most {LONGEST_TEXT:,} bytes")
    text = take(_CONTENT)
    if _checksum(text) != manifest["content_crc32"]:
        raise ValueError("the checksum of its content does not match")
    return _decode(json.loads(text.tobytes()), take)


@contextmanager
def _opened(path: PathLike, kind: str) -> Iterator[tuple[StateDict, object]]:
    """Yield a file's manifest and its tensors, and explain what goes wrong in reading them."""
    from safetensors import SafetensorError, safe_open

    try:
        Path(path).open("rb").close()  # The library takes a file that it may not read for a missing one.
        with safe_open(path, "np") as tensors:
            yield _manifest(tensors.metadata() or {}, path, kind), tensors
    except FileNotFoundError:
        raise CheckpointError(f"There is no {kind} at {path}.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read the {kind} {path}: {error.strerror or error}.") from error
    except RecursionError:
        raise DamagedError(f"{path} is damaged: it is nested more than {DEEPEST_NESTING} deep.") from None
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise DamagedError(f"{path} is damaged, or is not a fepipe {kind}: {error}.") from error


def needed_files(path: PathLike, kind: str) -> list[str]:
    """Name the files that its references are to. Only the header is read."""
    with _opened(path, kind) as (manifest, _):
        return list(manifest.get("needs", ()))


def load_with_version(path: PathLike, kind: str) -> tuple[Any, int]:
    with _opened(path, kind) as (manifest, tensors):
        return _content(manifest, tensors), manifest["format_version"]


def load(path: PathLike, kind: str) -> Any:
    return load_with_version(path, kind)[0]
