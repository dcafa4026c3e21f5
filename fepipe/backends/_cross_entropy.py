"""The three cross-entropies. Each takes the prediction first, and probabilities unless `from_logits`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fepipe._core.blame import warn
from fepipe._core.labels import require_labels
from fepipe._core.values import NUMERIC_KINDS
from fepipe.backends._padding import blanked, masked_mean, padding_mask
from fepipe.backends._pairing import as_float, checked_shares, fits, shape_text
from fepipe.backends._registry import tensors_of
from fepipe.backends._tensors import Tensor, Tensors
from fepipe.errors import ConfigError, LabelError, ShapeError

_EPSILON = 1e-7
ClassWeights = Mapping[int, float] | None
_TEXT_LABELS = (
    "The labels are text or other objects, and must be class numbers from 0. Number them in the Pipeline, as with "
    "LambdaOp(['cat', 'dog'].index, 'y', 'y')."
)


def _clipped(tensors: Tensors, probabilities: Tensor) -> Tensor:
    return tensors.clip(probabilities, _EPSILON, 1 - _EPSILON)


def _weights(
    tensors: Tensors, class_weights: Mapping[int, float], classes: int, labels: Tensor, like: Tensor
) -> Tensor:
    if max(class_weights) >= classes:
        raise ConfigError(f"class_weights has the class {max(class_weights)}, but there are only {classes} classes.")
    return tensors.gather(tensors.constant([class_weights.get(label, 1.0) for label in range(classes)], like), labels)


def _reduced(losses: Tensor, mask: Tensor | None, average_loss: bool) -> Tensor:
    """Average over everything, or over all but the batch axis."""
    return masked_mean(losses, mask, None if average_loss else tuple(range(1, len(losses.shape))))


def _classes_last(tensors: Tensors, tensor: Tensor, axis: int) -> Tensor:
    rank = len(tensor.shape)
    return tensor if axis in (-1, rank - 1) else tensors.permute(tensor, [0, *range(2, rank), 1])


def label_axis(y_pred: Tensor, y_true: Tensor) -> int | None:
    """Return the prediction's class axis if the truth has the shape of labels for it. The usual axis is tried first."""
    for axis in (tensors_of(y_pred).channel_axis, -1) if len(y_pred.shape) > 1 else ():
        kept, dropped = list(y_pred.shape), list(y_pred.shape)
        kept[axis] = 1
        del dropped[axis]
        # A mask comes from its file as (H, W, 1), whichever axis the framework has its channels on.
        forms = (kept, dropped, [*dropped, 1]) if len(kept) > 3 else (kept, dropped)
        if any(fits(y_true.shape, form) for form in forms):
            return axis
    return None


def binary_losses(y_pred: Tensor, y_true: Tensor, from_logits: bool) -> Tensor:
    tensors = tensors_of(y_pred)
    if from_logits:
        return (1 - y_true) * tensors.call("softplus", y_pred) + y_true * tensors.call("softplus", -y_pred)
    y_pred = _clipped(tensors, y_pred)
    return -y_true * tensors.call("log", y_pred) - (1 - y_true) * tensors.call("log1p", -y_pred)


def class_numbers(labels: Tensor, like: Tensor) -> Tensor:
    """Return labels as int64. One that is not whole becomes -1, so that it is refused rather than rounded."""
    tensors = tensors_of(like)
    if not tensors.is_tensor(labels):
        if (labels := np.asarray(labels)).dtype.kind not in NUMERIC_KINDS:
            raise LabelError(_TEXT_LABELS)
        labels = tensors.beside(labels, like)
    if (dtype := tensors.dtype(labels)) == "string":
        raise LabelError(_TEXT_LABELS)
    if "float" in dtype:
        labels = tensors.where(tensors.call("floor", labels) == labels, labels, tensors.constant(-1, labels))
    return tensors.cast(labels, "int64")


def binary_crossentropy(
    y_pred: Tensor,
    y_true: Tensor,
    from_logits: bool = False,
    average_loss: bool = True,
    class_weights: ClassWeights = None,
) -> Tensor:
    """Compare element by element. Without `average_loss`, give one value for each sample."""
    tensors = tensors_of(y_pred, y_true)
    if not fits(*([*tensor.shape[:1], *(n for n in tensor.shape[1:] if n != 1)] for tensor in (y_pred, y_true))):
        raise ShapeError(
            f"Binary cross-entropy needs one truth for each prediction, but the prediction has shape "
            f"{shape_text(y_pred)} and the truth {shape_text(y_true)}."
        )
    y_pred, mask = as_float(y_pred), padding_mask(y_pred)
    y_true = blanked(tensors.reshape(tensors.constant(y_true, y_pred), tensors.shape(y_pred)), mask)
    y_true = checked_shares(
        y_true, "binary cross-entropy", "For more than two classes, give the model one output each."
    )
    losses = binary_losses(y_pred, y_true, from_logits)
    if class_weights:
        losses = losses * _weights(tensors, class_weights, 2, tensors.cast(y_true > 0.5, "int64"), losses)
    return _reduced(losses, mask, average_loss)


