"""The three cross-entropies. Each takes the prediction first, and probabilities unless `from_logits`.

A probability that has been clipped, or rounded to 0, hands no gradient back, and the model would never recover. There
the logits behind it are used, if a softmax or sigmoid has just made it.

`ignore_label`, `label_smoothing` and `sample_weight` are as for the CrossEntropy op, but the weights are a tensor.
"""

from collections.abc import Callable, Mapping

import numpy as np

from fepipe._core import checks
from fepipe._core.labels import require_labels
from fepipe.backends._pairing import as_float, blanked, checked_shares, fits, masked_mean, shape_text
from fepipe.backends._registry import tensors_of
from fepipe.backends._scored import any_scored, as_labels, same_places, scored_places, scored_shares, weighted
from fepipe.backends._tensors import Tensor
from fepipe.errors import ConfigError, LabelError, ShapeError

ClassWeights = Mapping[int, float] | None
SPARSE_ADVICE = "For class numbers, use the sparse form."
_SMALL = 1e-7
# Below this, what is left of 1 - p has lost too many digits.
_SMALL_REST = 1e-3
_LEAST_NORMAL = 2e-38


def _classes_last(tensor: Tensor, axis: int) -> Tensor:
    rank = len(tensor.shape)
    order = [*(n for n in range(rank) if n != axis % rank), axis % rank]
    return tensor if order[-1] == rank - 1 else tensors_of(tensor).permute(tensor, order)


def _may_be_below(values: Tensor, limit: float) -> bool:
    """Look only where that costs no wait."""
    tensors = tensors_of(values)
    if not tensors.has_value(values) or tensors.fails_late(values):
        return True
    return bool((tensors.to_numpy(values) < limit).any())


def _floored_log(values: Tensor) -> Tensor:
    tensors = tensors_of(values)
    logs = tensors.clip(tensors.call("log", tensors.clip(values, _LEAST_NORMAL, None)), tensors.least_log, None)
    return tensors.where(values < _LEAST_NORMAL, tensors.constant(tensors.least_log, logs), logs)


def _class_logs(y_pred: Tensor, axis: int, choose: Callable[[Tensor], Tensor] = lambda rows: rows) -> Tensor:
    """Return the logarithms, with the classes last, of the probabilities that `choose` takes from such a tensor."""
    tensors = tensors_of(y_pred)
    chosen = choose(_classes_last(as_float(y_pred), axis))
    usual = tensors.call("log", tensors.clip(chosen, _SMALL, 1 - _SMALL))
    if not _may_be_below(chosen, _SMALL):
        return usual
    small = _floored_log(chosen)
    if (behind := tensors.logits_behind(y_pred, axis)) is not None:
        logits, fit = behind
        small = tensors.where(fit, choose(tensors.log_softmax(_classes_last(as_float(logits), axis))), small)
    return tensors.where(chosen < _SMALL, small, usual)


def _binary_logs(y_pred: Tensor) -> tuple[Tensor, Tensor]:
    """Return log(p) and log(1 - p)."""
    tensors = tensors_of(y_pred)
    chances = as_float(y_pred)
    clipped = tensors.clip(chances, _SMALL, 1 - _SMALL)
    yes, no = tensors.call("log", clipped), tensors.call("log1p", -clipped)
    if not (_may_be_below(chances, _SMALL) or _may_be_below(1 - chances, _SMALL_REST)):
        return yes, no
    small_yes, small_no = _floored_log(chances), _floored_log(1 - chances)
    if (behind := tensors.logits_behind(y_pred, None)) is not None:
        logits, fit = behind
        logits = as_float(logits)
        small_yes = tensors.where(fit, -tensors.call("softplus", -logits), small_yes)
        small_no = tensors.where(fit, -tensors.call("softplus", logits), small_no)
    return tensors.where(chances < _SMALL, small_yes, yes), tensors.where(1 - chances < _SMALL_REST, small_no, no)


def _weight_table(class_weights: Mapping[int, float], classes: int, like: Tensor) -> Tensor:
    if max(class_weights) >= classes:
        raise ConfigError(f"class_weights has the class {max(class_weights)}, but there are only {classes} classes.")
    return tensors_of(like).constant([class_weights.get(label, 1.0) for label in range(classes)], like)


def _weights(class_weights: Mapping[int, float], classes: int, labels: Tensor, like: Tensor) -> Tensor:
    return tensors_of(like).gather(_weight_table(class_weights, classes, like), labels)


def _smoothed(losses: Tensor, logs: Tensor, smoothing: float, class_weights: ClassWeights) -> Tensor:
    """Blend with the loss of a target that is spread evenly over the last axis, where each class has its own weight."""
    smoothing = checks.number("label_smoothing", smoothing, 0, 1)
    classes = logs.shape[-1]
    if class_weights:
        logs = logs * _weight_table(class_weights, classes, logs)
    return (1 - smoothing) * losses - smoothing / classes * tensors_of(logs).reduce("sum", logs, -1, False)


