"""Make models that a Network can train."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fepipe._core import checks
from fepipe._core.cluster import shards_models
from fepipe._core.files import PathLike
from fepipe._core.keys import to_list
from fepipe._network._groups import ParameterGroup, weight_groups
from fepipe.backends._built import Built, attach, weight_marks
from fepipe.backends._loss_scaler import LossScaler
from fepipe.backends._models import load_model
from fepipe.backends._on_import import within_each_framework
from fepipe.backends._optimizer_names import NAMED_OPTIMIZERS
from fepipe.backends._protocol import Backend, Model, Optimizer
from fepipe.backends._registry import backend_of_model, get_backend, is_model, naming_missing_framework
from fepipe.errors import ConfigError
from fepipe.schedule import Scheduled, Scheduler, _at_epoch, _items_ever

OptimizerFn = str | Callable[..., Optimizer]

_model_numbers = itertools.count()


@contextmanager
def same_default_names() -> Iterator[None]:
    """Give back the names that a block has used up, so that a trial's models are named alike after a resume."""
    global _model_numbers
    _model_numbers = itertools.count(first := next(_model_numbers))
    try:
        yield
    finally:
        _model_numbers = itertools.count(first)


class _OptimizerSchedule(Scheduler[Optimizer]):
    """A schedule of optimizer_fns, with each replaced by the optimizer that it made."""

    def __init__(self, schedule: Scheduled[OptimizerFn], make: Callable[[OptimizerFn], Optimizer]) -> None:
        self._schedule = schedule
        specs: list[OptimizerFn] = _items_ever([schedule])
        self._made = {id(spec): make(spec) for spec in specs}

    def get_current_value(self, epoch: int) -> Optimizer | None:
        spec = _at_epoch(self._schedule, epoch)
        return None if spec is None else self._made[id(spec)]

    def get_all_values(self) -> list[Optimizer | None]:
        return list(self._made.values())


def build(
    model_fn: Callable[[], Model],
    optimizer_fn: Scheduled[OptimizerFn] | Sequence[Scheduled[OptimizerFn]],
    weights_path: PathLike | Sequence[PathLike | None] | None = None,
    model_name: str | list[str] | None = None,
    mixed_precision: bool | str = False,
    *,
    device: str | None = None,
    parameter_groups: Sequence[ParameterGroup] | Sequence[Sequence[ParameterGroup] | None] | None = None,
    sync_batch_norm: bool = False,
) -> Model:
    """Make a model, put it on its device and give it an optimizer. The framework follows from the model's type.

    An optimizer's name has these settings on both frameworks. For other settings, give `optimizer_fn` a function.

    | Name | Learning rate | Also |
    |---|---|---|
    | `"sgd"` | 0.01 | |
    | `"adam"` | 0.001 | the framework's own epsilon: 1e-8 on torch, and 1e-7 on Keras |
    | `"adamw"` | 0.001 | the same, and a weight decay of 0.01 |
    | `"adamax"` | 0.002 | |
    | `"rmsprop"` | 0.001 | the mean square decays by 0.9 |
    | `"adagrad"` | 0.01 | the accumulator starts at 0 |
    | `"adadelta"` | 1.0 | the means decay by 0.9, and epsilon is 1e-6 |

    A model that makes its weights on its first call gets them from a seed chosen here, whatever runs it first.

    Args:
        model_fn: returns a torch Module, a Keras model, or a list of them. For a list, the next three arguments are
            lists too, and so is the result.
        optimizer_fn: a name, a function, None, or a Scheduler of these, as in `EpochScheduler({1: "adam", 5: "sgd"})`.
            On torch the function takes the parameters, and on TensorFlow nothing. An optimizer that needs a closure,
            such as LBFGS, is not supported.
        weights_path: a file of weights to load, as with `fepipe.backends.load_model`.
        model_name: by default "model", "model1" and so on.
        mixed_precision: "bfloat16", or "float16" with loss scaling. True is float16 on a GPU, and otherwise bfloat16.
            The loss scale starts at 2^15. A step that overflows is skipped and halves it, and 2,000 good steps double
            it. A scale below 1 fails the run.
        device: "cpu", "cuda", "cuda:N" or "mps". The default is $FEPIPE_DEVICE, or else a GPU if there is one. MPS has
            no float64, so batches become float32 there, and `check_gradients` works on the CPU.
        parameter_groups: other learning rates or weight decays for some weights. For a list of models, a list for each.
        sync_batch_norm: in several processes, torch's batch norms see the samples of all, as in one process.

    Returns:
        The model itself, with `model_name`, `optimizer` and `current_optimizer` set on it.
    """
    if not callable(model_fn) or is_model(model_fn):
        raise ConfigError(
            f"model_fn must be a function that makes the model, but is a {type(model_fn).__name__}. "
            "Pass the class itself, or model_fn=lambda: model."
        )
    checks.one_of("mixed_precision", mixed_precision, (False, True, "bfloat16", "float16"))
    device = device or os.environ.get("FEPIPE_DEVICE") or None

    def precision_on(backend: Backend) -> str | None:
        if mixed_precision is True:
            return "float16" if backend.devices.is_gpu(backend.devices.device(device)) else "bfloat16"
        return mixed_precision or None

    building = within_each_framework(lambda name: get_backend(name).models.building(precision_on, device))
    with naming_missing_framework(), building:
        made = model_fn()
    models = list(made) if isinstance(made, list | tuple) else [made]
    settings = {"optimizer_fn": optimizer_fn, "weights_path": weights_path, "model_name": model_name}
    columns = [_one_each(name, value, len(models)) for name, value in settings.items()]
    columns.append(_one_each("parameter_groups", parameter_groups, len(models)) if models[1:] else [parameter_groups])
    for model, *own in zip(models, *columns, strict=True):
        backend = backend_of_model(model)
        built = Built(backend.name, backend.devices.device(device), precision_on(backend))
        built.is_sharded = shards_models()
        built.sync_batch_norm = checks.flag("sync_batch_norm", sync_batch_norm)
        _equip(model, built, *own)
    return models if len(models) > 1 else models[0]


