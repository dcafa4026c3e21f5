"""Run a step as a TensorFlow graph, traced as seldom as the data allows."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fepipe._core.blame import warn
from fepipe._core.values import leaves, map_leaves
from fepipe.errors import ConfigError, FepipeError

_TRACES_BEFORE_WARNING = 5
_MOST_KNOWN_FORMS = 4096


def _form(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple((key, _form(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_form, value))
    return value.dtype, value.shape


class Graph:
    """The batch axis is left open from the start, and any other axis from when its length first changes.

    Code that needs fixed sizes, or that branches in Python on a tensor, is noticed by its failure to trace, and then
    gets fixed sizes or AutoGraph. AutoGraph is not the default because it makes tracing slow and rewrites errors.
    """

    def __init__(self, step: Callable[..., Any], xla: bool) -> None:
        self._step, self._xla = step, xla
        self._by_form: dict[Any, Any] = {}
        self._by_specs: list[tuple[Any, Any]] = []
        self._open_sizes, self._autograph = True, False
        self._changes: Counter[str] = Counter()

    def __call__(self, inputs: dict[str, Any], counters: Any) -> Any:
        try:
            function = self._by_form[_form(inputs)]
        except (KeyError, AttributeError):
            function = self._find(inputs, counters)
        return function(*leaves(inputs), counters)

    def _find(self, inputs: dict[str, Any], counters: Any) -> Any:
        for key, value in inputs.items():
            for leaf in leaves(value):
                if not tf.is_tensor(leaf):
                    raise ConfigError(
                        f"{key!r} holds a {type(leaf).__name__}, which cannot enter a TensorFlow graph. "
                        "Turn it into numbers in the Pipeline, or run with eager=True."
                    )
        exact = map_leaves(tf.TensorSpec.from_tensor, inputs)
        function = next((function for specs, function in self._by_specs if _fits(exact, specs)), None)
        if function is None:
            function = self._trace(inputs, exact, counters)
        if len(self._by_form) < _MOST_KNOWN_FORMS:
            self._by_form[_form(inputs)] = function
        return function

    def _trace(self, inputs: dict[str, Any], exact: dict[str, Any], counters: Any) -> Any:
        earlier = self._by_specs[-1][0] if self._by_specs else {}
        changed = [key for key in earlier if key in exact and not _fits(exact[key], earlier[key])]
        self._changes.update(changed)
        while True:
            specs = {k: _opened(spec, earlier.get(k)) for k, spec in exact.items()} if self._open_sizes else exact
            try:
                function = self._concrete(specs, counters)
                break
            except FepipeError:
                raise
            except Exception as error:
                if isinstance(error, tf.errors.OperatorNotAllowedInGraphError) and not self._autograph:
                    self._autograph = True
                elif self._open_sizes:
                    self._open_sizes = False
                else:
                    raise
        self._by_specs.append((specs, function))
        if len(self._by_specs) == _TRACES_BEFORE_WARNING:
            cause = "" if self._open_sizes else " An op needs fixed sizes: use tf.shape(x) rather than x.shape."
            warn(
                f"TensorFlow has traced this step {len(self._by_specs)} times, because the shape or dtype of "
                f"{', '.join(map(repr, self._changes))} keeps changing. Each trace takes time and memory.{cause}"
            )
        return function

    def _concrete(self, specs: dict[str, Any], counters: Any) -> Any:
        def flat_step(*tensors: Any) -> Any:
            given = iter(tensors)
            return self._step(map_leaves(lambda _: next(given), specs), tensors[-1])

        function = tf.function(flat_step, autograph=self._autograph, jit_compile=self._xla)
        return function.get_concrete_function(*leaves(specs), tf.TensorSpec.from_tensor(counters))


def _fits(exact: Any, specs: Any) -> bool:
    own, other = leaves(exact), leaves(specs)
    return len(own) == len(other) and all(one.is_subtype_of(two) for one, two in zip(own, other, strict=True))


def _opened(exact: Any, earlier: Any) -> Any:
    def open_one(spec: tf.TensorSpec) -> tf.TensorSpec:
        before = next(previous, spec)
        shape = (
            spec.shape
            if before.shape.rank != spec.shape.rank
            else spec.shape.most_specific_compatible_shape(before.shape)
        )
        return tf.TensorSpec([None, *shape[1:]] if shape.rank else [], spec.dtype)

    previous = iter(() if earlier is None else leaves(earlier))
    return map_leaves(open_one, exact)
