"""Make an Estimator, for a while, out of the parts of a user's own loop."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from fepipe._core.seeds import generators_kept, private_generators
from fepipe._core.values import leaves, map_leaves
from fepipe._estimator._estimator import Estimator
from fepipe._network._network import Network
from fepipe._pipeline._pipeline import Pipeline
from fepipe.backends._built import Built, attach
from fepipe.backends._conversion import to_numpy
from fepipe.backends._protocol import Model
from fepipe.backends._registry import adapter, backend_of_model
from fepipe.datasets import NumpyDataset
from fepipe.errors import ConfigError
from fepipe.ops._op import State
from fepipe.ops.tensorop import ModelOp, TensorOp, UpdateOp

_BATCH_SIZE = 32
_FORMS = "an iterable of (inputs, truth) batches, such as a DataLoader, or one pair of arrays"


def _named(batch: Any) -> dict[str, Any]:
    """Give each of several inputs a key of its own, so that the checks can tell them apart."""
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise ConfigError(f"batches must be {_FORMS}, but holds a {type(batch).__name__}.")
    *inputs, truth = batch
    given = inputs[0] if len(inputs) == 1 else inputs
    if isinstance(given, Mapping):
        return {**given, "y": truth}
    if isinstance(given, tuple | list):
        return {**{f"x{number}": value for number, value in enumerate(given)}, "y": truth}
    return {"x": given, "y": truth}


class _Batches:
    """Reads the user's batches once, so that an iterator will do."""

    def __init__(self, given: Iterable[Any]) -> None:
        self.given, self._unread, self._read = given, iter(given), list[dict[str, Any]]()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        yield from list(self._read)
        for batch in self._unread:
            self._read.append(_named(batch))
            yield self._read[-1]


def _source(batches: Any) -> tuple[Any, Any]:
    """Return what a Pipeline takes, and the first batch as it was given."""
    is_pair = isinstance(batches, tuple) and len(batches) == 2 and not isinstance(batches[1], tuple | list)
    if is_pair and all(hasattr(leaf, "shape") for leaf in leaves(batches)):
        return NumpyDataset(map_leaves(to_numpy, _named(batches))), batches
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise ConfigError(f"batches must be {_FORMS}, but is {type(batches).__name__}.")
    source = _Batches(batches)
    if (first := next(source._unread, None)) is None:
        raise ConfigError("batches is empty.")
    source._read.append(_named(first))
    return source, first


class Loss(TensorOp):
    def __init__(self, function: Any) -> None:
        super().__init__(("y_pred", "y"), "loss")
        self._function = function

    def forward(self, data: list[Any], state: State) -> Any:
        prediction, truth = data
        tensors = state.backend.tensors  # type: ignore[attr-defined]
        if tensors.is_tensor(prediction) and tensors.is_tensor(truth) and "float" in tensors.dtype(truth):
            truth = tensors.cast(truth, tensors.dtype(prediction))
        return self._function(prediction, truth)


@contextmanager
def as_estimator(model: Model, loss: Any, optimizer: Any, batches: Any, eval_batches: Any) -> Iterator[Estimator]:
    backend = backend_of_model(model)
    if getattr(model, "compiled", False):
        if batches is None and not callable(loss):
            loss, batches = None, loss
        loss, optimizer = loss or model.loss, optimizer or model.optimizer
    if missing := [
        name for name, part in (("loss", loss), ("optimizer", optimizer), ("batches", batches)) if part is None
    ]:
        raise ConfigError(
            f"check needs {' and '.join(missing)}: call check(model, loss, optimizer, batches), or give it an "
            "Estimator, or a compiled Keras model and batches."
        )
    with ExitStack() as stack:
        stack.enter_context(generators_kept(private_generators((batches, eval_batches), depth=3)))
        (train, first), evaluation = _source(batches), None if eval_batches is None else _source(eval_batches)[0]
        device = backend.device_of(model) or backend.device(None)
        settings = {"_fepipe": Built(backend.name, device, None), "loss_name": set(), "optimizer": optimizer}
        settings |= {"current_optimizer": optimizer, "model_name": getattr(model, "model_name", type(model).__name__)}
        for name in settings:
            if name in vars(model):
                stack.callback(attach, model, **{name: vars(model)[name]})
            else:
                stack.callback(object.__delattr__, model, name)
        attach(model, **settings)
        keys = [key for key in _named(first) if key != "y"]
        inputs: Any = {key: key for key in keys} if isinstance(first[0], Mapping) else keys if keys[1:] else keys[0]
        ops = [
            ModelOp(model, inputs, "y_pred", channels_last=False),
            Loss(adapter(backend, "checks").as_loss(loss)),
            UpdateOp(model, "loss"),
        ]
        size = _BATCH_SIZE if any(isinstance(each, NumpyDataset) for each in (train, evaluation)) else None
        yield Estimator(Pipeline(train, evaluation, batch_size=size, seed=0), Network(ops), epochs=1)