def _one_each(name: str, value: object, count: int) -> list[Any]:
    values = to_list(value) or [None] * count
    if len(values) != count:
        raise ConfigError(f"model_fn made {count} models, so {name} must be a list of {count}, but has {len(values)}.")
    return values


def _equip(
    model: Model,
    built: Built,
    optimizer_fn: Scheduled[OptimizerFn],
    weights_path: PathLike | None,
    name: str | None,
    groups: Sequence[ParameterGroup] | None,
) -> None:
    def make(spec: OptimizerFn | None) -> Optimizer | None:
        if spec is None:
            return None
        if isinstance(spec, str):
            spec = checks.one_of("optimizer_fn", spec.lower(), NAMED_OPTIMIZERS)
        elif not callable(spec):
            raise ConfigError(
                f"optimizer_fn must be a name or a function that makes the optimizer, but is a {type(spec).__name__}. "
                "Write lambda params: torch.optim.Adam(params), or lambda: keras.optimizers.Adam()."
            )
        with built.backend.devices.on_device(built.device):
            if groups:
                optimizer = built.backend.optimizers.grouped(model, spec, weight_groups(built.backend, model, groups))
            else:
                optimizer = built.backend.optimizers.optimizer(model, spec)
        if scaling := built.backend.optimizers.loss_scaling(model, optimizer):
            built.loss_scaler = LossScaler(built.backend, built.device, *scaling)
        return optimizer

    if name is not None and (not isinstance(name, str) or not name or set(name) & set(":;|/\\")):
        raise ConfigError(f"model_name must be a non-empty str with none of : ; | / \\, but is {name!r}.")
    if groups and optimizer_fn is None:
        raise ConfigError("parameter_groups needs an optimizer. Give build an optimizer_fn.")
    place = built.backend.models.shard if built.is_sharded else built.backend.models.place
    place(model, built.device)
    optimizer = _OptimizerSchedule(optimizer_fn, make) if isinstance(optimizer_fn, Scheduler) else make(optimizer_fn)
    attach(
        model,
        _fepipe=built,
        model_name=name or f"model{next(_model_numbers) or ''}",
        optimizer=optimizer,
        current_optimizer=_at_epoch(optimizer, 1),
        mixed_precision=built.precision is not None,
        loss_name=set(),
    )
    if weights_path is not None:
        load_model(model, weights_path)
    built.marks = weight_marks(built.backend, model)
