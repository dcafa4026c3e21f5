"""TensorFlow's own profiler, read out by kernel."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tensorflow as tf

from fepipe.backends._tensorflow._internals import of_tensorflow

_Space = of_tensorflow("tensorflow.tsl.profiler.protobuf.xplane_pb2", "XSpace")


@contextmanager
def kernel_times(rows: list[tuple[str, int, float]]) -> Iterator[None]:
    """Fill `rows` with each kernel's name, calls and own seconds, when the block ends."""
    durations: defaultdict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            yield
        spaces = [_Space.FromString(path.read_bytes()) for path in Path(folder).rglob("*.xplane.pb")]
    for plane in (plane for space in spaces for plane in space.planes):
        for event in (event for line in plane.lines for event in line.events):
            # A kernel's event is called "node:Type", and the runtime's own have "::" or no colon.
            if match := re.fullmatch(r"[^:]+:(\w+)", plane.event_metadata[event.metadata_id].name):
                durations[match[1]].append(event.duration_ps / 1e12)
    rows += [(name, len(seconds), sum(seconds)) for name, seconds in durations.items()]
