"""Make an Estimator, for a while, out of the parts of a user's own loop."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from fepipe._core.blame import quoted
from fepipe._core.generators import RandomGenerators, private_generators
from fepipe._core.stateful import Attributes, preserved
from fepipe._core.users_code import users_line
from fepipe._core.values import Keys, leaves, map_leaves, take_rows
from fepipe._estimator._estimator import Estimator
from fepipe._network._network import Network
from fepipe._pipeline._pipeline import Pipeline
from fepipe.backends._built import Built, attach
from fepipe.backends._conversion import to_numpy
from fepipe.backends._protocol import Backend, Model, Optimizer, Tensor
from fepipe.backends._registry import backend_of_model
from fepipe.backends._shared import LAZY_SEED
from fepipe.datasets import NumpyDataset
from fepipe.debug._arguments import named_inputs
from fepipe.debug._check._results import entries_for_loss
from fepipe.errors import ConfigError
from fepipe.ops._op import State
from fepipe.ops.tensorop import LambdaOp, ModelOp, TensorOp, UpdateOp

_BATCH_SIZE = 32
_FORMS = "an iterable of (inputs, target) or dict batches, such as a DataLoader, or one pair of arrays"
_NEEDS_LOSS = "check needs loss, unless the model returns a dict with an entry 'loss'."
_WEIGHT = "sample_weight"


def _keyed(prefix: str, value: object) -> Keys:
    """Give each of several inputs or targets a key of its own, so that the checks can tell them apart."""
    if isinstance(value, Mapping):
        return {f"{prefix}_{name}": part for name, part in value.items()}
    if isinstance(value, tuple | list):
        return {f"{prefix}_{number}": part for number, part in enumerate(value)}
    return {prefix: value}


class _BatchFormat:
    """How a framework's batches are taken apart. A third value is an input on torch, and the weights on Keras."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.is_keras = backend_of_model(model).name == "tf"

    def _parts_of_dict(self, batch: Mapping[str, object]) -> tuple[object, object, None]:
        """The target is what the model does not take, or else the labels that it scores itself."""
        if not (names := named_inputs(self._model, batch)):
            raise ConfigError(
                f"batches holds a dict of {quoted(batch)}, and the model has no input of such a name. Say which is "
                "which, with (batch['...'], target), or with (batch, target) if the model takes the dict."
            )
        rest = {name: value for name, value in batch.items() if name not in names}
        truth = batch["labels"] if "labels" in batch else next(iter(rest.values())) if len(rest) == 1 else rest
        return {name: batch[name] for name in names}, truth, None

    def parts(self, batch: object) -> tuple[object, object, object]:
        if isinstance(batch, Mapping):
            return self._parts_of_dict(batch)
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise ConfigError(f"batches must be {_FORMS}, but holds a {type(batch).__name__}.")
        if self.is_keras or len(batch) == 2:
            return batch[0], batch[1], batch[2] if len(batch) > 2 else None
        return list(batch[:-1]), batch[-1], None

    def named(self, batch: object) -> Keys:
        inputs, truth, weights = self.parts(batch)
        named = _keyed("x", inputs) | (_keyed("y", truth) if self.is_keras else {"y": truth})
        return named | ({} if weights is None else {_WEIGHT: weights})

    def is_arrays(self, given: object) -> bool:
        if not isinstance(given, tuple) or len(given) < 2 or not all(hasattr(x, "shape") for x in leaves(given)):
            return False
        return self.is_keras or not isinstance(given[-1], tuple | list)


class _Batches:
    """Reads the user's batches once, so that an iterator will do."""

    def __init__(self, given: Iterable[object], layout: _BatchFormat) -> None:
        self.given = given
        self._layout = layout
        [self._start] = itertools.tee(given, 1)
        self.first = list(itertools.islice(copy.copy(self._start), 1))

    def __len__(self) -> int:
        return len(self.given)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Keys]:
        yield from map(self._layout.named, copy.copy(self._start))


def _source(name: str, batches: Any, layout: _BatchFormat) -> tuple[NumpyDataset | _Batches, object]:
    """Return what a Pipeline takes, and the first batch as it was given."""
    if layout.is_arrays(batches):
        return NumpyDataset(map_leaves(to_numpy, layout.named(batches))), batches
    if isinstance(batches, str | Mapping) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise ConfigError(f"{name} must be {_FORMS}, but is {type(batches).__name__}.")
    source = _Batches(batches, layout)
    if not source.first:
        raise ConfigError(f"{name} is empty.")
    first = layout.named(source.first[0])
    truths = [leaf for key, value in first.items() if key[0] == "y" for leaf in leaves(value)]
    if truths and all(np.isscalar(x) or getattr(x, "shape", None) == () for x in truths):
        raise ConfigError(
            f"{name} must be {_FORMS}, but gives single samples. Wrap it in a DataLoader, "
            "or call .batch(32) on a tf.data.Dataset."
        )
    return source, source.first[0]


class Loss(TensorOp):
    def __init__(self, function: Callable[..., Tensor], inputs: list[str], output: str) -> None:
        super().__init__(inputs, output)
        self._function = function

    def forward(self, data: list[Tensor], state: State) -> Tensor:
        prediction, truth, *weights = data
        tensors = state.backend.tensors  # type: ignore[attr-defined]
        if tensors.is_tensor(prediction) and tensors.is_tensor(truth) and "float" in tensors.dtype(truth):
            truth = tensors.cast(truth, tensors.dtype(prediction))
        return self._function(prediction, truth, *weights)


