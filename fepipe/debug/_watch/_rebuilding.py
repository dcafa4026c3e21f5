"""Make an Estimator out of a recorded step, on copies of the script's models, so that fepipe's tools can try it."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import Any

import numpy as np

from fepipe._core.generators import RandomGenerators, private_generators
from fepipe._core.stateful import preserved
from fepipe._core.users_code import users_classes
from fepipe._core.values import Keys
from fepipe._estimator._estimator import Estimator
from fepipe._network._network import Network
from fepipe._pipeline._pipeline import Pipeline
from fepipe.backends._built import attach
from fepipe.backends._programs import Call, IncompleteError, Value, calls_behind, outside_values, run_calls
from fepipe.backends._protocol import Backend, Model, Optimizer, Tensor
from fepipe.backends._stateful import RunningModels
from fepipe.debug._check._attributes import UsersAttributes, UsersClosures, UsersGlobals
from fepipe.debug._check._own_loop import as_if_built
from fepipe.debug._check._registry import NotRunError
from fepipe.debug._watch._parts import is_data, keys_of, parts_of
from fepipe.debug._watch._wording import OWN_CODE
from fepipe.ops._op import State
from fepipe.ops.tensorop import TensorOp, UpdateOp
from fepipe.ops.tensorop._base import OpOfModel

TIME_IS_UP = "the time limit for the checks was reached"
_MOST_MODEL_CALLS = 64


class _Part(OpOfModel):
    """Runs some of the step's calls."""

    def __init__(self, step: "CopiedStep", calls: list[Call], given: list[Value], made: list[Value]) -> None:
        super().__init__([step.keys[value] for value in given], [step.keys[value] for value in made])
        self.model = step.model if any(call.kind == "model" for call in calls) else None
        # What comes after the last call on a batch only scales a number, often in a library.
        on_batches = [call for call in calls if any(value.shape for value in call.inputs or ())]
        self.declared_at = (on_batches or calls)[-1].source or self.declared_at
        self._step, self._calls, self._given, self._made = step, calls, given, made

    def forward(self, data: list[Tensor], state: State) -> list[Tensor]:
        tensors = dict(zip(self._given, data, strict=True))
        self._step.compute(self._calls, tensors, state["mode"] != "train")
        return [tensors[value] for value in self._made]


class _Total(TensorOp):
    def __init__(self, inputs: list[str], output: str, factor: int) -> None:
        super().__init__(inputs, output)
        self._factor = factor

    def forward(self, data: list[Tensor], state: State) -> Tensor:
        return sum(state.backend.tensors.reduce("sum", each, None, False) for each in data) * self._factor  # type: ignore[attr-defined]


class Batches:
    def __init__(self, batches: Sequence[Keys]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Keys]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)


def _called(name: str, base: type[Any], **attributes: object) -> Any:
    """Messages name an op by its class, so each gets one with the name of the script's own layer or function."""
    return type(name, (base,), {"__module__": __name__, **attributes})


def batch_of(backend: Backend, losses: Sequence[Value]) -> list[np.ndarray]:
    """Return the data that goes into a step, in the order of `CopiedStep.batch_keys`."""
    data = filter(is_data, outside_values(calls_behind(losses)))
    return [np.array(backend.tensors.to_numpy(value.tensor)) for value in data]


