"""Find out which cross-entropy a prediction and its target call for, and which axis holds the classes."""

import functools
from dataclasses import dataclass

import numpy as np

from fepipe.backends import to_number
from fepipe.backends._cross_entropy import label_axes
from fepipe.backends._pairing import fits, padding_mask, shape_text
from fepipe.backends._protocol import Tensor
from fepipe.backends._registry import tensors_of
from fepipe.backends._shared import UnsettledError
from fepipe.errors import ConfigError

ROUNDING = 2e-2
FORM_ADVICE = "Pass form='categorical' if each has one class, or form='binary' if it may have several or none."


@dataclass(frozen=True)
class LossForm:
    """`provisional` says that it rests on targets that add up to 1, which later ones then must too."""

    name: str
    axis: int | None = None
    provisional: bool = False


@functools.cache
def plain_form(name: str, axis: int | None) -> LossForm:
    return LossForm(name, axis)


def form_by_shape(y_pred: Tensor, y_true: Tensor) -> str | None:
    """Return None for a target with a value for each of several classes, which may be categorical or binary."""
    shape = y_pred.shape
    other = (len(y_true),) if isinstance(y_true, list) else y_true.shape
    if len(shape) == 2 and shape[1] != 1:
        if len(other) != 2 or other[-1] == 1:
            return "sparse"
        return None if fits(shape, other) else "categorical"
    if len(shape) > 2 and not fits(shape, other):
        axes = label_axes(y_pred, y_true)
        return "sparse" if axes and shape[axes[0]] != 1 else "binary"
    return None if len(shape) > 2 and _possible_axes(y_pred) else "binary"


def _possible_axes(y_pred: Tensor) -> list[int]:
    axes = dict.fromkeys(axis % len(y_pred.shape) for axis in (tensors_of(y_pred).channel_axis, -1))
    return [axis for axis in axes if y_pred.shape[axis] != 1]


def _sums(values: Tensor, y_pred: Tensor, axis: int) -> np.ndarray:
    """Add up along an axis, and leave out what is padding or not finite."""
    sums: np.ndarray = to_number(values).sum(axis, dtype=np.float64)
    if (mask := padding_mask(y_pred)) is not None and len(mask.shape) <= sums.ndim:
        sums = sums[to_number(mask).astype(bool)]
    return np.extract(np.isfinite(sums), sums)


def _truth_sums(y_true: Tensor, y_pred: Tensor, axis: int, ignore_label: int | None) -> np.ndarray:
    """Leave out the ignored rows. One that is ignored in part cannot be one-hot, so it adds up to more than 1."""
    targets = to_number(y_true)
    if ignore_label is not None:
        ignored = targets == ignore_label
        targets = np.where(ignored.all(axis, keepdims=True), np.nan, np.where(ignored, 2, targets))
    return _sums(targets, y_pred, axis)


def _softmax_axes(y_pred: Tensor, axes: list[int]) -> list[int]:
    """Fresh sigmoids may nearly add up to 1 too, so this allows for no more than rounding.

    Two that are near a half in 16 bits cannot be told from a softmax. For two classes, both forms then agree.
    """
    values = np.nan_to_num(to_number(y_pred)).astype(np.float32)
    is_coarse = not (values.view(np.uint32) & 0x1FFF).any()  # These bits are 0 in what has been a 16-bit float.
    tolerance = ROUNDING if is_coarse else 1e-5
    halves = np.allclose(values, 0.5, atol=5 * tolerance)
    return [axis for axis in axes if not halves and np.allclose(_sums(y_pred, y_pred, axis), 1, 0, tolerance)]


def _only_axis(axes: list[int], y_pred: Tensor) -> int:
    """Images have their classes on the channel axis. In a sequence they may be on either."""
    if len(axes) > 1 and len(y_pred.shape) == 3:
        raise ConfigError(
            f"Axis 1 or axis 2 of the prediction, of shape {shape_text(y_pred)}, may hold the classes. "
            "Pass class_axis=-1 for (batch, length, classes), or class_axis=1 for (batch, classes, length)."
        )
    return axes[0]


def sparse_form(y_pred: Tensor, axes: list[int], from_logits: bool) -> LossForm:
    """Choose among the axes that the labels' shape allows."""
    by_softmax = [] if from_logits or len(axes) < 2 else _softmax_axes(y_pred, axes)
    return LossForm("sparse", _only_axis(by_softmax or axes, y_pred))


def dense_form(
    y_pred: Tensor, y_true: Tensor, form: str | None, axis: int | None, from_logits: bool, ignore_label: int | None
) -> LossForm:
    """Read a prediction and a target of one shape. `form` is None or "categorical"."""
    axes = (_possible_axes(y_pred) or [-1]) if axis is None else [axis]
    if not tensors_of(y_pred).has_value(y_pred):
        if form is None:
            raise UnsettledError(f"A graph cannot see what kind of targets these are. {FORM_ADVICE}")
        return LossForm(form, axes[0])
    sums = {each: _truth_sums(y_true, y_pred, each, ignore_label) for each in axes}
    one_hot = [each for each in axes if np.allclose(sums[each], 1, atol=ROUNDING)]
    softmax = [] if from_logits else _softmax_axes(y_pred, axes)
    at_most_one = [each for each in axes if (sums[each] < 1 + ROUNDING).all()]
    if form is not None:
        return LossForm(form, _only_axis(softmax or one_hot or at_most_one or axes, y_pred))
    if from_logits and one_hot:
        return LossForm("categorical", _only_axis(one_hot, y_pred), provisional=True)
    if fitting := [each for each in softmax if each in at_most_one]:
        return LossForm("categorical", _only_axis(fitting, y_pred))
    if softmax:
        raise ConfigError(f"The prediction is a softmax, but some targets add up to more than 1. {FORM_ADVICE}")
    # Masks with no channel for the background are ordinary. Elsewhere, an empty row may as well be padding.
    if from_logits and at_most_one and len(y_pred.shape) < 4 and sums[at_most_one[0]].any():
        raise ConfigError(f"Some targets add up to 1 and others to less, so either form could be meant. {FORM_ADVICE}")
    return LossForm("binary")