def _own_loss(result: object, truth: object) -> Tensor:
    if not isinstance(result, Mapping) or "loss" not in result:
        raise ConfigError(_NEEDS_LOSS)
    return result["loss"]


def _model_and_loss(model: Model, loss: object, batch: object, layout: _BatchFormat) -> list[TensorOp]:
    inputs, truth, weights = layout.parts(batch)
    keys = list(_keyed("x", inputs))
    by_place = keys if len(keys) > 1 else keys[0]
    arguments = dict(zip(inputs, keys, strict=True)) if isinstance(inputs, Mapping) else by_place
    if not layout.is_keras and callable(loss):
        first = layout.named(batch)
        if layout.is_arrays(batch):
            first = take_rows(first, slice(_BATCH_SIZE))
        if on_entries := _ops_on_entries(model, arguments, loss, first):
            return on_entries
        if loss is _own_loss and not isinstance(inputs, Mapping):
            raise ConfigError(_NEEDS_LOSS)
    ops: list[TensorOp] = [ModelOp(model, arguments, "y_pred", channels_last=False)]
    extra = [] if weights is None else [_WEIGHT]
    terms = backend_of_model(model).checks.loss_terms(model, loss, truth)
    for name, (pick, function) in terms.items():
        if pick is not None:
            ops.append(LambdaOp(pick, "y_pred", f"y_pred{name}"))
        ops.append(Loss(function, [f"y_pred{name}", f"y{name}", *extra], f"loss{name}"))
    if "" not in terms:
        ops.append(LambdaOp(lambda *each: sum(each), [f"loss{name}" for name in terms], "loss"))
    return ops


def _ops_on_entries(model: Model, arguments: Any, loss: Callable[..., Tensor], first: Keys) -> list[TensorOp]:
    """Where a model returns a dict, give its tensors keys of their own, so that the checks see the prediction."""
    if (entries := entries_for_loss(model, arguments, loss, first)) is None:
        return []
    keys = {name: "y_pred" if entries.read == [name] else f"y_pred_{name}" for name in entries.tensors}
    if entries.own_loss is not None:
        return [ModelOp(model, arguments, keys | {entries.own_loss: "loss"}, channels_last=False)]

    def on_entries(*values: Tensor) -> Tensor:
        return loss(entries.result(values[:-1]), values[-1])

    keys |= {name: f"y_pred_{name}" for name in entries.read if name not in keys}
    inputs = [*(keys[name] for name in entries.read), "y"]
    return [ModelOp(model, arguments, keys, channels_last=False), Loss(on_entries, inputs, "loss")]


def _ops(model: Model, loss: object, batch: object, layout: _BatchFormat, clip_norm: float | None) -> list[TensorOp]:
    ops = [*_model_and_loss(model, loss, batch, layout), UpdateOp(model, "loss", clip_norm=clip_norm)]
    for op in ops:
        op.declared_at = users_line() or op.declared_at
    return ops


@contextmanager
def as_if_built(model: Model, optimizer: Optimizer, backend: Backend) -> Iterator[None]:
    """Give the model for a while what `build` would give it, and move nothing."""
    settings = {
        "_fepipe": Built(backend.name, backend.devices.device_of(model) or backend.devices.device(None), None),
        "model_name": getattr(model, "model_name", type(model).__name__),
        "optimizer": optimizer,
        "current_optimizer": optimizer,
        "loss_name": set(),
    }
    if backend.checks.is_lazy(model) and LAZY_SEED not in vars(model):
        settings[LAZY_SEED] = int(np.random.randint(2**31))
    with preserved(Attributes(model, *settings)):
        attach(model, **settings)
        yield


@contextmanager
def as_estimator(
    model: Model,
    loss: object,
    optimizer: Optimizer,
    batches: object,
    eval_batches: object,
    clip_norm: float | None = None,
) -> Iterator[Estimator]:
    backend = backend_of_model(model)
    layout = _BatchFormat(model)
    if getattr(model, "compiled", False):
        if batches is None and optimizer is None and not callable(loss):
            loss, batches = None, loss
        loss = model.loss if loss is None else loss
        optimizer = optimizer or model.optimizer
    if loss is None and not layout.is_keras:
        loss = _own_loss
    given = {"loss": loss, "optimizer": optimizer, "batches": batches}
    if missing := [name for name, part in given.items() if part is None]:
        raise ConfigError(
            f"check needs {' and '.join(missing)}: call check(model, loss, optimizer, batches), or give it an "
            "Estimator, or a compiled Keras model and batches."
        )
    if isinstance(loss, type):
        raise ConfigError(f"loss is the class {loss.__name__}. Call it: {loss.__name__}().")
    optimizer = backend.checks.as_optimizer(optimizer)
    generators = RandomGenerators(private_generators((batches, eval_batches), depth=3))
    with preserved(generators), as_if_built(model, optimizer, backend):
        train, first = _source("batches", batches, layout)
        evaluation = None if eval_batches is None else _source("eval_batches", eval_batches, layout)[0]
        size = _BATCH_SIZE if any(isinstance(each, NumpyDataset) for each in (train, evaluation)) else None
        network = Network(_ops(model, loss, first, layout, clip_norm))
        yield Estimator(Pipeline(train, evaluation, batch_size=size, seed=0), network, epochs=1)