def _reduced(losses: Tensor, mask: Tensor | None, average_loss: bool) -> Tensor:
    """Average over everything, or over all but the batch axis."""
    return masked_mean(losses, mask, None if average_loss else tuple(range(1, len(losses.shape))))


def label_axes(y_pred: Tensor, y_true: Tensor) -> list[int]:
    """List the prediction's axes for whose classes the target has the shape of labels, the usual one first."""
    found = []
    rank = len(y_pred.shape)
    if rank < 2:
        return []
    for axis in dict.fromkeys((tensors_of(y_pred).channel_axis % rank, rank - 1)):
        kept, dropped = list(y_pred.shape), list(y_pred.shape)
        kept[axis] = 1
        del dropped[axis]
        # A mask comes from its file as (H, W, 1), whichever axis the framework has its channels on.
        forms = (kept, dropped, [*dropped, 1]) if rank > 3 else (kept, dropped)
        if any(fits(y_true.shape, form) for form in forms):
            found.append(axis)
    return found


def label_axis(y_pred: Tensor, y_true: Tensor, class_axis: int | None) -> int | None:
    """Return the axis for whose classes the target has the shape of labels, or None if there is none."""
    rank = len(y_pred.shape)
    axes = [axis for axis in label_axes(y_pred, y_true) if class_axis is None or axis == class_axis % rank]
    if len(axes) > 1 and rank == 3:
        raise ShapeError(f"Axis 1 or axis 2 of the shape {shape_text(y_pred)} may hold the classes. Pass class_axis=.")
    return axes[0] if axes else None


def binary_losses(y_pred: Tensor, y_true: Tensor, from_logits: bool) -> Tensor:
    tensors = tensors_of(y_pred)
    if from_logits:
        return (1 - y_true) * tensors.call("softplus", y_pred) + y_true * tensors.call("softplus", -y_pred)
    yes, no = _binary_logs(y_pred)
    return -y_true * yes - (1 - y_true) * no


def class_numbers(labels: Tensor, like: Tensor) -> Tensor:
    """Return labels as int64. One that is not whole becomes -1, so that it is refused rather than rounded."""
    tensors = tensors_of(like)
    labels = as_labels(labels, like)
    if "float" in tensors.dtype(labels):
        labels = tensors.where(tensors.call("floor", labels) == labels, labels, tensors.constant(-1, labels))
    return tensors.cast(labels, "int64")


def binary_crossentropy(
    y_pred: Tensor,
    y_true: Tensor,
    from_logits: bool = False,
    average_loss: bool = True,
    class_weights: ClassWeights = None,
    *,
    class_axis: int | None = None,
    ignore_label: int | None = None,
    label_smoothing: float = 0.0,
    sample_weight: Tensor | None = None,
) -> Tensor:
    """Return the cross-entropy of each element's yes or no. Without `average_loss`, give one value for each sample.

    `class_axis` is the axis along which a token's or pixel's `sample_weight` is shared, where 1 and -1 both fit.
    """
    tensors = tensors_of(y_pred, y_true)
    if not same_places(y_pred, y_true):
        raise ShapeError(
            f"Binary cross-entropy needs one target for each prediction, but the prediction has shape "
            f"{shape_text(y_pred)} and the target {shape_text(y_true)}."
        )
    y_pred = as_float(y_pred)
    y_true = tensors.reshape(tensors.constant(y_true, y_pred), tensors.shape(y_pred))
    mask = scored_shares(y_pred, y_true, ignore_label)
    y_true = checked_shares(
        blanked(y_true, mask), "binary cross-entropy", "For more than two classes, give the model one output each."
    )
    losses = binary_losses(y_pred, y_true, from_logits)
    if class_weights:
        losses = losses * _weights(class_weights, 2, tensors.cast(y_true > 0.5, "int64"), losses)
    if label_smoothing:
        logs = tensors.concat([-binary_losses(y_pred, target, from_logits)[..., None] for target in (0.0, 1.0)], -1)
        losses = _smoothed(losses, logs, label_smoothing, class_weights)
    shared_axis = None if sample_weight is None else label_axis(y_pred, sample_weight, class_axis)
    return _reduced(weighted(losses, mask, sample_weight, shared_axis), mask, average_loss)


def scored_rows(y_pred: Tensor, y_true: Tensor, ignore_label: int | None, axis: int, keepdims: bool) -> Tensor | None:
    """Mark the rows of a one-hot target that count. One that is only partly `ignore_label` does, and is refused."""
    mask = scored_shares(y_pred, y_true, ignore_label)
    return mask if ignore_label is None else any_scored(mask, axis, keepdims)


