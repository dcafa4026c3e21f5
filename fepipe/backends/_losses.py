"""Losses other than the cross-entropies. All but `dice_score` take the target first.

All need equal shapes, though `focal_loss` and `dice_score` take class numbers too.
"""

import math
from collections.abc import Mapping, Sequence

from fepipe._core import checks
from fepipe.backends._conversion import to_number
from fepipe.backends._cross_entropy import binary_losses, blame_labels, class_numbers, label_axis
from fepipe.backends._math import abs, clip_by_value, where
from fepipe.backends._pairing import (
    as_float,
    blanked,
    checked_labels,
    checked_shares,
    fits,
    masked_mean,
    padding_mask,
    paired,
    shape_text,
)
from fepipe.backends._reductions import reduce_max, reduce_sum
from fepipe.backends._registry import tensors_of
from fepipe.backends._scored import as_labels, scored_places, scored_samples, scored_shares
from fepipe.backends._tensors import Axes, Tensor
from fepipe.errors import ConfigError, ShapeError

REDUCTIONS = ("sum", "mean", "none", None)
MASK_ADVICE = "Divide a mask of 0 and 255 by 255. For class numbers, give the model a channel for each class."
_TINY = 1e-30


def _mean_of_last_axis(errors: Tensor, y_pred: Tensor) -> Tensor:
    """Average over the last axis, unless that is the batch axis. The prediction's padded places get 0."""
    return masked_mean(errors, padding_mask(y_pred), -1) if len(errors.shape) > 1 else errors


def _errors(y_true: Tensor, y_pred: Tensor) -> Tensor:
    y_pred, y_true = paired(y_pred, y_true)
    return blanked(y_pred - y_true, padding_mask(y_pred))


