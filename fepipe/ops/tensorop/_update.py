"""The op that trains a model."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from fepipe._core import checks
from fepipe._core.keys import Names
from fepipe._core.stateful import Restore
from fepipe._core.weighted import Weighted
from fepipe.backends._built import built
from fepipe.backends._protocol import Model, Tensor
from fepipe.backends._shared import LAZY_SEED
from fepipe.backends._stateful import ModelTensors, Variables
from fepipe.backends._strategy import BackwardPass, StepStrategy
from fepipe.errors import ConfigError, DisconnectedLossError, ShapeError
from fepipe.ops._op import State
from fepipe.ops.tensorop._accumulator import Accumulator, Totals
from fepipe.ops.tensorop._base import OpOfModel, StepState
from fepipe.ops.tensorop._clipping import clip_by_norm, clip_by_value


@dataclass(slots=True)
class Update:
    """The gradients of a mean loss, which wait to be applied.

    Attributes:
        total_weight: what they weigh among those of other batches.
        weight: how many tokens the mean is over, or None where it is over samples.
    """

    op: "UpdateOp"
    loss: Tensor
    weights: Sequence[Tensor]
    gradients: list[Tensor]
    total_weight: Tensor
    weight: Tensor | None


class UpdateOp(OpOfModel):
    """Train a model: find the gradient of a loss's mean for its trainable weights, and step its optimizer.

    The ops that follow see the new weights. A later loss may still use the earlier forward pass, and its gradients flow
    through the old weights, so the usual GAN orders work on both frameworks. Sparse gradients stay sparse on torch.

    A loss that is a mean over tokens or pixels counts by their number: in gradient accumulation, across processes and
    in the log. So the update and the evaluation's loss do not depend on how a batch was cut.

    | The loss comes from | It counts by |
    |---|---|
    | `CrossEntropy` | the tokens, pixels or samples that it scored |
    | `MeanSquaredError`, `L1_Loss`, `Hinge` | the elements, if the prediction has three axes or more |
    | `FocalLoss`, `DiceLoss` | the samples that have anything to score |
    | `SuperLoss` | the scored values of the loss within |
    | a model that takes `labels` and returns their mean cross-entropy as `loss` | the labels that it scored |
    | an op that reads one such loss and nothing else | that loss's count |
    | your own op | what it puts in `state["loss_weights"][its output key]` |
    | anything else, such as a sum of two losses, or `average_loss=False` | the samples |

    ModelOp sees on the first batch whether a model shifts its labels. Hugging Face's Trainer may also count each text's
    first label, which no causal loss reads. With that label set to -100, the two agree to rounding.

    A Keras model trains as under `Model.fit`, except that `compile`'s settings and its own `train_step` are not used:

    - Regularizers and `add_loss` are trained on. The log and Traces see the loss with them, in evaluation too. Ops and
      `transform` see it without them.
    - With `use_ema=True`, the weights become their averages when `fit` ends. Evaluation, checkpoints and files that are
      saved before then have the weights in training.
    - The loss is scaled for a `LossScaleOptimizer`, by its settings, and under the `"mixed_float16"` policy.
    - Keras weighs a masked batch by its samples, so its `val_loss` agrees only when it evaluates in one batch.

    Args:
        loss_name: the key of the loss.
        gradients: a key that holds a ready list of gradients, one for each trainable weight.
        merge_grad: gradient accumulation: step on every n-th batch, across epochs, with the gradient that the n batches
            would give as one. It holds one more copy of the gradients, in float32.
        defer: step only after all ops have run.
        clip_norm: scale the gradients down to this joint L2 norm.
        clip_value: limit each element of the gradients to this size.
    """

    ACTIVITY_KIND = "backward"

    def __init__(
        self,
        model: Model,
        loss_name: str,
        gradients: str | None = None,
        mode: Names = "train",
        ds_id: Names = None,
        merge_grad: int = 1,
        defer: bool = False,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        if not isinstance(loss_name, str):
            raise ConfigError(f"loss_name must be one key, but is {loss_name!r}. Add losses up in a LambdaOp first.")
        super().__init__([loss_name] if gradients is None else [loss_name, gradients], None, mode, ds_id)
        self._built = built(model, "UpdateOp")
        if model.optimizer is None:
            raise ConfigError(
                f"UpdateOp needs an optimizer, and {model.model_name!r} has none. Give build an optimizer_fn."
            )
        if gradients is not None and self._built.loss_scaler:
            raise ConfigError("Ready gradients miss the loss scaling that float16 needs. Use 'bfloat16', or a loss.")
        self.model = model
        self.loss_name = loss_name
        self.gradients = gradients
        self.merge_grad = checks.whole_number("merge_grad", merge_grad)
        self.defer = defer
        self.clip_norm = None if clip_norm is None else checks.number("clip_norm", clip_norm, 1e-30)
        self.clip_value = None if clip_value is None else checks.number("clip_value", clip_value, 1e-30)
        model.loss_name.add(loss_name)
        self._trainable = self._built.backend.models.trainable(model)
        self._accumulator = Accumulator(model)
        # Variables that a guard sets: the highest loss and gradient norm that it lets pass.
        self.guard_limits: tuple[Tensor, Tensor] | None = None

    def get_fe_loss_keys(self) -> set[str]:
        return {self.loss_name}

    def fe_retain_graph(self, retain: bool | None = None) -> bool | None:
        return True if self.gradients is None else None

    def begin_steps(self) -> None:
        backend = self._built.backend
        self._trainable = backend.models.trainable(self.model)
        # A step that makes variables while it is traced is traced twice.
        is_ready = self.model.current_optimizer is not None and not hasattr(self.model, LAZY_SEED)
        if is_ready and not self._built.strategy.is_dry_run:
            backend.optimizers.prepare_update(self.model.current_optimizer, self.model)

    def forward(self, data: list[Tensor], state: State) -> None:
        if not isinstance(state, StepState):
            raise ConfigError("An UpdateOp runs only inside a Network.")
        backend = state.backend
        weights = self._trainable()
        if not backend.tensors.is_tensor(data[0]) or "float" not in backend.tensors.dtype(data[0]):
            raise self._disconnected(f"it is {getattr(data[0], 'dtype', type(data[0]).__name__)}, not a float tensor")
        if not weights:
            raise DisconnectedLossError(
                f"{self.model.model_name!r} has no trainable weight for {self.loss_name!r} to train."
            )
        loss = backend.tensors.reduce("mean", data[0], None, False) if len(data[0].shape) else data[0]
        loss = state.for_whole_batch(self.loss_name, loss) if state.summed_losses else loss
        count = state.weight_of(self.loss_name)
        if count is not None and self.merge_grad > 1:  # The Accumulator reads it.
            count = backend.tensors.with_the_checks(count)
        if self.gradients:
            gradients = self._ready(data[1], weights, state)
        else:
            gradients = self._differentiate(loss, weights, count, state)
        if type(None) in map(type, gradients):
            weights = [weight for weight, gradient in zip(weights, gradients, strict=True) if gradient is not None]
            gradients = [gradient for gradient in gradients if gradient is not None]
        if not gradients:
            raise self._disconnected("no gradient reaches any of its weights")
        total_weight = state.strategy.weight_of_batch(state.samples if count is None else count)
        state.updates.add(Update(self, loss, weights, gradients, total_weight, count))

    def _disconnected(self, finding: str) -> DisconnectedLossError:
        return DisconnectedLossError(
            f"The loss {self.loss_name!r} is not connected to {self.model.model_name!r}: {finding}, so the model would "
            "never learn. Compute the loss from this model's output, with no detach, stop_gradient, argmax or NumPy "
            "on the way, and check that the UpdateOp names the right model."
        )

    def _ready(self, gradients: object, weights: Sequence[Tensor], state: StepState) -> list[Tensor]:
        if not isinstance(gradients, list | tuple) or len(gradients) != len(weights):
            raise ConfigError(
                f"{self.gradients!r} must be a list of {len(weights)} gradients, one for each trainable weight of "
                f"{self.model.model_name!r}, as GradientOp(model=...) gives."
            )
        if state.is_dry_run:
            for place, (gradient, weight) in enumerate(zip(gradients, weights, strict=True)):
                if gradient is not None and (shape := tuple(getattr(gradient, "shape", ()))) != tuple(weight.shape):
                    raise ShapeError(
                        f"Gradient {place} of {self.gradients!r} has the shape {shape}, but trainable weight {place} "
                        f"of {self.model.model_name!r} has {tuple(weight.shape)}. Keep the order of the weights."
                    )
        detach = state.backend.autodiff.detach_gradient
        return [None if gradient is None else detach(gradient) for gradient in gradients]

    def _differentiate(
        self, loss: Tensor, weights: Sequence[Tensor], count: Tensor | None, state: StepState
    ) -> list[Tensor]:
        backend = state.backend
        tape = state["tape"]
        if penalties := backend.models.penalties(self.model):
            if state.is_dry_run:  # The penalties' gradients would hide a loss that reaches no weight.
                alone = backend.autodiff.weight_gradients(loss, weights, tape, True)
                if all(gradient is None for gradient in alone):
                    return alone
            loss = loss + sum(backend.tensors.cast(penalty, backend.tensors.dtype(loss)) for penalty in penalties)
        accumulated = None if self.merge_grad == 1 else self._totals_if_ending
        scale = self.loss_scale(state)
        asked = BackwardPass(self.model, self._trainable, loss, weights, tape, state.retain, scale, count, accumulated)
        return state.strategy.backward(backend, asked)

    def _totals_if_ending(self) -> Weighted[dict[int, Tensor]] | None:
        return self._accumulator.so_far() if self.batches_waiting() + 1 >= self.merge_grad else None

    def loss_scale(self, state: StepState) -> Tensor | None:
        """Return what the loss is multiplied by for the backward pass, if it is."""
        if (scaler := self._built.loss_scaler) is None:
            return None
        return state.strategy.loss_scale(scaler.scale * 1.0, state["batch_size"], state.total_samples)

    def prepare_update(self, update: Update, strategy: StepStrategy) -> None:
        """Do what must stand outside any branch of a graph. Gradients that accumulate are reduced later."""
        if self.model.current_optimizer is not None:
            self._built.backend.optimizers.prepare_update(self.model.current_optimizer, self.model)
            if self.merge_grad == 1:
                update.weights, update.gradients = strategy.reduce(
                    self._trainable, update.weights, update.gradients, update.weight
                )
        if self.merge_grad > 1:
            self._accumulator.prepare(update.weights)

    def apply_update(self, update: Update, strategy: StepStrategy) -> None:
        """Pass gradients through the loss scaler, the accumulator and clipping to the optimizer, if that is on."""
        if self.model.current_optimizer is None:
            return
        if (scaler := self._built.loss_scaler) is None:
            self._accumulate(update, strategy)
            return
        is_finite = self._built.backend.autodiff.all_finite(update.gradients)
        if self.merge_grad > 1:  # The gradients have not been reduced yet.
            is_finite = strategy.holds_everywhere(is_finite)
        scaler.step_if(is_finite, lambda: self._accumulate(update, strategy))

    def _accumulate(self, update: Update, strategy: StepStrategy) -> None:
        gradients = list(update.gradients)
        if not strategy.is_dry_run:  # They are as large as the model, and only a dry run reads them again.
            update.gradients = []
        if self.merge_grad == 1:
            self._step(update.weights, gradients, may_overwrite=self.gradients is None and not strategy.is_dry_run)
            return
        tensors = self._built.backend.tensors

        def step_on_mean(reached: list[Tensor], totals: Weighted[list[Tensor]]) -> None:
            weights, means = strategy.divide(self._trainable, reached, totals)
            for place, weight in enumerate(weights):
                means[place] = tensors.cast(means[place], tensors.dtype(weight))
            self._step(weights, means, may_overwrite=True)

        self._accumulator.add(update.weights, gradients, update.total_weight)
        del gradients  # The means take their place in memory.
        self._accumulator.release_after(self.merge_grad, self._trainable(), step_on_mean)

    def _step(self, weights: Sequence[Tensor], gradients: list[Tensor], may_overwrite: bool) -> None:
        backend = self._built.backend
        if self.clip_value is not None:
            clip_by_value(backend, gradients, self.clip_value)
        if self.clip_norm is not None:
            gradients = clip_by_norm(backend, gradients, self.clip_norm, may_overwrite)
        backend.optimizers.update(self.model.current_optimizer, weights, gradients)

    def batches_waiting(self) -> int:
        """Count the batches whose gradients have accumulated since the optimizer last stepped."""
        return 0 if self.merge_grad == 1 else self._accumulator.batches()

    def update_variables(self) -> list[Tensor]:
        """List what an update changes beside the model and its optimizer."""
        return [*self._accumulator.variables(), *self._built.scaler_variables]

    def state_dict(self) -> Totals:
        return self._accumulator.state_dict()

    def merge_states(self, own: Totals, states: Sequence[Totals]) -> Totals:
        return Accumulator.merge_states(own, states)

    def load_state_dict(self, state: Totals) -> None:
        self._accumulator.load_state_dict(state)


class UpdateState:
    """All that an UpdateOp's update changes, but for the weights."""

    def __init__(self, op: UpdateOp) -> None:
        self._op = op

    def snapshot(self) -> Restore:
        model = self._op.model
        settings = built(model)
        stack = ExitStack()
        stack.callback(self._op.load_state_dict, self._op.state_dict())
        stack.callback(Variables(settings.backend, settings.scaler_variables).snapshot())
        if model.current_optimizer is not None:
            settings.backend.optimizers.prepare_update(model.current_optimizer, model)
            stack.callback(ModelTensors(settings.backend, model, optimizer=model.current_optimizer).snapshot())
        return stack.close