def categorical_crossentropy(
    y_pred: Tensor,
    y_true: Tensor,
    from_logits: bool = False,
    average_loss: bool = True,
    class_weights: ClassWeights = None,
    *,
    class_axis: int | None = None,
    ignore_label: int | None = None,
    label_smoothing: float = 0.0,
    sample_weight: Tensor | None = None,
) -> Tensor:
    """Return the cross-entropy with one-hot or soft labels. By default the classes are on the channel axis."""
    tensors = tensors_of(y_pred, y_true)
    if len(y_pred.shape) < 2 or not fits(y_pred.shape, y_true.shape):
        raise ShapeError(
            f"Categorical cross-entropy needs a target of the prediction's shape, (batch, classes), but the prediction "
            f"has shape {shape_text(y_pred)} and the target {shape_text(y_true)}. Are the classes the same?"
        )
    axis = tensors.channel_axis if class_axis is None else class_axis
    y_pred = as_float(y_pred)
    y_true = tensors.constant(y_true, y_pred)
    mask = scored_rows(y_pred, y_true, ignore_label, axis, False)
    y_true = checked_shares(blanked(_classes_last(y_true, axis), mask), "categorical cross-entropy", SPARSE_ADVICE)
    logs = tensors.log_softmax(_classes_last(y_pred, axis)) if from_logits else _class_logs(y_pred, axis)
    # A class that is masked out with a logit of -inf must not turn 0 * -inf into NaN.
    finite = tensors.where((y_true == 0) & (logs == -np.inf), tensors.constant(0, logs), logs)
    losses = -tensors.reduce("sum", y_true * finite, -1, False)
    if class_weights:
        losses = losses * _weights(class_weights, logs.shape[-1], tensors.argmax(y_true, -1), losses)
    if label_smoothing:
        losses = _smoothed(losses, logs, label_smoothing, class_weights)
    return _reduced(weighted(losses, mask, sample_weight), mask, average_loss)


def sparse_categorical_crossentropy(
    y_pred: Tensor,
    y_true: Tensor,
    from_logits: bool = False,
    average_loss: bool = True,
    class_weights: ClassWeights = None,
    *,
    class_axis: int | None = None,
    ignore_label: int | None = None,
    label_smoothing: float = 0.0,
    sample_weight: Tensor | None = None,
) -> Tensor:
    """Return the cross-entropy with a class number for each sample, pixel or token. See `CrossEntropy`."""
    tensors = tensors_of(y_pred, y_true)
    y_true = as_labels(y_true, y_pred)
    shape, other = y_pred.shape, y_true.shape
    is_plain = len(shape) == 2 and len(other) == 1 and (shape[0] == other[0] or fits(shape[:1], other))
    if (axis := -1 if is_plain else label_axis(y_pred, y_true, class_axis)) is None:
        raise ShapeError(
            f"Sparse cross-entropy needs one label for each row of class scores, but the prediction has shape "
            f"{shape_text(y_pred)} and the target {shape_text(y_true)}."
        )
    mask = scored_places(y_pred, y_true, ignore_label)
    if mask is not None:
        y_true = blanked(y_true, mask)
    labels = y_true if tensors.dtype(y_true) == "int64" else class_numbers(y_true, y_pred)
    rows = as_float(y_pred)

    def as_rows(scores: Tensor) -> Tensor:
        return scores if is_plain else tensors.reshape(scores, [-1, layout[-1]])

    if not is_plain:
        rows = _classes_last(rows, axis)
        layout = tensors.shape(rows)
        rows = as_rows(rows)
        labels = tensors.reshape(labels, [-1])
    classes = rows.shape[-1]
    is_bare = not (class_weights or label_smoothing) and mask is None and sample_weight is None
    at_once = from_logits and average_loss and is_bare
    if tensors.fails_late(rows):
        labels = tensors.checked(labels, (labels < 0) | (labels >= classes), lambda: blame_labels(y_true, classes))
    try:
        if label_smoothing:
            logs = tensors.log_softmax(rows) if from_logits else as_rows(_class_logs(y_pred, axis))
            losses = -tensors.pick(logs, labels)
        elif from_logits:
            losses = tensors.label_cross_entropy(rows, labels, at_once)
        else:
            losses = -_class_logs(y_pred, axis, lambda each: tensors.pick(as_rows(each), labels))
    except Exception:
        if tensors.has_value(y_true):
            blame_labels(y_true, classes)
        raise
    if at_once:
        return losses
    if class_weights:
        losses = losses * _weights(class_weights, classes, labels, losses)
    if label_smoothing:
        losses = _smoothed(losses, logs, label_smoothing, class_weights)
    if not is_plain:
        losses = tensors.reshape(losses, layout[:-1])
        mask = mask if ignore_label is None else tensors.reshape(mask, layout[:-1])
    return _reduced(weighted(losses, mask, sample_weight), mask, average_loss)


def blame_labels(labels: Tensor, classes: int) -> None:
    """Raise in place of the framework's own error, if a label is its cause."""
    try:
        require_labels(tensors_of(labels).to_numpy(labels), classes, f"the prediction has {classes} classes", True)
    except LabelError as error:
        raise error from None


CROSS_ENTROPIES: dict[str, Callable[..., Tensor]] = {
    "binary": binary_crossentropy,
    "categorical": categorical_crossentropy,
    "sparse": sparse_categorical_crossentropy,
}
