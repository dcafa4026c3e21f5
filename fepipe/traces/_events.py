"""TensorBoard's event files: protocol buffers, each framed by its length and checksums.

The numbers are those of the fields in TensorBoard's event.proto, summary.proto, tensor.proto and graph.proto.
"""

import functools
import struct
import time
from collections.abc import Iterable, Sequence

import numpy as np

_BINS = 30
_DT_STRING = 7


@functools.cache
def _crc_table() -> list[int]:
    def shifted(value: int, _: int) -> int:
        return value >> 1 ^ (0x82F63B78 if value & 1 else 0)

    return [functools.reduce(shifted, range(8), byte) for byte in range(256)]


def _checksum(content: bytes) -> bytes:
    """Return the masked CRC-32C."""
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in content:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, value: int | float | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    if isinstance(value, float):
        return _varint(number << 3 | 1) + struct.pack("<d", value)
    content = value.encode(errors="backslashreplace") if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _event(step: int, content: bytes) -> bytes:
    event = _field(1, time.time()) + _field(2, step) + content
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def header() -> bytes:
    return _event(0, _field(3, "brain.Event:2"))


def graph(nodes: Iterable[tuple[str, str, Sequence[str]]]) -> bytes:
    """Each node is a name, a kind, and the names of the nodes that feed it."""
    encoded = (_field(1, name) + _field(2, kind) + b"".join(_field(3, n) for n in feeds) for name, kind, feeds in nodes)
    return _event(0, _field(4, b"".join(_field(1, node) for node in encoded)))


def summary(step: int, values: Iterable[bytes]) -> bytes:
    """Take what the functions below return."""
    return _event(step, _field(5, b"".join(_field(1, value) for value in values)))


def scalar(tag: str, value: float) -> bytes:
    with np.errstate(over="ignore"):
        return _field(1, tag) + _varint(2 << 3 | 5) + np.array(value).astype("<f4").tobytes()


def text(tag: str, content: str) -> bytes:
    as_code = "\n".join(f"    {line}" for line in content.splitlines())  # TensorBoard reads text as Markdown.
    tensor = _field(1, _DT_STRING) + _field(2, b"") + _field(8, as_code)
    return _field(1, tag) + _field(8, tensor) + _field(9, _field(1, _field(1, "text")))


def image(tag: str, png: bytes) -> bytes:
    width, height = struct.unpack(">II", png[16:24])
    return _field(1, tag) + _field(4, _field(1, height) + _field(2, width) + _field(4, png))


def histogram(tag: str, values: np.ndarray) -> bytes:
    """`values` are finite, and there is at least one."""
    values = values.astype(np.float64)
    edges = np.linspace(values.min(), values.max(), _BINS + 1)
    counts = np.histogram(values, edges)[0]
    figures = (edges[0], edges[-1], values.size, values.sum(), np.square(values).sum())
    content = b"".join(_field(number, float(figure)) for number, figure in enumerate(figures, 1))
    buckets = _field(6, edges[1:].astype("<f8").tobytes()) + _field(7, counts.astype("<f8").tobytes())
    return _field(1, tag) + _field(5, content + buckets)
