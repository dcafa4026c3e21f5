"""The op that runs a model."""

import inspect
import traceback
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

from fepipe._core import checks
from fepipe._core.blame import did_you_mean, quoted
from fepipe._core.keys import Names, to_list
from fepipe._core.values import leaves
from fepipe.backends._built import built
from fepipe.backends._protocol import LabelCount, Layer, LayerWrapper, Model, Tensor
from fepipe.backends._shared import LAZY_SEED, map_within
from fepipe.errors import ConfigError, FepipeError, OutputError
from fepipe.ops._op import State
from fepipe.ops.tensorop._base import OpOfModel
from fepipe.ops.tensorop._input_formats import InputFormat, InputFormats
from fepipe.ops.tensorop._layer_choice import find_layer, layers_to_recompute


def _refuse_misplaced(argument: str, keys: Sequence[str], own_names: Sequence[str], model: Model) -> None:
    """Keys go by place unless all have the model's own names. One such name in another's place may mean either."""
    for key, name in zip(keys, own_names, strict=True):
        if key != name and key in own_names:
            pairs = ", ".join(f"{own!r}: ..." for own in own_names)
            raise ConfigError(
                f"{model.model_name!r} calls one of its {argument} {key!r}, but that key stands in the place of "
                f"{name!r}. Say which key is which, with {argument}={{{pairs}}}."
            )


