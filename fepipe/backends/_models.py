"""Functions on models that come from `build`."""

import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fepipe._core import checks, files
from fepipe._core.blame import did_you_mean
from fepipe._core.files import PathLike, path_argument, replacing
from fepipe.backends import _registry
from fepipe.backends._built import built, current_optimizer
from fepipe.backends._protocol import Files, Model, Optimizer
from fepipe.errors import CheckpointError, ConfigError


def get_lr(model: Model) -> float:
    """Return the learning rate of the model's present optimizer."""
    return built(model, "get_lr").backend.optimizers.get_lr(current_optimizer(model, "get_lr"))


def set_lr(model: Model, lr: float, weight_decay: float | None = None) -> None:
    """Set the learning rate of the model's present optimizer and, if one is given, its weight decay.

    Of several parameter groups on PyTorch, the first whose value is not 0 gets the new one, and the others keep their
    ratio to it. `get_lr` reads that group. A Keras `MultiOptimizer` keeps its ratios too, and a Keras optimizer that
    has a schedule raises an error.

    It takes effect at the next step, with no retracing on TensorFlow. To set the weight decay of a Keras optimizer,
    make that optimizer with a `weight_decay`, if only 0.0.
    """
    backend = built(model, "set_lr").backend
    optimizer = current_optimizer(model, "set_lr")
    lr = checks.number("lr", lr, 0, sys.float_info.max)
    if weight_decay is not None:
        weight_decay = checks.number("weight_decay", weight_decay, 0, sys.float_info.max)
        if not backend.optimizers.set_weight_decay(optimizer, weight_decay):
            raise ConfigError(
                f"The {type(optimizer).__name__} of {model.model_name!r} has no weight decay to set. "
                "In optimizer_fn, make one that has, if only with weight_decay=0.0."
            )
    backend.optimizers.set_lr(optimizer, lr)


def weights_file(model: Model, save_dir: PathLike, name: str, save_architecture: bool, user: str) -> Path:
    formats = built(model, user).backend.files
    ending = formats.architecture_ending if checks.flag("save_architecture", save_architecture) else formats.ending
    if ending is None:
        raise ConfigError("save_architecture is for Keras: on PyTorch it would need a pickle. Keep model_fn instead.")
    if not isinstance(name, str) or not name or set(name) & set("/\\"):
        raise ConfigError(f"{user} needs a plain file name, with no slash, but got {name!r}. Put folders in save_dir.")
    return path_argument("save_dir", save_dir) / f"{name}{ending}"


def _optimizer_file(formats: Files, weights: Path) -> Path:
    name = weights.name.removesuffix(formats.ending) if weights.name.endswith(formats.ending) else weights.stem
    return weights.with_name(f"{name}_opt{formats.optimizer_ending}")


def _origin(optimizer: Optimizer, weights: Path) -> dict[str, object]:
    checksum = 0
    with weights.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return {"optimizer": type(optimizer).__name__, "weights_crc32": checksum}


@contextmanager
def _explaining(failure: str) -> Iterator[None]:
    """The frameworks raise all sorts of errors for a bad file or a full disk."""
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{failure} {str(error).strip() or type(error).__name__}") from error


def save_model(
    model: Model,
    save_dir: PathLike,
    model_name: str | None = None,
    save_optimizer: bool = False,
    save_architecture: bool = False,
) -> str:
    """Write the weights as `name.pt` or `name.weights.h5`, which the framework opens by itself, and return the path.

    With `--fsdp` every rank must call it, and rank 0 writes.

    A file appears whole or not at all, and replaces one of that name. Without fepipe, read it with
    `model.load_state_dict(torch.load(path, weights_only=True))` or Keras's `model.load_weights(path)`.

    Args:
        save_optimizer: also write `name_opt.pt` or `name_opt.safetensors`.
        save_architecture: on Keras, write the whole model as `name.keras` instead.
    """
    formats = built(model, "save_model").backend.files
    path = weights_file(model, save_dir, model_name or model.model_name, save_architecture, "save_model")
    optimizer = current_optimizer(model, "save_optimizer") if checks.flag("save_optimizer", save_optimizer) else None
    with formats.gathered(model, optimizer is not None) as is_writer:
        if is_writer:
            _write(formats, model, optimizer, path)
    return str(path)


def _write(formats: Files, model: Model, optimizer: Optimizer | None, path: Path) -> None:
    """Neither file is moved into place before both are whole."""
    with _explaining(f"Cannot write {path}. Earlier files are untouched."), ExitStack() as stack:
        weights = stack.enter_context(replacing(path))
        formats.write_weights(model, weights)
        if optimizer is not None:
            files.flush_to_disk(weights)
            temporary = stack.enter_context(replacing(_optimizer_file(formats, path)))
            formats.write_optimizer(model, temporary, _origin(optimizer, weights))


def _existing(path: Path, what: str, advice: str = "") -> Path:
    if not path.is_file():
        folder = path if path.is_dir() else path.parent
        names = [file.name for file in folder.glob("[!.]*") if file.is_file()]
        found = "it is a folder" if path.is_dir() else "it does not exist"
        raise ConfigError(f"Cannot load {what} from {path}: {found}.{advice or did_you_mean(path.name, names)}")
    return path


def load_model(model: Model, weights_path: PathLike, load_optimizer: bool = False) -> None:
    """Load weights that `save_model` or the framework wrote. No code in the file runs, and a failure changes nothing.

    A damaged or mismatched file raises CheckpointError, and so does an optimizer's file beside other weights than it
    was saved with. A `.weights.h5` that Keras itself wrote has no checksum. A subclassed Keras model must have its
    weights already, so call it once in `model_fn`.

    Args:
        load_optimizer: also load the file that `save_optimizer` wrote beside them.
    """
    backend = built(model, "load_model").backend
    formats = backend.files
    path = _existing(path_argument("weights_path", weights_path), "weights")
    optimizer = current_optimizer(model, "load_optimizer") if checks.flag("load_optimizer", load_optimizer) else None
    if optimizer is not None:
        beside = _existing(_optimizer_file(formats, path), "the optimizer", " Save with save_optimizer=True.")
    with _explaining(f"Cannot load {path} into {model.model_name!r}."), ExitStack() as undo:
        if path.name.endswith(formats.foreign_endings):
            raise CheckpointError(
                f"It is a {_registry.title_of(backend)} model, and the file is the other framework's."
            )
        if optimizer is not None:
            state = formats.read_optimizer(beside)
            origin = _origin(optimizer, path)
            stored = state.pop("origin", origin)
            if stored["optimizer"] != origin["optimizer"]:
                raise CheckpointError(f"{beside.name} is from {stored['optimizer']}, not {origin['optimizer']}.")
            if stored != origin:
                raise CheckpointError(f"{beside.name} was saved with other weights. Load without load_optimizer.")
        undo.callback(backend.state.snapshot(model, weights=True))
        if formats.read_weights(model, path) and optimizer is not None:
            raise CheckpointError("The optimizer's file has FastEstimator's layout. Load without load_optimizer.")
        if optimizer is not None:
            backend.state.load_optimizer_state(optimizer, model, state)
        undo.pop_all()
    built(model).loaded = True
