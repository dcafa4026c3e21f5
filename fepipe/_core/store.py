"""The stored format: one safetensors file whose metadata holds a JSON manifest. docs/formats.md describes it.

Reading a file never runs code from it.
"""

import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np

from fepipe._core.files import PathLike, replacing
from fepipe.errors import CheckpointError

FORMAT_VERSION = 1
_NATIVE_DTYPES = frozenset(map(np.dtype, "?bBhHiIqQefd"))
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "set": set}


class NewerFormatError(CheckpointError):
    """The file is whole, but from a later release."""


def _encode(value: Any, place: str, arrays: dict[str, np.ndarray]) -> Any:
    """Return a value as JSON, in which every object has one entry that names its type."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and not isinstance(value, str):
        name = place if place not in arrays and place != "__metadata__" else f"{place}#{len(arrays)}"
        # safetensors would silently store a transposed array in the wrong order.
        array = np.asarray(value, order="C")
        arrays[name] = array if array.dtype in _NATIVE_DTYPES else array.reshape(-1).view(np.uint8)
        entry = {"name": name, "dtype": array.dtype.str, "shape": array.shape, "crc32": _checksum(arrays[name])}
        return {"array" if isinstance(value, np.ndarray) else "scalar": entry}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[_encode(k, place, arrays), _encode(v, f"{place}/{k}", arrays)] for k, v in value.items()]}
    if isinstance(value, list | tuple | set):
        items = [_encode(item, f"{place}/{number}", arrays) for number, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple" if isinstance(value, tuple) else "set": items}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    raise CheckpointError(
        f"{place.strip('/')} is a {type(value).__name__}, which cannot be stored. "
        "Only numbers, text, arrays and tensors can, in lists, tuples, sets and dicts."
    )


def _decode(value: Any, tensors: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "dict":
        return {_decode(key, tensors): _decode(item, tensors) for key, item in content}
    if tag in _CONTAINERS:
        return _CONTAINERS[tag](_decode(content, tensors))
    if tag not in ("array", "scalar"):
        return {"float": float, "bytes": bytes.fromhex, "path": Path}[tag](content)
    stored = tensors.get_tensor(content["name"])
    if _checksum(stored) != content["crc32"]:
        raise ValueError(f"the checksum of {content['name']} does not match")
    array = stored.reshape(-1).view(content["dtype"]).reshape(content["shape"])
    return array if tag == "array" else array[()]


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _contents(value: Any, kind: str) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    arrays: dict[str, np.ndarray] = {}
    manifest = json.dumps({"format_version": FORMAT_VERSION, "kind": kind, "content": _encode(value, "", arrays)})
    return arrays, {"fepipe_manifest": manifest, "fepipe_manifest_crc32": str(zlib.crc32(manifest.encode()))}


def to_bytes(value: Any, kind: str) -> bytes:
    from safetensors.numpy import save

    return save(*_contents(value, kind))


def from_bytes(content: bytes) -> Any:
    """Read what `to_bytes` gave, which has come from another process and not from a file."""
    from safetensors.numpy import load

    header = json.loads(content[8:][: int.from_bytes(content[:8], "little")])
    tensors = SimpleNamespace(get_tensor=load(content).__getitem__)
    return _decode(json.loads(header["__metadata__"]["fepipe_manifest"])["content"], tensors)


def save(path: PathLike, value: Any, kind: str) -> None:
    """Write the file whole, or leave what was there."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    arrays, metadata = _contents(value, kind)
    try:
        with replacing(path) as temporary:
            temporary.touch()
            permissions = temporary.stat().st_mode
            save_file(arrays, temporary, metadata)
            temporary.chmod(permissions)  # The library makes its files readable by their owner alone.
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write the {kind} {path}: {error}. Earlier files are untouched.") from error


def load(path: PathLike, kind: str) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as tensors:
            metadata = tensors.metadata() or {}
            if "fepipe_manifest" not in metadata:
                raise ValueError("it has no fepipe manifest")
            if str(zlib.crc32(metadata["fepipe_manifest"].encode())) != metadata.get("fepipe_manifest_crc32"):
                raise ValueError("the checksum of its manifest does not match")
            manifest = json.loads(metadata["fepipe_manifest"])
            if manifest["format_version"] > FORMAT_VERSION:
                raise NewerFormatError(
                    f"{path} has format version {manifest['format_version']}, and this fepipe reads up to "
                    f"{FORMAT_VERSION}. Upgrade fepipe to open it."
                )
            if manifest["kind"] != kind:
                raise ValueError(f"it holds a {manifest['kind']}")
            return _decode(manifest["content"], tensors)
    except FileNotFoundError:
        raise CheckpointError(f"There is no {kind} at {path}.") from None
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged, or is not a fepipe {kind}: {error}.") from error
