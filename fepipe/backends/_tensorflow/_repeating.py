"""Repeat an eager step as a graph of the same kernels. An eager step of a small model is nearly all Python."""

import dis
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any

import tensorflow as tf

from fepipe._core.files import is_library_file
from fepipe._core.values import Keys, leaves, map_leaves
from fepipe.backends._protocol import Tensor
from fepipe.backends._python_state import PythonState
from fepipe.backends._tensorflow._primitives import UNREPLAYABLE
from fepipe.backends._tensorflow._unknown_sizes import reads_of_unknown_sizes

_STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR"}
_EFFECTS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "popleft", "setattr"}
_EFFECTS |= {"next", "print", "write", "executing_eagerly"}


def _may_have_effects(code: CodeType) -> bool:
    """Tell whether a user's function may do something in Python, which a graph would leave out."""
    return not _EFFECTS.isdisjoint(code.co_names) or any(
        each.opname in _STORES or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for each in dis.get_instructions(code)
    )


def _specs(inputs: Keys) -> Keys:
    return {key: [(leaf.dtype, leaf.shape) for leaf in leaves(value)] for key, value in inputs.items()}


class Repeated:
    """The first step is eager, and shows whether a graph would do the same. If in doubt, all stay eager."""

    def __init__(self, step: Callable[[Keys, Tensor], Any], state: PythonState) -> None:
        self._step = step
        self._state = state
        self._may_trace: bool | None = None
        self._graph: Callable[..., Any] | None = None

    def __call__(self, inputs: Keys, counters: Tensor) -> Any:
        if self._may_trace is None:
            return self._watched(inputs, counters)
        if self._may_trace:
            self._may_trace = False
            with suppress(Exception):
                self._trace(inputs, counters)
        if self._graph is not None and _specs(inputs) == self._specs:
            # Grappler would fuse and reorder, which changes the last bits.
            before = tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer", False)
            tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
            try:
                with suppress(tf.errors.OpError):  # The eager step raises it again, and names the op.
                    return self._graph(*leaves(inputs), counters)
            finally:
                tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": before})
        return self._step(inputs, counters)

    def _watched(self, inputs: Keys, counters: Tensor) -> Any:
        self._may_trace = False
        if sys.gettrace() is not None or tf.config.functions_run_eagerly():  # A debugger or a tool is looking.
            return self._step(inputs, counters)
        ran: dict[int, tuple[CodeType, str | None]] = {}
        with self._state.changes() as changes:
            sys.settrace(lambda at, *_: ran.__setitem__(id(at.f_code), (at.f_code, at.f_globals.get("__file__"))))
            try:
                result = self._step(inputs, counters)
            finally:
                sys.settrace(None)
        # Generated code, such as a dataclass's, has no file of its own and counts as its module's.
        users = (code for code, file in ran.values() if not is_library_file(file or code.co_filename))
        self._may_trace = not changes and not any(map(_may_have_effects, users))
        return result

    def _trace(self, inputs: Keys, counters: Tensor) -> None:
        def flat_step(*tensors: Tensor) -> Any:
            given = iter(tensors)
            return self._step(map_leaves(lambda _: next(given), inputs), tensors[-1])

        self._specs = _specs(inputs)
        with reads_of_unknown_sizes() as readers:
            graph = tf.function(flat_step, autograph=False).get_concrete_function(*leaves(inputs), counters)
        whole = graph.graph.as_graph_def()
        nodes = [*whole.node, *(node for function in whole.library.function for node in function.node_def)]
        if not readers and not any(UNREPLAYABLE.fullmatch(node.op) for node in nodes):
            self._graph = graph
