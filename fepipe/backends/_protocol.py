"""The seam: all that fepipe asks of a framework, in parts.

Each framework subclasses each part. A method that has a body here gives the answer of a framework with no such thing.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from fepipe._core.stateful import Restore
from fepipe.backends._cluster import Cluster
from fepipe.backends._exports import Exports
from fepipe.backends._hooks import Hooks
from fepipe.backends._loops import Loops
from fepipe.backends._memory import Memory
from fepipe.backends._python_state import PythonState
from fepipe.backends._tensors import Layer as Layer
from fepipe.backends._tensors import Model as Model
from fepipe.backends._tensors import Optimizer as Optimizer
from fepipe.backends._tensors import Tensor as Tensor
from fepipe.backends._tensors import Tensors as Tensors
from fepipe.errors import ConfigError

T = TypeVar("T")
# Called as wrapper(call, *args, **kwargs) in place of a layer's own code, which `call` runs.
LayerWrapper = Callable[..., object]
# The number of a parameter group or of a Keras MultiOptimizer's part, and the name of a setting.
Setting = tuple[int, str]
# By the ending of a truth's key: what picks that output, or None for the whole prediction, and its loss.
LossTerms = dict[str, tuple[Callable[..., Tensor] | None, Callable[..., Tensor]]]
# Called in place of a loss, with its name, the loss as a function of the next two, its prediction and its truth.
LossWrapper = Callable[[str, Callable[[Tensor, Tensor], Tensor], Tensor, Tensor], Tensor]


class Devices(Protocol):
    def describe(self) -> list[str]:
        """Say which version and devices are here, and why no GPU is used if none is."""

    def gpu_count(self) -> int: ...
    def is_gpu(self, device: object) -> bool: ...
    def on_device(self, device: object) -> AbstractContextManager[object]: ...
    def synchronize(self) -> None: ...
    def device(self, name: str | None) -> object:
        """Return the device of a name such as "cpu", "cuda" or "cuda:1", or for None the best one."""

    def device_of(self, model: Model) -> object:
        return None

    def shares_arrays(self, device: object) -> bool:
        """Tell whether a write to the result of `to_device` would change the array that it was given."""
        return False

    def to_device(self, value: object, device: object) -> Any:
        """Make a batch's array, or a tensor, into a tensor on the device."""

    def to_host(self, tensor: Tensor) -> Tensor:
        return tensor


class LabelCount(Protocol):
    """Tells how many labels one model's own loss is a mean over."""

    def watching(self, labels: Tensor) -> AbstractContextManager[None]:
        """Surround each call of the model."""

    def count(self, labels: Tensor) -> Tensor | None:
        """Return None if the loss is no mean cross-entropy of these labels."""


class Models(Protocol):
    # The parameters of an entry point that the framework fills in itself.
    reserved_arguments: tuple[str, ...] = ()

    def is_model(self, value: object) -> bool: ...
    def place(self, model: Model, device: object) -> None: ...
    def float_dtype(self, model: Model) -> str: ...
    def has_embedding(self, model: Model) -> bool: ...
    def building(
        self, precision_on: Callable[["Backend"], str | None], device: str | None
    ) -> AbstractContextManager[None]:
        """Surround the call of a `model_fn`, which may turn out to use another framework."""
        return nullcontext()

    def shard(self, model: Model, device: object) -> None:
        """In place of `place`: leave each rank a part of every weight."""
        raise ConfigError("--fsdp is for torch models. Train a Keras model with --nproc alone.")

    def entry_point(self, model: Model) -> Callable[..., object]:
        """Return the method whose parameters take the model's inputs."""

    def end_names(self, model: Model) -> tuple[list[str], list[str]]:
        """Return the names that the model has for the items of its one input, and of the list that it returns."""
        return [], []

    def faster_layout(self, model: Model, precision: str | None) -> Callable[[Tensor], Tensor] | None:
        """Return a function that puts an input in a memory layout that suits the model, if one does."""
        return None

    def usual_layout(self, tensor: Tensor) -> Tensor:
        return tensor

    def begin(self, model: Model) -> None:
        """Make the model ready for a run of steps."""

    def set_training(self, model: Model, training: bool | None) -> None:
        """Where a model has a mode, set it, but for parts that the user has frozen. None only takes back a False."""
        return

    def forward(
        self,
        model: Model,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        training: bool,
        precision: str | None,
        method: str | None = None,
    ) -> Any: ...
    def label_count(self) -> "LabelCount | None":
        """Return a new one, if the framework's models can return a loss of their own."""
        return None

    def penalties(self, model: Model) -> list[Tensor]:
        """Return the losses that the model's own layers added in this step."""
        return []

    def layers(self, model: Model) -> dict[str, Layer]:
        """Return every layer by its dotted name, the model itself first, as ""."""

    def describe_layers(self, model: Model) -> list[str]:
        """Give each layer's place and class, and the settings of the framework's own, alike in every process."""

    def weights(self, model: Model) -> dict[str, Tensor]:
        """Return the live parameters, trainable or not, under stable names."""

    def weight_paths(self, model: Model) -> dict[str, Tensor]:
        """Return the parameters by their layers' dotted names and their own. A tied one has several."""

    def buffers(self, model: Model) -> dict[str, Tensor]:
        """Return the live tensors that a forward pass may change, under stable names."""

    def trainable(self, model: Model) -> Callable[[], list[Tensor]]:
        """Return a quick way to list the weights that are trainable at the moment."""

    def set_trainable(self, model: Model, layers: Sequence[Layer], weights: Sequence[Tensor], trainable: bool) -> None:
        """Freeze or unfreeze these parts and no others. A batch norm that is all frozen runs as in evaluation."""

    def switches(self, model: Model) -> Mapping[str, tuple[object, str]]:
        """Return, by stable names and outermost first, each object and attribute that says whether a part trains."""

    def wrapping(self, wrappers: Sequence[tuple[Layer, LayerWrapper]]) -> AbstractContextManager[None]:
        """Change what these layers do within the block. To look at them, use the Instrumentation."""

    def recomputing(
        self,
        layer: Layer,
        call: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        tape: object,
    ) -> object:
        """Run a layer's `call` and keep only its inputs. The backward pass runs it again, with no side effects."""


