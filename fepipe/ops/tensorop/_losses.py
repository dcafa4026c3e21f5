"""The losses that compare a prediction with its target."""

import copy
from collections.abc import Mapping

import numpy as np

from fepipe import backends
from fepipe._core import checks
from fepipe._core.keys import Names, title, to_list
from fepipe._core.labels import checked_ignore_label
from fepipe.backends._cross_entropy import CROSS_ENTROPIES, SPARSE_ADVICE, label_axes, scored_rows
from fepipe.backends._losses import MASK_ADVICE, REDUCTIONS, focal_alpha, paired_shares
from fepipe.backends._pairing import as_float, blanked, checked_shares, fits, masked_mean, padding_mask
from fepipe.backends._protocol import Tensor
from fepipe.backends._registry import tensors_of
from fepipe.backends._scored import count_scored, scored_places, scored_samples
from fepipe.errors import ConfigError, DataError, LabelError
from fepipe.ops._common import wrong_keys
from fepipe.ops._op import State
from fepipe.ops.tensorop._base import StepState, TensorOp
from fepipe.ops.tensorop._loss_forms import (
    FORM_ADVICE,
    ROUNDING,
    LossForm,
    dense_form,
    form_by_shape,
    plain_form,
    sparse_form,
)


class LossOp(TensorOp):
    """The base of losses. `inputs` is (prediction, target). These rules hold for the built-in ones:

    - Shapes that would broadcast, such as (B, 1) against (B,), raise `ShapeError`. Binary `CrossEntropy` takes them.
    - A label out of range raises a `LabelError` that names its sample, in a graph too. A GPU stays usable after it.
    - A prediction that should hold probabilities and does not raises an error in warm-up.
    - Where a probability is too small to carry a gradient, the logits of the softmax or sigmoid that has just made it
      are used, so a confidently wrong model recovers. Other probabilities are clipped as the framework clips them.
    - A NaN in a sample's prediction gives NaN in that sample's loss. With class numbers and probabilities, only the
      true class's probability is read.
    - Places that a Keras mask marks as padding, as from `Embedding(mask_zero=True)`, count in no loss or metric.
    - `ignore_label` leaves out the places whose target has that value. A batch with nothing to score gives 0 and zero
      gradients. In a one-hot or binary target it cannot be 0 or 1. `Onehot(ignore_label=)` fills the whole row with it,
      and the loss then needs the same `ignore_label`. `CutMixBatch` keeps these marks in a mask; `MixUpBatch` does not.

    Args:
        average_loss: give one number for the batch, rather than one for each sample.
    """

    def __init__(
        self,
        inputs: Names = None,
        outputs: Names = None,
        mode: Names = "!infer",
        ds_id: Names = None,
        average_loss: bool = True,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        if type(self).forward.__module__.startswith("fepipe.") and (len(self.inputs), len(self.outputs)) != (2, 1):
            raise wrong_keys(self, "inputs=(prediction, target) and one output")
        self.average_loss = checks.flag("average_loss", average_loss)

    @property
    def pred_key(self) -> str:
        """The key of the prediction."""
        return self.inputs[0]

    @property
    def true_key(self) -> str:
        """The key of the target."""
        return self.inputs[1]

    def each_sample(self, data: list[Tensor], state: State) -> Tensor:
        """Return one loss for each sample, which is the mean over its tokens or pixels. It changes no state."""
        twin = copy.copy(self)
        twin.average_loss = False
        own_state = copy.copy(state)
        own_state["loss_weights"] = {}
        losses = to_list(twin.forward(data if self.in_list else data[0], own_state))[0]
        axes = tuple(range(1, len(losses.shape)))
        return masked_mean(losses, padding_mask(data[0]), axes) if axes else losses

    def _note_count(self, state: State, count: Tensor | None) -> None:
        """Say how many tokens or pixels the output is a mean over. None is for the batch's samples."""
        counts = state.get("loss_weights", {})
        if count is None or not self.average_loss:
            counts.pop(self.outputs[0], None)
        else:
            counts[self.outputs[0]] = count

    def _averaged(self, losses: Tensor, mask: Tensor | None, state: State, each: Tensor = 1) -> Tensor:
        """Each of the losses is itself a mean over `each` values."""
        if not self.average_loss or (mask is None and len(losses.shape) < 2):
            self._note_count(state, None)
        else:
            self._note_count(state, _times(count_scored(losses, mask), each))
        return masked_mean(losses, mask) if self.average_loss else losses

    def _mean_error(self, losses: Tensor, y_pred: Tensor, state: State) -> Tensor:
        """Average losses that are means over the prediction's last axis."""
        mask = padding_mask(y_pred)
        rows_are_whole = mask is None or len(mask.shape) < len(y_pred.shape)
        return self._averaged(losses, mask, state, backends.get_shape(y_pred)[-1] if rows_are_whole else 1)

    def _expect_probabilities(self, y_pred: Tensor, state: State, way_out: str) -> None:
        """Look once, in warm-up. NaN passes, since finding it is not warm-up's job."""
        if not state.get("warmup"):
            return
        scores = backends.to_number(y_pred)
        scores = scores[np.isfinite(scores)]
        if ((scores < -1e-2) | (scores > 1 + 1e-2)).any():
            raise DataError(
                f"{title(self)} expects probabilities, but {self.pred_key!r} runs from {scores.min():.3g} to "
                f"{scores.max():.3g}. If the model does not end in softmax or sigmoid, {way_out}."
            )


def _times(count: Tensor, factor: Tensor) -> Tensor:
    """A graph's open sizes are int32, and do not mix with its counts."""
    tensors = tensors_of(count)
    return count * (tensors.constant(factor, count) if tensors.is_tensor(count) else factor)


def _checked_weights(name: str, weights: Mapping[int, float] | None) -> dict[int, float] | None:
    if not isinstance(weights, Mapping | None):
        raise ConfigError(f"{name} must be a dict such as {{0: 2.0}}, but is {weights!r}.")
    return {
        checks.whole_number(f"Each key of {name}", number, 0): checks.number(f"Each value of {name}", weight, 0)
        for number, weight in (weights or {}).items()
    } or None


class CrossEntropy(LossOp):
    """The usual loss for classification. The prediction holds probabilities, or logits with `from_logits=True`.

    The target holds class numbers, one-hot or soft labels, or values from 0 to 1 for the binary form. With no `form`,
    the first batch settles the form for the run:

    | Target | Prediction | Form |
    |---|---|---|
    | one label for each row of scores | any | sparse |
    | the prediction's shape, adding up to at most 1 | a softmax | categorical |
    | the same shape, adding up to 1 | logits | categorical; every later target must add up to 1 too |
    | the same shape, with empty rows and none above 1 | logits, but not an image's | an error: pass `form=` |
    | any other | a softmax | an error: pass `form=` |
    | any other | logits or sigmoids | binary |

    For logits and a one-hot matrix that `Onehot` did not make, up to 1,024 training samples are read first, in case
    some have several labels.

    Args:
        form: "binary", "categorical" (one-hot or soft labels) or "sparse" (class numbers).
        class_weights: a dict such as {1: 2.0}, which multiplies each loss by the weight of its true class. The mean
            divides by the number of scored places, as in Keras, and not by the sum of their weights, as in torch.
        class_axis: 1 or -1. On torch a sequence may have its classes on either; give it where both fit.
        ignore_label: a target that is not scored, such as -100 for padding or 255 for unlabelled pixels.
        label_smoothing: the share of each target that is spread evenly over all classes, or both binary outcomes.
        sample_weight: the key of a factor from 0 up for each sample, or for each token or pixel. A place of weight 0
            still counts in the mean's divisor, and an ignored one does not.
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
        *,
        class_axis: int | None = None,
        ignore_label: int | None = None,
        label_smoothing: float = 0.0,
        sample_weight: str | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, average_loss)
        self.from_logits = checks.flag("from_logits", from_logits)
        self.form = checks.one_of("form", form, (None, *CROSS_ENTROPIES))
        self.class_weights = _checked_weights("class_weights", class_weights)
        self.class_axis = checks.one_of("class_axis", class_axis, (None, 1, -1))
        self.ignore_label = checked_ignore_label(ignore_label)
        self.label_smoothing = checks.number("label_smoothing", label_smoothing, 0, 1)
        if not isinstance(sample_weight, str | None):
            raise ConfigError(
                f"sample_weight must be the key of the weights in the batch, but is {type(sample_weight).__name__}."
            )
        self.sample_weight = sample_weight
        self.inputs = [*self.inputs, *to_list(sample_weight)]
        # What the first batch has settled, for each kind of shapes.
        self._settled: dict[tuple[str | None, int], LossForm] = {}

    def forward(self, data: list[Tensor], state: State) -> Tensor:
        y_pred, y_true = data[:2]
        if not self.from_logits:
            self._expect_probabilities(y_pred, state, "pass from_logits=True")
        elif self._has_no_options():
            loss = tensors_of(y_pred).usual_cross_entropy(y_pred, y_true)
            if loss is not None:
                self._note_count(state, None)
                return loss
        form = self._form_for(y_pred, y_true, state)
        if form.provisional:
            y_true = _checked_to_add_up(y_true, y_pred, form, self.ignore_label)
        loss = CROSS_ENTROPIES[form.name](
            y_pred,
            y_true,
            self.from_logits,
            self.average_loss,
            self.class_weights,
            class_axis=self.class_axis if form.name == "binary" else form.axis,
            ignore_label=self.ignore_label,
            label_smoothing=self.label_smoothing,
            sample_weight=None if self.sample_weight is None else data[2],
        )
        self._note_count(state, self._count(y_pred, y_true, form) if self.average_loss else None)
        return loss

    def _has_no_options(self) -> bool:
        weighs_alike = not self.class_weights and self.ignore_label is None and self.sample_weight is None
        return weighs_alike and self.average_loss and not self.label_smoothing and self.form in (None, "sparse")

    def _count(self, y_pred: Tensor, y_true: Tensor, form: LossForm) -> Tensor | None:
        if len(y_pred.shape) < 3 and self.ignore_label is None and padding_mask(y_pred) is None:
            return None
        mask = scored_places(y_pred, y_true, self.ignore_label)
        targets = count_scored(y_true, mask)
        return targets // y_pred.shape[form.axis or -1] if form.name == "categorical" else targets

    def rests_on_few_truths(self, mode: str) -> bool:
        """Tell whether more targets could change its form. In training, warm-up has shown it a batch by now."""
        if mode == "train":
            return self._settled.get((None, 2), LossForm("")).provisional
        return self.form is None and self.from_logits and not self._settled

    def expect_several_labels(self) -> None:
        """Take a matrix of targets as binary, however the next batch looks."""
        self._settled[None, 2] = LossForm("binary")

    def _form_for(self, y_pred: Tensor, y_true: Tensor, state: State) -> LossForm:
        name = self.form or form_by_shape(y_pred, y_true)
        rank = len(y_pred.shape)
        if name == "binary" or (name is not None and (rank < 3 or self.class_axis is not None)):
            return plain_form(name, None if name == "binary" else self.class_axis)
        held = self._settled.get((name, rank))
        if name != "sparse" and fits(y_pred.shape, y_true.shape):
            form = held or dense_form(y_pred, y_true, name, self.class_axis, self.from_logits, self.ignore_label)
        elif name == "sparse" and (axes := label_axes(y_pred, y_true)):
            form = held if held and held.axis in axes else sparse_form(y_pred, axes, self.from_logits)
        else:
            return LossForm(str(name))  # The loss says what is wrong with the shapes.
        if state.get("warmup") or (isinstance(state, StepState) and not state.is_dry_run):
            self._settled[name, rank] = form
        return form


def _checked_to_add_up(y_true: Tensor, y_pred: Tensor, form: LossForm, ignore_label: int | None) -> Tensor:
    tensors = tensors_of(y_pred, y_true)
    axis = form.axis or -1
    y_true = tensors.constant(y_true, as_float(y_pred))
    mask = scored_rows(y_pred, y_true, ignore_label, axis, True)
    shares = checked_shares(blanked(y_true, mask), "categorical cross-entropy", SPARSE_ADVICE)
    sums = blanked(tensors.reduce("sum", shares, axis, True), mask, 1)
    wrong = backends.abs(sums - 1) > ROUNDING

    def fail() -> None:
        total, marks = tensors.to_numpy(sums), tensors.to_numpy(wrong)
        error = LabelError(
            f"The first targets added up to 1, so the loss is categorical, but one adds up to {total[marks][0]:g}. "
            + FORM_ADVICE
        )
        error.rows = np.unique(np.nonzero(marks)[0]).tolist()  # type: ignore[attr-defined]
        raise error

    # A graph runs the check only if the result depends on it.
    return y_true + 0 * tensors.checked(sums, wrong, fail)


class _PlainLoss(LossOp):
    """A loss with no settings of its own."""

    def __init__(
        self, inputs: Names, outputs: Names, mode: Names = "!infer", ds_id: Names = None, average_loss: bool = True
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, average_loss)


class MeanSquaredError(_PlainLoss):
    """The mean of the squared error over the last axis. Prediction and target must have the same shape."""

    def forward(self, data: list[Tensor], state: State) -> Tensor:
        return self._mean_error(backends.mean_squared_error(y_true=data[1], y_pred=data[0]), data[0], state)


class Hinge(_PlainLoss):
    """The mean of max(0, 1 - target * prediction) over the last axis. Targets are -1 or 1, in the same shape."""

    def forward(self, data: list[Tensor], state: State) -> Tensor:
        return self._mean_error(backends.hinge(y_true=data[1], y_pred=data[0]), data[0], state)


class L1_Loss(LossOp):
    """The mean over the last axis of a function of the absolute error d. Both inputs must have the same shape.

    Args:
        loss_type: "L1" is d. "Smooth" is d ** 2 / (2 * beta) below beta, and d - beta / 2 above. "Huber" is that
            times beta.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = "!infer",
        ds_id: Names = None,
        average_loss: bool = True,
        loss_type: str = "L1",
        beta: float = 1.0,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, average_loss)
        self.loss_type = checks.one_of("loss_type", loss_type, ("L1", "Smooth", "Huber"))
        self.beta = checks.number("beta", beta, 1e-30)

    def forward(self, data: list[Tensor], state: State) -> Tensor:
        y_pred, y_true = data
        if self.loss_type == "L1":
            return self._mean_error(backends.l1_loss(y_true, y_pred), y_pred, state)
        loss = backends.huber if self.loss_type == "Huber" else backends.smooth_l1_loss
        return self._mean_error(loss(y_true, y_pred, self.beta), y_pred, state)