def categorical_crossentropy(
    y_pred: Tensor,
    y_true: Tensor,
    from_logits: bool = False,
    average_loss: bool = True,
    class_weights: ClassWeights = None,
) -> Tensor:
    """Compare with one-hot or soft labels. Images have their classes on the framework's channel axis."""
    tensors = tensors_of(y_pred, y_true)
    if len(y_pred.shape) < 2 or not fits(y_pred.shape, y_true.shape):
        raise ShapeError(
            f"Categorical cross-entropy needs a truth of the prediction's shape, (batch, classes), but the prediction "
            f"has shape {shape_text(y_pred)} and the truth {shape_text(y_true)}. Are the classes the same?"
        )
    mask = padding_mask(y_pred)
    y_pred = _classes_last(tensors, as_float(y_pred), tensors.channel_axis)
    y_true = blanked(tensors.constant(y_true, y_pred), mask)
    y_true = checked_shares(y_true, "categorical cross-entropy", "For class numbers, use the sparse form.")
    y_true = _classes_last(tensors, y_true, tensors.channel_axis)
    logs = tensors.log_softmax(y_pred) if from_logits else tensors.call("log", _clipped(tensors, y_pred))
    # A class that is masked out with a logit of -inf must not turn 0 * -inf into NaN.
    logs = tensors.where((y_true == 0) & (logs == -np.inf), tensors.constant(0, logs), logs) if from_logits else logs
    losses = -tensors.reduce("sum", y_true * logs, -1, False)
    if class_weights:
        losses = losses * _weights(tensors, class_weights, y_pred.shape[-1], tensors.argmax(y_true, -1), losses)
    return _reduced(losses, mask, average_loss)


def sparse_categorical_crossentropy(
    y_pred: Tensor,
    y_true: Tensor,
    from_logits: bool = False,
    average_loss: bool = True,
    class_weights: ClassWeights = None,
) -> Tensor:
    """Compare with class numbers: one for each sample, pixel or token."""
    tensors = tensors_of(y_pred, y_true)
    rows, labels, shape, other = as_float(y_pred), class_numbers(y_true, y_pred), y_pred.shape, y_true.shape
    mask = padding_mask(y_pred)
    is_plain = len(shape) == 2 and len(other) == 1 and (shape[0] == other[0] or fits(shape[:1], other))
    if not is_plain:
        if (axis := label_axis(y_pred, y_true)) is None:
            raise ShapeError(
                f"Sparse cross-entropy needs one label for each row of class scores, but the prediction has shape "
                f"{shape_text(y_pred)} and the truth {shape_text(y_true)}."
            )
        if axis == 1 and len(shape) == 3 and len(other) == 2 and shape[1] == shape[2]:
            warn(
                f"Axes 1 and 2 of the prediction both have the size {shape[1]}, so cross-entropy cannot tell which "
                "holds the classes, and takes axis 1. Say which with the shape of the labels: (batch, length, 1) for "
                "classes last, or (batch, 1, length). ExpandDims adds that axis."
            )
        rows = _classes_last(tensors, rows, axis)
        layout = tensors.shape(rows)
        rows, labels = tensors.reshape(rows, [-1, layout[-1]]), tensors.reshape(blanked(labels, mask), [-1])
    at_once = from_logits and average_loss and not class_weights and mask is None
    if tensors.fails_late(rows):
        classes = rows.shape[-1]
        labels = tensors.checked(labels, (labels < 0) | (labels >= classes), lambda: _blame_labels(y_true, classes))
    try:
        if from_logits:
            losses = tensors.label_cross_entropy(rows, labels, at_once)
        else:
            losses = -tensors.call("log", _clipped(tensors, tensors.pick(rows, labels)))
    except Exception:
        if tensors.has_value(y_true):
            _blame_labels(blanked(y_true, mask), rows.shape[-1])
        raise
    if at_once:
        return losses
    if class_weights:
        losses = losses * _weights(tensors, class_weights, rows.shape[-1], labels, losses)
    return _reduced(losses if is_plain else tensors.reshape(losses, layout[:-1]), mask, average_loss)


def _blame_labels(labels: Tensor, classes: int) -> None:
    """Raise in place of the framework's own error, if a label is its cause."""
    try:
        require_labels(tensors_of(labels).to_numpy(labels), classes, f"the prediction has {classes} classes")
    except Exception as error:
        raise error from None


CROSS_ENTROPIES: dict[str, Callable[..., Any]] = {
    "binary": binary_crossentropy,
    "categorical": categorical_crossentropy,
    "sparse": sparse_categorical_crossentropy,
}
