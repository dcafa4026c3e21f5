"""Compare the gradients that a framework computes with central differences, in float64."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from fepipe._core import checks
from fepipe._core.generators import RandomGenerators
from fepipe._core.stateful import preserved
from fepipe._core.users_code import users_line
from fepipe._core.values import Keys, batch_length, is_floats, leaves, map_leaves
from fepipe._instrument._events import Subscriber
from fepipe._instrument._instrumentation import Instrumentation
from fepipe._instrument._tensors import places
from fepipe.backends._hooks import Primitive
from fepipe.backends._protocol import Backend, Model, Tensor
from fepipe.backends._registry import backend_of_model, framework_tensors, get_backend, is_model
from fepipe.backends._stateful import RunningModels
from fepipe.debug._arguments import arguments_for
from fepipe.debug._looks import values_of
from fepipe.errors import ConfigError
from fepipe.ops._op import Op
from fepipe.ops._runner import lone_node, run_ops
from fepipe.ops.tensorop._base import StepState, TensorOp

Index = tuple[int, ...]
# Takes the inputs by name and the tape, and returns the results by name.
Runner = Callable[[Keys, object], Keys]


@dataclass(frozen=True)
class GradientCheck:
    """The outcome, which is true if it passed, and the worst derivative: d output[output_index] / d input[index].

    Attributes:
        input: "input 0" and so on, an op's key, or the name of a weight.
        checked: how many elements of inputs and weights were varied, out of `total`.
        note: why a failure may not be the gradient's fault.
    """

    passed: bool
    input: str
    index: Index
    output: str
    output_index: Index
    analytic: float
    numerical: float
    checked: int
    total: int
    note: str = ""

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        def element(name: str, index: Index) -> str:
            return f"{name}{list(index) if index else ''}"

        return (
            f"The gradients {'agree' if self.passed else 'DISAGREE'}; {self.checked} of {self.total} elements were "
            f"varied. The worst is d {element(self.output, self.output_index)} / d {element(self.input, self.index)}:\n"
            f"  analytic   {self.analytic:.8g}\n  numerical  {self.numerical:.8g}\n{self.note}"
        ).rstrip()


class _Rounding(Subscriber):
    """Notes the first primitive that gives up float64."""

    note = ""

    def __init__(self, backend: Backend) -> None:
        self._dtype = backend.tensors.dtype

    def on_primitive(self, call: Primitive) -> None:
        given, made = ({self._dtype(tensor) for _, tensor in side} for side in (call.inputs, call.outputs))
        if not self.note and "float64" in given and made and "float64" not in made:
            self.note = f"A {call.name} at {users_line()} rounds to {min(made)}, which may spoil the numerical value."


class _Function:
    """Float outputs as a function of float arrays: the inputs, and the models' weights."""

    def __init__(self, backend: Backend, models: Sequence[Model], run: Runner, inputs: Keys) -> None:
        self._backend = backend
        self._models = models
        self._run = run
        self._inputs = map_leaves(_own_array, inputs)
        self._device = backend.devices.device_of(models[0]) if models else None
        self.arrays = {name: leaf for name, leaf in _named_leaves(self._inputs).items() if is_floats(leaf)}
        self._weights: dict[str, Tensor] = {}
        for model in models:
            trainable = set(map(id, backend.models.trainable(model)()))
            prefix = f"{model.model_name}." if len(models) > 1 else ""
            self._weights |= {prefix + k: v for k, v in backend.models.weights(model).items() if id(v) in trainable}
        self.arrays |= {name: np.array(values_of(weight)) for name, weight in self._weights.items()}

    @contextmanager
    def _running(self) -> Iterator[tuple[dict[str, Tensor], dict[str, Tensor], object]]:
        """Yield the outputs, the sources and the tape. Each run has the same buffers and random draws."""
        backend, tensors = self._backend, self._backend.tensors
        sources: dict[str, Tensor] = {}
        names = iter(_named_leaves(self._inputs))

        def as_tensor(leaf: object) -> object:
            name = next(names)
            tensor = backend.devices.to_device(leaf.copy(), self._device) if isinstance(leaf, np.ndarray) else leaf
            if not is_floats(leaf):
                return tensor
            tensors.watch(tensor, tape)
            sources[name] = tensor
            return backend.autodiff.copy(tensor)  # The function may write to it.

        with (
            preserved(RandomGenerators(), RunningModels(backend, self._models)),
            backend.autodiff.recording(True) as tape,
        ):
            results = _named_leaves(self._run(map_leaves(as_tensor, self._inputs), tape))
            outputs = {k: v for k, v in results.items() if tensors.is_tensor(v) and "float" in tensors.dtype(v)}
            if not outputs:
                raise ConfigError("There is nothing to differentiate: no float tensor was returned.")
            for name, output in outputs.items():
                if tensors.dtype(output) != "float64":
                    raise ConfigError(
                        f"{name} is {tensors.dtype(output)}, which is too coarse for finite differences. The inputs "
                        "are given in float64: take out the cast, or cast to the input's own dtype."
                    )
            yield outputs, sources | self._weights, tape

    def values(self) -> dict[str, np.ndarray]:
        with self._running() as (outputs, _, _):
            return {name: np.array(values_of(output)) for name, output in outputs.items()}

    def analytic(self, output: str, weighting: np.ndarray) -> dict[str, np.ndarray]:
        """Differentiate the weighted sum of one output."""
        tensors = self._backend.tensors
        with self._running() as (outputs, sources, tape):
            target = outputs[output] * tensors.constant(weighting, outputs[output])
            gradients = tensors.gradients(target, list(sources.values()), tape, False, False)
        return {
            name: np.zeros_like(self.arrays[name]) if gradient is None else values_of(gradient)
            for name, gradient in zip(sources, gradients, strict=True)
        }

    def numerical(self, source: str, index: Index, eps: float) -> dict[str, np.ndarray]:
        """Return the derivative of every output by one element."""
        array = self.arrays[source]

        def assign(value: float) -> None:
            array[index] = value
            if source in self._weights:
                self._backend.graphs.assign(self._weights[source], array.copy())

        centre = array[index]
        assign(centre + eps)
        above = self.values()
        assign(centre - eps)
        below = self.values()
        assign(centre)
        return {name: (above[name] - below[name]) / ((centre + eps) - (centre - eps)) for name in above}


