"""Logarithms of probabilities that keep their gradient when a model is confidently wrong.

A probability that has been clipped, or rounded to 0, hands no gradient back, and the model would never recover. There
the logits behind it stand in, if a softmax or sigmoid has just made it.
"""

from collections.abc import Callable

from fepipe.backends._pairing import as_float
from fepipe.backends._registry import tensors_of
from fepipe.backends._tensors import Tensor

_SMALL = 1e-7
# Below this, what is left of 1 - p has lost too many digits.
_SMALL_REST = 1e-3
_LEAST_NORMAL = 2e-38


def classes_last(tensor: Tensor, axis: int) -> Tensor:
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


def class_logs(y_pred: Tensor, axis: int, choose: Callable[[Tensor], Tensor] = lambda rows: rows) -> Tensor:
    """Return the logarithms, with the classes last, of the probabilities that `choose` takes from such a tensor."""
    tensors = tensors_of(y_pred)
    chosen = choose(classes_last(as_float(y_pred), axis))
    usual = tensors.call("log", tensors.clip(chosen, _SMALL, 1 - _SMALL))
    if not _may_be_below(chosen, _SMALL):
        return usual
    small = _floored_log(chosen)
    if (behind := tensors.logits_behind(y_pred, axis)) is not None:
        logits, fit = behind
        small = tensors.where(fit, choose(tensors.log_softmax(classes_last(as_float(logits), axis))), small)
    return tensors.where(chosen < _SMALL, small, usual)


def binary_logs(y_pred: Tensor) -> tuple[Tensor, Tensor]:
    """Return log(p) and log(1 - p)."""
    tensors, chances = tensors_of(y_pred), as_float(y_pred)
    clipped = tensors.clip(chances, _SMALL, 1 - _SMALL)
    yes, no = tensors.call("log", clipped), tensors.call("log1p", -clipped)
    if not (_may_be_below(chances, _SMALL) or _may_be_below(1 - chances, _SMALL_REST)):
        return yes, no
    small_yes, small_no = _floored_log(chances), _floored_log(1 - chances)
    if (behind := tensors.logits_behind(y_pred, None)) is not None:
        logits, fit = as_float(behind[0]), behind[1]
        small_yes = tensors.where(fit, -tensors.call("softplus", -logits), small_yes)
        small_no = tensors.where(fit, -tensors.call("softplus", logits), small_no)
    return tensors.where(chances < _SMALL, small_yes, yes), tensors.where(1 - chances < _SMALL_REST, small_no, no)