class Autodiff(Protocol):
    def recording(self, enabled: bool, changing: Sequence[Model] = ()) -> AbstractContextManager[object]:
        """Record gradients, or not, and yield the tape. `changing` models are updated before the last gradient."""

    def not_recording(self, tape: object) -> AbstractContextManager[object]: ...
    def weight_gradients(
        self, loss: Tensor, weights: Sequence[Tensor], tape: object, retain: bool
    ) -> list[Tensor | None]: ...
    def detach_gradient(self, gradient: Tensor) -> Tensor:
        """Detach a tensor that may be sparse."""
        return gradient

    def copy(self, tensor: Tensor) -> Tensor:
        """Return a copy that gradients flow through."""

    def divided(self, gradient: Tensor, divisor: Tensor) -> Tensor:
        """Divide a gradient by a scalar. A sparse one stays sparse, since optimizers treat those in their own way."""

    def on_values(self, function: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
        """Apply an element-wise function that leaves 0 at 0. Entries at one place are added up first."""

    def is_sparse(self, gradient: Tensor) -> bool:
        """Tell whether it must stay sparse, since an optimizer may refuse a dense one."""
        return False

    def sparse(self, gradient: Tensor) -> Tensor:
        return gradient

    def dense(self, gradient: Tensor) -> Tensor: ...
    def scaled(self, gradients: Sequence[Tensor], factor: Tensor, may_overwrite: bool = False) -> list[Tensor]:
        """Multiply each by a scalar. With `may_overwrite`, the results may be the given tensors themselves."""

    def norm(self, tensors: Sequence[Tensor]) -> Tensor: ...
    def norms(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return each dense tensor's own norm, in one vector."""

    def all_finite(self, tensors: Sequence[Tensor]) -> Tensor | bool: ...


@dataclass(frozen=True)
class WeightGroup:
    """Weights with the same settings. A `weight_decay` of None is the optimizer's own."""

    weights: Sequence[Tensor]
    lr_scale: float
    weight_decay: float | None


class Schedule(Protocol):
    """A framework's own scheduler on one optimizer. It starts from the settings that this had when it was made.

    Attributes:
        steps: how many it has taken, or None before it has set the first rate.
    """

    steps: int | None

    def go_to(self, steps: int) -> None:
        """Step until it has taken so many."""

    def resume(self, steps: int | None) -> None:
        """Go on from a checkpoint, whose rates the optimizer gets by itself."""

    def close(self) -> None:
        """Give the optimizer back the settings that it started from."""


class Optimizers(Protocol):
    # Made from an optimizer and a function that makes its scheduler, where the framework has such objects.
    schedule: Callable[[Optimizer, Callable[[Optimizer], object]], Schedule] | None = None

    def optimizer(self, model: Model, optimizer_fn: str | Callable[..., object]) -> Optimizer: ...
    def grouped(
        self, model: Model, optimizer_fn: str | Callable[..., object], groups: Sequence[WeightGroup]
    ) -> Optimizer:
        """Make an optimizer with these groups. The first has its own settings, so `get_lr` reads that one."""

    def averaging(self, averages: Sequence[Tensor], weights: Sequence[Tensor], decay: float) -> Callable[[], object]:
        """Return a function that moves each of these variables by `1 - decay` of the way to its weight."""

    def get_lr(self, optimizer: Optimizer) -> float: ...
    def set_lr(self, optimizer: Optimizer, rate: float) -> None: ...
    def is_scheduled(self, optimizer: Optimizer) -> bool: ...
    def set_weight_decay(self, optimizer: Optimizer, value: float) -> bool:
        """Return whether the optimizer has one."""

    def settings(self, optimizer: Optimizer) -> dict[Setting, object]:
        """Return what a script can set, such as the rate and the weight decay, as plain values."""

    def put_setting(self, optimizer: Optimizer, setting: Setting, value: object) -> None:
        """Change what loading a state has put back. A setting that is in no state stays the script's."""

    def held_by(self, optimizer: Optimizer) -> list[Tensor] | None:
        """List its weights, or return None if it takes whichever it is given."""
        return None

    def members(self, optimizer: Optimizer, model: Model) -> list[list[str]]:
        """Name the weights of each parameter group."""
        return []

    def groups_added_once(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """For the length of the block, pass over a parameter group that the optimizer already has."""
        return nullcontext()

    def require_usable(self, optimizer: Optimizer, model: Model, updated: Sequence[Model]) -> None:
        """Refuse an optimizer that an UpdateOp cannot step as a plain loop would. `updated` models have an UpdateOp."""
        return

    def spare(self, optimizer: Optimizer) -> Optimizer:
        """Return the optimizer itself, or a new one like it if its steps could not be taken back."""
        return optimizer

    def loss_scaling(self, model: Model, optimizer: Optimizer) -> tuple[float, float] | None:
        """Return the first scale and the good steps that double it, if the framework's loop would scale the loss."""
        return None

    def prepare_update(self, optimizer: Optimizer, model: Model) -> None:
        """Create whatever `update` would create on first use and cannot inside a branch."""
        return

    def update(
        self, optimizer: Optimizer, weights: Sequence[Tensor], gradients: Sequence[Tensor | None], scaled: bool = False
    ) -> None:
        """`scaled` gradients are those of a loss that a Keras optimizer's own `scale_loss` has scaled, if it scales."""

    def end_training(self, optimizer: Optimizer) -> None:
        """Do what the framework's own loop does to the weights after its last step."""
        return


class Graphs(Protocol):
    def branch(self, condition: Tensor, if_true: Callable[[], object], if_false: Callable[[], object]) -> None:
        """Run one of two functions for its effects, inside a graph too."""
        (if_true if condition else if_false)()

    def variable(self, value: np.ndarray, device: object) -> Tensor:
        """Make a tensor that keeps its value from step to step."""

    def zeros_like(self, weight: Tensor, dtype: str, device: object) -> Tensor:
        """Make a variable of a weight's shape, which is sharded if the weight is."""
        return self.variable(np.zeros(tuple(weight.shape), dtype), device)

    def tally(self, value: np.ndarray, device: object) -> Tensor:
        """Make a variable that the step branches on. Where Python branches, it stays on the host."""
        return self.variable(value, device)

    def assign(self, variable: Tensor, value: object) -> None: ...
    def add_scaled(self, variable: Tensor, value: Tensor, factor: Tensor) -> None:
        """Add `value * factor` to a variable. The factor has the dtype and the device of a tally."""
        self.assign(variable, variable + value * factor)

    def clear(self, variable: Tensor) -> None: ...
    def compile(
        self, step: Callable[..., T], models: Sequence[Model], optimise: bool, state: PythonState
    ) -> Callable[..., T] | None:
        """Return `step(inputs, counters)` as a graph, or None where steps run as they are."""

    def counters(self, *numbers: int) -> Tensor:
        """Pack numbers that change from step to step, so that they unpack as ops should see them."""
        return numbers


class Snapshots(Protocol):
    """Copies of a framework's state. Use the `snapshot` methods through the Stateful parts in `_stateful`."""

    # Whether the framework has generators that `random_state` leaves out.
    has_unsaved_generators: bool = False

    def snapshot(self, model: Model, weights: bool = False, optimizer: Optimizer = None) -> Restore: ...
    def snapshot_attempt(self, model: Model) -> Restore: ...
    def snapshot_running(self, models: Sequence[Model], weights: bool) -> Restore: ...
    def snapshot_optimizer(self, optimizer: Optimizer, model: Model) -> Restore: ...
    def live_state(self, model: Model) -> dict[str, Any]:
        """Like `model_state`, but with the dense tensors themselves, so that nothing large is copied."""

    def model_state(self, model: Model) -> dict[str, Any]: ...
    def load_model_state(self, model: Model, state: Mapping[str, Any]) -> None:
        """Load what `model_state` gave. An entry may also be the model's own tensor, which stays as it is."""

    def optimizer_state(self, optimizer: Optimizer, model: Model) -> dict[str, Any]: ...
    def load_optimizer_state(self, optimizer: Optimizer, model: Model, state: dict[str, Any]) -> None: ...
    def random_state(self) -> list[Tensor]:
        """Return arrays, or inside a graph tensors."""

    def set_random_state(self, state: Any) -> None: ...
    def seed(self, seed: int) -> None:
        """Seed the framework, and make its kernels deterministic."""


class Files(Protocol):
    """A framework's own files. No method that reads runs code from the file.

    Attributes:
        ending: of a file of weights.
        architecture_ending: of a file that holds the layers too, if the framework has one.
        foreign_endings: of the other framework's files.
    """

    ending: str
    architecture_ending: str | None = None
    optimizer_ending: str
    foreign_endings: tuple[str, ...]

    def gathered(self, model: Model, optimizer: bool = False) -> AbstractContextManager[bool]:
        """Surround the writing, and yield whether this process writes. For a sharded model, every rank must."""
        return nullcontext(True)

    def write_weights(self, model: Model, path: Path) -> None: ...
    def read_weights(self, model: Model, path: Path) -> bool:
        """Return whether they had to be rearranged, from FastEstimator's layout."""

    def read_arrays(self, path: Path) -> dict[str, np.ndarray]:
        """Return the tensors in a file of weights, with no model."""

    def write_optimizer(self, model: Model, path: Path, origin: Mapping[str, object]) -> None: ...
    def read_optimizer(self, path: Path) -> dict[str, Any]:
        """Return the state for `load_optimizer_state`, with the `origin` that it was written with."""


class Checks(Protocol):
    """What `check` and the gradient check ask."""

    def is_lazy(self, model: Model) -> bool: ...
    def as_optimizer(self, optimizer: object) -> Optimizer:
        """Return what an UpdateOp steps in place of the optimizer of a user's own loop."""

    def loss_terms(self, model: Model, loss: object, truth: object) -> LossTerms: ...
    def wrapping_losses(self, wrapper: LossWrapper) -> AbstractContextManager[object]:
        """Hand over each outermost call of one of the framework's losses that this thread makes within the block."""

    def in_float64(self, models: Sequence[Model]) -> AbstractContextManager[None]:
        """Compute in float64 within the block, on copies of the weights and buffers. The originals come back after."""

    def custom_gradient_call(self) -> tuple[str, Callable[..., Tensor], list[Tensor]] | None:
        """Return the name, the function and the arguments of a user's custom gradient that is running now."""

    def devices(self, model: Model) -> dict[str, str]:
        """Return the device of each weight and buffer, unless the framework copies between devices by itself."""
        return {}

    def unregistered(self, model: Model) -> list[str]:
        """Name the plain lists and dicts that hold trainable layers or weights, which the framework does not see."""
        return []

    def graph_behind(self, tensor: Tensor) -> Callable[[], object] | None:
        """If the tensor holds the graph that made it, return a function that gives None once that has been freed."""
        return None

    def repeated(self, step: Callable[..., T], state: PythonState) -> Callable[..., T]:
        """Return a quicker way, with the same results, to take an eager step many times."""
        return step

    def is_differentiating(self) -> bool:
        return False

    def has_gradient(self, weight: Tensor) -> bool:
        """Tell whether a backward pass has left a gradient other than 0 on the weight."""
        return False


class KernelProfiler(Protocol):
    def kernel_times(self, rows: list[tuple[str, int, float]]) -> AbstractContextManager[None]:
        """Fill `rows` with each kernel's name, calls and own seconds, when the block ends."""


class _OnFirstUse(Generic[T]):
    """The `PART` of the adapter's module of the attribute's name. It is declared with its protocol there."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, backend: "Backend", owner: type | None = None) -> T:
        if backend is None:
            return self
        part: T = importlib.import_module(f"{backend.package}._{self._name}").PART
        setattr(backend, self._name, part)
        return part


@dataclass(eq=False, repr=False)
class Backend:
    """One framework, in parts.

    Attributes:
        name: "torch" or "tf".
        version: that of torch or Keras.
        package: where its adapter is.
    """

    name: str
    version: str
    package: str
    tensors: Tensors
    devices: Devices
    models: Models
    autodiff: Autodiff
    optimizers: Optimizers
    graphs: Graphs
    state: Snapshots

    checks = _OnFirstUse[Checks]()
    cluster = _OnFirstUse[Cluster]()
    exports = _OnFirstUse[Exports]()
    files = _OnFirstUse[Files]()
    hooks = _OnFirstUse[Hooks]()
    loops = _OnFirstUse[Loops]()
    memory = _OnFirstUse[Memory]()
    profiler = _OnFirstUse[KernelProfiler]()