def _own_array(value: object) -> object:
    value = values_of(value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    return np.array(value, np.float64 if value.dtype.kind == "f" else None)


def _named_leaves(values: Keys) -> Keys:
    return dict(zip((name for key in values for name in places(values[key], key)), leaves(values), strict=True))


def _backend_for(models: Sequence[Model], inputs: Sequence[object], name: str | None) -> Backend:
    if models:
        return backend_of_model(models[0])
    if tensors := next(filter(None, map(framework_tensors, leaves(inputs))), None):
        return get_backend(tensors.name)
    if name is None:
        raise ConfigError("Arrays do not tell the framework. Give tensors, or backend='torch' or 'tensorflow'.")
    return get_backend(name)


def run_op(op: Op, backend: Backend, training: bool, inputs: Keys, tape: object) -> Keys:
    """Run a TensorOp on the caller's own tape, and return its outputs still attached to the graph."""
    state = StepState(
        mode="train" if training else "eval", warmup=False, eager=True, req_grad=True, deferred={}, loss_weights={}
    )
    state.update(tape=tape, epoch=1, step=1, batch_size=batch_length(inputs))
    state.backend = backend
    state.is_dry_run = state.retain = True
    store = dict(inputs)
    run_ops([lone_node(op)], store, state)
    return {key: store[key] for key in op.outputs}


def _worst_output(
    function: _Function, source: str, index: Index, output: str, column: np.ndarray, weighting: np.ndarray
) -> Index:
    """Find, by halving, the element of the output whose derivative is furthest from the numerical one."""

    def error(part: np.ndarray) -> float:
        chosen = np.zeros(weighting.shape)
        chosen.flat[part] = weighting.flat[part]
        gap = function.analytic(output, chosen)[source][index] - (chosen * column).flat[part].sum()
        return float(np.nan_to_num(abs(gap), nan=np.inf))

    # On a tie, as when all agree, the elements that depend most on the input come first.
    part = np.argsort(-np.nan_to_num(np.abs(column), nan=np.inf), axis=None)
    while len(part) > 1:
        part = max(np.array_split(part, 2), key=error)
    return tuple(map(int, np.unravel_index(part[0], weighting.shape)))


def _compare(function: _Function, eps: float, rtol: float, atol: float, max_elements: int) -> GradientCheck:
    rng = np.random.default_rng(0)
    first, again = function.values(), function.values()
    for name, values in first.items():
        if not np.isfinite(values).all():
            raise ConfigError(f"{name} is not finite at these inputs. fepipe.debug.checked() finds where that starts.")
        if not np.allclose(values, again[name], rtol=1e-12, atol=0):
            raise ConfigError(f"{name} changes from run to run on the same inputs. Seed it, or reset its state.")
    # One backward pass checks a whole output. Unequal weights keep errors from cancelling, as they would in a softmax.
    weightings = {name: rng.uniform(0.5, 1.5, values.shape) for name, values in first.items() if values.size}
    analytic = {name: function.analytic(name, weighting) for name, weighting in weightings.items()}
    found = []
    for source, array in function.arrays.items():
        not_finite = sum(~np.isfinite(gradients[source]) for gradients in analytic.values())
        order = np.lexsort((rng.random(array.size), -np.ravel(not_finite)))
        for flat in order[:max_elements]:
            index = tuple(map(int, np.unravel_index(flat, array.shape)))
            columns = function.numerical(source, index, eps)
            for output, weighting in weightings.items():
                expected = float((weighting * columns[output]).sum())
                excess = abs(analytic[output][source][index] - expected) / (atol + rtol * abs(expected))
                found.append((np.nan_to_num(excess, nan=np.inf), source, index, output))
    if not found:
        raise ConfigError("There is nothing to vary: give an input that is a float array or tensor.")
    excess, source, index, output = max(found, key=lambda entry: entry[0])
    column = np.asarray(function.numerical(source, index, eps)[output])
    at = _worst_output(function, source, index, output, column, weightings[output])
    one = np.zeros(column.shape)
    one[at] = 1
    derivatives = float(function.analytic(output, one)[source][index]), float(column[at])
    counts = len(found) // len(weightings), sum(array.size for array in function.arrays.values())
    return GradientCheck(bool(excess <= 1), source, index, output, at, *derivatives, *counts)


def check_gradients(
    subject: Callable[..., object] | TensorOp,
    *inputs: object,
    eps: float = 1e-6,
    rtol: float = 1e-4,
    atol: float = 1e-6,
    max_elements: int = 32,
    training: bool = False,
    backend: str | None = None,
) -> GradientCheck:
    """Test a gradient against finite differences: `assert check_gradients(function, x, y)`.

    The result is true if the check passed. Printed, it shows the worst derivative. Inputs and weights are float64
    during the check. Weights, buffers and random state stay as they were.

    An input on a kink, such as ReLU at 0, fails. So does code that rounds to float32, and the result names that line.

    Args:
        subject: a function, a TensorOp, or a torch or Keras model, whose trainable weights are checked too.
        inputs: its arguments, or one value for each input key of an op. Float arrays and tensors are varied.
        eps: the step of the central differences.
        rtol: with `atol`, the tolerance: `abs(analytic - numerical) <= atol + rtol * abs(numerical)`. It applies to a
            randomly weighted sum of each output.
        max_elements: how many elements of each input and weight to vary: first those with a non-finite gradient, then a
            random choice with a fixed seed.
        training: the mode of a model or op. Dropout uses the same mask on every run.
        backend: "torch" or "tensorflow", needed only where there is neither a model nor a tensor.
    """
    limits = checks.number("eps", eps, 1e-12), checks.number("rtol", rtol, 0), checks.number("atol", atol, 1e-300)
    checks.whole_number("max_elements", max_elements)
    checks.flag("training", training)
    if isinstance(subject, TensorOp):
        models = sorted(subject.get_fe_models(), key=lambda model: model.model_name)
        names = list(dict.fromkeys(subject.inputs))
    elif callable(subject):
        models = [subject] if is_model(subject) else []
        names = [f"input {number}" for number in range(len(inputs))]
    else:
        raise ConfigError(f"check_gradients takes a function, a TensorOp or a model, but was given {subject!r}.")
    chosen = _backend_for(models, inputs, backend)
    if len(names) != len(inputs):
        raise ConfigError(f"{subject!r} reads {len(names)} keys, but {len(inputs)} values were given.")
    if isinstance(subject, TensorOp):
        subject.build_once(chosen.name, None)

    def run(given: Keys, tape: object) -> Keys:
        if isinstance(subject, TensorOp):
            return run_op(subject, chosen, training, given, tape)
        if models:
            args, kwargs = arguments_for(subject, list(given.values()))
            return {"output": chosen.models.forward(subject, args, kwargs, training, None)}
        return {"output": subject(*given.values())}

    with chosen.checks.in_float64(models):
        function = _Function(chosen, models, run, dict(zip(names, inputs, strict=True)))
        if result := _compare(function, *limits, max_elements):
            return result
        rounding = _Rounding(chosen)
        with Instrumentation(chosen).subscribe(rounding):
            function.values()
        return replace(result, note=rounding.note)
