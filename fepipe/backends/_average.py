"""An exponential moving average of a model's weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from fepipe._core.stateful import Restore, StateDict, preserved
from fepipe.backends._built import built
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._stateful import RunningModels, Variables
from fepipe.backends._stored import uncompiled, values_of
from fepipe.errors import CheckpointError


class WeightAverage:
    """It has a copy only of weights that have been trainable. Any other is its own average."""

    def __init__(self, model: Model, decay: float) -> None:
        self._model = model
        self._backend = built(model).backend
        self._decay = decay
        self._updates = 0
        # By name: each weight and its average.
        self._pairs: dict[str, tuple[Tensor, Tensor]] = {}
        self._seen: set[int] = set()
        self._move: Callable[[], object] | None = None
        self._restore_own: Restore | None = None

    @property
    def is_shown(self) -> bool:
        """Whether the model holds the average in place of its own weights."""
        return self._restore_own is not None

    def _weights(self) -> dict[str, Tensor]:
        return {uncompiled(name): weight for name, weight in self._backend.models.weights(self._model).items()}

    def _values(self, weight: Tensor) -> np.ndarray:
        tensors = self._backend.tensors
        return tensors.to_numpy(tensors.cast(weight, "float32") if "float16" in tensors.dtype(weight) else weight)

    def _add(self, name: str, weight: Tensor, values: object) -> None:
        """In 16 bits, the small steps of an average would all be rounded away."""
        dtype = self._backend.tensors.dtype(weight)
        graphs = self._backend.graphs
        average = graphs.zeros_like(weight, "float32" if "float16" in dtype else dtype, built(self._model).device)
        graphs.assign(average, values)
        self._pairs[name] = weight, average
        self._seen.add(id(weight))
        self._move = None

    def include_trainable(self) -> None:
        """Call it before a step, since a weight that has just been unfrozen has been its own average until then."""
        if new := set(map(id, self._backend.models.trainable(self._model)())) - self._seen:
            self._seen |= new
            for name, weight in self._weights().items():
                if id(weight) in new:
                    self._add(name, weight, weight)

    def update(self) -> None:
        """The first one copies the weights."""
        if self._updates == 0:
            for weight, average in self._pairs.values():
                self._backend.graphs.assign(average, weight)
        elif self._pairs:
            if self._move is None:
                weights, averages = zip(*self._pairs.values(), strict=True)
                self._move = self._backend.optimizers.averaging(averages, weights, self._decay)
            self._move()
        self._updates += 1

    @contextmanager
    def _unmerged(self) -> Iterator[None]:
        """Outside training mode, a layer may have merged some of its weights into others, as loralib's do."""
        with preserved(RunningModels(self._backend, [self._model])):
            self._backend.models.set_training(self._model, True)
            yield

    def show(self, wanted: bool) -> None:
        """Put the average in the model, or its own weights back."""
        if wanted == self.is_shown or not self._pairs:
            return
        with self._unmerged():
            if self._restore_own is not None:
                self._restore_own()
                self._restore_own = None
                return
            self._restore_own = Variables(self._backend, [weight for weight, _ in self._pairs.values()]).snapshot()
            for weight, average in self._pairs.values():
                self._backend.graphs.assign(weight, average)

    def is_intact(self) -> bool:
        """Tell whether the model still holds the average that it was shown."""
        tensors, live = self._backend.tensors, self._weights()

        def holds(weight: Tensor, average: Tensor) -> bool:
            return np.array_equal(self._values(weight), self._values(tensors.cast(average, tensors.dtype(weight))))

        return self.is_shown and all(live.get(name) is pair[0] and holds(*pair) for name, pair in self._pairs.items())

    def state_dict(self) -> StateDict:
        averages = {name: values_of(average).copy() for name, (_, average) in self._pairs.items()}
        return {"updates": self._updates, "averages": averages}

    def load_state_dict(self, state: StateDict) -> None:
        """Only a new one can load."""
        averages: Mapping[str, np.ndarray] = state["averages"]
        weights = self._weights()
        for name, values in averages.items():
            if name not in weights or tuple(weights[name].shape) != values.shape:
                raise CheckpointError(f"The saved average of {name!r} does not fit {self._model.model_name!r}.")
            self._add(name, weights[name], values)
        self._updates = state["updates"]
