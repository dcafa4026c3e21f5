"""Print the ops and layers of a run as they go by."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TextIO

import numpy as np

from fepipe._core import checks
from fepipe._core.hooks import EXTRA_TRACES
from fepipe._core.values import leaves
from fepipe._estimator._data import Data
from fepipe._estimator._trace import Trace
from fepipe._instrument._events import OpEvent, Subscriber, TensorEvent
from fepipe._instrument._instrumentation import tapping
from fepipe._instrument._tensors import places
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._registry import tensors_of
from fepipe.debug._looks import keys_at, statistics, values_of
from fepipe.errors import ConfigError

_ANNOUNCEMENTS = {"update": "update", "graph": "graph (fit(eager=True) shows the ops in it)"}


@dataclass
class _Printer(Subscriber):
    _level: int
    _file: TextIO | None
    _depth: int = 0

    def _say(self, text: str) -> None:
        print(textwrap.indent(text, "  " * self._depth), file=self._file, flush=True)

    def _show(self, label: str, value: object) -> None:
        if self._level == 1 or not tensors_of(value).has_value(value):
            self._say(label)
            return
        self._say(f"{label}  {statistics(value)}")
        if self._level == 3:
            text = np.array2string(np.asarray(values_of(value)), precision=4, threshold=100)
            self._say(textwrap.indent(text, "    "))

    def print_output(self, event: TensorEvent, tensor: Tensor) -> None:
        self._show(f"forward  {event} ({type(event.layer).__name__})", tensor)

    def print_gradient(self, event: TensorEvent, gradient: Tensor) -> None:
        self._show(f"backward {event} ({type(event.layer).__name__})", gradient)

    def _show_keys(self, label: str, event: OpEvent, keys: Sequence[str]) -> None:
        if self._level > 1:
            for key, whole in keys_at(event, keys).items():
                for place, value in zip(places(whole), leaves(whole), strict=True):
                    self._show(f"{label} {key}{place}", value)

    @contextmanager
    def around_op(self, event: OpEvent) -> Iterator[None]:
        if event.node is None:
            if event.activity.kind in _ANNOUNCEMENTS:
                self._say(_ANNOUNCEMENTS[event.activity.kind])
            yield
            return
        self._say(f"op {event.activity.name}")
        self._depth += 1
        try:
            self._show_keys("reads ", event, event.node.op.inputs)
            yield
            self._show_keys("writes", event, event.node.op.outputs)
        finally:
            self._depth -= 1


class _OpPrinting(Trace):
    """It joins each run that begins within the block."""

    def __init__(self, printer: _Printer, block: ExitStack) -> None:
        super().__init__()
        self._printer = printer
        self._block = block

    def on_begin(self, data: Data) -> None:
        self._block.enter_context(self.system.instrumentation.subscribe(self._printer))


@contextmanager
def trace_level(
    level: int, model: Model | Sequence[Model] | None = None, *, layers: object = None, file: TextIO | None = None
) -> Iterator[None]:
    """Print each layer as it runs, forward and backward: `with trace_level(2, model): ...`.

    A `fit` or `test` in the block also prints the Network's ops, from level 2 with the keys that they read and write.
    The Pipeline's ops, and the ops of `network.transform`, are not printed.

    Args:
        level: 1 prints names, 2 adds shapes and statistics, and 3 adds values. 0 prints nothing.
        model: a torch or Keras model, or a list of them. With None, only ops are printed.
        layers: names, patterns such as "encoder.*", classes or layers. None prints all.
        file: where to print, if not to standard output.
    """
    printer = _Printer(checks.whole_number("level", level, 0, 3), file)
    if model is None and layers is not None:
        raise ConfigError(f"layers={layers!r} needs the model that they are in: trace_level(level, model, layers=...).")
    with ExitStack() as block:
        if level:
            EXTRA_TRACES.append(lambda: [_OpPrinting(printer, block)])
            block.callback(EXTRA_TRACES.remove, EXTRA_TRACES[-1])
        if level and model is not None:
            block.enter_context(tapping(model, printer.print_output, printer.print_gradient, layers=layers))
        yield
