"""Name the first layer whose output or gradient is not finite, in any training loop."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from fepipe._core import checks
from fepipe._core.stateful import preserved
from fepipe._core.values import Facts, leaves, map_leaves
from fepipe._instrument._events import TensorEvent
from fepipe._instrument._instrumentation import tapping
from fepipe._instrument._layers import backend_of_models, chosen_layers, layer_names
from fepipe.backends._protocol import Layer, Model, Tensor
from fepipe.backends._stateful import RunningModels
from fepipe.debug._arguments import arguments_for
from fepipe.debug._looks import is_float, statistics, tensor_facts
from fepipe.debug._nan._origins import flawed_state
from fepipe.errors import ConfigError, NonFiniteError
from fepipe.ops.tensorop._plan import own_batch


@dataclass(frozen=True)
class NaNFinding:
    """A tensor that is not finite. Printed, it says where the fault lies.

    Attributes:
        stage: "parameter", "forward", "loss", "backward" or "parameter gradient".
        layer: the layer that gave the output or owns the parameter. None for the loss.
        facts: the tensor's `shape`, `dtype`, finite `low` and `high`, and counts `nan` and `inf`.
        suspect: in the backward pass, the layer just before, whose own gradient was still finite.
    """

    stage: str
    layer: str | None
    facts: Facts
    text: str
    suspect: str | None = None

    def __str__(self) -> str:
        return self.text


class NaNDetector:
    """Name the first layer with a NaN or an infinity in its output or gradient: `with NaNDetector(model): ...`.

    The block sees the gradients of outputs, but not those of weights; `diagnose` sees both. It also reports a loss
    scaler's ordinary overflow. For a check that is cheap enough to leave on, use NaNTrace or `watch`.

    Args:
        model: a torch or Keras model, or a list of them.
        action: "stop" raises NonFiniteError at the first finding. "record" only keeps it, as `first`.
        layers: names, patterns such as "encoder.*", classes or layers. None checks all.
        allow_inf: look for NaN alone, as for a model whose layers hand on masks of -inf.

    Attributes:
        first: the first finding of the latest block, or None.
    """

    def __init__(
        self, model: Model | Sequence[Model], *, action: str = "stop", layers: object = None, allow_inf: bool = False
    ) -> None:
        self._backend, self._models = backend_of_models(model)
        chosen_layers(self._backend, self._models, layers)
        self._action = checks.one_of("action", action, ("stop", "record"))
        self._layers = layers
        self._allow_inf = checks.flag("allow_inf", allow_inf)
        self._blocks = ExitStack()
        self._inputs: dict[int, list[tuple[TensorEvent, Facts]]] = {}
        self._last_finite: TensorEvent | None = None
        self.first: NaNFinding | None = None

    def __enter__(self) -> Self:
        self.first = None
        self._inputs = {}
        hooks = tapping(self._models, self._on_output, self._on_gradient, on_input=self._on_input, layers=self._layers)
        self._blocks.enter_context(hooks)
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks.close()

    def check_parameters(self) -> list[NaNFinding]:
        """List the weights that are not finite, and the buffers that hold a NaN. An infinite buffer may be a mask."""
        found = []
        for model in self._models:
            weights = self._backend.models.weights(model)
            for name, tensor in flawed_state(self._backend, model).items():
                what = "The weight" if name in weights else "The buffer"
                found.append(self._about_parameter("parameter", what, name, tensor, tensor))
        return found

    def diagnose(
        self, *inputs: object, loss_fn: Callable[[Any], Tensor] | None = None, training: bool = True
    ) -> NaNFinding | None:
        """Run one batch forward and backward, and return the first finding or None. The model is left as it was.

        It checks the weights, the outputs, the loss, and the gradients of outputs and weights.

        Args:
            inputs: the model's arguments, as arrays or tensors, or one dict that holds them by name.
            loss_fn: takes the model's result and returns the loss. By default, all float outputs are summed.
        """
        if len(self._models) > 1:
            raise ConfigError("diagnose runs one model. For several, run your own step within `with detector:`.")
        checks.flag("training", training)
        if loss_fn is not None:
            checks.function("loss_fn", loss_fn)
        if parameters := self.check_parameters():
            return parameters[0]
        backend = self._backend
        model = self._models[0]
        run = NaNDetector(model, action="record", layers=self._layers, allow_inf=self._allow_inf)
        given = own_batch({"inputs": inputs}, backend)["inputs"]
        with preserved(RunningModels(backend, [model])), run:
            on_device = backend.devices.to_device(list(given), backend.devices.device_of(model))
            dtype = backend.models.float_dtype(model)
            arguments = map_leaves(lambda x: backend.tensors.cast(x, dtype) if is_float(x) else x, on_device)
            with backend.autodiff.recording(True) as tape:
                result = backend.models.forward(model, *arguments_for(model, arguments), training, None)
                loss = self._total(result if loss_fn is None else loss_fn(result))
            if run.first is not None:
                return run.first
            facts = tensor_facts(loss)
            if self._is_bad(facts):
                text = f"The loss is not finite, though the layers' outputs are: look in loss_fn.\n  loss    {facts}"
                return NaNFinding("loss", None, facts, text)
            trainable = backend.models.trainable(model)()
            gradients = backend.tensors.gradients(loss, trainable, tape, False, False) if trainable else []
        names = {id(weight): name for name, weight in backend.models.weights(model).items()}
        for weight, gradient in reversed(list(zip(trainable, gradients, strict=True))):
            if run.first is None and gradient is not None and self._is_bad(tensor_facts(gradient)):
                name = names[id(weight)]
                return self._about_parameter("parameter gradient", "The gradient of", name, weight, gradient)
        return run.first

    def _total(self, result: object) -> Tensor:
        tensors = self._backend.tensors
        floats = list(filter(is_float, leaves(result)))
        if not floats:
            raise ConfigError(f"diagnose needs a loss that is a float tensor, but got {type(result).__name__}.")
        # Not every device has float64.
        on_host = (tensors.cast(self._backend.devices.to_host(tensor), "float64") for tensor in floats)
        return sum(tensors.reduce("sum", tensor, None, False) for tensor in on_host)

    def _held_by(self, layer: Layer) -> dict[str, Tensor]:
        return self._backend.models.weights(layer) | self._backend.models.buffers(layer)

    def _about_parameter(self, stage: str, what: str, name: str, parameter: Tensor, tensor: Tensor) -> NaNFinding:
        layers = layer_names(self._backend, self._models)
        layer = [path for path, layer in layers if id(parameter) in map(id, self._held_by(layer).values())][-1]
        text = f"{what} {name.rpartition('.')[2]!r} of layer {layer!r} is not finite.\n  values  {statistics(tensor)}"
        return NaNFinding(stage, layer, tensor_facts(tensor), text)

    def _is_bad(self, facts: Facts) -> bool:
        return bool(facts.nan or (facts.inf and not self._allow_inf))

    def _inputs_of(self, event: TensorEvent) -> list[tuple[TensorEvent, Facts]]:
        return [entry for entry in self._inputs.get(event.depth, ()) if entry[0].call == event.call]

    def _on_input(self, event: TensorEvent, tensor: Tensor) -> None:
        self._inputs[event.depth] = [*self._inputs_of(event), (event, tensor_facts(tensor))]

    def _on_output(self, event: TensorEvent, tensor: Tensor) -> None:
        self._last_finite = None
        facts = tensor_facts(tensor)
        if not self._is_bad(facts):
            return
        inputs = [given for _, given in self._inputs_of(event)]
        outer = [given for depth in range(event.depth) for _, given in self._inputs.get(depth, ())]
        own = self._held_by(event.layer)
        if any(map(self._is_bad, inputs)):
            source = "the data" if not event.depth or any(map(self._is_bad, outer)) else "the code between the layers"
            cause = f"Its input was not finite already: look at {source}."
        elif ruined := [name for name, each in own.items() if self._is_bad(tensor_facts(each))]:
            cause = f"Its inputs are finite, but not its {ruined[0]!r}: look at the update or the file that set it."
        else:
            cause = "Its inputs and weights are finite, so it made the value. fepipe.debug.checked() gives the line."
        lines = [f"The output of layer {_titled(event)} is the first that is not finite."]
        lines += [*(f"  input   {given}" for given in inputs), f"  output  {statistics(tensor)}", cause]
        self._found(NaNFinding("forward", event.name, facts, "\n".join(lines)))

    def _on_gradient(self, event: TensorEvent, gradient: Tensor) -> None:
        facts = tensor_facts(gradient)
        if not self._is_bad(facts):
            self._last_finite = event
            return
        last = self._last_finite
        cause = "No layer's gradient came before it: look at the loss."
        if last is not None:
            cause = f"It was still finite at the output of {_titled(last)}: look at that layer, and the code before it."
        text = (
            f"The gradient at the output of layer {_titled(event)} is the first that is not finite.\n"
            f"  gradient  {statistics(gradient)}\n{cause}"
        )
        self._found(NaNFinding("backward", event.name, facts, text, last.name if last else None))

    def _found(self, finding: NaNFinding) -> None:
        self.first = self.first or finding
        if self._action == "stop":
            raise NonFiniteError(str(finding))


def _titled(event: TensorEvent) -> str:
    return f"{event.name!r}{event.place} ({type(event.layer).__name__})"