class FocalLoss(LossOp):
    """Binary cross-entropy of each element, times (1 - the probability of its target) ** gamma.

    The target has the prediction's shape, or holds class numbers, which count as their one-hot rows.

    Args:
        alpha: the weight of positives, with 1 - alpha for negatives. None or -1 weighs both by 1.
        sample_reduction: "sum", "mean" or "none", for the batch axis.
        shape_reduction: the same, for the axes of a sample.
        normalize: divide each sample by the sum of its target, or by 1 if that is more.
        ignore_label: a target that is not scored. A sample with nothing else gives 0, and is left out of the mean.
        class_axis: 1 or -1, where class numbers fit both.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        gamma: float = 2.0,
        alpha: float | None = 0.25,
        sample_reduction: str | None = "mean",
        shape_reduction: str | None = "sum",
        from_logits: bool = False,
        normalize: bool = True,
        mode: Names = "!infer",
        *,
        ds_id: Names = None,
        ignore_label: int | None = None,
        class_axis: int | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, average_loss=sample_reduction in ("sum", "mean"))
        self.gamma = checks.number("gamma", gamma, 0)
        self.alpha = focal_alpha(alpha)
        self.sample_reduction = checks.one_of("sample_reduction", sample_reduction, REDUCTIONS)
        self.shape_reduction = checks.one_of("shape_reduction", shape_reduction, REDUCTIONS)
        self.from_logits = checks.flag("from_logits", from_logits)
        self.normalize = checks.flag("normalize", normalize)
        self.ignore_label = checked_ignore_label(ignore_label)
        self.class_axis = checks.one_of("class_axis", class_axis, (None, 1, -1))

    def forward(self, data: list[Tensor], state: State) -> Tensor:
        y_pred, y_true = data
        if not self.from_logits:
            self._expect_probabilities(y_pred, state, "pass from_logits=True")
        over_samples = self.sample_reduction if self.average_loss else "none"
        settings = self.gamma, self.alpha, self.from_logits, self.normalize, self.shape_reduction, over_samples
        loss = backends.focal_loss(
            y_true, y_pred, *settings, ignore_label=self.ignore_label, class_axis=self.class_axis
        )
        samples = scored_samples(scored_places(y_pred, y_true, self.ignore_label)) if over_samples == "mean" else None
        self._note_count(state, None if samples is None else count_scored(samples, samples))
        return loss


class DiceLoss(LossOp):
    """The negative Dice score, from -1 to 0, of probabilities against masks of the same shape or of class numbers.

    The channels are on axis 1 on torch and last on TensorFlow. A mask of class numbers, or one for a single channel,
    may lack that axis, or keep it last on both, as ReadImage gives it.

    Args:
        soft_dice: square the prediction and the target in the denominator.
        channel_average: give one number for all channels.
        channel_weights: multiply each channel's score, by 1 unless listed, before their plain mean.
        ignore_label: a target that is not scored. A sample with nothing else gives 0, and is left out of the mean.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = "!infer",
        ds_id: Names = None,
        soft_dice: bool = False,
        average_loss: bool = True,
        channel_average: bool = True,
        channel_weights: Mapping[int, float] | None = None,
        epsilon: float = 1e-6,
        *,
        ignore_label: int | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, average_loss)
        self.soft_dice = checks.flag("soft_dice", soft_dice)
        self.channel_average = checks.flag("channel_average", channel_average)
        self.channel_weights = _checked_weights("channel_weights", channel_weights)
        self.epsilon = checks.number("epsilon", epsilon, 0)
        self.ignore_label = checked_ignore_label(ignore_label)

    def forward(self, data: list[Tensor], state: State) -> Tensor:
        y_pred, y_true, mask = paired_shares(data[0], data[1], self.ignore_label, tensors_of(*data).channel_axis)
        self._expect_probabilities(y_pred, state, "add one")
        y_true = checked_shares(y_true, "the Dice loss", MASK_ADVICE)
        samples = scored_samples(mask)
        settings = self.soft_dice, self.average_loss and samples is None, self.channel_average, self.channel_weights
        losses = -backends.dice_score(blanked(y_pred, mask), y_true, *settings, epsilon=self.epsilon)
        self._note_count(state, None if samples is None else count_scored(samples, samples))
        return masked_mean(losses, samples, 0) if self.average_loss and samples is not None else losses
