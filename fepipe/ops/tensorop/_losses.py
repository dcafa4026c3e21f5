"""The base of losses, and the cross-entropy."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe._core.keys import Names, title
from fepipe.backends import mean_squared_error, reduce_mean, to_number
from fepipe.backends._cross_entropy import CROSS_ENTROPIES, check_labels, label_axis
from fepipe.backends._pairing import fits
from fepipe.backends._protocol import Tensor
from fepipe.errors import ConfigError, LabelError
from fepipe.ops._op import State
from fepipe.ops.tensorop._base import TensorOp


class LossOp(TensorOp):
    """The base of losses. `inputs` is (prediction, truth).

    Args:
        average_loss: give one number for the batch, rather than one for each sample.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = "!infer",
        ds_id: Names = None,
        average_loss: bool = True,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        if type(self).forward.__module__.startswith("fepipe.") and (len(self.inputs), len(self.outputs)) != (2, 1):
            raise ConfigError(
                f"{type(self).__name__} takes inputs=(prediction, truth) and one output, but has "
                f"inputs={self.inputs} and outputs={self.outputs}."
            )
        self.average_loss = average_loss

    @property
    def pred_key(self) -> str:
        return self.inputs[0]

    @property
    def true_key(self) -> str:
        return self.inputs[1]

    def _averaged(self, losses: Tensor) -> Tensor:
        return reduce_mean(losses) if self.average_loss else losses


class CrossEntropy(LossOp):
    """Cross-entropy of a prediction, which holds probabilities unless `from_logits`. They are clipped at 1e-7.

    Args:
        form: "binary", "categorical" (one-hot truth) or "sparse" (class numbers). By default, a truth with one
            label for each row of several scores is sparse, two equal matrices are categorical, and all else is binary.
        class_weights: multiplies each loss by the weight of its true class, which is 1 unless listed.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = "!infer",
        ds_id: Names = None,
        from_logits: bool = False,
        average_loss: bool = True,
        form: str | None = None,
        class_weights: Mapping[int, float] | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, average_loss)
        self.from_logits = from_logits
        self.form = checks.one_of("form", form, (None, *CROSS_ENTROPIES))
        if not isinstance(class_weights, Mapping | None):
            raise ConfigError(f"class_weights must be a dict such as {{0: 2.0}}, but is {class_weights!r}.")
        self.class_weights = class_weights and {
            checks.whole_number("Each class of class_weights", label, 0): checks.number("Each weight", weight, 0)
            for label, weight in class_weights.items()
        }

    def forward(self, data: list[Any], state: State) -> Tensor:
        y_pred, y_true = data
        form = self.form or _form_of(y_pred, y_true)
        loss = CROSS_ENTROPIES[form](y_pred, y_true, self.from_logits, self.average_loss, self.class_weights)
        if state.get("warmup"):
            self._check_values(form, y_pred, y_true)
        return loss

    def _check_values(self, form: str, y_pred: Tensor, y_true: Tensor) -> None:
        """Look once for what raises no error by itself. NaN passes, since finding it is not warm-up's job."""
        scores, truth = to_number(y_pred), to_number(y_true)
        if form == "sparse":
            check_labels(np.nan_to_num(truth), scores.shape[label_axis(y_pred, y_true) or -1])
        elif (wrong := np.isfinite(truth) & ((truth < -1e-4) | (truth > 1 + 1e-4))).any():
            raise LabelError(
                f"The label {truth[wrong].flat[0]} is out of range: {form} cross-entropy, on a prediction of shape "
                f"{scores.shape}, needs truths from 0 to 1. For more than two classes, give the model one output each."
            )
        scores = scores[np.isfinite(scores)]
        if not self.from_logits and ((scores < -1e-2) | (scores > 1 + 1e-2)).any():
            warn(
                f"{title(self)} expects probabilities, but {self.pred_key!r} runs from {scores.min():.3g} to "
                f"{scores.max():.3g}. If the model does not end in softmax or sigmoid, pass from_logits=True."
            )


def _form_of(y_pred: Tensor, y_true: Tensor) -> str:
    shape, other = y_pred.shape, y_true.shape
    if len(shape) == 2 and shape[1] != 1:
        return "categorical" if len(other) == 2 and other[1] != 1 else "sparse"
    if len(shape) > 2 and not fits(shape, other):
        axis = label_axis(y_pred, y_true)
        return "sparse" if axis is not None and shape[axis] != 1 else "binary"
    return "binary"


class MeanSquaredError(LossOp):
    """The mean of the squared error over the last axis. Prediction and truth must have the same shape."""

    def forward(self, data: list[Any], state: State) -> Tensor:
        return self._averaged(mean_squared_error(y_true=data[1], y_pred=data[0]))
