"""Run a step as a TensorFlow graph, traced as seldom as the data allows."""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from fepipe._core.blame import warn
from fepipe._core.draws import derive_key
from fepipe._core.values import Keys, leaves, map_leaves
from fepipe.backends._built import built
from fepipe.backends._protocol import Graphs, Model, Tensor
from fepipe.backends._python_state import PythonState
from fepipe.backends._settings import Settings
from fepipe.backends._shared import NeedsEagerError, UnsettledError
from fepipe.backends._tensorflow._devices import DEVICES
from fepipe.backends._tensorflow._internals import mask_of, move_global_seed_state, with_mask
from fepipe.backends._tensorflow._optimizers import parts
from fepipe.backends._tensorflow._shortcuts import constant, flat_caller, shape_key
from fepipe.backends._tensorflow._unknown_sizes import reads_of_unknown_sizes
from fepipe.errors import ConfigError

T = TypeVar("T")
_TRACES_BEFORE_WARNING = 5
_MOST_TRACES = 24
_MOST_KNOWN_FORMS = 4096
_STEPS_WORTH_A_TRACE = 10
# How many sizes a trace leaves open.
_ALL_FIXED, _BATCH_FIXED, _OPEN = range(3)


def _form(value: Tensor) -> Hashable:
    if isinstance(value, dict):
        return tuple((key, _form(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_form, value))
    return value.dtype, shape_key(value)


def _not_about_own_code(record: logging.LogRecord) -> bool:
    """AutoGraph complains of each function that it must leave as it is, which for fepipe's and Python's is fine."""
    subject = record.args[0] if isinstance(record.args, tuple) and record.args else None
    package = str(getattr(subject, "__module__", "")).partition(".")[0]
    return "AutoGraph" not in str(record.msg) or not (package == "fepipe" or package in sys.stdlib_module_names)


tf.get_logger().addFilter(_not_about_own_code)


class _StepGraph:
    """The batch axis is left open from the start, and any other axis from when its length first changes.

    Code that needs fixed sizes, or that branches in Python on a tensor, is noticed by its failure to trace, and then
    gets fixed sizes or AutoGraph. AutoGraph is not the default because it makes tracing slow and rewrites errors.
    A step that no graph gets right runs eagerly.
    """

    def __init__(self, step: Callable[..., Any], models: Sequence[Model], xla: bool, state: PythonState) -> None:
        self._step = step
        self._models = models
        self._xla = xla
        self._state = state
        self._settings: Settings | None = None
        # What tracing itself writes to, such as a count of calls, is no setting.
        self._written: dict[Hashable, Settings] = {}
        self._is_eager = False
        # The steps since a setting last changed, and how often in a row those have been too few.
        self._steps = self._wasted_traces = 0
        self._by_form: dict[Hashable, Callable[..., object]] = {}
        self._by_specs: list[tuple[Keys, Callable[..., object]]] = []
        self._openness = _OPEN
        self._autograph = False
        self._changes: Counter[str] = Counter()

    def __call__(self, inputs: Keys, counters: Tensor) -> Any:
        if self._settings is not None and (changes := self._settings.changes()):
            self._start_again(next(iter(changes.values())))
        if self._is_eager:
            return self._step(inputs, counters)
        self._steps += 1
        try:
            function = self._by_form[_form(inputs)]
        except (KeyError, AttributeError):
            function = None  # Tracing in here would chain this exception to the user's.
        if function is None:
            function = self._find(inputs, counters)
        return function(*leaves(inputs), counters)

    def _start_again(self, setting: str) -> None:
        self._wasted_traces = self._wasted_traces + 1 if self._steps < _STEPS_WORTH_A_TRACE else 0
        self._by_form = {}
        self._by_specs = []
        self._settings = None
        self._steps = 0
        if self._wasted_traces == _TRACES_BEFORE_WARNING:
            self._give_up(f"{setting} keeps changing. A keras.Variable works in a graph")

    def _give_up(self, reason: str) -> None:
        self._is_eager = True
        self._settings = None
        warn(f"This step runs eagerly, which is slower than a TensorFlow graph, because {reason}.")

    def _find(self, inputs: Keys, counters: Tensor) -> Callable[..., object]:
        for key, value in inputs.items():
            for leaf in leaves(value):
                if not tf.is_tensor(leaf):
                    raise ConfigError(
                        f"{key!r} holds a {type(leaf).__name__}, which cannot enter a TensorFlow graph. "
                        "Turn it into numbers in the Pipeline, or run with eager=True."
                    )
        exact = map_leaves(tf.TensorSpec.from_tensor, inputs)
        function = next((function for specs, function in self._by_specs if _fits(exact, specs)), None)
        if function is None and len(self._by_specs) >= _MOST_TRACES:
            function = self._flat_step(exact)
        elif function is None:
            restore = self._state.snapshot()
            try:
                function = self._trace(exact, counters)
            except NeedsEagerError as reason:
                function = self._flat_step(exact)
                restore()
                self._give_up(reason.args[0])
        if len(self._by_form) < _MOST_KNOWN_FORMS:
            self._by_form[_form(inputs)] = function
        return function

    def _trace(self, exact: Keys, counters: Tensor) -> Callable[..., object]:
        earlier = self._by_specs[-1][0] if self._by_specs else {}
        changed = [key for key in earlier if key in exact and not _fits(exact[key], earlier[key])]
        self._changes.update(changed)
        while True:
            specs = {key: _opened(spec, earlier.get(key), self._openness) for key, spec in exact.items()}
            try:
                with reads_of_unknown_sizes() as readers:
                    function = self._faithful(specs, counters)
            except (NeedsEagerError, UnsettledError):
                raise
            except Exception as error:
                if isinstance(error, tf.errors.OperatorNotAllowedInGraphError) and not self._autograph:
                    self._autograph = True
                elif self._openness > _ALL_FIXED:
                    self._openness -= 1
                else:
                    raise
            else:
                if not readers:
                    break
                if self._openness == _ALL_FIXED:
                    reader = readers[0]
                    raise NeedsEagerError(f"{reader} reads a size that depends on values. tf.shape works in a graph")
                self._openness -= 1
        self._by_specs.append((specs, function))
        if len(self._by_specs) == _TRACES_BEFORE_WARNING:
            cause = "" if self._openness == _OPEN else " An op needs fixed sizes: use tf.shape(x) rather than x.shape."
            warn(
                f"TensorFlow has traced this step {len(self._by_specs)} times, because the shape or dtype of "
                f"{', '.join(map(repr, self._changes))} keeps changing. Each trace takes time and memory, so "
                f"after {_MOST_TRACES} new shapes will run eagerly.{cause}"
            )
        return function

    def _flat_step(self, specs: Keys) -> Callable[..., Any]:
        def flat_step(*tensors: Tensor) -> Any:
            given = iter(tensors)
            return self._step(map_leaves(lambda _: next(given), specs), tensors[-1])

        return flat_step

    def _faithful(self, specs: Keys, counters: Tensor) -> Callable[..., object]:
        """What only the first trace does to Python's state, such as seeding a new layer, does no harm."""
        for _ in range(2):
            before = self._present_settings()
            with self._state.changes() as changes:
                function = self._concrete(specs, counters)
            if not changes:
                self._written |= dict.fromkeys(before.changes(), before)  # It keeps the ids in the keys taken.
                self._settings = self._present_settings()
                return function
        raise NeedsEagerError(changes[0])

    def _present_settings(self) -> Settings:
        found: list[object] = []
        for model in self._models:
            found += built(model).backend.models.layers(model).values()
            if self._state.trains and model.current_optimizer is not None:
                found += [model.current_optimizer, *parts(model.current_optimizer)]
        return self._state.settings(found, self._written)

    def _concrete(self, specs: Keys, counters: Tensor) -> Callable[..., object]:
        step = self._flat_step(specs)
        occasion = int(counters[1]), len(self._by_specs)

        def with_masks_beside(*tensors: Tensor) -> Any:
            """A mask hangs on its tensor in Python alone, so it leaves the graph as an output of its own."""
            _vary_seed(*occasion)
            outputs, report = step(*tensors)
            masks = {key: mask_of(value) for key, value in outputs.items() if mask_of(value) is not None}
            return outputs, report, masks

        function = tf.function(with_masks_beside, autograph=self._autograph, jit_compile=self._xla)
        call = flat_caller(function.get_concrete_function(*leaves(specs), tf.TensorSpec.from_tensor(counters)))

        def run(*tensors: Tensor) -> Any:
            outputs, report, masks = call(*tensors)
            for key, mask in masks.items():
                with_mask(outputs[key], mask)
            return outputs, report

        return run


def _vary_seed(step: int, earlier_traces: int) -> None:
    """Under a global seed, `tf.random` begins the same numbers again in each new graph."""
    graph = tf.compat.v1.get_default_graph()
    if graph.seed is not None and (step > 1 or earlier_traces):
        graph.seed = derive_key(int(graph.seed), step, earlier_traces) % 2**31


def _fits(exact: object, specs: object) -> bool:
    own, other = leaves(exact), leaves(specs)
    return len(own) == len(other) and all(one.is_subtype_of(two) for one, two in zip(own, other, strict=True))


def _opened(exact: Any, earlier: Any, openness: int) -> Tensor:
    def open_one(spec: tf.TensorSpec) -> tf.TensorSpec:
        before = next(previous, spec)
        if openness == _ALL_FIXED or not spec.shape.rank:
            return spec
        shape = spec.shape.most_specific_compatible_shape(before.shape)
        rest = (spec.shape if shape.rank is None else shape)[1:]
        return tf.TensorSpec([None if openness == _OPEN else spec.shape[0], *rest], spec.dtype)

    previous = iter(() if earlier is None else leaves(earlier))
    return map_leaves(open_one, exact)


class TensorflowGraphs(Graphs):
    def branch(self, condition: Tensor, if_true: Callable[[], object], if_false: Callable[[], object]) -> None:
        if isinstance(condition, bool) or tf.executing_eagerly():
            super().branch(condition, if_true, if_false)
        else:  # A graph's branches must return the same structure, so their results are dropped.
            tf.cond(condition, lambda: (if_true(), ())[1], lambda: (if_false(), ())[1])

    def variable(self, value: np.ndarray, device: object) -> Tensor:
        with tf.init_scope(), DEVICES.on_device(device):
            return tf.Variable(value, trainable=False)

    def assign(self, variable: Tensor, value: object) -> None:
        variable.assign(tf.cast(value, variable.dtype))

    def clear(self, variable: Tensor) -> None:
        variable.assign(tf.zeros_like(variable))

    def compile(
        self, step: Callable[..., T], models: Sequence[Model], optimise: bool, state: PythonState
    ) -> Callable[..., T] | None:
        if optimise and models:
            move_global_seed_state(str(built(models[0]).device))
        return _StepGraph(step, models, optimise, state)

    def counters(self, *numbers: int) -> Tensor:
        return constant(np.array(numbers, np.int32))