class CopiedStep:
    """The calls that lead to some losses, with copies of their layers and weights as they are now.

    Args:
        losses: from `copy_of`.
        names: the script's, for layers and weights by their id.

    Attributes:
        model: the one layer with weights, or else a holder of all.
        deadline: after this moment of `time.monotonic`, running it raises NotRunError.
        draws_again: each call makes the draws that it made in the script.
    """

    def __init__(
        self, backend: Backend, losses: Sequence[Value], optimizer: Optimizer, names: Mapping[int, str]
    ) -> None:
        self._backend = backend
        self.losses = losses
        self.calls = calls_behind(losses)
        self.deadline = np.inf
        self.draws_again = False
        outside = outside_values(self.calls)
        self._data = list(filter(is_data, outside))
        if not (models := [call for call in self.calls if call.kind == "model"]):
            raise IncompleteError("the loss is not computed from the result of a layer with weights")
        if len(models) > _MOST_MODEL_CALLS:
            raise IncompleteError(f"a step calls its models over {_MOST_MODEL_CALLS} times")
        if not self._data:
            raise IncompleteError("the model is given no tensors, but objects of another kind")
        self._parts = parts_of(self.calls, losses)
        self.keys = keys_of(self._parts, losses, names)
        self.batch_keys = [self.keys[value] for value in self._data]
        layers = {id(call.function): call.function for call in self.calls if call.is_layer}
        weights = {id(value.tensor): value.tensor for value in outside if value.is_weight}
        self._originals = list(layers.values())
        *copies, self.optimizer, frames = backend.loops.copies(
            [*layers.values(), *weights.values(), optimizer, [call.arguments for call in self.calls]]
        )
        for call, frame in zip(self.calls, frames, strict=True):
            call.arguments = frame  # It may hold objects that a layer writes to, such as a cache.
        self._copies = dict(zip([*layers, *weights], copies, strict=True))
        self.model = self._as_one([id(call.function) for call in models], weights, names)

    def _as_one(self, models: Sequence[int], weights: Collection[int], names: Mapping[int, str]) -> Model:
        inner = {id(part) for key in models for part in self._parts_within(self._copies[key])}
        outermost = [key for key in dict.fromkeys([*models, *weights]) if id(self._copies[key]) not in inner]
        named: dict[str, Any] = {}
        for key in outermost:
            own = names.get(key) or type(self._copies[key]).__name__
            free = next(name for name in (own, *(f"{own}_{n}" for n in range(2, len(named) + 3))) if name not in named)
            named[free] = self._copies[key]
        name, model = next(iter(named.items())) if len(named) == 1 else ("the model", None)
        if model is None or self._backend.loops.NEEDS_HOLDER:
            model = self._backend.loops.as_one_model(named)
        attach(model, model_name=name)
        return model

    def _parts_within(self, layer: Model) -> list[object]:
        models = self._backend.models
        return [*(part for path, part in models.layers(layer).items() if path), *models.weights(layer).values()]

    def compute(self, calls: Sequence[Call], tensors: dict[Value, Tensor], evaluates: bool = False) -> None:
        if time.monotonic() > self.deadline:
            raise NotRunError(TIME_IS_UP)
        loops = self._backend.loops

        def around(call: Call) -> AbstractContextManager[object]:
            if self.draws_again and call.random_state is not None:
                self._backend.state.set_random_state(call.random_state)
            return loops.evaluating(self._copies[id(call.function)]) if evaluates and call.is_layer else nullcontext()

        for value in outside_values(calls):
            given = tensors.get(value, value.tensor)
            tensors[value] = self._copies[id(given)] if value.is_weight else loops.as_input(given, value)
        try:
            run_calls(calls, tensors, self._copies, around)
        except Exception as error:
            if type(error).__module__.startswith("fepipe"):
                raise
            # The script itself will show whether it can run its own batches.
            raise NotRunError("the recorded step does not take the changes that the check makes") from error

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """The copies share their code with the script, and so its global variables."""
        backend = self._backend
        layers = [part for layer in self._originals for part in backend.models.layers(layer).values()]
        classes = {cls for layer in layers for cls in users_classes(type(layer))}
        closures = UsersClosures(method for cls in classes for method in vars(cls).values())
        parts = RandomGenerators(private_generators(self._originals)), UsersGlobals(layers), closures
        with ExitStack() as stack:
            stack.callback(backend.state.set_random_state, backend.state.random_state())
            with preserved(*parts), backend.loops.aside(), backend.loops.without_other_ranks():
                yield

    def losses_again(self) -> list[float]:
        """Run the step with the script's own draws."""
        backend = self._backend
        tensors = {value: backend.autodiff.copy(value.tensor) for value in self._data}
        notes = UsersAttributes(backend.models.layers(self.model).values())
        self.draws_again = True
        with preserved(notes, RunningModels(backend, [self.model])):
            self.compute(self.calls, tensors)
        self.draws_again = False
        return [float(backend.tensors.to_numpy(tensors[loss]).sum()) for loss in self.losses]

    @contextmanager
    def as_estimator(
        self, batches: Sequence[Sequence[np.ndarray]], update_source: str | None, factor: int = 1, **update: Any
    ) -> Iterator[Estimator]:
        """`factor` is the number of batches whose gradients add up, and `update` has arguments for the UpdateOp."""
        with as_if_built(self.model, self.optimizer, self._backend):
            ops: list[TensorOp] = []
            for calls, given, made in self._parts:
                kind = "forward" if calls[-1].kind == "model" else "tensorop"
                name = OWN_CODE if calls[-1].kind == "other" and not calls[-1].is_layer else calls[-1].name
                ops.append(_called(name, _Part, ACTIVITY_KIND=kind)(self, calls, given, made))
            keys = [self.keys[loss] for loss in self.losses]
            if len(keys) > 1 or factor > 1 or np.prod(self.losses[0].shape) > 1:
                total = f"total {keys[0]}"
                ops.append(_called(OWN_CODE, _Total)(keys, total, factor))
                ops[-1].declared_at = ops[-2].declared_at
                keys = [total]
            ops.append(_called(type(self.optimizer).__name__, UpdateOp)(self.model, keys[0], **update))
            ops[-1].declared_at = update_source or ops[-2].declared_at
            source = Batches([dict(zip(self.batch_keys, batch, strict=True)) for batch in batches])
            with closing(Pipeline(source, seed=0)) as pipeline:
                yield Estimator(pipeline, Network(ops), epochs=1)