def mean_squared_error(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """Return the mean of the squared error over the last axis."""
    return _mean_of_last_axis(_errors(y_true, y_pred) ** 2, y_pred)


def l1_loss(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """Return the mean of the absolute error over the last axis."""
    return _mean_of_last_axis(abs(_errors(y_true, y_pred)), y_pred)


def huber(y_true: Tensor, y_pred: Tensor, beta: float = 1.0) -> Tensor:
    """Return the mean over the last axis of d ** 2 / 2 for an error d below beta, else beta * (d - beta / 2)."""
    distance = abs(_errors(y_true, y_pred))
    near = clip_by_value(distance, None, checks.number("beta", beta, _TINY))
    return _mean_of_last_axis(near * (distance - near / 2), y_pred)


def smooth_l1_loss(y_true: Tensor, y_pred: Tensor, beta: float = 1.0) -> Tensor:
    """Return `huber` divided by beta, so that large errors count as in `l1_loss`."""
    return huber(y_true, y_pred, beta) / beta


def hinge(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """Return the mean of max(0, 1 - target * prediction) over the last axis. Targets are -1 or 1."""
    y_pred, y_true = paired(y_pred, y_true)
    y_true = blanked(y_true, padding_mask(y_pred), 1)
    wrong = (abs(y_true) > 1) | (abs(y_true) < 1)
    y_true = checked_labels(y_true, wrong, "the hinge loss needs targets of -1 or 1. Turn 0 and 1 into 2 * y - 1.")
    return _mean_of_last_axis(clip_by_value(1 - y_true * y_pred, 0), y_pred)


def _reduced(name: str, how: str | None, losses: Tensor, axis: Axes, mask: Tensor | None = None) -> Tensor:
    if checks.one_of(name, how, REDUCTIONS) == "mean":
        return masked_mean(losses, mask, axis)
    return tensors_of(losses).reduce("sum", losses, axis, False) if how == "sum" else losses


def paired_shares(
    y_pred: Tensor, y_true: Tensor, ignore_label: int | None, class_axis: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Like `paired`, but make class numbers one-hot. Also return the mask of scored places. Other targets are 0."""
    axis = None if fits(y_pred.shape, y_true.shape) else label_axis(y_pred, y_true, class_axis)
    tensors = tensors_of(y_pred, y_true)
    if axis is not None and y_pred.shape[axis] != 1:
        return as_float(y_pred), *_one_hot(y_pred, y_true, ignore_label, axis)
    if axis is not None and len(y_pred.shape) > 2:  # A mask for a single channel.
        y_true = tensors.reshape(as_labels(y_true, y_pred), tensors.shape(y_pred))
    y_pred, y_true = paired(y_pred, y_true)
    mask = scored_shares(y_pred, y_true, ignore_label)
    return y_pred, blanked(y_true, mask), mask


def _one_hot(y_pred: Tensor, y_true: Tensor, ignore_label: int | None, axis: int) -> tuple[Tensor, Tensor | None]:
    tensors = tensors_of(y_pred)
    sizes = tensors.shape(y_pred)
    classes, sizes[axis] = sizes[axis], 1
    y_true = tensors.reshape(as_labels(y_true, y_pred), sizes)
    mask = scored_places(y_pred, y_true, ignore_label)
    y_true = blanked(y_true, mask)
    labels = class_numbers(y_true, y_pred)
    every = tensors.reshape(tensors.arange(classes, y_pred), [-1, *[1] * (len(sizes) - 1 - axis)])
    shares = tensors.constant(labels == every, as_float(y_pred))
    wrong = (labels < 0) | (labels >= tensors.constant(classes, labels))
    return blanked(tensors.checked(shares, wrong, lambda: blame_labels(y_true, classes)), mask), mask


def focal_alpha(alpha: float | None) -> float | None:
    return None if alpha is None or alpha == -1 else checks.number("alpha", alpha, 0, 1)


def focal_loss(
    y_true: Tensor,
    y_pred: Tensor,
    gamma: float = 2.0,
    alpha: float | None = 0.25,
    from_logits: bool = False,
    normalize: bool = True,
    shape_reduction: str | None = "sum",
    sample_reduction: str | None = "mean",
    label_smoothing: float = 0.0,
    *,
    ignore_label: int | None = None,
    class_axis: int | None = None,
) -> Tensor:
    """Return the binary cross-entropy of each element, times (1 - the probability of its target) ** gamma.

    Args:
        alpha: the weight of positives, with 1 - alpha for negatives. None or -1 weighs both by 1.
        normalize: divide each sample by the sum of its target, or by 1 if that is more.
        shape_reduction: "sum", "mean" or "none", for the axes of a sample.
        sample_reduction: the same, for the batch axis.
        label_smoothing: how far the cross-entropy's targets move towards 0.5, from 0 to 1.
        ignore_label: a target that is not scored.
        class_axis: 1 or -1, where class numbers fit both.
    """
    y_pred, y_true, mask = paired_shares(y_pred, y_true, ignore_label, class_axis)
    within = tuple(range(1, len(y_pred.shape)))
    y_true = checked_shares(y_true, "the focal loss", MASK_ADVICE)
    smoothing = checks.number("label_smoothing", label_smoothing, 0, 1)
    losses = binary_losses(y_pred, y_true * (1 - smoothing) + smoothing / 2, from_logits)
    if checks.number("gamma", gamma, 0):
        chance = tensors_of(y_pred).call("sigmoid", y_pred) if from_logits else y_pred
        # With a gamma below 1, the derivative at a miss of exactly 0 is infinite.
        losses = losses * clip_by_value(y_true * (1 - chance) + (1 - y_true) * chance, _TINY) ** gamma
    if (alpha := focal_alpha(alpha)) is not None:
        losses = losses * (alpha * y_true + (1 - alpha) * (1 - y_true))
    if normalize:
        losses = losses / clip_by_value(reduce_sum(y_true, within, True), 1)
    losses = _reduced("shape_reduction", shape_reduction, blanked(losses, mask), within, mask)
    return _reduced("sample_reduction", sample_reduction, losses, 0, scored_samples(mask))


def dice_score(
    y_pred: Tensor,
    y_true: Tensor,
    soft_dice: bool = False,
    sample_average: bool = False,
    channel_average: bool = False,
    channel_weights: Mapping[int, float] | Sequence[float] | None = None,
    mask_overlap: bool = True,
    threshold: float | None = None,
    empty_nan: bool = False,
    epsilon: float = 1e-6,
    *,
    ignore_label: int | None = None,
) -> Tensor:
    """Return 2 * sum(p * y) / (sum(p) + sum(y) + epsilon) for each sample and channel.

    The channels are on axis 1 on torch, and otherwise last. A target with one channel may have it last on torch too.

    Args:
        soft_dice: square p and y in the denominator.
        channel_weights: multiply each channel's score, by 1 unless listed.
        mask_overlap: False keeps only the highest channel of the prediction at each place.
        threshold: turn the prediction into 1 from this value up, and 0 below it.
        empty_nan: give NaN rather than 0 where both masks are empty. The averages leave those out.
        ignore_label: a target that is not scored.
    """
    tensors = tensors_of(y_pred, y_true)
    y_pred, y_true, mask = paired_shares(y_pred, y_true, ignore_label, tensors.channel_axis)
    rank = len(y_pred.shape)
    if rank < 3:
        raise ShapeError(
            f"Dice needs masks with a batch axis, a channel axis and at least one more, but has {shape_text(y_pred)}."
        )
    if not mask_overlap:
        y_pred = where(y_pred < reduce_max(y_pred, tensors.channel_axis, True), 0.0, y_pred)
    if threshold is not None:
        y_pred = where(y_pred >= threshold, 1.0, where(y_pred < threshold, 0.0, y_pred))
    y_pred = blanked(y_pred, mask)
    within = tuple(axis for axis in range(1, rank) if axis != tensors.channel_axis % rank)
    total = reduce_sum(y_pred**2 + y_true**2 if soft_dice else y_pred + y_true, within)
    scores = 2 * reduce_sum(y_pred * y_true, within) / (total + epsilon if epsilon else where(total == 0, 1.0, total))
    if channel_weights is not None:
        scores = scores * tensors.constant(_channel_weights(channel_weights, scores.shape[1]), scores)
    axes = tuple(axis for axis, wanted in enumerate((sample_average, channel_average)) if wanted)
    if not empty_nan:
        return masked_mean(scores, scored_samples(mask), axes)
    counts = tensors.constant(reduce_sum(total != 0, axes), scores)
    return where(counts > 0, reduce_sum(scores, axes) / clip_by_value(counts, 1), math.nan)


def _channel_weights(weights: Mapping[int, float] | Sequence[float], channels: int) -> list[float]:
    listed = weights if isinstance(weights, Mapping) else dict(enumerate(to_number(weights).ravel()))
    if not listed.keys() <= set(range(channels)):
        raise ConfigError(
            f"channel_weights is for the channels {sorted(listed)}, but there are only {channels}, numbered from 0."
        )
    return [float(listed.get(channel, 1.0)) for channel in range(channels)]