class ModelOp(OpOfModel):
    """Run a model that comes from `build`. Hugging Face's torch models need no wrapper.

    Inputs go to the model's device. Floats, images, and integers whose dtype the framework refuses on the first batch,
    become the model's float type; ids for an embedding stay integers.

    The model is in training mode only when the mode is "train" and `trainable`. In evaluation every model is in eval
    mode, also for your own op that calls it. On torch:

    - A layer that you put in eval mode, such as a frozen batch norm, stays so while the model trains. Do that in
      `model_fn`, in a Trace's training events, or after `model.train()`. It has no effect while the whole model is in
      eval mode, as after an evaluation.
    - A whole model that comes in eval mode, as from `from_pretrained`, is put in training mode if it has weights to
      train. Its batch norms with frozen weights stay in eval mode.

    Args:
        inputs: several keys become separate arguments if the model takes several, and otherwise one list. Keys
            that have the model's own names for its inputs go by name, and so does a dict such as {"input_ids": "ids"}.
        outputs: keys that the model's returned dict, or a Keras model's output layers, also have are taken by name. A
            dict such as {"logits": "y_pred"} picks entries and names them.
        trainable: False keeps dropout and batch norm in eval mode. It does not freeze weights.
        gradients: False records no gradients, and needs `trainable=False`.
        intermediate_layers: names or numbers of layers, whose outputs follow the model's own.
        gradient_checkpointing: save memory by running layers again in the backward pass, with the same results. Give
            names or numbers of layers, or True for the model's blocks: layers that are made of layers. A block that is
            over a third of the model is split, and a flat model has none. On TensorFlow these layers must take random
            numbers from `keras.random`: `tf.random` raises an error in a graph, and goes unnoticed with `eager=True`.
        channels_last: on torch, convolutional models get their images in channels-last memory, which is often faster.
            A model that fails on that, as with `.view`, gets the usual layout. False skips the attempt.
        method: call this method of the model, such as "generate", in the same mode and precision.
        arguments: further keyword arguments for each call, such as {"max_new_tokens": 20}.
    """

    ACTIVITY_KIND = "forward"

    def __init__(
        self,
        model: Model,
        inputs: Names | Mapping[str, str] = None,
        outputs: Names | Mapping[str, str] = None,
        mode: Names = None,
        ds_id: Names = None,
        trainable: bool = True,
        gradients: bool = True,
        intermediate_layers: str | int | Sequence[str | int] | None = None,
        *,
        gradient_checkpointing: bool | str | int | Sequence[str | int] = False,
        channels_last: bool = True,
        method: str | None = None,
        arguments: Mapping[str, object] | None = None,
    ) -> None:
        input_keys, output_keys = (keys.values() if isinstance(keys, Mapping) else keys for keys in (inputs, outputs))
        super().__init__(input_keys, output_keys, mode, ds_id)
        self._built = built(model, "ModelOp")
        if trainable and not gradients:
            raise ConfigError("ModelOp(gradients=False) also needs trainable=False.")
        if method is not None and not callable(getattr(model, method, None)):
            raise ConfigError(f"{model.model_name!r} has no method {method!r}.{did_you_mean(method, dir(model))}")
        self.model = model
        self.method = method
        self.arguments = dict(arguments or {})
        self.trainable = checks.flag("trainable", trainable)
        self.gradients = checks.flag("gradients", gradients)
        self.stops_gradients = not gradients
        self.channels_last = checks.flag("channels_last", channels_last)
        self.intermediate_layers = [find_layer(model, name) for name in to_list(intermediate_layers)]
        if self.intermediate_layers and len(self.outputs) <= len(self.intermediate_layers):
            raise ConfigError(
                f"outputs needs a key for the model's own output and then one for each of the "
                f"{len(self.intermediate_layers)} intermediate_layers, but is {self.outputs}."
            )
        self._recomputed = layers_to_recompute(model, gradient_checkpointing, self.intermediate_layers)
        self._output_names = list(outputs) if isinstance(outputs, Mapping) else None
        own_inputs, self._own_outputs = self._built.backend.models.end_names(model)
        self._arrange = self._arrangement(list(inputs) if isinstance(inputs, Mapping) else self._named(own_inputs))
        self._formats = InputFormats(model, self.channels_last)
        self._loss_key = dict(zip(self._output_names or self.outputs, self.outputs, strict=True)).get("loss")
        self._label_count = self._built.backend.models.label_count() if self._loss_key else None

    def _named(self, own_names: list[str]) -> list[str] | None:
        """Return the input keys if they are a Keras model's own names for its inputs, and None if they go by place."""
        if len(self.inputs) > 1 and sorted(self.inputs) == sorted(own_names):
            return self.inputs
        if len(self.inputs) == len(own_names):
            _refuse_misplaced("inputs", self.inputs, own_names, self.model)
        return None

    def _arrangement(self, names: list[str] | None) -> Callable[[Any], tuple[Sequence[object], Mapping[str, object]]]:
        """Decide once how the inputs become the model's positional and keyword arguments."""
        usual = self._built.backend.models.entry_point(self.model)
        every = inspect.signature(
            usual if self.method is None else getattr(self.model, self.method)
        ).parameters.values()
        parameters = [p for p in every if p.name not in self._built.backend.models.reserved_arguments]
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        takes_several = len(named) > 1 or any(p.kind is p.VAR_POSITIONAL for p in parameters)
        # Models with many optional inputs, such as Hugging Face's, mean them by name.
        optional = {name for name, p in named.items() if p.default is not p.empty or p.kind is p.KEYWORD_ONLY}
        keys_are_parameters = set(self.inputs) <= named.keys() and set(self.inputs[1:]) <= optional
        if names is None and len(self.inputs) > 1 and keys_are_parameters:
            names = self.inputs
        # A method such as `generate` hands further arguments on to the model, by name.
        hands_on = self.method is not None and any(p.kind is p.VAR_KEYWORD for p in parameters)
        if hands_on and (names is not None or inspect.signature(usual).parameters.keys() >= set(self.inputs)):
            keys = names or self.inputs
            return lambda data: ((), dict(zip(keys, data if self.in_list else [data], strict=True)))
        if names is not None:
            if len(named) == 1 and not takes_several and named.keys().isdisjoint(names):
                return lambda data: ((dict(zip(names, data, strict=True)),), {})
            return lambda data: ((), dict(zip(names, data, strict=True)))
        if not self.inputs:
            return lambda _: ((), {})
        spread = self.in_list and (takes_several or len(self.inputs) == 1)
        return lambda data: (data if spread else (data,), {})

    def begin_steps(self) -> None:
        self._formats.follow_model()

    def forward(self, data: Any, state: State) -> Any:
        if self._recomputed and self.gradients and state.get("req_grad"):
            with self._built.backend.models.wrapping(self._recomputing_wrappers(state["tape"])):
                return self._run(data, state)
        if self.gradients:
            return self._run(data, state)
        backend = self._built.backend
        with backend.autodiff.not_recording(state.get("tape")):
            result = self._run(data, state)
        return map_within(lambda x: backend.tensors.detach(x) if backend.tensors.is_tensor(x) else x, result)

    def _recomputing_wrappers(self, tape: object) -> list[tuple[Layer, LayerWrapper]]:
        """Of layers inside each other the outermost that runs is recomputed. A mere list of layers never runs."""
        running: list[Layer] = []

        def recompute(layer: Layer, call: Callable[..., object], /, *args: object, **kwargs: object) -> object:
            if running or hasattr(self.model, LAZY_SEED):
                return call(*args, **kwargs)
            running.append(layer)
            try:
                return self._built.backend.models.recomputing(layer, call, args, kwargs, tape)
            finally:
                running.pop()

        return [(layer, partial(recompute, layer)) for layer in self._recomputed]

    def _run(self, data: object, state: State) -> object:
        training = self.trainable and state["mode"] == "train"
        if state.get("exporting"):  # Sizes are symbols then, and a refused attempt would stay in the graph.
            return self._call(data, self._formats.settled(data), training, state)
        try:
            known = self._formats.known(data, training)
            if known is not None:
                return self._call(data, known, training, state)
            return self._formats.settle(data, training, lambda chosen: self._call(data, chosen, training, state))
        except Exception as error:
            if not isinstance(error, FepipeError):
                error.add_note(f"{self.model.model_name!r} was given {self._described(data)}.")
                self._note_layer(error)
            raise

    def _note_layer(self, error: Exception) -> None:
        """Name the innermost layer that was running."""
        models = self._built.backend.models
        layers = {id(layer): (name, layer) for name, layer in models.layers(self.model).items() if name}
        owners = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not (running := [layers[owner] for owner in owners if owner in layers]):
            return
        name, layer = running[-1]
        note = f"It failed in its layer {name!r}, {type(layer).__name__}."
        if isinstance(error, IndexError) and len(models.layers(layer)) == 1 and models.has_embedding(layer):
            note += (
                " An id is beyond that layer's table. If it holds positions, truncate your texts. If it holds tokens, "
                "check the tokenizer and the pad_value."
            )
        error.add_note(note)

    def _described(self, data: Any) -> str:
        tensors = self._built.backend.tensors
        given = [
            f"{key!r} {tuple(x.shape)} {tensors.dtype(x)}" if tensors.is_tensor(x) else f"{key!r}, a {type(x).__name__}"
            for key, x in zip(self.inputs, data if self.in_list else [data], strict=False)
        ]
        return " and ".join(given) or "no inputs"

    def _call(self, data: object, input_format: InputFormat, training: bool, state: State) -> object:
        backend = self._built.backend
        precision = None if state.get("exporting") else self._built.precision
        layout = input_format.layout
        args, kwargs = self._arrange(input_format.applied(backend, self._built.device, data))
        kwargs = {**self.arguments, **kwargs} if self.arguments else kwargs
        run = partial(backend.models.forward, self.model, args, kwargs, training, precision, self.method)
        if self._label_count is not None and "labels" in kwargs:
            run = partial(self._weighing_loss, run, self._label_count, kwargs["labels"], state)
        if precision is None and layout is None and not self.intermediate_layers:
            return self._picked(run(), self.outputs)
        finish = partial(self._finished, precision, layout is not None)
        has_layers = bool(self.intermediate_layers)
        result = self._with_layers(run, finish, state) if has_layers else self._picked(run(), self.outputs)
        return result if precision is None and layout is None else map_within(finish, result)

    def _finished(self, precision: str | None, has_layout: bool, value: Tensor) -> Tensor:
        backend = self._built.backend
        if not backend.tensors.is_tensor(value):
            return value
        if precision is not None and backend.tensors.dtype(value) == precision:
            value = backend.tensors.cast(value, "float32")
        return backend.models.usual_layout(value) if has_layout else value

    def _weighing_loss(self, run: Callable[[], object], counter: LabelCount, labels: Tensor, state: State) -> object:
        with counter.watching(labels):
            result = run()
        if isinstance(result, MutableMapping) and "loss" in result and (count := counter.count(labels)) is not None:
            tensors = self._built.backend.tensors
            # The mean of no labels is NaN.
            result["loss"] = tensors.where(count > 0, result["loss"], tensors.constant(0, result["loss"]))
            state.get("loss_weights", {})[self._loss_key] = count
        return result

    def _with_layers(self, run: Callable[[], object], finish: Callable[[Tensor], Tensor], state: State) -> list[object]:
        backend = self._built.backend
        tensors = backend.tensors
        is_recorded = self.gradients and state.get("req_grad")
        seen: dict[str, object] = {}

        def handed_out(value: Tensor) -> Tensor:
            value = finish(value)
            if is_recorded and tensors.is_tensor(value) and "float" in tensors.dtype(value):
                tensors.watch(value, state["tape"])  # Even a frozen layer's output can be differentiated by.
            return value

        def copied(kept: Tensor, like: Tensor) -> Tensor:
            return backend.autodiff.copy(tensors.cast(kept, tensors.dtype(like))) if tensors.is_tensor(like) else like

        def keep(name: str, call: Callable[..., object], /, *args: object, **kwargs: object) -> object:
            output = call(*args, **kwargs)
            seen[name] = map_within(handed_out, output)
            kept = iter(leaves(seen[name]))
            # The model goes on from what is handed out, with a copy that an in-place activation may overwrite.
            return map_within(lambda value: copied(next(kept), value), output)

        own_keys = self.outputs[: -len(self.intermediate_layers)]
        with backend.models.wrapping([(layer, partial(keep, name)) for name, layer in self.intermediate_layers]):
            result = self._picked(run(), own_keys)
        for name, _ in self.intermediate_layers:
            if name not in seen:
                raise OutputError(f"The layer {name!r} of {self.model.model_name!r} did not run, so it has no output.")
        own = list(result) if isinstance(result, list | tuple) and len(result) == len(own_keys) else [result]
        return [*own, *(seen[name] for name, _ in self.intermediate_layers)]

    def _picked(self, result: object, keys: list[str]) -> object:
        """Take a dict that the model returned apart, as far as the output keys ask for that."""
        if self._own_outputs and isinstance(result, list | tuple) and len(result) == len(self._own_outputs):
            if self._output_names or (len(keys) > 1 and set(keys) <= set(self._own_outputs)):
                result = dict(zip(self._own_outputs, result, strict=True))
            elif len(keys) == len(result):
                _refuse_misplaced("outputs", keys, self._own_outputs, self.model)
        if hasattr(result, "dtype") or not isinstance(result, Mapping) or not keys:
            return result
        names = (self._output_names or keys)[: len(keys)]
        if all(name in result for name in names):
            return [result[name] for name in names] if self.out_list else result[names[0]]
        if self._output_names is None and len(keys) == 1:
            is_one_named_output = hasattr(result, "to_tuple") and len(result) == 1
            return next(iter(result.values())) if is_one_named_output else result
        missing = next(name for name in names if name not in result)
        raise OutputError(
            f"{self.model.model_name!r} returns a dict of {quoted(result)}, which has no {missing!r}."
            f"{did_you_mean(missing, result)} Pick as in outputs={{{next(iter(result), 'logits')!r}: 'y_pred'}}."
        )
