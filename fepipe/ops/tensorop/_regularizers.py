"""Ops that make a loss from another loss."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.keys import Names
from fepipe._core.stateful import preserved
from fepipe.backends import clip_by_value, exp, lambertw, reduce_sum, to_number, where
from fepipe.backends._built import built
from fepipe.backends._math import alike
from fepipe.backends._pairing import as_float, blanked, masked_mean, padding_mask
from fepipe.backends._protocol import Backend, Model, Tensor
from fepipe.backends._registry import framework_tensors, get_backend, tensors_of
from fepipe.backends._scored import count_scored, scored_places, scored_samples
from fepipe.backends._stateful import Variables
from fepipe.errors import ConfigError
from fepipe.ops._common import wrong_keys
from fepipe.ops._op import State
from fepipe.ops.tensorop._base import OpOfModel, TensorOp
from fepipe.ops.tensorop._losses import LossOp

_THRESHOLD_RATE = 0.1


class L2Regularizaton(OpOfModel):
    """Add beta * sum(w ** 2) / 2, over the model's trainable weights, to the loss in `inputs`.

    `L2Regularization` is the same class. `L2Regularizaton` is FastEstimator's spelling.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        model: Model,
        mode: Names = None,
        beta: float = 0.01,
        *,
        ds_id: Names = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        if (len(self.inputs), len(self.outputs)) != (1, 1):
            raise wrong_keys(self, "one loss and one output")
        built(model, "L2Regularizaton")
        self.model = model
        self.beta = checks.number("beta", beta, 0)
        self.in_list = False

    def forward(self, data: Tensor, state: State) -> Tensor:
        weights = built(self.model).backend.models.trainable(self.model)()
        loss, *squares = alike(data, *(reduce_sum(as_float(weight) ** 2) for weight in weights))
        return loss + self.beta / 2 * sum(squares)


# Checkpoints hold the name of the class, so it keeps FastEstimator's spelling.
L2Regularization = L2Regularizaton


class SuperLoss(LossOp):
    """Weigh each sample by a confidence that falls as its loss rises above a threshold, which helps with noisy labels.

    The keys, mode and ds_id are those of `loss`. The result is below 0 for samples that are easier than the threshold.

    Args:
        threshold: a number, or "exp" for a running mean of the training loss, which other modes only read. The
            mean moves once a batch, and is part of a checkpoint.
        regularization: the larger it is, the closer every confidence stays to 1.
        output_confidence: a key for each sample's confidence.
    """

    def __init__(
        self,
        loss: LossOp,
        threshold: float | str = "exp",
        regularization: float = 1.0,
        average_loss: bool = True,
        output_confidence: str | None = None,
    ) -> None:
        if not isinstance(loss, LossOp) or isinstance(loss, SuperLoss) or len(loss.outputs) != 1:
            raise ConfigError(f"SuperLoss wraps a LossOp with one output, such as CrossEntropy, but got {loss!r}.")
        outputs = loss.outputs if output_confidence is None else [*loss.outputs, output_confidence]
        TensorOp.__init__(self, loss.inputs, outputs, loss.mode, loss.ds_id)
        self.in_list = loss.in_list
        self.loss = copy.copy(loss)
        self.loss.average_loss = False
        self.ignore_label: int | None = getattr(loss, "ignore_label", None)
        if isinstance(threshold, str):
            self.threshold: float | str = checks.one_of("threshold", threshold, ["exp"])
        else:
            self.threshold = checks.number("threshold", threshold)
        self.regularization = checks.number("regularization", regularization, 1e-30)
        self.average_loss = checks.flag("average_loss", average_loss)
        self.mixes_samples = threshold == "exp"
        self.stops_gradients = threshold == "exp" or output_confidence is not None
        self._backend: Backend | None = None
        # The running mean of the training loss, which is NaN until a batch has been trained on.
        self._mean: Tensor = np.array(np.nan, np.float32) if threshold == "exp" else None

    def child_ops(self) -> Sequence[TensorOp]:
        return [self.loss]

    def build(self, framework: str, device: Any = None) -> None:
        super().build(framework, device)
        self._backend = get_backend(framework)
        if self._mean is not None:
            self._mean = self._backend.graphs.variable(to_number(self._mean).copy(), device)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {} if self._mean is None else {"train": to_number(self._mean).copy()}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        if self._mean is not None:
            self._keep(np.array(state.get("train", np.nan), np.float32))

    def _keep(self, mean: Tensor) -> None:
        if self._backend is None:
            self._mean = np.array(to_number(mean), np.float32)
        else:
            self._backend.graphs.assign(self._mean, mean)

    def each_sample(self, data: list[Tensor], state: State) -> Tensor:
        if self._backend is None or self._mean is None:
            return super().each_sample(data, state)
        with preserved(Variables(self._backend, [self._mean])):
            return super().each_sample(data, state)

    def _threshold(self, losses: Tensor, mask: Tensor | None, mode: str) -> Tensor:
        if self._mean is None:
            return self.threshold
        latest = masked_mean(losses, mask)
        tensors = tensors_of(latest)
        before = tensors.constant(self._mean, latest)
        if mode != "train":  # A threshold that moved would make the result depend on the batch size.
            return where(before == before, before, 0.0)
        mean = where(before == before, before + _THRESHOLD_RATE * (latest - before), latest)
        if mask is not None:  # A batch with nothing to score says nothing of the mean.
            mean = where(count_scored(losses, mask) > 0, mean, before)
        # A batch that is not finite must not spoil the batches after it.
        self._keep(where(tensors.call("isfinite", mean), mean, before))
        return mean if mask is None else where(mean == mean, mean, 0.0)

    def _scored(self, data: list[Tensor]) -> Tensor | None:
        if self.ignore_label is not None:
            return scored_samples(scored_places(data[0], data[1], self.ignore_label))
        return padding_mask(data[0]) if framework_tensors(data[0]) else None

    def forward(self, data: Any, state: State) -> list[Tensor]:
        losses = self.loss.forward(data, state)
        losses = losses[0] if isinstance(losses, list | tuple) else losses
        if not len(losses.shape):
            raise ConfigError(
                f"SuperLoss needs a loss for each sample, but {type(self.loss).__name__} gives one for the batch. "
                "Its forward must not average when self.average_loss is False."
            )
        # The confidence minimises the result, so no gradient needs to flow through it.
        fixed = tensors_of(losses).detach(losses)
        mask = self._scored(data) if self.in_list else None
        threshold = self._threshold(fixed, mask, state["mode"])
        log_confidence = -lambertw(clip_by_value((fixed - threshold) / (2 * self.regularization), -1 / math.e))
        confidence = exp(log_confidence)
        weighted = (losses - threshold) * confidence + self.regularization * log_confidence**2
        return [self._averaged(blanked(weighted, mask), mask, state), confidence][: len(self.outputs)]
